//! What the thread that is to release a flag may do while a stream waits on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use cuda_core::{
    Arena, Budget, Buffer, Device, ErrorKind, Flag, Graph, Limit, MIB, MemoryResource, PinnedCache,
    PlainDevice, PlainPinned, Pool, Result, SleepContents, SpillStore, Stream, VirtualBuffer,
};
use cuda_test_utils::kernels::PTX;
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Rig, stream};
use rstest::rstest;

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, kind: ErrorKind, cause: &str) {
    let error = outcome.map(drop).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
}

/// Leaves `stream` held, with a fill of `buffer` behind the wait.
fn hold_with(stream: &Stream, buffer: &mut Buffer<u32>) -> Result<Flag> {
    let flag = Flag::new(stream.device())?;
    stream.fill(&mut *buffer, 0)?;
    stream.wait_until(&flag, 1)?;
    stream.fill(buffer, 7)?;
    Ok(flag)
}

fn capped(device: &Device) -> Result<Arena> {
    Arena::builder(device).cap(4 * MIB).build()
}

/// A GPU may put both streams on one queue, so only the simulator promises this.
#[test]
fn a_signal_may_follow_a_use_of_what_was_written_before_the_wait() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let (waiter, signaller) = (rig.device().new_stream()?, rig.device().new_stream()?);
    let (flag, mut input) = (Flag::new(&rig.device())?, waiter.alloc::<u32>(4)?);
    let mut output = signaller.alloc::<u32>(4)?;
    waiter.fill(&mut input, 7)?;
    waiter.wait_until(&flag, 1)?;
    signaller.copy(&input, &mut output)?;
    signaller.signal(&flag, 1)?;
    assert_eq!(waiter.download(&output)?, [7; 4]);
    Ok(())
}

#[derive(Debug, Clone, Copy)]
enum Link {
    Buffer,
    Event,
    OtherFlag,
    MemoryAtTheCap,
}

#[rstest]
fn a_signal_behind_its_own_wait_is_refused(
    stream: Fixture<Stream>,
    #[values(Link::Buffer, Link::Event, Link::OtherFlag, Link::MemoryAtTheCap)] link: Link,
    #[values(false, true)] is_captured: bool,
) -> Result<()> {
    let (device, signaller) = (stream.device(), stream.device().new_stream()?);
    let (arena, other_flag) = (capped(device)?, Flag::new(device)?);
    let mut words = arena.alloc::<u32>(&stream, MIB)?;
    let flag = Flag::new(device)?;
    let mut graph = Graph::capture(device, |it| it.signal(&flag, 1))?;
    graph.upload(&signaller).and_then(|()| signaller.synchronize())?;
    stream.wait_until(&flag, 1)?;
    stream.fill(&mut words, 7)?;
    match link {
        Link::Buffer => signaller.fill(&mut words, 8)?,
        Link::Event => signaller.wait_event(&stream.record_event()?)?,
        Link::OtherFlag => {
            stream.signal(&other_flag, 1)?;
            signaller.wait_until(&other_flag, 1)?;
        }
        Link::MemoryAtTheCap => {
            drop(words);
            drop(arena.alloc::<u32>(&signaller, MIB)?);
        }
    }

    let outcome = if is_captured { graph.replay(&signaller) } else { signaller.signal(&flag, 1) };
    assert_refused(outcome, ErrorKind::InvalidArgument, "could never run");

    // The next step of the count is no such signal.
    signaller.signal(&flag, 2)?;
    flag.store(1);
    signaller.synchronize()?;
    assert_eq!(flag.load(), 2);
    Ok(())
}

#[rstest]
fn an_allocation_at_the_cap_takes_the_held_memory_in_stream_order(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (arena, other) = (capped(stream.device())?, stream.device().new_stream()?);
    let flag = hold_with(&stream, &mut arena.alloc(&stream, MIB)?)?;
    let mut words = arena.alloc::<u32>(&other, MIB)?;
    other.fill(&mut words, 8)?;
    flag.store(1);
    stream.synchronize()?;
    assert_eq!(other.download(words.slice(..2)?)?, [8; 2]);
    Ok(())
}

#[derive(Debug, Clone, Copy)]
enum Owner {
    Arena,
    Pool,
    PinnedCache,
    PlainDevice,
    PlainPinned,
}

