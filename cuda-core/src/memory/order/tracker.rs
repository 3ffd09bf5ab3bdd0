//! A resource's ordering state once it has left the fast path.

use std::sync::{Arc, OnceLock, Weak};

use super::accesses::Accesses;
use super::contents::Contents;
use super::fast_path::FastPathStream;
use super::groups::MemberId;
use super::readers::Readers;
use super::replay_lock::ReplayLock;
use super::{Blocked, Use};
use crate::base::{Epoch, Error, ErrorKind, MemoryKind, Mutex, Rank, Result};
use crate::context::{Gate, Generation};
use crate::memory::Allocation;
use crate::memory::free::{Memory, PendingFree};
use crate::runtime::Stream;

/// Owned by the allocation, and by each graph that uses it. The last owner frees the memory.
#[derive(Debug)]
pub(crate) struct Tracker {
    pub(super) state: Mutex<Tracked>,
    /// Once the resource is frozen.
    pub(super) readers: OnceLock<Box<Readers>>,
}

pub(super) struct Tracked {
    pub(super) home: Stream,
    /// Direct uses. The replay lock has those of replays.
    pub(super) accesses: Accesses,
    /// The strongest use that the fast path has admitted since this was last locked.
    fast_path_use: Use,
    /// How many graphs only read it, and how many write it.
    pub(super) graphs: [usize; 2],
    /// How many of each have let go of it, and have replays that may still use it.
    pub(super) retired: [usize; 2],
    /// How many of the writers are still being captured.
    pub(super) open_writers: usize,
    pub(super) gate: Option<Arc<Gate>>,
    /// Closed while a virtual buffer changes its own mappings or sleeps. It knows no stream.
    pub(super) own_gate: Option<Arc<Gate>>,
    /// One for each other device whose graphs have been given it.
    pub(super) peer_uses: Vec<super::PeerUse>,
    pub(super) blocked: Option<Blocked>,
    pub(super) is_read_only: bool,
    pub(super) is_frozen: bool,
    /// Reach it through [`Tracked::contents`].
    pub(super) contents: Contents,
    kind: MemoryKind,
    /// The memory and its origin, once the allocation has been dropped.
    orphan: Option<(Memory, Stream)>,
}

/// Tells whether an allocation or a graph still holds some memory.
#[derive(Debug)]
pub(crate) struct Liveness(Weak<Tracker>);

impl Liveness {
    pub(crate) fn of(allocation: &Allocation) -> Self {
        Self(Arc::downgrade(allocation.resource().tracker()))
    }

    pub(crate) fn is_live(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl Tracker {
    pub(super) fn new(
        origin: &Stream,
        kind: MemoryKind,
        gate: Option<Arc<Gate>>,
        made_in: Generation,
    ) -> Arc<Self> {
        // A capture's stream runs nothing, so it is no home for the uses outside the graph.
        let home = origin.outside().for_buffer();
        let tracked = Tracked {
            home,
            accesses: Accesses::default(),
            fast_path_use: Use::Write,
            graphs: [0; 2],
            retired: [0; 2],
            open_writers: 0,
            gate,
            own_gate: None,
            peer_uses: Vec::new(),
            blocked: None,
            is_read_only: false,
            is_frozen: false,
            contents: Contents::new(made_in),
            kind,
            orphan: None,
        };
        Arc::new(Self { state: Mutex::new(Rank::Tracker, tracked), readers: OnceLock::new() })
    }

    /// Its name in the replay lock.
    pub(super) fn id(&self) -> MemberId {
        MemberId(std::ptr::from_ref(self).addr())
    }

    pub(super) fn set_blocked(&self, tracked: &mut Tracked, blocked: Option<Blocked>) {
        tracked.blocked = blocked;
        if tracked.use_by_graphs().is_some() {
            ReplayLock::of(&tracked.home).set_blocked(self.id(), blocked);
        }
    }

    /// Whether its allocation has been dropped, so that only graphs keep the memory.
    pub(super) fn is_orphan(&self) -> bool {
        self.state.lock().orphan.is_some()
    }

    /// Gives up the allocation's share. If no graph has one, that frees the memory now.
    pub(in crate::memory) fn free_when_unreferenced(
        self: Arc<Self>,
        memory: Memory,
        origin: Stream,
    ) {
        self.state.lock().orphan = Some((memory, origin));
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let Tracked { home, accesses, orphan, .. } = self.state.get_mut();
        if let Some((memory, origin)) = orphan.take() {
            let users = accesses.conflicting(Use::Write).map(|it| it.clone().resolved()).collect();
            PendingFree::start(memory, origin, Some(home.clone()), users);
        }
    }
}

impl Tracked {
    pub(super) fn note_fast_path_use(&mut self, epoch: Epoch) {
        if epoch != Epoch::START {
            self.note_home(epoch, self.fast_path_use);
        }
    }

    pub(super) fn note_home(&mut self, epoch: Epoch, usage: Use) {
        self.accesses.record(self.home.timeline(), epoch, usage);
    }

    pub(super) fn use_by_graphs(&self) -> Option<Use> {
        [Use::Write, Use::Read].into_iter().find(|&usage| self.graphs[usage as usize] > 0)
    }

    /// Like [`Tracked::use_by_graphs`], without the replays that are already queued.
    pub(super) fn use_by_later_replays(&self) -> Option<Use> {
        let is_held = |&usage: &Use| self.graphs[usage as usize] > self.retired[usage as usize];
        [Use::Write, Use::Read].into_iter().find(is_held)
    }

    /// Whether such a use conflicts with some graph's replays.
    pub(super) fn conflicts_with_replays(&self, usage: Use) -> bool {
        self.use_by_graphs().is_some_and(|theirs| theirs.conflicts_with(usage))
    }

    pub(super) fn check_usable(&self, usage: Use) -> Result<()> {
        if let Some(blocked) = self.blocked {
            return Err(blocked.into());
        }
        if self.is_read_only && usage == Use::Write {
            return Err(Error::invalid("the memory is read-only"));
        }
        Ok(())
    }

    /// For a use that happens now, and not in a graph.
    pub(super) fn check_usable_now(&self, usage: Use) -> Result<()> {
        self.check_usable(usage)?;
        if self.open_writers > 0 {
            return Err(Error::of(
                ErrorKind::Capture,
                "an open capture has written the buffer, and that write runs only at a replay; \
                 use the capture's stream, or wait for the capture to end",
            ));
        }
        Ok(())
    }

    /// What it holds, once any discard since the last look has been taken in.
    pub(super) fn contents(&mut self) -> &mut Contents {
        if let Some(gate) = self.own_gate.as_ref().or(self.gate.as_ref()) {
            self.contents.catch_up(gate.last_discard());
        }
        &mut self.contents
    }

    /// Recomputes which stream may skip this lock, and for what.
    pub(super) fn refresh(&mut self, fast_path: &FastPathStream) {
        // Read before the contents, so that a discard in between leaves the fast path stale, and not open.
        let home = self.home.id();
        let generation = self.home.generation();
        let is_closed = self.contents().has_lost()
            || self.kind.is_host_visible()
            || self.is_frozen
            || self.blocked.is_some()
            || self.conflicts_with_replays(Use::Read);
        let reads_only = self.is_read_only
            || self.conflicts_with_replays(Use::Write)
            || self.accesses.has_readers_besides(home);
        self.fast_path_use = if is_closed || reads_only { Use::Read } else { Use::Write };
        fast_path.set((!is_closed).then_some((generation, self.fast_path_use)));
    }
}
