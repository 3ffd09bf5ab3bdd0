//! What the host cannot hold is refused, where Linux would kill the process.

use std::any::Any;
use std::sync::Barrier;

use cuda_core::{
    Arena, GIB, HostBackup, Location, MIB, MemoryResource, OutOfMemoryCause, PagePool, PinnedCache,
    PlainPinned, Pool, Result, SleepContents, Stream, VirtualBuffer,
};
use cuda_driver::{Driver, HostMemory};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Rig, isolated, rig};
use rstest::rstest;

use crate::support::{streams, uncapped, written};

const LIMIT: usize = 256 * MIB;

fn small_host() -> Rig {
    Rig::simulated(Machine::builder().host_limit(LIMIT).build())
}

fn pinned(rig: &Rig) -> usize {
    rig.machine().unwrap().usage().pinned_memory
}

#[track_caller]
fn assert_host_is_full<T>(outcome: Result<T>) {
    let error = outcome.err().expect("the host is too small");
    let report = error.out_of_memory().unwrap_or_else(|| panic!("no diagnosis: {error}"));
    assert_eq!(report.cause, OutOfMemoryCause::HostFull, "{error}");
    assert!(error.to_string().contains("available to this process"), "{error}");
}

#[derive(Debug, Clone, Copy)]
enum Sleeper {
    Arena,
    VirtualBuffer,
    PagePool,
}

#[rstest]
fn a_sleep_that_the_host_cannot_hold_changes_nothing(
    #[values(Sleeper::Arena, Sleeper::VirtualBuffer, Sleeper::PagePool)] sleeper: Sleeper,
    #[values(false, true)] is_pinned: bool,
) -> Result<()> {
    let rig = small_host();
    let (device, [stream]) = (rig.device(), streams(&rig.device()));
    let (backup, save) = (HostBackup::new(&device, GIB), SleepContents::Save);
    macro_rules! assert_stays_awake {
        ($sleeper:expr, $words:expr) => {{
            stream.fill($words.slice_mut(..1)?, 7)?;
            assert_host_is_full(if is_pinned {
                $sleeper.sleep_to(&backup)
            } else {
                $sleeper.sleep(save)
            });
            assert_eq!(($sleeper.is_asleep(), pinned(&rig)), (false, 0));
            assert_eq!(stream.download($words.slice(..1)?)?, [7]);
        }};
    }
    let growing = VirtualBuffer::<u32>::builder(&stream);
    match sleeper {
        Sleeper::Arena => {
            let arena = uncapped(&device)?;
            let mut words = arena.alloc::<u32>(&stream, LIMIT / 4)?;
            assert_stays_awake!(arena, words);
        }
        Sleeper::VirtualBuffer => {
            let mut words = growing.build()?;
            words.grow(LIMIT / 4)?;
            assert_stays_awake!(words, words);
        }
        Sleeper::PagePool => {
            let pages = PagePool::builder(&device).cap(GIB).build()?;
            let mut words = growing.page_pool(&pages).build()?;
            words.grow(LIMIT / 4)?;
            assert_stays_awake!(pages, words);
        }
    }
    Ok(())
}

#[test]
fn a_backup_needs_no_more_room_for_what_it_has_pinned_already() -> Result<()> {
    let rig = small_host();
    let (device, [stream]) = (rig.device(), streams(&rig.device()));
    let (arena, backup) = (uncapped(&device)?, HostBackup::new(&device, GIB));
    let _weights = written(&arena, &stream, 96 * MIB)?.freeze()?;
    let _state = written(&arena, &stream, 64 * MIB)?;
    for _ in 0..2 {
        arena.sleep_to(&backup)?;
        arena.wake()?;
    }
    assert_eq!(pinned(&rig), 160 * MIB);
    Ok(())
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() * 1024
}

const EACH: usize = 128 * MIB;

