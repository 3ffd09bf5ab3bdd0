//! Spilling beside captures, sleep and partitions.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use cuda_core::driver::Version;
use cuda_core::{
    Arena, ErrorKind, Flag, Graph, MIB, MemoryResource, Result, SleepContents, Spillable, Stream,
    Tier,
};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Rig, block_on, require};
use rstest::rstest;

use crate::support::*;

#[rstest]
fn room_is_made_inside_a_captures_closure(
    #[values((4, 0), (0, 4))] room: (usize, usize),
) -> Result<()> {
    let engine = Engine::new(2, room.0, room.1)?;
    let Engine { budget, stream, .. } = &engine;
    let parts = engine.pieces(3)?;
    let mut output = stream.zeros::<u32>(PIECE / 4)?;
    let mut graph = Graph::capture(stream.device(), |capture| {
        let mut scratch = budget.alloc::<u32>(capture, PIECE / 4)?;
        drop(block_on(parts[0].get(budget, stream))?);
        capture.fill(&mut scratch, 7)?;
        capture.copy(&scratch, &mut output)
    })?;
    graph.replay(stream)?;
    assert_eq!(stream.download(&output)?, vec![7; PIECE / 4]);
    engine.assert_intact(&parts);
    Ok(())
}

#[test]
fn a_buffer_passes_between_partitions_through_both_tiers() -> Result<()> {
    let engine = Engine::new(1, 1, 4)?;
    require!(engine.rig.driver().version() >= Version::new(12, 5), "needs CUDA 12.5");
    let (budget, kernels) = (&engine.budget, Kernels::load(&engine.rig)?);
    let partitions = engine.stream.device().partition(&[16, 16])?;
    let [writer, reader] = [partitions[0].new_stream()?, partitions[1].new_stream()?];
    let mut parts = Vec::new();
    for seed in 0..3 {
        let mut buffer = block_on(budget.alloc_async(&writer, PIECE / 4))?;
        kernels.fill_pattern(&writer, &mut buffer, seed)?;
        parts.push(budget.spillable(buffer, 0)?);
    }
    drop(writer);
    assert_eq!(tiers(&parts), [Tier::Disk, Tier::Pinned, Tier::Device]);
    for (part, seed) in parts.iter().zip(0..) {
        assert_eq!(kernels.mismatches(&reader, &block_on(part.get(budget, &reader))?, seed)?, 0);
    }
    Ok(())
}

#[test]
fn one_arenas_sleep_does_not_stop_anothers_buffers_from_spilling() -> Result<()> {
    let engine = Engine::new(2, 64, 0)?;
    let Engine { store, stream, .. } = &engine;
    let sleepers = engine.pieces(2)?;
    engine.budget.inner().sleep(SleepContents::Save)?;
    let awake = store.budget(Arena::builder(stream.device()).cap(2 * MIB).build()?, usize::MAX);
    let part = piece_in(&awake, stream, 0, 0)?;
    drop(awake.alloc::<u8>(stream, 2 * MIB)?);
    assert_eq!((part.tier(), tiers(&sleepers)), (Tier::Pinned, vec![Tier::Device; 2]));
    engine.budget.inner().wake()?;
    engine.assert_intact(&sleepers);
    engine.assert_intact(&[part]);
    Ok(())
}

#[test]
fn sixteen_threads_spill_while_their_arena_sleeps_and_wakes() -> Result<()> {
    fn once_awake<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match work() {
                Err(error) if error.kind() == ErrorKind::Asleep => thread::yield_now(),
                outcome => return outcome,
            }
        }
    }
    let engine = Engine::new(8, 8, 64)?;
    let Engine { budget, store, .. } = &engine;
    let (device, is_over) = (engine.stream.device(), AtomicBool::new(false));
    let query = |first: u32| -> Result<()> {
        let stream = device.new_stream()?;
        let mut parts = Vec::new();
        for seed in first..first + 3 {
            let job = once_awake(|| block_on(budget.reserve_async(PIECE)))?;
            parts.push((once_awake(|| piece_in(&job, &stream, seed, 0))?, seed));
        }
        for (part, seed) in parts.iter().cycle().take(6) {
            let found = once_awake(|| stream.download(&block_on(part.get(budget, &stream))?))?;
            assert!(found == words(*seed, PIECE / 4));
        }
        Ok(())
    };
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| {
            for _ in (0..20).take_while(|_| !is_over.load(Relaxed)) {
                budget.inner().sleep(SleepContents::Save)?;
                budget.inner().wake()?;
                thread::sleep(std::time::Duration::from_millis(2));
            }
            Ok(())
        });
        let queries = Vec::from_iter((0..16).map(|index| scope.spawn(move || query(3 * index))));
        let outcome = queries.into_iter().try_for_each(|query| query.join().unwrap());
        is_over.store(true, Relaxed);
        outcome.and(sleeper.join().unwrap())
    })?;
    assert!(store.stats().read > 0);
    assert_eq!(store.stats().failed_writes, 0);
    Ok(())
}

/// A piece whose write a flag holds. It is the first in line to leave.
fn held_piece(engine: &Engine, stream: &Stream) -> Result<(Flag, Spillable<u32>)> {
    let flag = Flag::new(stream.device())?;
    stream.wait_until(&flag, 1)?;
    Ok((flag, piece_in(&engine.budget, stream, 9, -1)?))
}

#[test]
fn a_buffer_that_a_flag_holds_leaves_last() -> Result<()> {
    let engine = Engine::on(Rig::simulated(Machine::new()), [2, 1, 8], 0.0)?;
    let (flag, held) = held_piece(&engine, &engine.rig.device().new_stream()?)?;
    let parts = engine.pieces(4)?;
    assert_eq!(held.tier(), Tier::Device);
    flag.store(1);
    engine.assert_intact(&parts);
    Ok(())
}

#[rstest]
fn a_write_to_the_file_behind_a_flag_is_refused_in_the_end(
    #[values(0, 1)] pinned: usize,
) -> Result<()> {
    let engine = Engine::on(Rig::simulated(Machine::new()), [1, pinned, 8], 0.0)?;
    let (flag, held) = held_piece(&engine, &engine.rig.device().new_stream()?)?;
    let error = engine.pieces(2).map(drop).unwrap_err();
    assert!(error.kind() == ErrorKind::InUse && error.to_string().contains("a flag"), "{error}");
    flag.store(1);
    assert!(engine.read(&held)? == words(9, held.len()));
    Ok(())
}

#[test]
fn a_store_may_be_dropped_while_a_flag_holds_its_write() -> Result<()> {
    let engine = Engine::on(Rig::simulated(Machine::new()), [1, 0, 8], 0.0)?;
    let (flag, held) = held_piece(&engine, &engine.stream)?;
    drop(Task::waiting(engine.store.spill(usize::MAX)));
    drop((held, engine.budget, engine.store));
    flag.store(1);
    engine.stream.synchronize()
}
