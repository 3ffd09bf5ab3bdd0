//! Several processes on one simulated device, and NVML's view of it. Each keeps its use in a file.

use std::ffi::{c_char, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use crate::MACHINE;

pub(crate) fn folder() -> Option<PathBuf> {
    env::var_os("SIMULATED_GPU").map(PathBuf::from)
}

pub(crate) fn memory() -> usize {
    if folder().is_some() { 256 << 20 } else { 80 << 30 }
}

fn held_by_others() -> usize {
    let files = folder().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let held = |file: fs::DirEntry| {
        let pid: u32 = file.file_name().to_str()?.parse().ok().filter(|&it| it != process::id())?;
        // A process that has ended has no program.
        fs::read_link(format!("/proc/{pid}/exe")).ok()?;
        Some(file.metadata().ok()?.len() as usize)
    };
    files.filter_map(held).sum()
}

/// A call that may take or free memory.
pub(crate) struct Visit(PathBuf);

impl Visit {
    pub(crate) fn begin(function: &str) -> Option<Self> {
        let starts = [
            "cuMemAlloc",
            "cuMemCreate",
            "cuMemFree",
            "cuMemGetInfo",
            "cuMemRelease",
            "cuMemUnmap",
            "cuCheckpoint",
            "cuCtxSetLimit",
        ];
        let folder = starts.iter().any(|start| function.starts_with(start)).then(folder)??;
        MACHINE.set_memory_of_other_processes(held_by_others());
        Some(Self(Path::join(&folder, process::id().to_string())))
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // Its length is the figure, since that changes in one step.
        let file = fs::File::options().append(true).create(true).open(&self.0);
        _ = file.and_then(|file| file.set_len(MACHINE.usage().device_memory as u64));
    }
}

/// As the real NVML does, during a checkpoint.
fn wait_while_locked() {
    // SAFETY: the count is writable.
    _ = unsafe { crate::cuDeviceGetCount(&mut 0) };
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn nvmlInit_v2() -> c_uint {
    wait_while_locked();
    0
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn nvmlDeviceGetHandleByUUID(_: *const c_char, _: *mut *mut c_void) -> c_uint {
    0
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn nvmlShutdown() -> c_uint {
    0
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    _: *mut c_void,
    count: &mut c_uint,
    out: Option<&mut [usize; 3]>,
) -> c_uint {
    const INSUFFICIENT_SIZE: c_uint = 7;
    wait_while_locked();
    *count = 1;
    let Some(out) = out else { return INSUFFICIENT_SIZE };
    *out = [process::id() as usize, MACHINE.usage().device_memory, 0];
    0
}
