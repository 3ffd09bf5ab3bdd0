//! Giving all of an arena's memory back for a while, and keeping its addresses.

use std::time::Duration;

use cuda_driver::Mapping;

use super::state::{ArenaInner, ArenaState, Mode};
use super::{HeapSlot, Region};
use crate::base::{Error, ErrorKind, Result};
use crate::context::Entered;
use crate::fit::{Span, length};
use crate::memory::note_discard;
use crate::sleep::{Backup, Keep, SleepingMemory};

impl ArenaState {
    /// Whether or not they have memory.
    fn chunk_bytes(&self) -> u64 {
        self.spaces.iter().map(|space| space.chunks.bytes()).sum()
    }

    /// Takes the mappings out, in address order, to be used with the lock open.
    fn take_mappings(&mut self) -> Vec<(Region, Mapping)> {
        let mut mappings = Vec::new();
        for region in Region::ALL {
            let chunks = self.space(region).chunks.values_mut();
            mappings.extend(chunks.filter_map(|mapping| Some((region, mapping.take()?))));
        }
        mappings.sort_unstable_by_key(|(_, mapping)| mapping.address());
        mappings
    }

    fn put_back(&mut self, mappings: impl IntoIterator<Item = (Region, Mapping)>) {
        for (region, mapping) in mappings {
            self.space(region).replace_chunk(mapping);
        }
    }

    /// The chunks that have no memory, in runs that lie end to end, in address order.
    fn unmapped_runs(&self) -> Vec<(Region, Vec<Span>)> {
        let mut runs = Vec::new();
        for region in Region::ALL {
            let chunks = self.spaces[region as usize].chunks.iter();
            let chunks =
                Vec::from_iter(chunks.filter(|(_, it)| it.is_none()).map(|(span, _)| span));
            let adjacent = chunks.chunk_by(|lower, upper| lower.end == upper.start);
            runs.extend(adjacent.map(|run| (region, run.to_vec())));
        }
        runs.sort_unstable_by_key(|(_, run)| run[0].start);
        runs
    }

    /// What the chunks hold apart from free memory and graphs' dropped temporaries, in address order.
    fn spans_in_use(&self, slot: HeapSlot) -> Vec<Span> {
        let mut in_use = Vec::new();
        for region in Region::ALL {
            let space = &self.spaces[region as usize];
            let mut idle = Vec::from_iter(space.idle.gaps(0).map(|gap| gap.span));
            idle.extend(self.kept_by_graphs.iter().cloned());
            for heaps in self.borrowers.iter() {
                let finished = heaps.timeline().finished();
                heaps.with(slot, |heap| {
                    idle.extend(heap.fit(region, finished).gaps(0).map(|gap| gap.span));
                });
            }
            idle.sort_unstable_by_key(|span| span.start);
            for (chunk, _) in space.chunks.iter() {
                let touching = &idle[idle.partition_point(|span| span.end <= chunk.start)..];
                let mut start = chunk.start;
                for gap in touching.iter().take_while(|gap| gap.start < chunk.end) {
                    in_use.push(start..gap.start);
                    start = gap.end;
                }
                in_use.push(start..chunk.end);
            }
        }
        in_use.retain(|span| !span.is_empty());
        in_use.sort_unstable_by_key(|span| span.start);
        in_use
    }
}

/// A smaller hole between live blocks stays with its stream.
const WORTH_WITHDRAWING: u64 = 256 << 10;

impl ArenaInner {
    pub(super) fn sleep(&self, keep: Keep<'_>) -> Result<()> {
        self.sleep.sleep(self, keep)
    }

    pub(super) fn wake(&self) -> Result<()> {
        let Err(error) = self.sleep.wake(self) else { return Ok(()) };
        let entered = self.gpu.enter()?;
        let of_graphs: u64 =
            self.graph_heaps.asleep().iter().map(|it| it.lock().chunk_bytes()).sum();
        let mut state = self.lock();
        let needed = state.chunk_bytes() + of_graphs;
        let shortage = state.shortage(self.mode, needed as usize);
        drop(state);
        // Only now, since the hook may sleep or wake something to make room.
        Err(self.gpu.explain(&entered, error, shortage))
    }

