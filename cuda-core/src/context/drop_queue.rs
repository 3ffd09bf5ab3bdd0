//! Drops that were begun where the driver may not be called, or that are left until work finishes.
//!
//! | Who completes them | Which | If another thread is at it |
//! |---|---|---|
//! | Whoever [enters](DriverState::enter) | The quick ones | Goes on |
//! | A call that may block anyway: [`DriverState::run_deferred`] | All | Goes on |
//! | A call that reports figures: [`DriverState::settle`] | Those that could be in them | Waits |
//! | A request that is about to be refused: [`DriverState::await_drops`] | All, after their work | Waits |

use std::cell::{Cell, LazyCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::{
    Blocking, DeferredDrop, DriverState, Entered, PATIENCE, Pending, Teardown, Ticket, push_weak,
    wait_for_all,
};
use crate::base::{FairRwLock, Mutex, Rank, RwGuard, close_late, holds_lock};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Drops {
    /// Those that cannot block: of arenas' and pools' buffers, say. Any slow part is left in turn.
    Quick,
    All,
}

#[derive(Default)]
pub(super) struct DropQueues {
    quick: DropQueue,
    slow: DropQueue,
    /// How many drops that free memory have been completed.
    completed: AtomicU64,
    watchers: Watchers,
}

/// Hears that a drop has been left, for tasks that wait for memory and so make no call.
pub(crate) trait DropWatcher: Send + Sync {
    fn on_deferred_drop(&self);
}

struct Watchers(Mutex<Vec<Weak<dyn DropWatcher>>>);

impl Default for Watchers {
    fn default() -> Self {
        Self(Mutex::new(Rank::Deferred, Vec::new()))
    }
}

struct DropQueue {
    /// Set from a deferral until every drop is complete.
    has_any: AtomicBool,
    has_new: AtomicBool,
    values: Mutex<QueuedDrops>,
    /// Held by the thread that is completing drops, which has taken them out of `values`.
    collector: FairRwLock,
}

#[derive(Default)]
struct QueuedDrops {
    new: Vec<Box<dyn Deferred>>,
    waiting: Pending<Box<dyn Deferred>>,
    held_up: Vec<Box<dyn Deferred>>,
}

trait Deferred: Send {
    fn pending_work(&self, entered: &Entered) -> Option<Ticket>;

    fn is_held_up(&self, entered: &Entered) -> bool;

    fn blocking(&self) -> Blocking;

    fn frees_memory(&self) -> bool;
}

/// It holds the queue that it is in, so the queue lasts until the driver is next used.
impl<T: Teardown> Deferred for DeferredDrop<T> {
    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        T::pending_work(self, entered)
    }

    fn is_held_up(&self, entered: &Entered) -> bool {
        T::is_held_up(self, entered)
    }

    fn blocking(&self) -> Blocking {
        T::blocking(self)
    }

    fn frees_memory(&self) -> bool {
        T::frees_memory(self)
    }
}

impl Default for DropQueue {
    fn default() -> Self {
        Self {
            has_any: AtomicBool::new(false),
            has_new: AtomicBool::new(false),
            values: Mutex::new(Rank::Deferred, QueuedDrops::default()),
            collector: FairRwLock::default(),
        }
    }
}

impl DropQueues {
    #[inline]
    pub(super) fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    /// Visits the queues that have anything. A drop from either may leave one in the other.
    #[inline]
    fn for_each_busy(&self, drops: Drops, mut visit: impl FnMut(&DropQueue)) {
        if self.quick.has_any.load(Acquire) {
            visit(&self.quick);
        }
        if drops == Drops::All && self.slow.has_any.load(Acquire) {
            visit(&self.slow);
            if self.quick.has_new.load(Acquire) {
                visit(&self.quick);
            }
        }
    }
}

