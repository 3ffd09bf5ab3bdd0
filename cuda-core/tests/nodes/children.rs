//! One graph inside another.

use cuda_core::{Buffer, ErrorKind, Event, Graph, GraphBuilder, GraphPool, Result};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Latch, Rig, require, rig};
use rstest::rstest;

use crate::launch_nodes::record_double;
use crate::{LEN, assert_refused, has_cuda, set_up};

/// Adds twice `step` to `sum`, through temporaries.
fn adder(
    builder: GraphBuilder,
    kernels: &Kernels,
    step: &Buffer<u32>,
    sum: &mut Buffer<u32>,
) -> Result<Graph> {
    builder.capture(|capture| {
        let (mut twice, mut next) = (capture.alloc(LEN)?, capture.alloc(LEN)?);
        kernels.add_pairs(capture, step, step, &mut twice)?;
        kernels.add_pairs(capture, &twice, &*sum, &mut next)?;
        capture.copy(&next, sum)
    })
}

#[rstest]
fn a_parent_takes_over_all_that_its_child_holds(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (ones, mut sum) = (stream.upload(&[1u32; LEN])?, stream.zeros::<u32>(LEN)?);
    let mut child = adder(Graph::builder(stream.device()), &kernels, &ones, &mut sum)?;
    let mut parent = Graph::capture(stream.device(), |capture| {
        let branch = capture.fork()?;
        capture.fill(&mut sum, 10)?;
        capture.embed(&mut child)?;
        branch.embed(&mut child)
    })?;
    drop((child, ones, kernels));
    let mut other = Graph::capture(stream.device(), |it| it.zeros::<u32>(4 * LEN).map(drop))?;
    let _zeros = stream.zeros::<u32>(LEN)?;
    other.replay(&stream.fork()?)?;
    parent.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [14; LEN]);
    Ok(())
}

#[rstest]
fn parent_and_child_take_turns_with_the_childs_temporaries(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let other = stream.fork()?;
    let mut child = Graph::capture(stream.device(), |it| it.zeros::<u32>(LEN).map(drop))?;
    let latch = Latch::hold(&stream);
    child.replay(&stream)?;
    let mut parent = Graph::capture(stream.device(), |capture| capture.embed(&mut child))?;
    parent.replay(&other)?;
    assert!(!other.is_idle()?);
    latch.release();
    other.synchronize()?;

    let latch = Latch::hold(&other);
    parent.replay(&other)?;
    child.replay(&stream)?;
    assert!(!stream.is_idle()?);
    latch.release();
    Ok(())
}

#[rstest]
fn a_loop_repeats_a_child_from_a_pool(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let (ones, mut sum, mut go) =
        (stream.upload(&[1u32; LEN])?, stream.zeros(LEN)?, stream.upload(&[1u32])?);
    let pool = GraphPool::builder(stream.device()).build()?;
    let mut child = adder(Graph::builder(stream.device()).pool(&pool), &kernels, &ones, &mut sum)?;
    let mut parent = Graph::capture(stream.device(), |it| {
        it.repeat_while(&mut go, 5, |body, _| body.embed(&mut child))
    })?;
    pool.sleep()?;
    assert_eq!(parent.replay(&stream).unwrap_err().kind(), ErrorKind::Asleep);
    pool.wake()?;
    parent.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [10; LEN]);
    Ok(())
}

#[rstest]
fn a_child_that_cannot_be_copied_is_refused_with_the_reason(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let (device, go) = (stream.device(), stream.upload(&[1u32])?);
    let (ones, mut sum) = (stream.upload(&[1u32; LEN])?, stream.zeros::<u32>(LEN)?);
    let (pool, mut event) = (GraphPool::builder(device).build()?, Event::timed(device)?);
    let mut pooled = adder(Graph::builder(device).pool(&pool), &kernels, &ones, &mut sum)?;
    let mut conditional = Graph::capture(device, |it| it.when(&go, |_| Ok(())))?;
    let mut timed = Graph::capture(device, |it| event.record(it))?;
    let (mut changed, node) =
        Graph::builder(device).capture_with(|it| record_double(it, &kernels, &ones, &mut sum))?;
    changed.set_enabled(node, false)?;
    assert_refused(stream.embed(&mut timed), ErrorKind::Capture, "needs the stream of a capture");
    let mut parent = Graph::builder(device).pool(&pool).capture(|capture| {
        assert_refused(capture.embed(&mut pooled), ErrorKind::InvalidArgument, "same pool");
        assert_refused(capture.embed(&mut conditional), ErrorKind::InvalidArgument, "conditional");
        assert_refused(capture.embed(&mut changed), ErrorKind::InvalidArgument, "disabled");
        assert_refused(
            capture.when(&go, |body| body.embed(&mut timed)),
            ErrorKind::Capture,
            "timed event",
        );
        capture.fill(&mut sum, 3)
    })?;
    parent.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [3; LEN]);
    Ok(())
}

#[rstest]
fn a_child_keeps_to_its_parents_partition(rig: Rig) -> Result<()> {
    cuda_test_utils::require!(crate::has_cuda(&rig, 5), "needs CUDA 12.5");
    let (stream, kernels) = set_up(&rig)?;
    let (device, mut words) = (stream.device(), stream.zeros::<u32>(LEN)?);
    let parts = device.partition(&[16, 16])?;
    let within = |part: usize| Graph::builder(device).partition(&parts[part]);
    let mut child = |options: cuda_core::GraphBuilder| {
        options.capture(|it| kernels.add_constant(it, &mut words, 1))
    };
    let mut escaping = [child(Graph::builder(device))?, child(within(1))?];
    let mut confined = child(within(0))?;
    let mut parent = within(0).capture(|capture| {
        for child in &mut escaping {
            assert_refused(capture.embed(child), ErrorKind::InvalidArgument, "partition");
        }
        capture.embed(&mut confined)
    })?;
    parent.replay(&stream)?;
    Graph::capture(device, |whole| whole.embed(&mut confined))?.replay(&stream)?;
    assert_eq!(stream.download(&words)?, [2; LEN]);
    Ok(())
}
