//! Taking and giving back memory anywhere in a buffer.

use cuda_core::{
    ErrorKind, Graph, HandleTypes, HostBackup, Location, PagePool, Result, SleepContents, Stream,
};
use cuda_sys::CUresult;
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Latch, Rig, fail_each_call, stream};
use rstest::rstest;

use crate::support::*;

fn sparse(stream: &Stream, pages: Option<&PagePool>, len: usize) -> Result<Bytes> {
    let builder = Bytes::builder(stream).reserve_elements(16 * CHUNK);
    let mut buffer = pages.into_iter().fold(builder, |it, pages| it.page_pool(pages)).build()?;
    buffer.grow_uncommitted(len).map(|_| buffer)
}

fn mark(stream: &Stream, buffer: &mut Bytes, chunk: usize, value: u8) -> Result<()> {
    stream.fill(buffer.slice_mut(chunk * CHUNK..=chunk * CHUNK)?, value)
}

fn mark_of(stream: &Stream, buffer: &Bytes, chunk: usize) -> u8 {
    stream.download(buffer.slice(chunk * CHUNK..=chunk * CHUNK).unwrap()).unwrap()[0]
}

#[rstest]
fn a_commit_rounds_outwards_and_a_decommit_inwards(stream: Fixture<Stream>) -> Result<()> {
    let mut buffer = sparse(&stream, None, 7 * CHUNK + 100)?;
    let chunks = |buffer: &Bytes| buffer.mapped_bytes() / CHUNK - 1;
    assert_eq!((buffer.len(), chunks(&buffer)), (7 * CHUNK + 100, 0));
    buffer.commit(5..5)?;
    assert_eq!(chunks(&buffer), 0);
    buffer.commit(CHUNK - 1..=2 * CHUNK)?;
    assert_eq!(chunks(&buffer), 3);
    buffer.decommit(1..3 * CHUNK - 1)?;
    buffer.decommit(5..6)?;
    assert_eq!(chunks(&buffer), 2);
    buffer.commit(7 * CHUNK..)?;
    assert_eq!(chunks(&buffer), 3);
    buffer.decommit(7 * CHUNK..)?;
    assert_eq!(chunks(&buffer), 2, "the last chunk holds nothing else");

    stream.rig().calls().clear();
    buffer.commit(..CHUNK)?;
    buffer.decommit(3 * CHUNK..)?;
    assert_eq!(stream.rig().calls().count(), 0);
    refused(buffer.commit(..8 * CHUNK), ErrorKind::InvalidArgument, "");
    refused(buffer.decommit(..8 * CHUNK), ErrorKind::InvalidArgument, "");
    buffer.sleep(SleepContents::Discard)?;
    refused(buffer.commit(..), ErrorKind::Asleep, "wake");
    refused(buffer.decommit(..), ErrorKind::Asleep, "wake");
    Ok(())
}

#[rstest]
fn committed_chunks_keep_their_values_through_any_changes(
    stream: Fixture<Stream>,
    #[values(false, true)] is_pooled: bool,
) -> Result<()> {
    let pages = PagePool::builder(stream.device()).cap(32 * CHUNK).build()?;
    let mut buffer = sparse(&stream, is_pooled.then_some(&pages), 0)?;
    let (mut random, mut model) = (fastrand::Rng::with_seed(17), Vec::<Option<u8>>::new());
    for value in 0..150 {
        let start = random.usize(..=model.len());
        let end = random.usize(start..=model.len());
        let mut fresh = 0..0;
        match random.u8(..9) {
            0 | 1 if model.len() < 12 => {
                buffer.grow_uncommitted(2 * CHUNK)?;
                model.extend([None; 2]);
            }
            2 if model.len() < 12 => {
                buffer.grow(CHUNK)?;
                fresh = model.len()..model.len() + 1;
                model.push(None);
            }
            3 => {
                buffer.shrink((end - start).min(3) * CHUNK)?;
                model.truncate(buffer.len() / CHUNK);
            }
            4 => buffer.sleep(SleepContents::Save).and_then(|()| buffer.wake())?,
            5 | 6 => {
                buffer.decommit(start * CHUNK..end * CHUNK)?;
                model[start..end].fill(None);
            }
            _ => {
                buffer.commit(start * CHUNK..end * CHUNK)?;
                fresh = start..end;
            }
        }
        for (chunk, expected) in model.iter_mut().enumerate() {
            if expected.is_none() && fresh.contains(&chunk) {
                assert_eq!(mark_of(&stream, &buffer, chunk), 0);
                *expected = Some(value);
                mark(&stream, &mut buffer, chunk, value)?;
            } else if expected.is_none() {
                refused(mark(&stream, &mut buffer, chunk, 1), ErrorKind::InvalidArgument, "commit");
            }
        }
        for (chunk, expected) in model.iter().enumerate() {
            assert!(expected.is_none_or(|it| it == mark_of(&stream, &buffer, chunk)), "{value}");
        }
        let committed = model.iter().flatten().count();
        assert!((committed..=committed + 1).contains(&(buffer.mapped_bytes() / CHUNK)));
        assert_eq!(pages.usage()?.live, if is_pooled { buffer.mapped_bytes() } else { 0 });
    }
    Ok(())
}

