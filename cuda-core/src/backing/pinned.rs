//! Pinned slabs under a cap, and the books on their parts. Only idle memory is handed out.

use std::fmt;
use std::sync::Arc;

use cuda_driver::{PinnedFlags, PinnedMemory};
use rustc_hash::FxHashMap;

use super::Lease;
use crate::base::{
    Cap, Epoch, FairRwLock, MIB, MemoryHolder, MemoryKind, Mutex, Rank, Result, Usage, close,
    slow_path,
};
use crate::context::{
    Cache, DeferredDrop, DeviceState, Drops, Entered, Pending, StreamId, Teardown, Ticket,
    first_pending,
};
use crate::fit::{ALIGNMENT, Fit, NodeId, Slab};

/// Pinning costs about a millisecond however little is asked for, so small leases share a slab.
pub(super) const SLAB: usize = 2 * MIB;

pub(crate) struct PinnedSlabs {
    books: DeferredDrop<Mutex<SlabBooks>>,
    /// Shared by the threads that are pinning or releasing. It is taken and let go under that lock.
    pub(super) in_flight: FairRwLock,
    pub(crate) name: &'static str,
    pub(crate) cap: usize,
    gpu: DeviceState,
}

struct SlabBooks {
    /// A copy cannot span two of the driver's allocations, so slabs never merge.
    fit: Fit,
    slabs: Vec<(Slab, PinnedMemory)>,
    /// By address.
    leased: FxHashMap<u64, NodeId>,
    pending: Pending<(StreamId, NodeId)>,
    pending_bytes: FxHashMap<StreamId, usize>,
    /// What is leased or pending.
    taken: usize,
    /// The slabs, with those that are being pinned or released outside the lock.
    cap: Cap,
    gpu: DeviceState,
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

impl SlabBooks {
    fn free(fit: &mut Fit, node: NodeId) -> usize {
        let (_, bytes) = fit.extent(node);
        fit.free(node, Epoch::START, Epoch::START);
        bytes as usize
    }

    fn take_finished(&mut self) {
        self.pending.take_finished(|(stream, node)| {
            let bytes = Self::free(&mut self.fit, node);
            self.taken -= bytes;
            self.pending_bytes.entry(stream).and_modify(|pending| *pending -= bytes);
        });
        self.pending_bytes.retain(|_, bytes| *bytes > 0);
    }

    fn take_idle_slabs(&mut self) -> Vec<PinnedMemory> {
        let idle =
            Vec::from_iter(self.slabs.extract_if(.., |(slab, _)| self.fit.is_slab_free(*slab)));
        for &(slab, _) in &idle {
            self.fit.remove_slab(slab);
        }
        idle.into_iter().map(|(_, memory)| memory).collect()
    }
}

impl PinnedSlabs {
    /// Every lease is a multiple of this, and aligned to it.
    pub(crate) const GRAIN: usize = ALIGNMENT as usize;

    pub(crate) fn new(gpu: &DeviceState, name: &'static str, cap: usize) -> Arc<Self> {
        let books = SlabBooks {
            fit: Fit::default(),
            slabs: Vec::new(),
            leased: FxHashMap::default(),
            pending: Pending::default(),
            pending_bytes: FxHashMap::default(),
            taken: 0,
            cap: Cap::new(Some(cap)),
            gpu: gpu.clone(),
        };
        let books = gpu.deferred_drop(Mutex::new(Rank::PinnedSlabs, books));
        let slabs =
            Arc::new(Self { books, in_flight: FairRwLock::default(), name, cap, gpu: gpu.clone() });
        gpu.add_cache(&slabs, None);
        slabs
    }

    pub(crate) fn gpu(&self) -> &DeviceState {
        &self.gpu
    }

    fn lease(self: &Arc<Self>, books: &mut SlabBooks, bytes: usize) -> Option<Lease> {
        let gap = books.fit.best_gap(bytes as u64)?;
        let placed = books.fit.allocate_in(&gap, bytes as u64);
        books.leased.insert(placed.address, placed.node);
        books.taken += bytes;
        Some(Lease::new(self.clone(), placed.address, bytes))
    }

    /// Memory that is pinned already, and known to be idle. `bytes` is a multiple of [`Self::GRAIN`].
    #[inline]
    pub(super) fn take_idle(self: &Arc<Self>, bytes: usize) -> Option<Lease> {
        let mut books = self.books.lock();
        self.lease(&mut books, bytes).or_else(|| {
            books.take_finished();
            self.lease(&mut books, bytes)
        })
    }

    /// Like [`Self::take_idle`], and asks the streams what they have finished.
    pub(crate) fn reuse(
        self: &Arc<Self>,
        entered: &Entered,
        bytes: usize,
    ) -> Result<Option<Lease>> {
        loop {
            let lease = self.take_idle(bytes);
            if lease.is_some() || !self.poll_once(entered)? {
                return Ok(lease);
            }
        }
    }

