//! Changing one argument or the grid of a launch, in any place that a launch can be.

use cuda_core::{Arena, Buffer, ErrorKind, Graph, GraphPool, Grid, Indirect, LaunchNode};
use cuda_core::{Result, SleepContents, Stream};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Latch, Rig, require, rig};
use rstest::rstest;

use crate::launch_nodes::{record_double, set_double};
use crate::{LEN, assert_refused, has_cuda, set_up};

/// Writes `input` plus 100 to `output`, by way of a temporary that holds the 100.
pub(crate) fn record_offset(
    capture: &Stream,
    kernels: &Kernels,
    input: &Buffer<u32>,
    output: &mut Buffer<u32>,
) -> Result<LaunchNode> {
    let mut hundreds = capture.alloc::<u32>(LEN)?;
    capture.fill(&mut hundreds, 100)?;
    let arguments = (&hundreds, input, output, LEN);
    // SAFETY: each buffer has `LEN` words.
    unsafe { capture.launch_node(&kernels.add_pairs, Grid::for_len(LEN), arguments) }
}

pub(crate) fn set_input(graph: &mut Graph, node: LaunchNode, input: &Buffer<u32>) -> Result<()> {
    // SAFETY: the buffer has `LEN` words.
    unsafe { graph.set_argument(node, 1, input) }
}

#[rstest]
fn an_argument_and_the_grid_change_beside_a_pools_temporary(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let pool = GraphPool::builder(stream.device()).build()?;
    let (ones, mut first) = (stream.upload(&[1; LEN])?, stream.zeros(LEN)?);
    let (mut second, mut third) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let options = Graph::builder(stream.device()).pool(&pool);
    let (mut graph, node) =
        options.capture_with(|it| record_offset(it, &kernels, &ones, &mut first))?;
    let twos = stream.upload(&[2; LEN])?;
    graph.replay(&stream)?;
    let latch = Latch::hold(&stream);
    graph.replay(&stream)?;
    set_input(&mut graph, node, &twos)?;
    drop((ones, twos));
    // SAFETY: each buffer has `LEN` words, and the kernel passes over the spare threads.
    unsafe {
        graph.set_argument(node, 2, &mut second)?;
        graph.set_argument(node, 3, LEN - 8)?;
        graph.replay(&stream)?;
        graph.set_grid(node, Grid::new(1, 32))?;
        graph.set_argument(node, 3, 32usize)?;
        graph.set_argument(node, 2, &mut third)?;
    }
    graph.replay(&stream)?;
    latch.release();
    assert_eq!(stream.download(&first)?, [101; LEN]);
    assert_eq!(stream.download(&second)?, [vec![102; LEN - 8], vec![0; 8]].concat());
    assert_eq!(stream.download(&third)?, [vec![102; 32], vec![0; LEN - 32]].concat());
    Ok(())
}

#[rstest]
fn a_buffer_stays_held_while_any_argument_names_it(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (ones, fives) = (stream.upload(&[1; LEN])?, stream.upload(&[5u32; LEN])?);
    let mut sum = stream.zeros(LEN)?;
    let (mut graph, node) = Graph::builder(stream.device())
        .capture_with(|it| record_double(it, &kernels, &ones, &mut sum))?;
    set_input(&mut graph, node, &fives)?;
    let ones = ones.split([LEN]).unwrap_err().value;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [6; LEN]);
    // SAFETY: the buffer has `LEN` words.
    unsafe { graph.set_argument(node, 0, &fives)? };
    ones.split([LEN])?;
    Ok(())
}

#[rstest]
fn an_argument_that_does_not_fit_is_refused_and_changes_nothing(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (mut words, mut hidden) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let (mut graph, node) = Graph::builder(stream.device()).capture_with(|it| {
        it.fork()?.fill(&mut hidden, 1)?;
        let arguments = (&mut words, Indirect(0u8), 7u32, LEN);
        // SAFETY: the buffer has `LEN` words.
        unsafe { it.launch_node(&kernels.add_constant, Grid::for_len(LEN), arguments) }
    })?;
    let refused = |outcome, words| assert_refused::<()>(outcome, ErrorKind::InvalidArgument, words);
    // SAFETY: each is refused.
    unsafe {
        refused(graph.set_argument(node, 4, 1u32), "has 4 arguments");
        refused(graph.set_argument(node, usize::MAX, 1u32), "has 4 arguments");
        refused(graph.set_argument(node, 2, 1u64), "is 4 bytes, and cannot become 8");
        refused(graph.set_argument(node, 1, 1u32), "is an `Indirect`");
        refused(graph.set_argument(node, 1, Indirect(&hidden)), "another branch");
        refused(graph.set_grid(node, Grid::for_len(0)), "set_enabled");
        refused(graph.set_grid(node, Grid::new(1, 4096)), "threads per block");
        refused(graph.set_grid(node, Grid::for_len(LEN).cooperative()), "only in its extents");
    }
    graph.replay(&stream)?;
    assert_eq!(stream.download(&words)?, [7; LEN]);
    Ok(())
}

