//! The host's cost of a launch, and of a graph's replay.

use std::ptr::{from_ref, null_mut};

use cuda_core::driver::{self, CaptureMode, StreamFlags};
use cuda_core::{Array, Buffer, Graph, Grid, Kernel, Sampler, Stream, StreamPriority};
use cuda_sys::{CUstream, DriverApi};
use cuda_test_utils::kernels::{Kernels, PTX};
use cudarc::driver::{LaunchConfig, PushKernelArg};

use crate::measure::{Plan, Subject};
use crate::{Bench, Result, bare};

pub(super) const LEN: usize = 256;
const GRAPH_KERNELS: usize = 100;

/// A kernel that adds two buffers into a third.
struct Addition {
    kernel: Kernel,
    buffers: [Buffer<u32>; 3],
}

impl Addition {
    fn new(bench: &Bench) -> Result<Self> {
        let zeros = || bench.stream.zeros(LEN);
        let kernel = Kernels::load_on(&bench.driver, &bench.device)?.add_pairs;
        Ok(Self { kernel, buffers: [zeros()?, zeros()?, zeros()?] })
    }

    #[inline]
    fn launch(&mut self, stream: &Stream) -> cuda_core::Result<()> {
        let [left, right, sums] = &mut self.buffers;
        // SAFETY: each buffer has `LEN` words, and only `sums` is written.
        unsafe {
            stream.launch(&self.kernel, Grid::for_len(LEN), (&*left, &*right, sums, LEN as u64))
        }
    }

    /// The same launch as a bare call.
    ///
    /// # Safety
    /// `self` and `stream` outlive the closure's work, which nothing else on the buffers overlaps.
    unsafe fn bare_launch<'a>(
        &self,
        api: &'a DriverApi,
        stream: CUstream,
    ) -> impl Fn() -> Result<()> + use<'a> {
        // SAFETY: each buffer has `LEN` words, and the caller vouches for the rest.
        unsafe { bare_addition(api, stream, &self.kernel, self.buffers.each_ref(), LEN) }
    }
}

/// A bare launch of `add_pairs`, in one block of `LEN` threads.
///
/// # Safety
/// Each buffer has `len` words. They, `kernel` and `stream` outlive the closure's work, which
/// nothing else on the buffers overlaps.
pub(super) unsafe fn bare_addition<'a>(
    api: &'a DriverApi,
    stream: CUstream,
    kernel: &Kernel,
    buffers: [&Buffer<u32>; 3],
    len: usize,
) -> impl Fn() -> Result<()> + use<'a> {
    let [left, right, sums] = buffers.map(|buffer| buffer.address().as_raw());
    let (function, values) = (kernel.as_raw(), [left, right, sums, len as u64]);
    move || {
        let mut arguments = values.each_ref().map(|value| from_ref(value).cast_mut().cast());
        let (arguments, threads) = (arguments.as_mut_ptr(), LEN as u32);
        // SAFETY: the arguments are the kernel's, and the caller vouches for their memory.
        unsafe {
            bare!(
                api,
                cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, stream, arguments, null_mut())
            )
        }
    }
}

pub(super) fn direct(bench: &Bench) -> Result<()> {
    let (case, stream) = ("launch/3buf", &bench.stream);
    if !bench.wants(case) {
        return Ok(());
    }
    let mut addition = Addition::new(bench)?;
    // SAFETY: both live to the end, and all work on the buffers is on this stream.
    let bare_launch = unsafe { addition.bare_launch(bench.device.driver().api(), stream.as_raw()) };
    let mut subjects = vec![
        Subject::each("ferrule", || Ok(addition.launch(stream)?)),
        Subject::each("driver", bare_launch),
    ];
    subjects.extend(bench.report.attempt(case, "cudarc", || cudarc_launch(bench)).flatten());
    // Batches far shorter than the driver's queue, so that the host never waits for the device.
    let settled =
        subjects.into_iter().map(|subject| subject.then(|| Ok(bench.device.synchronize()?)));
    bench.compare(case, Plan::batches(401, 100), settled);
    Ok(())
}

const TEXTURE_PTX: &str = "
.version 7.0
.target sm_70
.address_size 64
.visible .entry first_texel(.param .u64 texture, .param .u64 out) {
    .reg .f32 %c<4>;
    .reg .b64 %texture, %out;
    ld.param.u64 %texture, [texture];
    ld.param.u64 %out, [out];
    mov.f32 %c0, 0f3F000000;
    tex.1d.v4.f32.f32 {%c0, %c1, %c2, %c3}, [%texture, {%c0}];
    st.f32 [%out], %c0;
    ret;
}";

