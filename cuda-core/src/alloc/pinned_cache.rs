//! The caching allocator for pinned host memory.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::backing::PinnedSlabs;
use crate::base::{Error, MemoryKind, Result, Usage, close};

use crate::memory::{Allocation, Leases, MemoryResource};
use crate::runtime::{Device, Stream};

/// Pinned host memory that is kept for reuse, up to a cap. Clones share one cache.
///
/// A new buffer is idle, so the host may fill it at once, whatever its stream has queued. A dropped
/// one is reused only after the work that uses it has finished. A hit makes no driver call.
///
/// It grows by slabs that several threads pin. A buffer of 64 KiB or more, or of a multiple of 4 KiB,
/// starts on a page, as direct I/O needs.
///
/// At the cap, an allocation blocks until enough dropped buffers have become free, on whichever
/// streams. If the cached pieces are then all too small, it trims the cache and pins them again as
/// one. The driver waits for the whole device whenever memory is unpinned: in a trim, and when the
/// cache and its buffers are gone.
///
/// ```
/// use cuda_core::{MIB, MemoryResource, PinnedCache};
///
/// # let stream = cuda_test_utils::stream();
/// let cache = PinnedCache::new(stream.device(), 64 * MIB);
/// let mut batch = cache.alloc::<f32>(&stream, 1024)?;
/// batch.host_slice_mut()?.fill(0.5);
/// let mut on_device = stream.alloc(1024)?;
/// stream.copy(&batch, &mut on_device)?;
/// drop(batch); // Neither the copy nor the drop has waited.
/// assert_eq!(stream.download(&on_device)?, [0.5; 1024]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct PinnedCache {
    slabs: Arc<PinnedSlabs>,
    leases: Arc<Leases>,
    cap: usize,
}

static_assertions::assert_impl_all!(PinnedCache: Send, Sync);

impl PinnedCache {
    /// An empty cache that never pins more than `cap` bytes. Every device reaches its memory.
    pub fn new(device: &Device, cap: usize) -> Self {
        Self {
            slabs: PinnedSlabs::new(device.gpu(), "the pinned cache", cap),
            leases: Arc::default(),
            cap,
        }
    }

    /// Pins memory now, until at least `bytes` are cached, so that later buffers need not wait for
    /// that. What it adds is one slab, which buffers of any sizes share.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`](crate::ErrorKind::OutOfMemory) if the cap or the host has no room.
    /// Nothing is pinned then.
    pub fn prefill(&self, bytes: usize) -> Result<()> {
        self.slabs.prefill(bytes)
    }

    /// Like `usage`, with no look at the streams.
    pub(crate) fn known_usage(&self) -> Usage {
        self.slabs.known_usage()
    }

    /// Drops this handle. If it is the last owner, returns the error that dropping sends to the
    /// hook.
    pub fn close(self) -> Result<()> {
        close(self.slabs.gpu().driver().clone(), self)
    }
}

impl MemoryResource for PinnedCache {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        let stream = stream.for_allocation()?;
        let slabs = &self.slabs;
        let bytes = bytes.get();
        if stream.driver() != slabs.gpu().driver() {
            return Err(Error::invalid("the cache and the stream belong to different drivers"));
        }
        let lease = slabs.obtain(bytes)?;
        Ok(Allocation::of_lease(stream, lease, bytes, &self.leases))
    }

    fn kind(&self) -> MemoryKind {
        MemoryKind::Pinned
    }

    /// Each buffer counts as a multiple of 256 bytes, or from 64 KiB as a multiple of 4 KiB.
    fn usage(&self) -> Result<Usage> {
        self.slabs.usage()
    }

    fn trim(&self) -> Result<usize> {
        self.slabs.gpu().shared().run_deferred();
        self.slabs.trim(&self.slabs.gpu().enter()?)
    }
}

impl fmt::Debug for PinnedCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedCache").field("cap", &self.cap).finish_non_exhaustive()
    }
}
