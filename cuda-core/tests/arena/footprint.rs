//! Memory and address space, and giving them back.

use cuda_core::{Device, GIB, KIB, MIB, MemoryResource};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Rig, device, isolated, rig};
use rstest::rstest;

use crate::{assert_tag, chunks_held, streams, tagged, uncapped};

#[test]
fn the_first_kibibyte_costs_one_granule_and_little_address_space() {
    isolated(|| {
        let rig = rig();
        let [stream] = streams(&rig.device());
        let before = rig.address_space();

        let _buffer = stream.alloc::<u8>(KIB).unwrap();

        let added = rig.address_space().saturating_sub(before);
        assert!(added <= GIB / 4, "{added} bytes of address space");
        assert_eq!(rig.device().arena().unwrap().stats().reserved, 2 * MIB);
    });
}

#[rstest]
fn address_space_stays_in_proportion_to_use(device: Fixture<Device>) {
    let ([stream], arena) = (streams(&device), uncapped(&device));
    let mut buffers = Vec::new();
    for _ in 0..60 {
        buffers.push(arena.alloc::<u8>(&stream, 17 * MIB + 1).unwrap());
        let now = arena.stats();
        assert!(now.address_space <= 3 * now.live, "{now:?}");
        assert!(now.reserved <= now.live + now.live / 20 + 2 * MIB, "{now:?}");
    }
}

#[rstest]
fn trim_returns_idle_memory_and_addresses_and_says_how_much(device: Fixture<Device>) {
    let ([stream], arena) = (streams(&device), uncapped(&device));
    let kept = tagged(&arena, &stream, 4 * MIB, 7);
    drop([KIB, 100 * MIB].map(|bytes| tagged(&arena, &stream, bytes, 1)));
    stream.synchronize().unwrap();

    assert_eq!(arena.trim().unwrap(), 102 * MIB);
    let now = arena.stats();
    assert_eq!((now.reserved, now.address_space), (4 * MIB, 32 * MIB));
    assert_tag(&stream, &kept, 7);

    drop(kept);
    assert_eq!([arena.trim().unwrap(), arena.trim().unwrap()], [4 * MIB, 0]);
    assert_eq!((chunks_held(device.rig()), arena.stats().address_space), (0, 0));
    assert_tag(&stream, &tagged(&arena, &stream, 50 * MIB, 8), 8);
}

#[rstest]
fn a_hole_that_trim_left_is_backed_again_before_it_is_used(device: Fixture<Device>) {
    let ([stream], arena) = (streams(&device), uncapped(&device));
    let [low, middle, high] = [1, 2, 3].map(|tag| tagged(&arena, &stream, 7 * MIB, tag));
    let address = low.address();
    drop(middle);
    stream.synchronize().unwrap();
    assert_eq!(arena.trim().unwrap(), 6 * MIB);
    drop(low);

    let across = arena.alloc::<u8>(&stream, 14 * MIB).unwrap();

    assert_eq!(across.address(), address);
    assert_eq!(stream.download(&across).unwrap().len(), 14 * MIB);
    assert_tag(&stream, &high, 3);
}

#[rstest]
fn streams_that_work_one_after_another_share_one_reserve(device: Fixture<Device>) {
    let (streams, arena) = (streams::<6>(&device), uncapped(&device));
    for stream in &streams {
        drop(tagged(&arena, stream, GIB, 1));
        stream.synchronize().unwrap();
    }
    let now = arena.stats();
    assert_eq!(now.peak_live, GIB);
    assert!(now.peak_reserved <= GIB + GIB / 10, "{now:?}");
}

#[rstest]
fn streams_that_take_turns_soon_stop_calling_the_driver(device: Fixture<Device>) {
    let (streams, arena) = (streams::<3>(&device), uncapped(&device));
    let round = || streams.iter().for_each(|s| drop(arena.alloc::<u8>(s, 256 * MIB).unwrap()));
    (0..2).for_each(|_| round());
    let calls = device.rig().calls().count();

    round();

    assert_eq!(device.rig().calls().count(), calls);
}

/// Each batch leaves a score behind, among activations that go at the end.
#[rstest]
fn tiny_survivors_pin_one_granule_however_many_streams_leave_them(
    device: Fixture<Device>,
    #[values(1, 8)] count: usize,
) {
    let (streams, arena) = (streams::<8>(&device), uncapped(&device));
    let (mut scores, mut activations) = (Vec::new(), Vec::new());
    for stream in streams[..count].iter().cycle().take(100) {
        activations.extend((0..4).map(|_| arena.alloc::<u8>(stream, 512 * KIB).unwrap()));
        scores.push(arena.alloc::<f32>(stream, 1).unwrap());
    }

    drop(activations);
    arena.trim().unwrap();

    assert_eq!(arena.stats().reserved, 2 * MIB);
}

/// Each step makes a larger temporary, and a small buffer that outlives it.
#[rstest]
fn a_growing_temporary_among_survivors_reserves_little_more_than_its_peak(
    #[values((2 * MIB, 7 * MIB), (5 * MIB / 4, 3 * MIB))] sizes: (usize, usize),
    #[values(false, true)] replaces_the_last: bool,
) {
    let (survivor, step) = sizes;
    let rig = Rig::simulated(Machine::new());
    let ([stream], arena) = (streams(&rig.device()), uncapped(&rig.device()));
    let run = || {
        let calls = rig.calls().count();
        let mut survivors = Vec::new();
        let mut _last = None;
        for count in 1..=1600 * MIB / step {
            let temporary = arena.alloc::<u8>(&stream, count * step).unwrap();
            survivors.push(arena.alloc::<u8>(&stream, survivor).unwrap());
            _last = replaces_the_last.then_some(temporary);
        }
        rig.calls().count() - calls
    };

    run();
    let first = arena.stats();
    assert!(first.peak_reserved <= first.peak_live / 100 * 107, "{first:?}");

    assert!((0..20).any(|_| run() == 0), "a run that repeats keeps moving chunks");
    assert!(arena.stats().peak_reserved <= first.peak_live / 2 * 3, "{arena:?}");
}
