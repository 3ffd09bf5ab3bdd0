//! The arenas of one primary context.

use std::fmt::Display;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};

use cuda_core::record::{Recorder, with_tag};
use cuda_core::{Arena, Buffer, Device, ErrorKind, MemoryResource, MemoryStats, Result, Stream};

use super::graph_pools::GraphPools;
use super::lanes::{Lane, Lanes, ProgramStream};
use super::pending::PendingFrees;
use super::{Owner, PoolKey, arena_driver};
use crate::contexts::Wait;
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::tags::{self, Tag};
use crate::{lock, record};

/// More than one, so that the pending frees cannot pile up.
const POLLS_AT_EACH_ALLOCATION: usize = 4;

/// What an arena stands in for. Each tag has arenas of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ArenaKind {
    /// Small requests to `cuMemAlloc`.
    Linear,
    Pool(PoolKey),
}

pub(crate) struct Heap {
    gpu: &'static Gpu,
    device: Device,
    arenas: RwLock<Vec<(ArenaKind, Option<Tag>, Arena)>>,
    recorder: OnceLock<Option<Recorder>>,
    lanes: Lanes,
    /// For blocks that any stream may use at once. They are freed only when the device is idle.
    unordered: Stream,
    pending: PendingFrees,
    graph_pools: Mutex<GraphPools>,
    /// Its streams ended with the context, so nothing that it has given out may be dropped.
    has_ended: AtomicBool,
}

impl Heap {
    pub(crate) fn open(gpu: &'static Gpu) -> Result<Self> {
        let driver = arena_driver::new()?;
        driver.with_relaxed_capture(|| {
            let device = Device::open_with(&driver, gpu.ordinal())?;
            Ok(Self {
                gpu,
                arenas: RwLock::default(),
                recorder: OnceLock::new(),
                lanes: Lanes::default(),
                unordered: device.new_stream()?,
                pending: PendingFrees::default(),
                graph_pools: Mutex::default(),
                has_ended: AtomicBool::new(false),
                device,
            })
        })?
    }

    pub(crate) fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn unordered_stream(&self) -> &Stream {
        &self.unordered
    }

    pub(crate) fn pending(&self) -> &PendingFrees {
        &self.pending
    }

