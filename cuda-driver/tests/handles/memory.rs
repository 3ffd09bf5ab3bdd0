use std::num::NonZeroUsize;

use cuda_driver::sys::CUresult;
use cuda_driver::{
    Advice, Context, DeviceMemory, ErrorKind, HostRegistration, Location, ManagedMemory,
    MemoryPool, PinnedFlags, PinnedMemory, PoolCounter, PoolLimit, PoolProperties, RegisterFlags,
    Result, ReusePolicy, Stream,
};
use cuda_test_utils::sim::{DriverVersion, Machine};
use cuda_test_utils::{Rig, require, rig};
use rstest::rstest;

use crate::{MIB, open, round_trip};

const CAP: PoolLimit = PoolLimit::Bytes(NonZeroUsize::new(64 * MIB).unwrap());

fn capped_pool(context: &Context) -> Result<MemoryPool> {
    MemoryPool::create(context, &PoolProperties::new(Location::Device(context.device().id()), CAP))
}

#[rstest]
fn each_kind_of_memory_holds_data(rig: Rig) -> Result<()> {
    let (context, stream) = open(&rig);
    let linear = DeviceMemory::allocate(&context, 4096)?;
    let managed = ManagedMemory::allocate(&context, 4096)?;
    let pinned = PinnedMemory::allocate(&context, 4096, PinnedFlags::PORTABLE)?;
    let mut host = vec![0u8; 4096];
    // SAFETY: `host` outlives the registration, and each range is live and 4096 bytes long.
    unsafe {
        let registered = HostRegistration::register(
            &context,
            host.as_mut_ptr(),
            4096,
            RegisterFlags::DEVICE_MAP,
        )?;
        let mapped = context.device_address_of(registered.address())?;
        context.advise(managed.address(), 4096, Advice::PreferredLocation(Location::Host))?;
        stream.prefetch(managed.address(), 4096, Location::Device(context.device().id()))?;
        for address in [linear.address(), managed.address(), pinned.address(), mapped] {
            assert_eq!(round_trip(&stream, address, 4096)?, [7, 7]);
        }
    }
    assert_eq!(host[4095], 7);
    Ok(())
}

#[rstest]
fn memory_goes_to_its_raw_address_and_back_and_is_freed_once(rig: Rig) -> Result<()> {
    let (context, _) = open(&rig);
    let address = DeviceMemory::allocate(&context, 64)?.into_raw();
    assert_eq!(rig.calls().count_of("cuMemFree"), 0);
    // SAFETY: `into_raw` gave the memory up.
    unsafe { DeviceMemory::from_raw(&context, address, 64) }.close()?;
    assert_eq!(rig.calls().count_of("cuMemFree"), 1);
    Ok(())
}

#[rstest]
fn a_pool_allocates_and_keeps_its_settings(rig: Rig) -> Result<()> {
    require!(rig.driver().version() >= PoolLimit::SINCE, "needs pool limits");
    let (context, stream) = open(&rig);
    let pool = capped_pool(&context)?;
    pool.set_release_threshold(u64::MAX)?;
    pool.set_reuse(ReusePolicy::InsertWaits, false)?;
    assert_eq!(
        (pool.release_threshold()?, pool.reuses(ReusePolicy::InsertWaits)?),
        (u64::MAX, false)
    );

    let address = stream.allocate_from(&pool, MIB)?;
    assert_eq!(pool.counter(PoolCounter::Used)?, MIB as u64);
    // SAFETY: the allocation is ours, and the stream is synchronised before the pool goes.
    unsafe {
        assert_eq!(round_trip(&stream, address, MIB)?, [7, 7]);
        stream.free(address)?;
    }
    stream.synchronize()?;
    assert_eq!(pool.counter(PoolCounter::UsedPeak)?, MIB as u64);
    pool.reset_counter(PoolCounter::UsedPeak)?;
    pool.trim_to(0)?;
    assert_eq!(
        (pool.counter(PoolCounter::UsedPeak)?, pool.counter(PoolCounter::Reserved)?),
        (0, 0)
    );
    Ok(())
}