#[rstest]
fn a_replay_is_refused_only_while_an_argument_is_asleep_or_discarded(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let arena = Arena::builder(stream.device()).build()?;
    let (ones, mut output) = (stream.upload(&[1; LEN])?, stream.zeros(LEN)?);
    let sleepy = stream.upload_in(&arena, &[2; LEN])?;
    let (mut graph, node) = Graph::builder(stream.device())
        .capture_with(|it| record_offset(it, &kernels, &sleepy, &mut output))?;
    graph.replay(&stream)?;
    arena.sleep(SleepContents::Discard)?;
    assert_refused(graph.replay(&stream), ErrorKind::Asleep, "asleep");
    set_input(&mut graph, node, &ones)?;
    graph.replay(&stream)?;
    assert_refused(set_input(&mut graph, node, &sleepy), ErrorKind::Asleep, "asleep");
    arena.wake()?;
    set_input(&mut graph, node, &sleepy)?;
    assert_refused(graph.replay(&stream), ErrorKind::Discarded, "lost");
    assert_eq!(stream.download(&output)?, [101; LEN]);
    Ok(())
}

#[rstest]
fn a_launch_in_a_body_changes_at_any_depth(rig: Rig, #[values(1, 2)] depth: u32) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let (mut go, mut output) = (stream.upload(&[1u32])?, stream.zeros(LEN)?);
    let (ones, mut beside) = (stream.upload(&[1; LEN])?, stream.zeros::<u32>(LEN)?);
    let mut node = None;
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.fork()?.fill(&mut beside, 3)?;
        capture.repeat_while(&mut go, 2, |body, go| {
            let mut record = |it: &Stream| {
                record_offset(it, &kernels, &ones, &mut output).map(|it| node = Some(it))
            };
            if depth == 1 { record(body) } else { body.when(&go, record) }
        })
    })?;
    let node = node.unwrap();
    graph.replay(&stream)?;
    assert_eq!(stream.download(&output)?, [101; LEN]);
    assert_refused(set_input(&mut graph, node, &beside), ErrorKind::InvalidArgument, "branch");

    let (player, mut later) = (stream.fork()?, stream.zeros(LEN)?);
    let latch = Latch::hold(&stream);
    stream.fill(&mut later, 7)?;
    set_input(&mut graph, node, &later)?;
    graph.replay(&player)?;
    latch.release();
    assert_eq!(stream.download(&output)?, [107; LEN]);
    ones.split([LEN])?;

    graph.set_enabled(node, false)?;
    stream.fill(&mut output, 0)?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&output)?, [0; LEN]);
    Ok(())
}

#[rstest]
fn a_child_is_embedded_as_its_changes_have_left_it(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let [ones, twos, threes] = [1, 2, 3].map(|value| stream.upload(&[value; LEN]).unwrap());
    let (mut doubled, mut copied) = (stream.zeros(LEN)?, stream.zeros::<u32>(LEN)?);
    let mut filled = stream.zeros::<u32>(LEN)?;
    let (mut child, (launch, copy, fill)) = Graph::builder(stream.device()).capture_with(|it| {
        let launch = record_double(it, &kernels, &ones, &mut doubled)?;
        let copy = it.copy_node(&ones, &mut copied)?;
        it.fill_node(&mut filled, 1).map(|fill| (launch, copy, fill))
    })?;
    set_double(&mut child, launch, &kernels, &twos, &mut doubled)?;
    child.set_copy_source(copy, &twos)?;
    child.set_fill_value(fill, 9u32)?;
    drop(ones);
    let mut parent = Graph::capture(stream.device(), |it| it.embed(&mut child))?;
    set_double(&mut child, launch, &kernels, &threes, &mut doubled)?;
    drop(twos);
    let _others = [stream.zeros::<u32>(LEN)?, stream.zeros(LEN)?];
    parent.replay(&stream)?;
    for (buffer, value) in [(&doubled, 4), (&copied, 2), (&filled, 9)] {
        assert_eq!(stream.download(buffer)?, [value; LEN]);
    }
    child.replay(&stream)?;
    assert_eq!(stream.download(&doubled)?, [6; LEN]);
    Ok(())
}
