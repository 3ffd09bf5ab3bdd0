use std::thread;

use cuda_core::{
    Buffer, ErrorKind, Graph, KIB, MIB, MemoryKind, MemoryResource, PinnedCache, Result,
};
use cuda_sys::CUresult;
use cuda_test_utils::{Latch, fail_each_call, heap_allocations, require, rig, stream};

#[test]
fn a_hit_makes_no_driver_call_and_no_heap_allocation() -> Result<()> {
    let stream = stream();
    let cache = PinnedCache::new(stream.device(), 8 * MIB);
    drop(cache.alloc::<u8>(&stream, MIB)?);
    stream.rig().calls().clear();
    let allocations = heap_allocations(|| {
        (0..100).for_each(|_| drop(cache.alloc::<u8>(&stream, MIB).unwrap()));
    });
    assert_eq!(stream.rig().calls().names(), [""; 0]);
    assert_eq!(allocations, 0);
    Ok(())
}

#[test]
fn small_buffers_share_one_pinning_and_merge_again() -> Result<()> {
    let stream = stream();
    let cache = PinnedCache::new(stream.device(), 2 * MIB);
    let small: Vec<Buffer<u8>> =
        (0..500).map(|_| cache.alloc(&stream, 1000)).collect::<Result<_>>()?;
    assert!(small.iter().all(|buffer| buffer.address().is_aligned_to(256)));
    assert_eq!(cache.usage()?.live, 500 * KIB);
    drop(small);
    assert_eq!(cache.alloc::<u8>(&stream, 2 * MIB)?.kind(), MemoryKind::Pinned);
    assert_eq!(stream.rig().calls().count_of("cuMemHostRegister"), 1);
    Ok(())
}

#[test]
fn an_empty_buffer_costs_no_driver_call() -> Result<()> {
    let stream = stream();
    let cache = PinnedCache::new(stream.device(), 0);
    stream.rig().calls().clear();
    assert_eq!(cache.alloc::<u32>(&stream, 0)?.host_slice()?, [0; 0]);
    assert_eq!(stream.rig().calls().count(), 0);
    Ok(())
}

#[test]
fn a_new_buffer_is_writable_while_its_stream_is_busy() -> Result<()> {
    let stream = stream();
    let cache = PinnedCache::new(stream.device(), MIB);
    let _latch = Latch::hold(&stream);
    cache.alloc::<u32>(&stream, 64)?.host_slice_mut()?.fill(1);
    assert!(!stream.is_idle()?);
    Ok(())
}

#[test]
fn memory_under_a_pending_copy_reaches_neither_the_host_nor_another_stream() -> Result<()> {
    let stream = stream();
    let (reader, cache) = (stream.device().new_stream()?, PinnedCache::new(stream.device(), MIB));
    let mut target = reader.alloc::<u32>(1024)?;
    let mut source = cache.alloc::<u32>(&stream, 1024)?;
    source.host_slice_mut()?.fill(7);
    let address = source.address();
    let latch = Latch::hold(&reader);
    reader.copy(&source, &mut target)?;
    drop(source);
    assert_eq!(cache.usage()?.awaiting_free, 4096);
    for stream in [&*stream, &reader] {
        let mut next = cache.alloc::<u32>(stream, 1024)?;
        assert_ne!(next.address(), address);
        next.host_slice_mut()?.fill(9);
    }
    latch.release();
    assert_eq!(reader.download(&target)?, [7; 1024]);
    stream.synchronize()?;
    reader.synchronize()?;
    assert_eq!(cache.usage()?.cached, MIB);
    Ok(())
}

#[test]
fn a_stuck_stream_does_not_hold_up_memory_that_another_has_finished_with() -> Result<()> {
    let stuck = stream();
    let (other, cache) = (stuck.device().new_stream()?, PinnedCache::new(stuck.device(), 2 * MIB));
    let (mut first, mut second) = (stuck.alloc::<u8>(MIB)?, other.alloc::<u8>(MIB)?);
    let (held, finished) = (cache.alloc(&stuck, MIB)?, cache.alloc(&other, MIB)?);
    let (address, _latch) = (finished.address(), Latch::hold(&stuck));
    stuck.copy(&held, &mut first)?;
    other.copy(&finished, &mut second)?;
    drop((held, finished));
    other.synchronize()?;
    assert_eq!(cache.alloc::<u8>(&stuck, MIB)?.address(), address);
    assert!(!stuck.is_idle()?);
    Ok(())
}

#[test]
fn at_the_cap_an_allocation_waits_for_a_dropped_buffer() -> Result<()> {
    let stream = stream();
    let cache = PinnedCache::new(stream.device(), MIB);
    let (mut source, mut target) = (cache.alloc::<u8>(&stream, MIB)?, stream.alloc(MIB)?);
    source.host_slice_mut()?.fill(1);
    let latch = Latch::hold(&stream);
    stream.copy(&source, &mut target)?;
    drop(source);
    latch.assert_blocks(|| {
        cache.alloc::<u8>(&stream, MIB)?.host_slice_mut().map(|bytes| bytes.fill(2))
    })?;
    crate::assert_same(&stream.download(&target)?, &vec![1; MIB]);
    Ok(())
}

