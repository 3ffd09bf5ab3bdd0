//! Limits that nest, over any resource.

mod account;
mod draw;
mod family;
mod holding;
mod request;
mod reservation;
mod stack;
mod survey;
mod taker;
mod waiters;
mod watch;

use std::fmt;
use std::future::poll_fn;
use std::num::NonZeroUsize;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use account::{AccountId, BudgetAccount};
use account::{Charge, Funding};
use bytemuck::Pod;
use draw::Draw;
use family::Family;
pub(crate) use holding::Holding;
use request::Request;
use reservation::ReservationEnd;
pub(crate) use taker::Taker;
pub(crate) use waiters::{Held, Hold};
use watch::Timeouts;

use crate::base::{Error, MemoryKind, Result, Usage};
use crate::context::TimeSlice;
use crate::ext::record::{self, observe};
use crate::memory::{Allocation, Buffer, MemoryResource, byte_size};
use crate::runtime::Stream;
use crate::spill::{Evictor, SpillStore, Urgency};

/// A cap on the bytes that are drawn from a resource. Clones share it.
///
/// [`Budget::child`] divides it among users who compete for it. [`Budget::reserve`] sets part of it
/// aside for a job. A budget from [`SpillStore::budget`] makes room by spilling.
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
///
/// # Waiting
///
/// The `_async` methods, and [`Spillable::get`](crate::Spillable::get), wait for room, on any executor.
/// They are served in the order that they came, after those whose task is known to hold memory.
/// Dropping one gives up its turn and loses nothing. The other methods neither wait nor queue.
///
/// A wait fails at once if the request is over a cap. If the memory is with tasks that are themselves
/// waiting, one of them fails with [`OutOfMemoryCause::Deadlock`](crate::OutOfMemoryCause::Deadlock):
/// at once where that is certain, or else after [`Budget::deadlock_timeout`]. Memory that nobody uses
/// or frees is waited for until [`Budget::stall_timeout`].
pub struct Budget<R> {
    root: Arc<Root<R>>,
    account: Arc<BudgetAccount>,
    /// The reservations that this budget is, or lies inside.
    leases: Vec<Arc<ReservationEnd>>,
    timeouts: Timeouts,
    _open: Arc<OpenAccount>,
}

static_assertions::assert_impl_all!(Budget<super::Pool>: Send, Sync);

/// What the handles of a family share. Buffers do not hold it.
struct Root<R> {
    resource: R,
    store: Option<SpillStore>,
}

/// Lasts for as long as anyone can allocate from the account.
struct OpenAccount(Arc<BudgetAccount>);

impl Drop for OpenAccount {
    fn drop(&mut self) {
        if !self.0.family().driver.is_forked() {
            self.0.forget_holdings();
        }
    }
}

impl<R> Budget<R> {
    /// Lets buffers from `resource` hold `cap` bytes together.
    pub fn new(resource: R, cap: usize) -> Self {
        Self::with_store(resource, cap, None)
    }

    pub(crate) fn with_store(resource: R, cap: usize, store: Option<SpillStore>) -> Self {
        let account = BudgetAccount::root(cap, Family::new());
        Self {
            root: Arc::new(Root { resource, store }),
            _open: Arc::new(OpenAccount(account.clone())),
            account,
            leases: Vec::new(),
            timeouts: Timeouts::DEFAULT,
        }
    }

    fn with_account(&self, account: Arc<BudgetAccount>) -> Self {
        Self { _open: Arc::new(OpenAccount(account.clone())), account, ..self.clone() }
    }

    /// A budget whose buffers count against `cap` and against this one. The caps of children
    /// may add up to more than their parent's.
    #[must_use]
    pub fn child(&self, cap: usize) -> Self {
        self.with_account(self.account.child(cap, Funding::AsUsed))
    }

    /// Names the budget and its clones, in [the memory report](crate::Device::memory_report), and in
    /// the errors of it and of the unlabelled budgets inside it.
    #[must_use]
    pub fn label(self, label: impl Into<Arc<str>>) -> Self {
        self.account.set_label(label.into());
        self
    }

    /// How long a [wait](#waiting) lasts if the memory was taken by tasks that are now waiting, and
    /// nothing in the budget is taken, freed or used on the device. They may have handed it on, so raise
    /// this if a consumer can be idle for longer. The default is 5 s, and [`Duration::MAX`] is for ever.
    ///
    /// It holds for the requests of this handle, and of the clones, children and reservations made from it.
    #[must_use]
    pub fn deadlock_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.deadlock = timeout;
        self
    }

    /// Like [`Budget::deadlock_timeout`], for memory that is neither used on the device nor freed, whoever
    /// took it. The cause is then [`Stalled`](crate::OutOfMemoryCause::Stalled). The default is 5 minutes.
    #[must_use]
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.stall = timeout;
        self
    }

    /// The most that it allows, in bytes.
    pub fn cap(&self) -> usize {
        self.account.figures().limit()
    }

    /// The bytes in buffers and reservations, its children's included.
    pub fn used(&self) -> usize {
        self.account.family().driver.settle();
        self.account.figures().used()
    }

    /// The largest request that this budget, and those above it, would allow now without spilling.
    pub fn available(&self) -> usize {
        self.account.family().driver.settle();
        self.account.available()
    }

    /// The resource underneath.
    pub fn inner(&self) -> &R {
        &self.root.resource
    }

    /// The same budget, for memory that comes from `resource`.
    pub(crate) fn over<Q>(&self, resource: Q) -> Budget<Q> {
        let root = Arc::new(Root { resource, store: self.root.store.clone() });
        let Self { account, leases, timeouts, _open, .. } = self.clone();
        Budget { root, account, leases, timeouts, _open }
    }

    pub(crate) fn account(&self) -> &Arc<BudgetAccount> {
        &self.account
    }

    pub(crate) fn store(&self) -> Option<&SpillStore> {
        self.root.store.as_ref()
    }

    fn request<'a>(&'a self, bytes: usize, stream: Option<&'a Stream>) -> Request<'a> {
        let Self { account, timeouts, .. } = self;
        Request { account, store: self.store(), bytes, stream, growing: None, timeouts: *timeouts }
    }
}

