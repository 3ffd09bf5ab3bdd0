//! The processes on a GPU. CUDA does not know them, so they come from NVML.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Device, Driver, Uuid};

/// A process that uses a GPU.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuProcess {
    /// Its id. Seen from a container, that may be the one that it has on the host.
    pub id: u32,
    /// Its program, if that can be told.
    pub name: Option<String>,
    /// What it holds of the GPU's memory. Windows does not say.
    pub bytes: Option<usize>,
    /// Whether it may be this process, which is not listed under its own id in some containers.
    pub may_be_this_one: bool,
}

impl GpuProcess {
    /// One entry for a [probe](Driver::set_process_probe) to give.
    pub fn new(id: u32, name: Option<String>, bytes: Option<usize>) -> Self {
        Self { id, name, bytes, may_be_this_one: false }
    }
}

/// Why a GPU's processes cannot be listed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ProcessListError(pub String);

type Listed = Result<Vec<GpuProcess>, ProcessListError>;
type Probe = Arc<dyn Fn(Uuid) -> Listed + Send + Sync>;

#[derive(Default)]
pub(crate) struct ProcessProbe(Mutex<Option<Probe>>);

impl ProcessProbe {
    fn lock(&self) -> MutexGuard<'_, Option<Probe>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Driver {
    /// Has [`Device::other_processes`] ask `probe` in place of NVML, as a simulated machine does. It
    /// lists all the processes on that GPU, this one included.
    pub fn set_process_probe(&self, probe: impl Fn(Uuid) -> Listed + Send + Sync + 'static) {
        if self.check_process().is_ok() {
            let previous = self.process_probe().lock().replace(Arc::new(probe));
            drop(previous);
        }
    }
}

impl Device {
    /// The other processes that use the GPU, largest first. It needs the feature `nvml`, and opens
    /// and closes that library.
    pub fn other_processes(&self) -> Result<Vec<GpuProcess>, ProcessListError> {
        let unknown = |error: crate::Error| ProcessListError(error.to_string());
        let uses_gpu = self.has_primary_context().map_err(unknown)?;
        let mut processes = self.all_processes()?;
        let count = processes.len();
        processes.retain(|process| process.id != std::process::id());
        if uses_gpu && processes.len() == count {
            // This process is there under another id.
            if count == 1 {
                processes.clear();
            }
            for process in &mut processes {
                process.may_be_this_one = true;
            }
        }
        processes.sort_by_key(|process| std::cmp::Reverse(process.bytes));
        Ok(processes)
    }

    /// This process, if it is listed under its own id. It needs what [`Device::other_processes`] does.
    pub fn this_process(&self) -> Result<Option<GpuProcess>, ProcessListError> {
        Ok(self.all_processes()?.into_iter().find(|process| process.id == std::process::id()))
    }

    fn all_processes(&self) -> Listed {
        // NVML numbers devices in another order, and sees those that are hidden from CUDA.
        let uuid = self.uuid().map_err(|error| ProcessListError(error.to_string()))?;
        let probe = self.driver().process_probe().lock().clone();
        probe.map_or_else(|| ask_nvml(uuid), |probe| probe(uuid))
    }

    fn has_primary_context(&self) -> crate::Result<bool> {
        let mut flags = 0;
        let mut is_active = 0;
        let device = self.as_raw();
        // SAFETY: both outputs are writable.
        unsafe {
            call!(self.driver(), cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active))?
        };
        Ok(is_active != 0)
    }
}

#[cfg(not(feature = "nvml"))]
fn ask_nvml(_: Uuid) -> Listed {
    Err(ProcessListError("listing a GPU's processes needs the feature `nvml`".into()))
}

#[cfg(feature = "nvml")]
fn ask_nvml(uuid: Uuid) -> Listed {
    use nvml_wrapper::Nvml;
    use nvml_wrapper::enums::device::UsedGpuMemory;

    const LONGEST_NAME: usize = 1024;
    let failed = |error| ProcessListError(format!("NVML cannot list the GPU's processes: {error}"));
    let nvml = Nvml::init().map_err(failed)?;
    let name = uuid.to_string();
    let as_instance = |error| nvml.device_by_uuid(name.replacen("GPU", "MIG", 1)).or(Err(error));
    let device = nvml.device_by_uuid(name.as_str()).or_else(as_instance).map_err(failed)?;
    let mut found = device.running_compute_processes().map_err(failed)?;
    // Not every GPU runs graphics. A process that does both is in both lists, with all its memory.
    found.extend(device.running_graphics_processes().unwrap_or_default());
    found.sort_by_key(|process| process.pid);
    found.dedup_by_key(|process| process.pid);
    // NVML looks a name up among this process's ids, so with the host's it would find another's.
    let ids_are_ours = found.iter().any(|it| it.pid == std::process::id()) || has_hosts_ids();
    let describe = |process: nvml_wrapper::struct_wrappers::device::ProcessInfo| {
        let name = ids_are_ours.then(|| nvml.sys_process_name(process.pid, LONGEST_NAME).ok());
        let bytes = match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => usize::try_from(bytes).ok(),
            UsedGpuMemory::Unavailable => None,
        };
        GpuProcess::new(process.pid, name.flatten().filter(|name| !name.is_empty()), bytes)
    };
    Ok(found.into_iter().map(describe).collect())
}

/// Whether this process is in the first namespace of ids, which Linux gives a fixed number.
#[cfg(feature = "nvml")]
fn has_hosts_ids() -> bool {
    let namespace = std::fs::read_link("/proc/self/ns/pid");
    !cfg!(target_os = "linux") || namespace.is_ok_and(|it| it.as_os_str() == "pid:[4026531836]")
}
