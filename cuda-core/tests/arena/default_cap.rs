//! One cap on all that a program takes through the defaults.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cuda_core::{
    Arena, Device, ErrorKind, Graph, GraphPool, MIB, MemoryResource, OutOfMemoryCause, Result,
    Rows, SleepContents, Stream,
};
use cuda_test_utils::{Latch, Rig, rig};
use rstest::rstest;

const CAP: usize = 64 * MIB;

fn capped(rig: &Rig) -> Result<Stream> {
    rig.device().arena()?.set_cap(CAP)?;
    rig.device().new_stream()
}

fn graph_with_temporary(device: &Device, bytes: usize) -> Result<Graph> {
    Graph::capture(device, |it| it.zeros::<u8>(bytes).map(drop))
}

/// The device memory of every holder that this crate has.
fn held(device: &Device) -> Result<usize> {
    let holders = device.memory_report()?.holders;
    let usages =
        holders.iter().filter(|it| !it.is_nested && it.kind == cuda_core::MemoryKind::Device);
    Ok(usages.map(|it| it.usage.live + it.usage.awaiting_free + it.usage.cached).sum())
}

#[track_caller]
fn assert_over_cap<T>(outcome: Result<T>) {
    let error = outcome.err().expect("the cap refuses it");
    let report = error.out_of_memory().unwrap_or_else(|| panic!("no diagnosis: {error}"));
    assert_eq!(
        (report.cause, report.usage.cap),
        (OutOfMemoryCause::CapReached, Some(CAP)),
        "{error}"
    );
}

#[rstest]
fn buffers_graphs_and_transfers_count_against_one_cap(rig: Rig) -> Result<()> {
    let (stream, device) = (capped(&rig)?, rig.device());
    let mut image = stream.alloc::<u8>(32 * MIB)?;
    assert_over_cap(graph_with_temporary(&device, 34 * MIB));
    let graph = graph_with_temporary(&device, 24 * MIB)?;
    assert_over_cap(stream.alloc::<u8>(10 * MIB));
    let (pixels, rows) = (vec![1; 16 * MIB], Rows::new(MIB, 16).target_pitch(2 * MIB));
    assert_over_cap(stream.upload_2d(&pixels, &mut image, rows));

    drop(graph);
    stream.upload_2d(&pixels, &mut image, rows)?;
    assert!(held(&device)? <= CAP);
    Ok(())
}

#[rstest]
fn a_graph_with_a_cap_of_its_own_is_not_counted(rig: Rig) -> Result<()> {
    let stream = capped(&rig)?;
    let _all = stream.alloc::<u8>(CAP)?;
    let own = Graph::builder(stream.device()).cap(8 * MIB);
    own.capture(|it| it.zeros::<u8>(8 * MIB).map(drop))?.replay(&stream)
}

#[rstest]
fn a_capture_gets_as_much_of_the_idle_memory_as_it_needs(rig: Rig) -> Result<()> {
    let (stream, device) = (capped(&rig)?, rig.device());
    drop(stream.zeros::<u8>(CAP)?);
    stream.synchronize()?;
    graph_with_temporary(&device, 16 * MIB)?.replay(&stream)?;
    assert_eq!(device.arena()?.stats().reserved, CAP - 16 * MIB);
    stream.alloc::<u8>(CAP).map(drop)
}

#[test]
fn a_capture_waits_for_freed_memory_that_work_still_uses() -> Result<()> {
    let rig = Rig::simulated(Default::default());
    let stream = capped(&rig)?;
    let latch = Latch::hold(&stream);
    let _kept = stream.zeros::<u8>(CAP / 2)?;
    drop(stream.zeros::<u8>(CAP / 2)?);
    // No wait could make room for this one.
    assert_over_cap(graph_with_temporary(stream.device(), CAP));
    latch.assert_blocks(|| graph_with_temporary(stream.device(), CAP / 2))?.replay(&stream)
}

