//! The driver's own thread uses pools before it runs a callback, and when it finishes a stream that
//! was destroyed while busy. No pool is destroyed at such a time.

use std::sync::mpsc;
use std::thread;

use cuda_core::{KIB, MIB, MemoryResource, Pool, Result, Stream};
use cuda_test_utils::sim::{LeakKind, Machine};
use cuda_test_utils::{Latch, TestDriver, block_on};
use rstest::rstest;

use crate::support::*;

const DESTROY_POOL: &str = "cuMemPoolDestroy";
const DESTROY_STREAM: &str = "cuStreamDestroy";

/// A pool that `stream` has used, and a latch on `stream` with another pool's free behind it.
fn at_risk(stream: &Stream) -> Result<(Pool, Pool, Latch)> {
    let (pool, other) = (capped(stream.device(), MIB), capped(stream.device(), MIB));
    let (pool, buffer) = (used_by(stream, pool), other.alloc::<u8>(stream, KIB)?);
    let latch = Latch::hold(stream);
    drop(buffer);
    Ok((pool, other, latch))
}

#[test]
fn a_dropped_pool_outlasts_a_completion_and_ends_when_that_is_awaited() -> Result<()> {
    let (rig, _device, stream) = setup();
    let (pool, _other, latch) = at_risk(&stream)?;
    let completion = stream.completion()?;
    pool.close()?;
    assert_eq!(rig.calls().count_of(DESTROY_POOL), 0);
    latch.release();
    block_on(completion)?;
    assert_eq!(rig.calls().count_of(DESTROY_POOL), 1);
    Ok(())
}

#[rstest]
#[case::a_wait(|stream: &Stream| stream.synchronize(), 1)]
#[case::a_callback(|stream: &Stream| stream.add_callback(drop), 1)]
#[case::a_streams_drop(|stream: &Stream| stream.device().new_stream()?.close(), 1)]
#[case::a_pool(|stream: &Stream| capped(stream.device(), MIB).close(), 2)]
#[case::a_reservation(|stream: &Stream| stream.device().address_space().map(drop), 1)]
fn a_pool_that_a_callback_kept_ends_with_the_next(
    #[case] next: fn(&Stream) -> Result<()>,
    #[case] destroyed: usize,
) -> Result<()> {
    let (rig, _device, stream) = setup();
    let (pool, _other, latch) = at_risk(&stream)?;
    let (tell, called) = mpsc::channel();
    stream.add_callback(move |outcome| tell.send(outcome).unwrap())?;
    pool.close()?;
    latch.release();
    called.recv().unwrap()?;
    assert_eq!(rig.calls().count_of(DESTROY_POOL), 0);
    next(&stream)?;
    assert_eq!(rig.calls().count_of(DESTROY_POOL), destroyed);
    Ok(())
}

#[test]
fn a_callback_that_was_refused_keeps_no_pool() -> Result<()> {
    let (rig, device, stream) = setup();
    rig.calls().fail_once("cuStreamAddCallback", UNKNOWN);
    assert!(stream.completion().is_err());
    capped(&device, MIB).close()?;
    assert_eq!(rig.calls().count_of(DESTROY_POOL), 1);
    Ok(())
}

#[test]
fn a_busy_stream_is_destroyed_only_once_it_has_finished() -> Result<()> {
    let (rig, device, stream) = setup();
    let (pool, _other, latch) = at_risk(&stream)?;
    stream.fork()?.close()?;
    pool.close()?;
    assert_eq!([DESTROY_STREAM, DESTROY_POOL].map(|call| rig.calls().count_of(call)), [0, 1]);
    latch.release();
    device.synchronize()?;
    assert_eq!(rig.calls().count_of(DESTROY_STREAM), 1);
    Ok(())
}

#[test]
fn a_pool_on_any_device_keeps_a_busy_stream_and_none_does_not() -> Result<()> {
    let (rig, _device, stream) = simulated(Machine::builder().devices(2));
    let _latch = Latch::hold(&stream);
    stream.fork()?.close()?;
    assert_eq!(rig.calls().count_of(DESTROY_STREAM), 1);
    let _pool = capped(&rig.open(1)?, MIB);
    stream.fork()?.close()?;
    assert_eq!(rig.calls().count_of(DESTROY_STREAM), 1);
    Ok(())
}

#[test]
fn busy_streams_do_not_pile_up() -> Result<()> {
    let (rig, device, stream) = simulated(Machine::builder());
    let _pool = capped(&device, MIB);
    for _ in 0..100 {
        let _latch = Latch::hold(&stream);
        stream.fork()?.close()?;
    }
    let streams = rig.machine().unwrap().usage().live(LeakKind::Stream);
    assert!(streams <= 10, "{streams} streams are still open");
    Ok(())
}

#[test]
fn a_closing_device_waits_for_a_kept_stream_and_then_ends_the_pool_that_it_kept() -> Result<()> {
    let machine = Machine::new();
    let device = TestDriver::simulated(machine.clone())?.open(0)?;
    let (pool, stream) = (capped(&device, MIB), device.new_stream()?);
    let (release, released) = mpsc::channel::<()>();
    stream.add_callback(move |_| _ = released.recv())?;
    stream.add_callback(drop)?;
    drop((stream, pool));
    let closing = thread::spawn(|| drop(device));
    while machine.calls().count_of("cuEventQuery") == 0 && !closing.is_finished() {
        thread::yield_now();
    }
    assert_eq!([DESTROY_STREAM, DESTROY_POOL].map(|call| machine.calls().count_of(call)), [0, 0]);
    drop(release);
    closing.join().unwrap();
    assert_eq!((machine.leaks(), machine.findings()), (vec![], vec![]));
    Ok(())
}

#[test]
fn a_stream_that_cannot_be_asked_is_kept() -> Result<()> {
    let (rig, device, _stream) = simulated(Machine::builder());
    let _pool = capped(&device, MIB);
    rig.calls().fail_once("cuStreamQuery", UNKNOWN);
    device.new_stream()?.close()?;
    assert_eq!(rig.calls().count_of(DESTROY_STREAM), 0);
    device.synchronize()?;
    assert_eq!(rig.calls().count_of(DESTROY_STREAM), 1);
    Ok(())
}

#[test]
fn a_kept_streams_error_goes_to_the_hook_and_not_to_a_later_close() -> Result<()> {
    let (rig, device, stream) = simulated(Machine::builder());
    let _pool = capped(&device, MIB);
    rig.calls().fail_once(DESTROY_STREAM, UNKNOWN);
    for _ in 0..20 {
        let _latch = Latch::hold(&stream);
        stream.fork()?.close()?;
    }
    let errors = rig.take_drop_errors();
    assert!(errors.len() == 1 && errors[0].contains(DESTROY_STREAM), "{errors:?}");
    rig.allow_leaks();
    Ok(())
}
