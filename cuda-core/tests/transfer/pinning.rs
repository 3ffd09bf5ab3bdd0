//! How the store of pinned memory grows, and how much of its cap can be used.

use cuda_core::{Buffer, ErrorKind, GIB, KIB, MIB, MemoryResource, PinnedCache, Result, Stream};
use cuda_sys::CUresult;
use cuda_test_utils::sim::{Capability, Machine};
use cuda_test_utils::{Fixture, Rig, stream};
use rstest::rstest;

const CAP: usize = 64 * MIB;
const PAGE: usize = 4 * KIB;

/// Allocates until the cache refuses, and returns the percentage of the cap that was live then.
fn fill(cache: &PinnedCache, stream: &Stream, sizes: impl Iterator<Item = usize>) -> usize {
    let held = Vec::from_iter(sizes.map_while(|bytes| cache.alloc::<u8>(stream, bytes).ok()));
    let usage = cache.usage().unwrap();
    assert!(usage.live + usage.cached <= CAP, "{usage:?}");
    100 * held.iter().map(Buffer::len).sum::<usize>() / CAP
}

const SIZES: [usize; 9] = [
    5000,
    64 * KIB + 1,
    130 * KIB,
    700 * KIB,
    600 * 600 * 3,
    2 * MIB + 1,
    3 * MIB,
    5 * MIB + 5,
    21 * MIB,
];

#[rstest]
fn buffers_of_any_one_size_fill_the_cap(stream: Fixture<Stream>) {
    for bytes in SIZES {
        let cache = PinnedCache::new(stream.device(), CAP);
        let share = fill(&cache, &stream, std::iter::repeat(bytes));
        assert!(share >= 90, "{share}% with {bytes} bytes each");
    }
}

#[rstest]
fn slabs_that_were_pinned_for_another_size_do_not_spoil_the_fill(
    stream: Fixture<Stream>,
    #[values(64 * KIB, MIB, 3 * MIB)] first: usize,
) {
    for bytes in [700 * KIB, 2 * MIB + 1] {
        let cache = PinnedCache::new(stream.device(), CAP);
        fill(&cache, &stream, std::iter::repeat(first));
        let share = fill(&cache, &stream, std::iter::repeat(bytes));
        assert!(share >= 90, "{share}% with {bytes} bytes each");
        stream.rig().calls().clear();
        assert!(fill(&cache, &stream, std::iter::repeat(bytes)) >= 90);
        assert_eq!(stream.rig().calls().count_of("cuMemHostRegister"), 0);
    }
}

#[rstest]
fn growing_and_random_sizes_fill_the_cap(
    stream: Fixture<Stream>,
    #[values(100 * KIB, 600 * KIB, 2 * MIB)] typical: usize,
) {
    let mut random = fastrand::Rng::with_seed(typical as u64);
    let new_cache = || PinnedCache::new(stream.device(), CAP);
    let growing = fill(&new_cache(), &stream, (typical..).step_by(PAGE));
    let mixed =
        fill(&new_cache(), &stream, std::iter::repeat_with(|| random.usize(1..2 * typical)));
    assert!(growing >= 90 && mixed >= 90, "{growing}% and {mixed}%");
}

#[rstest]
fn a_small_survivor_leaves_most_of_the_cap_to_one_buffer(stream: Fixture<Stream>) -> Result<()> {
    let cache = PinnedCache::new(stream.device(), CAP);
    let all = Vec::from_iter(std::iter::from_fn(|| cache.alloc::<u8>(&stream, 256 * KIB).ok()));
    let _survivor = all.into_iter().nth(200).unwrap();
    assert_eq!(cache.alloc::<u8>(&stream, CAP / 10 * 9)?.len(), CAP / 10 * 9);
    Ok(())
}

