//! Giving device memory back for a while, and keeping its addresses.

mod array_memory;
mod backup;
mod backup_store;
mod host_backup;
mod saved;
mod state;

pub(crate) use array_memory::{ARRAY, ARRAY_ASLEEP, ArrayMemory, Handles, Level, tile_pool};
pub use backup::SleepContents;
pub(crate) use backup::{Backup, Keep};
pub(crate) use backup_store::BackupStore;
pub use host_backup::HostBackup;
pub(crate) use state::{SleepState, SleepingMemory};

use crate::alloc::{PagePool, VirtualBuffer};
use crate::arena::{Arena, GraphPool};
use crate::base::Result;

/// Whatever can give its device memory back for a while: an [`Arena`], a [`VirtualBuffer`], a
/// [`PagePool`], a [`GraphPool`] or `safetensors::Weights`. Each has the same calls of its own, which
/// say more.
///
/// An [`Array`](crate::Array) sleeps too, through this trait alone.
///
/// Only arrays, virtual buffers and weights need the mutable borrow. For the others, a clone will do.
///
/// ```
/// use cuda_core::{Arena, GraphPool, Sleep, SleepContents, VirtualBuffer};
/// # let stream = cuda_test_utils::stream();
/// # let device = stream.device();
/// let mut all: Vec<Box<dyn Sleep>> = vec![
///     Box::new(Arena::builder(device).build()?),
///     Box::new(GraphPool::builder(device).build()?),
///     Box::new(VirtualBuffer::<f32>::builder(&stream).build()?),
/// ];
/// for memory in &mut all {
///     memory.sleep(SleepContents::Save)?;
/// }
/// assert!(all.iter().all(|memory| memory.is_asleep()));
/// for memory in &mut all {
///     memory.wake()?;
/// }
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub trait Sleep: Send + Sync {
    /// Waits for the work that uses the memory, and gives it back. If it is asleep, this does nothing.
    fn sleep(&mut self, contents: SleepContents) -> Result<()>;

    /// Like [`Sleep::sleep`], and saves the contents in `backup`.
    fn sleep_to(&mut self, backup: &HostBackup) -> Result<()>;

    /// Puts memory at the same addresses again, with what was saved. If it is awake, this does nothing.
    fn wake(&mut self) -> Result<()>;

    /// Whether it is between a sleep and a wake.
    fn is_asleep(&self) -> bool;
}

macro_rules! sleep_through_own_calls {
    ($(impl$(<$element:ident>)? for $type:ty;)*) => {$(
        impl$(<$element: bytemuck::Pod + Send + Sync>)? Sleep for $type {
            fn sleep(&mut self, contents: SleepContents) -> Result<()> {
                Self::sleep(self, contents)
            }

            fn sleep_to(&mut self, backup: &HostBackup) -> Result<()> {
                Self::sleep_to(self, backup)
            }

            fn wake(&mut self) -> Result<()> {
                Self::wake(self)
            }

            fn is_asleep(&self) -> bool {
                Self::is_asleep(self)
            }
        }
    )*};
}

sleep_through_own_calls! {
    impl for Arena;
    impl for PagePool;
    impl<T> for VirtualBuffer<T>;
}

#[cfg(feature = "safetensors")]
sleep_through_own_calls! {
    impl for crate::ext::safetensors::Weights;
}

/// Temporaries hold nothing between replays, so nothing is saved, and nothing is lost.
impl Sleep for GraphPool {
    fn sleep(&mut self, _: SleepContents) -> Result<()> {
        Self::sleep(self)
    }

    fn sleep_to(&mut self, _: &HostBackup) -> Result<()> {
        Self::sleep(self)
    }

    fn wake(&mut self) -> Result<()> {
        Self::wake(self)
    }

    fn is_asleep(&self) -> bool {
        Self::is_asleep(self)
    }
}
