//! The calls that PyTorch makes. ci/pytorch/check_hook.py has PyTorch itself make them, on a GPU.

use std::ffi::{CStr, c_char, c_int};
use std::process::Command;
use std::ptr::null;

use cuda_core::MIB;
use cuda_test_utils::{Latch, require};
use ferrule_hook::{ErrorKind, SleepContents};

use crate::program::{LEGACY, Raw, live, open};
use crate::support::run;

type Allocate = unsafe extern "C-unwind" fn(usize, c_int, Raw) -> u64;

unsafe extern "C-unwind" {
    safe fn ferrule_torch_alloc(bytes: usize, device: c_int, stream: Raw) -> u64;
}

unsafe extern "C" {
    fn ferrule_torch_start(
        cap: *const c_char,
        record: *const c_char,
        reply: *mut c_char,
        room: usize,
    ) -> c_int;
    safe fn ferrule_torch_segment_alloc(bytes: usize, device: c_int, stream: Raw) -> u64;
    safe fn ferrule_torch_free(address: u64, bytes: usize, device: c_int, stream: Raw);
    safe fn ferrule_torch_record_stream(address: u64, stream: Raw);
    safe fn ferrule_torch_empty_cache();
    safe fn ferrule_torch_begin_capture(device: c_int, first: u64, second: u64);
    safe fn ferrule_torch_end_capture(device: c_int, first: u64, second: u64);
    safe fn ferrule_torch_release_pool(device: c_int, first: u64, second: u64);
}

const CAP: &[(&str, &str)] = &[("FERRULE_CAP", "64MiB")];

fn alloc(bytes: usize, stream: Raw) -> u64 {
    ferrule_torch_alloc(bytes, 0, stream)
}

fn free(address: u64, stream: Raw) {
    ferrule_torch_free(address, 0, 0, stream);
}

fn capture(stream: Raw, pool: u64, work: impl FnOnce()) -> Box<dyn Fn(Raw)> {
    ferrule_torch_begin_capture(0, pool, 0);
    let launch = stream.capture(work);
    ferrule_torch_end_capture(0, pool, 0);
    launch
}

#[test]
fn it_starts_once_with_its_own_cap_and_leaves_the_drivers_functions_alone() {
    run(CAP, || {
        let start = |cap: &CStr| {
            let mut reply = [1; 24];
            // SAFETY: the reply has that much room, and is terminated.
            unsafe {
                let code =
                    ferrule_torch_start(cap.as_ptr(), null(), reply.as_mut_ptr(), reply.len());
                (code, CStr::from_ptr(reply.as_ptr()).to_str().unwrap().to_owned())
            }
        };
        assert_eq!(start(c"lots"), (1, "error: FERRULE_CAP is \"".into()));
        assert_eq!(start(c"8MiB"), (0, "ok".into()));
        assert_eq!(start(c"8MiB").0, 1);
        open(0);
        LEGACY.alloc(16 * MIB);
        assert_eq!((alloc(0, LEGACY), alloc(MIB, LEGACY) != 0), (0, true));
        assert_eq!((live(), ferrule_hook::stats(0).unwrap().cap), (MIB, Some(8 * MIB)));
    });
}

#[test]
fn a_recorded_stream_keeps_the_block_until_it_has_read_it() {
    run(&[], || {
        let device = open(0);
        let (main, side) = (device.new_stream().unwrap(), device.new_stream().unwrap());
        let (own, other) = (Raw::from(&main), Raw::from(&side));
        let (tensor, result) = (alloc(8 * MIB, own), alloc(MIB, own));
        own.fill(tensor, 1);
        own.copy(tensor, result);
        own.fill(result, 0);
        own.synchronize();
        let latch = Latch::hold(&side);
        other.copy(tensor, result);
        ferrule_torch_record_stream(tensor, other);
        free(tensor, own);

        let next = alloc(8 * MIB, own);
        own.fill(next, 2);
        own.synchronize();
        latch.release();
        other.assert_holds(result, 1);
        alloc(256, own);
        assert_eq!(live(), 9 * MIB + 256);
    });
}

#[test]
fn running_out_throws_and_the_program_goes_on() {
    let has_compiler = Command::new("c++").arg("--version").output().is_ok();
    require!(has_compiler, "needs a C++ compiler");
    run(CAP, || {
        std::fs::write("catch.cpp", include_str!("catch.cpp")).unwrap();
        let arguments = ["-shared", "-fPIC", "catch.cpp", "-o", "catch.so"];
        assert!(Command::new("c++").args(arguments).status().unwrap().success());
        // SAFETY: that is the function's signature, and it returns a C string.
        let message_of = |bytes: usize, device: c_int| unsafe {
            type Call = unsafe extern "C" fn(Allocate, usize, c_int) -> *const c_char;
            let library = libloading::Library::new("./catch.so").unwrap();
            let call = library.get::<Call>("message_of").unwrap();
            CStr::from_ptr(call(ferrule_torch_alloc, bytes, device)).to_str().unwrap().to_owned()
        };
        let first = alloc(40 * MIB, LEGACY);
        let message = message_of(40 * MIB, 0);
        assert!(message.starts_with("CUDA out of memory") && message.contains("cap"), "{message}");
        assert_eq!(message_of(1, 99), "ferrule: there is no device 99");
        free(first, LEGACY);
        assert_ne!(alloc(60 * MIB, LEGACY), 0);
    });
}

