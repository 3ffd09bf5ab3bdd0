//! cudarc loads the system's driver by itself, so most of these need a real GPU.

use std::error::Error;
use std::sync::Arc;

use cuda_core::interop::cudarc::SharedStream;
use cuda_core::{CurrentPool, Device, ErrorKind, Graph, SleepContents, Stream};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Latch, Rig, current_pool, isolated, kernels, require, rig};
use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut, LaunchConfig, PushKernelArg};
use cudarc::nccl::{Comm, ReduceOp};
use rstest::rstest;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// A stream of cudarc's that is shared, and one of ours that is not.
struct Both {
    shared: SharedStream,
    apart: Stream,
    context: Arc<CudaContext>,
    /// cudarc allocates from the device's current pool.
    _pool: Fixture<CurrentPool>,
    rig: Rig,
}

impl Drop for Both {
    /// The pool knows nothing of cudarc's frees, which must have run before it is destroyed.
    fn drop(&mut self) {
        _ = self.apart.device().synchronize();
    }
}

impl Both {
    fn on_gpu() -> Outcome<Option<Self>> {
        let rig = rig();
        if rig.machine().is_some() {
            return Ok(None);
        }
        let context = rig.device().to_cudarc()?;
        let shared = SharedStream::adopt(&rig.device(), &context.new_stream()?)?;
        Ok(Some(Self {
            shared,
            apart: rig.device().new_stream()?,
            context,
            _pool: current_pool(),
            rig,
        }))
    }
}

macro_rules! both {
    () => {
        match Both::on_gpu()? {
            Some(both) => both,
            None => return cuda_test_utils::skip("cudarc needs a real GPU"),
        }
    };
}

#[test]
fn a_simulated_device_is_refused_without_a_panic() {
    let rig = Rig::simulated(Machine::new());
    assert_eq!(rig.device().to_cudarc().unwrap_err().kind(), ErrorKind::NotSupported);
}

#[test]
fn the_context_is_shared_both_ways_and_the_thread_is_left_as_it_was() -> Outcome {
    let both = both!();
    let device = both.rig.device();
    assert_eq!(Device::from_cudarc(&both.context)?.context().as_raw(), device.context().as_raw());
    let left_current = std::thread::spawn(move || {
        let context = device.to_cudarc().unwrap();
        assert_eq!(context.cu_ctx().cast(), device.context().as_raw());
        device.context().is_current().unwrap()
    });
    assert!(!left_current.join().unwrap());
    Ok(())
}

#[test]
fn other_contexts_are_refused() -> Outcome {
    let both = both!();
    let (device, private) = (both.rig.device(), CudaContext::new_non_primary(0, 0)?);
    let refusals = [
        Device::from_cudarc(&private).unwrap_err(),
        SharedStream::adopt(&device, &private.default_stream()).unwrap_err(),
    ];
    drop(private);
    both.context.bind_to_thread()?;
    assert_eq!(refusals.map(|error| error.kind()), [ErrorKind::InvalidArgument; 2]);
    Ok(())
}

/// A second context on one device takes the path in cudarc that a second device does.
#[test]
fn a_copy_by_cudarc_to_another_context_is_refused() -> Outcome {
    let both = both!();
    let buffer = both.apart.upload(&[1u32; 4])?;
    let private = CudaContext::new_non_primary(0, 0)?;
    // SAFETY: the slice is empty, and is leaked rather than freed.
    let mut theirs = unsafe { private.default_stream().upgrade_device_ptr::<u32>(0, 0) };
    let copied =
        private.default_stream().memcpy_dtod(&both.shared.lend(buffer.slice(..0)?)?, &mut theirs);
    theirs.leak();
    drop(private);
    both.context.bind_to_thread()?;
    assert!(copied.is_err());
    assert!(both.rig.take_drop_errors().concat().contains("use Stream::copy"));
    assert_eq!(both.apart.download(&buffer)?, [1; 4]);
    Ok(())
}