/// As an early return drops them. The fixture checks that nothing is left.
#[rstest]
fn memory_that_the_held_stream_uses_may_be_dropped(
    stream: Fixture<Stream>,
    #[values(
        Owner::Arena,
        Owner::Pool,
        Owner::PinnedCache,
        Owner::PlainDevice,
        Owner::PlainPinned
    )]
    owner: Owner,
) -> Result<()> {
    let device = stream.device();
    let resource: Box<dyn MemoryResource> = match owner {
        Owner::Arena => Box::new(capped(device)?),
        Owner::Pool => Box::new(Pool::builder(device).cap(64 * MIB).build()?),
        Owner::PinnedCache => Box::new(PinnedCache::new(device, 4 * MIB)),
        Owner::PlainDevice => Box::new(PlainDevice::new()),
        Owner::PlainPinned => Box::new(PlainPinned::new()),
    };
    let mut words = resource.alloc::<u32>(&stream, 1024)?;
    let flag = hold_with(&stream, &mut words)?;
    drop((words, resource));
    assert!(!stream.is_idle()?);
    flag.store(1);
    device.synchronize()
}

#[rstest]
fn a_virtual_buffer_is_released_once_the_held_work_has_run(stream: Fixture<Stream>) -> Result<()> {
    let mut words = VirtualBuffer::<u32>::builder(&stream).build()?;
    words.grow(1024)?;
    let flag = Flag::new(stream.device())?;
    stream.wait_until(&flag, 1)?;
    stream.fill(&mut words, 7)?;
    stream.rig().calls().clear();
    drop(words);
    assert_eq!(stream.rig().calls().count_of("cuMemUnmap"), 0);
    flag.store(1);
    stream.synchronize()?;
    assert_eq!(stream.rig().calls().count_of("cuMemUnmap"), 1);
    Ok(())
}

/// The driver waits for the whole device in each of these, whoever has used them.
#[rstest]
fn plain_memory_and_modules_are_released_after_the_wait(stream: Fixture<Stream>) -> Result<()> {
    let (device, other) = (stream.device(), stream.device().new_stream()?);
    let unrelated = (PlainDevice::new().alloc::<u32>(&other, 4)?, device.load_ptx(PTX)?);
    let cache = PinnedCache::new(device, 4 * MIB);
    drop(cache.alloc::<u32>(&other, 4)?);
    let flag = hold_with(&stream, &mut stream.alloc(4)?)?;
    let releases =
        || ["cuMemFree_v2", "cuModuleUnload"].map(|it| stream.rig().calls().count_of(it));
    stream.rig().calls().clear();
    drop((unrelated, cache));
    other.synchronize()?;
    assert_eq!(releases(), [0, 0]);
    flag.store(1);
    stream.synchronize()?;
    assert_eq!(releases(), [1, 1]);
    Ok(())
}

#[rstest]
fn calls_that_must_outlast_the_wait_are_refused_in_the_end(stream: Fixture<Stream>) -> Result<()> {
    let (device, other) = (stream.device(), stream.device().new_stream()?);
    let (arena, cache) = (capped(device)?, PinnedCache::new(device, 4 * MIB));
    let (mut words, mut pinned) = (arena.alloc(&stream, 4)?, cache.alloc::<u32>(&stream, MIB)?);
    let idle = PinnedCache::new(device, 4 * MIB);
    drop(idle.alloc::<u32>(&other, 4)?);
    let flag = hold_with(&stream, &mut words)?;
    stream.fill(&mut pinned, 7)?;
    drop(pinned);

    assert_refused(device.load_ptx(PTX), ErrorKind::InUse, "held by a flag");
    assert_refused(idle.trim(), ErrorKind::InUse, "held by a flag");
    assert_refused(device.set_limit(Limit::Stack, 2048), ErrorKind::InUse, "held by a flag");
    assert_refused(arena.sleep(SleepContents::Save), ErrorKind::InUse, "held by a flag");
    assert_refused(cache.alloc::<u32>(&other, MIB), ErrorKind::InUse, "held by a flag");

    flag.store(1);
    device.load_ptx(PTX)?;
    arena.sleep(SleepContents::Save).and_then(|()| arena.wake())?;
    cache.alloc::<u32>(&other, MIB)?;
    assert_eq!(stream.download(&words)?, [7; 4]);
    Ok(())
}

