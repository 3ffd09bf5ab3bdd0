//! Uses of elements that have no memory of their own.

use cuda_core::{ErrorKind, Graph, Result, Rows, Stream, VirtualBuffer};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::sim::{FindingKind, Machine};
use cuda_test_utils::{Fixture, Rig, stream};
use rstest::rstest;

use crate::support::*;

const WORDS: usize = CHUNK / 4;

/// Three chunks, of which the middle one is not committed.
fn with_gap(stream: &Stream) -> Result<VirtualBuffer<u32>> {
    let mut buffer = VirtualBuffer::builder(stream).reserve_elements(3 * WORDS).build()?;
    buffer.grow(3 * WORDS)?;
    buffer.decommit(WORDS..2 * WORDS).map(|()| buffer)
}

#[track_caller]
fn uncommitted<T: std::fmt::Debug>(outcome: Result<T>) {
    refused(outcome, ErrorKind::InvalidArgument, "not committed");
}

#[rstest]
fn copies_fills_and_downloads_are_refused_and_change_nothing(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (mut buffer, mut pair) = (with_gap(&stream)?, stream.upload(&[1u32, 2])?);
    let edge = WORDS - 1..WORDS + 1;
    stream.fill(buffer.slice_mut(..WORDS)?, 7)?;
    for stream in [&*stream, &stream.fork()?] {
        uncommitted(stream.fill(&mut buffer, 1));
        uncommitted(stream.upload_into(&[1, 2], buffer.slice_mut(edge.clone())?));
        uncommitted(stream.upload_many([(&[1, 2][..], buffer.slice_mut(edge.clone())?)]));
        uncommitted(stream.copy(&pair, buffer.slice_mut(edge.clone())?));
        uncommitted(stream.copy_batch([(buffer.slice(edge.clone())?, &mut pair)]));
        uncommitted(stream.copy_2d(&pair, &mut buffer, Rows::new(1, 2).target_pitch(WORDS)));
        uncommitted(stream.download(buffer.slice(edge.clone())?));
    }
    assert_eq!(stream.download(buffer.slice(WORDS - 1..WORDS)?)?, [7]);
    // Rows may pass over the gap.
    stream.copy_2d(&pair, &mut buffer, Rows::new(1, 2).target_pitch(2 * WORDS))?;
    assert_eq!(stream.download(buffer.slice(2 * WORDS..=2 * WORDS)?)?, [2]);
    buffer.commit(..)?;
    assert_eq!(stream.download(buffer.slice(edge)?)?, [7, 0]);
    Ok(())
}

#[rstest]
fn a_replay_is_refused_while_it_would_fill_such_elements(
    stream: Fixture<Stream>,
    #[values(false, true)] is_embedded: bool,
) -> Result<()> {
    let (mut buffer, slot) = (with_gap(&stream)?, WORDS..WORDS + 4);
    let mut graph =
        Graph::capture(stream.device(), |it| it.fill(buffer.slice_mut(slot.clone())?, 5))?;
    if is_embedded {
        graph = Graph::capture(stream.device(), |it| it.embed(&mut graph))?;
    }
    for _ in 0..2 {
        uncommitted(graph.replay(&stream));
        buffer.commit(slot.clone())?;
        graph.replay(&stream)?;
        buffer.decommit(..WORDS)?;
        graph.replay(&stream)?;
        assert_eq!(stream.download(buffer.slice(slot.clone())?)?, [5; 4]);
        buffer.decommit(..)?;
    }
    Ok(())
}

#[test]
fn the_simulator_reports_a_kernel_that_touches_them() -> Result<()> {
    let rig = Rig::simulated(Machine::new());
    let (stream, kernels) = (rig.device().new_stream()?, Kernels::load(&rig)?);
    let (mut buffer, machine) = (with_gap(&stream)?, rig.machine().unwrap());
    // SAFETY: the kernel stays within the first four words, which are committed.
    unsafe {
        stream.launch(
            &kernels.add_constant,
            cuda_core::Grid::for_len(4),
            (&mut buffer, 1u32, 4u64),
        )?
    };
    assert_eq!(machine.findings(), []);
    kernels.add_constant(&stream, buffer.slice_mut(WORDS..WORDS + 4)?, 1)?;
    let kinds = Vec::from_iter(machine.take_findings().iter().map(|finding| finding.kind));
    assert!(
        !kinds.is_empty() && kinds.iter().all(|&it| it == FindingKind::Uncommitted),
        "{kinds:?}"
    );
    buffer.commit(..)?;
    kernels.add_constant(&stream, buffer.slice_mut(WORDS..WORDS + 4)?, 1)
}
