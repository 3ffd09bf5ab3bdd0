use std::num::NonZeroUsize;

use cuda_core::record::{Recorder, with_tag};
use cuda_test_utils::trace::{Op, ReadErrorKind, Reader};
use fastrand::Rng;
use rstest::rstest;
use serde_json::{Value, json};

use crate::pickler::{self, MIB, entry, frames, segment, snapshot};
use crate::{gzip, read};

// Written by pickles/write.py.
const PROTOCOL_2: &[u8] = include_bytes!("pickles/protocol-2.pickle");
const PROTOCOL_4: &[u8] = include_bytes!("pickles/protocol-4.pickle");
const SEGMENTS: &[u8] = include_bytes!("pickles/segments.pickle");

#[rstest]
fn blocks_older_than_the_history_come_first(
    #[values(PROTOCOL_2.to_vec(), PROTOCOL_4.to_vec(), gzip(PROTOCOL_4))] input: Vec<u8>,
) {
    let trace = read(input).unwrap();
    let expected = [
        Op::Alloc { slot: 0, stream: 0, bytes: 700 },
        Op::Alloc { slot: 1, stream: 0, bytes: 4000 },
        Op::Alloc { slot: 2, stream: 0, bytes: 3000 },
        Op::Alloc { slot: 3, stream: 1, bytes: 50_000 },
        Op::Free { slot: 0, stream: 0 },
        Op::Free { slot: 3, stream: 1 },
        Op::Alloc { slot: 3, stream: 0, bytes: 20 },
    ];
    assert_eq!(trace.ops(), expected);
    assert_eq!((trace.peak_live(), trace.failed_allocations()), (57_700, 1));
}

#[test]
fn a_holder_is_the_innermost_line_of_the_users_own() {
    let holders = read(PROTOCOL_4).unwrap().holders_at_peak();
    let found = Vec::from_iter(holders.iter().map(|it| (it.site.as_deref(), it.bytes)));
    let (model, load) = (Some("attend at /job/model.py:12"), Some("load at /job/main.py:3"));
    assert_eq!(found, [(model, 53_000), (load, 4000), (None, 700)]);
}

#[test]
fn the_busiest_device_is_read_unless_another_is_chosen() {
    let busiest = read(PROTOCOL_4).unwrap();
    assert_eq!((busiest.device(), busiest.other_devices()), (Some(1), &[0][..]));
    assert_eq!(Reader::new().device(0).trace(PROTOCOL_4).unwrap().peak_live(), 64);
    let absent = Reader::new().device(2).trace(PROTOCOL_4).unwrap_err();
    assert_eq!(absent.to_string(), "it has no device 2, only {0, 1}");
}

#[test]
fn a_list_of_segments_reads_as_its_active_blocks() {
    let trace = read(SEGMENTS).unwrap();
    assert_eq!((trace.ops().len(), trace.peak_live()), (3, 7020));
}

#[rstest]
fn our_own_snapshot_reads_even_without_its_start(#[values(0, 2, 100)] kept: usize) {
    let stream = cuda_test_utils::stream();
    let recorder = Recorder::builder(stream.device()).max_entries(kept).start().unwrap();
    let _weights = with_tag("weights", || stream.alloc::<u8>(5000)).unwrap();
    drop(stream.alloc::<u8>(300).unwrap());
    let mut file = Vec::new();
    recorder.history().unwrap().write_pytorch_snapshot(&mut file).unwrap();

    let trace = read(file).unwrap();
    assert_eq!(trace.peak_live(), if kept == 0 { 5000 } else { 5300 });
    assert!(kept == 0 || trace.peak().cached.is_none(), "its segments are no cache");
    let site = trace.holders_at_peak().remove(0).site.unwrap();
    assert!(site.starts_with("weights at ") && site.contains("snapshots.rs:"), "{site}");
}

fn pickle(parts: &[&[u8]]) -> Vec<u8> {
    [b"\x80\x02", &parts.concat()[..], b"."].concat()
}

#[rstest]
#[case(
    "torch::autograd::generated::MulBackward0::apply(std::vector<at::Tensor>&&)",
    "MulBackward0"
)]
#[case("void torch::autograd::AccumulateGrad::accumulateGrad<F>(at::Tensor&)", "AccumulateGrad")]
fn the_backward_pass_is_named_by_its_node(#[case] function: &str, #[case] node: &str) {
    let frames = [("malloc", 9), (function, 0), ("torch::autograd::Engine::thread_main()", 0)]
        .map(|(name, line)| json!({ "filename": "??", "line": line, "name": name }));
    assert_eq!(site_of(json!(frames)), Some(format!("{node} in the backward pass")));
}

fn site_of(frames: Value) -> Option<String> {
    let mut alloc = entry("alloc", 0, 1, 1);
    alloc["frames"] = frames;
    read(snapshot(&[], &[&[alloc]])).unwrap().holders_at_peak().remove(0).site
}

#[rstest]
fn a_frame_with_no_line_is_still_a_site(#[values(json!(u64::MAX), json!(-1))] line: Value) {
    let frames = json!([{ "filename": "job.py", "line": line, "name": "run" }]);
    assert_eq!(site_of(frames).as_deref(), Some("run at job.py"));
}