#[rstest]
fn a_virtual_buffer_is_not_remapped_behind_the_wait(stream: Fixture<Stream>) -> Result<()> {
    let mut words = VirtualBuffer::<u32>::builder(&stream).build()?;
    words.grow(4)?;
    let flag = Flag::new(stream.device())?;
    stream.wait_until(&flag, 1)?;
    stream.fill(&mut words, 7)?;

    assert_refused(words.sleep(SleepContents::Save), ErrorKind::InUse, "held by a flag");
    assert_refused(words.shrink(4), ErrorKind::InUse, "held by a flag");
    assert_refused(words.decommit(..), ErrorKind::InUse, "held by a flag");

    flag.store(1);
    assert_eq!(stream.download(&words)?, [7; 4]);
    Ok(())
}

/// The driver learns that a free has run only when its stream is synchronised.
#[rstest]
fn a_pool_may_be_dropped_whose_frees_came_before_the_wait(stream: Fixture<Stream>) -> Result<()> {
    let pool = Pool::builder(stream.device()).cap(64 * MIB).build()?;
    let flag = Flag::new(stream.device())?;
    drop(pool.alloc::<u32>(&stream, 4 * MIB)?);
    stream.wait_until(&flag, 1)?;
    drop(pool);
    flag.store(1);
    stream.device().synchronize()
}

#[test]
fn another_device_is_not_held() -> Result<()> {
    let rig = Rig::simulated(Machine::builder().devices(2).build());
    let (stream, other) = (rig.device().new_stream()?, rig.open(1)?);
    let flag = hold_with(&stream, &mut stream.alloc(4)?)?;
    other.load_ptx(PTX)?;
    other.set_limit(Limit::Stack, 2048)?;
    other.new_stream()?.signal(&flag, 1)?;
    stream.synchronize()
}

#[rstest]
fn a_request_at_the_cap_waits_for_a_drop_that_was_put_off(stream: Fixture<Stream>) -> Result<()> {
    let (budget, other) = (Budget::new(PlainDevice::new(), MIB), stream.device().new_stream()?);
    let bytes = budget.alloc::<u8>(&other, MIB)?;
    let flag = hold_with(&stream, &mut stream.alloc(4)?)?;
    drop(bytes);
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(200));
            flag.store(1);
        });
        budget.alloc::<u8>(&other, MIB).map(drop)
    })
}

#[rstest]
fn a_wait_for_the_device_is_refused_while_waits_always_overlap(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (flag, is_over) = (Flag::new(stream.device())?, AtomicBool::new(false));
    stream.wait_until(&flag, 1)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut step = 1;
            while !is_over.load(Ordering::SeqCst) {
                stream.wait_until(&flag, step + 1).unwrap();
                flag.store(step);
                step += 1;
                thread::sleep(Duration::from_millis(10));
            }
            flag.store(step + 1);
        });
        let outcome = stream.device().load_ptx(PTX);
        is_over.store(true, Ordering::SeqCst);
        assert_refused(outcome, ErrorKind::InUse, "held by a flag");
    });
    stream.synchronize()
}

/// Together the waits outlast the patience for one.
#[rstest]
fn a_flag_that_keeps_counting_fails_no_request(stream: Fixture<Stream>) -> Result<()> {
    const STEPS: u32 = 12;
    let (device, other) = (stream.device(), stream.device().new_stream()?);
    let (flag, cache) = (Flag::new(device)?, PinnedCache::new(device, 4 * MIB));
    let mut pinned = cache.alloc::<u32>(&stream, MIB)?;
    stream.fill(&mut pinned, 0)?;
    (1..=STEPS).try_for_each(|step| stream.wait_until(&flag, step))?;
    stream.fill(&mut pinned, 7)?;
    drop(pinned);
    thread::scope(|scope| {
        scope.spawn(|| {
            for step in 1..=STEPS {
                thread::sleep(Duration::from_millis(500));
                flag.store(step);
            }
        });
        cache.alloc::<u32>(&other, MIB).map(drop)
    })
}

/// The store's copy is held too, though it is on a stream of its own.
#[rstest]
fn a_spill_of_what_the_held_stream_writes_does_not_block(stream: Fixture<Stream>) -> Result<()> {
    let (device, other) = (stream.device(), stream.device().new_stream()?);
    let store = SpillStore::builder(device).pinned(16 * MIB).build()?;
    let budget = store.budget(capped(device)?, 4 * MIB);
    let mut words = budget.alloc::<u32>(&stream, MIB)?;
    let flag = hold_with(&stream, &mut words)?;
    let spilled = budget.spillable(words, 0)?;
    drop(budget.alloc::<u32>(&other, MIB)?);
    flag.store(1);
    let words = pollster::block_on(spilled.get(&budget, &other))?;
    assert_eq!(other.download(words.slice(..2)?)?, [7; 2]);
    Ok(())
}

