use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::panic::catch_unwind;
use std::sync::{Arc, Barrier};

use cuda_core::record::Action::{Alloc, Free, OutOfMemory};
use cuda_core::record::{Recorder, with_tag};
use cuda_core::{
    Allocation, Buffer, Device, ErrorKind, Graph, KIB, MIB, MemoryResource, Pool, Result, Stream,
};
use cuda_test_utils::{CountingAllocator, Fixture, device, heap_allocations, isolated};
use rstest::rstest;

use crate::{HOSTILE_TAG, start, steps};

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator;

#[rstest]
fn every_way_to_allocate_is_recorded_at_its_caller(device: Fixture<Device>) -> Result<()> {
    let pool = Pool::builder(&device).cap(MIB).build()?;
    let (recorder, stream) = start(&device);
    let first_line = line!() + 1;
    let _plain = stream.alloc::<u8>(1)?;
    let zeros = stream.zeros::<u8>(2)?;
    let _uploaded = stream.upload(&[7u8; 3])?;
    let _pooled = pool.alloc::<u32>(&stream, 1)?;
    let _empty = stream.alloc::<u8>(0)?;
    drop(zeros);

    let history = recorder.history()?;
    let allocs = [(Alloc, 0, 1), (Alloc, 1, 2), (Alloc, 2, 3), (Alloc, 3, 4)];
    assert_eq!(steps(&history), [&allocs[..], &[(Free, 1, 2)]].concat());
    for (entry, line) in history.entries()[..4].iter().zip(first_line..) {
        let location = entry.record.site.location;
        assert_eq!((location.file(), location.line()), (file!(), line));
    }
    assert!(history.entries().is_sorted_by_key(|entry| entry.time));
    assert_eq!(history.live().len(), 3);
    Ok(())
}

#[test]
fn with_no_recorder_running_nothing_is_spent() {
    struct NeverShown;
    impl std::fmt::Display for NeverShown {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic!("the tag was formatted")
        }
    }
    isolated(|| {
        let device = device();
        let (recorder, stream) = start(&device);
        drop((stream.alloc::<u8>(KIB).unwrap(), recorder));
        let work = || with_tag(NeverShown, || drop(stream.alloc::<u8>(KIB).unwrap()));
        assert_eq!(heap_allocations(work), 0);
    });
}

#[rstest]
fn a_device_has_one_recorder_at_a_time(device: Fixture<Device>) -> Result<()> {
    let (first, stream) = start(&device);
    let older = stream.alloc::<u8>(8)?;
    assert_eq!(Recorder::builder(&device).start().unwrap_err().kind(), ErrorKind::InUse);
    assert_eq!(first.history()?.live().len(), 1);
    drop(first);

    let second = Recorder::builder(&device).start()?;
    drop(older);
    assert_eq!(steps(&second.history()?), []);
    Ok(())
}

#[rstest]
fn tags_nest_and_end_even_by_a_panic(device: Fixture<Device>) -> Result<()> {
    let (recorder, stream) = start(&device);
    let allocate = || stream.alloc::<u8>(8).unwrap();
    let _buffers = with_tag("outer", || {
        let inner = with_tag(format_args!("layer {}", 3), allocate);
        catch_unwind(|| with_tag("lost", || panic!("on purpose"))).unwrap_err();
        (inner, allocate(), std::thread::scope(|scope| scope.spawn(allocate).join().unwrap()))
    });
    let _after = allocate();
    let history = recorder.history()?;
    let tags: Vec<_> = history.entries().iter().map(|e| e.record.site.tag.as_deref()).collect();
    assert_eq!(tags, [Some("layer 3"), Some("outer"), None, None]);
    Ok(())
}

#[rstest]
fn the_history_is_bounded_but_old_buffers_stay_known(
    device: Fixture<Device>,
    #[values(0, 3)] bound: usize,
) -> Result<()> {
    let recorder = Recorder::builder(&device).max_entries(bound).start()?;
    let stream = device.new_stream()?;
    let _old = stream.alloc::<u8>(500)?;
    (1..=10).try_for_each(|len| stream.alloc::<u8>(len).map(drop))?;

    let history = recorder.history()?;
    assert_eq!(steps(&history), [(Free, 9, 9), (Alloc, 10, 10), (Free, 10, 10)][..bound]);
    assert_eq!(history.lost_entries(), 21 - bound as u64);
    assert_eq!(history.holders().iter().map(|h| h.bytes).collect::<Vec<_>>(), [500]);
    Ok(())
}

