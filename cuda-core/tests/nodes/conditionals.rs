//! If, else, switch and while.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_core::{Error, ErrorKind, Event, Flag, Graph, GraphPool, MIB, Result};
use cuda_sys::CUresult;
use cuda_test_utils::sim::{DriverVersion, Machine};
use cuda_test_utils::{Latch, Rig, isolated, require, rig};
use rstest::rstest;

use crate::{LEN, assert_refused, has_cuda, set_up};

#[rstest]
fn each_replay_takes_the_arm_that_its_word_names(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 8), "needs CUDA 12.8");
    let (stream, kernels) = set_up(&rig)?;
    let (mut word, mut sum) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(LEN)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.fill(&mut sum, 0)?;
        capture.when(&word, |body| kernels.add_constant(body, &mut sum, 1))?;
        capture.when(&word, |_| Ok(()))?;
        capture.if_else(&word, |body, is_set| {
            kernels.add_constant(body, &mut sum, if is_set { 10 } else { 20 })
        })?;
        capture.switch(&word, 3, |body, arm| kernels.add_constant(body, &mut sum, 100 * (arm + 1)))
    })?;
    for (value, expected) in [(0, 120), (1, 211), (2, 311), (3, 11), (u32::MAX, 11), (0, 120)] {
        stream.fill(&mut word, value)?;
        graph.replay(&stream)?;
        assert_eq!(stream.download(&sum)?, [expected; LEN], "for {value}");
    }
    Ok(())
}

#[rstest]
fn a_loop_ends_at_its_flag_or_its_limit(rig: Rig, #[values(0, 1, 1000)] limit: u32) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let (mut left, mut turns) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.fill(&mut turns, 0)?;
        capture.repeat_while(&mut left, limit, |body, left| {
            kernels.add_constant(body, &mut turns, 1)?;
            kernels.add_constant(body, left, u32::MAX)
        })
    })?;
    for wanted in [0, 1, 1000, 1005, 2] {
        stream.fill(&mut left, wanted)?;
        graph.replay(&stream)?;
        assert_eq!(stream.download(&turns)?, [wanted.min(limit)]);
    }
    Ok(())
}

#[rstest]
fn conditionals_nest_with_work_around_them(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let (mut outer, mut sum) = (stream.upload(&[3u32])?, stream.zeros::<u32>(1)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.repeat_while(&mut outer, 10, |body, mut outer| {
            let mut inner = body.alloc::<u32>(1)?;
            body.copy(&outer, &mut inner)?;
            body.repeat_while(&mut inner, 10, |body, mut inner| {
                kernels.add_constant(body, &mut inner, u32::MAX)?;
                body.when(&inner, |body| kernels.add_constant(body, &mut sum, 100))?;
                kernels.add_constant(body, &mut sum, 1)
            })?;
            kernels.add_constant(&body.fork()?, &mut outer, u32::MAX)
        })
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [100 * (2 + 1) + (3 + 2 + 1)]);
    Ok(())
}

#[rstest]
fn a_temporary_that_is_dropped_in_a_loop_is_whole_on_every_turn(
    rig: Rig,
    #[values(false, true)] is_pooled: bool,
) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let (mut go, mut sum) = (stream.upload(&[1u32])?, stream.zeros::<u32>(LEN)?);
    let (builder, pool) =
        (Graph::builder(stream.device()), GraphPool::builder(stream.device()).build()?);
    let mut graph = if is_pooled { builder.pool(&pool) } else { builder }.capture(|capture| {
        let mut sevens = capture.alloc::<u32>(LEN)?;
        capture.fill(&mut sevens, 7)?;
        capture.repeat_while(&mut go, 3, |body, _| {
            let mut next = body.alloc::<u32>(LEN)?;
            kernels.add_pairs(body, &sum, &sevens, &mut next)?;
            drop(sevens);
            body.copy(&next, &mut sum)?;
            body.zeros::<u32>(LEN).map(drop)
        })?;
        capture.fork()?.zeros::<u32>(LEN).map(drop)
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [21; LEN]);
    Ok(())
}

