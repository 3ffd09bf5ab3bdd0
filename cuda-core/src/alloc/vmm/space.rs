//! The driver's handles behind one virtual buffer, and keeping the buffer's extent within them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::{Access, DevicePtr, Location, PhysicalMemory};

use super::VirtualBuffer;
use super::chunks::{Chunk, Placeholder, Supply};
use crate::backing::{Addresses, Grant, MappedRun, Staging};
use crate::base::{Guard, MemoryHolder, Mutex, Rank, Result, Usage};
use crate::context::{
    Account, DeferredDrop, DeviceState, Entered, Gate, Label, LedgerEntry, Teardown,
};
use crate::memory::{Allocation, Buffer, Devices, Extent, FreeWhen, Freed, Owner, Readiness};
use crate::runtime::Stream;

/// How out-of-memory errors and the ledger name a buffer.
pub(super) const HOLDER: &str = "a virtual buffer";

/// The allocation's owner, so that a graph's share in the buffer keeps the mappings alive.
#[derive(Debug)]
pub(super) struct Backing {
    space: DeferredDrop<Mutex<BufferSpace>>,
    pub(super) supply: Supply,
    pub(super) grants: Vec<Grant>,
    pub(super) alignment: usize,
    ledger: LedgerEntry,
    /// The physical memory that it holds.
    pub(super) account: Arc<Account>,
    /// Keeps the driver from looking at its graphs' nodes while it sleeps by itself or is remapped.
    pub(super) gate: Arc<Gate>,
    /// That of its stream's device.
    pub(super) staging: Arc<Staging>,
}

#[derive(Debug, Default)]
pub(super) struct BufferSpace {
    /// It starts where the addresses do.
    pub(super) run: Run,
    /// Adjacent, each a whole number of chunks.
    pub(super) addresses: Addresses,
    /// The size of the elements.
    pub(super) bytes: usize,
    /// While it has no memory, which of its chunks are to be committed again.
    pub(super) to_commit: Option<Vec<bool>>,
}

impl Teardown for Mutex<BufferSpace> {
    const DISTURBS_CAPTURES: bool = false;

    fn is_slow(&self) -> bool {
        false
    }
}

/// Chunks mapped end to end. The order of the fields unmaps each before it can be reused.
#[derive(Debug, Default)]
pub(super) struct Run {
    pub(super) mapped: MappedRun,
    /// `None` where the placeholder is mapped.
    pub(super) chunks: Vec<Option<Chunk>>,
    /// One chunk that stands behind all the addresses that are not committed, so that nothing can
    /// fault there.
    pub(super) placeholder: Option<Placeholder>,
    /// How many of `chunks` are `None`.
    pub(super) uncommitted: usize,
}

impl Run {
    pub(super) fn of(
        chunks: impl IntoIterator<Item = Option<Chunk>>,
        placeholder: Option<Chunk>,
    ) -> Self {
        let chunks = Vec::from_iter(chunks);
        let uncommitted = chunks.iter().filter(|chunk| chunk.is_none()).count();
        let placeholder = placeholder.map(Placeholder::new);
        Self { mapped: MappedRun::default(), chunks, placeholder, uncommitted }
    }

    /// What is mapped for each of its chunks.
    pub(super) fn memories(&self) -> impl Iterator<Item = Arc<PhysicalMemory>> {
        let chunks =
            self.chunks.iter().filter_map(|it| it.as_ref().or(self.placeholder.as_deref()));
        chunks.map(|chunk| chunk.memory.clone())
    }

    /// For a run that has just been taken, the places of the chunks that hold an earlier user's data.
    pub(super) fn recycled(&self) -> Vec<usize> {
        let is_recycled = |chunk: &Option<Chunk>| chunk.as_ref().is_some_and(|it| it.is_recycled);
        let mut places =
            Vec::from_iter((0..self.chunks.len()).filter(|&it| is_recycled(&self.chunks[it])));
        if self.placeholder.as_ref().is_some_and(|it| it.is_recycled) {
            places.extend(self.chunks.iter().position(Option::is_none));
        }
        places
    }

    pub(super) fn append(&mut self, next: Self) {
        self.mapped.append(next.mapped);
        self.chunks.extend(next.chunks);
        self.placeholder = self.placeholder.take().or(next.placeholder);
        self.uncommitted += next.uncommitted;
    }
}

/// Maps `memories` end to end, `offset` bytes into `addresses`.
pub(super) fn map(
    addresses: &Addresses,
    offset: usize,
    memories: impl IntoIterator<Item = Arc<PhysicalMemory>>,
    grants: &[Grant],
) -> Result<MappedRun> {
    addresses.map(addresses.start().byte_add(offset), memories.into_iter().map(Ok), grants)
}

