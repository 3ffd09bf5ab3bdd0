//! What a device says about its memory, and about running out.

use std::sync::Arc;

use super::Device;
use crate::base::{AddressHolder, MemoryReport, OtherProcesses, OutOfMemory, Result};
use crate::context::{AddressSpace, Drops};

impl Device {
    /// Who holds the device's memory: every arena, pool, page pool, virtual buffer, graph, cache
    /// and import of this crate's, and what is left unexplained. It waits for no work.
    ///
    /// ```
    /// use cuda_core::{Arena, MemoryResource};
    /// # let device = cuda_test_utils::device();
    /// # let stream = device.new_stream()?;
    /// let arena = Arena::builder(&device).label("weights").build()?;
    /// let weights = arena.alloc::<f32>(&stream, 1024)?;
    ///
    /// let report = device.memory_report()?;
    /// let holder = report.holders.iter().find(|it| it.label.as_deref() == Some("weights"));
    /// assert_eq!(holder.map(|holder| holder.usage.live), Some(4096));
    /// println!("{report}");
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    pub fn memory_report(&self) -> Result<MemoryReport> {
        let gpu = self.gpu();
        let entered = &gpu.enter()?;
        gpu.shared().settle(Drops::All);
        gpu.call(entered, |context| {
            let processes = OtherProcesses::on(context.device());
            gpu.memory_info(entered)
                .map(|device| MemoryReport::new(device, gpu.memory_holders(entered), processes))
        })
    }

    /// Calls `hook` with each diagnosis on this device, in place of any earlier hook.
    ///
    /// It runs on the failing thread, before the error is returned, and is for logging. It is not
    /// called for a failure inside itself, and a panic in it goes no further. To make room,
    /// use [`OnPressure`](crate::OnPressure).
    pub fn on_out_of_memory(&self, hook: impl Fn(&OutOfMemory) + Send + Sync + 'static) {
        if !self.driver().is_forked() {
            self.gpu().observers().set_hook(Arc::new(hook));
        }
    }

    /// This crate's pools and reservations on the device, largest first. Unlike
    /// [`Device::address_space`], it makes no driver call.
    pub fn address_holders(&self) -> Result<Vec<AddressHolder>> {
        self.driver().check_process()?;
        Ok(self.gpu().ledger().holders())
    }

    /// Measures the address space, and leaves nothing reserved.
    ///
    /// Under `ulimit -v` the figure is the kernel's. Otherwise the largest free range is found by
    /// reserving it for a moment.
    ///
    /// ```
    /// # let device = cuda_test_utils::device();
    /// let space = device.address_space()?;
    /// println!("{:?} left; a default pool takes {}", space.headroom, space.uncapped_pool_cost);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    pub fn address_space(&self) -> Result<AddressSpace> {
        self.gpu().address_space(&self.gpu().enter()?)
    }
}
