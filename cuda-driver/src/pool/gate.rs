//! Keeps the destruction of a pool apart from the calls that may be using it.
//!
//! A synchronise call, and a stream's destruction, visit every pool that the streams behind them
//! have used. The driver does not hold `cuMemPoolDestroy` off meanwhile, and then uses freed memory.
//!
//! A lock would make a drop wait for unrelated streams. So a pool that is retired during such a call
//! is destroyed by the last call to leave. Until then, new waits do their waiting outside.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use cuda_sys::Symbol;

use crate::{Driver, MemoryPool, Result, closing};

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
    retired: Vec<Retired>,
}

struct Retired {
    pool: MemoryPool,
    _companion: Box<dyn Send>,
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

    fn is_vacant(&self) -> bool {
        self.brief + self.waiting == 0
    }

    fn is_about_to_empty(&mut self) -> bool {
        !self.retired.is_empty() && self.waiting == 0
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

    /// Polls for as long as pools are waiting. An error is left for the call itself to find.
    pub(crate) fn wait_outside(&self, is_done: impl Fn() -> Result<bool>) -> Stay {
        let mut since = None;
        while self.has_retired() {
            match is_done() {
                Ok(true) => return Stay::Brief,
                Err(_) => break,
                Ok(false) if since.get_or_insert_with(Instant::now).elapsed() < SPIN => {
                    thread::yield_now();
                }
                Ok(false) => thread::sleep(NAP),
            }
        }
        Stay::UntilWorkIsDone
    }
}

impl Driver {
    /// Makes a call during which no retired pool may be destroyed.
    pub(crate) fn visiting_pools(
        &self,
        symbol: &'static Symbol,
        stay: Stay,
        call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // A forked child may have inherited the lock held.
        self.admit(symbol)?;
        let gate = self.gate();
        let state =
            gate.emptied.wait_timeout_while(gate.lock(), COURTESY, State::is_about_to_empty);
        *state.unwrap_or_else(PoisonError::into_inner).0.count(stay) += 1;
        let _visit = Visit(self, stay);
        call()
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let gate = self.0.gate();
        let mut state = gate.lock();
        *state.count(self.1) -= 1;
        if state.retired.is_empty() || !state.is_vacant() {
            return;
        }
        let mut retired = mem::take(&mut state.retired);
        let errors: Vec<_> =
            retired.iter_mut().filter_map(|it| it.pool.handle.close().err()).collect();
        gate.has_retired.store(false, Ordering::Relaxed);
        drop(state);
        gate.emptied.notify_all();
        // They are not this call's errors, even if it is part of a `Driver::close`.
        closing::apart(|| {
            errors.iter().for_each(|error| self.0.report_drop_error(error));
            drop(retired);
        });
    }
}

impl MemoryPool {
    /// Like [`MemoryPool::close`], but safe beside other threads that wait for streams, events or
    /// contexts, or destroy streams, through this pool's [`Driver`]. It waits for none of them.
    ///
    /// While any is in such a call, the pool lives on. The last to return destroys it, and sends an
    /// error to the drop hook. `companion` is dropped after the pool, on the same thread.
    ///
    /// ```
    /// use cuda_driver::{Location, MemoryPool, PoolLimit, PoolProperties};
    ///
    /// # let device = cuda_test_utils::device();
    /// # let context = device.context();
    /// # if context.driver().version() < PoolLimit::SINCE { return Ok(()) }
    /// let limit = PoolLimit::Bytes(std::num::NonZeroUsize::new(64 << 20).unwrap());
    /// let properties = PoolProperties::new(Location::Device(context.device().id()), limit);
    /// let (companion, gone) = std::sync::mpsc::channel::<()>();
    /// MemoryPool::create(context, &properties)?.retire(companion)?;
    /// assert!(gone.recv().is_err());
    /// # Ok::<(), cuda_driver::Error>(())
    /// ```
    pub fn retire(mut self, companion: impl Send + 'static) -> Result<()> {
        let driver = self.context().driver().clone();
        if let Err(refusal) = driver.admit(&cuda_sys::symbols::cuMemPoolDestroy) {
            self.handle.disown();
            return Err(refusal);
        }
        let mut state = driver.gate().lock();
        if state.is_vacant() {
            return self.handle.close();
        }
        state.retired.push(Retired { pool: self, _companion: Box::new(companion) });
        driver.gate().has_retired.store(true, Ordering::Relaxed);
        Ok(())
    }
}
