use cuda_core::ErrorKind::{InvalidArgument, OutOfMemory};
use cuda_core::{
    Array, Budget, Graph, KIB, MIB, MemoryResource, PlainPinned, Sampler, SpillStore,
    TextureBuffer, Tier,
};
use cuda_test_utils::{Latch, require, rig, stream};
use rstest::rstest;

use crate::support::{Geometry, Outcome, Probes, assert_refused, ramp, ramp_array};

#[rstest]
#[case(&[37], None, [&[37][..], &[18], &[9]])]
#[case(&[5, 9], None, [&[5, 9][..], &[2, 4], &[1, 2]])]
#[case(&[2, 5, 9], None, [&[2, 5, 9][..], &[1, 2, 4], &[1, 1, 2]])]
#[case(&[9], Some(3), [&[3, 9][..], &[3, 4], &[3, 2]])]
#[case(&[301, 503], Some(3), [&[3, 301, 503][..], &[3, 150, 251], &[3, 75, 125]])]
fn each_level_keeps_its_own_texels(
    #[case] shape: &[usize],
    #[case] layers: Option<usize>,
    #[case] levels: [&[usize]; 3],
) -> Outcome {
    let stream = stream();
    let mut builder = Array::<[u16; 2]>::builder(&stream, shape).levels(3);
    if let Some(layers) = layers {
        builder = builder.layers(layers);
    }
    let mut array = builder.build()?;
    let texels = |level: usize| {
        Vec::from_iter(
            (0..levels[level].iter().product()).map(|it: usize| [it as u16, level as u16]),
        )
    };
    for level in 0..3 {
        stream.upload_array(&texels(level), array.level_mut(level)?)?;
    }
    for (level, shape) in levels.into_iter().enumerate() {
        assert_eq!(array.level(level)?.shape(), shape);
        assert!(stream.download_array(array.level(level)?)? == texels(level));
    }
    assert_refused(array.level(3), InvalidArgument, "no level 3");
    assert_refused(array.level_mut(3), InvalidArgument, "no level 3");
    Ok(())
}

#[test]
fn shapes_that_the_driver_would_change_or_refuse_are_explained() -> Outcome {
    let stream = stream();
    let array = |shape: &[usize]| Array::<u8>::builder(&stream, shape);
    assert_refused(array(&[]).build(), InvalidArgument, "one to three dimensions");
    assert_refused(array(&[2, 2, 2]).layers(2).build(), InvalidArgument, "one or two with layers");
    assert_refused(array(&[0, 4]).build(), InvalidArgument, "empty");
    assert_refused(array(&[4]).layers(0).build(), InvalidArgument, "empty");
    assert_refused(array(&[8, 8]).levels(5).build(), InvalidArgument, "1 to 4 levels");
    assert_refused(array(&[8, 8]).levels(0).build(), InvalidArgument, "1 to 4 levels");
    assert_refused(array(&[2, 1 << 20]).build(), InvalidArgument, "device's limits");
    assert_refused(array(&[usize::MAX; 3]).build(), InvalidArgument, "device's limits");
    // Wider than any mipmap may be.
    array(&[2, 1 << 16]).build()?.close()?;
    assert_refused(array(&[4, 4]).build()?.level_mut(0)?.surface(), InvalidArgument, "writable");
    assert_refused(
        stream.upload_array(&[0; 3], &mut array(&[4]).build()?),
        InvalidArgument,
        "equal",
    );
    Ok(())
}

#[test]
fn copies_take_views_and_pinned_memory() -> Outcome {
    let stream = stream();
    let source = stream.upload(&ramp(40))?;
    let mut array = Array::builder(&stream, &[4, 8]).build()?;
    stream.copy_to_array(source.slice(3..35)?, &mut array)?;
    let mut pinned = PlainPinned::new().alloc::<f32>(&stream, 32)?;
    stream.copy_from_array(&array, &mut pinned)?;
    assert_eq!(pinned.host_slice()?, &ramp(40)[3..35]);
    Ok(())
}

#[test]
fn a_surface_and_a_texture_are_ordered_across_streams() -> Outcome {
    let writer = stream();
    let reader = writer.device().new_stream()?;
    let probes = Probes::load(writer.rig())?;
    let mut array = Array::builder(&writer, &[3, 5]).writable().build()?;
    let mut color = reader.alloc(4)?;
    let mut sample = |array: &Array<u32>| {
        let texture = array.texture(Sampler::nearest())?;
        probes.queue_sample(&reader, texture, Geometry::Plane, [4.5, 1.5, 0.0, 0.0], &mut color)
    };
    // A first launch may wait for the device.
    probes.paint(&writer, array.level_mut(0)?, 0)?;
    sample(&array)?;
    let latch = Latch::hold(&writer);
    probes.paint(&writer, array.level_mut(0)?, 100)?;
    sample(&array)?;
    probes.paint(&writer, array.level_mut(0)?, 200)?;
    assert_eq!(latch.assert_blocks(|| reader.download(&color))?[0].to_bits(), 109);
    assert_eq!(reader.download_array(&array)?, Vec::from_iter(200..215));
    Ok(())
}

