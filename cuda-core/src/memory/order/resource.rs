//! The ordering state that lives in an allocation, or in anything else that work can use.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::attributes::{Attribute, Attributes};
use super::fast_path::FastPathStream;
use super::tracker::{Tracked, Tracker};
use super::{Blocked, Use};
use crate::arena::HeapSlot;
use crate::base::{Epoch, Guard, MemoryKind, Result};
use crate::context::{Drops, Gate, Generation};
use crate::runtime::Stream;

#[derive(Debug)]
pub(crate) struct Resource {
    pub(super) fast_path: FastPathStream,
    /// The epoch of the last use that took the fast path. It is on the home stream.
    pub(super) last_use: AtomicU64,
    pub(super) attributes: Attributes,
    /// From `Stream::for_buffer`.
    origin: Stream,
    tracker: OnceLock<Arc<Tracker>>,
}

impl Resource {
    /// Earlier work may use it until `busy_until` on `origin`.
    #[inline(always)]
    pub(in crate::memory) fn new(
        origin: Stream,
        kind: MemoryKind,
        heap: HeapSlot,
        busy_until: Epoch,
    ) -> Self {
        Self {
            // Every use of host-visible memory is followed by an event, for the host to wait on.
            fast_path: FastPathStream::new(
                (!kind.is_host_visible()).then(|| (origin.generation(), Use::Write)),
            ),
            last_use: AtomicU64::new(busy_until.0),
            attributes: Attributes::new(kind, heap),
            origin,
            tracker: OnceLock::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn kind(&self) -> MemoryKind {
        self.attributes.kind()
    }

    /// The stream that it was made on.
    #[inline(always)]
    pub(crate) fn origin(&self) -> &Stream {
        &self.origin
    }

    /// The stream that last wrote it, or else its origin.
    pub(crate) fn home(&self) -> Stream {
        let tracked = self
            .tracker
            .get()
            .and_then(|it| it.state.lock_unless_forked(self.origin.driver()).ok());
        tracked.map_or_else(|| self.origin.clone(), |tracked| tracked.home.clone())
    }

    /// Whether `stream` may make such a use with no further ordering.
    #[inline(always)]
    pub(super) fn admits(&self, stream: Generation, usage: Use) -> bool {
        self.fast_path.admits(stream, usage) || (usage == Use::Read && self.has_reader(stream))
    }

    #[inline]
    fn has_reader(&self, stream: Generation) -> bool {
        let readers = self.tracker.get().and_then(|tracker| tracker.readers.get());
        readers.is_some_and(|readers| readers.contains(stream))
    }

    #[inline(always)]
    pub(super) fn note_use(&self, epoch: Epoch) {
        if self.last_use.load(Relaxed) < epoch.0 {
            self.last_use.fetch_max(epoch.0, Relaxed);
        }
    }

    pub(super) fn take_last_use(&self) -> Epoch {
        match self.last_use.load(Relaxed) {
            0 => Epoch::START,
            _ if self.attributes.has(Attribute::Frozen) => Epoch::START,
            _ => Epoch(self.last_use.swap(Epoch::START.0, Relaxed)),
        }
    }

    #[inline(always)]
    pub(crate) fn expose(&self) {
        // The free of frozen memory waits for all that its readers have been given anyway.
        if !self.is_exposed() && !self.attributes.has(Attribute::Frozen) {
            self.attributes.set(Attribute::Exposed, true);
        }
    }

    #[inline(always)]
    pub(super) fn is_exposed(&self) -> bool {
        self.attributes.has(Attribute::Exposed)
    }

    pub(crate) fn is_discarded(&self) -> bool {
        self.attributes.has(Attribute::Discarded)
    }

    pub(crate) fn set_discarded(&self, discarded: bool) {
        self.attributes.set(Attribute::Discarded, discarded);
    }

    /// Whether anything but its origin may have used it.
    #[inline(always)]
    pub(in crate::memory) fn is_tracked(&self) -> bool {
        self.tracker.get().is_some()
    }

    /// Its origin, and the epoch in which that last uses it. It is not tracked.
    #[inline(always)]
    pub(in crate::memory) fn into_untracked(self) -> (Stream, Epoch) {
        let Self { origin, last_use, attributes, tracker, .. } = self;
        debug_assert!(tracker.get().is_none());
        std::mem::forget(tracker);
        let is_open = attributes.has(Attribute::Exposed) && !attributes.kind().is_host_visible();
        let last_use = if is_open { origin.timeline().now() } else { Epoch(last_use.into_inner()) };
        (origin, last_use)
    }

    /// Its origin, and the tracker with every use so far.
    pub(in crate::memory) fn into_tracked(self) -> (Stream, Arc<Tracker>) {
        let mut tracked = self.lock();
        if self.is_exposed() || tracked.is_frozen {
            tracked.note_home(Epoch::OPEN, Use::Write);
        }
        drop(tracked);
        let tracker = self.tracker().clone();
        (self.origin, tracker)
    }

    pub(in crate::memory) fn tracker(&self) -> &Arc<Tracker> {
        let gate = || self.origin.heaps().gate(self.attributes.heap());
        self.tracker.get_or_init(|| {
            Tracker::new(&self.origin, self.kind(), gate(), self.fast_path.generation())
        })
    }

    /// The tracker's state, with the uses that have taken the fast path.
    pub(super) fn lock(&self) -> Guard<'_, Tracked> {
        let mut tracked = self.tracker().state.lock();
        tracked.note_fast_path_use(self.take_last_use());
        tracked
    }

    /// The gate of its arena, if it has one.
    pub(crate) fn gate(&self) -> Option<Arc<Gate>> {
        match self.tracker.get() {
            Some(tracker) => tracker.state.lock().gate.clone(),
            None => self.origin.heaps().gate(self.attributes.heap()),
        }
    }

    /// For memory that is in no heap, but sleeps behind `gate`.
    pub(crate) fn put_behind(&self, gate: Arc<Gate>) -> Result<()> {
        drop(gate.enter(self.origin.timeline()).ok_or_else(|| gate.refusal())?);
        self.lock().gate = Some(gate);
        Ok(())
    }

    /// For memory that its owner remaps, with `gate` closed.
    pub(crate) fn set_own_gate(&self, gate: Arc<Gate>) {
        self.lock().own_gate = Some(gate);
    }

    pub(crate) fn make_read_only(&self) {
        let mut tracked = self.lock();
        tracked.is_read_only = true;
        tracked.refresh(&self.fast_path);
    }

    /// Refuses every use, replays included, until it is given `None`. Work in progress goes on.
    pub(crate) fn set_blocked(&self, blocked: Option<Blocked>) {
        let mut tracked = self.lock();
        self.tracker().set_blocked(&mut tracked, blocked);
        tracked.refresh(&self.fast_path);
    }

    /// For memory that no graph will be allowed to replay.
    pub(crate) fn forget_open_captures(&self) {
        self.lock().open_writers = 0;
    }

    /// The strongest use that later replays may make of it. A mutable borrow keeps new graphs away.
    /// Replays that are already queued may use it whatever the answer, as other queued work may.
    pub(crate) fn use_by_graphs(&self) -> Result<Option<Use>> {
        self.origin.driver().check_process()?;
        if self.lock().use_by_later_replays().is_none() {
            return Ok(None);
        }
        // A callback may have dropped the graph.
        self.origin.gpu().shared().settle(Drops::Quick);
        Ok(self.lock().use_by_later_replays())
    }
}
