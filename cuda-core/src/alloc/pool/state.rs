//! What a pool's handles and buffers share.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cuda_driver::{Access, DevicePtr, HandleTypes, Location, MemoryPool, PoolCounter};

use super::books::{Books, StreamWithPendingFrees};
use super::builder::{Options, Plan};
use super::teardown::DroppedPool;
use crate::base::{MemoryHolder, MemoryKind, Mutex, Rank, Result, Shortage, Usage};
use crate::context::{
    Cache, Gpu, HostClaim, KeepsSpares, LARGE_ON_HOST, LedgerEntry, SpareLock, pool_addresses,
};
use crate::memory::{Allocation, Devices, Extent, FreeWhen, Freed, Owner, Readiness};
use crate::runtime::{Device, Stream};

const DEFAULT_POOL: &str = "the driver's default pool";

pub(super) struct PoolState {
    /// Taken by the drop.
    raw: Option<MemoryPool>,
    pub(super) books: SpareLock<Books>,
    options: Options,
    name: &'static str,
    /// Other devices that have been given access.
    pub(super) peers: Mutex<Vec<Location>>,
    /// Whether other code may have allocated from the raw pool.
    lent: AtomicBool,
    /// Whether any of its managed pages have been discarded. A later buffer may get those.
    pub(super) discarded: AtomicBool,
    /// Whether the driver is ready to export the pool's buffers.
    #[cfg(target_os = "linux")]
    pub(super) exported: AtomicBool,
    /// Whether it only stands in for the current pool, for a moment.
    pub(super) is_stand_in: bool,
    /// Its address space. The driver's default pool has none to give back, and is never destroyed.
    entry: Option<LedgerEntry>,
    gpu: Gpu,
    /// Keeps the device's ledger the same one while the pool exists.
    device: Option<Device>,
}

impl PoolState {
    pub(super) fn create(gpu: &Gpu, options: Options) -> Result<Self> {
        let Plan { properties, addresses } = options.plan(gpu)?;
        let name = options.name();
        gpu.note_pool();
        gpu.shared().run_deferred();
        let raw = gpu.reserve_addresses(name, addresses, || {
            MemoryPool::create(gpu.context(), &properties)
        })?;
        raw.set_release_threshold(options.release_threshold as u64)?;
        if options.kind == MemoryKind::Pinned {
            raw.set_access(gpu.location(), Access::ReadWrite)?;
        }
        Ok(Self::new(gpu, raw, options, name, Some(gpu.ledger().enter(name, addresses))))
    }

    pub(super) fn driver_default(device: &Device) -> Result<Self> {
        let gpu = device.gpu();
        let addresses = pool_addresses(gpu.context().device().total_memory()?);
        let raw =
            gpu.reserve_addresses(DEFAULT_POOL, addresses, || gpu.context().default_pool())?;
        gpu.ledger().enter_for_good(DEFAULT_POOL, addresses);
        let state = Self::new(gpu, raw, Options::device(None), DEFAULT_POOL, None);
        Ok(state.keeping_open(device.clone()))
    }

    fn new(
        gpu: &Gpu,
        raw: MemoryPool,
        options: Options,
        name: &'static str,
        entry: Option<LedgerEntry>,
    ) -> Self {
        Self {
            raw: Some(raw),
            books: SpareLock::new(Rank::PoolBooks, Books::new(options.cap)),
            options,
            name,
            peers: Mutex::new(Rank::PoolPeers, Vec::new()),
            lent: AtomicBool::new(false),
            discarded: AtomicBool::new(false),
            #[cfg(target_os = "linux")]
            exported: AtomicBool::new(false),
            is_stand_in: false,
            entry,
            gpu: gpu.clone(),
            device: None,
        }
    }

    pub(super) fn keeping_open(mut self, device: Device) -> Self {
        self.device = Some(device);
        self
    }

    #[inline]
    pub(super) fn raw(&self) -> &MemoryPool {
        self.raw.as_ref().expect("only the drop takes the pool")
    }

