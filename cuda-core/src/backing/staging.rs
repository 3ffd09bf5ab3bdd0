//! A device's pinned chunks, through which borrowed host memory moves.
//!
//! No transfer waits for another stream's chunks: when none can be had, the driver does the copy.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use cuda_driver::StreamPriority;

use super::frozen::FrozenSpans;
use super::kept::KeptBytes;
use super::slab_books::{GRAIN, Growth, Request, SMALL_SLAB, SlabBooks};
use super::{Lease, MappedRun, PinnedSlabs};
use crate::base::{ErrorKind, MIB, Result};
use crate::context::{DeviceState, Entered, Progress, Queue, Ticket};

const CAP: usize = 64 * MIB;

/// A device's chunks. They are pinned at first need, and kept until the device is closed.
#[derive(Debug)]
pub(crate) struct Staging {
    chunks: Arc<PinnedSlabs>,
    /// What captures upload. Graphs hold it for long, so it does not compete with the chunks.
    kept: Arc<PinnedSlabs>,
    /// Those of awaited downloads, which must not wait for one.
    awaited: Arc<PinnedSlabs>,
    frozen: Arc<FrozenSpans>,
    /// Made at first need. It is urgent, since a thread waits for all that it is given.
    zeroing: OnceLock<Queue>,
}

/// How far a stream's uploads may run ahead of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Lead {
    /// By half of the chunks. The rest is left for other streams.
    #[default]
    Shared,
    /// By all of them, as other threads may be waiting for this upload to be queued.
    Urgent,
}

impl Staging {
    pub(crate) fn new(gpu: &DeviceState) -> Self {
        let chunks = PinnedSlabs::new(gpu, "the staging chunks", CAP);
        let kept = PinnedSlabs::new(gpu, "flags, and the slices that graphs upload", CAP);
        let awaited = PinnedSlabs::new(gpu, "the chunks of awaited downloads", CAP);
        Self {
            chunks,
            kept,
            awaited,
            frozen: FrozenSpans::new(gpu.driver()),
            zeroing: OnceLock::new(),
        }
    }

    pub(crate) fn frozen(&self) -> &Arc<FrozenSpans> {
        &self.frozen
    }

    pub(crate) fn gpu(&self) -> &DeviceState {
        self.chunks.gpu()
    }

    /// A copy of `source`, which is not empty, for a graph.
    pub(crate) fn keep(&self, source: &[u8]) -> Result<KeptBytes> {
        let kept = KeptBytes::new(&self.kept, source.len())?;
        // SAFETY: the memory is idle, ours, and at least as long as the slice.
        unsafe { source.as_ptr().copy_to_nonoverlapping(kept.address().as_host(), source.len()) };
        Ok(kept)
    }

    /// At least `bytes`, which is not zero. Keep it until the work that uses it has finished.
    pub(crate) fn chunk_to_await(&self, bytes: usize) -> Result<KeptBytes> {
        KeptBytes::new(&self.awaited, bytes)
    }

    /// Zeroes ranges of bytes from the start of `run`, which no work uses, and waits for that.
    pub(crate) fn zero(
        &self,
        entered: &Entered,
        run: &MappedRun,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        let queue = match self.zeroing.get() {
            Some(queue) => queue,
            None => {
                let queue = Queue::create(self.gpu(), StreamPriority::HIGHEST)?;
                self.zeroing.get_or_init(|| queue)
            }
        };
        let queued = ranges.iter().try_for_each(|range| {
            assert!(range.end <= run.bytes(), "only mapped bytes are zeroed");
            // SAFETY: the run covers the range, and stays borrowed until the stream has finished.
            unsafe { queue.raw().fill_u8(run.start().byte_add(range.start), 0, range.len()) }
        });
        // The run may be unmapped next, so a failed wait gets a second try.
        queue.synchronize(entered).inspect_err(|_| _ = queue.synchronize(entered))?;
        Ok(queued?)
    }

    /// An upload of many times the cap ends up pinning most of it, and one slab is pinned far faster than
    /// its chunks are singly.
    pub(super) fn pin_ahead_for(&self, entered: &Entered, bytes: usize) -> Result<()> {
        if bytes < 4 * CAP {
            return Ok(());
        }
        let rest = |books: &SlabBooks| Growth::one_slab(books.cap.room() / SMALL_SLAB * SMALL_SLAB);
        match self.chunks.add_slabs(entered, rest) {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            _ => Ok(()),
        }
    }

    /// `None` if only other streams could free one. `check` is given each piece of work that it waits for.
    pub(super) fn chunk(
        &self,
        entered: &Entered,
        queue: &Queue,
        bytes: usize,
        lead: Lead,
        check: impl Fn(&Ticket) -> Result<()>,
    ) -> Result<Option<Lease>> {
        let slabs = &self.chunks;
        let bytes = bytes.next_multiple_of(GRAIN);
        let most_pending = if lead == Lead::Urgent { CAP } else { CAP / 2 };
        loop {
            let pending = slabs.pending_on(queue.timeline().id());
            if pending.as_ref().is_none_or(|(pending, _)| pending + bytes <= most_pending) {
                match slabs.obtain_chunk(entered, bytes) {
                    Ok(None) => {}
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                    outcome => return outcome,
                }
            }
            match pending {
                Some((_, oldest)) => check(&oldest).and_then(|()| oldest.wait(entered))?,
                None => return slabs.reuse(entered, Request::Chunk(bytes)),
            }
        }
    }
}
