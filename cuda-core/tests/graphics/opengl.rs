use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_core::ErrorKind::{Capture, InUse, InvalidArgument};
use cuda_core::interop::opengl::{GlBuffer, GlImage, GlTarget};
use cuda_core::{Device, Graph, Result, Sampler};
use cuda_test_utils::kernels::{Kernels, pattern};
use cuda_test_utils::{require, stream};

use crate::egl::Gl;
use crate::support::{Geometry, Outcome, Probes, assert_refused};

pub(crate) fn register_buffer(device: &Device, name: u32) -> Result<GlBuffer> {
    // SAFETY: each test keeps its context, and leaves the buffer alone while it is mapped.
    unsafe { GlBuffer::register(device, name) }
}

pub(crate) fn register_image(device: &Device, name: u32) -> Result<GlImage> {
    // SAFETY: as above.
    unsafe { GlImage::register(device, name, GlTarget::Texture2d) }
}

macro_rules! context {
    ($stream:expr) => {{
        let gl = Gl::of($stream.rig());
        require!(gl.is_some(), "needs OpenGL through EGL");
        gl.unwrap()
    }};
}

#[test]
fn a_kernel_on_any_stream_draws_into_a_buffer() -> Outcome {
    let stream = stream();
    let gl = context!(stream);
    let other = stream.device().new_stream()?;
    let kernels = Kernels::load(stream.rig())?;
    let name = gl.buffer(1000);
    let mut buffer = register_buffer(stream.device(), name)?;
    for (seed, drawer) in [(1, &*stream), (2, &other)] {
        buffer.map(&stream, |words| kernels.fill_pattern(drawer, words, seed))?;
        assert!(gl.read_buffer(name, 1000).into_iter().eq((0..1000).map(|at| pattern(seed, at))));
    }
    Ok(())
}

#[test]
fn a_partitions_stream_draws() -> Outcome {
    let whole = stream();
    require!(
        whole.device().driver().version() >= cuda_core::Version::new(12, 5),
        "needs CUDA 12.5"
    );
    let gl = context!(whole);
    let stream = whole.device().partition(&[8])?[0].new_stream()?;
    let probes = Probes::load(whole.rig())?;
    let [buffer, image] = [gl.buffer(4), gl.texture([2, 2])];
    register_buffer(stream.device(), buffer)?.map(&stream, |words| stream.fill(words, 3u32))?;
    register_image(stream.device(), image)?.map(&stream, 0, |it| probes.paint(&stream, it, 5))?;
    assert_eq!([gl.read_buffer(buffer, 4), gl.read_texture(image, 4)], [[3; 4], [5, 6, 7, 8]]);
    Ok(())
}

#[test]
fn a_kernel_draws_into_a_texture_and_samples_it() -> Outcome {
    let stream = stream();
    let gl = context!(stream);
    let other = stream.device().new_stream()?;
    let probes = Probes::load(stream.rig())?;
    let name = gl.texture([4, 8]);
    let mut image = register_image(stream.device(), name)?;
    stream.rig().calls().clear();
    for first in [0, 100, 200] {
        image.map(&stream, 0, |level| probes.paint(&other, level, first))?;
        assert_eq!(gl.read_texture(name, 32), Vec::from_iter(first..first + 32));
    }
    assert!(!stream.rig().calls().names().iter().any(|name| name.ends_with("Synchronize")));
    let color = image.map::<u32, _>(&stream, 0, |level| {
        let texture = level.view().texture(Sampler::nearest())?;
        probes.sample(&stream, texture, Geometry::Plane, [2.5, 1.5, 0.0, 0.0])
    })?;
    assert_eq!(color[0].to_bits(), 210);
    assert_refused(
        image.map::<f32, _>(&stream, 0, |_| Ok(())),
        InvalidArgument,
        "1 channels of U32",
    );
    assert_refused(image.map::<u32, _>(&stream, 3, |_| Ok(())), InvalidArgument, "level 3");
    stream.synchronize()?;
    assert_eq!(stream.rig().calls().count_of("cuSurfObjectDestroy"), 3);
    Ok(())
}

#[test]
fn a_map_needs_the_context_and_a_stream_that_runs() -> Outcome {
    let stream = stream();
    let gl = context!(stream);
    let name = gl.buffer(4);
    let mut buffer = register_buffer(stream.device(), name)?;
    let graph =
        Graph::capture(stream.device(), |inside| buffer.map(inside, |it| inside.fill(it, 1u32)));
    assert_refused(graph, Capture, "capturing");
    gl.set_current(false);
    let errors = [
        buffer.map::<u32, _>(&stream, |_| Ok(())).unwrap_err(),
        register_buffer(stream.device(), name).unwrap_err(),
    ];
    gl.set_current(true);
    assert!(
        errors.iter().all(|it| it.to_string().contains("OpenGL context current")),
        "{errors:?}"
    );
    assert!(register_buffer(stream.device(), 77).is_err());
    Ok(())
}

#[test]
fn a_panic_unmaps_and_a_graph_cannot_outlast_the_map() -> Outcome {
    let stream = stream();
    let gl = context!(stream);
    let name = gl.buffer(4);
    let mut buffer = register_buffer(stream.device(), name)?;
    let panics = || {
        buffer.map(&stream, |words| -> Result<()> {
            stream.fill(words, 3u32)?;
            std::panic::resume_unwind(Box::new(()))
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    assert_eq!(gl.read_buffer(name, 4), [3; 4]);
    let mut graph =
        buffer.map(&stream, |words| Graph::capture(stream.device(), |it| it.fill(words, 4u32)))?;
    assert_refused(graph.replay(&stream), InUse, "given back");
    Ok(())
}
