//! Blocking new operations during a sleep, and waiting for those in progress.
//!
//! An operation checks its memory and then queues its work. Whoever takes that memory away must first
//! refuse new operations, and see the others queued to the end. So each holds a [`Pass`] from the
//! [`Gate`] of its memory.
//!
//! A short operation has a faster way. It only counts itself in its stream's [`Activity`], and the gate
//! knows the streams that have used its memory. Closing the gate flags those streams, and their
//! operations then take passes. An operation that may block always does, since a sleep of any of its
//! stream's memory would otherwise wait for it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::generation::AtomicGeneration;
use super::{BiasedLock, Generation, Progress, StreamId, Timeline};
use crate::base::sync::atomic::{AtomicU8, Ordering};
use crate::base::sync::{self, Condvar};
use crate::base::{Epoch, Error, ErrorKind, FairRwLock, HoldId, Rank, RwGuard};

/// The short operations in progress on one stream.
pub(crate) struct Activity {
    counts: BiasedLock<Counts>,
    /// Where the threads that are closing gates park.
    closers: sync::Mutex<()>,
    ended: Condvar,
}

#[derive(Default)]
struct Counts {
    in_progress: usize,
    closed_gates: usize,
}

/// One of those operations.
pub(crate) struct InProgress<'a>(&'a Activity);

impl Default for Activity {
    fn default() -> Self {
        Self {
            counts: BiasedLock::new(Rank::Activity, Counts::default()),
            closers: sync::Mutex::new(()),
            ended: Condvar::new(),
        }
    }
}

impl Activity {
    /// `None` if a gate that knows the stream is closed. The operation then needs passes.
    #[inline]
    pub(crate) fn begin(&self) -> Option<InProgress<'_>> {
        let mut counts = self.counts.lock_leaf();
        if counts.closed_gates > 0 {
            return None;
        }
        counts.in_progress += 1;
        Some(InProgress(self))
    }

    /// The stream is flagged, so no operation begins meanwhile.
    fn wait_until_idle(&self) {
        let mut closers = sync::lock(&self.closers);
        while self.counts.lock_leaf().in_progress > 0 {
            closers = sync::park(&self.ended, closers, Duration::MAX);
        }
    }

    #[cold]
    #[inline(never)]
    fn wake_closers(&self) {
        let _closers = sync::lock(&self.closers);
        self.ended.notify_all();
    }
}

impl Drop for InProgress<'_> {
    #[inline]
    fn drop(&mut self) {
        let mut counts = self.0.counts.lock_leaf();
        counts.in_progress -= 1;
        let is_awaited = counts.closed_gates > 0;
        drop(counts);
        if is_awaited {
            self.0.wake_closers();
        }
    }
}

/// Whether the memory behind a gate can be used. The gate is closed unless it is awake.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Awake,
    /// A thread is putting it to sleep or waking it.
    Changing,
    Asleep,
    /// It has lost mappings that could not be put back.
    Broken,
}

impl Phase {
    const ALL: [Self; 4] = [Self::Awake, Self::Changing, Self::Asleep, Self::Broken];
}

/// What [`Gate::hold_mappings`] does if the memory is asleep.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfAsleep {
    Refuse,
    KeepAsleep,
}

type KnownStreams<P> = FxHashMap<StreamId, Arc<P>>;

/// Blocks new operations on some memory during a sleep.
pub(crate) struct Gate<P = Timeline> {
    /// A pass is a shared claim, and a remapping is an exclusive one.
    passes: FairRwLock<KnownStreams<P>>,
    /// A [`Phase`]. It is written under that lock's mutex, by one thread at a time.
    phase: AtomicU8,
    last_discard: AtomicGeneration,
    /// What the memory is, from its first sleep on.
    sleeper: OnceLock<&'static str>,
}

/// Keeps another thread from unmapping the memory behind a gate.
pub(crate) struct Pass<P = Timeline> {
    gate: Arc<Gate<P>>,
    hold: HoldId,
}

impl<P> Default for Gate<P> {
    fn default() -> Self {
        Self {
            passes: FairRwLock::with_state(Rank::Gate, KnownStreams::default()),
            phase: AtomicU8::new(Phase::Awake as u8),
            last_discard: AtomicGeneration::default(),
            sleeper: OnceLock::new(),
        }
    }
}

impl<P: Progress> Gate<P> {
    #[inline]
    pub(crate) fn phase(&self) -> Phase {
        Phase::ALL[usize::from(self.phase.load(Ordering::Acquire))]
    }

    pub(crate) fn is_open(&self) -> bool {
        self.phase() == Phase::Awake
    }

