//! A stream for each request, which reads long-lived weights and is dropped.

use cuda_core::{Arena, Buffer, Graph, MIB, MemoryResource, Result, Stream};
use cuda_test_utils::Latch;
use rstest::rstest;

use crate::support::{LEN, Server, filled, sole_value};

/// Costs are compared between two runs of requests this long, so clearing up in batches is fine.
const WINDOW: usize = 250;
const REQUESTS: usize = 2000;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Read {
    Directly,
    ByReplay,
}

/// How the program learns that a request has finished.
#[derive(Debug, Clone, Copy)]
enum Finish {
    Synchronize,
    Download,
    /// The stream is dropped with its work queued, and the device is synchronised now and then.
    Later,
}

/// The most that was held after any request of a window, and the window's driver calls.
#[derive(Debug, Default)]
struct Costs {
    streams: usize,
    events: usize,
    reserved: usize,
    address_space: usize,
    calls: usize,
}

fn measure(server: &Server, mut serve: impl FnMut() -> Result<()>) -> Result<Costs> {
    let (mut most, calls_before) = (Costs::default(), server.rig.calls().count());
    let alive = |makers: &[&str], destroyer| {
        makers.iter().map(|call| server.count_of(call)).sum::<usize>() - server.count_of(destroyer)
    };
    for _ in 0..WINDOW {
        serve()?;
        let stats = server.device.arena()?.stats();
        let streams = alive(&["cuStreamCreate", "cuStreamCreateWithPriority"], "cuStreamDestroy");
        most.streams = most.streams.max(streams);
        most.events = most.events.max(alive(&["cuEventCreate"], "cuEventDestroy"));
        most.reserved = most.reserved.max(stats.reserved);
        most.address_space = most.address_space.max(stats.address_space);
    }
    Ok(Costs { calls: server.rig.calls().count() - calls_before, ..most })
}

/// Declares a read of all the weights, as a launch would, and copies the first.
fn read_all(stream: &Stream, weights: &[Buffer<u32>], output: &mut Buffer<u32>) -> Result<()> {
    weights.iter().try_for_each(|weight| stream.acquire(weight).map(drop))?;
    stream.copy(&weights[0], output)
}

#[rstest]
#[case::one_weight(1, Finish::Synchronize)]
#[case::few_weights(3, Finish::Synchronize)]
#[case::many_weights(40, Finish::Synchronize)]
#[case::downloaded(3, Finish::Download)]
#[case::dropped_while_busy(3, Finish::Later)]
fn what_requests_hold_and_cost_stays_flat(
    #[case] weights: usize,
    #[case] finish: Finish,
    #[values(Read::Directly, Read::ByReplay)] read: Read,
) -> Result<()> {
    let server = Server::start()?;
    let ([loader], device) = (server.streams(), &server.device);
    let weights =
        (0..weights).map(|_| filled(device, &loader, 64, 7)).collect::<Result<Vec<_>>>()?;
    let mut shared = loader.zeros(64)?;
    let record = |inside: &Stream| read_all(inside, &weights, &mut shared);
    let mut graph = (read == Read::ByReplay).then(|| Graph::capture(device, record)).transpose()?;
    let mut served = 0;
    let mut serve = || {
        let stream = device.new_stream()?;
        let mut output = stream.alloc(64)?;
        match &mut graph {
            Some(graph) => {
                graph.replay(&stream).and_then(|()| stream.copy(&shared, &mut output))?
            }
            None => read_all(&stream, &weights, &mut output)?,
        }
        served += 1;
        match finish {
            Finish::Synchronize => stream.synchronize(),
            Finish::Download => stream.download(&output).map(|seen| assert_eq!(seen, [7; 64])),
            Finish::Later if served % 10 == 0 => device.synchronize(),
            Finish::Later => Ok(()),
        }
    };

    let first = measure(&server, &mut serve)?;
    for _ in 1..REQUESTS / WINDOW {
        let now = measure(&server, &mut serve)?;
        // On a real GPU, how many requests are unfinished at once varies. So do the polls and the waits
        // for them, without bound if the GPU has other users.
        let is_flat = now.streams <= first.streams + 16
            && now.events <= first.events + 32
            && now.reserved <= first.reserved + 16 * 2 * MIB
            && now.address_space <= first.address_space + 16 * 32 * MIB
            && (server.rig.machine().is_none() || now.calls <= first.calls * 5 / 4);
        assert!(is_flat, "at first {first:?}, but later {now:?}");
    }
    // Flat at a high level would be a leak too.
    assert!(first.streams <= 64, "{first:?}");
    Ok(())
}

