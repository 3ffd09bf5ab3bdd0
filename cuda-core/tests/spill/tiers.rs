//! What moves, when, and where to.

use std::time::{Duration, Instant};

use cuda_core::Tier::{Device, Disk, Pinned};
use cuda_core::{
    Budget, ErrorKind, Graph, MIB, MemoryHolder, MemoryKind, MemoryResource, PinnedCache, Result,
    SleepContents, SpillStore, Tier,
};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Latch, block_on, rig};

use crate::support::*;

#[test]
fn buffers_leave_by_priority_and_then_by_age_through_both_tiers() -> Result<()> {
    let engine = Engine::new(4, 2, 8)?;
    let priorities = (0..).zip([1, 0, 0, -1]);
    let parts = priorities.map(|(seed, it)| engine.piece(seed, it)).collect::<Result<Vec<_>>>()?;
    engine.read(&parts[1])?;
    let mut taken = Vec::new();
    for expected in [
        [Device, Device, Device, Pinned],
        [Device, Device, Pinned, Pinned],
        [Device, Pinned, Pinned, Disk],
        [Pinned, Pinned, Disk, Disk],
    ] {
        taken.push(engine.budget.alloc::<u8>(&engine.stream, PIECE)?);
        assert_eq!(tiers(&parts), expected);
    }
    drop(taken);
    engine.assert_intact(&parts);
    let stats = engine.store.stats();
    let moved = [stats.spilled, stats.unspilled, stats.written, stats.read];
    assert_eq!(moved, [4, 4, 2, 2].map(|pieces| pieces * PIECE as u64));
    drop(parts);
    let stats = engine.store.stats();
    assert_eq!((stats.device, stats.pinned, stats.disk, engine.budget.used()), (0, 0, 0, 0));
    Ok(())
}

#[test]
fn a_buffer_that_ranks_below_all_in_pinned_memory_goes_straight_to_disk() -> Result<()> {
    let engine = Engine::new(1, 1, 4)?;
    let parts = [engine.piece(0, 1)?, engine.piece(1, 0)?];
    engine.spill_all()?;
    assert_eq!(tiers(&parts), [Pinned, Disk]);
    engine.assert_intact(&parts);
    Ok(())
}

#[test]
fn only_the_budget_that_is_short_loses_buffers() -> Result<()> {
    let engine = Engine::new(3, 8, 0)?;
    let (left, right) = (engine.budget.child(2 * PIECE), engine.budget.child(2 * PIECE));
    let mut parts = vec![piece_in(&left, &engine.stream, 0, 0)?];
    for seed in 1..4 {
        parts.push(piece_in(&right, &engine.stream, seed, 0)?);
    }
    assert_eq!(tiers(&parts), [Device, Pinned, Device, Device]);
    let _beyond_the_root = engine.budget.alloc::<u8>(&engine.stream, 2 * PIECE)?;
    assert_eq!(tiers(&parts), [Pinned, Pinned, Pinned, Device]);
    Ok(())
}

#[test]
fn an_unchanged_buffer_is_written_once_and_a_changed_one_again() -> Result<()> {
    for (pinned, disk) in [(4, 0), (0, 4)] {
        let engine = Engine::new(1, pinned, disk)?;
        let mut parts = engine.pieces(2)?;
        for _ in 0..3 {
            engine.assert_intact(&parts);
        }
        assert_eq!(engine.store.stats().spilled, 2 * PIECE as u64);
        let mut changed = block_on(parts[0].get_mut(&engine.budget, &engine.stream))?;
        let half = changed.len() / 2;
        engine.stream.fill(changed.slice_mut(..half)?, 9)?;
        engine.stream.fill(changed.slice_mut(half..)?, 9)?;
        assert_eq!(engine.stream.download(changed.slice(half - 1..=half)?)?, [9, 9]);
        drop(changed);
        engine.spill_all()?;
        assert_eq!(engine.store.stats().spilled, 3 * PIECE as u64);
        assert_eq!(engine.read(&parts[0])?, vec![9; PIECE / 4]);
    }
    Ok(())
}

#[test]
fn a_buffer_stays_until_the_last_query_that_reads_it_lets_go() -> Result<()> {
    let engine = Engine::new(1, 4, 0)?;
    let part = engine.piece(0, 0)?;
    engine.spill_all()?;
    let queries = [(); 2].map(|()| engine.budget.child(PIECE));
    let other = engine.stream.device().new_stream()?;
    let first = at_once(part.get(&queries[0], &engine.stream))?;
    let second = at_once(part.get(&queries[1], &other))?;
    assert_eq!((engine.store.stats().unspilled, queries[1].used()), (PIECE as u64, 0));
    drop(first);
    assert!(engine.budget.alloc::<u8>(&engine.stream, 1).is_err());
    assert_eq!(other.download(&second)?, words(0, PIECE / 4));
    drop(second);
    engine.budget.alloc::<u8>(&engine.stream, 1).map(drop)
}

