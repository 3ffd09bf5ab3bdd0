use std::fmt::Debug;

use cuda_core::{
    Device, DeviceAttribute, MemoryResource, OutOfMemory, Pool, Result, ReusePolicy, Stream,
    Version,
};
use cuda_sys::CUresult;
use cuda_test_utils::Rig;
use cuda_test_utils::sim::MachineBuilder;

pub(crate) const OUT_OF_MEMORY: CUresult = CUresult::CUDA_ERROR_OUT_OF_MEMORY;
pub(crate) const UNKNOWN: CUresult = CUresult::CUDA_ERROR_UNKNOWN;

pub(crate) const POLICIES: [ReusePolicy; 3] =
    [ReusePolicy::FollowEvents, ReusePolicy::Opportunistic, ReusePolicy::InsertWaits];

/// Bind it as `let (rig, device, stream)`, so that the rig is dropped last.
pub(crate) type Setup = (Rig, Device, Stream);

pub(crate) fn setup() -> Setup {
    setup_on(cuda_test_utils::rig())
}

pub(crate) fn simulated(machine: MachineBuilder) -> Setup {
    setup_on(Rig::simulated(machine.build()))
}

pub(crate) fn setup_on(rig: Rig) -> Setup {
    let device = rig.device();
    let stream = device.new_stream().unwrap();
    (rig, device, stream)
}

pub(crate) fn capped(device: &Device, cap: usize) -> Pool {
    Pool::builder(device).cap(cap).build().unwrap()
}

pub(crate) fn is_at_least(device: &Device, major: u16, minor: u8) -> bool {
    device.driver().version() >= Version::new(major, minor)
}

pub(crate) fn shares_managed_memory(device: &Device) -> bool {
    device.supports(DeviceAttribute::ConcurrentManagedAccess).unwrap()
}

#[track_caller]
pub(crate) fn diagnosis<T: Debug>(outcome: Result<T>) -> OutOfMemory {
    let error = outcome.unwrap_err();
    error.out_of_memory().unwrap_or_else(|| panic!("not a diagnosis: {error}")).clone()
}

/// Uses some memory from `resource`. On a real GPU that also loads the driver's own fill kernel,
/// which would otherwise wait for a latch.
#[track_caller]
pub(crate) fn assert_works(resource: &impl MemoryResource, stream: &Stream) {
    let mut buffer = resource.alloc::<u32>(stream, 256).unwrap();
    stream.fill(&mut buffer, 0xC0FFEE).unwrap();
    assert_eq!(stream.download(&buffer).unwrap(), [0xC0FFEE; 256]);
}

/// A pool that `stream` has used, but whose drop need not wait for it.
pub(crate) fn used_by(stream: &Stream, pool: Pool) -> Pool {
    assert_works(&pool, stream);
    stream.synchronize().unwrap();
    pool.trim_to(usize::MAX).unwrap();
    pool
}
