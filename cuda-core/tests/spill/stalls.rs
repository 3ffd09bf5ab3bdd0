//! Waits that only time shows to be hopeless, and those that look like them.

use std::cell::Cell;
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use cuda_core::OutOfMemoryCause::{Deadlock, Stalled};
use cuda_core::{Budget, Device, Graph, MemoryResource, Result, Stream};
use cuda_test_utils::{Fixture, Latch, block_on, stream};
use rstest::rstest;

use crate::support::*;

const TIMEOUT: Duration = Duration::from_millis(16);
/// A wait that has lasted this long has outlasted the timeout.
const LONG: Duration = Duration::from_millis(200);

fn budget(stream: &Stream) -> Budget<Device> {
    patient(Budget::new(stream.device().clone(), 1000)).deadlock_timeout(TIMEOUT)
}

#[derive(Debug, Clone, Copy)]
enum Take {
    Alloc,
    Reserve,
    AllocAsync,
    ReserveAsync,
}

impl Take {
    async fn of(
        self,
        budget: &Budget<Device>,
        stream: &Stream,
        bytes: usize,
    ) -> Result<Box<dyn std::fmt::Debug + Send>> {
        Ok(match self {
            Self::Alloc => Box::new(budget.alloc::<u8>(stream, bytes)?),
            Self::Reserve => Box::new(budget.reserve(bytes)?),
            Self::AllocAsync => Box::new(budget.alloc_async::<u8>(stream, bytes).await?),
            Self::ReserveAsync => Box::new(budget.reserve_async(bytes).await?),
        })
    }
}

#[rstest]
fn by_default_a_task_that_waits_for_itself_is_told_why(stream: Fixture<Stream>) -> Result<()> {
    let server = Budget::new(stream.device().clone(), 1000).label("server");
    let _kept = server.child(1000).label("q17").alloc::<u8>(&stream, 600)?;
    let error = Task::new(server.reserve_async(600)).finish_later().unwrap_err();
    let message = error.to_string();
    assert_eq!(error.out_of_memory().unwrap().cause, Deadlock);
    for part in ["budget \"server\"", "600 B held by a user of \"q17\"", "deadlock_timeout"] {
        assert!(message.contains(part), "{message}");
    }
    Ok(())
}

#[rstest]
fn a_task_that_keeps_memory_and_awaits_more_fails(
    stream: Fixture<Stream>,
    #[values(Take::Alloc, Take::Reserve, Take::AllocAsync, Take::ReserveAsync)] first: Take,
    #[values(Take::AllocAsync, Take::ReserveAsync)] second: Take,
) {
    let root = budget(&stream);
    let task = Task::new(async {
        let _kept = first.of(&root.child(700), &stream, 600).await?;
        second.of(&root.child(700), &stream, 600).await
    });
    assert_eq!((cause(task.finish_later()), root.used()), (Deadlock, 0));
}

#[rstest]
fn a_thread_that_blocks_is_one_task_whatever_its_streams(stream: Fixture<Stream>) -> Result<()> {
    let (root, other) = (budget(&stream).stall_timeout(FOREVER), stream.device().new_stream()?);
    let _kept = root.alloc::<u8>(&other, 600)?;
    assert_eq!(cause(block_on(root.alloc_async::<u8>(&stream, 600))), Deadlock);
    Ok(())
}

#[rstest]
fn memory_that_was_taken_on_another_thread_is_known_by_its_stream(
    stream: Fixture<Stream>,
    #[values(Take::AllocAsync, Take::ReserveAsync)] second: Take,
) {
    let (root, stream) = (budget(&stream), &*stream);
    let take = || root.alloc::<u8>(stream, 600).unwrap();
    let _kept = thread::scope(|scope| scope.spawn(take).join().unwrap());
    let task = Task::new(async {
        if let Take::ReserveAsync = second {
            stream.completion()?.await?;
        }
        second.of(&root, stream, 600).await
    });
    assert_eq!(cause(task.finish_later()), Deadlock);
}