impl Backing {
    pub(super) fn new(
        supply: Supply,
        grants: Vec<Grant>,
        alignment: usize,
        addresses: Addresses,
        label: Label,
        staging: Arc<Staging>,
        gate: Arc<Gate>,
    ) -> Arc<Self> {
        let gpu = &supply.spec().gpu;
        let holder = supply.spec().holder(HOLDER, Usage::default());
        let is_nested = holder.is_nested || supply.pool().is_some();
        let account = gpu.open_account(MemoryHolder { label, is_nested, ..holder });
        let ledger = gpu.ledger().enter(HOLDER, addresses.bytes());
        let space =
            Mutex::new(Rank::VirtualBuffer, BufferSpace { addresses, ..BufferSpace::default() });
        let space = gpu.deferred_drop(space);
        Arc::new(Self { space, supply, grants, alignment, ledger, account, gate, staging })
    }

    pub(super) fn space(&self) -> Guard<'_, BufferSpace> {
        self.space.lock()
    }

    pub(super) fn gpu(&self) -> &DeviceState {
        &self.supply.spec().gpu
    }

    /// Zeroes the chunks at `places` in `run`, and waits for that. No work uses them.
    pub(super) fn zero_chunks(
        &self,
        entered: &Entered,
        run: &MappedRun,
        places: &[usize],
    ) -> Result<()> {
        let size = self.supply.spec().size;
        let adjacent = places.chunk_by(|lower, upper| lower + 1 == *upper);
        let bytes = adjacent.map(|places| places[0] * size..(places[0] + places.len()) * size);
        self.zero(entered, run, &Vec::from_iter(bytes))
    }

    /// Like [`Backing::zero_chunks`], for ranges of bytes from the start of `run`.
    pub(super) fn zero(
        &self,
        entered: &Entered,
        run: &MappedRun,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        if ranges.is_empty() {
            return Ok(());
        }
        // The first grant is that of the stream's device.
        let own @ (device, access) = self.grants[0];
        if access == Access::ReadWrite {
            return self.staging.zero(entered, run, ranges);
        }
        run.set_access(&[(device, Access::ReadWrite)])?;
        let zeroed = self.staging.zero(entered, run, ranges);
        run.set_access(&[own]).and(zeroed)
    }

    /// Call after each change of the run. It lets go of a placeholder that stands in for nothing.
    pub(super) fn note_run(&self, run: &mut Run) {
        run.placeholder.take_if(|_| run.uncommitted == 0);
        let held = run.chunks.len() - run.uncommitted + usize::from(run.placeholder.is_some());
        self.account.set(held * self.supply.spec().size);
    }

    /// A buffer of no elements, whose allocation is all the reserved addresses. So a graph holds
    /// even an empty one.
    pub(super) fn empty_buffer<T: Pod>(self: &Arc<Self>, stream: &Stream) -> Result<Buffer<T>> {
        let addresses = self.space().addresses.clone();
        let kind = self.supply.spec().kind();
        let extent = Extent { address: addresses.start(), bytes: addresses.bytes(), kind };
        // SAFETY: this owns the range. The buffer never leaves its `VirtualBuffer`, and views reach
        // only its elements, of which there are none yet.
        let allocation =
            unsafe { Allocation::owned(stream.outside(), extent, Readiness::Idle, self.clone()) };
        Buffer::from_allocation(allocation, 0)
    }
}

impl Owner for Backing {
    fn free_when(&self) -> FreeWhen {
        FreeWhen::Idle
    }

    fn free(self: Arc<Self>, _: Freed<'_>) -> Result<()> {
        // Only a page pool's sleep or wake may have another reference, and that ends soon.
        Ok(())
    }

    fn is_slow(&self) -> bool {
        false
    }

    fn devices(&self) -> Option<Devices> {
        // The first grant is that of the stream's device.
        match (self.supply.spec().location, self.grants.first()?.0) {
            (Location::Device(holder), Location::Device(user)) => Some(Devices { holder, user }),
            _ => None,
        }
    }
}

impl<T: Pod> VirtualBuffer<T> {
    /// Makes the buffer `len` elements at the start of its addresses, as far as those are mapped.
    pub(super) fn set_len(&mut self, len: usize) {
        let mut space = self.backing.space();
        space.bytes = len * size_of::<T>();
        let (start, bytes): (DevicePtr, _) = (space.addresses.start(), space.addresses.bytes());
        let mapped = &space.run.mapped;
        assert!(
            len * size_of::<T>() <= mapped.bytes()
                && (mapped.bytes() == 0 || mapped.start() == start)
        );
        self.backing.ledger.set(bytes);
        self.allocation().resource().set_element_bytes(space.bytes);
        // SAFETY: the elements are mapped, and a reservation is aligned for them. Chunks are unmapped
        // only from past the elements, or while the buffer is blocked.
        unsafe { self.buffer.set_extent(start, bytes, len) };
    }

    /// Keeps the first `count` chunks. No work uses the others. On failure all are kept.
    pub(super) fn truncate(&mut self, count: usize) -> Result<()> {
        let mut space = self.backing.space();
        space.run.mapped.truncate(count)?;
        let unmapped = space.run.chunks.split_off(count);
        space.run.uncommitted -= unmapped.iter().filter(|chunk| chunk.is_none()).count();
        self.backing.note_run(&mut space.run);
        drop((space, unmapped));
        self.allocation().resource().note_committed(count * self.chunk_size()..usize::MAX);
        Ok(())
    }
}
