//! A future gives its thread back where the resource waits for queued work, which another task of that
//! thread may have to let run.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cuda_core::{
    Arena, Budget, ErrorKind, MIB, MemoryResource, OnPressure, PinnedCache, Relief, Result,
    SpillStore, Stream, Tier,
};
use cuda_test_utils::{Fixture, Latch, block_on, stream};
use rstest::rstest;

use crate::support::*;

const CAP: usize = 2 * MIB;
const A_WHILE: Duration = Duration::from_millis(50);

/// Frees all of the resource on a stream that is held.
fn fill_and_hold(resource: &impl MemoryResource, busy: &Stream) -> Result<Latch> {
    let source = busy.zeros::<u8>(CAP)?;
    let mut all = resource.alloc::<u8>(busy, CAP)?;
    let latch = Latch::hold(busy);
    busy.copy(&source, &mut all)?;
    Ok(latch)
}

#[rstest]
fn an_allocation_awaits_freed_memory_and_is_no_shortage(
    stream: Fixture<Stream>,
    #[values(false, true)] is_pinned: bool,
) -> Result<()> {
    let device = stream.device();
    let resource: Arc<dyn MemoryResource> = match is_pinned {
        true => Arc::new(PinnedCache::new(device, CAP)),
        false => Arc::new(Arena::builder(device).cap(CAP).build()?),
    };
    let shortages = Arc::new(AtomicUsize::new(0));
    let count = shortages.clone();
    let watched = OnPressure::new(resource, move |_| {
        count.fetch_add(1, Relaxed);
        Relief::GiveUp
    });
    let (budget, busy) = (Budget::new(watched, CAP), device.new_stream()?);
    let latch = fill_and_hold(&budget, &busy)?;
    drop(Task::waiting(budget.alloc_async::<u8>(&stream, CAP)));
    assert_eq!(budget.used(), 0);
    let mut task = Task::new(budget.alloc_async::<u8>(&stream, CAP));
    assert!(run_for(A_WHILE, &mut [&mut task]).is_none());
    latch.release();
    assert_eq!((task.finish_later()?.len(), shortages.load(Relaxed)), (CAP, 0));
    Ok(())
}

#[rstest]
fn an_allocation_that_has_been_passed_over_still_gives_its_thread_back(
    stream: Fixture<Stream>,
) -> Result<()> {
    let arena = Arena::builder(stream.device()).cap(CAP).build()?;
    let (budget, busy) = (Budget::new(arena.clone(), CAP), stream.device().new_stream()?);
    let mut task = Task::new(budget.alloc_async::<u8>(&stream, CAP));
    for _ in 0..3 {
        let latch = fill_and_hold(&arena, &busy)?;
        assert!(run_for(A_WHILE, &mut [&mut task]).is_none());
        latch.release();
        busy.synchronize()?;
    }
    task.finish_later().map(drop)
}

#[rstest]
fn an_arenas_max_wait_covers_all_the_tries(stream: Fixture<Stream>) -> Result<()> {
    let arena = Arena::builder(stream.device()).cap(CAP).max_wait(A_WHILE).build()?;
    let (budget, busy) = (Budget::new(arena, CAP), stream.device().new_stream()?);
    let latch = fill_and_hold(&budget, &busy)?;
    let outcome = Task::new(budget.alloc_async::<u8>(&stream, CAP)).finish_later();
    latch.release();
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutOfMemory);
    Ok(())
}

#[rstest]
fn a_prefetch_gives_up_and_a_get_awaits(stream: Fixture<Stream>) -> Result<()> {
    let device = stream.device();
    let store = SpillStore::builder(device).pinned(CAP).build()?;
    let budget = store.budget(Arena::builder(device).cap(CAP).build()?, CAP);
    let part = piece_in(&budget, &stream, 0, 0)?;
    block_on(store.spill(usize::MAX))?;
    let busy = device.new_stream()?;
    let latch = fill_and_hold(&budget, &busy)?;
    part.prefetch(&budget);
    assert_eq!((part.tier(), budget.used()), (Tier::Pinned, 0));
    let task = Task::waiting(part.get(&budget, &stream));
    latch.release();
    assert_eq!(stream.download(&task.finish_later()?)?, words(0, PIECE / 4));
    Ok(())
}

#[test]
fn a_spill_awaits_pinned_memory_that_a_copy_still_uses() -> Result<()> {
    let engine = Engine::new(2, 1, 0)?;
    let busy = engine.stream.device().new_stream()?;
    drop((engine.pieces(1)?, engine.spill_all()?));
    let mut unwritten = busy.zeros_in::<u8>(&engine.budget, PIECE)?;
    let parts = [engine.piece(0, 1)?];
    engine.stream.device().synchronize()?;
    let latch = Latch::hold(&busy);
    busy.fill(&mut unwritten, 1)?;
    let dropped = engine.budget.spillable(unwritten, 0)?;
    at_once(engine.store.spill(1))?;
    drop(dropped);
    let task = Task::waiting(engine.store.spill(1));
    latch.release();
    task.finish_later()?;
    assert_eq!(tiers(&parts), [Tier::Pinned]);
    engine.assert_intact(&parts);
    Ok(())
}
