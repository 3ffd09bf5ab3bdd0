//! Each driver call of each operation fails in turn. The rig's teardown looks for leaks.

use cuda_core::{Access, Growth, PagePool, Result, SleepContents, Stream};
use cuda_test_utils::{Sweep, fail_each_call};
use rstest::rstest;

use crate::support::*;

#[derive(Debug, Clone, Copy)]
enum Chunks {
    Own,
    Pooled,
}

/// Two stamped chunks in a reservation of three, and the pool if they come from one.
fn set_up(sweep: &Sweep, chunks: Chunks) -> (Stream, Bytes, PagePool) {
    let stream = sweep.rig().device().new_stream().unwrap();
    let pages = PagePool::builder(stream.device()).cap(16 * CHUNK).build().unwrap();
    let builder = with_room_after(&stream).unwrap().chunk_size(CHUNK).reserve_elements(3 * CHUNK);
    let builder = match chunks {
        Chunks::Own => builder,
        Chunks::Pooled => builder.page_pool(&pages),
    };
    let buffer = stamped(&stream, &builder, 2 * CHUNK).unwrap();
    (stream, buffer, pages)
}

fn shape(buffer: &Bytes, pages: &PagePool) -> impl PartialEq + std::fmt::Debug + use<> {
    let sizes = (buffer.len(), buffer.mapped_bytes(), buffer.address_space());
    (buffer.address(), sizes, buffer.is_asleep(), pages.usage().unwrap().live)
}

/// The buffer holds what it held, and can still do everything.
fn assert_intact(stream: &Stream, buffer: &mut Bytes) {
    assert_stamped(stream, buffer, 2 * CHUNK);
    assert_eq!(granted(stream, buffer, stream.device().location()), Access::ReadWrite);
    buffer.grow(CHUNK).unwrap();
    stamp(stream, buffer).unwrap();
    buffer.shrink(buffer.len()).unwrap();
}

#[rstest]
#[case::in_the_reservation(CHUNK, Growth::InReservation)]
#[case::into_the_adjacent_range(3 * CHUNK, Growth::Adjacent)]
#[case::by_moving(3 * CHUNK, Growth::Moved)]
fn a_failed_grow_leaves_the_buffer_as_it_was(
    #[case] count: usize,
    #[case] path: Growth,
    #[values(Chunks::Own, Chunks::Pooled)] chunks: Chunks,
) {
    let mut failures = 0;
    fail_each_call(|sweep| {
        let (stream, mut buffer, pages) = set_up(sweep, chunks);
        let _blocker = (path == Growth::Moved).then(|| block(&stream, &buffer).unwrap());
        let before = shape(&buffer, &pages);
        match sweep.attempt(|| buffer.grow(count)) {
            Ok(growth) => {
                assert!(growth == path || sweep.failed_call().is_some(), "{growth:?}");
                assert_eq!(buffer.len(), 2 * CHUNK + count);
            }
            Err(error) => {
                failures += 1;
                assert_eq!(error.driver().and_then(|error| error.call()), sweep.failed_call());
                assert_eq!(shape(&buffer, &pages), before);
            }
        }
        assert_intact(&stream, &mut buffer);
    });
    assert!(failures >= 3, "only {failures} calls were fatal");
}

#[rstest]
#[case::grow_in_place(|buffer: &mut Bytes| buffer.grow_in_place(2 * CHUNK).map(drop))]
#[case::shrink(|buffer: &mut Bytes| buffer.shrink(2 * CHUNK))]
#[case::discard(|buffer: &mut Bytes| buffer.sleep(SleepContents::Discard))]
#[case::save(|buffer: &mut Bytes| buffer.sleep(SleepContents::Save))]
fn any_other_failed_change_leaves_the_buffer_as_it_was(
    #[case] change: fn(&mut Bytes) -> Result<()>,
    #[values(Chunks::Own, Chunks::Pooled)] chunks: Chunks,
) {
    let mut failures = 0;
    fail_each_call(|sweep| {
        let (stream, mut buffer, pages) = set_up(sweep, chunks);
        let before = shape(&buffer, &pages);
        if sweep.attempt(|| change(&mut buffer)).is_err() {
            failures += 1;
            assert_eq!(shape(&buffer, &pages), before);
            assert_intact(&stream, &mut buffer);
        } else {
            assert_ne!(shape(&buffer, &pages), before);
        }
    });
    assert!(failures >= 2, "only {failures} calls were fatal");
}

