//! Everything that a machine holds, and the books on it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Weak;

use cuda_sys::CUresult;

use super::capture::Captures;
use super::conditional::{Body, Condition};
use super::exports::Exports;
use super::memory::{Memory, Origin, Place, Region};
use super::order::{LaneId, Point};
use super::pool::{Pool, Role};
use super::schedule::Schedule;
use super::space::Space;
use crate::sim::code::{CONTEXT_IS_DESTROYED, Res};
use crate::sim::driver::checkpoint::ProcessState;
use crate::sim::driver::context::{Context, Primary, Thread};
use crate::sim::driver::event::Event;
use crate::sim::driver::function::Function;
use crate::sim::driver::graph::{Exec, Graph};
use crate::sim::driver::graph_memory::GraphMemory;
use crate::sim::driver::graph_query::InnerGraph;
use crate::sim::driver::graphics::Graphics;
use crate::sim::driver::green::Green;
use crate::sim::driver::log::LogListener;
use crate::sim::driver::managed::Hint;
use crate::sim::driver::module::Module;
use crate::sim::driver::pool::RetiredPool;
use crate::sim::driver::share::Opened;
use crate::sim::driver::vmm::Physical;
use crate::sim::launch::KernelBody;
use crate::sim::{Finding, FindingKind, Leak, LeakKind, MachineBuilder, Usage};

const MAX_FINDINGS: usize = 1000;

/// Objects are keyed by raw handle, except for pools, whose handles are reused while they drain.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) config: MachineBuilder,
    pub(crate) is_initialised: bool,
    pub(crate) process: ProcessState,
    handles_issued: usize,
    pub(crate) log_listeners: BTreeMap<usize, LogListener>,

    pub(crate) threads: BTreeMap<u64, Thread>,
    pub(crate) primaries: Vec<Primary>,
    pub(crate) contexts: BTreeMap<usize, Context>,
    pub(crate) has_lost_context: bool,
    pub(crate) greens: BTreeMap<usize, Green>,
    pub(crate) green_descriptions: BTreeMap<usize, Green>,

    pub(crate) schedule: Schedule,
    pub(crate) streams: BTreeMap<usize, LaneId>,
    pub(crate) retired_streams: Vec<usize>,
    /// The ends of the streams that were destroyed before the host saw them finish.
    pub(crate) destroyed_busy: Vec<Point>,
    pub(crate) events: BTreeMap<usize, Event>,
    /// Queued work whose effect someone may await without calling the driver.
    pub(crate) urgent: VecDeque<Point>,
    /// The lane whose host function is running.
    pub(crate) calling: Option<LaneId>,
    pub(crate) has_worker: bool,
    /// The last stream to store to each word.
    pub(crate) stores: BTreeMap<u64, Point>,

    pub(crate) space: Space,
    pub(crate) memory: Memory,
    /// Advice on managed memory, by region id.
    pub(crate) hints: BTreeMap<u64, Vec<Hint>>,
    pub(crate) reservations: BTreeMap<u64, u64>,
    pub(crate) physicals: BTreeMap<u64, Physical>,
    pub(crate) exports: Exports,
    /// By region id.
    pub(crate) opened: BTreeMap<u64, Opened>,

    pub(crate) pools: BTreeMap<usize, Pool>,
    pub(crate) pool_ids: BTreeMap<usize, usize>,
    pub(crate) retired_pools: Vec<RetiredPool>,
    pub(crate) unsettled_pools: BTreeSet<usize>,
    /// For each thread in a synchronise call, the lanes whose pools it will visit.
    pub(crate) synchronising: BTreeMap<u64, Vec<LaneId>>,
    pub(crate) default_pools: BTreeMap<Place, usize>,
    pub(crate) current_pools: BTreeMap<Place, usize>,

    pub(crate) kernels: BTreeMap<&'static str, KernelBody>,
    pub(crate) modules: BTreeMap<usize, Module>,
    pub(crate) functions: BTreeMap<usize, Function>,

    pub(crate) captures: Captures,
    pub(crate) graphs: BTreeMap<usize, Graph>,
    pub(crate) execs: BTreeMap<usize, Exec>,
    /// The graphs inside conditional nodes.
    pub(crate) bodies: BTreeMap<usize, Weak<Body>>,
    /// The handles of child graphs and bodies.
    pub(crate) inner_graphs: BTreeMap<usize, InnerGraph>,
    pub(crate) conditions: BTreeMap<u64, Condition>,
    pub(crate) graph_memory: BTreeMap<usize, GraphMemory>,

    pub(crate) graphics: Graphics,

    pub(crate) findings: Vec<Finding>,
    /// What the program left in contexts that it destroyed.
    pub(crate) abandoned: Vec<Leak>,
}

