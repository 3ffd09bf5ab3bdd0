//! Several threads at the cap.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use cuda_core::{Arena, Buffer, Device, ErrorKind, MIB, MemoryResource, Stream};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Latch, Rig, device};
use rstest::rstest;

use crate::{assert_tag, capped, streams, tagged};

/// Leaves `bytes` freed on `stream`, with work on them that cannot run until the latch opens.
pub(crate) fn free_behind_latch(arena: &Arena, stream: &Stream, bytes: usize) -> Latch {
    let mut buffer = tagged(arena, stream, bytes, 0);
    stream.fill(&mut buffer, 0).unwrap();
    let latch = Latch::hold(stream);
    stream.fill(&mut buffer, 0xdead).unwrap();
    latch
}

/// Runs `request` on another thread, and returns once that is waiting for the GPU.
fn start_waiter<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    rig: &Rig,
    request: impl FnOnce() -> T + Send + 'scope,
) -> thread::ScopedJoinHandle<'scope, T> {
    let queries = rig.calls().count_of("cuEventQuery");
    let waiter = scope.spawn(request);
    while rig.calls().count_of("cuEventQuery") < queries + 20 && !waiter.is_finished() {
        thread::yield_now();
    }
    waiter
}

#[rstest]
fn a_busy_stream_does_not_take_back_what_a_waiter_came_for_first(device: Fixture<Device>) {
    let ([busy, asking], arena) = (streams(&device), capped(&device, 100 * MIB));
    let latch = free_behind_latch(&arena, &busy, 64 * MIB);

    let served = thread::scope(|scope| {
        let waiter = start_waiter(scope, device.rig(), || tagged(&arena, &asking, 64 * MIB, 1));
        // This thread is also the one that must open the latch.
        let later = arena.alloc::<u8>(&busy, 64 * MIB);
        latch.release();
        assert_eq!(later.unwrap_err().kind(), ErrorKind::OutOfMemory);
        waiter.join().unwrap()
    });

    assert_tag(&asking, &served, 1);
}

#[rstest]
fn a_request_that_fits_beside_a_waiters_goes_ahead(device: Fixture<Device>) {
    let ([stuck, asking, other], arena) = (streams(&device), capped(&device, 100 * MIB));
    let latch = free_behind_latch(&arena, &stuck, 64 * MIB);

    thread::scope(|scope| {
        let waiter = start_waiter(scope, device.rig(), || arena.alloc::<u8>(&asking, 64 * MIB));
        for tag in 0..50 {
            assert_tag(&other, &tagged(&arena, &other, 32 * MIB, tag), tag);
        }
        assert!(!waiter.is_finished());
        latch.release();
        waiter.join().unwrap().unwrap();
    });
}

/// The worker always has two steps queued, whose scratch together is most of the cap. The waiter would fit
/// beside either, so only holding the worker back can serve it.
#[rstest]
fn a_stream_that_keeps_its_memory_in_flight_is_held_back(device: Fixture<Device>) {
    let ([busy, asking], arena) = (streams(&device), capped(&device, 64 * MIB));
    let flag = cuda_core::Flag::new(&device).unwrap();
    drop(tagged(&arena, &busy, 64 * MIB, 0));
    busy.synchronize().unwrap();
    let steps = AtomicUsize::new(0);
    let is_served = AtomicBool::new(false);

    thread::scope(|scope| {
        scope.spawn(|| {
            for step in (1..=300).take_while(|_| !is_served.load(SeqCst)) {
                busy.wait_until(&flag, step).unwrap();
                drop(tagged(&arena, &busy, 20 * MIB, step));
                flag.store(step.saturating_sub(2));
                steps.store(step as usize, SeqCst);
                thread::sleep(std::time::Duration::from_millis(3));
            }
            flag.store(1000);
        });
        while steps.load(SeqCst) < 3 {
            thread::yield_now();
        }
        let outcome = arena.alloc::<u8>(&asking, 44 * MIB).map(drop);
        is_served.store(true, SeqCst);
        outcome.unwrap();
        assert!(steps.load(SeqCst) < 300, "it was served only once the worker had stopped");
    });
}

/// Each thread keeps its share nearly full, and now and then wants a block that only moving chunks can give.
#[test]
fn threads_at_the_cap_move_no_chunk_in_vain() {
    const CAP: usize = 512 * MIB;
    const THREADS: usize = 8;
    let rig = Rig::simulated(Machine::new());
    let (streams, arena) = (streams::<THREADS>(&rig.device()), capped(&rig.device(), CAP));
    let refusals = std::sync::Mutex::new(Vec::new());
    let steps = std::sync::Barrier::new(THREADS);
    let churn = |seed, stream: &Stream| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut held = Vec::<Buffer<u8>>::new();
        let mut granules = 0;
        for step in 0..200 {
            let wanted = if step % 10 == 9 { 12 } else { random.usize(1..=2) };
            while held.iter().map(Buffer::len).sum::<usize>() + wanted * 2 * MIB > CAP / THREADS {
                held.swap_remove(random.usize(..held.len()));
            }
            match arena.alloc(stream, wanted * 2 * MIB) {
                Ok(buffer) => held.push(buffer),
                Err(error) => refusals.lock().unwrap().push(error),
            }
            granules += wanted;
            steps.wait();
        }
        granules
    };

    let granules: usize = thread::scope(|scope| {
        let spawn = |(seed, stream)| scope.spawn(move || churn(seed, stream));
        let threads = Vec::from_iter((0..).zip(&streams).map(spawn));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });

    // Whole granules within each thread's share always fit.
    assert!(refusals.lock().unwrap().is_empty(), "{refusals:?}");
    let count = |name| rig.calls().count_of(name);
    assert!(count("cuMemUnmap") > 0);
    assert!(count("cuMemMap") <= granules);
    assert_eq!(count("cuMemCreate"), CAP / (2 * MIB), "memory that moves is not made again");
    assert_eq!(count("cuMemMap") - count("cuMemUnmap"), CAP / (2 * MIB));
}

/// Every buffer is dropped while another stream still reads it, and one more thread keeps trimming.
#[test]
fn sixteen_threads_with_a_thousand_streams_are_all_served_at_the_cap() {
    const THREADS: usize = 16;
    let rig = Rig::simulated(Machine::new());
    let device = rig.device();
    let arena = capped(&device, THREADS * 2 * MIB);
    let is_over = AtomicBool::new(false);
    let work = |first_tag: u32| {
        let streams = streams::<64>(&device);
        let mut results = Vec::new();
        for (tag, pair) in (first_tag..).zip(streams.windows(2)) {
            let mut result = pair[1].alloc::<u32>(1).unwrap();
            let batch = tagged(&arena, &pair[0], 2 * MIB, tag);
            pair[1].copy(batch.slice(..1).unwrap(), &mut result).unwrap();
            results.push((tag, result));
        }
        for (tag, result) in results {
            assert_eq!(streams[0].download(&result).unwrap(), [tag]);
        }
    };

    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                arena.trim().unwrap();
                thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        let threads =
            Vec::from_iter((0..THREADS as u32).map(|n| scope.spawn(move || work(100 * n))));
        let outcomes = Vec::from_iter(threads.into_iter().map(|thread| thread.join()));
        is_over.store(true, SeqCst);
        assert!(outcomes.iter().all(Result::is_ok));
    });

    device.synchronize().unwrap();
    arena.trim().unwrap();
    assert_eq!((arena.stats().reserved, arena.stats().peak_reserved), (0, THREADS * 2 * MIB));
}