#[test]
fn the_standard_library_is_not_the_users_code() {
    let copy = json!({ "filename": "/usr/lib/python3.12/copy.py", "line": 1, "name": "deepcopy" });
    assert_eq!(site_of(json!([copy, frames(7)[0]])).as_deref(), Some("run at job.py:7"));
}

#[rstest]
fn pytorch_2_0_has_the_frames_under_a_blocks_history(#[values(false, true)] has_entry: bool) {
    let mut held = segment(0, [0, 0], &[(4, true)]);
    held["blocks"][0]["history"] = json!([{ "real_size": 3 * MIB, "frames": frames(7) }]);
    let mut alloc = entry("alloc", 0, 3, 0);
    alloc.as_object_mut().unwrap().remove("frames");
    let history = Vec::from_iter(has_entry.then_some(alloc));

    let trace = read(snapshot(&[held], &[&history])).unwrap();
    let holder = trace.holders_at_peak().remove(0);
    assert_eq!((holder.site.as_deref(), holder.bytes), (Some("run at job.py:7"), 3 << 20));
    assert_eq!(trace.ops().len(), 1);
}

#[test]
fn the_cache_is_what_the_segments_hold_beside_the_buffers() {
    let history = [
        entry("segment_alloc", 100, 20, 1),
        entry("alloc", 100, 12, 1),
        entry("free_completed", 100, 12, 1),
        entry("segment_free", 100, 20, 1),
    ];
    let older = segment(0, [0, 0], &[(3, true), (4, true), (1, false)]);
    let trace = read(snapshot(&[older], &[&history])).unwrap();
    let moments = trace.timeline(NonZeroUsize::MIN, 0, 0);
    let cached = Vec::from_iter(moments.iter().map(|it| it.cached.map(|bytes| bytes >> 20)));
    assert_eq!(cached, [None, Some(1), Some(9), Some(21)]);
    assert_eq!(trace.recorded_peak_reserved(), Some(28 << 20));
}

/// One history of `count` entries, for each of `count` devices.
fn shared_history(count: usize) -> Vec<u8> {
    let [mut first, mut key, mut empty] = [const { Vec::new() }; 3];
    pickler::write(&entry("segment_alloc", 0, 2, 1), &mut first);
    pickler::write(&json!("device_traces"), &mut key);
    pickler::write(&json!({ "segments": [] }), &mut empty);
    let (entries, devices) = (b"h\x01".repeat(count), b"h\0".repeat(count));
    pickle(&[&empty, &key, b"](]q\0(", &first, b"q\x01", &entries, b"e", &devices, b"es"])
}

/// Each pair holds the one before it twice.
fn doubling(times: u8) -> Vec<u8> {
    let pairs = (0..times).flat_map(|n| [b'h', n, 0x86, b'q', n + 1]);
    pickle(&[b"K\0q\0", &Vec::from_iter(pairs)])
}

#[rstest]
#[case::an_object(pickle(&[b"ccollections\nOrderedDict\n)R"]), ReadErrorKind::Snapshot, "nothing in it was run")]
#[case::another_dict(pickle(&[b"}"]), ReadErrorKind::Snapshot, "`segments`")]
#[case::a_number(pickle(&[b"K\x07"]), ReadErrorKind::Snapshot, "not a PyTorch memory snapshot")]
#[case::two_pickles([PROTOCOL_2; 2].concat(), ReadErrorKind::Snapshot, "follows its end")]
#[case::inside_itself(pickle(&[b"]q\0h\0a"]), ReadErrorKind::Snapshot, "not a PyTorch")]
#[case::deep_tuples(pickle(&[b"N", &[0x85; 100_000]]), ReadErrorKind::Snapshot, "not a PyTorch")]
#[case::open_marks(pickle(&[&[b'('; 100_000]]), ReadErrorKind::Snapshot, "a value is missing")]
#[case::shared_over_and_over(doubling(30), ReadErrorKind::Snapshot, "not a PyTorch")]
#[case::shared_history(shared_history(10_000), ReadErrorKind::TooLarge, "8 times its size")]
#[case::false_length(pickle(&[b"X\xff\xff\xff\xff"]), ReadErrorKind::Snapshot, "ends early")]
fn any_other_pickle_is_refused(
    #[case] input: Vec<u8>,
    #[case] kind: ReadErrorKind,
    #[case] cause: &str,
) {
    let error = read(input).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

#[test]
fn a_snapshot_that_is_cut_short_says_so() {
    for end in 2..PROTOCOL_4.len() {
        let error = read(&PROTOCOL_4[..end]).unwrap_err();
        assert_eq!(error.to_string(), "the pickle is damaged: it ends early", "cut at {end}");
    }
}

#[test]
fn a_damaged_snapshot_is_read_soundly_or_refused_in_one_line() {
    let mut accepted = 0;
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let mut input = rng.choice([PROTOCOL_2, PROTOCOL_4]).unwrap().to_vec();
        let place = rng.usize(..input.len());
        input[place] = if rng.bool() { rng.u8(..) } else { input[rng.usize(..input.len())] };
        match read(input) {
            Ok(trace) => {
                let held: usize = trace.holders_at_peak().iter().map(|it| it.bytes).sum();
                assert_eq!(held, trace.peak_live(), "seed {seed}");
                accepted += 1;
            }
            Err(error) => assert!(!error.to_string().contains(char::is_control), "seed {seed}"),
        }
    }
    assert!(accepted > 20, "only {accepted} inputs got as far as a trace");
}
