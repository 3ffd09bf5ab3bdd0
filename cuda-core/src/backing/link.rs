//! Sharing PCIe between streams.
//!
//! A copy engine stays with one stream for as long as that has a copy ready, whatever the priorities, so
//! a few bytes can wait behind gigabytes. It turns to the other streams when the next operation is no
//! copy. A long transfer is therefore cut into turns, with a store of one word between them. The word is
//! in the target, where the next turn overwrites it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use cuda_driver::{BatchedCopy, DevicePtr};
use smallvec::SmallVec;

use crate::base::{KIB, MIB, Result};
use crate::context::Queue;

/// A smaller transfer is queued as it is.
pub(crate) const LEAST_IN_TURNS: usize = 64 * KIB;
/// 0.3 ms of PCIe 5. The store after it costs a hundredth of that.
const TURN: usize = 16 * MIB;
/// The host blocks when a stream has about a thousand operations queued.
const MOST_TURNS: usize = 128;

/// The bytes in each turn of a transfer of `total`.
pub(crate) fn turn_for(total: usize) -> usize {
    total.div_ceil(MOST_TURNS).next_multiple_of(TURN).max(TURN)
}

impl Queue {
    /// Counts `bytes` that are about to be copied, and says whether they begin a new turn. The count
    /// runs on from one call to the next, as many short copies hold the engine like one long one.
    pub(crate) fn begins_turn(&self, bytes: usize, turn: usize) -> bool {
        let before = self.bytes_in_turn().fetch_add(bytes, Relaxed);
        let is_over = before > 0 && before + bytes > turn;
        if is_over {
            self.bytes_in_turn().store(bytes, Relaxed);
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
        queue_all: impl Fn(&[BatchedCopy]) -> Result<()>,
    ) -> Result<()> {
        let turn = turn_for(copies.iter().map(|copy| copy.bytes).sum());
        let mut pieces = SmallVec::<[BatchedCopy; 1]>::new();
        for &BatchedCopy { from, to, bytes } in copies {
            for offset in (0..bytes).step_by(turn) {
                let to = to.byte_add(offset);
                let bytes = turn.min(bytes - offset);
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
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            if bytes < LEAST_IN_TURNS {
                return Ok(self.raw().copy(from, to, bytes)?);
            }
            self.in_turns(&[BatchedCopy { from, to, bytes }], |pieces| {
                Ok(pieces.iter().try_for_each(|it| self.raw().copy(it.from, it.to, it.bytes))?)
            })
        }
    }
}
