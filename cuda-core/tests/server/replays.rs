//! A replay borrows none of its buffers, so another thread may be using them. One of the two comes
//! wholly before the other.

use std::sync::mpsc;
use std::thread;

use cuda_core::{
    Buffer, ErrorKind, Graph, MIB, MemoryResource, PinnedCache, PlainPinned, Result, Stream,
};
use cuda_test_utils::Latch;
use rstest::rstest;

use crate::operations::Operation::{self, *};
use crate::overlap::for_each_overlap;
use crate::support::{LEN, Server, filled, sole_value};

const OLD: u32 = 1;
const WRITTEN: u32 = 2;
const REPLAYED: u32 = 3;

#[derive(Debug, Clone, Copy)]
enum ReplayOn {
    SameStream,
    OtherStream,
}

/// The streams for the direct use and for the replay.
fn streams(server: &Server, replay_on: ReplayOn) -> [Stream; 2] {
    let [direct, other] = server.streams();
    match replay_on {
        ReplayOn::SameStream => [direct.clone(), direct],
        ReplayOn::OtherStream => [direct, other],
    }
}

/// A graph that has run once, so that its next replay has nothing to order unless it is disturbed.
fn replayed_once(stream: &Stream, record: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
    let mut graph = Graph::capture(stream.device(), record)?;
    graph.replay(stream).map(|()| graph)
}

/// A graph that copies `buffer`, and where it copies to.
fn copier(stream: &Stream, buffer: &Buffer<u32>) -> Result<(Graph, Buffer<u32>)> {
    let mut copy = stream.alloc(buffer.len())?;
    Ok((replayed_once(stream, |inside| inside.copy(buffer, &mut copy))?, copy))
}

#[track_caller]
fn assert_either(words: &[u32], values: [u32; 2]) {
    let found = sole_value(words);
    assert!(values.contains(&found), "{found} is neither of {values:?}");
}

#[rstest]
fn a_replay_reads_all_of_an_overlapping_write_or_none_and_the_next_reads_all(
    #[values(Transfer, Transfer2d, Copy, Copy2d, Batch, Launch, Replay, Fill)] operation: Operation,
    #[values(ReplayOn::SameStream, ReplayOn::OtherStream)] replay_on: ReplayOn,
) -> Result<()> {
    let server = Server::start()?;
    let [direct, replays] = streams(&server, replay_on);
    for_each_overlap(&server, |overlap| {
        let mut buffer = filled(&server.device, &direct, operation.buffer_len(), OLD)?;
        let mut write = operation.writer((&direct, &server.kernels), &mut buffer, WRITTEN)?;
        let (mut graph, copy) = copier(&replays, &buffer)?;

        let (written, replayed) = overlap.run(|| write(&mut buffer), || graph.replay(&replays));

        written.and(replayed)?;
        assert_either(&replays.download(&copy)?, [OLD, WRITTEN]);
        graph.replay(&replays)?;
        assert_eq!(sole_value(&replays.download(&copy)?), WRITTEN);
        Ok(())
    })
}

#[rstest]
fn of_a_write_and_an_overlapping_replay_that_writes_one_wins_whole(
    #[values(Transfer, Transfer2d, Copy, Copy2d, Batch, Launch, Replay, Fill)] operation: Operation,
    #[values(ReplayOn::SameStream, ReplayOn::OtherStream)] replay_on: ReplayOn,
) -> Result<()> {
    let server = Server::start()?;
    let [direct, replays] = streams(&server, replay_on);
    for_each_overlap(&server, |overlap| {
        let mut buffer = filled(&server.device, &direct, operation.buffer_len(), OLD)?;
        let mut write = operation.writer((&direct, &server.kernels), &mut buffer, WRITTEN)?;
        let mut graph = replayed_once(&replays, |inside| inside.fill(&mut buffer, REPLAYED))?;

        let (written, replayed) = overlap.run(|| write(&mut buffer), || graph.replay(&replays));

        written.and(replayed)?;
        assert_either(&direct.download(&buffer)?, [WRITTEN, REPLAYED]);
        Ok(())
    })
}

#[rstest]
fn a_read_sees_all_of_an_overlapping_replay_or_none_and_the_next_sees_all(
    #[values(Transfer, Transfer2d, Copy, Copy2d, Batch, Launch, Replay)] operation: Operation,
    #[values(ReplayOn::SameStream, ReplayOn::OtherStream)] replay_on: ReplayOn,
) -> Result<()> {
    let server = Server::start()?;
    let [direct, replays] = streams(&server, replay_on);
    for_each_overlap(&server, |overlap| {
        let len = operation.buffer_len();
        let (mut source, mut buffer) =
            (filled(&server.device, &replays, len, OLD)?, direct.alloc(len)?);
        let mut graph = replayed_once(&replays, |inside| inside.copy(&source, &mut buffer))?;
        let mut read = operation.reader((&direct, &server.kernels), &buffer)?;
        replays.fill(&mut source, REPLAYED)?;

        let (seen, replayed) = overlap.run(|| read(&buffer), || graph.replay(&replays));

        replayed?;
        assert_either(&seen?, [OLD, REPLAYED]);
        assert_eq!(sole_value(&read(&buffer)?), REPLAYED);
        Ok(())
    })
}

