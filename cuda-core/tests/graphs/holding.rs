//! A graph keeps what it uses.

use cuda_core::{Arena, ErrorKind, Graph, MIB, MemoryResource, PlainPinned, Pool, Result};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Fixture, Latch, Rig, pool, rig};
use rstest::rstest;

use crate::{LEN, set_up};

#[rstest]
fn replay_is_right_after_its_buffers_module_and_host_source_are_dropped(
    rig: Rig,
    pool: Fixture<Pool>,
) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let (kernels, mut host) = (Kernels::load(&rig)?, vec![20u32; LEN]);
    let (input, mut pooled) = (stream.upload(&[1u32; LEN])?, pool.alloc::<u32>(&stream, LEN)?);
    let mut output = stream.zeros::<u32>(LEN)?;
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.upload_into(&host, &mut pooled)?;
        kernels.add_pairs(capture, &input, &pooled, &mut output)
    })?;
    host.fill(0);
    drop((kernels, host, input, pooled));
    // These would take the dropped buffers' places.
    let mut others = [stream.alloc::<u32>(LEN)?, pool.alloc(&stream, LEN)?];
    others.iter_mut().try_for_each(|other| stream.fill(other, 500))?;

    graph.replay(&stream)?;
    assert_eq!(stream.download(&output)?, [21; LEN]);
    assert_eq!(stream.download(&others[1])?, [500; LEN]);
    Ok(())
}

#[rstest]
fn dropping_the_graph_frees_what_only_it_held(rig: Rig, pool: Fixture<Pool>) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let mut buffer = pool.alloc::<u8>(&stream, MIB)?;
    let mut graph = Graph::capture(stream.device(), |capture| capture.fill(&mut buffer, 1))?;
    graph.replay(&stream)?;
    drop(buffer);
    assert_eq!(pool.stats()?.live, MIB);
    graph.close()?;
    assert_eq!(pool.stats()?.live, 0);
    Ok(())
}

#[rstest]
fn a_buffer_is_back_on_the_fast_path_once_its_graph_is_gone(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let mut buffer = stream.zeros::<u8>(8)?;
    Graph::capture(stream.device(), |capture| capture.fill(&mut buffer, 1))?
        .replay(&stream.fork()?)?;
    rig.calls().clear();
    stream.fill(&mut buffer, 2)?;
    assert_eq!(rig.calls().count_of("cuEventRecord"), 0);
    assert_eq!(stream.download(&buffer)?, [2; 8]);
    Ok(())
}

#[rstest]
fn the_host_cannot_hold_a_slice_that_a_replay_could_change(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let pinned = PlainPinned::new();
    let (mut input, mut output) =
        (pinned.alloc::<u32>(&stream, LEN)?, pinned.alloc::<u32>(&stream, LEN)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        kernels.add_pairs(capture, &input, &input, &mut output)
    })?;
    for value in 1..4 {
        input.with_host_slice(|words| words.fill(value))?;
        graph.replay(&stream)?;
        assert_eq!(output.host_slice().unwrap_err().kind(), ErrorKind::InUse);
        output.with_host_slice(|sums| {
            assert_eq!(sums, [2 * value; LEN]);
            assert_eq!(graph.replay(&stream).unwrap_err().kind(), ErrorKind::InUse);
        })?;
    }
    drop(graph);
    assert_eq!(output.host_slice()?, [6; LEN]);
    Ok(())
}

#[rstest]
fn an_update_takes_the_new_buffers_and_lets_go_of_the_old(
    rig: Rig,
    pool: Fixture<Pool>,
) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (mut old, mut new) = (pool.alloc::<u32>(&stream, LEN)?, stream.zeros::<u32>(LEN)?);
    stream.fill(&mut old, 0)?;
    let mut graph =
        Graph::capture(stream.device(), |capture| kernels.add_constant(capture, &mut old, 1))?;
    graph.replay(&stream)?;

    let refusal =
        graph.update(|capture| (0..2).try_for_each(|_| kernels.add_constant(capture, &mut new, 9)));
    assert!(refusal.unwrap_err().to_string().contains("differ in shape"));
    graph.replay(&stream)?;

    graph.update(|capture| kernels.add_constant(capture, &mut new, 5))?;
    graph.replay(&stream)?;
    assert_eq!((stream.download(&old)?, stream.download(&new)?), (vec![2; LEN], vec![5; LEN]));
    drop(old);
    assert_eq!(pool.stats()?.live, 0);
    Ok(())
}

#[rstest]
fn a_graph_dropped_with_a_replay_pending_waits_for_it(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let mut output = stream.zeros::<u32>(LEN)?;
    let mut graph = Graph::capture(stream.device(), |capture| {
        let mut scratch = capture.zeros::<u32>(LEN)?;
        kernels.add_constant(capture, &mut scratch, 3)?;
        capture.copy(&scratch, &mut output)
    })?;
    graph.upload(&stream)?;
    let latch = Latch::hold(&stream);
    graph.replay(&stream)?;
    latch.assert_blocks(|| drop(graph));
    assert!(stream.is_idle()?);
    assert_eq!(stream.download(&output)?, [3; LEN]);
    Ok(())
}

#[rstest]
fn a_replay_is_refused_while_a_buffers_arena_sleeps(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let arena = Arena::builder(stream.device()).build()?;
    let mut counter = arena.alloc::<u32>(&stream, LEN)?;
    stream.fill(&mut counter, 0)?;
    let mut graph =
        Graph::capture(stream.device(), |capture| kernels.add_constant(capture, &mut counter, 1))?;
    graph.replay(&stream)?;
    arena.sleep(cuda_core::SleepContents::Save)?;
    assert_eq!(graph.replay(&stream).unwrap_err().kind(), ErrorKind::Asleep);
    arena.wake()?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&counter)?, [2; LEN]);
    Ok(())
}
