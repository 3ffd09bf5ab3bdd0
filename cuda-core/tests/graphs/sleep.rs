//! Temporaries that have no pool sleep with the default arena.

use cuda_core::{
    Arena, Buffer, Device, ErrorKind, Graph, GraphBuilder, GraphPool, HostBackup, MIB,
    MemoryResource, Result, SleepContents, Stream,
};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{Fixture, Rig, device};
use rstest::rstest;

/// A graph that copies `input` through 8 MiB of scratch, and its output.
fn copier(options: GraphBuilder, input: &Buffer<u32>) -> Result<(Graph, Buffer<u32>)> {
    options.capture_with(|it| {
        let mut output = it.alloc::<u32>(input.len())?;
        let mut scratch = it.zeros::<u32>(2 * MIB)?;
        it.copy(input, scratch.slice_mut(..input.len())?)?;
        it.copy(scratch.slice(..input.len())?, &mut output)?;
        Ok(output)
    })
}

fn mapped_chunks(rig: &Rig) -> usize {
    rig.calls().count_of("cuMemMap") - rig.calls().count_of("cuMemUnmap")
}

/// An input that is awake throughout.
fn input_apart(stream: &Stream) -> Result<Buffer<u32>> {
    stream.upload_in(&Arena::builder(stream.device()).build()?, &[7u32; 4])
}

#[rstest]
fn they_are_given_back_and_outputs_are_kept(
    device: Fixture<Device>,
    #[values(false, true)] has_own_cap: bool,
    #[values(SleepContents::Save, SleepContents::Discard)] contents: SleepContents,
) -> Result<()> {
    let (stream, arena) = (device.new_stream()?, device.arena()?);
    let mut input = input_apart(&stream)?;
    let before = mapped_chunks(device.rig());
    let options = Graph::builder(&device);
    let (mut graph, output) =
        copier(if has_own_cap { options.cap(64 * MIB) } else { options }, &input)?;
    graph.replay(&stream)?;

    arena.sleep(contents)?;
    assert_eq!(mapped_chunks(device.rig()), before);
    assert_eq!(graph.replay(&stream).unwrap_err().kind(), ErrorKind::Asleep);
    assert_eq!(stream.download(&output).unwrap_err().kind(), ErrorKind::Asleep);
    arena.wake()?;

    assert_eq!(stream.download(&output)?, [7; 4]);
    stream.fill(&mut input, 8)?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&output)?, [8; 4]);
    Ok(())
}

#[rstest]
fn scratch_alone_stops_a_replay_and_is_not_saved(device: Fixture<Device>) -> Result<()> {
    let (stream, arena) = (device.new_stream()?, device.arena()?);
    let mut graph = Graph::capture(&device, |it| it.zeros::<u8>(8 * MIB).map(drop))?;
    graph.replay(&stream)?;
    device.rig().calls().clear();
    arena.sleep_to(&HostBackup::new(&device, MIB))?;
    assert_eq!(device.rig().calls().count_of("cuMemcpyDtoHAsync_v2"), 0);
    assert_eq!(graph.replay(&stream).unwrap_err().kind(), ErrorKind::Asleep);
    arena.wake()?;
    graph.replay(&stream)?;
    stream.synchronize()
}

#[rstest]
fn graphs_that_have_no_temporaries_asleep_go_on(device: Fixture<Device>) -> Result<()> {
    let (stream, pool) = (device.new_stream()?, GraphPool::builder(&device).build()?);
    let mut words = input_apart(&stream)?;
    let mut plain = Graph::capture(&device, |it| it.fill(words.slice_mut(..2)?, 1))?;
    let clear = |it: &Stream| it.copy(&it.zeros::<u32>(2)?, words.slice_mut(2..)?);
    let mut pooled = Graph::builder(&device).pool(&pool).capture(clear)?;
    device.arena()?.sleep(SleepContents::Save)?;
    let (mut later, output) = copier(Graph::builder(&device), &words)?;
    [&mut plain, &mut pooled, &mut later].into_iter().try_for_each(|it| it.replay(&stream))?;
    assert_eq!(stream.download(&output)?, [1, 1, 0, 0]);
    Ok(())
}

