//! One slab of pinned host memory.

use cuda_driver::{DevicePtr, PinnedFlags, PinnedMemory};

#[cfg(target_os = "linux")]
use super::pages::{RegisteredPages, register_new_pages};
use crate::base::{KIB, Result};
use crate::context::{Blocking, DeviceState, Entered, Teardown};

/// Every slab starts on a multiple of this, which is what direct I/O asks of a buffer.
pub(super) const PAGE: usize = 4 * KIB;

/// Pinned memory that every device reaches at the host's address. Dropping it waits for the device.
#[derive(Debug)]
pub(crate) enum SlabMemory {
    #[cfg(target_os = "linux")]
    Registered(RegisteredPages),
    Allocated(PinnedMemory),
}

impl Teardown for SlabMemory {
    fn blocking(&self) -> Blocking {
        Blocking::OnDevice
    }
}

impl SlabMemory {
    /// Pins `bytes`, which is not zero, if the host has them.
    pub(super) fn pin(gpu: &DeviceState, entered: &Entered, bytes: usize) -> Result<Self> {
        Self::pin_each(gpu, entered, &[bytes])?.remove(0)
    }

    /// Like [`SlabMemory::pin`] for each size, and faster. The driver may refuse some and not others.
    pub(super) fn pin_each(
        gpu: &DeviceState,
        entered: &Entered,
        sizes: &[usize],
    ) -> Result<Vec<Result<Self>>> {
        let _claim = gpu.claim_host_memory(entered, sizes.iter().sum())?;
        #[cfg(target_os = "linux")]
        let mut registered = register_new_pages(gpu, entered, sizes)?.into_iter();
        let pin = |&bytes: &usize| {
            #[cfg(target_os = "linux")]
            if let Some(pages) = registered.next().flatten() {
                return pages.map(Self::Registered);
            }
            let flags = PinnedFlags::PORTABLE;
            gpu.call(entered, |context| PinnedMemory::allocate(context, bytes, flags))
                .map(Self::Allocated)
        };
        Ok(sizes.iter().map(pin).collect())
    }

    pub(super) fn address(&self) -> DevicePtr {
        match self {
            #[cfg(target_os = "linux")]
            Self::Registered(pages) => pages.address(),
            Self::Allocated(memory) => memory.address(),
        }
    }
}
