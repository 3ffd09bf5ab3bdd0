//! The calls that PyTorch makes. ci/pytorch/check_hook.py has PyTorch itself make them, on a GPU.

use std::ffi::{CStr, c_char, c_int};
use std::process::Command;
use std::ptr::null;
use std::sync::Mutex;

use cuda_core::MIB;
use cuda_test_utils::{Latch, require};
use ferrule_hook::{ErrorKind, SleepContents};

use crate::program::{CAP, LEGACY, Raw, command, live, malloc, open, try_malloc};
use crate::support::run;

type Allocate = unsafe extern "C-unwind" fn(usize, c_int, Raw) -> u64;

unsafe extern "C-unwind" {
    safe fn ferrule_torch_alloc(bytes: usize, device: c_int, stream: Raw) -> u64;
}

unsafe extern "C" {
    fn ferrule_torch_start(
        cap: *const c_char,
        record: *const c_char,
        planner: extern "C" fn(*const c_char) -> c_int,
        reply: *mut c_char,
        room: usize,
    ) -> c_int;
    safe fn ferrule_torch_plan(address: u64, bytes: usize, is_kept: bool);
    safe fn ferrule_torch_free(address: u64, bytes: usize, device: c_int, stream: Raw);
    safe fn ferrule_torch_record_stream(address: u64, stream: Raw);
    safe fn ferrule_torch_empty_cache();
    safe fn ferrule_torch_begin_capture(device: c_int, first: u64, second: u64);
    safe fn ferrule_torch_end_capture(device: c_int, first: u64, second: u64);
    safe fn ferrule_torch_release_pool(device: c_int, first: u64, second: u64);
}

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

/// What the planner answers with: an address to discard from, and one to keep.
static PLAN: Mutex<[u64; 2]> = Mutex::new([0; 2]);

fn start(cap: &CStr) -> (bool, String) {
    extern "C" fn plan(_: *const c_char) -> c_int {
        let [discarded, kept] = *PLAN.lock().unwrap();
        ferrule_torch_plan(discarded, 100 * MIB, false);
        ferrule_torch_plan(kept, 256, true);
        0
    }
    let mut reply = [1; 24];
    // SAFETY: the reply has that much room, and is terminated.
    unsafe {
        let code = ferrule_torch_start(cap.as_ptr(), null(), plan, reply.as_mut_ptr(), reply.len());
        (code == 0, CStr::from_ptr(reply.as_ptr()).to_str().unwrap().to_owned())
    }
}

#[test]
fn it_starts_once_with_a_cap_on_all_memory() {
    run(CAP, || {
        assert_eq!(start(c"lots"), (false, "error: FERRULE_CAP is \"".into()));
        assert_eq!(start(c"8MiB"), (true, "ok".into()));
        assert!(!start(c"8MiB").0);
        open(0);
        try_malloc(16 * MIB).unwrap_err();
        assert_eq!((alloc(0, LEGACY), alloc(MIB, LEGACY) != 0), (0, true));
        assert_eq!((live(), ferrule_hook::stats(0).unwrap().cap), (MIB, Some(8 * MIB)));
    });
}

#[test]
fn a_discard_loses_the_planned_segments_but_not_the_buffers_in_them() {
    run(&[], || {
        assert!(start(c"1GiB").0);
        open(0);
        let (segment, other) = (malloc(100 * MIB), malloc(2 * MIB));
        let (parameter, buffer) = (segment, segment + 50 * MIB as u64);
        for address in [parameter, buffer, other] {
            LEGACY.fill(address, 7);
        }
        *PLAN.lock().unwrap() = [segment, buffer];
        assert_eq!((command("sleep discard"), command("wake")), ("ok".into(), "ok".into()));
        LEGACY.assert_holds(buffer, 7);
        LEGACY.assert_holds(other, 7);
        assert_ne!(LEGACY.read(parameter), [7; 64]);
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
fn a_second_free_is_harmless() {
    run(CAP, || {
        let [first, second] = [MIB, 512].map(|bytes| alloc(bytes, LEGACY));
        assert_eq!(live(), MIB + 512);
        for address in [first, second, second, 0] {
            free(address, LEGACY);
        }
        assert_eq!(live(), 0);
    });
}

#[test]
fn a_capture_divides_and_joins_its_blocks() {
    run(&[], || {
        let side = open(0).new_stream().unwrap();
        let stream = Raw::from(&side);
        let _launch = capture(stream, 1, || {
            for sizes in [&[100][..], &[30, 30, 40], &[12; 8], &[100]] {
                let blocks = Vec::from_iter(sizes.iter().map(|size| alloc(size * MIB, stream)));
                for block in blocks {
                    stream.fill(block, 1);
                    free(block, stream);
                }
            }
        });
        assert_eq!(live(), 100 * MIB);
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
