//! What a callback or `set_launch` has let go of is not live, and is no reason for a refusal.

use std::sync::{Barrier, mpsc};
use std::thread;

use cuda_core::{
    Arena, Budget, Graph, Grid, MIB, MemoryResource, Metered, PinnedCache, PlainDevice, Pool,
    Result, Stream,
};
use cuda_test_utils::Latch;
use rstest::rstest;

use crate::support::{LEN, Server, filled};

const CAP: usize = 8 * MIB;

#[derive(Debug, Clone, Copy)]
enum Capped {
    Arena,
    PassThrough,
    Pool,
    PinnedCache,
    Budget,
    BudgetOfPlainMemory,
}

impl Capped {
    fn build(self, server: &Server) -> Result<Box<dyn MemoryResource>> {
        let device = &server.device;
        Ok(match self {
            Self::Arena => Box::new(Arena::builder(device).cap(CAP).build()?),
            Self::PassThrough => Box::new(Arena::builder(device).cap(CAP).pass_through().build()?),
            Self::Pool => Box::new(Pool::builder(device).cap(CAP).build()?),
            Self::PinnedCache => Box::new(PinnedCache::new(device, CAP)),
            Self::Budget => Box::new(Budget::new(server.arena()?, CAP)),
            Self::BudgetOfPlainMemory => Box::new(Budget::new(PlainDevice::new(), CAP)),
        })
    }
}

/// Returns once the driver's thread has dropped `owned`. It makes no wait of the library's.
fn drop_in_callback(stream: &Stream, owned: impl Send + 'static) -> Result<()> {
    let (tell, dropped) = mpsc::channel();
    stream.add_callback(move |_| {
        drop(owned);
        _ = tell.send(());
    })?;
    dropped.recv().expect("the drop panicked");
    Ok(())
}

#[test]
fn buffers_that_callbacks_drop_do_not_pile_up() -> Result<()> {
    let server = Server::start()?;
    let (arena, [copy, compute]) = (server.arena()?, server.streams());
    for _ in 0..50 {
        let mut buffer = arena.alloc::<u8>(&copy, 4 * MIB)?;
        compute.fill(buffer.slice_mut(..256)?, 1)?;
        drop_in_callback(&compute, buffer)?;
    }
    let stats = arena.stats();
    assert_eq!(stats.live, 0);
    assert!(stats.peak_reserved <= 8 * MIB, "{stats:?}");
    Ok(())
}

#[rstest]
fn no_figure_counts_what_a_callback_dropped(
    #[values(
        Capped::Arena,
        Capped::PassThrough,
        Capped::Pool,
        Capped::PinnedCache,
        Capped::Budget,
        Capped::BudgetOfPlainMemory
    )]
    capped: Capped,
    #[values(false, true)] asks_the_meter: bool,
) -> Result<()> {
    let server = Server::start()?;
    let (metered, [home, other]) = (Metered::new(capped.build(&server)?), server.streams());
    let mut buffer = filled(&metered, &home, LEN, 1)?;
    other.fill(&mut buffer, 2)?;
    drop_in_callback(&other, buffer)?;
    let live = if asks_the_meter { metered.stats().live } else { metered.inner().usage()?.live };
    assert_eq!(live, 0);
    Ok(())
}

#[test]
fn a_budget_reserves_what_a_callback_gave_back() -> Result<()> {
    let server = Server::start()?;
    let (budget, [stream]) = (Budget::new(server.arena()?, CAP), server.streams());
    drop_in_callback(&stream, budget.alloc::<u8>(&stream, CAP)?)?;
    assert_eq!(budget.reserve(CAP)?.cap(), CAP);
    Ok(())
}

