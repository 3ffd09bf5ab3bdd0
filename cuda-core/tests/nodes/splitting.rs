//! Splitting buffers in a capture.

use cuda_core::{
    Arena, Buffer, Error, ErrorKind, Graph, GraphPool, MIB, Result, SleepContents, Stream,
};
use cuda_test_utils::sim::{Capability, Machine};
use cuda_test_utils::{Latch, Rig, require, rig};
use rstest::rstest;

use crate::{LEN, assert_refused, has_cuda};

/// Writes 7 and 9 to `output`, by way of parts on two branches.
fn step(stream: &Stream, bytes: usize, output: &mut Buffer<u32>) -> Result<()> {
    let branch = stream.fork()?;
    let mut whole = stream.alloc::<u32>(bytes / 4)?;
    stream.fill(whole.slice_mut(..2 * LEN)?, 7)?;
    let (keys, rest) = whole.split_at(LEN)?;
    let (mut values, _) = rest.split_at(LEN)?;
    branch.fill(&mut values, 9)?;
    stream.copy(keys.slice(..1)?, output.slice_mut(..1)?)?;
    branch.copy(values.slice(..1)?, output.slice_mut(1..)?)
}

#[rstest]
fn the_memory_of_a_split_temporary_is_reused_after_its_last_part(rig: Rig) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let mut output = stream.zeros(2)?;
    let pool = GraphPool::builder(stream.device()).build()?;
    let options = Graph::builder(stream.device()).pool(&pool);
    let mut graph =
        options.capture(|it| (0..8).try_for_each(|_| step(it, 4 * MIB, &mut output)))?;
    graph.replay(&stream)?;
    assert_eq!((stream.download(&output)?, pool.stats().reserved), (vec![7, 9], 4 * MIB));
    Ok(())
}

#[test]
fn temporaries_from_any_source_can_be_split() -> Result<()> {
    for has_vmm in [false, true] {
        let machine = Machine::builder();
        let machine = if has_vmm { machine } else { machine.without(Capability::Vmm) };
        let rig = Rig::simulated(machine.build());
        let stream = rig.device().new_stream()?;
        let mut output = stream.zeros(2)?;
        let options = Graph::builder(stream.device());
        // uncapped-pool-ok: the machine is simulated
        let options = if has_vmm { options.driver_graph_memory() } else { options };
        options.capture(|it| step(it, MIB, &mut output))?.replay(&stream)?;
        assert_eq!(stream.download(&output)?, [7, 9]);
    }
    Ok(())
}

#[rstest]
fn a_part_that_outlives_its_capture_is_an_output(rig: Rig) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let record = |capture: &Stream| {
        let (_, mut part) = capture.zeros::<u32>(2 * LEN)?.split_at(LEN)?;
        capture.fill(&mut part, 5)?;
        capture.zeros::<u32>(2 * LEN)?;
        Ok::<_, Error>(part)
    };
    let pool = GraphPool::builder(stream.device()).build()?;
    let pooled = Graph::builder(stream.device()).pool(&pool).capture_with(record);
    assert_refused(pooled, ErrorKind::Capture, "must be dropped");
    let (mut graph, part) = Graph::builder(stream.device()).capture_with(record)?;
    graph.replay(&stream.fork()?)?;
    assert_eq!(stream.download(&part)?, [5; LEN]);
    drop(graph);
    Graph::capture(stream.device(), |it| it.zeros::<u32>(2 * LEN).map(drop))?.replay(&stream)?;
    assert_eq!(stream.download(&part)?, [5; LEN]);
    Ok(())
}

#[rstest]
fn the_parts_of_a_resources_buffer_follow_the_replays_that_wrote_the_whole(rig: Rig) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let (player, arena) = (stream.fork()?, Arena::builder(stream.device()).build()?);
    let mut output = stream.zeros::<u32>(LEN)?;
    let (mut graph, back) = Graph::builder(stream.device()).capture_with(|capture| {
        let branch = capture.fork()?;
        let mut whole = capture.zeros_in::<u32>(&arena, 2 * LEN)?;
        capture.fill(&mut whole, 3)?;
        let (front, back) = whole.split_at(LEN)?;
        assert_refused(
            capture.outside_capture(|it| it.download(&back)),
            ErrorKind::Capture,
            "open",
        );
        branch.copy(&front, &mut output).map(|()| back)
    })?;
    graph.replay(&player)?;
    arena.sleep(SleepContents::Discard)?;
    arena.wake()?;
    let latch = Latch::hold(&player);
    graph.replay(&player)?;
    assert_eq!(latch.assert_blocks(|| stream.download(&back))?, [3; LEN]);
    assert_eq!(stream.download(&output)?, [3; LEN]);
    Ok(())
}

#[rstest]
fn a_body_splits_what_it_made_or_has_yet_to_use(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let stream = rig.device().new_stream()?;
    let (go, mut output) = (stream.upload(&[1u32])?, stream.zeros(2)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        let (unused, mut used) = (capture.zeros::<u32>(2)?, capture.zeros::<u32>(2)?);
        capture.when(&go, |body| {
            body.fill(&mut unused.split_at(1)?.0, 1)?;
            body.fill(&mut used, 1)?;
            assert_refused(used.split_at(1).map_err(Error::from), ErrorKind::InUse, "before");
            step(body, MIB, &mut output)
        })
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&output)?, [7, 9]);
    Ok(())
}
