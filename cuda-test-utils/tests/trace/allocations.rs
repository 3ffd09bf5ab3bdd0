use cuda_test_utils::trace::{Op, ReadErrorKind, Trace};
use rstest::rstest;

use crate::{SAMPLE, gzip, read};

#[test]
fn slots_and_streams_are_dense_and_slots_are_reused() {
    let trace = read(SAMPLE).unwrap();
    let expected = [
        Op::Alloc { slot: 0, stream: 0, bytes: 4096 },
        Op::Alloc { slot: 1, stream: 1, bytes: 1_500_000 },
        Op::Free { slot: 0, stream: 0 },
        Op::Alloc { slot: 0, stream: 0, bytes: 256 },
        Op::Free { slot: 1, stream: 1 },
    ];
    assert_eq!(trace.ops(), expected);
    assert_eq!((trace.slots(), trace.streams(), trace.never_freed()), (2, 2, 1));
    assert_eq!(trace.peak_live(), 1_504_096);
}

#[test]
fn a_real_training_run_reads_whole() {
    let trace = read(include_bytes!("../../../traces/resnet_train.csv.gz")).unwrap();
    assert_eq!((trace.ops().len(), trace.unmatched_frees()), (14_539, 0));
    assert_eq!(trace.peak_live(), 11_786_735_248);
}

#[test]
fn frees_with_no_allocation_are_counted() {
    let trace = read("action,id,bytes,stream\nfree,1,8,3\nalloc,2,8,0\nfree,2,,0\nfree,2,8,0\n");
    let trace = trace.unwrap();
    assert_eq!((trace.ops().len(), trace.unmatched_frees(), trace.streams()), (2, 2, 1));
}

#[test]
fn an_rmm_log_reads_in_row_order() {
    let trace = read(
        "Thread,Time,Action,Pointer,Size,Stream\n\
         7,10:00:00.9,allocate,0x7f0000000000,1024,(nil)\n\
         8,10:00:00.1,allocate,0x7f0000000400,64,0x55aa\n\
         7,10:00:01.0,allocate,(nil),0,0x0\n\
         7,10:00:01.0,allocate,(nil),0,0x0\n\
         7,10:00:01.1,allocate failure,(nil),99999999999,0x0\n\
         7,10:00:01.2,free,0x7F0000000000,1024,0x0\n\
         7,10:00:01.3,allocate,0x7f0000000000,10,55aa\n",
    )
    .unwrap();
    let expected = [
        Op::Alloc { slot: 0, stream: 0, bytes: 1024 },
        Op::Alloc { slot: 1, stream: 1, bytes: 64 },
        Op::Free { slot: 0, stream: 0 },
        Op::Alloc { slot: 0, stream: 1, bytes: 10 },
    ];
    assert_eq!(trace.ops(), expected);
    assert_eq!((trace.failed_allocations(), trace.unmatched_frees()), (1, 0));
}

#[rstest]
fn an_rmm_log_reads_in_each_spelling(
    #[values("free", "deallocate")] free: &str,
    #[values("(nil)", "0", "0x0", "0.0")] null: &str,
    #[values("Thread,Time,", "Time,")] start: &str,
) {
    let time = if start == "Time," { "10:00:00.9" } else { "140573312345856,1634567890.123456" };
    let trace = read(format!(
        "{start}Action,Pointer,Size,Stream\n{time},allocate,0x7f00,64,{null}\n\
         {time},allocate failure,{null},9,{null}\n{time},{free},0x7f00,64,{null}\n"
    ))
    .unwrap();
    assert_eq!((trace.ops().len(), trace.never_freed(), trace.failed_allocations()), (2, 0, 1));
}

#[test]
fn holders_are_those_of_the_peak_by_site_or_else_by_size() {
    let trace = read(
        "action,id,bytes,stream,location,tag\nalloc,0,900,0,a.rs:1,early\nfree,0,,0\n\
         alloc,1,300,0,a.rs:2,'=kv\nalloc,2,400,0,a.rs:2,'=kv\nalloc,3,100,0\nalloc,4,100,0\n\
         alloc,5,50,0,hook.rs:9,main at b.rs:7\nalloc,6,7,0\nfree,1,,0\nalloc,7,8,0,a.rs:3,\n",
    );
    let holders = trace.unwrap().holders_at_peak();
    let found = Vec::from_iter(holders.iter().map(|it| (it.site.as_deref(), it.buffers, it.bytes)));
    let (tagged, hooked) = (Some("=kv at a.rs:2"), Some("main at b.rs:7"));
    assert_eq!(found, [(tagged, 2, 700), (None, 2, 200), (hooked, 1, 50), (None, 1, 7)]);
}

