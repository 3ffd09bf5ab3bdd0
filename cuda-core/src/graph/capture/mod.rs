//! An open capture: its streams, its temporaries and its nodes. What they use is ordered in `memory`.

mod closure;
mod events;
mod nodes;
pub(super) mod session;
mod temporaries;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cuda_driver::StreamPriority;
use events::CapturedEvents;
pub(crate) use events::SharedEvent;
pub(crate) use nodes::CapturedNodes;
use rustc_hash::FxHashMap;
pub(crate) use temporaries::Temporaries;

use crate::arena::CaptureHeap;
use crate::base::{Error, ErrorKind, FairRwLock, Mutex, Rank, Result, RwGuard};
use crate::context::{CaptureFlag, Green, Role};
use crate::memory::Captured;
use crate::ops::CapturedFlags;
use crate::runtime::Stream;

/// What a graph keeps alive without ordering it, such as a module. It is by address.
pub(crate) type Kept = FxHashMap<usize, Arc<dyn Send + Sync>>;

/// Shared by the streams of one capture. They may outlive it, and then refuse all work.
pub(crate) struct Capture {
    /// An ordinary stream, for what must happen at once rather than at each replay.
    outside: Stream,
    /// An operation shares it, so that the capture does not end meanwhile. The operation would then
    /// really run, with none of its buffers ordered. An edit of the driver's graph is exclusive.
    operations: FairRwLock,
    /// That lock orders it.
    is_sealed: AtomicBool,
    /// A body shares its parent's, so its temporaries stay the graph's until that is complete.
    flag: Arc<CaptureFlag>,
    /// Set if this is the body of a conditional node.
    parent: Option<Arc<Capture>>,
    /// Its first node of a kind that no body may hold.
    outer_node: OnceLock<&'static str>,
    forks: Mutex<Vec<Stream>>,
    kept: Mutex<Kept>,
    pub(crate) events: CapturedEvents,
    pub(crate) flags: CapturedFlags,
    /// What its operations have used.
    pub(crate) used: Captured,
    /// Where its temporaries come from.
    pub(crate) temporaries: Mutex<Option<Temporaries>>,
    /// The memory of those that have been dropped. A body shares its parent's.
    pub(crate) heap: Arc<CaptureHeap>,
    /// The nodes that are more than captured work.
    pub(crate) nodes: Mutex<CapturedNodes>,
}

impl Capture {
    /// Its streams are in the partition of `outside`, which the graph keeps.
    pub(crate) fn new(outside: Stream) -> Arc<Self> {
        let capture = Self::within(None, outside);
        if let Some(green) = capture.outside.queue().green() {
            capture.keep(green);
        }
        capture
    }

    pub(crate) fn new_body(self: &Arc<Self>) -> Arc<Self> {
        Self::within(Some(self), self.outside.clone())
    }

    fn within(parent: Option<&Arc<Self>>, outside: Stream) -> Arc<Self> {
        Arc::new(Self {
            outside,
            operations: FairRwLock::default(),
            is_sealed: AtomicBool::new(false),
            flag: parent.map_or_else(CaptureFlag::recording, |parent| parent.flag.clone()),
            parent: parent.cloned(),
            outer_node: OnceLock::new(),
            nodes: Mutex::new(Rank::Capture, CapturedNodes::default()),
            forks: Mutex::new(Rank::Capture, Vec::new()),
            kept: Mutex::new(Rank::Capture, Kept::default()),
            events: CapturedEvents::default(),
            flags: CapturedFlags::default(),
            used: Captured::new(parent.map(|parent| &parent.used)),
            heap: parent.map(|parent| parent.heap.clone()).unwrap_or_default(),
            temporaries: Mutex::new(Rank::Capture, None),
        })
    }

