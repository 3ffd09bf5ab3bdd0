//! The streams that have heaps in an arena, and the bytes that are live in them.
//!
//! No hit tells the arena anything. Instead each heap has a *quota* that its live bytes stay under,
//! and the quotas add up to little more than the peak so far. A heap that the arena has looked at is
//! *settled*: its quota is what it has live, and it reports its next free. So the arena only ever
//! visits heaps that have been used since it last did, however many streams there are.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::policy::Policy;
use super::{Heap, HeapSlot, StreamHeaps};
use crate::context::{Progress, StreamId};

pub(super) struct Borrowers {
    slot: HeapSlot,
    all: FxHashMap<StreamId, Borrower>,
    /// Those that may have free memory, longest ago first. It may name streams that are gone.
    with_free_memory: VecDeque<StreamId>,
    unsettled: Vec<StreamId>,
    /// The sum of the quotas.
    quotas: u64,
    /// The true peak lies between these.
    least_peak: u64,
    most_peak: u64,
    /// The stream of the last miss, and how many it has had in a row.
    run_of_misses: Option<(StreamId, usize)>,
    has_all: Option<StreamId>,
    /// While threads contend and there is room, each heap keeps what it has and may use all of it.
    pub(super) are_left_alone: bool,
}

struct Borrower {
    heaps: StreamHeaps,
    quota: u64,
    has_free_memory: bool,
    is_unsettled: bool,
}

impl Borrowers {
    pub(super) fn new(slot: HeapSlot) -> Self {
        let (all, with_free_memory, unsettled) = Default::default();
        Self {
            slot,
            all,
            with_free_memory,
            unsettled,
            quotas: 0,
            least_peak: 0,
            most_peak: 0,
            run_of_misses: None,
            has_all: None,
            are_left_alone: false,
        }
    }

    pub(super) fn contains(&self, stream: StreamId) -> bool {
        self.all.contains_key(&stream)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &StreamHeaps> {
        self.all.values().map(|borrower| &borrower.heaps)
    }

    pub(super) fn insert(&mut self, heaps: &StreamHeaps, heap: Heap) {
        heaps.insert(self.slot, heap);
        let heaps = heaps.clone();
        let borrower = Borrower { heaps, quota: 0, has_free_memory: false, is_unsettled: false };
        self.all.insert(borrower.heaps.timeline().id(), borrower);
    }

    /// Takes a stream's heap away, unless it has live blocks.
    pub(super) fn remove(&mut self, heaps: &StreamHeaps) -> Option<Box<Heap>> {
        // Its peak counts, with those of the others.
        self.settle();
        let heap = heaps.remove_if_empty(self.slot)?;
        self.quotas -= self.all.remove(&heaps.timeline().id()).map_or(0, |gone| gone.quota);
        if self.with_free_memory.len() > 2 * self.all.len() {
            self.with_free_memory.retain(|stream| self.all.contains_key(stream));
        }
        Some(heap)
    }

    /// Notes that a heap has been used, and may go on being used unseen.
    pub(super) fn note_use(&mut self, stream: StreamId) -> Option<&mut u64> {
        let borrower = self.all.get_mut(&stream)?;
        if !std::mem::replace(&mut borrower.has_free_memory, true) {
            self.with_free_memory.push_back(stream);
        }
        if !std::mem::replace(&mut borrower.is_unsettled, true) {
            self.unsettled.push(stream);
        }
        Some(&mut borrower.quota)
    }

    pub(super) fn note_use_of_all(&mut self) {
        for stream in Vec::from_iter(self.all.keys().copied()) {
            self.note_use(stream);
        }
    }

    /// Returns how many the stream has had in a row.
    pub(super) fn note_miss(&mut self, stream: StreamId) -> usize {
        let earlier = self.run_of_misses.filter(|&(last, _)| last == stream);
        let run = earlier.map_or(1, |(_, run)| run + 1);
        self.run_of_misses = Some((stream, run));
        self.has_all.take_if(|it| *it != stream);
        run
    }

    /// Notes that a stream has been lent all the free memory for large blocks. Until another misses, it can
    /// place those as well as the arena could.
    pub(super) fn note_has_all(&mut self, stream: StreamId) {
        self.has_all = Some(stream);
    }

    /// The largest block that a stream's heap should place by itself.
    pub(super) fn largest_split(&self, stream: StreamId) -> u64 {
        if self.all.len() == 1 || self.are_left_alone || self.has_all == Some(stream) {
            return u64::MAX;
        }
        Policy::largest_split(self.least_peak)
    }

    pub(super) fn with_free_memory(&self) -> usize {
        self.with_free_memory.len()
    }

    /// The next heap to take memory from. The caller watches it, or notes a use to put it back.
    pub(super) fn next_with_free_memory(&mut self) -> Option<StreamHeaps> {
        loop {
            if let Some(borrower) = self.all.get_mut(&self.with_free_memory.pop_front()?) {
                borrower.has_free_memory = false;
                return Some(borrower.heaps.clone());
            }
        }
    }

    /// Settles every heap, and returns the live bytes.
    pub(super) fn settle(&mut self) -> u64 {
        let mut peaks = self.quotas;
        for stream in self.unsettled.drain(..) {
            let Some(borrower) = self.all.get_mut(&stream) else { continue };
            let settled = borrower.heaps.with(self.slot, |heap| {
                heap.quota = heap.live;
                heap.is_watched = true;
                (heap.live, std::mem::replace(&mut heap.peak, heap.live))
            });
            let (live, peak) = settled.unwrap_or_default();
            peaks = peaks - borrower.quota + peak;
            self.quotas = self.quotas - borrower.quota + live;
            borrower.quota = live;
            borrower.is_unsettled = false;
            self.least_peak = self.least_peak.max(peak);
        }
        self.least_peak = self.least_peak.max(self.quotas);
        self.most_peak = self.most_peak.max(peaks);
        self.quotas
    }

    /// As of the last [`Borrowers::settle`].
    pub(super) fn peak_live(&self) -> u64 {
        self.most_peak
    }

    /// The true peak is no less than this.
    pub(super) fn least_peak(&self) -> u64 {
        self.least_peak
    }

    /// The live bytes are no more than this.
    pub(super) fn quotas(&self) -> u64 {
        self.quotas
    }

    pub(super) fn reset_peak(&mut self) {
        let live = self.settle();
        self.least_peak = live;
        self.most_peak = live;
    }

    /// Call before placing `size` bytes in a heap. Returns the quota that it may have besides.
    pub(super) fn make_room_in_quotas(&mut self, size: u64) -> u64 {
        if self.are_left_alone {
            return u64::MAX;
        }
        let most = |peak| peak + Policy::peak_slack(peak);
        let must_settle = self.quotas + size > most(self.least_peak);
        let taken = if must_settle { self.settle() } else { self.quotas } + size;
        let room = most(self.least_peak).saturating_sub(taken);
        match (self.has_all.is_some(), must_settle) {
            (true, _) => room.max(Policy::peak_slack(taken) / 4),
            (false, true) => Policy::peak_slack(taken) / 4,
            (false, false) => room / 4,
        }
    }

    /// Notes the quota that a heap now has.
    pub(super) fn note_quota(&mut self, stream: StreamId, quota: u64) {
        if let Some(old) = self.note_use(stream).map(|old| std::mem::replace(old, quota)) {
            self.quotas = self.quotas - old + quota;
        }
    }
}