#[test]
fn headroom_is_made_ahead_of_need_and_spares_what_was_prefetched() -> Result<()> {
    let engine = Engine::on(rig(), [8, 32, 0], 0.25)?;
    let first = [engine.piece(0, -1)?];
    let mut others = engine.pieces(6)?;
    assert_eq!(tiers(&first), [Pinned]);
    first[0].prefetch(&engine.budget);
    others.extend(engine.pieces(16)?);
    assert!(engine.budget.available() >= 2 * PIECE);
    assert_eq!(tiers(&first), [Device]);
    engine.assert_intact(&first);
    others.extend(engine.pieces(3)?);
    assert_eq!(tiers(&first), [Pinned]);
    Ok(())
}

#[test]
fn a_buffer_moves_beside_a_held_stream_and_after_its_own_work() -> Result<()> {
    let engine = Engine::new(4, 8, 0)?;
    let kernels = Kernels::load(&engine.rig)?;
    let (busy, other) = (&engine.stream, engine.stream.device().new_stream()?);
    let mut unwritten = engine.budget.alloc::<u32>(busy, PIECE / 4)?;
    kernels.fill_pattern(busy, &mut unwritten, 9)?;
    // Pinning and mapping may wait for the device, so they are done first.
    drop(other.zeros_in::<u8>(&engine.budget, PIECE)?);
    let warm = engine.pieces(2)?;
    engine.spill_all()?;
    engine.assert_intact(&warm);
    drop(warm);

    let written = engine.piece(0, 1)?;
    let latch = Latch::hold(busy);
    kernels.fill_pattern(busy, &mut unwritten, 1)?;
    let parts = [written, engine.budget.spillable(unwritten, 0)?];
    at_once(engine.store.spill(PIECE))?;
    assert_eq!(tiers(&parts), [Device, Pinned]);
    at_once(engine.store.spill(PIECE))?;
    let back = at_once(parts[0].get(&engine.budget, &other))?;
    assert_eq!(other.download(&back)?, words(0, PIECE / 4));
    latch.release();
    drop(back);
    engine.assert_intact(&parts);
    Ok(())
}

#[test]
fn full_tiers_are_an_error_that_loses_nothing() -> Result<()> {
    for (pinned, disk, remedy) in [(2, 0, "raise `pinned`"), (1, 1, "has reached its cap")] {
        let engine = Engine::new(1, pinned, disk)?;
        let mut parts = engine.pieces(3)?;
        let error = engine.piece(3, 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.to_string().contains(remedy), "{error}");
        assert_eq!(engine.read(&parts.pop().unwrap())?, words(2, PIECE / 4));
        engine.assert_intact(&parts);
    }
    Ok(())
}

#[test]
fn sizes_from_nothing_to_more_than_the_pinned_memory_come_back() -> Result<()> {
    let engine = Engine::new(200, 1, 400)?;
    let mut parts = Vec::new();
    for (seed, len) in (0..).zip([0, 1, 1023, 1025, 130 * PIECE / 4 + 3]) {
        let mut buffer = engine.stream.upload_in(&engine.budget, &words(seed, len + 100))?;
        buffer.truncate(len)?;
        parts.push(engine.budget.spillable(buffer, 0)?);
    }
    parts.push(engine.budget.spillable(engine.budget.alloc(&engine.stream, 0)?, 0)?);
    engine.spill_all()?;
    assert_eq!((engine.budget.used(), parts[4].tier()), (0, Disk));
    engine.assert_intact(&parts);
    Ok(())
}