#[rstest]
fn out_of_memory_lists_the_largest_holders(device: Fixture<Device>) -> Result<()> {
    let pool = Pool::builder(&device).cap(8 * MIB).build()?;
    let (recorder, stream) = start(&device);
    let allocate = |tag: &str, bytes| with_tag(tag, || pool.alloc::<u8>(&stream, bytes).unwrap());
    let _small: Vec<_> = (0..20).map(|n| allocate(&n.to_string(), KIB)).collect();
    let _weights = allocate(HOSTILE_TAG, 2 * MIB);
    let _cache = [(); 3].map(|()| allocate("cache", MIB));

    let error = pool.alloc::<u8>(&stream, 4 * MIB).unwrap_err();
    let holders = &error.out_of_memory().unwrap().holders;
    let top: Vec<_> = holders[..2].iter().map(|holder| (holder.buffers, holder.bytes)).collect();
    assert_eq!((top, holders.len()), (vec![(3, 3 * MIB), (1, 2 * MIB)], 8));
    let message = error.to_string();
    assert!(message.contains(&format!("held: 3 MiB in 3 buffers from {}:", file!())), "{message}");
    assert!(!message.contains(['\r', '\u{1b}']), "{message:?}");
    assert!(matches!(recorder.history()?.entries().last().unwrap().action, OutOfMemory { .. }));

    drop(recorder);
    let error = pool.alloc::<u8>(&stream, 4 * MIB).unwrap_err();
    assert_eq!(error.out_of_memory().unwrap().holders, []);
    Ok(())
}

#[rstest]
fn a_buffer_is_live_while_a_graph_holds_it(device: Fixture<Device>) -> Result<()> {
    let (recorder, stream) = start(&device);
    let mut buffer = stream.alloc::<u32>(4)?;
    let graph = Graph::builder(&device).capture(|capture| {
        let temporary = capture.zeros::<u32>(4)?;
        capture.copy(&temporary, &mut buffer)
    })?;
    drop(buffer);
    assert_eq!(steps(&recorder.history()?), [(Alloc, 0, 16), (Alloc, 1, 16), (Free, 1, 16)]);
    drop(graph);
    assert_eq!(recorder.history()?.live(), []);
    Ok(())
}

#[rstest]
fn memory_that_passes_through_two_resources_counts_once(device: Fixture<Device>) -> Result<()> {
    struct Wrapper;
    impl MemoryResource for Wrapper {
        fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
            stream.alloc::<u8>(bytes.get()).map(Buffer::into_allocation)
        }
    }
    let (recorder, stream) = start(&device);
    drop(Wrapper.alloc::<u8>(&stream, 8)?);
    assert_eq!(steps(&recorder.history()?), [(Alloc, 0, 8), (Free, 0, 8)]);
    Ok(())
}

#[rstest]
fn a_free_comes_before_the_reuse_of_its_address(device: Fixture<Device>) -> Result<()> {
    /// Holds the freeing thread after the memory has gone back, before the recorder hears of it.
    struct Pause(Arc<Barrier>);
    impl Drop for Pause {
        fn drop(&mut self) {
            self.0.wait();
            self.0.wait();
        }
    }
    impl MemoryResource for Pausing {
        fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
            Ok(stream.device().allocate(stream, bytes)?.with_guard(Pause(self.0.clone())))
        }
    }
    struct Pausing(Arc<Barrier>);

    let (recorder, stream) = start(&device);
    let barrier = Arc::new(Barrier::new(2));
    let first = Pausing(barrier.clone()).alloc::<u8>(&stream, 8)?;
    let address = first.address();
    let second = std::thread::scope(|scope| {
        scope.spawn(|| drop(first));
        barrier.wait();
        let second = stream.alloc::<u8>(9);
        barrier.wait();
        second
    })?;
    assert_eq!(second.address(), address);
    let history = recorder.history()?;
    assert_eq!(steps(&history), [(Alloc, 0, 8), (Free, 0, 8), (Alloc, 1, 9)]);
    assert_eq!(history.live().len(), 1);
    Ok(())
}

#[rstest]
fn threads_leave_a_history_in_which_every_free_has_its_allocation(device: Fixture<Device>) {
    let (recorder, stream) = start(&device);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (1..=200).for_each(|len| drop(stream.alloc::<u8>(len).unwrap())));
        }
    });
    let history = recorder.history().unwrap();
    let mut live = HashMap::new();
    for entry in history.entries() {
        let (address, id) = (entry.record.address, entry.record.id);
        match entry.action {
            Alloc => assert_eq!(live.insert(address, id), None),
            _ => assert_eq!(live.remove(&address), Some(id)),
        }
    }
    assert_eq!((history.entries().len(), live.len()), (1600, 0));
}

#[rstest]
fn a_truncated_buffer_gives_its_tail_to_the_next_record(device: Fixture<Device>) -> Result<()> {
    let (recorder, stream) = start(&device);
    let mut rows = stream.alloc::<u8>(4 * KIB)?;
    rows.truncate(KIB)?;
    let next = stream.alloc::<u8>(2 * KIB)?;
    assert_eq!(next.address(), rows.address().byte_add(KIB));
    assert_eq!(
        Vec::from_iter(recorder.history()?.live().iter().map(|it| it.bytes)),
        [KIB, 2 * KIB]
    );
    drop(rows);
    { next }.truncate(0)?;
    assert_eq!(
        steps(&recorder.history()?),
        [
            (Alloc, 0, 4 * KIB),
            (Free, 0, 4 * KIB),
            (Alloc, 1, KIB),
            (Alloc, 2, 2 * KIB),
            (Free, 1, KIB),
            (Free, 2, 2 * KIB),
        ]
    );
    Ok(())
}
