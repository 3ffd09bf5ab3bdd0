//! Changing one launch of a graph.

use cuda_core::{
    Buffer, ErrorKind, Graph, Grid, LaunchNode, MemoryResource, Metered, Result, Stream,
    StreamPriority,
};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Latch, Rig, rig};
use rstest::rstest;

use crate::{LEN, assert_refused, set_up};

pub(crate) fn record_double(
    capture: &Stream,
    kernels: &Kernels,
    from: &Buffer<u32>,
    to: &mut Buffer<u32>,
) -> Result<LaunchNode> {
    // SAFETY: each buffer has `LEN` words.
    unsafe { capture.launch_node(&kernels.add_pairs, Grid::for_len(LEN), (from, from, to, LEN)) }
}

pub(crate) fn set_double(
    graph: &mut Graph,
    node: LaunchNode,
    kernels: &Kernels,
    from: &Buffer<u32>,
    to: &mut Buffer<u32>,
) -> Result<()> {
    // SAFETY: each buffer has `LEN` words.
    unsafe { graph.set_launch(node, &kernels.add_pairs, Grid::for_len(LEN), (from, from, to, LEN)) }
}

#[rstest]
fn a_change_affects_later_replays_only(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (ones, mut sum) = (stream.upload(&[1u32; LEN])?, stream.zeros::<u32>(LEN)?);
    let (mut graph, node) = Graph::builder(stream.device())
        .capture_with(|it| record_double(it, &kernels, &ones, &mut sum))?;
    graph.replay(&stream)?;
    stream.fill(&mut sum, 0)?;
    let latch = Latch::hold(&stream);
    graph.replay(&stream)?;
    // SAFETY: the buffer has at least this many words.
    unsafe {
        graph.set_launch(
            node,
            &kernels.add_constant,
            Grid::new(2, 32),
            (&mut sum, 10u32, 64usize),
        )?
    };
    graph.replay(&stream)?;
    graph.set_enabled(node, false)?;
    graph.replay(&stream)?;
    graph.set_enabled(node, true)?;
    graph.replay(&stream)?;
    latch.release();
    assert_eq!(stream.download(&sum)?, [vec![22; 64], vec![2; LEN - 64]].concat());
    Ok(())
}

#[rstest]
fn a_replaced_buffer_is_kept_until_earlier_replays_finish(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (player, meter) = (stream.fork()?, Metered::new(stream.device().clone()));
    let (old, new) = (stream.upload_in(&meter, &[1u32; LEN])?, stream.upload(&[5u32; LEN])?);
    let (mut first, mut second) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let (mut graph, node) = Graph::builder(stream.device())
        .capture_with(|it| record_double(it, &kernels, &old, &mut first))?;
    graph.upload(&player)?;
    let latch = Latch::hold(&player);
    graph.replay(&player)?;
    set_double(&mut graph, node, &kernels, &new, &mut second)?;
    drop((old, new));
    let _others = [stream.zeros::<u32>(LEN)?, stream.zeros(LEN)?];
    assert_eq!(meter.usage()?.live, 4 * LEN);
    graph.replay(&player)?;
    latch.release();
    assert_eq!([stream.download(&first)?, stream.download(&second)?], [[2; LEN], [10; LEN]]);
    player.synchronize()?;
    assert_eq!(meter.usage()?.live, 0);
    Ok(())
}

#[rstest]
fn dropping_a_changed_graph_waits_for_the_replay_before_the_change(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (ones, mut first, mut second) =
        (stream.upload(&[1u32; LEN])?, stream.zeros(LEN)?, stream.zeros(LEN)?);
    let (mut graph, node) = Graph::builder(stream.device())
        .capture_with(|it| record_double(it, &kernels, &ones, &mut first))?;
    let latch = Latch::hold(&stream);
    graph.replay(&stream)?;
    set_double(&mut graph, node, &kernels, &ones, &mut second)?;
    latch.assert_blocks(|| drop(graph));
    assert_eq!(stream.download(&first)?, [2; LEN]);
    Ok(())
}

#[rstest]
fn a_new_buffer_is_ordered_with_other_streams(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (player, old, mut new, mut sum) =
        (stream.fork()?, stream.zeros(LEN)?, stream.zeros(LEN)?, stream.zeros(LEN)?);
    let (mut graph, node) = Graph::builder(stream.device())
        .capture_with(|it| record_double(it, &kernels, &old, &mut sum))?;
    let latch = Latch::hold(&stream);
    stream.fill(&mut new, 4)?;
    set_double(&mut graph, node, &kernels, &new, &mut sum)?;
    graph.replay(&player)?;
    stream.fill(&mut new, 9)?;
    latch.release();
    assert_eq!(stream.download(&sum)?, [8; LEN]);
    Ok(())
}

#[rstest]
fn a_thousand_changes_hold_only_the_last_buffer(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (meter, zeros, mut sum) =
        (Metered::new(stream.device().clone()), stream.zeros(LEN)?, stream.zeros(LEN)?);
    let (mut graph, node) = Graph::builder(stream.device())
        .capture_with(|it| record_double(it, &kernels, &zeros, &mut sum))?;
    for round in 0..1000 {
        set_double(
            &mut graph,
            node,
            &kernels,
            &stream.upload_in(&meter, &[round; LEN])?,
            &mut sum,
        )?;
        graph.replay(&stream)?;
    }
    assert_eq!(stream.download(&sum)?, [1998; LEN]);
    stream.synchronize()?;
    assert_eq!(meter.stats().live_allocations, 1);
    Ok(())
}

#[rstest]
fn a_change_that_cannot_be_ordered_is_refused_and_changes_nothing(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (ones, mut shared) = (stream.upload(&[1u32; LEN])?, stream.upload(&[3u32; LEN])?);
    let (mut theirs, mut ours) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let (mut graph, (node, temporary)) =
        Graph::builder(stream.device()).capture_with(|capture| {
            capture.fork()?.copy(&shared, &mut theirs)?;
            Ok::<_, cuda_core::Error>((
                record_double(capture, &kernels, &ones, &mut ours)?,
                capture.zeros(LEN)?,
            ))
        })?;
    let (mut other, _) = Graph::builder(stream.device())
        .capture_with(|it| record_double(it, &kernels, &ones, &mut ours))?;
    let refused = |outcome, words| assert_refused::<()>(outcome, ErrorKind::InvalidArgument, words);
    refused(set_double(&mut graph, node, &kernels, &theirs, &mut ours), "another branch");
    refused(set_double(&mut graph, node, &kernels, &ones, &mut shared), "another branch");
    refused(set_double(&mut graph, node, &kernels, &temporary, &mut ours), "temporaries");
    refused(other.set_enabled(node, false), "another graph's");
    for (grid, words) in [
        (Grid::for_len(0), "set_enabled"),
        (Grid::for_len(LEN).priority(StreamPriority::HIGHEST), "only in its extents"),
        (Grid::new(1, 4096), "threads per block"),
    ] {
        // SAFETY: the buffer has `LEN` words.
        refused(
            unsafe { graph.set_launch(node, &kernels.add_constant, grid, (&mut ours, 1u32, LEN)) },
            words,
        );
    }
    assert_refused(graph.update(|_| Ok(())), ErrorKind::InvalidArgument, "differ in shape");
    assert_refused(
        record_double(&stream, &kernels, &ones, &mut ours),
        ErrorKind::Capture,
        "capture",
    );
    graph.replay(&stream)?;
    assert_eq!(stream.download(&ours)?, [2; LEN]);

    set_double(&mut graph, node, &kernels, &shared, &mut ours)?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&ours)?, [6; LEN]);
    Ok(())
}
