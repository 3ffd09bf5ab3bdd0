//! The queries of the `join` example, beside the same bytes copied both ways at once.

#[expect(dead_code, reason = "only its engine is used")]
#[path = "../../../examples/join/main.rs"]
mod example;

use std::time::Duration;

use cuda_core::{Buffer, GIB, MIB, MemoryResource, PinnedCache, SpillStore, Stream};
use example::engine::Engine;

use crate::measure::time;
use crate::{Bench, Result};

const WARM_RUNS: usize = 5;

pub(super) fn run(bench: &Bench) -> Result<()> {
    if !bench.wants("join/first") && !bench.wants("join/warm") {
        return Ok(());
    }
    let cap = bench.scaled(2 * GIB, 4 * MIB);
    let store = SpillStore::builder(&bench.device).pinned(8 * cap).build()?;
    let engine = Engine::new(&bench.driver, &bench.device, &store, cap)?;
    let expected = engine.tables.answers();
    let mut link = Link::new(bench, cap / 32)?;
    let (mut ours, mut copies) = (Vec::new(), Vec::new());
    for _ in 0..=bench.scaled(WARM_RUNS, 1) {
        let before = store.stats();
        let taken = time(1, || {
            let answers = engine.run_queries()?;
            if answers
                .iter()
                .zip(&expected)
                .any(|(found, right)| found.is_some_and(|it| it != *right))
            {
                return Err("a query's answer is wrong".into());
            }
            Ok(())
        })?;
        let after = store.stats();
        let alone =
            link.copy(after.unspilled - before.unspilled, after.spilled - before.spilled)?;
        ours.push(taken.as_secs_f64() * 1e3);
        copies.push(alone.as_secs_f64() * 1e3);
    }
    for (subject, samples) in [("ferrule", &ours), ("link", &copies)] {
        bench.report.record("join/first", subject, "ms", &samples[..1]);
        bench.report.record("join/warm", subject, "ms", &samples[1..]);
    }
    Ok(())
}

/// For each direction, a stream, a source and a target.
struct Link([(Stream, Buffer<u8>, Buffer<u8>); 2]);

impl Link {
    fn new(bench: &Bench, bytes: usize) -> Result<Self> {
        let pinned = PinnedCache::new(&bench.device, 2 * bytes);
        let (up, down) = (bench.device.new_stream()?, bench.device.new_stream()?);
        Ok(Self([
            (up.clone(), pinned.alloc(&up, bytes)?, up.alloc(bytes)?),
            (down.clone(), down.alloc(bytes)?, pinned.alloc(&down, bytes)?),
        ]))
    }

    fn copy(&mut self, up: u64, down: u64) -> Result<Duration> {
        let mut left = [up as usize, down as usize];
        time(1, || {
            while left != [0; 2] {
                for ((stream, source, target), left) in self.0.iter_mut().zip(&mut left) {
                    let bytes = source.len().min(*left);
                    stream.copy(source.slice(..bytes)?, target.slice_mut(..bytes)?)?;
                    *left -= bytes;
                }
            }
            Ok(self.0.iter().try_for_each(|(stream, ..)| stream.synchronize())?)
        })
    }
}
