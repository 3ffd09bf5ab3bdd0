//! Transfers on threads that stay ready.

use std::fs;
use std::num::NonZeroUsize;
use std::time::Duration;

use cuda_core::{CopyThreads, ErrorKind, KIB, MIB, Result, Stream};
use cuda_test_utils::{Fixture, Latch, fail_each_call, isolated, stream};
use rstest::rstest;

use crate::{assert_same, pattern};

const THREE: NonZeroUsize = NonZeroUsize::new(3).unwrap();

/// Each route changes at a power of two.
#[rstest]
fn each_route_agrees_with_the_other_around_every_threshold(
    stream: Fixture<Stream>,
    #[values(6, 12, 14, 16, 18, 19, 20, 21, 22, 25)] power: u32,
) -> Result<()> {
    let threads = CopyThreads::with_count(stream.device(), THREE)?;
    let size = 1 << power;
    let (bytes, mut buffer) = (pattern(power.into(), size + 4), stream.alloc::<u8>(size + 4)?);
    for len in [size - 1, size, size + 1] {
        let (mut found, mut part) = (vec![0; len], buffer.slice_mut(3..3 + len)?);
        threads.upload_into(&stream, &bytes[1..=len], &mut part)?;
        stream.download_into(&part, &mut found)?;
        assert_same(&found, &bytes[1..=len]);
        stream.upload_into(&bytes[..len], &mut part)?;
        threads.download_into(&stream, &part, &mut found)?;
        assert_same(&found, &bytes[..len]);
    }
    Ok(())
}

#[rstest]
fn several_callers_share_the_threads(stream: Fixture<Stream>) -> Result<()> {
    let (device, len) = (stream.device(), 2 * MIB + 5);
    let threads = &CopyThreads::new(device)?;
    let round_trips = move |seed: u64| -> Result<()> {
        let (own, mut found) = (device.new_stream()?, vec![0; len]);
        let mut buffer = own.alloc(len)?;
        (0..4).map(|round| pattern(10 * seed + round, len)).try_for_each(|bytes| {
            threads.upload_into(&own, &bytes, &mut buffer)?;
            threads.download_into(&own, &buffer, &mut found).map(|()| assert_same(&found, &bytes))
        })
    };
    std::thread::scope(|scope| {
        let callers = [1, 2, 3].map(|seed| scope.spawn(move || round_trips(seed)));
        callers.into_iter().try_for_each(|caller| caller.join().unwrap())
    })?;
    let uneven = threads.upload_into(&stream, &[1u8], &mut stream.alloc(2)?);
    assert_eq!(uneven.unwrap_err().kind(), ErrorKind::InvalidArgument);
    Ok(())
}

#[rstest]
fn a_transfer_that_waits_for_its_stream_holds_up_no_other(stream: Fixture<Stream>) -> Result<()> {
    let (other, bytes) = (stream.device().new_stream()?, pattern(1, 8 * MIB));
    let threads = CopyThreads::with_count(stream.device(), NonZeroUsize::MIN)?;
    let (held, mut free) = (stream.upload(&bytes)?, other.upload(&bytes)?);
    // Pins every chunk that the two can need, which on a real GPU could wait for the latch.
    drop(stream.download(&stream.upload(&vec![0u8; 64 * MIB])?)?);
    let (mut found, latch) = (vec![0; bytes.len()], Latch::hold(&stream));
    let (done, is_done) = std::sync::mpsc::channel();
    let finished_first = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| threads.download_into(&stream, &held, &mut found));
        std::thread::sleep(Duration::from_millis(200));
        scope.spawn(|| done.send(threads.upload_into(&other, &bytes, &mut free)).unwrap());
        let outcome = is_done.recv_timeout(Duration::from_secs(20));
        latch.release();
        waiting.join().unwrap().map(|()| outcome)
    })?;
    finished_first.expect("the upload waited for the other stream")?;
    assert_same(&found, &bytes);
    Ok(())
}

#[test]
fn the_threads_end_with_their_owner() {
    isolated(|| {
        let count = || {
            let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
            let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
            names.filter(|name| name.trim() == "ferrule-copy").count()
        };
        // The kernel lists a thread's start and end a moment late.
        let settles_at = |wanted| {
            let pause = || std::thread::sleep(std::time::Duration::from_millis(10));
            (0..1000).inspect(|_| pause()).any(|_| count() == wanted)
        };
        let stream = stream();
        let threads = CopyThreads::with_count(stream.device(), THREE).unwrap();
        assert!(settles_at(3));
        drop(threads);
        assert!(settles_at(0));
    });
}

/// Each thread of a transfer makes the context current.
#[cfg(target_os = "linux")]
#[test]
fn a_thread_with_one_core_leaves_the_others_their_threads() {
    isolated(|| {
        cuda_test_utils::require!(
            std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1),
            "needs two cores"
        );
        let (stream, bytes) = (stream(), pattern(1, 16 * MIB));
        let (mut buffer, calls) = (stream.alloc(bytes.len()).unwrap(), stream.rig().calls());
        let mut context_changes_of_an_upload = || {
            calls.clear();
            stream.upload_into(&bytes, &mut buffer).unwrap();
            calls.count_of("cuCtxPushCurrent")
        };
        let on_one_core = std::thread::scope(|scope| {
            let pinned = scope.spawn(|| {
                // SAFETY: an empty set is all zeros, and its size is given.
                unsafe {
                    let mut one: libc::cpu_set_t = std::mem::zeroed();
                    libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
                    assert_eq!(libc::sched_setaffinity(0, size_of_val(&one), &one), 0);
                }
                context_changes_of_an_upload()
            });
            pinned.join().unwrap()
        });
        assert!(on_one_core == 1 && context_changes_of_an_upload() > 1, "{on_one_core}");
    });
}

#[test]
fn a_failure_on_any_thread_leaves_the_next_transfer_right() {
    let bytes = pattern(1, 512 * KIB + 1);
    fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let threads = CopyThreads::with_count(stream.device(), THREE).unwrap();
        let (mut buffer, mut found) = (stream.alloc(bytes.len()).unwrap(), vec![0; bytes.len()]);
        let mut round_trip = || {
            threads.upload_into(&stream, &bytes, &mut buffer)?;
            threads.download_into(&stream, &buffer, &mut found)
        };
        sweep.attempt(&mut round_trip).or_else(|_| round_trip()).unwrap();
        assert_same(&found, &bytes);
    });
}