#[rstest]
fn a_graph_goes_on_replaying_while_pages_come_and_go(stream: Fixture<Stream>) -> Result<()> {
    let pages = PagePool::builder(stream.device()).cap(3 * CHUNK).build()?;
    let (mut cache, other) = (sparse(&stream, Some(&pages), 4 * CHUNK)?, stream.fork()?);
    let mut capture = |chunk: usize| {
        Graph::capture(stream.device(), |it| mark(it, &mut cache, chunk, chunk as u8 + 1))
    };
    let graphs = [capture(0)?, capture(1)?, capture(2)?];
    for (chunk, mut graph) in graphs.into_iter().enumerate() {
        cache.commit(chunk * CHUNK..(chunk + 2) * CHUNK)?;
        refused(cache.commit(..), ErrorKind::OutOfMemory, "page pool");
        graph.replay(&other)?;
        assert_eq!(mark_of(&stream, &cache, chunk), chunk as u8 + 1);

        let latch = Latch::hold(&other);
        graph.replay(&other)?;
        latch.assert_blocks(|| cache.decommit(..))?;
        assert_eq!(pages.usage()?.live, CHUNK);
        refused(graph.replay(&other), ErrorKind::InvalidArgument, "not committed");
    }
    Ok(())
}

#[rstest]
fn replays_on_another_thread_never_meet_an_unmapped_chunk(stream: Fixture<Stream>) -> Result<()> {
    let (mut cache, other) = (sparse(&stream, None, 2 * CHUNK)?, stream.fork()?);
    let mut graph = Graph::capture(stream.device(), |capture| mark(capture, &mut cache, 1, 9))?;
    std::thread::scope(|scope| {
        let replays = scope.spawn(|| {
            (0..300).try_for_each(|_| match graph.replay(&other) {
                Err(error) if error.to_string().contains("not committed") => Ok(()),
                outcome => outcome,
            })
        });
        (0..30).try_for_each(|_| cache.decommit(..).and_then(|()| cache.commit(..)))?;
        replays.join().unwrap()
    })?;
    graph.replay(&other)?;
    assert_eq!(mark_of(&stream, &cache, 1), 9);
    Ok(())
}

