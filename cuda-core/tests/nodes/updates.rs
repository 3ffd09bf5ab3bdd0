//! Updating a graph that has conditional nodes, children or nodes that can be changed.

use cuda_core::{Buffer, ErrorKind, Graph, Result, Stream};
use cuda_test_utils::{Rig, require, rig};
use rstest::rstest;

use crate::single_changes::{record_offset, set_input};
use crate::{LEN, assert_refused, has_cuda, set_up};

#[rstest]
fn conditions_follow_their_new_words_and_limits(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let mut sum = stream.zeros::<u32>(LEN)?;
    let record = |capture: &Stream, sum: &mut Buffer<u32>, is_on: u32, turns: u32| {
        let (word, mut go) = capture.outside_capture(|it| {
            Ok::<_, cuda_core::Error>((it.upload(&[is_on])?, it.upload(&[1u32])?))
        })?;
        capture.fill(&mut *sum, 0)?;
        capture.repeat_while(&mut go, turns, |body, _| {
            kernels.add_constant(body, &mut *sum, 1)?;
            body.when(&word, |inner| kernels.add_constant(inner, &mut *sum, 100 * turns))
        })
    };
    let mut graph = Graph::capture(stream.device(), |it| record(it, &mut sum, 1, 2))?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [402; LEN]);
    for (is_on, turns, expected) in [(0, 5, 5), (1, 3, 903), (1, 0, 0), (1, 1, 101)] {
        graph.update(|it| record(it, &mut sum, is_on, turns))?;
        graph.replay(&stream)?;
        assert_eq!(stream.download(&sum)?, [expected; LEN]);
    }
    let other_body = graph.update(|it| {
        let mut go = it.outside_capture(|it| it.upload(&[1u32]))?;
        it.fill(&mut sum, 0)?;
        it.repeat_while(&mut go, 1, |body, _| kernels.add_constant(body, &mut sum, 7))
    });
    assert!(other_body.is_err());
    graph.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [101; LEN]);
    assert_eq!(rig.calls().count_of("cuGraphInstantiateWithFlags"), 1);
    Ok(())
}

#[rstest]
fn nodes_keep_their_names_and_stay_disabled(
    rig: Rig,
    #[values(false, true)] is_in_body: bool,
) -> Result<()> {
    require!(!is_in_body || has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let (go, mut output) = (stream.upload(&[1u32])?, stream.zeros(LEN)?);
    let (mut copied, mut filled) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let mut names = Vec::new();
    let mut record = |capture: &Stream, value: u32| {
        let input = capture.outside_capture(|it| it.upload(&[value; LEN]))?;
        let mut work = |it: &Stream| {
            let launch = record_offset(it, &kernels, &input, &mut output)?;
            names.push((
                launch,
                it.copy_node(&input, &mut copied)?,
                it.fill_node(&mut filled, value)?,
            ));
            Ok(())
        };
        if is_in_body {
            capture.when(&go, work)?
        } else {
            work(capture)?
        }
        Ok::<_, cuda_core::Error>(names[0])
    };
    let (mut graph, (launch, copy, fill)) =
        Graph::builder(stream.device()).capture_with(|it| record(it, 1))?;
    graph.replay(&stream)?;
    graph.set_enabled(fill, false)?;
    for value in [2, 3] {
        graph.update(|it| record(it, value).map(drop))?;
    }
    assert_eq!(names, [(launch, copy, fill); 3]);
    let values = |graph: &mut Graph| {
        graph.replay(&stream).unwrap();
        [&output, &copied, &filled].map(|buffer| stream.download(buffer).unwrap()[LEN - 1])
    };
    assert_eq!(values(&mut graph), [103, 3, 1]);

    let eights = stream.upload(&[8; LEN])?;
    set_input(&mut graph, launch, &eights)?;
    graph.set_copy_source(copy, &eights)?;
    graph.set_enabled(fill, true)?;
    assert_eq!(values(&mut graph), [108, 8, 3]);
    assert_eq!(rig.calls().count_of("cuGraphInstantiateWithFlags"), 1);
    Ok(())
}

#[rstest]
fn an_update_that_would_rename_a_node_is_refused(rig: Rig) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let (mut left, mut right) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let (mut graph, node) = Graph::builder(stream.device()).capture_with(|it| {
        it.fill(&mut left, 1)?;
        it.fill_node(&mut right, 2)
    })?;
    let moved = graph.update(|it| it.fill_node(&mut left, 3).and_then(|_| it.fill(&mut right, 4)));
    assert_refused(moved, ErrorKind::InvalidArgument, "same order");
    graph.set_fill_value(node, 5u32)?;
    graph.replay(&stream)?;
    assert_eq!([stream.download(&left)?, stream.download(&right)?], [[1; LEN], [5; LEN]]);
    Ok(())
}

#[rstest]
fn a_child_that_joins_unlike_branches_is_updated_whatever_its_buffers(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let mut sum = stream.zeros::<u32>(LEN)?;
    let mut record = |capture: &Stream, value: u32| {
        let mut left = capture.outside_capture(|it| it.zeros::<u32>(LEN))?;
        let mut right = capture.outside_capture(|it| it.zeros::<u32>(LEN))?;
        let mut child =
            Graph::capture(capture.device(), |it| kernels.add_pairs(it, &left, &right, &mut sum))?;
        capture.fork()?.fill(&mut left, value)?;
        kernels.add_constant(&capture.fork()?, &mut right, 10)?;
        capture.embed(&mut child)
    };
    let mut graph = Graph::capture(stream.device(), |it| record(it, 0))?;
    // These keep the host's allocator from putting each capture's buffers in the same places.
    let mut others = Vec::new();
    for value in 1..=12 {
        others.push(stream.zeros::<u32>(1)?.freeze()?);
        graph.update(|it| record(it, value))?;
    }
    graph.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [22; LEN]);
    Ok(())
}

#[rstest]
fn a_name_from_a_failed_update_is_refused_for_a_node_of_another_kind(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let (ones, mut words) = (stream.upload(&[1u32; LEN])?, stream.zeros::<u32>(LEN)?);
    let mut graph = Graph::capture(stream.device(), |it| it.fill_node(&mut words, 7).map(drop))?;
    let mut copy = None;
    assert!(graph.update(|it| it.copy_node(&ones, &mut words).map(|it| copy = Some(it))).is_err());
    let outcome = graph.set_copy_source(copy.unwrap(), &ones);
    assert_refused(outcome, ErrorKind::InvalidArgument, "an update that failed");
    graph.replay(&stream)?;
    assert_eq!(stream.download(&words)?, [7; LEN]);
    Ok(())
}
