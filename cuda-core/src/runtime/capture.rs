//! The streams of one capture.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock};

use cuda_driver::StreamPriority;
use rustc_hash::FxHashMap;

use super::Stream;
use super::captured_events::CapturedEvents;
use crate::base::{Backoff, Error, ErrorKind, Mutex, Rank, Result, Slot, ThreadKey};
use crate::context::{CaptureFlag, Gate, Pass, Role};
use crate::ops::CapturedFlags;

/// What a graph keeps alive without ordering it, such as a module. It is by address.
pub(crate) type Kept = FxHashMap<usize, Arc<dyn Any + Send + Sync>>;

/// Shared by the streams of one capture. They may outlive it, and then refuse all work.
pub(crate) struct Capture {
    /// An ordinary stream, for what must happen at once rather than at each replay.
    outside: Stream,
    /// Keeps the capture from ending in the middle of another thread's operation. That would then
    /// really run, with none of its buffers ordered.
    gate: Arc<Gate>,
    /// A body shares its parent's, so its temporaries stay the graph's until that is complete.
    flag: Arc<CaptureFlag>,
    /// Set if this is the body of a conditional node.
    parent: Option<Arc<Capture>>,
    /// The thread that is editing the driver's graph, which no other may touch meanwhile.
    editor: Mutex<Option<ThreadKey>>,
    /// Its first node of a kind that no body may hold.
    outer_node: OnceLock<&'static str>,
    forks: Mutex<Vec<Stream>>,
    kept: Mutex<Kept>,
    pub(crate) events: CapturedEvents,
    pub(crate) flags: CapturedFlags,
    /// What its operations have used.
    pub(crate) used: Slot,
    /// Where its temporaries come from.
    pub(crate) temporaries: Slot,
    /// The nodes that are more than captured work.
    pub(crate) nodes: Slot,
}

/// Holds other threads' operations on a capture back.
pub(crate) struct Editing<'a>(&'a Capture, #[expect(dead_code, reason = "it is only held")] Pass);

impl Drop for Editing<'_> {
    fn drop(&mut self) {
        *self.0.editor.lock() = None;
    }
}

impl Capture {
    /// Its streams are in the partition of `outside`, which the graph keeps.
    pub(crate) fn new(outside: Stream) -> Arc<Self> {
        let capture = Self::within(None, outside);
        capture.outside.queue().green().inspect(|green| capture.keep(green));
        capture
    }

    pub(crate) fn new_body(self: &Arc<Self>) -> Arc<Self> {
        Self::within(Some(self), self.outside.clone())
    }

    fn within(parent: Option<&Arc<Self>>, outside: Stream) -> Arc<Self> {
        Arc::new(Self {
            outside,
            gate: Arc::default(),
            flag: parent.map_or_else(CaptureFlag::recording, |parent| parent.flag.clone()),
            parent: parent.cloned(),
            editor: Mutex::new(Rank::Capture, None),
            outer_node: OnceLock::new(),
            nodes: Slot::default(),
            forks: Mutex::new(Rank::Capture, Vec::new()),
            kept: Mutex::new(Rank::Capture, Kept::default()),
            events: CapturedEvents::default(),
            flags: CapturedFlags::default(),
            used: Slot::default(),
            temporaries: Slot::default(),
        })
    }

    /// The captures that it is a body within, innermost first.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(self.parent.as_ref(), |capture| capture.parent.as_ref())
    }

    pub(crate) fn is_body(&self) -> bool {
        self.parent.is_some()
    }

    pub(crate) fn has_forked(&self) -> bool {
        !self.forks.lock().is_empty()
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
    pub(crate) fn keep<K: Any + Send + Sync>(&self, kept: &Arc<K>) {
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

    pub(super) fn has_ended(&self) -> bool {
        self.flag.has_ended()
    }

    /// Keeps the capture open while one operation is recorded.
    pub(crate) fn enter(&self) -> Result<Pass> {
        let ended =
            || Error::of(ErrorKind::Capture, "the stream belongs to a capture that has ended");
        let mut backoff = Backoff::default();
        loop {
            let pass = self.gate.enter(self.outside.timeline()).ok_or_else(ended)?;
            if self.editor.lock().is_none_or(|editor| editor == ThreadKey::current()) {
                return Ok(pass);
            }
            drop(pass);
            backoff.pause();
        }
    }

    /// Waits until no other thread is in an operation, and holds new ones back.
    pub(crate) fn edit(&self) -> Result<Editing<'_>> {
        // Two such threads would wait for each other.
        if self.gate.is_entered_by_this_thread() {
            let problem = "this node cannot be added from inside another operation of the capture, such as `Blas::on`";
            return Err(Error::of(ErrorKind::Capture, problem));
        }
        let mut backoff = Backoff::default();
        loop {
            let (pass, mut editor) = (self.begin_operation()?, self.editor.lock());
            if !self.gate.is_entered_by_another_thread() {
                *editor = Some(ThreadKey::current());
                return Ok(Editing(self, pass));
            }
            drop((editor, pass));
            backoff.pause();
        }
    }

    pub(crate) fn new_stream(self: &Arc<Self>) -> Result<Stream> {
        let (device, role) = (self.outside.device(), Role::Capture(self.flag.clone()));
        let green = self.outside.queue().green();
        Stream::create(device, green, StreamPriority::DEFAULT, role, Some(self.clone()))
    }

    pub(super) fn fork(self: &Arc<Self>, parent: &Stream) -> Result<Stream> {
        let branch = self.new_stream()?;
        // Waiting on a captured event is what brings a stream into a capture.
        branch.queue().follow(parent.queue())?;
        self.forks.lock().push(branch.clone());
        Ok(branch)
    }

    /// Refuses further operations, waits for those in progress, and returns the branches.
    pub(crate) fn seal(&self) -> Vec<Stream> {
        self.gate.seal();
        std::mem::take(&mut self.forks.lock())
    }

    /// Notes that the driver has stopped recording `streams`, which are all of the capture's.
    pub(crate) fn mark_ended<'a>(&self, streams: impl IntoIterator<Item = &'a Stream>) {
        streams.into_iter().for_each(|stream| stream.timeline().forget_captured_work());
        self.flag.end();
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").finish_non_exhaustive()
    }
}
