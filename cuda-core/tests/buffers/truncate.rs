//! Giving a buffer's tail back.

use cuda_core::record::Recorder;
use cuda_core::{
    Arena, Budget, ErrorKind, Graph, MIB, MemoryResource, Metered, PlainDevice, Result, Stream,
};
use cuda_test_utils::{Fixture, Latch, fail_each_call, stream};
use rstest::rstest;

#[rstest]
fn the_tail_goes_back_to_the_arena_and_to_each_adaptor(
    stream: Fixture<Stream>,
    #[values(false, true)] is_recorded: bool,
) -> Result<()> {
    let arena = Arena::builder(stream.device()).cap(8 * MIB).build()?;
    let _recorder = is_recorded.then(|| Recorder::builder(stream.device()).start()).transpose()?;
    let budget = Budget::new(arena.clone(), 8 * MIB);
    let metered = Metered::new(budget.child(8 * MIB));
    let mut rows = metered.alloc::<u32>(&stream, 2 * MIB)?;
    stream.fill(&mut rows, 7)?;
    for (len, live) in [(MIB / 2, 2 * MIB), (MIB, 2 * MIB), (100, 512), (99, 512), (0, 256)] {
        let kept = len.min(rows.len());
        rows.truncate(len)?;
        assert_eq!((budget.used(), metered.stats().live), (4 * kept, 4 * kept));
        assert_eq!(arena.stats().live, live);
        let mut other = budget.alloc::<u8>(&stream, 6 * MIB)?;
        stream.fill(&mut other, 0)?;
        assert_eq!(stream.download(&rows)?, vec![7; kept]);
    }
    drop(rows);
    assert_eq!((budget.used(), metered.stats().live_allocations, arena.stats().live), (0, 0, 0));
    Ok(())
}

#[rstest]
fn the_tail_is_reused_only_after_its_readers(stream: Fixture<Stream>) -> Result<()> {
    let arena = Arena::builder(stream.device()).cap(2 * MIB).build()?;
    let reader = stream.device().new_stream()?;
    let mut rows = arena.alloc::<u8>(&stream, 2 * MIB)?;
    stream.fill(&mut rows, 7)?;
    let mut copy = reader.zeros::<u8>(2 * MIB)?;
    let latch = Latch::hold(&reader);
    reader.copy(&rows, &mut copy)?;
    rows.truncate(MIB)?;
    latch.release();
    let _tail = stream.zeros_in::<u8>(&arena, MIB)?;
    stream.synchronize()?;
    assert!(reader.download(&copy)?.iter().all(|&byte| byte == 7));
    Ok(())
}

#[rstest]
fn other_memory_is_shortened_and_stays_counted(stream: Fixture<Stream>) -> Result<()> {
    let budget = Budget::new(PlainDevice::new(), 4096);
    let mut rows = stream.upload_in(&budget, &[1u8, 2, 3, 4])?;
    rows.truncate(1)?;
    assert_eq!((stream.download(&rows)?, budget.used()), (vec![1], 4));
    drop(rows);
    assert_eq!(budget.used(), 0);
    Ok(())
}

#[rstest]
fn a_buffer_that_a_graph_holds_keeps_its_length(stream: Fixture<Stream>) -> Result<()> {
    let mut rows = stream.zeros::<u8>(4096)?;
    let graph = Graph::capture(stream.device(), |capture| capture.fill(&mut rows, 1))?;
    assert_eq!((rows.truncate(1).unwrap_err().kind(), rows.len()), (ErrorKind::InUse, 4096));
    drop(graph);
    rows.truncate(1)
}

#[rstest]
fn a_capture_shortens_its_temporaries_and_the_buffers_that_it_has_used(
    stream: Fixture<Stream>,
) -> Result<()> {
    let mut rows = stream.zeros::<u8>(4096)?;
    let (mut graph, (kept, later)) = Graph::builder(stream.device()).capture_with(|it| {
        let mut kept = it.alloc::<u8>(4096)?;
        it.fill(&mut rows, 7)?;
        it.copy(&rows, &mut kept)?;
        rows.truncate(2)?;
        kept.truncate(3)?;
        it.zeros::<u8>(2048).map(|later| (kept, later))
    })?;
    let beside = stream.zeros::<u8>(2048)?;
    graph.replay(&stream)?;
    assert_eq!((stream.download(&rows)?, stream.download(&kept)?), (vec![7; 2], vec![7; 3]));
    assert_eq!([stream.download(&later)?, stream.download(&beside)?], [[0; 2048]; 2]);
    Ok(())
}

#[test]
fn a_failed_call_leaves_the_first_elements() {
    fail_each_call(|sweep| {
        let device = sweep.rig().device();
        let (stream, reader) = (device.new_stream().unwrap(), device.new_stream().unwrap());
        let mut rows = stream.upload(&[7u8; 4096]).unwrap();
        reader.copy(&rows, &mut reader.alloc(4096).unwrap()).unwrap();
        sweep.attempt(|| rows.truncate(2)).unwrap();
        assert_eq!(stream.download(&rows).unwrap(), [7, 7]);
    });
}
