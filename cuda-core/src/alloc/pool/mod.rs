//! The driver's stream-ordered pools, with exact caps and a safe teardown.

mod access;
mod books;
mod builder;
mod current;
mod parking;
mod state;
mod teardown;

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use builder::{CapDecided, CapUndecided, PoolBuilder};
use cuda_driver::{Access, DeviceId, HandleTypes, MemoryPool, PoolCounter, ReusePolicy};
pub use current::CurrentPool;
pub(crate) use state::PoolState;

use crate::base::{MemoryKind, MemoryStats, Result, Usage, close};
use crate::context::{DeviceState, Drops, Label, SparesOpen};
use crate::memory::{Allocation, MemoryResource};
use crate::runtime::{Device, Stream};

/// One of the driver's stream-ordered pools, of device, pinned or managed memory.
///
/// Clones are cheap, and equal. Buffers keep their pool alive. Dropping its last owner waits for
/// the streams on which its memory was freed, since destroying it earlier can crash the driver.
///
/// The driver may use the pool during any thread's wait for the GPU, and before any callback. While
/// those are pending, the drop trims the pool, and its address space is released after them.
/// **Another library's waits cannot be seen**: if one may overlap the drop, make it inside
/// [`Driver::keeping_pools`](crate::Driver::keeping_pools).
///
/// ```
/// use cuda_core::{MIB, MemoryResource, Pool};
///
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let pool = Pool::builder(&device).cap(16 * MIB).build()?;
/// let scratch = pool.alloc::<u8>(&stream, 4096)?;
/// assert_eq!(pool.stats()?.live, 4096);
/// assert!(pool.alloc::<u8>(&stream, 16 * MIB).is_err());
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    /// `None` in a handle that was made from a buffer.
    _handles: Option<Arc<SparesOpen<PoolState>>>,
    state: Arc<PoolState>,
}

static_assertions::assert_impl_all!(Pool: Send, Sync);

impl Pool {
    /// Starts a pool of `device`'s memory. It builds after [`PoolBuilder::cap`] or
    /// [`PoolBuilder::uncapped`].
    pub fn builder(device: &Device) -> PoolBuilder<CapUndecided> {
        PoolBuilder::new(device)
    }

    /// The driver's default pool, which every library in the process shares.
    ///
    /// **The first lookup reserves twice the device's memory in address space, for as long as the
    /// process lives.** The pool has no cap, and its settings are left as they are.
    ///
    /// # Errors
    /// If address space is short, the context is drained once, which releases pools whose teardown
    /// is pending. If it is still short, the error says who holds it.
    pub fn driver_default(device: &Device) -> Result<Self> {
        PoolState::driver_default(device).map(|state| Self::new(state, None))
    }

    fn new(state: PoolState, label: Label) -> Self {
        let state = Arc::new(state);
        state.gpu().add_cache(&state, label);
        Self { _handles: Some(Arc::new(SparesOpen::new(&state))), state }
    }

    /// The most bytes that its buffers may hold together.
    pub fn cap(&self) -> Option<usize> {
        self.state.cap()
    }

    /// The ways in which it may be shared with other processes.
    pub fn handle_types(&self) -> HandleTypes {
        self.state.handle_types()
    }

    /// The pool's figures.
    pub fn stats(&self) -> Result<MemoryStats> {
        self.state.stats(&self.gpu().enter()?)
    }

    /// Brings both high-water marks down to the present figures.
    pub fn reset_peaks(&self) -> Result<()> {
        self.gpu().shared().settle(Drops::Quick);
        self.raw().reset_counter(PoolCounter::ReservedPeak)?;
        self.state.books.with(|books| books.reset_peak());
        Ok(())
    }

    /// Returns idle memory to the system until about `keep` bytes are reserved, and says how many
    /// bytes that was. Memory freed on a stream that is still busy stays.
    pub fn trim_to(&self, keep: usize) -> Result<usize> {
        self.gpu().shared().run_deferred();
        self.state.trim_to(&self.gpu().enter()?, keep)
    }

