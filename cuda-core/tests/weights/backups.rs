//! Sleeping to ordinary host memory, and to a kept backup.

use cuda_core::{
    Arena, ErrorKind, Frozen, HostBackup, KIB, MIB, MemoryResource, Result, SleepContents, Stream,
};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Rig, fail_each_call, stream};
use rstest::rstest;

use crate::sleepers::{Kind, Sleeper};
use crate::{assert_says, pattern};

#[rstest]
fn contents_come_back_at_sizes_around_a_chunk_and_a_piece(
    stream: Fixture<Stream>,
    #[values(Kind::Arena, Kind::Virtual, Kind::Pages)] kind: Kind,
    #[values(1, 2 * MIB - 1, 2 * MIB, 2 * MIB + 1, 64 * MIB + 1)] len: usize,
) -> Result<()> {
    let backup = HostBackup::new(stream.device(), 128 * MIB);
    let mut sleeper = Sleeper::new(kind, &stream, len, 1)?;
    for backup in [None, Some(&backup)] {
        sleeper.sleep(backup)?;
        assert!(sleeper.is_asleep());
        sleeper.wake()?;
    }
    sleeper.assert_holds(&stream, 1);
    Ok(())
}

#[rstest]
fn one_backup_serves_several_and_pins_nothing_the_second_time(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (backup, calls) = (HostBackup::new(stream.device(), 64 * MIB), stream.rig().calls());
    for seed in [10, 20] {
        let kinds = [Kind::Arena, Kind::Virtual, Kind::Pages].into_iter().zip(seed..);
        let sleepers = kinds.map(|(kind, seed)| Sleeper::new(kind, &stream, 3 * MIB, seed));
        let mut sleepers = sleepers.collect::<Result<Vec<_>>>()?;
        calls.clear();
        sleepers.iter_mut().try_for_each(|sleeper| sleeper.sleep(Some(&backup)))?;
        assert_eq!(calls.count_of("cuMemHostRegister") > 0, seed == 10);
        assert_eq!(backup.usage()?.live / MIB, 9);
        sleepers.iter_mut().try_for_each(Sleeper::wake)?;
        assert_eq!(backup.usage()?.live, 0);
        sleepers.iter().zip(seed..).for_each(|(it, seed)| it.assert_holds(&stream, seed));
    }
    let cached = backup.usage()?.cached;
    assert_eq!((backup.trim()?, backup.usage()?.cached), (cached, 0));
    Ok(())
}

