//! The memory that reading takes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use cuda_test_utils::trace::ReadErrorKind;
use rstest::rstest;

use crate::read;

thread_local! {
    /// The bytes that this thread holds, and the most that it has.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Measured;

#[global_allocator]
static HEAP: Measured = Measured;

fn count(change: isize) {
    let (now, peak) = HELD.get();
    HELD.set((now + change, peak.max(now + change)));
}

// SAFETY: the system's allocator does the work, and the count never allocates.
unsafe impl GlobalAlloc for Measured {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        count(bytes as isize - layout.size() as isize);
        // SAFETY: the caller's promise is the same.
        unsafe { System.realloc(memory, layout, bytes) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// A history as Python pickles one: keys and frames are shared, and each entry has a list of 30.
fn training(buffers: u32) -> Vec<u8> {
    const WORDS: [&str; 11] = [
        "action",
        "addr",
        "size",
        "frames",
        "alloc",
        "free_completed",
        "filename",
        "line",
        "name",
        "segments",
        "device_traces",
    ];
    let text = |text: &str| [&[0x8c, text.len() as u8], text.as_bytes()].concat();
    let word = |word| [b'h', WORDS.iter().position(|&known| known == word).unwrap() as u8];
    let mut pickle = b"\x80\x04}(N](".to_vec();
    for word in WORDS {
        pickle.extend([text(word), vec![0x94]].concat());
    }
    let (file, name) = (text("job.py"), text("run"));
    let frame: [&[u8]; 8] =
        [b"}\x94(", &word("filename"), &file, &word("line"), b"K\x07", &word("name"), &name, b"ue"];
    pickle.extend(frame.concat());
    pickle.extend([&word("segments")[..], b"]", &word("device_traces"), b"]]("].concat());
    let frames = [b'j', WORDS.len() as u8, 0, 0, 0].repeat(30);
    for buffer in 0..buffers {
        let address = [&b"J"[..], &(buffer % 1000 * 512).to_le_bytes()].concat();
        for action in ["alloc", "free_completed"] {
            let fields: [&[u8]; 7] = [
                b"}\x94(",
                &word("action"),
                &word(action),
                &word("addr"),
                &address,
                &word("size"),
                b"M\0\x02",
            ];
            pickle.extend(fields.concat());
            pickle.extend([&word("frames")[..], b"]\x94(", &frames, b"eu"].concat());
        }
    }
    pickle.extend(b"eau.");
    pickle
}

#[test]
fn a_snapshot_takes_under_three_times_its_size_at_any_size() {
    for buffers in [2_000, 20_000] {
        let file = training(buffers);
        HELD.set((0, 0));
        let trace = read(&file).unwrap();
        let (_, peak) = HELD.get();
        assert_eq!(trace.ops().len(), 2 * buffers as usize);
        assert_eq!(trace.holders_at_peak()[0].site.as_deref(), Some("run at job.py:7"));
        assert!(peak as usize <= 3 * file.len(), "{peak} bytes for a file of {}", file.len());
    }
}

fn text(text: &str) -> Vec<u8> {
    [&b"X"[..], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}

/// The strings are in the memo, in order.
fn with_history(strings: &[&str], entries: &[u8]) -> Vec<u8> {
    let memo = Vec::from_iter(strings.iter().flat_map(|it| [text(it), vec![0x94]].concat()));
    let (segments, traces) = (text("segments"), text("device_traces"));
    [&b"}(N("[..], &memo, b"t", &segments, b"]", &traces, b"]](", entries, b"eau"].concat()
}

fn one_entry_over_and_over() -> Vec<u8> {
    let entry = b"}\x94(h\0h\x01h\x02K\0h\x03K\x01u";
    let strings = ["action", "segment_alloc", "addr", "size"];
    with_history(&strings, &[&entry[..], &b"h\x04".repeat(1 << 18)].concat())
}

fn long_names_on_many_lines() -> Vec<u8> {
    let long = "x".repeat(512);
    let strings = ["action", "oom", "size", "frames", "filename", "name", "line", &long];
    let entry = |line: u16| {
        let start = b"}(h\0h\x01h\x02K\x01h\x03}(h\x04h\x07h\x05h\x07h\x06M";
        [&start[..], &line.to_le_bytes(), b"u\x85u"].concat()
    };
    with_history(&strings, &Vec::from_iter((1..1 << 14).flat_map(entry)))
}

#[rstest]
#[case::empty_lists(vec![b']'; 1 << 19])]
#[case::nested_tuples([&b"N"[..], &[0x85; 1 << 19]].concat())]
#[case::shared_entries(one_entry_over_and_over())]
#[case::long_names(long_names_on_many_lines())]
fn a_pickle_that_would_take_far_more_is_refused(#[case] body: Vec<u8>) {
    let file = [&b"\x80\x04"[..], &body, b"."].concat();
    HELD.set((0, 0));
    let error = read(&file).unwrap_err();
    let (_, peak) = HELD.get();
    assert_eq!(error.kind(), ReadErrorKind::TooLarge, "{error}");
    // A vector may have as much again that it has not touched.
    assert!(peak as usize <= 2 * (8 * file.len() + (1 << 20)), "{peak} for {}", file.len());
}
