//! What a graph must not wait for.

use std::thread;

use cuda_core::{Graph, MIB, Result, Stream};
use cuda_test_utils::{Latch, Rig, rig};
use rstest::rstest;

use crate::set_up;

#[rstest]
fn a_graph_with_uploads_is_dropped_without_waiting_for_the_device(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let (bystander, mut output) = (stream.fork()?, stream.alloc::<u32>(4)?);
    rig.calls().clear();
    let mut graph = Graph::capture(stream.device(), |capture| {
        (0..20).try_for_each(|value| capture.upload_into(&[value; 4], &mut output))
    })?;
    assert_eq!(rig.calls().count_of("cuMemHostRegister"), 1);
    graph.replay(&stream)?;
    stream.synchronize()?;
    let latch = Latch::hold(&bystander);
    drop(graph);
    assert_eq!(rig.calls().count_of("cuMemHostUnregister"), 0);
    latch.release();
    assert_eq!(stream.download(&output)?, [19; 4]);
    Ok(())
}

#[rstest]
fn an_upload_too_large_for_the_devices_cache_is_kept_too(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let mut output = stream.alloc::<u8>(65 * MIB)?;
    let mut graph =
        Graph::capture(stream.device(), |c| c.upload_into(&vec![7; 65 * MIB], &mut output))?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(output.slice(65 * MIB - 2..)?)?, [7; 2]);
    Ok(())
}

#[rstest]
fn graphs_that_share_buffers_replay_from_two_threads_in_one_pass_each(rig: Rig) -> Result<()> {
    const REPLAYS: usize = 30;
    let (stream, kernels) = set_up(&rig)?;
    let mut total = stream.zeros::<u32>(4)?;
    let mut others: Vec<_> = (0..4000).map(|_| stream.alloc::<u8>(1)).collect::<Result<_>>()?;
    let mut record = |capture: &Stream| {
        others.iter_mut().try_for_each(|other| capture.acquire_mut(other).map(drop))?;
        kernels.add_constant(capture, &mut total, 1)
    };
    let mut player = || {
        cuda_core::Result::<_>::Ok((Graph::capture(stream.device(), &mut record)?, stream.fork()?))
    };
    let mut players: [(Graph, Stream); 2] = [player()?, player()?];
    rig.calls().clear();
    thread::scope(|scope| {
        for (graph, stream) in &mut players {
            scope.spawn(|| (0..REPLAYS).for_each(|_| graph.replay(stream).unwrap()));
        }
    });
    // A pass waits for the buffers' home, and for the other graph.
    let waits = rig.calls().count_of("cuStreamWaitEvent");
    assert!(waits <= 2 * 2 * REPLAYS, "{waits} waits");
    assert_eq!(stream.download(&total)?, [2 * REPLAYS as u32; 4]);
    Ok(())
}

#[test]
fn a_graph_is_destroyed_only_after_its_last_replay() -> Result<()> {
    let rig = Rig::simulated(cuda_test_utils::sim::Machine::new());
    let (stream, _) = set_up(&rig)?;
    let mut buffer = stream.zeros::<u32>(8)?;
    let mut graph = Graph::capture(stream.device(), |capture| capture.fill(&mut buffer, 1))?;
    graph.replay(&stream)?;
    rig.calls().clear();
    graph.close()?;
    let calls = rig.calls().names();
    let is_wait = |call: &&str| call.ends_with("Query") || call.ends_with("Synchronize");
    let waited = calls.iter().rposition(is_wait).expect("the replay was waited for");
    assert!(calls[waited..].contains(&"cuGraphExecDestroy"), "{calls:?}");
    assert!(calls[waited..].contains(&"cuGraphDestroy"), "{calls:?}");
    Ok(())
}