    pub(crate) fn name_sleeper(&self, name: &'static str) {
        self.sleeper.get_or_init(|| name);
    }

    /// The error for an operation that has found the gate closed.
    #[cold]
    pub(crate) fn refusal(&self) -> Error {
        let name = self.sleeper.get().unwrap_or(&"the memory");
        Error::of(ErrorKind::Asleep, format!("{name} is asleep; wake it first"))
    }

    pub(crate) fn is_entered_by_this_thread(&self) -> bool {
        self.passes.is_held_by_this_thread()
    }

    /// `None` if the gate is closed. Otherwise it knows `stream` from now on, so that stream's short
    /// operations need no pass.
    pub(crate) fn enter(self: &Arc<Self>, stream: &Arc<P>) -> Option<Pass<P>> {
        let admit = |streams: &mut _| self.is_open().then(|| self.learn_of(stream, streams));
        let (guard, _forgotten) = self.passes.try_shared(admit)?;
        Some(Pass { gate: self.clone(), hold: guard.into_id() })
    }

    /// Returns the dropped streams that it has forgotten to make room.
    fn learn_of(&self, stream: &Arc<P>, streams: &mut KnownStreams<P>) -> Vec<Arc<P>> {
        let mut forgotten = Vec::new();
        if !streams.contains_key(&stream.id()) {
            if streams.len() == streams.capacity() {
                let is_gone = |_: &_, stream: &mut Arc<P>| stream.is_known_finished(Epoch::OPEN);
                forgotten.extend(streams.extract_if(is_gone).map(|(_, stream)| stream));
                streams.reserve(streams.len());
            }
            stream.renew_after(self.last_discard());
            streams.insert(stream.id(), stream.clone());
        }
        forgotten
    }

    /// For a call that names the memory, and queues nothing. It waits for a remapping.
    pub(crate) fn hold_mappings(self: &Arc<Self>, if_asleep: IfAsleep) -> Option<Pass<P>> {
        let pass = Pass { gate: self.clone(), hold: self.passes.shared().into_id() };
        match self.phase() {
            Phase::Awake => Some(pass),
            Phase::Asleep if if_asleep == IfAsleep::KeepAsleep => Some(pass),
            Phase::Asleep | Phase::Changing | Phase::Broken => None,
        }
    }

    /// For a gate that knows no stream. It waits for the passes, and holds up new ones.
    pub(crate) fn lock_for_remapping(&self) -> RwGuard<'_, KnownStreams<P>> {
        self.passes.exclusive()
    }

    /// Changes the phase, and returns the streams that have used the memory.
    pub(crate) fn set_phase(&self, phase: Phase) -> Vec<Arc<P>> {
        self.passes.with(|streams| {
            let was_open = self.is_open();
            self.phase.store(phase as u8, Ordering::Release);
            for stream in streams.0.values().filter(|_| was_open != self.is_open()) {
                let closed_gates = &mut stream.activity().counts.lock_leaf().closed_gates;
                if was_open { *closed_gates += 1 } else { *closed_gates -= 1 }
            }
            streams.0.values().cloned().collect()
        })
    }

    /// Blocks until the operations that began before the gate was closed are all queued.
    pub(crate) fn wait_for_operations(&self, streams: &[Arc<P>]) {
        for stream in streams {
            stream.activity().wait_until_idle();
        }
        self.passes.wait_for_holders(Duration::MAX);
    }

    /// For memory that will never wake. Its streams would otherwise stay on the slow path.
    pub(crate) fn release_streams_if_closed(&self) {
        if !self.is_open() {
            for stream in self.passes.with(|streams| std::mem::take(&mut streams.0)).values() {
                stream.activity().counts.lock_leaf().closed_gates -= 1;
            }
        }
    }

    /// When the contents of the memory were last discarded.
    pub(crate) fn last_discard(&self) -> Generation {
        self.last_discard.get()
    }

    /// Call while the gate is closed. The buffers behind it then leave the fast path.
    pub(crate) fn note_discard(&self) {
        self.last_discard.advance();
        self.passes.with(|streams| {
            for stream in streams.0.values() {
                stream.renew_after(self.last_discard());
            }
        });
    }
}

impl<P> Pass<P> {
    pub(crate) fn gate(&self) -> &Arc<Gate<P>> {
        &self.gate
    }
}

impl<P> Drop for Pass<P> {
    fn drop(&mut self) {
        self.gate.passes.release(&self.hold);
    }
}

impl<P> std::fmt::Debug for Gate<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Gate").finish_non_exhaustive()
    }
}