impl State {
    pub(crate) fn new(config: MachineBuilder) -> Self {
        let MachineBuilder { memory, host_memory, address_space, .. } = config;
        let devices = config.order.len();
        let space = Space::new(devices, memory, host_memory, address_space);
        let mut state = Self { config, space, ..Self::default() };
        state.primaries = (0..devices).map(|_| Primary::new(state.new_handle())).collect();
        state
    }

    /// A number that no other object of this machine has had.
    pub(crate) fn new_handle(&mut self) -> usize {
        self.handles_issued += 1;
        0x1000 + 16 * self.handles_issued
    }

    pub(crate) fn report(&mut self, kind: FindingKind, range: Option<Range<u64>>, message: String) {
        if self.findings.len() < MAX_FINDINGS {
            self.findings.push(Finding { kind, range, message });
        }
    }

    /// The sticky error of a context, if it has one.
    pub(crate) fn context_status(&self, context: usize) -> Res {
        self.contexts.get(&context).ok_or(CONTEXT_IS_DESTROYED)?.fault.map_or(Ok(()), Err)
    }

    pub(crate) fn lose_context(&mut self, context: usize, fault: CUresult) {
        self.has_lost_context = true;
        if let Some(context) = self.contexts.get_mut(&context) {
            context.fault.get_or_insert(fault);
        }
    }

    /// Every object that the program should give back.
    pub(crate) fn inventory(&self) -> Vec<Leak> {
        let pools = self.pools.values().filter(|pool| pool.spec.role != Role::Default);
        let handles: [(LeakKind, Vec<usize>); 9] = [
            (LeakKind::Context, self.contexts.keys().copied().collect()),
            (LeakKind::GreenContext, self.greens.keys().copied().collect()),
            (LeakKind::Stream, self.streams.keys().copied().collect()),
            (LeakKind::Event, self.events.keys().copied().collect()),
            (LeakKind::Module, self.modules.keys().copied().collect()),
            (LeakKind::Pool, pools.filter_map(|pool| pool.handle).collect()),
            (LeakKind::Capture, self.captures.open.keys().copied().collect()),
            (LeakKind::Graph, self.graphs.keys().copied().collect()),
            (LeakKind::GraphExec, self.execs.keys().copied().collect()),
        ];
        let mut leaks = Vec::new();
        for (kind, handles) in handles {
            leaks.extend(handles.into_iter().map(|handle| Leak::new(kind, handle as u64, 0)));
        }
        leaks.extend(self.memory.regions.values().filter_map(|region| region.as_leak()));
        leaks.extend(self.graphics.inventory());
        let reservations = self.reservations.iter();
        leaks.extend(
            reservations.map(|(&start, &len)| Leak::new(LeakKind::Reservation, start, len)),
        );
        for (&handle, physical) in self.physicals.iter().filter(|it| it.1.references > 0) {
            leaks.push(Leak::new(LeakKind::PhysicalMemory, handle, physical.len));
        }
        let descriptors = self.exports.open().into_iter();
        leaks.extend(descriptors.map(|number| Leak::new(LeakKind::Descriptor, number as u64, 0)));
        leaks
    }

    pub(crate) fn usage(&self) -> Usage {
        let mut live = BTreeMap::new();
        for leak in self.inventory() {
            *live.entry(leak.kind).or_default() += 1;
        }
        let device_memory = match self.process {
            ProcessState::Running | ProcessState::Locked => self.space.device_used.iter().sum(),
            ProcessState::Checkpointed | ProcessState::Failed => 0,
        };
        Usage {
            device_memory: device_memory as usize,
            pinned_memory: self.space.host_used as usize,
            managed_memory: self.space.managed_used as usize,
            address_space: self.space.reserved as usize,
            address_space_budget: self.space.budget as usize,
            default_pools: self.default_pools.len(),
            live,
        }
    }
}

impl Leak {
    pub(crate) fn new(kind: LeakKind, handle: u64, bytes: u64) -> Self {
        Self { kind, handle, bytes: bytes as usize }
    }
}

impl Region {
    pub(crate) fn as_leak(&self) -> Option<Leak> {
        let kind = match self.origin {
            Origin::Linear | Origin::Graph => LeakKind::DeviceMemory,
            Origin::Pinned { .. } => LeakKind::PinnedMemory,
            Origin::Registered => LeakKind::RegisteredMemory,
            Origin::Managed => LeakKind::ManagedMemory,
            Origin::Pool(_) => LeakKind::PoolAllocation,
            Origin::PoolImport(_) | Origin::IpcImport | Origin::External => {
                LeakKind::ImportedMemory
            }
            Origin::Mapping(_) => LeakKind::Mapping,
            Origin::Global => return None,
        };
        Some(Leak::new(kind, self.start, self.len))
    }
}