#[test]
fn a_spillable_buffer_is_with_the_task_that_has_got_it() -> Result<()> {
    let engine = Engine::new(2, 8, 0)?;
    let budget = engine.budget.clone().deadlock_timeout(TIMEOUT);
    let (parts, other) = (engine.pieces(2)?, engine.stream.device().new_stream()?);
    let mut reader = Task::new(parts[0].get(&budget, &other));
    let read = reader.run().unwrap()?;
    let mut task = Task::new(async {
        let _own = parts[1].get(&budget, &engine.stream).await?;
        drop(budget.reserve_async(PIECE).await?);
        budget.reserve_async(2 * PIECE).await
    });
    assert!(run_for(LONG, &mut [&mut task]).is_none());
    drop(read);
    assert_eq!(cause(task.finish_later()), Deadlock);
    Ok(())
}

#[rstest]
fn of_sixteen_threads_that_wait_for_each_other_one_fails(stream: Fixture<Stream>) {
    // It is also the time that the others get to go on, so it is long.
    let root = Budget::new(stream.device().clone(), 1600);
    let (device, all_hold) = (stream.device(), Barrier::new(16));
    let work = || {
        let stream = device.new_stream()?;
        let _kept = root.alloc::<u8>(&stream, 100)?;
        all_hold.wait();
        block_on(root.child(200).reserve_async(100)).map(drop)
    };
    let outcomes = thread::scope(|scope| [(); 16].map(|()| scope.spawn(work)).map(|it| it.join()));
    let failures = outcomes.into_iter().map(|it| it.unwrap()).filter(Result::is_err);
    assert_eq!(Vec::from_iter(failures.map(cause)), [Deadlock]);
}

#[rstest]
fn a_cycle_through_two_children_is_found(stream: Fixture<Stream>) -> Result<()> {
    let root = budget(&stream);
    let (left, right) = (root.child(100), root.child(100));
    let both_hold = Cell::new(false);
    let cross = async |kept: &Budget<Device>, wanted: &Budget<Device>| {
        let _kept = kept.reserve_async(100).await?;
        until(&both_hold).await;
        wanted.reserve_async(100).await.map(drop)
    };
    let [mut first, mut second] = [cross(&left, &right), cross(&right, &left)].map(Task::waiting);
    both_hold.set(true);
    for task in [&mut first, &mut second] {
        task.nudge();
        task.assert_waits();
    }
    let (failed, outcome) = run_for(FOREVER, &mut [&mut first, &mut second]).unwrap();
    assert_eq!(cause(outcome), Deadlock);
    if failed == 0 { second } else { first }.finish()
}

#[rstest]
fn a_holder_passes_an_earlier_request_that_waits_for_it(stream: Fixture<Stream>) -> Result<()> {
    let root = budget(&stream);
    let other = stream.device().new_stream()?;
    let kept = root.alloc::<u8>(&stream, 500)?;
    let mut large = Task::waiting(async { root.alloc_async::<u8>(&other, 1000).await.map(drop) });
    let mut holder = Task::waiting(async {
        for _ in 0..100 {
            root.alloc_async::<u8>(&stream, 100).await?;
        }
        drop(kept);
        Ok(())
    });
    let (first, outcome) = run_for(FOREVER, &mut [&mut large, &mut holder]).unwrap();
    assert_eq!(first, 1);
    outcome.and(large.finish_later())
}

#[rstest]
fn a_request_that_is_no_longer_polled_holds_up_no_other(stream: Fixture<Stream>) -> Result<()> {
    let root = budget(&stream);
    let held = root.reserve(1000)?;
    let forgotten = Task::waiting(root.reserve_async(100));
    drop(held);
    Task::new(root.reserve_async(100)).finish_later()?;
    forgotten.finish().map(drop)
}

#[rstest]
fn another_task_of_the_thread_may_be_idle_until_the_stall_timeout(
    stream: Fixture<Stream>,
    #[values(Take::Alloc, Take::AllocAsync, Take::ReserveAsync)] taken: Take,
) -> Result<()> {
    let (root, other) = (budget(&stream), stream.device().new_stream()?);
    let mut holder = Task::new(taken.of(&root, &other, 600));
    let _kept = holder.run().unwrap()?;
    let mut waiter = Task::new(root.alloc_async::<u8>(&stream, 600));
    assert!(run_for(LONG, &mut [&mut waiter]).is_none());
    drop(waiter);
    let hasty = root.clone().stall_timeout(TIMEOUT);
    assert_eq!(cause(Task::new(hasty.alloc_async::<u8>(&stream, 600)).finish_later()), Stalled);
    Ok(())
}

