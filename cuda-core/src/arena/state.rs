//! What an arena's streams share.

use std::sync::{Arc, Condvar};
use std::time::Instant;

use cuda_driver::{Access, DevicePtr, PhysicalMemory, PhysicalProperties};
use rangemap::RangeSet;

use super::borrowers::Borrowers;
use super::cap::Reserved;
use super::contention::Contention;
use super::graph_sleep::GraphHeaps;
use super::outgrowing::Outgrowing;
use super::parking::ParkedSpan;
use super::policy::Policy;
use super::space::Space;
use super::waiters::Waiters;
use super::{HeapSlot, Region, SlotLease};
use crate::backing::{Addresses, Grant, MappedRun, Staging};
use crate::base::{FairRwLock, Guard, MemoryStats, Mutex, Rank, Result, Shortage, Usage};
use crate::context::{
    DeferredDrop, DeviceState, Drops, Entered, Label, LedgerEntry, Parked, StreamId, Teardown,
    Ticket, first_pending,
};
use crate::fit::{Span, length};
use crate::sleep::SleepState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// Idle memory goes where it is needed.
    Shared,
    /// For graphs, whose replays use freed blocks too: memory stays with its branch, and then with
    /// its graph.
    Graphs,
    /// Like `Graphs`, but the next capture takes the same memory. Idle chunks stay for the replays.
    GraphPool,
}

impl Mode {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Shared => "the arena",
            Self::Graphs => "the heap of graphs' temporaries",
            Self::GraphPool => "a graph pool",
        }
    }
}

/// It lives as long as the arena's handles, or any heap.
pub(crate) struct ArenaInner {
    pub(super) slot: HeapSlot,
    pub(super) gpu: DeviceState,
    pub(super) staging: Arc<Staging>,
    pub(super) policy: Policy,
    pub(super) mode: Mode,
    pub(super) sleep: SleepState,
    pub(super) graph_heaps: GraphHeaps,
    /// Shared by whoever may take chunks out of the state. A change of access needs them all there.
    pub(super) mappings: FairRwLock,
    /// Shared while a thread really is mapping or unmapping, so that a miss can wait for the outcome.
    /// It is taken and let go under the state's lock.
    pub(super) in_flight: FairRwLock,
    /// Held while a region's addresses are extended. Two threads would not get them in one piece.
    pub(super) reserving: [FairRwLock; 3],
    /// Taken for a search of the whole arena, so that those long holds of its lock come in turn.
    pub(super) searching: FairRwLock,
    /// Held while chunks are moved. The driver makes such calls one at a time anyway, and if moves took turns
    /// call by call, a large one would wait for many small ones.
    pub(super) moving: FairRwLock,
    /// Notified when one of [`ArenaState::waiters`] has been served, or has failed.
    pub(super) waiter_left: Condvar,
    /// Never held while memory is mapped or unmapped, or while a stream is asked or waited for.
    state: DeferredDrop<Mutex<ArenaState>>,
}

pub(super) struct ArenaState {
    pub(super) spaces: [Space; 3],
    /// Spans that streams have given back, but may still be using.
    pub(super) parked: Parked<ParkedSpan>,
    pub(super) waiters: Waiters,
    pub(super) outgrowing: Outgrowing,
    pub(super) contention: Contention,
    /// The stream whose parked spans a miss asked about last. The next begins after it.
    pub(super) last_asked: Option<StreamId>,
    pub(super) borrowers: Borrowers,
    /// The chunks, with those that are being mapped or unmapped.
    pub(super) reserved: Reserved,
    /// Who may reach the memory. The arena's own device is first.
    pub(super) grants: Vec<Grant>,
    /// The last handle is gone, so each heap ends with its last block.
    pub(super) is_closed: bool,
    /// The graphs and open captures that use it, and the freed memory that they keep.
    pub(super) graphs: usize,
    pub(super) kept_by_graphs: RangeSet<u64>,
    ledger: LedgerEntry,
    gpu: DeviceState,
    _slot: SlotLease,
}

impl ArenaInner {
    pub(super) fn new(
        staging: &Arc<Staging>,
        gpu: &DeviceState,
        policy: Policy,
        mode: Mode,
        label: Label,
    ) -> Arc<Self> {
        let lease = SlotLease::take();
        let slot = lease.slot();
        let state = ArenaState {
            spaces: Default::default(),
            parked: Parked::default(),
            waiters: Waiters::default(),
            outgrowing: Outgrowing::default(),
            contention: Contention::default(),
            last_asked: None,
            borrowers: Borrowers::new(slot),
            reserved: Reserved::new(&policy.cap),
            grants: vec![(gpu.location(), Access::ReadWrite)],
            is_closed: false,
            graphs: 0,
            kept_by_graphs: RangeSet::new(),
            ledger: gpu.ledger().enter(mode.name(), 0),
            gpu: gpu.clone(),
            _slot: lease,
        };
        let state = gpu.deferred_drop(Mutex::new(Rank::Arena, state));
        let staging = staging.clone();
        let arena = Arc::new(Self {
            slot,
            gpu: gpu.clone(),
            staging,
            policy,
            mode,
            sleep: SleepState::new(gpu),
            graph_heaps: GraphHeaps::default(),
            mappings: FairRwLock::default(),
            in_flight: FairRwLock::default(),
            reserving: Default::default(),
            searching: FairRwLock::default(),
            moving: FairRwLock::default(),
            waiter_left: Condvar::new(),
            state,
        });
        arena.policy.cap.join(&arena);
        gpu.add_cache(&arena, label);
        arena
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_, ArenaState> {
        self.state.lock()
    }

    /// Like [`ArenaInner::lock`], for a miss. It notes how long that took.
    #[inline]
    pub(super) fn lock_noting_wait(&self) -> Guard<'_, ArenaState> {
        self.state.try_lock().unwrap_or_else(|| {
            let began = Instant::now();
            let mut state = self.lock();
            state.contention.note_wait(began);
            state
        })
    }