#[rstest]
fn what_direct_io_could_use_starts_on_a_page(stream: Fixture<Stream>) -> Result<()> {
    let (cache, mut random) = (PinnedCache::new(stream.device(), CAP), fastrand::Rng::with_seed(3));
    let mut held: Vec<(Buffer<u8>, u8)> = Vec::new();
    for round in 0..600 {
        let bytes = match round % 3 {
            0 => random.usize(1..PAGE),
            1 => random.usize(1..16) * PAGE,
            _ => random.usize(64 * KIB..200 * KIB),
        };
        let mut buffer = cache.alloc::<u8>(&stream, bytes)?;
        let slice = buffer.host_slice_mut()?;
        assert!(round % 3 == 0 || slice.as_ptr().addr().is_multiple_of(PAGE), "{bytes} bytes");
        slice.fill(round as u8);
        held.push((buffer, round as u8));
        if held.len() > 40 {
            let (buffer, value) = held.swap_remove(random.usize(..40));
            assert!(buffer.host_slice()? == vec![value; buffer.len()]);
        }
    }
    drop(held);
    let cached = cache.usage()?.cached;
    assert_eq!((cache.trim()?, cache.usage()?.live), (cached, 0));
    Ok(())
}

#[rstest]
fn many_small_requests_share_a_few_large_slabs(
    stream: Fixture<Stream>,
    #[values(1, 8)] threads: u64,
) -> Result<()> {
    let (stream, calls) = (&*stream, stream.rig().calls());
    let cache = &PinnedCache::new(stream.device(), 4 * GIB);
    let allocate = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let sizes = (0..200 / threads).map(|_| random.usize(64 * KIB..MIB));
        sizes.map(|bytes| cache.alloc::<u8>(stream, bytes)).collect::<Result<Vec<_>>>()
    };
    let _held = std::thread::scope(|scope| {
        let all = Vec::from_iter((0..threads).map(|seed| scope.spawn(move || allocate(seed))));
        all.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;
    let usage = cache.usage()?;
    assert!((1..=9).contains(&calls.count_of("cuMemHostRegister")), "{usage:?}");
    assert!(usage.cached <= usage.live, "{usage:?}");
    assert_eq!(calls.count_of("cuMemHostAlloc"), 0);
    Ok(())
}

#[rstest]
fn a_slab_that_is_refused_costs_the_others_nothing(stream: Fixture<Stream>) -> Result<()> {
    let (cache, calls) = (PinnedCache::new(stream.device(), 4 * GIB), stream.rig().calls());
    let _large = cache.alloc::<u8>(&stream, 128 * MIB)?;
    calls.clear();
    calls.fail_once("cuMemHostRegister", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    let mut small = cache.alloc::<u8>(&stream, MIB)?;
    stream.fill(&mut small, 1)?;
    assert_eq!((calls.count_of("cuMemHostRegister"), cache.usage()?.cached), (2, 63 * MIB));
    assert_eq!(calls.count_of("cuMemHostUnregister"), 0);
    Ok(())
}

#[rstest]
fn what_is_pinned_ahead_serves_any_sizes_with_no_driver_call(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (cache, calls) = (PinnedCache::new(stream.device(), CAP), stream.rig().calls());
    assert_eq!(cache.prefill(CAP + 1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(cache.prefill(usize::MAX).unwrap_err().kind(), ErrorKind::OutOfMemory);
    calls.fail_once("cuMemHostRegister", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    assert_eq!(cache.prefill(CAP).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(cache.usage()?.cached, 0);
    cache.prefill(CAP)?;
    calls.clear();
    cache.prefill(CAP)?;
    for bytes in SIZES.into_iter().chain([CAP]) {
        assert!(fill(&cache, &stream, std::iter::repeat(bytes)) >= 90);
    }
    assert_eq!(calls.count_of("cuMemHostRegister") + calls.count_of("cuMemHostUnregister"), 0);
    Ok(())
}

#[rstest]
fn where_pages_cannot_be_registered_the_driver_allocates_them(
    #[values(false, true)] says_so: bool,
) -> Result<()> {
    let machine = Machine::builder();
    let machine = if says_so { machine.without(Capability::HostRegister) } else { machine };
    let rig = Rig::simulated(machine.build());
    rig.calls().fail_always("cuMemHostRegister", CUresult::CUDA_ERROR_INVALID_VALUE);
    let stream = rig.device().new_stream()?;
    let mut buffer = PinnedCache::new(stream.device(), CAP).alloc::<u32>(&stream, 4)?;
    stream.fill(&mut buffer, 7)?;
    assert_eq!(buffer.host_slice()?, [7; 4]);
    assert_eq!(rig.calls().count_of("cuMemHostAlloc"), 1);
    Ok(())
}
