//! No buffer, and no other process, sees what an earlier user left in a chunk.

use cuda_core::driver::Stream as RawStream;
use cuda_core::{Access, DevicePtr, PagePool, Result, SleepContents, Stream};
use cuda_test_utils::{Fixture, fail_each_call, stream};
use rstest::rstest;

use crate::support::*;

/// A pool whose every chunk has held a secret.
fn used_pool(stream: &Stream) -> Result<PagePool> {
    let pages = PagePool::builder(stream.device()).cap(4 * CHUNK).build()?;
    soil(stream, &pages).map(|()| pages)
}

fn soil(stream: &Stream, pages: &PagePool) -> Result<()> {
    let mut earlier = Bytes::builder(stream).page_pool(pages).build()?;
    let usage = pages.usage()?;
    earlier.grow(usage.cap.unwrap() - usage.live)?;
    stream.fill(&mut earlier, 0x5E)
}

/// Reads the mapped bytes as a kernel could, whatever the buffer would allow.
#[track_caller]
fn assert_zeros(stream: &Stream, start: DevicePtr, bytes: usize) {
    let mut copy = stream.alloc::<u8>(bytes).unwrap();
    let target = stream.acquire_mut(&mut copy).unwrap();
    // SAFETY: the stream is live, both ranges are mapped, and the write has been declared.
    unsafe {
        RawStream::borrow_raw(stream.device().context(), stream.as_raw()).copy(start, target, bytes)
    }
    .unwrap();
    assert!(stream.download(&copy).unwrap() == vec![0; bytes]);
}

#[rstest]
#[case::grow(|buffer: &mut Bytes| buffer.grow(CHUNK + 1).map(drop))]
#[case::moving(|buffer: &mut Bytes| buffer.grow(CHUNK).and_then(|_| buffer.grow(CHUNK)).map(drop))]
#[case::commit(|buffer: &mut Bytes| buffer.grow_uncommitted(2 * CHUNK).and_then(|_| buffer.commit(CHUNK..)))]
fn chunks_from_a_pool_hold_zeros(
    stream: Fixture<Stream>,
    #[case] take: fn(&mut Bytes) -> Result<()>,
    #[values(Access::ReadWrite, Access::Read)] access: Access,
    #[values(CHUNK, 2 * CHUNK)] reserved: usize,
) -> Result<()> {
    let pages = used_pool(&stream)?;
    let builder = Bytes::builder(&stream).page_pool(&pages).access(access);
    let mut buffer = builder.clone().reserve_elements(reserved).build()?;
    let _blocker = block(&stream, &buffer)?;
    if take(&mut buffer).is_err_and(|error| error.kind() == cuda_core::ErrorKind::InUse) {
        buffer = builder.reserve_elements(2 * CHUNK).build()?;
        take(&mut buffer)?;
    }
    assert_zeros(&stream, buffer.address(), 2 * CHUNK);
    assert_eq!(granted(&stream, &buffer, stream.device().location()), access);
    Ok(())
}

#[rstest]
fn the_next_request_in_a_slot_sees_nothing_of_the_last(
    stream: Fixture<Stream>,
    #[values(false, true)] is_pooled: bool,
) -> Result<()> {
    let (pages, builder) =
        (used_pool(&stream)?, Bytes::builder(&stream).reserve_elements(3 * CHUNK));
    let mut cache = if is_pooled { builder.page_pool(&pages) } else { builder }.build()?;
    cache.grow(3 * CHUNK)?;
    for _ in 0..2 {
        stream.fill(&mut cache, 0x5E)?;
        cache.decommit(CHUNK..)?;
        assert_zeros(&stream, cache.address().byte_add(CHUNK), 2 * CHUNK);
        cache.commit(..)?;
        assert_zeros(&stream, cache.address().byte_add(CHUNK), 2 * CHUNK);
        assert_eq!(stream.download(cache.slice(CHUNK - 1..CHUNK)?)?, [0x5E]);
    }
    Ok(())
}

#[rstest]
fn a_wake_leaves_nothing_of_others_past_the_elements(stream: Fixture<Stream>) -> Result<()> {
    let pages = used_pool(&stream)?;
    let mut buffer = stamped(&stream, &Bytes::builder(&stream).page_pool(&pages), 64)?;
    buffer.sleep(SleepContents::Save)?;
    soil(&stream, &pages)?;
    buffer.wake()?;
    assert_stamped(&stream, &buffer, 64);
    assert_zeros(&stream, buffer.address().byte_add(64), CHUNK - 64);
    Ok(())
}

#[cfg(target_os = "linux")]
#[rstest]
fn an_export_has_only_its_elements_and_spares_an_earlier_importers(
    stream: Fixture<Stream>,
) -> Result<()> {
    let mut buffer =
        Bytes::builder(&stream).exportable(cuda_core::HandleTypes::FILE_DESCRIPTOR).build()?;
    buffer.grow(CHUNK)?;
    stream.fill(&mut buffer, 0x5E)?;
    buffer.shrink(CHUNK - 16)?;
    let imported = buffer.export()?.import_virtual::<u8>(&stream, Access::Read)?;
    assert_zeros(&stream, imported.address().byte_add(16), CHUNK - 16);
    buffer.shrink(8)?;
    drop(buffer.export()?);
    assert_eq!(stream.download(&imported)?, [0x5E; 16]);
    Ok(())
}

#[test]
fn a_commit_that_cannot_zero_its_chunks_changes_nothing() {
    fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let pages = used_pool(&stream).unwrap();
        let builder = Bytes::builder(&stream).reserve_elements(3 * CHUNK).page_pool(&pages);
        let mut buffer = stamped(&stream, &builder, CHUNK).unwrap();
        buffer.grow_uncommitted(2 * CHUNK).unwrap();
        if sweep.attempt(|| buffer.commit(..)).is_err() {
            assert_eq!(pages.usage().unwrap().live, 2 * CHUNK);
            assert!(stream.download(buffer.slice(CHUNK..=CHUNK).unwrap()).is_err());
            buffer.commit(..).unwrap();
        }
        assert_stamped(&stream, &buffer, CHUNK);
        assert_zeros(&stream, buffer.address().byte_add(CHUNK), 2 * CHUNK);
    });
}
