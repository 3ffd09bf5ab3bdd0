//! Work on the host, in the order of a pinned buffer's uses.

use std::sync::{Arc, mpsc};

use cuda_core::{ErrorKind, Graph, MIB, MemoryResource, PinnedCache, Result, Stream};
use cuda_test_utils::{Latch, Rig, isolated, require, rig};
use rstest::rstest;

use crate::{LEN, assert_refused, has_cuda, set_up};

fn pinned(stream: &Stream) -> Result<cuda_core::Buffer<u32>> {
    stream.zeros_in(&PinnedCache::new(stream.device(), 4 * MIB), LEN)
}

#[rstest]
fn it_is_ordered_as_a_write_across_streams(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let (host, reader, mut staged) = (stream.fork()?, stream.fork()?, pinned(&stream)?);
    let (threes, mut result) = (stream.upload(&[3u32; LEN])?, stream.zeros::<u32>(LEN)?);
    let latch = Latch::hold(&stream);
    stream.copy(&threes, &mut staged)?;
    host.run_on_host(staged.slice_mut(1..)?, |words| words.iter_mut().for_each(|word| *word *= 7))?;
    reader.copy(&staged, &mut result)?;
    let expected = [vec![3], vec![21; LEN - 1]].concat();
    assert_eq!(latch.assert_blocks(|| staged.host_slice().map(<[_]>::to_vec))?, expected);
    assert_eq!(stream.download(&result)?, expected);
    Ok(())
}

#[rstest]
fn a_dropped_buffer_is_not_reused_under_it(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let (cache, other, (tell, seen)) =
        (PinnedCache::new(stream.device(), 4 * MIB), stream.fork()?, mpsc::channel());
    let mut staged = cache.alloc::<u32>(&stream, LEN)?;
    staged.host_slice_mut()?.fill(5);
    let latch = Latch::hold(&stream);
    stream.run_on_host(&mut staged, move |words| _ = tell.send(words.to_vec()))?;
    drop(staged);
    cache.alloc::<u32>(&other, LEN)?.host_slice_mut()?.fill(9);
    latch.release();
    assert_eq!(seen.recv().unwrap(), [5; LEN]);
    Ok(())
}

#[rstest]
fn a_graph_runs_it_at_each_replay_and_then_lets_it_go(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (mut staged, mut words, witness) =
        (pinned(&stream)?, stream.zeros::<u32>(LEN)?, Arc::new(()));
    let (kept, mut runs) = (witness.clone(), 0);
    let mut child = Graph::capture(stream.device(), |capture| {
        kernels.add_constant(capture, &mut words, 100)?;
        capture.copy(&words, &mut staged)?;
        capture.run_on_host(&mut staged, move |words| {
            runs += Arc::strong_count(&kept).min(1) as u32;
            words.iter_mut().for_each(|word| *word += runs);
        })?;
        capture.copy(&staged, &mut words)
    })?;
    let mut parent = Graph::capture(stream.device(), |capture| capture.embed(&mut child))?;
    assert_eq!(staged.host_slice().unwrap_err().kind(), ErrorKind::InUse);
    child.replay(&stream)?;
    drop((child, staged));
    (0..2).try_for_each(|_| parent.replay(&stream.fork()?))?;
    assert_eq!(stream.download(&words)?, [306; LEN]);
    drop(parent);
    assert_eq!(Arc::strong_count(&witness), 1);
    Ok(())
}

#[rstest]
fn a_panic_spares_later_replays_and_driver_calls_are_refused(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let (mut staged, inside, (tell, outcomes)) =
        (pinned(&stream)?, stream.clone(), mpsc::channel());
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.run_on_host(&mut staged, move |words| {
            words[0] += 1;
            _ = tell.send(inside.synchronize().is_err());
            panic!("my own");
        })
    })?;
    (0..2).try_for_each(|_| graph.replay(&stream))?;
    assert_refused(stream.synchronize(), ErrorKind::Aborted, "my own");
    assert_eq!(staged.with_host_slice(|words| words[0])?, 2);
    assert_eq!(Vec::from_iter(outcomes.try_iter()), [true, true]);
    Ok(())
}

#[rstest]
fn it_needs_pinned_memory_and_a_place_outside_bodies(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let (mut word, mut staged) = (stream.zeros::<u32>(1)?, pinned(&stream)?);
    assert_refused(stream.run_on_host(&mut word, |_| ()), ErrorKind::NotSupported, "pinned");
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let captured = Graph::capture(stream.device(), |it| {
        it.when(&word, |body| body.run_on_host(&mut staged, |_| ()))
    });
    assert_refused(captured, ErrorKind::Capture, "work on the host");
    Ok(())
}

#[test]
fn it_does_not_run_after_a_fault() {
    isolated(|| {
        let rig = rig();
        let (stream, kernels) = set_up(&rig).unwrap();
        let (mut staged, (tell, ran)) = (pinned(&stream).unwrap(), mpsc::channel());
        // The fault may show at once, and then nothing is queued.
        _ = kernels
            .fault(&stream)
            .and_then(|()| stream.run_on_host(&mut staged, move |_| _ = tell.send(())));
        assert!(stream.synchronize().is_err());
        assert!(ran.recv().is_err());
        // A lost context gives nothing back.
        std::mem::forget((staged, stream, kernels, rig));
    });
}
