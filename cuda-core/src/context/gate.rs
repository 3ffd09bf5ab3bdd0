//! Operations in progress, and stopping them.
//!
//! An operation checks its memory and then queues its work, perhaps in many driver calls. Whoever
//! takes that memory away must first refuse new operations, and see the others queued to the end.
//!
//! The usual operation never looks at a [`Gate`]. It only counts itself in its stream's
//! [`Activity`], and the gate knows the streams that have used its memory. Closing the gate flags
//! those streams, and an operation on a flagged stream takes a [`Pass`] from each of its gates.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::generation::AtomicGeneration;
use super::{BiasedLock, Generation, Progress, StreamId, Timeline};
use crate::base::{Backoff, Epoch, Rank, ThreadKey};

/// The operations in progress on one stream.
pub(crate) struct Activity(BiasedLock<Counts>);

#[derive(Default)]
struct Counts {
    /// Those that took no pass.
    in_progress: usize,
    closed_gates: usize,
}

/// One of those operations.
pub(crate) struct InProgress<'a>(&'a Activity);

impl Default for Activity {
    fn default() -> Self {
        Self(BiasedLock::new(Rank::Activity, Counts::default()))
    }
}

impl Activity {
    /// `None` if a gate that knows the stream is closed. The operation then needs passes.
    #[inline]
    pub(crate) fn begin(&self) -> Option<InProgress<'_>> {
        let mut counts = self.0.lock_leaf();
        if counts.closed_gates > 0 {
            return None;
        }
        counts.in_progress += 1;
        Some(InProgress(self))
    }
}

impl Drop for InProgress<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.lock_leaf().in_progress -= 1;
    }
}

/// Stands before memory that can sleep, or before a capture that will end.
pub(crate) struct Gate<P = Timeline>(BiasedLock<GateState<P>>, AtomicGeneration);

#[derive(Clone, Copy, PartialEq)]
enum Position {
    Open,
    Closed,
    /// Closed on memory that is asleep, and that nobody is mapping or unmapping.
    Settled,
}

/// What [`Gate::hold`] does if the memory is asleep.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfAsleep {
    Refuse,
    KeepAsleep,
}

struct GateState<P> {
    position: Position,
    /// The thread of each pass.
    passes: Vec<ThreadKey>,
    streams: FxHashMap<StreamId, Arc<P>>,
}

/// Keeps a gate from closing on another thread. Its own thread cannot be in the middle of a call
/// then, and does not wait for it.
pub(crate) struct Pass<P = Timeline> {
    gate: Arc<Gate<P>>,
    thread: ThreadKey,
}

impl<P> Default for Gate<P> {
    fn default() -> Self {
        let streams = FxHashMap::default();
        let state = GateState { position: Position::Open, passes: Vec::new(), streams };
        Self(BiasedLock::new(Rank::Gate, state), AtomicGeneration::default())
    }
}

impl<P: Progress> Gate<P> {
    pub(crate) fn is_closed(&self) -> bool {
        self.0.lock().position != Position::Open
    }

    pub(crate) fn is_entered_by_this_thread(&self) -> bool {
        self.0.lock().passes.contains(&ThreadKey::current())
    }

    pub(crate) fn is_entered_by_another_thread(&self) -> bool {
        self.0.lock().passes.iter().any(|&holder| holder != ThreadKey::current())
    }

    /// For work that names the memory, and queues nothing. Its mappings then stay as they are.
    pub(crate) fn hold(self: &Arc<Self>, if_asleep: IfAsleep) -> Option<Pass<P>> {
        let (mut state, thread) = (self.0.lock(), ThreadKey::current());
        let admits = match state.position {
            Position::Open => true,
            Position::Closed => false,
            Position::Settled => if_asleep == IfAsleep::KeepAsleep,
        };
        admits.then(|| state.passes.push(thread))?;
        Some(Pass { gate: self.clone(), thread })
    }

    /// `None` if the gate is closed. Otherwise it knows `stream` from now on, so that stream's later
    /// operations need no pass.
    pub(crate) fn enter(self: &Arc<Self>, stream: &Arc<P>) -> Option<Pass<P>> {
        let (mut state, thread) = (self.0.lock(), ThreadKey::current());
        if state.position != Position::Open {
            return None;
        }
        state.passes.push(thread);
        let mut dropped = Vec::new();
        if !state.streams.contains_key(&stream.id()) {
            if state.streams.len() == state.streams.capacity() {
                let is_gone = |_: &_, stream: &mut Arc<P>| stream.is_known_finished(Epoch::OPEN);
                dropped.extend(state.streams.extract_if(is_gone));
                let left = state.streams.len();
                state.streams.reserve(left);
            }
            stream.renew_after(self.last_discard());
            state.streams.insert(stream.id(), stream.clone());
        }
        drop(state);
        Some(Pass { gate: self.clone(), thread })
    }

    /// Refuses new operations, and blocks until the others are all queued. Returns the streams that
    /// they may be on. Only one thread at a time closes or opens a gate.
    pub(crate) fn close(&self) -> Vec<Arc<P>> {
        let mut state = self.0.lock();
        debug_assert!(state.position == Position::Open, "a gate was closed twice");
        state.position = Position::Closed;
        let streams = Vec::from_iter(state.streams.values().cloned());
        drop(state);
        streams.iter().for_each(|stream| stream.activity().0.lock().closed_gates += 1);
        for stream in &streams {
            Backoff::until(|| stream.activity().0.lock().in_progress == 0);
        }
        Backoff::until(|| !self.is_entered_by_another_thread());
        streams
    }

    /// When the contents of the memory were last discarded.
    pub(crate) fn last_discard(&self) -> Generation {
        self.1.get()
    }

    /// Call while the gate is closed. The buffers behind it then leave the fast path.
    pub(crate) fn note_discard(&self) {
        self.1.advance();
        for stream in self.0.lock().streams.values() {
            stream.renew_after(self.last_discard());
        }
    }

    /// Call when a sleep has ended, or a wake has failed.
    pub(crate) fn settle(&self) {
        self.0.lock().position = Position::Settled;
    }

    /// Call before a wake. It blocks until no other thread keeps the memory asleep.
    pub(crate) fn unsettle(&self) {
        self.seal();
    }

    /// Refuses new passes, and blocks until no other thread has one. It may be closed already.
    pub(crate) fn seal(&self) {
        self.0.lock().position = Position::Closed;
        Backoff::until(|| !self.is_entered_by_another_thread());
    }

    pub(crate) fn open(&self) {
        let mut state = self.0.lock();
        if std::mem::replace(&mut state.position, Position::Open) != Position::Open {
            state.streams.values().for_each(|stream| stream.activity().0.lock().closed_gates -= 1);
        }
    }
}

impl<P> Pass<P> {
    pub(crate) fn gate(&self) -> &Gate<P> {
        &self.gate
    }
}

impl<P> Drop for Pass<P> {
    fn drop(&mut self) {
        let passes = &mut self.gate.0.lock().passes;
        passes.iter().position(|&holder| holder == self.thread).map(|at| passes.swap_remove(at));
    }
}

impl<P> std::fmt::Debug for Gate<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Gate").finish_non_exhaustive()
    }
}
