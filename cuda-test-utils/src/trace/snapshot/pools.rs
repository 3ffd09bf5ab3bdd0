//! Private pools: which allocations are in one, and what a replay holds in their place.
//!
//! Each replay of a graph uses all that its capture allocated, freed or not, and the history has no
//! replays. So a pool's memory is held for as long as the pool lasts.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::ranges::Ranges;
use super::records::{Action, Entry, Segment};
use crate::trace::PrivatePool;
use crate::trace::allocations::Held;

/// `None` stands for the pools that were released before the snapshot, which has only the IDs of
/// those that remain.
type PoolId = Option<[u64; 2]>;

/// The pools of a history. Times are positions in it.
#[derive(Default)]
pub(super) struct Pools {
    /// The allocations that are in one.
    members: FxHashSet<usize>,
    /// By position, how the bytes in the pools' segments change there.
    changes: BTreeMap<usize, Vec<(PoolId, i128)>>,
    pools: BTreeMap<PoolId, Pool>,
    /// The bytes of the segments that exist at the position reached.
    pub(super) bytes: i128,
}

/// Times are steps of the trace.
#[derive(Default)]
struct Pool {
    /// The bytes of its segments now.
    reserved: i128,
    held: Vec<Held>,
    /// Those before this have been released.
    first_open: usize,
    /// What has been taken since then.
    bytes: usize,
    peak: usize,
}

impl Pool {
    fn take(&mut self, bytes: usize, step: usize) {
        self.held.push(Held { bytes, from: step, until: None });
        self.bytes = self.bytes.saturating_add(bytes);
        self.peak = self.peak.max(self.bytes);
    }

    fn release(&mut self, step: usize) {
        for held in &mut self.held[self.first_open..] {
            held.until = Some(step);
        }
        (self.first_open, self.bytes) = (self.held.len(), 0);
    }
}

impl Pools {
    /// Follows the history backwards from the segments that it ended with.
    pub(super) fn find(history: &[Entry], segments: &[Segment]) -> Self {
        let mut private = Ranges::<PoolId>::new();
        for segment in segments.iter().filter(|segment| segment.pool.is_some()) {
            private.insert(segment.range.clone(), segment.pool);
        }
        let mut first_captures = FxHashMap::default();
        for (position, entry) in history.iter().enumerate().filter(|(_, it)| it.begins_capture) {
            first_captures.entry(entry.stream).or_insert(position);
        }

        let mut pools = Self::default();
        let size = |range: &Range<u64>| i128::from(range.end - range.start);
        for (position, entry) in history.iter().enumerate().rev() {
            let range = entry.range();
            match entry.action {
                Action::Alloc if private.overlapping(&(range.start..range.start + 1)).is_some() => {
                    pools.members.insert(position);
                }
                Action::Reserve => {
                    // An expandable segment is mapped in parts.
                    while let Some((found, pool)) = private.remove_overlapping(&range) {
                        private.insert(found.start..range.start, pool);
                        private.insert(range.end..found.end, pool);
                        let mapped = found.start.max(range.start)..found.end.min(range.end);
                        pools.changes.entry(position).or_default().push((pool, size(&mapped)));
                    }
                }
                // Nothing names a released segment's pool, but a stream that captures has little else.
                Action::Release
                    if first_captures.get(&entry.stream).is_some_and(|&at| at < position)
                        && private.overlapping(&range).is_none() =>
                {
                    pools.changes.entry(position).or_default().push((None, -size(&range)));
                    private.insert(range, None);
                }
                _ => {}
            }
        }
        for (range, pool) in private.into_entries() {
            pools.resize(pool, size(&range), 0);
        }
        pools
    }

    fn resize(&mut self, id: PoolId, change: i128, step: usize) {
        self.bytes += change;
        let pool = self.pools.entry(id).or_default();
        pool.reserved += change;
        if change > 0 {
            pool.take(change as usize, step);
        } else if pool.reserved == 0 {
            pool.release(step);
        }
    }

    /// Takes each position in order, with the steps that come before it. Says whether it allocates in a pool.
    pub(super) fn follow(&mut self, position: usize, step: usize) -> bool {
        for (id, change) in self.changes.remove(&position).into_iter().flatten() {
            self.resize(id, change, step);
        }
        self.members.contains(&position)
    }

    /// The pools, and what a replay holds for them.
    pub(super) fn finish(self) -> (Vec<PrivatePool>, Vec<Held>) {
        let (mut pools, mut held) = (Vec::new(), Vec::new());
        for (id, pool) in self.pools {
            pools.push(PrivatePool { id, bytes: pool.peak });
            held.extend(pool.held);
        }
        pools.sort_by_key(|pool| std::cmp::Reverse(pool.bytes));
        (pools, held)
    }
}
