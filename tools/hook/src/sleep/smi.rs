//! Asking `nvidia-smi`.

use std::io::Read;
use std::process::{Command, Stdio};

use cuda_core::MIB;

use crate::gpu::Gpu;

/// A device's free memory, for a process with no context there.
///
/// The driver's checkpoint locks the process's NVML too, so another process is asked.
pub(super) fn free_memory(gpu: &Gpu) -> Option<usize> {
    let mut command = Command::new("nvidia-smi");
    command.args([
        "--query-gpu=memory.free",
        "--format=csv,noheader,nounits",
        &format!("--id={}", gpu.uuid),
    ]);
    command
        .env_remove("LD_PRELOAD")
        .env(ferrule_control::variables::SWITCH, "off")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let (mut child, mut mebibytes) = (command.spawn().ok()?, String::new());
    let read = child.stdout.take().map(|mut output| output.read_to_string(&mut mebibytes));
    // The program may reap it first.
    _ = child.wait();
    read?.ok()?;
    mebibytes.trim().parse::<usize>().ok()?.checked_mul(MIB)
}
