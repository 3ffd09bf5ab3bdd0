//! A call waits only for the work that it needs. One that waits for more sits until its latch gives
//! up, which fails the test.

use std::cell::RefCell;
use std::sync::mpsc;
use std::time::Duration;

use cuda_core::{
    ErrorKind, Graph, MIB, MemoryResource, PinnedCache, PlainPinned, Result, Stream, Version,
    VirtualBuffer,
};
use cuda_test_utils::{Latch, require};
use rstest::rstest;

use self::Call::*;
use crate::support::{LEN, Server, filled, sole_value};

#[test]
fn a_capture_does_not_wait_behind_another_threads_wait_for_the_device() -> Result<()> {
    let server = Server::start()?;
    let device = &server.device;
    require!(device.driver().version() >= Version::new(12, 5), "a context cannot be polled");
    let [stuck, stream] = server.streams();
    let (mut buffer, mut graph) = (stream.zeros::<u32>(LEN)?, None);
    let latch = Latch::hold(&stuck);

    latch.assert_blocks_while(
        || device.synchronize(),
        || {
            graph = Some(Graph::capture(device, |inside| inside.fill(&mut buffer, 1)).unwrap());
            assert!(!stuck.is_idle().unwrap(), "the capture waited for the device");
        },
    )?;

    graph.unwrap().replay(&stream)?;
    assert_eq!(sole_value(&stream.download(&buffer)?), 1);
    Ok(())
}

#[test]
fn a_wait_for_the_device_that_ends_during_a_capture_leaves_it_whole() -> Result<()> {
    let server = Server::start()?;
    let device = &server.device;
    require!(device.driver().version() >= Version::new(12, 5), "a context cannot be polled");
    let [stuck, stream] = server.streams();
    let (mut buffer, mut graph) = (stream.zeros::<u32>(LEN)?, None);
    let (latch, (tell, waited)) = (Latch::hold(&stuck), mpsc::channel());
    let (target, release) = (&mut buffer, || latch.release());
    let record = move |inside: &Stream| {
        inside.fill(target.slice_mut(..LEN / 2)?, 1)?;
        release();
        // The wait may also go on until the capture has ended.
        _ = waited.recv_timeout(Duration::from_millis(100));
        inside.fill(target.slice_mut(LEN / 2..)?, 1)
    };

    let outcome = latch.assert_blocks_while(
        || device.synchronize().inspect(|()| _ = tell.send(())),
        || graph = Some(Graph::capture(device, record).unwrap()),
    );

    assert!(outcome.err().is_none_or(|error| error.kind() == ErrorKind::Capture));
    graph.unwrap().replay(&stream)?;
    assert_eq!(sole_value(&stream.download(&buffer)?), 1);
    Ok(())
}

/// A call that needs some earlier work to have finished.
#[derive(Debug, Clone, Copy)]
enum Call {
    DropGraph,
    UpdateGraph,
    DropVirtualBuffer,
    ShrinkVirtualBuffer,
    HostSliceAfterKernel,
    WithHostSliceAfterReplay,
}

type Step<'a> = Box<dyn FnMut() -> Result<()> + 'a>;

impl Call {
    /// Gives `test` a way to queue the work on `stream`, and a way to make the call.
    fn prepare(
        self,
        server: &Server,
        stream: &Stream,
        test: impl FnOnce(Step<'_>, Step<'_>) -> Result<()>,
    ) -> Result<()> {
        let (device, mut output) = (&server.device, stream.zeros::<u32>(LEN)?);
        let pinned = || filled(&PlainPinned::new(), stream, LEN, 1);
        match self {
            DropGraph | UpdateGraph => {
                let mut record = |inside: &Stream| inside.copy(&inside.zeros(LEN)?, &mut output);
                let mut graph = Graph::capture(device, &mut record)?;
                graph.upload(stream)?;
                let graph = RefCell::new(Some(graph));
                let call = || match self {
                    DropGraph => graph.take().unwrap().close(),
                    _ => graph.borrow_mut().as_mut().unwrap().update(&mut record),
                };
                test(
                    Box::new(|| graph.borrow_mut().as_mut().unwrap().replay(stream)),
                    Box::new(call),
                )
            }
            DropVirtualBuffer | ShrinkVirtualBuffer => {
                let mut buffer = VirtualBuffer::<u32>::builder(stream).build()?;
                buffer.grow(LEN)?;
                let buffer = RefCell::new(Some(buffer));
                let call = || match self {
                    DropVirtualBuffer => buffer.take().unwrap().close(),
                    _ => buffer.borrow_mut().as_mut().unwrap().shrink(LEN),
                };
                test(
                    Box::new(|| stream.fill(buffer.borrow_mut().as_mut().unwrap(), 1)),
                    Box::new(call),
                )
            }
            HostSliceAfterKernel => {
                let pinned = RefCell::new(pinned()?);
                test(
                    Box::new(|| server.kernels.add_constant(stream, &mut *pinned.borrow_mut(), 1)),
                    Box::new(|| pinned.borrow().host_slice().map(|it| assert_eq!(it, [2; LEN]))),
                )
            }
            WithHostSliceAfterReplay => {
                let mut pinned = pinned()?;
                let mut graph = Graph::capture(device, |inside| inside.copy(&pinned, &mut output))?;
                graph.upload(stream)?;
                pinned.with_host_slice(|_| ())?;
                let call = || pinned.with_host_slice(|words| words.fill(2));
                test(Box::new(|| graph.replay(stream)), Box::new(call))
            }
        }
    }
}

