//! Long transfers give way to other streams' copies.

use cuda_core::{Buffer, Graph, KIB, MIB, MemoryResource, PinnedCache, Result, Rows, Stream};
use cuda_sys::CUresult;
use cuda_test_utils::{Fixture, Latch, stream};
use rstest::rstest;

use crate::{assert_same, pattern};

/// What makes a copy engine turn to another stream.
const GIVE_WAY: &str = "cuStreamWriteValue32";
/// Two turns and a half.
const BYTES: usize = 40 * MIB;

type Transfer = fn(&Stream, &Buffer<u8>, &mut Buffer<u8>) -> Result<()>;

fn whole(stream: &Stream, from: &Buffer<u8>, to: &mut Buffer<u8>) -> Result<()> {
    stream.copy(from, to)
}

/// The pieces start on odd addresses.
fn in_pieces(stream: &Stream, from: &Buffer<u8>, to: &mut Buffer<u8>) -> Result<()> {
    (0..BYTES).step_by(MIB - 1).try_for_each(|start| {
        let range = start..BYTES.min(start + MIB - 1);
        stream.copy(from.slice(range.clone())?, to.slice_mut(range)?)
    })
}

fn as_a_batch(stream: &Stream, from: &Buffer<u8>, to: &mut Buffer<u8>) -> Result<()> {
    let (mut rest, mut pairs) = (to.view_mut(), Vec::new());
    for start in (0..BYTES).step_by(32 * KIB) {
        let (page, later) = rest.split_at(32 * KIB)?;
        pairs.push((from.slice(start..start + 32 * KIB)?, page));
        rest = later;
    }
    stream.copy_batch(pairs)
}

fn as_rows(stream: &Stream, from: &Buffer<u8>, to: &mut Buffer<u8>) -> Result<()> {
    let rows = Rows::new(MIB / 2, BYTES / MIB).source_pitch(MIB).target_pitch(MIB);
    stream.copy_2d(from, &mut *to, rows)?;
    stream.copy_2d(from.slice(MIB / 2..)?, to.slice_mut(MIB / 2..)?, rows)
}

#[rstest]
fn a_long_transfer_gives_way_between_its_turns_and_arrives_whole(
    stream: Fixture<Stream>,
    #[values(whole, in_pieces, as_a_batch, as_rows)] transfer: Transfer,
) -> Result<()> {
    let (bytes, calls) = (pattern(1, BYTES), stream.rig().calls());
    let cache = PinnedCache::new(stream.device(), BYTES);
    let (source, mut pinned) = (stream.upload(&bytes)?, cache.alloc(&stream, BYTES)?);
    let (up, mut target) = (stream.device().new_stream()?, stream.alloc(BYTES)?);
    calls.clear();
    transfer(&stream, &source, &mut pinned)?;
    let down = calls.count_of(GIVE_WAY);
    transfer(&up, &pinned, &mut target)?;
    assert!((2..=3).contains(&down) && calls.count_of(GIVE_WAY) == 2 * down, "{down}");
    assert_same(pinned.host_slice()?, &bytes);
    calls.clear();
    assert_same(&stream.device().new_stream()?.download(&target)?, &bytes);
    assert!((1..=3).contains(&calls.count_of(GIVE_WAY)));
    Ok(())
}

#[rstest]
fn short_copies_those_within_the_device_and_captured_ones_are_single_calls(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (calls, cache) = (stream.rig().calls(), PinnedCache::new(stream.device(), BYTES));
    let (source, mut target) = (stream.zeros::<u8>(BYTES)?, stream.alloc(BYTES)?);
    let mut pinned = cache.alloc(&stream, BYTES)?;
    calls.clear();
    stream.copy(source.slice(..16 * MIB)?, pinned.slice_mut(..16 * MIB)?)?;
    stream.download(source.slice(..64)?)?;
    stream.copy(&source, &mut target)?;
    Graph::capture(stream.device(), |capture| capture.copy(&source, &mut pinned))?;
    assert_eq!((calls.count_of("cuMemcpyAsync"), calls.count_of(GIVE_WAY)), (4, 0));
    Ok(())
}

#[rstest]
fn a_device_that_cannot_give_way_still_copies(stream: Fixture<Stream>) -> Result<()> {
    let (bytes, cache) = (pattern(2, 17 * MIB), PinnedCache::new(stream.device(), BYTES));
    stream.rig().calls().fail_always(GIVE_WAY, CUresult::CUDA_ERROR_NOT_SUPPORTED);
    let mut pinned = cache.alloc(&stream, bytes.len())?;
    stream.copy(&stream.upload(&bytes)?, &mut pinned)?;
    assert_same(pinned.host_slice()?, &bytes);
    Ok(())
}

/// The driver blocks the host once a stream has about a thousand operations queued.
#[rstest]
fn turns_leave_room_in_a_held_streams_queue(stream: Fixture<Stream>) -> Result<()> {
    const COPIES: usize = 100;
    let (bytes, calls) = (48 * MIB + 1, stream.rig().calls());
    let mut pinned = PinnedCache::new(stream.device(), 2 * bytes).alloc(&stream, bytes)?;
    let source = stream.zeros::<u8>(bytes)?;
    let latch = Latch::hold(&stream);
    calls.clear();
    (0..COPIES).try_for_each(|_| stream.copy(&source, &mut pinned))?;
    assert!(calls.count_of("cuMemcpyAsync") <= COPIES + 256);
    latch.release();
    stream.synchronize()?;
    calls.clear();
    stream.copy(&source, &mut pinned)?;
    assert_eq!(calls.count_of("cuMemcpyAsync"), 4);
    Ok(())
}