    /// The raw pool, for code whose frees we will not see.
    pub(super) fn lend(&self) -> &MemoryPool {
        self.lent.store(true, Ordering::Relaxed);
        self.raw()
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    #[inline]
    pub(super) fn kind(&self) -> MemoryKind {
        self.options.kind
    }

    pub(super) fn cap(&self) -> Option<usize> {
        self.options.cap
    }

    pub(super) fn handle_types(&self) -> HandleTypes {
        self.options.handle_types
    }

    pub(super) fn is_driver_default(&self) -> bool {
        self.entry.is_none()
    }

    pub(super) fn counter(&self, counter: PoolCounter) -> Result<usize> {
        Ok(self.gpu.with_relaxed_capture(|| self.raw().counter(counter))? as usize)
    }

    /// Allocates in the order of a stream that is not capturing.
    #[inline(always)]
    pub(super) fn allocate(self: &Arc<Self>, stream: &Stream, bytes: usize) -> Result<Allocation> {
        debug_assert!(stream.capture().is_none());
        if *stream.gpu() != self.gpu {
            self.check_peer(stream.gpu())?;
        }
        let owner = self.charge(bytes).map_or_else(|| self.charge_again(bytes), Ok)?;
        let is_pinned = self.kind() == MemoryKind::Pinned;
        let _claim = if is_pinned { self.claim_host_memory(bytes)? } else { None };
        let allocated = stream.queue().raw().allocate_from(self.raw(), bytes);
        let address = allocated.or_else(|error| self.recover(stream, bytes, error))?;
        let extent = Extent { address, bytes, kind: self.kind() };
        // SAFETY: the pool has just allocated this in the stream's order, and is its owner.
        Ok(unsafe { Allocation::owned(stream.outside(), extent, Readiness::StreamOrdered, owner) })
    }

    #[inline(always)]
    fn charge(self: &Arc<Self>, bytes: usize) -> Option<Arc<Self>> {
        SpareLock::take(self, |books| books.charge(bytes).then_some(())).map(|((), owner)| owner)
    }

    #[cold]
    fn charge_again(self: &Arc<Self>, bytes: usize) -> Result<Arc<Self>> {
        self.gpu.shared().run_deferred();
        let mut charged = 0;
        let charge = |books: &mut Books| {
            charged = books.charged();
            books.charge(bytes).then_some(())
        };
        SpareLock::take(self, charge).map(|((), owner)| owner).ok_or_else(|| {
            // The figures are worth less than the error that they belong to.
            _ = self.process_finished_frees();
            let usage = self.usage(charged);
            self.gpu.over_cap(Shortage::of_memory(self.name, bytes, usage))
        })
    }

    /// Asks the host for what a pinned pool may grow by, each time that its buffers reach a multiple of
    /// the driver's step. `bytes` have been charged, and a failure refunds them.
    #[inline(never)]
    fn claim_host_memory(&self, bytes: usize) -> Result<Option<HostClaim<'_>>> {
        let live = self.books.with(|books| books.charged());
        if live / LARGE_ON_HOST == live.saturating_sub(bytes) / LARGE_ON_HOST {
            return Ok(None);
        }
        let claim = self.counter(PoolCounter::Reserved).and_then(|reserved| {
            let until_next = live.saturating_add(LARGE_ON_HOST - live % LARGE_ON_HOST);
            let claim = || self.gpu.claim_host_memory_for(self.name, until_next - reserved);
            (until_next > reserved).then(claim).transpose()
        });
        claim.inspect_err(|_| self.books.with(|books| books.refund(bytes)))
    }

    /// Gives idle memory back and tries again. If that fails too, refunds the charge.
    #[cold]
    fn recover(
        &self,
        stream: &Stream,
        bytes: usize,
        first: cuda_driver::Error,
    ) -> Result<DevicePtr> {
        let is_short = first.kind() == cuda_driver::ErrorKind::OutOfMemory;
        let on_device = self.kind() == MemoryKind::Device;
        let again = |has_room: bool| {
            has_room.then(|| stream.queue().raw().allocate_from(self.raw(), bytes).ok()).flatten()
        };
        if let Some(address) = again(is_short && self.trim_to(0).is_ok())
            .or_else(|| again(is_short && on_device && self.gpu.reclaim(bytes)))
        {
            return Ok(address);
        }
        self.books.with(|books| books.refund(bytes));
        if !is_short {
            return Err(first.into());
        }
        let shortage = Shortage::of_memory(self.name, bytes, self.holding().usage);
        Err(if on_device {
            self.gpu.explain(first, shortage)
        } else {
            self.gpu.explain_on_host(first, shortage)
        })
    }

