//! Histories that stop and start again.

use fastrand::Rng;
use rstest::rstest;
use serde_json::Value;

use crate::pickler::{entry, segment, snapshot};
use crate::read;

fn alloc(offset: u64, size: u64) -> Value {
    entry("alloc", offset, size, 1)
}

fn free(offset: u64, size: u64) -> Value {
    entry("free_completed", offset, size, 1)
}

#[rstest]
#[case::a_lost_free(&[alloc(0, 10), alloc(0, 30), free(0, 30)], 30)]
#[case::a_lost_free_under_another_block(&[alloc(5, 10), alloc(0, 30), free(0, 30)], 30)]
#[case::a_lost_allocation(&[alloc(0, 10), free(0, 10), alloc(50, 5), free(0, 30)], 35)]
#[case::both(&[alloc(0, 10), alloc(50, 25), free(50, 25), free(0, 30)], 35)]
#[case::not_older_than_the_history(&[alloc(0, 20), alloc(0, 9), free(0, 9), free(10, 15)], 24)]
fn what_a_stop_hid_is_made_up_for(#[case] history: &[Value], #[case] peak: usize) {
    let trace = read(snapshot(&[segment(0, [0, 0], &[(100, false)])], &[history])).unwrap();
    assert_eq!((trace.peak_live(), trace.has_gaps()), (peak << 20, true));
}

#[test]
fn a_block_that_came_after_the_history_is_counted() {
    let at_end = segment(0, [0, 0], &[(40, true)]);
    let trace = read(snapshot(&[at_end], &[&[alloc(0, 10), free(0, 10)]])).unwrap();
    assert_eq!((trace.peak_live(), trace.has_gaps()), (40 << 20, true));
}

/// Blocks start at multiples of 4 MiB, and take up to three such places.
#[test]
fn any_stretches_of_a_history_read_and_end_with_its_live_blocks() {
    const PLACES: usize = 12;
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let (mut blocks, mut history) = (Vec::<(u64, u64)>::new(), Vec::new());
        let (mut is_recording, mut has_stopped, mut peak) = (true, false, 0);
        for _ in 0..40 {
            is_recording ^= seed % 4 != 0 && rng.u8(..8) == 0;
            has_stopped |= !is_recording;
            let (start, size) = (4 * rng.u64(..PLACES as u64 - 2), 4 * rng.u64(1..=3));
            let overlaps = |&(at, bytes): &(u64, u64)| at < start + size && start < at + bytes;
            let step = match blocks.iter().position(overlaps) {
                Some(index) => {
                    let (at, bytes) = blocks.swap_remove(index);
                    free(at, bytes)
                }
                None => {
                    blocks.push((start, size));
                    alloc(start, size)
                }
            };
            history.extend(is_recording.then_some(step));
            peak = peak.max(blocks.iter().map(|block| block.1).sum::<u64>());
        }
        let mut segments = vec![segment(100, [0, 0], &[(2, false)])];
        segments.extend(blocks.iter().map(|&(at, size)| segment(at, [0, 0], &[(size, true)])));

        let trace = read(snapshot(&segments, &[&history])).unwrap();
        assert_eq!(trace.unmatched_frees(), 0, "seed {seed}");
        assert!(trace.never_freed() >= blocks.len(), "seed {seed}");
        assert!(trace.peak_live() <= PLACES * (4 << 20), "seed {seed}");
        if !has_stopped {
            assert_eq!((trace.peak_live() as u64, trace.has_gaps()), (peak << 20, false));
        }
    }
}