impl<R: MemoryResource> Budget<R> {
    /// Like [`MemoryResource::alloc`], and [waits](#waiting) until the budgets have room.
    ///
    /// If the resource then has to wait for queued work to finish with freed memory, as an arena does at
    /// its cap, that is awaited too.
    #[track_caller]
    pub fn alloc_async<'a, T: Pod>(
        &'a self,
        stream: &'a Stream,
        len: usize,
    ) -> impl Future<Output = Result<Buffer<T>>> + 'a {
        let caller = Location::caller();
        async move {
            let stream = stream.for_allocation()?;
            let Some(bytes) = NonZeroUsize::new(byte_size::<T>(len)?) else {
                return self.alloc(stream, len);
            };
            let outcome = self.allocate_in_turn(stream, stream, bytes).await;
            let request = record::Request { stream, bytes, kind: self.kind(), caller };
            Buffer::from_allocation(observe(request, outcome)?, len)
        }
    }

    /// Memory on `stream`, for the task that uses `holder`.
    pub(crate) async fn allocate_in_turn(
        &self,
        stream: &Stream,
        holder: &Stream,
        bytes: NonZeroUsize,
    ) -> Result<Allocation> {
        self.attach(stream)?;
        let charge = self.request(bytes.get(), Some(holder)).in_turn().await?;
        let (mut draw, mut slice) =
            (self.draw(stream, bytes, Urgency::Needed), TimeSlice::default());
        let allocation = poll_fn(|context| slice.poll(context, |it| draw.poll(it))).await?;
        let taker = Taker::of_task(Some(holder)).await;
        Ok(spend(charge, self.account.holding_of(taker, Some(holder)), allocation))
    }

    /// Memory that nobody needs yet, if it can be had with no wait, and out of nobody's turn.
    pub(crate) fn allocate_ahead(
        &self,
        stream: &Stream,
        bytes: NonZeroUsize,
    ) -> Option<Allocation> {
        self.attach(stream).ok()?;
        let charge = self.request(bytes.get(), None).ahead()?;
        let drawn = TimeSlice::default().run(|| self.draw(stream, bytes, Urgency::Ahead).wait());
        Some(spend(charge, self.account.holding_of(Taker::of_call(None), None), drawn.ok()?))
    }

    #[inline]
    fn attach(&self, stream: &Stream) -> Result<()> {
        stream.driver().check_process()?;
        self.account.family().attach(stream.gpu(), || self.kind());
        Ok(())
    }

    fn draw<'a>(
        &'a self,
        stream: &'a Stream,
        bytes: NonZeroUsize,
        urgency: Urgency,
    ) -> Draw<'a, R> {
        let store = self.store().filter(|_| self.kind() == MemoryKind::Device);
        let evictor = Evictor::new(store, urgency);
        Draw { resource: &self.root.resource, stream, bytes, evictor, refusal: None }
    }

    #[cold]
    #[inline(never)]
    fn charge_slowly<'a>(
        &'a self,
        charge: Option<Charge<'a>>,
        stream: &'a Stream,
        bytes: usize,
    ) -> Result<(Charge<'a>, Arc<Holding>)> {
        let charge = charge.map_or_else(|| self.request(bytes, Some(stream)).now(), Ok)?;
        Ok((charge, self.account.holding_of(Taker::of_call(Some(stream)), Some(stream))))
    }

    #[cold]
    #[inline(never)]
    fn allocate_again(
        &self,
        error: Error,
        stream: &Stream,
        bytes: NonZeroUsize,
    ) -> Result<Allocation> {
        Draw { refusal: Some(error), ..self.draw(stream, bytes, Urgency::Needed) }.wait()
    }
}

#[inline(always)]
fn spend(charge: Charge<'_>, holding: Arc<Holding>, allocation: Allocation) -> Allocation {
    let bytes = charge.keep();
    holding.note_taken(bytes);
    allocation.with_listener(holding, bytes)
}

impl<R: MemoryResource> MemoryResource for Budget<R> {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        self.attach(stream)?;
        let (charge, holding) =
            match self.account.charge_for(Taker::of_call(Some(stream)), bytes.get()) {
                (Some(charge), Some(holding)) => (charge, holding),
                (charge, _) => self.charge_slowly(charge, stream, bytes.get())?,
            };
        match self.root.resource.allocate(stream, bytes) {
            Ok(allocation) => Ok(spend(charge, holding, allocation)),
            Err(error) => Ok(spend(charge, holding, self.allocate_again(error, stream, bytes)?)),
        }
    }

    fn kind(&self) -> MemoryKind {
        self.root.resource.kind()
    }

    fn usage(&self) -> Result<Usage> {
        self.account.family().driver.settle();
        Ok(self.account.figures().usage())
    }

    fn trim(&self) -> Result<usize> {
        self.root.resource.trim()
    }
}

impl<R> Clone for Budget<R> {
    fn clone(&self) -> Self {
        Self {
            root: self.root.clone(),
            account: self.account.clone(),
            leases: self.leases.clone(),
            timeouts: self.timeouts,
            _open: self._open.clone(),
        }
    }
}

impl<R> fmt::Debug for Budget<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Budget({} of {} bytes)", self.used(), self.cap())
    }
}