#[rstest]
fn a_pool_call_is_tried_again_only_if_it_wanted_a_context(rig: Rig) -> Result<()> {
    require!(rig.driver().version() >= PoolLimit::SINCE, "needs pool limits");
    let (context, stream) = open(&rig);
    let (pool, calls) = (capped_pool(&context)?, rig.calls());
    calls.clear();
    calls.fail_once("cuMemAllocFromPoolAsync", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    assert_eq!(stream.allocate_from(&pool, MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(calls.names(), ["cuMemAllocFromPoolAsync"]);

    let retried = |call| [call, "cuCtxGetCurrent", "cuCtxPushCurrent", call, "cuCtxPopCurrent"];
    calls.clear();
    calls.fail_once("cuMemAllocFromPoolAsync", CUresult::CUDA_ERROR_INVALID_CONTEXT);
    let address = stream.allocate_from(&pool, MIB)?;
    assert_eq!(calls.names(), retried("cuMemAllocFromPoolAsync"));
    // SAFETY: the allocation is ours.
    assert_eq!(unsafe { round_trip(&stream, address, MIB)? }, [7, 7]);

    calls.clear();
    calls.fail_once("cuMemFreeAsync", CUresult::CUDA_ERROR_INVALID_CONTEXT);
    // SAFETY: as above, and the stream is synchronised before the pool goes.
    unsafe { stream.free(address)? };
    assert_eq!(calls.names(), retried("cuMemFreeAsync"));
    stream.synchronize()?;
    assert_eq!(pool.counter(PoolCounter::Used)?, 0);
    Ok(())
}

#[rstest]
fn a_pool_call_on_the_default_stream_is_given_its_context(rig: Rig) -> Result<()> {
    require!(rig.driver().version() >= PoolLimit::SINCE, "needs pool limits");
    let (context, _) = open(&rig);
    let pool = capped_pool(&context)?;
    // SAFETY: the default stream lives as long as its context.
    let stream = unsafe { Stream::borrow_raw(&context, std::ptr::null_mut()) };
    rig.calls().clear();
    let address = stream.allocate_from(&pool, MIB)?;
    // SAFETY: the allocation is ours, and the stream is synchronised before the pool goes.
    unsafe { stream.free(address)? };
    let in_context = |call| ["cuCtxGetCurrent", "cuCtxPushCurrent", call, "cuCtxPopCurrent"];
    let expected = ["cuMemAllocFromPoolAsync", "cuMemFreeAsync"].map(in_context).concat();
    assert_eq!(rig.calls().names(), expected);
    stream.synchronize()?;
    assert_eq!(pool.counter(PoolCounter::Used)?, 0);
    Ok(())
}

#[test]
fn a_limit_is_never_sent_to_a_driver_that_has_none() {
    let rig = Rig::simulated(Machine::builder().driver_version(DriverVersion::V12_0).build());
    let (context, _) = open(&rig);
    let error = capped_pool(&context);
    assert_eq!(error.unwrap_err().kind(), ErrorKind::DriverTooOld);
    assert_eq!(rig.calls().count_of("cuMemPoolCreate"), 0);
}

#[test]
fn a_panic_after_a_retired_pools_destruction_does_not_reach_the_last_call() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let context = rig.driver().device(0)?.primary_context()?;
    let limit = PoolLimit::Bytes(NonZeroUsize::MIN);
    let properties = PoolProperties::new(Location::Device(context.device().id()), limit);
    let (tell, destroyed) = std::sync::mpsc::channel();
    rig.driver().keeping_pools(|| -> Result<()> {
        MemoryPool::create(&context, &properties)?.retire(|| panic!("contained"))?;
        MemoryPool::create(&context, &properties)?.retire(move || _ = tell.send(()))?;
        assert!(destroyed.try_recv().is_err());
        Ok(())
    })?;
    assert_eq!((destroyed.try_recv(), rig.calls().count_of("cuMemPoolDestroy")), (Ok(()), 2));
    Ok(())
}
