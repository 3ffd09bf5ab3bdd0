//! Lending idle memory to heaps, and taking it back. Nothing here calls the driver.

use smallvec::{SmallVec, smallvec};

use super::parking::ParkedSpan;
use super::policy::Policy;
use super::state::ArenaState;
use super::{Heap, HeapSlot, Hit, Region, StreamHeaps};
use crate::base::Epoch;
use crate::context::{Progress, StreamId, Ticket};
use crate::fit::{Fit, Gap, Span, length};
use crate::runtime::Stream;

/// The most blocks that are taken from a heap under one hold of its lock.
const BATCH: usize = 64;

/// A span on its way to a heap, and the epoch in which that heap's stream last uses it.
pub(super) type LentSpan = (Span, Epoch);

/// The parts of some free blocks, each with the epoch in which its last use ends.
#[derive(Default)]
struct Taken {
    parts: SmallVec<[(Region, Span, Epoch); 8]>,
    blocks: usize,
}

/// Takes a batch of a heap's free blocks: those at the ends of its ranges, and its holes of at
/// least `least_hole`.
fn take_free_blocks(
    heap: &mut Heap,
    regions: &[Region],
    least_hole: u64,
    finished: Epoch,
) -> Taken {
    let mut taken = Taken::default();
    for &region in regions {
        let fit = heap.fit(region, finished);
        if !fit.has_free_blocks() {
            continue;
        }
        let most = BATCH - taken.blocks;
        let mut gaps = SmallVec::<[Gap; 8]>::new();
        let blocks = fit.tails().chain(fit.holes(least_hole)).chain(fit.small_heads(least_hole));
        blocks.take(most).for_each(|gap| gaps.push(gap));
        for gap in &gaps {
            fit.split_by_use(gap, finished, |span, epoch| taken.parts.push((region, span, epoch)));
            fit.remove(gap, gap.span.clone());
            taken.blocks += 1;
        }
        fit.shrink_if_empty();
    }
    taken
}

/// Moves into a heap the idle blocks that touch its free ones, so that each free run is one block.
fn absorb_neighbours(own: &mut Fit, idle: &mut Fit, finished: Epoch) {
    let ends = own.tails().chain(own.holes(0)).take(BATCH).map(|gap| gap.span);
    for span in SmallVec::<[Span; 16]>::from_iter(ends) {
        for gap in [idle.gap_until(span.start), idle.gap_from(span.end)].into_iter().flatten() {
            idle.remove(&gap, gap.span.clone());
            own.add(gap.span, Epoch::START, finished);
        }
    }
}

impl ArenaState {
    /// Takes a batch of a heap's free memory. What its stream may still be using is parked. Says
    /// whether there may be more.
    pub(super) fn withdraw(
        &mut self,
        slot: HeapSlot,
        heaps: &StreamHeaps,
        regions: &[Region],
        least_hole: u64,
    ) -> bool {
        self.withdraw_as_of(heaps.timeline().finished(), slot, heaps, regions, least_hole)
    }

    /// Like [`ArenaState::withdraw`], and parks all that was in use after `finished`.
    pub(super) fn withdraw_as_of(
        &mut self,
        finished: Epoch,
        slot: HeapSlot,
        heaps: &StreamHeaps,
        regions: &[Region],
        least_hole: u64,
    ) -> bool {
        let largest_split = self.borrowers.largest_split(heaps.timeline().id());
        let taken = heaps.with(slot, |heap| {
            heap.is_watched = true;
            heap.largest_split = largest_split;
            take_free_blocks(heap, regions, least_hole, finished)
        });
        let taken = taken.unwrap_or_default();
        let may_be_more = taken.blocks == BATCH;
        self.take_back(heaps, taken, finished);
        may_be_more
    }

    /// Like [`ArenaState::withdraw`], for all of the free memory of every heap but `except`'s.
    pub(super) fn withdraw_all(
        &mut self,
        slot: HeapSlot,
        least_hole: u64,
        except: Option<&Stream>,
    ) {
        if least_hole < Policy::USEFUL_HOLE {
            self.borrowers.note_use_of_all();
        }
        for _ in 0..self.borrowers.with_free_memory() {
            let Some(heaps) = self.borrowers.next_with_free_memory() else { break };
            let stream = heaps.timeline().id();
            let finished = heaps.timeline().finished();
            let is_spared = except.is_some_and(|own| own.id() == stream);
            while !is_spared && self.withdraw(slot, &heaps, &Region::ALL, least_hole) {}
            let has_holes = |heap: &mut Heap| {
                Region::ALL
                    .iter()
                    .any(|&it| heap.fit(it, finished).best_gap(Policy::USEFUL_HOLE).is_some())
            };
            if is_spared || heaps.with(slot, has_holes) == Some(true) {
                self.borrowers.note_use(stream);
            }
        }
    }

