//! What a pool's handles and buffers share.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cuda_driver::{Access, DevicePtr, HandleTypes, Location, MemoryPool, PoolCounter};

use super::books::{PoolBooks, StreamWithPendingFrees};
use super::builder::{Options, PoolPlan};
use super::parking::ParkedFrees;
use super::teardown::DroppedPool;
use crate::base::{
    Error, ErrorKind, MemoryHolder, MemoryKind, MemoryStats, Mutex, Rank, Result, Shortage, Usage,
};
use crate::context::{
    Cache, DeviceState, Drops, Entered, HostClaim, KeepsSpares, LARGE_ON_HOST, LedgerEntry,
    SpareLock, Ticket, pool_addresses,
};
use crate::memory::{
    Allocation, Devices, Extent, FreeWhen, Freed, Owner, Readiness, follow, work_elsewhere,
};
use crate::runtime::{Device, Stream};

const DEFAULT_POOL: &str = "the driver's default pool";

pub(crate) struct PoolState {
    /// Taken by the drop.
    raw: Option<MemoryPool>,
    pub(super) books: SpareLock<PoolBooks>,
    pub(super) parked: ParkedFrees,
    /// Whether it has no release threshold.
    pub(super) keeps_memory: AtomicBool,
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
    gpu: DeviceState,
    /// Keeps the device's ledger the same one while the pool exists.
    device: Option<Device>,
}

impl PoolState {
    pub(super) fn create(gpu: &DeviceState, options: Options) -> Result<Self> {
        let PoolPlan { properties, addresses } = options.plan(gpu)?;
        let name = options.name();
        gpu.note_pool();
        gpu.shared().run_deferred();
        let raw = gpu.reserve_addresses(&gpu.enter()?, name, addresses, |context| {
            MemoryPool::create(context, &properties)
        })?;
        raw.set_release_threshold(options.release_threshold as u64)?;
        if options.kind == MemoryKind::Pinned {
            raw.set_access(gpu.location(), Access::ReadWrite)?;
        }
        Ok(Self::new(gpu, raw, options, name, Some(gpu.ledger().enter(name, addresses))))
    }

    pub(super) fn driver_default(device: &Device) -> Result<Self> {
        let gpu = device.gpu();
        let addresses = pool_addresses(gpu.device().total_memory()?);
        let raw = gpu.reserve_addresses(&gpu.enter()?, DEFAULT_POOL, addresses, |context| {
            context.default_pool()
        })?;
        gpu.ledger().enter_forever(DEFAULT_POOL, addresses);
        let state = Self::new(gpu, raw, Options::device(None), DEFAULT_POOL, None);
        Ok(state.keeping_open(device.clone()))
    }

