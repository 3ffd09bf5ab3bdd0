//! Queries that share a spill store. Their budgets add up to more than its arena's cap, which they fill.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use cuda_core::{Arena, Budget, Device, MIB, MemoryResource, SpillStore, Spillable};
use cuda_test_utils::block_on;
use cuda_test_utils::kernels::pattern;

use crate::Outcome;
use crate::worker::{Worker, lock};

const LARGEST: usize = 2 * MIB;
/// How many buffers are kept for each thread.
const KEPT: usize = 48;

/// A spillable buffer that holds the pattern for `seed`.
struct Part {
    words: Spillable<u32>,
    seed: u32,
}

pub(crate) struct Spilling {
    parts: Mutex<Vec<Arc<Part>>>,
    most_parts: usize,
    queries: Vec<Budget<Arena>>,
    server: Budget<Arena>,
    store: SpillStore,
}

impl Spilling {
    pub(crate) fn new(device: &Device, threads: usize, scale: usize) -> Outcome<Self> {
        // A buffer in use may keep two granules of 2 MiB, so those alone can never fill it.
        let cap = (threads + 1) * 4 * LARGEST;
        let most_parts = KEPT * threads * scale.max(2);
        let builder = SpillStore::builder(device).pinned(cap / 4);
        let store = builder.directory(std::env::temp_dir(), 2 * most_parts * LARGEST).build()?;
        let server = store.budget(Arena::builder(device).cap(cap).build()?, cap).label("spilling");
        let queries = [cap / 2, cap / 2, cap].map(|cap| server.child(cap)).into();
        Ok(Self { parts: Mutex::default(), most_parts, queries, server, store })
    }

    /// With the threads gone, dropping the buffers must leave nothing.
    pub(crate) fn finish(self) -> Outcome {
        lock(&self.parts).clear();
        // It waits for the store's threads to let go of what they were moving.
        drop(block_on(self.server.reserve_async(self.server.cap()))?);
        let stats = self.store.stats();
        let live = self.server.inner().stats().live;
        if stats.device + stats.pinned + stats.disk + live > 0 || stats.failed_writes > 0 {
            return Err(
                format!("the spill store ends with {stats:?}, and {live} bytes live").into()
            );
        }
        Ok(())
    }

    fn any_part(&self, worker: &mut Worker<'_>) -> Option<Arc<Part>> {
        worker.random.choice(lock(&self.parts).iter()).cloned()
    }

    fn take_part(&self, worker: &mut Worker<'_>) -> Option<Arc<Part>> {
        let mut parts = lock(&self.parts);
        worker.random.choice(0..parts.len()).map(|index| parts.swap_remove(index))
    }
}

/// Several steps, so that even a short run fills the tiers.
pub(crate) fn spill(worker: &mut Worker<'_>) -> Outcome {
    (0..8).try_for_each(|_| step(worker))
}

/// Each has a reservation, inside which nothing may fail.
fn step(worker: &mut Worker<'_>) -> Outcome {
    let spilling = &worker.common.spilling;
    let query = &spilling.queries[worker.random.usize(..spilling.queries.len())];
    let stream = worker.stream()?;
    if let Some(part) = spilling.any_part(worker) {
        match worker.random.u8(..4) {
            0 => part.words.prefetch(query),
            1 => cancel(part.words.get(query, &stream))?,
            2 => cancel(query.reserve_async(query.cap() / 2))?,
            _ => {}
        }
    }
    let step = block_on(query.reserve_async(LARGEST))?;
    let is_full = lock(&spilling.parts).len() >= spilling.most_parts;
    match worker.random.u8(..8) {
        0..4 if !is_full => {
            let len = if worker.random.bool() { worker.len(LARGEST) } else { LARGEST / 4 };
            let mut words = step.alloc(&stream, len)?;
            let seed = worker.write(words.view_mut())?;
            words.truncate(worker.random.usize(len / 2..=len).max(1))?;
            let words = step.spillable(words, worker.random.i32(0..2))?;
            lock(&spilling.parts).push(Arc::new(Part { words, seed }));
        }
        0..2 => drop(spilling.take_part(worker)),
        4 => {
            let Some(mut part) = spilling.take_part(worker) else { return Ok(()) };
            if let Some(Part { words, seed }) = Arc::get_mut(&mut part) {
                let mut words = block_on(words.get_mut(&step, &stream))?;
                worker.check(words.view(), *seed)?;
                *seed = worker.write(words.view_mut())?;
            }
            lock(&spilling.parts).push(part);
        }
        _ => {
            let Some(part) = spilling.any_part(worker) else { return Ok(()) };
            let words = block_on(part.words.get(&step, &stream))?;
            worker.check(words.view(), part.seed)?;
            let first = stream.download_async(words.slice(..1)?)?;
            drop(words);
            if worker.random.u8(..8) == 0 && block_on(first)? != [pattern(part.seed, 0)] {
                return Err("WRONG WORDS: in an awaited download".into());
            }
        }
    }
    Ok(())
}

/// Drops the future at its first wait.
fn cancel<T>(future: impl Future<Output = cuda_core::Result<T>>) -> Outcome {
    _ = pin!(future).poll(&mut Context::from_waker(Waker::noop()))?;
    Ok(())
}
