//! Host work that panics, and who hears of it.

use std::sync::mpsc;

use cuda_core::{Buffer, ErrorKind, Graph, MIB, PinnedCache, Result, Stream};
use cuda_test_utils::{Fixture, Latch, block_on, stream};
use rstest::rstest;

use crate::{LEN, assert_refused};

fn pinned(stream: &Stream) -> Result<Buffer<u32>> {
    stream.zeros_in(&PinnedCache::new(stream.device(), 4 * MIB), LEN)
}

fn write_half(words: &mut [u32]) {
    words[..LEN / 2].fill(7);
    std::panic::resume_unwind(Box::new("out of ideas"));
}

fn until_idle(stream: &Stream) -> Result<()> {
    while !stream.is_idle()? {}
    Ok(())
}

type Wait = fn(&Stream, &mut Buffer<u32>) -> Result<()>;

#[rstest]
#[case::stream(|stream: &Stream, _: &mut _| stream.synchronize())]
#[case::query(|stream: &Stream, _: &mut _| until_idle(stream))]
#[case::event(|stream: &Stream, _: &mut _| stream.record_event()?.synchronize())]
#[case::future(|stream: &Stream, _: &mut _| block_on(stream.completion()?))]
#[case::device(|stream: &Stream, _: &mut _| stream.device().synchronize())]
#[case::download(|stream: &Stream, words: &mut Buffer<u32>| stream.download(&*words).map(drop))]
#[case::elsewhere(|stream: &Stream, words: &mut Buffer<u32>| stream.device().new_stream()?.download(&*words).map(drop))]
#[case::host_slice(|_: &Stream, words: &mut Buffer<u32>| words.with_host_slice(|_| ()))]
fn the_next_wait_or_read_fails_once(
    stream: Fixture<Stream>,
    #[case] wait: Wait,
    #[values(false, true)] is_replayed: bool,
) -> Result<()> {
    let mut words = pinned(&stream)?;
    let mut graph = Graph::capture(stream.device(), |it| it.run_on_host(&mut words, write_half))?;
    if is_replayed {
        graph.replay(&stream)?
    } else {
        stream.run_on_host(&mut words, write_half)?
    }
    assert_refused(wait(&stream, &mut words), ErrorKind::Aborted, "out of ideas");
    wait(&stream, &mut words)
}

#[rstest]
fn it_follows_the_data_to_other_streams_and_no_further(
    stream: Fixture<Stream>,
    #[values(false, true)] has_run: bool,
) -> Result<()> {
    let device = stream.device();
    let [copier, reader, bystander] = [(); 3].map(|()| device.new_stream().unwrap());
    let (mut words, mut copy) = (pinned(&stream)?, copier.zeros::<u32>(LEN)?);
    let unrelated = bystander.zeros::<u32>(LEN)?;
    let latch = Latch::hold(&stream);
    stream.run_on_host(&mut words, write_half)?;
    if has_run {
        latch.release();
        // Another thread's wait for the device must not use up this request's error.
        assert_refused(device.synchronize(), ErrorKind::Aborted, "panicked");
    }
    copier.copy(&words, &mut copy)?;
    latch.release();
    assert_eq!(bystander.download(&unrelated)?, [0; LEN]);
    assert_refused(reader.download(&copy), ErrorKind::Aborted, "panicked");

    // Nobody waits for the first two streams, and later requests work all the same.
    stream.run_on_host(&mut words, |words| words.fill(3))?;
    copier.copy(&words, &mut copy)?;
    assert_eq!(reader.download(&copy)?, [3; LEN]);
    assert_refused(stream.synchronize(), ErrorKind::Aborted, "panicked");
    Ok(())
}

