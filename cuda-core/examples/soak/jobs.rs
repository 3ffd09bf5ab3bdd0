//! The things that a thread does, each with a check of the data.

use std::os::unix::net::UnixStream;

use clap::ValueEnum;
use cuda_core::share::Export;
use cuda_core::{
    Access, Arena, ErrorKind, Graph, HandleTypes, KIB, MIB, MemoryResource, Pool, SleepContents,
    VirtualBuffer,
};
use cuda_test_utils::block_on;
use cuda_test_utils::kernels::pattern;

use crate::serving::Tenant;
use crate::spilling::spill;
use crate::worker::{Patterned, Worker, lock};
use crate::{Outcome, full};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Mix {
    /// Mostly arenas, as in a server.
    All,
    /// Mostly short-lived pools, while one more thread keeps waiting for the others' streams.
    Pools,
    /// The model server alone: every feature together, in one arena that is full and sleeps.
    Serving,
    /// Spillable buffers alone: through pinned memory and a file, with cancellations, at a full cap.
    Spilling,
    /// An arena whose cap the threads keep 95% full, beside the server and spilling. It has 16 threads unless told otherwise.
    Full,
}

pub(crate) struct Job {
    pub(crate) name: &'static str,
    /// How often it is drawn in each [`Mix`], relative to the others.
    weights: [usize; 5],
    pub(crate) run: fn(&mut Worker<'_>) -> Outcome,
}

pub(crate) const JOBS: [Job; 18] = [
    Job { name: "default arena", weights: [24, 0, 0, 0, 0], run: default_arena },
    Job { name: "capped arena", weights: [24, 1, 0, 0, 0], run: capped_arena },
    Job { name: "handing over", weights: [12, 2, 0, 0, 0], run: hand_over },
    Job { name: "pinned cache", weights: [8, 0, 0, 0, 0], run: pinned_cache },
    Job { name: "upload, download", weights: [6, 0, 0, 0, 0], run: transfer },
    Job { name: "virtual buffer", weights: [8, 0, 0, 0, 0], run: virtual_buffer },
    Job { name: "passing stream", weights: [3, 2, 0, 0, 0], run: passing_stream },
    Job { name: "awaiting", weights: [2, 2, 0, 0, 0], run: awaiting },
    Job { name: "pool", weights: [2, 9, 0, 0, 0], run: pool },
    Job { name: "graph", weights: [2, 0, 0, 0, 0], run: graph },
    Job { name: "virtual export", weights: [2, 0, 0, 0, 0], run: virtual_export },
    Job { name: "pool export", weights: [1, 5, 0, 0, 0], run: pool_export },
    Job { name: "sleeping arena", weights: [1, 1, 0, 0, 0], run: sleeping_arena },
    Job { name: "new stream", weights: [1, 0, 0, 0, 0], run: |worker| worker.replace_stream() },
    Job { name: "serving", weights: [12, 0, 100, 0, 2], run: serving },
    Job { name: "passing partition", weights: [1, 0, 1, 0, 0], run: passing_partition },
    Job { name: "spilling", weights: [2, 0, 0, 1, 1], run: spill },
    Job { name: "full arena", weights: [6, 0, 0, 0, 8], run: full::replace_some },
];

impl Mix {
    /// Indices in [`JOBS`], each as many times as its weight.
    pub(crate) fn deck(self) -> Vec<usize> {
        (0..JOBS.len()).flat_map(|job| vec![job; JOBS[job].weights[self as usize]]).collect()
    }
}

/// A virtual buffer that holds the pattern for `seed`.
pub(crate) struct Growing {
    words: VirtualBuffer<u32>,
    seed: u32,
}

fn fresh(worker: &mut Worker<'_>, from: impl MemoryResource, most: usize) -> Outcome<Patterned> {
    let words = from.alloc(&worker.stream()?, worker.len(most))?;
    worker.patterned(words)
}

fn check_on_host(words: &[u32], seed: u32) -> Outcome {
    match words.iter().enumerate().find(|&(index, &word)| word != pattern(seed, index)) {
        Some((index, word)) => {
            Err(format!("WRONG WORDS: {word:#x} at {index} of {} on the host", words.len()).into())
        }
        None => Ok(()),
    }
}

fn default_arena(worker: &mut Worker<'_>) -> Outcome {
    let words = worker.stream()?.alloc(worker.len(8 * MIB))?;
    let buffer = worker.patterned(words)?;
    if worker.random.u8(..64) == 0 {
        worker.common.device.trim()?;
    }
    worker.hold(buffer)
}

fn capped_arena(worker: &mut Worker<'_>) -> Outcome {
    let outcome = worker.common.tight.alloc(&worker.stream()?, worker.len(8 * MIB));
    let Some(words) = worker.unless_full(outcome)? else { return Ok(()) };
    let buffer = worker.patterned(words)?;
    worker.hold(buffer)
}

/// Leaves a buffer with its work still queued, and checks and rewrites one that was left earlier.
fn hand_over(worker: &mut Worker<'_>) -> Outcome {
    let mut mailbox = lock(&worker.common.mailbox);
    let received = mailbox.pop();
    mailbox.extend(worker.take_one());
    drop(mailbox);
    let Some(Patterned { words, seed }) = received else { return Ok(()) };
    worker.check(words.view(), seed)?;
    let rewritten = worker.patterned(words)?;
    worker.hold(rewritten)
}

fn pinned_cache(worker: &mut Worker<'_>) -> Outcome {
    let (stream, len, seed) = (worker.stream()?, worker.len(3 * MIB), worker.random.u32(..));
    let outcome = worker.common.pinned.alloc::<u32>(&stream, len);
    let Some(mut pinned) = worker.unless_full(outcome)? else { return Ok(()) };
    pinned
        .host_slice_mut()?
        .iter_mut()
        .enumerate()
        .for_each(|(at, word)| *word = pattern(seed, at));
    let mut words = stream.alloc(len)?;
    stream.copy(&pinned, &mut words)?;
    if worker.random.bool() {
        worker.check(words.view(), seed)?;
        let buffer = worker.patterned(words)?;
        worker.stream()?.copy(&buffer.words, &mut pinned)?;
        return check_on_host(pinned.host_slice()?, buffer.seed);
    }
    drop(pinned);
    worker.hold(Patterned { words, seed })
}

/// The largest of these are shared out among threads.
fn transfer(worker: &mut Worker<'_>) -> Outcome {
    let (len, seed) = (worker.len(12 * MIB), worker.random.u32(..));
    let mut source: Vec<u32> = (0..len).map(|index| pattern(seed, index)).collect();
    let words = worker.stream()?.upload(&source)?;
    source.fill(0);
    worker.check(words.view(), seed)?;
    let buffer = worker.patterned(words)?;
    check_on_host(&worker.stream()?.download(&buffer.words)?, buffer.seed)
}

fn virtual_buffer(worker: &mut Worker<'_>) -> Outcome {
    let Growing { mut words, mut seed } = match worker.growing.take() {
        Some(growing) => growing,
        None => {
            let (own, pages) = (VirtualBuffer::builder(&worker.stream()?), &worker.common.pages);
            let builder = if worker.random.bool() { own.page_pool(pages) } else { own };
            Growing { words: builder.build()?, seed: 0 }
        }
    };
    let len = words.len();
    match worker.random.u8(..8) {
        0..=3 if len < 3 * MIB => {
            let outcome = words.grow(worker.random.usize(1..MIB));
            if worker.unless_full(outcome)?.is_some() {
                worker.check(words.slice(..len)?, seed)?;
                seed = worker.write(words.view_mut())?;
            }
        }
        0..=4 => words.shrink(worker.random.usize(..=len))?,
        choice @ (5 | 6) => {
            words.sleep(if choice == 5 { SleepContents::Save } else { SleepContents::Discard })?;
            if worker.unless_full(words.wake())?.is_none() {
                return Ok(());
            }
            if choice == 6 {
                seed = worker.write(words.view_mut())?;
            }
        }
        _ => return worker.check(words.view(), seed),
    }
    worker.check(words.view(), seed)?;
    worker.growing = Some(Growing { words, seed });
    Ok(())
}

/// A stream that is dropped with its work queued, and its heap left to the next.
fn passing_stream(worker: &mut Worker<'_>) -> Outcome {
    let (stream, source) = (worker.stream()?.fork()?, fresh(worker, &worker.common.device, MIB)?);
    let (mut scratch, mut words) =
        (stream.alloc(source.words.len())?, worker.stream()?.alloc(source.words.len())?);
    stream.copy(&source.words, &mut scratch)?;
    stream.copy(&scratch, &mut words)?;
    drop((stream, scratch));
    let seed = source.seed;
    worker.check(words.view(), seed)?;
    let buffer = worker.patterned(words)?;
    worker.hold(buffer)
}

/// A partition that is dropped with its work queued. It is the first of the engine's two.
fn passing_partition(worker: &mut Worker<'_>) -> Outcome {
    let stream = match worker.common.device.partition(&[8]) {
        Err(error) if error.kind() == ErrorKind::DriverTooOld => return Ok(()),
        outcome => outcome?[0].new_stream()?,
    };
    let (mut words, seed) = (stream.alloc(worker.len(MIB))?, worker.random.u32(..));
    worker.common.kernels.fill_pattern(&stream, &mut words, seed)?;
    worker.hold(Patterned { words, seed })
}

/// After a fault its model is in doubt, so the next job starts afresh.
fn serving(worker: &mut Worker<'_>) -> Outcome {
    let mut tenant = match worker.tenant.take() {
        Some(tenant) => tenant,
        None => Tenant::new(&worker.common.engine, worker.random.fork())?,
    };
    (0..8).try_for_each(|_| tenant.step())?;
    worker.tenant = Some(tenant);
    Ok(())
}

/// A future for a stream, and one for an event that is dropped with its callback still to come.
fn awaiting(worker: &mut Worker<'_>) -> Outcome {
    let (stream, buffer) = (worker.stream()?, fresh(worker, &worker.common.device, MIB)?);
    drop(worker.stream()?.record_event()?.completion()?);
    block_on(stream.completion()?)?;
    worker.hold(buffer)
}

/// The pool goes with its last buffer, which may be on another thread by then.
fn pool(worker: &mut Worker<'_>) -> Outcome {
    let pool = Pool::builder(&worker.common.device).cap(16 * MIB).build()?;
    for _ in 0..3 {
        let buffer = fresh(worker, &pool, 4 * MIB)?;
        worker.check(buffer.words.view(), buffer.seed)?;
    }
    if worker.random.bool() {
        return Ok(pool.close()?);
    }
    let buffer = fresh(worker, pool, 4 * MIB)?;
    worker.hold(buffer)
}

fn graph(worker: &mut Worker<'_>) -> Outcome {
    let (common, mut input) = (worker.common, fresh(worker, &worker.common.device, 512 * KIB)?);
    let mut output = worker.stream()?.alloc(input.words.len())?;
    let mut graph = Graph::capture(&common.device, |capture| {
        let mut scratch = capture.alloc(input.words.len())?;
        capture.copy(&input.words, &mut scratch)?;
        common.kernels.add_constant(capture, &mut scratch, 7)?;
        let branch = capture.fork()?;
        branch.copy(&scratch, &mut output)?;
        common.kernels.add_constant(&branch, &mut output, 7u32.wrapping_neg())
    })?;
    for _ in 0..3 {
        input.seed = worker.write(input.words.view_mut())?;
        graph.replay(&worker.stream()?)?;
        worker.check(output.view(), input.seed)?;
    }
    worker.hold(Patterned { words: output, seed: input.seed })
}

/// The import outlives the buffer and the descriptors.
fn virtual_export(worker: &mut Worker<'_>) -> Outcome {
    let builder = VirtualBuffer::builder(&worker.stream()?);
    let mut words = builder.exportable(HandleTypes::FILE_DESCRIPTOR).build()?;
    words.grow(worker.len(6 * MIB))?;
    let seed = worker.write(words.view_mut())?;
    let (here, there) = UnixStream::pair()?;
    words.export()?.send(&here)?;
    let import = Export::receive(&there)?.import_virtual(&worker.stream()?, Access::ReadWrite)?;
    words.close()?;
    worker.hold(Patterned { words: import, seed })
}

/// A process cannot import its own pool, so this only exports.
fn pool_export(worker: &mut Worker<'_>) -> Outcome {
    let builder = Pool::builder(&worker.common.device).exportable(HandleTypes::FILE_DESCRIPTOR);
    let pool = builder.cap(4 * MIB).build()?;
    let buffer = fresh(worker, &pool, MIB)?;
    let _exports = (pool.export()?, buffer.words.export()?);
    worker.check(buffer.words.view(), buffer.seed)
}

fn sleeping_arena(worker: &mut Worker<'_>) -> Outcome {
    let arena = Arena::builder(&worker.common.device).cap(32 * MIB).build()?;
    let buffer = fresh(worker, &arena, 4 * MIB)?;
    arena.sleep(SleepContents::Save)?;
    arena.wake()?;
    worker.hold(buffer)
}