#[test]
fn cudarc_works_on_a_stream_of_ours_and_we_on_its_default_stream() -> Outcome {
    let both = both!();
    // SAFETY: `apart` outlives all that is made here, and the context has a stream of its own.
    let exported = unsafe { SharedStream::export(&both.apart, &both.context)? };
    assert_eq!(exported.cudarc().cu_stream().cast(), both.apart.as_raw());
    let adopted = SharedStream::adopt(&both.rig.device(), &both.context.default_stream())?;
    for shared in [exported, adopted] {
        let mut buffer = shared.stream().upload(&[1u32, 2, 3, 4])?;
        shared.cudarc().memset_zeros(&mut shared.lend_mut(buffer.slice_mut(1..3)?)?)?;
        assert_eq!(shared.stream().download(&buffer)?, [1, 0, 0, 4]);
    }
    Ok(())
}

/// A candle device is a context and its per-thread stream, and any thread may use it.
#[test]
fn the_per_thread_stream_is_shared_with_every_thread() -> Outcome {
    let Both { apart, context, rig, .. } = &both!();
    let shared = SharedStream::adopt(&rig.device(), &context.per_thread_stream())?;
    let mut buffer = apart.upload(&[1u32; 4])?;
    apart.fill(&mut buffer, 2)?;
    let mut theirs = shared.cudarc().alloc_zeros::<u32>(4)?;
    shared.cudarc().memcpy_dtod(&shared.lend(&buffer)?, &mut theirs)?;
    apart.device().synchronize()?;
    for word in [7, 8] {
        let latch = Latch::hold(apart);
        apart.fill(&mut buffer, word)?;
        let copy = || {
            shared.cudarc().memcpy_dtod(&shared.lend(&buffer).unwrap(), &mut theirs).unwrap();
            shared.cudarc().memset_zeros(&mut shared.lend_mut(&mut buffer).unwrap()).unwrap();
            // A thread's end may wait for its stream, so the latch is released first.
            latch.assert_blocks(|| shared.stream().synchronize())
        };
        std::thread::scope(|scope| scope.spawn(copy).join().unwrap())?;
        assert_eq!(apart.download(&buffer)?, [0; 4]);
        assert_eq!(shared.with_view(theirs.as_view(), |view| apart.download(view))?, [word; 4]);
    }
    Ok(())
}

