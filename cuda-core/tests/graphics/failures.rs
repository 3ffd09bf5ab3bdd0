//! Each driver call fails in turn. Nothing leaks, and nothing that was there is lost.

use cuda_core::interop::external::{Dedication, ExternalMemory, Semaphore, SemaphoreKind};
use cuda_core::{Array, Budget, MIB, Result, Sampler, Sleep, SleepContents, TextureBuffer};
use cuda_test_utils::fail_each_call;
use rstest::rstest;

use crate::egl::Gl;
use crate::opengl::{register_buffer, register_image};
use crate::support::{Geometry, Probes, ramp, ramp_array, remappable_if};

#[rstest]
fn an_array_with_a_surface_and_a_texture(#[values(false, true)] is_remappable: bool) {
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let probes = Probes::load(sweep.rig()).unwrap();
        let budget = Budget::new(stream.device().clone(), 8 * MIB);
        let mut color = stream.alloc(4).unwrap();
        let array = sweep.attempt(|| -> Result<_> {
            let builder = Array::builder(&stream, &[16, 16]).levels(4).writable();
            let mut array = remappable_if(is_remappable, builder).budget(&budget).build()?;
            probes.paint(&stream, array.level_mut(3)?, 5)?;
            let texture = array.level(3)?.texture(Sampler::nearest())?;
            probes.queue_sample(&stream, texture, Geometry::Plane, [0.0; 4], &mut color)?;
            Ok(array)
        });
        if array.is_ok() {
            assert_eq!(stream.download(&color).unwrap()[0].to_bits(), 5);
        }
        drop(array);
        assert_eq!(budget.used(), 0);
    });
    assert!(calls > 8);
}

#[rstest]
fn an_arrays_sleep_and_wake(#[values(false, true)] is_remappable: bool) {
    let expected = ramp(512 * 512);
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let mut array =
            remappable_if(is_remappable, Array::builder(&stream, &[512, 512])).build().unwrap();
        stream.upload_array(&expected, &mut array).unwrap();
        _ = sweep.attempt(|| array.sleep(SleepContents::Save).and_then(|()| array.wake()));
        array.wake().unwrap();
        assert!(stream.download_array(&array).unwrap() == expected);
    });
    assert!(calls > 8);
}

#[test]
fn a_buffer_that_moves_for_its_texture() {
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let (_, buffer) = stream.upload(&ramp(9)).unwrap().split_at(1).unwrap();
        let mut array = ramp_array(&stream, &[8]).unwrap();
        let outcome = sweep.attempt(|| {
            TextureBuffer::new(&stream, stream.device(), buffer).inspect(|table| {
                _ = table.texture(Sampler::nearest());
                _ = stream.copy_to_array(table.view(), &mut array);
            })
        });
        let view = outcome.as_ref().map_or_else(|it| it.value.view(), TextureBuffer::view);
        assert_eq!(stream.download(view).unwrap(), ramp(9)[1..]);
    });
    assert!(calls > 4);
}

#[test]
fn external_memory_and_a_semaphore() {
    let calls = fail_each_call(|sweep| {
        let machine = sweep.rig().machine().unwrap();
        let stream = sweep.rig().device().new_stream().unwrap();
        let dedication = Dedication::Dedicated;
        let descriptor = machine.external_memory(MIB, dedication);
        let semaphore = machine.external_semaphore(SemaphoreKind::Timeline);
        let outcome = sweep.attempt(|| -> Result<_> {
            // SAFETY: both are exports of those kinds, and the one signal comes before the wait.
            let (mut frame, turn) = unsafe {
                let memory = ExternalMemory { descriptor, bytes: MIB, dedication };
                let frame = memory.import::<u32>(&stream)?;
                (frame, Semaphore::import(stream.device(), semaphore, SemaphoreKind::Timeline)?)
            };
            let ours = ExternalMemory::allocate::<u32>(&stream, 4)?;
            stream.signal_semaphore(&turn, 1, (&mut frame,))?;
            stream.wait_semaphore(&turn, 1, (&mut frame,))?;
            Ok((frame, turn, ours))
        });
        assert!(outcome.is_ok() || sweep.failed_call().is_some());
    });
    assert!(calls > 10);
}

#[test]
fn an_opengl_buffer_and_image() {
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let probes = Probes::load(sweep.rig()).unwrap();
        let gl = Gl::of(sweep.rig()).unwrap();
        let name = gl.buffer(4);
        let mut buffer = register_buffer(stream.device(), name).unwrap();
        let _image = sweep.attempt(|| -> Result<_> {
            buffer.map(&stream, |words| stream.fill(words, 1u32))?;
            let mut image = register_image(stream.device(), gl.texture([2, 2]))?;
            image.map(&stream, 0, |level| probes.paint(&stream, level, 0))?;
            Ok(image)
        });
        buffer.map(&stream, |words| stream.fill(words, 2u32)).unwrap();
        assert_eq!(gl.read_buffer(name, 4), [2; 4]);
    });
    assert!(calls > 10);
}
