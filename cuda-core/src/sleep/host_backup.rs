//! Pinned memory for what sleeps.

use std::sync::Arc;

use super::BackupStore;
use crate::base::{Result, Usage, close};
use crate::runtime::Device;

/// Pinned host memory that holds the contents of what sleeps, and is kept for the next time. Clones
/// share it, and it may serve several arenas, virtual buffers and page pools at once.
///
/// The first sleep pins what it needs, on several threads. From then on, sleeps and wakes run at the
/// speed of PCIe. It goes on holding [`Frozen`](crate::Frozen) buffers until they are dropped, so
/// those are not copied again.
///
/// ```
/// use cuda_core::{Arena, GIB, HostBackup};
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let (arena, backup) = (Arena::builder(&device).build()?, HostBackup::new(&device, GIB));
/// let weights = stream.upload_in(&arena, &[7u32; 1024])?.freeze()?;
/// for _ in 0..2 {
///     arena.sleep_to(&backup)?; // The second time, nothing is copied.
///     arena.wake()?;
/// }
/// assert_eq!(stream.download(&weights)?, [7; 1024]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct HostBackup(Arc<BackupStore>);

static_assertions::assert_impl_all!(HostBackup: Send, Sync);

impl HostBackup {
    /// An empty backup that never pins more than `cap` bytes. A sleep that needs more fails with
    /// [`ErrorKind::OutOfMemory`](crate::ErrorKind::OutOfMemory), and leaves the memory awake.
    pub fn new(device: &Device, cap: usize) -> Self {
        Self(Arc::new(BackupStore::new(device.gpu(), cap)))
    }

    /// Pins memory now, until at least `bytes` are free for contents, so that the first sleep is as
    /// fast as later ones.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`](crate::ErrorKind::OutOfMemory) if the cap or the host has no room.
    /// Nothing is pinned then.
    pub fn prefill(&self, bytes: usize) -> Result<()> {
        self.0.slabs()?.prefill(bytes)
    }

    /// What it holds now. Saved contents are `live`.
    pub fn usage(&self) -> Result<Usage> {
        self.0.slabs()?.usage()
    }

    /// Unpins what holds no contents, and says how many bytes that was. If there is any, the driver
    /// waits for the device.
    pub fn trim(&self) -> Result<usize> {
        self.0.slabs()?.trim(&self.0.gpu().enter()?)
    }

    /// Drops this handle. If it is the last owner, returns the error that dropping sends to the
    /// hook. What is asleep keeps its contents until it wakes.
    pub fn close(self) -> Result<()> {
        close(self.0.gpu().driver().clone(), self)
    }

    pub(crate) fn store(&self) -> &BackupStore {
        &self.0
    }
}
