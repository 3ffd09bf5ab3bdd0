//! A stream's heaps, one for each arena that it has allocated from.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::{Heap, Region};
use crate::base::{Backoff, Epoch, Mutex, Rank};
use crate::context::{Gate, SpareLock, Timeline};
use crate::fit::{Fit, NodeId, Placed, Span};
use crate::runtime::Stream;
use crate::runtime::StreamState;

/// Where an arena's heap is among those of any stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(unnameable_types, reason = "only this crate's resources may name a heap")]
pub struct HeapSlot(u32);

impl HeapSlot {
    pub(crate) const NONE: Self = Self(u32::MAX);
    /// Stands for the slot of the default arena of the stream's device.
    pub(crate) const DEFAULT: Self = Self(u32::MAX - 1);

    #[inline(always)]
    pub(crate) fn to_bits(self) -> u32 {
        self.0
    }

    pub(crate) fn from_bits(bits: u32) -> Self {
        Self(bits)
    }
}

/// An arena's claim on a slot. Slots are reused, so that a stream's table of them stays short.
#[derive(Debug)]
pub(crate) struct SlotLease(HeapSlot);

/// The number of slots ever made, and those that are free.
static SLOTS: Mutex<(u32, Vec<HeapSlot>)> = Mutex::new(Rank::HeapSlots, (0, Vec::new()));

impl SlotLease {
    pub(crate) fn take() -> Self {
        let (made, free) = &mut *SLOTS.lock();
        Self(free.pop().unwrap_or_else(|| HeapSlot(std::mem::replace(made, *made + 1))))
    }

    pub(crate) fn slot(&self) -> HeapSlot {
        self.0
    }
}

impl Drop for SlotLease {
    fn drop(&mut self) {
        SLOTS.lock().1.push(self.0);
    }
}

/// A live block of a stream's heap. Freeing it consumes it.
#[derive(Debug)]
pub(crate) struct Block {
    slot: HeapSlot,
    node: NodeId,
    /// A copy, which spares a free the wait for its node. The lowest bits are its region.
    size_and_region: NonZeroU64,
}

impl Block {
    const REGION_BITS: u64 = 3;

    #[inline(always)]
    fn new(slot: HeapSlot, node: NodeId, size: u64, region: Region) -> Self {
        let size_and_region = NonZeroU64::new(size | region as u64).unwrap_or(NonZeroU64::MAX);
        Self { slot, node, size_and_region }
    }

    #[inline(always)]
    fn size(&self) -> u64 {
        self.size_and_region.get() & !Self::REGION_BITS
    }

    #[inline(always)]
    fn region(&self) -> Region {
        match self.size_and_region.get() & Self::REGION_BITS {
            0 => Region::Tiny,
            1 => Region::Fine,
            _ => Region::Coarse,
        }
    }

    #[inline(always)]
    pub(crate) fn slot(&self) -> HeapSlot {
        self.slot
    }
}

/// A block that has just been handed out, with the stream that it belongs to.
pub(crate) struct Hit {
    stream: Stream,
    block: Block,
    placed: Placed,
    size: u64,
}

impl Hit {
    #[inline(always)]
    fn new(stream: Stream, slot: HeapSlot, placed: Placed, region: Region, size: u64) -> Self {
        Self { stream, block: Block::new(slot, placed.node, size, region), placed, size }
    }

    #[inline(always)]
    pub(crate) fn into_parts(self, size: u64) -> (Stream, Block, Placed) {
        assert_eq!(self.size, size, "a block has the size that was asked for");
        (self.stream, self.block, self.placed)
    }
}

pub(crate) struct HeapTable {
    heaps: Vec<Option<Box<Heap>>>,
    /// The slot of the device's default arena, once the stream has used that.
    default: HeapSlot,
}

impl HeapTable {
    #[inline(always)]
    fn get(&mut self, slot: HeapSlot) -> Option<&mut Heap> {
        self.heaps.get_mut(slot.0 as usize)?.as_deref_mut()
    }
}

/// Shared by a stream and its arenas. Those lock it after their own locks.
#[derive(Clone)]
pub(crate) struct StreamHeaps(Arc<SharedHeaps>);

/// Aligned so that two streams' heaps share no cache line.
#[repr(align(128))]
struct SharedHeaps {
    table: SpareLock<HeapTable>,
    timeline: Arc<Timeline>,
}

impl StreamHeaps {
    pub(crate) fn new(timeline: &Arc<Timeline>) -> Self {
        let table = HeapTable { heaps: Vec::new(), default: HeapSlot::NONE };
        let table = SpareLock::new(Rank::Heaps, table);
        Self(Arc::new(SharedHeaps { table, timeline: timeline.clone() }))
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> &SpareLock<HeapTable> {
        &self.0.table
    }

    #[inline(always)]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.0.timeline
    }

    pub(crate) fn with<R>(&self, slot: HeapSlot, work: impl FnOnce(&mut Heap) -> R) -> Option<R> {
        self.lock().with(|table| table.get(slot).map(work))
    }

    /// For a long search, with the lock open, so that it holds up no free. Hold the arena's lock.
    pub(crate) fn with_detached<R>(
        &self,
        slot: HeapSlot,
        region: Region,
        search: impl FnOnce(&mut Fit) -> R,
    ) -> Option<R> {
        let mut fit = self.with(slot, |heap| heap.detach(region))?;
        let found = search(&mut fit);
        self.with(slot, |heap| heap.attach(fit)).map(|()| found)
    }

