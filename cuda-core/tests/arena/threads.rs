//! Threads that allocate all the time, with memory to spare.

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use cuda_core::{Buffer, KIB, MemoryResource, Stream};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Rig, require};

use crate::{streams, uncapped};

#[test]
fn once_warm_no_thread_gets_a_block_that_another_has_had() {
    require!(thread::available_parallelism().is_ok_and(|cores| cores.get() > 1), "two cores");
    let rig = Rig::simulated(Machine::new());
    let (streams, arena) = (streams::<8>(&rig.device()), uncapped(&rig.device()));
    let work = |seed, stream: &Stream| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut held = [const { None::<Buffer<u8>> }; 8];
        let replace = |_| {
            let buffer = arena.alloc(stream, (32 * KIB) << random.u32(..11)).unwrap();
            held[random.usize(..8)].insert(buffer).address().as_raw()
        };
        HashSet::<u64>::from_iter((0..4000).map(replace))
    };
    let shares_blocks = || {
        let addresses = thread::scope(|scope| {
            let spawn = |(seed, stream)| scope.spawn(move || work(seed, stream));
            let threads = Vec::from_iter((0..).zip(&streams).map(spawn));
            Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
        });
        HashSet::<&u64>::from_iter(&addresses).len() < addresses.len()
    };

    let start = Instant::now();
    while shares_blocks() {
        assert!(start.elapsed() < Duration::from_secs(60), "blocks still move in {arena:?}");
    }

    let stats = arena.stats();
    assert!(stats.peak_live <= stats.peak_reserved, "{stats:?}");
    assert_eq!(arena.trim().unwrap(), stats.reserved);
}
