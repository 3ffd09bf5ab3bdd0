//! Pinned allocation, the link, and copies from and to pageable memory.

use std::cell::RefCell;
use std::hint::black_box;
use std::ptr::null_mut;
use std::time::Duration;

use cuda_core::{
    CopyThreads, GIB, KIB, MIB, MemoryResource, PinnedCache, PlainDevice, PlainPinned,
};

use crate::measure::{Batch, Plan, Subject, Unit};
use crate::{Bench, Result, bare};

pub(super) fn pinned(bench: &Bench) -> Result<()> {
    let (cache, api) = (PinnedCache::new(&bench.device, 64 * MIB), bench.device.driver().api());
    let ours = Subject::each("ferrule", || {
        black_box(&cache.alloc::<u8>(&bench.stream, MIB)?);
        Ok(())
    });
    let driver = Subject::each("driver", || {
        let mut memory = null_mut();
        // SAFETY: `memory` is writable, and is then ours to free.
        unsafe {
            bare!(api, cuMemHostAlloc(&mut memory, MIB, 0))?;
            bare!(api, cuMemFreeHost(memory))
        }
    });
    let cudarc = bench.cudarc.as_ref().map(|context| {
        // SAFETY: the contents are never read.
        Subject::each("cudarc", || Ok(unsafe { context.alloc_pinned::<u8>(MIB) }.map(drop)?))
    });
    bench.compare("pinned_alloc/1MiB", Plan::SHORT_CALLS, [ours, driver].into_iter().chain(cudarc));
    Ok(())
}

pub(super) fn pageable(bench: &Bench) -> Result<()> {
    const SIZES: &[(&str, usize)] = &[
        ("64B", 64),
        ("4KiB", 4 * KIB),
        ("32KiB", 32 * KIB),
        ("128KiB", 128 * KIB),
        ("512KiB", 512 * KIB),
        ("1MiB", MIB),
        ("2MiB", 2 * MIB),
        ("4MiB", 4 * MIB),
        ("8MiB", 8 * MIB),
        ("16MiB", 16 * MIB),
        ("32MiB", 32 * MIB),
        ("1GiB", GIB),
    ];
    link(bench)?;
    let threads = CopyThreads::new(&bench.device)?;
    let sizes = bench.scaled(SIZES, &[("4KiB", 4 * KIB), ("4MiB", 4 * MIB)]);
    sizes.iter().try_for_each(|&(size, bytes)| pageable_size(bench, &threads, size, bytes))
}

/// The rate from and to pinned memory, which no other transfer can pass.
fn link(bench: &Bench) -> Result<()> {
    if !bench.wants("link/up") && !bench.wants("link/down") {
        return Ok(());
    }
    let (stream, bytes) = (&bench.stream, bench.scaled(GIB, MIB));
    let host = stream.zeros_in::<u8>(&PlainPinned::new(), bytes)?;
    let device = stream.zeros_in::<u8>(&PlainDevice::new(), bytes)?;
    let (api, raw) = (bench.device.driver().api(), stream.as_raw());
    let [host, device] = [&host, &device].map(|buffer| buffer.address().as_raw());
    let plan = Plan { rounds: 5, batch: Batch::Of(1), unit: Unit::GigabytesPerSecond { bytes } };
    for (case, from, to) in [("link/up", host, device), ("link/down", device, host)] {
        // SAFETY: both sides have `bytes`, and nothing else uses them.
        let copy = || unsafe {
            bare!(api, cuMemcpyAsync(to, from, bytes, raw))?;
            bare!(api, cuStreamSynchronize(raw))
        };
        bench.compare(case, plan, [Subject::each("driver", copy)]);
    }
    Ok(())
}

