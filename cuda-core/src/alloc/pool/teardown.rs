//! How a pool ends. Destroying it before its frees have run can crash the driver.

use cuda_driver::{Access, Location, MemoryPool, PoolCounter};

use super::books::StreamWithPendingFrees;
use super::parking::ParkedList;
use crate::base::{Error, ErrorKind, Result};
use crate::context::{
    Blocking, DeviceState, Entered, LedgerEntry, Teardown, Ticket, first_pending,
};
use crate::runtime::Device;

/// A pool that nothing refers to any more. Dropping this destroys it once all of its frees have run.
/// If that cannot be made sure of, it is leaked.
pub(super) struct DroppedPool {
    /// With its address space. Taken by the drop.
    pub(super) raw: Option<(MemoryPool, LedgerEntry)>,
    pub(super) frees: Vec<(Ticket, StreamWithPendingFrees)>,
    pub(super) parked: ParkedList,
    /// Whether some of its buffers had to be leaked.
    pub(super) has_buffers: bool,
    pub(super) is_lent: bool,
    /// No stream has used it, so no other thread's wait can be visiting it.
    pub(super) is_unused: bool,
    pub(super) peers: Vec<Location>,
    pub(super) gpu: DeviceState,
    pub(super) _device: Option<Device>,
}

impl Teardown for DroppedPool {
    fn blocking(&self) -> Blocking {
        // A stream that has freed its memory may have to be synchronised, with its later work.
        let is_held =
            self.frees.iter().any(|(_, it)| it.queue.timeline().ticket().is_held_by_flag());
        if self.is_lent || is_held { Blocking::OnDevice } else { Blocking::OnOwnWork }
    }

    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        let queued = self.frees.iter().map(|(work, _)| work.clone());
        first_pending(entered, queued.chain(self.parked.frees.all_work()))
    }
}

impl DroppedPool {
    fn make_ready(&self, entered: &Entered, raw: &MemoryPool) -> Result<()> {
        if let Some(queue) = &self.parked.queue {
            // On a stream of their own, so that only the work that uses them is waited for.
            for parked in self.parked.frees.iter() {
                parked.item.queue_on(entered, queue, &parked.work)?;
            }
            queue.synchronize(entered)?;
        }
        for (work, StreamWithPendingFrees { queue, .. }) in &self.frees {
            // The stream's later work is waited for only if the driver has yet to process the frees.
            let has_later_work = work.is_known_finished() && !queue.is_idle(entered)?;
            if !(has_later_work && trims_to_nothing(raw)?) {
                queue.synchronize(entered)?;
            }
        }
        if self.has_buffers
            || self.parked.has_leaked
            || !self.foreign_frees_have_run(entered, raw)?
        {
            let problem = "a pool was leaked, since some of its memory has not been freed";
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        // A later pool may get this one's handle, and with it whatever access is left on it.
        Ok(self.peers.iter().try_for_each(|&peer| raw.set_access(peer, Access::None))?)
    }

    /// We do not know the streams of other code, so the context is drained if some memory stays.
    fn foreign_frees_have_run(&self, entered: &Entered, raw: &MemoryPool) -> Result<bool> {
        Ok(!self.is_lent
            || trims_to_nothing(raw)?
            || (self.gpu.drain(entered)? && raw.counter(PoolCounter::Used)? == 0))
    }

    fn destroy(&self, raw: MemoryPool, entry: LedgerEntry) -> Result<()> {
        let make_ready = |entered| self.gpu.call(&entered, |_| self.make_ready(&entered, &raw));
        if let Err(error) = self.gpu.enter().and_then(make_ready) {
            // The address space stays taken.
            std::mem::forget((raw, entry));
            return Err(error);
        }
        if self.is_unused {
            return Ok(raw.close()?);
        }
        // Another thread's wait may put the destruction off, and the memory need not stay for that.
        // If this fails, the destruction frees it.
        _ = raw.trim_to(0);
        let entry = self.gpu.ledger().note_dropped_pool(entry);
        Ok(raw.retire(move || drop(entry))?)
    }
}

/// A pool that trims to nothing has no free outstanding.
fn trims_to_nothing(raw: &MemoryPool) -> Result<bool> {
    raw.trim_to(0)?;
    Ok(raw.counter(PoolCounter::Reserved)? == 0)
}

impl Drop for DroppedPool {
    fn drop(&mut self) {
        if let Some((raw, entry)) = self.raw.take() {
            self.gpu.report(self.destroy(raw, entry));
        }
    }
}
