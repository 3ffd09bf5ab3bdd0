use cuda_core::ErrorKind::{Asleep, InUse, InvalidArgument};
use cuda_core::{
    AddressMode, Arena, Array, Budget, Graph, MIB, MemoryResource, PlainPinned, Sampler,
    SleepContents, TextureBuffer,
};
use cuda_test_utils::{Latch, stream};
use rstest::rstest;

use crate::support::Geometry::{self, ByIndex, Line, Lines, Plane, Planes, Volume};
use crate::support::{Outcome, Probes, assert_refused, ramp, ramp_array};

fn past_edges(address: AddressMode) -> Sampler {
    Sampler::nearest().normalized().address_mode(address)
}

#[rstest]
#[case(&[8], Sampler::nearest(), Line, [2.9, 0.0, 0.0], 2.0)]
#[case(&[8], Sampler::linear(), Line, [2.75, 0.0, 0.0], 2.25)]
#[case::weights_have_8_bits(&[8], Sampler::linear(), Line, [0.5 + 1.0 / 1024.0, 0.0, 0.0], 0.0)]
#[case(&[4, 8], Sampler::linear(), Plane, [2.75, 2.0, 0.0], 14.25)]
#[case(&[2, 4, 8], Sampler::linear(), Volume, [1.5, 1.5, 1.0], 25.0)]
#[case(&[8], past_edges(AddressMode::Clamp), Line, [1.3, 0.0, 0.0], 7.0)]
#[case(&[8], past_edges(AddressMode::Wrap), Line, [1.3, 0.0, 0.0], 2.0)]
#[case(&[8], past_edges(AddressMode::Mirror), Line, [1.3, 0.0, 0.0], 5.0)]
#[case(&[8], Sampler::nearest().address_mode(AddressMode::Border), Line, [9.0, 0.0, 0.0], 0.0)]
fn a_sampler_filters_and_addresses(
    #[case] shape: &[usize],
    #[case] sampler: Sampler,
    #[case] geometry: Geometry,
    #[case] at: [f32; 3],
    #[case] expected: f32,
) -> Outcome {
    let stream = stream();
    let [x, y, z] = at;
    let array = ramp_array(&stream, shape)?;
    let probes = Probes::load(stream.rig())?;
    assert_eq!(
        probes.sample(&stream, array.texture(sampler)?, geometry, [x, y, z, 0.0])?[0],
        expected
    );
    Ok(())
}

#[rstest]
#[case(&[8], Lines, 17.5)]
#[case(&[2, 4], Planes, 17.5)]
fn layers_are_not_blended(
    #[case] shape: &[usize],
    #[case] geometry: Geometry,
    #[case] expected: f32,
) -> Outcome {
    let stream = stream();
    let mut array = Array::builder(&stream, shape).layers(3).build()?;
    stream.upload_array(&ramp(24), &mut array)?;
    let texture = array.texture(Sampler::linear())?;
    let color =
        Probes::load(stream.rig())?.sample(&stream, texture, geometry, [2.0, 0.5, 2.0, 0.0])?;
    assert_eq!(color[0], expected);
    Ok(())
}

#[test]
fn mipmaps_are_blended_and_integers_scaled() -> Outcome {
    let stream = stream();
    let probes = Probes::load(stream.rig())?;
    let mut array = Array::<[u8; 4]>::builder(&stream, &[2, 2]).levels(2).build()?;
    stream.upload_array(&[[255, 0, 255, 0]; 4], array.level_mut(0)?)?;
    stream.upload_array(&[[255, 255, 0, 0]], array.level_mut(1)?)?;
    let blended = array.texture(Sampler::linear().normalized().integers_as_floats())?;
    let color = probes.sample(&stream, blended, Plane, [0.5, 0.5, 0.0, 0.25])?;
    let is_close = |(found, expected): (&f32, f32)| (found - expected).abs() < 0.005;
    assert!(color.iter().zip([1.0, 0.25, 0.75, 0.0]).all(is_close), "{color:?}");
    let exact = array.texture(Sampler::nearest().normalized())?;
    let color = probes.sample(&stream, exact, Plane, [0.5, 0.5, 0.0, 9.0])?;
    assert_eq!(cuda_core::bytemuck::cast_slice::<f32, u32>(&color), [255, 255, 0, 0]);
    Ok(())
}

