use cuda_core::{
    Device, ErrorKind, Event, MIB, MemoryResource, PagePool, PinnedCache, PlainDevice, Result,
    Stream,
};
use cuda_sys::CUresult;
use cuda_test_utils::kernels::{Kernels, PTX};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Rig, block_on, fail_each_call, isolated, pool, stream};
use rstest::rstest;

#[test]
fn after_a_kernel_faults_errors_say_that_the_context_is_lost_and_drops_do_not_panic() {
    isolated(|| {
        let (stream, pool) = (stream(), pool());
        let (rig, other) = (stream.rig().clone(), stream.device().new_stream().unwrap());
        let kernels = Kernels::load(&rig).unwrap();
        let mut buffers = [stream.alloc::<u8>(8).unwrap(), pool.alloc(&stream, 8).unwrap()];
        other.download(&buffers[0]).unwrap();

        kernels.fault(&stream).unwrap();
        let awaited = stream.completion().and_then(block_on);
        for outcome in [awaited, stream.synchronize(), other.fill(&mut buffers[1], 0)] {
            let error = outcome.unwrap_err();
            assert!(error.is_context_lost(), "{error}");
            assert!(error.to_string().contains("the context is lost"), "{error}");
        }

        drop((buffers, kernels, other, stream, pool));
        let errors = rig.take_drop_errors();
        assert!(errors.iter().any(|error| error.contains("the context is lost")), "{errors:?}");
        rig.allow_leaks();
    });
}

#[rstest]
fn a_code_newer_than_the_bindings_is_an_ordinary_error(stream: Fixture<Stream>) -> Result<()> {
    stream.rig().calls().fail_once("cuStreamSynchronize", CUresult(4321));
    let error = stream.synchronize().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Other);
    assert_eq!(error.to_string(), "cuStreamSynchronize failed: unknown error (4321)");
    stream.synchronize()
}

#[rstest]
fn an_error_in_a_drop_goes_to_the_hook_and_fails_no_later_call(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (rig, plain) = (stream.rig(), PlainDevice::new());
    rig.allow_leaks();
    rig.calls().fail_once("cuMemFree", CUresult::CUDA_ERROR_UNKNOWN);
    drop(plain.alloc::<u8>(&stream, 8)?);
    assert_eq!(rig.take_drop_errors(), ["cuMemFree failed: CUDA_ERROR_UNKNOWN (999)"]);

    rig.calls().fail_once("cuMemFree", CUresult::CUDA_ERROR_UNKNOWN);
    let closed = plain.alloc::<u8>(&stream, 8)?.close();
    assert_eq!(closed.unwrap_err().driver().and_then(|error| error.call()), Some("cuMemFree"));
    assert_eq!(stream.download(&stream.zeros::<u8>(1)?)?, [0]);
    Ok(())
}

#[rstest]
fn memory_whose_readers_cannot_be_waited_for_is_never_reused(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (rig, reader) = (stream.rig(), stream.device().new_stream()?);
    let arena = cuda_core::Arena::builder(stream.device()).cap(2 * cuda_core::MIB).build()?;
    let buffer = stream.zeros_in::<u8>(&arena, 2 * cuda_core::MIB)?;
    let mut copy = reader.zeros(8)?;
    let _latch = cuda_test_utils::Latch::hold(&reader);
    reader.copy(buffer.slice(..8)?, &mut copy)?;
    buffer.close()?;
    rig.calls().fail_once("cuStreamWaitEvent", CUresult::CUDA_ERROR_UNKNOWN);
    assert!(arena.alloc::<u8>(&stream, 8).is_err());
    assert_eq!(arena.usage()?.awaiting_free, 2 * cuda_core::MIB);
    Ok(())
}

#[test]
fn a_buffer_of_another_driver_is_refused() -> Result<()> {
    let rigs = [Rig::simulated(Machine::new()), Rig::simulated(Machine::new())];
    let (here, there) = (rigs[0].device().new_stream()?, rigs[1].device().new_stream()?);
    let error = there.download(&here.zeros::<u8>(1)?).unwrap_err();
    assert!(error.to_string().contains("different drivers"), "{error}");
    Ok(())
}

fn time_nothing(stream: &Stream) -> Result<()> {
    let mut event = Event::timed(stream.device())?;
    event.record(stream)?;
    event.elapsed_since(&event).map(drop)
}

