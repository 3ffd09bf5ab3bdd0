//! Limits that nest, over any resource.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::base::{Cap, MemoryKind, Rank, Result, Shortage, Usage};
use crate::context::{BiasedLock, DriverLink};
use crate::memory::{Allocation, FreeListener, MemoryResource};
use crate::runtime::Stream;

/// A cap on the bytes that are drawn from a resource. Clones share it.
///
/// [`Budget::child`] divides it among users who compete for it. [`Budget::reserve`] sets part of it
/// aside, so that a job is refused at its start rather than half way.
///
/// ```
/// use cuda_core::{Budget, MIB, MemoryResource};
///
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let server = Budget::new(device.clone(), 64 * MIB);
/// let query = server.reserve(48 * MIB)?;
/// assert!(server.alloc::<u8>(&stream, 32 * MIB).is_err());
/// let table = query.alloc::<u8>(&stream, 32 * MIB)?;
/// drop(query);
/// assert_eq!(server.used(), 32 * MIB);
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub struct Budget<R> {
    root: Arc<Root<R>>,
    account: Arc<BudgetAccount>,
    /// The reservations that this budget is, or lies inside.
    leases: Vec<Arc<ReservationEnd>>,
}

static_assertions::assert_impl_all!(Budget<super::Pool>: Send, Sync);

/// What a budget shares with all that are made from it.
struct Root<R> {
    resource: R,
    driver: DriverLink,
}

/// Locks are taken from child to parent, so a refused charge is never seen by another thread.
struct BudgetAccount {
    limit: usize,
    parent: Option<Arc<BudgetAccount>>,
    balance: BiasedLock<Balance>,
}

struct Balance {
    cap: Cap,
    funding: Funding,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Funding {
    /// The parent is charged for each allocation.
    AsUsed,
    /// The parent has been charged the whole limit.
    Prepaid,
}

/// Ends a reservation when its last handle goes. Buffers do not hold it.
struct ReservationEnd(Arc<BudgetAccount>);

/// A charge for an allocation that has yet to be made. Dropping it refunds that.
struct Charge<'a> {
    account: &'a BudgetAccount,
    bytes: usize,
}

impl<R> Budget<R> {
    /// Lets buffers from `resource` hold `cap` bytes together.
    pub fn new(resource: R, cap: usize) -> Self {
        let account = BudgetAccount::new(cap, None, Funding::AsUsed);
        Self {
            root: Arc::new(Root { resource, driver: DriverLink::default() }),
            account,
            leases: Vec::new(),
        }
    }

    /// A budget whose buffers count against `cap` and against this one. The caps of children
    /// may add up to more than their parent's.
    #[must_use]
    pub fn child(&self, cap: usize) -> Self {
        let account = BudgetAccount::new(cap, Some(self.account.clone()), Funding::AsUsed);
        Self { account, ..self.clone() }
    }

    /// Charges `bytes` now, and returns a budget that only its holder can spend them from. When its
    /// last clone or child is dropped, what its buffers do not hold comes back.
    ///
    /// It reserves a share of the budget, not memory: the resource may still run out.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`](crate::ErrorKind) if this budget or one above it lacks the room.
    pub fn reserve(&self, bytes: usize) -> Result<Self> {
        let charge = || self.account.charge(bytes);
        let charged = charge().or_else(|shortage| {
            let driver = self.root.driver.get().ok_or(shortage)?;
            driver.retry_after_drops(&driver.enter().map_err(|_| shortage)?, charge)
        });
        charged.map_err(Shortage::over_budget)?;
        let account = BudgetAccount::new(bytes, Some(self.account.clone()), Funding::Prepaid);
        let mut reservation = Self { account: account.clone(), ..self.clone() };
        reservation.leases.push(Arc::new(ReservationEnd(account)));
        Ok(reservation)
    }

    /// The most that it allows, in bytes.
    pub fn cap(&self) -> usize {
        self.account.limit
    }