#[rstest]
#[case::unknown_action("grow,1,8,0", "\"grow\"")]
#[case::negative("alloc,1,-8,0", "\"-8\"")]
#[case::fraction("alloc,1,1.5,0", "\"1.5\"")]
#[case::ambiguous_dot("alloc,1,1.000,0", "\"1.000\"")]
#[case::rounded_by_a_spreadsheet("alloc,1,1.54E+08,0", "plain digits")]
#[case::short("alloc,1,8", "`stream` is empty")]
#[case::unquoted_thousands("alloc,1,4,096,0", "5 cells")]
#[case::id_in_use("alloc,0,8,0", "allocated again")]
#[case::wrong_size("free,0,9,0", "freed as 9")]
#[case::overflow("alloc,1,18446744073709551615,0", "address space")]
#[case::open_quote("alloc,1,8,\"0", "never closed")]
fn a_bad_row_is_an_error_with_its_line(
    #[case] row: &str,
    #[case] cause: &str,
    #[values("\n", "\r\n", "\r")] ending: &str,
) {
    let lines = ["title", "action,id,bytes,stream", "alloc,0,8,0", "", "", row, "free,0,8,0"];
    let error = read(lines.join(ending)).unwrap_err();
    assert_eq!((error.kind(), error.line()), (ReadErrorKind::Row, Some(6)), "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}

#[rstest]
#[case::empty("", "is empty")]
#[case::no_header("alloc,0,8,0\n", "alloc,0,8,0")]
#[case::missing_column("action,id,stream\n", "action,id,bytes,stream")]
#[case::requests("ContextTokens,GeneratedTokens\n1,2\n", "is a request trace")]
#[case::mooncake(r#"{"input_length": 1, "output_length": 2}"#, "is a request trace")]
#[case::column_twice("action,id,bytes,stream,Bytes\n", "more than one column")]
fn a_bad_header_says_what_is_wanted(#[case] text: &str, #[case] cause: &str) {
    let error = read(text).unwrap_err();
    assert_eq!(error.kind(), ReadErrorKind::Header);
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn files_give_their_name_to_the_trace_and_to_errors() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.v2.CSV.gz");
    let missing = Trace::from_path(&path).unwrap_err();
    assert_eq!((missing.kind(), missing.path()), (ReadErrorKind::Io, Some(&*path)));
    assert!(missing.to_string().contains("run.v2.CSV.gz"), "{missing}");

    std::fs::write(&path, gzip(SAMPLE)).unwrap();
    assert_eq!(Trace::from_path(&path).unwrap().name(), "run.v2");
}

#[rstest]
#[case::rmm(
    "Thread,Time,Action,Pointer,Size,Stream\n1,0.5,allocate,0xa0,64,(nil)\n",
    "1,0.6,allocate failure,(nil),4096,(nil)"
)]
#[case::rmm_crlf("Action,Pointer,Size,Stream\r\nallocate,0xa0,64,0\r\n", "allocate,0xb0,4096,0x5")]
#[case::ours("action,id,bytes,stream\nalloc,0,64,0\n", "alloc,1,4096,0")]
fn a_log_cut_within_a_row_has_the_whole_rows(#[case] whole: &str, #[case] row: &str) {
    // A cut just after the `0` of a last cell leaves a whole row.
    for end in (1..row.len()).filter(|&end| !row[..end].ends_with("4096,0")) {
        let trace = read(format!("{whole}{}", &row[..end])).unwrap();
        let found = (trace.peak_live(), trace.failed_allocations(), trace.cut_line());
        assert_eq!(found, (64, 0, Some(3)), "{}", &row[..end]);
    }
    assert_eq!(read(format!("{whole}{row}")).unwrap().cut_line(), None);
}

#[rstest]
#[case::cut_in_a_quote("alloc,1,8,0,\"wei", Some(3))]
#[case::ended("alloc,1\n", None)]
#[case::whole_but_wrong("grow,1,8,0,kv", None)]
#[case::summary("Total,,72", None)]
fn only_a_last_row_that_stops_early_is_cut(#[case] row: &str, #[case] cut: Option<usize>) {
    let trace = read(format!("action,id,bytes,stream,tag\nalloc,0,64,0,kv\n{row}"));
    assert_eq!(trace.map(|it| it.cut_line()).map_err(|it| it.line()), cut.map(Some).ok_or(Some(3)));
}