#[rstest]
fn a_failed_wake_leaves_it_asleep_with_its_contents(
    #[values(SleepContents::Save, SleepContents::Discard)] contents: SleepContents,
    #[values(Chunks::Own, Chunks::Pooled)] chunks: Chunks,
) {
    let calls = fail_each_call(|sweep| {
        let (stream, mut buffer, pages) = set_up(sweep, chunks);
        buffer.sleep(contents).unwrap();
        let before = shape(&buffer, &pages);
        if sweep.attempt(|| buffer.wake()).is_err() {
            assert_eq!(shape(&buffer, &pages), before);
            buffer.wake().unwrap();
        }
        if contents == SleepContents::Discard {
            refused(
                stream.download(buffer.slice(..8).unwrap()),
                cuda_core::ErrorKind::Discarded,
                "lost",
            );
            stamp(&stream, &mut buffer).unwrap();
        }
        assert_intact(&stream, &mut buffer);
    });
    assert!(calls >= 5, "{calls} calls");
}

#[rstest]
fn a_failed_group_grow_changes_no_member(#[values(Chunks::Own, Chunks::Pooled)] chunks: Chunks) {
    let calls = fail_each_call(|sweep| {
        let (stream, mut first, pages) = set_up(sweep, chunks);
        let roomy = Bytes::builder(&stream).reserve_elements(8 * CHUNK).page_pool(&pages);
        let mut second = stamped(&stream, &roomy, 2 * CHUNK).unwrap();
        let before = [shape(&first, &pages), shape(&second, &pages)];
        match sweep.attempt(|| Bytes::grow_together([&mut second, &mut first], CHUNK)) {
            Ok(()) => assert_eq!((first.len(), second.len()), (3 * CHUNK, 3 * CHUNK)),
            Err(_) => assert_eq!([shape(&first, &pages), shape(&second, &pages)], before),
        }
        assert_intact(&stream, &mut first);
        assert_intact(&stream, &mut second);
    });
    assert_eq!(calls, 6);
}

#[test]
fn a_failed_build_or_prefill_leaks_nothing() {
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let pages = PagePool::builder(stream.device()).cap(4 * CHUNK).build().unwrap();
        let outcome = sweep.attempt(|| {
            Bytes::builder(&stream).build().and_then(|b| Ok((b, pages.prefill(3 * CHUNK)?)))
        });
        assert_eq!(outcome.is_err(), sweep.failed_call().is_some());
        assert_eq!(pages.usage().unwrap().cached, if outcome.is_ok() { 3 * CHUNK } else { 0 });
    });
    assert!(calls > 4, "{calls} calls");
}

#[test]
fn close_returns_the_error_of_each_step() {
    let calls = fail_each_call(|sweep| {
        let (_stream, buffer, _pages) = set_up(sweep, Chunks::Own);
        // What cannot be waited for must leak, as in a drop.
        let failed =
            sweep.attempt(|| buffer.close()).inspect_err(|_| sweep.rig().allow_leaks()).err();
        // A failure to put the thread's capture mode back goes to the hook, and a run that cannot be
        // unmapped by one call is unmapped chunk by chunk.
        if !matches!(sweep.failed_call(), Some("cuThreadExchangeStreamCaptureMode" | "cuMemUnmap"))
        {
            assert_eq!(failed.and_then(|error| error.driver()?.call()), sweep.failed_call());
        }
    });
    assert!(calls >= 5, "{calls} calls");
}

/// Saving and restoring run on the stream that the buffer was built on, which its home need not be.
#[test]
fn a_drop_after_a_failed_sleep_or_wake_unmaps_under_no_copy() {
    let calls = fail_each_call(|sweep| {
        let (stream, mut buffer, _pages) = set_up(sweep, Chunks::Own);
        stamp(&stream.device().new_stream().unwrap(), &mut buffer).unwrap();
        _ = sweep.attempt(|| buffer.sleep(SleepContents::Save).and_then(|()| buffer.wake()));
        buffer.close().unwrap();
        assert_eq!(sweep.rig().machine().unwrap().take_findings(), []);
    });
    assert!(calls >= 10, "{calls} calls");
}

#[test]
fn a_failed_trim_keeps_the_page_pool_usable() {
    let calls = fail_each_call(|sweep| {
        let device = sweep.rig().device();
        let trimmed = sweep.attempt(|| {
            let pages = PagePool::builder(&device).cap(2 * CHUNK).build()?;
            pages.prefill(2 * CHUNK).map(|()| (pages.trim(), pages))
        });
        let Ok((trimmed, pages)) = trimmed else { return };
        if sweep.failed_call() != Some("cuThreadExchangeStreamCaptureMode") {
            assert_eq!(trimmed.is_err(), sweep.failed_call().is_some());
        }
        pages.prefill(2 * CHUNK).unwrap();
        assert_eq!(pages.trim().unwrap(), 2 * CHUNK);
    });
    assert!(calls >= 5, "{calls} calls");
}
