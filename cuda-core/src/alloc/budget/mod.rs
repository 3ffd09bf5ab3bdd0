//! Limits that nest, over any resource.

mod account;
mod family;
mod request;
mod reservation;
mod waiters;

use std::fmt;
use std::num::NonZeroUsize;
use std::panic::Location;
use std::sync::Arc;

pub(crate) use account::{AccountId, BudgetAccount};
use account::{Charge, Funding};
use bytemuck::Pod;
use family::Family;
use request::Request;
use reservation::ReservationEnd;
pub(crate) use waiters::{Held, Hold};

use crate::base::{Error, ErrorKind, KIB, MemoryKind, Result, Usage};
use crate::ext::record::{self, observe};
use crate::memory::{Allocation, Buffer, MemoryResource, byte_size};
use crate::runtime::Stream;
use crate::spill::{Evictor, Scope, SpillStore, Urgency};

/// The least that is spilled for a request that the resource refuses. Each refusal doubles the total.
const FIRST_EVICTION: usize = 256 * KIB;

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
/// A wait fails at once if the request is over a cap. It fails with
/// [`OutOfMemoryCause::Deadlock`](crate::OutOfMemoryCause::Deadlock) if the memory is with holders
/// that are themselves waiting. A holder is a reservation, which waits when it grows or is full, or a
/// stream, which holds the spillable buffers that were got for it.
pub struct Budget<R> {
    root: Arc<Root<R>>,
    account: Arc<BudgetAccount>,
    /// The reservations that this budget is, or lies inside.
    leases: Vec<Arc<ReservationEnd>>,
}

static_assertions::assert_impl_all!(Budget<super::Pool>: Send, Sync);

/// What the handles of a family share. Buffers do not hold it.
struct Root<R> {
    resource: R,
    store: Option<SpillStore>,
}

impl<R> Budget<R> {
    /// Lets buffers from `resource` hold `cap` bytes together.
    pub fn new(resource: R, cap: usize) -> Self {
        Self::with_store(resource, cap, None)
    }

    pub(crate) fn with_store(resource: R, cap: usize, store: Option<SpillStore>) -> Self {
        let account = BudgetAccount::root(cap, Family::new());
        Self { root: Arc::new(Root { resource, store }), account, leases: Vec::new() }
    }

    /// A budget whose buffers count against `cap` and against this one. The caps of children
    /// may add up to more than their parent's.
    #[must_use]
    pub fn child(&self, cap: usize) -> Self {
        Self { account: self.account.child(cap, Funding::AsUsed), ..self.clone() }
    }

    /// Names the budget and its clones, in [the memory report](crate::Device::memory_report), and in
    /// the errors of it and of the unlabelled budgets inside it.
    #[must_use]
    pub fn label(self, label: impl Into<Arc<str>>) -> Self {
        self.account.set_label(label.into());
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

    pub(crate) fn account(&self) -> &Arc<BudgetAccount> {
        &self.account
    }

    pub(crate) fn store(&self) -> Option<&SpillStore> {
        self.root.store.as_ref()
    }

    fn request<'a>(&'a self, bytes: usize, stream: Option<&'a Stream>) -> Request<'a> {
        Request { account: &self.account, store: self.store(), bytes, stream, growing: None }
    }
}

impl<R: MemoryResource> Budget<R> {
    /// Like [`MemoryResource::alloc`], and [waits](#waiting) until the budgets have room.
    ///
    /// The resource is then asked as usual. An arena at its cap blocks until queued work has finished
    /// with the memory that was freed.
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
        let outcome = self.root.resource.allocate(stream, bytes);
        let allocation = self.retry_by_spilling(outcome, stream, bytes, Urgency::Needed).await?;
        Ok(self.spend(charge, allocation))
    }

    /// Memory that nobody needs yet, if it can be had with no wait, and out of nobody's turn.
    pub(crate) fn allocate_ahead(
        &self,
        stream: &Stream,
        bytes: NonZeroUsize,
    ) -> Option<Allocation> {
        self.attach(stream).ok()?;
        let charge = self.request(bytes.get(), None).ahead()?;
        let outcome = self.root.resource.allocate(stream, bytes);
        let retried = self.retry_by_spilling(outcome, stream, bytes, Urgency::Ahead);
        Some(self.spend(charge, pollster::block_on(retried).ok()?))
    }

    #[inline]
    fn attach(&self, stream: &Stream) -> Result<()> {
        stream.driver().check_process()?;
        self.account.family().attach(stream.gpu(), || self.kind());
        Ok(())
    }

    #[inline]
    fn spend(&self, charge: Charge<'_>, allocation: Allocation) -> Allocation {
        allocation.with_listener(self.account.clone(), charge.keep())
    }

    /// A resource may refuse what the budgets allow, as its memory is fragmented or has other users.
    /// Any spillable buffer may then help.
    async fn retry_by_spilling(
        &self,
        mut outcome: Result<Allocation>,
        stream: &Stream,
        bytes: NonZeroUsize,
        urgency: Urgency,
    ) -> Result<Allocation> {
        let store = self.store().filter(|_| self.kind() == MemoryKind::Device);
        let mut evictor = Evictor::new(store, urgency);
        let least = bytes.get().max(FIRST_EVICTION);
        while outcome.as_ref().is_err_and(|error| spilling_could_mend(error, bytes))
            && evictor.make_room(Scope::Device, least.max(evictor.freed)).await?
        {
            outcome = self.root.resource.allocate(stream, bytes);
        }
        outcome
    }

    #[cold]
    #[inline(never)]
    fn charge_slowly<'a>(&'a self, stream: &'a Stream, bytes: usize) -> Result<Charge<'a>> {
        self.request(bytes, Some(stream)).now()
    }

    #[cold]
    #[inline(never)]
    fn allocate_again(
        &self,
        error: Error,
        stream: &Stream,
        bytes: NonZeroUsize,
    ) -> Result<Allocation> {
        pollster::block_on(self.retry_by_spilling(Err(error), stream, bytes, Urgency::Needed))
    }
}

fn spilling_could_mend(error: &Error, bytes: NonZeroUsize) -> bool {
    let limit = error.out_of_memory().and_then(|report| {
        report.usage.cap.into_iter().chain(report.device.map(|device| device.total)).min()
    });
    error.kind() == ErrorKind::OutOfMemory && limit.is_none_or(|limit| bytes.get() <= limit)
}

impl<R: MemoryResource> MemoryResource for Budget<R> {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        self.attach(stream)?;
        let charge = match self.account.charge(bytes.get()) {
            Ok(charge) => charge,
            Err(_) => self.charge_slowly(stream, bytes.get())?,
        };
        match self.root.resource.allocate(stream, bytes) {
            Ok(allocation) => Ok(self.spend(charge, allocation)),
            Err(error) => Ok(self.spend(charge, self.allocate_again(error, stream, bytes)?)),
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
        let Self { root, account, leases } = self;
        Self { root: root.clone(), account: account.clone(), leases: leases.clone() }
    }
}

impl<R> fmt::Debug for Budget<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Budget({} of {} bytes)", self.used(), self.cap())
    }
}
