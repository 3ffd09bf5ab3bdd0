use std::sync::mpsc;
use std::thread;

use cuda_core::MIB;
use cuda_test_utils::Latch;
use fastrand::Rng;
use ferrule_hook::SleepContents;

use crate::program::{CAP, LEGACY, PER_THREAD, Raw, live, open};
use crate::support::run;

#[test]
fn each_kind_of_stream_reuses_its_block_at_once() {
    run(&[], || {
        let created = open(0).new_stream().unwrap();
        for stream in [LEGACY, PER_THREAD, Raw::from(&created)] {
            let first = stream.alloc(8 * MIB);
            assert_eq!(live(), 8 * MIB);
            stream.fill(first, 1);
            stream.free(first);
            assert_eq!(stream.alloc(8 * MIB), first);
            stream.fill(first, 2);
            stream.assert_holds(first, 2);
            stream.free(first);
        }
        assert_eq!(live(), 0);
    });
}

#[test]
fn another_stream_gets_a_block_only_after_its_last_use() {
    run(CAP, || {
        let device = open(0);
        let (busy, other) = (device.new_stream().unwrap(), device.new_stream().unwrap());
        let block = Raw::from(&busy).alloc(48 * MIB);
        let latch = Latch::hold(&busy);
        Raw::from(&busy).fill(block, 1);
        Raw::from(&busy).free(block);
        let reused = latch.assert_blocks(|| Raw::from(&other).alloc(48 * MIB));
        Raw::from(&other).fill(reused, 2);
        Raw::from(&other).assert_holds(reused, 2);
    });
}

#[test]
fn a_free_on_another_stream_holds_up_only_those_who_need_the_memory() {
    run(CAP, || {
        let device = open(0);
        let (own, busy) = (device.new_stream().unwrap(), device.new_stream().unwrap());
        let (own, block) = (Raw::from(&own), Raw::from(&own).alloc(40 * MIB));
        let small = own.alloc(MIB);
        own.fill(small, 0);
        own.synchronize();
        let latch = Latch::hold(&busy);
        Raw::from(&busy).fill(block, 1);
        Raw::from(&busy).free(block);

        own.fill(own.alloc(8 * MIB), 2);
        own.synchronize();
        own.try_alloc(65 * MIB).unwrap_err();
        let reused = latch.assert_blocks(|| own.alloc(40 * MIB));
        own.fill(reused, 3);
        own.assert_holds(reused, 3);
    });
}

#[test]
fn streams_and_threads_may_end_with_work_queued() {
    run(CAP, || {
        let device = open(0);
        let request = |stream: Raw, value| {
            let block = stream.alloc(20 * MIB);
            stream.fill(block, value);
            stream.free(block);
        };
        for value in 0..100 {
            request(Raw::from(&device.new_stream().unwrap()), value);
            thread::spawn(move || (open(0), request(PER_THREAD, value))).join().unwrap();
        }
        device.synchronize().unwrap();
        ferrule_hook::trim().unwrap();
        assert_eq!(ferrule_hook::stats(0).unwrap().reserved, 0);
    });
}

#[test]
fn threads_that_free_each_others_blocks_keep_their_data() {
    run(&[("FERRULE_CAP", "512MiB")], || {
        let (senders, receivers): (Vec<_>, Vec<_>) = (0..4).map(|_| mpsc::channel()).unzip();
        thread::scope(|scope| {
            for (seed, inbox) in receivers.into_iter().enumerate() {
                let neighbour = senders[(seed + 1) % 4].clone();
                scope.spawn(move || {
                    let (created, mut rng) =
                        (open(0).new_stream().unwrap(), Rng::with_seed(seed as u64));
                    for _ in 0..150 {
                        let stream = if rng.bool() { PER_THREAD } else { Raw::from(&created) };
                        let (scratch, kept) =
                            (stream.alloc(rng.usize(256..4 * MIB)), stream.alloc(MIB));
                        let value = rng.u32(..);
                        stream.fill(scratch, value);
                        stream.copy(scratch, kept);
                        stream.free(scratch);
                        stream.synchronize();
                        neighbour.send((kept, value)).unwrap();

                        let (theirs, value) = inbox.recv().unwrap();
                        stream.assert_holds(theirs, value);
                        stream.fill(theirs, 0);
                        stream.free(theirs);
                    }
                });
            }
            drop(senders);
        });
        open(0).synchronize().unwrap();
        ferrule_hook::trim().unwrap();
        assert_eq!(live(), 0);
    });
}

#[test]
fn sleep_waits_for_the_programs_work_and_allows_frees() {
    run(&[], || {
        let created = open(0).new_stream().unwrap();
        let stream = Raw::from(&created);
        let (kept, dropped) = (stream.alloc(8 * MIB), stream.alloc(8 * MIB));
        let latch = Latch::hold(&created);
        stream.fill(kept, 7);
        latch.assert_blocks(|| ferrule_hook::sleep(SleepContents::Save)).unwrap();
        assert_eq!(ferrule_hook::stats(0).unwrap().reserved, 0);
        stream.free(dropped);
        ferrule_hook::wake().unwrap();
        stream.assert_holds(kept, 7);
        assert_eq!(live(), 8 * MIB);
    });
}