/// Puts four arenas to sleep at once, on a host that `limit` has left room for two and the margin.
fn assert_two_of_four_sleep(
    rig: &Rig,
    limit: impl FnOnce(),
    sleep: impl Fn(&Arena) -> Result<()> + Sync,
) {
    let (device, [stream]) = (rig.device(), streams(&rig.device()));
    let arenas = [(); 4].map(|()| uncapped(&device).unwrap());
    let _buffers = arenas.each_ref().map(|arena| written(arena, &stream, EACH).unwrap());
    limit();
    let start = Barrier::new(arenas.len());
    let outcomes = std::thread::scope(|scope| {
        let threads = arenas.each_ref().map(|arena| {
            scope.spawn(|| {
                start.wait();
                sleep(arena)
            })
        });
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(arenas.iter().filter(|arena| arena.is_asleep()).count(), 2);
    outcomes.into_iter().filter(Result::is_err).for_each(assert_host_is_full);
}

#[test]
fn threads_that_sleep_at_once_touch_what_fits_and_no_more() {
    isolated(|| {
        let rig = rig();
        let limit_resident_pages = || {
            let limit = resident_bytes() + 3 * EACH + 32 * MIB;
            rig.driver().set_host_memory_probe(move || {
                let allowed = limit.saturating_sub(resident_bytes());
                Some(HostMemory { available: allowed, allowed })
            });
        };
        assert_two_of_four_sleep(&rig, limit_resident_pages, |it| it.sleep(SleepContents::Save));
    });
}

#[test]
fn threads_that_sleep_at_once_pin_what_fits_and_no_more() {
    let rig = Rig::simulated(Machine::builder().host_limit(3 * EACH).build());
    assert_two_of_four_sleep(&rig, || (), |it| it.sleep_to(&HostBackup::new(&rig.device(), GIB)));
}

#[derive(Debug, Clone, Copy)]
enum Pinner {
    Plain,
    Cache,
    Pool,
    Virtual,
}

#[rstest]
fn pinning_stops_short_of_the_limit(
    #[values(Pinner::Plain, Pinner::Cache, Pinner::Pool, Pinner::Virtual)] pinner: Pinner,
    #[values(4 * MIB, LIMIT)] bytes: usize,
) -> Result<()> {
    let rig = small_host();
    let (device, [stream]) = (rig.device(), streams(&rig.device()));
    let (cache, pool) =
        (PinnedCache::new(&device, GIB), Pool::builder(&device).cap(GIB).pinned().build()?);
    let pin = |stream: &Stream| -> Result<Box<dyn Any>> {
        Ok(match pinner {
            Pinner::Plain => Box::new(PlainPinned::new().alloc::<u8>(stream, bytes)?),
            Pinner::Cache => Box::new(cache.alloc::<u8>(stream, bytes)?),
            Pinner::Pool => Box::new(pool.alloc::<u8>(stream, bytes)?),
            Pinner::Virtual => {
                let mut buffer =
                    VirtualBuffer::<u8>::builder(stream).location(Location::Host).build()?;
                buffer.grow(bytes).map(|_| Box::new(buffer))?
            }
        })
    };
    let mut kept = Vec::new();
    assert_host_is_full((0..=LIMIT / bytes).try_for_each(|_| pin(&stream).map(|it| kept.push(it))));
    assert!(pinned(&rig) < LIMIT);
    assert!(bytes == LIMIT || kept.len() * bytes >= LIMIT / 2);
    Ok(())
}

#[test]
fn registering_needs_room_only_for_the_pages_that_it_brings_in() -> Result<()> {
    let rig = Rig::simulated(Machine::builder().host_limit(96 * MIB).build());
    let [stream] = streams(&rig.device());
    let rejected = stream.register(vec![0u8; 64 * MIB]).unwrap_err();
    let mut storage = rejected.value;
    assert_host_is_full::<()>(Err(rejected.error));
    storage.fill(1);
    assert_eq!(stream.register(storage)?.len(), 64 * MIB);
    Ok(())
}

#[test]
fn a_download_is_refused_a_vector_that_the_host_cannot_hold() -> Result<()> {
    let rig = small_host();
    let [stream] = streams(&rig.device());
    let words = written(&rig.device(), &stream, LIMIT)?;
    assert_host_is_full(stream.download(&words));
    assert_eq!(stream.download(words.slice(..8 * MIB)?)?[0], 1);

    rig.driver().set_host_memory_probe(|| panic!("a small download has asked the host"));
    assert_eq!(stream.download(words.slice(..1)?)?, [1]);
    Ok(())
}

#[rstest]
fn the_real_host_has_figures(rig: Rig) {
    // SAFETY: the table is the rig's. A new driver has no probe of the simulator's.
    let driver = unsafe { Driver::from_api(rig.driver().api().clone()) }.unwrap();
    let host = driver.host_memory().expect("Linux has /proc/meminfo");
    println!("{host:?}");
    assert!((LIMIT..=host.available).contains(&host.allowed), "{host:?}");
}
