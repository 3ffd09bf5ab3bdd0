//! Ordering adds no wait that the data does not need.

use std::time::{Duration, Instant};

use cuda_core::{
    Arena, Buffer, Device, ErrorKind, GIB, Graph, KIB, MIB, MemoryResource, PinnedCache, Pool,
    Stream,
};
use cuda_sys::CUresult;
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Latch, Rig, device};
use rstest::rstest;

const WORDS: usize = 256;

/// Streams that have each filled and copied, since on a GPU the first of those may wait for the device.
fn streams<const N: usize>(device: &Device) -> [Stream; N] {
    std::array::from_fn(|_| {
        let stream = device.new_stream().unwrap();
        let mut words = [(); 2].map(|()| stream.alloc::<u32>(WORDS).unwrap());
        let [first, second] = &mut words;
        stream.fill(&mut *first, 0x0102_0304).unwrap();
        stream.copy(&*first, second).unwrap();
        stream.synchronize().unwrap();
        stream
    })
}

#[track_caller]
fn assert_drains(stream: &Stream) {
    let start = Instant::now();
    while !stream.is_idle().unwrap() {
        assert!(
            start.elapsed() < Duration::from_secs(10),
            "it waits for work that it does not need"
        );
        std::thread::yield_now();
    }
}

fn filled(resource: &dyn MemoryResource, stream: &Stream, bytes: usize, word: u32) -> Buffer<u32> {
    let mut buffer = MemoryResource::alloc(&resource, stream, bytes / 4).unwrap();
    stream.fill(buffer.slice_mut(..WORDS).unwrap(), word).unwrap();
    buffer
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Arena,
    Pool,
}