    fn take_back(&mut self, heaps: &StreamHeaps, taken: Taken, finished: Epoch) {
        let timeline = heaps.timeline();
        for (region, span, epoch) in taken.parts {
            if epoch <= finished {
                self.space(region).add_idle(span);
            } else {
                let parked = ParkedSpan { region, span, origin: None };
                self.parked.push(smallvec![Ticket::new(timeline, epoch)], parked);
            }
        }
    }

    /// Moves completed frees to the shared free list.
    pub(super) fn take_finished(&mut self) {
        self.parked.take_finished(|it| self.spaces[it.region as usize].add_idle(it.span));
    }

    /// Like [`ArenaState::take_finished`], for one stream.
    pub(super) fn take_finished_on(&mut self, stream: StreamId) {
        self.parked
            .take_finished_on(stream, |it| self.spaces[it.region as usize].add_idle(it.span));
    }

    /// A block from memory that `stream` may use at once: its own, then what is idle.
    pub(super) fn lend(
        &mut self,
        slot: HeapSlot,
        stream: &Stream,
        size: u64,
        regions: &[Region],
    ) -> Option<Hit> {
        let (region, loan) = self.take_parked(stream, size, regions).or_else(|| {
            let mut gaps =
                regions.iter().map(|&it| (it, self.spaces[it as usize].idle.best_gap(size)));
            let (region, gap) = gaps.find_map(|(region, gap)| Some((region, gap?)))?;
            let span = gap.span.start
                ..gap.span.end.min(gap.span.start + loan_size(slot, stream, size, region));
            self.space(region).idle.remove(&gap, span.clone());
            Some((region, (span, Epoch::START)))
        })?;
        self.place(slot, stream, size, &[region], &[loan])
    }

    /// A large block in the tightest place, whether that is the stream's own or idle.
    pub(super) fn lend_tightest(
        &mut self,
        slot: HeapSlot,
        stream: &Stream,
        size: u64,
    ) -> Option<Hit> {
        const COARSE: Region = Region::Coarse;
        let finished = stream.timeline().finished();
        self.unpark(slot, stream, finished);
        let idle = &mut self.space(COARSE).idle;
        let own = stream.heaps().with(slot, |heap| {
            let own = heap.fit(COARSE, finished);
            absorb_neighbours(own, idle, finished);
            own.tightest_gap(size).map(|gap| length(&gap.span))
        });
        let tighter = |gap: &Gap| own.flatten().is_none_or(|own| length(&gap.span) < own);
        let loan = idle.best_gap(size).filter(tighter).map(|gap| {
            let span = gap.span.start..gap.span.start + size;
            idle.remove(&gap, span.clone());
            (span, Epoch::START)
        });
        self.borrowers.note_use(stream.id());
        self.place(slot, stream, size, &[COARSE], loan.as_slice())
    }

    /// Lends a stream all the idle memory for large blocks, unless that is in more than `most` pieces.
    pub(super) fn lend_all(&mut self, slot: HeapSlot, stream: &Stream, most: usize) -> bool {
        let idle = &mut self.space(Region::Coarse).idle;
        if idle.gaps(0).nth(most).is_some() {
            return false;
        }
        let finished = stream.timeline().finished();
        for gap in SmallVec::<[Gap; 8]>::from_iter(idle.gaps(0)) {
            idle.remove(&gap, gap.span.clone());
            let add = |heap: &mut Heap| {
                heap.fit(Region::Coarse, finished).add(gap.span, Epoch::START, finished)
            };
            stream.heaps().with(slot, add);
        }
        stream.heaps().with(slot, |heap| heap.is_patchwork = true);
        self.borrowers.note_use(stream.id());
        true
    }

