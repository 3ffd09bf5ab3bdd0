//! A cudarc program that knows nothing of the hook, with the shared library preloaded under it.
#![cfg(target_os = "linux")]

mod support;

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use cuda_core::MIB;
use cuda_test_utils::require;
use cuda_test_utils::trace::Trace;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use serde_json::Value;
use support::place::library;
use support::{Finished, is_at, is_simulated};

fn preloaded(variables: &[(&str, &str)], program: impl FnOnce()) -> Finished {
    let hook = library("ferrule_hook");
    support::run(&[variables, &[("LD_PRELOAD", hook.to_str().unwrap())]].concat(), program)
}

fn stream() -> Arc<CudaStream> {
    CudaContext::new(0).unwrap().per_thread_stream()
}

fn command(line: &str) -> String {
    let (mut socket, mut reply) = (UnixStream::connect("control").unwrap(), String::new());
    writeln!(socket, "{line}").unwrap();
    socket.read_to_string(&mut reply).unwrap();
    reply
}

fn stats() -> Value {
    serde_json::from_str::<Value>(command("stats").strip_prefix("ok ").unwrap()).unwrap()[0].take()
}

#[test]
fn past_the_cap_it_gets_the_drivers_code_and_our_diagnosis() {
    let finished = preloaded(&[("FERRULE_CAP", " 64 MiB")], || {
        let stream = stream();
        assert_eq!(stream.context().mem_get_info().unwrap(), (64 * MIB, 64 * MIB));
        let first = stream.alloc_zeros::<u8>(40 * MIB).unwrap();
        assert_eq!(stream.context().mem_get_info().unwrap(), (24 * MIB, 64 * MIB));
        let refused = stream.alloc_zeros::<u8>(40 * MIB).unwrap_err();
        assert_eq!(refused.0, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        drop(first);
        stream.alloc_zeros::<u8>(60 * MIB).unwrap();
    });
    let said = finished.stderr;
    assert!(said.starts_with("ferrule-hook: out of memory") && said.contains("cap"), "{said}");
}

#[test]
fn the_cap_holds_on_a_device_without_pools_or_virtual_memory() {
    require!(is_simulated(), "needs the simulator");
    for lack in ["pools", "vmm"] {
        preloaded(&[("FERRULE_CAP", "64MiB"), ("SIMULATED_WITHOUT", lack)], || {
            let stream = stream();
            let first = stream.alloc_zeros::<u8>(40 * MIB).unwrap();
            let refused = stream.alloc_zeros::<u8>(40 * MIB).unwrap_err();
            assert_eq!(refused.0, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
            drop(first);
            stream.synchronize().unwrap();
            stream.alloc_zeros::<u8>(60 * MIB).unwrap();
        });
    }
}

#[test]
fn switched_off_it_leaves_all_to_the_driver() {
    let finished = preloaded(&[("FERRULE_CAP", "2MiB"), ("FERRULE_HOOK", "off")], || {
        let stream = stream();
        let held = stream.clone_htod(&vec![7u8; 4 * MIB]).unwrap();
        assert_eq!(stream.clone_dtoh(&held).unwrap()[3 * MIB], 7);
        assert!(stream.context().mem_get_info().unwrap().1 > 1024 * MIB);
    });
    assert_eq!(finished.stderr, "");
}

#[test]
fn a_bad_setting_stops_it_from_running_uncapped() {
    let finished = preloaded(&[("FERRULE_CAP", "8 gigs")], || {
        assert_eq!(
            stream().alloc_zeros::<u8>(1).unwrap_err().0,
            CUresult::CUDA_ERROR_INVALID_VALUE
        );
    });
    assert!(
        finished.stderr.contains("FERRULE_CAP is \"8 gigs\", but must be"),
        "{}",
        finished.stderr
    );
}

#[test]
fn a_record_that_could_not_be_written_is_refused_at_the_start() {
    let finished = preloaded(&[("FERRULE_RECORD", "absent/run.pickle")], || {
        stream().alloc_zeros::<u8>(1).unwrap_err();
    });
    assert!(finished.stderr.contains("a folder that exists"), "{}", finished.stderr);
}

#[test]
fn the_socket_puts_it_to_sleep_and_wakes_it() {
    let finished = preloaded(&[("FERRULE_CONTROL", "control")], || {
        // As a killed process leaves it.
        drop(UnixListener::bind("control").unwrap());
        let (stream, values) = (stream(), Vec::from_iter(0..1u32 << 20));
        let weights = stream.clone_htod(&values).unwrap();
        assert_eq!(fs::metadata("control").unwrap().permissions().mode() & 0o777, 0o600);

        assert_eq!(command("sleep"), "ok\n");
        let asleep = stats();
        assert_eq!([&asleep["live"], &asleep["reserved"]], [4 * MIB, 0]);
        assert_eq!(command("wake\r"), "ok\n");
        assert!(stream.clone_dtoh(&weights).unwrap() == values);

        assert_eq!((command("sleep"), &stats()["asleep"]), ("ok\n".into(), &Value::Bool(true)));
        assert!(stream.clone_dtoh(&weights).unwrap() == values, "work wakes it");

        assert!(command("nap").starts_with("error: expected sleep, "));
        assert_eq!(command("record"), "error: FERRULE_RECORD was not set\n");
    });
    assert!(!finished.file("control").exists());
}

#[test]
fn a_file_in_the_sockets_place_is_left_alone() {
    let finished = preloaded(&[("FERRULE_CONTROL", "control")], || {
        fs::write("control", "mine").unwrap();
        stream().alloc_zeros::<u8>(1).unwrap();
    });
    assert_eq!(fs::read(finished.file("control")).unwrap(), b"mine");
    assert!(finished.stderr.contains("cannot listen on"), "{}", finished.stderr);
}

const WEIGHTS_LINE: u32 = line!() + 2;
fn load_weights(stream: &Arc<CudaStream>) -> CudaSlice<u8> {
    stream.alloc_zeros(8 * MIB).unwrap()
}

fn assert_records_call_sites(name: &str) {
    let finished = preloaded(&[("FERRULE_RECORD", name)], || {
        let stream = stream();
        let weights = [load_weights(&stream), load_weights(&stream)];
        stream.alloc_zeros::<u8>(MIB).unwrap();
        std::mem::forget(weights);
        std::env::set_current_dir("/").unwrap();
    });
    let trace = Trace::from_path(finished.file(name)).unwrap();
    assert_eq!((trace.ops().len(), trace.peak_live()), (4, 17 * MIB));
    let holders = trace.holders_at_peak();
    let site = holders[0].site.as_deref().unwrap();
    assert_eq!((holders.len(), holders[0].buffers), (2, 2), "{holders:?}");
    assert!(site.contains("load_weights at "), "{site}");
    assert!(is_at(site, &format!("preload.rs:{WEIGHTS_LINE}")), "{site}");
}

#[test]
fn the_record_is_written_at_the_first_refusal() {
    let finished = preloaded(&[("FERRULE_CAP", "16MiB"), ("FERRULE_RECORD", "run.pickle")], || {
        let stream = stream();
        let _weights = load_weights(&stream);
        stream.alloc_zeros::<u8>(12 * MIB).unwrap_err();
        let trace = Trace::from_path("run.pickle").unwrap();
        assert_eq!(trace.failure().map(|failure| failure.bytes), Some(12 * MIB));
    });
    assert!(finished.stderr.contains("load_weights at "), "{}", finished.stderr);
}

#[test]
fn a_snapshot_names_the_programs_own_lines() {
    assert_records_call_sites("run.pickle");
}

#[test]
fn a_table_names_the_programs_own_lines() {
    assert_records_call_sites("run.csv");
}
