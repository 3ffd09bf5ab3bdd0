//! Uploads and downloads of many segments at once, through the staging chunks.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::slice;

use cuda_driver::DevicePtr;

use super::host_copy::Stores;
use super::{Lead, Lease, Staging, Threads, with_room_for};
use crate::base::{KIB, Mutex, Rank, Result};
use crate::context::Queue;

/// The driver takes a copy of this much pageable memory at once, and faster than a chunk can.
const SMALL: usize = 16 * KIB;
/// Room for more than this on the stack costs a probe of each page, which is cold after a wait.
const TINY: usize = KIB;

/// Fills the slice with the bytes that start at an offset.
pub(crate) type Read<'a> = &'a (dyn Fn(usize, &mut [u8]) -> Result<()> + Sync);

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Slice(&'a [u8]),
    /// With the number of bytes.
    Reader(Read<'a>, usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Upload<'a> {
    pub(crate) source: Source<'a>,
    pub(crate) to: DevicePtr,
}

pub(crate) struct Download<'a> {
    pub(crate) from: DevicePtr,
    pub(crate) target: &'a mut [MaybeUninit<u8>],
}

/// The part of an upload that one chunk carries.
struct Piece<'a> {
    upload: Upload<'a>,
    offset: usize,
    bytes: usize,
}

/// A chunk that is on its way from the device, and where its bytes belong.
type Arrival<'a> = (Lease, &'a mut [MaybeUninit<u8>]);

impl Source<'_> {
    fn len(self) -> usize {
        match self {
            Self::Slice(slice) => slice.len(),
            Self::Reader(_, bytes) => bytes,
        }
    }
}

impl Staging {
    /// Queues the copy of a short slice, and says whether it could. The target is device memory: the
    /// driver refuses this call for a host pool's.
    ///
    /// # Safety
    /// As [`Staging::upload`].
    #[inline]
    pub(crate) unsafe fn upload_short(queue: &Queue, source: &[u8], to: DevicePtr) -> Result<bool> {
        if !queue.gpu().host_link().needs_staging {
            return Ok(false);
        }
        // SAFETY: each room is large enough, the driver stages it, and the caller vouches for the target.
        unsafe {
            match source.len() {
                ..=TINY => through_stack::<TINY>(queue, source, to).map(|()| true),
                bytes if bytes <= SMALL => through_stack::<SMALL>(queue, source, to).map(|()| true),
                _ => Ok(false),
            }
        }
    }

