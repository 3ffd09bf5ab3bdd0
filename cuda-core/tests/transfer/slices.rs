use std::thread;

use cuda_core::{ErrorKind, Graph, KIB, MIB, MemoryResource, PlainPinned, Result};
use cuda_sys::CUresult;
use cuda_test_utils::{Latch, fail_each_call, rig, stream};
use rstest::rstest;

use crate::{assert_invalid, assert_same, pattern};

#[rstest]
fn every_size_arrives_whole_and_touches_no_neighbour(
    #[values(0, 1, 257, 2 * MIB - 1, 2 * MIB, 2 * MIB + 1, 9 * MIB + 3, 70 * MIB + 5)] len: usize,
) -> Result<()> {
    let (stream, bytes) = (stream(), pattern(1, len));
    let mut buffer = stream.zeros::<u8>(len + 6)?;
    stream.upload_into(&bytes, buffer.slice_mut(3..len + 3)?)?;
    assert_same(&stream.download(&buffer)?, &[&[0; 3], &bytes[..], &[0; 3]].concat());
    let mut host = vec![9; len + 2];
    stream.download_into(buffer.slice(3..len + 3)?, &mut host[1..=len])?;
    assert_same(&host, &[&[9], &bytes[..], &[9]].concat());
    Ok(())
}

/// Large transfers are copied by whole cache lines, which a slice need not start or end on.
#[rstest]
fn a_large_slice_may_start_and_end_anywhere_in_a_cache_line(
    #[values((0, 0), (1, 0), (32, 5), (63, 1), (17, 47), (16, 113))] place: (usize, usize),
) -> Result<()> {
    let (stream, (skew, len)) = (stream(), (place.0, 32 * MIB + place.1));
    let start_in = |host: &[u8]| host.as_ptr().align_offset(64) + 64 + skew;
    let (source, mut target) = (pattern(6, len + 256), vec![9; len + 256]);
    let (bytes, start) = (&source[start_in(&source)..][..len], start_in(&target));
    stream.download_into(&stream.upload(bytes)?, &mut target[start..][..len])?;
    assert_same(&target, &[&vec![9; start], bytes, &vec![9; 256 - start]].concat());
    Ok(())
}

#[rstest]
fn an_upload_does_not_wait_and_keeps_the_old_bytes(
    #[values(16, 300 * KIB, 12 * MIB)] len: usize,
) -> Result<()> {
    let (stream, mut bytes) = (stream(), pattern(2, len));
    let mut buffer = stream.alloc(len)?;
    let latch = Latch::hold(&stream);
    stream.upload_into(&bytes, &mut buffer)?;
    bytes.fill(0);
    assert!(!stream.is_idle()?);
    latch.release();
    assert_same(&stream.download(&buffer)?, &pattern(2, len));
    Ok(())
}

#[test]
fn a_pinned_slice_is_finished_with_when_the_upload_returns() -> Result<()> {
    let stream = stream();
    let (mut pinned, mut buffer) = (PlainPinned::new().alloc(&stream, 64)?, stream.alloc(64)?);
    let slice = pinned.host_slice_mut()?;
    slice.fill(1u32);
    let latch = Latch::hold(&stream);
    stream.upload_into(slice, &mut buffer)?;
    slice.fill(2);
    latch.release();
    assert_eq!(stream.download(&buffer)?, [1; 64]);
    Ok(())
}

#[test]
fn many_small_uploads_behind_a_busy_stream_share_one_chunk() -> Result<()> {
    let stream = stream();
    let mut buffer = stream.alloc::<[u32; 2048]>(150)?;
    let latch = Latch::hold(&stream);
    stream.rig().calls().clear();
    for index in (0..150).step_by(3) {
        stream.upload_into(&[[index as u32; 2048]; 3], buffer.slice_mut(index..index + 3)?)?;
    }
    assert_eq!(stream.rig().calls().count_of("cuMemHostRegister"), 1);
    latch.release();
    assert_eq!(stream.download(&buffer)?, Vec::from_iter((0..150).map(|at| [at / 3 * 3; 2048])));
    Ok(())
}

/// Each piece costs a wait, and threads that queue copies contend in the driver.
#[rstest]
fn a_download_of_some_mib_is_a_few_large_copies(#[values(4, 9, 32)] mib: usize) -> Result<()> {
    let (stream, bytes) = (stream(), pattern(9, mib * MIB));
    let (buffer, calls) = (stream.upload(&bytes)?, stream.rig().calls());
    calls.clear();
    assert_same(&stream.download(&buffer)?, &bytes);
    assert!(calls.count_of("cuMemcpyAsync") <= mib, "{:?}", calls.names());
    Ok(())
}

#[test]
fn staging_is_bounded_and_never_waits_for_the_device() -> Result<()> {
    let (stream, mut bytes) = (stream(), pattern(3, 80 * MIB));
    let mut buffer = stream.alloc(bytes.len())?;
    let calls = stream.rig().calls();
    calls.clear();
    stream.upload_into(&bytes, &mut buffer)?;
    stream.download_into(&buffer, &mut bytes)?;
    let chunks = calls.count_of("cuMemHostRegister");
    assert!((1..=32).contains(&chunks), "{chunks} chunks of 2 MiB");
    for call in ["cuMemHostUnregister", "cuCtxSynchronize", "cuStreamSynchronize"] {
        assert_eq!(calls.count_of(call), 0, "{call}");
    }
    Ok(())
}

