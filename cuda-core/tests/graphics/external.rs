use std::io::Read;

use cuda_core::ErrorKind::{Capture, InUse, InvalidArgument};
use cuda_core::interop::external::{Dedication, ExternalMemory, Semaphore, SemaphoreKind};
use cuda_core::{Buffer, Graph, MIB, Result, Stream, TextureBuffer};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::sim::{FindingKind, Machine};
use cuda_test_utils::{Latch, Rig, require, rig};
use rstest::rstest;

use crate::exporter::{Exporter, copy_of};
use crate::support::{Outcome, assert_refused};

const BYTES: usize = 2 * MIB;

impl Exporter {
    /// Two descriptors of the same memory.
    fn memory_twice(&self, dedication: Dedication) -> [ExternalMemory; 2] {
        let memory = self.memory(BYTES, dedication);
        [copy_of(&memory), memory]
    }

    fn imported(&self, stream: &Stream, kind: SemaphoreKind) -> Result<Semaphore> {
        // SAFETY: it is of that kind, and each test queues one signal for each wait, before it.
        unsafe { Semaphore::import(stream.device(), self.semaphore(kind), kind) }
    }
}

fn import(memory: ExternalMemory, stream: &Stream) -> Result<Buffer<u32>> {
    // SAFETY: it is an export, or is refused.
    unsafe { memory.import(stream) }
}

macro_rules! exporter {
    ($rig:expr) => {{
        let exporter = Exporter::of(&$rig);
        if let Some(Exporter::Real(_)) = exporter {
            $rig.allow_leaks();
        }
        require!(exporter.is_some(), "needs Vulkan");
        exporter.unwrap()
    }};
}

#[rstest]
fn two_queues_take_turns_with_no_host_wait(
    #[values(Dedication::Dedicated, Dedication::General)] dedication: Dedication,
) -> Outcome {
    const FRAMES: u64 = 100;
    let rig = rig();
    let exporter = exporter!(rig);
    let kernels = Kernels::load(&rig)?;
    let streams = [rig.device().new_stream()?, rig.device().new_stream()?];
    let [ours, theirs] = exporter.memory_twice(dedication);
    let mut frames = [import(ours, &streams[0])?, import(theirs, &streams[1])?];
    assert_eq!(frames[0].len(), BYTES / 4);
    let turn = exporter.imported(&streams[0], SemaphoreKind::Timeline)?;
    streams[0].fill(&mut frames[0], 0)?;
    rig.calls().clear();
    for value in 0..2 * FRAMES {
        let stream = &streams[value as usize % 2];
        let frame = &mut frames[value as usize % 2];
        stream.wait_semaphore(&turn, value, (&mut *frame,))?;
        kernels.add_constant(stream, frame.slice_mut(..8)?, 1)?;
        stream.signal_semaphore(&turn, value + 1, (frame,))?;
    }
    assert!(!rig.calls().names().iter().any(|name| name.ends_with("Synchronize")));
    assert_eq!(streams[1].download(frames[1].slice(..8)?)?, [2 * FRAMES as u32; 8]);
    Ok(())
}

#[test]
fn memory_that_is_handed_over_is_ordered_on_every_stream() -> Outcome {
    let rig = rig();
    let exporter = exporter!(rig);
    let [writer, signaller, waiter, reader] = [(); 4].map(|()| rig.device().new_stream().unwrap());
    let [ours, theirs] = exporter.memory_twice(Dedication::General);
    let mut ours = import(ours, &reader)?;
    let mut theirs = import(theirs, &signaller)?;
    let turn = exporter.imported(&waiter, SemaphoreKind::Binary)?;
    let latch = Latch::hold(&writer);
    writer.fill(&mut theirs, 7)?;
    signaller.signal_semaphore(&turn, None, (&mut theirs,))?;
    waiter.wait_semaphore(&turn, None, (&mut ours,))?;
    drop(turn);
    assert_eq!(rig.calls().count_of("cuDestroyExternalSemaphore"), 0);
    let last = ours.slice(BYTES / 4 - 1..)?;
    assert_eq!(latch.assert_blocks(|| reader.download(last))?, [7]);
    rig.device().synchronize()?;
    assert_eq!(rig.calls().count_of("cuDestroyExternalSemaphore"), 1);
    Ok(())
}