#[rstest]
fn a_backup_that_is_too_small_is_refused_and_a_closed_one_keeps_its_contents(
    stream: Fixture<Stream>,
    #[values(Kind::Arena, Kind::Virtual, Kind::Pages)] kind: Kind,
) -> Result<()> {
    let [small, large] = [2, 8].map(|cap| HostBackup::new(stream.device(), cap * MIB));
    let mut sleeper = Sleeper::new(kind, &stream, 3 * MIB, 1)?;
    let error = sleeper.sleep(Some(&small)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_says(error, &["host backup"]);
    assert_eq!((sleeper.is_asleep(), small.usage()?.live), (false, 0));
    sleeper.sleep(Some(&large))?;
    large.trim()?;
    large.close()?;
    sleeper.wake()?;
    sleeper.assert_holds(&stream, 1);
    Ok(())
}

#[rstest]
fn only_live_bytes_are_saved(stream: Fixture<Stream>) -> Result<()> {
    let (arena, backup) =
        (Arena::builder(stream.device()).build()?, HostBackup::new(stream.device(), 64 * MIB));
    let buffers = (0..8).map(|seed| stream.upload_in(&arena, &pattern(seed, 3 * MIB)));
    let buffers = buffers.collect::<Result<Vec<_>>>()?;
    let kept = Vec::from_iter(buffers.into_iter().enumerate().step_by(4));
    arena.sleep_to(&backup)?;
    assert_eq!(backup.usage()?.live, 6 * MIB);
    arena.wake()?;
    for (seed, buffer) in kept {
        assert!(stream.download(&buffer)? == pattern(seed, 3 * MIB));
    }
    Ok(())
}

#[rstest]
fn frozen_buffers_are_copied_once_and_forgotten_when_dropped(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (arena, backup) =
        (Arena::builder(stream.device()).build()?, HostBackup::new(stream.device(), 16 * MIB));
    let calls = stream.rig().calls();
    let copies_of_a_sleep = || {
        calls.clear();
        arena.sleep_to(&backup).unwrap();
        let copies = calls.names().iter().filter(|name| name.starts_with("cuMemcpy")).count();
        arena.wake().map(|()| copies).unwrap()
    };
    // The second has the address of the first, and must not wake with its contents.
    for seed in [1, 2] {
        let frozen = stream.upload_in(&arena, &pattern(seed, 4 * MIB))?.freeze()?;
        assert_eq!([copies_of_a_sleep(), copies_of_a_sleep()], [1, 0]);
        assert_eq!(backup.usage()?.live, 4 * MIB);
        assert!(stream.download(&frozen)? == pattern(seed, 4 * MIB));
    }
    assert_eq!(backup.usage()?.live, 0);
    Ok(())
}

#[rstest]
fn frozen_and_changing_neighbours_wake_right_round_after_round(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (device, mut random) = (stream.device(), fastrand::Rng::with_seed(18));
    let (arena, backups) =
        (Arena::builder(device).build()?, [(); 2].map(|()| HostBackup::new(device, 128 * MIB)));
    let (mut frozen, mut changing) = (Vec::<(Frozen<u8>, _)>::new(), Vec::new());
    for round in 0..30 {
        let len = 1 << random.u32(..21);
        let (len, seed) = (random.usize(len..2 * len), 100 * round);
        let (front, back) = arena.alloc::<u8>(&stream, len + KIB)?.split_at(len)?;
        let mut parts = [front, back];
        random.shuffle(&mut parts);
        let [mut to_freeze, to_change] = parts;
        stream.upload_into(&pattern(seed, to_freeze.len()), &mut to_freeze)?;
        frozen.push((to_freeze.freeze()?, seed));
        changing.push(to_change);
        if frozen.len() > 4 {
            frozen.swap_remove(random.usize(..4));
            changing.swap_remove(random.usize(..4));
        }
        for (buffer, seed) in changing.iter_mut().zip(seed + 1..) {
            stream.upload_into(&pattern(seed, buffer.len()), buffer)?;
        }
        match backups.get(random.usize(..3)) {
            Some(backup) => arena.sleep_to(backup)?,
            None => arena.sleep(SleepContents::Save)?,
        }
        arena.wake()?;
        let changed = changing.iter().map(|buffer| buffer.view()).zip(seed + 1..);
        for (view, seed) in frozen.iter().map(|(it, seed)| (it.view(), *seed)).chain(changed) {
            assert!(stream.download(view)? == pattern(seed, view.len()), "round {round}");
        }
    }
    Ok(())
}

#[test]
fn a_backup_serves_another_device_but_not_another_driver() -> Result<()> {
    let foreign = cuda_test_utils::TestDriver::simulated(Machine::new())?.open(0)?;
    let rig = Rig::simulated(Machine::builder().devices(2).build());
    let stream = rig.open(1)?.new_stream()?;
    let mut sleeper = Sleeper::new(Kind::Arena, &stream, MIB, 1)?;
    let error = sleeper.sleep(Some(&HostBackup::new(&foreign, 8 * MIB))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    sleeper.sleep(Some(&HostBackup::new(&rig.device(), 8 * MIB)))?;
    sleeper.wake()?;
    sleeper.assert_holds(&stream, 1);
    Ok(())
}

#[rstest]
fn no_failed_call_of_a_sleep_or_a_wake_loses_anything(
    #[values(Kind::Arena, Kind::Virtual, Kind::Pages)] kind: Kind,
    #[values(false, true)] is_kept: bool,
    #[values("sleep", "wake")] failing: &str,
) {
    let calls = fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let backup = is_kept.then(|| HostBackup::new(stream.device(), 16 * MIB));
        let mut sleeper = Sleeper::new(kind, &stream, 2 * MIB + 1, 1).unwrap();
        if failing == "sleep" {
            let outcome = sweep.attempt(|| sleeper.sleep(backup.as_ref()));
            assert_eq!(sleeper.is_asleep(), outcome.is_ok());
        } else {
            sleeper.sleep(backup.as_ref()).unwrap();
            let outcome = sweep.attempt(|| sleeper.wake());
            assert_eq!(sleeper.is_asleep(), outcome.is_err());
        }
        sleeper.wake().unwrap();
        sleeper.assert_holds(&stream, 1);
        assert!(backup.is_none_or(|backup| backup.usage().unwrap().live == 0));
    });
    assert!(calls > 5);
}

#[test]
fn a_copy_that_failed_is_not_taken_for_a_frozen_buffers_backup() {
    fail_each_call(|sweep| {
        let stream = sweep.rig().device().new_stream().unwrap();
        let arena = Arena::builder(stream.device()).build().unwrap();
        let backup = HostBackup::new(stream.device(), 8 * MIB);
        let frozen = stream.upload_in(&arena, &pattern(1, KIB)).unwrap().freeze().unwrap();
        sweep.attempt(|| arena.sleep_to(&backup)).or_else(|_| arena.sleep_to(&backup)).unwrap();
        arena.wake().unwrap();
        assert_eq!(stream.download(&frozen).unwrap(), pattern(1, KIB));
    });
}
