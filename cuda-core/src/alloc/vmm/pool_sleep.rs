//! Putting a page pool to sleep, with all of its buffers.

use std::sync::{Arc, Weak};

use super::PagePool;
use super::page_pool::{NAME, Pages};
use super::sleep::{restore, save};
use super::space::Backing;
use crate::base::{Error, ErrorKind, MemoryKind, Result};
use crate::context::{Cache, Entered};
use crate::sleep::{Backup, HostBackup, Keep, SleepContents, SleepingMemory};

impl PagePool {
    /// Puts all of the pool's buffers to sleep at once, and gives its idle chunks back too. It does
    /// for them what [`Arena::sleep`](crate::Arena::sleep) does, and needs no borrow of any.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] for a pool on the host, or [`ErrorKind::OutOfMemory`] if the host
    /// cannot hold the contents. The pool stays awake.
    pub fn sleep(&self, contents: SleepContents) -> Result<()> {
        self.0.sleep(contents.into())
    }

    /// Like [`PagePool::sleep`], and saves the contents in `backup`, at the speed of PCIe.
    pub fn sleep_to(&self, backup: &HostBackup) -> Result<()> {
        self.0.sleep(Keep::In(backup.store()))
    }

    /// Wakes the buffers that went to sleep with the pool. If it is awake, this does nothing.
    ///
    /// # Errors
    /// After any error the pool is still asleep, with its contents, and a later call may succeed.
    pub fn wake(&self) -> Result<()> {
        self.0.sleep.wake(&*self.0)
    }

    /// Whether the pool is between [`PagePool::sleep`] and [`PagePool::wake`].
    pub fn is_asleep(&self) -> bool {
        self.0.sleep.is_asleep()
    }
}

impl Pages {
    fn sleep(&self, keep: Keep<'_>) -> Result<()> {
        if self.spec.kind() != MemoryKind::Device {
            let problem =
                "a page pool on the host cannot sleep, since slices of it may be borrowed";
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        self.sleep.sleep(self, keep)
    }

    /// Without those that went to sleep by themselves, and so wake by themselves.
    fn buffers(&self) -> Vec<Arc<Backing>> {
        let mut buffers =
            Vec::from_iter(self.stock.lock().buffers.iter().filter_map(Weak::upgrade));
        buffers.retain(|buffer| buffer.gate.is_open());
        buffers
    }
}

impl SleepingMemory for Pages {
    fn name(&self) -> &'static str {
        NAME
    }

    fn save(&self, entered: &Entered, keep: Keep<'_>) -> Result<Backup> {
        save(entered, &self.staging, keep, &self.buffers())
    }

    fn unmap(&self, entered: &Entered, keep: Keep<'_>) -> Result<()> {
        let outcome = self.buffers().into_iter().try_for_each(|buffer| buffer.unmap(keep));
        if keep.discards() {
            // Each buffer has noted its own loss. This takes their streams off the fast path.
            self.sleep.gate().note_discard();
        }
        outcome?;
        self.release_idle(entered).map(drop)
    }

    fn remap(&self, entered: &Entered, backup: &Backup) -> Result<()> {
        // After a failure, what it took meanwhile goes back to the device.
        restore(entered, &self.staging, backup, &self.buffers())
            .inspect_err(|_| _ = self.release_idle(entered))
    }
}