#[test]
fn a_cudarc_launch_is_ordered_between_our_uses() -> Outcome {
    let Both { shared, apart, context, .. } = &both!();
    let function = context.load_module(kernels::PTX.into())?.load_function("add_pairs")?;
    let (mut left, mut sums) = (apart.zeros::<u32>(64)?, apart.zeros::<u32>(64)?);
    let right = shared.cudarc().clone_htod(&[10u32; 64])?;
    let add = |left: &cuda_core::Buffer<u32>, sums: &mut cuda_core::Buffer<u32>| -> Outcome {
        let (left, mut sums) = (shared.lend(left)?, shared.lend_mut(sums)?);
        let mut launch = shared.cudarc().launch_builder(&function);
        launch.arg(&left).arg(&right).arg(&mut sums).arg(&64u64);
        let config =
            LaunchConfig { grid_dim: (1, 1, 1), block_dim: (64, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the kernel stays within 64 elements of each, and runs on the stream that lent them.
        unsafe { launch.launch(config)? };
        Ok(())
    };
    // A first launch may wait for the device.
    add(&left, &mut sums)?;
    shared.stream().synchronize()?;

    let latch = Latch::hold(apart);
    apart.fill(&mut left, 1)?;
    add(&left, &mut sums)?;
    apart.fill(&mut left, 2)?;
    assert_eq!(latch.assert_blocks(|| apart.download(&sums))?, [11; 64]);
    Ok(())
}

#[test]
fn ordering_survives_a_forgotten_guard() -> Outcome {
    let Both { shared, apart, .. } = &both!();
    let mut buffer = apart.upload(&[1u8; 64])?;
    let latch = Latch::hold(shared.stream());
    let mut lent = shared.lend_mut(&mut buffer)?;
    let (address, guard) = lent.device_ptr_mut(shared.cudarc());
    std::mem::forget(guard);
    // SAFETY: the range is the buffer's, on the stream that lent it.
    unsafe {
        cudarc::driver::result::memset_d8_async(address, 2, 64, shared.cudarc().cu_stream())?
    };
    assert_eq!(latch.assert_blocks(|| apart.download(&buffer))?, [2; 64]);
    Ok(())
}

#[test]
fn a_call_on_an_unshared_stream_waits_for_ours_and_has_run_when_it_returns() -> Outcome {
    let Both { shared, apart, context, .. } = &both!();
    let (unshared, mut buffer) = (context.new_stream()?, apart.zeros::<u32>(4)?);
    let latch = Latch::hold(apart);
    apart.fill(&mut buffer, 5)?;
    let mut lent = shared.lend_mut(buffer.slice_mut(2..)?)?;
    latch.assert_blocks(|| unshared.memset_zeros(&mut lent))?;
    assert_eq!(apart.download(&buffer)?, [5, 5, 0, 0]);
    Ok(())
}

#[test]
fn a_buffer_that_fell_asleep_after_it_was_lent_gives_no_pointer() -> Outcome {
    let Both { shared, context, rig, .. } = &both!();
    let (device, buffer) = (rig.device(), shared.stream().zeros::<u8>(64)?);
    let lent = shared.lend(&buffer)?;
    device.arena()?.sleep(SleepContents::Discard)?;
    assert_eq!(shared.lend(&buffer).unwrap_err().kind(), ErrorKind::Asleep);
    assert_eq!(lent.device_ptr(shared.cudarc()).0, 0);
    assert!(context.check_err().is_err());
    assert!(rig.take_drop_errors().concat().contains("asleep"));
    Ok(device.arena()?.wake()?)
}

#[rstest]
fn a_borrowed_slice_is_ordered_both_ways(#[values(true, false)] tracking: bool) -> Outcome {
    let Both { shared, apart, context, rig, .. } = &both!();
    if !tracking {
        // SAFETY: cudarc uses the slice on one stream only.
        unsafe { context.disable_event_tracking() };
    }
    let home = context.new_stream()?;
    let home_here = SharedStream::adopt(&rig.device(), &home)?;
    let mut slice = home.clone_htod(&[1u32; 4])?;

    let latch = Latch::hold(home_here.stream());
    home.memset_zeros(&mut slice.slice_mut(..2))?;
    let read = || shared.with_view(slice.slice(1..), |view| apart.download(view));
    assert_eq!(latch.assert_blocks(read)?, [0, 1, 1]);
    drop(latch);

    let latch = Latch::hold(apart);
    shared.with_view_mut(slice.slice_mut(2..), |view| apart.fill(view, 7))?;
    assert_eq!(latch.assert_blocks(|| home.clone_dtoh(&slice))?, [0, 0, 7, 7]);
    Ok(())
}

#[test]
fn a_graph_cannot_outlive_a_borrowed_slice() -> Outcome {
    let Both { shared, apart, .. } = &both!();
    let mut slice = shared.cudarc().alloc_zeros::<u32>(4)?;
    let mut graph = shared.with_view_mut(slice.as_view_mut(), |view| {
        Graph::capture(apart.device(), |capturing| capturing.fill(view, 1))
    })?;
    drop(slice);
    assert_eq!(graph.replay(apart).unwrap_err().kind(), ErrorKind::InUse);
    Ok(())
}

/// NCCL keeps threads and memory of its own, so it gets a process of its own.
#[test]
fn nccl_reduces_our_buffers() {
    fn all_reduce() -> Outcome {
        let Both { shared, apart, .. } = &both!();
        // SAFETY: the library under NCCL's name is trusted to be NCCL.
        require!(unsafe { cudarc::nccl::sys::is_culib_present() }, "libnccl.so was not found");
        // NCCL keeps a descriptor of the driver open for the life of the process.
        cuda_test_utils::rig().allow_leaks();
        let describe = |error| format!("{error:?}");
        let ranks = Comm::from_devices(vec![shared.cudarc().clone()]).map_err(describe)?;
        let (source, mut sums) = (apart.upload(&[1f32, 2., 3.])?, apart.zeros::<f32>(3)?);
        let (lent, mut lent_sums) = (shared.lend(&source)?, shared.lend_mut(&mut sums)?);
        ranks[0].all_reduce(&lent, &mut lent_sums, &ReduceOp::Sum).map_err(describe)?;
        assert_eq!(apart.download(&sums)?, [1., 2., 3.]);
        Ok(())
    }
    isolated(|| all_reduce().unwrap());
}
