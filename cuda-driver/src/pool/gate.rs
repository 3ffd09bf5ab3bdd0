//! Keeps the destruction of a pool apart from the calls that may be using it.
//!
//! A synchronise call, a stream's destruction, and the driver's thread before it runs a callback, all
//! visit every pool that the streams behind them have used. The driver does not hold
//! `cuMemPoolDestroy` off meanwhile, and then uses freed memory.
//!
//! A lock would make a drop wait for unrelated streams. So a pool that is retired during such a call
//! is destroyed by the last call to leave. Until then, new waits poll outside where they can. A
//! callback may not call the driver, so it leaves the destruction to the next call that comes.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Driver, MemoryPool, Result, callback, closing};

/// How long a call lets the brief ones before it leave. Calls that kept overlapping would put the
/// destruction off for good, but one that was taken for brief may block after all.
const COURTESY: Duration = Duration::from_millis(2);
/// A wait outside spins for this long, then naps.
const SPIN: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(50);

/// How long a call may stay in the driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stay {
    Brief,
    UntilWorkIsDone,
}

#[derive(Default)]
pub(crate) struct Gate {
    /// Held while pools are destroyed.
    state: Mutex<State>,
    emptied: Condvar,
    /// Whether `State::retired` has any. Only a hint: what is safe is decided under the lock.
    has_retired: AtomicBool,
}

#[derive(Default)]
struct State {
    brief: usize,
    waiting: usize,
    /// Each callback that has yet to start holds a clone.
    callbacks: Arc<()>,
    retired: Vec<Retired>,
}

struct Retired {
    pool: MemoryPool,
    when_destroyed: Box<dyn FnOnce() + Send>,
}

/// A callback's place inside the gate. Dropping it takes no lock and makes no driver call.
pub(crate) struct PendingCallback {
    _share: Arc<()>,
}

/// One call's place inside the gate.
struct Visit<'a>(&'a Driver, Stay);

impl State {
    fn count(&mut self, stay: Stay) -> &mut usize {
        match stay {
            Stay::Brief => &mut self.brief,
            Stay::UntilWorkIsDone => &mut self.waiting,
        }
    }

    fn has_only_brief_calls(&mut self) -> bool {
        self.waiting == 0 && Arc::get_mut(&mut self.callbacks).is_some()
    }

    fn is_vacant(&mut self) -> bool {
        self.brief == 0 && self.has_only_brief_calls()
    }

    fn is_about_to_empty(&mut self) -> bool {
        !self.retired.is_empty() && self.brief > 0 && self.has_only_brief_calls()
    }
}

impl Gate {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether pools are waiting for the calls inside to leave.
    pub(crate) fn has_retired(&self) -> bool {
        self.has_retired.load(Ordering::Relaxed)
    }
}

impl Driver {
    /// Runs `work`, during which no [retired](MemoryPool::retire) pool is destroyed.
    ///
    /// This crate's own calls need none of this. It is for another library's call that waits for the
    /// GPU or destroys a stream, on one thread, while another may be dropping a pool.
    ///
    /// ```
    /// # let device = cuda_test_utils::device();
    /// # let driver = device.driver();
    /// # let other_library_synchronize = || true;
    /// let finished = driver.keeping_pools(|| other_library_synchronize());
    /// # assert!(finished);
    /// ```
    pub fn keeping_pools<R>(&self, work: impl FnOnce() -> R) -> R {
        self.visiting_pools(Stay::UntilWorkIsDone, work)
    }

    pub(crate) fn visiting_pools<R>(&self, stay: Stay, call: impl FnOnce() -> R) -> R {
        let _visit = self.may_use_gate().then(|| {
            *self.approach_gate().count(stay) += 1;
            Visit(self, stay)
        });
        call()
    }

    pub(crate) fn expect_callback(&self) -> Option<PendingCallback> {
        let enter = || PendingCallback { _share: self.approach_gate().callbacks.clone() };
        self.may_use_gate().then(enter)
    }

    /// Polls for as long as pools are waiting. An error is left for the call itself to find.
    pub(crate) fn wait_outside(&self, is_done: impl Fn() -> Result<bool>) -> Stay {
        let mut since = None;
        while self.gate().has_retired() {
            match is_done() {
                Ok(true) => return Stay::Brief,
                Err(_) => break,
                Ok(false) if since.get_or_insert_with(Instant::now).elapsed() < SPIN => {
                    thread::yield_now();
                }
                Ok(false) => thread::sleep(NAP),
            }
            self.destroy_due_pools();
        }
        Stay::UntilWorkIsDone
    }

