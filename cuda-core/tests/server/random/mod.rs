//! Threads take random steps over one arena, and check what they read against a model.
//!
//! A seed fixes each thread's steps, but not how the threads interleave.

mod checkpoints;
mod detours;
mod shared;
mod worker;

use std::panic::resume_unwind;
use std::thread;

use cuda_core::{MemoryResource, Result};
use rstest::rstest;

use self::shared::Shared;
use self::worker::Worker;
use crate::support::Server;

const THREADS: u32 = 4;
const STEPS: usize = 300;

#[rstest]
fn threads_streams_graphs_sleeps_callbacks_and_drops_keep_the_data_right(
    #[values(1, 2, 3, 4, 5, 6)] seed: u64,
) -> Result<()> {
    println!("seed {seed}");
    let server = Server::start()?;
    let ([stream], mut seeds) = (server.streams(), fastrand::Rng::with_seed(seed));
    let shared = Shared::new(&server, &stream)?;

    let increments = thread::scope(|scope| {
        let workers = Vec::from_iter((0..THREADS).map(|index| {
            let (server, shared, random) = (&server, &shared, seeds.fork());
            let thread = thread::Builder::new().name(format!("seed {seed}, worker {index}"));
            let work = move || Worker::new(server, shared, index, random)?.run(STEPS);
            thread.spawn_scoped(scope, work).unwrap()
        }));
        let join = |worker: thread::ScopedJoinHandle<'_, _>| {
            worker.join().unwrap_or_else(|panic| resume_unwind(panic))
        };
        workers.into_iter().map(join).sum::<Result<u32>>()
    })?;

    let arena = shared.check_and_drop(&stream, increments)?;
    // Once for the callbacks to run, and once for the frees of what they dropped.
    server.device.synchronize()?;
    server.device.synchronize()?;
    arena.trim()?;
    assert_eq!((arena.stats().live, arena.stats().reserved), (0, 0));
    Ok(())
}
