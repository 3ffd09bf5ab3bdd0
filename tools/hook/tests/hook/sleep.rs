//! The gate, and what a sleep keeps.

use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use cuda_core::driver::sys::{
    CUDA_ARRAY3D_DEFERRED_MAPPING, CUDA_ARRAY3D_DESCRIPTOR, CUarray_format, CUresult,
};
use cuda_core::driver::{Mapping, Reservation};
use cuda_core::{Access, HandleTypes, MIB};
use cuda_test_utils::{Latch, require};
use fastrand::Rng;
use ferrule_hook::{ErrorKind, SleepContents, sleep, sleep_discarding, wake, with_tag};

use crate::program::*;
use crate::support::place::simulated;
use crate::support::{is_simulated, run};

/// Starts `work` on device 0, and sees that it does not finish by itself.
fn blocked<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let thread = thread::spawn(|| {
        open(0);
        work()
    });
    thread::sleep(Duration::from_millis(150));
    assert!(!thread.is_finished(), "it has not waited");
    thread
}

fn fail(function: &CStr, skipped: usize, code: CUresult) {
    type Fail = unsafe extern "C" fn(*const c_char, usize, CUresult);
    // SAFETY: the name is a C string.
    unsafe { simulated::<Fail>("failure").unwrap()(function.as_ptr(), skipped, code) };
}

#[test]
fn every_kind_of_memory_comes_back_when_work_wakes_it() {
    run(&[], || {
        let device = open(0);
        let memories = [(); 3].map(|()| physical(4 * MIB, HandleTypes::empty()).unwrap());
        let [twice, read_only, unmapped] = memories.each_ref().map(|it| map(it, Access::ReadWrite));
        let (alias, large) = (map(&memories[0], Access::ReadWrite), malloc(258 * MIB));
        let mut addresses =
            vec![large, large + 256 * MIB as u64 - 128, malloc(256), LEGACY.alloc(MIB)];
        addresses.extend([&twice, &read_only, &unmapped].map(|it| it.address().as_raw()));
        for (&address, value) in addresses.iter().zip(1..) {
            LEGACY.fill(address, value);
        }
        LEGACY.synchronize();
        read_only.set_access(&[(device.location(), Access::Read)]).unwrap();
        drop(unmapped);

        for _ in 0..2 {
            sleep(SleepContents::Save).unwrap();
            let held = simulated::<extern "C" fn() -> usize>("memory").map_or(0, |held| held());
            assert_eq!((held, reserved()), (0, 0));
            device.context().memory_info().unwrap();
            device.context().synchronize().unwrap();
            assert!(is_asleep(), "a query has woken it");
            LEGACY.assert_holds(alias.address().as_raw(), 5);
        }
        let remapped = map(&memories[2], Access::Read);
        addresses[6] = remapped.address().as_raw();
        for (&address, value) in addresses.iter().zip(1..) {
            LEGACY.assert_holds(address, value);
        }
        assert_eq!(read_only.access(device.location()).unwrap(), Access::Read);
    });
}

#[test]
fn memory_can_be_freed_in_a_sleep() {
    run(&[], || {
        open(0);
        let mapping = map(&physical(2 * MIB, HandleTypes::empty()).unwrap(), Access::ReadWrite);
        let [kept, large, small] = [4 * MIB, 8 * MIB, 64].map(malloc);
        LEGACY.fill(kept, 3);
        sleep(SleepContents::Save).unwrap();
        mapping.close().unwrap();
        assert_eq!([large, small].map(|it| cu!(cuMemFree_v2(it))), [SUCCESS; 2]);
        assert!(is_asleep());
        LEGACY.assert_holds(kept, 3);
        assert_eq!(live(), 4 * MIB);
    });
}