#[rstest]
#[case::commit(|buffer: &mut Bytes| buffer.commit(..))]
#[case::decommit(|buffer: &mut Bytes| buffer.decommit(CHUNK..))]
#[case::grow(|buffer: &mut Bytes| buffer.grow_uncommitted(2 * CHUNK).map(drop))]
fn a_failed_change_leaves_the_buffer_as_it_was(
    #[case] change: fn(&mut Bytes) -> Result<()>,
    #[values(false, true)] is_pooled: bool,
) {
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let pages = PagePool::builder(stream.device()).cap(8 * CHUNK).build().unwrap();
        let mut buffer = sparse(&stream, is_pooled.then_some(&pages), 5 * CHUNK).unwrap();
        for chunk in [0, 2, 4] {
            buffer.commit(chunk * CHUNK..=chunk * CHUNK).unwrap();
            mark(&stream, &mut buffer, chunk, chunk as u8 + 1).unwrap();
        }
        if sweep.attempt(|| change(&mut buffer)).is_err() {
            assert_eq!((buffer.len(), buffer.mapped_bytes()), (5 * CHUNK, 4 * CHUNK));
            assert!(mark(&stream, &mut buffer, 3, 0).is_err());
            assert_eq!([2, 4].map(|chunk| mark_of(&stream, &buffer, chunk)), [3, 5]);
            change(&mut buffer).unwrap();
        }
        assert_eq!(mark_of(&stream, &buffer, 0), 1);
    });
    assert!(calls > 2);
}

#[test]
fn a_buffer_on_the_host_or_an_exported_one_stays_wholly_committed() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let builder =
        || Bytes::builder(&rig.device().new_stream().unwrap()).reserve_elements(4 * CHUNK);
    let mut on_host = builder().location(Location::Host).build()?;
    let mut exported = builder().exportable(HandleTypes::FILE_DESCRIPTOR).build()?;
    on_host.grow(CHUNK)?;
    exported.grow_uncommitted(2 * CHUNK)?;
    assert!(exported.export().is_err(), "its placeholder would stay mapped elsewhere");
    exported.commit(..)?;
    let _export = exported.export()?;
    for (mut buffer, kind) in [(on_host, ErrorKind::NotSupported), (exported, ErrorKind::InUse)] {
        refused(buffer.decommit(..), kind, "is committed");
        refused(buffer.grow_uncommitted(CHUNK), kind, "is committed");
    }
    Ok(())
}

#[test]
fn a_buffer_that_cannot_be_mapped_again_bars_its_graphs_and_spares_its_pool() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let stream = rig.device().new_stream()?;
    let pages = PagePool::builder(stream.device()).cap(8 * CHUNK).build()?;
    let mut buffer = sparse(&stream, Some(&pages), 3 * CHUNK)?;
    let neighbour = stamped(&stream, &Bytes::builder(&stream).page_pool(&pages), 64)?;
    let mut graph = Graph::capture(stream.device(), |capture| mark(capture, &mut buffer, 0, 1))?;
    rig.calls().fail_always("cuMemMap", CUresult::CUDA_ERROR_UNKNOWN);
    assert!(buffer.commit(CHUNK..2 * CHUNK).is_err());
    rig.calls().stop_failing();
    pages.sleep(SleepContents::Save).and_then(|()| pages.wake())?;
    let outcomes = [
        graph.replay(&stream),
        mark(&stream, &mut buffer, 0, 1),
        buffer.commit(..),
        buffer.shrink(CHUNK),
        buffer.grow(CHUNK).map(drop),
        buffer.sleep(SleepContents::Save),
    ];
    for outcome in outcomes {
        refused(outcome, ErrorKind::Other, "lost its memory");
    }
    assert_eq!(pages.usage()?.live, CHUNK);
    assert_stamped(&stream, &neighbour, 64);
    Ok(())
}

#[rstest]
fn what_is_not_committed_is_not_saved_when_the_pool_sleeps(stream: Fixture<Stream>) -> Result<()> {
    let pages = PagePool::builder(stream.device()).cap(3 * CHUNK).build()?;
    let (mut buffer, backup) =
        (sparse(&stream, Some(&pages), 8 * CHUNK)?, HostBackup::new(stream.device(), 2 * CHUNK));
    for chunk in [1, 6] {
        buffer.commit(chunk * CHUNK..=chunk * CHUNK)?;
        mark(&stream, &mut buffer, chunk, chunk as u8)?;
    }
    pages.sleep_to(&backup)?;
    pages.wake()?;
    refused(mark(&stream, &mut buffer, 7, 0), ErrorKind::InvalidArgument, "not committed");
    assert_eq!([1, 6].map(|chunk| mark_of(&stream, &buffer, chunk)), [1, 6]);
    Ok(())
}