    /// Queues the copies. The sources are finished with when this returns.
    ///
    /// # Safety
    /// `queue` is not capturing, and may write each upload's bytes at its target.
    pub(crate) unsafe fn upload(
        &self,
        queue: &Queue,
        uploads: &[Upload<'_>],
        (threads, lead): (Threads<'_>, Lead),
    ) -> Result<()> {
        let total = uploads.iter().map(|upload| upload.source.len()).sum();
        let (pace, stores) = (threads.pace(total), Stores::for_upload(total));
        let starts = uploads.iter().flat_map(|upload| {
            (0..upload.source.len()).step_by(pace.piece).map(move |offset| (*upload, offset))
        });
        let pieces = starts.map(|(upload, offset)| {
            let bytes = pace.piece.min(upload.source.len() - offset);
            Piece { upload, offset, bytes }
        });
        let context = queue.raw().context();
        // SAFETY: passed on to the caller.
        let send = |piece| unsafe { self.send(queue, piece, stores, lead) };
        // A driver call comes first: where this thread may make none, it must not wait for helpers.
        context.with_current(|| {
            pace.share_out(pieces, |mut pieces| {
                context.with_current(|| Iterator::try_for_each(&mut pieces, send))?
            })
        })?
    }

    /// # Safety
    /// As [`Staging::upload`].
    unsafe fn send(
        &self,
        queue: &Queue,
        piece: Piece<'_>,
        stores: Stores,
        lead: Lead,
    ) -> Result<()> {
        let Piece { upload: Upload { source, to }, offset, bytes } = piece;
        let to = to.byte_add(offset);
        let Some(mut chunk) = self.chunk(queue, bytes, lead)? else {
            let mut read = Vec::new();
            let slice = match source {
                Source::Slice(slice) => &slice[offset..][..bytes],
                Source::Reader(reader, _) => {
                    read = with_room_for(bytes)?;
                    read.resize(bytes, 0);
                    reader(offset, &mut read).map(|()| &read[..])?
                }
            };
            // SAFETY: the caller vouches for the target, and the slice outlives the wait.
            unsafe { queue.raw().copy(DevicePtr::from_host(slice.as_ptr()), to, bytes)? };
            return finish_with_slice(queue).map(|()| drop(read));
        };
        let staged = chunk.address();
        // SAFETY: the chunk is idle, ours, long enough and initialised, and is kept for the copy.
        unsafe {
            match source {
                Source::Slice(slice) => {
                    let staged = slice::from_raw_parts_mut(staged.as_host(), bytes);
                    stores.copy(slice[offset..][..bytes].as_ptr(), staged);
                }
                Source::Reader(reader, _) => {
                    reader(offset, slice::from_raw_parts_mut(staged.as_host(), bytes))?
                }
            }
            queue.raw().copy(staged, to, bytes)?;
        }
        chunk.used_by(queue.timeline().ticket());
        Ok(())
    }

    /// Blocks until every target has been written. It drops `in_progress` once the copies are all
    /// queued, which for a small download is before it waits.
    ///
    /// # Safety
    /// `queue` is not capturing, and may read each target's bytes at its source.
    pub(crate) unsafe fn download(
        &self,
        queue: &Queue,
        downloads: &mut [Download<'_>],
        threads: Threads<'_>,
        in_progress: impl Sized,
    ) -> Result<()> {
        let total = downloads.iter().map(|download| download.target.len()).sum();
        let (pace, stores) = (threads.pace(total).for_download(), Stores::for_download(total));
        let pieces = downloads.iter_mut().flat_map(|Download { from, target }| {
            let starts = (0..).step_by(pace.piece).map(|offset| from.byte_add(offset));
            starts.zip(target.chunks_mut(pace.piece))
        });
        let (unload, last) = (|arrival| unload(arrival, stores), Mutex::new(Rank::Transfer, None));
        let receive = |pieces: &mut dyn Iterator<Item = (DevicePtr, _)>| {
            let mut previous = None;
            for (from, piece) in pieces {
                // SAFETY: passed on to the caller.
                if let Some(arrival) = unsafe { self.request(queue, from, piece)? } {
                    // The link fills this chunk while the thread empties the one before.
                    previous.replace(arrival).map_or(Ok(()), unload)?;
                }
            }
            if pace.threads == 1 {
                *last.lock() = previous.take();
            }
            previous.map_or(Ok(()), unload)
        };
        let context = queue.raw().context();
        // As for an upload, a driver call comes first.
        context.with_current(|| {
            pace.share_out(pieces, |pieces| context.with_current(|| receive(pieces))?)
        })??;
        drop(in_progress);
        last.into_inner().map_or(Ok(()), unload)
    }

    /// Queues the copy into a chunk. If there is none, it fills `piece` and returns `None`.
    ///
    /// # Safety
    /// As [`Staging::download`].
    unsafe fn request<'a>(
        &self,
        queue: &Queue,
        from: DevicePtr,
        piece: &'a mut [MaybeUninit<u8>],
    ) -> Result<Option<Arrival<'a>>> {
        let bytes = piece.len();
        let Some(mut chunk) = self.chunk(queue, bytes, Lead::Shared)? else {
            // SAFETY: the caller vouches for the source, and the slice outlives the wait.
            unsafe { queue.raw().copy(from, DevicePtr::from_host(piece.as_mut_ptr()), bytes)? };
            return finish_with_slice(queue).map(|()| None);
        };
        // SAFETY: the chunk is idle, ours and long enough, and is kept for the copy.
        unsafe { queue.raw().copy(from, chunk.address(), bytes)? };
        chunk.used_by(queue.timeline().ticket());
        Ok(Some((chunk, piece)))
    }
}

/// The slice itself may be pinned, and the driver would then read it later.
///
/// # Safety
/// As [`Staging::upload`]. The slice has at most `ROOM` bytes, and the device cannot read pageable memory.
#[inline(never)]
unsafe fn through_stack<const ROOM: usize>(
    queue: &Queue,
    source: &[u8],
    to: DevicePtr,
) -> Result<()> {
    let mut pageable = [MaybeUninit::uninit(); ROOM];
    // SAFETY: the driver has read the copy when its call returns. The caller vouches for the target.
    unsafe {
        Stores::Cached.copy(source.as_ptr(), &mut pageable[..source.len()]);
        Ok(queue.raw().copy_from_host(pageable.as_ptr().cast(), to, source.len())?)
    }
}

fn unload((mut chunk, piece): Arrival<'_>, stores: Stores) -> Result<()> {
    chunk.wait()?;
    // SAFETY: the chunk is ours, and the copy that filled it with this many bytes has finished.
    unsafe { stores.copy(chunk.address().as_host(), piece) };
    Ok(())
}

/// The slice may be pinned, in which case the driver has not yet touched it.
fn finish_with_slice(queue: &Queue) -> Result<()> {
    // The borrow ends whatever happens, so a failed wait gets a second try.
    queue.synchronize().inspect_err(|_| _ = queue.synchronize())
}
