//! Lending a pool to the libraries that call `cuMemAllocAsync`.

use std::marker::PhantomData;
use std::sync::{Condvar, MutexGuard};
use std::thread::{self, ThreadId};

use super::Pool;
use super::builder::Options;
use super::state::PoolState;
use crate::base::{Error, MemoryKind, Mutex, Rank, Result, close};
use crate::memory::MemoryResource;

/// Every guard in the process, oldest first. Those of one device are all of one thread.
static CLAIMS: Mutex<Vec<CurrentPoolEntry>> = Mutex::new(Rank::CurrentPools, Vec::new());
static CLAIM_ENDED: Condvar = Condvar::new();

struct CurrentPoolEntry {
    id: u64,
    thread: ThreadId,
    pool: Pool,
}

/// Keeps a pool current on its device. See [`Pool::make_current`].
#[derive(Debug)]
#[must_use = "the pool is current only while the guard exists"]
pub struct CurrentPool {
    pool: Pool,
    /// Taken when the guard ends.
    claim: Option<u64>,
    on_one_thread: PhantomData<MutexGuard<'static, ()>>,
}

static_assertions::assert_impl_all!(CurrentPool: Sync);
static_assertions::assert_not_impl_any!(CurrentPool: Send);

impl Pool {
    /// Makes this the pool from which `cuMemAllocAsync` and `cudaMallocAsync` allocate on its
    /// device, in every library of the process, until the guard ends. That keeps them from bringing
    /// the default pool into being. They are held to the driver's limit, a little above the cap.
    ///
    /// Guards nest on one thread. Another thread that wants one for the same device waits. End the
    /// last guard only when no thread is calling `cuMemAllocAsync`.
    ///
    /// When the last guard ends, the device is as it was at the start of the process: its default
    /// pool is current, and has not been touched. A pool that other code made current is not put
    /// back, since asking the driver for it would cost what [`Pool::driver_default`] costs.
    ///
    /// ```
    /// # let device = cuda_test_utils::device();
    /// let pool = cuda_core::Pool::builder(&device).cap(64 << 20).build()?;
    /// let current = pool.make_current()?;
    /// // Calls to other libraries go here.
    /// current.close()?;
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`](crate::ErrorKind) for a pinned or managed pool.
    pub fn make_current(&self) -> Result<CurrentPool> {
        if self.kind() != MemoryKind::Device {
            return Err(Error::invalid(
                "only a pool of device memory can be a device's current pool",
            ));
        }
        let thread = thread::current().id();
        let is_taken = |claims: &mut Vec<CurrentPoolEntry>| {
            claims.iter().any(|claim| claim.thread != thread && claim.pool.shares_device(self))
        };
        let mut claims =
            CLAIMS.lock_unless_forked(self.gpu().driver())?.wait_while(&CLAIM_ENDED, is_taken);
        self.set_current()?;
        let id = claims.last().map_or(0, |newest| newest.id + 1);
        claims.push(CurrentPoolEntry { id, thread, pool: self.clone() });
        Ok(CurrentPool { pool: self.clone(), claim: Some(id), on_one_thread: PhantomData })
    }

    fn shares_device(&self, other: &Pool) -> bool {
        self.raw().context() == other.raw().context()
    }

    fn set_current(&self) -> Result<()> {
        Ok(self.raw().context().set_current_pool(self.state.lend())?)
    }

    /// No call unsets the current pool, but destroying it does, and without touching the default
    /// pool. So a tiny pool takes this one's place and is destroyed.
    fn unset_current(&self) -> Result<()> {
        if self.state.is_driver_default() {
            return Ok(());
        }
        let mut stand_in = PoolState::create(self.gpu(), Options::device(Some(1)))?;
        stand_in.is_stand_in = true;
        self.raw().context().set_current_pool(stand_in.lend())?;
        close(self.gpu().driver().clone(), stand_in)
    }
}

impl CurrentPool {
    /// The pool that this guard made current.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Ends the guard, and returns the error that dropping sends to the hook. After an error the
    /// pool may stay current until it is destroyed.
    pub fn close(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        let Some(id) = self.claim.take() else { return Ok(()) };
        // The claim stays until the driver has been told, so other threads go on waiting.
        let outer = (CLAIMS.lock_unless_forked(self.pool.gpu().driver())?)
            .iter()
            .rfind(|claim| claim.id != id && claim.pool.shares_device(&self.pool))
            .map(|claim| claim.pool.clone());
        let outcome = outer.map_or_else(|| self.pool.unset_current(), |outer| outer.set_current());
        CLAIMS.lock().retain(|claim| claim.id != id);
        CLAIM_ENDED.notify_all();
        outcome
    }
}

impl Drop for CurrentPool {
    fn drop(&mut self) {
        let outcome = self.end();
        self.pool.gpu().report(outcome);
    }
}
