//! Awaited downloads.

use cuda_core::{ErrorKind, Graph, MIB, MemoryResource, PinnedCache, Result, Stream};
use cuda_test_utils::{Fixture, Latch, block_on, fail_each_call, require, stream};
use rstest::rstest;

use crate::support::*;

#[rstest]
fn every_size_arrives_whole(stream: Fixture<Stream>) -> Result<()> {
    for len in [0, 1, MIB / 6, MIB / 2 + 1] {
        let rows = Vec::from_iter((0..len as u32).map(|index| [index, !index, 7]));
        let arrival = stream.download_async(&stream.upload(&rows)?)?;
        assert!(block_on(arrival)? == rows);
    }
    Ok(())
}

#[rstest]
fn it_blocks_nobody_and_has_the_elements_of_its_place_in_the_stream(
    stream: Fixture<Stream>,
) -> Result<()> {
    let mut buffer = stream.zeros::<u32>(4)?;
    stream.fill(&mut buffer, 1)?;
    block_on(stream.download_async(&buffer)?)?;
    let latch = Latch::hold(&stream);
    let cancelled = Task::waiting(stream.download_async(&buffer)?);
    drop(cancelled);
    let mut arrivals = Vec::new();
    for value in 2..5 {
        stream.fill(&mut buffer, value)?;
        arrivals.push(Task::waiting(stream.download_async(&buffer)?));
    }
    drop(buffer);
    latch.release();
    stream.synchronize()?;
    for (arrival, value) in arrivals.into_iter().zip(2..) {
        assert_eq!(arrival.finish()?, [value; 4]);
    }
    Ok(())
}

#[rstest]
fn aborted_work_and_a_capture_are_errors(stream: Fixture<Stream>) -> Result<()> {
    let mut on_host = PinnedCache::new(stream.device(), MIB).alloc::<u32>(&stream, 4)?;
    let mut buffer = stream.alloc(4)?;
    stream.run_on_host(&mut on_host, |_| panic!("a mistake"))?;
    stream.copy(&on_host, &mut buffer)?;
    assert_eq!(block_on(stream.download_async(&buffer)?).unwrap_err().kind(), ErrorKind::Aborted);
    let captured = Graph::capture(stream.device(), |it| it.download_async(&buffer).map(drop));
    assert_eq!(captured.unwrap_err().kind(), ErrorKind::Capture);
    Ok(())
}

#[rstest]
fn another_devices_buffer_is_downloaded_and_written(stream: Fixture<Stream>) -> Result<()> {
    require!(stream.rig().driver().device_count()? > 1, "it needs two devices");
    let remote = stream.rig().open(1)?.new_stream()?.upload(&[1u8, 2])?;
    assert_eq!(block_on(stream.download_async(&remote)?)?, [1, 2]);
    let file = tempfile::NamedTempFile::new()?;
    stream.write_file(file.as_file(), [(0, &remote), (2, &stream.upload(&[3u8])?)])?;
    assert_eq!(std::fs::read(file)?, [1, 2, 3]);
    Ok(())
}

#[test]
fn a_failed_call_gives_an_error_and_never_wrong_elements() {
    let expected = words(1, MIB / 2 + 1);
    fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let buffer = stream.upload(&expected).unwrap();
        if let Ok(found) = sweep.attempt(|| block_on(stream.download_async(&buffer)?)) {
            assert!(found == expected);
        }
    });
}
