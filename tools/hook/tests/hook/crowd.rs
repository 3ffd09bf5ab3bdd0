//! Sixteen threads at a full cap.

use std::fs::File;
use std::os::unix::process::parent_id;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use cuda_core::{Device, HandleTypes, MIB, MemoryResource, Pool};
use cuda_test_utils::require;
use fastrand::Rng;
use ferrule_hook::SleepContents;

use crate::program::*;
use crate::support::{is_simulated, run};

const THREADS: usize = 16;
/// Of [`CAP`], for each.
const SHARE: usize = 4 * MIB;
const ROUNDS: usize = 24;

/// Each thread does its rounds, and goes on until `meanwhile` has returned too.
fn crowd(round: impl Fn(&Device, Raw, &mut Rng) + Sync, meanwhile: impl FnOnce()) {
    struct Running<'a>(&'a AtomicUsize);
    impl Drop for Running<'_> {
        fn drop(&mut self) {
            self.0.fetch_sub(1, Relaxed);
        }
    }
    let running = AtomicUsize::new(1);
    let work = |seed: usize| {
        let (device, mut rng) = (open(0), Rng::with_seed(seed as u64));
        let stream = device.new_stream().unwrap();
        for _ in (0..).take_while(|&done| done < ROUNDS || running.load(Relaxed) > 0) {
            round(&device, Raw::from(&stream), &mut rng);
        }
    };
    thread::scope(|scope| {
        for seed in 0..THREADS {
            // Another thread's capture would otherwise forbid its waits.
            scope.spawn(move || driver().with_relaxed_capture(|| work(seed)).unwrap());
        }
        let _running = Running(&running);
        meanwhile();
    });
}

fn use_a_share(stream: Raw, value: u32, fill: impl FnOnce(u64)) {
    let block = malloc(SHARE);
    fill(block);
    stream.assert_holds(block, value);
    assert_eq!(cu!(cuMemFree_v2(block)), SUCCESS);
}

#[test]
fn a_thread_can_have_again_what_it_has_freed() {
    run(CAP, || {
        let round = |_: &Device, stream: Raw, rng: &mut Rng| {
            let value = rng.u32(..);
            use_a_share(stream, value, |block| stream.fill(block, value));
        };
        crowd(round, || ());
        assert_eq!(reserved(), 0);
    });
}

#[test]
fn captures_that_always_overlap_keep_neither_freed_memory_nor_a_sleep_waiting() {
    run(CAP, || {
        let round = |_: &Device, stream: Raw, rng: &mut Rng| {
            let (value, pause) = (rng.u32(..), Duration::from_micros(rng.u64(..4000)));
            use_a_share(stream, value, |block| {
                let slowly = || {
                    thread::sleep(pause);
                    stream.fill(block, value);
                };
                stream.capture(slowly)(stream);
            });
        };
        let sleep = || {
            for _ in 0..8 {
                thread::sleep(Duration::from_millis(10));
                ferrule_hook::sleep(SleepContents::Save).unwrap();
            }
        };
        crowd(round, sleep);
    });
}

#[test]
fn pools_come_and_go_while_others_measure_and_trim_them() {
    run(&[("FERRULE_CAP", "1GiB")], || {
        let round = |device: &Device, _: Raw, rng: &mut Rng| {
            if rng.bool() {
                device.context().memory_info().unwrap();
                ferrule_hook::trim().unwrap();
                return;
            }
            let builder = Pool::builder(device).cap(32 * MIB);
            let pool = builder.exportable(HandleTypes::FILE_DESCRIPTOR).build().unwrap();
            drop(pool.alloc::<u8>(&device.new_stream().unwrap(), MIB).unwrap());
            pool.close().unwrap();
        };
        crowd(round, || ());
        assert_eq!(reserved(), 0);
    });
}

#[test]
fn on_a_full_device_threads_take_turns_with_each_other_and_wait_together_for_a_wake() {
    require!(is_simulated(), "needs the simulator");
    run(&[("SIMULATED_GPU", ".")], || {
        let round = |_: &Device, stream: Raw, rng: &mut Rng| {
            let value = rng.u32(..);
            match stream.try_alloc(rng.usize(16 * MIB..64 * MIB)) {
                Ok(block) => {
                    stream.fill(block, value);
                    stream.assert_holds(block, value);
                    stream.free(block);
                }
                Err(code) => assert_eq!(code, OUT_OF_MEMORY),
            }
        };
        open(0);
        let kept = malloc(SHARE);
        LEGACY.fill(kept, 7);
        ferrule_hook::sleep(SleepContents::Save).unwrap();
        // The simulator takes it for what that process holds.
        let neighbour = File::create(parent_id().to_string()).unwrap();
        neighbour.set_len(256 * MIB as u64).unwrap();
        let make_room = || {
            thread::sleep(Duration::from_millis(200));
            let has_waited = is_asleep();
            neighbour.set_len(0).unwrap();
            assert!(has_waited);
        };
        crowd(round, make_room);
        LEGACY.assert_holds(kept, 7);
    });
}
