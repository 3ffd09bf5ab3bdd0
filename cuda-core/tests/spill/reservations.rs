//! Reservations under a store, whose budgets add up to all of an arena.

use cuda_core::{
    Arena, Budget, ErrorKind, KIB, MIB, MemoryResource, OutOfMemoryCause, Result, SpillStore,
    Stream, Tier,
};
use cuda_test_utils::{Fixture, stream};
use rstest::rstest;

use crate::support::*;

#[rstest]
fn a_reservation_grows_and_shrinks_against_its_parent(stream: Fixture<Stream>) -> Result<()> {
    let root = Budget::new(stream.device().clone(), 1000);
    let job = root.reserve(100)?;
    job.grow(500)?;
    let _buffer = job.alloc::<u8>(&stream, 400)?;
    assert_eq!(cause(job.grow(401)), OutOfMemoryCause::BudgetReached);
    assert_eq!((job.shrink(50), job.cap(), root.used()), (50, 550, 550));
    assert_eq!((job.shrink(1000), job.cap(), root.used()), (150, 400, 400));
    let child = root.child(10);
    assert_eq!(
        (child.grow(1).unwrap_err().kind(), child.shrink(1)),
        (ErrorKind::InvalidArgument, 0)
    );
    Ok(())
}

#[test]
fn a_reservation_spills_its_own_buffers_and_nobody_takes_its_room() -> Result<()> {
    let engine = Engine::new(3, 8, 0)?;
    let outside = engine.piece(9, -1)?;
    let job = engine.budget.reserve(2 * PIECE)?;
    let parts = (0..3).map(|seed| piece_in(&job, &engine.stream, seed, 0));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    assert_eq!(outside.tier(), Tier::Device);
    assert!(engine.budget.alloc::<u8>(&engine.stream, 2 * PIECE).is_err());
    assert_eq!(tiers(&parts), [Tier::Pinned, Tier::Device, Tier::Device]);
    job.grow(PIECE)?;
    assert_eq!(outside.tier(), Tier::Pinned);
    drop(job);
    engine.assert_intact(&parts);
    Ok(())
}

/// Every granule is left half full, so the budget has room and the arena has none.
#[rstest]
fn nothing_in_a_reservation_fails_for_fragmentation(stream: Fixture<Stream>) -> Result<()> {
    const CAP: usize = 16 * MIB;
    let arena = Arena::builder(stream.device()).cap(CAP).build()?;
    let store = SpillStore::builder(stream.device()).pinned(CAP).headroom(0.0).build()?;
    let root = store.budget(arena.clone(), CAP);
    let (other, query) = (root.child(CAP / 2), root.child(CAP / 2));
    let (mut kept, mut gaps) = (Vec::new(), Vec::new());
    for index in 0..16 {
        let mut buffer = other.alloc::<u32>(&stream, 128 * KIB)?;
        stream.fill(&mut buffer, index)?;
        kept.push(other.spillable(buffer, 0)?);
        gaps.push(query.alloc::<u8>(&stream, 512 * KIB)?);
    }
    drop(gaps);
    let job = query.reserve(CAP / 2)?;
    assert_eq!(cause(arena.alloc::<u8>(&stream, CAP / 2)), OutOfMemoryCause::Fragmented);
    drop(stream.zeros_in::<u8>(&job, CAP / 2)?);
    for (part, index) in kept.iter().zip(0..) {
        let words = stream.download(&at_once(part.get(&job, &stream))?)?;
        assert!(words == [index; 128 * KIB]);
    }
    Ok(())
}

#[rstest]
fn a_request_that_the_arena_could_never_hold_spills_nothing(stream: Fixture<Stream>) -> Result<()> {
    let arena = Arena::builder(stream.device()).cap(4 * MIB).build()?;
    let store = SpillStore::builder(stream.device()).pinned(MIB).build()?;
    let root = store.budget(arena, usize::MAX);
    let part = piece_in(&root, &stream, 0, 0)?;
    assert_eq!(cause(root.alloc::<u8>(&stream, 5 * MIB)), OutOfMemoryCause::CapReached);
    assert_eq!(cause(root.child(10).alloc::<u8>(&stream, 11)), OutOfMemoryCause::BudgetReached);
    assert_eq!((part.tier(), root.used()), (Tier::Device, PIECE));
    Ok(())
}

#[test]
fn a_job_that_reads_a_reservations_buffer_takes_none_of_its_room() -> Result<()> {
    let engine = Engine::new(3, 8, 0)?;
    let reader = engine.stream.device().new_stream()?;
    let parts = engine.pieces(5)?;
    let job = engine.budget.reserve(PIECE)?;
    let mut shared = Vec::new();
    for part in &parts[..2] {
        drop(at_once(part.get(&job, &engine.stream))?);
        shared.push(at_once(part.get(&engine.budget, &reader))?);
    }
    let own = job.alloc::<u8>(&engine.stream, PIECE)?;
    assert_eq!(engine.store.stats().device, 2 * PIECE);
    drop((own, shared));
    let _all = job.alloc::<u8>(&engine.stream, job.cap())?;
    assert_eq!(cause(at_once(parts[2].get(&job, &engine.stream))), OutOfMemoryCause::Deadlock);
    Ok(())
}

#[test]
fn with_nothing_to_spill_a_reservation_waits_for_its_buffers_other_reader() -> Result<()> {
    let engine = Engine::new(1, 8, 0)?;
    let reader = engine.stream.device().new_stream()?;
    let job = engine.budget.reserve(PIECE)?;
    let part = piece_in(&job, &engine.stream, 0, 0)?;
    let shared = at_once(part.get(&engine.budget, &reader))?;
    let waiter = Task::waiting(job.alloc_async::<u8>(&engine.stream, PIECE));
    drop(shared);
    waiter.finish().map(drop)
}
