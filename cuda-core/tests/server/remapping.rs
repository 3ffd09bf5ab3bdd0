//! The driver's work on a graph, beside another thread that takes the graph's memory away.
//!
//! The simulator runs one call at a time, so these read the order of the calls.

use std::sync::mpsc;
use std::thread;

use cuda_core::{
    Arena, ErrorKind, Graph, GraphPool, MIB, PagePool, Result, SleepContents, Stream, Version,
    VirtualBuffer,
};
use cuda_test_utils::Rig;
use cuda_test_utils::sim::Machine;
use rstest::rstest;

use crate::overlap::for_each_overlap;
use crate::support::{LEN, Server, filled, sole_value, unless_asleep};

/// The calls that look up the addresses of a graph's copies.
const LOOKUPS: [&str; 4] = [
    "cuGraphInstantiateWithFlags",
    "cuGraphExecUpdate",
    "cuGraphAddChildGraphNode",
    "cuGraphUpload",
];

/// The calls of one change, from its first unmap to its last grant.
fn remapping(server: &Server) -> Vec<&'static str> {
    let calls = server.rig.calls().names();
    let unmapped = calls.iter().position(|&call| call == "cuMemUnmap").expect("it was unmapped");
    let mapped = calls.iter().rposition(|&call| call == "cuMemSetAccess").expect("it was mapped");
    calls[unmapped..mapped].to_vec()
}

#[track_caller]
fn assert_no_lookup(calls: &[&str]) {
    assert!(!calls.iter().any(|call| LOOKUPS.contains(call)), "{calls:?}");
}

fn nap(arena: &Arena) -> Result<()> {
    arena.sleep(SleepContents::Save).and_then(|()| arena.wake())
}

/// What hands the driver a copy that has been recorded already.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Ending {
    Capture,
    Update,
    Body,
}

