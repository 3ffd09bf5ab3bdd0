//! Reading what a sleep has discarded, in an arena, a virtual buffer or a page pool.

use cuda_core::{
    Arena, Buffer, ErrorKind, Graph, Grid, HostBackup, Location, MIB, PagePool, Result, Rows,
    SleepContents, Stream, Version, VirtualBuffer,
};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Fixture, require, stream};
use rstest::rstest;

use crate::support::*;

fn discard(arena: &Arena) -> Result<()> {
    arena.sleep(SleepContents::Discard).and_then(|()| arena.wake())
}

#[track_caller]
fn lost<T: std::fmt::Debug>(outcome: Result<T>) {
    refused(outcome, ErrorKind::Discarded, "SleepContents::Discard");
}

fn sevens<const N: usize>(stream: &Stream) -> Result<(Arena, [Buffer<u32>; N])> {
    let arena = Arena::builder(stream.device()).build()?;
    let buffers = [(); N].map(|()| stream.upload_in(&arena, &[7; 8]).unwrap());
    Ok((arena, buffers))
}

#[rstest]
fn every_kind_of_read_fails_until_the_buffer_is_written(stream: Fixture<Stream>) -> Result<()> {
    let (kernels, other) = (Kernels::load(stream.rig())?, stream.fork()?);
    let (arena, [mut plain, mut shared]) = sevens(&stream)?;
    let mut elsewhere = stream.upload(&[1u32; 8])?;
    other.download(&shared)?;
    discard(&arena)?;
    for buffer in [&mut plain, &mut shared] {
        for reader in [&*stream, &other, &stream.fork()?] {
            lost(reader.download(&*buffer));
            lost(reader.copy(&*buffer, &mut elsewhere));
            lost(kernels.add_pairs(reader, &*buffer, &*buffer, &mut elsewhere));
            lost(reader.acquire(&*buffer));
        }
        kernels.fill_pattern(&other, &mut *buffer, 3)?;
        assert_eq!(kernels.mismatches(&stream, &*buffer, 3)?, 0);
    }
    assert_eq!(stream.download(&elsewhere)?, [1; 8]);
    discard(&arena)?;
    lost(other.download(&plain));
    Ok(())
}

#[rstest]
fn buffers_made_after_the_wake_are_whole_on_old_and_new_streams(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (stranger, (arena, [_old])) = (stream.fork()?, sevens(&stream)?);
    discard(&arena)?;
    for maker in [&*stream, &stranger, &stream.fork()?] {
        let mut new = cuda_core::MemoryResource::alloc::<u32>(&arena, maker, 8)?;
        maker.fill(&mut new, 1)?;
        assert_eq!(stream.fork()?.download(&new)?, [1; 8]);
    }
    Ok(())
}

#[rstest]
fn frozen_contents_stay_lost_through_later_saves(stream: Fixture<Stream>) -> Result<()> {
    let (arena, [weights, unwritten]) = sevens(&stream)?;
    let (weights, backup) = (weights.freeze()?, HostBackup::new(stream.device(), 4 * MIB));
    assert_eq!(stream.download(&weights)?, [7; 8]);
    discard(&arena)?;
    for _ in 0..2 {
        refused(stream.download(&weights.slice(4..)?), ErrorKind::Discarded, "frozen");
        lost(stream.download(&unwritten));
        arena.sleep(SleepContents::Save).and_then(|()| arena.wake())?;
        arena.sleep_to(&backup).and_then(|()| arena.wake())?;
    }
    lost(unwritten.freeze().map_err(Into::into));
    Ok(())
}