/// Ours looks the texture up for each launch, as users will.
pub(super) fn with_texture(bench: &Bench) -> Result<()> {
    let case = "launch/texture";
    if !bench.wants(case) {
        return Ok(());
    }
    let stream = &bench.stream;
    let context = bench.device.context();
    bench.driver.register_kernel("first_texel", |_| {});
    let kernel = bench.device.load_ptx(TEXTURE_PTX)?.kernel("first_texel")?;
    let array = Array::<f32>::builder(stream, &[LEN]).build()?;
    let mut out = stream.zeros::<f32>(1)?;

    let format = driver::TexelFormat { channel: driver::Channel::F32, channels: 1 };
    let extent = [LEN, 0, 0];
    let layout =
        driver::ArrayLayout { format, extent, is_layered: false, levels: 1, is_writable: false };
    let bare_array = driver::Array::create(context, layout)?;
    // SAFETY: the array is of this context, and outlives the texture.
    let bare_texture = unsafe {
        driver::TextureObject::create(context, bare_array.as_source(), format, Sampler::linear())?
    };
    let values = [bare_texture.as_raw(), out.address().as_raw()];
    let api = bench.device.driver().api();
    let function = kernel.as_raw();
    let raw_stream = stream.as_raw();

    let subjects = [
        Subject::each("ferrule", || {
            let arguments = (array.texture(Sampler::linear())?, &mut out);
            // SAFETY: the kernel writes one float.
            Ok(unsafe { stream.launch(&kernel, Grid::new(1, 1), arguments) }?)
        }),
        Subject::each("driver", || {
            let mut arguments = values.each_ref().map(|value| from_ref(value).cast_mut().cast());
            let arguments = arguments.as_mut_ptr();
            // SAFETY: as above, on the same stream. Each batch ends with a wait.
            unsafe {
                bare!(
                    api,
                    cuLaunchKernel(
                        function,
                        1,
                        1,
                        1,
                        1,
                        1,
                        1,
                        0,
                        raw_stream,
                        arguments,
                        null_mut()
                    )
                )
            }
        }),
    ];
    let settled = subjects.map(|subject| subject.then(|| Ok(bench.device.synchronize()?)));
    bench.compare(case, Plan::batches(401, 100), settled);
    Ok(())
}

fn cudarc_launch(bench: &Bench) -> Result<Option<Subject<'static>>> {
    let Some(context) = &bench.cudarc else { return Ok(None) };
    let (stream, function) =
        (context.new_stream()?, context.load_module(PTX.into())?.load_function("add_pairs")?);
    let zeros = || stream.alloc_zeros::<u32>(LEN);
    let (left, right, mut sums, len) = (zeros()?, zeros()?, zeros()?, LEN as u64);
    let config =
        LaunchConfig { grid_dim: (1, 1, 1), block_dim: (LEN as u32, 1, 1), shared_mem_bytes: 0 };
    Ok(Some(Subject::each("cudarc", move || {
        let mut launch = stream.launch_builder(&function);
        // SAFETY: as in `Addition::launch`.
        unsafe { launch.arg(&left).arg(&right).arg(&mut sums).arg(&len).launch(config)? };
        Ok(())
    })))
}

pub(super) fn graphs(bench: &Bench) -> Result<()> {
    let (case, stream, api) =
        (format!("graph_replay/{GRAPH_KERNELS}"), &bench.stream, bench.device.driver().api());
    if !bench.wants(&case) {
        return Ok(());
    }
    let mut addition = Addition::new(bench)?;
    let mut ours = Graph::capture(&bench.device, |inside| {
        (0..GRAPH_KERNELS).try_for_each(|_| addition.launch(inside))
    })?;

    let recorder = driver::Stream::create(
        bench.device.context(),
        StreamFlags::NON_BLOCKING,
        StreamPriority::DEFAULT,
    )?;
    // SAFETY: the buffers outlive the graph, and both graphs replay on one stream.
    let recorded = unsafe {
        let launch = addition.bare_launch(api, recorder.as_raw());
        recorder.begin_capture(CaptureMode::Relaxed)?;
        (0..GRAPH_KERNELS).try_for_each(|_| launch())
    };
    let theirs = recorder.end_capture()?.instantiate()?;
    recorded?;
    let (exec, raw_stream) = (theirs.as_raw(), stream.as_raw());

    let subjects = [
        Subject::each("ferrule", || Ok(ours.replay(stream)?)),
        // SAFETY: as above.
        Subject::each("driver", || unsafe { bare!(api, cuGraphLaunch(exec, raw_stream)) }),
    ];
    let settled = subjects.map(|subject| subject.then(|| Ok(stream.synchronize()?)));
    bench.compare(&case, Plan::batches(301, 4), settled);
    Ok(())
}
