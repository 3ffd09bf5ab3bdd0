//! What a pool's handles and buffers share, and how it ends.

use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use cuda_driver::{Access, DevicePtr, HandleTypes, Location, MemoryPool, PoolCounter};

use super::books::Books;
use super::builder::{Options, Plan, pool_addresses};
use crate::gpu::Gpu;
use crate::oom::{LedgerEntry, Shortage, Usage};
use crate::spare::Count;
use crate::sync::lock;
use crate::{Deallocate, Device, Error, ErrorKind, MemoryKind, Result, Stream};

const DEFAULT_POOL: &str = "the driver's default pool";

pub(super) struct PoolState {
    /// Never dropped: `tear_down` either closes it or leaks it.
    raw: ManuallyDrop<MemoryPool>,
    books: Books,
    options: Options,
    name: &'static str,
    /// Other devices that have been given access.
    peers: Mutex<Vec<Location>>,
    /// Whether other code may have allocated from the raw pool.
    lent: AtomicBool,
    /// Whether any of its managed pages have been discarded. A later buffer may get those.
    pub(super) discarded: AtomicBool,
    /// Whether the driver is ready to export the pool's buffers.
    #[cfg(target_os = "linux")]
    pub(super) exported: AtomicBool,
    ending: Ending,
    gpu: Gpu,
    /// Keeps the device's ledger the same one while the pool exists.
    _device: Option<Device>,
}

enum Ending {
    Destroy(LedgerEntry),
    /// The pool is the driver's.
    LetGo,
    Done,
}

impl PoolState {
    pub(super) fn create(gpu: &Gpu, options: Options) -> Result<Self> {
        let Plan { properties, addresses } = options.plan(gpu)?;
        let name = options.name();
        gpu.leftovers().note_pool();
        let raw = gpu.reserve_addresses(name, addresses, || {
            MemoryPool::create(gpu.context(), &properties)
        })?;
        raw.set_release_threshold(options.release_threshold as u64)?;
        if options.kind == MemoryKind::Pinned {
            raw.set_access(gpu.location(), Access::ReadWrite)?;
        }
        Ok(Self::new(gpu, raw, options, name, Ending::Destroy(gpu.ledger().enter(name, addresses))))
    }

    pub(super) fn driver_default(device: &Device) -> Result<Self> {
        let gpu = device.gpu();
        let addresses = pool_addresses(gpu.context().device().total_memory()?);
        let raw =
            gpu.reserve_addresses(DEFAULT_POOL, addresses, || gpu.context().default_pool())?;
        gpu.ledger().enter_for_good(DEFAULT_POOL, addresses);
        let state = Self::new(gpu, raw, Options::device(None), DEFAULT_POOL, Ending::LetGo);
        Ok(state.keeping_open(device.clone()))
    }

    fn new(gpu: &Gpu, raw: MemoryPool, options: Options, name: &'static str, end: Ending) -> Self {
        Self {
            raw: ManuallyDrop::new(raw),
            books: Books::new(),
            options,
            name,
            peers: Mutex::default(),
            lent: AtomicBool::new(false),
            discarded: AtomicBool::new(false),
            #[cfg(target_os = "linux")]
            exported: AtomicBool::new(false),
            ending: end,
            gpu: gpu.clone(),
            _device: None,
        }
    }

    pub(super) fn keeping_open(mut self, device: Device) -> Self {
        self._device = Some(device);
        self
    }

    #[inline]
    pub(super) fn raw(&self) -> &MemoryPool {
        &self.raw
    }

