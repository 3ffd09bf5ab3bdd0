use cuda_test_utils::trace::{ReadErrorKind, Reader, Trace};

use crate::{SAMPLE, gzip, read};

// The limits that docs/recording.md states.
const DEFAULT_MAX_BYTES: u64 = 8 << 30;
const MAX_STREAMS: usize = 4096;

#[test]
fn the_size_limit_is_exact() {
    let with_limit = |bytes: usize| Reader::new().max_bytes(bytes as u64).trace(SAMPLE.as_bytes());
    assert!(with_limit(SAMPLE.len()).is_ok());
    assert_eq!(with_limit(SAMPLE.len() - 1).unwrap_err().kind(), ReadErrorKind::TooLarge);
}

#[test]
fn endless_input_is_refused() {
    let error = Reader::new().max_bytes(4096).requests(std::io::repeat(b'\n')).unwrap_err();
    assert_eq!(error.kind(), ReadErrorKind::TooLarge);
}

#[test]
fn the_limit_holds_after_gzip_is_undone() {
    let bomb = gzip("\n".repeat(1 << 18));
    let error = Reader::new().max_bytes(1 << 16).trace(&bomb[..]).unwrap_err();
    assert_eq!(error.to_string(), "the gzip content is larger than the limit of 65536 bytes");
}

#[test]
fn a_huge_file_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(DEFAULT_MAX_BYTES + 1).unwrap();
    let error = Trace::from_path(file.path()).unwrap_err();
    assert!(error.to_string().contains("the file is larger than the limit"), "{error}");
    assert!(error.is_over_max_bytes());
}

#[test]
fn a_long_input_of_another_kind_is_refused_by_its_start() {
    let endless = || std::io::repeat(0);
    assert_eq!(Trace::from_reader(endless()).unwrap_err().kind(), ReadErrorKind::Header);
    assert_eq!(Reader::new().requests(endless()).unwrap_err().kind(), ReadErrorKind::Header);
}

#[test]
fn a_table_is_read_past_the_start_that_is_checked() {
    let note = "x".repeat(5 << 20);
    let trace = read(format!("action,id,bytes,stream,note\nalloc,0,8,0,{note}\nalloc,1,4,0\n"));
    assert_eq!(trace.unwrap().peak_live(), 12);
}

#[test]
fn a_snapshot_is_under_the_limit_and_the_checksum_too() {
    let whole = crate::pickler::snapshot(&[], &[]);
    let error = Reader::new().max_bytes(whole.len() as u64 - 1).trace(&whole[..]).unwrap_err();
    assert!(error.is_over_max_bytes(), "{error}");
    let zipped = gzip(whole);
    assert_eq!(read(&zipped[..zipped.len() - 1]).unwrap_err().kind(), ReadErrorKind::Io);
}

#[test]
fn truncated_gzip_is_an_error_wherever_it_ends() {
    let whole = gzip(SAMPLE);
    for end in 2..whole.len() {
        assert_eq!(read(&whole[..end]).unwrap_err().kind(), ReadErrorKind::Io, "cut at {end}");
    }
}

#[test]
fn too_many_streams_are_refused() {
    let rows: String = (0..=MAX_STREAMS).map(|n| format!("alloc,{n},1,{n}\n")).collect();
    let error = read(format!("action,id,bytes,stream\n{rows}")).unwrap_err();
    assert_eq!((error.kind(), error.line()), (ReadErrorKind::TooLarge, Some(MAX_STREAMS + 2)));
}

#[test]
fn the_source_of_an_unreadable_file_is_the_io_error() {
    let folder = tempfile::tempdir().unwrap();
    let error = Reader::new().trace_file(folder.path().join("absent.csv")).unwrap_err();
    let source = std::error::Error::source(&error).unwrap().downcast_ref::<std::io::Error>();
    assert_eq!(source.unwrap().kind(), std::io::ErrorKind::NotFound);
}
