//! Uploads and downloads of many segments at once, through the staging chunks.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::slice;

use cuda_driver::DevicePtr;

use super::host_copy::Stores;
use super::{Lead, Lease, Staging, Threads, Turn, with_room_for};
use crate::base::{KIB, MIB, Mutex, Rank, Result};
use crate::context::{Entered, Queue, Ticket};

/// The driver takes a copy of this much pageable memory at once, and faster than a chunk can.
const SMALL: usize = 16 * KIB;
/// Room for more than this on the stack costs a probe of each page, which is cold after a wait.
const TINY: usize = KIB;

/// The most of a download that is queued before any is unloaded. A larger one holds as much in chunks.
const QUEUED_AT_ONCE: usize = 32 * MIB;

/// Fills the slice with the bytes that start at an offset.
pub(crate) type Read<'a> = &'a (dyn Fn(usize, &mut [u8]) -> Result<()> + Sync);

/// Takes the bytes that start at an offset.
pub(crate) type Write<'a> = &'a (dyn Fn(usize, &[u8]) -> Result<()> + Sync);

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

pub(crate) enum Target<'a> {
    Slice(&'a mut [MaybeUninit<u8>]),
    Writer { write: Write<'a>, offset: usize, bytes: usize },
}

pub(crate) struct Download<'a> {
    pub(crate) from: DevicePtr,
    pub(crate) target: Target<'a>,
}

/// The part of an upload that one chunk carries.
struct Piece<'a> {
    upload: Upload<'a>,
    offset: usize,
    bytes: usize,
}

/// A chunk that is on its way from the device, and where its bytes belong.
type Arrival<'a> = (Lease, Target<'a>);

impl Source<'_> {
    fn len(self) -> usize {
        match self {
            Self::Slice(slice) => slice.len(),
            Self::Reader(_, bytes) => bytes,
        }
    }
}

impl Target<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Slice(slice) => slice.len(),
            Self::Writer { bytes, .. } => *bytes,
        }
    }
}

impl Download<'_> {
    /// Takes up to `most` bytes off its front, unless none is left.
    fn take_piece(&mut self, most: usize) -> Option<Self> {
        let taken = Some(most.min(self.target.len())).filter(|&bytes| bytes > 0)?;
        let target = match &mut self.target {
            Target::Slice(slice) => Target::Slice(slice.split_off_mut(..taken)?),
            Target::Writer { write, offset, bytes } => {
                let front = Target::Writer { write: *write, offset: *offset, bytes: taken };
                *offset += taken;
                *bytes -= taken;
                front
            }
        };
        let from = self.from;
        self.from = from.byte_add(taken);
        Some(Self { from, target })
    }
}

impl Staging {
    /// Whether the driver takes that many bytes for device memory in one short call.
    #[inline]
    pub(crate) fn is_short(&self, bytes: usize) -> bool {
        bytes <= SMALL && self.gpu().host_link().needs_staging
    }

    /// Queues the copy of a slice that [is short](Staging::is_short).
    ///
    /// # Safety
    /// As [`Staging::upload`]. The target is device memory: the driver refuses this call for a host pool's.
    #[inline]
    pub(crate) unsafe fn upload_short(
        &self,
        queue: &Queue,
        source: &[u8],
        to: DevicePtr,
    ) -> Result<()> {
        assert!(self.is_short(source.len()), "only a short slice goes through the stack");
        // SAFETY: each room is large enough, the driver stages it, and the caller vouches for the target.
        unsafe {
            match source.len() {
                ..=TINY => through_stack::<TINY>(queue, source, to),
                _ => through_stack::<SMALL>(queue, source, to),
            }
        }
    }

