//! An arena's sleep, beside other threads' work.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use cuda_core::{Access, Arena, Graph, MIB, MemoryResource, Result, SleepContents, Stream};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Latch, isolated};
use rstest::rstest;

use crate::operations::Operation::{self, *};
use crate::overlap::for_each_overlap;
use crate::support::{LEN, Server, filled, sole_value, unless_asleep};

const OLD: u32 = 1;
const NEW: u32 = 2;

/// The stream that uses the buffer.
#[derive(Debug, Clone, Copy, PartialEq)]
enum User {
    Home,
    Other,
    Peer,
}

struct Scene {
    arena: Arena,
    home: Stream,
    user: Stream,
    kernels: Kernels,
    server: Server,
}

impl Scene {
    fn new(user: User) -> Result<Self> {
        let server = if user == User::Peer { Server::with_two_devices() } else { Server::start() }?;
        let (arena, [home, other]) = (server.arena()?, server.streams());
        let (user, kernels) = match user {
            User::Home => (home.clone(), server.kernels.clone()),
            User::Other => (other, server.kernels.clone()),
            User::Peer => {
                let peer = server.second_device()?;
                arena.set_access(&peer, Access::ReadWrite)?;
                (peer.new_stream()?, Kernels::load_on(&server.rig, &peer)?)
            }
        };
        Ok(Self { arena, home, user, kernels, server })
    }

    fn sleep(&self) -> Result<()> {
        self.arena.sleep(SleepContents::Save)
    }

    fn wake(&self) -> Result<()> {
        assert_eq!(self.arena.stats().reserved, 0, "the sleeping arena holds memory");
        self.arena.wake()
    }
}

#[rstest]
fn a_write_that_overlaps_a_sleep_is_saved_whole_or_refused(
    #[values(Transfer, Transfer2d, Copy, Copy2d, Batch, Launch, Replay, Fill)] operation: Operation,
    #[values(User::Home, User::Other, User::Peer)] user: User,
) -> Result<()> {
    let scene = Scene::new(user)?;
    for_each_overlap(&scene.server, |overlap| {
        let mut buffer = filled(&scene.arena, &scene.home, operation.buffer_len(), OLD)?;
        let mut write = operation.writer((&scene.user, &scene.kernels), &mut buffer, NEW)?;

        let (written, slept) = overlap.run(|| write(&mut buffer), || scene.sleep());

        slept.and_then(|()| scene.wake())?;
        let expected = unless_asleep(written)?.map_or(OLD, |()| NEW);
        assert_eq!(sole_value(&scene.home.download(&buffer)?), expected);
        Ok(())
    })
}

#[rstest]
fn a_read_that_overlaps_a_sleep_sees_the_data_or_is_refused(
    #[values(Transfer, Transfer2d, Copy, Copy2d, Batch, Launch, Replay)] operation: Operation,
    #[values(User::Home, User::Other, User::Peer)] user: User,
) -> Result<()> {
    let scene = Scene::new(user)?;
    for_each_overlap(&scene.server, |overlap| {
        let buffer = filled(&scene.arena, &scene.home, operation.buffer_len(), OLD)?;
        let mut read = operation.reader((&scene.user, &scene.kernels), &buffer)?;

        let (seen, slept) = overlap.run(|| read(&buffer), || scene.sleep());

        slept.and_then(|()| scene.wake())?;
        if let Some(seen) = unless_asleep(seen)? {
            assert_eq!(sole_value(&seen), OLD);
        }
        assert_eq!(sole_value(&read(&buffer)?), OLD);
        Ok(())
    })
}

#[rstest]
fn a_repeated_replay_that_overlaps_a_sleep_runs_once_or_is_refused(
    #[values(User::Home, User::Other, User::Peer)] user: User,
) -> Result<()> {
    let scene = Scene::new(user)?;
    for_each_overlap(&scene.server, |overlap| {
        let mut count = filled(&scene.arena, &scene.home, LEN, 0)?;
        let add_one = |inside: &Stream| scene.kernels.add_constant(inside, &mut count, 1);
        let mut graph = Graph::capture(scene.user.device(), add_one)?;
        // The next replay then has nothing to order.
        graph.replay(&scene.user)?;

        let (replayed, slept) = overlap.run(|| graph.replay(&scene.user), || scene.sleep());

        slept.and_then(|()| scene.wake())?;
        let expected = unless_asleep(replayed)?.map_or(1, |()| 2);
        assert_eq!(sole_value(&scene.home.download(&count)?), expected);
        Ok(())
    })
}

