//! Models of the locks, of spare counts, and of an operation against a sleep. Loom reports two accesses
//! to a cell that nothing orders, and a thread that is parked forever.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use loom::cell::Cell;
use loom::thread;

use super::{
    Activity, BiasedLock, Gate, KeepsSpares, Phase, Progress, SpareLock, SparesOpen, StreamId,
};
use crate::base::{Epoch, FairRwLock, Rank};

/// A stream whose work never finishes.
pub(crate) struct ModelStream(StreamId, Activity);

impl ModelStream {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(StreamId::next(), Activity::default()))
    }
}

impl Progress for ModelStream {
    fn id(&self) -> StreamId {
        self.0
    }

    fn activity(&self) -> &Activity {
        &self.1
    }

    fn is_known_finished(&self, _: Epoch) -> bool {
        false
    }
}

pub(crate) fn model(preemptions: usize, run: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 5_000;
    builder.check(run);
}

#[test]
fn the_lock_excludes_while_its_bias_is_given_and_revoked() {
    model(3, || {
        // Loom's threads need no `Send`, so they can share a cell that it watches.
        let lock = Rc::new(BiasedLock::new(Rank::Heaps, Cell::new(0)));
        let count_twice = |lock: &BiasedLock<Cell<u32>>| {
            for _ in 0..2 {
                let count = lock.lock();
                count.set(count.get() + 1);
            }
        };
        let theirs = lock.clone();
        let other = thread::spawn(move || count_twice(&theirs));
        count_twice(&lock);
        other.join().unwrap();
        assert_eq!(lock.lock().get(), 4);
    });
}

#[test]
fn an_exclusive_claim_overlaps_no_other_and_every_waiter_wakes() {
    model(2, || {
        let shared = Rc::new((FairRwLock::default(), Cell::new(0)));
        let threads = [true, false].map(|writes| {
            let shared = shared.clone();
            thread::spawn(move || {
                let (lock, value) = &*shared;
                if writes {
                    let _guard = lock.exclusive();
                    value.set(value.get() + 1);
                } else {
                    // The second claim would wait for a writer that waits for the first.
                    let _guards = (lock.shared(), lock.shared());
                    assert!(value.get() <= 2);
                }
            })
        });
        let (lock, value) = &*shared;
        let guard = lock.exclusive();
        value.set(value.get() + 1);
        drop(guard);
        for thread in threads {
            thread.join().unwrap();
        }
        assert_eq!((value.get(), lock.holders()), (2, 0));
    });
}

#[test]
fn a_wait_for_the_holders_follows_all_that_they_did() {
    model(3, || {
        let shared = Rc::new((FairRwLock::default(), Cell::new(false)));
        let guard = shared.0.shared();
        let theirs = shared.clone();
        let waiter = thread::spawn(move || {
            theirs.0.wait_for_holders(Duration::MAX);
            assert!(theirs.1.get());
        });
        shared.1.set(true);
        drop(guard);
        waiter.join().unwrap();
    });
}

/// Counts its live buffers, as a stream or a pool does.
struct SpareKeeper(SpareLock<Cell<u32>>);

impl KeepsSpares for SpareKeeper {
    type State = Cell<u32>;

    fn spare_lock(&self) -> &SpareLock<Cell<u32>> {
        &self.0
    }

    fn is_forked(&self) -> bool {
        false
    }
}

#[test]
fn spare_counts_neither_end_a_value_early_nor_keep_it() {
    fn allocate(owner: &Arc<SpareKeeper>) -> Arc<SpareKeeper> {
        SpareLock::take(owner, |live| Some(live.replace(live.get() + 1))).unwrap().1
    }
    fn free(buffer: Arc<SpareKeeper>) {
        SpareLock::give(buffer, |live| {
            live.set(live.get() - 1);
            None::<()>
        });
    }
    model(3, || {
        let owner = Arc::new(SpareKeeper(SpareLock::new(Rank::Heaps, Cell::new(0))));
        let handles = SparesOpen::new(&owner);
        let watcher = Arc::downgrade(&owner);
        let ours = allocate(&owner);
        let theirs = allocate(&owner);
        drop(owner);
        let other = thread::spawn(move || {
            let next = allocate(&theirs);
            free(theirs);
            assert!(next.0.with(|live| live.get()) > 0);
            free(next);
        });
        free(ours);
        drop(handles);
        other.join().unwrap();
        assert_eq!(watcher.strong_count(), 0);
    });
}

/// What `Stream::submit` does before it uses memory behind `gate`.
fn operate(
    gate: &Arc<Gate<ModelStream>>,
    stream: &Arc<ModelStream>,
    is_known: bool,
    work: impl Fn(),
) {
    let counted = stream.activity().begin();
    if counted.is_some() && is_known {
        work();
    } else if let Some(_pass) = gate.enter(stream) {
        work();
    }
}

#[test]
fn an_operation_ends_before_a_sleep_or_is_refused() {
    for is_known in [false, true] {
        model(2, move || {
            let gate = Arc::new(Gate::default());
            let stream = ModelStream::new();
            let is_mapped = Rc::new(Cell::new(true));
            if is_known {
                drop(gate.enter(&stream));
            }
            let their_gate = gate.clone();
            let memory = is_mapped.clone();
            let sleeper = thread::spawn(move || {
                their_gate.wait_for_operations(&their_gate.set_phase(Phase::Changing));
                memory.set(false);
                memory.set(true);
                their_gate.set_phase(Phase::Awake);
            });
            operate(&gate, &stream, is_known, || assert!(is_mapped.get()));
            sleeper.join().unwrap();
            assert!(stream.activity().begin().is_some(), "the stream is still flagged");
        });
    }
}