/// How the host has seen the work finish.
#[derive(Debug, Clone, Copy)]
enum Seen {
    StreamSync,
    DeviceSync,
    Download,
}

#[rstest]
fn a_call_whose_work_was_seen_to_finish_does_not_wait_for_later_work(
    #[values(
        DropGraph,
        UpdateGraph,
        DropVirtualBuffer,
        ShrinkVirtualBuffer,
        HostSliceAfterKernel,
        WithHostSliceAfterReplay
    )]
    call: Call,
    #[values(Seen::StreamSync, Seen::DeviceSync, Seen::Download)] seen: Seen,
) -> Result<()> {
    let server = Server::start()?;
    let [stream] = server.streams();
    let mut unrelated = stream.zeros::<u32>(LEN)?;
    call.prepare(&server, &stream, |mut queue_work, mut call| {
        queue_work()?;
        match seen {
            Seen::StreamSync => stream.synchronize()?,
            Seen::DeviceSync => server.device.synchronize()?,
            Seen::Download => drop(stream.download(&unrelated)?),
        }
        let _latch = Latch::hold(&stream);
        stream.fill(&mut unrelated, 1)?;

        call()?;

        assert!(!stream.is_idle()?, "the call waited for later work");
        Ok(())
    })
}

#[rstest]
fn a_call_waits_for_work_that_was_queued_after_the_last_wait(
    #[values(
        DropGraph,
        UpdateGraph,
        DropVirtualBuffer,
        ShrinkVirtualBuffer,
        HostSliceAfterKernel,
        WithHostSliceAfterReplay
    )]
    call: Call,
) -> Result<()> {
    let server = Server::start()?;
    let [stream] = server.streams();
    call.prepare(&server, &stream, |mut queue_work, call| {
        server.device.synchronize()?;
        let latch = Latch::hold(&stream);
        queue_work()?;
        latch.assert_blocks(call)
    })
}

#[rstest]
fn a_host_slice_waits_for_just_its_copy_on_any_number_of_streams(
    #[values(false, true)] keep_streams: bool,
) -> Result<()> {
    let server = Server::start()?;
    let ([home], mut kept) = (server.streams(), Vec::new());
    let (mut source, mut pinned) = (home.alloc(LEN)?, PlainPinned::new().alloc(&home, LEN)?);
    pinned.host_slice_mut()?.fill(0);
    for request in 1..=24 {
        let stream = server.device.new_stream()?;
        stream.fill(&mut source, request)?;
        stream.copy(&source, &mut pinned)?;
        let _latch = Latch::hold(&stream);

        assert_eq!(sole_value(pinned.host_slice_mut()?), request);

        assert!(!stream.is_idle()?, "the slice waited for later work on stream {request}");
        kept.extend(keep_streams.then_some(stream));
    }
    Ok(())
}

#[test]
fn a_host_write_waits_for_just_the_copies_that_read_on_many_streams_at_once() -> Result<()> {
    let server = Server::start()?;
    let readers = server.streams::<24>();
    let mut pinned = PlainPinned::new().alloc::<u32>(&readers[0], LEN)?;
    pinned.host_slice_mut()?.fill(1);
    let copy = |reader: &Stream| {
        let mut copy = reader.alloc(LEN)?;
        reader.copy(&pinned, &mut copy).map(|()| copy)
    };
    let copies = readers.iter().map(copy).collect::<Result<Vec<_>>>()?;
    let [.., last] = &readers;
    let latch = Latch::hold(last);

    pinned.host_slice_mut()?.fill(2);

    assert!(!last.is_idle()?, "the slice waited for later work");
    latch.release();
    for (reader, copy) in readers.iter().zip(&copies) {
        assert_eq!(sole_value(&reader.download(copy)?), 1);
    }
    Ok(())
}

#[rstest]
fn a_pinned_cache_at_its_cap_takes_memory_from_the_stream_that_finishes_first(
    #[values(0, 1)] first: usize,
    #[values(0, 1, 2)] asker: usize,
) -> Result<()> {
    const HALF: usize = 2 * MIB;
    let server = Server::start()?;
    let (streams, cache) = (server.streams::<3>(), PinnedCache::new(&server.device, 2 * HALF));
    let halves = [cache.alloc::<u8>(&streams[0], HALF)?, cache.alloc(&streams[1], HALF)?];
    let mut targets = [streams[0].alloc(4)?, streams[1].alloc(4)?];
    let expected = halves[first].address();
    let latches = [Latch::hold(&streams[0]), Latch::hold(&streams[1])];
    for ((half, target), stream) in halves.into_iter().zip(&mut targets).zip(&streams) {
        stream.copy(half.slice(..4)?, target)?;
    }

    let taken = latches[first].assert_blocks(|| cache.alloc::<u8>(&streams[asker], HALF))?;

    let other_is_stuck = !streams[1 - first].is_idle()?;
    latches[1 - first].release();
    assert!(other_is_stuck, "the allocation waited for the slower stream");
    assert_eq!(taken.address(), expected);
    Ok(())
}