    pub(super) fn usage(&self, live: usize) -> Usage {
        let idle = self.counter(PoolCounter::Reserved).unwrap_or(0).saturating_sub(live);
        let awaiting_free = self.books.with(|books| books.awaiting_free()).min(idle);
        Usage { live, awaiting_free, cached: idle - awaiting_free, cap: self.cap() }
    }

    pub(super) fn trim_to(&self, keep: usize) -> Result<usize> {
        let before = self.counter(PoolCounter::Reserved)?;
        self.process_finished_frees()?;
        self.gpu.with_relaxed_capture(|| self.raw().trim_to(keep))?;
        Ok(before.saturating_sub(self.counter(PoolCounter::Reserved)?))
    }

    /// Synchronises the streams that have finished, which is how the driver learns that their frees
    /// have run, and forgets them.
    #[cold]
    fn process_finished_frees(&self) -> Result<()> {
        self.gpu.with_relaxed_capture(|| {
            for (_, StreamWithPendingFrees { queue, bytes }) in
                self.books.with(|books| books.frees.take_all())
            {
                if !(queue.is_idle().unwrap_or(false) && queue.synchronize().is_ok()) {
                    self.books.with(|books| books.add_frees(&queue, bytes));
                }
            }
            self.books.with(Books::note_pruned);
            Result::<()>::Ok(())
        })
    }
}

impl KeepsSpares for PoolState {
    type State = Books;

    #[inline(always)]
    fn spare_lock(&self) -> &SpareLock<Books> {
        &self.books
    }

    fn is_forked(&self) -> bool {
        self.gpu.driver().is_forked()
    }
}

impl Owner for PoolState {
    fn devices(&self) -> Option<Devices> {
        Some(Devices::only(self.gpu.context().device().id()))
    }

    fn admit_discard(&self) -> bool {
        self.discarded.store(true, Ordering::Release);
        true
    }

    fn free_when(&self) -> FreeWhen {
        FreeWhen::StreamOrdered
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        let queue = freed.stream().queue();
        // SAFETY: `freed` shows that the allocation is gone and the stream ordered. The teardown
        // synchronises the stream, because it is in the books.
        unsafe { queue.raw().free(freed.address())? };
        let prunes = |books: &mut Books| books.note_free(queue, freed.bytes()).then_some(());
        if let Some(((), pool)) = SpareLock::give(self, prunes) {
            // Streams that could not be forgotten now are tried again later.
            _ = pool.process_finished_frees();
        }
        Ok(())
    }
}

impl Cache for PoolState {
    fn holding(&self) -> MemoryHolder {
        let usage = self.usage(self.books.with(|books| books.used_and_peak().0));
        MemoryHolder { kind: self.kind(), ..MemoryHolder::new(self.name, usage) }
    }

    fn release_idle(self: Arc<Self>) -> Result<usize> {
        // What other libraries keep in the driver's pool is not ours to release.
        if self.is_driver_default() { Ok(0) } else { self.trim_to(0) }
    }
}

impl Drop for PoolState {
    fn drop(&mut self) {
        let books = self.books.get_mut();
        self.gpu.shared().tear_down(DroppedPool {
            raw: self.raw.take().zip(self.entry.take()),
            frees: books.frees.take_all().collect(),
            has_buffers: books.used_and_peak().0 > 0,
            is_lent: *self.lent.get_mut(),
            is_unused: self.is_stand_in,
            peers: std::mem::take(self.peers.get_mut()),
            gpu: self.gpu.clone(),
            _device: self.device.take(),
        });
    }
}
