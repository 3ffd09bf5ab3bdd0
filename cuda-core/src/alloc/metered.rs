//! Statistics, over any resource.

use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::base::{MemoryKind, Mutex, Rank, Result, Usage};
use crate::context::{DriverLink, Drops};
use crate::memory::{Allocation, FreeListener, MemoryResource};
use crate::runtime::Stream;

/// Counts what is allocated through it. Clones share the figures.
///
/// ```
/// use cuda_core::{MemoryResource, Metered};
///
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let metered = Metered::new(device.clone());
/// drop(metered.alloc::<f32>(&stream, 256)?);
/// let stats = metered.stats();
/// assert_eq!((stats.live, stats.peak_live, stats.allocations), (0, 1024, 1));
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Metered<R> {
    resource: R,
    meter: Arc<Meter>,
}

static_assertions::assert_impl_all!(Metered<super::Pool>: Send, Sync);

/// What has passed through a [`Metered`] resource, as of one moment. Empty buffers do not count.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MeteredStats {
    /// The bytes that have not been freed.
    pub live: usize,
    /// The allocations that have not been freed.
    pub live_allocations: usize,
    /// The highest `live` since [`Metered::reset_peaks`].
    pub peak_live: usize,
    /// The bytes ever allocated.
    pub total: u64,
    /// The requests that succeeded.
    pub allocations: u64,
    /// The requests that failed.
    pub failures: u64,
}

#[derive(Debug)]
struct Meter {
    stats: Mutex<MeteredStats>,
    driver: DriverLink,
}

impl<R> Metered<R> {
    /// Starts counting from zero.
    pub fn new(resource: R) -> Self {
        let stats = Mutex::new(Rank::Metered, MeteredStats::default());
        Self { resource, meter: Arc::new(Meter { stats, driver: DriverLink::default() }) }
    }

    /// The figures.
    pub fn stats(&self) -> MeteredStats {
        self.meter.driver.settle();
        *self.meter.stats.lock()
    }

    /// Brings the high-water mark down to the live bytes.
    pub fn reset_peaks(&self) {
        self.meter.driver.settle();
        let mut stats = self.meter.stats.lock();
        stats.peak_live = stats.live;
    }

    /// The resource underneath.
    pub fn inner(&self) -> &R {
        &self.resource
    }
}

impl<R: MemoryResource> MemoryResource for Metered<R> {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        stream.driver().check_process()?;
        self.meter.driver.set(stream.gpu().shared());
        // A drop that is yet to be counted would raise the peak.
        stream.gpu().shared().settle(Drops::Quick);
        let outcome = self.resource.allocate(stream, bytes);
        let mut stats = self.meter.stats.lock();
        let bytes = bytes.get();
        let allocation = outcome.inspect_err(|_| stats.failures += 1)?;
        stats.live += bytes;
        stats.live_allocations += 1;
        stats.peak_live = stats.peak_live.max(stats.live);
        stats.total = stats.total.saturating_add(bytes as u64);
        stats.allocations += 1;
        drop(stats);
        Ok(allocation.with_listener(self.meter.clone(), bytes))
    }

    fn kind(&self) -> MemoryKind {
        self.resource.kind()
    }

    fn usage(&self) -> Result<Usage> {
        Ok(Usage { live: self.stats().live, ..Usage::default() })
    }

    fn trim(&self) -> Result<usize> {
        self.resource.trim()
    }
}

impl FreeListener for Meter {
    fn on_free(self: Arc<Self>, bytes: usize) {
        let mut stats = self.stats.lock();
        stats.live -= bytes;
        stats.live_allocations -= 1;
    }

    fn on_truncation(&self, bytes: usize) {
        self.stats.lock().live -= bytes;
    }
}
