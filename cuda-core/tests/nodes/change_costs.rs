//! What changes to graphs cost the host, in heap allocations and driver calls.

use cuda_core::{Buffer, Graph, LaunchNode, Result, Stream};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Latch, Rig, heap_allocations, rig};
use rstest::rstest;

use crate::launch_nodes::{record_double, set_double};
use crate::{LEN, set_up};

fn buffers(stream: &Stream, count: usize) -> Result<Vec<Buffer<u32>>> {
    (0..count).map(|_| stream.zeros(LEN)).collect()
}

/// Launches that each write a buffer of their own, and a second set of those.
struct Layers {
    graph: Graph,
    nodes: Vec<LaunchNode>,
    input: Buffer<u32>,
    outputs: [Vec<Buffer<u32>>; 2],
}

impl Layers {
    fn new(stream: &Stream, kernels: &Kernels, count: usize) -> Result<Self> {
        let input = stream.upload(&[1; LEN])?;
        let mut outputs = [buffers(stream, count)?, buffers(stream, count)?];
        let (mut graph, nodes) = Graph::builder(stream.device()).capture_with(|capture| {
            let record = |output| record_double(capture, kernels, &input, output);
            outputs[0].iter_mut().map(record).collect::<Result<_>>()
        })?;
        graph.replay(stream)?;
        stream.synchronize()?;
        Ok(Self { graph, nodes, input, outputs })
    }

    fn switch(&mut self, kernels: &Kernels, count: usize, set: usize) -> Result<()> {
        let mut layers = self.nodes.iter().zip(&mut self.outputs[set]).take(count);
        layers
            .try_for_each(|(&node, to)| set_double(&mut self.graph, node, kernels, &self.input, to))
    }
}

#[rstest]
fn a_change_and_the_next_replay_cost_the_same_in_a_graph_of_any_size(
    rig: Rig,
    #[values(false, true)] has_backlog: bool,
) -> Result<()> {
    const CHANGES: usize = 10;
    let (stream, kernels) = set_up(&rig)?;
    let cost = |count| -> Result<_> {
        let mut layers = Layers::new(&stream, &kernels, count)?;
        let latch = has_backlog.then(|| Latch::hold(&stream));
        layers.graph.replay(&stream)?;
        if !has_backlog {
            stream.synchronize()?;
        }
        let calls = rig.calls().count();
        let allocations = heap_allocations(|| {
            layers.switch(&kernels, CHANGES, 1).unwrap();
            layers.graph.replay(&stream).unwrap();
        });
        let calls = rig.calls().count() - calls;
        drop(latch);
        assert_eq!(stream.download(&layers.outputs[1][CHANGES - 1])?, [2; LEN]);
        Ok((allocations, calls))
    };
    let (small, large) = (cost(CHANGES)?, cost(30 * CHANGES)?);
    assert!(large.0 <= small.0 + 3 * CHANGES && large.0 < 30 * CHANGES, "{small:?}, {large:?}");
    assert!(large.1 <= small.1 + CHANGES, "{small:?}, {large:?}");
    Ok(())
}

#[rstest]
fn either_set_of_buffers_is_free_while_the_other_is_replayed(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let player = stream.fork()?;
    let mut layers = Layers::new(&player, &kernels, 4)?;
    for set in [1, 0, 1] {
        let latch = Latch::hold(&player);
        layers.graph.replay(&player)?;
        layers.switch(&kernels, 4, set)?;
        stream.fill(&mut layers.outputs[set][0], 5)?;
        stream.synchronize()?;
        stream.fill(&mut layers.outputs[1 - set][0], 6)?;
        latch.assert_blocks(|| stream.synchronize())?;

        let latch = Latch::hold(&player);
        layers.graph.replay(&player)?;
        assert_eq!(stream.download(&layers.outputs[1 - set][0])?, [6; LEN]);
        drop(latch);
        assert_eq!(stream.download(&layers.outputs[set][0])?, [2; LEN]);
    }
    Ok(())
}

#[rstest]
fn graphs_that_are_gone_cost_later_replays_nothing(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let streams = [stream.fork()?, stream.fork()?];
    let mut states = buffers(&stream, 200)?;
    let mut capture = || {
        Graph::capture(stream.device(), |it| states.iter_mut().try_for_each(|to| it.fill(to, 1)))
    };
    let mut pair = [capture()?, capture()?];
    // Each replay has the other's to wait for, once for each group of buffers that is ordered apart.
    let mut cost = || -> Result<usize> {
        let mut round = || {
            pair.iter_mut().zip(&streams).for_each(|(graph, on)| graph.replay(on).unwrap());
        };
        round();
        stream.device().synchronize()?;
        let _latch = Latch::hold(&streams[0]);
        Ok((0..3).map(|_| heap_allocations(&mut round)).min().unwrap())
    };
    let before = cost()?;
    let others = states.iter_mut().map(|to| Graph::capture(stream.device(), |it| it.fill(to, 0)));
    let others = others.collect::<Result<Vec<_>>>()?;
    assert!(cost()? > before + 4);
    drop(others);
    assert!(cost()? <= before);
    Ok(())
}
