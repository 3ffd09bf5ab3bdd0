//! Weights under an arena's cap.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use cuda_core::safetensors::{Loader, Weights};
use cuda_core::{
    Arena, Device, ErrorKind, Flag, MIB, MemoryResource, OutOfMemoryCause, Result, SleepContents,
    Stream,
};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Latch, Rig, stream};
use rstest::{fixture, rstest};
use safetensors::Dtype;
use tempfile::TempDir;

use crate::{Described, assert_says, contents, save};

const CAP: usize = 16 * MIB;
/// What the tensor takes, in whole granules.
const WEIGHTS: usize = 4 * MIB;
const TENSOR: Described<'_> = ("a", Dtype::U8, &[3 * MIB]);

struct Model {
    path: PathBuf,
    _folder: TempDir,
}

impl Model {
    fn load(&self, device: &Device, arena: &Arena) -> Result<Weights> {
        Weights::builder(device).cap_of(arena).load(&self.path)
    }
}

#[fixture]
fn model() -> Model {
    let folder = tempfile::tempdir().unwrap();
    Model { path: save(&folder, "model", &[TENSOR]), _folder: folder }
}

#[track_caller]
fn assert_over_cap<T>(outcome: Result<T>) {
    let error = outcome.map(drop).unwrap_err();
    assert_eq!(error.out_of_memory().unwrap().cause, OutOfMemoryCause::CapReached, "{error}");
}

#[test]
fn the_devices_cap_covers_weights_whenever_it_is_set() -> Result<()> {
    let stream = stream();
    let arena = stream.device().arena()?;
    let weights = Weights::builder(stream.device()).load(&model().path)?;
    let error = arena.set_cap(2 * MIB).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InUse);
    assert_says(error, &["weights"]);

    arena.set_cap(CAP)?;
    assert_over_cap(stream.alloc::<u8>(CAP - WEIGHTS + 1));
    drop(stream.alloc::<u8>(CAP - WEIGHTS)?);
    let tensor = weights.tensors()["a"].clone();
    drop(weights);
    assert_over_cap(stream.alloc::<u8>(CAP));
    drop(tensor);
    stream.alloc::<u8>(CAP).map(drop)
}

#[rstest]
fn a_sleep_lends_their_share_and_a_wake_needs_it_back(
    stream: Fixture<Stream>,
    model: Model,
    #[values(SleepContents::Discard, SleepContents::Save)] kept: SleepContents,
) -> Result<()> {
    let arena = Arena::builder(stream.device()).cap(CAP).build()?;
    let mut weights = model.load(stream.device(), &arena)?;
    weights.sleep(kept)?;
    let all = arena.alloc::<u8>(&stream, CAP)?;
    assert_over_cap(weights.wake());
    assert_over_cap(weights.wake_from(&model.path));
    assert_over_cap(model.load(stream.device(), &arena));
    assert!(weights.is_asleep());

    drop(all);
    weights.wake()?;
    assert_eq!(arena.stats().reserved, CAP - WEIGHTS);
    assert!(stream.download(weights.tensors()["a"].bytes())? == contents(&TENSOR));
    assert_over_cap(arena.alloc::<u8>(&stream, CAP - WEIGHTS + 1));
    Ok(())
}

#[rstest]
fn a_load_waits_for_freed_memory_for_the_arenas_max_wait(
    stream: Fixture<Stream>,
    model: Model,
    #[values(Duration::ZERO, Duration::MAX)] max_wait: Duration,
) -> Result<()> {
    let arena = Arena::builder(stream.device()).cap(CAP).max_wait(max_wait).build()?;
    // The first load pins memory, which may wait for the device.
    drop(model.load(stream.device(), &arena)?);
    let mut all = stream.zeros_in::<u8>(&arena, CAP)?;
    let latch = Latch::hold(&stream);
    stream.fill(&mut all, 1)?;
    drop(all);
    if max_wait.is_zero() {
        assert_over_cap(model.load(stream.device(), &arena));
        latch.release();
    } else {
        latch.assert_blocks(|| model.load(stream.device(), &arena))?;
    }
    arena.alloc::<u8>(&stream, CAP).map(drop)
}

#[rstest]
fn a_failed_wake_gives_their_share_back(stream: Fixture<Stream>, model: Model) -> Result<()> {
    let arena = Arena::builder(stream.device()).cap(CAP).build()?;
    let mut weights = model.load(stream.device(), &arena)?;
    weights.sleep(SleepContents::Discard)?;
    drop(model);
    assert_eq!(weights.wake().unwrap_err().kind(), ErrorKind::Io);
    arena.alloc::<u8>(&stream, CAP).map(drop)
}

#[rstest]
fn they_wake_beside_busy_threads_that_fill_the_cap(
    stream: Fixture<Stream>,
    model: Model,
) -> Result<()> {
    let arena = Arena::builder(stream.device()).cap(CAP).build()?;
    let mut weights = model.load(stream.device(), &arena)?;
    let is_over = AtomicBool::new(false);
    let work = |stream: Stream| -> Result<()> {
        while !is_over.load(Relaxed) {
            let mut buffer = arena.alloc::<u8>(&stream, 2 * MIB)?;
            stream.fill(buffer.slice_mut(..1)?, 1)?;
            stream.synchronize()?;
            thread::yield_now();
        }
        Ok(())
    };
    let streams = (0..4).map(|_| stream.fork()).collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let workers = Vec::from_iter(streams.into_iter().map(|it| scope.spawn(|| work(it))));
        let outcome = (0..8).try_for_each(|_| {
            weights.sleep(SleepContents::Discard)?;
            drop(arena.alloc::<u8>(&stream, 8 * MIB)?);
            weights.wake()?;
            assert!(arena.stats().reserved <= CAP - WEIGHTS);
            Ok(())
        });
        is_over.store(true, Relaxed);
        workers.into_iter().try_for_each(|worker| worker.join().unwrap()).and(outcome)
    })
}

#[rstest]
fn another_devices_arena_is_refused(model: Model) -> Result<()> {
    let rig = Rig::simulated(Machine::builder().devices(2).build());
    let other = Device::open_with(rig.device().driver(), 1)?;
    assert_says(model.load(&rig.device(), other.arena()?).unwrap_err(), &["another device"]);
    Ok(())
}

#[rstest]
fn loads_that_need_a_held_stream_name_the_flag(model: Model) -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let (device, stream) = (&rig.device(), rig.device().new_stream()?);
    let (arena, flag) = (Arena::builder(device).cap(CAP).build()?, Flag::new(device)?);
    stream.wait_until(&flag, 1)?;
    stream.fill(arena.alloc::<u8>(&stream, CAP)?.slice_mut(..4)?, 7)?;
    assert_says(model.load(device, &arena).unwrap_err(), &["held by a flag"]);

    // This fills the stream's share of the staging chunks.
    let _pending = stream.upload(&vec![0u8; 32 * MIB])?;
    assert_says(Loader::new(&stream).load(&model.path).unwrap_err(), &["held by a flag"]);

    flag.store(1);
    model.load(device, &arena).map(drop)
}