#[rstest]
fn an_allocation_that_overlaps_a_sleep_works_after_the_wake_or_is_refused(
    #[values(LEN, MIB)] len: usize,
    #[values(User::Home, User::Other)] user: User,
) -> Result<()> {
    let scene = Scene::new(user)?;
    for_each_overlap(&scene.server, |overlap| {
        let older = filled(&scene.arena, &scene.home, LEN, OLD)?;

        let (allocated, slept) =
            overlap.run(|| scene.arena.alloc::<u32>(&scene.user, len), || scene.sleep());

        slept.and_then(|()| scene.wake())?;
        if let Some(mut buffer) = unless_asleep(allocated)? {
            scene.user.fill(&mut buffer, NEW)?;
            assert_eq!(sole_value(&scene.user.download(&buffer)?), NEW);
        }
        assert_eq!(sole_value(&scene.home.download(&older)?), OLD);
        drop(older);
        // So that each round's allocation makes the same calls.
        scene.server.device.synchronize()?;
        scene.arena.trim().map(drop)
    })
}

#[rstest]
fn a_buffer_dropped_during_a_sleep_is_freed_after_its_work(
    #[values(User::Home, User::Other, User::Peer)] user: User,
) -> Result<()> {
    let scene = Scene::new(user)?;
    for_each_overlap(&scene.server, |overlap| {
        let (buffer, mut seen) =
            (filled(&scene.arena, &scene.home, LEN, OLD)?, scene.user.zeros(LEN)?);
        scene.user.copy(&buffer, &mut seen)?;

        let ((), slept) = overlap.run(|| drop(buffer), || scene.sleep());

        slept.and_then(|()| scene.wake())?;
        assert_eq!((scene.arena.stats().live, sole_value(&scene.user.download(&seen)?)), (0, OLD));
        Ok(())
    })
}

#[rstest]
fn a_sleep_waits_for_a_read_that_is_queued(
    #[values(User::Home, User::Other, User::Peer)] user: User,
    #[values("directly", "by a replay", "of a dropped buffer", "on a dropped stream")] how: &str,
) -> Result<()> {
    let scene = Scene::new(user)?;
    let (user, device) = (&scene.user, scene.user.device());
    let (buffer, mut seen) = (filled(&scene.arena, &scene.home, LEN, OLD)?, user.zeros(LEN)?);
    let record = |inside: &Stream| inside.copy(&buffer, &mut seen);
    let mut graph = (how == "by a replay").then(|| Graph::capture(device, record)).transpose()?;
    graph.iter_mut().try_for_each(|graph| graph.upload(user))?;
    let latch = Latch::hold(user);
    match &mut graph {
        Some(graph) => graph.replay(user)?,
        None if how == "on a dropped stream" => user.fork()?.copy(&buffer, &mut seen)?,
        None => user.copy(&buffer, &mut seen)?,
    }
    let _kept = (how != "of a dropped buffer").then_some(buffer);

    latch.assert_blocks(|| scene.arena.sleep(SleepContents::Discard))?;

    assert_eq!(sole_value(&user.download(&seen)?), OLD);
    scene.wake()
}

#[rstest]
fn a_sleep_does_not_wait_for_a_stream_that_never_used_the_arena(
    #[values(SleepContents::Save, SleepContents::Discard)] contents: SleepContents,
    #[values(User::Other, User::Peer)] stuck: User,
) -> Result<()> {
    let scene = Scene::new(stuck)?;
    let _buffer = filled(&scene.arena, &scene.home, LEN, OLD)?;
    let mut unrelated = scene.user.zeros::<u32>(LEN)?;
    let latch = Latch::hold(&scene.user);
    scene.user.fill(&mut unrelated, NEW)?;

    scene.arena.sleep(contents)?;

    assert!(!scene.user.is_idle()?, "the sleep waited for the stream");
    latch.release();
    scene.wake()
}