    /// Where a block of `region` may go while memory is plentiful.
    pub(super) fn regions_for(&self, region: Region) -> &'static [Region] {
        // A heap goes by its own fine bytes, so a block that it would not place there misses every time.
        let is_shared = !self.borrowers.are_left_alone;
        let fine_bytes = self.spaces[Region::Fine as usize].chunks.bytes();
        region.and_spillover(if is_shared { fine_bytes } else { 0 })
    }

    fn take_parked(
        &mut self,
        stream: &Stream,
        size: u64,
        regions: &[Region],
    ) -> Option<(Region, LentSpan)> {
        let taken = self.parked.edit_lane(stream.id(), |lane| {
            let recent = lane.iter().enumerate().rev().take(BATCH);
            let roomy = recent.map(|(index, (_, parked))| (index, parked)).filter(|(_, it)| {
                regions.contains(&it.item.region)
                    && length(&it.item.span) >= size
                    && it.is_usable_on(stream.id())
            });
            let (index, _) = roomy.min_by_key(|(_, parked)| length(&parked.item.span))?;
            let (epoch, parked) = &mut lane[index];
            let ParkedSpan { region, span, .. } = &mut parked.item;
            let loan = (*region, (span.start..span.start + size, *epoch));
            span.start += size;
            if span.is_empty() {
                lane.remove(index);
            }
            Some(loan)
        });
        taken.flatten()
    }

    /// Gives a stream back all that it has parked, where it may merge. Says whether there was any.
    pub(super) fn unpark(&mut self, slot: HeapSlot, stream: &Stream, finished: Epoch) -> bool {
        let has_any = self.parked.edit_lane(stream.id(), |lane| {
            let before = lane.len();
            lane.retain(|(epoch, parked)| {
                let ParkedSpan { region, span, .. } = &parked.item;
                let add = |heap: &mut Heap| {
                    heap.fit(*region, finished).add(span.clone(), *epoch, finished);
                };
                !(parked.is_usable_on(stream.id()) && stream.heaps().with(slot, add).is_some())
            });
            lane.len() < before
        });
        has_any == Some(true) && self.borrowers.note_use(stream.id()).is_some()
    }

    /// Adds `loans` to the first of `regions` in the stream's heap, and takes a block from those.
    pub(super) fn place(
        &mut self,
        slot: HeapSlot,
        stream: &Stream,
        size: u64,
        regions: &[Region],
        loans: &[LentSpan],
    ) -> Option<Hit> {
        let extra = self.borrowers.make_room_in_quotas(size);
        let finished = stream.timeline().finished();
        let largest_split = self.borrowers.largest_split(stream.id());
        let (hit, quota) = stream.place(slot, size, extra, regions, |heap| {
            heap.largest_split = largest_split;
            heap.largest_tiny = heap.owner.largest_tiny();
            for (span, epoch) in loans {
                heap.fit(regions[0], finished).add(span.clone(), *epoch, finished);
            }
        })?;
        self.borrowers.note_quota(stream.id(), quota);
        Some(hit)
    }

    /// Takes all the free memory out of the heap of a capture's stream, once that has ended.
    pub(super) fn strip(&mut self, slot: HeapSlot, heaps: &StreamHeaps) -> Vec<(Region, Span)> {
        let mut spans = Vec::new();
        let finished = heaps.timeline().finished();
        let take = |heap: &mut Heap| take_free_blocks(heap, &Region::ALL, 0, finished);
        while let Some(taken) = heaps.with(slot, take).filter(|taken| taken.blocks > 0) {
            spans.extend(taken.parts.into_iter().map(|(region, span, _)| (region, span)));
        }
        spans
    }

    /// Ends a stream's heap, unless it has live blocks. Drop the result with the lock open.
    pub(super) fn end_heap(&mut self, heaps: &StreamHeaps) -> Option<Box<Heap>> {
        let mut heap = self.borrowers.remove(heaps)?;
        loop {
            let finished = heaps.timeline().finished();
            let taken = take_free_blocks(&mut heap, &Region::ALL, 0, finished);
            if taken.blocks == 0 {
                return Some(heap);
            }
            self.take_back(heaps, taken, finished);
        }
    }
}

/// How much of a region to lend to a stream for a block of `size`.
pub(super) fn loan_size(slot: HeapSlot, stream: &Stream, size: u64, region: Region) -> u64 {
    if region == Region::Coarse {
        return size;
    }
    Policy::loan(size, stream.heaps().with(slot, |heap| heap.borrowed(region)).unwrap_or(0))
}