    /// The bytes in buffers and reservations, its children's included.
    pub fn used(&self) -> usize {
        self.root.driver.settle();
        self.account.balance.lock().cap.used()
    }

    /// The largest request that this budget, and those above it, would allow now.
    pub fn available(&self) -> usize {
        self.root.driver.settle();
        self.account.available()
    }

    /// The resource underneath.
    pub fn inner(&self) -> &R {
        &self.root.resource
    }

    #[cold]
    fn charge_again(&self, stream: &Stream, bytes: usize) -> Result<()> {
        let gpu = stream.gpu();
        let entered = &gpu.enter()?;
        let charged = gpu.shared().retry_after_drops(entered, || self.account.charge(bytes));
        charged.map_err(|shortage| gpu.over_budget(entered, shortage))
    }
}

impl<R: MemoryResource> MemoryResource for Budget<R> {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        stream.driver().check_process()?;
        self.root.driver.set(stream.gpu().shared());
        self.account.charge(bytes.get()).or_else(|_| self.charge_again(stream, bytes.get()))?;
        let charge = Charge { account: &self.account, bytes: bytes.get() };
        let allocation = self.root.resource.allocate(stream, bytes)?;
        std::mem::forget(charge);
        Ok(allocation.with_listener(self.account.clone(), bytes.get()))
    }

    fn kind(&self) -> MemoryKind {
        self.root.resource.kind()
    }

    fn usage(&self) -> Result<Usage> {
        Ok(Usage { live: self.used(), cap: Some(self.cap()), ..Usage::default() })
    }

    fn trim(&self) -> Result<usize> {
        self.root.resource.trim()
    }
}

impl BudgetAccount {
    fn new(limit: usize, parent: Option<Arc<BudgetAccount>>, funding: Funding) -> Arc<Self> {
        let balance =
            BiasedLock::new(Rank::Budget, Balance { cap: Cap::new(Some(limit)), funding });
        Arc::new(Self { limit, parent, balance })
    }

    fn payer(&self, balance: &Balance) -> Option<&BudgetAccount> {
        self.parent.as_deref().filter(|_| balance.funding == Funding::AsUsed)
    }

    /// A refusal has the figures of the budget that made it.
    fn charge(&self, bytes: usize) -> Result<(), Shortage> {
        let mut balance = self.balance.lock();
        if !balance.cap.charge(bytes) {
            let usage =
                Usage { live: balance.cap.used(), cap: Some(self.limit), ..Usage::default() };
            return Err(Shortage::of_memory("a budget", bytes, usage));
        }
        let paid = self.payer(&balance).map_or(Ok(()), |parent| parent.charge(bytes));
        paid.inspect_err(|_| balance.cap.refund(bytes))
    }

    fn refund(&self, bytes: usize) {
        let mut balance = self.balance.lock();
        balance.cap.refund(bytes);
        if let Some(parent) = self.payer(&balance) {
            parent.refund(bytes);
        }
    }

    fn available(&self) -> usize {
        let balance = self.balance.lock();
        let above = self.payer(&balance).map_or(usize::MAX, BudgetAccount::available);
        above.min(balance.cap.room())
    }
}

impl Drop for ReservationEnd {
    fn drop(&mut self) {
        let mut balance = self.0.balance.lock();
        balance.funding = Funding::AsUsed;
        if let Some(parent) = self.0.payer(&balance) {
            parent.refund(balance.cap.room());
        }
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.account.refund(self.bytes);
    }
}

impl FreeListener for BudgetAccount {
    fn on_free(self: Arc<Self>, bytes: usize) {
        self.refund(bytes);
    }

    fn on_truncation(&self, bytes: usize) {
        self.refund(bytes);
    }
}

impl<R> Clone for Budget<R> {
    fn clone(&self) -> Self {
        let Self { root, account, leases } = self;
        Self { root: root.clone(), account: account.clone(), leases: leases.clone() }
    }
}

impl<R> fmt::Debug for Budget<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Budget({} of {} bytes)", self.used(), self.cap())
    }
}