#[rstest]
fn a_write_restores_only_the_elements_that_it_covers(stream: Fixture<Stream>) -> Result<()> {
    let (arena, [mut words]) = sevens(&stream)?;
    let source = stream.upload(&[1u32, 2, 3, 4])?;
    discard(&arena)?;
    stream.copy_2d(&source, &mut words, Rows::new(2, 2).target_pitch(4))?;
    refused(stream.download(&words), ErrorKind::Discarded, "bytes 8..16");
    let mut rows = [0; 4];
    stream.download_2d(&words, &mut rows, Rows::new(2, 2).source_pitch(4))?;
    assert_eq!(rows, [1, 2, 3, 4]);

    let mut parts = words.split([2, 3, 1])?;
    assert_eq!((stream.download(&parts[0])?, stream.download(&parts[2])?), (vec![1, 2], vec![4]));
    refused(stream.download(&parts[1]), ErrorKind::Discarded, "bytes 0..8");
    stream.fill(parts[1].slice_mut(..2)?, 9)?;
    assert_eq!(stream.download(&parts[1])?, [9, 9, 3]);
    discard(&arena)?;
    lost(stream.download(&parts[0]));
    Ok(())
}

#[rstest]
fn a_replay_needs_only_what_it_reads_before_writing(stream: Fixture<Stream>) -> Result<()> {
    let (arena, [mut input, mut scratch, mut output]) = sevens(&stream)?;
    let mut child = Graph::capture(stream.device(), |it| it.copy(&input, &mut scratch))?;
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.embed(&mut child)?;
        capture.copy(&scratch, &mut output)
    })?;
    for turn in 0..2 {
        graph.replay(&stream)?;
        discard(&arena)?;
        lost(graph.replay(&stream));
        lost(stream.download(&output));
        stream.fill(&mut input, turn)?;
        graph.replay(&stream)?;
        assert_eq!(stream.download(&output)?, [turn; 8]);
    }
    Ok(())
}

#[rstest]
fn a_body_that_may_not_run_restores_nothing(stream: Fixture<Stream>) -> Result<()> {
    require!(stream.device().driver().version() >= Version::new(12, 8), "needs CUDA 12.8");
    let (arena, [mut maybe, mut surely]) = sevens(&stream)?;
    let no = stream.zeros::<u32>(1)?;
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.when(&no, |body| body.fill(&mut maybe, 1))?;
        capture.if_else(&no, |arm, is_set| arm.fill(&mut surely, 2 + u32::from(is_set)))
    })?;
    discard(&arena)?;
    graph.replay(&stream)?;
    lost(stream.download(&maybe));
    assert_eq!(stream.download(&surely)?, [2; 8]);
    Ok(())
}

#[rstest]
fn a_changed_or_disabled_launch_counts_as_it_is_now(stream: Fixture<Stream>) -> Result<()> {
    let (kernel, grid) = (Kernels::load(stream.rig())?.add_pairs, Grid::for_len(4));
    let (arena, [mut input, mut sums]) = sevens(&stream)?;
    let (front, back) = (..4, 4..);
    // SAFETY: here and below, the kernel stays within four words of each.
    let (mut graph, node) = Graph::builder(stream.device()).capture_with(|it| unsafe {
        it.launch_node(&kernel, grid, (input.slice(front)?, input.slice(front)?, &mut sums, 4u64))
    })?;
    discard(&arena)?;
    graph.set_enabled(node, false)?;
    graph.replay(&stream)?;
    lost(stream.download(sums.slice(front)?));
    graph.set_enabled(node, true)?;
    lost(graph.replay(&stream));
    stream.fill(input.slice_mut(front)?, 1)?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(sums.slice(front)?)?, [2; 4]);
    // SAFETY: as above.
    unsafe {
        graph.set_launch(
            node,
            &kernel,
            grid,
            (input.slice(front)?, input.slice(back)?, &mut sums, 4u64),
        )?
    };
    lost(graph.replay(&stream));
    Ok(())
}

