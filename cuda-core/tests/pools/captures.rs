//! Another library's global-mode capture, which most of these driver calls would ruin.

use cuda_core::driver::{CaptureMode, Stream as RawStream, StreamFlags};
use cuda_core::{
    Device, KIB, MIB, MemoryResource, PlainDevice, PlainManaged, PlainPinned, Result, Stream,
    StreamPriority,
};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, stream};
use rstest::rstest;

use crate::support::*;

fn during_a_foreign_capture(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let foreign =
        RawStream::create(device.context(), StreamFlags::NON_BLOCKING, StreamPriority::DEFAULT)?;
    // SAFETY: nothing is queued on the stream.
    unsafe { foreign.begin_capture(CaptureMode::Global)? };
    let outcome = work();
    let ended = foreign.end_capture();
    outcome.and(ended.map(drop).map_err(Into::into))
}

#[rstest]
#[case::device(&PlainDevice::new())]
#[case::pinned(&PlainPinned::new())]
#[case::managed(&PlainManaged::new())]
fn plain_memory_leaves_it_intact(#[case] resource: &dyn MemoryResource) -> Result<()> {
    let (_rig, device, stream) = simulated(Machine::builder());
    during_a_foreign_capture(&device, || {
        MemoryResource::alloc::<u8>(&resource, &stream, KIB)?.close()
    })
}

#[test]
fn registering_leaves_it_intact() -> Result<()> {
    let (_rig, device, stream) = simulated(Machine::builder());
    during_a_foreign_capture(&device, || {
        stream.register(vec![0u8; 64 * KIB])?.into_inner()?;
        stream.register(vec![0u8; 64 * KIB])?.into_buffer().close()
    })
}

#[test]
fn making_trimming_and_closing_a_pool_leave_it_intact() -> Result<()> {
    let (_rig, device, stream) = simulated(Machine::builder());
    let used = capped(&device, MIB);
    assert_works(&used, &stream);
    during_a_foreign_capture(&device, || {
        capped(&device, MIB).make_current()?.close()?;
        used.stats()?;
        used.trim()?;
        used.close()
    })
}

#[rstest]
fn allocating_from_a_pool_and_freeing_leave_it_intact(stream: Fixture<Stream>) -> Result<()> {
    let pool = capped(stream.device(), MIB);
    assert_works(&pool, &stream);
    during_a_foreign_capture(stream.device(), || pool.alloc::<u8>(&stream, KIB)?.close())
}