    /// Queues the copies. The sources are no longer in use when this returns.
    ///
    /// # Safety
    /// `queue` is not capturing, and may write each upload's bytes at its target.
    pub(crate) unsafe fn upload(
        &self,
        entered: &Entered,
        queue: &Queue,
        uploads: &[Upload<'_>],
        (threads, lead): (Threads<'_>, Lead),
    ) -> Result<()> {
        let total = uploads.iter().map(|upload| upload.source.len()).sum();
        self.pin_ahead_for(entered, total)?;
        let pace = threads.pace(total);
        let stores = Stores::for_upload(total);
        let starts = uploads.iter().flat_map(|upload| {
            (0..upload.source.len()).step_by(pace.piece).map(move |offset| (*upload, offset))
        });
        let pieces = starts.map(|(upload, offset)| {
            let bytes = pace.piece.min(upload.source.len() - offset);
            Piece { upload, offset, bytes }
        });
        let context = queue.raw().context();
        // SAFETY: passed on to the caller.
        let send = |piece| unsafe { self.send(entered, queue, piece, stores, lead) };
        pace.share_out(pieces, |mut pieces| {
            context.with_current(|| Iterator::try_for_each(&mut pieces, send))?
        })
    }

    /// # Safety
    /// As [`Staging::upload`].
    unsafe fn send(
        &self,
        entered: &Entered,
        queue: &Queue,
        piece: Piece<'_>,
        stores: Stores,
        lead: Lead,
    ) -> Result<()> {
        let Piece { upload: Upload { source, to }, offset, bytes } = piece;
        let to = to.byte_add(offset);
        let await_flags = |work: &Ticket| work.await_flag_holds(entered, "an upload");
        let Some(mut chunk) = self.chunk(entered, queue, bytes, lead, await_flags)? else {
            await_flags(&queue.timeline().ticket())?;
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
            return finish_with_slice(entered, queue).map(|()| drop(read));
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
    /// queued, which for a download of up to 32 MiB may be before it waits.
    ///
    /// # Safety
    /// `queue` is not capturing, and may read each target's bytes at its source.
    pub(crate) unsafe fn download(
        &self,
        entered: &Entered,
        queue: &Queue,
        downloads: &mut [Download<'_>],
        threads: Threads<'_>,
        in_progress: impl Sized,
    ) -> Result<()> {
        let total = downloads.iter().map(|download| download.target.len()).sum();
        let pace = threads.pace(total).for_download(total);
        let stores = Stores::for_download(total);
        // Each piece that is queued holds an event.
        let is_queued_at_once =
            pace.threads > 1 && total <= QUEUED_AT_ONCE && downloads.len() <= 64;
        let pieces = downloads
            .iter_mut()
            .flat_map(|download| std::iter::from_fn(|| download.take_piece(pace.piece)));
        let unload = |arrival| unload(entered, arrival, stores);
        let context = queue.raw().context();
        if is_queued_at_once {
            // PCIe works while the threads start, and they do not contend to queue their copies.
            let arrivals = context.with_current(|| {
                // SAFETY: passed on to the caller.
                let request = |piece| unsafe { self.request(entered, queue, piece) };
                pieces.map(request).filter_map(Result::transpose).collect::<Result<Vec<_>>>()
            })??;
            drop(in_progress);
            return pace.share_out(arrivals.into_iter(), |mut arrivals| {
                context.with_current(|| Iterator::try_for_each(&mut arrivals, unload))?
            });
        }
        let last = Mutex::new(Rank::Transfer, None);
        let receive = |pieces: &mut dyn Iterator<Item = _>| {
            let mut previous = None;
            for piece in pieces {
                // SAFETY: passed on to the caller.
                if let Some(arrival) = unsafe { self.request(entered, queue, piece)? } {
                    // The GPU fills this chunk while the thread empties the one before.
                    previous.replace(arrival).map_or(Ok(()), unload)?;
                }
            }
            if pace.threads == 1 {
                *last.lock() = previous.take();
            }
            previous.map_or(Ok(()), unload)
        };
        pace.share_out(pieces, |pieces| context.with_current(|| receive(pieces))?)?;
        drop(in_progress);
        last.into_inner().map_or(Ok(()), unload)
    }

    /// Queues the copy into a chunk. If there is none, it fills the target and returns `None`.
    ///
    /// # Safety
    /// As [`Staging::download`].
    unsafe fn request<'a>(
        &self,
        entered: &Entered,
        queue: &Queue,
        Download { from, target }: Download<'a>,
    ) -> Result<Option<Arrival<'a>>> {
        let bytes = target.len();
        let Some(mut chunk) = self.chunk(entered, queue, bytes, Lead::Shared, |_| Ok(()))? else {
            let fill = |slice: *mut u8| {
                // SAFETY: the caller vouches for the source, and each slice below outlives the wait.
                unsafe { queue.raw().copy(from, DevicePtr::from_host(slice), bytes)? };
                finish_with_slice(entered, queue)
            };
            match target {
                Target::Slice(slice) => fill(slice.as_mut_ptr().cast())?,
                Target::Writer { write, offset, .. } => {
                    let mut received = with_room_for(bytes)?;
                    received.resize(bytes, 0);
                    fill(received.as_mut_ptr())?;
                    write(offset, &received)?;
                }
            }
            return Ok(None);
        };
        // SAFETY: the chunk is idle, ours and long enough, and is kept for the copy.
        let queued = unsafe { queue.copy_in_turns(from, chunk.address(), bytes, Turn::SHORTEST) };
        chunk.used_by(queue.timeline().ticket());
        queued.map(|()| Some((chunk, target)))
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

fn unload(entered: &Entered, (mut chunk, target): Arrival<'_>, stores: Stores) -> Result<()> {
    chunk.wait(entered)?;
    // SAFETY: the chunk is ours, and the copy that filled it with this many bytes has finished.
    let staged: &[u8] = unsafe { slice::from_raw_parts(chunk.address().as_host(), target.len()) };
    match target {
        // SAFETY: the two are equally long, and the chunk is no part of the target.
        Target::Slice(slice) => unsafe { stores.copy(staged.as_ptr(), slice) },
        Target::Writer { write, offset, .. } => write(offset, staged)?,
    }
    Ok(())
}

/// The slice may be pinned, in which case the driver has not yet touched it.
fn finish_with_slice(entered: &Entered, queue: &Queue) -> Result<()> {
    // The borrow ends whatever happens, so a failed wait gets a second try.
    queue.synchronize(entered).inspect_err(|_| _ = queue.synchronize(entered))
}
