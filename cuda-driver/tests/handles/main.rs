//! The owning handles, on whichever driver the environment chooses.

#[cfg(target_os = "linux")]
mod checkpoint;
mod devices;
mod errors;
mod log;
mod memory;
mod peers;
mod sweeps;
mod vmm;
mod work;

use cuda_driver::{Context, Stream, StreamFlags, StreamPriority};
use cuda_test_utils::Rig;

const MIB: usize = 1 << 20;

fn open(rig: &Rig) -> (Context, Stream) {
    let context = rig.device().context().clone();
    let stream = Stream::create(&context, StreamFlags::NON_BLOCKING, StreamPriority::DEFAULT);
    (context, stream.unwrap())
}

/// Fills a range, and reads its first and last byte back.
///
/// # Safety
/// The stream may write the range.
unsafe fn round_trip(
    stream: &Stream,
    address: cuda_driver::DevicePtr,
    bytes: usize,
) -> cuda_driver::Result<[u8; 2]> {
    let mut host = vec![0; bytes];
    // SAFETY: the caller vouches for the range, and `host` outlives the wait.
    unsafe {
        stream.fill_u8(address, 7, bytes)?;
        stream.copy_to_host(address, host.as_mut_ptr(), bytes)?;
    }
    stream.synchronize()?;
    Ok([host[0], host[bytes - 1]])
}
