use std::time::Duration;

use cuda_core::driver::Process;
use cuda_core::{
    Array, Device, ErrorKind, Graph, MIB, Result, Sampler, Sleep, SleepContents, Version,
    VirtualBuffer,
};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::sim::{DriverVersion, Machine};
use cuda_test_utils::{Rig, isolated, require, stream};

use crate::support::{Geometry, Outcome, Probes, assert_refused, ramp_array};

fn checkpoint_and_restore(device: &Device) -> Result<()> {
    let process = || device.driver().process(std::process::id());
    let Process::Running(running) = process()? else { panic!("the process is not running") };
    let checkpointed = running.lock(Duration::from_secs(30))?.checkpoint()?;
    assert!(matches!(process()?, Process::Checkpointed(_)));
    checkpointed.restore()?.unlock()?;
    Ok(())
}

/// A checkpoint stops every thread's calls, so the test has a process to itself.
#[test]
fn a_childs_arena_virtual_buffers_and_graphs_survive() {
    isolated(|| survive().unwrap());
}

#[test]
fn a_childs_arrays_survive_and_remappable_ones_are_refused() {
    isolated(|| arrays_survive().unwrap());
}

fn arrays_survive() -> Outcome {
    let stream = stream();
    require!(stream.device().driver().version() >= Version::new(12, 8), "needs CUDA 12.8");
    let probes = Probes::load(stream.rig())?;
    let small = ramp_array(&stream, &[8, 8])?;
    let large = ramp_array(&stream, &[512, 512])?;
    let sample = |array: &Array<f32>| {
        let texture = array.texture(Sampler::nearest())?;
        probes.sample(&stream, texture, Geometry::Plane, [1.5, 1.5, 0.0, 0.0]).map(|color| color[0])
    };
    assert_eq!([sample(&small)?, sample(&large)?], [9.0, 513.0]);
    let mut remappable = Array::<f32>::builder(&stream, &[512, 512]).remappable().build()?;
    assert_refused(
        checkpoint_and_restore(stream.device()),
        ErrorKind::InvalidArgument,
        "remappable",
    );
    remappable.sleep(SleepContents::Save)?;
    assert_refused(
        checkpoint_and_restore(stream.device()),
        ErrorKind::InvalidArgument,
        "remappable",
    );
    drop(remappable);
    checkpoint_and_restore(stream.device())?;
    assert_eq!([sample(&small)?, sample(&large)?], [9.0, 513.0]);
    Ok(())
}

fn survive() -> Outcome {
    let stream = stream();
    let device = stream.device();
    require!(device.driver().version() >= Version::new(12, 8), "needs CUDA 12.8");
    let kernels = Kernels::load(stream.rig())?;
    let mut weights = stream.alloc::<u32>(1000)?;
    kernels.fill_pattern(&stream, &mut weights, 3)?;
    let mut counts = VirtualBuffer::<u32>::builder(&stream).reserve_elements(4 * MIB).build()?;
    counts.grow(1000)?;
    stream.fill(&mut counts, 0)?;
    let mut graph = Graph::capture(device, |inside| {
        let mut temporary = inside.alloc::<u32>(1000)?;
        inside.copy(&counts, &mut temporary)?;
        kernels.add_constant(inside, &mut temporary, 1)?;
        inside.copy(&temporary, &mut counts)
    })?;
    graph.replay(&stream)?;

    checkpoint_and_restore(device)?;

    graph.replay(&stream)?;
    assert_eq!(stream.download(&counts)?, [2; 1000]);
    assert_eq!(kernels.mismatches(&stream, &weights, 3)?, 0);
    // Each can still map more memory.
    counts.grow(MIB)?;
    let mut large = stream.alloc::<u32>(16 * MIB)?;
    stream.copy(&counts, large.slice_mut(..counts.len())?)?;
    assert_eq!(stream.download(large.slice(..1000)?)?, [2; 1000]);
    Ok(())
}

#[test]
fn an_old_driver_fails_the_checkpoint_alone() -> Outcome {
    let rig = Rig::simulated(Machine::builder().driver_version(DriverVersion::V12_2).build());
    let stream = rig.device().new_stream()?;
    assert_refused(checkpoint_and_restore(stream.device()), ErrorKind::DriverTooOld, "12.8");
    assert_eq!(stream.download_array(&ramp_array(&stream, &[2])?)?, [0.0, 1.0]);
    Ok(())
}