#[rstest]
fn a_graph_that_is_dropped_meanwhile_gets_no_memory(device: Fixture<Device>) -> Result<()> {
    let (stream, arena) = (device.new_stream()?, device.arena()?);
    let input = input_apart(&stream)?;
    let _kept = copier(Graph::builder(&device), &input)?;
    let before = mapped_chunks(device.rig());
    let dropped = copier(Graph::builder(&device), &input)?;
    arena.sleep(SleepContents::Save)?;
    drop(dropped);
    arena.wake()?;
    assert_eq!(mapped_chunks(device.rig()), before);
    Ok(())
}

#[rstest]
fn an_open_capture_keeps_its_temporaries(device: Fixture<Device>) -> Result<()> {
    let (stream, arena) = (device.new_stream()?, device.arena()?);
    let (mut graph, output) = Graph::builder(&device).capture_with(|it| {
        let mut output = it.alloc::<u32>(4)?;
        std::thread::scope(|scope| {
            scope.spawn(|| arena.sleep(SleepContents::Discard)).join().unwrap()
        })?;
        it.fill(&mut output, 7).map(|()| output)
    })?;
    arena.wake()?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&output)?, [7; 4]);
    Ok(())
}

#[test]
fn a_wake_that_has_room_for_a_part_takes_nothing() -> Result<()> {
    let rig = Rig::simulated(Machine::builder().memory(256 * MIB).build());
    let device = rig.device();
    let arena = device.arena()?;
    let stream = device.new_stream()?;
    let _weights = stream.zeros::<u8>(64 * MIB)?;
    let (mut graph, output) = copier(Graph::builder(&device), &stream.upload(&[7; 4])?)?;
    graph.replay(&stream)?;
    arena.sleep(SleepContents::Save)?;
    let rival = Arena::builder(&device).build()?;
    let taken = rival.alloc::<u8>(&stream, device.memory_info()?.free - 32 * MIB)?;
    let before = device.memory_info()?.free;

    assert_eq!(arena.wake().unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(device.memory_info()?.free, before);

    drop(taken);
    arena.wake()?;
    assert_eq!(stream.download(&output)?, [7; 4]);
    Ok(())
}

#[test]
fn a_thousand_graphs_fill_the_cap_and_sleep_while_sixteen_threads_replay() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let device = rig.device();
    let arena = device.arena()?;
    let record = |tag: u32| {
        let (graph, output) = Graph::builder(&device).capture_with(|it| {
            let (mut output, mut scratch) = (it.alloc::<u32>(4)?, it.alloc::<u32>(4)?);
            it.fill(&mut scratch, tag)?;
            it.copy(&scratch, &mut output).map(|()| output)
        })?;
        Ok((tag, graph, output))
    };
    let mut graphs = (0..1024).map(record).collect::<Result<Vec<_>>>()?;
    arena.set_cap(mapped_chunks(&rig) * 2 * MIB)?;
    let replay_each = |graphs: &mut [(u32, Graph, Buffer<u32>)]| {
        let stream = device.new_stream()?;
        for (tag, graph, output) in graphs {
            let words = loop {
                match graph.replay(&stream).and_then(|()| stream.download(&*output)) {
                    Err(error) if error.kind() == ErrorKind::Asleep => std::thread::yield_now(),
                    outcome => break outcome?,
                }
            };
            assert_eq!(words, [*tag; 4]);
        }
        Ok(())
    };

    std::thread::scope(|scope| {
        let threads =
            Vec::from_iter(graphs.chunks_mut(64).map(|it| scope.spawn(|| replay_each(it))));
        for _ in 0..5 {
            arena.sleep(SleepContents::Discard).unwrap();
            let left = mapped_chunks(&rig);
            arena.wake().unwrap();
            assert_eq!(left, 0);
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}
