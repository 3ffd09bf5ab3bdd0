//! Giving all of an arena's memory back for a while, and keeping its addresses.

use super::state::{ArenaState, Core, Mode};
use crate::backing::{Backup, Keep, MappedRun};
use crate::base::{Backoff, Error, ErrorKind, Guard, Result, slow_path};
use crate::context::Phase;
use crate::fit::{Span, length};
use crate::memory::{Loan, note_discard};
use crate::runtime::Region;

pub(super) fn asleep() -> Error {
    Error::of(ErrorKind::Asleep, "the arena is asleep; wake it first")
}

impl ArenaState {
    fn set_phase(&mut self, core: &Core, phase: Phase) {
        self.phase = phase;
        if phase == Phase::Asleep {
            core.gate.settle();
        }
        for heaps in self.borrowers.iter() {
            heaps.with(core.slot, |heap| heap.is_asleep = phase != Phase::Awake);
        }
    }

    /// What the chunks hold apart from idle memory, in address order.
    fn spans_in_use(&self) -> Vec<Span> {
        let mut in_use = Vec::new();
        for space in &self.spaces {
            let mut idle = Vec::from_iter(space.idle.gaps(0).map(|gap| gap.span));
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

/// A hole between live blocks is skipped from this size on. A smaller one costs less to copy.
const WORTH_SKIPPING: u64 = 256 << 10;

impl Core {
    /// The lock, once no other thread is mapping, unmapping, or in a sleep or a wake.
    pub(super) fn lock_when_still(&self) -> Guard<'_, ArenaState> {
        let mut backoff = Backoff::default();
        loop {
            let state = self.lock();
            if !matches!(state.phase, Phase::Changing(_)) && state.operations_in_flight == 0 {
                return state;
            }
            drop(state);
            backoff.pause();
        }
    }

    /// Takes the arena out of `from`, and says whether it was there.
    fn begin_change(&self, from: Phase) -> Result<bool> {
        Loan::end_all_of_this_thread();
        let mut state = Phase::lock_settled(|| self.lock(), |state| state.phase)?;
        let begins = state.phase == from;
        if begins {
            state.set_phase(self, Phase::changing());
        }
        Ok(begins)
    }

    pub(super) fn sleep(&self, keep: Keep<'_>) -> Result<()> {
        self.require_chunks("sleep")?;
        let _span = slow_path!("sleep", holder = self.mode.name());
        if !self.begin_change(Phase::Awake)? {
            return Ok(());
        }
        let waited = self.gate.close_and_wait();
        Backoff::until(|| self.lock().operations_in_flight == 0);
        let outcome = waited.and_then(|()| self.unmap_all(keep));
        // If waking fails too, the arena stays asleep, and a later wake completes the job.
        if outcome.is_ok() || self.wake_up().is_err() {
            self.lock().set_phase(self, Phase::Asleep);
        }
        outcome
    }

    pub(super) fn wake(&self) -> Result<()> {
        let _span = slow_path!("wake", holder = self.mode.name());
        if !self.begin_change(Phase::Asleep)? {
            return Ok(());
        }
        self.gate.unsettle();
        let Err(error) = self.wake_up() else { return Ok(()) };
        let mut state = self.lock();
        state.set_phase(self, Phase::Asleep);
        let needed = state.spaces.iter().map(|space| space.chunks.bytes()).sum::<u64>();
        let shortage = state.shortage(self.mode, needed as usize);
        drop(state);
        Err(self.gpu.explain(error, shortage))
    }

    pub(super) fn require_chunks(&self, feature: &str) -> Result<()> {
        if self.mode != Mode::PassThrough {
            return Ok(());
        }
        let message = format!("an arena in pass-through mode does not offer {feature}");
        Err(Error::of(ErrorKind::NotSupported, message))
    }

    /// Drops the chunks that no live block touches.
    fn release_unused(&self) -> Result<()> {
        if self.mode == Mode::GraphPool && self.lock().graphs > 0 {
            return Ok(());
        }
        self.lock().withdraw_all(self.slot, WORTH_SKIPPING, None);
        self.poll_parked()?;
        let state = self.lock();
        let idle = state.idle_chunks(self.policy.granularity);
        self.release(state, idle).map(drop)
    }

    fn unmap_all(&self, keep: Keep<'_>) -> Result<()> {
        self.release_unused()?;
        let mut state = self.lock();
        let (in_use, mut mappings) = (state.spans_in_use(), Vec::new());
        for region in Region::ALL {
            let chunks = state.space(region).chunks.values_mut();
            mappings.extend(chunks.filter_map(|mapping| Some((region, mapping.take()?))));
        }
        drop(state);
        mappings.sort_unstable_by_key(|(_, mapping)| mapping.address());
        // Everything is saved before anything is unmapped, as saving is the likelier to fail.
        let (mut outcome, mut released) = (Ok(()), 0);
        if !keep.discards() {
            let saved =
                Backup::save(&self.staging, keep, &in_use, mappings.iter().map(|(_, it)| it));
            outcome = saved.map(|backup| self.lock().backup = backup);
        }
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
            note_discard(&self.gpu, &self.gate);
        }
        let mut state = self.lock();
        state.reserved.refund(released);
        mappings
            .into_iter()
            .for_each(|(region, mapping)| state.space(region).replace_chunk(mapping));
        outcome
    }

    fn wake_up(&self) -> Result<()> {
        let is_unmapped = |(span, mapping): (Span, &Option<_>)| mapping.is_none().then_some(span);
        if self
            .lock()
            .spaces
            .iter()
            .flat_map(|space| space.chunks.iter())
            .any(|it| is_unmapped(it).is_some())
        {
            self.release_unused()?;
        }
        let mut state = self.lock();
        let mut runs = Vec::new();
        for region in Region::ALL {
            let chunks = Vec::from_iter(state.space(region).chunks.iter().filter_map(is_unmapped));
            let adjacent = chunks.chunk_by(|lower, upper| lower.end == upper.start);
            runs.extend(adjacent.map(|run| (region, run.to_vec())));
        }
        runs.sort_unstable_by_key(|(_, run)| run[0].start);
        let addresses = state.spaces.each_ref().map(|space| space.addresses.clone());
        let (grants, backup) = (state.grants.clone(), std::mem::take(&mut state.backup));
        drop(state);

        let bytes = runs.iter().flat_map(|(_, run)| run).map(length).sum::<u64>() as usize;
        let map = |(region, run): &(Region, Vec<Span>)| {
            self.map(&addresses[*region as usize], run, &grants)
        };
        // Meanwhile the cap may have been lowered, or graphs may have taken some of it.
        let is_charged = self.lock().reserved.charge(bytes);
        let mapped = if is_charged {
            self.gpu.with_reclaim(bytes, || runs.iter().map(map).collect::<Result<Vec<_>>>())
        } else {
            Err(Error::of(ErrorKind::OutOfMemory, "the cap has no room for the sleeping buffers"))
        };
        let restored = mapped.and_then(|mapped| backup.restore(&self.staging, mapped, ()));
        let mut state = self.lock();
        let (mapped, ()) = match restored {
            Ok(restored) => restored,
            Err(error) => {
                state.reserved.refund(if is_charged { bytes } else { 0 });
                state.backup = backup;
                return Err(error);
            }
        };
        for ((region, _), run) in runs.iter().zip(mapped) {
            MappedRun::into_mappings(run)
                .into_iter()
                .for_each(|it| state.space(*region).replace_chunk(it));
        }
        state.note_reserved();
        self.gate.open();
        state.set_phase(self, Phase::Awake);
        drop(state);
        backup.release();
        Ok(())
    }
}