#[rstest]
fn it_passes_through_waits_for_streams_and_events(stream: Fixture<Stream>) -> Result<()> {
    let (mut words, earlier) = (pinned(&stream)?, stream.record_event()?);
    stream.run_on_host(&mut words, write_half)?;
    let (branch, waiter) = (stream.fork()?, stream.device().new_stream()?);
    waiter.wait_event(&stream.record_event()?)?;
    earlier.synchronize()?;
    assert_refused(branch.synchronize(), ErrorKind::Aborted, "panicked");
    assert_refused(waiter.synchronize(), ErrorKind::Aborted, "panicked");
    Ok(())
}

#[rstest]
fn a_callback_hears_of_it_and_leaves_it_for_the_next_wait(stream: Fixture<Stream>) -> Result<()> {
    let (mut words, (tell, told)) = (pinned(&stream)?, mpsc::channel());
    stream.run_on_host(&mut words, write_half)?;
    stream.add_callback(move |outcome| _ = tell.send(outcome))?;
    assert_refused(told.recv().unwrap(), ErrorKind::Aborted, "panicked");
    assert_refused(stream.synchronize(), ErrorKind::Aborted, "panicked");
    Ok(())
}

#[rstest]
fn only_the_replay_that_panicked_fails(stream: Fixture<Stream>) -> Result<()> {
    let (mut words, other, mut calls) = (pinned(&stream)?, stream.fork()?, 0);
    let second_panics = move |words: &mut [u32]| {
        calls += 1;
        if calls == 2 { write_half(words) } else { words.fill(calls) }
    };
    let mut graph =
        Graph::capture(stream.device(), |it| it.run_on_host(&mut words, second_panics))?;
    graph.replay(&stream)?;
    graph.replay(&other)?;
    stream.synchronize()?;
    assert_refused(other.synchronize(), ErrorKind::Aborted, "panicked");
    graph.replay(&stream)?;
    assert_eq!(stream.download(&words)?, [3; LEN]);
    Ok(())
}

#[rstest]
fn it_outlasts_the_graph(
    stream: Fixture<Stream>,
    #[values(false, true)] is_downloaded: bool,
) -> Result<()> {
    let (mut words, reader) = (pinned(&stream)?, stream.fork()?);
    reader.download(&words)?;
    let mut graph = Graph::capture(stream.device(), |it| it.run_on_host(&mut words, write_half))?;
    graph.replay(&stream)?;
    drop(graph);
    let read = if is_downloaded {
        reader.download(&words).map(drop)
    } else {
        words.host_slice().map(drop)
    };
    assert_refused(read, ErrorKind::Aborted, "out of ideas");
    Ok(())
}

#[rstest]
fn what_the_stream_wrote_earlier_is_still_good(stream: Fixture<Stream>) -> Result<()> {
    let (mut words, reader) = (pinned(&stream)?, stream.fork()?);
    let earlier = stream.zeros::<u32>(LEN)?;
    stream.run_on_host(&mut words, write_half)?;
    assert_eq!(reader.download(&earlier)?, [0; LEN]);
    assert_refused(reader.download(&words), ErrorKind::Aborted, "out of ideas");
    Ok(())
}

#[rstest]
fn an_events_future_fails_even_after_a_report(stream: Fixture<Stream>) -> Result<()> {
    stream.run_on_host(&mut pinned(&stream)?, write_half)?;
    let event = stream.record_event()?;
    assert_refused(event.synchronize(), ErrorKind::Aborted, "out of ideas");
    assert_refused(block_on(event.completion()?), ErrorKind::Aborted, "out of ideas");
    Ok(())
}

#[rstest]
fn it_passes_through_a_flag_whose_wait_was_queued_first(stream: Fixture<Stream>) -> Result<()> {
    let (mut words, waiter) = (pinned(&stream)?, stream.fork()?);
    let flag = cuda_core::Flag::new(stream.device())?;
    waiter.wait_until(&flag, 1)?;
    stream.run_on_host(&mut words, write_half)?;
    stream.signal(&flag, 1)?;
    assert_refused(waiter.synchronize(), ErrorKind::Aborted, "out of ideas");
    Ok(())
}
