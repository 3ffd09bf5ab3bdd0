//! Work that a capture's closure gives to some other stream.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cuda_core::{Arena, ErrorKind, Flag, Graph, MIB, MemoryResource, OnPressure, Relief, Result};
use cuda_test_utils::{Rig, rig};
use rstest::rstest;

use crate::{LEN, set_up};

#[track_caller]
fn assert_all_refused<const N: usize>(outcomes: [Result<()>; N]) {
    for error in outcomes.map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::Capture);
        assert!(error.to_string().contains("outside_capture"), "{error}");
    }
}

#[rstest]
fn it_is_refused_and_the_capture_goes_on(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (device, flag) = (stream.device(), Flag::new(stream.device())?);
    let (input, mut output) = (stream.upload(&[1u32; LEN])?, stream.zeros::<u32>(LEN)?);
    let mut earlier = Graph::capture(device, |it| it.fill(&mut output, 9))?;
    let mut graph = Graph::capture(device, |capture| {
        assert_all_refused([
            kernels.add_pairs(&stream, &input, &input, &mut output),
            kernels.spin(&stream, std::time::Duration::ZERO),
            stream.copy(&input, &mut output),
            cuda_core::Event::timed(device)?.record(&stream),
            stream.fill(&mut output, 2),
            stream.upload_into(&[2; LEN], &mut output),
            stream.download(&input).map(drop),
            stream.acquire_mut(&mut output).map(drop),
            stream.signal(&flag, 1),
            stream.add_callback(drop),
            earlier.replay(&stream),
        ]);
        kernels.add_constant(capture, &mut output, 5)
    })?;
    graph.replay(&stream)?;
    assert_eq!((stream.download(&output)?, flag.load()), (vec![5; LEN], 0));
    Ok(())
}

#[rstest]
fn outside_capture_runs_it_once_on_purpose(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (mut once, mut each) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.outside_capture(|now| {
            kernels.add_constant(now, &mut once, 1)?;
            kernels.add_constant(&stream, &mut once, 1)
        })?;
        assert_all_refused([stream.fill(&mut once, 0)]);
        kernels.add_constant(capture, &mut each, 1)
    })?;
    (0..3).try_for_each(|_| graph.replay(&stream))?;
    assert_eq!([stream.download(&once)?, stream.download(&each)?], [[2; LEN], [3; LEN]]);
    assert!(stream.outside_capture(|now| *now == stream));
    Ok(())
}

#[rstest]
fn an_inner_capture_cannot_record_into_the_outer_one(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let mut words = stream.zeros::<u32>(LEN)?;
    let pool = cuda_core::GraphPool::builder(stream.device()).build()?;
    let mut graph = Graph::capture(stream.device(), |outer| {
        let mut inner = Graph::builder(stream.device()).pool(&pool).capture(|inner| {
            assert_all_refused([outer.fill(&mut words, 1)]);
            inner.fill(&mut words, 2)
        })?;
        outer.embed(&mut inner)
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&words)?, [2; LEN]);
    Ok(())
}

#[rstest]
fn other_threads_and_pressure_callbacks_use_their_streams_meanwhile(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let (words, has_spilled) = (stream.zeros::<u32>(LEN)?, Arc::new(AtomicBool::new(false)));
    let (theirs, spilled) = (stream.clone(), has_spilled.clone());
    let tight = OnPressure::new(Arena::builder(stream.device()).cap(2 * MIB).build()?, move |_| {
        spilled.store(theirs.download(&words).is_ok(), SeqCst);
        Relief::GiveUp
    });
    Graph::capture(stream.device(), |capture| {
        assert!(tight.alloc::<u8>(capture, 4 * MIB).is_err());
        std::thread::scope(|scope| scope.spawn(|| stream.zeros::<u8>(1).map(drop)).join().unwrap())
    })?;
    assert!(has_spilled.load(SeqCst));
    Ok(())
}
