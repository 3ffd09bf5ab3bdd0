//! Host slices of a buffer that a graph reads.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cuda_core::{ErrorKind, Graph, KIB, PlainPinned, Result, Stream};
use cuda_test_utils::{Fixture, stream};
use rstest::rstest;

#[rstest]
fn a_mutable_slice_is_refused_until_the_graph_is_gone(stream: Fixture<Stream>) -> Result<()> {
    let (mut input, mut output) =
        (stream.zeros_in::<u32>(&PlainPinned::new(), 4)?, stream.zeros(4)?);
    let graph = Graph::capture(stream.device(), |it| it.copy(&input, &mut output))?;
    let error = input.host_slice_mut().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InUse);
    assert!(error.to_string().contains("with_host_slice"), "{error}");
    assert_eq!(input.host_slice()?, [0; 4]);
    drop(graph);
    input.host_slice_mut().map(|words| words.fill(1))
}

#[rstest]
fn a_replay_never_reads_half_of_what_another_thread_writes(stream: Fixture<Stream>) -> Result<()> {
    let mut input = stream.zeros_in::<u32>(&PlainPinned::new(), 16 * KIB)?;
    let (mut output, is_over) = (stream.zeros(16 * KIB)?, AtomicBool::new(false));
    let mut graph = Graph::capture(stream.device(), |it| it.copy(&input, &mut output))?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for turn in (1..=2000).take_while(|_| !is_over.load(SeqCst)) {
                _ = input.host_slice_mut().map(|words| words.fill(turn));
                input.with_host_slice(|words| words.fill(turn)).unwrap();
                std::thread::yield_now();
            }
        });
        let mut replays = 0;
        while replays < 50 {
            match graph.replay(&stream) {
                Err(error) if error.kind() == ErrorKind::InUse => continue,
                outcome => outcome?,
            }
            let seen = stream.download(&output)?;
            assert!(seen.iter().all(|&word| word == seen[0]));
            replays += 1;
        }
        is_over.store(true, SeqCst);
        Ok(())
    })
}
