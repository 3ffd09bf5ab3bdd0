//! Flags whose last handle goes while streams wait on them.

use cuda_core::{ErrorKind, Flag, Graph, Result, Stream};
use cuda_test_utils::{Fixture, Latch, stream};
use rstest::rstest;

#[track_caller]
fn assert_aborted(outcome: Result<()>) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Aborted, "{error}");
    assert!(error.to_string().contains("flag"), "{error}");
}

#[rstest]
fn each_waiting_stream_is_released_and_told_once(stream: Fixture<Stream>) -> Result<()> {
    let (flag, other, met) = (Flag::new(stream.device())?, stream.fork()?, stream.fork()?);
    let words = stream.zeros::<u32>(4)?;
    flag.store(u32::MAX);
    met.wait_until(&flag, u32::MAX)?;
    stream.wait_until(&flag, 1)?;
    other.wait_until(&flag, 7)?;
    let clone = flag.clone();
    drop(flag);
    assert!(!stream.is_idle()?);
    drop(clone);
    assert_aborted(stream.download(&words).map(drop));
    assert_aborted(other.synchronize());
    [&*stream, &other, &met].into_iter().try_for_each(Stream::synchronize)
}

#[rstest]
fn a_value_that_was_stored_is_no_error(stream: Fixture<Stream>) -> Result<()> {
    let (flag, latch) = (Flag::new(stream.device())?, Latch::hold(&stream));
    stream.wait_until(&flag, 1)?;
    stream.signal(&flag, 0)?;
    flag.store(1);
    drop(flag);
    latch.release();
    stream.synchronize()
}

#[rstest]
fn a_queued_signal_still_releases_the_wait_in_its_time(
    stream: Fixture<Stream>,
    #[values(false, true)] signals_first: bool,
) -> Result<()> {
    let (flag, producer) = (Flag::new(stream.device())?, stream.fork()?);
    let latch = Latch::hold(&producer);
    if signals_first {
        producer.signal(&flag, 1)?;
    }
    stream.wait_until(&flag, 1)?;
    if !signals_first {
        producer.signal(&flag, 1)?;
    }
    drop(flag);
    assert!(!stream.is_idle()?);
    latch.release();
    stream.synchronize()
}

#[rstest]
fn signals_behind_the_wait_neither_count_nor_block_it_again(
    stream: Fixture<Stream>,
    #[values(false, true)] is_captured: bool,
) -> Result<()> {
    let flag = Flag::new(stream.device())?;
    let handshakes = |stream: &Stream| {
        [1, 3, 5].into_iter().try_for_each(|turn| {
            stream.wait_until(&flag, turn)?;
            stream.signal(&flag, turn + 1)
        })
    };
    let mut graph = Graph::capture(stream.device(), handshakes)?;
    if is_captured {
        graph.replay(&stream)?
    } else {
        handshakes(&stream)?
    }
    drop(flag);
    assert_aborted(stream.synchronize());
    assert_aborted(graph.replay(&stream));
    stream.synchronize()
}

#[rstest]
fn a_signal_that_waits_on_the_same_flag_through_another_does_not_count(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (ping, pong, other) =
        (Flag::new(stream.device())?, Flag::new(stream.device())?, stream.fork()?);
    stream.wait_until(&ping, 1)?;
    stream.signal(&pong, 1)?;
    other.wait_until(&pong, 1)?;
    other.signal(&ping, 2)?;
    drop((pong, ping));
    assert_aborted(other.synchronize());
    assert_aborted(stream.synchronize());
    Ok(())
}

#[rstest]
fn a_graph_that_signals_counts_for_as_long_as_it_lives(
    stream: Fixture<Stream>,
    #[values(false, true)] replays: bool,
) -> Result<()> {
    let (flag, producer) = (Flag::new(stream.device())?, stream.fork()?);
    let mut child = Graph::capture(stream.device(), |it| it.signal(&flag, 1))?;
    let mut graph = Graph::capture(stream.device(), |it| it.embed(&mut child))?;
    graph.upload(&producer).and_then(|()| producer.synchronize())?;
    drop(child);
    stream.wait_until(&flag, 1)?;
    drop(flag);
    assert!(!stream.is_idle()?);
    if replays {
        graph.replay(&producer)?;
        return stream.synchronize();
    }
    drop(graph);
    assert_aborted(stream.synchronize());
    Ok(())
}

#[rstest]
fn a_replay_that_waits_on_a_flag_that_is_gone_does_not_hang(stream: Fixture<Stream>) -> Result<()> {
    let flag = Flag::new(stream.device())?;
    let mut graph = Graph::capture(stream.device(), move |it| it.wait_until(&flag, 1))?;
    graph.replay(&stream)?;
    assert_aborted(stream.synchronize());
    assert_aborted(graph.replay(&stream));
    Ok(())
}

#[rstest]
fn a_callback_may_drop_it(stream: Fixture<Stream>) -> Result<()> {
    let (flag, other) = (Flag::new(stream.device())?, stream.fork()?);
    let latch = Latch::hold(&other);
    let theirs = flag.clone();
    other.add_callback(move |_| drop(theirs))?;
    stream.wait_until(&flag, 1)?;
    drop(flag);
    latch.release();
    assert_aborted(stream.synchronize());
    other.synchronize()
}

#[rstest]
fn a_signal_that_has_run_does_not_count_for_a_wait_after_a_reset(
    stream: Fixture<Stream>,
    #[values(1, 2)] signals: u32,
) -> Result<()> {
    let flag = Flag::new(stream.device())?;
    (1..=signals).try_for_each(|value| stream.signal(&flag, value))?;
    while flag.load() < signals {
        std::thread::yield_now();
    }
    flag.store(0);
    stream.wait_until(&flag, 1)?;
    drop(flag);
    assert_aborted(stream.synchronize());
    Ok(())
}

/// As an early return drops them.
#[rstest]
fn a_graph_may_be_dropped_before_the_flag_that_holds_its_replay(
    stream: Fixture<Stream>,
) -> Result<()> {
    let flag = Flag::new(stream.device())?;
    let mut graph = Graph::capture(stream.device(), |it| it.wait_until(&flag, 1))?;
    graph.replay(&stream)?;
    drop(graph);
    drop(flag);
    assert_aborted(stream.synchronize());
    Ok(())
}
