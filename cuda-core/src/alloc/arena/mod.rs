//! The arena: a stream-ordered heap over virtual memory, and every device's default resource.
//!
//! The arena owns the mapped memory, and each stream borrows spans of it into a heap of its own.

mod access;
mod allocate;
mod borrowers;
mod builder;
mod cap;
mod graph_pool;
mod graph_share;
mod grow;
mod lending;
mod miss;
mod pass_through;
mod policy;
mod reclaim;
mod sleep;
mod space;
mod state;
mod window;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use builder::ArenaBuilder;
use cuda_driver::Access;
pub use graph_pool::{GraphPool, GraphPoolBuilder};
pub(crate) use graph_share::GraphShare;
use state::Core;

#[cfg(doc)]
use crate::ErrorKind;
use crate::alloc::HostBackup;
use crate::backing::{Keep, SleepContents};
use crate::base::{Result, close};
use crate::context::Phase;
use crate::runtime::{Device, HeapSlot};

/// A fast, tight allocator of device memory. Clones are cheap, and are the same arena.
///
/// Each stream reuses what it has freed at once, with no driver call. A stream that needs more takes
/// what others have finished with before any is mapped. At the cap, or when the device is full, an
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
    handles: Arc<Handles>,
}

/// The handles' share in the core, which lives on while any heap does.
struct Handles {
    /// Taken by the drop.
    core: Option<Arc<Core>>,
    max_wait: Duration,
}

/// What an [`Arena`] holds, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArenaStats {
    /// In buffers, each rounded up to 256 bytes.
    pub live: usize,
    /// The most that `live` has been. Exact with one stream. With several it is never too low, and is
    /// too high by at most 1/32 and 1 MiB.
    pub peak_live: usize,
    /// Device memory, in use or not. This is what the cap limits, together with graphs' temporaries
    /// in a device's default arena.
    pub reserved: usize,
    /// The most that `reserved` has been.
    pub peak_reserved: usize,
    /// Reserved addresses, with or without memory.
    pub address_space: usize,
    /// The cap, if there is one.
    pub cap: Option<usize>,
}

static_assertions::assert_impl_all!(Arena: Send, Sync);

impl Arena {
    /// Starts an arena on `device`.
    pub fn builder(device: &Device) -> ArenaBuilder {
        ArenaBuilder::new(device)
    }

    fn new(core: Arc<Core>, max_wait: Duration) -> Self {
        Self { slot: core.slot, handles: Arc::new(Handles { core: Some(core), max_wait }) }
    }

    /// The figures now, without a driver call. In a forked child they are all zero.
    pub fn stats(&self) -> ArenaStats {
        self.core().enter().map(|mut state| state.stats(self.core().mode)).unwrap_or_default()
    }

    /// Starts both peaks again from the present figures.
    pub fn reset_peaks(&self) {
        if let Ok(mut state) = self.core().enter() {
            state.borrowers.reset_peak();
            state.peak_reserved = state.reserved.used();
        }
    }

    /// Sets what `peer` may do with the arena's memory, now and as it grows. Taking access away
    /// waits for the peer's work, and its graphs that need the access then refuse to replay.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] if `peer` cannot reach this device.
    pub fn set_access(&self, peer: &Device, access: Access) -> Result<()> {
        self.core().set_access(peer, access)
    }

    /// What `peer` may do with the arena's memory.
    pub fn access(&self, peer: &Device) -> Result<Access> {
        self.core().access(peer)
    }

    /// Gives all of the arena's memory back to the device. Buffers keep their addresses, so graphs
    /// that use them work again after [`Arena::wake`]. Sleeping again does nothing.
    ///
    /// From the start of the call, allocating or using a buffer fails with [`ErrorKind::Asleep`];
    /// dropping one is fine. It waits for the operations that other threads have begun, and for the
    /// streams that have used the arena's memory.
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
        self.core().gpu.with_relaxed_capture(|| self.core().sleep(contents.into()))
    }

    /// Like [`Arena::sleep`], and saves the contents in `backup`, at the speed of the link.
    pub fn sleep_to(&self, backup: &HostBackup) -> Result<()> {
        self.core().gpu.with_relaxed_capture(|| self.core().sleep(Keep::In(backup.store())))
    }

    /// Puts memory behind the live buffers again. If the arena is awake, this does nothing.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`] if the device or the cap has no room. The arena stays asleep, with its
    /// contents, and a later call may succeed.
    pub fn wake(&self) -> Result<()> {
        self.core().gpu.with_relaxed_capture(|| self.core().wake())
    }

    /// Whether the arena is between [`Arena::sleep`] and [`Arena::wake`].
    pub fn is_asleep(&self) -> bool {
        self.core().enter().is_ok_and(|state| state.phase != Phase::Awake)
    }

    /// Drops this handle. If it is the last, returns the error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        close(self.core().gpu.driver().clone(), self)
    }

    fn core(&self) -> &Arc<Core> {
        self.handles.core.as_ref().expect("only the drop takes the core")
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        self.core.take().into_iter().for_each(Core::close);
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Arena").field(&self.stats()).finish()
    }
}
