//! How much more memory the host can give. Linux grants far more than that, and kills the process
//! that touches it, so neither a failed allocation nor the driver can tell.

mod linux;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::Driver;

/// The host's memory that can still be touched, in bytes. Page cache counts, and swap does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HostMemory {
    /// In the whole system.
    pub available: usize,
    /// For this process: no more than its control group, and each one above that, has room for.
    pub allowed: usize,
}

impl HostMemory {
    /// The figures from `/proc` and the control groups, with no driver. It is `None` on other systems
    /// than Linux.
    pub fn now() -> Option<Self> {
        linux::read(&|path| std::fs::read(path).ok())
    }
}

type Probe = Arc<dyn Fn() -> Option<HostMemory> + Send + Sync>;

#[derive(Default)]
pub(crate) struct HostProbe(Mutex<Option<Probe>>);

impl HostProbe {
    fn lock(&self) -> MutexGuard<'_, Option<Probe>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Driver {
    /// The figures now, from `/proc` and the control groups. It is `None` on other systems than Linux,
    /// and in a forked child.
    pub fn host_memory(&self) -> Option<HostMemory> {
        self.check_process().ok()?;
        let probe = self.host_probe().lock().clone();
        match probe {
            Some(probe) => probe(),
            None => HostMemory::now(),
        }
    }

    /// Has [`Driver::host_memory`] ask `probe` instead: for a simulated host, or for one with memory
    /// that Linux does not count as available, such as swap or ZFS's cache.
    pub fn set_host_memory_probe(
        &self,
        probe: impl Fn() -> Option<HostMemory> + Send + Sync + 'static,
    ) {
        let previous = self.host_probe().lock().replace(Arc::new(probe));
        drop(previous);
    }
}