#[rstest]
fn a_reservation_that_was_handed_on_is_with_the_thread_that_uses_it(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (root, other) = (budget(&stream), stream.device().new_stream()?);
    let (finish, finished) = mpsc::channel::<()>();
    let mut acceptor = Task::new(async {
        let job = root.reserve_async(600).await?;
        let (start, started) = mpsc::channel();
        let worker = thread::spawn(move || {
            let rows = job.alloc::<u8>(&other, 1);
            start.send(()).unwrap();
            _ = finished.recv();
            rows.map(drop)
        });
        started.recv().unwrap();
        root.reserve_async(600).await?;
        worker.join().unwrap()
    });
    assert!(run_for(LONG, &mut [&mut acceptor]).is_none());
    drop(finish);
    acceptor.finish_later()
}

#[rstest]
fn a_producer_waits_for_as_long_as_its_consumer_lets_go(stream: Fixture<Stream>) -> Result<()> {
    let root = budget(&stream).stall_timeout(TIMEOUT);
    let batch = |_| root.child(20).alloc::<u8>(&stream, 20);
    let batches = (0..50).map(batch).collect::<Result<Vec<_>>>()?;
    let mut producer = Task::new(root.alloc_async::<u8>(&stream, 1000));
    for batch in batches {
        producer.assert_waits();
        thread::sleep(TIMEOUT / 4);
        drop(batch);
    }
    producer.finish().map(drop)
}

#[derive(Debug, Clone, Copy)]
enum Work {
    AtHome,
    Elsewhere,
    OnAPart,
    InAGraph,
}

#[rstest]
fn memory_is_waited_for_while_the_device_uses_it(
    stream: Fixture<Stream>,
    #[values(Work::AtHome, Work::Elsewhere, Work::OnAPart, Work::InAGraph)] work: Work,
) -> Result<()> {
    let (root, other) = (budget(&stream).stall_timeout(TIMEOUT), stream.device().new_stream()?);
    let mut batch = stream.zeros_in::<u8>(&root.reserve(600)?, 600)?;
    if let Work::OnAPart = work {
        batch = batch.split_at(1)?.1;
    }
    let record = |inside: &Stream| inside.fill(&mut batch, 1);
    let graph = matches!(work, Work::InAGraph).then(|| Graph::capture(stream.device(), record));
    let mut graph = graph.transpose()?;
    let user = if let Work::AtHome = work { &*stream } else { &other };
    let mut fill = || match &mut graph {
        Some(graph) => graph.replay(user),
        None => user.fill(&mut batch, 1),
    };
    // The first use may load a kernel, which would wait for the latch.
    fill()?;
    let latch = Latch::hold(user);
    fill()?;
    let mut producer = Task::new(root.alloc_async::<u8>(&stream, 600));
    assert!(run_for(LONG, &mut [&mut producer]).is_none());
    latch.release();
    assert_eq!(cause(producer.finish_later()), Deadlock);
    Ok(())
}

#[rstest]
fn other_traffic_does_not_hide_memory_that_stands_still(stream: Fixture<Stream>) -> Result<()> {
    let (root, other) = (budget(&stream).stall_timeout(TIMEOUT), stream.device().new_stream()?);
    let _weights = root.alloc::<u8>(&stream, 600)?;
    let mut waiter = Task::new(root.reserve_async(600));
    for _ in 0..FOREVER.as_millis() {
        other.download(&other.zeros_in::<u8>(&root, 100)?)?;
        if let Some(outcome) = waiter.run() {
            assert_eq!(cause(outcome), Stalled);
            return Ok(());
        }
        thread::sleep(Duration::from_millis(1));
    }
    panic!("the task hangs");
}
