//! Memory that has left its heap while work may still use it, and having a stream wait for that work.

use rangemap::RangeSet;
use smallvec::smallvec;

use super::miss::Miss;
use super::state::{ArenaInner, ArenaState, Mode};
use super::{Block, Region};
use crate::base::{ErrorKind, Result};
use crate::context::{ParkedItem, StreamId, Ticket, Tickets, last_of_each_stream};
use crate::fit::{Span, length, overlap};
use crate::runtime::Stream;

pub(super) struct ParkedSpan {
    pub(super) region: Region,
    pub(super) span: Span,
    /// For a buffer that was dropped while other streams used it, the stream that had allocated it.
    pub(super) origin: Option<StreamId>,
}

impl Stream {
    /// Frees a block of this stream's that other streams may still be using, and makes none of them wait.
    /// It gives the block back if its arena is for graphs, whose memory stays with its branch.
    pub(crate) fn park_block(&self, block: Block, work: Tickets) -> Result<(), Block> {
        let arena = self.heaps().with(block.slot(), |heap| heap.owner.clone());
        let Some(arena) = arena.filter(|arena| arena.mode == Mode::Shared) else {
            return Err(block);
        };
        let mut state = arena.lock();
        let (region, span) = self.heaps().remove_block(block);
        state.parked.push(work, ParkedSpan { region, span, origin: Some(self.id()) });
        let ended = state.note_free(arena.slot, self.heaps());
        drop(state);
        arena.shrink_after(ended);
        Ok(())
    }
}

impl ArenaInner {
    /// The work on all that is parked.
    pub(super) fn parked_work(&self) -> Vec<Ticket> {
        self.lock().parked.all_work().into_vec()
    }
}

impl ArenaState {
    pub(super) fn parked_bytes(&self) -> u64 {
        self.parked.iter().map(|parked| length(&parked.item.span)).sum()
    }

    /// The first place of `size` that would be free for `stream`, if the spans that `may_wait_for` accepts
    /// came free in the order that they were parked. Gives the work that it lies behind too.
    fn oldest_place(
        &self,
        stream: StreamId,
        size: u64,
        may_wait_for: impl Fn(&ParkedItem<ParkedSpan>) -> bool,
    ) -> Option<(Span, Tickets)> {
        let mut candidates = self.parked.oldest_first();
        candidates.retain(|parked| !parked.is_usable_on(stream) && may_wait_for(parked));
        candidates.first()?;
        let mut free = self
            .spaces
            .each_ref()
            .map(|space| RangeSet::from_iter(space.idle.gaps(0).map(|gap| gap.span)));
        for parked in self.parked.iter().filter(|parked| parked.is_usable_on(stream)) {
            free[parked.item.region as usize].insert(parked.item.span.clone());
        }
        for (index, parked) in candidates.iter().enumerate() {
            let free = &mut free[parked.item.region as usize];
            free.insert(parked.item.span.clone());
            let place = free.get(&parked.item.span.start).expect("it has just been added");
            if length(place) >= size {
                let within = candidates[..=index].iter().filter(|it| lies_in(it, place));
                return Some((place.clone(), last_of_each_stream(within.flat_map(|it| &it.work))));
            }
        }
        None
    }
}

fn lies_in(parked: &ParkedItem<ParkedSpan>, place: &Span) -> bool {
    !overlap(&parked.item.span, place).is_empty()
}

/// Each of these says whether the stream has gained any memory.
impl Miss<'_> {
    fn was_ours(&self, parked: &ParkedItem<ParkedSpan>) -> bool {
        parked.item.origin == Some(self.stream.id())
    }

    /// For a producer that runs far ahead of its consumers. It leaves one buffer in flight, for overlap.
    pub(super) fn follow_dropped_if_far_ahead(&self) -> Result<bool> {
        let state = self.lock()?;
        let ours = state.parked.iter().filter(|parked| self.was_ours(parked));
        let (count, bytes) = ours.fold((0, 0), |(n, sum), it| (n + 1, sum + length(&it.item.span)));
        if count < 2 || bytes < self.arena.policy.most_run_ahead() {
            return Ok(false);
        }
        let place = state.oldest_place(self.stream.id(), self.size, |it| self.was_ours(it));
        drop(state);
        place.map_or(Ok(false), |(place, work)| self.follow(&work, |it| lies_in(it, &place)))
    }

    /// Takes back buffers that the stream has dropped: the oldest that make a place, or else all. So the
    /// host never waits for those, whoever is reading them.
    pub(super) fn follow_dropped(&self) -> Result<bool> {
        let state = self.lock()?;
        let id = self.stream.id();
        if let Some((place, work)) = state.oldest_place(id, self.size, |it| self.was_ours(it)) {
            drop(state);
            return self.follow(&work, |it| lies_in(it, &place));
        }
        let ours = state.parked.iter().filter(|it| self.was_ours(it) && !it.is_usable_on(id));
        let work = last_of_each_stream(ours.flat_map(|it| &it.work));
        drop(state);
        self.follow(&work, |it| self.was_ours(it))
    }

    /// Takes a place that only `streams` are still using.
    pub(super) fn follow_streams(&self, streams: &[StreamId]) -> Result<bool> {
        let id = self.stream.id();
        let may_wait_for = |work: &Ticket| {
            streams.contains(&work.stream()) || work.stream() == id || work.is_known_finished()
        };
        let place = self.lock()?.oldest_place(id, self.size, |it| it.work.iter().all(may_wait_for));
        place.map_or(Ok(false), |(place, work)| self.follow(&work, |it| lies_in(it, &place)))
    }

    /// Has the stream wait for `work`, and parks on that stream alone the wanted spans that this covers.
    fn follow(
        &self,
        work: &[Ticket],
        is_wanted: impl Fn(&ParkedItem<ParkedSpan>) -> bool,
    ) -> Result<bool> {
        if work.is_empty() {
            return Ok(false);
        }
        match work.iter().try_for_each(|work| self.stream.queue().wait_for(work)) {
            // A stream that its owner is capturing cannot be waited for.
            Err(error) if error.kind() == ErrorKind::Capture => return Ok(false),
            waited => waited?,
        }
        let is_covered = |ticket: &Ticket| {
            ticket.is_known_finished()
                || ticket.stream() == self.stream.id()
                || work.iter().any(|it| it.stream() == ticket.stream() && it.epoch >= ticket.epoch)
        };
        let mut state = self.lock()?;
        let covered = state.parked.take_if(|it| is_wanted(it) && it.work.iter().all(is_covered));
        let has_gained = !covered.is_empty();
        for parked in covered {
            let after_waits = smallvec![self.stream.timeline().ticket()];
            state.parked.push(after_waits, ParkedSpan { origin: None, ..parked.item });
        }
        Ok(has_gained)
    }
}
