//! A large request, served or refused, costs the others nothing.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use cuda_core::{Arena, GIB, MIB, MemoryResource, OutOfMemoryCause, PlainDevice, Result};
use cuda_sys::{CUresult, Interceptor, Symbol};
use cuda_test_utils::{Latch, Rig, rig};
use rstest::rstest;

use crate::support::{intercepted, mappings, simulated_device_of, streams, uncapped, written};

/// Only a test that fails waits this long.
const STALLED: Duration = Duration::from_secs(10);

#[rstest]
#[case::most_of_a_large_device(80 * GIB, 20 * GIB, 72 * GIB)]
#[case::a_little_more_than_is_free(8 * GIB, 2 * GIB, 6 * GIB + 2 * MIB)]
#[case::on_a_nearly_full_device(8 * GIB, 7 * GIB + 512 * MIB, GIB)]
fn a_request_that_the_device_lacks_room_for_fails_without_mapping(
    #[case] device_size: usize,
    #[case] elsewhere: usize,
    #[case] request: usize,
) -> Result<()> {
    let rig = simulated_device_of(device_size);
    let ([stream], arena) = (streams(&rig.device()), uncapped(&rig.device())?);
    let _elsewhere = PlainDevice::new().alloc::<u8>(&stream, elsewhere)?;

    let error = arena.alloc::<u8>(&stream, request).unwrap_err();

    assert_eq!(error.out_of_memory().unwrap().cause, OutOfMemoryCause::DeviceFull, "{error}");
    assert_eq!((mappings(&rig), arena.stats()), (0, Default::default()));
    Ok(())
}

#[test]
fn a_request_that_idle_memory_could_not_make_room_for_unmaps_none_of_it() -> Result<()> {
    let rig = simulated_device_of(8 * GIB);
    let ([earlier, asking], arena) = (streams(&rig.device()), uncapped(&rig.device())?);
    let _elsewhere = PlainDevice::new().alloc::<u8>(&earlier, 4 * GIB)?;
    drop(written(&arena, &earlier, GIB)?);
    earlier.synchronize()?;
    let before = mappings(&rig);

    let error = arena.alloc::<u8>(&asking, 6 * GIB).unwrap_err();

    assert_eq!(error.out_of_memory().unwrap().cause, OutOfMemoryCause::DeviceFull, "{error}");
    assert_eq!((mappings(&rig), arena.stats().reserved), (before, GIB));
    Ok(())
}

#[rstest]
fn a_request_that_live_buffers_rule_out_waits_for_no_stream(rig: Rig) -> Result<()> {
    let [held, asking] = streams(&rig.device());
    let arena = Arena::builder(&rig.device()).cap(16 * MIB).build()?;
    let _live = written(&arena, &asking, 8 * MIB)?;
    let _latch = Latch::hold(&held);
    drop(written(&arena, &held, 4 * MIB)?);
    let before = mappings(&rig);

    let error = arena.alloc::<u8>(&asking, 10 * MIB).unwrap_err();

    assert_eq!(error.out_of_memory().unwrap().cause, OutOfMemoryCause::CapReached, "{error}");
    assert_eq!(mappings(&rig), before);
    Ok(())
}

/// Holds the next call of one driver function until another thread has done its work.
#[derive(Default)]
struct Pause(Mutex<Option<Armed>>);

struct Armed {
    call: &'static str,
    reached: Sender<()>,
    resume: Receiver<()>,
}

impl Pause {
    /// Runs `meanwhile` while `paused` is inside `call`, and asserts that it did not wait for that.
    fn assert_no_stall<R: Send>(
        &self,
        call: &'static str,
        paused: impl FnOnce() -> Result<R> + Send,
        meanwhile: impl FnOnce() -> Result<()> + Send,
    ) -> Result<R> {
        let ((reached, inside), (holding, resume)) = (mpsc::channel(), mpsc::channel());
        *self.0.lock().unwrap() = Some(Armed { call, reached, resume });
        thread::scope(|scope| {
            let paused = scope.spawn(|| (paused(), self.0.lock().unwrap().take()).0);
            assert!(inside.recv().is_ok(), "{call} was never called");
            let (tell, ended) = mpsc::channel();
            scope.spawn(move || tell.send(meanwhile()));
            let outcome = ended.recv_timeout(STALLED);
            drop(holding);
            assert!(!matches!(outcome, Err(RecvTimeoutError::Timeout)), "stalled behind {call}");
            outcome.unwrap().and(paused.join().unwrap())
        })
    }
}

// SAFETY: it makes each call once, and returns its result unchanged.
unsafe impl Interceptor for Pause {
    fn call(&self, symbol: &'static Symbol, next: &mut dyn FnMut() -> CUresult) -> CUresult {
        let due = self.0.lock().unwrap().take_if(|armed| armed.call == symbol.base_name());
        if let Some(Armed { reached, resume, .. }) = due {
            _ = reached.send(());
            _ = resume.recv();
        }
        next()
    }
}

#[rstest]
fn a_large_miss_inside_a_driver_call_stalls_no_small_one(
    rig: Rig,
    #[values("cuMemAddressReserve", "cuMemGetInfo", "cuMemCreate", "cuMemMap", "cuMemSetAccess")]
    call: &'static str,
) -> Result<()> {
    let pause = Arc::<Pause>::default();
    // SAFETY: a pause passes each call on unchanged.
    let device = unsafe { intercepted(&rig, pause.clone())? };
    let ([large, small], arena) = (streams(&device), uncapped(&device)?);

    let small_misses = || {
        let _both = (written(&arena, &small, 256)?, written(&arena, &small, 4 * MIB)?);
        assert!(arena.stats().live >= 4 * MIB + 256);
        Ok(())
    };
    let _large =
        pause.assert_no_stall(call, || written(&arena, &large, 256 * MIB), small_misses)?;

    assert_eq!(arena.stats().live, 256 * MIB);
    Ok(())
}

#[rstest]
fn a_large_miss_that_moves_memory_at_the_cap_stalls_no_small_one(
    rig: Rig,
    #[values("cuStreamQuery", "cuMemUnmap", "cuMemMap")] call: &'static str,
) -> Result<()> {
    let pause = Arc::<Pause>::default();
    // SAFETY: a pause passes each call on unchanged.
    let device = unsafe { intercepted(&rig, pause.clone())? };
    let arena = Arena::builder(&device).cap(18 * MIB).build()?;
    let [earlier, large, small] = streams(&device);
    let _room_for_small_blocks = written(&arena, &earlier, 256)?;
    let [first, _second, third, _fourth] = [4; 4].map(|size| written(&arena, &earlier, size * MIB));
    drop((first?, third?));

    let small_miss = || written(&arena, &small, 256).map(drop);
    let _large = pause.assert_no_stall(call, || written(&arena, &large, 8 * MIB), small_miss)?;

    assert_eq!(arena.stats().peak_reserved, 18 * MIB);
    Ok(())
}
