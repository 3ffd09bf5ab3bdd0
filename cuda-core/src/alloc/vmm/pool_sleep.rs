//! Putting a page pool to sleep, with all of its buffers.

use std::sync::{Arc, Weak};

use super::PagePool;
use super::page_pool::{NAME, Pages};
use super::sleep::{restore, save};
use super::space::Backing;
use crate::alloc::HostBackup;
use crate::backing::{Backup, Keep, SleepContents};
use crate::base::{Error, ErrorKind, MemoryKind, Result, slow_path};
use crate::context::{Cache, Phase};
use crate::memory::Loan;

/// What a pool is to wake with.
#[derive(Default)]
pub(super) struct Sleepers {
    /// Without those that went to sleep by themselves, and so wake by themselves.
    buffers: Vec<Weak<Backing>>,
    backup: Backup,
}

impl PagePool {
    /// Puts all of the pool's buffers to sleep at once, and gives its idle chunks back too. It does
    /// for them what [`Arena::sleep`](crate::Arena::sleep) does, and needs no borrow of any.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] for a pool on the host, or [`ErrorKind::OutOfMemory`] if the host
    /// cannot hold the contents. The pool stays awake.
    pub fn sleep(&self, contents: SleepContents) -> Result<()> {
        self.0.spec.gpu.with_relaxed_capture(|| self.0.sleep(contents.into()))
    }

    /// Like [`PagePool::sleep`], and saves the contents in `backup`, at the speed of the link.
    pub fn sleep_to(&self, backup: &HostBackup) -> Result<()> {
        self.0.spec.gpu.with_relaxed_capture(|| self.0.sleep(Keep::In(backup.store())))
    }

    /// Wakes the buffers that went to sleep with the pool. If it is awake, this does nothing.
    ///
    /// # Errors
    /// After any error the pool is still asleep, with its contents, and a later call may succeed.
    pub fn wake(&self) -> Result<()> {
        self.0.spec.gpu.with_relaxed_capture(|| {
            let _span = slow_path!("wake", holder = NAME);
            if self.0.begin_change(Phase::Asleep)? { self.0.wake_up() } else { Ok(()) }
        })
    }

    /// Whether the pool is between [`PagePool::sleep`] and [`PagePool::wake`].
    pub fn is_asleep(&self) -> bool {
        self.0.is_asleep()
    }
}

impl Pages {
    pub(super) fn is_asleep(&self) -> bool {
        self.stock.enter(self.spec.gpu.driver()).is_ok_and(|stock| stock.phase != Phase::Awake)
    }

    /// Takes the pool out of `from`, and says whether it was there.
    fn begin_change(&self, from: Phase) -> Result<bool> {
        Loan::end_all_of_this_thread();
        let mut stock = Phase::lock_settled(|| self.stock.lock(), |stock| stock.phase)?;
        let begins = stock.phase == from;
        if begins {
            stock.phase = Phase::changing();
        }
        Ok(begins)
    }

    fn sleep(self: &Arc<Self>, keep: Keep<'_>) -> Result<()> {
        if self.spec.kind() != MemoryKind::Device {
            let problem =
                "a page pool on the host cannot sleep, since slices of it may be borrowed";
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        Loan::end_all_of_this_thread();
        if self.gate.is_entered_by_this_thread() {
            let problem = "a hook cannot put to sleep the page pool whose buffer has called it";
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        let _span = slow_path!("sleep", holder = NAME);
        if !self.begin_change(Phase::Awake)? {
            return Ok(());
        }
        let outcome = self.gate.close_and_wait().and_then(|()| self.unmap_all(keep));
        match outcome {
            Ok(()) => {
                self.gate.settle();
                self.stock.lock().phase = Phase::Asleep;
            }
            // If waking fails too, the pool stays asleep, and a later wake completes the job.
            Err(_) => _ = self.wake_up(),
        }
        outcome
    }

    fn unmap_all(self: &Arc<Self>, keep: Keep<'_>) -> Result<()> {
        let mut buffers =
            Vec::from_iter(self.stock.lock().buffers.iter().filter_map(Weak::upgrade));
        buffers.retain(|buffer| buffer.space().asleep.is_none());
        let backup = save(&self.staging, keep, &buffers)?;
        self.stock.lock().sleepers =
            Sleepers { buffers: buffers.iter().map(Arc::downgrade).collect(), backup };
        let outcome = buffers.into_iter().try_for_each(|buffer| buffer.fall_asleep(keep));
        if keep.discards() {
            // Each buffer has noted its own loss. This takes their streams off the fast path.
            self.gate.note_discard();
        }
        outcome?;
        self.clone().release_idle().map(drop)
    }

    /// Ends the change, awake or asleep.
    fn wake_up(self: &Arc<Self>) -> Result<()> {
        self.gate.unsettle();
        let sleepers = std::mem::take(&mut self.stock.lock().sleepers);
        let buffers = Vec::from_iter(sleepers.buffers.iter().filter_map(Weak::upgrade));
        if let Err(error) = restore(&self.staging, &sleepers.backup, &buffers) {
            // What it took meanwhile goes back to the device.
            _ = self.clone().release_idle();
            self.gate.settle();
            let mut stock = self.stock.lock();
            (stock.sleepers, stock.phase) = (sleepers, Phase::Asleep);
            return Err(error);
        }
        self.gate.open();
        self.stock.lock().phase = Phase::Awake;
        sleepers.backup.release();
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // A pool that ends asleep would leave its streams on the slow path.
        if !self.spec.gpu.driver().is_forked() {
            self.gate.open();
        }
    }
}