#[test]
fn threads_keep_their_results_through_sleeps_at_random_moments() {
    run(CAP, || {
        let (device, is_over) = (open(0), AtomicBool::new(false));
        let work = |seed| {
            let (created, mut rng) = (open(0).new_stream().unwrap(), Rng::with_seed(seed));
            let (stream, kept) = (Raw::from(&created), malloc(2 * MIB));
            while !is_over.load(Relaxed) {
                let (value, scratch) = (rng.u32(..), stream.alloc(rng.usize(256..2 * MIB)));
                stream.fill(scratch, value);
                if seed == 0 {
                    stream.capture(|| stream.copy(scratch, kept))(stream);
                } else {
                    stream.copy(scratch, kept);
                }
                stream.free(scratch);
                stream.assert_holds(kept, value);
            }
        };
        thread::scope(|scope| {
            for seed in 0..3 {
                // Another thread's capture would otherwise forbid its waits.
                scope.spawn(move || driver().with_relaxed_capture(|| work(seed)).unwrap());
            }
            let mut rng = Rng::with_seed(9);
            let outcome = (0..40).try_for_each(|_| {
                thread::sleep(Duration::from_micros(rng.u64(..2000)));
                sleep(SleepContents::Save)
            });
            is_over.store(true, Relaxed);
            outcome.unwrap();
        });
        device.synchronize().unwrap();
    });
}

#[test]
fn a_sleep_lets_an_open_capture_end() {
    run(&[], || {
        let created = open(0).new_stream().unwrap();
        let (stream, output, mut sleeper) = (Raw::from(&created), malloc(1024), None);
        let launch = stream.capture(|| {
            sleeper = Some(blocked(|| sleep(SleepContents::Save)));
            stream.fill(output, 4);
        });
        sleeper.unwrap().join().unwrap().unwrap();
        launch(stream);
        stream.assert_holds(output, 4);
    });
}

#[test]
fn work_that_waits_for_a_later_call_does_not_deadlock_a_sleep() {
    run(&[], || {
        let device = open(0);
        let (held, other) = (device.new_stream().unwrap(), device.new_stream().unwrap());
        let (output, latch) = (malloc(1024), Latch::hold(&held));
        let sleeper = blocked(|| sleep(SleepContents::Save));
        let other = Raw::from(&other);
        other.capture(|| other.fill(output, 6))(other);
        latch.release();
        sleeper.join().unwrap().unwrap();
        LEGACY.assert_holds(output, 6);
    });
}