    pub(crate) fn insert(&self, slot: HeapSlot, heap: Heap) {
        let index = slot.0 as usize;
        let heap = Box::new(heap);
        self.lock().with(|table| {
            table.heaps.resize_with(table.heaps.len().max(index + 1), || None);
            debug_assert!(table.heaps[index].is_none(), "{slot:?} is taken");
            table.heaps[index] = Some(heap);
        });
    }

    /// Takes a block's addresses out of its heap. Hold the arena's lock.
    pub(super) fn remove_block(&self, block: Block) -> (Region, Span) {
        let span =
            self.with(block.slot, |heap| heap.remove(block.node, block.size(), block.region()));
        (block.region(), span.expect("a heap lasts as long as its blocks"))
    }

    /// Takes the heap out, unless it has live blocks.
    pub(crate) fn remove_if_empty(&self, slot: HeapSlot) -> Option<Box<Heap>> {
        self.lock().with(|table| table.heaps.get_mut(slot.0 as usize)?.take_if(|it| it.live == 0))
    }

    /// Says which slot [`HeapSlot::DEFAULT`] stands for. The arena outlives the stream.
    pub(crate) fn set_default(&self, slot: HeapSlot) {
        self.lock().with(|table| table.default = slot);
    }

    pub(crate) fn gate(&self, slot: HeapSlot) -> Option<Arc<Gate>> {
        self.with(slot, |heap| heap.owner.gate().clone())
    }

    /// Gives every heap back to its arena.
    pub(crate) fn vacate(&self) {
        let owners = |table: &mut HeapTable| {
            Vec::from_iter(table.heaps.iter().flatten().map(|heap| heap.owner.clone()))
        };
        for owner in self.lock().with(owners) {
            owner.vacate(self);
        }
    }
}

impl Stream {
    /// A block from the heap at `slot`, if that has room for it.
    #[inline(always)]
    pub(crate) fn hit(&self, slot: HeapSlot, size: u64) -> Option<Hit> {
        let ((slot, placed, region), state) = SpareLock::take(
            self.state(),
            #[inline(always)]
            |table| {
                let slot = if slot == HeapSlot::DEFAULT { table.default } else { slot };
                let (placed, region) = table.get(slot)?.hit(size)?;
                Some((slot, placed, region))
            },
        )?;
        Some(Hit::new(Self::from_state(state), slot, placed, region, size))
    }

    /// For a miss. Runs `prepare` on the heap, and then takes a block from the first of `regions`
    /// that has room. The quota rises to what is live then, plus as much of `extra` as the heap has,
    /// and is returned.
    pub(crate) fn place(
        &self,
        slot: HeapSlot,
        size: u64,
        extra: u64,
        regions: &[Region],
        prepare: impl FnOnce(&mut Heap),
    ) -> Option<(Hit, u64)> {
        let ((placed, region, quota), state) = SpareLock::take(self.state(), |table| {
            let heap = table.get(slot)?;
            let finished = self.timeline().finished();
            prepare(heap);
            let mut place = |&region| Some((heap.place(size, region, finished)?, region));
            let (placed, region) = regions.iter().find_map(&mut place)?;
            let borrowed = Region::ALL.iter().map(|&it| heap.borrowed(it)).sum();
            heap.quota = heap.quota.max(heap.live.saturating_add(extra).min(borrowed));
            // The arena is about to note that the heap is in use.
            heap.is_watched = false;
            Some((placed, region, heap.quota))
        })?;
        Some((Hit::new(Self::from_state(state), slot, placed, region, size), quota))
    }

    /// Like [`Stream::for_buffer`], with a spare count if there is one.
    #[inline(always)]
    pub(crate) fn take_spare(&self) -> Self {
        SpareLock::take(self.state(), |_| Some(()))
            .map_or_else(|| self.for_buffer(), |((), state)| Self::from_state(state))
    }

    /// Ends a buffer's reference to the stream, and leaves its count for the next.
    #[inline(always)]
    pub(crate) fn give_spare(self) {
        SpareLock::give(self.into_state(), |_| None::<()>);
    }

    /// Cuts a block of this stream's down to `size`, and returns the rest, if there is any.
    pub(crate) fn split_block(&self, block: &mut Block, size: u64) -> Option<Block> {
        let region = block.region();
        let rest = NonZeroU64::new(block.size() - size)?.get();
        let mut node = None;
        Backoff::until(|| {
            let split =
                self.heaps().with(block.slot, |heap| heap.split_off(block.node, region, size));
            node = split.expect("a heap lasts as long as its blocks");
            node.is_some()
        });
        *block = Block::new(block.slot, block.node, size, region);
        Some(Block::new(block.slot, node?, rest, region))
    }

    /// Frees a block of this stream's, and ends this reference to the stream. All work on the block
    /// is before the end of `busy_until` here.
    #[inline(always)]
    pub(crate) fn free_block(self, block: Block, busy_until: Epoch) {
        let Block { slot, node, .. } = block;
        let region = block.region();
        let size = block.size();
        let watched = SpareLock::give(
            self.into_state(),
            #[inline(always)]
            |table| {
                let heap = table.get(slot).expect("a heap lasts as long as its blocks");
                heap.free(node, size, region, busy_until);
                std::mem::take(&mut heap.is_watched).then_some(())
            },
        );
        if let Some(((), state)) = watched {
            tell_owner(state, slot);
        }
    }
}

#[cold]
#[inline(never)]
fn tell_owner(state: Arc<StreamState>, slot: HeapSlot) {
    let stream = Stream::from_state(state);
    if let Some(owner) = stream.heaps().with(slot, |heap| heap.owner.clone()) {
        owner.note_free(stream.heaps());
    }
}
