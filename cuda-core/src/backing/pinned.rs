//! The store of pinned memory: slabs under a cap, of which only idle parts are handed out.

use std::fmt;
use std::sync::Arc;

use super::Lease;
use super::slab::SlabMemory;
use super::slab_books::{GRAIN, Growth, Place, Request, SlabBooks};
use crate::base::{
    FairRwLock, Guard, MemoryHolder, MemoryKind, Mutex, Rank, Result, Usage, close, slow_path,
};
use crate::context::{
    Blocking, Cache, DeferredDrop, DeviceState, Drops, Entered, StreamId, Teardown, Ticket,
    Tickets, first_pending,
};

pub(crate) struct PinnedSlabs {
    books: DeferredDrop<LockedBooks>,
    /// Shared by the threads that are pinning or releasing. It is taken and let go under that lock.
    pub(super) in_flight: FairRwLock,
    /// Held while more is pinned than one request needs, so that others wait and share it.
    pub(super) pinning_ahead: FairRwLock,
    pub(crate) name: &'static str,
    pub(crate) cap: usize,
    gpu: DeviceState,
}

struct LockedBooks {
    books: Mutex<SlabBooks>,
    gpu: DeviceState,
}

impl LockedBooks {
    #[inline]
    fn lock(&self) -> Guard<'_, SlabBooks> {
        self.books.lock()
    }
}

/// What stands between a request and its memory.
#[derive(Debug)]
pub(super) enum Obstacle {
    /// Nothing any more, or only this work.
    Passing(Vec<Ticket>),
    /// Another thread is pinning or releasing.
    InFlight,
    IdleSlabs,
    /// The cap has room.
    System,
    LiveBuffers,
}

impl PinnedSlabs {
    pub(crate) fn new(gpu: &DeviceState, name: &'static str, cap: usize) -> Arc<Self> {
        let books = Mutex::new(Rank::PinnedSlabs, SlabBooks::new(cap));
        let slabs = Arc::new(Self {
            books: gpu.deferred_drop(LockedBooks { books, gpu: gpu.clone() }),
            in_flight: FairRwLock::default(),
            pinning_ahead: FairRwLock::default(),
            name,
            cap,
            gpu: gpu.clone(),
        });
        gpu.add_cache(&slabs, None);
        slabs
    }

    pub(crate) fn gpu(&self) -> &DeviceState {
        &self.gpu
    }

    #[inline]
    fn lease(self: &Arc<Self>, books: &mut SlabBooks, place: Place) -> Lease {
        let (address, bytes) = books.lease(place);
        Lease::new(self.clone(), address, bytes)
    }

    /// Memory that is pinned already, and known to be idle.
    #[inline]
    pub(super) fn take_idle(self: &Arc<Self>, request: Request) -> Option<Lease> {
        let mut books = self.books.lock();
        let place = books.find(request).or_else(|| {
            books.take_finished();
            books.find(request)
        })?;
        Some(self.lease(&mut books, place))
    }

    /// Like [`Self::take_idle`], and asks the streams what they have finished.
    pub(super) fn reuse(
        self: &Arc<Self>,
        entered: &Entered,
        request: Request,
    ) -> Result<Option<Lease>> {
        loop {
            let lease = self.take_idle(request);
            if lease.is_some() || !self.poll_once(entered)? {
                return Ok(lease);
            }
        }
    }

    /// Asks each stream about its oldest work, and says whether any has finished.
    fn poll_once(&self, entered: &Entered) -> Result<bool> {
        let tickets = self.books.lock().pending.lanes().oldest();
        let mut any_has_finished = false;
        for ticket in tickets {
            any_has_finished |= ticket.poll(entered)?;
        }
        if any_has_finished {
            self.books.lock().take_finished();
        }
        Ok(any_has_finished)
    }

    /// See [`SlabBooks::growth_for`].
    pub(super) fn growth_for(&self, request: Request, trimmed: usize) -> Growth {
        self.books.lock().growth_for(request, trimmed)
    }

    /// Memory from new slabs: those that are `wanted`, or as much as the cap has room for, unless that
    /// is too little for the request.
    pub(super) fn grow(
        self: &Arc<Self>,
        entered: &Entered,
        request: Request,
        wanted: Growth,
    ) -> Result<Option<Lease>> {
        let within_cap = |books: &SlabBooks| {
            let room = books.cap.room() / GRAIN * GRAIN;
            wanted.with_bytes(wanted.bytes.min(room).max(request.least()))
        };
        Ok(self.add_slabs(entered, within_cap)?.map(|(mut books, address)| {
            let place = books.start_of_new_slab(address, request);
            self.lease(&mut books, place)
        }))
    }

    /// Pins what `choose` says, unless that is nothing or the cap has no room for it. It fails only if
    /// no slab could be pinned. Returns the address of one, with the books still locked.
    pub(super) fn add_slabs(
        &self,
        entered: &Entered,
        choose: impl FnOnce(&SlabBooks) -> Growth,
    ) -> Result<Option<(Guard<'_, SlabBooks>, u64)>> {
        let mut books = self.books.lock();
        let growth = choose(&books);
        if growth.bytes == 0 || !books.cap.charge(growth.bytes) {
            return Ok(None);
        }
        let in_flight = self.in_flight.shared();
        drop(books);
        let sizes = growth.slab_sizes();
        let slabs = {
            let _span = slow_path!("grow", holder = self.name, bytes = growth.bytes);
            SlabMemory::pin_each(&self.gpu, entered, &sizes)
        };
        let mut books = self.books.lock();
        drop(in_flight);
        let slabs = slabs.inspect_err(|_| books.cap.refund(growth.bytes))?;
        let added = slabs.into_iter().zip(sizes).map(|(memory, size)| {
            let address = memory.map(|memory| books.add_slab(memory, size));
            address.inspect_err(|_| books.cap.refund(size))
        });
        let address = added.reduce(Result::or).transpose()?;
        Ok(address.map(|address| (books, address)))
    }

