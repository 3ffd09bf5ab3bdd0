//! Sharing PCIe between streams.
//!
//! A copy engine stays with one stream for as long as that has a copy ready, whatever the priorities, so
//! a few bytes can wait behind gigabytes. It turns to the other streams when the next operation is no
//! copy. A long transfer is therefore cut into turns, with a store of one word between them. The word is
//! in the target, where the next turn overwrites it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cuda_driver::{BatchedCopy, DevicePtr};
use smallvec::SmallVec;

use crate::base::{Epoch, KIB, MIB, Mutex, Rank, Result};
use crate::context::{Progress, Queue, Ticket};

/// A smaller transfer is queued as it is.
pub(crate) const LEAST_IN_TURNS: usize = 64 * KIB;
/// The most cuts that a stream has queued. Each adds two operations, and the host blocks when a stream
/// has about a thousand.
const MOST_CUTS: usize = 256;

/// How many bytes a stream copies before it gives way.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Turn(pub(crate) usize);

impl Turn {
    /// 0.3 ms of PCIe 5. The store after it costs a hundredth of that.
    pub(crate) const SHORTEST: Self = Self(16 * MIB);
}

/// A stream's record of its turns.
pub(crate) struct Turns {
    /// What it has copied since it last gave way.
    bytes: AtomicUsize,
    /// How often each transfer that may still be queued was cut, oldest first.
    cuts: Mutex<VecDeque<(Epoch, usize)>>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { bytes: 0.into(), cuts: Mutex::new(Rank::Transfer, VecDeque::new()) }
    }
}

impl Queue {
    /// The turn for a transfer of `total` bytes whose caller must not be made to wait. It is longer
    /// the more is queued. Call this just before the submission.
    pub(crate) fn plan_turns(&self, total: usize) -> Result<Turn> {
        let Turn(shortest) = Turn::SHORTEST;
        if total <= shortest {
            return Ok(Turn::SHORTEST);
        }
        let entered = &self.gpu().enter()?;
        let timeline = self.timeline();
        let cuts = &self.turns().cuts;
        // Half is left for later transfers.
        let turn_beside = |cuts: &VecDeque<(Epoch, usize)>| {
            let allowed = (MOST_CUTS - cuts.iter().map(|(_, count)| count).sum::<usize>()) / 2;
            total.div_ceil(allowed + 1).next_multiple_of(shortest)
        };
        let oldest_in_the_way = || {
            let mut cuts = cuts.lock();
            cuts.retain(|&(epoch, _)| !timeline.is_known_finished(epoch));
            let oldest = cuts.front().filter(|_| turn_beside(&cuts) > shortest);
            oldest.map(|&(epoch, _)| Ticket::new(timeline, epoch))
        };
        while oldest_in_the_way().is_some_and(|work| work.poll(entered).unwrap_or(false)) {}
        let mut cuts = cuts.lock();
        let turn = turn_beside(&cuts);
        if turn < total {
            cuts.push_back((timeline.now(), (total - 1) / turn));
        }
        Ok(Turn(turn))
    }

    /// Counts `bytes` that are about to be copied, and says whether they begin a new turn. The count
    /// runs on from one call to the next, as many short copies hold the engine like one long one.
    pub(crate) fn begins_turn(&self, bytes: usize, Turn(turn): Turn) -> bool {
        let before = self.turns().bytes.fetch_add(bytes, Relaxed);
        let is_over = before > 0 && before + bytes > turn;
        if is_over {
            self.turns().bytes.store(bytes, Relaxed);
        }
        is_over
    }

    /// Lets other streams' copies go first.
    ///
    /// # Safety
    /// The stream is not capturing, its kernels may write `bytes` at `to`, and those are about to be
    /// overwritten.
    pub(crate) unsafe fn give_way(&self, to: DevicePtr, bytes: usize) {
        const WORD: usize = size_of::<u32>();
        let skipped = to.as_raw().wrapping_neg() as usize % WORD;
        if skipped + WORD <= bytes {
            // Without the store, other streams only wait longer.
            // SAFETY: the word is aligned, and the caller vouches for it.
            _ = unsafe { self.raw().write_u32(to.byte_add(skipped), 0) };
        }
    }

    /// Passes the copies, or their pieces, to `queue_all`, a turn at a time.
    ///
    /// # Safety
    /// As [`Queue::give_way`], for each target. None is also a source.
    pub(crate) unsafe fn in_turns(
        &self,
        copies: &[BatchedCopy],
        turn: Turn,
        queue_all: impl Fn(&[BatchedCopy]) -> Result<()>,
    ) -> Result<()> {
        let mut pieces = SmallVec::<[BatchedCopy; 1]>::new();
        for &BatchedCopy { from, to, bytes } in copies {
            for offset in (0..bytes).step_by(turn.0) {
                let to = to.byte_add(offset);
                let bytes = turn.0.min(bytes - offset);
                if self.begins_turn(bytes, turn) {
                    queue_all(&std::mem::take(&mut pieces))?;
                    // SAFETY: passed on to the caller.
                    unsafe { self.give_way(to, bytes) };
                }
                pieces.push(BatchedCopy { from: from.byte_add(offset), to, bytes });
            }
        }
        queue_all(&pieces)
    }

    /// Queues a copy between the device and pinned memory.
    ///
    /// # Safety
    /// As [`Queue::in_turns`] and [`cuda_driver::Stream::copy`].
    #[inline]
    pub(crate) unsafe fn copy_in_turns(
        &self,
        from: DevicePtr,
        to: DevicePtr,
        bytes: usize,
        turn: Turn,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            if bytes < LEAST_IN_TURNS {
                return Ok(self.raw().copy(from, to, bytes)?);
            }
            self.in_turns(&[BatchedCopy { from, to, bytes }], turn, |pieces| {
                Ok(pieces.iter().try_for_each(|it| self.raw().copy(it.from, it.to, it.bytes))?)
            })
        }
    }
}
