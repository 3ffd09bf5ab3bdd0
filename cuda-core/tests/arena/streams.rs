//! Memory that passes from one stream to another.

use std::thread;
use std::time::Duration;

use cuda_core::{Arena, Device, Graph, MIB, MemoryResource, Stream};
use cuda_test_utils::{Fixture, Latch, device};
use rstest::rstest;

use crate::waiters::free_behind_latch;
use crate::{assert_tag, capped, streams, tagged, uncapped};

#[rstest]
fn memory_idle_on_another_stream_is_used_before_an_allocation_fails(device: Fixture<Device>) {
    let (streams, arena) = (streams::<3>(&device), capped(&device, 8 * MIB));
    for (tag, stream) in (0..).zip(streams.iter().cycle().take(7)) {
        assert_tag(stream, &tagged(&arena, stream, 8 * MIB, tag), tag);
    }
    assert_eq!(arena.stats().peak_reserved, 8 * MIB);
}

#[rstest]
fn a_stuck_stream_does_not_block_memory_that_another_has_finished_with(device: Fixture<Device>) {
    let ([stuck, finished, asking], arena) = (streams(&device), capped(&device, 16 * MIB));
    let _latch = free_behind_latch(&arena, &stuck, 8 * MIB);
    drop(tagged(&arena, &finished, 8 * MIB, 1));

    let _taken = arena.alloc::<u8>(&asking, 8 * MIB).unwrap();
    let _own_memory_again = arena.alloc::<u8>(&stuck, 8 * MIB).unwrap();

    assert!(!stuck.is_idle().unwrap());
}

#[rstest]
fn memory_is_not_taken_from_a_stream_that_is_still_using_it(device: Fixture<Device>) {
    let [stuck, asking] = streams(&device);
    let builder = Arena::builder(&device).cap(8 * MIB).max_wait(Duration::from_millis(20));
    let arena = builder.build().unwrap();
    let latch = free_behind_latch(&arena, &stuck, 8 * MIB);

    let error = arena.alloc::<u8>(&asking, 8 * MIB).unwrap_err();
    assert_eq!(error.out_of_memory().unwrap().usage.awaiting_free, 8 * MIB, "{error}");
    assert_eq!(device.rig().calls().count_of("cuMemUnmap"), 0);

    drop(latch);
    assert_tag(&asking, &tagged(&arena, &asking, 8 * MIB, 1), 1);
}

#[rstest]
fn a_waiting_allocation_holds_up_nobody_and_takes_what_comes_free_first(device: Fixture<Device>) {
    let ([stuck, other, asking], arena) = (streams(&device), capped(&device, 16 * MIB));
    let _latch = free_behind_latch(&arena, &stuck, 8 * MIB);
    let held = arena.alloc::<u8>(&other, 8 * MIB).unwrap();
    let calls = device.rig().calls();
    let queries = calls.count_of("cuEventQuery");

    thread::scope(|scope| {
        let waiter = scope.spawn(|| arena.alloc::<u8>(&asking, 8 * MIB));
        while calls.count_of("cuEventQuery") == queries && !waiter.is_finished() {
            thread::yield_now();
        }
        assert_eq!(arena.stats().live, 8 * MIB);
        drop(held);
        waiter.join().unwrap().unwrap();
    });

    assert!(!stuck.is_idle().unwrap());
}

#[rstest]
fn memory_last_used_on_a_stuck_stream_stays_put_whoever_allocated_it(device: Fixture<Device>) {
    let ([origin, stuck], arena) = (streams(&device), uncapped(&device));
    let mut buffer = tagged(&arena, &origin, 4 * MIB, 1);
    let latch = Latch::hold(&stuck);
    stuck.fill(buffer.slice_mut(..1).unwrap(), 2).unwrap();
    drop(buffer);

    assert_eq!(arena.trim().unwrap(), 0);
    drop(latch);
    stuck.synchronize().unwrap();
    assert_eq!(arena.trim().unwrap(), 4 * MIB);
}

#[rstest]
fn chunks_that_a_busy_stream_reuses_after_a_trim_stay_mapped(device: Fixture<Device>) {
    let ([stream], arena) = (streams(&device), uncapped(&device));
    let latch = free_behind_latch(&arena, &stream, 8 * MIB);
    assert_eq!(arena.trim().unwrap(), 0);
    let again = tagged(&arena, &stream, 8 * MIB, 5);
    drop(latch);

    assert_eq!(arena.trim().unwrap(), 0);
    assert_tag(&stream, &again, 5);
}

#[rstest]
fn new_streams_move_into_the_heaps_of_dropped_ones(device: Fixture<Device>) {
    let arena = uncapped(&device);
    let request = |tag| {
        let [stream] = streams(&device);
        assert_tag(&stream, &tagged(&arena, &stream, 4 * MIB, tag), tag);
    };
    request(0);
    let (before, maps) = (arena.stats(), device.rig().calls().count_of("cuMemMap"));

    (1..50).for_each(request);

    assert_eq!((arena.stats(), device.rig().calls().count_of("cuMemMap")), (before, maps));
}

#[rstest]
fn a_dropped_streams_heap_is_taken_back_only_after_its_work(device: Fixture<Device>) {
    let ([gate, dropped, next], arena) = (streams(&device), uncapped(&device));
    let mut buffer = tagged(&arena, &dropped, 4 * MIB, 1);
    let (latch, address) = (Latch::hold(&gate), buffer.address());
    dropped.wait(&gate).unwrap();
    dropped.fill(buffer.slice_mut(..1).unwrap(), 2).unwrap();
    drop((buffer, dropped));

    let other = arena.alloc::<u8>(&next, 4 * MIB).unwrap();
    assert_ne!(other.address(), address);
    assert_eq!(arena.trim().unwrap(), 0);

    drop((latch, other));
    device.synchronize().unwrap();
    assert_eq!(arena.trim().unwrap(), 8 * MIB);
    assert_eq!(arena.stats().address_space, 0);
}

#[rstest]
fn moving_and_trimming_leave_another_threads_capture_intact(device: Fixture<Device>) {
    let ([first, second], arena) = (streams(&device), capped(&device, 8 * MIB));
    let mut result = first.zeros::<u32>(4).unwrap();
    drop(tagged(&arena, &first, 8 * MIB, 1));

    let mut graph = Graph::capture(&device, |capturing| {
        let meddle = || arena.alloc::<u8>(&second, 8 * MIB).map(drop).and_then(|()| arena.trim());
        thread::scope(|scope| scope.spawn(meddle).join().unwrap())?;
        capturing.fill(&mut result, 3)
    })
    .unwrap();

    graph.replay(&first).unwrap();
    assert_eq!(first.download(&result).unwrap(), [3; 4]);
}

#[rstest]
fn a_graphs_freed_temporaries_stay_mapped_for_its_replays(device: Fixture<Device>) {
    let [stream] = streams(&device);
    let mut result = stream.zeros::<u32>(4).unwrap();
    let record = |capturing: &Stream| {
        let beside = capturing.fork()?;
        let mut temporary = capturing.alloc::<u32>(MIB)?;
        capturing.fill(&mut temporary, 9)?;
        capturing.copy(temporary.slice(..4)?, &mut result)?;
        drop(temporary);
        assert!(beside.alloc::<u32>(MIB).is_err(), "chunks moved between branches");
        Ok(())
    };
    let mut graph = Graph::builder(&device).cap(4 * MIB).capture(record).unwrap();

    graph.replay(&stream).unwrap();
    assert_eq!(stream.download(&result).unwrap(), [9; 4]);
}