#[test]
fn a_graph_waits_and_signals_and_keeps_its_semaphores() -> Outcome {
    let rig = rig();
    let exporter = exporter!(rig);
    let kernels = Kernels::load(&rig)?;
    let [stream, other] = [(); 2].map(|()| rig.device().new_stream().unwrap());
    let [ours, theirs] = exporter.memory_twice(Dedication::General);
    let mut ours = import(ours, &stream)?;
    let mut theirs = import(theirs, &other)?;
    let ready = exporter.imported(&stream, SemaphoreKind::Binary)?;
    let done = exporter.imported(&stream, SemaphoreKind::Binary)?;
    let mut graph = Graph::capture(stream.device(), |inside| {
        inside.wait_semaphore(&ready, None, (&mut ours,))?;
        kernels.add_constant(inside, ours.slice_mut(..1)?, 1)?;
        inside.signal_semaphore(&done, None, (&mut ours,))
    })?;
    drop(ours);
    for value in [10, 20, 30] {
        other.fill(theirs.slice_mut(..1)?, value)?;
        other.signal_semaphore(&ready, None, (&mut theirs,))?;
        graph.replay(&stream)?;
        other.wait_semaphore(&done, None, (&mut theirs,))?;
        assert_eq!(other.download(theirs.slice(..1)?)?, [value + 1]);
    }
    drop((ready, done));
    rig.device().synchronize()?;
    assert_eq!(rig.calls().count_of("cuDestroyExternalSemaphore"), 0);
    Ok(())
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum InPartition {
    Directly,
    Captured,
    Replayed,
}

/// The driver refuses a semaphore on a green context's stream.
#[rstest]
fn a_partitions_stream_takes_its_turn(
    #[values(InPartition::Directly, InPartition::Captured, InPartition::Replayed)] how: InPartition,
) -> Outcome {
    let rig = rig();
    require!(rig.driver().version() >= cuda_core::Version::new(12, 5), "needs CUDA 12.5");
    let exporter = exporter!(rig);
    let kernels = Kernels::load(&rig)?;
    let partition = rig.device().partition(&[8])?.remove(0);
    let [stream, other] = [partition.new_stream()?, rig.device().new_stream()?];
    let [ours, theirs] = exporter.memory_twice(Dedication::General);
    let mut ours = import(ours, &stream)?;
    let mut theirs = import(theirs, &other)?;
    let ready = exporter.imported(&stream, SemaphoreKind::Binary)?;
    let done = exporter.imported(&stream, SemaphoreKind::Binary)?;
    let mut turn = |stream: &Stream| {
        stream.wait_semaphore(&ready, None, ())?;
        kernels.add_constant(stream, ours.slice_mut(..1)?, 1)?;
        stream.signal_semaphore(&done, None, ())
    };
    let builder = Graph::builder(stream.device());
    let mut graph = match how {
        InPartition::Directly => None,
        InPartition::Captured => Some(builder.partition(&partition).capture(&mut turn)?),
        InPartition::Replayed => Some(builder.capture(&mut turn)?),
    };
    for value in [10, 20, 30] {
        kernels.spin(&other, std::time::Duration::from_millis(1))?;
        other.fill(theirs.slice_mut(..1)?, value)?;
        other.signal_semaphore(&ready, None, (&mut theirs,))?;
        graph.as_mut().map_or_else(|| turn(&stream), |graph| graph.replay(&stream))?;
        other.wait_semaphore(&done, None, (&mut theirs,))?;
        assert_eq!(other.download(theirs.slice(..1)?)?, [value + 1]);
    }
    Ok(())
}

#[test]
fn a_wrong_use_of_a_semaphore_is_refused() -> Outcome {
    let rig = rig();
    let exporter = exporter!(rig);
    let stream = rig.device().new_stream()?;
    let binary = exporter.imported(&stream, SemaphoreKind::Binary)?;
    let timeline = exporter.imported(&stream, SemaphoreKind::Timeline)?;
    let buffer = stream.zeros::<u32>(1)?;
    assert_refused(stream.signal_semaphore(&binary, 1, ()), InvalidArgument, "takes `None`");
    assert_refused(stream.wait_semaphore(&timeline, None, ()), InvalidArgument, "takes a value");
    assert_refused(stream.wait_semaphore(&timeline, 0, (&buffer,)), InvalidArgument, "`&mut`");
    assert_refused(stream.signal_semaphore(&timeline, 1, (&buffer,)), InvalidArgument, "`&mut`");
    if rig.driver().version() >= cuda_core::Version::new(12, 4) {
        let graph = Graph::capture(stream.device(), |inside| {
            inside.when(&buffer, |body| body.wait_semaphore(&timeline, 0, ()))
        });
        assert_refused(graph, Capture, "semaphore");
    }
    Ok(())
}

#[test]
fn memory_that_is_smaller_than_it_claims_is_refused() -> Outcome {
    let rig = rig();
    let exporter = exporter!(rig);
    let stream = rig.device().new_stream()?;
    for (memory, bytes) in
        exporter.memory_twice(Dedication::General).into_iter().zip([2 * BYTES, 0])
    {
        let outcome = import(ExternalMemory { bytes, ..memory }, &stream);
        assert_refused(outcome, InvalidArgument, &format!("not {bytes} bytes"));
    }
    Ok(())
}

/// The driver closes the descriptor after one of these failures, and not after the other.
#[test]
fn a_descriptor_that_is_refused_is_closed_once() -> Outcome {
    let stream = cuda_test_utils::stream();
    let (mut reader, writer) = std::io::pipe()?;
    let [descriptor, other] = [writer.try_clone()?, writer].map(Into::into);
    let memory = ExternalMemory { descriptor, bytes: BYTES, dedication: Dedication::General };
    assert_refused(import(memory, &stream), InvalidArgument, "this device's memory");
    // SAFETY: it is refused.
    let semaphore = unsafe { Semaphore::import(stream.device(), other, SemaphoreKind::Binary) };
    assert_refused(semaphore, InvalidArgument, "not a Binary semaphore");
    // This ends only when no descriptor can write. A debug build aborts on a second close.
    assert_eq!(reader.read(&mut [0])?, 0);
    Ok(())
}

#[test]
fn shared_memory_is_in_the_report_and_its_drop_waits() -> Outcome {
    let rig = rig();
    let exporter = exporter!(rig);
    let stream = rig.device().new_stream()?;
    let [memory, _] = exporter.memory_twice(Dedication::Dedicated);
    let mut theirs = import(memory, &stream)?;
    let (mut ours, export) = ExternalMemory::allocate::<u32>(&stream, 3)?;
    assert_eq!((ours.len(), export.bytes), (3, BYTES));
    let holders = rig.device().memory_report()?.holders;
    assert_eq!(
        holders.iter().filter(|it| it.name.contains("another API") && it.bytes() == BYTES).count(),
        2
    );
    let latch = Latch::hold(&stream);
    stream.fill(&mut theirs, 5)?;
    stream.copy(theirs.slice(..3)?, &mut ours)?;
    latch.assert_blocks(|| theirs.close())?;
    assert_eq!(stream.download(&ours)?, [5; 3]);
    Ok(())
}

#[test]
fn shared_memory_is_not_moved_for_a_texture() -> Outcome {
    let stream = cuda_test_utils::stream();
    let (ours, _export) = ExternalMemory::allocate::<u32>(&stream, 128)?;
    let (aligned, other) = ours.split_at(64)?;
    let address = aligned.address();
    assert_eq!(TextureBuffer::new(&stream, stream.device(), aligned)?.view().address(), address);
    let refused = TextureBuffer::new(&stream, stream.device(), other);
    assert_refused(refused.map_err(Into::into), InUse, "TextureBuffer::alloc");
    Ok(())
}

#[test]
fn an_import_on_a_full_device_gets_idle_memory() -> Outcome {
    let rig = rig();
    let exporter = exporter!(rig);
    let stream = rig.device().new_stream()?;
    let [memory, _] = exporter.memory_twice(Dedication::General);
    drop(stream.alloc::<u8>(8 * MIB)?);
    rig.calls()
        .fail_once("cuExternalMemoryGetMappedBuffer", cuda_core::driver::ErrorCode::OUT_OF_MEMORY);
    assert_eq!(import(memory, &stream)?.len(), BYTES / 4);
    Ok(())
}

#[test]
fn the_simulator_finds_a_missing_semaphore_and_a_wrong_dedication() -> Outcome {
    let machine = Machine::new();
    let rig = Rig::simulated(machine.clone());
    let streams = [rig.device().new_stream()?, rig.device().new_stream()?];
    let memories = Exporter::Simulated(machine.clone()).memory_twice(Dedication::Dedicated);
    let mut frames = Vec::new();
    for (memory, dedication) in
        memories.into_iter().zip([Dedication::Dedicated, Dedication::General])
    {
        frames.push(import(ExternalMemory { dedication, ..memory }, &streams[frames.len()])?);
    }
    for (stream, frame) in streams.iter().zip(&mut frames) {
        stream.fill(frame, 1)?;
    }
    let kinds = Vec::from_iter(machine.take_findings().iter().map(|finding| finding.kind));
    assert_eq!(kinds, [FindingKind::IllegalAccess, FindingKind::Race]);
    Ok(())
}
