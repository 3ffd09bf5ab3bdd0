//! Replaying RMM's log through each allocator.

use std::sync::{Mutex, PoisonError};

use clap::Parser;
use cuda_test_utils::TestDriver;
use ferrule_cli::Replay;
use rstest::{fixture, rstest};
use serde_json::Value;

use crate::{Folder, Ran};

const RMM_LOG: &str = "Thread,Time,Action,Pointer,Size,Stream\n1,0,free,0xf0,8,0x0\n\
    1,0,allocate,0xa0,1000,0x0\n1,0,allocate,0xb0,100000000,0x7\n1,0,free,0xa0,1000,0x0\n";

#[fixture]
fn folder() -> Folder {
    let folder = crate::folder();
    folder.write("rmm.csv", RMM_LOG);
    folder
}

/// `replay --on gpu`, where the simulator stands in if there is no GPU.
fn run_on_gpu(folder: &Folder, arguments: &str) -> Ran {
    // A recorder sees every thread's allocations on a real device.
    static GPU: Mutex<()> = Mutex::new(());
    let _alone = GPU.lock().unwrap_or_else(PoisonError::into_inner);
    let words = arguments.split(' ').map(|word| match word.contains('.') {
        true => folder.0.path().join(word).into_os_string(),
        false => word.into(),
    });
    let replay = Replay::parse_from(["replay".into(), "--on=gpu".into()].into_iter().chain(words));
    let (driver, mut out, mut err) = (TestDriver::from_env().unwrap(), Vec::new(), Vec::new());
    let status = replay.run(|| Ok(driver.driver().clone()), &mut out, &mut err).unwrap();
    let [out, err] = [out, err].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: status as i32, out, err }
}

#[rstest]
fn by_default_no_driver_is_loaded_and_no_time_is_given(folder: Folder) {
    let replay = Replay::parse_from(["replay".into(), folder.0.path().join("rmm.csv")]);
    let mut out = Vec::new();
    replay.run(|| panic!("the driver was loaded"), &mut out, &mut Vec::new()).unwrap();
    let text = String::from_utf8(out).unwrap();
    assert!(text.contains("times need --on gpu") && !text.contains("ns/op"), "{text}");

    let mut command = folder.command("replay rmm.csv --json");
    command.env("CUDA_TEST_DRIVER", "gpu").env("CUDA_TEST_SIM", "nonsense");
    let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    assert!(report["driver"] == "sim" && report["warm_ns_per_op"].is_null(), "{report}");
}

#[rstest]
fn the_simulator_never_stands_in_for_a_gpu_that_was_asked_for(folder: Folder) {
    let mut command = folder.command("replay rmm.csv --on gpu");
    let output = command.env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(2) && error.contains("no usable GPU"), "{error}");
}

#[rstest]
fn json_is_one_object_for_each_allocator(folder: Folder) {
    let ran = run_on_gpu(&folder, "rmm.csv --allocator arena,pool --cap 1GiB --json");
    assert_eq!((ran.code, ran.out.lines().count()), (0, 2), "{ran:?}");
    for (line, allocator) in ran.out.lines().zip(["arena", "pool"]) {
        let row: Value = serde_json::from_str(line).unwrap();
        assert_eq!([&row["trace"], &row["allocator"]], ["rmm", allocator]);
        assert_eq!([&row["ops"], &row["peak_live"], &row["unmatched_frees"]], [3, 100_001_000, 1]);
        assert!(row["peak_reserved"].as_u64().unwrap() >= 100_001_000, "{row}");
        assert!(row["driver"] == "gpu" && row["warm_ns_per_op"].is_f64(), "{row}");
    }
}

#[rstest]
fn a_bad_file_fails_the_run_but_not_the_other_files(folder: Folder) {
    let ran = folder.run("replay missing.csv rmm.csv");
    assert!(ran.code == 2 && ran.err.contains("missing.csv"), "{ran:?}");
    assert!(ran.out.contains("rmm: 3 ops through the arena"), "{ran:?}");
    assert!(ran.out.contains("frees with no allocation: 1"), "{ran:?}");
}

#[rstest]
fn a_cap_that_is_too_small_fails_and_the_snapshot_has_the_failure(
    folder: Folder,
    #[values("arena", "pool")] allocator: &str,
) {
    let arguments = format!("rmm.csv --allocator {allocator} --cap 64MiB --snapshot s.pickle");
    let ran = run_on_gpu(&folder, &arguments);
    assert!(ran.code == 1 && ran.err.contains("rmm.csv: out of memory"), "{ran:?}");
    let again = folder.json("replay s.pickle --json");
    assert_eq!([&again["peak_live"], &again["failed_allocations"]], [1000, 1]);
}

#[rstest]
#[case("replay rmm.csv --snapshot rmm.csv", "would overwrite")]
#[case("replay rmm.csv rmm.csv --snapshot s.pickle", "one trace")]
#[case("replay rmm.csv --snapshot gone/s.pickle", "cannot write")]
#[case("replay rmm.csv --cap 8Gigs", "GiB")]
#[case("replay rmm.csv --cap 99999999999TiB", "number of bytes")]
fn bad_arguments_are_refused(folder: Folder, #[case] arguments: &str, #[case] cause: &str) {
    let ran = folder.run(arguments);
    assert!(ran.code == 2 && ran.err.contains(cause), "{ran:?}");
    assert_eq!(folder.read("rmm.csv"), RMM_LOG);
}
