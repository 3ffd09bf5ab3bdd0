//! Each kind of device memory, under the cap.

use std::ptr::null_mut;

use cuda_core::driver::sys::{
    CUDA_ARRAY_DESCRIPTOR, CUarray_format, CUlimit, CUmemAllocationHandleType, CUmemAllocationType,
    CUmemLocation, CUmemLocationType, CUmemPoolProps, CUresult,
};
use cuda_core::driver::{Context, ContextFlags, PhysicalMemory, PhysicalProperties};
use cuda_core::{HandleTypes, Location, MIB, MemoryResource, NumaNode, Pool};
use cuda_test_utils::require;

use crate::program::*;
use crate::support::place::simulated;
use crate::support::{is_simulated, run};

/// `take` gets 40 MiB, or is refused. There is room for one of those, again once `give_back` has run.
fn assert_capped<T>(take: impl Fn() -> Result<T, CUresult>, give_back: impl Fn(T)) {
    for _ in 0..2 {
        let first = take().unwrap();
        assert_eq!((take().err(), try_malloc(40 * MIB)), (Some(OUT_OF_MEMORY), Err(OUT_OF_MEMORY)));
        let held = simulated::<extern "C" fn() -> usize>("memory").map_or(0, |held| held());
        assert!(held <= 64 * MIB && (40 * MIB..=64 * MIB).contains(&reserved()), "{held}");
        give_back(first);
        assert_eq!(cu!(cuMemFree_v2(malloc(60 * MIB))), SUCCESS);
    }
}

fn made<T>(code: CUresult, value: T) -> Result<T, CUresult> {
    if code == SUCCESS { Ok(value) } else { Err(code) }
}

fn free(address: u64) {
    assert_eq!(cu!(cuMemFree_v2(address)), SUCCESS);
}

fn linear_kinds() {
    assert_capped(|| try_malloc(40 * MIB), free);
    let pitched = || {
        let (mut address, mut pitch) = (0, 0);
        let code = cu!(cuMemAllocPitch_v2(&mut address, &mut pitch, 4000, 10 << 10, 4));
        made(code, address).inspect(|_| assert_eq!(pitch, 4096))
    };
    assert_capped(pitched, free);
    let managed = || {
        let mut address = 0;
        made(cu!(cuMemAllocManaged(&mut address, 40 * MIB, 1)), address)
    };
    assert_capped(managed, free);
    assert_capped(
        || LEGACY.try_alloc(40 * MIB),
        |address| {
            LEGACY.free(address);
            LEGACY.synchronize();
        },
    );
    let small = Vec::from_iter(std::iter::from_fn(|| try_malloc(MIB / 2).ok()).take(200));
    assert!((120..=128).contains(&small.len()), "{}", small.len());
}

#[test]
fn plain_pitched_managed_and_ordered_memory() {
    run(CAP, || {
        open(0);
        linear_kinds();
    });
}

#[test]
fn the_same_on_a_device_without_virtual_memory() {
    require!(is_simulated(), "needs the simulator");
    run(&[CAP[0], ("SIMULATED_WITHOUT", "vmm")], || {
        open(0);
        linear_kinds();
    });
}

#[test]
fn the_same_in_a_context_that_is_not_primary_whose_end_frees_it() {
    run(CAP, || {
        let context =
            Context::create(&driver().device(0).unwrap(), ContextFlags::default()).unwrap();
        context.with_current(linear_kinds).unwrap();
        context.close().unwrap();
        assert_eq!(reserved(), 0);
    });
}

#[test]
fn virtual_memory_until_its_last_mapping_goes_but_not_the_hosts() {
    run(CAP, || {
        let device = open(0);
        let code = |error: cuda_core::driver::Error| error.code().unwrap().as_raw();
        let mapped = || {
            physical(40 * MIB, HandleTypes::empty())
                .map(|it| map(&it, cuda_core::Access::ReadWrite))
        };
        assert_capped(|| mapped().map_err(code), drop);
        let on_host = PhysicalProperties::new(Location::HostNuma(NumaNode(0)));
        PhysicalMemory::create(device.context(), 128 * MIB, &on_host).unwrap();
    });
}