#[rstest]
fn the_end_of_a_capture_does_not_overlap_the_mapping_of_a_sleep_or_wake(
    #[values(Ending::Capture, Ending::Update, Ending::Body)] ending: Ending,
) -> Result<()> {
    let server = Server::start()?;
    if ending == Ending::Body && server.device.driver().version() < Version::new(12, 3) {
        return cuda_test_utils::skip("conditional nodes need CUDA 12.3");
    }
    let (arena, [stream], device) = (server.arena()?, server.streams(), &server.device);
    let (source, flag) = (filled(&arena, &stream, LEN, 7)?, filled(device, &stream, 1, 1)?);
    for_each_overlap(&server, |overlap| {
        let mut target = filled(device, &stream, LEN, 0)?;
        let mut old = Graph::capture(device, |it| it.copy(&source, &mut target))?;
        let ((recorded, has_recorded), (end, may_end)) =
            (mpsc::channel::<()>(), mpsc::channel::<()>());
        let (source, flag, written) = (&source, &flag, &mut target);
        let record = move |it: &Stream| {
            it.copy(source, written)?;
            drop(recorded);
            _ = may_end.recv();
            Ok(())
        };
        let (slept, graph) = thread::scope(|scope| {
            let capture = scope.spawn(move || match ending {
                Ending::Capture => Graph::capture(device, record),
                Ending::Update => old.update(record).map(|()| old),
                Ending::Body => Graph::capture(device, |it| it.when(flag, record)),
            });
            _ = has_recorded.recv();
            server.rig.calls().clear();
            let finish = move || {
                drop(end);
                capture.join().unwrap()
            };
            overlap.run(|| nap(&arena), finish)
        });

        slept?;
        // A capture may end between the sleep and the wake.
        let calls = remapping(&server);
        let (falling, waking) =
            calls.split_at(calls.iter().position(|&it| it == "cuMemMap").unwrap());
        assert_no_lookup(&falling[..falling.iter().rposition(|&it| it == "cuMemRelease").unwrap()]);
        assert_no_lookup(waking);
        if let Some(mut graph) = unless_asleep(graph)? {
            graph.replay(&stream)?;
            assert_eq!(sole_value(&stream.download(&target)?), 7);
        }
        Ok(())
    })
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Change {
    PoolSleep,
    Sleep,
    Decommit,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Lookup {
    Embed,
    Upload,
}

#[rstest]
fn a_graph_is_not_embedded_or_uploaded_while_its_virtual_buffer_is_unmapped(
    #[values(Change::PoolSleep, Change::Sleep, Change::Decommit)] change: Change,
    #[values(Lookup::Embed, Lookup::Upload)] lookup: Lookup,
) -> Result<()> {
    let server = Server::start()?;
    let ([stream], device) = (server.streams(), &server.device);
    let pages = PagePool::builder(device).cap(16 * MIB).build()?;
    let page = pages.chunk_size() / size_of::<u32>();
    let builder = VirtualBuffer::<u32>::builder(&stream).reserve_elements(2 * page);
    let mut words = builder.page_pool(&pages).build()?;
    words.grow_uncommitted(2 * page)?;
    let source = filled(device, &stream, LEN, 7)?;
    for_each_overlap(&server, |overlap| {
        words.commit(..)?;
        let mut child = Graph::capture(device, |it| it.copy(&source, words.slice_mut(..LEN)?))?;
        server.rig.calls().clear();

        let (changed, looked_up) = overlap.run(
            || match change {
                Change::PoolSleep => pages.sleep(SleepContents::Save).and_then(|()| pages.wake()),
                Change::Sleep => words.sleep(SleepContents::Save).and_then(|()| words.wake()),
                Change::Decommit => words.decommit(..page),
            },
            || match lookup {
                Lookup::Embed => Graph::capture(device, |it| it.embed(&mut child)).map(drop),
                Lookup::Upload => child.upload(&stream),
            },
        );

        changed?;
        assert_no_lookup(&remapping(&server));
        let may_be_refused = lookup == Lookup::Embed && change != Change::Decommit;
        assert!(unless_asleep(looked_up)?.is_some() || may_be_refused);
        words.commit(..)?;
        child.replay(&stream)?;
        assert_eq!(sole_value(&stream.download(words.slice(..LEN)?)?), 7);
        Ok(())
    })
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Node {
    Kernel,
    Copy,
}

/// The driver knows nothing of a kernel's buffers, but may refuse a copy between unmapped addresses.
#[rstest]
fn a_capture_whose_memory_has_fallen_asleep_works_after_the_wake(
    #[values(Node::Kernel, Node::Copy)] node: Node,
) -> Result<()> {
    let server = Server::start()?;
    let (arena, [stream]) = (server.arena()?, server.streams());
    let (mut count, two) = (filled(&arena, &stream, LEN, 1)?, filled(&arena, &stream, LEN, 2)?);
    let graph = Graph::capture(&server.device, |it| {
        match node {
            Node::Kernel => server.kernels.add_constant(it, &mut count, 1)?,
            Node::Copy => it.copy(&two, &mut count)?,
        }
        thread::scope(|scope| scope.spawn(|| arena.sleep(SleepContents::Save)).join().unwrap())
    });
    arena.wake()?;
    let Some(mut graph) = unless_asleep(graph)? else {
        assert_eq!(node, Node::Copy);
        return Ok(());
    };
    graph.replay(&stream)?;
    assert_eq!(sole_value(&stream.download(&count)?), 2);
    Ok(())
}

/// An event would join the capture, which its own thread may be editing or ending.
#[test]
fn a_refused_sleep_records_nothing_on_another_threads_capture() -> Result<()> {
    let server = Server::on(Rig::simulated(Machine::new()))?;
    let pool = GraphPool::builder(&server.device).build()?;
    server.device.synchronize()?;
    let graph = Graph::builder(&server.device).pool(&pool).capture(|it| {
        let _temporary = it.zeros::<u32>(LEN)?;
        server.rig.calls().clear();
        let slept = thread::scope(|scope| scope.spawn(|| pool.sleep()).join().unwrap());
        assert_eq!(slept.unwrap_err().kind(), ErrorKind::Capture);
        assert_eq!(server.count_of("cuEventRecord"), 0);
        Ok(())
    });
    graph.map(drop)
}