#[rstest]
fn other_memory_works_while_a_sleep_waits_and_after_it(
    #[values(Transfer, Copy, Batch, Launch, Replay)] operation: Operation,
    #[values(User::Other, User::Peer)] user: User,
) -> Result<()> {
    let scene = Scene::new(user)?;
    let (user, len) = ((&scene.user, &scene.kernels), operation.buffer_len());
    let other_arena = Arena::builder(scene.user.device()).build()?;
    let mut other = filled(&other_arena, &scene.user, len, OLD)?;
    let (mut write, mut read) =
        (operation.writer(user, &mut other, NEW)?, operation.reader(user, &other)?);
    let mut work = || {
        drop(other_arena.alloc::<u8>(&scene.user, 4 * MIB)?);
        scene.user.fill(&mut other, OLD)?;
        write(&mut other)?;
        read(&other).map(|seen| assert_eq!(sole_value(&seen), NEW))
    };
    work()?;
    let mut buffer = filled(&scene.arena, &scene.home, LEN, OLD)?;
    let latch = Latch::hold(&scene.home);
    scene.home.fill(&mut buffer, NEW)?;

    latch.assert_blocks_while(
        || scene.sleep(),
        || {
            work().unwrap();
            assert!(!scene.home.is_idle().unwrap(), "the work waited for the sleep");
        },
    )?;

    work().and_then(|()| scene.wake())
}

/// Repeats `action` for long enough that a sleep has gone on to its next wait.
fn for_a_while(mut action: impl FnMut()) {
    let since = Instant::now();
    while since.elapsed() < Duration::from_millis(50) {
        action();
        std::thread::yield_now();
    }
}

#[test]
fn a_waiting_sleep_blocks_neither_stats_nor_a_streams_drop() -> Result<()> {
    let scene = Scene::new(User::Other)?;
    let (arena, gate) = (&scene.arena, &scene.user);
    let mut requests = Vec::from(scene.server.streams::<3>());
    let [slow] = scene.server.streams();
    requests.iter().try_for_each(|request| filled(arena, request, LEN, OLD).map(drop))?;
    let mut buffer = filled(arena, &slow, LEN, OLD)?;
    let (first, second) = (Latch::hold(&slow), Latch::hold(gate));
    slow.fill(&mut buffer, NEW)?;

    first.assert_blocks_while(
        || scene.sleep(),
        || {
            assert_eq!(arena.stats().live, 4 * LEN);
            // A stream that is dropped while busy gives the sleep a second thing to wait for.
            requests.pop().unwrap().wait(gate).unwrap();
            first.release();
            for_a_while(|| assert_eq!(arena.stats().live, 4 * LEN));
            drop(requests);
            assert!(!gate.is_idle().unwrap(), "they waited for the sleep");
            second.release();
        },
    )?;
    scene.wake()
}

#[test]
fn a_callback_that_a_sleep_waits_for_may_read_the_arenas_stats() {
    fn test() -> Result<()> {
        let scene = Scene::new(User::Other)?;
        let ([request, slow], arena) = (scene.server.streams(), scene.arena.clone());
        drop(filled(&arena, &request, LEN, OLD)?);
        let mut buffer = filled(&arena, &slow, LEN, OLD)?;
        let (latch, (report, reported)) = (Latch::hold(&slow), mpsc::channel());
        slow.fill(&mut buffer, NEW)?;
        let read_stats = move |_| for_a_while(|| _ = report.send(arena.stats().live));

        latch.assert_blocks_while(
            || scene.sleep(),
            || {
                request.wait(&slow).and_then(|()| request.add_callback(read_stats)).unwrap();
                drop(request);
            },
        )?;

        assert_eq!(reported.iter().last(), Some(4 * LEN));
        scene.wake()
    }
    isolated(|| test().unwrap());
}

/// The driver looks a copy's addresses up as it records it.
#[test]
fn a_copy_that_is_captured_during_a_sleep_is_recorded_or_refused() -> Result<()> {
    let scene = Scene::new(User::Home)?;
    let source = filled(&scene.arena, &scene.home, LEN, NEW)?;
    for_each_overlap(&scene.server, |overlap| {
        let mut target = filled(&scene.arena, &scene.home, LEN, OLD)?;
        let (mut graph, copied) = Graph::builder(&scene.server.device).capture_with(|inside| {
            let (copied, slept) =
                overlap.run(|| inside.copy(&source, &mut target), || scene.sleep());
            slept.and_then(|()| scene.wake()).and(unless_asleep(copied))
        })?;
        graph.replay(&scene.home)?;
        assert_eq!(sole_value(&scene.home.download(&target)?), copied.map_or(OLD, |()| NEW));
        Ok(())
    })
}