    /// Destroys the pools that only callbacks kept. A call that needs address space does this first.
    pub(crate) fn destroy_due_pools(&self) {
        if self.gate().has_retired() && self.may_use_gate() {
            self.destroy_retired_if_vacant(self.gate().lock());
        }
    }

    /// A forked child may have inherited the lock held, and a callback must not wait for it. Their
    /// driver calls are refused anyway.
    fn may_use_gate(&self) -> bool {
        !self.is_forked() && !callback::is_running()
    }

    /// Locks the gate, after letting retired pools go if they can.
    fn approach_gate(&self) -> MutexGuard<'_, State> {
        let gate = self.gate();
        if !gate.has_retired() {
            return gate.lock();
        }
        let state =
            gate.emptied.wait_timeout_while(gate.lock(), COURTESY, State::is_about_to_empty);
        self.destroy_retired_if_vacant(state.unwrap_or_else(PoisonError::into_inner).0);
        gate.lock()
    }

    fn destroy_retired_if_vacant(&self, mut state: MutexGuard<'_, State>) {
        if state.retired.is_empty() || !state.is_vacant() {
            return;
        }
        let mut retired = mem::take(&mut state.retired);
        let outcomes: Vec<_> = retired.iter_mut().map(|it| it.pool.handle.close()).collect();
        self.gate().has_retired.store(false, Ordering::Relaxed);
        drop(state);
        self.gate().emptied.notify_all();
        for (Retired { pool, when_destroyed }, outcome) in retired.into_iter().zip(outcomes) {
            let finish = AssertUnwindSafe(move || {
                drop(pool);
                outcome.map_or_else(|error| self.report_drop_error(&error), |()| when_destroyed());
            });
            // None of this is the failure of the call in hand, or of a close around it.
            closing::apart(|| callback::contain(catch_unwind(finish)));
        }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let Self(driver, stay) = *self;
        if driver.may_use_gate() {
            let mut state = driver.gate().lock();
            *state.count(stay) -= 1;
            driver.destroy_retired_if_vacant(state);
        }
    }
}

impl MemoryPool {
    /// Like [`MemoryPool::close`], but safe beside what else may use the pool inside the driver: waits
    /// for streams, events or contexts, the destruction of an idle stream, and callbacks that have yet
    /// to start. It sees those made through this pool's [`Driver`], and waits for none of them.
    ///
    /// While there are any, the pool lives on, and importing it again would give the handle that is
    /// about to end. The first such call to find none left destroys it, and sends an error to the
    /// drop hook. A stream that was destroyed while busy is not seen, and must have finished by then.
    ///
    /// `when_destroyed` runs if that succeeds. It may run on any thread, under an allocator's lock,
    /// so it should only log, count or signal. On another thread, a panic in it goes no further.
    ///
    /// ```
    /// use cuda_driver::{Location, MemoryPool, PoolLimit, PoolProperties};
    ///
    /// # let device = cuda_test_utils::device();
    /// # let context = device.context();
    /// # if context.driver().version() < PoolLimit::SINCE { return Ok(()) }
    /// let limit = PoolLimit::Bytes(std::num::NonZeroUsize::new(64 << 20).unwrap());
    /// let properties = PoolProperties::new(Location::Device(context.device().id()), limit);
    /// let (tell, destroyed) = std::sync::mpsc::channel();
    /// MemoryPool::create(context, &properties)?.retire(move || _ = tell.send(()))?;
    /// assert!(destroyed.recv().is_ok());
    /// # Ok::<(), cuda_driver::Error>(())
    /// ```
    pub fn retire(mut self, when_destroyed: impl FnOnce() + Send + 'static) -> Result<()> {
        let driver = self.context().driver().clone();
        if !driver.may_use_gate() {
            return self.close();
        }
        let mut state = driver.approach_gate();
        if state.is_vacant() {
            let outcome = self.handle.close();
            drop(state);
            return outcome.map(|()| when_destroyed());
        }
        state.retired.push(Retired { pool: self, when_destroyed: Box::new(when_destroyed) });
        driver.gate().has_retired.store(true, Ordering::Relaxed);
        Ok(())
    }
}