#[test]
fn a_discard_loses_only_its_tags_and_never_wakes_unasked() {
    run(&[], || {
        open(0);
        let allocate = || [malloc(4 * MIB), malloc(256), LEGACY.alloc(MIB)];
        let (weights, cache) =
            with_tag("weights", || (allocate(), with_tag("cache", allocate).unwrap())).unwrap();
        let untagged = allocate();
        for address in [weights, cache, untagged].concat() {
            LEGACY.fill(address, 8);
        }
        let refused = sleep_discarding(&["cash"]).unwrap_err();
        assert!(
            refused.to_string().contains(r#"["weights", "cache"]"#) && !is_asleep(),
            "{refused}"
        );
        assert_eq!(with_tag("a b", || ()).unwrap_err().kind(), ErrorKind::InvalidArgument);

        sleep_discarding(&["cache"]).unwrap();
        assert_eq!(
            try_malloc(8),
            Err(CUresult::CUDA_ERROR_NOT_PERMITTED),
            "it would wait for itself"
        );
        let request = blocked(move || LEGACY.assert_holds(weights[0], 8));
        wake().unwrap();
        request.join().unwrap();
        let survivors =
            || [weights, cache, untagged].map(|all| all.map(|it| LEGACY.read(it) == [8; 64]));
        assert_eq!(survivors(), [[true; 3], [false; 3], [true; 3]]);

        // Libraries keep their own state in untagged plain memory.
        sleep(SleepContents::Discard).and_then(|()| wake()).unwrap();
        assert_eq!(survivors(), [[false; 3], [false; 3], [true, true, false]]);
    });
}

#[test]
fn exported_memory_stays_awake() {
    run(&[], || {
        open(0);
        let [shared, private] =
            [(); 2].map(|()| physical(4 * MIB, HandleTypes::FILE_DESCRIPTOR).unwrap());
        let _descriptor = shared.export().unwrap();
        sleep(SleepContents::Save).unwrap();
        assert_eq!(reserved(), 4 * MIB);
        let refusal = command("sleep release-context");
        assert!(refusal.ends_with("shares memory with another"), "{refusal}");
        private.export().unwrap();
    });
}

#[test]
fn one_call_unmaps_what_is_asleep_and_what_is_shared() {
    run(&[], || {
        let context = open(0).context().clone();
        let range = Arc::new(Reservation::reserve(&context, 6 * MIB, 0, None).unwrap());
        for index in 0..3 {
            let memory = physical(2 * MIB, HandleTypes::FILE_DESCRIPTOR).unwrap();
            drop((index == 1).then(|| memory.export().unwrap()));
            std::mem::forget(Mapping::map(&range, index * 2 * MIB, &memory).unwrap());
        }
        sleep(SleepContents::Save).unwrap();
        let start = range.address().as_raw();
        assert_eq!(cu!(cuMemUnmap(start, MIB)), CUresult::CUDA_ERROR_INVALID_VALUE);
        assert_eq!(cu!(cuMemUnmap(start, 6 * MIB)), SUCCESS);
        wake().unwrap();
        Mapping::map(&range, 0, &physical(6 * MIB, HandleTypes::empty()).unwrap()).unwrap();
    });
}

#[test]
fn an_array_with_deferred_mapping_keeps_the_context() {
    run(&[], || {
        open(0);
        let shape = CUDA_ARRAY3D_DESCRIPTOR {
            Width: 64,
            Height: 64,
            Depth: 0,
            Format: CUarray_format::CU_AD_FORMAT_FLOAT,
            NumChannels: 1,
            Flags: CUDA_ARRAY3D_DEFERRED_MAPPING,
        };
        assert_eq!(cu!(cuArray3DCreate_v2(&mut std::ptr::null_mut(), &shape)), SUCCESS);
        let refusal = command("sleep release-context");
        assert!(refusal.ends_with("deferred mapping") && !is_asleep(), "{refusal}");
    });
}

#[test]
fn a_failure_on_any_device_changes_nothing() {
    require!(is_simulated(), "needs the simulator");
    run(&[], || {
        let blocks = [1, 1, 0, 0].map(|ordinal| (open(ordinal), malloc(4 * MIB)).1);
        for (address, value) in blocks.into_iter().zip(1..) {
            LEGACY.fill(address, value);
        }
        let held = || [0, 1].map(|ordinal| ferrule_hook::stats(ordinal).unwrap().reserved / MIB);
        let assert_whole = || {
            assert_eq!((is_asleep(), held()), (false, [8, 8]));
            for (address, value) in blocks.into_iter().zip(1..) {
                LEGACY.assert_holds(address, value);
            }
        };
        for skipped in 0..4 {
            for function in [c"cuMemcpyDtoHAsync", c"cuMemUnmap", c"cuMemRelease"] {
                fail(function, skipped, CUresult::CUDA_ERROR_UNKNOWN);
                sleep(SleepContents::Save).unwrap_err();
                assert_whole();
            }
            sleep(SleepContents::Save).unwrap();
            for function in [c"cuMemCreate", c"cuMemMap", c"cuMemSetAccess", c"cuMemcpyHtoDAsync"] {
                fail(function, skipped, CUresult::CUDA_ERROR_UNKNOWN);
                wake().unwrap_err();
                assert_eq!((is_asleep(), held()), (true, [0, 0]));
            }
            wake().unwrap();
            assert_whole();
        }
        fail(c"cuCheckpointProcessCheckpoint", 0, CUresult::CUDA_ERROR_UNKNOWN);
        assert!(command("sleep release-context").starts_with("error: "));
        assert_whole();
    });
}

#[test]
fn with_its_context_released_it_holds_nothing_until_its_next_call() {
    let finished = run(&[("FERRULE_RECORD", "run.csv")], || {
        let context = open(0).context().clone();
        let block = malloc(8 * MIB);
        LEGACY.fill(block, 2);
        assert_eq!(command("sleep release-context"), "ok");
        assert_eq!((live(), command("trim")), (8 * MIB, "ok 0".into()));
        context.synchronize().unwrap();
        assert_eq!((is_asleep(), reserved()), (true, 0), "a query needs only the context");
        assert_eq!(command("sleep release-context"), "ok");
        LEGACY.assert_holds(block, 2);
        assert_eq!(command("sleep release-context"), "ok");
    });
    assert!(finished.file("run.csv").exists());
}

#[test]
fn it_exits_with_other_threads_waiting_at_the_gate() {
    run(&[], || {
        open(0);
        let block = LEGACY.alloc(MIB);
        sleep(SleepContents::Discard).unwrap();
        blocked(move || LEGACY.read(block));
    });
}