    fn new(
        gpu: &DeviceState,
        raw: MemoryPool,
        options: Options,
        name: &'static str,
        entry: Option<LedgerEntry>,
    ) -> Self {
        Self {
            raw: Some(raw),
            books: SpareLock::new(Rank::PoolBooks, PoolBooks::new(options.cap)),
            parked: ParkedFrees::default(),
            keeps_memory: AtomicBool::new(options.release_threshold == usize::MAX),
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

    pub(super) fn gpu(&self) -> &DeviceState {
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

    /// Whether a free may be put off. Other code's allocations, and the driver's release at a threshold,
    /// would not see the memory.
    fn may_park(&self) -> bool {
        self.keeps_memory.load(Ordering::Relaxed)
            && !self.lent.load(Ordering::Relaxed)
            && !self.is_driver_default()
    }

    /// Parks the free and says so, or else has its stream wait for the other users.
    #[cold]
    fn park_or_follow(&self, freed: &Freed<'_>) -> Result<bool> {
        let home = freed.stream();
        let work = self.may_park().then(|| work_elsewhere(home, freed.users())).flatten();
        if work.is_some_and(|work| self.park(freed.address(), freed.bytes(), work)) {
            return Ok(true);
        }
        follow(home, freed.users()).map(|_| false)
    }

    pub(super) fn is_driver_default(&self) -> bool {
        self.entry.is_none()
    }

    fn counter(&self, entered: &Entered, counter: PoolCounter) -> Result<usize> {
        Ok(self.gpu.call(entered, |_| self.raw().counter(counter))? as usize)
    }

    /// Allocates in the order of a stream that is not capturing.
    #[inline(always)]
    pub(super) fn allocate(self: &Arc<Self>, stream: &Stream, bytes: usize) -> Result<Allocation> {
        debug_assert!(stream.capture().is_none());
        if *stream.gpu() != self.gpu {
            self.check_peer(stream.gpu())?;
        }
        let entered = &self.gpu.enter()?;
        let owner = self.charge(bytes).map_or_else(|| self.charge_again(entered, bytes), Ok)?;
        let is_pinned = self.kind() == MemoryKind::Pinned;
        let _claim = if is_pinned { self.claim_host_memory(entered, bytes)? } else { None };
        if self.parked.bytes() > 0 {
            self.make_room_among_parked(entered, stream.queue());
        }
        let allocate =
            || self.gpu.call(entered, |_| stream.queue().raw().allocate_from(self.raw(), bytes));
        let recover = |error| self.recover(entered, stream, bytes, error, &allocate);
        let address = allocate().or_else(recover)?;
        let extent = Extent { address, bytes, kind: self.kind() };
        // SAFETY: the pool has just allocated this in the stream's order, and is its owner.
        Ok(unsafe { Allocation::owned(stream.outside(), extent, Readiness::StreamOrdered, owner) })
    }

    #[inline(always)]
    fn charge(self: &Arc<Self>, bytes: usize) -> Option<Arc<Self>> {
        SpareLock::take(self, |books| books.charge(bytes).then_some(())).map(|((), owner)| owner)
    }

    #[cold]
    fn charge_again(self: &Arc<Self>, entered: &Entered, bytes: usize) -> Result<Arc<Self>> {
        let charge = || {
            let mut charged = 0;
            let owner = SpareLock::take(self, |books| {
                charged = books.charged();
                books.charge(bytes).then_some(())
            });
            owner.map(|((), owner)| owner).ok_or(charged)
        };
        self.gpu.shared().retry_after_drops(entered, charge).map_err(|charged| {
            self.process_finished_frees(entered);
            let usage = self.usage(entered, charged);
            self.gpu.over_cap(entered, Shortage::of_memory(self.name, bytes, usage))
        })
    }

    /// Asks the host for what a pinned pool may grow by, each time that its buffers reach a multiple of
    /// the driver's step. `bytes` have been charged, and a failure refunds them.
    #[inline(never)]
    fn claim_host_memory(&self, entered: &Entered, bytes: usize) -> Result<Option<HostClaim<'_>>> {
        let live = self.books.with(|books| books.charged());
        if live / LARGE_ON_HOST == live.saturating_sub(bytes) / LARGE_ON_HOST {
            return Ok(None);
        }
        let claim = self.counter(entered, PoolCounter::Reserved).and_then(|reserved| {
            let until_next = live.saturating_add(LARGE_ON_HOST - live % LARGE_ON_HOST);
            let claim =
                || self.gpu.claim_host_memory_for(entered, self.name, until_next - reserved);
            (until_next > reserved).then(claim).transpose()
        });
        claim.inspect_err(|_| self.books.with(|books| books.refund(bytes)))
    }

    /// Gives idle memory back and tries again. If that fails too, refunds the charge.
    #[cold]
    fn recover(
        &self,
        entered: &Entered,
        stream: &Stream,
        bytes: usize,
        first: Error,
        allocate: &dyn Fn() -> Result<DevicePtr>,
    ) -> Result<DevicePtr> {
        let on_device = self.kind() == MemoryKind::Device;
        if first.kind() == ErrorKind::OutOfMemory {
            self.free_oldest(entered, stream.queue(), 0, 0);
        }
        if first.kind() == ErrorKind::OutOfMemory && self.trim_to(entered, 0).is_ok() {
            let again = if on_device {
                self.gpu.with_reclaim(entered, bytes, allocate)
            } else {
                allocate()
            };
            if again.is_ok() {
                return again;
            }
        }
        self.books.with(|books| books.refund(bytes));
        if first.kind() != ErrorKind::OutOfMemory {
            return Err(first);
        }
        let shortage = Shortage::of_memory(self.name, bytes, self.holding(entered).usage);
        Err(if on_device {
            self.gpu.explain(entered, first, shortage)
        } else {
            self.gpu.explain_on_host(entered, first, shortage)
        })
    }

    pub(super) fn stats(&self, entered: &Entered) -> Result<MemoryStats> {
        self.gpu.shared().settle(Drops::Quick);
        let reserved = self.counter(entered, PoolCounter::Reserved)?;
        let peak_reserved = self.counter(entered, PoolCounter::ReservedPeak)?.max(reserved);
        let (live, peak_live) = self.books.with(|books| books.used_and_peak());
        let address_space = self.entry.as_ref().map_or(0, LedgerEntry::bytes);
        Ok(MemoryStats { live, peak_live, reserved, peak_reserved, address_space, cap: self.cap() })
    }

    pub(super) fn usage(&self, entered: &Entered, live: usize) -> Usage {
        let idle = self.counter(entered, PoolCounter::Reserved).unwrap_or(0).saturating_sub(live);
        let queued = self.books.with(|books| books.awaiting_free());
        let awaiting_free = queued.saturating_add(self.parked.bytes()).min(idle);
        Usage { live, awaiting_free, cached: idle - awaiting_free, cap: self.cap() }
    }

    pub(super) fn trim_to(&self, entered: &Entered, keep: usize) -> Result<usize> {
        let before = self.counter(entered, PoolCounter::Reserved)?;
        self.free_finished_now(entered)?;
        self.process_finished_frees(entered);
        self.gpu.call(entered, |_| self.raw().trim_to(keep))?;
        Ok(before.saturating_sub(self.counter(entered, PoolCounter::Reserved)?))
    }

    /// Synchronises the streams that have finished, which is how the driver learns that their frees
    /// have run, and forgets them. The others are tried again later.
    #[cold]
    fn process_finished_frees(&self, entered: &Entered) {
        for (_, StreamWithPendingFrees { queue, bytes }) in
            self.books.with(|books| books.frees.take_all())
        {
            if !(queue.is_idle(entered).unwrap_or(false) && queue.synchronize(entered).is_ok()) {
                self.books.with(|books| books.add_frees(&queue, bytes));
            }
        }
        self.books.with(PoolBooks::note_pruned);
    }
}

impl KeepsSpares for PoolState {
    type State = PoolBooks;

    #[inline(always)]
    fn spare_lock(&self) -> &SpareLock<PoolBooks> {
        &self.books
    }

    fn is_forked(&self) -> bool {
        self.gpu.driver().is_forked()
    }
}

impl Owner for PoolState {
    fn devices(&self) -> Option<Devices> {
        Some(Devices::only(self.gpu.device().id()))
    }

    fn into_pool(self: Arc<Self>) -> Option<Arc<Self>> {
        Some(self)
    }

    fn admit_discard(&self) -> bool {
        self.discarded.store(true, Ordering::Release);
        true
    }

    fn free_when(&self) -> FreeWhen {
        FreeWhen::OwnStreamOrdered
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        if !freed.users().is_empty() && self.park_or_follow(&freed)? {
            return Ok(());
        }
        let queue = freed.stream().queue();
        let entered = &queue.gpu().enter()?;
        // SAFETY: `freed` shows that the allocation is gone and the stream ordered. The teardown
        // synchronises the stream, because it is in the books.
        queue.gpu().call(entered, |_| unsafe { queue.raw().free(freed.address()) })?;
        let prunes = |books: &mut PoolBooks| books.note_free(queue, freed.bytes()).then_some(());
        if let Some(((), pool)) = SpareLock::give(self, prunes) {
            pool.process_finished_frees(entered);
        }
        Ok(())
    }
}

impl Cache for PoolState {
    fn holding(&self, entered: &Entered) -> MemoryHolder {
        let usage = self.usage(entered, self.books.with(|books| books.used_and_peak().0));
        MemoryHolder { kind: self.kind(), ..MemoryHolder::new(self.name, usage) }
    }

    fn release_idle(&self, entered: &Entered) -> Result<usize> {
        // What other libraries keep in the driver's pool is not ours to release.
        if self.is_driver_default() { Ok(0) } else { self.trim_to(entered, 0) }
    }

    fn work_on_freed_memory(&self) -> Vec<Ticket> {
        self.parked.work()
    }
}

impl Drop for PoolState {
    fn drop(&mut self) {
        let books = self.books.get_mut();
        self.gpu.shared().tear_down(DroppedPool {
            raw: self.raw.take().zip(self.entry.take()),
            frees: books.frees.take_all().collect(),
            parked: self.parked.take_all(),
            has_buffers: books.used_and_peak().0 > 0,
            is_lent: *self.lent.get_mut(),
            is_unused: self.is_stand_in,
            peers: std::mem::take(self.peers.get_mut()),
            gpu: self.gpu.clone(),
            _device: self.device.take(),
        });
    }
}
