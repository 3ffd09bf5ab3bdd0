use std::ptr::null_mut;

use cuda_core::MIB;
use cuda_core::driver::sys::{
    CUmemPool_attribute, CUpointer_attribute as Attribute, CUresult, signatures,
};
use cuda_test_utils::trace::Trace;
use cuda_test_utils::{Latch, require};
use ferrule_hook::SleepContents;

use crate::program::*;
use crate::support::place::library;
use crate::support::{is_simulated, run};

#[test]
fn bad_requests_get_the_drivers_codes() {
    let finished = run(CAP, || {
        driver();
        assert_eq!(try_malloc(MIB), Err(CUresult::CUDA_ERROR_INVALID_CONTEXT));
        open(0);
        let invalid = CUresult::CUDA_ERROR_INVALID_VALUE;
        assert_eq!((LEGACY.try_alloc(0), try_malloc(0)), (Ok(0), Err(invalid)));
        assert_eq!((cu!(cuMemFree_v2(0)), cu!(cuMemAlloc_v2(null_mut(), 8))), (SUCCESS, invalid));
        for address in [malloc(8 * MIB), malloc(1024), LEGACY.alloc(MIB)] {
            let frees = [address + 512, address, address].map(|it| cu!(cuMemFree_v2(it)));
            assert_eq!(frees, [invalid, SUCCESS, invalid]);
        }
        LEGACY.free(malloc(4 * MIB));
        assert_eq!(live(), 0);
    });
    assert_eq!(finished.stderr, "");
}

#[test]
fn what_stands_in_for_plain_memory_looks_like_it() {
    run(&[], || {
        let context = open(0).context().as_raw() as u64;
        for bytes in [700, 300, 3 * MIB, 300 * MIB] {
            let (address, mut range) = (malloc(bytes), (0, 0));
            let last = address + bytes as u64 - 1;
            assert_eq!(cu!(cuMemGetAddressRange_v2(&mut range.0, &mut range.1, last)), SUCCESS);
            assert_eq!((range, address % 512), ((address, bytes), 0));
            let attribute = |which| {
                let mut value = 0u64;
                assert_eq!(
                    cu!(cuPointerGetAttribute((&raw mut value).cast(), which, last)),
                    SUCCESS
                );
                value
            };
            assert_eq!(attribute(Attribute::CU_POINTER_ATTRIBUTE_CONTEXT), context);
            assert_eq!(attribute(Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), address);
            assert_eq!(attribute(Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), 1);
            assert_ne!(cu!(cuMemRetainAllocationHandle(&mut 0, address as _)), SUCCESS);
        }
    });
}

#[test]
fn a_free_waits_for_work_but_not_during_a_capture() {
    run(CAP, || {
        let created = open(0).new_stream().unwrap();
        let (stream, first) = (Raw::from(&created), malloc(40 * MIB));
        let latch = Latch::hold(&created);
        stream.fill(first, 1);
        assert_eq!(latch.assert_blocks(|| cu!(cuMemFree_v2(first))), SUCCESS);

        let (second, output) = (malloc(40 * MIB), malloc(1024));
        let launch = stream.capture(|| {
            assert_eq!(cu!(cuMemFree_v2(second)), SUCCESS);
            stream.fill(output, 2);
        });
        launch(stream);
        stream.assert_holds(output, 2);
        malloc(60 * MIB);
    });
}

#[test]
fn a_reset_frees_the_contexts_memory_and_the_program_goes_on() {
    run(&[("FERRULE_CAP", "64MiB"), ("FERRULE_RECORD", "run.csv")], || {
        let mut context = null_mut();
        for value in 0..3 {
            assert_eq!(cu!(cuDevicePrimaryCtxRetain(&mut context, 0)), SUCCESS);
            assert_eq!(cu!(cuCtxSetCurrent(context)), SUCCESS);
            let (large, small, ordered) = (malloc(40 * MIB), malloc(1024), LEGACY.alloc(8 * MIB));
            for address in [large, small, ordered] {
                LEGACY.fill(address, value);
            }
            ferrule_hook::sleep(SleepContents::Save).unwrap();
            LEGACY.assert_holds(small, value);
            assert_eq!(cu!(cuDevicePrimaryCtxReset_v2(0)), SUCCESS);
            assert_eq!(reserved(), 8 * MIB, "stream-ordered memory outlives its context");

            assert_eq!(cu!(cuDevicePrimaryCtxRetain(&mut context, 0)), SUCCESS);
            LEGACY.assert_holds(ordered, value);
            LEGACY.free(ordered);
            assert_eq!(reserved(), 0);
        }
    });
}

#[test]
fn an_absurd_size_is_out_of_memory() {
    run(&[], || {
        open(0);
        for bytes in [usize::MAX, isize::MAX as usize, 1 << 50] {
            assert_eq!([LEGACY.try_alloc(bytes), try_malloc(bytes)], [Err(OUT_OF_MEMORY); 2]);
        }
    });
}