    /// How much waits for a stream's work, and the oldest of that.
    pub(super) fn pending_on(&self, stream: StreamId) -> Option<(usize, Ticket)> {
        let mut books = self.books.lock();
        let oldest = books.pending.lanes().oldest_on(stream)?;
        if oldest.is_known_finished() {
            books.take_finished();
        }
        Some((books.pending_bytes_on(stream)?, books.pending.lanes().oldest_on(stream)?))
    }

    /// Judged at one instant, so that a race between threads never looks like a shortage.
    pub(super) fn obstacle(&self, request: Request) -> Obstacle {
        let books = self.books.lock();
        let idle = books.idle_slab_bytes();
        if books.find(request).is_some() {
            Obstacle::Passing(Vec::new())
        } else if books.usage().live.saturating_add(request.least()) > self.cap {
            // No work's end could help, and that work may be waiting for the caller.
            Obstacle::LiveBuffers
        } else if !books.pending.is_empty() {
            Obstacle::Passing(books.pending.lanes().oldest())
        } else if self.in_flight.is_held_by_another_thread() {
            Obstacle::InFlight
        } else if books.cap.room() + idle < request.least() {
            Obstacle::LiveBuffers
        } else if idle > 0 {
            Obstacle::IdleSlabs
        } else {
            Obstacle::System
        }
    }

    /// Releases the slabs that are all idle. If there are any, the driver waits for the device.
    pub(crate) fn trim(&self, entered: &Entered) -> Result<usize> {
        self.trim_if(entered, |_| true)
    }

    /// Trims only if that is still the way to serve `request`. Other threads may have freed a lease, or
    /// made room under the cap, since it last looked.
    pub(super) fn trim_for(
        &self,
        entered: &Entered,
        request: Request,
        host_is_full: bool,
    ) -> Result<usize> {
        self.trim_if(entered, |books| {
            books.find(request).is_none() && (host_is_full || books.cap.room() < request.least())
        })
    }

    fn trim_if(&self, entered: &Entered, is_needed: impl Fn(&SlabBooks) -> bool) -> Result<usize> {
        let _span = slow_path!("trim", holder = self.name);
        while self.poll_once(entered)? {}
        let unpins = |books: &SlabBooks| is_needed(books) && books.idle_slab_bytes() > 0;
        if unpins(&self.books.lock()) {
            self.gpu.shared().await_flag_holds(entered, "unpinning memory")?;
        }
        let mut books = self.books.lock();
        if !is_needed(&books) {
            return Ok(0);
        }
        let (idle, bytes) = books.take_idle_slabs();
        let in_flight = self.in_flight.shared();
        drop(books);
        let outcome = self.gpu.call(entered, |_| close(self.gpu.driver().clone(), idle));
        let mut books = self.books.lock();
        books.cap.refund(bytes);
        drop(in_flight);
        outcome.map(|()| bytes)
    }

    /// What it holds, after a look at the streams.
    pub(crate) fn usage(&self) -> Result<Usage> {
        let entered = self.gpu.enter()?;
        self.gpu.shared().settle(Drops::Quick);
        while self.poll_once(&entered)? {}
        Ok(self.known_usage())
    }

    pub(crate) fn known_usage(&self) -> Usage {
        self.books.lock().usage()
    }

    /// Takes back the lease at `address`, once `work` has finished.
    pub(super) fn end_lease(&self, address: u64, mut work: Tickets) {
        work.retain(|work| !work.is_known_finished());
        self.books.lock().end_lease(address, work);
    }
}

/// It releases nothing for the device's sake: unpinning waits for the device, and gives it nothing.
impl Cache for PinnedSlabs {
    fn holding(&self, _: &Entered) -> MemoryHolder {
        MemoryHolder {
            kind: MemoryKind::Pinned,
            ..MemoryHolder::new(self.name, self.known_usage())
        }
    }
}

impl Teardown for LockedBooks {
    fn blocking(&self) -> Blocking {
        Blocking::OnDevice
    }

    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        let tickets = self.lock().pending.all_work();
        first_pending(entered, tickets)
    }
}

impl Drop for LockedBooks {
    fn drop(&mut self) {
        let entered = self.gpu.enter();
        let mut outcome = Ok(());
        self.books.get_mut().release(|work| {
            let waited = entered.as_ref().ok().map(|entered| work.wait(entered));
            let has_finished = matches!(waited, Some(Ok(())));
            if outcome.is_ok() {
                outcome = waited.unwrap_or(Ok(()));
            }
            has_finished
        });
        self.gpu.report(entered.and(outcome));
    }
}

impl fmt::Debug for PinnedSlabs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedSlabs").finish_non_exhaustive()
    }
}