    /// Asks each stream about its oldest work, and says whether any has finished.
    fn poll_once(&self, entered: &Entered) -> Result<bool> {
        let tickets = self.books.lock().pending.oldest();
        let mut any_has_finished = false;
        for ticket in tickets {
            any_has_finished |= ticket.poll(entered)?;
        }
        if any_has_finished {
            self.books.lock().take_finished();
        }
        Ok(any_has_finished)
    }

    /// Memory from a new slab, if the cap has room for one.
    pub(crate) fn grow(self: &Arc<Self>, entered: &Entered, bytes: usize) -> Result<Option<Lease>> {
        let _span = slow_path!("grow", holder = self.name, bytes = bytes);
        let mut books = self.books.lock();
        let room = books.cap.room() / Self::GRAIN * Self::GRAIN;
        let size = bytes.checked_next_multiple_of(SLAB).unwrap_or(bytes).min(room).max(bytes);
        if !books.cap.charge(size) {
            return Ok(None);
        }
        let in_flight = self.in_flight.shared();
        drop(books);
        let pin = |context: &_| PinnedMemory::allocate(context, size, PinnedFlags::PORTABLE);
        let memory = self.gpu.pin(entered, size, pin);
        let mut books = self.books.lock();
        drop(in_flight);
        let memory = memory.inspect_err(|_| books.cap.refund(size))?;
        let start = memory.address().as_raw();
        let slab = books.fit.add_slab(start..start + size as u64);
        books.slabs.push((slab, memory));
        Ok(self.lease(&mut books, bytes))
    }

    /// How much waits for a stream's work, and the oldest of that.
    pub(super) fn pending_on(&self, stream: StreamId) -> Option<(usize, Ticket)> {
        let mut books = self.books.lock();
        let oldest = books.pending.oldest_on(stream)?;
        if oldest.is_known_finished() {
            books.take_finished();
        }
        Some((*books.pending_bytes.get(&stream)?, books.pending.oldest_on(stream)?))
    }

    /// Judged at one instant, so that a race between threads never looks like a shortage.
    pub(super) fn obstacle(&self, bytes: usize) -> Obstacle {
        let books = self.books.lock();
        let idle = books.slabs.iter().filter(|&&(slab, _)| books.fit.is_slab_free(slab));
        let idle = idle.map(|(_, memory)| memory.size()).sum::<usize>();
        if books.fit.best_gap(bytes as u64).is_some() {
            Obstacle::Passing(Vec::new())
        } else if books.pending.streams() > 0 {
            Obstacle::Passing(books.pending.oldest())
        } else if self.in_flight.is_held_by_another_thread() {
            Obstacle::InFlight
        } else if books.cap.room() + idle < bytes {
            Obstacle::LiveBuffers
        } else if idle > 0 {
            Obstacle::IdleSlabs
        } else {
            Obstacle::System
        }
    }

    /// Releases the slabs that are all idle. If there are any, the driver waits for the device.
    pub(crate) fn trim(&self, entered: &Entered) -> Result<usize> {
        let _span = slow_path!("trim", holder = self.name);
        while self.poll_once(entered)? {}
        let mut books = self.books.lock();
        let idle = books.take_idle_slabs();
        let in_flight = self.in_flight.shared();
        drop(books);
        let bytes = idle.iter().map(PinnedMemory::size).sum();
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
    pub(super) fn end_lease(&self, address: u64, work: Option<Ticket>) {
        let work = work.filter(|work| !work.is_known_finished());
        let mut books = self.books.lock();
        let node = books.leased.remove(&address).expect("a lease ends once");
        match work {
            None => books.taken -= SlabBooks::free(&mut books.fit, node),
            Some(work) => {
                let stream = work.stream();
                let (_, bytes) = books.fit.extent(node);
                *books.pending_bytes.entry(stream).or_default() += bytes as usize;
                books.pending.push(work, (stream, node));
            }
        }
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

impl SlabBooks {
    fn usage(&self) -> Usage {
        let awaiting_free = self.pending_bytes.values().sum();
        let live = self.taken - awaiting_free;
        let cached = self.fit.bytes() as usize - self.taken;
        Usage { live, awaiting_free, cached, cap: self.cap.limit() }
    }
}

impl Teardown for Mutex<SlabBooks> {
    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        let tickets = self.lock().pending.newest();
        first_pending(entered, tickets)
    }
}

impl Drop for SlabBooks {
    fn drop(&mut self) {
        let outcome = self.gpu.enter().and_then(|entered| {
            let mut outcome = Ok(());
            for (work, (_, node)) in self.pending.take_all() {
                outcome =
                    outcome.and(work.wait(&entered).map(|()| _ = Self::free(&mut self.fit, node)));
            }
            outcome
        });
        self.gpu.report(outcome);
        drop(self.take_idle_slabs());
        // Work may still be using what is left.
        self.slabs.drain(..).for_each(std::mem::forget);
    }
}

impl fmt::Debug for PinnedSlabs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedSlabs").finish_non_exhaustive()
    }
}