#[rstest]
fn a_virtual_buffer_loses_its_committed_elements(
    stream: Fixture<Stream>,
    #[values(false, true)] with_pool: bool,
) -> Result<()> {
    let pages = PagePool::builder(stream.device()).cap(8 * CHUNK).build()?;
    let builder = Bytes::builder(&stream).reserve_elements(4 * CHUNK).page_pool(&pages);
    let (mut buffer, mut saved) =
        (stamped(&stream, &builder, CHUNK)?, stamped(&stream, &builder, 64)?);
    buffer.grow_uncommitted(CHUNK)?;
    let mut copy = stream.zeros::<u8>(8)?;
    let mut graph = Graph::capture(stream.device(), |it| it.copy(buffer.slice(..8)?, &mut copy))?;
    graph.replay(&stream)?;
    saved.sleep(SleepContents::Save)?;
    if with_pool {
        pages.sleep(SleepContents::Discard).and_then(|()| pages.wake())?;
    } else {
        buffer.sleep(SleepContents::Discard).and_then(|()| buffer.wake())?;
    }
    saved.wake()?;
    assert_stamped(&stream, &saved, 64);
    lost(stream.download(buffer.slice(..8)?));
    lost(graph.replay(&stream));
    buffer.commit(CHUNK..)?;
    buffer.grow(8)?;
    assert_eq!(stream.download(buffer.slice(2 * CHUNK - 8..)?)?, [0; 16]);
    stream.fill(buffer.slice_mut(..8)?, 5)?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&copy)?, [5; 8]);
    Ok(())
}

#[rstest]
fn the_host_reads_no_lost_elements_either(stream: Fixture<Stream>) -> Result<()> {
    require!(stream.device().driver().version() >= Version::new(13, 0), "needs CUDA 13");
    let mut buffer = VirtualBuffer::<u32>::builder(&stream).location(Location::Host).build()?;
    buffer.grow(4)?;
    buffer.sleep(SleepContents::Discard).and_then(|()| buffer.wake())?;
    lost(buffer.host_slice());
    lost(buffer.with_host_slice(|words| words.to_vec()));
    lost(stream.run_on_host(&mut buffer, |_| ()));
    stream.fill(&mut buffer, 3)?;
    assert_eq!(buffer.host_slice()?, [3; 4]);
    Ok(())
}

#[rstest]
fn a_write_that_fails_restores_nothing(stream: Fixture<Stream>) -> Result<()> {
    let (arena, [mut buffer]) = sevens(&stream)?;
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, [1; 32])?;
    let unreadable = std::fs::OpenOptions::new().write(true).open(&file)?;
    discard(&arena)?;
    assert_eq!(
        stream.read_file(&unreadable, [(0, &mut buffer)]).unwrap_err().kind(),
        ErrorKind::Io
    );
    lost(stream.download(&buffer));
    stream.read_file(file.as_file(), [(0, &mut buffer)])?;
    assert_eq!(stream.download(&buffer)?, [0x0101_0101; 8]);
    Ok(())
}

#[rstest]
fn a_write_that_the_driver_refuses_restores_nothing(stream: Fixture<Stream>) -> Result<()> {
    let kernels = Kernels::load(stream.rig())?;
    let (arena, [mut words]) = sevens(&stream)?;
    let source = stream.upload(&[1u32; 8])?;
    discard(&arena)?;
    type Write<'a> = &'a dyn Fn(&mut Buffer<u32>) -> Result<()>;
    let writes: [Write<'_>; 4] = [
        &|words| stream.fill(words, 0x0102_0304),
        &|words| stream.copy(&source, words),
        &|words| stream.copy_batch([(&source, words)]),
        &|words| kernels.fill_pattern(&stream, words, 3),
    ];
    for write in writes {
        for call in ["cuMemsetD32Async", "cuMemcpyAsync", "cuLaunchKernel", "cuLaunchKernelEx"] {
            stream.rig().calls().fail_always(call, cuda_sys::CUresult::CUDA_ERROR_INVALID_VALUE);
        }
        assert!(write(&mut words).is_err());
        stream.rig().calls().stop_failing();
        lost(stream.download(&words));
    }
    Ok(())
}