#[test]
fn transfers_and_updates_behind_the_wait_are_refused_in_the_end() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let (device, stream) = (&rig.device(), rig.device().new_stream()?);
    let cache = PinnedCache::new(device, 4 * MIB);
    let (source, mut pinned) = (cache.alloc::<u32>(&stream, 4)?, cache.alloc(&stream, 4)?);
    let mut words = stream.alloc(4)?;
    let record = |it: &Stream| it.zeros::<u8>(4).map(drop);
    let mut graph = Graph::capture(device, record)?;
    let flag = hold_with(&stream, &mut words)?;
    graph.replay(&stream)?;

    assert_refused(graph.update(record), ErrorKind::InUse, "held by a flag");
    assert_refused(stream.copy(&source, &mut pinned), ErrorKind::InUse, "held by a flag");
    assert_refused(stream.upload_into(&[1; 4], &mut pinned), ErrorKind::InUse, "held by a flag");
    assert_refused(stream.upload(&vec![0u8; 48 * MIB]), ErrorKind::InUse, "held by a flag");

    flag.store(1);
    graph.update(record)?;
    assert_eq!(stream.download(&words)?, [7; 4]);
    Ok(())
}

#[test]
fn a_refusal_at_the_shared_cap_names_the_flag() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let (device, stream) = (&rig.device(), rig.device().new_stream()?);
    let arena = device.arena()?;
    let capture = || Graph::capture(device, |it| it.zeros::<u8>(4 * MIB).map(drop));
    arena.set_cap(4 * MIB)?;
    let flag = hold_with(&stream, &mut stream.alloc(MIB)?)?;

    assert_refused(capture(), ErrorKind::InUse, "held by a flag");
    assert_refused(arena.set_cap(2 * MIB), ErrorKind::InUse, "held by a flag");

    flag.store(1);
    drop(capture()?);
    arena.set_cap(2 * MIB)
}

#[test]
fn a_refusal_for_a_drop_that_was_put_off_names_the_flag() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let (stream, other) = (rig.device().new_stream()?, rig.device().new_stream()?);
    let budget = Budget::new(PlainDevice::new(), MIB);
    let bytes = budget.alloc::<u8>(&other, MIB)?;
    let flag = hold_with(&stream, &mut stream.alloc(4)?)?;
    drop(bytes);
    assert_refused(budget.alloc::<u8>(&other, MIB), ErrorKind::OutOfMemory, "value of the flag");
    flag.store(1);
    budget.alloc::<u8>(&other, MIB).map(drop)
}

#[test]
fn sixteen_threads_hold_a_thousand_streams_at_a_full_cap() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let device = rig.device();
    let arena = Arena::builder(&device).cap(32 * MIB).build()?;
    let (flag, reader) = (Flag::new(&device)?, device.new_stream()?);
    let queue_one = |tag: u32| {
        let stream = device.new_stream()?;
        let mut result = stream.alloc::<u32>(1)?;
        stream.wait_until(&flag, 1)?;
        let mut batch = arena.alloc::<u32>(&stream, 8 * 1024)?;
        stream.fill(&mut batch, tag)?;
        stream.copy(batch.slice(..1)?, &mut result)?;
        drop(PlainDevice::new().alloc::<u8>(&reader, 1)?);
        Ok((tag, result))
    };
    let queued: Result<Vec<Vec<_>>> = thread::scope(|scope| {
        let spawn = |first: u32| scope.spawn(move || (first..first + 64).map(queue_one).collect());
        let threads = Vec::from_iter((0..1024).step_by(64).map(spawn));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    // They have the whole cap, so this follows one of them.
    let one_more = queue_one(1024);
    let frees_while_held = rig.calls().count_of("cuMemFree_v2");
    flag.store(1);

    for (tag, result) in queued?.into_iter().flatten().chain([one_more?]) {
        assert_eq!(reader.download(&result)?, [tag]);
    }
    device.synchronize()?;
    assert_eq!(arena.stats().peak_reserved, 32 * MIB);
    assert_eq!((frees_while_held, rig.calls().count_of("cuMemFree_v2")), (0, 1025));
    Ok(())
}