#[test]
fn a_segment_is_null_past_the_cap_and_is_freed_after_all_work() {
    run(CAP, || {
        let stream = open(0).new_stream().unwrap();
        let segment = ferrule_torch_segment_alloc(40 * MIB, 0, LEGACY);
        assert_eq!(ferrule_torch_segment_alloc(40 * MIB, 0, LEGACY), 0);
        let latch = Latch::hold(&stream);
        Raw::from(&stream).fill(segment, 1);
        latch.assert_blocks(|| free(segment, LEGACY));
        LEGACY.fill(ferrule_torch_segment_alloc(60 * MIB, 0, LEGACY), 2);
        LEGACY.synchronize();
    });
}

#[test]
fn a_bad_request_is_null_and_a_second_free_is_harmless() {
    run(CAP, || {
        let [first, second] = [MIB, 512].map(|bytes| alloc(bytes, LEGACY));
        for (bytes, device) in [(0, 0), (usize::MAX, 0), (1 << 50, 0), (1, -1), (1, 99)] {
            let segment = ferrule_torch_segment_alloc(bytes, device, LEGACY);
            assert_eq!(segment, 0, "{bytes} bytes on device {device}");
        }
        assert_eq!(live(), MIB + 512);
        for address in [first, second, second, 0] {
            free(address, LEGACY);
        }
        assert_eq!(live(), 0);
    });
}

#[test]
fn a_graph_keeps_its_temporaries_through_a_trim_and_a_sleep() {
    run(&[], || {
        let side = open(0).new_stream().unwrap();
        let (stream, input, mut output) = (Raw::from(&side), alloc(MIB, LEGACY), 0);
        let launch = capture(stream, 1, || {
            let first = alloc(8 * MIB, stream);
            stream.fill(first, 0);
            free(first, stream);
            assert_eq!(alloc(6 * MIB, stream), first);
            output = alloc(MIB, stream);
            stream.copy(input, first);
            stream.copy(first, output);
            free(first, stream);
            ferrule_torch_empty_cache();
            let refused = ferrule_hook::sleep(SleepContents::Save).unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::Capture);
        });
        ferrule_torch_empty_cache();
        let bystander = alloc(8 * MIB, stream);
        stream.fill(bystander, 3);
        LEGACY.fill(input, 5);
        ferrule_hook::sleep(SleepContents::Save).unwrap();
        ferrule_hook::wake().unwrap();
        launch(LEGACY);
        LEGACY.assert_holds(output, 5);
        LEGACY.assert_holds(bystander, 3);
    });
}

#[test]
fn a_pool_goes_after_its_last_graph_and_that_graphs_last_replay() {
    run(CAP, || {
        let side = open(0).new_stream().unwrap();
        let stream = Raw::from(&side);
        let step = || {
            let temporary = alloc(40 * MIB, stream);
            stream.fill(temporary, 1);
            free(temporary, stream);
        };
        let (first, _second) = (capture(stream, 1, step), capture(stream, 1, step));
        first(stream);
        ferrule_torch_release_pool(0, 1, 0);
        ferrule_torch_empty_cache();
        assert_eq!(live(), 40 * MIB);

        let latch = Latch::hold(&side);
        first(stream);
        ferrule_torch_release_pool(0, 1, 0);
        let reused = latch.assert_blocks(|| alloc(60 * MIB, LEGACY));
        LEGACY.fill(reused, 2);
        free(reused, LEGACY);
        ferrule_torch_empty_cache();
        assert_eq!(ferrule_hook::stats(0).unwrap().reserved, 0);
    });
}

#[test]
fn in_a_capture_older_and_shared_blocks_are_freed_for_later() {
    run(&[], || {
        let device = open(0);
        let (side, branch) = (device.new_stream().unwrap(), device.new_stream().unwrap());
        let stream = Raw::from(&side);
        let older = alloc(8 * MIB, stream);
        let _launch = capture(stream, 1, || {
            free(older, stream);
            let shared = alloc(MIB, stream);
            stream.fill(shared, 1);
            ferrule_torch_record_stream(shared, Raw::from(&branch));
            free(shared, stream);
            assert_ne!(alloc(MIB, stream), shared);
        });
        assert_eq!(live(), 10 * MIB);
        ferrule_torch_empty_cache();
        assert_eq!(live(), 2 * MIB);
    });
}
