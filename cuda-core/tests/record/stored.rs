//! Traces that released recorders wrote.

use cuda_test_utils::trace::{Op, Trace};

#[test]
fn a_version_1_trace_opens_whole() {
    let trace = Trace::from_reader(&include_bytes!("../stored/trace-1.csv")[..]).unwrap();
    let allocations = trace.ops().iter().filter_map(|op| match *op {
        Op::Alloc { stream, bytes, .. } => Some((stream, bytes)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(allocations), [(0, 3_000_000), (1, 2000), (0, 100)]);
    assert_eq!((trace.ops().len(), trace.never_freed(), trace.unmatched_frees()), (5, 1, 0));
    let sites = trace.holders_at_peak().into_iter().map(|holder| holder.site.unwrap());
    let expected = [
        "weights at cuda-core/examples/w.rs:8:45",
        "=a,\"é\"\nb at cuda-core/examples/w.rs:9:48",
        "cuda-core/examples/w.rs:10:19",
    ];
    assert_eq!(Vec::from_iter(sites), expected);
}