#[test]
fn a_request_that_live_buffers_leave_no_room_for_waits_for_no_dropped_one() -> Result<()> {
    let stream = stream();
    let cache = PinnedCache::new(stream.device(), 4 * MIB);
    let _held = cache.alloc::<u8>(&stream, 3 * MIB)?;
    let (source, mut target) = (cache.alloc::<u8>(&stream, KIB)?, stream.alloc(KIB)?);
    let _latch = Latch::hold(&stream);
    stream.copy(&source, &mut target)?;
    drop(source);
    assert_eq!(cache.alloc::<u8>(&stream, 2 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    Ok(())
}

#[test]
fn the_cap_is_exact_and_a_refusal_changes_nothing() -> Result<()> {
    let stream = stream();
    let cache = PinnedCache::new(stream.device(), 3 * MIB);
    let _held = [cache.alloc::<u8>(&stream, 2 * MIB)?, cache.alloc(&stream, MIB)?];
    let before = cache.usage()?;
    for len in [1, 4 * MIB, isize::MAX as usize] {
        let error = cache.alloc::<u8>(&stream, len).unwrap_err();
        assert_eq!(error.out_of_memory().map(|report| report.usage), Some(before), "{error}");
        assert!(error.to_string().contains("pinned cache"), "{error}");
    }
    assert_eq!((before.live, before.cap), (3 * MIB, Some(3 * MIB)));
    Ok(())
}

#[test]
fn idle_pieces_make_way_for_a_larger_buffer() -> Result<()> {
    let stream = stream();
    let cache = PinnedCache::new(stream.device(), 4 * MIB);
    drop([cache.alloc::<u8>(&stream, 2 * MIB)?, cache.alloc(&stream, 2 * MIB)?]);
    let _large = cache.alloc::<u8>(&stream, 4 * MIB)?;
    assert_eq!((cache.usage()?.live, cache.usage()?.cached), (4 * MIB, 0));
    Ok(())
}

#[test]
fn trim_unpins_what_is_idle_and_says_how_much() -> Result<()> {
    let stream = stream();
    let cache = PinnedCache::new(stream.device(), 16 * MIB);
    let mut kept = cache.alloc::<u8>(&stream, 16)?;
    kept.host_slice_mut()?.fill(3);
    drop(cache.alloc::<u8>(&stream, 4 * MIB)?);
    assert_eq!((cache.trim()?, cache.trim()?), (4 * MIB, 0));
    assert_eq!(stream.rig().calls().count_of("cuMemHostUnregister"), 1);
    drop(cache);
    assert_eq!(kept.host_slice()?, [3; 16]);
    Ok(())
}

#[test]
fn a_refused_pinning_is_out_of_memory_and_is_refunded() -> Result<()> {
    let stream = stream();
    let (cache, calls) = (PinnedCache::new(stream.device(), MIB), stream.rig().calls());
    calls.fail_once("cuMemHostRegister", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    assert_eq!(cache.alloc::<u8>(&stream, MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(cache.alloc::<u8>(&stream, MIB)?.len(), MIB);
    Ok(())
}

#[test]
fn a_graph_keeps_its_buffer_out_of_the_cache() -> Result<()> {
    let stream = stream();
    let cache = PinnedCache::new(stream.device(), MIB);
    let (mut source, mut target) = (cache.alloc::<u32>(&stream, 64)?, stream.alloc(64)?);
    source.host_slice_mut()?.fill(5);
    let mut graph = Graph::capture(stream.device(), |s| s.copy(&source, &mut target))?;
    drop(source);
    cache.alloc::<u32>(&stream, 64)?.host_slice_mut()?.fill(6);
    graph.replay(&stream)?;
    assert_eq!(stream.download(&target)?, [5; 64]);
    Ok(())
}

#[test]
fn another_devices_stream_may_use_and_free_a_buffer() -> Result<()> {
    let rig = rig();
    require!(rig.driver().device_count()? >= 2, "needs two devices");
    let (near, far) = (rig.device().new_stream()?, rig.open(1)?.new_stream()?);
    let cache = PinnedCache::new(near.device(), 256);
    for (round, stream) in (0u8..).zip([&far, &near, &far, &near]) {
        let (source, mut pinned) = (stream.upload(&[round; 256])?, cache.alloc(&near, 256)?);
        stream.copy(&source, &mut pinned)?;
        assert_eq!(pinned.host_slice()?, [round; 256]);
    }
    Ok(())
}

#[test]
fn threads_under_a_tight_cap_never_see_each_others_bytes() -> Result<()> {
    const CAP: usize = 256 * KIB;
    let device = cuda_test_utils::device();
    let (cache, device) = (&PinnedCache::new(&device, CAP), &*device);
    let work = move |seed: u64| -> Result<()> {
        let (mut random, stream) = (fastrand::Rng::with_seed(seed), device.new_stream()?);
        let mut sent = Vec::new();
        for _ in 0..60 {
            let (len, value) = (random.usize(1..16 * KIB), random.u8(..));
            let (mut source, mut target) = (cache.alloc(&stream, len)?, stream.alloc(len)?);
            source.host_slice_mut()?.fill(value);
            stream.copy(&source, &mut target)?;
            sent.push((target, value));
            let usage = cache.usage()?;
            assert!(usage.live + usage.awaiting_free + usage.cached <= CAP, "{usage:?}");
        }
        for (target, value) in sent {
            crate::assert_same(&stream.download(&target)?, &vec![value; target.len()]);
        }
        stream.synchronize()
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..4).map(|seed| scope.spawn(move || work(seed))));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    assert_eq!(cache.usage()?.cached, CAP);
    Ok(())
}

#[test]
fn no_failed_call_loses_memory() {
    fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let cache = PinnedCache::new(stream.device(), KIB);
        let mut target = stream.alloc::<u8>(KIB).unwrap();
        let outcome = sweep.attempt(|| {
            (0..2).try_for_each(|_| stream.copy(&cache.alloc(&stream, KIB)?, &mut target))
        });
        assert!(outcome.is_ok() || sweep.failed_call().is_some());
        assert_eq!(cache.alloc::<u8>(&stream, KIB).unwrap().len(), KIB);
    });
}
