//! Buffers that were dropped while other streams used them.
//!
//! The driver frees in one stream's order, so that stream would have to wait for the others. Instead the
//! free is put off until their work has finished, or until an allocation needs the memory.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cuda_driver::{DevicePtr, StreamPriority};

use super::PoolState;
use crate::base::{Mutex, Rank, Result};
use crate::context::{Entered, Parked, Queue, Ticket, Tickets, most_run_ahead};

pub(super) struct ParkedFrees {
    /// Held over the driver's calls, none of which waits, so that an allocation that finds nothing here
    /// knows that the driver has it all.
    list: Mutex<ParkedList>,
    /// A copy of their sum, so that an allocation takes no lock if there are none.
    bytes: AtomicUsize,
}

#[derive(Default)]
pub(super) struct ParkedList {
    pub(super) frees: Parked<ParkedFree>,
    /// For the frees that no allocation makes. It is made for the first, since they are needed most when
    /// the device has no room for a stream.
    pub(super) queue: Option<Arc<Queue>>,
    /// Whether one could not be made, so that the pool must never be destroyed.
    pub(super) has_leaked: bool,
}

pub(super) struct ParkedFree {
    address: DevicePtr,
    bytes: usize,
}

impl Default for ParkedFrees {
    fn default() -> Self {
        Self { list: Mutex::new(Rank::Owner, ParkedList::default()), bytes: AtomicUsize::new(0) }
    }
}

impl ParkedFrees {
    #[inline(always)]
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(super) fn work(&self) -> Vec<Ticket> {
        self.list.lock().frees.all_work().into_vec()
    }

    pub(super) fn take_all(&mut self) -> ParkedList {
        std::mem::take(self.list.get_mut())
    }
}

impl ParkedFree {
    /// Frees it on `queue`, after `work`, which is all that may still use it.
    pub(super) fn queue_on(&self, entered: &Entered, queue: &Queue, work: &[Ticket]) -> Result<()> {
        queue.check_runs()?;
        work.iter().try_for_each(|work| queue.wait_for(work))?;
        // SAFETY: the allocation is gone, and the stream now follows its uses. The callers put the stream
        // among those that the pool's teardown synchronises.
        queue.gpu().call(entered, |_| unsafe { queue.raw().free(self.address) })
    }
}

impl PoolState {
    /// The allocation at `address` is gone, and `work` is all that may still use it. Says whether the free
    /// could be put off.
    pub(super) fn park(&self, address: DevicePtr, bytes: usize, work: Tickets) -> bool {
        let mut list = self.parked.list.lock();
        if list.queue.is_none() {
            // Under a lock, this fails at once if the device is full.
            let Ok(queue) = Queue::create(self.gpu(), StreamPriority::DEFAULT) else {
                return false;
            };
            list.queue = Some(Arc::new(queue));
        }
        list.frees.push(work, ParkedFree { address, bytes });
        self.parked.bytes.fetch_add(bytes, Relaxed);
        self.books.with(|books| books.note_drop(bytes));
        true
    }

    /// Makes the frees whose work has finished, on `queue`.
    fn free_finished(&self, entered: &Entered, queue: &Arc<Queue>) {
        let mut list = self.parked.list.lock();
        let has_finished = |work: &Ticket| work.poll(entered).unwrap_or(false);
        let mut finished = Vec::new();
        // Every lane is asked, so one that is stuck holds up no other.
        while list.frees.lanes().oldest().iter().filter(|work| has_finished(work)).count() > 0 {
            list.frees.take_finished(|free| finished.push(free));
        }
        for free in finished {
            self.make_free(entered, &mut list, &free, queue, &[]);
        }
    }

    /// Lets the driver have, and release, all whose work has finished.
    pub(super) fn free_finished_now(&self, entered: &Entered) -> Result<()> {
        // Any other stream may be busy, and the driver sees a free only when its stream is synchronised.
        let queue = self.parked.list.lock().queue.clone();
        if let Some(queue) = queue.filter(|_| self.parked.bytes() > 0) {
            self.free_finished(entered, &queue);
            queue.synchronize(entered)?;
        }
        Ok(())
    }

    /// Has `queue` wait for the oldest and free them, until there are at most `most_bytes` or `most_frees`.
    pub(super) fn free_oldest(
        &self,
        entered: &Entered,
        queue: &Arc<Queue>,
        most_bytes: usize,
        most_frees: usize,
    ) {
        let mut list = self.parked.list.lock();
        let oldest_first = list.frees.oldest_first();
        let mut left = self.parked.bytes();
        let mut picked = Vec::new();
        for parked in &oldest_first[..oldest_first.len().saturating_sub(most_frees)] {
            // A stream that its owner is capturing cannot be waited for.
            if left > most_bytes && parked.work.iter().all(|work| work.mark().is_ok()) {
                left -= parked.item.bytes;
                picked.push(parked.item.address);
            }
        }
        picked.sort_unstable();
        for parked in list.frees.take_if(|it| picked.binary_search(&it.item.address).is_ok()) {
            self.make_free(entered, &mut list, &parked.item, queue, &parked.work);
        }
    }

    fn make_free(
        &self,
        entered: &Entered,
        list: &mut ParkedList,
        free: &ParkedFree,
        queue: &Arc<Queue>,
        work: &[Ticket],
    ) {
        let outcome = free.queue_on(entered, queue, work);
        match outcome {
            Ok(()) => self.books.with(|books| books.add_frees(queue, free.bytes)),
            Err(_) => list.has_leaked = true,
        }
        self.parked.bytes.fetch_sub(free.bytes, Relaxed);
        self.gpu().report(outcome);
    }

    /// For an allocation on `queue` that has been charged. Afterwards the cap has room for what is parked
    /// too. With no cap, a producer still runs only so far ahead of its consumers.
    #[cold]
    pub(super) fn make_room_among_parked(&self, entered: &Entered, queue: &Arc<Queue>) {
        self.free_finished(entered, queue);
        let total = self.gpu().device().total_memory().unwrap_or(usize::MAX);
        let (most_bytes, most_frees) = match self.cap().filter(|&cap| cap < total) {
            Some(cap) => (cap.saturating_sub(self.books.with(|books| books.charged())), 0),
            None => (most_run_ahead(total), 1),
        };
        if self.parked.bytes() > most_bytes {
            self.free_oldest(entered, queue, most_bytes, most_frees);
        }
    }
}
