use std::sync::mpsc;
use std::time::Duration;

use cuda_core::{ErrorKind, OutOfMemoryCause, PagePool, Result, SleepContents};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Latch, Rig, stream};

use crate::support::*;

fn live_and_cached(pages: &PagePool) -> (usize, usize) {
    let usage = pages.usage().unwrap();
    (usage.live / CHUNK, usage.cached / CHUNK)
}

#[test]
fn prefilled_chunks_pass_between_buffers_without_being_created_again() -> Result<()> {
    let stream = stream();
    let pages = PagePool::builder(stream.device()).cap(8 * CHUNK).build()?;
    pages.prefill(3 * CHUNK - 1)?;
    let (builder, calls) = (Bytes::builder(&stream).page_pool(&pages), stream.rig().calls());
    calls.clear();
    let mut first = stamped(&stream, &builder, 3 * CHUNK)?;
    first.shrink(2 * CHUNK)?;
    assert_eq!(live_and_cached(&pages), (1, 2));
    let second = stamped(&stream, &builder, 2 * CHUNK)?;
    assert_eq!((calls.count_of("cuMemCreate"), calls.count_of("cuMemRelease")), (0, 0));
    assert_stamped(&stream, &first, CHUNK);

    drop(second);
    assert_eq!(pages.trim()?, 2 * CHUNK);
    assert_eq!((live_and_cached(&pages), calls.count_of("cuMemRelease")), ((1, 0), 2));
    Ok(())
}

#[test]
fn the_cap_holds_for_all_buffers_together() -> Result<()> {
    let stream = stream();
    let pages = PagePool::builder(stream.device()).cap(3 * CHUNK + 1).build()?;
    let builder = Bytes::builder(&stream).page_pool(&pages);
    let (_first, mut second) = (stamped(&stream, &builder, 2 * CHUNK)?, builder.build()?);
    let error = refused(second.grow(CHUNK + 1), ErrorKind::OutOfMemory, "page pool");
    let report = error.out_of_memory().unwrap();
    assert_eq!((report.cause, report.usage.cap), (OutOfMemoryCause::CapReached, Some(3 * CHUNK)));
    refused(pages.prefill(2 * CHUNK), ErrorKind::OutOfMemory, "page pool");
    assert_eq!(live_and_cached(&pages), (2, 0));
    second.grow(CHUNK)?;

    let tiny = PagePool::builder(stream.device()).cap(CHUNK - 1).build();
    refused(tiny, ErrorKind::InvalidArgument, "less than the chunk_size");
    Ok(())
}

#[test]
fn threads_that_compete_for_the_cap_never_pass_it() -> Result<()> {
    let stream = stream();
    let pages = PagePool::builder(stream.device()).cap(3 * CHUNK).build()?;
    let builder = Bytes::builder(&stream).reserve_elements(2 * CHUNK).page_pool(&pages);
    stream.rig().calls().clear();
    std::thread::scope(|scope| {
        for mut buffer in [(); 4].map(|()| builder.build().unwrap()) {
            scope.spawn(move || {
                for _ in 0..25 {
                    match buffer.grow(2 * CHUNK) {
                        Ok(_) => buffer.shrink(2 * CHUNK).unwrap(),
                        Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory),
                    }
                }
            });
        }
    });
    // Chunks come back one at a time, so a request in between may create the third.
    let created = stream.rig().calls().count_of("cuMemCreate");
    assert!((2..=3).contains(&created), "{created} chunks");
    assert_eq!(live_and_cached(&pages), (0, created));
    Ok(())
}

#[test]
fn a_chunk_is_not_reused_before_the_work_on_it_is_done() -> Result<()> {
    let stream = stream();
    let other = stream.device().new_stream()?;
    let pages = PagePool::builder(stream.device()).cap(CHUNK).build()?;
    let mut first = stamped(&stream, &Bytes::builder(&stream).page_pool(&pages), 64)?;
    let mut second = Bytes::builder(&other).page_pool(&pages).build()?;
    let latch = Latch::hold(&stream);
    stream.fill(&mut first, 1)?;

    latch.assert_blocks_while(|| drop(first), || assert_eq!(live_and_cached(&pages), (1, 0)));
    second.grow(64)?;
    other.fill(&mut second, 2)?;
    assert_eq!(other.download(&second)?, [2; 64]);
    Ok(())
}

#[test]
fn a_buffer_wakes_once_the_pool_has_a_chunk_for_it() -> Result<()> {
    let stream = stream();
    let pages = PagePool::builder(stream.device()).cap(CHUNK).build()?;
    let builder = Bytes::builder(&stream).page_pool(&pages);
    let mut buffer = stamped(&stream, &builder, 64)?;
    buffer.sleep(SleepContents::Discard)?;
    let rival = stamped(&stream, &builder, 64)?;
    refused(buffer.wake(), ErrorKind::OutOfMemory, "page pool");
    assert!(buffer.is_asleep());

    drop(rival);
    buffer.wake()?;
    refused(stream.download(&buffer), ErrorKind::Discarded, "lost");
    Ok(())
}

#[test]
fn a_pool_may_be_dropped_before_its_buffers() -> Result<()> {
    let stream = stream();
    let pages = PagePool::builder(stream.device()).cap(4 * CHUNK).chunk_size(2 * CHUNK).build()?;
    let mut buffer = stamped(&stream, &Bytes::builder(&stream).page_pool(&pages), 2 * CHUNK)?;
    drop(pages);
    buffer.grow(1)?;
    assert_eq!(buffer.mapped_bytes(), 4 * CHUNK);
    assert_stamped(&stream, &buffer, 2 * CHUNK);
    Ok(())
}

#[test]
fn a_group_grows_together_or_not_at_all() -> Result<()> {
    let stream = stream();
    let pages = PagePool::builder(stream.device()).cap(8 * CHUNK).build()?;
    let builder = Bytes::builder(&stream).reserve_elements(4 * CHUNK).page_pool(&pages);
    let mut layers = [(); 3].map(|()| stamped(&stream, &builder, CHUNK).unwrap());
    Bytes::grow_together(&mut layers, CHUNK)?;
    refused(Bytes::grow_together(&mut layers, CHUNK), ErrorKind::OutOfMemory, "page pool");
    assert_eq!(live_and_cached(&pages).0, 6);

    layers[2].sleep(SleepContents::Discard)?;
    refused(Bytes::grow_together(&mut layers, CHUNK), ErrorKind::Asleep, "asleep");
    assert_eq!(layers.each_ref().map(Bytes::len), [2 * CHUNK; 3]);
    assert_stamped(&stream, &layers[0], CHUNK);
    Ok(())
}

#[rstest::rstest]
#[case::at_the_cap(8 * CHUNK)]
#[case::on_a_full_device(3 * CHUNK)]
fn the_out_of_memory_hook_may_read_the_pools_figures(#[case] bytes: usize) -> Result<()> {
    let rig = Rig::simulated(Machine::builder().memory(2 * CHUNK).build());
    let pages = PagePool::builder(&rig.device()).cap(4 * CHUNK).build()?;
    pages.prefill(CHUNK)?;
    let (watched, (log, logged)) = (pages.clone(), mpsc::channel());
    rig.device().on_out_of_memory(move |_| _ = log.send(live_and_cached(&watched)));

    let asking = std::thread::spawn(move || pages.prefill(bytes));

    assert_eq!(logged.recv_timeout(Duration::from_secs(10)), Ok((0, 1)));
    assert_eq!(asking.join().unwrap().unwrap_err().kind(), ErrorKind::OutOfMemory);
    rig.device().on_out_of_memory(|_| {});
    Ok(())
}