#[rstest]
fn a_body_waits_for_an_event_from_before_a_nested_conditional(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let (word, mut sum) = (stream.upload(&[1u32])?, stream.zeros::<u32>(LEN)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.when(&word, |body| {
            kernels.add_constant(body, &mut sum, 1)?;
            let event = body.record_event()?;
            body.when(&word, |inner| kernels.add_constant(inner, &mut sum, 10))?;
            let branch = body.fork()?;
            branch.wait_event(&event)?;
            kernels.add_constant(&branch, &mut sum, 100)
        })
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [111; LEN]);
    Ok(())
}

#[rstest]
fn a_body_that_has_forked_holds_conditionals_on_any_branch(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let word = stream.upload(&[1u32])?;
    let (mut left, mut right) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        capture.when(&word, |body| {
            let branch = body.fork()?;
            kernels.add_constant(&branch, &mut left, 1)?;
            body.when(&word, |inner| kernels.add_constant(inner, &mut right, 10))?;
            kernels.add_constant(&branch, &mut left, 100)?;
            branch.when(&word, |inner| inner.copy(&left, &mut right))?;
            kernels.add_constant(&branch, &mut right, 1000)
        })
    })?;
    assert_eq!(stream.download(&left)?, [0; LEN], "a capture runs nothing");
    graph.replay(&stream)?;
    assert_eq!([stream.download(&left)?, stream.download(&right)?], [[101; LEN], [1101; LEN]]);
    Ok(())
}

#[rstest]
fn a_body_reuses_its_own_temporaries(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, _) = set_up(&rig)?;
    let (go, pool) = (stream.upload(&[1u32])?, GraphPool::builder(stream.device()).build()?);
    let _graph = Graph::builder(stream.device()).pool(&pool).capture(|capture| {
        capture.when(&go, |body| (0..20).try_for_each(|_| body.zeros::<u8>(2 * MIB).map(drop)))
    })?;
    assert_eq!(pool.stats().reserved, 2 * MIB);
    Ok(())
}

#[rstest]
fn the_graph_holds_and_orders_what_a_body_uses(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let (player, go) = (stream.fork()?, stream.upload(&[1u32])?);
    let (mut input, ones) = (stream.zeros::<u32>(LEN)?, stream.upload(&[1u32; LEN])?);
    let (mut middle, mut output) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    let mut graph = Graph::capture(stream.device(), |capture| {
        let (before, after) = (capture.fork()?, capture.fork()?);
        before.copy(&input, &mut middle)?;
        capture.when(&go, |body| kernels.add_pairs(body, &middle, &ones, &mut output))?;
        kernels.add_constant(&after, &mut output, 100)
    })?;
    drop((go, ones, middle));
    let _others = [stream.zeros::<u32>(1)?, stream.zeros(LEN)?, stream.zeros(LEN)?];
    graph.replay(&player)?;
    let latch = Latch::hold(&stream);
    stream.fill(&mut input, 5)?;
    graph.replay(&player)?;
    assert!(!player.is_idle()?);
    latch.release();
    assert_eq!(stream.download(&output)?, [106; LEN]);
    Ok(())
}

