//! Calls for which the driver takes device memory get idle memory too, and explain a failure.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cuda_core::{
    Buffer, Event, GIB, Graph, Grid, KIB, Kernel, Limit, MIB, OutOfMemoryCause, Result, Stream,
};
use cuda_driver::{ErrorCode, Version};
use cuda_test_utils::kernels::{Kernels, PTX};
use cuda_test_utils::{Latch, Rig, isolated, require, rig};
use rstest::rstest;

use crate::support::{streams, warm_up, written};

/// Adds 1 to a word, by way of a stack of 8 KiB. The index keeps the stack from being optimised away.
const DEEP: &str = "
.version 7.0
.target sm_60
.address_size 64
.visible .entry deep(.param .u64 word, .param .u64 index)
{
    .local .align 4 .b8 frame[8192];
    .reg .u64 %word, %at, %index;
    .reg .u32 %value;
    ld.param.u64 %word, [word];
    ld.param.u64 %index, [index];
    mov.u64 %at, frame;
    ld.u32 %value, [%word];
    st.local.u32 [%at], %value;
    add.u64 %at, %at, %index;
    ld.local.u32 %value, [%at];
    add.u32 %value, %value, 1;
    st.u32 [%word], %value;
    ret;
}";

fn deep_kernel(rig: &Rig) -> Result<Kernel> {
    rig.register_kernel("deep", |launch| {
        let word = launch.param::<u64>(0);
        let value = launch.read::<u32>(word, 1)[0];
        launch.write(word, &[value + 1]);
    });
    rig.device().load_ptx(DEEP)?.kernel("deep")
}

/// A buffer of the default arena that leaves the device too little for larger stacks.
fn nearly_all(stream: &Stream) -> Result<Buffer<u32>> {
    let free = stream.device().memory_info()?.free;
    written(stream.device(), stream, free - 512 * MIB)
}

#[derive(Debug, Clone, Copy)]
enum Stacks {
    Launch,
    Replay,
    SetLimit,
}

impl Stacks {
    /// Makes the driver enlarge its stacks, and adds 1 to `word`.
    fn enlarge(self, stream: &Stream, deep: &Kernel, word: &mut Buffer<u32>) -> Result<()> {
        // SAFETY: the kernel updates one word, and the index is within its frame.
        let mut launch =
            |on: &Stream| unsafe { on.launch(deep, Grid::new(1, 1), (&mut *word, 0u64)) };
        match self {
            Self::Launch => launch(stream),
            Self::Replay => Graph::capture(stream.device(), launch)?.replay(stream),
            Self::SetLimit => {
                stream.device().set_limit(Limit::Stack, 8 * KIB)?;
                launch(stream)
            }
        }
    }
}

#[rstest]
fn larger_stacks_are_explained_on_a_full_device_and_then_take_the_idle_arena(
    #[values(Stacks::Launch, Stacks::Replay, Stacks::SetLimit)] stacks: Stacks,
) {
    isolated(|| {
        let rig = rig();
        let ([stream], deep) = (streams(&rig.device()), deep_kernel(&rig).unwrap());
        let mut word = stream.zeros::<u32>(1).unwrap();
        let hog = nearly_all(&stream).unwrap();

        let error = stacks.enlarge(&stream, &deep, &mut word).unwrap_err();
        let report = error.out_of_memory().unwrap_or_else(|| panic!("no diagnosis: {error}"));
        assert_eq!(report.cause, OutOfMemoryCause::DeviceFull, "{error}");
        assert!(error.to_string().contains("held by the arena"), "{error}");
        assert!(matches!(stacks, Stacks::Replay) || report.requested > GIB, "{error}");

        drop(hog);
        stacks.enlarge(&stream, &deep, &mut word).unwrap();
        assert_eq!(stream.download(&word).unwrap(), [1]);
    });
}

#[test]
fn a_launch_waits_for_the_work_that_still_uses_freed_memory() -> Result<()> {
    let rig = Rig::simulated(Default::default());
    let ([busy, stream], deep) = (streams(&rig.device()), deep_kernel(&rig)?);
    let mut word = stream.zeros::<u32>(1)?;
    let latch = Latch::hold(&busy);
    drop(nearly_all(&busy)?);
    latch.assert_blocks(|| Stacks::Launch.enlarge(&stream, &deep, &mut word))?;
    assert_eq!(stream.download(&word)?, [1]);
    Ok(())
}

