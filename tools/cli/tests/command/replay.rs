use std::fs::{self, File};
use std::io::Read;

use rstest::rstest;
use rustix::pty::{self, OpenptFlags};
use serde_json::json;

use crate::{Folder, MIB, SNAPSHOT, folder};

#[rstest]
fn a_snapshot_gives_its_peak_and_its_holders(folder: Folder) {
    let report = folder.json("--json replay torch.pickle --holders 1");
    assert_eq!((&report["trace"], &report["peak_live"]), (&json!("torch"), &json!(57_700)));
    let holder = json!({ "site": "attend at /job/model.py:12", "buffers": 2, "bytes": 53_000 });
    assert_eq!(report["holders"], json!([holder]));

    let text = folder.run("replay torch.pickle").out;
    assert!(text.contains("51.8 KiB in 2     attend at /job/model.py:12"), "{text}");
    assert!(text.contains("older than the history may have no site"), "{text}");
    assert!(text.contains("this is device 1; --device can choose from [0]"), "{text}");
    assert_eq!(folder.json("replay torch.pickle --device 0 --json")["peak_live"], 64);
}

#[rstest]
fn the_smallest_cap_fits_and_one_granule_less_does_not(folder: Folder) {
    // Small blocks that stay among large ones that go need more than their live peak.
    let row = |n: u64| {
        let large = 3 * MIB + n * 700_000;
        format!("alloc,0,{large},0\nalloc,{},{},0\nfree,0,,0\n", n + 1, MIB + 1)
    };
    let rows = String::from_iter((0..40).map(row));
    folder.write("gaps.csv", format!("action,id,bytes,stream\n{rows}"));
    let report = folder.json("replay gaps.csv --find-cap --json");
    let cap = report["smallest_cap"].as_u64().unwrap();
    assert!(cap >= report["peak_live"].as_u64().unwrap(), "{report}");
    assert_eq!(folder.run(&format!("replay gaps.csv --cap {cap}")).code, 0);

    let tight = folder.run(&format!("replay gaps.csv --find-cap --cap {}", cap - 2 * MIB));
    assert_eq!(tight.code, 1);
    assert!(
        tight.err.contains(&format!("smallest cap that fits is {}MiB", cap / MIB)),
        "{tight:?}"
    );
}

#[rstest]
#[case::empty("", 2 * MIB)]
#[case::larger_than_the_device("alloc,0,214748364800,0\n", 200 << 30)]
fn any_size_of_trace_has_a_smallest_cap(folder: Folder, #[case] rows: &str, #[case] cap: u64) {
    folder.write("edge.csv", format!("action,id,bytes,stream\n{rows}"));
    let report = folder.json("replay edge.csv --find-cap --passes 1 --json --chart edge.svg");
    assert_eq!(report["smallest_cap"], cap);
}

#[rstest]
#[case("replay job.csv --cap 64MiB", 1, "job.csv: out of memory")]
#[case("replay vast.csv --find-cap", 1, "under any cap")]
#[case("replay job.csv absent.csv --cap 64MiB", 2, "absent.csv")]
#[case("replay image.png", 2, "PyTorch memory snapshot")]
#[case("replay torch.pickle --max-input 100", 2, "limit of 100 bytes; --max-input raises it")]
#[case("replay torch.pickle --device 7", 2, "no device 7")]
#[case("replay job.csv --cap 1KiB", 2, "at least 2097152 bytes")]
#[case("replay job.csv --allocator arena,pool", 2, "needs --on gpu")]
#[case("replay job.csv --chart out.png", 2, ".svg or .html")]
#[case("replay job.csv job.csv --chart out.svg", 2, "one trace")]
#[case("replay job.csv --chart gone/out.svg", 2, "cannot write")]
#[case("replay job.csv --chart a.svg --snapshot a.svg", 2, "the same file")]
#[case("replay --snapshot torch.pickle job.csv", 2, "would overwrite")]
fn a_failure_names_its_cause_and_loses_nothing(
    folder: Folder,
    #[case] arguments: &str,
    #[case] code: i32,
    #[case] cause: &str,
) {
    folder.write("image.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR");
    folder.write("vast.csv", format!("action,id,bytes,stream\nalloc,0,{},0\n", 1u64 << 62));
    let ran = folder.run(arguments);
    assert!(ran.code == code && ran.err.contains(cause), "{ran:?}");
    assert_eq!(fs::read(folder.0.path().join("torch.pickle")).unwrap(), SNAPSHOT);
}

#[rstest]
#[case::requests("ContextTokens,GeneratedTokens\n1,2\n")]
#[case::a_bad_row("action,id,bytes,stream\nalloc,0,8,0\nallo\n")]
#[case::cut_in_its_first_row("action,id,bytes,stream\nallo")]
fn a_trace_that_cannot_be_replayed_is_not_overwritten(folder: Folder, #[case] text: &str) {
    folder.write("first.csv", text);
    let ran = folder.run("replay --snapshot first.csv job.csv");
    assert!(ran.code == 2 && ran.err.contains("would overwrite"), "{ran:?}");
    assert_eq!(folder.read("first.csv"), text);
}

#[rstest]
fn a_replays_own_snapshot_reads_back_and_may_be_replaced(folder: Folder) {
    for _ in 0..2 {
        folder.json("replay job.csv --snapshot again.pickle --json");
    }
    assert_eq!(folder.json("replay again.pickle --json")["peak_live"], 70 * MIB);
    assert_eq!(folder.run("replay again.pickle --snapshot ./again.pickle").code, 2);
}

#[rstest]
fn progress_shows_on_a_terminal_only(folder: Folder) {
    assert_eq!(folder.run("replay job.csv --find-cap").err, "");

    let terminal = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    pty::unlockpt(&terminal).unwrap();
    let screen = pty::ioctl_tiocgptpeer(&terminal, OpenptFlags::RDWR | OpenptFlags::CLOEXEC);
    let mut command = folder.command("replay job.csv --find-cap");
    command.env("TERM", "xterm").env_remove("NO_COLOR").stderr(screen.unwrap());
    let mut child = command.stdout(std::process::Stdio::null()).spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // A terminal ends with an error.
    _ = File::from(terminal).read_to_end(&mut shown);
    assert!(child.wait().unwrap().success());
    let shown = String::from_utf8_lossy(&shown);
    assert!(shown.contains("job: replaying"), "{shown:?}");
}