thread_local! {
    static IS_IN_QUICK_DROP: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is completing a drop for a call that must not block.
pub(super) fn is_in_quick_drop() -> bool {
    IS_IN_QUICK_DROP.get()
}

struct QuickDropScope;

impl QuickDropScope {
    fn begin() -> Self {
        IS_IN_QUICK_DROP.set(true);
        Self
    }
}

impl Drop for QuickDropScope {
    fn drop(&mut self) {
        IS_IN_QUICK_DROP.set(false);
    }
}

impl DriverState {
    /// Leaves a value to be dropped by a later call, once its pending work has finished.
    pub(crate) fn postpone<T: Teardown>(self: &Arc<Self>, value: T) {
        let queue = if value.is_slow() { &self.drops.slow } else { &self.drops.quick };
        let value = Box::new(DeferredDrop::new(self, value));
        let mut values = queue.values.lock();
        values.new.push(value);
        queue.has_new.store(true, Release);
        queue.has_any.store(true, Release);
        drop(values);
        if !holds_lock() {
            let watchers = self.drops.watchers.0.lock().clone();
            for watcher in watchers.iter().filter_map(Weak::upgrade) {
                watcher.on_deferred_drop();
            }
        }
    }

    pub(crate) fn watch_drops(&self, watcher: Weak<dyn DropWatcher>) {
        push_weak(&mut self.drops.watchers.0.lock(), watcher);
    }

    /// Drops do not nest: the outer collector goes on to whatever they leave.
    fn may_collect(&self) -> bool {
        let DropQueues { quick, slow, .. } = &self.drops;
        self.may_tear_down()
            && !quick.collector.is_held_by_this_thread()
            && !slow.collector.is_held_by_this_thread()
    }

    #[inline]
    pub(super) fn run_quick_drops(&self, entered: &Entered) {
        if self.drops.quick.has_any.load(Acquire) && self.may_collect() {
            self.try_collect(&self.drops.quick, entered);
        }
    }

    #[inline]
    pub(crate) fn run_deferred(&self) {
        self.drops.for_each_busy(Drops::All, |queue| {
            if self.may_collect() {
                self.try_collect(queue, &self.enter_unchecked());
            }
        });
    }

    /// Call before reading figures, so that nothing that a callback has dropped counts as live.
    #[inline]
    pub(crate) fn settle(&self, drops: Drops) {
        self.drops.for_each_busy(drops, |queue| {
            if self.may_collect() {
                self.collect(queue, queue.collector.exclusive(), &self.enter_unchecked());
            }
        });
    }

    /// Completes every drop that waits for no work. Says whether any thread has completed one since
    /// the request last asked, or else entered: another try may then succeed.
    pub(crate) fn finish_drops(&self, entered: &Entered) -> bool {
        self.settle(Drops::All);
        let completed = self.drops.completed();
        entered.drops_seen.swap(completed, Relaxed) != completed
    }

    /// Like [`DriverState::finish_drops`]. If that is no help, each request waits once for the work
    /// that the other drops are left for, as long as that goes on finishing.
    pub(crate) fn await_drops(&self, entered: &Entered, most_patience: Duration) -> bool {
        if self.finish_drops(entered) {
            return true;
        }
        if entered.has_waited_for_drops.swap(true, Relaxed) {
            return false;
        }
        let start = std::time::Instant::now();
        for work in self.work_before_drops() {
            let patience = PATIENCE.min(most_patience.saturating_sub(start.elapsed()));
            if !wait_for_all(entered, vec![work], patience) {
                break;
            }
        }
        self.finish_drops(entered)
    }

    /// Makes a request that a cap may refuse, again for as long as deferred drops could make room.
    pub(crate) fn retry_after_drops<R, E>(
        &self,
        entered: &Entered,
        mut request: impl FnMut() -> Result<R, E>,
    ) -> Result<R, E> {
        loop {
            let outcome = request();
            if outcome.is_ok() || !self.await_drops(entered, Duration::MAX) {
                return outcome;
            }
        }
    }

    /// Whether a flag keeps any drop from freeing its memory.
    pub(super) fn has_drops_behind_flag(&self, entered: &Entered) -> bool {
        self.has_flag_hold(entered) && self.work_before_drops().iter().any(Ticket::is_held_by_flag)
    }

    fn work_before_drops(&self) -> Vec<Ticket> {
        let mut work = Vec::new();
        for queue in [&self.drops.quick, &self.drops.slow]
            .into_iter()
            .filter(|it| it.has_any.load(Acquire) && self.may_collect())
        {
            let _collector = queue.collector.exclusive();
            let waiting = std::mem::take(&mut queue.values.lock().waiting);
            work.extend(waiting.tickets_of(|value| value.frees_memory()));
            let mut values = queue.values.lock();
            values.waiting = waiting;
            let has_held_up = !values.held_up.is_empty();
            drop(values);
            if has_held_up {
                work.extend(self.flag_holds().iter().filter_map(|hold| hold.end()));
            }
        }
        work
    }

    #[cold]
    fn try_collect(&self, queue: &DropQueue, entered: &Entered) {
        if let Some(collector) = queue.collector.try_exclusive() {
            self.collect(queue, collector, entered);
        }
    }

    #[cold]
    fn collect(&self, queue: &DropQueue, collector: RwGuard<'_>, entered: &Entered) {
        let _scope = std::ptr::eq(queue, &self.drops.quick).then(QuickDropScope::begin);
        loop {
            let QueuedDrops { new, mut waiting, held_up } =
                std::mem::take(&mut *queue.values.lock());
            let mut still_held_up = Vec::new();
            let has_flag_hold = LazyCell::new(|| self.has_flag_hold(entered));
            for value in waiting.take_not_pending(entered).into_iter().chain(held_up).chain(new) {
                if let Some(work) = value.pending_work(entered) {
                    waiting.push(work, value);
                } else if value.is_held_up(entered)
                    || (value.blocking() == Blocking::OnDevice && *has_flag_hold)
                {
                    still_held_up.push(value);
                } else {
                    let frees_memory = value.frees_memory();
                    close_late(self.driver(), value);
                    self.drops.completed.fetch_add(frees_memory.into(), Release);
                }
            }
            let mut values = queue.values.lock();
            values.waiting = waiting;
            values.held_up = still_held_up;
            if values.new.is_empty() {
                queue.has_new.store(false, Relaxed);
                queue
                    .has_any
                    .store(values.waiting.streams() > 0 || !values.held_up.is_empty(), Release);
                // Under the lock, so that no drop is left to a collector that is leaving.
                return drop(collector);
            }
        }
    }
}

/// How an adaptor, which has no device, finds the drops of the buffers that it has counted.
#[derive(Debug, Default)]
pub(crate) struct DriverLink(OnceLock<Weak<DriverState>>);

impl DriverLink {
    #[inline]
    pub(crate) fn set(&self, driver: &Arc<DriverState>) {
        self.0.get_or_init(|| Arc::downgrade(driver));
    }

    /// `None` until something has been allocated, and once nothing is left.
    pub(crate) fn get(&self) -> Option<Arc<DriverState>> {
        self.0.get()?.upgrade()
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.get().is_some_and(|state| state.driver().is_forked())
    }

    /// See [`DriverState::settle`].
    pub(crate) fn settle(&self) {
        if let Some(driver) = self.get() {
            driver.settle(Drops::All);
        }
    }
}
