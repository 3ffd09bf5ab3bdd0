//! The files that people have: with graphs, failures, several GPUs, or cut short.

use std::fs::File;
use std::process::Command;

use rstest::rstest;
use serde_json::json;

use crate::pickler::{entry, frames, oom, segment, snapshot};
use crate::{Folder, MIB, TRACE, folder};

const GIB: u64 = 1024 * MIB;

/// A graph with a temporary of 1 GiB, and then a tensor of 1 GiB.
pub(crate) fn graph_job() -> Vec<u8> {
    let history = [
        entry("segment_alloc", 0, 1024, 1),
        entry("alloc", 0, 1024, 1),
        entry("free_completed", 0, 1024, 1),
        entry("segment_alloc", 2048, 1044, 2),
        entry("alloc", 2048, 1024, 2),
    ];
    let pool = segment(0, [1, 0], &[(1024, false)]);
    snapshot(&[pool, segment(2048, [0, 0], &[(1024, true), (20, false)])], &[&history])
}

/// It holds 1 GiB, and dies asking for 3 more.
pub(crate) fn dead_job() -> Vec<u8> {
    let history = [entry("alloc", 0, 1024, 4), oom(3072, 500, 9)];
    snapshot(&[segment(0, [0, 0], &[(1024, true)])], &[&history])
}

const DEAD_LOG: &str = "Thread,Time,Action,Pointer,Size,Stream\n\
    7,10:00:00.1,allocate,0x7f00,1073741824,0\n7,10:00:00.2,allocate failure,(nil),3221225472,0\n";

#[rstest]
fn a_graphs_pool_is_listed_and_is_in_the_cap(folder: Folder) {
    folder.write("graph.pickle", graph_job());
    let report = folder.json("replay graph.pickle --find-cap --json");
    assert_eq!([&report["peak_live"], &report["smallest_cap"]], [GIB, 2 * GIB]);
    assert_eq!(report["private_pools"], json!([{ "id": [1, 0], "bytes": GIB }]));
    let at_peak = json!({ "step": 3, "live": GIB, "private": GIB, "cached": 20 * MIB });
    assert_eq!(report["at_peak"], at_peak);
    assert_eq!(folder.run("replay graph.pickle --cap 1200MiB").code, 1);

    let text = folder.run("replay graph.pickle --find-cap").out;
    for part in
        ["1.0 GiB in pool (1, 0)", "Ferrule's arena", "PyTorch's own allocator may need more"]
    {
        assert!(text.contains(part), "{text}");
    }
}

#[rstest]
#[case(dead_job(), &["run at job.py:9", "the device was full: 500.0 MiB was free", "run at job.py:4"])]
#[case(DEAD_LOG.into(), &["line 3 of the log", "probably a full device", "1.0 GiB each"])]
fn the_report_leads_with_the_failure_and_the_cap_includes_it(
    folder: Folder,
    #[case] file: Vec<u8>,
    #[case] parts: &[&str],
) {
    folder.write("dead", file);
    let text = folder.run("replay dead").out;
    let (lead, _) = text.split_once("\n\n").unwrap();
    assert!(lead.starts_with("dead: ran out of memory") && lead.contains("for 3.0 GiB"), "{text}");
    assert!(parts.iter().all(|part| lead.contains(part)), "{text}");

    let report = folder.json("replay dead --find-cap --json");
    let failure = &report["failure"];
    assert_eq!([&failure["bytes"], &failure["holders"][0]["bytes"]], [3 * GIB, GIB]);
    assert_eq!([&report["peak_reserved"], &report["smallest_cap"]], [GIB, 4 * GIB]);

    let tight = folder.run("replay dead --cap 4094MiB");
    assert!(tight.code == 1 && tight.out.starts_with(lead), "{tight:?}");
}

#[rstest]
fn a_fragmented_job_is_told_so(folder: Folder) {
    let pieces = segment(0, [0, 0], &[(40, false), (2, true), (40, false)]);
    folder.write("torn.pickle", snapshot(&[pieces], &[&[oom(60, 10, 1)]]));
    let text = folder.run("replay torn.pickle").out;
    assert!(text.contains("fragmented") && text.contains("80.0 MiB was cached"), "{text}");
    assert_eq!(folder.json("replay torn.pickle --json")["failure"]["cause"], "fragmented");
}

#[rstest]
fn a_job_that_went_on_has_a_cap_without_its_failure_too(folder: Folder) {
    folder.write("probe.csv", format!("{DEAD_LOG}7,10:00:00.3,allocate,0x9f00,1073741824,0\n"));
    let report = folder.json("replay probe.csv --find-cap --json");
    let caps = [&report["smallest_cap"], &report["smallest_cap_without_failures"]];
    assert_eq!(caps, [4 * GIB, 2 * GIB]);
}

#[rstest]
fn an_earlier_failure_is_in_the_cap_however_large(folder: Folder) {
    let history = [oom(90 * 1024, 0, 1), entry("alloc", 0, 2, 2), oom(8, 0, 3)];
    folder.write("twice.pickle", snapshot(&[], &[&history]));
    let report = folder.json("replay twice.pickle --find-cap --passes 1 --json");
    assert_eq!([&report["failure"]["bytes"], &report["smallest_cap"]], [8 * MIB, 90 * GIB]);
}

