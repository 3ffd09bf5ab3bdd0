use cuda_core::ErrorKind::{Asleep, Discarded, InUse};
use cuda_core::{Array, Graph, HostBackup, MIB, Sampler, Sleep, SleepContents};
use cuda_test_utils::stream;
use rstest::rstest;

use crate::support::{Geometry, Outcome, Probes, assert_refused, ramp, ramp_array, remappable_if};

#[rstest]
fn a_graph_samples_an_array_again_after_its_sleep(#[values(8, 1000)] side: usize) -> Outcome {
    let stream = stream();
    let device = stream.device();
    let probes = Probes::load(stream.rig())?;
    let mut array = Array::builder(&stream, &[side, side]).remappable().build()?;
    stream.upload_array(&ramp(side * side), &mut array)?;
    let mut color = stream.alloc(4)?;
    let mut packed = stream.alloc(side * side)?;
    let mut graph = Graph::capture(device, |inside| {
        let texture = array.texture(Sampler::nearest())?;
        inside.copy_from_array(&array, &mut packed)?;
        probes.queue_sample(inside, texture, Geometry::Plane, [3.5, 2.5, 0.0, 0.0], &mut color)
    })?;
    graph.replay(&stream)?;
    array.sleep(SleepContents::Save)?;
    assert!(device.memory_report()?.holders.iter().all(|it| it.name != "an array"));
    assert_refused(graph.replay(&stream), Asleep, "array is asleep");
    assert_refused(stream.download_array(&array), Asleep, "array is asleep");
    stream.fill(&mut color, 0.0)?;
    stream.fill(&mut packed, 0.0)?;
    // It may take the pages that the array had.
    let _other = ramp_array(&stream, &[999, 999])?;
    array.wake()?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&color)?[0], (2 * side + 3) as f32);
    assert!(stream.download(&packed)? == ramp(side * side));
    Ok(())
}

#[test]
fn an_array_sleeps_by_default_once_no_graph_holds_it() -> Outcome {
    let stream = stream();
    let probes = Probes::load(stream.rig())?;
    let mut array = ramp_array(&stream, &[8, 8])?;
    let sample = |array: &Array<f32>| {
        let texture = array.texture(Sampler::nearest())?;
        probes.sample(&stream, texture, Geometry::Plane, [3.5, 2.5, 0.0, 0.0]).map(|color| color[0])
    };
    let mut packed = stream.alloc(64)?;
    let graph = Graph::capture(stream.device(), |it| it.copy_from_array(&array, &mut packed))?;
    assert_refused(array.sleep(SleepContents::Discard), InUse, "remappable");
    assert_eq!(sample(&array)?, 19.0);
    drop(graph);
    array.sleep(SleepContents::Save)?;
    assert_refused(sample(&array), Asleep, "array is asleep");
    assert_refused(array.level(0)?.texture(Sampler::nearest()), Asleep, "array is asleep");
    assert_refused(stream.download_array(&array), Asleep, "array is asleep");
    // It may take the handles that the array had.
    let _other = ramp_array(&stream, &[9, 9])?;
    array.wake()?;
    assert_eq!(sample(&array)?, 19.0);
    Ok(())
}

/// The driver would wait for the held stream to destroy the array.
#[test]
fn a_sleep_does_not_hang_behind_a_flag() -> Outcome {
    let stream = stream();
    let mut array = ramp_array(&stream, &[2])?;
    let (held, flag) = (stream.device().new_stream()?, cuda_core::Flag::new(stream.device())?);
    stream.synchronize()?;
    held.wait_until(&flag, 1)?;
    let outcome = array.sleep(SleepContents::Discard);
    flag.store(1);
    assert_refused(outcome, InUse, "held by a flag");
    assert_eq!(stream.download_array(&array)?, [0.0, 1.0]);
    Ok(())
}

