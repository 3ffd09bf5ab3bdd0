//! Finding out what another library's pointer is.

use cuda_driver::{DeviceId, DevicePtr, PointerKind};

use crate::base::{MemoryKind, Result};
use crate::runtime::Device;

/// The driver's allocation around an address. An allocator may have cut many buffers from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Classified {
    /// Where the memory lives.
    pub kind: MemoryKind,
    /// The device that holds it, or for which it was allocated.
    pub device: DeviceId,
    /// The allocation's first byte. For mapped memory, that of the whole reservation.
    pub start: DevicePtr,
    /// The bytes from there to the end.
    pub size: usize,
}

/// What lies at `address`, on any device of `device`'s driver. It is `None` for ordinary host
/// memory, and for nothing at all.
///
/// ```
/// use cuda_core::{DevicePtr, MemoryKind, interop::classify};
///
/// # let stream = cuda_test_utils::stream();
/// let (device, buffer) = (stream.device(), stream.zeros::<u8>(8)?);
/// assert_eq!(classify(device, buffer.address())?.unwrap().kind, MemoryKind::Device);
/// assert_eq!(classify(device, DevicePtr::from_host(&0u8))?, None);
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub fn classify(device: &Device, address: DevicePtr) -> Result<Option<Classified>> {
    let found = device.gpu().enter_and_call(|context| context.pointer_info(address))?;
    Ok(found.map(|found| Classified {
        kind: match found.kind {
            PointerKind::Pinned => MemoryKind::Pinned,
            PointerKind::Managed => MemoryKind::Managed,
            _ => MemoryKind::Device,
        },
        device: found.device,
        start: found.start,
        size: found.size,
    }))
}