#[test]
fn making_room_for_a_launch_leaves_an_open_capture_whole() -> Result<()> {
    let rig = Rig::simulated(Default::default());
    let ([stream], deep) = (streams(&rig.device()), deep_kernel(&rig)?);
    let (mut word, mut other) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    drop(nearly_all(&stream)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.fill(&mut other, 7)?;
        std::thread::scope(|scope| {
            scope.spawn(|| Stacks::Launch.enlarge(&stream, &deep, &mut word)).join().unwrap()
        })
    })?;
    graph.replay(&stream)?;
    assert_eq!((stream.download(&word)?, stream.download(&other)?), (vec![1], vec![7]));
    Ok(())
}

#[derive(Debug, Clone, Copy)]
enum Call {
    Launch,
    Stream,
    Event,
    Module,
    Kernel,
    Instantiate,
    Upload,
    Replay,
    Update,
    SetLaunch,
    Partition,
}

#[rstest]
#[case(Call::Launch, "cuLaunchKernel")]
#[case(Call::Stream, "cuStreamCreateWithPriority")]
#[case(Call::Event, "cuEventCreate")]
#[case(Call::Module, "cuModuleLoadDataEx")]
#[case(Call::Kernel, "cuModuleGetFunction")]
#[case(Call::Instantiate, "cuGraphInstantiateWithFlags")]
#[case(Call::Upload, "cuGraphUpload")]
#[case(Call::Replay, "cuGraphLaunch")]
#[case(Call::Update, "cuGraphExecUpdate")]
#[case(Call::SetLaunch, "cuGraphExecKernelNodeSetParams")]
#[case(Call::Partition, "cuGreenCtxCreate")]
fn every_call_that_takes_device_memory_reclaims_retries_and_explains(
    rig: Rig,
    #[case] call: Call,
    #[case] name: &str,
) -> Result<()> {
    let has_partitions = rig.driver().version() >= Version::new(12, 5);
    require!(has_partitions || !matches!(call, Call::Partition), "needs CUDA 12.5");
    let (device, kernels) = (rig.device(), Kernels::load(&rig)?);
    let ([stream], grid) = (streams(&device), Grid::for_len(1));
    warm_up(&stream)?;
    let (x, mut y) = (stream.upload(&[1.0f32])?, stream.zeros::<f32>(1)?);
    let mut plain = Graph::capture(&device, |it| kernels.saxpy(it, 1.0, &x, &mut y))?;
    // SAFETY: here and below, the kernel reads one float of `x`, and updates one of `y`.
    let (mut changeable, node) = Graph::builder(&device).capture_with(|it| unsafe {
        it.launch_node(&kernels.saxpy, grid, (1.0f32, &x, &mut y, 1u32))
    })?;
    let mut attempt = || match call {
        Call::Launch => kernels.saxpy(&stream, 1.0, &x, &mut y),
        Call::Stream => device.new_stream().map(drop),
        Call::Event => Event::new(&device).map(drop),
        Call::Module => device.load_ptx(PTX).map(drop),
        Call::Kernel => kernels.saxpy.module().kernel("saxpy").map(drop),
        Call::Instantiate => Graph::capture(&device, |it| it.fill(&mut y, 0.0)).map(drop),
        Call::Upload => plain.upload(&stream),
        Call::Replay => plain.replay(&stream),
        Call::Update => plain.update(|it| kernels.saxpy(it, 2.0, &x, &mut y)),
        // SAFETY: as above.
        Call::SetLaunch => unsafe {
            changeable.set_launch(node, &kernels.saxpy, grid, (2.0f32, &x, &mut y, 1u32))
        },
        Call::Partition => device.partition(&[16]).map(drop),
    };
    let diagnoses = Arc::new(AtomicUsize::new(0));
    let heard = diagnoses.clone();
    device.on_out_of_memory(move |_| _ = heard.fetch_add(1, Relaxed));

    rig.calls().fail_always(name, ErrorCode::OUT_OF_MEMORY);
    let error = attempt().unwrap_err();
    assert!(error.to_string().contains("the driver has no room for"), "{error}");
    assert_eq!(diagnoses.load(Relaxed), 1);
    rig.calls().stop_failing();

    drop(written(&device, &stream, 64 * MIB)?);
    stream.synchronize()?;
    rig.calls().fail_once(name, ErrorCode::OUT_OF_MEMORY);
    attempt()?;
    assert!(device.arena()?.stats().reserved < 64 * MIB);
    assert_eq!(diagnoses.load(Relaxed), 1);
    Ok(())
}