    /// See [`Region::of`].
    #[inline]
    pub(super) fn largest_tiny(&self) -> u64 {
        if self.mode == Mode::Shared { self.policy.largest_tiny() } else { 0 }
    }

    /// For a public call's first lock.
    pub(super) fn lock_unless_forked(&self) -> Result<Guard<'_, ArenaState>> {
        self.state.lock_unless_forked(self.gpu.driver())
    }

    /// The lock, for figures in which nothing that a callback has dropped is live.
    fn lock_settled(&self) -> Result<Guard<'_, ArenaState>> {
        self.gpu.shared().settle(Drops::Quick);
        self.lock_unless_forked()
    }

    pub(super) fn stats(&self) -> MemoryStats {
        self.lock_settled().map(|mut state| state.stats()).unwrap_or_default()
    }

    pub(super) fn usage(&self) -> Result<Usage> {
        Ok(self.lock_settled()?.usage(self.mode))
    }

    pub(super) fn reset_peaks(&self) {
        if let Ok(mut state) = self.lock_settled() {
            state.borrowers.reset_peak();
            state.reserved.reset_peak();
        }
    }

    /// Puts chunks at `spans`, which lie end to end. It uses those of `spare` that are the right size.
    pub(super) fn map(
        &self,
        entered: &Entered,
        addresses: &Addresses,
        spans: &[Span],
        grants: &[Grant],
        spare: &mut Vec<Arc<PhysicalMemory>>,
    ) -> Result<MappedRun> {
        let properties = PhysicalProperties::new(self.gpu.location());
        let create = |span| {
            let bytes = length(span) as usize;
            match spare.iter().rposition(|memory| memory.size() == bytes) {
                Some(index) => Ok(spare.swap_remove(index)),
                None => PhysicalMemory::create(self.gpu.context(entered), bytes, &properties)
                    .map(Arc::new),
            }
        };
        let start = DevicePtr::from_raw(spans.first().map_or(0, |first| first.start));
        addresses.map(start, spans.iter().map(create), grants)
    }
}

impl ArenaState {
    pub(super) fn space(&mut self, region: Region) -> &mut Space {
        &mut self.spaces[region as usize]
    }

    fn address_space(&self) -> usize {
        self.spaces.iter().map(|space| space.addresses.bytes()).sum()
    }

    pub(super) fn note_addresses(&self) {
        self.ledger.set(self.address_space());
    }

    fn stats(&mut self) -> MemoryStats {
        let live = self.borrowers.settle() as usize;
        let peak_live = self.borrowers.peak_live() as usize;
        MemoryStats {
            live,
            peak_live,
            address_space: self.address_space(),
            ..self.reserved.stats()
        }
    }

    pub(super) fn usage(&mut self, mode: Mode) -> Usage {
        let MemoryStats { live, reserved, cap, .. } = self.stats();
        // While it sleeps, live buffers have no memory.
        let is_all_in_use = mode == Mode::GraphPool && self.graphs > 0;
        let kept = self.kept_by_graphs.iter().map(length).sum::<u64>() as usize;
        let live = if is_all_in_use { reserved } else { reserved.min(live + kept) };
        let awaiting_free = self.parked_bytes() as usize;
        Usage { live, awaiting_free, cached: reserved.saturating_sub(live + awaiting_free), cap }
    }

    pub(super) fn shortage(&mut self, mode: Mode, bytes: usize) -> Shortage {
        let mut usage = self.usage(mode);
        if mode == Mode::Graphs {
            // What an open capture's other branches have freed, its replays will still be using.
            let idle = self.spaces.iter().map(|space| space.idle.bytes()).sum::<u64>() as usize;
            usage.live += usage.cached.saturating_sub(idle);
            usage.cached = usage.cached.min(idle);
        }
        usage.live += self.reserved.used_by_others();
        Shortage::of_memory(mode.name(), bytes, usage)
    }
}

impl Teardown for Mutex<ArenaState> {
    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        let tickets = self.lock().parked.all_work();
        first_pending(entered, tickets)
    }
}

impl Drop for ArenaState {
    fn drop(&mut self) {
        let waited = self.gpu.enter().and_then(|entered| {
            self.parked.all_work().iter().try_for_each(|work| work.wait(&entered))
        });
        if waited.is_err() {
            // Work may still be using the memory.
            std::mem::forget(std::mem::take(&mut self.spaces));
        }
        self.gpu.report(waited);
    }
}
