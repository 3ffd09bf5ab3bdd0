//! A model server, whose threads share weights, graph pools, a spill store, partitions and tight caps,
//! and put them to sleep under each other. The suite `server` runs it too.
//!
//! Every buffer holds a pattern, and every operation moves its seed by a known amount. The words are
//! checked on the device, so the host runs ahead, which is when a missing wait shows.

mod exporter;
mod graphics;
mod graphs;
mod image;
mod other_api;
mod pages;
mod stored;
mod tenant;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use cuda_core::{
    Arena, Device, Error, ErrorKind, Frozen, GraphPool, HostBackup, MIB, MemoryResource, PagePool,
    Partition, PinnedCache, Result, SleepContents, Version,
};
use cuda_test_utils::TestDriver;
use cuda_test_utils::kernels::{Kernels, pattern};
pub(crate) use image::{Image, Images, Through};
pub(crate) use other_api::{OtherApi, Turns};
use stored::Stored;
pub(crate) use tenant::Tenant;

/// The words in each buffer.
const LEN: usize = 512;
/// Memory is mapped in pieces of this size.
const GRANULE: usize = 2 * MIB;

/// What the threads share.
pub(crate) struct Engine {
    device: Device,
    kernels: Kernels,
    /// Multiplies each thread's streams, graphs and buffers.
    scale: usize,
    arena: Arena,
    graph_pools: [GraphPool; 2],
    pages: PagePool,
    pinned: PinnedCache,
    backup: HostBackup,
    stored: Stored,
    images: Images,
    other_api: Option<OtherApi>,
    /// Empty if the driver or the device has none.
    partitions: Vec<Partition>,
    /// With their seed. Any thread may replace them while others' graphs hold the old ones.
    weights: Mutex<Option<(Frozen<u32>, u32)>>,
    sleeping: Mutex<()>,
    refusals: AtomicU64,
}

/// What to add to each word of a pattern to raise its seed by `seeds`.
fn step(seeds: u32) -> u32 {
    pattern(seeds, 0)
}

fn wrong(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// Repeats `operation` while it finds its memory asleep. The model counts it once, so a refusal
/// that changed something shows as wrong data.
pub(crate) fn when_awake<T>(mut operation: impl FnMut() -> Result<T>) -> Result<T> {
    let since = Instant::now();
    loop {
        match operation() {
            Err(error)
                if error.kind() == ErrorKind::Asleep
                    && since.elapsed() < Duration::from_secs(30) =>
            {
                thread::sleep(Duration::from_micros(100));
            }
            outcome => return outcome,
        }
    }
}

impl Engine {
    pub(crate) fn new(
        driver: &TestDriver,
        device: &Device,
        kernels: &Kernels,
        other_api: Option<OtherApi>,
        threads: usize,
        scale: usize,
    ) -> Result<Self> {
        let cap = (threads + 2) * GRANULE;
        let graph_pool = || GraphPool::builder(device).cap(2 * GRANULE).build();
        let partitions = match device.partition(&[8, 16]) {
            Err(error) if error.kind() == ErrorKind::DriverTooOld => Vec::new(),
            // The device is too small.
            Err(error) if error.kind() == ErrorKind::InvalidArgument => Vec::new(),
            outcome => outcome?,
        };
        let arena = Arena::builder(device).cap(cap).build()?;
        let stored = Stored::new(device, &arena, cap)?;
        Ok(Self {
            // Arrays cannot be spilled, so they must leave room for those who await it.
            images: Images::new(driver, device, LEN, stored.budget.child(cap / 2))?,
            stored,
            other_api,
            device: device.clone(),
            kernels: kernels.clone(),
            scale,
            arena,
            graph_pools: [graph_pool()?, graph_pool()?],
            pages: PagePool::builder(device).cap(2 * cap).build()?,
            pinned: PinnedCache::new(device, cap),
            backup: HostBackup::new(device, 4 * cap),
            partitions,
            weights: Mutex::default(),
            sleeping: Mutex::default(),
            refusals: AtomicU64::default(),
        })
    }

    /// How many requests a cap has refused.
    pub(crate) fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }

    fn has(&self, major: u16, minor: u8) -> bool {
        self.device.driver().version() >= Version::new(major, minor)
    }

    /// With their seed: the file's, or those in the arena.
    fn any_weights(&self, random: &mut fastrand::Rng) -> (Frozen<u32>, u32) {
        let in_arena = self.weights.lock().unwrap().clone().filter(|_| random.bool());
        in_arena.unwrap_or_else(|| self.stored.weights())
    }

    /// As [`when_awake`], where running into a cap is no fault.
    fn unless_full<T>(&self, operation: impl FnMut() -> Result<T>) -> Result<Option<T>> {
        match when_awake(operation) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.refusals.fetch_add(1, Relaxed);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn sleep_and_wake(&self, random: &mut fastrand::Rng) -> Result<()> {
        let Ok(_alone) = self.sleeping.try_lock() else { return Ok(()) };
        let (arena, pages, backup) = (&self.arena, &self.pages, &self.backup);
        let graph_pool = &self.graph_pools[random.usize(..2)];
        let slept = (|| {
            match random.u8(..5) {
                0 => arena.sleep(SleepContents::Save)?,
                1 => pages.sleep_to(backup)?,
                2 => self.stored.wake_weights_from_their_file()?,
                _ => arena.sleep_to(backup)?,
            }
            match graph_pool.sleep() {
                // Another thread is capturing into it.
                Err(error) if error.kind() == ErrorKind::Capture => Ok(()),
                outcome => outcome,
            }
        })();
        let held = if arena.is_asleep() { arena.stats().reserved } else { 0 };
        slept.and(arena.wake()).and(pages.wake()).and(graph_pool.wake())?;
        if held > 0 { Err(wrong(format!("the sleeping arena held {held} bytes"))) } else { Ok(()) }
    }

    /// With the tenants gone, trimming must leave nothing. The engine can then be used again.
    pub(crate) fn check_empty(&self) -> Result<()> {
        self.weights.lock().unwrap().take();
        self.stored.drop_parts();
        // Once for the callbacks to run, and once for the frees of what they dropped.
        self.device.synchronize()?;
        self.device.synchronize()?;
        self.stored.check_empty()?;
        let [first, second] = &self.graph_pools;
        for (name, usage) in [
            ("arena", self.arena.trim().and_then(|_| self.arena.usage())?),
            ("first graph pool", first.trim().and_then(|_| first.usage())?),
            ("second graph pool", second.trim().and_then(|_| second.usage())?),
            ("page pool", self.pages.trim().and_then(|_| self.pages.usage())?),
            ("pinned cache", self.pinned.trim().and_then(|_| self.pinned.usage())?),
            ("backup", self.backup.trim().and_then(|_| self.backup.usage())?),
        ] {
            if usage.live + usage.awaiting_free + usage.cached > 0 {
                return Err(wrong(format!("after a trim, the {name} has {usage:?}")));
            }
        }
        let stats = self.arena.stats();
        if Some(stats.peak_reserved) > stats.cap {
            return Err(wrong(format!("the arena went over its cap: {stats:?}")));
        }
        Ok(())
    }
}
