//! A buffer that a change has taken out of a graph is its owner's again, while the replays still run.

use cuda_core::{Buffer, Graph, KIB, MemoryResource, PinnedCache, Result, Stream, ViewMut};
use cuda_test_utils::{Latch, Rig, rig};
use rstest::rstest;

use crate::{LEN, set_up};

/// A graph whose replay is to fill `target` with sevens once the latch opens, and which has another
/// target by now.
fn replayed_and_changed(stream: &Stream, mut target: ViewMut<'_, u32>) -> Result<(Graph, Latch)> {
    let sevens = stream.upload(&vec![7; target.len()])?;
    let mut next = match target.view().kind().is_host_visible() {
        true => PinnedCache::new(stream.device(), 64 * KIB).alloc(stream, target.len())?,
        false => stream.alloc(target.len())?,
    };
    // On a GPU, the first copy may wait for the device.
    stream.copy(&sevens, &mut stream.alloc(sevens.len())?)?;
    let (mut graph, node) =
        Graph::builder(stream.device()).capture_with(|it| it.copy_node(&sevens, &mut next))?;
    let player = stream.fork()?;
    graph.replay(&player)?;
    player.synchronize()?;
    graph.set_copy_target(node, &mut target)?;
    let latch = Latch::hold(&player);
    graph.replay(&player)?;
    graph.set_copy_target(node, &mut next)?;
    Ok((graph, latch))
}

/// Queues a read of `words`, which `latch` holds up, and gives what that saw.
fn read_before(latch: Latch, reader: &Stream, words: cuda_core::View<'_, u32>) -> Result<Vec<u32>> {
    let mut seen = reader.alloc(words.len())?;
    reader.copy(words, &mut seen)?;
    latch.release();
    reader.download(&seen)
}

#[rstest]
fn its_tail_is_reused_only_after_the_replay(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let mut rows = stream.zeros::<u32>(2 * LEN)?;
    let (_graph, latch) = replayed_and_changed(&stream, rows.view_mut())?;
    rows.truncate(LEN)?;
    let reused = stream.zeros::<u32>(LEN)?;
    assert_eq!(read_before(latch, &stream, rows.view())?, [7; LEN]);
    assert_eq!(stream.download(&reused)?, [0; LEN]);
    Ok(())
}

#[rstest]
fn its_parts_and_its_frozen_form_follow_the_replay(
    rig: Rig,
    #[values(false, true)] freezes: bool,
    #[values(false, true)] is_read_at_home: bool,
) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let reader = if is_read_at_home { stream.clone() } else { stream.fork()? };
    let mut rows: Buffer<u32> = stream.zeros(2 * LEN)?;
    // A stream that has read it before must wait too.
    reader.copy(&rows, &mut reader.alloc(2 * LEN)?)?;
    let (_graph, latch) = replayed_and_changed(&stream, rows.view_mut())?;
    let seen = match freezes {
        true => read_before(latch, &reader, rows.freeze()?.slice(LEN..)?.view())?,
        false => read_before(latch, &reader, rows.split_at(LEN)?.1.view())?,
    };
    assert_eq!(seen, [7; LEN]);
    Ok(())
}

#[rstest]
fn a_host_slice_waits_for_the_replay(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let mut reply = PinnedCache::new(stream.device(), 64 * KIB).alloc::<u32>(&stream, LEN)?;
    let (_graph, latch) = replayed_and_changed(&stream, reply.view_mut())?;
    assert_eq!(latch.assert_blocks(|| reply.host_slice().map(<[u32]>::to_vec))?, [7; LEN]);
    Ok(())
}

#[rstest]
fn registered_storage_comes_back_after_the_replay(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let mut reply = stream.register(vec![0u32; 8 * KIB])?;
    let (_graph, latch) = replayed_and_changed(&stream, reply.view_mut())?;
    assert!(latch.assert_blocks(|| reply.into_inner())? == [7; 8 * KIB]);
    Ok(())
}

#[rstest]
fn a_graph_that_a_callback_has_dropped_holds_nothing(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let mut rows = stream.zeros::<u32>(2 * LEN)?;
    let mut graph = Graph::capture(stream.device(), |it| it.fill(&mut rows, 7))?;
    graph.replay(&stream)?;
    let (dropped, heard) = std::sync::mpsc::channel();
    stream.add_callback(move |_| {
        drop(graph);
        _ = dropped.send(());
    })?;
    heard.recv().unwrap();
    rows.truncate(LEN)?;
    assert_eq!(stream.download(&rows)?, [7; LEN]);
    Ok(())
}