/// Queues `read` on a stream that is stuck behind `gate`, and drops that stream. Many other
/// requests follow, so that the buffer has cause to forget some of its readers.
fn read_on_a_dropped_stream(
    gate: &Stream,
    weights: &Buffer<u32>,
    read: impl FnOnce(&Stream) -> Result<()>,
) -> Result<()> {
    read(&gate.fork()?)?;
    for _ in 0..100 {
        let request = gate.device().new_stream()?;
        request.acquire(weights)?;
        // Not a wait: on a real GPU, some of so many streams share the gate's hardware queue.
        request.is_idle()?;
    }
    Ok(())
}

/// Copies a few of the weights to a buffer that ends with the call, so nothing keeps the stream.
fn peek(stream: &Stream, weights: &Buffer<u32>) -> Result<()> {
    stream.copy(weights.slice(..LEN)?, &mut stream.alloc(LEN)?)
}

#[rstest]
fn a_write_waits_for_the_reads_of_a_dropped_stream(
    #[values(Read::Directly, Read::ByReplay)] read: Read,
    #[values(false, true)] write_by_replay: bool,
) -> Result<()> {
    let server = Server::start()?;
    let ([loader, gate], device) = (server.streams(), &server.device);
    let mut weights = filled(device, &loader, LEN, 1)?;
    let record = |inside: &Stream| peek(inside, &weights);
    let mut reader =
        (read == Read::ByReplay).then(|| Graph::capture(device, record)).transpose()?;
    let record = |inside: &Stream| inside.fill(&mut weights, 2);
    let mut writer = write_by_replay.then(|| Graph::capture(device, record)).transpose()?;
    reader.iter_mut().chain(&mut writer).try_for_each(|graph| graph.upload(&loader))?;
    loader.synchronize()?;
    let latch = Latch::hold(&gate);
    read_on_a_dropped_stream(&gate, &weights, |request| match &mut reader {
        Some(graph) => graph.replay(request),
        None => peek(request, &weights),
    })?;

    match &mut writer {
        Some(graph) => graph.replay(&loader)?,
        None => loader.fill(&mut weights, 2)?,
    }

    assert_eq!(sole_value(&latch.assert_blocks(|| loader.download(&weights))?), 2);
    Ok(())
}

#[rstest]
fn dropped_weights_are_reused_only_after_the_reads_of_a_dropped_stream(
    #[values(Read::Directly, Read::ByReplay)] read: Read,
) -> Result<()> {
    let server = Server::start()?;
    let ([loader, gate], device) = (server.streams(), &server.device);
    // There is room for one buffer, so the next has the same memory.
    let arena = Arena::builder(device).cap(4 * MIB).build()?;
    let weights = filled(&arena, &loader, MIB, 1)?;
    let record = |inside: &Stream| peek(inside, &weights);
    let mut graph = (read == Read::ByReplay).then(|| Graph::capture(device, record)).transpose()?;
    graph.iter_mut().try_for_each(|graph| graph.upload(&loader))?;
    loader.synchronize()?;
    let latch = Latch::hold(&gate);
    read_on_a_dropped_stream(&gate, &weights, |request| match &mut graph {
        Some(graph) => graph.replay(request),
        None => peek(request, &weights),
    })?;

    let seen = latch.assert_blocks(|| {
        drop((weights, graph));
        let mut next = arena.alloc::<u32>(&loader, MIB)?;
        loader.fill(next.slice_mut(..LEN)?, 2)?;
        loader.download(next.slice(..LEN)?)
    })?;

    assert_eq!(sole_value(&seen), 2);
    Ok(())
}
