//! Awaited reservations and allocations.

use std::cell::Cell;

use cuda_core::OutOfMemoryCause::{BudgetReached, Deadlock};
use cuda_core::{Budget, Device, MemoryResource, Result, Spillable, Stream, Tier};
use cuda_test_utils::{Fixture, block_on, stream};
use rstest::rstest;

use crate::support::*;

fn budget(stream: &Stream) -> Budget<Device> {
    patient(Budget::new(stream.device().clone(), 1000))
}

#[rstest]
fn waiters_are_served_in_turn_across_children(stream: Fixture<Stream>) -> Result<()> {
    let root = budget(&stream);
    let (left, right) = (root.child(1000), root.child(1000));
    let mut held = root.alloc::<u8>(&stream, 900)?;
    let mut large = Task::waiting(left.reserve_async(800));
    let small = Task::waiting(right.alloc_async::<u8>(&stream, 100));
    let mut last = Task::waiting(root.reserve_async(150));
    held.truncate(300)?;
    assert!(!small.is_woken() && !last.is_woken());
    large.assert_waits();
    drop(held);
    let large = large.finish()?;
    last.assert_waits();
    let small = small.finish()?;
    last.assert_waits();
    drop(small);
    assert_eq!((last.finish()?.cap(), large.cap()), (150, 800));
    Ok(())
}

#[rstest]
fn a_wait_at_one_childs_cap_holds_up_no_other(stream: Fixture<Stream>) -> Result<()> {
    let root = budget(&stream);
    let (left, right) = (root.child(100), root.child(100));
    let held = left.reserve(100)?;
    let waiter = Task::waiting(left.reserve_async(1));
    at_once(right.reserve_async(100))?;
    drop(held);
    waiter.finish().map(drop)
}

#[rstest]
fn a_cancelled_waiter_passes_its_turn_on_and_keeps_nothing(
    stream: Fixture<Stream>,
    #[values(false, true)] is_woken_first: bool,
) -> Result<()> {
    let root = budget(&stream);
    let held = root.reserve(600)?;
    let first = Task::waiting(root.alloc_async::<u8>(&stream, 1000));
    let second = Task::waiting(root.reserve_async(400));
    let held = (!is_woken_first).then_some(held);
    drop(first);
    drop((second.finish()?, held));
    assert_eq!(root.used(), 0);
    Ok(())
}

#[rstest]
fn a_request_over_any_cap_fails_at_once_even_behind_others(stream: Fixture<Stream>) -> Result<()> {
    let root = budget(&stream);
    let held = root.reserve(600)?;
    let _first = Task::waiting(root.reserve_async(600));
    assert_eq!(cause(at_once(root.child(5000).reserve_async(1001))), BudgetReached);
    assert_eq!(cause(at_once(root.child(10).alloc_async::<u8>(&stream, 11))), BudgetReached);
    assert_eq!(cause(at_once(held.grow_async(401))), BudgetReached);
    assert_eq!(cause(at_once(held.grow_async(usize::MAX))), BudgetReached);
    assert!(at_once(root.alloc_async::<u8>(&stream, 0))?.is_empty());
    Ok(())
}

#[rstest]
fn when_every_reservation_waits_to_grow_the_last_to_ask_fails(
    stream: Fixture<Stream>,
) -> Result<()> {
    let root = budget(&stream);
    let (first, second) = (root.child(900).reserve(400)?, root.child(900).reserve(400)?);
    let third = root.reserve(200)?;
    let mut growths = [&first, &second].map(|job| Task::waiting(job.grow_async(150)));
    assert_eq!(cause(at_once(third.grow_async(150))), Deadlock);
    growths.iter_mut().for_each(Task::assert_waits);
    drop(third);
    growths[0].run().unwrap()?;
    growths[1].assert_waits();
    assert_eq!(first.shrink(usize::MAX), 550);
    growths[1].run().unwrap()?;
    assert_eq!((first.cap(), second.cap(), root.used()), (0, 550, 550));
    Ok(())
}

#[rstest]
fn a_holder_goes_before_a_newcomer_that_waits_for_it(stream: Fixture<Stream>) -> Result<()> {
    let root = budget(&stream);
    let job = root.reserve(500)?;
    let newcomer = Task::waiting(root.reserve_async(1000));
    at_once(job.grow_async(100))?;
    drop(job);
    newcomer.finish().map(drop)
}

#[rstest]
fn a_full_reservation_waits_only_for_the_jobs_inside_it(stream: Fixture<Stream>) -> Result<()> {
    let job = budget(&stream).reserve(500)?;
    let _own = job.alloc::<u8>(&stream, 300)?;
    assert_eq!(cause(at_once(job.alloc_async::<u8>(&stream, 300))), Deadlock);
    let step = job.reserve(200)?;
    let small = Task::waiting(job.reserve_async(200));
    drop(step);
    let step = small.finish()?;
    let large = Task::waiting(job.reserve_async(300));
    drop(step);
    assert_eq!(cause(large.finish()), Deadlock);
    Ok(())
}

