//! What an arena's streams share.

use std::sync::Arc;

use cuda_driver::{Access, DevicePtr, PhysicalMemory, PhysicalProperties};

use super::ArenaStats;
use super::borrowers::Borrowers;
use super::cap::Reserved;
use super::policy::Policy;
use super::space::Space;
use crate::backing::{Addresses, Backup, Grant, MappedRun, Staging};
use crate::base::{Guard, Mutex, Rank, Result, Shortage, Usage};
use crate::context::{
    Gate, Gpu, Guarded, Label, LedgerEntry, Pending, Phase, StreamId, Teardown, Ticket,
};
use crate::fit::{Span, length};
use crate::runtime::{HeapSlot, Region, SlotLease};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// Idle memory goes where it is needed.
    Shared,
    /// For graphs, whose replays use freed blocks too: memory stays with its branch, and then with
    /// its graph.
    Graphs,
    /// Like `Graphs`, but the next capture takes the same memory. Idle chunks stay for the replays.
    GraphPool,
    /// Every allocation is the driver's own.
    PassThrough,
}

impl Mode {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Shared | Self::PassThrough => "the arena",
            Self::Graphs => "the heap of graphs' temporaries",
            Self::GraphPool => "a graph pool",
        }
    }
}

/// It lives as long as the arena's handles, or any heap.
pub(super) struct Core {
    pub(super) slot: HeapSlot,
    pub(super) gpu: Gpu,
    pub(super) staging: Arc<Staging>,
    pub(super) policy: Policy,
    pub(super) mode: Mode,
    pub(super) gate: Arc<Gate>,
    /// Never held while memory is mapped or unmapped, or while a stream is asked or waited for.
    state: Guarded<Mutex<ArenaState>>,
}

pub(super) struct ArenaState {
    pub(super) spaces: [Space; 2],
    /// Spans that streams have given back, but may still be using.
    pub(super) parked: Pending<(Region, Span)>,
    /// The stream whose parked spans a miss asked about last. The next begins after it.
    pub(super) last_asked: Option<StreamId>,
    pub(super) borrowers: Borrowers,
    /// The chunks, with those that are being mapped or unmapped, or else the buffers in pass-through.
    pub(super) reserved: Reserved,
    pub(super) peak_reserved: usize,
    /// Threads that are mapping or unmapping.
    pub(super) operations_in_flight: usize,
    /// Who may reach the memory. The arena's own device is first.
    pub(super) grants: Vec<Grant>,
    pub(super) phase: Phase,
    pub(super) backup: Backup,
    /// The last handle is gone, so each heap ends with its last block.
    pub(super) is_closed: bool,
    /// The graphs and open captures that use it, and the freed memory that they keep.
    pub(super) graphs: usize,
    pub(super) kept_by_graphs: usize,
    ledger: LedgerEntry,
    gpu: Gpu,
    _slot: SlotLease,
}

impl Core {
    pub(super) fn new(
        staging: &Arc<Staging>,
        gpu: &Gpu,
        policy: Policy,
        mode: Mode,
        label: Label,
    ) -> Arc<Self> {
        let lease = SlotLease::take();
        let slot = lease.slot();
        let state = ArenaState {
            spaces: Default::default(),
            parked: Pending::default(),
            last_asked: None,
            borrowers: Borrowers::new(slot),
            reserved: Reserved::new(&policy.cap),
            peak_reserved: 0,
            operations_in_flight: 0,
            grants: vec![(gpu.location(), Access::ReadWrite)],
            phase: Phase::Awake,
            backup: Backup::default(),
            is_closed: false,
            graphs: 0,
            kept_by_graphs: 0,
            ledger: gpu.ledger().enter(mode.name(), 0),
            gpu: gpu.clone(),
            _slot: lease,
        };
        let (state, staging) = (gpu.guard(Mutex::new(Rank::Arena, state)), staging.clone());
        let core = Arc::new(Self {
            slot,
            gpu: gpu.clone(),
            staging,
            policy,
            mode,
            gate: Arc::default(),
            state,
        });
        core.policy.cap.join(&core);
        gpu.add_cache(&core, label);
        core
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_, ArenaState> {
        self.state.lock()
    }

    /// For a public call's first lock.
    pub(super) fn enter(&self) -> Result<Guard<'_, ArenaState>> {
        self.state.enter(self.gpu.driver())
    }

    /// Puts fresh chunks at `spans`, which lie end to end.
    pub(super) fn map(
        &self,
        addresses: &Addresses,
        spans: &[Span],
        grants: &[Grant],
    ) -> Result<MappedRun> {
        let properties = PhysicalProperties::new(self.gpu.location());
        let create = |span| {
            PhysicalMemory::create(self.gpu.context(), length(span) as usize, &properties)
                .map(Arc::new)
        };
        let start = DevicePtr::from_raw(spans.first().map_or(0, |first| first.start));
        addresses.map(start, spans.iter().map(create), grants)
    }
}

impl ArenaState {
    pub(super) fn space(&mut self, region: Region) -> &mut Space {
        &mut self.spaces[region as usize]
    }

    /// It rises whenever a block that did not fit may have come to.
    pub(super) fn gains(&self) -> u64 {
        self.spaces.iter().map(|space| space.gains).sum()
    }

    fn address_space(&self) -> usize {
        self.spaces.iter().map(|space| space.addresses.bytes()).sum()
    }

    pub(super) fn note_addresses(&self) {
        self.ledger.set(self.address_space());
    }

    pub(super) fn note_reserved(&mut self) {
        self.peak_reserved = self.peak_reserved.max(self.reserved.used());
    }

    pub(super) fn stats(&mut self, mode: Mode) -> ArenaStats {
        let (reserved, peak_reserved) = (self.reserved.used(), self.peak_reserved);
        let (live, peak_live) = match mode {
            Mode::PassThrough => (reserved, peak_reserved),
            _ => (self.borrowers.settle() as usize, self.borrowers.peak_live() as usize),
        };
        let (address_space, cap) = (self.address_space(), self.reserved.limit());
        ArenaStats { live, peak_live, reserved, peak_reserved, address_space, cap }
    }

    pub(super) fn usage(&mut self, mode: Mode) -> Usage {
        let ArenaStats { live, reserved, cap, .. } = self.stats(mode);
        // While it sleeps, live buffers have no memory.
        let is_all_in_use = mode == Mode::GraphPool && self.graphs > 0;
        let live = if is_all_in_use { reserved } else { reserved.min(live + self.kept_by_graphs) };
        let awaiting_free = self.parked.iter().map(|(_, span)| length(span)).sum::<u64>() as usize;
        Usage { live, awaiting_free, cached: reserved.saturating_sub(live + awaiting_free), cap }
    }

    pub(super) fn shortage(&mut self, mode: Mode, bytes: usize) -> Shortage {
        let mut usage = self.usage(mode);
        usage.live += self.reserved.used_by_others();
        Shortage::of_memory(mode.name(), bytes, usage)
    }
}

impl Teardown for Mutex<ArenaState> {
    fn would_wait(&self) -> bool {
        let tickets = self.lock().parked.oldest();
        tickets.iter().any(Ticket::is_pending)
    }
}

impl Drop for ArenaState {
    fn drop(&mut self) {
        let waited = self.parked.take_all().try_for_each(|(work, _)| work.wait());
        if waited.is_err() {
            // Work may still be using the memory.
            std::mem::forget(std::mem::take(&mut self.spaces));
        }
        self.gpu.report(waited);
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        // An arena that ends asleep would leave its streams on the slow path.
        if !self.gpu.driver().is_forked() {
            self.gate.open();
        }
    }
}