#[test]
fn overlapping_replays_of_two_graphs_lose_no_update() -> Result<()> {
    let server = Server::start()?;
    let [left, right] = server.streams();
    for_each_overlap(&server, |overlap| {
        let mut total = left.zeros::<u32>(LEN)?;
        let mut adder = |stream, amount| {
            replayed_once(stream, |inside| server.kernels.add_constant(inside, &mut total, amount))
        };
        let (mut ones, mut tens) = (adder(&left, 1)?, adder(&right, 10)?);

        let (first, second) = overlap.run(|| ones.replay(&left), || tens.replay(&right));

        first.and(second)?;
        assert_eq!(sole_value(&left.download(&total)?), 22);
        Ok(())
    })
}

#[rstest]
fn a_replay_that_overlaps_with_host_slice_is_ordered_against_it_or_refused(
    #[values(false, true)] graph_writes: bool,
) -> Result<()> {
    let server = Server::start()?;
    let ([replays, bystander], cache) = (server.streams(), PinnedCache::new(&server.device, MIB));
    for_each_overlap(&server, |overlap| {
        let (mut pinned, mut copy) = (filled(&cache, &replays, LEN, OLD)?, replays.alloc(LEN)?);
        let mut graph = replayed_once(&replays, |inside| {
            inside.copy(&pinned, &mut copy)?;
            if graph_writes { inside.copy(&copy, &mut pinned) } else { Ok(()) }
        })?;
        let write_halves = |words: &mut [u32]| {
            words[..LEN / 2].fill(WRITTEN);
            // A driver call, at which the other thread gets its turn.
            bystander.is_idle().map(|_| words[LEN / 2..].fill(WRITTEN))
        };

        let (written, seen) = overlap.run(
            || pinned.with_host_slice(write_halves),
            || graph.replay(&replays).and_then(|()| replays.download(&copy)),
        );

        written??;
        match seen {
            Ok(seen) => assert_either(&seen, [OLD, WRITTEN]),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InUse, "{error}"),
        }
        assert_eq!(pinned.with_host_slice(|words| sole_value(words))?, WRITTEN);
        Ok(())
    })
}

#[test]
fn each_replay_reads_what_the_host_wrote_before_it() -> Result<()> {
    let server = Server::start()?;
    let streams = server.streams::<2>();
    let mut pinned = filled(&PlainPinned::new(), &streams[0], LEN, OLD)?;
    let (mut graph, copy) = copier(&streams[0], &pinned)?;
    for step in 0..8 {
        let stream = &streams[step as usize / 2 % 2];
        pinned.with_host_slice(|words| words.fill(step))?;
        graph.replay(stream)?;
        assert_eq!(sole_value(&stream.download(&copy)?), step);
    }
    Ok(())
}

#[test]
fn the_host_waits_for_each_replay_that_reads_the_buffer() -> Result<()> {
    let server = Server::start()?;
    let [home, replays] = server.streams();
    let mut pinned = PlainPinned::new().alloc::<u32>(&home, LEN)?;
    pinned.host_slice_mut()?.fill(0);
    let (mut graph, copy) = copier(&replays, &pinned)?;
    for step in 0..3 {
        let latch = Latch::hold(&replays);
        graph.replay(&replays)?;
        latch.assert_blocks(|| pinned.with_host_slice(|words| words.fill(step + 1)))?;
        assert_eq!(sole_value(&replays.download(&copy)?), step);
    }
    Ok(())
}

#[test]
fn a_replay_in_a_callback_is_refused_while_a_download_waits_behind_it() -> Result<()> {
    let server = Server::start()?;
    let [stream, other] = server.streams();
    let mut output = stream.zeros::<u8>(80 * MIB)?;
    let mut graph = Graph::capture(&server.device, |capture| capture.fill(&mut output, 1))?;
    let ((go, begun), (tell, outcome)) = (mpsc::channel::<()>(), mpsc::channel());
    stream.add_callback(move |_| {
        _ = begun.recv();
        _ = tell.send(graph.replay(&other).is_err());
    })?;
    let copies = server.count_of("cuMemcpyAsync");

    let bytes = thread::scope(|scope| {
        let download = scope.spawn(|| stream.download(&output));
        while server.count_of("cuMemcpyAsync") == copies {
            thread::yield_now();
        }
        drop(go);
        download.join().unwrap()
    })?;

    assert_eq!((outcome.recv(), bytes[0], bytes[bytes.len() - 1]), (Ok(true), 0, 0));
    stream.synchronize()
}
