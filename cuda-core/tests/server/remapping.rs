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

/// Fails if one of those came while memory was unmapped. A grant ends each mapping.
#[track_caller]
fn assert_looked_up_only_mapped_memory(server: &Server) {
    let calls = server.rig.calls().names();
    let unmapped = calls.iter().position(|&call| call == "cuMemUnmap").expect("it was unmapped");
    let mapped = calls.iter().rposition(|&call| call == "cuMemSetAccess").expect("it was mapped");
    let between = &calls[unmapped..mapped];
    assert!(!between.iter().any(|call| LOOKUPS.contains(call)), "{between:?}");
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
fn a_capture_that_ends_during_a_sleep_is_made_from_mapped_memory_or_refused(
    #[values(Ending::Capture, Ending::Update, Ending::Body)] ending: Ending,
) -> Result<()> {
    let server = Server::start()?;
    if ending == Ending::Body && server.device.driver().version() < Version::new(12, 3) {
        return Ok(());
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
        assert_looked_up_only_mapped_memory(&server);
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
        assert_looked_up_only_mapped_memory(&server);
        let may_be_refused = lookup == Lookup::Embed && change != Change::Decommit;
        assert!(unless_asleep(looked_up)?.is_some() || may_be_refused);
        words.commit(..)?;
        child.replay(&stream)?;
        assert_eq!(sole_value(&stream.download(words.slice(..LEN)?)?), 7);
        Ok(())
    })
}

#[test]
fn a_capture_may_put_its_own_memory_to_sleep() -> Result<()> {
    let server = Server::start()?;
    let (arena, [stream]) = (server.arena()?, server.streams());
    let mut count = filled(&arena, &stream, LEN, 1)?;
    let mut graph = Graph::capture(&server.device, |it| {
        server.kernels.add_constant(it, &mut count, 1)?;
        arena.sleep(SleepContents::Save)
    })?;
    arena.wake()?;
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
