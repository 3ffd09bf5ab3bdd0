//! Keeping the footprint down while a program's buffers keep growing.
//!
//! Each larger block leaves a hole that the next will not fit, and no choice of place avoids that. So once
//! many misses have each been the largest yet, idle chunks are moved before more are mapped. A workload that
//! repeats would pay for the same moves each time, so every move that is not for a new size raises the limit.

use super::grow::{Grown, Search};
use super::miss::Miss;
use super::{Hit, Region};
use crate::base::{MIB, Result};
use crate::context::Entered;

/// A program with steady sizes sets only a few records as it starts.
const FEW_RECORDS: u32 = 12;
/// The arena may hold this fraction of its live peak besides, and at least this much.
const SLACK: (u64, u64) = (32, 32 * MIB as u64);
/// A move for a size that has been seen adds this fraction of its bytes to the slack.
const REGRET_DIVISOR: u64 = 64;

#[derive(Default)]
pub(super) struct Outgrowing {
    largest: u64,
    records: u32,
    regret: u64,
}

impl Miss<'_> {
    /// Maps memory for a large block, if the program's buffers keep growing.
    pub(super) fn grow_compactly(&mut self, entered: &Entered) -> Result<Option<Hit>> {
        if self.region != Region::Coarse {
            return Ok(None);
        }
        let mut state = self.lock()?;
        let is_record = self.size > state.outgrowing.largest;
        if is_record {
            state.outgrowing.largest = self.size;
            state.outgrowing.records = state.outgrowing.records.saturating_add(1);
        }
        if state.outgrowing.records <= FEW_RECORDS || state.borrowers.are_left_alone {
            return Ok(None);
        }
        let peak = (state.borrowers.settle() + self.size).max(state.borrowers.peak_live());
        let limit = peak + (peak / SLACK.0).max(SLACK.1) + state.outgrowing.regret;
        let room = limit.saturating_sub(state.reserved.used() as u64);
        if room >= self.size {
            return Ok(None);
        }
        drop(state);
        let Grown::Placed(hit) = self.grow(entered, Search::Compacting { room })? else {
            return Ok(None);
        };
        let mut state = self.arena.lock();
        if !is_record {
            state.outgrowing.regret += self.moved / REGRET_DIVISOR;
        }
        // With the ends of chunks in its heap, the stream's next survivors go there, and pin no more.
        state.lend_all(self.arena.slot, self.stream, usize::MAX);
        Ok(Some(hit))
    }
}
