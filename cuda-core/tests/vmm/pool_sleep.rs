//! A page pool that sleeps with its buffers.

use cuda_core::{ErrorKind, Graph, Location, PagePool, Result, SleepContents, Stream};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Latch, Rig, stream};
use rstest::rstest;

use crate::support::*;

const LEN: usize = CHUNK + 100;

/// A pool with an idle chunk, and two buffers of two chunks each.
fn set_up(stream: &Stream) -> Result<(PagePool, [Bytes; 2])> {
    let pages = PagePool::builder(stream.device()).cap(8 * CHUNK).build()?;
    pages.prefill(5 * CHUNK)?;
    let builder = Bytes::builder(stream).reserve_elements(4 * CHUNK).page_pool(&pages);
    Ok((pages, [stamped(stream, &builder, LEN)?, stamped(stream, &builder, LEN)?]))
}

#[rstest]
fn every_chunk_goes_back_to_the_device_and_every_use_is_barred(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (pages, [mut first, second]) = set_up(&stream)?;
    let mut graph = Graph::capture(stream.device(), |capture| stamp(capture, &mut first))?;
    graph.replay(&stream)?;
    let (latch, calls) = (Latch::hold(&stream), stream.rig().calls());
    graph.replay(&stream)?;
    calls.clear();
    latch.assert_blocks(|| pages.sleep(SleepContents::Save))?;
    pages.sleep(SleepContents::Discard)?;
    let stats = pages.usage()?;
    assert_eq!((calls.count_of("cuMemRelease"), stats.live, stats.cached), (5, 0, 0));
    assert!(pages.is_asleep() && first.is_asleep() && first.mapped_bytes() == 0);
    let outcomes = [
        graph.replay(&stream),
        stream.download(&second).map(drop),
        first.grow(CHUNK).map(drop),
        first.shrink(1),
        first.commit(..),
        first.wake(),
        pages.prefill(CHUNK),
    ];
    for outcome in outcomes {
        refused(outcome, ErrorKind::Asleep, "wake");
    }
    (0..2).try_for_each(|_| pages.wake())?;
    assert!(!pages.is_asleep() && !first.is_asleep());
    [&first, &second].into_iter().for_each(|buffer| assert_stamped(&stream, buffer, LEN));
    graph.replay(&stream)
}

#[rstest]
fn discarded_contents_are_lost_and_a_dropped_buffer_takes_nothing(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (pages, [kept, dropped]) = set_up(&stream)?;
    pages.sleep(SleepContents::Discard)?;
    dropped.close()?;
    pages.wake()?;
    assert_eq!(pages.usage()?.live, 2 * CHUNK);
    refused(stream.download(&kept), ErrorKind::Discarded, "lost");
    pages.sleep(SleepContents::Save)
}

#[rstest]
fn a_buffer_that_slept_by_itself_frees_memory_and_wakes_by_itself(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (pages, [mut first, second]) = set_up(&stream)?;
    stream.rig().calls().clear();
    first.sleep(SleepContents::Save)?;
    let (stats, released) = (pages.usage()?, stream.rig().calls().count_of("cuMemRelease"));
    assert_eq!((released, stats.live, stats.cached), (2, 2 * CHUNK, CHUNK));
    pages.sleep(SleepContents::Save)?;
    pages.wake()?;
    assert!(first.is_asleep() && !second.is_asleep());
    first.wake()?;
    [&first, &second].into_iter().for_each(|buffer| assert_stamped(&stream, buffer, LEN));
    Ok(())
}

#[test]
fn a_wake_with_too_little_memory_takes_none_and_loses_nothing() -> Result<()> {
    let rig = Rig::simulated(Machine::builder().memory(4 * LARGE).build());
    let stream = rig.device().new_stream()?;
    let free = rig.device().memory_info()?.free;
    let (pages, buffers) = set_up(&stream)?;
    pages.sleep(SleepContents::Save)?;
    assert_eq!(rig.device().memory_info()?.free, free);
    let mut rival = Bytes::builder(&stream).build()?;
    rival.grow(free - 3 * CHUNK)?;
    refused(pages.wake(), ErrorKind::OutOfMemory, "page pool");
    assert!(pages.is_asleep());
    assert_eq!(rig.device().memory_info()?.free, 3 * CHUNK);
    drop(rival);
    pages.wake()?;
    buffers.iter().for_each(|buffer| assert_stamped(&stream, buffer, LEN));
    Ok(())
}

#[rstest]
fn work_on_another_thread_finishes_or_is_refused(stream: Fixture<Stream>) -> Result<()> {
    let (pages, [mut buffer, _other]) = set_up(&stream)?;
    let own = stream.fork()?;
    std::thread::scope(|scope| {
        let sleeper = scope.spawn(|| {
            (0..10).try_for_each(|_| pages.sleep(SleepContents::Save).and_then(|()| pages.wake()))
        });
        while !sleeper.is_finished() {
            let spare = buffer.len() - LEN;
            let changed =
                if spare > 0 { buffer.shrink(spare) } else { buffer.grow(CHUNK).map(drop) };
            let outcome = changed.and_then(|()| own.fill(buffer.slice_mut(100..200)?, 1));
            assert!(outcome.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::Asleep));
            std::thread::yield_now();
        }
        sleeper.join().unwrap()
    })?;
    assert_stamped(&stream, &buffer, LEN);
    Ok(())
}

#[test]
fn a_pool_on_the_host_does_not_sleep() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let pages = PagePool::builder(&rig.device()).cap(CHUNK).location(Location::Host).build()?;
    refused(pages.sleep(SleepContents::Discard), ErrorKind::NotSupported, "on the host");
    assert!(!pages.is_asleep());
    Ok(())
}

#[rstest]
fn a_sleeping_pool_takes_no_new_buffer(stream: Fixture<Stream>) -> Result<()> {
    let (pages, _buffers) = set_up(&stream)?;
    let builder = Bytes::builder(&stream).page_pool(&pages);
    pages.sleep(SleepContents::Save)?;
    refused(builder.build(), ErrorKind::Asleep, "wake it first");
    pages.wake()?;
    stamped(&stream, &builder, 64).map(|late| assert_stamped(&stream, &late, 64))
}