#[test]
fn a_sampler_that_would_be_ignored_is_refused() -> Outcome {
    let stream = stream();
    let mipmap = Array::<u8>::builder(&stream, &[4, 4]).levels(2).build()?;
    let words = Array::<u32>::builder(&stream, &[4]).build()?;
    let table = TextureBuffer::new(&stream, stream.device(), stream.zeros::<f32>(64)?)?;
    let wrap = Sampler::nearest().address_mode(AddressMode::Wrap);
    assert_refused(mipmap.texture(Sampler::nearest()), InvalidArgument, "mipmaps need");
    assert_refused(mipmap.level(0)?.texture(wrap), InvalidArgument, "Wrap and Mirror need");
    assert_refused(
        mipmap.level(0)?.texture(Sampler::linear()),
        InvalidArgument,
        "integers_as_floats",
    );
    assert_refused(
        words.texture(Sampler::nearest().integers_as_floats()),
        InvalidArgument,
        "32 bits",
    );
    assert_refused(table.texture(Sampler::linear()), InvalidArgument, "by index");
    assert_refused(table.texture_2d(Sampler::linear(), [4, 6], 6), InvalidArgument, "32 bytes");
    assert_refused(table.texture_2d(Sampler::linear(), [9, 8], 8), InvalidArgument, "do not hold");
    assert_refused(table.texture_2d(Sampler::linear(), [1, 1], 0), InvalidArgument, "do not hold");
    let wide = TextureBuffer::<u8>::alloc(&stream, stream.device(), MIB)?;
    assert_refused(wide.texture_2d(Sampler::nearest(), [1, MIB], MIB), InvalidArgument, "limits");
    Ok(())
}

#[test]
fn a_launch_with_a_texture_is_one_driver_call() -> Outcome {
    let stream = stream();
    let probes = Probes::load(stream.rig())?;
    let array = ramp_array(&stream, &[8])?;
    let mut color = stream.alloc(4)?;
    let mut launch = || {
        probes.queue_sample(&stream, array.texture(Sampler::linear())?, Line, [0.0; 4], &mut color)
    };
    launch()?;
    stream.rig().calls().clear();
    launch()?;
    let mut calls = stream.rig().calls().names();
    calls.retain(|name| !name.starts_with("cuCtx"));
    assert!(matches!(calls[..], [name] if name.starts_with("cuLaunchKernel")), "{calls:?}");
    Ok(())
}

#[test]
fn a_texture_over_a_buffer_works_at_any_address() -> Outcome {
    let stream = stream();
    let probes = Probes::load(stream.rig())?;
    let budget = Budget::new(stream.device().clone(), MIB);
    let mut buffers = stream.upload_in(&budget, &ramp(513))?.split([64, 64, 1, 64])?;
    buffers.remove(2);
    buffers.push(stream.upload_in(&PlainPinned::new(), &ramp(64))?);
    for (buffer, first) in buffers.into_iter().zip([0.0, 64.0, 129.0, 0.0]) {
        let address = buffer.address();
        let stays = address.as_raw() % 512 == 0 && !buffer.kind().is_host_visible();
        let mut table = TextureBuffer::new(&stream, &budget, buffer)?;
        assert_eq!(table.view().address() == address, stays);
        stream.fill(table.slice_mut(63..)?, -1.0)?;
        let fetch = |index| {
            probes.sample(
                &stream,
                table.texture(Sampler::nearest())?,
                ByIndex,
                [index, 0.0, 0.0, 0.0],
            )
        };
        assert_eq!([fetch(5.0)?[0], fetch(63.0)?[0]], [first + 5.0, -1.0]);
        let image = table.texture_2d(Sampler::linear(), [8, 6], 8)?;
        assert_eq!(probes.sample(&stream, image, Plane, [9.0, 2.0, 0.0, 0.0])?[0], first + 17.0);
        assert!(budget.used() > 0);
    }
    assert_eq!(budget.used(), 0);
    Ok(())
}