    /// The captures that it is a body within, innermost first.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(self.parent.as_ref(), |capture| capture.parent.as_ref())
    }

    pub(crate) fn is_body(&self) -> bool {
        self.parent.is_some()
    }

    /// Call before recording `what`, which the driver does not allow in a body.
    pub(crate) fn admit_outer_node(&self, what: &'static str) -> Result<()> {
        if self.is_body() {
            let message = format!("the body of a conditional node cannot hold {what}");
            return Err(Error::of(ErrorKind::Capture, message));
        }
        self.outer_node.get_or_init(|| what);
        Ok(())
    }

    pub(crate) fn outer_node(&self) -> Option<&'static str> {
        self.outer_node.get().copied()
    }

    /// Keeps something for as long as the graph exists.
    pub(crate) fn keep<K: Send + Sync + 'static>(&self, kept: &Arc<K>) {
        self.kept.lock().entry(Arc::as_ptr(kept).addr()).or_insert_with(|| kept.clone());
    }

    pub(crate) fn keep_all(&self, kept: &Kept) {
        self.kept.lock().extend(kept.iter().map(|(&address, kept)| (address, kept.clone())));
    }

    pub(crate) fn take_kept(&self) -> Kept {
        std::mem::take(&mut self.kept.lock())
    }

    pub(crate) fn outside(&self) -> &Stream {
        &self.outside
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.flag.has_ended()
    }

    fn check_is_open(&self) -> Result<()> {
        if self.is_sealed.load(Ordering::Relaxed) {
            return Err(Error::of(
                ErrorKind::Capture,
                "the stream belongs to a capture that has ended",
            ));
        }
        Ok(())
    }

    /// Keeps the capture open while one operation is recorded.
    pub(crate) fn enter(&self) -> Result<RwGuard<'_>> {
        let guard = self.operations.shared();
        self.check_is_open().map(|()| guard)
    }

    /// Waits until no other thread is in an operation, and holds new ones back.
    pub(crate) fn edit(&self) -> Result<RwGuard<'_>> {
        self.outside.driver().check_thread()?;
        // Two such threads would wait for each other.
        if self.operations.is_held_by_this_thread() {
            let problem = "this node cannot be added from inside another operation of the capture, such as `Blas::on`";
            return Err(Error::of(ErrorKind::Capture, problem));
        }
        self.check_not_around_closure()?;
        let guard = self.operations.exclusive();
        self.check_is_open().map(|()| guard)
    }

    pub(crate) fn new_stream(self: &Arc<Self>) -> Result<Stream> {
        self.new_stream_in(self.outside.queue().green())
    }

    fn new_stream_in(self: &Arc<Self>, green: Option<&Arc<Green>>) -> Result<Stream> {
        let device = self.outside.device();
        let role = Role::Capture(self.flag.clone());
        Stream::create(device, green, StreamPriority::DEFAULT, role, Some(self.clone()))
    }

    pub(crate) fn fork(
        self: &Arc<Self>,
        parent: &Stream,
        green: Option<&Arc<Green>>,
    ) -> Result<Stream> {
        let branch = self.new_stream_in(green)?;
        // Waiting on a captured event is what brings a stream into a capture.
        self.used.add_edge(parent, &branch)?;
        self.forks.lock().push(branch.clone());
        Ok(branch)
    }

    fn refuse_operations(&self) {
        self.is_sealed.store(true, Ordering::Relaxed);
    }

    /// Refuses further operations, waits for those in progress, and returns the branches.
    pub(crate) fn seal(&self) -> Vec<Stream> {
        self.refuse_operations();
        self.operations.wait_for_holders(Duration::MAX);
        std::mem::take(&mut self.forks.lock())
    }

    /// Notes that the driver has stopped recording `streams`, which are all of the capture's.
    pub(crate) fn mark_ended<'a>(&self, streams: impl IntoIterator<Item = &'a Stream>) {
        for stream in streams {
            stream.timeline().forget_captured_work();
        }
        self.flag.end();
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").finish_non_exhaustive()
    }
}
