//! What errors say, and how often.

use cuda_core::{MemoryResource, PlainDevice, Result, Version};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Rig, require, rig};
use rstest::rstest;

#[rstest]
fn an_error_has_the_drivers_log(rig: Rig) {
    require!(rig.driver().version() >= Version::new(12, 9), "the driver has no log");
    let error = rig.open(999).unwrap_err();
    assert!(error.log().is_some_and(|log| log.contains("cuDeviceGet")), "{error:?}");
}

#[test]
fn a_lost_context_is_reported_by_one_drop_and_by_every_close() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let (device, kernels) = (rig.device(), Kernels::load(&rig)?);
    let streams = (0..4).map(|_| device.new_stream()).collect::<Result<Vec<_>>>()?;
    let plain = || PlainDevice::new().alloc::<u8>(&streams[0], 8);
    let (mut buffers, closed) = (vec![plain()?, plain()?], plain()?);
    for stream in &streams {
        buffers.push(stream.zeros(64)?);
    }
    kernels.fault(&streams[0])?;
    assert!(streams[0].synchronize().unwrap_err().is_context_lost());
    drop((buffers, kernels));
    assert!(closed.close().unwrap_err().is_context_lost());
    drop(streams);
    let errors = rig.take_drop_errors();
    assert!(matches!(&errors[..], [only] if only.contains("the context is lost")), "{errors:?}");
    Ok(())
}

#[test]
fn an_unwrapped_error_shows_its_kind_and_its_message() {
    let stream = cuda_test_utils::stream();
    let budget = cuda_core::Budget::new(stream.device().clone(), 16);
    let error = stream.zeros_in::<u8>(&budget, 32).unwrap_err();
    assert_eq!(format!("{error:?}"), format!("OutOfMemory: {error}"));
}