#[test]
fn the_programs_own_pools_exportable_or_not() {
    run(CAP, || {
        let device = open(0);
        let stream = device.new_stream().unwrap();
        for types in [HandleTypes::empty(), HandleTypes::FILE_DESCRIPTOR] {
            let pool = Pool::builder(&device).cap(1024 * MIB).exportable(types).build().unwrap();
            assert_capped(
                || pool.alloc::<u8>(&stream, 40 * MIB).map_err(|_| OUT_OF_MEMORY),
                |buffer| {
                    drop(buffer);
                    stream.synchronize().unwrap();
                },
            );
        }
    });
}

#[test]
fn a_pool_that_would_grow_past_the_cap_is_told_so() {
    let finished = run(CAP, || {
        let (device, _held) = (open(0), malloc(40 * MIB));
        let pool = Pool::builder(&device).cap(64 * MIB).exportable(HandleTypes::FILE_DESCRIPTOR);
        pool.build().unwrap().alloc::<u8>(&device.new_stream().unwrap(), MIB).unwrap_err();
    });
    assert!(finished.stderr.contains("its cap is reached"), "{}", finished.stderr);
}

#[test]
fn a_destroyed_pool_until_its_last_allocation_is_freed() {
    run(CAP, || {
        open(0);
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            location: CUmemLocation::new(CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, 0),
            maxSize: 64 * MIB,
            ..Default::default()
        };
        let take = || {
            let (mut pool, mut address) = (null_mut(), 0);
            assert_eq!(cu!(cuMemPoolCreate(&mut pool, &properties)), SUCCESS);
            let code = cu!(cuMemAllocFromPoolAsync(&mut address, 40 * MIB, pool, LEGACY.handle()));
            LEGACY.synchronize();
            assert_eq!(cu!(cuMemPoolDestroy(pool)), SUCCESS);
            made(code, address)
        };
        assert_capped(take, free);
    });
}

#[test]
fn arrays() {
    run(CAP, || {
        open(0);
        let format = CUarray_format::CU_AD_FORMAT_FLOAT;
        let shape =
            CUDA_ARRAY_DESCRIPTOR { Width: 2560, Height: 1024, Format: format, NumChannels: 4 };
        let create = || {
            let mut array = null_mut();
            made(cu!(cuArrayCreate_v2(&mut array, &shape)), array)
        };
        assert_capped(create, |array| assert_eq!(cu!(cuArrayDestroy(array)), SUCCESS));
    });
}

#[test]
fn stacks() {
    run(&[("FERRULE_CAP", "512MiB")], || {
        open(0);
        let set = |bytes| cu!(cuCtxSetLimit(CUlimit::CU_LIMIT_STACK_SIZE, bytes));
        assert_eq!((set(8192), reserved()), (OUT_OF_MEMORY, 0));
        assert_eq!((set(2048), try_malloc(500 * MIB)), (SUCCESS, Err(OUT_OF_MEMORY)));
        assert_eq!((set(1024), reserved()), (SUCCESS, 0));
    });
}

#[test]
fn what_graphs_allocate() {
    run(CAP, || {
        let created = open(0).new_stream().unwrap();
        let stream = Raw::from(&created);
        let launch = stream.try_capture(|| {
            let temporary = stream.alloc(40 * MIB);
            assert_eq!(stream.try_alloc(40 * MIB), Err(OUT_OF_MEMORY));
            stream.fill(temporary, 1);
            stream.free(temporary);
        });
        let in_the_way = malloc(40 * MIB);
        assert_eq!(launch(stream), OUT_OF_MEMORY);
        free(in_the_way);
        assert_eq!(launch(stream), SUCCESS);
        stream.synchronize();
        assert!(reserved() >= 40 * MIB);

        // The graph's memory is idle, so it gives way. The next launch is measured again.
        malloc(40 * MIB);
        assert_eq!(launch(stream), OUT_OF_MEMORY);
    });
}
