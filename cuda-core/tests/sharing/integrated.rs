//! A GPU that shares the host's memory.

use cuda_core::{GIB, KIB, MIB, MemoryResource, OutOfMemoryCause, PlainDevice, Result};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Latch, Rig};

use crate::support::{streams, written};

fn with_page_cache() -> Rig {
    Rig::simulated(Machine::builder().memory(8 * GIB).integrated(7 * GIB).build())
}

#[test]
fn the_arena_takes_what_the_page_cache_would_yield_and_no_more() -> Result<()> {
    let rig = with_page_cache();
    let (device, [stream]) = (rig.device(), streams(&rig.device()));
    assert_eq!(device.context().memory_info()?.free, GIB);
    let _weights = written(&device, &stream, 6 * GIB)?;
    assert_eq!(device.memory_info()?.free, 2 * GIB);
    let error = stream.alloc::<u8>(3 * GIB).unwrap_err();
    assert_eq!(error.out_of_memory().unwrap().cause, OutOfMemoryCause::DeviceFull);
    Ok(())
}

#[test]
fn a_request_gets_the_page_cache_and_idle_memory_together() -> Result<()> {
    let rig = with_page_cache();
    let [stream] = streams(&rig.device());
    let idle = Vec::from_iter((0..16).map(|_| stream.alloc::<u8>(128 * MIB).unwrap()));
    drop(idle);
    PlainDevice::new().alloc::<u8>(&stream, 7 * GIB).map(drop)
}

#[test]
fn small_uploads_keep_their_bytes_until_the_stream_gets_to_them() -> Result<()> {
    let rig = with_page_cache();
    let [stream] = streams(&rig.device());
    for bytes in [4, KIB, 16 * KIB] {
        let latch = Latch::hold(&stream);
        let buffers = [1u8, 2, 3].map(|value| stream.upload(&vec![value; bytes]).unwrap());
        latch.release();
        for (buffer, value) in buffers.iter().zip(1..) {
            assert!(stream.download(buffer)? == vec![value; bytes], "{bytes} bytes of {value}");
        }
    }
    Ok(())
}