#[test]
fn a_capture_ends_while_its_array_sleeps() -> Outcome {
    let stream = stream();
    let mut array = Array::builder(&stream, &[8, 8]).remappable().build()?;
    stream.upload_array(&ramp(64), &mut array)?;
    let mut packed = stream.alloc(64)?;
    let mut graph = Graph::capture(stream.device(), |inside| {
        inside.copy_from_array(&array, &mut packed)?;
        array.sleep(SleepContents::Save)
    })?;
    graph.upload(&stream)?;
    array.wake()?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&packed)?, ramp(64));
    Ok(())
}

#[rstest]
fn a_sleep_gives_the_device_its_memory(#[values(false, true)] is_remappable: bool) -> Outcome {
    let rig = cuda_test_utils::Rig::simulated(cuda_test_utils::sim::Machine::new());
    let used = || rig.machine().unwrap().usage().device_memory;
    let stream = rig.device().new_stream()?;
    let mut array =
        remappable_if(is_remappable, Array::<f32>::builder(&stream, &[1024, 1024])).build()?;
    let before = used();
    array.sleep(SleepContents::Discard)?;
    assert_eq!(before - used(), 4 * MIB);
    assert!(rig.device().memory_report()?.holders.iter().all(|it| it.name != "an array"));
    Ok(())
}

/// The backup's memory comes in pieces of at most 64 MiB, so one ends within a row.
#[rstest]
fn a_backup_holds_every_level_of_a_volume(#[values(false, true)] is_remappable: bool) -> Outcome {
    let stream = stream();
    let backup = HostBackup::new(stream.device(), 128 * MIB);
    let mut array =
        remappable_if(is_remappable, Array::<u32>::builder(&stream, &[65, 509, 511]).levels(2))
            .build()?;
    let kernels = cuda_test_utils::kernels::Kernels::load(stream.rig())?;
    let len = |array: &Array<u32>, level| array.level(level).unwrap().shape().iter().product();
    let mut contents = Vec::new();
    for level in 0..2 {
        let period = stream.upload(&Vec::from_iter(0..1009))?;
        let mut texels = stream.alloc::<u32>(len(&array, level))?;
        stream.copy(&period, texels.slice_mut(..1009)?)?;
        let mut filled = 1009;
        while filled < texels.len() {
            let more = filled.min(texels.len() - filled);
            let (front, back) = texels.view_mut().split_at(filled)?;
            stream.copy(front.view().slice(..more)?, back.slice(..more)?)?;
            filled += more;
        }
        kernels.add_constant(&stream, texels.slice_mut(..1)?, level as u32 + 1)?;
        stream.copy_to_array(&texels, array.level_mut(level)?)?;
        contents.push(stream.download(&texels)?);
    }
    array.sleep_to(&backup)?;
    assert!(backup.usage()?.live > 64 * MIB);
    array.wake()?;
    assert_eq!(backup.usage()?.live, 0);
    for (level, expected) in contents.iter().enumerate() {
        assert!(&stream.download_array(array.level(level)?)? == expected);
    }
    Ok(())
}

#[rstest]
fn a_discarded_level_is_refused_until_it_is_written(
    #[values(8, 600)] side: usize,
    #[values(false, true)] is_remappable: bool,
) -> Outcome {
    let stream = stream();
    let probes = Probes::load(stream.rig())?;
    let builder = Array::<u32>::builder(&stream, &[side, side]).levels(4).writable();
    let mut array = remappable_if(is_remappable, builder).build()?;
    probes.paint(&stream, array.level_mut(3)?, 0)?;
    array.sleep(SleepContents::Discard)?;
    array.wake()?;
    assert_refused(stream.download_array(array.level(3)?), Discarded, "lost");
    probes.paint(&stream, array.level_mut(3)?, 7)?;
    assert_eq!(stream.download_array(array.level(3)?)?[0], 7);
    let whole = array.texture(Sampler::nearest().normalized())?;
    assert_refused(probes.sample(&stream, whole, Geometry::Plane, [0.0; 4]), Discarded, "lost");
    Ok(())
}