/// Each thread holds one buffer at a time, and the cap has room for one each.
#[rstest]
fn threads_that_race_for_dropped_memory_are_never_refused(
    #[values(Capped::Arena, Capped::Pool, Capped::PinnedCache, Capped::Budget)] capped: Capped,
) -> Result<()> {
    const THREADS: usize = 4;
    let server = Server::start()?;
    let (resource, start) = (capped.build(&server)?, Barrier::new(THREADS));
    let work = |stream: &Stream| {
        start.wait();
        for _ in 0..100 {
            let mut buffer = resource.alloc::<u8>(stream, CAP / THREADS)?;
            stream.fill(buffer.slice_mut(..4)?, 1)?;
            // With a guard, even an arena's block is left for another thread to free.
            drop_in_callback(stream, buffer.into_allocation().with_guard(()))?;
        }
        Ok(())
    };
    let streams = server.streams::<THREADS>();
    thread::scope(|scope| {
        let threads = streams.each_ref().map(|stream| scope.spawn(|| work(stream)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[rstest]
fn a_request_waits_for_the_buffer_that_set_launch_let_go(
    #[values(Capped::Arena, Capped::Pool, Capped::Budget)] capped: Capped,
) -> Result<()> {
    let server = Server::start()?;
    let (resource, [stream, other]) = (capped.build(&server)?, server.streams());
    let (saxpy, grid) = (&server.kernels.saxpy, Grid::for_len(1));
    let (old, new) = (resource.alloc::<f32>(&stream, CAP / 4)?, stream.zeros::<f32>(1)?);
    let mut sum = stream.zeros::<f32>(1)?;
    // SAFETY: here and below, the kernel reads one float of its input, and writes one of `sum`.
    let record =
        |it: &Stream| unsafe { it.launch_node(saxpy, grid, (1.0f32, &old, &mut sum, 1u32)) };
    let (mut graph, node) = Graph::builder(&server.device).capture_with(record)?;
    graph.replay(&stream)?;
    stream.synchronize()?;

    let latch = Latch::hold(&stream);
    graph.replay(&stream)?;
    // SAFETY: as above.
    unsafe { graph.set_launch(node, saxpy, grid, (1.0f32, &new, &mut sum, 1u32))? };
    drop(old);
    assert_eq!(latch.assert_blocks(|| resource.alloc::<u8>(&other, CAP))?.len(), CAP);
    Ok(())
}

/// The driver waits for the device to free plain memory, so that is left to a call that may block.
#[test]
fn a_query_does_not_wait_for_a_free_that_a_callback_began() -> Result<()> {
    let server = Server::start()?;
    let (arena, [held, stream]) = (server.arena()?, server.streams());
    let plain = PlainDevice::new().alloc::<u8>(&stream, LEN)?;
    let latch = Latch::hold(&held);
    drop_in_callback(&stream, plain)?;
    assert!(!held.is_idle()?);
    assert_eq!(arena.stats().live, 0);
    latch.release();
    held.synchronize()
}

#[test]
fn a_query_does_not_wait_for_an_arena_whose_last_buffer_a_callback_dropped() -> Result<()> {
    let server = Server::start()?;
    let [held, stream] = server.streams();
    let latch = Latch::hold(&held);
    let buffer = filled(&Budget::new(server.arena()?, CAP), &held, LEN, 1)?;
    drop_in_callback(&stream, buffer)?;
    assert!(!held.is_idle()?);
    latch.release();
    held.synchronize()
}

#[test]
fn a_miss_leaves_the_users_guard_to_a_call_that_may_block() -> Result<()> {
    let server = Server::start()?;
    let (arena, [stream]) = (server.arena()?, server.streams());
    let (guard, guard_is_dropped) = mpsc::channel::<()>();
    drop_in_callback(
        &stream,
        arena.alloc::<u8>(&stream, MIB)?.into_allocation().with_guard(guard),
    )?;
    drop(arena.alloc::<u8>(&stream, 4 * MIB)?);
    assert_eq!(arena.stats().live, 0);
    assert_eq!(guard_is_dropped.try_recv(), Err(mpsc::TryRecvError::Empty));
    stream.synchronize()?;
    assert_eq!(guard_is_dropped.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    Ok(())
}

#[test]
fn a_buffer_that_only_a_dropped_graph_held_is_not_live() -> Result<()> {
    let server = Server::start()?;
    let (arena, [stream]) = (server.arena()?, server.streams());
    let mut buffer = arena.alloc::<u32>(&stream, LEN)?;
    let mut graph = Graph::capture(&server.device, |it| it.fill(&mut buffer, 1))?;
    graph.replay(&stream)?;
    drop(buffer);
    drop_in_callback(&stream, graph)?;
    assert_eq!(arena.stats().live, 0);
    Ok(())
}