    /// How many bytes the pool keeps when a stream is synchronised.
    pub fn release_threshold(&self) -> Result<usize> {
        Ok(usize::try_from(self.raw().release_threshold()?).unwrap_or(usize::MAX))
    }

    /// Sets [`Pool::release_threshold`].
    pub fn set_release_threshold(&self, bytes: usize) -> Result<()> {
        self.raw().set_release_threshold(bytes as u64)?;
        self.state.keeps_memory.store(bytes == usize::MAX, Ordering::Relaxed);
        Ok(())
    }

    /// Whether the pool may give one stream another's memory in this way. At first it may in all.
    pub fn reuses(&self, policy: ReusePolicy) -> Result<bool> {
        Ok(self.raw().reuses(policy)?)
    }

    /// Turns `policy` on.
    pub fn allow_reuse(&self, policy: ReusePolicy) -> Result<()> {
        Ok(self.raw().set_reuse(policy, true)?)
    }

    /// Turns `policy` off.
    pub fn forbid_reuse(&self, policy: ReusePolicy) -> Result<()> {
        Ok(self.raw().set_reuse(policy, false)?)
    }

    /// What `device` may do with the pool's memory.
    pub fn access(&self, device: &Device) -> Result<Access> {
        self.state.access(device.gpu())
    }

    /// Sets what another device may do with the pool's memory, allocated or yet to be. With
    /// [`Access::ReadWrite`], its streams may allocate from the pool too.
    ///
    /// Taking access away waits for the peer's work, and its graphs that need the access then refuse
    /// to replay.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`](crate::ErrorKind::NotSupported) if `peer` cannot reach this
    /// device, and for read-only access to a pinned pool.
    pub fn set_access(&self, peer: &Device, access: Access) -> Result<()> {
        self.state.set_access(peer.gpu(), access)
    }

    /// Gives [`Access::ReadWrite`] to every other device that can have it, and returns those.
    pub fn grant_peers(&self) -> Result<Vec<DeviceId>> {
        self.state.grant_peers()
    }

    /// The raw pool, valid while `self` is. Memory that is allocated through it does not count
    /// against [`Pool::cap`], and must be freed before the pool's last owner is dropped.
    pub fn as_raw(&self) -> cuda_driver::sys::CUmemoryPool {
        self.state.lend().as_raw()
    }

    /// Drops this handle. If no clone or buffer is left, returns the error that dropping sends to
    /// the hook.
    pub fn close(self) -> Result<()> {
        close(self.gpu().driver().clone(), self)
    }

    pub(crate) fn raw(&self) -> &MemoryPool {
        self.state.raw()
    }

    /// The pool that `allocation` came from, if any.
    #[cfg(target_os = "linux")]
    pub(crate) fn of(allocation: &Allocation) -> Option<Self> {
        Some(Self { _handles: None, state: allocation.owner()?.into_pool()? })
    }

    /// The driver refuses to export a buffer until its pool has been exported once.
    #[cfg(target_os = "linux")]
    pub(crate) fn prepare_to_export_buffers(&self) -> Result<()> {
        if !self.state.exported.load(Ordering::Acquire) {
            drop(self.raw().export()?);
            self.state.exported.store(true, Ordering::Release);
        }
        Ok(())
    }

    pub(crate) fn gpu(&self) -> &DeviceState {
        self.state.gpu()
    }
}

impl MemoryResource for Pool {
    #[inline(always)]
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        let allocation = self.state.allocate(stream.for_allocation()?, bytes.get())?;
        if self.kind() == MemoryKind::Managed {
            allocation.resource().set_discarded(self.state.discarded.load(Ordering::Acquire));
        }
        Ok(allocation)
    }

    #[inline]
    fn kind(&self) -> MemoryKind {
        self.state.kind()
    }

    fn usage(&self) -> Result<Usage> {
        let entered = &self.gpu().enter()?;
        self.state.stats(entered).map(|stats| self.state.usage(entered, stats.live))
    }

    fn trim(&self) -> Result<usize> {
        self.trim_to(0)
    }
}

impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }
}

impl Eq for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("kind", &self.kind()).field("cap", &self.cap()).finish()
    }
}