#[rstest]
fn a_producer_inside_a_reservation_waits_through_a_child(stream: Fixture<Stream>) -> Result<()> {
    let batches = budget(&stream).reserve(500)?.child(500);
    let sent = at_once(batches.alloc_async::<u8>(&stream, 300))?;
    let producer = Task::waiting(batches.alloc_async::<u8>(&stream, 300));
    drop(sent);
    producer.finish().map(drop)
}

#[test]
fn tasks_that_hold_buffers_and_all_wait_for_more_do_not_hang() -> Result<()> {
    let engine = Engine::new(2, 8, 0)?;
    let (budget, parts) = (&engine.budget, engine.pieces(4)?);
    let (left, right) = (&engine.stream, engine.stream.device().new_stream()?);
    let both_hold = Cell::new(false);
    let mut last = Task::waiting(async {
        let _second = parts[1].get(budget, &right).await?;
        until(&both_hold).await;
        parts[3].get(budget, &right).await.map(drop)
    });
    let first = Task::waiting(async {
        let _both = (parts[0].get(budget, left).await?, parts[2].get(budget, left).await?);
        Result::<_>::Ok(budget.alloc_async::<u8>(left, 1).await)
    });
    both_hold.set(true);
    last.nudge();
    assert_eq!(cause(last.run().unwrap()), Deadlock);
    assert_eq!(cause(first.finish()?), Deadlock);
    Ok(())
}

#[test]
fn a_task_waits_for_a_buffer_that_another_has_got_for_the_same_stream() -> Result<()> {
    let engine = Engine::new(1, 8, 0)?;
    let (budget, parts) = (&engine.budget, engine.pieces(2)?);
    let mut reader = Task::new(parts[0].get(budget, &engine.stream));
    let read = reader.run().unwrap()?;
    let waiter = Task::waiting(parts[1].get(budget, &engine.stream));
    drop(read);
    waiter.finish().map(drop)
}

#[test]
fn a_waiter_is_served_by_a_buffer_that_becomes_spillable() -> Result<()> {
    let engine = Engine::new(2, 8, 0)?;
    let job = engine.budget.reserve(PIECE)?;
    let part = piece_in(&job, &engine.stream, 0, 0)?;
    let buffer = engine.stream.zeros_in::<u8>(&engine.budget, PIECE)?;
    let first = Task::waiting(engine.budget.reserve_async(PIECE));
    let mut second = Task::waiting(engine.budget.reserve_async(PIECE));
    let _spillable = engine.budget.spillable(buffer, 1)?;
    let _first = first.finish()?;
    second.assert_waits();
    assert_eq!(part.tier(), Tier::Device);
    drop(job);
    second.finish()?;
    assert_eq!(part.tier(), Tier::Pinned);
    Ok(())
}

#[test]
fn a_wait_to_get_a_buffer_ends_when_another_task_brings_it_back() -> Result<()> {
    let engine = Engine::new(2, 8, 0)?;
    let part = engine.piece(0, 0)?;
    engine.spill_all()?;
    let query = engine.budget.child(PIECE);
    let _all = query.reserve(PIECE)?;
    let waiter = Task::waiting(part.get(&query, &engine.stream));
    engine.read(&part)?;
    waiter.finish().map(drop)
}

#[rstest]
fn a_buffer_dropped_in_a_callback_serves_a_waiter(stream: Fixture<Stream>) -> Result<()> {
    let root = budget(&stream);
    let held = root.alloc::<u8>(&stream, 1000)?;
    let waiter = Task::waiting(root.reserve_async(1000));
    let (sender, dropped) = std::sync::mpsc::channel();
    stream.add_callback(move |_| {
        drop(held);
        sender.send(()).unwrap();
    })?;
    dropped.recv().unwrap();
    waiter.finish().map(drop)
}

#[rstest]
fn a_producer_is_held_back_until_its_consumer_lets_go(stream: Fixture<Stream>) -> Result<()> {
    let root = budget(&stream);
    let (sender, batches) = std::sync::mpsc::channel();
    let consumer = std::thread::spawn(move || batches.into_iter().count());
    for _ in 0..200 {
        sender.send(block_on(root.alloc_async::<u8>(&stream, 400))?).unwrap();
    }
    drop(sender);
    assert_eq!(consumer.join().unwrap(), 200);
    Ok(())
}

#[expect(dead_code, reason = "it only has to compile")]
fn the_futures_can_move_between_threads(
    it: &Budget<Device>,
    part: &mut Spillable<u8>,
    on: &Stream,
) {
    fn is_send(_: impl Send) {}
    is_send((it.reserve_async(1), it.grow_async(1), it.alloc_async::<u8>(on, 1), part.get(it, on)));
    is_send(part.get_mut(it, on));
}
