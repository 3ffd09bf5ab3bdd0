//! Pinned slabs under a cap, and the books on their parts. Only idle memory is handed out.

use std::fmt;
use std::sync::Arc;

use cuda_driver::{PinnedFlags, PinnedMemory};
use rustc_hash::FxHashMap;

use super::Lease;
use crate::base::{
    Cap, Epoch, Guard, MIB, MemoryHolder, MemoryKind, Mutex, Rank, Result, Usage, close, slow_path,
};
use crate::context::{Cache, Gpu, Guarded, Pending, StreamId, Teardown, Ticket};
use crate::fit::{ALIGNMENT, Fit, NodeId, Slab};

/// Pinning costs about a millisecond however little is asked for, so small leases share a slab.
pub(super) const SLAB: usize = 2 * MIB;

pub(crate) struct PinnedSlabs {
    books: Guarded<Mutex<Books>>,
    pub(super) name: &'static str,
    pub(super) cap: usize,
    gpu: Gpu,
}

struct Books {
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
    /// Threads that are doing that.
    operations_in_flight: usize,
    gpu: Gpu,
}

/// What stands between a request and its memory.
#[derive(Debug)]
pub(super) enum Obstacle {
    /// Nothing any more, or only this work, or a thread that is pinning or releasing.
    Passing(Vec<Ticket>),
    IdleSlabs,
    /// The cap has room.
    System,
    LiveBuffers,
}

impl Books {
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
        idle.iter().for_each(|&(slab, _)| self.fit.remove_slab(slab));
        idle.into_iter().map(|(_, memory)| memory).collect()
    }
}

impl PinnedSlabs {
    /// Every lease is a multiple of this, and aligned to it.
    pub(crate) const GRAIN: usize = ALIGNMENT as usize;

    pub(crate) fn new(gpu: &Gpu, name: &'static str, cap: usize) -> Arc<Self> {
        let books = Books {
            fit: Fit::default(),
            slabs: Vec::new(),
            leased: FxHashMap::default(),
            pending: Pending::default(),
            pending_bytes: FxHashMap::default(),
            taken: 0,
            cap: Cap::new(Some(cap)),
            operations_in_flight: 0,
            gpu: gpu.clone(),
        };
        let books = gpu.guard(Mutex::new(Rank::PinnedSlabs, books));
        let slabs = Arc::new(Self { books, name, cap, gpu: gpu.clone() });
        gpu.add_cache(&slabs, None);
        slabs
    }

    pub(crate) fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    fn lease(self: &Arc<Self>, books: &mut Books, bytes: usize) -> Option<Lease> {
        let gap = books.fit.best_gap(bytes as u64)?;
        let placed = books.fit.allocate_in(&gap, bytes as u64);
        books.leased.insert(placed.address, placed.node);
        books.taken += bytes;
        Some(Lease::new(self.clone(), placed.address, bytes))
    }

    /// Memory that is pinned already, and idle. `bytes` is a multiple of [`Self::GRAIN`].
    pub(crate) fn reuse(self: &Arc<Self>, bytes: usize) -> Result<Option<Lease>> {
        let mut books = self.books.lock();
        if let Some(lease) = self.lease(&mut books, bytes) {
            return Ok(Some(lease));
        }
        books.take_finished();
        loop {
            if let Some(lease) = self.lease(&mut books, bytes) {
                return Ok(Some(lease));
            }
            let Some(polled) = self.poll_once(books)? else { return Ok(None) };
            books = polled;
        }
    }

    /// Asks each stream about its oldest work. It is `None` if none has finished any.
    fn poll_once<'a>(&'a self, books: Guard<'a, Books>) -> Result<Option<Guard<'a, Books>>> {
        let (tickets, mut any_has_finished) = (books.pending.oldest(), false);
        drop(books);
        for ticket in tickets {
            any_has_finished |= ticket.poll()?;
        }
        let mut books = any_has_finished.then(|| self.books.lock());
        books.iter_mut().for_each(|books| books.take_finished());
        Ok(books)
    }

