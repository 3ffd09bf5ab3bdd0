//! The `tracing` feature. Each test has a process of its own, since interest in a span is global.

use std::cell::RefCell;
use std::fmt::Debug;

use cuda_core::{
    Arena, Buffer, MIB, MemoryResource, PagePool, PinnedCache, Result, SleepContents, SpillStore,
    VirtualBuffer,
};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Latch, Rig, block_on, isolated, stream};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

thread_local! {
    static HEARD: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    /// Dropped as the next trim begins, as if by another thread.
    static DROPPED_AT_TRIM: RefCell<Option<Buffer<u8>>> = const { RefCell::new(None) };
}

struct Listener;

impl Subscriber for Listener {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "ferrule"
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut line = span.metadata().name().to_owned();
        if line == "trim" {
            drop(DROPPED_AT_TRIM.take());
        }
        span.record(&mut |_: &Field, value: &dyn Debug| line += &format!(" {value:?}"));
        HEARD.with_borrow_mut(|heard| heard.push(line));
        Id::from_u64(1)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |_: &Field, value: &dyn Debug| line += &format!(" {value:?}"));
        HEARD.with_borrow_mut(|heard| heard.push(line));
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn listening(test: impl FnOnce() -> Result<()>) {
    isolated(|| tracing::subscriber::with_default(Listener, test).unwrap());
}

#[track_caller]
fn assert_heard(start: &str) {
    let heard = HEARD.take();
    assert!(heard.iter().any(|line| line.starts_with(start)), "no {start} in {heard:?}");
}

#[test]
fn each_slow_path_has_a_span_and_a_hit_has_none() {
    listening(|| {
        let stream = stream();
        let arena = Arena::builder(stream.device()).build()?;
        drop(stream.zeros_in::<u8>(&arena, MIB)?);
        assert_heard("grow \"the arena\"");
        (0..10).try_for_each(|_| stream.zeros_in::<u8>(&arena, MIB).map(drop))?;
        assert_eq!(HEARD.take(), [""; 0]);
        stream.synchronize()?;
        arena.trim().map(|_| assert_heard("trim \"the arena\""))?;
        arena.sleep(SleepContents::Save).map(|()| assert_heard("sleep \"the arena\""))?;
        arena.wake().map(|()| assert_heard("wake \"the arena\""))?;

        let pages = PagePool::builder(stream.device()).cap(4 * MIB).build()?;
        let mut buffer = VirtualBuffer::<u8>::builder(&stream).page_pool(&pages).build()?;
        buffer.grow(MIB).map(|_| assert_heard("grow"))?;
        let latch = Latch::hold(&stream);
        stream.fill(&mut buffer, 1)?;
        latch.assert_blocks(|| buffer.decommit(..)).map(|()| assert_heard("wait"))?;
        buffer.sleep(SleepContents::Discard).map(|()| assert_heard("sleep"))?;
        buffer.wake().map(|()| assert_heard("wake"))?;
        pages.sleep(SleepContents::Discard).map(|()| assert_heard("sleep"))?;
        pages.wake().map(|()| assert_heard("wake"))?;
        pages.trim().map(|_| assert_heard("trim"))
    });
}

#[test]
fn an_arenas_wait_at_its_cap_has_a_span() {
    listening(|| {
        let stuck = stream();
        let asking = stuck.device().new_stream()?;
        let arena = Arena::builder(stuck.device()).cap(4 * MIB).build()?;
        let mut all = stuck.zeros_in::<u8>(&arena, 4 * MIB)?;
        stuck.fill(&mut all, 1)?;
        let latch = Latch::hold(&stuck);
        stuck.fill(&mut all, 2)?;
        drop(all);
        HEARD.take();
        latch.assert_blocks(|| arena.alloc::<u8>(&asking, 4 * MIB))?;
        assert_heard("wait \"memory is freed\"");
        Ok(())
    });
}

#[test]
fn a_pinned_cache_unpins_nothing_if_a_buffer_is_freed_just_in_time() {
    listening(|| {
        let stream = stream();
        let cache = PinnedCache::new(stream.device(), 8 * MIB);
        DROPPED_AT_TRIM.set(Some(cache.alloc(&stream, 4 * MIB)?));
        drop(cache.alloc::<u8>(&stream, 3 * MIB)?);
        stream.rig().calls().clear();
        let _buffer = cache.alloc::<u8>(&stream, 4 * MIB)?;
        assert_heard("trim");
        assert_eq!(stream.rig().calls().count_of("cuMemHostUnregister"), 0);
        Ok(())
    });
}

#[test]
fn taking_back_idle_memory_has_a_span() {
    listening(|| {
        let rig = Rig::simulated(Machine::builder().memory(128 * MIB).build());
        let pages = PagePool::builder(&rig.device()).cap(128 * MIB).build()?;
        pages.prefill(80 * MIB)?;
        rig.device().new_stream()?.alloc::<u8>(80 * MIB).map(|_| assert_heard("reclaim"))
    });
}

#[test]
fn spilling_and_bringing_back_have_spans() {
    listening(|| {
        let stream = stream();
        let store = SpillStore::builder(stream.device()).pinned(MIB).build()?;
        let budget = store.budget(stream.device().clone(), MIB);
        let part = budget.spillable(stream.zeros_in::<u8>(&budget, 100)?, 0)?;
        block_on(store.spill(1)).map(|()| assert_heard("spill 100"))?;
        block_on(part.get(&budget, &stream)).map(|_| assert_heard("unspill 100"))
    });
}
