//! Parts of pinned slabs, and what is tried to get one.

use std::sync::Arc;
use std::time::Duration;

use cuda_driver::DevicePtr;

use super::PinnedSlabs;
use super::pinned::Obstacle;
use super::slab_books::{GRAIN, Growth, Request};
use crate::base::{ErrorKind, Result, Shortage};
use crate::context::{Entered, Ticket, Tickets, last_of_each_stream, wait_briefly};

/// Part of a slab. It goes back when this is dropped, and is reused after the work that it was told of.
#[derive(Debug)]
pub(crate) struct Lease {
    slabs: Arc<PinnedSlabs>,
    address: u64,
    bytes: usize,
    work: Tickets,
}

impl Lease {
    pub(super) fn new(slabs: Arc<PinnedSlabs>, address: u64, bytes: usize) -> Self {
        Self { slabs, address, bytes, work: Tickets::new() }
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
        self.work.clear();
        self.work.push(work);
    }

    /// Like [`Lease::used_by`], for the work of any number of streams.
    pub(crate) fn used_by_all(&mut self, work: &[Ticket]) {
        self.work = last_of_each_stream(work);
        for work in &self.work {
            _ = work.mark();
        }
    }

    /// Blocks until the host may use the memory.
    pub(super) fn wait(&mut self, entered: &Entered) -> Result<()> {
        self.work.iter().try_for_each(|work| work.wait(entered))?;
        self.work.clear();
        Ok(())
    }
}

impl PinnedSlabs {
    /// At least `bytes`. At the cap it waits for leases that have ended, and trims slabs that are
    /// too small. It may call the user's hook.
    #[inline]
    pub(crate) fn obtain(self: &Arc<Self>, bytes: usize) -> Result<Lease> {
        let request = Request::buffer(bytes, self.cap);
        if let Some(lease) = request.and_then(|request| self.take_idle(request)) {
            return Ok(lease);
        }
        let entered = &self.gpu().enter()?;
        let request = request.ok_or_else(|| self.gpu().over_cap(entered, self.shortage(bytes)))?;
        self.obtain_slowly(entered, request)
    }

    /// Like [`Self::obtain`], for contents that may be cut anywhere: it may give less than `most`. The
    /// caller will ask for `to_come` in all, counting this, so no more than that is pinned.
    pub(crate) fn obtain_part(
        self: &Arc<Self>,
        entered: &Entered,
        most: usize,
        to_come: usize,
    ) -> Result<Lease> {
        if to_come > self.cap {
            return Err(self.gpu().over_cap(entered, self.shortage(to_come)));
        }
        self.obtain_slowly(entered, Request::Part { most: most.next_multiple_of(GRAIN), to_come })
    }

    /// At least `bytes`, if they are idle or the cap has room to pin them. It waits for no work.
    pub(super) fn obtain_chunk(
        self: &Arc<Self>,
        entered: &Entered,
        bytes: usize,
    ) -> Result<Option<Lease>> {
        let request = Request::Chunk(bytes.next_multiple_of(GRAIN));
        match self.reuse(entered, request)? {
            None => self.grow(entered, request, self.growth_for(request, 0)),
            lease => Ok(lease),
        }
    }

    #[cold]
    fn obtain_slowly(self: &Arc<Self>, entered: &Entered, request: Request) -> Result<Lease> {
        let gpu = self.gpu();
        let mut trimmed = 0;
        loop {
            if let Some(lease) = self.reuse(entered, request)? {
                return Ok(lease);
            }
            let refusal = match self.grow_ahead(entered, request, trimmed) {
                Ok(Some(lease)) => return Ok(lease),
                Ok(None) => None,
                Err(error) if error.kind() == ErrorKind::OutOfMemory => Some(error),
                Err(error) => return Err(error),
            };
            match (self.obstacle(request), refusal) {
                _ if gpu.shared().finish_drops(entered) => {}
                (Obstacle::Passing(work), _) => _ = wait_briefly(entered, &work)?,
                (Obstacle::InFlight, _) => self.in_flight.wait_for_holders(Duration::MAX),
                (Obstacle::IdleSlabs, refusal) => {
                    trimmed = self.trim_for(entered, request, refusal.is_some())?;
                }
                (Obstacle::System, None) => {}
                _ if gpu.shared().await_drops(entered, Duration::MAX) => {}
                (Obstacle::System, Some(error)) => {
                    let shortage = self.shortage(request.total());
                    return Err(gpu.explain_on_host(entered, error, shortage));
                }
                (Obstacle::LiveBuffers, _) => {
                    return Err(gpu.over_cap(entered, self.shortage(request.total())));
                }
            }
        }
    }

    /// Memory from new slabs, which later requests may share.
    fn grow_ahead(
        self: &Arc<Self>,
        entered: &Entered,
        request: Request,
        trimmed: usize,
    ) -> Result<Option<Lease>> {
        let turn = self.pinning_ahead.exclusive();
        if let Some(lease) = self.take_idle(request) {
            return Ok(Some(lease));
        }
        let mut growth = self.growth_for(request, trimmed);
        let _turn = (growth.bytes > request.least()).then_some(turn);
        let needed = request.total();
        loop {
            match self.grow(entered, request, growth) {
                // The host may still have room for the request itself.
                Err(error) if error.kind() == ErrorKind::OutOfMemory && growth.bytes > needed => {
                    growth = growth.with_bytes((growth.bytes / 2 / needed).max(1) * needed);
                }
                outcome => return outcome,
            }
        }
    }

    /// Pins one slab, so that at least `bytes` are idle. It may call the user's hook.
    pub(crate) fn prefill(&self, bytes: usize) -> Result<()> {
        let gpu = self.gpu();
        let entered = &gpu.enter()?;
        self.usage()?;
        let turn = self.pinning_ahead.exclusive();
        let mut missing = 0;
        let added = self.add_slabs(entered, |books| {
            missing = bytes.saturating_sub(books.usage().cached);
            // A cap that is no multiple of the grain can still be asked for whole.
            if missing <= books.cap.room() {
                missing = missing.min(books.cap.room() / GRAIN * GRAIN).next_multiple_of(GRAIN);
            }
            Growth::one_slab(missing)
        });
        let has_grown = added.map(|slab| slab.is_some());
        drop(turn);
        match has_grown {
            Ok(false) if missing > 0 => Err(gpu.over_cap(entered, self.shortage(missing))),
            Ok(_) => Ok(()),
            Err(error) => Err(gpu.explain_on_host(entered, error, self.shortage(missing))),
        }
    }

    fn shortage(&self, bytes: usize) -> Shortage {
        Shortage::of_memory(self.name, bytes, self.known_usage())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Another thread may have held the slabs' lock at the fork.
        if !self.slabs.gpu().driver().is_forked() {
            self.slabs.end_lease(self.address, std::mem::take(&mut self.work));
        }
    }
}
