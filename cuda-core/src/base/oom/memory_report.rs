//! A device's memory, by holder.

use std::fmt;

use cuda_driver::{GpuProcess, MemoryInfo};

use super::report::{Size, write_holders};
use super::{MemoryHolder, OtherProcesses};

/// Who holds a device's memory, in bytes. See [`Device::memory_report`](crate::Device::memory_report).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MemoryReport {
    /// The device's free and total memory.
    pub device: MemoryInfo,
    /// All that this crate has on the device, or pinned for it, largest first.
    pub holders: Vec<MemoryHolder>,
    /// In use on the device, and in no holder: the context, modules, streams, other libraries and
    /// other processes.
    pub unexplained: usize,
    processes: OtherProcesses,
}

impl MemoryReport {
    pub(crate) fn new(
        device: MemoryInfo,
        holders: Vec<MemoryHolder>,
        processes: OtherProcesses,
    ) -> Self {
        let ours = holders.iter().filter(|holder| holder.takes_device_memory());
        let explained = ours.map(MemoryHolder::bytes).sum();
        let unexplained = device.total.saturating_sub(device.free).saturating_sub(explained);
        Self { device, holders, unexplained, processes }
    }

    /// The other processes on the device, largest first, whose memory is part of what is unexplained.
    ///
    /// They are listed when this is first called, or the report is printed. There are none without the
    /// feature `nvml`, or if NVML cannot list them.
    pub fn other_processes(&self) -> &[GpuProcess] {
        self.processes.get()
    }
}

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MemoryInfo { free, total, .. } = self.device;
        write!(f, "{} in use of {}", Size(total.saturating_sub(free)), Size(total))?;
        write_holders(f, "", self.holders.iter().map(|holder| (holder.title(), holder.bytes())))?;
        write!(f, "\n  {} unexplained", Size(self.unexplained))?;
        self.processes.write(f, "of which: ")
    }
}
