//! The arena: a stream-ordered heap over virtual memory, and every device's default resource.
//!
//! The arena owns the mapped memory, and each stream borrows spans of it into a heap of its own.

mod access;
mod allocate;
mod borrowers;
mod builder;
mod cap;
mod claim;
mod contention;
mod graph_heap;
mod graph_pool;
mod graph_share;
mod graph_sleep;
mod grow;
mod handle;
mod heap;
mod heaps;
mod lending;
mod miss;
mod outgrowing;
mod parking;
mod pass_through;
mod policy;
mod reclaim;
mod region;
mod reserve;
mod shortage;
mod sleep;
mod space;
mod state;
mod waiters;
mod window;

use std::fmt;
use std::sync::Arc;

pub use builder::ArenaBuilder;
#[cfg(feature = "safetensors")]
pub(crate) use claim::{ArenaCap, Claim};
use cuda_driver::Access;
pub(crate) use graph_heap::CaptureHeap;
pub use graph_pool::{GraphPool, GraphPoolBuilder};
pub(crate) use graph_share::GraphShare;
pub(crate) use graph_sleep::SharedGraphHeap;
pub(crate) use handle::ArenaHandle;
pub(crate) use heap::Heap;
pub(crate) use heaps::{Block, HeapSlot, HeapTable, Hit, SlotLease, StreamHeaps};
use pass_through::PassThrough;
pub(crate) use region::Region;
pub(crate) use state::ArenaInner;

use crate::base::{Error, ErrorKind, MemoryStats, Result, close};
use crate::context::DeviceState;
use crate::runtime::Device;
use crate::sleep::{HostBackup, Keep, SleepContents};

/// A fast, tight allocator of device memory. Clones are cheap, and are the same arena.
///
/// Each stream reuses what it has freed at once, with no driver call. A stream that needs more takes
/// what others no longer use before any is mapped. At the cap, or when the device is full, an
/// allocation may wait for that.
///
/// Buffers may outlive the arena. Its memory is released when both the arena and its last buffer
/// are gone, and that drop waits for the work that uses the memory.
///
/// ```
/// # let device = cuda_test_utils::device();
/// use cuda_core::{Arena, MemoryResource};
///
/// let stream = device.new_stream()?;
/// let arena = Arena::builder(&device).cap(64 << 20).build()?;
/// let buffer = arena.alloc::<f32>(&stream, 1024)?;
/// assert_eq!(arena.stats().live, 4096);
/// assert!(arena.alloc::<u8>(&stream, 65 << 20).is_err());
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Arena {
    /// A copy, so that a hit reads nothing that streams share.
    slot: HeapSlot,
    backend: Backend,
}

#[derive(Clone)]
enum Backend {
    Heaps(ArenaHandle),
    PassThrough(Arc<PassThrough>),
}

static_assertions::assert_impl_all!(Arena: Send, Sync);

impl Arena {
    /// Starts an arena on `device`.
    pub fn builder(device: &Device) -> ArenaBuilder {
        ArenaBuilder::new(device)
    }

    /// The figures now. In a forked child they are all zero.
    pub fn stats(&self) -> MemoryStats {
        match &self.backend {
            Backend::Heaps(arena) => arena.stats(),
            Backend::PassThrough(resource) => resource.stats(),
        }
    }

    /// Starts both peaks again from the present figures.
    pub fn reset_peaks(&self) {
        match &self.backend {
            Backend::Heaps(arena) => arena.reset_peaks(),
            Backend::PassThrough(resource) => resource.reset_peak(),
        }
    }

    /// Sets what `peer` may do with the arena's memory, now and as it grows. Taking access away
    /// waits for the peer's work, and its graphs that need the access then refuse to replay.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] if `peer` cannot reach this device.
    pub fn set_access(&self, peer: &Device, access: Access) -> Result<()> {
        self.heaps_for("peer access")?.set_access(peer, access)
    }

    /// What `peer` may do with the arena's memory.
    pub fn access(&self, peer: &Device) -> Result<Access> {
        match &self.backend {
            Backend::Heaps(arena) => arena.access(peer),
            Backend::PassThrough(_) if peer.gpu() == self.gpu() => Ok(Access::ReadWrite),
            Backend::PassThrough(_) => Ok(Access::None),
        }
    }

    /// Gives all of the arena's memory back to the device. Buffers keep their addresses, so graphs
    /// that use them work again after [`Arena::wake`]. Sleeping again does nothing.
    ///
    /// From the start of the call, allocating or using a buffer fails with [`ErrorKind::Asleep`];
    /// dropping one is fine. It waits for the operations that other threads have begun, and for the
    /// streams that have used the arena's memory.
    ///
    /// The temporaries of graphs that have no [`GraphPool`] sleep with [`Device::arena`]. Those that
    /// are a graph's outputs are always saved.
    ///
    /// ```
    /// # let device = cuda_test_utils::device();
    /// # let stream = device.new_stream()?;
    /// use cuda_core::{Arena, MemoryResource, SleepContents};
    ///
    /// let arena = Arena::builder(&device).build()?;
    /// let mut weights = arena.alloc::<u32>(&stream, 4)?;
    /// stream.fill(&mut weights, 7)?;
    /// arena.sleep(SleepContents::Save)?;
    /// assert_eq!(arena.stats().reserved, 0);
    /// arena.wake()?;
    /// assert_eq!(stream.download(&weights)?, [7; 4]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`] if the host cannot hold the contents. The arena stays awake.
    pub fn sleep(&self, contents: SleepContents) -> Result<()> {
        self.heaps_for("sleep")?.sleep(contents.into())
    }

    /// Like [`Arena::sleep`], and saves the contents in `backup`, at the speed of PCIe.
    pub fn sleep_to(&self, backup: &HostBackup) -> Result<()> {
        self.heaps_for("sleep")?.sleep(Keep::In(backup.store()))
    }

    /// Puts memory behind the live buffers again. If the arena is awake, this does nothing.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`] if the device or the cap has no room. The arena stays asleep, with its
    /// contents, and a later call may succeed.
    pub fn wake(&self) -> Result<()> {
        self.heaps_for("sleep").map_or(Ok(()), |arena| arena.wake())
    }

    /// Whether the arena is between [`Arena::sleep`] and [`Arena::wake`].
    pub fn is_asleep(&self) -> bool {
        matches!(&self.backend, Backend::Heaps(arena) if arena.sleep.is_asleep())
    }

    /// Drops this handle. If it is the last, returns the error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        close(self.gpu().driver().clone(), self)
    }

    fn gpu(&self) -> &DeviceState {
        match &self.backend {
            Backend::Heaps(arena) => &arena.gpu,
            Backend::PassThrough(resource) => &resource.gpu,
        }
    }

    /// The arena's mapped memory, which `feature` needs.
    fn heaps_for(&self, feature: &str) -> Result<&ArenaHandle> {
        let Backend::Heaps(arena) = &self.backend else {
            let message = format!("an arena in pass-through mode does not offer {feature}");
            return Err(Error::of(ErrorKind::NotSupported, message));
        };
        Ok(arena)
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Arena").field(&self.stats()).finish()
    }
}
