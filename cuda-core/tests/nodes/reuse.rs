//! Which branches and bodies of a graph share temporaries.

use cuda_core::{Buffer, Graph, GraphPool, MIB, MemoryResource, OutOfMemoryCause, Result, Stream};
use cuda_test_utils::{Rig, require, rig};
use rstest::rstest;

use crate::{has_cuda, set_up};

const LAYERS: u32 = 32;
const BYTES: usize = 4 * MIB;

fn temporary(stream: &Stream, bytes: usize) -> Result<Buffer<u32>> {
    let mut words = stream.alloc(bytes / 4)?;
    stream.fill(words.slice_mut(..64)?, 1).map(|()| words)
}

fn layer(stream: &Stream) -> Result<()> {
    temporary(stream, BYTES).map(drop)
}

/// What a pool holds for the graph, which is replayed so that the simulator looks for races.
fn held(rig: &Rig, record: impl FnOnce(&Stream) -> Result<()>) -> Result<usize> {
    let stream = rig.device().new_stream()?;
    let pool = GraphPool::builder(stream.device()).build()?;
    Graph::builder(stream.device()).pool(&pool).capture(record)?.replay(&stream)?;
    Ok(pool.stats().reserved)
}

fn joined_by_a_wait(root: &Stream, _: &mut Buffer<u32>) -> Result<()> {
    let branch = root.fork()?;
    layer(&branch)?;
    root.wait(&branch)
}

fn joined_by_an_event(root: &Stream, _: &mut Buffer<u32>) -> Result<()> {
    let branch = root.fork()?;
    layer(&branch)?;
    root.wait_event(&branch.record_event()?)
}

fn consumed_by_the_parent(root: &Stream, output: &mut Buffer<u32>) -> Result<()> {
    let branch = root.fork()?;
    let words = temporary(&branch, BYTES)?;
    root.copy(words.slice(..1)?, output)?;
    // Work that is never joined does not keep the temporary.
    branch.fill(&mut branch.device().alloc::<u32>(&branch, 1)?, 0)
}

fn nested_and_lent_to_a_library(root: &Stream, _: &mut Buffer<u32>) -> Result<()> {
    let outer = root.fork()?;
    let inner = outer.fork()?;
    let mut words = temporary(&inner, BYTES)?;
    inner.acquire_mut(&mut words)?;
    outer.wait(&inner)?;
    root.wait(&outer)
}

fn taking_turns_with_the_parent(root: &Stream, output: &mut Buffer<u32>) -> Result<()> {
    layer(root)?;
    joined_by_a_wait(root, output)
}

#[rstest]
fn forks_one_after_another_cost_what_one_does(
    rig: Rig,
    #[values(
        joined_by_a_wait,
        joined_by_an_event,
        consumed_by_the_parent,
        nested_and_lent_to_a_library,
        taking_turns_with_the_parent
    )]
    step: fn(&Stream, &mut Buffer<u32>) -> Result<()>,
) -> Result<()> {
    let mut output = rig.device().new_stream()?.zeros(1)?;
    assert_eq!(held(&rig, |root| (0..LAYERS).try_for_each(|_| step(root, &mut output)))?, BYTES);
    Ok(())
}

#[rstest]
fn forks_of_growing_sizes_cost_what_the_largest_does(rig: Rig) -> Result<()> {
    let held = held(&rig, |root| {
        (1..=12).try_for_each(|size| {
            let branch = root.fork()?;
            temporary(&branch, size * 2 * MIB)?;
            root.wait(&branch)
        })
    })?;
    assert_eq!(held, 24 * MIB);
    Ok(())
}

#[rstest]
fn forks_that_run_at_once_stay_apart_and_fill_a_cap_exactly(
    rig: Rig,
    #[values(false, true)] has_threads: bool,
) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let options = Graph::builder(stream.device()).cap(4 * BYTES);
    let round = |root: &Stream, width: usize| {
        let branches = (0..width).map(|_| root.fork()).collect::<Result<Vec<_>>>()?;
        if has_threads {
            std::thread::scope(|scope| {
                let threads = Vec::from_iter(branches.iter().map(|it| scope.spawn(|| layer(it))));
                threads.into_iter().try_for_each(|thread| thread.join().unwrap())
            })?;
        } else {
            branches.iter().try_for_each(layer)?;
        }
        branches.iter().try_for_each(|branch| root.wait(branch))
    };
    options.clone().capture(|root| (0..8).try_for_each(|_| round(root, 4)))?.replay(&stream)?;
    let error = options.capture(|root| round(root, 5)).unwrap_err();
    assert_eq!(error.out_of_memory().unwrap().cause, OutOfMemoryCause::CapReached, "{error}");
    Ok(())
}

#[rstest]
fn bodies_and_arms_cost_what_one_does(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 8), "needs CUDA 12.8");
    let (stream, _) = set_up(&rig)?;
    let mut word = stream.upload(&[1u32])?;
    let held_by_all = held(&rig, |root| {
        layer(root)?;
        (0..LAYERS).try_for_each(|_| root.when(&word, layer))?;
        root.switch(&word, LAYERS, |arm, _| layer(arm))?;
        root.if_else(&word, |arm, _| arm.when(&word, |inner| layer(&inner.fork()?)))?;
        layer(&root.fork()?)
    })?;
    assert_eq!(held_by_all, BYTES);
    let held_by_loops = held(&rig, |root| {
        (0..LAYERS).try_for_each(|_| root.repeat_while(&mut word, 2, |body, _| layer(body)))
    })?;
    // A loop counts its turns in a small temporary.
    assert_eq!(held_by_loops, BYTES + 2 * MIB);
    Ok(())
}

#[rstest]
fn bodies_on_parallel_branches_stay_apart(rig: Rig) -> Result<()> {
    require!(has_cuda(&rig, 3), "needs CUDA 12.3");
    let (stream, _) = set_up(&rig)?;
    let word = stream.upload(&[1u32])?;
    let held = held(&rig, |root| {
        layer(root)?;
        [root.fork()?, root.fork()?].iter().try_for_each(|branch| branch.when(&word, layer))
    })?;
    assert_eq!(held, 2 * BYTES);
    Ok(())
}

#[rstest]
fn raw_work_after_a_join_keeps_its_temporary(rig: Rig) -> Result<()> {
    let stream = rig.device().new_stream()?;
    let mut output = stream.zeros::<u32>(64)?;
    let mut graph = Graph::capture(stream.device(), |root| {
        let branch = root.fork()?;
        let mut words = branch.alloc::<u32>(64)?;
        let address = branch.acquire_mut(&mut words)?;
        root.wait(&branch)?;
        // SAFETY: the stream outlives the handle, and has acquired these 64 words.
        unsafe {
            let raw =
                cuda_core::driver::Stream::borrow_raw(root.device().context(), branch.as_raw());
            raw.fill_u32(address, 9, 64)?;
        }
        drop(words);
        root.copy(&temporary(root, 256)?, &mut output)
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&output)?, [1; 64]);
    Ok(())
}
