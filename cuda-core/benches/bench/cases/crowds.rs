//! Many threads on one allocator: with changing sizes, and at its cap.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use cuda_core::{Arena, Buffer, ErrorKind, GIB, KIB, MIB, MemoryResource, Pool, Stream};

use crate::{Bench, Result};

const VARIED: &str = "threads_varied/16";
const AT_CAP: [&str; 2] = ["at_cap/8", "at_cap_longest/8"];

pub(super) fn run(bench: &Bench) -> Result<()> {
    let device = &bench.device;
    if bench.wants(VARIED) {
        let mut samples = [const { Vec::new() }; 3];
        for _ in 0..bench.scaled(3, 1) {
            let shared = Arena::builder(device).build()?;
            samples[0].push(varied(bench, || Ok(shared.clone()))?);
            samples[1].push(varied(bench, || Ok(Arena::builder(device).build()?))?);
        }
        let pool = Pool::builder(device).cap(16 * GIB).build()?;
        samples[2].push(varied(bench, || Ok(pool.clone()))?);
        for (subject, samples) in ["arena", "arena-each", "pool"].into_iter().zip(&samples) {
            bench.report.record(VARIED, subject, "ns", samples);
        }
    }
    if AT_CAP.iter().any(|case| bench.wants(case)) {
        const CAP: usize = 2 * GIB;
        let arena = at_cap(bench, &Arena::builder(device).cap(CAP).build()?, CAP)?;
        let pool = at_cap(bench, &Pool::builder(device).cap(CAP).build()?, CAP)?;
        for (subject, times) in [("arena", arena), ("pool", pool)] {
            let mean = times.iter().sum::<f64>() / times.len().max(1) as f64;
            bench.report.record(AT_CAP[0], subject, "ns", &[mean]);
            bench.report.record(AT_CAP[1], subject, "ns", &[times.into_iter().fold(0.0, f64::max)]);
        }
    }
    Ok(())
}

/// Runs `work` on threads that start together, each with a stream and a seed of its own.
fn on_threads<T: Send>(
    bench: &Bench,
    threads: usize,
    work: impl Fn(&Stream, fastrand::Rng) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let streams = (0..threads).map(|_| bench.device.new_stream());
    let streams = streams.collect::<cuda_core::Result<Vec<_>>>()?;
    let start = Barrier::new(threads);
    let run = |seed, stream| {
        start.wait();
        work(stream, fastrand::Rng::with_seed(seed))
    };
    let outcomes = std::thread::scope(|scope| {
        let spawn = |(seed, stream)| scope.spawn(move || run(seed, stream));
        let threads = Vec::from_iter((0..).zip(&streams).map(spawn));
        threads.into_iter().map(|thread| thread.join().map_err(|_| "a thread panicked")?).collect()
    });
    bench.device.synchronize()?;
    outcomes
}

/// Each thread keeps replacing one of 16 buffers, of 64 KiB to 24 MiB. Gives the mean time of that once warm.
fn varied<R: MemoryResource>(
    bench: &Bench,
    resource: impl Fn() -> Result<R> + Sync,
) -> Result<f64> {
    const BATCH: usize = 256;
    let half = Duration::from_millis(bench.scaled(250, 5));
    let counts = on_threads(bench, 16, |stream, mut random| {
        let resource = resource()?;
        let mut held = [const { None::<Buffer<u8>> }; 16];
        let mut run_for = |time| -> Result<(Duration, usize)> {
            let start = Instant::now();
            let mut count = 0;
            while start.elapsed() < time {
                for _ in 0..BATCH {
                    let bytes = random.usize(64 * KIB..96 * KIB) << random.u32(..9);
                    held[random.usize(..16)] = Some(resource.alloc(stream, bytes)?);
                }
                count += BATCH;
            }
            Ok((start.elapsed(), count))
        };
        run_for(half)?;
        run_for(half)
    })?;
    let time: Duration = counts.iter().map(|(time, _)| time).sum();
    Ok(time.as_secs_f64() * 1e9 / counts.iter().map(|(_, count)| count).sum::<usize>() as f64)
}

/// Each thread keeps its share of the cap 95% full of blocks of a few MiB, and one request in 16 is ten times
/// as large. No work is queued. Gives the time of each request, granted or not.
fn at_cap(bench: &Bench, resource: &impl MemoryResource, cap: usize) -> Result<Vec<f64>> {
    const THREADS: usize = 8;
    let share = cap / THREADS / 100 * 95;
    let length = Duration::from_millis(bench.scaled(1000, 20));
    let times = on_threads(bench, THREADS, |stream, mut random| {
        let mut held = Vec::<Buffer<u8>>::new();
        let mut times = Vec::new();
        let mut was_refused = false;
        let start = Instant::now();
        while start.elapsed() < length {
            let is_large = random.u8(..16) == 0;
            let bytes = random.usize(2 * MIB..5 * MIB) * if is_large { 10 } else { 1 };
            while !held.is_empty()
                && (std::mem::take(&mut was_refused)
                    || held.iter().map(Buffer::len).sum::<usize>() + bytes > share)
            {
                held.swap_remove(random.usize(..held.len()));
            }
            let asked = Instant::now();
            let outcome = resource.alloc(stream, bytes);
            times.push(asked.elapsed().as_secs_f64() * 1e9);
            match outcome {
                Ok(buffer) => held.extend((!is_large).then_some(buffer)),
                Err(error) if error.kind() == ErrorKind::OutOfMemory => was_refused = true,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(times)
    })?;
    Ok(times.concat())
}
