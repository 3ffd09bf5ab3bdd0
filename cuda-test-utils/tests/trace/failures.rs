use cuda_test_utils::trace::FailureCause;
use rstest::rstest;

use crate::pickler::{entry, oom, segment, snapshot};
use crate::read;

/// The job has 100 MiB live and 60 cached, after emptying its cache of 500 more.
#[rstest]
#[case(200, 100, FailureCause::Full)]
#[case(150, 100, FailureCause::Fragmented)]
#[case(50, 5000, FailureCause::Fragmented)]
#[case(200, 5000, FailureCause::Limit)]
#[case::less_than_a_segment_to_spare(200, 201, FailureCause::Full)]
fn the_cause_follows_from_the_free_and_the_cached_memory(
    #[case] size: u64,
    #[case] device_free: u64,
    #[case] cause: FailureCause,
) {
    let history = [
        entry("alloc", 0, 100, 1),
        entry("segment_free", 1000, 500, 2),
        oom(size, device_free, 2),
        entry("free_completed", 0, 100, 3),
    ];
    let trace = read(snapshot(&[segment(0, [0, 0], &[(160, false)])], &[&history])).unwrap();
    let failure = trace.failure().unwrap();
    assert_eq!((failure.usage.live, failure.usage.cached), (100 << 20, Some(60 << 20)));
    assert_eq!((failure.cause, failure.later_allocations), (cause, 0));
}

#[rstest]
#[case(700, FailureCause::Fragmented)]
#[case(901, FailureCause::Full)]
fn a_log_is_judged_by_what_it_held_before(#[case] size: usize, #[case] cause: FailureCause) {
    let trace = read(format!(
        "Action,Pointer,Size,Stream\nallocate failure,0,5,0\nallocate,0xa,100,0\n\
         allocate,0xb,900,0\nfree,0xb,900,0\n\nallocate failure,0,{size},0\nallocate,0xb,1,0\n"
    ))
    .unwrap();
    let failure = trace.failure().unwrap();
    assert_eq!((failure.bytes, failure.line, failure.cause), (size, Some(7), cause));
    assert_eq!((failure.usage.live, failure.later_allocations), (100, 1));
}

#[test]
fn a_device_that_died_comes_before_one_that_went_on() {
    let went_on = [oom(9, 0, 1), entry("alloc", 0, 1, 1), entry("alloc", 1, 1, 1)];
    let trace = read(snapshot(&[], &[&went_on, &[oom(5, 0, 1)]])).unwrap();
    assert_eq!(trace.device(), Some(1));
    assert_eq!(trace.other_device_figures()[0].failed_bytes, Some(9 << 20));
}