    pub(crate) fn graph_pools(&self) -> MutexGuard<'_, GraphPools> {
        lock(&self.graph_pools)
    }

    pub(crate) fn end(&self) {
        self.has_ended.store(true, SeqCst);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    /// It starts once a record has been asked for.
    pub(crate) fn recorder(&self) -> Option<&Recorder> {
        let start = || Recorder::builder(&self.device).max_entries(record::steps()?).start().ok();
        record::is_kept().then(|| self.recorder.get_or_init(start).as_ref()).flatten()
    }

    fn arenas(&self, wanted: impl Fn(ArenaKind) -> bool) -> Vec<Arena> {
        let arenas = self.arenas.read().unwrap_or_else(PoisonError::into_inner);
        arenas.iter().filter(|(kind, ..)| wanted(*kind)).map(|(.., arena)| arena.clone()).collect()
    }

    fn arena(&self, kind: ArenaKind, tag: Option<Tag>) -> Result<Arena> {
        let find = |arenas: &[(ArenaKind, Option<Tag>, Arena)]| {
            arenas.iter().find(|it| (it.0, it.1) == (kind, tag)).map(|it| it.2.clone())
        };
        if let Some(arena) = find(&self.arenas.read().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(arena);
        }
        let mut arenas = self.arenas.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(arena) = find(&arenas) {
            return Ok(arena);
        }
        let pool_cap = if let ArenaKind::Pool(pool) = kind { pool.cap() } else { None };
        // The ledger keeps the device's cap. An arena that knows of it packs more tightly.
        let builder = match self.gpu.account.cap().into_iter().chain(pool_cap).min() {
            Some(cap) => {
                Arena::builder(&self.device).cap(cap.max(self.gpu.granularity.unwrap_or(0)))
            }
            None => Arena::builder(&self.device),
        };
        let arena = builder.build()?;
        arenas.push((kind, tag, arena.clone()));
        Ok(arena)
    }

    /// Their memory goes once their blocks have.
    pub(crate) fn drop_arenas(&self, kind: ArenaKind) {
        let mut arenas = self.arenas.write().unwrap_or_else(PoisonError::into_inner);
        let dropped = Vec::from_iter(arenas.extract_if(.., |it| it.0 == kind));
        drop(arenas);
        drop(dropped);
    }

    pub(crate) fn stats(&self, wanted: impl Fn(ArenaKind) -> bool) -> MemoryStats {
        let mut sum = MemoryStats::default();
        for stats in self.arenas(wanted).iter().map(Arena::stats) {
            sum.live += stats.live;
            sum.peak_live += stats.peak_live;
            sum.reserved += stats.reserved;
            sum.peak_reserved += stats.peak_reserved;
        }
        sum
    }

    /// Whether [`Heap::wait_for_frees`] might let a trim release something.
    pub(crate) fn has_idle_memory(&self) -> bool {
        let MemoryStats { live, reserved, .. } = self.stats(|kind| kind != ArenaKind::Linear);
        reserved > live
            || self.pending.added() > self.pending.freed()
            || self.graph_pools().has_retired()
    }

    pub(crate) fn reset_peaks(&self, wanted: impl Fn(ArenaKind) -> bool) {
        self.arenas(wanted).iter().for_each(Arena::reset_peaks);
    }

    /// For work on `program` from now on. `site` is formatted only for a record.
    pub(crate) fn allocate(
        &self,
        pool: PoolKey,
        program: &ProgramStream,
        bytes: usize,
        site: &dyn Display,
    ) -> Result<(Buffer<u8>, Arc<Lane>)> {
        let lane = self.lanes.serving(&self.device, program)?;
        Ok((self.allocate_on(ArenaKind::Pool(pool), lane.stream(), bytes, site)?, lane))
    }

    /// For work on any stream. Drop it only when the device is idle.
    pub(crate) fn allocate_unordered(
        &self,
        kind: ArenaKind,
        bytes: usize,
        site: &dyn Display,
    ) -> Result<Buffer<u8>> {
        self.allocate_on(kind, &self.unordered, bytes, site)
    }

    fn allocate_on(
        &self,
        kind: ArenaKind,
        stream: &Stream,
        bytes: usize,
        site: &dyn Display,
    ) -> Result<Buffer<u8>> {
        // To the driver, a size that overflows is one more that does not fit.
        let (driver, bytes) = (self.device.driver(), bytes.min(isize::MAX as usize));
        let creator = match kind {
            ArenaKind::Linear => (Owner::LinearArena, tags::current()),
            ArenaKind::Pool(_) => (Owner::OrderedArena, Some(tags::current_for_ordered())),
        };
        let arena = self.arena(kind, creator.1)?;
        self.recorder();
        self.pending.poll(driver, POLLS_AT_EACH_ALLOCATION)?;
        let mut added = None;
        loop {
            let freed = self.pending.freed();
            let allocate = || with_tag(site, || arena.alloc(stream, bytes));
            let error = match arena_driver::creating_for(creator, allocate) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
                outcome => return outcome,
            };
            let could_fit = self.gpu.account.cap().is_none_or(|cap| bytes <= cap);
            let added = *added.get_or_insert_with(|| self.pending.added());
            if !could_fit || (!self.pending.wait(driver, freed, added)? && !self.free_retired()?) {
                return Err(error);
            }
        }
    }

    /// Frees what graphs no longer need, unless a capture forbids the wait. Says whether it did.
    fn free_retired(&self) -> Result<bool> {
        if !self.graph_pools().has_retired() {
            return Ok(false);
        }
        let Some(wait) = Hook::get()?.begin_wait() else { return Ok(false) };
        self.settle(&wait).map(|()| true)
    }

    /// Waits for the device, and frees all that was waiting for its work.
    pub(crate) fn settle(&self, wait: &Wait) -> Result<()> {
        // If the wait fails, the memory is leaked.
        let retired = ManuallyDrop::new(self.graph_pools().take_retired());
        wait.for_work_on(self.gpu)?;
        drop(ManuallyDrop::into_inner(retired));
        Ok(())
    }

    /// Waits for the work before each free so far. Unlike a wait for the device, it ruins no capture.
    pub(crate) fn wait_for_frees(&self) -> Result<()> {
        self.free_retired()?;
        let added = self.pending.added();
        while self.pending.wait(self.device.driver(), self.pending.freed(), added)? {}
        self.lanes.all().iter().try_for_each(|lane| lane.stream().synchronize())
    }

    /// Releases idle memory, without waiting for any work.
    pub(crate) fn trim(&self, wanted: impl Fn(ArenaKind) -> bool) -> Result<usize> {
        self.pending.poll(self.device.driver(), usize::MAX)?;
        self.arenas(wanted).iter().map(Arena::trim).sum()
    }
}