fn adopt_and_use(stream: &Stream) -> Result<()> {
    // SAFETY: the owner is the stream itself, and nobody captures it.
    let adopted = unsafe { stream.device().adopt_stream(stream.as_raw(), stream.clone())? };
    adopted.acquire_mut(&mut stream.zeros::<u8>(8)?)?;
    adopted.download(&adopted.zeros::<u8>(8)?).map(drop)
}

fn open_and_describe(stream: &Stream) -> Result<()> {
    let device = Device::open_with(stream.device().driver(), 0)?;
    _ = (device.name()?, device.uuid()?, device.compute_capability()?, device.memory_info()?);
    device.synchronize()
}

#[rstest]
#[case::upload(|stream: &Stream| stream.upload(&[1u64; 8]).map(drop))]
#[case::zeros(|stream: &Stream| stream.zeros::<u64>(8).map(drop))]
#[case::plain(|stream: &Stream| PlainDevice::new().alloc::<u8>(stream, 8).map(drop))]
#[case::fork(|stream: &Stream| stream.fork().map(drop))]
#[case::record(|stream: &Stream| stream.record_event()?.synchronize())]
#[case::timed(|stream: &Stream| Event::timed(stream.device())?.record(stream))]
#[case::future(|stream: &Stream| block_on(stream.record_event()?.completion()?))]
#[case::callback(|stream: &Stream| stream.add_callback(drop).and(stream.synchronize()))]
#[case::wait(|stream: &Stream| stream.device().new_stream()?.wait(stream))]
#[case::wait_event(|stream: &Stream| stream.fork()?.wait_event(&stream.record_event()?))]
#[case::queries(|stream: &Stream| stream.is_idle().and(stream.record_event()?.is_finished()).map(drop))]
#[case::elapsed(time_nothing)]
#[case::adopt(adopt_and_use)]
#[case::device(open_and_describe)]
fn a_failure_at_any_step_leaks_nothing(#[case] operation: fn(&Stream) -> Result<()>) {
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let outcome = sweep.attempt(|| operation(&stream));
        assert!(outcome.is_ok() || sweep.failed_call().is_some());
        operation(&stream).unwrap();
    });
    assert!(calls > 0);
}

#[test]
fn a_failed_use_on_another_stream_leaves_the_buffer_as_it_was() {
    fail_each_call(|sweep| {
        let [home, reader, writer] = [(); 3].map(|()| sweep.rig().device().new_stream().unwrap());
        let (mut buffer, mut copy) = (home.zeros::<u8>(4).unwrap(), reader.alloc(4).unwrap());
        reader.copy(&buffer, &mut copy).unwrap();
        let written = sweep.attempt(|| writer.fill(&mut buffer, 1)).is_ok();
        assert_eq!(home.download(&buffer).unwrap(), [u8::from(written); 4]);
        assert_eq!(reader.download(&copy).unwrap(), [0; 4]);
    });
}

#[rstest]
#[case::stream("cuStreamDestroy", |stream: &Stream| stream.fork()?.close())]
#[case::event("cuEventDestroy", |stream: &Stream| stream.record_event()?.close())]
#[case::module("cuModuleUnload", |stream: &Stream| stream.device().load_ptx(PTX)?.close())]
#[case::page_pool("cuMemRelease", |stream: &Stream| {
    let pages = PagePool::builder(stream.device()).cap(2 * MIB).build()?;
    pages.prefill(2 * MIB)?;
    pages.close()
})]
#[case::pinned_cache("cuMemHostUnregister", |stream: &Stream| {
    let cache = PinnedCache::new(stream.device(), 2 * MIB);
    drop(cache.alloc::<u8>(stream, 8)?);
    cache.close()
})]
fn close_returns_what_a_drop_would_report(
    #[case] call: &str,
    #[case] close: fn(&Stream) -> Result<()>,
) {
    let rig = Rig::simulated(Machine::new());
    let stream = rig.device().new_stream().unwrap();
    close(&stream).unwrap();
    rig.allow_leaks();
    rig.calls().fail_once(call, CUresult::CUDA_ERROR_UNKNOWN);
    assert_eq!(close(&stream).unwrap_err().driver().and_then(|error| error.call()), Some(call));
}
