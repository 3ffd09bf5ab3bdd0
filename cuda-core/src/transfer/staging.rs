//! Moves borrowed host memory through the device's own pinned chunks.
//!
//! One core copies far more slowly than the link does, so a large transfer uses several threads,
//! which end with the call. No transfer waits for another stream's chunks: when none can be had,
//! the driver does the copy.

use std::mem::MaybeUninit;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::{slice, thread};

use cuda_driver::DevicePtr;

use super::host_copy::Stores;
use super::pinned::{GRAIN, KeptBytes, Lease, SLAB, Store};
use crate::gpu::Gpu;
use crate::stream::Queue;
use crate::sync::lock;
use crate::{Error, ErrorKind, MIB, Result};

/// One slab each, so that a freed chunk always fits the next, and none need ever be unpinned.
const CHUNK: usize = SLAB;
const CAP: usize = 64 * MIB;
/// How far one stream's uploads may run ahead of it. The rest is left for the others.
const STREAM_SHARE: usize = CAP / 2;
/// Enough to fill a PCIe 5 link.
const MOST_THREADS: usize = 8;
/// Less than this does not pay for starting a thread.
const BYTES_PER_THREAD: usize = 2 * CHUNK;

/// A device's chunks. They are pinned at first need, and kept until the device is closed.
#[derive(Debug)]
pub(crate) struct Staging {
    chunks: Store,
    /// What captures upload. Graphs hold it for long, so it does not compete with the chunks.
    kept: Arc<Store>,
}

/// A chunk that is on its way from the device, and where its bytes belong.
type Arrival<'a> = (Lease<'a>, &'a mut [MaybeUninit<u8>]);

impl Staging {
    pub(crate) fn new(gpu: &Gpu) -> Self {
        Self { chunks: Store::new(gpu, CAP), kept: Arc::new(Store::new(gpu, CAP)) }
    }

    /// A copy of `source`, which is not empty, for a graph.
    pub(crate) fn keep(&self, source: &[u8]) -> Result<KeptBytes> {
        KeptBytes::new(&self.kept, source)
    }

    /// Queues the copy. `source` is finished with when this returns.
    ///
    /// # Safety
    /// `queue` is not capturing, and may write as many bytes at `to`.
    pub(super) unsafe fn upload(
        &self,
        queue: &Arc<Queue>,
        source: &[u8],
        to: DevicePtr,
    ) -> Result<()> {
        let stores = Stores::for_upload(source.len());
        share_out(queue, source.len(), source.chunks(CHUNK), |pieces| {
            for (offset, piece) in pieces {
                let (to, bytes) = (to.byte_add(offset), piece.len());
                let Some(mut chunk) = self.chunk(queue, bytes)? else {
                    // SAFETY: the caller vouches for the target, and the slice outlives the wait.
                    unsafe { queue.raw().copy_from_host(piece.as_ptr(), to, bytes)? };
                    finish_with_slice(queue)?;
                    continue;
                };
                // SAFETY: the chunk is idle, ours and long enough, and is kept for the copy below.
                unsafe {
                    let staged = slice::from_raw_parts_mut(chunk.address().as_host(), bytes);
                    stores.copy(piece.as_ptr(), staged);
                    queue.raw().copy(chunk.address(), to, bytes)?;
                }
                chunk.used_by(queue)?;
            }
            Ok(())
        })
    }

    /// Blocks until all of `target` has been written.
    ///
    /// # Safety
    /// `queue` is not capturing, and may read as many bytes at `from`.
    pub(super) unsafe fn download(
        &self,
        queue: &Arc<Queue>,
        from: DevicePtr,
        target: &mut [MaybeUninit<u8>],
    ) -> Result<()> {
        let stores = Stores::for_download(target.len());
        let unload = |arrival| unload(arrival, stores);
        share_out(queue, target.len(), target.chunks_mut(CHUNK), |pieces| {
            let mut previous = None;
            for (offset, piece) in pieces {
                let (from, bytes) = (from.byte_add(offset), piece.len());
                let Some(mut chunk) = self.chunk(queue, bytes)? else {
                    // SAFETY: the caller vouches for the source, and the slice outlives the wait.
                    unsafe { queue.raw().copy_to_host(from, piece.as_mut_ptr().cast(), bytes)? };
                    finish_with_slice(queue)?;
                    continue;
                };
                // SAFETY: the chunk is idle, ours and long enough, and is kept for the copy.
                unsafe { queue.raw().copy(from, chunk.address(), bytes)? };
                chunk.used_by(queue)?;
                // The link fills this chunk while the thread empties the one before.
                previous.replace((chunk, piece)).map_or(Ok(()), unload)?;
            }
            previous.map_or(Ok(()), unload)
        })
    }

    fn chunk(&self, queue: &Arc<Queue>, bytes: usize) -> Result<Option<Lease<'_>>> {
        let (store, bytes) = (&self.chunks, bytes.next_multiple_of(GRAIN));
        loop {
            if store.pending_on(queue) + bytes <= STREAM_SHARE {
                if let Some(chunk) = store.reuse(bytes)? {
                    return Ok(Some(chunk));
                }
                match store.grow(bytes) {
                    Ok(None) => {}
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                    outcome => return outcome,
                }
            }
            if !store.wait_on(queue)? {
                return store.reuse(bytes);
            }
        }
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

/// Runs `work` on as many threads as `bytes` is worth, this one included. Each draws pieces, with
/// their offsets, until none is left or one of them fails.
fn share_out<P>(
    queue: &Queue,
    bytes: usize,
    pieces: impl Iterator<Item = P> + Send,
    work: impl Fn(&mut dyn Iterator<Item = (usize, P)>) -> Result<()> + Sync,
) -> Result<()> {
    let (context, mut pieces) = (queue.gpu().context(), (0..).step_by(CHUNK).zip(pieces));
    let wanted = (bytes / BYTES_PER_THREAD).min(MOST_THREADS);
    if wanted <= 1 {
        return context.with_current(|| work(&mut pieces))?;
    }
    let threads = wanted.min(thread::available_parallelism().map_or(1, NonZeroUsize::get));
    let left = Mutex::new(Ok(pieces));
    let take_part = || {
        let mut drawn = std::iter::from_fn(|| lock(&left).as_mut().ok()?.next());
        let outcome = context.with_current(|| work(&mut drawn)).map_err(Error::from);
        if let Err(error) = outcome.and_then(|outcome| outcome)
            && let left @ Ok(_) = &mut *lock(&left)
        {
            *left = Err(error);
        }
    };
    // A driver call comes first: where this thread may make none, it must not wait for helpers.
    context.with_current(|| {
        thread::scope(|scope| {
            // If the system refuses a thread, the others do its share.
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, take_part).ok();
            let helpers = Vec::from_iter((1..threads).map_while(spawn));
            take_part();
            for helper in helpers {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
        });
    })?;
    left.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner).map(drop)
}
