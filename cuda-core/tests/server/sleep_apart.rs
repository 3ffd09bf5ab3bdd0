//! A sleep waits only for the operations on its own memory, and everything sleeps in one way.

use std::thread;
use std::time::Duration;

use cuda_core::{
    ErrorKind, Graph, GraphPool, HostBackup, MIB, MemoryResource, PagePool, Result, Sleep,
    SleepContents, VirtualBuffer,
};
use rstest::rstest;

use crate::overlap::wholly_during;
use crate::support::{LEN, Server, filled, sole_value};

/// What a thread is held in the middle of, on a stream that has used the arena that sleeps.
#[derive(Debug, Clone, Copy)]
enum Held {
    Upload,
    Download,
    /// It waits its turn behind another stream's upload.
    Replay,
}

#[rstest]
fn a_sleep_passes_an_operation_on_other_memory(
    #[values(Held::Upload, Held::Download, Held::Replay)] held: Held,
) -> Result<()> {
    let server = Server::start()?;
    let (sleeper, other, [stream, uploader]) = (server.arena()?, server.arena()?, server.streams());
    let kept = filled(&sleeper, &stream, LEN, 7)?;
    let mut buffer = filled(&other, &stream, MIB / 8, 1)?;
    let mut copied = filled(&other, &stream, MIB / 8, 0)?;
    let mut graph = Graph::capture(&server.device, |it| it.copy(&buffer, &mut copied))?;
    graph.replay(&stream)?;
    let words = stream.download(&buffer)?;

    let transfer = || match held {
        Held::Upload => stream.upload_into(&words, &mut buffer),
        Held::Download => stream.download(&buffer).map(drop),
        Held::Replay => uploader.upload_into(&words, &mut buffer),
    };
    thread::scope(|scope| {
        let (graph, stream, sleeper) = (&mut graph, &stream, &sleeper);
        let sleep = move || {
            let replay = move || Graph::replay(graph, stream);
            let replay = matches!(held, Held::Replay).then(|| scope.spawn(replay));
            // For the replay to get in line. If it has not, the test only proves less.
            thread::sleep(Duration::from_millis(20));
            (sleeper.sleep(SleepContents::Save), replay)
        };
        let (transferred, (slept, replay)) =
            wholly_during(&server, ("cuMemcpyAsync", 0), transfer, sleep);
        replay.map_or(Ok(()), |replay| replay.join().unwrap()).and(transferred).and(slept)
    })?;
    assert_eq!(sleeper.stats().reserved, 0);
    sleeper.wake()?;
    assert_eq!(sole_value(&stream.download(&kept)?), 7);
    Ok(())
}

#[rstest]
fn everything_sleeps_through_one_trait(#[values(false, true)] has_backup: bool) -> Result<()> {
    let server = Server::start()?;
    let (device, [stream]) = (&server.device, server.streams());
    let mut arena = server.arena()?;
    let mut pages = PagePool::builder(device).cap(8 * MIB).build()?;
    let mut temporaries = GraphPool::builder(device).build()?;
    let mut alone = VirtualBuffer::<u32>::builder(&stream).build()?;
    let mut paged = VirtualBuffer::<u32>::builder(&stream).page_pool(&pages).build()?;
    alone.grow(LEN)?;
    paged.grow(LEN)?;
    stream.fill(&mut alone, 2)?;
    let (first, mut sums) = (filled(&arena, &stream, LEN, 1)?, arena.alloc(&stream, LEN)?);
    let mut graph = Graph::builder(device).pool(&temporaries).capture(|it| {
        let mut scratch = it.alloc(LEN)?;
        server.kernels.add_pairs(it, &first, &alone, &mut scratch)?;
        it.copy(&scratch, &mut paged)?;
        it.copy(&paged, &mut sums)
    })?;
    let backup = HostBackup::new(device, 64 * MIB);

    let mut all: [&mut dyn Sleep; 4] = [&mut arena, &mut alone, &mut pages, &mut temporaries];
    for memory in &mut all {
        // The second does nothing.
        for _ in 0..2 {
            if has_backup { memory.sleep_to(&backup) } else { memory.sleep(SleepContents::Save) }?;
        }
        assert!(memory.is_asleep());
    }
    let holders = device.memory_report()?.holders;
    let holds = |name| holders.iter().any(|holder| holder.name == name);
    assert!(
        !["a graph pool", "a page pool", "a virtual buffer"].into_iter().any(holds),
        "{holders:?}"
    );
    for memory in &mut all {
        assert_eq!(graph.replay(&stream).unwrap_err().kind(), ErrorKind::Asleep);
        memory.wake()?;
        memory.wake()?;
        assert!(!memory.is_asleep());
    }
    graph.replay(&stream)?;
    assert_eq!(sole_value(&stream.download(&sums)?), 3);
    Ok(())
}
