//! An arena's cap, which a device's default arena shares with its heap of graphs' temporaries.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::state::{ArenaInner, Mode};
use super::{Arena, Backend};
use crate::base::{Cap, Error, ErrorKind, MemoryStats, Mutex, Rank, Result};
use crate::context::{Cache, Entered, push_weak, wait_for_all};

/// One limit on the memory of one or more arenas.
#[derive(Debug)]
pub(super) struct SharedCap {
    books: Mutex<CapBooks>,
    /// A copy of the limit, so that a miss that maps nothing takes no second lock.
    limit: AtomicUsize,
}

#[derive(Debug)]
struct CapBooks {
    cap: Cap,
    arenas: Vec<Weak<ArenaInner>>,
}

/// One arena's part of what counts against its cap.
pub(super) struct Reserved {
    own: usize,
    peak: usize,
    cap: Arc<SharedCap>,
}

impl SharedCap {
    pub(super) fn new(limit: Option<usize>) -> Arc<Self> {
        let books = Mutex::new(Rank::Ledger, CapBooks { cap: Cap::new(limit), arenas: Vec::new() });
        Arc::new(Self { books, limit: limit.unwrap_or(usize::MAX).into() })
    }

    pub(super) fn join(&self, arena: &Arc<ArenaInner>) {
        push_weak(&mut self.books.lock().arenas, Arc::downgrade(arena));
    }

    /// `usize::MAX` if there is none.
    #[inline]
    pub(super) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    /// Fails with what the arenas hold, if that is more.
    fn set_limit(&self, bytes: usize) -> Result<(), usize> {
        let mut books = self.books.lock();
        let mut lowered = Cap::new(Some(bytes));
        if !lowered.charge(books.cap.used()) {
            return Err(books.cap.used());
        }
        books.cap = lowered;
        self.limit.store(bytes, Relaxed);
        Ok(())
    }

    fn arenas(&self) -> Vec<Arc<ArenaInner>> {
        self.books.lock().arenas.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Reserved {
    pub(super) fn new(cap: &Arc<SharedCap>) -> Self {
        Self { own: 0, peak: 0, cap: cap.clone() }
    }

    pub(super) fn limit(&self) -> Option<usize> {
        self.cap.books.lock().cap.limit()
    }

    pub(super) fn used(&self) -> usize {
        self.own
    }

    pub(super) fn peak(&self) -> usize {
        self.peak
    }

    /// Call once what was charged has been had, so that a failure leaves no mark.
    pub(super) fn note_peak(&mut self) {
        self.peak = self.peak.max(self.own);
    }

    pub(super) fn reset_peak(&mut self) {
        self.peak = self.own;
    }

    /// The figures that it knows.
    pub(super) fn stats(&self) -> MemoryStats {
        MemoryStats {
            reserved: self.own,
            peak_reserved: self.peak,
            cap: self.limit(),
            ..MemoryStats::default()
        }
    }

    /// What the other arenas under the cap hold. It is zero while there is no limit.
    pub(super) fn used_by_others(&self) -> usize {
        let cap = self.cap.books.lock().cap;
        cap.limit().map_or(0, |_| cap.used() - self.own)
    }

    /// Another arena may take some of this at any time.
    pub(super) fn room(&self) -> usize {
        self.cap.books.lock().cap.room()
    }

    /// Counts `bytes` if they fit, and says whether they did.
    #[must_use]
    pub(super) fn charge(&mut self, bytes: usize) -> bool {
        let fits = self.cap.books.lock().cap.charge(bytes);
        if fits {
            self.own += bytes;
        }
        fits
    }

    pub(super) fn refund(&mut self, bytes: usize) {
        self.cap.books.lock().cap.refund(bytes);
        self.own -= bytes;
    }
}

impl ArenaInner {
    /// Has the other arenas under the cap release about `bytes`, and says whether they released any.
    /// If they have nothing idle, it waits up to `patience` for work that still uses freed memory.
    pub(super) fn take_from_siblings(
        &self,
        entered: &Entered,
        bytes: u64,
        patience: Duration,
    ) -> Result<bool> {
        if self.lock().reserved.used_by_others() == 0 {
            return Ok(false);
        }
        let arenas = self.policy.cap.arenas();
        let live: usize = arenas.iter().map(|arena| arena.holding(entered).usage.live).sum();
        if bytes.saturating_add(live as u64) > self.policy.limit() {
            return Ok(false);
        }
        for sibling in arenas.iter().filter(|it| it.slot != self.slot) {
            if sibling.trim_up_to(entered, bytes)? > 0 {
                return Ok(true);
            }
            // A graph's freed temporaries stay its own, so only a shared arena is worth a wait.
            if sibling.mode == Mode::Shared {
                wait_for_all(entered, sibling.work_on_freed_memory(), patience);
                if sibling.trim_up_to(entered, bytes)? > 0 {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

impl Arena {
    pub(super) fn shared_cap(&self) -> &Arc<SharedCap> {
        match &self.backend {
            Backend::Heaps(arena) => &arena.policy.cap,
            Backend::PassThrough(resource) => &resource.cap,
        }
    }

    /// Sets, raises or lowers the cap. To get under it, idle memory is released, once the work that
    /// used it has finished.
    ///
    /// The cap of [`Device::arena`](crate::Device::arena) also covers the temporaries of graphs that
    /// have no cap or pool of their own. So it bounds all the buffers that name no resource.
    ///
    /// ```
    /// use cuda_core::MIB;
    /// # let stream = cuda_test_utils::stream();
    /// stream.device().arena()?.set_cap(64 * MIB)?;
    /// assert!(stream.alloc::<u8>(65 * MIB).is_err());
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// The cap stays as it was after either of these:
    /// - [`ErrorKind::InvalidArgument`]: `bytes` is less than one granule.
    /// - [`ErrorKind::InUse`]: buffers and graphs keep more than `bytes`.
    pub fn set_cap(&self, bytes: usize) -> Result<()> {
        let entered = &self.gpu().enter()?;
        let cap = self.shared_cap();
        let (granularity, max_wait) = match &self.backend {
            Backend::Heaps(arena) => (arena.policy.granularity, arena.policy.max_wait),
            Backend::PassThrough(_) => (1, Duration::MAX),
        };
        check_size("cap", bytes, granularity)?;
        let mut outcome = cap.set_limit(bytes);
        for patience in [Duration::ZERO, max_wait] {
            if outcome.is_err() {
                self.gpu().shared().finish_drops(entered);
                if !patience.is_zero() {
                    self.gpu().shared().await_drops(entered, patience);
                }
                for arena in cap.arenas() {
                    wait_for_all(entered, arena.work_on_freed_memory(), patience);
                    arena.trim(entered)?;
                }
                outcome = cap.set_limit(bytes);
            }
        }
        outcome.map_err(|held| {
            let problem = format!(
                "buffers and graphs keep {held} bytes of the arena, which is over a cap of {bytes}; \
                 drop some, or set the cap before allocating"
            );
            Error::of(ErrorKind::InUse, problem)
        })
    }
}

pub(super) fn check_size(option: &str, bytes: usize, granularity: u64) -> Result<()> {
    if (bytes as u64) < granularity {
        return Err(Error::invalid(format!(
            "an arena's {option} must be at least {granularity} bytes, not {bytes}"
        )));
    }
    Ok(())
}