#[test]
fn stuck_streams_that_hold_every_chunk_do_not_hold_up_another() -> Result<()> {
    let (free, bytes) = (stream(), pattern(4, 32 * MIB));
    let stuck = [free.device().new_stream()?, free.device().new_stream()?];
    let mut targets = [stuck[0].alloc(bytes.len())?, stuck[1].alloc(bytes.len())?];
    let mut small = free.alloc(4)?;
    // The driver's own copies may wait for other streams, which only the simulator rules out.
    cuda_test_utils::require!(free.rig().machine().is_some(), "needs the simulator");
    let latch = Latch::hold(&stuck[0]);
    stuck[1].wait(&stuck[0])?;
    for (stream, target) in stuck.iter().zip(&mut targets) {
        stream.upload_into(&bytes, target)?;
    }
    free.upload_into(&[1u8, 2, 3, 4], &mut small)?;
    assert_eq!(free.rig().calls().count_of("cuMemcpyHtoDAsync"), 1);
    assert!(!stuck[0].is_idle()?);
    latch.release();
    assert_eq!(free.download(&small)?, [1, 2, 3, 4]);
    assert_same(&free.download(&targets[1])?, &bytes);
    Ok(())
}

#[test]
fn transfers_work_where_nothing_can_be_pinned() -> Result<()> {
    let (stream, bytes) = (stream(), pattern(5, 9 * MIB));
    stream.rig().calls().fail_always("cuMemHostRegister", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    assert_same(&stream.download(&stream.upload(&bytes)?)?, &bytes);
    Ok(())
}

#[test]
fn threads_with_a_stream_each_share_the_chunks() {
    let device = cuda_test_utils::device();
    let device = &*device;
    thread::scope(|scope| {
        for seed in 0..4 {
            scope.spawn(move || {
                let (stream, bytes) = (device.new_stream().unwrap(), pattern(seed, 21 * MIB));
                assert_same(&stream.download(&stream.upload(&bytes).unwrap()).unwrap(), &bytes);
                assert!(!device.context().is_current().unwrap());
            });
        }
    });
}

#[test]
fn a_download_comes_after_a_write_on_another_stream() -> Result<()> {
    let writer = stream();
    let (reader, bytes) = (writer.device().new_stream()?, pattern(6, 9 * MIB));
    assert_same(&reader.download(&writer.upload(&bytes)?)?, &bytes);
    Ok(())
}

#[test]
fn unequal_lengths_are_an_error_with_both() -> Result<()> {
    let stream = stream();
    let mut buffer = stream.upload(&[1u8, 2, 3])?;
    let error = stream.upload_into(&[0; 4], &mut buffer).unwrap_err();
    assert_invalid(error, "source has 4 elements and the target 3");
    let error = stream.download_into(&buffer, &mut [0; 2]).unwrap_err();
    assert_invalid(error, "source has 3 elements and the target 2");
    assert_eq!(stream.download(&buffer)?, [1, 2, 3]);
    Ok(())
}

#[test]
fn a_capture_keeps_an_upload_and_refuses_a_download() -> Result<()> {
    let stream = stream();
    let mut buffer = stream.zeros::<u8>(3)?;
    let mut graph = Graph::capture(stream.device(), |capturing| {
        capturing.upload_into(&[4, 5, 6], &mut buffer)?;
        assert_eq!(capturing.download(&buffer).unwrap_err().kind(), ErrorKind::Capture);
        assert_eq!(capturing.outside_capture(|now| now.download(&now.upload(&[7u8])?))?, [7]);
        Ok(())
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&buffer)?, [4, 5, 6]);
    Ok(())
}

#[test]
fn a_failure_on_any_thread_is_the_calls_error() -> Result<()> {
    let (stream, mut bytes) = (stream(), pattern(7, 16 * MIB));
    let (mut buffer, calls) = (stream.alloc(bytes.len())?, stream.rig().calls());
    calls.fail_nth_of("cuMemcpyAsync", 5, CUresult::CUDA_ERROR_NOT_SUPPORTED);
    assert_eq!(
        stream.upload_into(&bytes, &mut buffer).unwrap_err().kind(),
        ErrorKind::NotSupported
    );
    stream.upload_into(&bytes, &mut buffer)?;
    calls.fail_nth_of("cuMemcpyAsync", 5, CUresult::CUDA_ERROR_NOT_SUPPORTED);
    let error = stream.download_into(&buffer, &mut bytes).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotSupported);
    assert_same(&stream.download(&buffer)?, &pattern(7, 16 * MIB));
    Ok(())
}

#[test]
fn no_failed_call_leaks_or_spoils_the_next_transfer() {
    let bytes = pattern(8, 2 * MIB + 1);
    fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let mut buffer = stream.alloc(bytes.len()).unwrap();
        let mut round_trip =
            || stream.upload_into(&bytes, &mut buffer).and_then(|()| stream.download(&buffer));
        if let Ok(found) = sweep.attempt(&mut round_trip) {
            assert_same(&found, &bytes);
        }
        assert_same(&round_trip().unwrap(), &bytes);
    });
}

#[test]
fn the_chunks_go_when_the_device_is_closed() -> Result<()> {
    let rig = rig();
    let stream = cuda_core::Device::open_with(rig.driver(), 0)?.new_stream()?;
    drop((stream.upload(&[1u8; 100_000])?, stream));
    assert_eq!(rig.calls().count_of("cuMemHostUnregister"), 1);
    Ok(())
}
