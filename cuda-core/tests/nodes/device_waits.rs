//! Waits for the whole device, which must cover the graphs on green contexts' streams.

use std::sync::Arc;

use cuda_core::driver::GreenContext;
use cuda_core::{Device, Graph, Limit, Result, Stream, StreamPriority};
use cuda_test_utils::{Rig, require, rig};
use rstest::rstest;

use crate::{LEN, has_cuda, set_up};

fn of_partition(device: &Device) -> Result<Stream> {
    device.partition(&[16])?[0].new_stream()
}

fn of_another_library(device: &Device) -> Result<Stream> {
    let (groups, _) = device.context().device().multiprocessors()?.split(16, 1)?;
    let green = GreenContext::create(device.context(), &groups)?;
    // SAFETY: a pair drops its stream first, and the adopted stream keeps the pair.
    unsafe {
        let theirs = Arc::new((green.create_stream(StreamPriority::DEFAULT)?, green));
        device.adopt_stream(theirs.0.as_raw(), theirs.clone())
    }
}

#[rstest]
#[case::device(|device: &Device| device.synchronize())]
#[case::context(|device: &Device| Ok(device.context().synchronize()?))]
#[case::mark(|device: &Device| Ok(device.context().mark()?.synchronize()?))]
#[case::limit(|device: &Device| device.set_limit(Limit::Stack, device.limit(Limit::Stack)?).map(drop))]
fn a_graph_on_a_green_stream_has_finished_afterwards(
    rig: Rig,
    #[case] wait: fn(&Device) -> Result<()>,
    #[values(of_partition, of_another_library)] green_stream: fn(&Device) -> Result<Stream>,
    #[values(false, true)] drops_stream: bool,
) -> Result<()> {
    require!(has_cuda(&rig, 5), "needs CUDA 12.5");
    let (reader, kernels) = set_up(&rig)?;
    let (device, mut words) = (reader.device(), reader.zeros::<u32>(LEN)?);
    let done = cuda_core::Flag::new(device)?;
    let mut graph = Graph::capture(device, |capture| {
        let branch = capture.fork()?;
        kernels.spin(&branch, std::time::Duration::from_millis(20))?;
        kernels.add_constant(&branch, &mut words, 1)?;
        branch.signal(&done, 1)
    })?;
    let stream = green_stream(device)?;
    graph.replay(&stream)?;
    let _kept = (!drops_stream).then_some(stream);
    wait(device)?;
    assert_eq!(done.load(), 1);
    assert_eq!(reader.download(&words)?, [1; LEN]);
    Ok(())
}

/// Nothing in this graph makes the simulator run it early.
#[rstest]
fn a_read_after_the_devices_wait_is_not_stale(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 5), "needs CUDA 12.5");
    let (reader, kernels) = set_up(&rig)?;
    let (device, mut words) = (reader.device(), reader.zeros::<u32>(LEN)?);
    let mut graph = Graph::capture(device, |capture| {
        kernels.spin(capture, std::time::Duration::from_millis(20))?;
        kernels.add_constant(capture, &mut words, 1)
    })?;
    for (turn, stream) in (1..).zip([of_partition(device)?, of_another_library(device)?]) {
        graph.replay(&stream)?;
        device.synchronize()?;
        assert_eq!(reader.download(&words)?, [turn; LEN]);
    }
    Ok(())
}