#[rstest]
fn a_cap_moves_either_way_but_not_below_what_is_in_use(rig: Rig) -> Result<()> {
    let (stream, arena) =
        (rig.device().new_stream()?, Arena::builder(&rig.device()).cap(CAP).build()?);
    arena.set_cap(2 * CAP)?;
    let mut kept = arena.alloc::<u8>(&stream, CAP / 2)?;
    stream.fill(&mut kept, 7)?;
    let mut freed = arena.alloc::<u8>(&stream, CAP)?;
    stream.fill(&mut freed, 1)?;
    drop(freed);

    arena.set_cap(CAP)?;
    assert!(arena.stats().reserved <= CAP);
    assert_eq!(arena.set_cap(CAP / 4).unwrap_err().kind(), ErrorKind::InUse);
    assert_eq!(arena.set_cap(1).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(arena.stats().cap, Some(CAP));
    assert_over_cap(arena.alloc::<u8>(&stream, CAP));
    assert_eq!(stream.download(kept.slice(..2)?)?, [7; 2]);
    Ok(())
}

#[rstest]
fn a_wake_fails_while_graphs_have_its_room(rig: Rig) -> Result<()> {
    let (stream, device) = (capped(&rig)?, rig.device());
    let mut weights = stream.alloc::<u8>(48 * MIB)?;
    stream.fill(&mut weights, 7)?;
    device.arena()?.sleep(SleepContents::Save)?;
    let graph = graph_with_temporary(&device, 32 * MIB)?;
    assert_over_cap(device.arena()?.wake());
    drop(graph);
    device.arena()?.wake()?;
    assert_eq!(stream.download(weights.slice(..2)?)?, [7; 2]);
    Ok(())
}

#[test]
fn threads_that_allocate_and_capture_stay_under_the_cap() -> Result<()> {
    let rig = Rig::simulated(Default::default());
    let (_stream, device, served) = (capped(&rig)?, rig.device(), AtomicUsize::new(0));
    let work = |seed| -> Result<()> {
        let (stream, mut random) = (device.new_stream()?, fastrand::Rng::with_seed(seed));
        for _ in 0..100 {
            let bytes = random.usize(1..24) * MIB;
            let taken = match random.bool() {
                true => stream.alloc::<u8>(bytes).map(drop),
                false => Graph::capture(&device, |it| it.alloc::<u8>(bytes).map(drop)).map(drop),
            };
            match taken {
                Ok(()) => _ = served.fetch_add(1, Relaxed),
                Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}"),
            }
            assert!(rig.machine().unwrap().usage().device_memory <= CAP);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..4).map(|seed| scope.spawn(move || work(seed))));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    assert!(served.into_inner() > 200);
    device.trim()?;
    device.new_stream()?.alloc::<u8>(CAP).map(drop)
}

#[test]
fn a_graph_pool_with_no_cap_shares_it_and_wakes_into_idle_memory() -> Result<()> {
    let rig = rig();
    let stream = capped(&rig)?;
    let device = stream.device();
    let pool = GraphPool::builder(device).build()?;
    let capture =
        |bytes| Graph::builder(device).pool(&pool).capture(|it| it.zeros::<u8>(bytes).map(drop));
    drop(stream.alloc::<u8>(CAP)?);
    assert_over_cap(capture(CAP + 1));
    let mut graph = capture(4 * MIB)?;
    assert_over_cap(stream.alloc::<u8>(CAP));

    pool.sleep()?;
    assert!(graph.replay(&stream).unwrap_err().to_string().contains("a graph pool is asleep"));
    let all = stream.alloc::<u8>(CAP)?;
    assert_over_cap(pool.wake());
    drop(all);
    pool.wake()?;
    graph.replay(&stream)?;
    assert_eq!(held(device)?, CAP);
    Ok(())
}

#[rstest]
fn a_dropped_graph_pool_gives_its_share_back(
    #[values(false, true)] pool_goes_first: bool,
) -> Result<()> {
    let rig = rig();
    let stream = capped(&rig)?;
    let pool = GraphPool::builder(stream.device()).build()?;
    let options = Graph::builder(stream.device()).pool(&pool);
    let mut graph = options.capture(|it| it.zeros::<u8>(4 * MIB).map(drop))?;
    graph.replay(&stream)?;
    if pool_goes_first {
        drop((pool, graph))
    } else {
        drop((graph, pool))
    }
    stream.alloc::<u8>(CAP).map(drop)
}