#[rstest]
fn what_a_body_may_not_do_is_refused_and_the_capture_goes_on(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let (go, mut sum) = (stream.upload(&[1u32])?, stream.zeros::<u32>(LEN)?);
    let (flag, mut timed) = (Flag::new(stream.device())?, Event::timed(stream.device())?);
    assert_refused(
        stream.when(&go, |_| Ok(())),
        ErrorKind::Capture,
        "needs the stream of a capture",
    );
    let mut graph = Graph::capture(stream.device(), |capture| {
        let (refused, mut escaped) =
            (|outcome, words| assert_refused::<()>(outcome, ErrorKind::Capture, words), None);
        refused(
            capture.when(&go, |_| capture.fill(&mut sum, 1)),
            "the stream that its closure is given",
        );
        refused(capture.when(&go, |body| body.wait(capture)), "another capture or body");
        refused(capture.when(&go, |body| body.signal(&flag, 1)), "a flag");
        refused(capture.when(&go, |body| timed.record(body)), "a timed event");
        refused(
            capture.when(&go, |body| body.zeros::<u8>(1).map(|it| escaped = Some(it))),
            "must be dropped",
        );
        refused(capture.fill(escaped.as_mut().unwrap(), 1), "temporary");
        assert_refused(capture.when(&sum, |_| Ok(())), ErrorKind::InvalidArgument, "one word");
        assert_refused(capture.switch(&go, 0, |_, _| Ok(())), ErrorKind::InvalidArgument, "arms");
        let failing = capture.when(&go, |body| {
            body.fill(&mut sum, 1000)?;
            Err(Error::new(ErrorKind::InUse, "my own"))
        });
        assert_refused(failing, ErrorKind::InUse, "my own");
        assert!(
            catch_unwind(AssertUnwindSafe(|| capture.when(&go, |_| panic!("my own")))).is_err()
        );
        capture.when(&go, |body| kernels.add_constant(body, &mut sum, 3))
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&sum)?, [3; LEN]);
    Ok(())
}

#[test]
fn a_body_that_another_library_ruins_is_an_error_and_no_crash() {
    isolated(|| {
        let rig = rig();
        require!(has_cuda(&rig, 3), "needs CUDA 12.3");
        let (stream, _) = set_up(&rig).unwrap();
        let (go, mut sum) = (stream.upload(&[1u32]).unwrap(), stream.zeros::<u32>(LEN).unwrap());
        let ruined = Graph::capture(stream.device(), |capture| {
            capture.when(&go, |body| {
                body.fill(&mut sum, 1)?;
                // SAFETY: the call takes no arguments.
                let wait = || unsafe { body.device().driver().api().cuCtxSynchronize() };
                let refusal = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
                assert_eq!(body.device().context().with_current(wait)?.unwrap(), refusal);
                Ok(())
            })
        });
        assert_eq!(ruined.unwrap_err().kind(), ErrorKind::Capture);
        let whole =
            Graph::capture(stream.device(), |it| it.when(&go, |body| body.fill(&mut sum, 2)));
        whole.unwrap().replay(&stream).unwrap();
        assert_eq!(stream.download(&sum).unwrap(), [2; LEN]);
    });
}

#[rstest]
fn threads_record_bodies_on_branches_of_one_capture(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, kernels) = set_up(&rig)?;
    let go = stream.upload(&[1u32])?;
    let mut sums = (0..4).map(|_| stream.zeros::<u32>(LEN)).collect::<Result<Vec<_>>>()?;
    let mut graph = Graph::capture(stream.device(), |capture| {
        std::thread::scope(|scope| {
            for sum in &mut sums {
                let (branch, go, kernels) = (capture.fork().unwrap(), &go, &kernels);
                scope.spawn(move || {
                    for _ in 0..10 {
                        branch.when(go, |body| kernels.add_constant(body, &mut *sum, 1)).unwrap();
                        kernels.add_constant(&branch, &mut *sum, 10).unwrap();
                    }
                });
            }
        });
        Ok(())
    })?;
    graph.replay(&stream)?;
    sums.iter().try_for_each(|sum| stream.download(sum).map(|sum| assert_eq!(sum, [110; LEN])))
}

#[rstest]
#[case::none(2, "12.3")]
#[case::no_else(7, "12.8")]
fn an_old_driver_fails_that_call_alone(#[case] minor: u16, #[case] needed: &str) -> Result<()> {
    let rig =
        Rig::simulated(Machine::builder().driver_version(DriverVersion::new(12, minor)).build());
    let stream = rig.device().new_stream()?;
    let mut word = stream.zeros::<u32>(1)?;
    let mut graph = Graph::capture(stream.device(), |capture| {
        let outcome =
            capture.when(&word, |_| Ok(())).and_then(|()| capture.if_else(&word, |_, _| Ok(())));
        assert!(outcome.as_ref().unwrap_err().to_string().contains(&format!("12.{minor}")));
        assert_refused(outcome, ErrorKind::DriverTooOld, needed);
        capture.fill(&mut word, 4)
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&word)?, [4]);
    Ok(())
}