    /// The raw pool, for code whose frees we will not see.
    pub(super) fn lend(&self) -> &MemoryPool {
        self.lent.store(true, Ordering::Relaxed);
        &self.raw
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub(super) fn books(&self) -> &Books {
        &self.books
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
        matches!(self.ending, Ending::LetGo)
    }

    pub(super) fn counter(&self, counter: PoolCounter) -> Result<usize> {
        Ok(self.gpu.beside_captures(|| self.raw.counter(counter))? as usize)
    }

    /// Counts a request against the cap.
    #[inline]
    pub(super) fn charge(&self, stream: &Stream, bytes: usize) -> Result<Count> {
        if *stream.gpu() != self.gpu {
            self.check_peer(stream.gpu())?;
        }
        let cap = self.options.cap.unwrap_or(usize::MAX);
        self.books.charge(bytes, cap).map_err(|charged| self.over_cap(bytes, charged))
    }

    #[inline]
    pub(super) fn allocate_charged(&self, stream: &Stream, bytes: usize) -> Result<DevicePtr> {
        let allocated = stream.queue().raw().allocate_from(&self.raw, bytes);
        allocated.or_else(|error| self.recover(stream, bytes, error))
    }

    /// # Safety
    /// As [`Deallocate::deallocate`]. The caller then notes the free in the books.
    #[inline]
    pub(super) unsafe fn queue_free(&self, stream: &Stream, address: DevicePtr) -> Result<()> {
        // SAFETY: the caller owns the allocation and has ordered the stream, which `tear_down`
        // synchronises because it is in the books.
        unsafe { stream.queue().raw().free(address) }.map_err(Error::from)
    }

    pub(super) fn prune_carriers_if_due(&self) {
        if self.books.pruning_is_due() {
            // Streams that could not be forgotten now are tried again later.
            _ = self.settle_idle_carriers();
        }
    }

    #[cold]
    fn over_cap(&self, bytes: usize, charged: usize) -> Error {
        // The figures are worth less than the error that they belong to.
        _ = self.settle_idle_carriers();
        self.gpu.over_cap(self.shortage(bytes, charged))
    }

    /// Gives idle memory back and tries once more. If that fails too, refunds the charge.
    #[cold]
    fn recover(
        &self,
        stream: &Stream,
        bytes: usize,
        first: cuda_driver::Error,
    ) -> Result<DevicePtr> {
        if first.kind() == cuda_driver::ErrorKind::OutOfMemory
            && self.trim_to(0).is_ok()
            && let Ok(address) = stream.queue().raw().allocate_from(&self.raw, bytes)
        {
            return Ok(address);
        }
        self.books.refund(bytes);
        if first.kind() != cuda_driver::ErrorKind::OutOfMemory {
            return Err(first.into());
        }
        let shortage = self.shortage(bytes, self.books.used_and_peak().0);
        Err(match self.kind() {
            MemoryKind::Device => self.gpu.explain(first, shortage),
            _ => self.gpu.explain_on_host(first, shortage),
        })
    }

    fn shortage(&self, bytes: usize, live: usize) -> Shortage {
        let idle = self.counter(PoolCounter::Reserved).unwrap_or(0).saturating_sub(live);
        let awaiting_free = self.books.carried().min(idle);
        let usage = Usage { live, awaiting_free, cached: idle - awaiting_free, cap: self.cap() };
        Shortage { resource: self.name, bytes, addresses: 0, usage }
    }

    pub(super) fn trim_to(&self, keep: usize) -> Result<usize> {
        let before = self.counter(PoolCounter::Reserved)?;
        self.settle_idle_carriers()?;
        self.gpu.beside_captures(|| self.raw.trim_to(keep))?;
        Ok(before.saturating_sub(self.counter(PoolCounter::Reserved)?))
    }

    /// Synchronises the streams that have finished, which is how the driver learns that their frees
    /// have run, and forgets them.
    #[cold]
    fn settle_idle_carriers(&self) -> Result<()> {
        Ok(self.gpu.driver().with_relaxed_capture(|| {
            let mut carriers = self.books.take_carriers();
            carriers.retain(|carrier| {
                !(carrier.queue.is_idle().unwrap_or(false) && carrier.queue.synchronize().is_ok())
            });
            self.books.put_back(&carriers);
        })?)
    }

    pub(super) fn access(&self, device: &Gpu) -> Result<Access> {
        self.check_driver(device)?;
        if self.kind() == MemoryKind::Managed {
            return Ok(Access::ReadWrite);
        }
        Ok(self.raw.access(device.location())?)
    }

    pub(super) fn set_access(&self, peer: &Gpu, access: Access) -> Result<()> {
        self.check_driver(peer)?;
        let location = peer.location();
        if location == self.gpu.location() || self.kind() == MemoryKind::Managed {
            return match access {
                Access::ReadWrite => Ok(()),
                _ => Err(Error::invalid("this device always has full access to the pool")),
            };
        }
        let mut peers = lock(&self.peers);
        self.raw.set_access(location, access)?;
        peers.retain(|&known| known != location);
        peers.extend((access != Access::None).then_some(location));
        Ok(())
    }

    #[cold]
    fn check_peer(&self, peer: &Gpu) -> Result<()> {
        if self.access(peer)? == Access::ReadWrite {
            return Ok(());
        }
        Err(Error::invalid("the stream's device cannot write this pool; call Pool::set_access"))
    }

    fn check_driver(&self, other: &Gpu) -> Result<()> {
        if other.driver() != self.gpu.driver() {
            return Err(Error::invalid("the pool and the device belong to different drivers"));
        }
        Ok(self.gpu.driver().check_process()?)
    }

    /// Destroys the pool once all of its frees have run. If that cannot be made sure of, leaks it.
    pub(super) fn tear_down(&mut self) -> Result<()> {
        self.end_with(|gpu, raw, entry| {
            // Another thread's wait may put the destruction off, and the memory need not stay for
            // that. If this fails, the destruction frees it.
            _ = gpu.beside_captures(|| raw.trim_to(0));
            let entry = gpu.ledger().note_dropped_pool(entry);
            raw.retire(move || drop(entry))
        })
    }

    /// For a pool that no stream has used, and so no other thread's wait can be visiting.
    pub(super) fn tear_down_at_once(mut self) -> Result<()> {
        self.end_with(|_, raw, _entry| raw.close())
    }

    fn end_with(
        &mut self,
        destroy: fn(&Gpu, MemoryPool, LedgerEntry) -> cuda_driver::Result<()>,
    ) -> Result<()> {
        let ready = match std::mem::replace(&mut self.ending, Ending::Done) {
            Ending::Done => return Ok(()),
            Ending::LetGo => Ok(None),
            Ending::Destroy(entry) => match self.make_ready_to_destroy() {
                Ok(()) => Ok(Some(entry)),
                Err(error) => {
                    // The address space stays taken.
                    std::mem::forget(entry);
                    Err(error)
                }
            },
        };
        // SAFETY: `Ending::Done` makes this the only time, and every caller drops `self` next.
        let raw = unsafe { ManuallyDrop::take(&mut self.raw) };
        match ready {
            Ok(Some(entry)) => Ok(destroy(&self.gpu, raw, entry)?),
            Ok(None) => Ok(()),
            Err(error) => {
                std::mem::forget(raw);
                Err(error)
            }
        }
    }

    fn make_ready_to_destroy(&self) -> Result<()> {
        self.gpu.driver().with_relaxed_capture(|| {
            let carriers = self.books.take_carriers();
            carriers.iter().try_for_each(|carrier| carrier.queue.synchronize())
        })??;
        if self.books.used_and_peak().0 > 0 || !self.foreign_frees_have_run()? {
            return Err(Error::new(
                ErrorKind::InUse,
                "a pool was leaked, since some of its memory has not been freed",
            ));
        }
        // A later pool may get this one's handle, and with it whatever access is left on it.
        let revoke = |&peer| self.raw.set_access(peer, Access::None);
        Ok(lock(&self.peers).iter().try_for_each(revoke)?)
    }

    /// We do not know the streams of other code. But a pool that trims to nothing has no free
    /// outstanding, so the context is drained only if some memory stays.
    fn foreign_frees_have_run(&self) -> Result<bool> {
        if !self.lent.load(Ordering::Relaxed) {
            return Ok(true);
        }
        self.gpu.beside_captures(|| self.raw.trim_to(0))?;
        Ok(self.counter(PoolCounter::Reserved)? == 0
            || (self.gpu.drain()? && self.counter(PoolCounter::Used)? == 0))
    }
}

impl Deallocate for PoolState {
    unsafe fn deallocate(&self, stream: &Stream, address: DevicePtr, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise covers it.
        unsafe { self.queue_free(stream, address)? };
        self.books.note_free(stream.queue(), bytes);
        self.prune_carriers_if_due();
        Ok(())
    }
}

impl Drop for PoolState {
    fn drop(&mut self) {
        if let Err(error) = self.tear_down() {
            self.gpu.report_drop_error(&error);
        }
    }
}
