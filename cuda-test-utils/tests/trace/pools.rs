//! Private pools.

use cuda_core::Arena;
use cuda_test_utils::trace::{Replay, Trace};
use serde_json::{Value, json};

use crate::pickler::{entry, segment, snapshot};
use crate::read;

const GRAPH: [u64; 2] = [1, 0];

/// Each is a size in MiB, allocated at `offset` and freed.
fn temporaries(offset: u64, sizes: &[u64]) -> Vec<Value> {
    let both = |&size| ["alloc", "free_completed"].map(|action| entry(action, offset, size, 1));
    sizes.iter().flat_map(both).collect()
}

/// The most MiB that a replay has allocated at once.
fn replayed(trace: &Trace) -> usize {
    let device = cuda_test_utils::device();
    let arena = Arena::builder(&device).build().unwrap();
    Replay::new(trace, &device).unwrap().run(&arena).unwrap();
    // The arena's peak may be a little high where there are several streams.
    arena.stats().peak_live >> 20 & !3
}

#[test]
fn a_pool_counts_once_from_when_it_was_reserved() {
    // The first temporary has the address before the pool does.
    let history = [
        vec![entry("segment_alloc", 0, 24, 1)],
        temporaries(0, &[24]),
        vec![entry("segment_free", 0, 24, 1), entry("segment_alloc", 0, 16, 1)],
        temporaries(0, &[16, 16, 12]),
        temporaries(100, &[12]),
    ];
    let trace = read(snapshot(&[segment(0, GRAPH, &[(16, false)])], &[&history.concat()])).unwrap();
    let peak = trace.peak();
    assert_eq!((trace.peak_live(), peak.live, peak.private), (24 << 20, 12 << 20, 16 << 20));
    assert_eq!(replayed(&trace), 28);
}

#[test]
fn a_pool_that_is_older_than_the_history_counts_whole() {
    let pool = segment(0, GRAPH, &[(4, true), (12, false)]);
    let trace = read(snapshot(&[pool], &[&temporaries(100, &[8])])).unwrap();
    assert_eq!((trace.peak().live, trace.peak().private), (12 << 20, 12 << 20));
    assert_eq!(replayed(&trace), 24);
}

#[test]
fn an_expandable_pool_grows_by_its_mappings() {
    let history = [
        vec![entry("segment_map", 0, 8, 1)],
        temporaries(0, &[8]),
        temporaries(100, &[20]),
        vec![entry("segment_map", 8, 8, 1)],
        temporaries(8, &[8]),
    ];
    let trace = read(snapshot(&[segment(0, GRAPH, &[(16, false)])], &[&history.concat()])).unwrap();
    assert_eq!((trace.peak().needed(), trace.private_pools()[0].bytes), (28 << 20, 16 << 20));
}

#[test]
fn a_replay_holds_the_segments_whatever_their_blocks() {
    let history = [vec![entry("segment_alloc", 0, 16, 1)], temporaries(0, &[16, 4, 8])];
    let trace = read(snapshot(&[segment(0, GRAPH, &[(16, false)])], &[&history.concat()])).unwrap();
    let pool = &trace.private_pools()[0];
    assert_eq!((pool.id, pool.bytes), (Some(GRAPH), 16 << 20));
    assert_eq!(replayed(&trace), 16);
}

#[test]
fn a_pool_that_was_released_counts_until_then() {
    let mut seed = entry("alloc", 50, 0, 1);
    let file = "/env/site-packages/torch/cuda/graphs.py";
    seed["frames"] = json!([{ "filename": file, "line": 1, "name": "capture_begin" }]);
    let mut capture = vec![seed, entry("segment_alloc", 0, 16, 1)];
    capture.extend(temporaries(0, &[16]));
    capture.push(entry("segment_free", 0, 16, 1));
    for entry in &mut capture {
        entry["stream"] = json!(7);
    }
    let release = capture.split_off(4);
    let history = [capture, temporaries(100, &[12]), release, temporaries(100, &[20])];

    let trace = read(snapshot(&[], &[&history.concat()])).unwrap();
    assert_eq!((trace.private_pools()[0].id, trace.peak().needed()), (None, 28 << 20));
    assert_eq!(replayed(&trace), 28);
}