fn resource(device: &Device, kind: Kind, cap: Option<usize>) -> Box<dyn MemoryResource> {
    match (kind, cap) {
        (Kind::Arena, None) => Box::new(Arena::builder(device).build().unwrap()),
        (Kind::Arena, Some(cap)) => Box::new(Arena::builder(device).cap(cap).build().unwrap()),
        (Kind::Pool, cap) => {
            Box::new(Pool::builder(device).cap(cap.unwrap_or(usize::MAX)).build().unwrap())
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Shape {
    Whole,
    Frozen,
    Split,
}

#[rstest]
fn a_drop_makes_no_stream_wait(
    device: Fixture<Device>,
    #[values(Kind::Arena, Kind::Pool)] kind: Kind,
    #[values(Shape::Whole, Shape::Frozen, Shape::Split)] shape: Shape,
) {
    let [producer, first, second] = streams(&device);
    let resource = resource(&device, kind, Some(64 * MIB));
    let mut results = [&first, &second].map(|stream| stream.zeros::<u32>(WORDS).unwrap());
    let batch = filled(&*resource, &producer, 4 * KIB, 7);
    let latches = [&first, &second].map(Latch::hold);
    let mut read = |words: cuda_core::View<'_, u32>| {
        for (reader, result) in [&first, &second].into_iter().zip(&mut results) {
            reader.copy(words, result).unwrap();
        }
    };
    match shape {
        Shape::Whole => read({ batch }.slice(..WORDS).unwrap()),
        Shape::Frozen => read(batch.freeze().unwrap().slice(..WORDS).unwrap().view()),
        Shape::Split => read(batch.split_at(WORDS).unwrap().0.view()),
    }

    let _next = filled(&*resource, &producer, 4 * KIB, 8);

    assert_drains(&producer);
    assert_eq!(resource.usage().unwrap().live, 4 * KIB);
    latches[0].release();
    assert_drains(&first);
    let _later = filled(&*resource, &producer, 4 * KIB, 9);
    assert_drains(&producer);
    latches[1].release();
    for result in &results {
        assert_eq!(first.download(result).unwrap(), [7; WORDS]);
    }
}

#[rstest]
fn a_pinned_buffers_drop_makes_no_stream_wait(device: Fixture<Device>) {
    let [producer, first, second] = streams(&device);
    let cache = PinnedCache::new(&device, 4 * MIB);
    let mut results = [&first, &second].map(|stream| stream.zeros::<u32>(WORDS).unwrap());
    let mut batch = cache.alloc::<u32>(&producer, WORDS).unwrap();
    batch.host_slice_mut().unwrap().fill(7);
    let latches = [&first, &second].map(Latch::hold);
    first.copy(&batch, &mut results[0]).unwrap();
    second.copy(&batch, &mut results[1]).unwrap();
    drop(batch);

    assert_drains(&producer);
    latches[1].release();
    assert_drains(&second);
    cache.alloc::<u32>(&producer, WORDS).unwrap().host_slice_mut().unwrap().fill(8);
    latches[0].release();
    assert_eq!(first.download(&results[0]).unwrap(), [7; WORDS]);
}

#[rstest]
fn at_the_cap_the_producers_stream_waits_for_its_oldest_batch_alone(
    device: Fixture<Device>,
    #[values(Kind::Arena, Kind::Pool)] kind: Kind,
) {
    let [producer, consumer] = streams(&device);
    let resource = resource(&device, kind, Some(96 * MIB));
    let mut results = [(); 3].map(|()| consumer.zeros::<u32>(WORDS).unwrap());
    let mut latches = Vec::new();
    for (word, result) in (0..).zip(&mut results) {
        let batch = filled(&*resource, &producer, 32 * MIB, word);
        latches.push(Latch::hold(&consumer));
        consumer.copy(batch.slice(..WORDS).unwrap(), result).unwrap();
    }

    let _next = filled(&*resource, &producer, 32 * MIB, 9);

    assert!(!producer.is_idle().unwrap());
    latches[0].release();
    assert_drains(&producer);
    latches.iter().for_each(Latch::release);
    for (word, result) in (0..).zip(&results) {
        assert_eq!(consumer.download(result).unwrap(), [word; WORDS]);
    }
}

#[rstest]
fn with_no_cap_a_producer_runs_only_so_far_ahead(#[values(Kind::Arena, Kind::Pool)] kind: Kind) {
    let rig = Rig::simulated(Machine::builder().memory(4 * GIB).build());
    let [producer, consumer] = streams(&rig.device());
    let resource = resource(&rig.device(), kind, None);
    let mut results = consumer.zeros::<u32>(100 * WORDS).unwrap();
    let latch = Latch::hold(&consumer);
    for step in 0..100 {
        let batch = filled(&*resource, &producer, 32 * MIB, step as u32);
        let result = results.slice_mut(step * WORDS..(step + 1) * WORDS).unwrap();
        consumer.copy(batch.slice(..WORDS).unwrap(), result).unwrap();
    }

    let usage = resource.usage().unwrap();
    assert!(usage.awaiting_free + usage.cached <= 4 * GIB / 16 + 64 * MIB, "{usage:?}");
    drop(latch);
    let results = consumer.download(&results).unwrap();
    assert!((0..).zip(results.chunks(WORDS)).all(|(step, words)| words == [step; WORDS]));
    rig.device().synchronize().unwrap();
    resource.trim().unwrap();
    let usage = resource.usage().unwrap();
    assert_eq!(usage.awaiting_free + usage.cached, 0);
}

#[rstest]
fn a_device_with_no_room_for_a_stream_gets_a_pools_dropped_buffers_back(device: Fixture<Device>) {
    let [producer, consumer] = streams(&device);
    let pool = Pool::builder(&device).cap(64 * MIB).build().unwrap();
    let mut result = consumer.zeros::<u32>(WORDS).unwrap();
    let latch = Latch::hold(&consumer);
    consumer.copy(&filled(&pool, &producer, 4 * WORDS, 7), &mut result).unwrap();
    drop(latch);
    consumer.synchronize().unwrap();

    let calls = device.rig().calls();
    calls.fail_always("cuStreamCreateWithPriority", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    assert_eq!(device.new_stream().unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(pool.stats().unwrap().reserved, 0);

    // With no stream to put it off on, a free waits on its own.
    let other = Pool::builder(&device).cap(64 * MIB).build().unwrap();
    let latch = Latch::hold(&consumer);
    consumer.copy(&filled(&other, &producer, 4 * WORDS, 8), &mut result).unwrap();
    let _next = filled(&other, &producer, 4 * WORDS, 9);
    drop(latch);
    assert_eq!(consumer.download(&result).unwrap(), [8; WORDS]);
    calls.stop_failing();
}

#[rstest]
fn a_ring_is_refilled_while_its_other_buffers_are_read(
    device: Fixture<Device>,
    #[values(2, 3)] len: usize,
    #[values(false, true)] replays: bool,
) {
    let [producer, consumer] = streams(&device);
    let mut ring = Vec::from_iter((0..len).map(|_| producer.zeros::<u32>(WORDS).unwrap()));
    let mut result = consumer.zeros::<u32>(WORDS).unwrap();
    let capture = |batch| Graph::capture(&device, |it| it.copy(batch, &mut result)).unwrap();
    let mut graphs = Vec::from_iter(ring.iter().filter(|_| replays).map(capture));
    graphs.iter_mut().for_each(|graph| graph.replay(&consumer).unwrap());
    consumer.synchronize().unwrap();
    let mut latches = Vec::<Latch>::new();
    for step in 0..10 {
        producer.fill(&mut ring[step % len], step as u32).unwrap();
        if let Some(running) = latches.last() {
            // A graph's stream must first show that its conflicts come late.
            if !replays || step > len {
                assert_drains(&producer);
            }
            running.release();
        }
        latches.push(Latch::hold(&consumer));
        match graphs.get_mut(step % len) {
            Some(graph) => graph.replay(&consumer).unwrap(),
            None => consumer.copy(&ring[step % len], &mut result).unwrap(),
        }
    }
    latches.iter().for_each(Latch::release);
    assert_eq!(consumer.download(&result).unwrap(), [9; WORDS]);
}

/// The next batch is queued before this one's consumer, and takes `operations` to make.
#[rstest]
fn a_consumer_does_not_wait_for_the_batch_after_its_own(
    device: Fixture<Device>,
    #[values(1, 100)] operations: u32,
) {
    const WARM_AFTER: u32 = 3;
    let [producer, consumer] = streams(&device);
    let mut result = consumer.zeros::<u32>(WORDS).unwrap();
    let produce = |step| {
        let mut batch = producer.alloc::<u32>(WORDS).unwrap();
        (0..operations).for_each(|_| producer.fill(&mut batch, step).unwrap());
        batch
    };
    let mut latches = Vec::<Latch>::new();
    let mut batch = produce(0);
    for step in 0..8 {
        latches.push(Latch::hold(&producer));
        let next = produce(step + 1);
        consumer.copy(&batch, &mut result).unwrap();
        if step >= WARM_AFTER {
            assert_drains(&consumer);
        }
        latches[step as usize].release();
        batch = next;
    }
    assert_eq!(consumer.download(&result).unwrap(), [7; WORDS]);
}

#[rstest]
fn a_wait_ends_at_a_recorded_event(device: Fixture<Device>) {
    let [producer, consumer] = streams(&device);
    let mut result = consumer.zeros::<u32>(WORDS).unwrap();
    let batch = filled(&*device, &producer, 4 * WORDS, 7);
    drop(producer.record_event().unwrap());
    let _latch = Latch::hold(&producer);

    consumer.copy(&batch, &mut result).unwrap();

    assert_drains(&consumer);
    assert_eq!(consumer.download(&result).unwrap(), [7; WORDS]);
}

#[rstest]
fn a_stream_whose_results_are_taken_at_once_records_one_event_for_each(device: Fixture<Device>) {
    let [producer, consumer] = streams(&device);
    let mut result = consumer.zeros::<u32>(WORDS).unwrap();
    let mut step = || {
        let mut batch = producer.alloc::<u32>(WORDS).unwrap();
        let before = device.rig().calls().count_of("cuEventRecord");
        (0..100).for_each(|word| producer.fill(&mut batch, word).unwrap());
        consumer.copy(&batch, &mut result).unwrap();
        device.rig().calls().count_of("cuEventRecord") - before
    };
    step();
    step();
    // One on each stream.
    assert_eq!([step(), step()], [2, 2]);
}