/// Every subject uses the same host memory, already touched. `upload_queue` is timed until the call
/// returns, and the others until the copy is done.
fn pageable_size(bench: &Bench, threads: &CopyThreads, size: &str, bytes: usize) -> Result<()> {
    let cases = ["upload", "download", "upload_queue"].map(|way| format!("{way}/{size}"));
    let [upload, download, queue] = &cases;
    if !cases.iter().any(|case| bench.wants(case)) {
        return Ok(());
    }
    let (stream, api) = (&bench.stream, bench.device.driver().api());
    let host = RefCell::new(vec![1u8; bytes]);
    let buffer = RefCell::new(PlainDevice::new().alloc::<u8>(stream, bytes)?);
    let (address, raw) = (buffer.borrow().address().as_raw(), stream.as_raw());
    let (rounds, batch) = match bytes {
        GIB.. => (3, Batch::Of(1)),
        _ => (21, Batch::Lasting(Duration::from_millis(1))),
    };
    let plan = Plan { rounds, batch, unit: Unit::GigabytesPerSecond { bytes } };
    let pool = cuda_core::Pool::builder(&bench.device).cap(2 * bytes).build()?;
    let _current = pool.make_current()?;
    let mut theirs = None;
    if let Some(context) = &bench.cudarc {
        let stream = context.new_stream()?;
        theirs = Some((stream.alloc_zeros::<u8>(bytes)?, stream));
    }

    let by_call = || Ok(stream.upload_into(&host.borrow(), &mut *buffer.borrow_mut())?);
    let by_threads =
        || Ok(threads.upload_into(stream, &host.borrow(), &mut *buffer.borrow_mut())?);
    // SAFETY: both sides have `bytes`, and the driver has read the source when the call returns.
    let by_driver = || unsafe {
        bare!(api, cuMemcpyHtoDAsync_v2(address, host.borrow().as_ptr().cast(), bytes, raw))
    };
    let ours = || Ok(stream.synchronize()?);
    // SAFETY: the stream is live.
    let bare = || unsafe { bare!(api, cuStreamSynchronize(raw)) };
    let queued = [Subject::each("ferrule", by_call), Subject::each("driver", by_driver)];
    let few =
        Plan::batches(if bytes < 32 * MIB { 5 * rounds } else { 3 }, (MIB / bytes).clamp(1, 8));
    bench.compare(queue, few, queued.map(|subject| subject.then(ours)));
    let finished = [
        Subject::each("ferrule", || by_call().and_then(|()| ours())),
        Subject::each("ferrule-threads", || by_threads().and_then(|()| ours())),
        Subject::each("driver", || by_driver().and_then(|()| bare())),
    ];
    let cudarc = theirs.as_mut().map(|(slice, stream)| {
        Subject::each("cudarc", || {
            stream.memcpy_htod(&*host.borrow(), slice)?;
            Ok(stream.synchronize()?)
        })
    });
    bench.compare(upload, plan, finished.into_iter().chain(cudarc));

    let buffer = &*buffer.borrow();
    let ours =
        Subject::each("ferrule", || Ok(stream.download_into(buffer, &mut host.borrow_mut())?));
    let on_threads = Subject::each("ferrule-threads", || {
        Ok(threads.download_into(stream, buffer, &mut host.borrow_mut())?)
    });
    // SAFETY: both sides have `bytes`, and the copy is over before anything else touches them.
    let driver = Subject::each("driver", || unsafe {
        bare!(
            api,
            cuMemcpyDtoHAsync_v2(host.borrow_mut().as_mut_ptr().cast(), address, bytes, raw)
        )?;
        bare!(api, cuStreamSynchronize(raw))
    });
    let cudarc = theirs.as_ref().map(|(slice, stream)| {
        Subject::each("cudarc", || {
            stream.memcpy_dtoh(slice, &mut *host.borrow_mut())?;
            Ok(stream.synchronize()?)
        })
    });
    bench.compare(download, plan, [ours, on_threads, driver].into_iter().chain(cudarc));

    // cudarc's free must have run before its pool goes.
    drop(theirs);
    Ok(bench.device.synchronize()?)
}