#[rstest]
fn of_three_gpus_the_one_that_failed_is_reported(folder: Folder) {
    let busy = [0, 1, 2].map(|index| entry("alloc", 2 * index, 2, 1));
    let failed = [entry("alloc", 0, 8, 1), oom(64, 0, 2)];
    folder.write("three.pickle", snapshot(&[], &[&busy, &failed, &busy[..1]]));
    let text = folder.run("replay three.pickle").out;
    assert!(text.starts_with("three: ran out of memory on device 1"), "{text}");
    for line in ["device 0: peak live 6.0 MiB, no failure", "device 2: peak live 2.0 MiB"] {
        assert!(text.contains(line), "{text}");
    }
    let first = folder.run("replay three.pickle --device 0").out;
    assert!(first.contains("device 1: peak live 8.0 MiB, ran out of memory"), "{first}");
}

#[rstest]
fn a_cut_log_gives_its_whole_rows_and_a_note(folder: Folder) {
    folder.write("killed.csv", format!("{TRACE}alloc,3,1048"));
    let ran = folder.run("replay killed.csv");
    assert!(ran.code == 0 && ran.out.contains("killed: 4 ops"), "{ran:?}");
    assert!(ran.out.contains("line 6 is cut short"), "{ran:?}");
}

#[rstest]
fn a_restarted_history_with_odd_frames_keeps_its_sites(folder: Folder) {
    let mut old = segment(100, [0, 0], &[(6, true)]);
    old["blocks"][0]["history"] = json!([{ "frames": frames(5) }]);
    let history = [entry("alloc", 0, 2, 1), entry("alloc", 0, 8, u64::MAX)];
    folder.write("odd.pickle", snapshot(&[segment(0, [0, 0], &[(8, true)]), old], &[&history]));
    let text = folder.run("replay odd.pickle").out;
    for part in
        ["8.0 MiB in 1     run at job.py\n", "6.0 MiB in 1     run at job.py:5", "started again"]
    {
        assert!(text.contains(part), "{text}");
    }
}

#[rstest]
#[case::read(1 << 30, "expected a PyTorch memory snapshot")]
#[case::refused((8 << 30) + 1, "--max-input")]
fn the_size_limit_is_well_above_a_long_jobs_snapshot(
    folder: Folder,
    #[case] bytes: u64,
    #[case] cause: &str,
) {
    File::create(folder.0.path().join("zeros")).unwrap().set_len(bytes).unwrap();
    let ran = folder.run("replay zeros");
    assert!(ran.code == 2 && ran.err.contains(cause), "{ran:?}");
}

#[rstest]
fn too_little_host_memory_is_an_error(folder: Folder) {
    // A pickle with one text of 1 GiB.
    folder.write("vast.pickle", b"\x80\x02X\0\0\0\x40");
    let vast = File::options().write(true).open(folder.0.path().join("vast.pickle"));
    vast.unwrap().set_len(2 * GIB).unwrap();
    let replay = |file| {
        let mut shell = Command::new("sh");
        let script = r#"ulimit -v 131072 && exec "$0" replay "$1""#;
        shell.args(["-c", script, env!("CARGO_BIN_EXE_ferrule"), file]).current_dir(&folder.0);
        shell.output().unwrap()
    };
    assert!(replay("job.csv").status.success());
    let output = replay("vast.pickle");
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(2) && error.contains("out of host memory"), "{error}");
}

#[rstest]
fn a_job_with_absurd_numbers_is_reported_and_drawn_or_refused(folder: Folder) {
    const NUMBERS: [u64; 7] = [0, 1, 4096, GIB, 1 << 62, i64::MAX as u64, u64::MAX];
    const ACTIONS: [&str; 6] =
        ["alloc", "alloc", "free_completed", "segment_alloc", "segment_free", "oom"];
    let mut reported = 0;
    for seed in 0..30 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut history = Vec::from_iter((0..rng.u64(..8)).map(|line| {
            entry(rng.choice(ACTIONS).unwrap(), 4 * rng.u64(..4), rng.u64(1..6), line)
        }));
        let mut segments = [segment(0, [rng.u64(..2), 0], &[(4, rng.bool()), (4, false)])];
        for record in history.iter_mut().chain(&mut segments) {
            let keys = ["addr", "size", "stream", "device_free", "address", "total_size"];
            record[rng.choice(keys).unwrap()] = rng.choice(NUMBERS).into();
        }
        folder.write("job.pickle", snapshot(&segments, &[&history]));
        let ran = folder.run("replay job.pickle --passes 1 --find-cap --chart job.html");
        let is_explained = ran.code == 0 || ran.err.starts_with("error: ");
        assert!(ran.code <= 2 && is_explained, "seed {seed}: {ran:?}");
        reported += usize::from(ran.code == 0);
    }
    assert!(reported > 3, "only {reported} got as far as a report");
}
