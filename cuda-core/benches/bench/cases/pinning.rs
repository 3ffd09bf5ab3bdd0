//! Pinning host memory, and a small download beside a bulk one.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use cuda_core::{GIB, KIB, MIB, MemoryResource, PinnedCache, PlainDevice};

use crate::measure::{Batch, Plan, Subject, Unit, time};
use crate::{Bench, Result, bare};

/// Each sample fills a new cache. Unpinning is off the clock.
pub(super) fn pin(bench: &Bench) -> Result<()> {
    let (size, bytes) = bench.scaled(("4GiB", 4 * GIB), ("8MiB", 8 * MIB));
    let plan = Plan { rounds: 3, batch: Batch::Of(1), unit: Unit::GigabytesPerSecond { bytes } };
    let filling = |sizes: Vec<usize>| {
        Subject::batched("ferrule", move |_| {
            let (cache, mut held) = (PinnedCache::new(&bench.device, 2 * bytes), Vec::new());
            time(1, || {
                for &size in &sizes {
                    held.push(cache.alloc::<u8>(&bench.stream, size)?);
                }
                Ok(())
            })
        })
    };
    let api = bench.device.driver().api();
    let driver = Subject::batched("driver", |_| {
        let mut memory = null_mut();
        // SAFETY: `memory` is writable, and is then ours to free.
        unsafe {
            let taken = time(1, || bare!(api, cuMemHostAlloc(&mut memory, bytes, 0)))?;
            bare!(api, cuMemFreeHost(memory)).map(|()| taken)
        }
    });
    bench.compare(&format!("pin/{size}"), plan, [filling(vec![bytes]), driver]);

    let (mut random, mut left) = (fastrand::Rng::with_seed(0), bytes);
    let pieces = std::iter::from_fn(|| {
        let piece = random.usize(64 * KIB..=4 * MIB).min(left);
        left -= piece;
        (piece > 0).then_some(piece)
    });
    bench.compare(&format!("pin_pieces/{size}"), plan, [filling(pieces.collect())]);
    Ok(())
}

/// Only the small download is timed. It starts at a random moment early in the bulk one.
pub(super) fn behind_bulk(bench: &Bench) -> Result<()> {
    const CASE: &str = "download_behind_bulk/64B";
    if !bench.wants(CASE) {
        return Ok(());
    }
    let (stream, other) = (&bench.stream, bench.device.new_stream()?);
    let (bytes, api) = (bench.scaled(GIB, MIB), bench.device.driver().api());
    let small = stream.zeros_in::<u8>(&PlainDevice::new(), 64)?;
    let bulk = other.zeros_in::<u8>(&PlainDevice::new(), bytes)?;
    let mut pinned = PinnedCache::new(&bench.device, bytes).alloc::<u8>(&other, bytes)?;
    let (from, to) = (bulk.address().as_raw(), pinned.address().as_raw());
    let after_a_pause = |download: &mut dyn FnMut() -> Result<()>| {
        let (start, pause) = (Instant::now(), Duration::from_micros(fastrand::u64(1000..2000)));
        while start.elapsed() < pause {}
        let taken = time(1, download)?;
        other.synchronize()?;
        Ok(taken)
    };
    let ours = Subject::batched("ferrule", |_| {
        other.copy(&bulk, &mut pinned)?;
        after_a_pause(&mut || Ok(stream.download_into(&small, &mut [0; 64])?))
    });
    // SAFETY: each side is long enough, and both copies are over when the sample ends.
    let driver = Subject::batched("driver", |_| unsafe {
        let (mut found, address) = ([0u8; 64], small.address().as_raw());
        bare!(api, cuMemcpyAsync(to, from, bytes, other.as_raw()))?;
        after_a_pause(&mut || {
            bare!(
                api,
                cuMemcpyDtoHAsync_v2(found.as_mut_ptr().cast(), address, 64, stream.as_raw())
            )?;
            bare!(api, cuStreamSynchronize(stream.as_raw()))
        })
    });
    bench.compare(CASE, Plan::batches(15, 1), [ours, driver]);
    Ok(())
}
