//! Loops beside conditional nodes on other branches, which the driver cannot run at the same time.

use cuda_core::{Graph, Result, Stream};
use cuda_test_utils::{Rig, require, rig};
use rstest::rstest;

use crate::{has_cuda, set_up};

#[derive(Debug, Clone, Copy)]
enum Node {
    Condition,
    EmptyLoop,
    Loop,
    LoopInCondition,
}

fn twice(stream: &Stream, body: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
    let mut again = stream.alloc::<u32>(1)?;
    stream.fill(&mut again, 1)?;
    stream.repeat_while(&mut again, 2, |stream, _| body(stream))
}

#[rstest]
fn branches_with_any_conditional_nodes_give_the_right_counts(
    rig: Rig,
    #[values(Node::Condition, Node::EmptyLoop, Node::LoopInCondition)] first: Node,
    #[values(Node::Condition, Node::EmptyLoop, Node::Loop)] second: Node,
) -> Result<()> {
    const REPLAYS: u32 = 50;
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let yes = stream.upload(&[1u32])?.freeze()?;
    let nodes = [first, second, first];
    let mut counts = stream.zeros::<u32>(3)?.split([1; 3])?;
    let mut graph = Graph::capture(stream.device(), |capture| {
        let branches = [capture.fork()?, capture.fork()?, capture.clone()];
        for ((branch, node), count) in branches.iter().zip(nodes).zip(&mut counts) {
            let add = |body: &Stream| kernels.add_constant(body, count, 1);
            match node {
                Node::Condition => branch.when(&yes, add)?,
                Node::EmptyLoop => twice(branch, |_| Ok(()))?,
                Node::Loop => twice(branch, add)?,
                Node::LoopInCondition => branch.when(&yes, |body| twice(body, add))?,
            }
        }
        Ok(())
    })?;
    for _ in 0..REPLAYS {
        graph.replay(&stream)?;
    }
    for (node, count) in nodes.iter().zip(&counts) {
        let each = match node {
            Node::EmptyLoop => 0,
            Node::Condition => 1,
            Node::Loop | Node::LoopInCondition => 2,
        };
        assert_eq!(stream.download(count)?, [each * REPLAYS], "{node:?}");
    }
    Ok(())
}