    /// The books, with all that has finished taken back.
    fn polled(&self) -> Result<Guard<'_, Books>> {
        let mut books = self.books.enter(self.gpu.driver())?;
        while let Some(polled) = self.poll_once(books)? {
            books = polled;
        }
        Ok(self.books.lock())
    }

    /// Memory from a new slab, if the cap has room for one.
    pub(crate) fn grow(self: &Arc<Self>, bytes: usize) -> Result<Option<Lease>> {
        let _span = slow_path!("grow", holder = self.name, bytes = bytes);
        let mut books = self.books.lock();
        let room = books.cap.room() / Self::GRAIN * Self::GRAIN;
        let size = bytes.checked_next_multiple_of(SLAB).unwrap_or(bytes).min(room).max(bytes);
        if !books.cap.charge(size) {
            return Ok(None);
        }
        books.operations_in_flight += 1;
        drop(books);
        let pin = || PinnedMemory::allocate(self.gpu.context(), size, PinnedFlags::PORTABLE);
        let memory = self.gpu.pin(size, pin);
        let mut books = self.books.lock();
        books.operations_in_flight -= 1;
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
        } else if books.pending.streams() > 0 || books.operations_in_flight > 0 {
            Obstacle::Passing(books.pending.oldest())
        } else if books.cap.room() + idle < bytes {
            Obstacle::LiveBuffers
        } else if idle > 0 {
            Obstacle::IdleSlabs
        } else {
            Obstacle::System
        }
    }

    /// Releases the slabs that are all idle. If there are any, the driver waits for the device.
    pub(crate) fn trim(&self) -> Result<usize> {
        let _span = slow_path!("trim", holder = self.name);
        let mut books = self.polled()?;
        // Where the driver may not be called, the slabs must stay in the books.
        self.gpu.context().is_current()?;
        let idle = books.take_idle_slabs();
        books.operations_in_flight += 1;
        drop(books);
        let bytes = idle.iter().map(PinnedMemory::size).sum();
        let outcome = self.gpu.with_relaxed_capture(|| close(self.gpu.driver().clone(), idle));
        let mut books = self.books.lock();
        books.cap.refund(bytes);
        books.operations_in_flight -= 1;
        outcome.map(|()| bytes)
    }

    /// What it holds, after a look at the streams.
    pub(crate) fn usage(&self) -> Result<Usage> {
        self.polled().map(|books| books.usage())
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
            None => books.taken -= Books::free(&mut books.fit, node),
            Some(work) => {
                let (stream, (_, bytes)) = (work.stream(), books.fit.extent(node));
                *books.pending_bytes.entry(stream).or_default() += bytes as usize;
                books.pending.push(work, (stream, node));
            }
        }
    }
}

impl Cache for PinnedSlabs {
    fn holding(&self) -> MemoryHolder {
        MemoryHolder {
            kind: MemoryKind::Pinned,
            ..MemoryHolder::new(self.name, self.known_usage())
        }
    }

    fn release_idle(self: Arc<Self>) -> Result<usize> {
        // Unpinning waits for the device, and gives it nothing.
        Ok(0)
    }
}

impl Books {
    fn usage(&self) -> Usage {
        let awaiting_free = self.pending_bytes.values().sum();
        let (live, cached) = (self.taken - awaiting_free, self.fit.bytes() as usize - self.taken);
        Usage { live, awaiting_free, cached, cap: self.cap.limit() }
    }
}

impl Teardown for Mutex<Books> {
    fn would_wait(&self) -> bool {
        let tickets = self.lock().pending.oldest();
        tickets.iter().any(Ticket::is_pending)
    }
}

impl Drop for Books {
    fn drop(&mut self) {
        let mut outcome = Ok(());
        for (work, (_, node)) in self.pending.take_all() {
            outcome = outcome.and(work.wait().map(|()| _ = Self::free(&mut self.fit, node)));
        }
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
