//! An arena's cap, which it may share with graphs' temporaries and with weights.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::claim::Claim;
use super::state::{ArenaInner, Mode};
use super::{Arena, Backend};
use crate::base::{Cap, Error, ErrorKind, MemoryStats, Mutex, Rank, Result, Usage};
use crate::context::{Cache, Entered, push_weak, wait_for_all};

/// One limit on the memory of one or more arenas.
#[derive(Debug)]
pub(super) struct SharedCap {
    books: Mutex<CapBooks>,
    /// What claims leave of the limit. It is a copy, so that a miss that maps nothing takes no second lock.
    limit: AtomicUsize,
}

#[derive(Debug)]
struct CapBooks {
    cap: Cap,
    arenas: Vec<Weak<ArenaInner>>,
    /// The bytes of all claims, and of those among them that wait for room and are not yet charged.
    claimed: usize,
    asked: usize,
}

impl CapBooks {
    fn limit_for_arenas(&self) -> usize {
        self.cap.limit().map_or(usize::MAX, |limit| limit.saturating_sub(self.claimed))
    }

    fn room_for_arenas(&self) -> usize {
        self.cap.room().saturating_sub(self.asked)
    }
}

/// One arena's part of what counts against its cap.
pub(super) struct Reserved {
    own: usize,
    peak: usize,
    cap: Arc<SharedCap>,
}

impl SharedCap {
    pub(super) fn new(limit: Option<usize>) -> Arc<Self> {
        let books = CapBooks { cap: Cap::new(limit), arenas: Vec::new(), claimed: 0, asked: 0 };
        let books = Mutex::new(Rank::Ledger, books);
        Arc::new(Self { books, limit: limit.unwrap_or(usize::MAX).into() })
    }

    pub(super) fn join(&self, arena: &Arc<ArenaInner>) {
        push_weak(&mut self.books.lock().arenas, Arc::downgrade(arena));
    }

    /// What the arenas may hold, or `usize::MAX` if there is no cap.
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
        self.limit.store(books.limit_for_arenas(), Relaxed);
        Ok(())
    }

    pub(super) fn arenas(&self) -> Vec<Arc<ArenaInner>> {
        self.books.lock().arenas.iter().filter_map(Weak::upgrade).collect()
    }

    /// The bytes that its arenas could not release even with every stream idle.
    fn live(&self, entered: &Entered) -> usize {
        self.arenas().iter().map(|arena| arena.holding(entered).usage.live).sum()
    }

    /// Call before refusing `what`, which has waited for freed memory, and needs the arenas to get down
    /// to `most` bytes. Fails if it is a flag that keeps them from that.
    pub(super) fn check_not_held(&self, entered: &Entered, most: usize, what: &str) -> Result<()> {
        if self.live(entered) > most {
            return Ok(());
        }
        let mut work = self.arenas().into_iter().flat_map(|arena| arena.work_on_freed_memory());
        work.try_for_each(|work| work.check_not_stuck(entered, what))
    }
}

/// The steps of a [`Claim`].
impl SharedCap {
    /// Keeps the arenas from growing into `bytes`, unless other claims leave less than that.
    pub(super) fn ask(&self, bytes: usize) -> bool {
        let mut books = self.books.lock();
        let fits = bytes <= books.limit_for_arenas() && books.claimed.checked_add(bytes).is_some();
        if fits {
            books.claimed += bytes;
            books.asked += bytes;
            self.limit.store(books.limit_for_arenas(), Relaxed);
        }
        fits
    }

    /// Charges what was asked for, or fails with what the cap lacks for it.
    pub(super) fn grant(&self, bytes: usize) -> Result<(), usize> {
        let mut books = self.books.lock();
        if !books.cap.charge(bytes) {
            return Err(bytes - books.cap.room());
        }
        books.asked -= bytes;
        Ok(())
    }

    pub(super) fn end_claim(&self, bytes: usize, is_granted: bool) {
        let mut books = self.books.lock();
        if is_granted {
            books.cap.refund(bytes);
        } else {
            books.asked -= bytes;
        }
        books.claimed -= bytes;
        self.limit.store(books.limit_for_arenas(), Relaxed);
    }

    pub(super) fn usage_of_claims(&self) -> Usage {
        let books = self.books.lock();
        Usage { live: books.claimed, cap: books.cap.limit(), ..Usage::default() }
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

    /// What claims and the other arenas under the cap hold. It is zero while there is no limit.
    pub(super) fn used_by_others(&self) -> usize {
        let books = self.cap.books.lock();
        books.cap.limit().map_or(0, |_| books.cap.used() - self.own + books.asked)
    }

    /// Another arena may take some of this at any time.
    pub(super) fn room(&self) -> usize {
        self.cap.books.lock().room_for_arenas()
    }

    /// Counts `bytes` if they fit, and says whether they did.
    #[must_use]
    pub(super) fn charge(&mut self, bytes: usize) -> bool {
        let mut books = self.cap.books.lock();
        let fits = bytes <= books.room_for_arenas() && books.cap.charge(bytes);
        if fits {
            self.own += bytes;
        }
        fits
    }

    /// Counts what has been claimed of its cap as its own.
    pub(super) fn adopt(&mut self, claim: Claim) {
        let bytes = claim.into_bytes();
        let mut books = self.cap.books.lock();
        books.claimed -= bytes;
        self.cap.limit.store(books.limit_for_arenas(), Relaxed);
        self.own += bytes;
    }

    pub(super) fn refund(&mut self, bytes: usize) {
        self.cap.books.lock().cap.refund(bytes);
        self.own -= bytes;
    }
}

/// An arena may go with chunks still mapped, and the cap outlives it.
impl Drop for Reserved {
    fn drop(&mut self) {
        if self.own > 0 {
            self.refund(self.own);
        }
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
        if bytes.saturating_add(self.policy.cap.live(entered) as u64) > self.policy.limit() {
            return Ok(false);
        }
        for sibling in self.policy.cap.arenas().iter().filter(|it| it.slot != self.slot) {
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
    /// have no cap of their own or of their pool's, and `safetensors::Weights` that name no other arena.
    /// So it bounds all the buffers that name no resource.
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
    /// - [`ErrorKind::InUse`]: buffers, graphs and weights keep more than `bytes`, or a flag holds the
    ///   work that uses freed memory.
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
        if let (Err(_), Some(most)) = (outcome, bytes.checked_sub(cap.usage_of_claims().live)) {
            cap.check_not_held(entered, most, "lowering the cap")?;
        }
        outcome.map_err(|held| {
            let problem = format!(
                "buffers, graphs and weights keep {held} bytes, which is over a cap of {bytes}; \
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