#[test]
fn a_dropped_buffers_texture_outlasts_its_work_and_the_drop_does_not_wait() -> Outcome {
    let stream = stream();
    let probes = Probes::load(stream.rig())?;
    let table = TextureBuffer::new(&stream, stream.device(), stream.upload(&ramp(64))?)?;
    let texture = table.texture(Sampler::nearest())?;
    let mut color = stream.alloc(4)?;
    probes.queue_sample(&stream, texture, ByIndex, [0.0; 4], &mut color)?;
    let latch = Latch::hold(&stream);
    probes.queue_sample(&stream, texture, ByIndex, [7.0, 0.0, 0.0, 0.0], &mut color)?;
    drop(table);
    assert_eq!(stream.rig().calls().count_of("cuTexObjectDestroy"), 0);
    latch.release();
    assert_eq!(stream.download(&color)?[0], 7.0);
    stream.synchronize()?;
    assert_eq!(stream.rig().calls().count_of("cuTexObjectDestroy"), 1);
    Ok(())
}

#[test]
fn a_dropped_buffers_memory_is_reused_before_its_texture_goes() -> Outcome {
    let stream = stream();
    let probes = Probes::load(stream.rig())?;
    let budget = Budget::new(Arena::builder(stream.device()).cap(2 * MIB).build()?, 2 * MIB);
    let mut colors = [stream.alloc(4)?, stream.alloc(4)?];
    let frame = |value: f32, color: &mut _| {
        let mut table = TextureBuffer::alloc(&stream, &budget, 3 * MIB / 8)?;
        stream.fill(table.view_mut(), value)?;
        probes.queue_sample(&stream, table.texture(Sampler::nearest())?, ByIndex, [0.0; 4], color)
    };
    frame(0.0, &mut colors[0])?;
    let latch = Latch::hold(&stream);
    frame(1.0, &mut colors[0])?;
    assert_eq!(budget.used(), 0);
    frame(2.0, &mut colors[1])?;
    latch.release();
    assert_eq!([stream.download(&colors[0])?[0], stream.download(&colors[1])?[0]], [1.0, 2.0]);
    Ok(())
}

#[test]
fn images_of_ever_new_shapes_keep_few_textures() -> Outcome {
    let stream = stream();
    let probes = Probes::load(stream.rig())?;
    let mut table = TextureBuffer::alloc(&stream, stream.device(), 1024)?;
    let mut color = stream.alloc(4)?;
    for width in 1..=1024 {
        stream.fill(table.view_mut(), width as f32)?;
        let image = table.texture_2d(Sampler::nearest(), [1, width], 1024)?;
        probes.queue_sample(&stream, image, Plane, [0.0; 4], &mut color)?;
    }
    assert_eq!(stream.download(&color)?[0], 1024.0);
    stream.synchronize()?;
    assert!(stream.rig().calls().count_of("cuTexObjectDestroy") >= 1024 - 257);
    Ok(())
}

#[test]
fn a_texture_over_a_buffer_sleeps_with_its_arena() -> Outcome {
    let stream = stream();
    let probes = Probes::load(stream.rig())?;
    let arena = Arena::builder(stream.device()).build()?;
    let _neighbour = arena.alloc::<u8>(&stream, 256)?;
    let table = TextureBuffer::new(&stream, &arena, stream.upload_in(&arena, &ramp(64))?)?;
    let texture = table.texture(Sampler::nearest())?;
    let fetch = || probes.sample(&stream, texture, ByIndex, [9.0, 0.0, 0.0, 0.0]);
    fetch()?;
    arena.sleep(SleepContents::Save)?;
    assert_refused(fetch(), Asleep, "asleep");
    arena.wake()?;
    assert_eq!(fetch()?[0], 9.0);
    Ok(())
}

#[test]
fn a_buffer_that_cannot_have_textures_comes_back() -> Outcome {
    let stream = stream();
    let mut buffer = stream.upload(&[1.0f32, 2.0])?;
    let graph = Graph::capture(stream.device(), |inside| inside.fill(&mut buffer, 0.0))?;
    let refused = TextureBuffer::new(&stream, stream.device(), buffer).unwrap_err();
    assert_eq!(refused.error.kind(), InUse);
    drop(graph);
    assert_eq!(
        stream.download(TextureBuffer::new(&stream, stream.device(), *refused.value)?.view())?,
        [1.0, 2.0]
    );
    let empty = TextureBuffer::new(&stream, stream.device(), stream.alloc::<f32>(0)?);
    assert_refused(empty.map_err(Into::into), InvalidArgument, "not empty");
    Ok(())
}
