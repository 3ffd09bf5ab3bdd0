use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use cuda_core::{ErrorKind, KIB, MIB, MemoryResource, OutOfMemoryCause, Pool, Result};
use cuda_test_utils::sim::{DriverVersion, Machine};
use cuda_test_utils::{heap_allocations, require};
use rstest::rstest;

use crate::support::*;

fn assert_exact(pool: &Pool, stream: &cuda_core::Stream, cap: usize) -> Result<()> {
    let refusal = diagnosis(pool.alloc::<u8>(stream, cap + 1));
    assert_eq!(refusal.cause, OutOfMemoryCause::CapReached);
    drop(pool.alloc::<u8>(stream, cap)?);
    stream.synchronize()?;
    let parts = [pool.alloc::<u8>(stream, cap / 3)?, pool.alloc::<u8>(stream, cap - cap / 3)?];
    assert_eq!(diagnosis(pool.alloc::<u8>(stream, 1)).usage.live, cap);
    drop(parts);
    assert_eq!(pool.stats()?.live, 0);
    Ok(())
}

#[rstest]
fn the_cap_is_exact_to_the_byte(
    #[values(1, 1000, 2 * MIB, 32 * MIB, 33 * MIB + 1, 256 * MIB)] cap: usize,
) -> Result<()> {
    let (_rig, device, stream) = setup();
    assert_exact(&capped(&device, cap), &stream, cap)
}

#[rstest]
fn the_cap_holds_on_drivers_that_have_none(#[values(0, 1)] minor: u16) -> Result<()> {
    let machine = Machine::builder().driver_version(DriverVersion::new(12, minor));
    let (_rig, device, stream) = simulated(machine);
    assert_exact(&capped(&device, 1000), &stream, 1000)
}

#[test]
fn the_cap_holds_for_a_pinned_pool() -> Result<()> {
    let (_rig, device, stream) = setup();
    require!(is_at_least(&device, 12, 2), "pinned pools need CUDA 12.2");
    assert_exact(&Pool::builder(&device).pinned().cap(5000).build()?, &stream, 5000)
}

#[test]
fn the_cap_holds_for_a_managed_pool() -> Result<()> {
    let (_rig, device, stream) = setup();
    require!(is_at_least(&device, 13, 0), "managed pools need CUDA 13");
    require!(shares_managed_memory(&device), "needs concurrent managed access");
    assert_exact(&Pool::builder(&device).managed().cap(5000).build()?, &stream, 5000)
}

#[test]
fn a_cap_of_zero_is_an_error() {
    let (rig, device, _stream) = setup();
    let error = Pool::builder(&device).cap(0).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().contains("cannot be zero"), "{error}");
    assert_eq!(rig.calls().count_of("cuMemPoolCreate"), 0);
}

#[test]
fn a_cap_beyond_the_device_costs_no_more_than_none() -> Result<()> {
    let (_rig, device, stream) = setup();
    let pool = capped(&device, usize::MAX);
    assert_works(&pool, &stream);
    let space = device.address_space()?;
    assert_eq!(space.holders[0].bytes, space.uncapped_pool_cost);
    Ok(())
}

#[test]
fn tiny_buffers_reach_our_cap_before_the_drivers_limit() -> Result<()> {
    let (rig, device, stream) = setup();
    // Padded to 512 bytes each, this many would take 50 MiB, where the driver allows 32.
    let pool = capped(&device, 100 * KIB);
    let mut buffers = Vec::new();
    let refusal = loop {
        match pool.alloc::<u8>(&stream, 1) {
            Ok(buffer) => buffers.push(buffer),
            failure => break diagnosis(failure),
        }
    };
    assert_eq!(refusal.cause, OutOfMemoryCause::CapReached);
    assert_eq!(rig.calls().count_of("cuMemAllocFromPoolAsync"), buffers.len());
    assert!(buffers.len() > 8000, "only {} fitted", buffers.len());
    Ok(())
}

#[test]
fn threads_near_the_cap_never_go_above_it() -> Result<()> {
    const CAP: usize = 10 * KIB;
    let (_rig, device, _stream) = setup();
    let (pool, held, granted) = (capped(&device, CAP), AtomicUsize::new(0), AtomicUsize::new(0));
    let contend = |seed| {
        let (stream, mut random) = (device.new_stream().unwrap(), fastrand::Rng::with_seed(seed));
        for _ in 0..200 {
            let bytes = random.usize(2 * KIB..=6 * KIB);
            match pool.alloc::<u8>(&stream, bytes) {
                Ok(_buffer) => {
                    assert!(held.fetch_add(bytes, SeqCst) + bytes <= CAP);
                    granted.fetch_add(1, SeqCst);
                    thread::yield_now();
                    held.fetch_sub(bytes, SeqCst);
                }
                failure => assert_eq!(diagnosis(failure).cause, OutOfMemoryCause::CapReached),
            }
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || contend(seed)))));
    let stats = pool.stats()?;
    assert!(granted.into_inner() > 0 && stats.live == 0 && stats.peak_live <= CAP, "{stats:?}");
    Ok(())
}

#[rstest]
fn a_failed_allocation_is_refunded(
    #[values(OUT_OF_MEMORY, UNKNOWN)] code: cuda_sys::CUresult,
) -> Result<()> {
    let (rig, device, stream) = setup();
    let pool = capped(&device, MIB);
    rig.calls().fail_always("cuMemAllocFromPoolAsync", code);
    assert!(pool.alloc::<u8>(&stream, MIB).is_err());
    rig.calls().stop_failing();
    assert_eq!((pool.stats()?.live, pool.stats()?.peak_live), (0, 0));
    assert_eq!(pool.alloc::<u8>(&stream, MIB)?.len(), MIB);
    Ok(())
}

#[test]
fn an_allocation_and_its_drop_make_two_calls_in_relaxed_mode_and_leave_the_heap_alone() -> Result<()>
{
    let (rig, device, stream) = setup();
    let pool = capped(&device, MIB);
    assert_works(&pool, &stream);
    rig.calls().clear();
    let on_heap = heap_allocations(|| drop(pool.alloc::<u8>(&stream, 4096).unwrap()));
    let mode = "cuThreadExchangeStreamCaptureMode";
    let calls = vec![mode, "cuMemAllocFromPoolAsync", mode, mode, "cuMemFreeAsync", mode];
    assert_eq!((on_heap, rig.calls().names()), (0, calls));
    Ok(())
}

#[test]
fn an_empty_buffer_needs_no_driver_call() -> Result<()> {
    use cuda_core::{Budget, Metered, PlainDevice, PlainManaged, PlainPinned};
    let (rig, device, stream) = setup();
    let resources: [Box<dyn MemoryResource>; 6] = [
        Box::new(capped(&device, 1)),
        Box::new(PlainDevice::new()),
        Box::new(PlainPinned::new()),
        Box::new(PlainManaged::new()),
        Box::new(Budget::new(PlainPinned::new(), 0)),
        Box::new(Metered::new(PlainManaged::new())),
    ];
    rig.calls().clear();
    for resource in &resources {
        let buffer = resource.alloc::<u64>(&stream, 0)?;
        assert!(buffer.is_empty() && buffer.kind() == resource.kind());
    }
    assert_eq!(rig.calls().names(), [""; 0]);
    Ok(())
}