#[test]
fn the_per_thread_functions_take_null_for_that_stream() {
    run(&[], || {
        open(0);
        let (mut block, mut allocate) = (0, None::<signatures::cuMemAllocAsync>);
        let (name, out) = (c"cuMemAllocAsync".as_ptr(), (&raw mut allocate).cast());
        assert_eq!(cu!(cuGetProcAddress_v2(name, out, 12000, 2, null_mut())), SUCCESS);
        // SAFETY: `block` is writable.
        assert_eq!(unsafe { allocate.unwrap()(&mut block, 8 * MIB, null_mut()) }, SUCCESS);
        PER_THREAD.fill(block, 1);
        PER_THREAD.free(block);
        assert_eq!((live(), PER_THREAD.alloc(8 * MIB)), (0, block));
    });
}

#[test]
fn cached_memory_counts_as_free_and_its_pool_shows_and_trims_it() {
    run(&[("FERRULE_CAP", "1GiB")], || {
        let device = open(0);
        let _kept = LEGACY.alloc(24 * MIB);
        LEGACY.free(LEGACY.alloc(200 * MIB));
        let memory = device.context().memory_info().unwrap();
        assert_eq!((memory.free, memory.total), (1000 * MIB, 1024 * MIB));
        assert_eq!(device.context().device().total_memory().unwrap(), 1024 * MIB);

        device.synchronize().unwrap();
        let (mut pool, mut used) = (null_mut(), 0usize);
        // uncapped-pool-ok: the process is the test's own
        assert_eq!(cu!(cuDeviceGetDefaultMemPool(&mut pool, 0)), SUCCESS);
        let counter = CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
        assert_eq!(cu!(cuMemPoolGetAttribute(pool, counter, (&raw mut used).cast())), SUCCESS);
        assert_eq!(cu!(cuMemPoolTrimTo(pool, 0)), SUCCESS);
        assert_eq!([used, reserved()], [24 * MIB; 2]);
    });
}

#[test]
fn each_device_has_a_cap_and_a_record_and_reaches_the_others() {
    require!(is_simulated() || driver().device_count().unwrap() >= 2, "needs two devices");
    let finished = run(&[("FERRULE_CAP", "64MiB"), ("FERRULE_RECORD", "run.csv")], || {
        let far = open(1).new_stream().unwrap();
        // A stream names its device, whichever is current.
        open(0);
        let (there, here) = (Raw::from(&far).alloc(50 * MIB), LEGACY.alloc(40 * MIB));
        LEGACY.fill(there, 4);
        LEGACY.copy(there, here);
        LEGACY.free(there);
        LEGACY.assert_holds(here, 4);
        Raw::from(&far).alloc(60 * MIB);
    });
    let peak = |name| Trace::from_path(finished.file(name)).unwrap().peak_live();
    assert_eq!([peak("run.0.csv"), peak("run.1.csv")], [40 * MIB, 60 * MIB]);
}

#[test]
fn a_linked_hook_and_a_preloaded_one_act_as_one() {
    let preloaded = library("ferrule_hook");
    run(&[CAP[0], ("LD_PRELOAD", preloaded.to_str().unwrap())], || {
        open(0);
        let block = ferrule_hook::with_tag("kept", || malloc(40 * MIB)).unwrap();
        LEGACY.fill(block, 3);
        let refused = ferrule_hook::sleep_discarding(&["absent"]).unwrap_err();
        assert_eq!(refused.kind(), ferrule_hook::ErrorKind::InvalidArgument);
        ferrule_hook::sleep(SleepContents::Save).unwrap();
        assert_eq!((live(), reserved()), (40 * MIB, 0));
        LEGACY.assert_holds(block, 3);
    });
}

#[test]
fn a_linked_hook_leaves_its_own_frames_out_of_a_record() {
    run(&[("FERRULE_RECORD", "run-%p.csv"), ("FERRULE_RECORD_STEPS", "1")], || {
        open(0);
        let _blocks = [LEGACY.alloc(MIB), LEGACY.alloc(2 * MIB)];
        ferrule_hook::write_record().unwrap();
        let trace = Trace::from_path(format!("run-{}.csv", std::process::id())).unwrap();
        let site = trace.holders_at_peak().remove(0).site.unwrap();
        assert!(
            site.contains("try_alloc at ") && crate::support::is_at(&site, "program.rs:"),
            "{site}"
        );
        assert_eq!(trace.peak_live(), 2 * MIB);
    });
}

#[test]
fn a_child_forked_in_a_sleep_is_refused_and_writes_no_record() {
    run(&[("FERRULE_RECORD", "run.csv")], || {
        open(0);
        let (block, driver) = (LEGACY.alloc(MIB), driver());
        LEGACY.fill(block, 5);
        ferrule_hook::sleep(SleepContents::Save).unwrap();
        // SAFETY: the child calls only the hook, which takes no lock there, and exits.
        unsafe {
            let (child, mut status) = (libc::fork(), 0);
            if child == 0 {
                let codes =
                    [driver.api().cuMemAlloc_v2(&mut 0, MIB), driver.api().cuMemFree_v2(block)];
                libc::exit(i32::from(codes != [Ok(CUresult::CUDA_ERROR_NOT_INITIALIZED); 2]));
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        assert!(!std::path::Path::new("run.csv").exists());
        LEGACY.assert_holds(block, 5);
    });
}
