//! Private pools: which allocations are in one, and what a replay holds in their place.
//!
//! Each replay of a graph uses all that its capture allocated, freed or not, and the history has no
//! replays. So a pool's memory is held for as long as the pool lasts.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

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
    /// The pool of each allocation that is in one.
    members: FxHashMap<usize, PoolId>,
    /// By position, how the bytes in the pools' segments change there.
    changes: BTreeMap<usize, Vec<(PoolId, i128)>>,
    pools: BTreeMap<PoolId, Pool>,
    /// The bytes of the segments that exist at the position reached.
    pub(super) bytes: i128,
    /// By address, the pool and the whole block of each live member.
    live: FxHashMap<u64, (PoolId, Block)>,
}

/// A stream and a size.
type Block = (u64, usize);

/// Two accounts of a pool's memory. Times are steps of the trace.
#[derive(Default)]
struct Pool {
    /// The bytes of its segments now.
    reserved: i128,
    /// What PyTorch's allocator held.
    segments: Account,
    /// What the arena holds as PyTorch's whole allocator, where a capture reuses its blocks whole.
    blocks: Account,
    /// How many of those blocks are idle.
    idle: BTreeMap<Block, usize>,
}

#[derive(Default)]
struct Account {
    held: Vec<Held>,
    /// Those before this have been released.
    first_open: usize,
    bytes: usize,
    peak: usize,
}

impl Account {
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
                Action::Alloc => {
                    if let Some((_, pool)) = private.overlapping(&(range.start..range.start + 1)) {
                        pools.members.insert(position, pool);
                    }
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
            pool.segments.take(change as usize, step);
        } else if pool.reserved == 0 {
            pool.segments.release(step);
            pool.blocks.release(step);
            pool.idle.clear();
        }
    }

    /// Takes each entry in order, with the steps that come before it. Says whether it allocates in a pool.
    pub(super) fn follow(&mut self, position: usize, entry: &Entry, step: usize) -> bool {
        for (id, change) in self.changes.remove(&position).into_iter().flatten() {
            self.resize(id, change, step);
        }
        if entry.action == Action::Free
            && let Some((id, block)) = self.live.remove(&entry.address)
        {
            *self.pools.entry(id).or_default().idle.entry(block).or_default() += 1;
        }
        let Some(&id) = self.members.get(&position) else { return false };
        let block = self.pools.entry(id).or_default().block_for(entry, step);
        self.live.insert(entry.address, (id, block));
        true
    }

    /// The pools, and what a replay holds for them: the larger account of each.
    pub(super) fn finish(self) -> (Vec<PrivatePool>, Vec<Held>) {
        let (mut pools, mut held) = (Vec::new(), Vec::new());
        for (id, Pool { segments, blocks, .. }) in self.pools {
            let bytes = segments.peak;
            let larger = if blocks.peak > bytes { blocks } else { segments };
            pools.push(PrivatePool { id, bytes, replayed_bytes: larger.peak });
            held.extend(larger.held);
        }
        pools.sort_by_key(|pool| std::cmp::Reverse(pool.bytes));
        (pools, held)
    }
}

impl Pool {
    /// The rule of the hook's `GraphPools::reuse`: the smallest idle block of at most twice the size.
    fn block_for(&mut self, entry: &Entry, step: usize) -> Block {
        let exact = (entry.stream, entry.bytes);
        let mut fitting =
            self.idle.range_mut(exact..=(entry.stream, entry.bytes.saturating_mul(2)));
        let Some((&block, count)) = fitting.next() else {
            self.blocks.take(entry.bytes, step);
            return exact;
        };
        *count -= 1;
        if *count == 0 {
            self.idle.remove(&block);
        }
        block
    }
}
