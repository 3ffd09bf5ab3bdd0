//! What a device sets aside for its kernels.

use cuda_driver::{DeviceAttribute, Limit};

use super::Device;
use crate::base::Result;
use crate::context::Need;

impl Device {
    /// The limit's value now, in bytes.
    pub fn limit(&self, limit: Limit) -> Result<usize> {
        self.gpu().enter_and_call(|context| context.limit(limit))
    }

    /// Waits for the device, and sets a limit for every library in the process. Returns the value
    /// that the driver chose, which may be rounded.
    ///
    /// ```no_run
    /// # let device = cuda_test_utils::device();
    /// // For a kernel that recurses.
    /// assert!(device.set_limit(cuda_core::Limit::Stack, 4096)? >= 4096);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`Device::synchronize`]. The driver refuses a value past its own maximum, and a heap or a
    /// printf buffer that a kernel has already used. If the device has no room, even once idle memory
    /// has been released, the error is [`ErrorKind::OutOfMemory`](crate::ErrorKind::OutOfMemory).
    pub fn set_limit(&self, limit: Limit, bytes: usize) -> Result<usize> {
        self.gpu().await_flag_holds(&self.gpu().enter()?, "setting a limit")?;
        // The driver may wait too, which would ruin an open capture.
        self.synchronize()?;
        let need = match limit {
            Limit::Stack => self.need_for_stacks(bytes),
            _ => Need { purpose: "the driver's heap or printf buffer", bytes },
        };
        self.gpu().with_recovery(need, |context| context.set_limit(limit, bytes))?;
        self.limit(limit)
    }

    /// The driver sets a stack aside for every thread that the device can run at once.
    #[cold]
    pub(crate) fn need_for_stacks(&self, bytes_each: usize) -> Need {
        let count = |attribute| self.attribute(attribute).map_or(0, |count| count as usize);
        let threads = count(DeviceAttribute::MultiprocessorCount)
            * count(DeviceAttribute::MaxThreadsPerMultiprocessor);
        Need { purpose: "the store of threads' stacks", bytes: bytes_each.saturating_mul(threads) }
    }
}