#[test]
fn a_graph_keeps_the_array_of_a_level_and_its_texture() -> Outcome {
    let stream = stream();
    let probes = Probes::load(stream.rig())?;
    let source = stream.upload(&ramp(16))?;
    let mut color = stream.alloc(4)?;
    let mut graph = Graph::capture(stream.device(), |inside| {
        let mut array = Array::builder(inside, &[8, 8]).levels(2).build()?;
        inside.copy_to_array(&source, array.level_mut(1)?)?;
        let texture = array.level(1)?.texture(Sampler::nearest())?;
        probes.queue_sample(inside, texture, Geometry::Plane, [2.5, 3.5, 0.0, 0.0], &mut color)
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&color)?[0], 14.0);
    assert_eq!(stream.rig().calls().count_of("cuTexObjectDestroy"), 0);
    drop(graph);
    assert_eq!(stream.rig().calls().count_of("cuTexObjectDestroy"), 1);
    Ok(())
}

#[test]
fn arrays_count_against_a_budget_and_are_in_the_report() -> Outcome {
    let stream = stream();
    let device = stream.device();
    let budget = Budget::new(device.clone(), 7 * MIB);
    let build = |side| Array::<f32>::builder(&stream, &[side, side]).budget(&budget).build();
    let reported = || -> cuda_core::Result<usize> {
        let holders = device.memory_report()?.holders;
        Ok(holders.iter().filter(|it| it.name == "an array").map(|it| it.bytes()).sum())
    };
    let arrays = [build(1000)?, build(64)?];
    assert_eq!(arrays.each_ref().map(Array::memory_size), [4 * MIB, 16 * KIB]);
    assert_eq!([budget.used(), reported()?], [4 * MIB + 16 * KIB; 2]);
    assert_refused(build(1000), OutOfMemory, "budget");
    assert_refused(budget.alloc::<u8>(&stream, 3 * MIB), OutOfMemory, "budget");
    drop(arrays);
    assert_eq!([budget.used(), reported()?], [0; 2]);
    Ok(())
}

#[test]
fn a_budget_of_arrays_alone_is_reported_and_sees_a_callbacks_drop() -> Outcome {
    let stream = stream();
    let budget = Budget::new(stream.device().clone(), 4 * MIB).label("images");
    let build = || Array::<f32>::builder(&stream, &[1000, 1000]).budget(&budget).build();
    let array = build()?;
    let holders = stream.device().memory_report()?.holders;
    assert!(holders.iter().any(|it| it.label.as_deref() == Some("images")), "{holders:?}");
    let (dropped, has_dropped) = std::sync::mpsc::channel();
    stream.add_callback(move |_| {
        drop(array);
        dropped.send(()).unwrap();
    })?;
    has_dropped.recv()?;
    assert_eq!(budget.used(), 0);
    Ok(())
}

#[test]
fn an_array_keeps_only_its_own_part_of_a_reservation() -> Outcome {
    let stream = stream();
    let budget = Budget::new(stream.device().clone(), 64 * MIB);
    let step = budget.reserve(64 * MIB)?;
    let array = Array::<f32>::builder(&stream, &[64, 64]).budget(&step).build()?;
    drop(step);
    assert_eq!(budget.used(), array.memory_size());
    Ok(())
}

#[test]
fn a_store_spills_for_an_array_on_a_full_device() -> Outcome {
    let machine = cuda_test_utils::sim::Machine::builder().memory(256 * MIB).build();
    let rig = cuda_test_utils::Rig::simulated(machine);
    let stream = rig.device().new_stream()?;
    let store = SpillStore::builder(stream.device()).pinned(256 * MIB).build()?;
    let budget = store.budget(stream.device().clone(), 1024 * MIB);
    let rows = budget.spillable(budget.alloc::<u8>(&stream, 16 * MIB)?, 0)?;
    rig.machine().unwrap().set_memory_of_other_processes(232 * MIB);
    let _array = Array::<f32>::builder(&stream, &[2048, 2048]).budget(&budget).build()?;
    assert_eq!(rows.tier(), Tier::Pinned);
    Ok(())
}

#[test]
fn an_array_takes_the_arenas_idle_memory_before_it_is_refused() -> Outcome {
    let machine = cuda_test_utils::sim::Machine::builder().memory(256 * MIB).build();
    let rig = cuda_test_utils::Rig::simulated(machine);
    let stream = rig.device().new_stream()?;
    drop(stream.alloc::<u8>(160 * MIB)?);
    let build = || Array::<f32>::builder(&stream, &[5 << 10, 8 << 10]).build();
    let _first = build()?;
    assert_refused(build(), OutOfMemory, "an array");
    Ok(())
}

#[test]
fn another_device_is_refused() -> Outcome {
    let rig = rig();
    require!(rig.driver().device_count()? >= 2, "needs two devices");
    let array = ramp_array(&rig.device().new_stream()?, &[4, 4])?;
    let elsewhere = rig.open(1)?.new_stream()?;
    let texture = array.texture(Sampler::nearest())?;
    let sample = Probes::load_on(&rig, 1)?.sample(&elsewhere, texture, Geometry::Plane, [0.0; 4]);
    assert_refused(sample, InvalidArgument, "only on their own device");
    assert_refused(elsewhere.download_array(&array), InvalidArgument, "only on their own device");

    let home = rig.device().new_stream()?;
    let table = TextureBuffer::new(&home, home.device(), home.upload(&ramp(4))?)?;
    let texture = table.texture(Sampler::nearest())?;
    let sample = Probes::load_on(&rig, 1)?.sample(&elsewhere, texture, Geometry::ByIndex, [0.0; 4]);
    assert_refused(sample, InvalidArgument, "only on their own device");
    assert_eq!(elsewhere.download(table.view())?, ramp(4));
    Ok(())
}
