//! Another API's memory and semaphores: Vulkan's on a GPU, or else the simulator's.

#[expect(dead_code, reason = "only its example queues Vulkan's work")]
#[path = "../../vulkan_turns/vulkan.rs"]
mod vulkan;

use std::os::fd::OwnedFd;
use std::sync::{Mutex, OnceLock};

use cuda_core::interop::external::{Dedication, ExternalMemory, SemaphoreKind};
use cuda_test_utils::TestDriver;
use cuda_test_utils::sim::Machine;
use vulkan::Vulkan;

/// What it makes lasts as long as the process or the machine. A second import plays its queue.
pub(crate) enum Exporter {
    Simulated(Machine),
    Real(&'static Mutex<Vulkan>),
}

impl Exporter {
    /// `None` on a GPU without Vulkan's loader. Vulkan keeps descriptors of the GPU's device file.
    pub(crate) fn of(driver: &TestDriver) -> Option<Self> {
        static VULKAN: OnceLock<Option<Mutex<Vulkan>>> = OnceLock::new();
        if let Some(machine) = driver.machine() {
            return Some(Self::Simulated(machine.clone()));
        }
        let uuid = driver.driver().device(0).and_then(|device| device.uuid()).unwrap();
        VULKAN.get_or_init(|| Vulkan::open(uuid).ok().map(Mutex::new)).as_ref().map(Self::Real)
    }

    pub(crate) fn memory(&self, bytes: usize, dedication: Dedication) -> ExternalMemory {
        match self {
            Self::Simulated(machine) => {
                let descriptor = machine.external_memory(bytes, dedication);
                ExternalMemory { descriptor, bytes, dedication }
            }
            Self::Real(vulkan) => {
                let vulkan = vulkan.lock().unwrap();
                vulkan.export(vulkan.allocate(bytes, dedication).unwrap()).unwrap()
            }
        }
    }

    pub(crate) fn semaphore(&self, kind: SemaphoreKind) -> OwnedFd {
        match self {
            Self::Simulated(machine) => machine.external_semaphore(kind),
            Self::Real(vulkan) => vulkan.lock().unwrap().semaphore(kind).unwrap().1,
        }
    }
}

/// The same memory, for another import.
pub(crate) fn copy_of(memory: &ExternalMemory) -> ExternalMemory {
    ExternalMemory { descriptor: memory.descriptor.try_clone().unwrap(), ..*memory }
}
