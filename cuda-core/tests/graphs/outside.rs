//! What crosses the edge of a capture: values, errors, direct uses and timed events.

use std::time::Duration;

use cuda_core::{Buffer, Error, ErrorKind, Event, Graph, Result};
use cuda_test_utils::{Rig, rig};
use rstest::rstest;

use crate::{LEN, set_up};

#[derive(Debug, PartialEq)]
enum Failure {
    Own,
    Library(ErrorKind),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error.kind())
    }
}

#[rstest]
fn a_closure_gives_back_its_own_value_or_error(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let (options, mut buffer) = (Graph::builder(stream.device()), stream.zeros::<u32>(LEN)?);
    let own = options.clone().capture_with(|capture| -> Result<(), _> {
        capture.fill(&mut buffer, 1)?;
        Err(Failure::Own)
    });
    assert_eq!(own.unwrap_err(), Failure::Own);
    assert_eq!(stream.download(&buffer)?, [0; LEN], "the failed capture has let go of it");

    let library = options.clone().capture_with(|it| it.download(&buffer).map_err(Failure::from));
    assert_eq!(library.unwrap_err(), Failure::Library(ErrorKind::Capture));
    let (mut graph, word) = options.capture_with(|it| it.fill(&mut buffer, 2).map(|()| "done"))?;
    graph.replay(&stream)?;
    assert_eq!((word, stream.download(&buffer)?), ("done", vec![2; LEN]));
    Ok(())
}

#[rstest]
fn what_an_open_capture_has_written_cannot_be_used_directly(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let other = stream.fork()?;
    let (mut input, mut output) = (stream.upload(&[3u32; LEN])?, stream.zeros::<u32>(LEN)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        // Read first, so that the write is a change to what the capture holds.
        capture.copy(&output, &mut capture.alloc(LEN)?)?;
        capture.outside_capture(|_| stream.fill(&mut output, 1))?;
        capture.copy(&input, &mut output)?;
        let refusals = capture.outside_capture(|_| {
            [
                stream.fill(&mut output, 1),
                kernels.add_constant(&stream, &mut output, 1),
                stream.download(&output).map(drop),
                other.download(&output).map(drop),
                other.acquire(&output).map(drop),
                stream.upload_many([(&[0; LEN][..], &mut output)]),
            ]
        });
        for error in refusals.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Capture);
            assert!(error.to_string().contains("open capture has written"), "{error}");
        }
        capture.outside_capture(|_| stream.fill(&mut input, 4))
    })?;
    assert_eq!(other.download(&output)?, [1; LEN]);
    graph.replay(&stream)?;
    assert_eq!(other.download(&output)?, [4; LEN]);
    Ok(())
}

#[rstest]
fn each_replay_records_the_timed_events_of_its_capture(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (device, mut words) = (stream.device(), stream.zeros::<u32>(LEN)?);
    let (mut start, mut end) = (Event::timed(device)?, Event::timed(device)?);
    kernels.spin(&stream, Duration::ZERO)?;
    let mut graph = Graph::capture(device, |capture| {
        let branch = capture.fork()?;
        start.record(capture)?;
        kernels.spin(capture, Duration::from_millis(1))?;
        end.record(capture)?;
        assert_eq!(end.synchronize().unwrap_err().kind(), ErrorKind::Capture);
        branch.wait_event(&end)?;
        kernels.add_constant(&branch, &mut words, 1)
    })?;
    graph.replay(&stream)?;
    let taken = end.elapsed_since(&start)?;
    assert!(taken > Duration::ZERO || rig.machine().is_some());
    stream.synchronize()?;

    let latch = cuda_test_utils::Latch::hold(&stream);
    graph.replay(&stream)?;
    assert!(!end.is_finished()?);
    latch.assert_blocks(|| end.elapsed_since(&start))?;
    drop((start, end));
    graph.replay(&stream)?;
    assert_eq!(stream.download(&words)?, [3; LEN]);
    Ok(())
}

#[rstest]
fn what_a_capture_writes_or_allocates_is_not_frozen(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let mut written = stream.zeros::<u32>(LEN)?;
    let (mut graph, both) = Graph::builder(stream.device()).capture_with(|capture| {
        capture.fill(&mut written, 1)?;
        let refuse = |it: Buffer<u32>| *it.freeze().unwrap_err().value;
        capture.upload(&[1; LEN]).map(|temporary| [written, temporary].map(refuse))
    })?;
    graph.replay(&stream)?;
    drop(graph);
    for buffer in both {
        assert_eq!(stream.download(&buffer.freeze()?)?, [1; LEN]);
    }
    Ok(())
}
