use std::sync::Arc;
use std::time::Duration;

use cuda_driver::DevicePtr;

use super::PinnedSlabs;
use super::pinned::Obstacle;
use crate::base::{ErrorKind, Result, Shortage};
use crate::context::{Entered, Ticket, wait_briefly};

/// Part of a slab. It goes back when this is dropped, and is reused after the work that it was told of.
#[derive(Debug)]
pub(crate) struct Lease {
    slabs: Arc<PinnedSlabs>,
    address: u64,
    bytes: usize,
    work: Option<Ticket>,
}

impl Lease {
    pub(super) fn new(slabs: Arc<PinnedSlabs>, address: u64, bytes: usize) -> Self {
        Self { slabs, address, bytes, work: None }
    }

    pub(crate) fn address(&self) -> DevicePtr {
        DevicePtr::from_raw(self.address)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Says that `work` uses the memory, and follows all that did before.
    pub(crate) fn used_by(&mut self, work: Ticket) {
        // Without the event, the memory only comes back later.
        _ = work.mark();
        self.work = Some(work);
    }

    /// Blocks until the host may use the memory.
    pub(super) fn wait(&mut self, entered: &Entered) -> Result<()> {
        self.work.iter().try_for_each(|work| work.wait(entered))?;
        self.work = None;
        Ok(())
    }
}

impl PinnedSlabs {
    /// At least `bytes`. At the cap it waits for leases that have ended, and trims slabs that are
    /// too small. It may call the user's hook.
    #[inline]
    pub(crate) fn obtain(self: &Arc<Self>, bytes: usize) -> Result<Lease> {
        let size = bytes.checked_next_multiple_of(Self::GRAIN).filter(|&size| size <= self.cap);
        let lease = size.and_then(|size| self.take_idle(size));
        lease.map_or_else(|| self.obtain_slowly(bytes, size), Ok)
    }

    /// `size` is `None` if it is over the cap.
    #[cold]
    fn obtain_slowly(self: &Arc<Self>, requested: usize, size: Option<usize>) -> Result<Lease> {
        let gpu = self.gpu();
        let entered = &gpu.enter()?;
        let bytes = size.ok_or_else(|| gpu.over_cap(entered, self.shortage(requested)))?;
        loop {
            if let Some(lease) = self.reuse(entered, bytes)? {
                return Ok(lease);
            }
            let refusal = match self.grow(entered, bytes) {
                Ok(Some(lease)) => return Ok(lease),
                Ok(None) => None,
                Err(error) if error.kind() == ErrorKind::OutOfMemory => Some(error),
                Err(error) => return Err(error),
            };
            match (self.obstacle(bytes), refusal) {
                _ if gpu.shared().finish_drops(entered) => {}
                (Obstacle::Passing(work), _) => _ = wait_briefly(entered, &work)?,
                (Obstacle::InFlight, _) => self.in_flight.wait_for_holders(Duration::MAX),
                (Obstacle::IdleSlabs, _) => _ = self.trim(entered)?,
                (Obstacle::System, None) => {}
                _ if gpu.shared().await_drops(entered, Duration::MAX) => {}
                (Obstacle::System, Some(error)) => {
                    return Err(gpu.explain_on_host(entered, error, self.shortage(bytes)));
                }
                (Obstacle::LiveBuffers, _) => {
                    return Err(gpu.over_cap(entered, self.shortage(bytes)));
                }
            }
        }
    }

    fn shortage(&self, bytes: usize) -> Shortage {
        Shortage::of_memory(self.name, bytes, self.known_usage())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.slabs.end_lease(self.address, self.work.take());
    }
}