    /// Drops the chunks that no live block touches.
    fn release_unused(&self, entered: &Entered) -> Result<()> {
        let mut state = self.lock();
        if state.graphs == 0 {
            state.withdraw_all(self.slot, WORTH_WITHDRAWING, None);
        } else if self.mode == Mode::GraphPool {
            return Ok(());
        }
        drop(state);
        self.poll_parked(entered)?;
        self.release(entered, |_, idle| idle).map(drop)
    }

    fn map_and_restore(&self, entered: &Entered, backup: &Backup) -> Result<()> {
        self.release_unused(entered)?;
        let runs = self.lock().unmapped_runs();
        let bytes = runs.iter().flat_map(|(_, run)| run).map(length).sum::<u64>() as usize;
        // Meanwhile the cap may have been lowered, or others under it may have taken some of it.
        let claim = self.claim(entered, bytes)?.ok_or_else(|| {
            Error::of(ErrorKind::OutOfMemory, "the cap has no room for the sleeping buffers")
        })?;
        let _mappings = self.mappings.shared();
        let mut state = self.lock();
        state.reserved.adopt(claim);
        let addresses = state.spaces.each_ref().map(|space| space.addresses.clone());
        let grants = state.grants.clone();
        drop(state);

        let map = |(region, run): &(Region, Vec<Span>)| {
            self.map(entered, &addresses[*region as usize], run, &grants, &mut Vec::new())
        };
        let mapped = self.gpu.with_reclaim(entered, bytes, || runs.iter().map(map).collect());
        let restored = mapped.and_then(|mapped| backup.restore(entered, &self.staging, mapped, ()));
        let mut state = self.lock();
        let (mapped, ()) = restored.inspect_err(|_| state.reserved.refund(bytes))?;
        for ((region, _), run) in runs.iter().zip(mapped) {
            state.put_back(run.into_mappings().into_iter().map(|mapping| (*region, mapping)));
        }
        state.reserved.note_peak();
        Ok(())
    }
}

impl SleepingMemory for ArenaInner {
    fn name(&self) -> &'static str {
        // The user wakes graphs' own heaps by waking the default arena.
        if self.mode == Mode::Graphs { Mode::Shared } else { self.mode }.name()
    }

    fn set_asleep(&self, is_asleep: bool) {
        for heaps in self.lock().borrowers.iter() {
            heaps.with(self.slot, |heap| heap.is_asleep = is_asleep);
        }
    }

    fn wait_until_unused(&self, _: &Entered) -> Result<()> {
        self.in_flight.wait_for_holders(Duration::MAX);
        Ok(())
    }

    fn save(&self, entered: &Entered, keep: Keep<'_>) -> Result<Backup> {
        self.graph_heaps.sleep()?;
        self.release_unused(entered)?;
        if keep.discards() {
            return Ok(Backup::default());
        }
        let _mappings = self.mappings.shared();
        let mut state = self.lock();
        let in_use = state.spans_in_use(self.slot);
        let mappings = state.take_mappings();
        drop(state);
        let saved =
            Backup::save(entered, &self.staging, keep, &in_use, mappings.iter().map(|(_, it)| it));
        self.lock().put_back(mappings);
        saved
    }

    fn unmap(&self, _: &Entered, keep: Keep<'_>) -> Result<()> {
        let _mappings = self.mappings.shared();
        let mut mappings = self.lock().take_mappings();
        let mut outcome = Ok(());
        let mut released = 0;
        while outcome.is_ok()
            && let Some((region, mapping)) = mappings.pop()
        {
            let bytes = mapping.size();
            match mapping.unmap() {
                Ok(()) => released += bytes,
                Err(rejected) => {
                    mappings.push((region, rejected.value));
                    outcome = Err(rejected.error.into());
                }
            }
        }
        // A sleep that fails part way has lost contents too.
        if keep.discards() && released > 0 {
            note_discard(&self.gpu, self.gate());
        }
        let mut state = self.lock();
        state.reserved.refund(released);
        state.put_back(mappings);
        outcome
    }

    fn remap(&self, entered: &Entered, backup: &Backup) -> Result<()> {
        self.graph_heaps.wake_with(|| {
            let is_mapped = self.lock().unmapped_runs().is_empty();
            if is_mapped { Ok(()) } else { self.map_and_restore(entered, backup) }
        })
    }
}