#[test]
fn what_spilling_could_not_serve_is_refused_and_comes_back() -> Result<()> {
    let Engine { budget, store, stream, .. } = &Engine::new(4, 4, 0)?;
    let plain = Budget::new(stream.device().clone(), PIECE);
    let on_host = store.budget(PinnedCache::new(stream.device(), PIECE), PIECE);
    let refusals = [
        plain.spillable(stream.upload_in(&plain, &[7u32])?, 0),
        budget.spillable(stream.upload_in(&plain, &[7u32])?, 0),
        budget.spillable(stream.upload(&[7u32])?, 0),
        budget.spillable(stream.upload_in(budget, &[7u32, 8])?.split_at(1)?.0, 0),
        on_host.spillable(stream.upload_in(&on_host, &[7u32])?, 0),
    ];
    for rejected in refusals.map(|outcome| outcome.unwrap_err()) {
        assert_eq!(rejected.error.kind(), ErrorKind::InvalidArgument);
        assert_eq!(stream.download(&*rejected.value)?, [7]);
    }
    let part = piece_in(budget, stream, 0, 0)?;
    assert_eq!(at_once(part.get(&plain, stream)).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(at_once(part.get(&on_host, stream)).unwrap_err().kind(), ErrorKind::InvalidArgument);

    let builder = || SpillStore::builder(stream.device());
    for builder in
        [builder(), builder().pinned(1).headroom(1.0), builder().pinned(1).headroom(f64::NAN)]
    {
        assert_eq!(builder.build().unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    Ok(())
}

#[test]
fn no_graph_can_hold_a_buffer_that_moves() -> Result<()> {
    let engine = Engine::new(2, 4, 0)?;
    let device = engine.stream.device();
    let mut buffer = engine.budget.alloc::<u32>(&engine.stream, 4)?;
    let graph = Graph::capture(device, |capture| capture.fill(&mut buffer, 1))?;
    let rejected = engine.budget.spillable(buffer, 0).unwrap_err();
    assert_eq!(rejected.error.kind(), ErrorKind::InUse);
    drop(graph);
    let mut part = engine.budget.spillable(*rejected.value, 0)?;
    for _ in 0..2 {
        let mut words = at_once(part.get_mut(&engine.budget, &engine.stream))?;
        let captured = Graph::capture(device, |capture| capture.fill(&mut words, 1));
        assert_eq!(captured.unwrap_err().kind(), ErrorKind::Capture);
        drop(words);
        engine.spill_all()?;
    }
    Ok(())
}

#[test]
fn a_sleep_loses_only_what_it_discards_on_the_device() -> Result<()> {
    let engine = Engine::new(2, 4, 0)?;
    let arena = engine.budget.inner();
    let parts = engine.pieces(3)?;
    arena.sleep(SleepContents::Save)?;
    assert_eq!(engine.spill_all().unwrap_err().kind(), ErrorKind::Asleep);
    arena.wake()?;
    engine.assert_intact(&parts);

    let unsaved = engine.piece(3, 0)?;
    arena.sleep(SleepContents::Discard)?;
    arena.wake()?;
    assert_eq!(engine.read(&unsaved).unwrap_err().kind(), ErrorKind::Discarded);
    assert_eq!(engine.read(&parts[2])?, words(2, PIECE / 4));
    engine.assert_intact(&parts);
    assert_eq!(unsaved.tier(), Tier::Discarded);
    assert_eq!(engine.read(&unsaved).unwrap_err().kind(), ErrorKind::Discarded);
    Ok(())
}

#[test]
fn aborted_work_follows_its_own_buffer_through_the_tiers_and_no_other() -> Result<()> {
    let engine = Engine::new(2, 0, 4)?;
    let device = engine.stream.device();
    let (failing, reader) = (device.new_stream()?, device.new_stream()?);
    let mut on_host = PinnedCache::new(device, PIECE).alloc::<u32>(&failing, 4)?;
    let mut buffer = engine.budget.alloc(&failing, 4)?;
    failing.run_on_host(&mut on_host, |_| panic!("a mistake"))?;
    failing.copy(&on_host, &mut buffer)?;
    let tainted = engine.budget.spillable(buffer, 0)?;
    let sound = engine.pieces(1)?;
    engine.spill_all()?;
    engine.assert_intact(&sound);
    let words = block_on(tainted.get(&engine.budget, &reader))?;
    assert_eq!(reader.download(&words).unwrap_err().kind(), ErrorKind::Aborted);
    assert_eq!(failing.synchronize().unwrap_err().kind(), ErrorKind::Aborted);
    Ok(())
}

#[test]
fn a_large_store_pins_ahead_and_can_still_fill_its_cap() -> Result<()> {
    let Engine { budget, store, stream, .. } = &Engine::new(64, 2048, 0)?;
    let spill = |_| -> Result<_> {
        let part = budget.spillable(budget.alloc::<u8>(stream, 4 * MIB)?, 0)?;
        block_on(store.spill(1)).map(|()| part)
    };
    let _first = (0..16).map(spill).collect::<Result<Vec<_>>>()?;
    let start = Instant::now();
    let is_ahead = |holder: &MemoryHolder| {
        holder.kind == MemoryKind::Pinned && holder.usage.cached >= 16 * MIB
    };
    while !stream.device().memory_report()?.holders.iter().any(is_ahead) {
        assert!(start.elapsed() < Duration::from_secs(60), "nothing was pinned ahead");
        std::thread::sleep(Duration::from_millis(1));
    }
    let _rest = (0..16).map(spill).collect::<Result<Vec<_>>>()?;
    assert_eq!(store.stats().pinned, 128 * MIB);
    Ok(())
}
