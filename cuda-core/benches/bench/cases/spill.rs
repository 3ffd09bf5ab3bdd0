//! Spilling to pinned memory and to the disk, and files at a few MiB a call.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::Duration;

use cuda_core::{
    Arena, Budget, CopyThreads, GIB, KIB, MIB, MemoryResource, PinnedCache, SpillStore,
    SpillStoreBuilder, Spillable,
};
use cuda_test_utils::block_on;

use crate::measure::{Batch, Plan, Subject, Unit, time};
use crate::{Bench, Result};

const PIECE: usize = 3 * MIB;

fn plan(rounds: usize, bytes: usize) -> Plan {
    Plan { rounds, batch: Batch::Of(1), unit: Unit::GigabytesPerSecond { bytes } }
}

/// A store that moves nothing until it is told to.
struct Shelf<'a> {
    bench: &'a Bench,
    store: SpillStore,
    budget: Budget<Arena>,
}

impl<'a> Shelf<'a> {
    fn new(bench: &'a Bench, store: SpillStoreBuilder) -> Result<Self> {
        let store = store.headroom(0.0).build()?;
        let budget = store.budget(Arena::builder(&bench.device).build()?, usize::MAX);
        Ok(Self { bench, store, budget })
    }

    fn fill(&self, piece: usize, count: usize) -> Result<Vec<Spillable<u8>>> {
        let make =
            |_| Ok(self.budget.spillable(self.bench.stream.zeros_in(&self.budget, piece)?, 0)?);
        let parts = (0..count).map(make).collect::<Result<_>>()?;
        self.bench.device.synchronize()?;
        Ok(parts)
    }

    fn time_spill(&self) -> Result<Duration> {
        time(1, || {
            block_on(self.store.spill(usize::MAX))?;
            Ok(self.bench.device.synchronize()?)
        })
    }

    fn spiller(&self, piece: usize, count: usize) -> Subject<'_> {
        Subject::batched("ferrule", move |_| {
            let _parts = self.fill(piece, count)?;
            self.time_spill()
        })
    }
}

pub(super) fn pinned(bench: &Bench) -> Result<()> {
    let cases = ["spill/64KiB", "spill/64KiB_x10", "spill/3MiB"];
    if !cases.iter().any(|case| bench.wants(case)) {
        return Ok(());
    }
    let (small, large) = bench.scaled((4096, 320), (4, 2));
    let shelf = Shelf::new(bench, SpillStore::builder(&bench.device).pinned(4 * GIB))?;
    let stream = &bench.stream;
    let whole = stream.alloc::<u8>(large * PIECE)?;
    let mut on_host = PinnedCache::new(&bench.device, whole.len()).alloc(stream, whole.len())?;
    let link = Subject::each("link", || {
        stream.copy(&whole, &mut on_host)?;
        Ok(stream.synchronize()?)
    });
    let cache = PinnedCache::new(&bench.device, GIB);
    let pair = |_| Ok((stream.zeros::<u8>(64 * KIB)?, cache.alloc(stream, 64 * KIB)?));
    let mut pairs = (0..small).map(pair).collect::<Result<Vec<_>>>()?;
    let batches = Subject::each("copy_batch", || {
        for batch in pairs.chunks_mut(128) {
            stream.copy_batch(batch.iter_mut().map(|(from, to)| (&*from, to)))?;
        }
        Ok(stream.synchronize()?)
    });
    let rate = |bytes| Unit::GigabytesPerSecond { bytes };
    let entrants = [
        (cases[0], rate(small * 64 * KIB), shelf.spiller(64 * KIB, small)),
        (cases[0], rate(small * 64 * KIB), batches),
        (cases[1], rate(10 * small * 64 * KIB), shelf.spiller(64 * KIB, 10 * small)),
        (cases[2], rate(large * PIECE), shelf.spiller(PIECE, large)),
        (cases[2], rate(large * PIECE), link),
    ];
    bench.compare_cases(5, Batch::Of(1), entrants);
    Ok(())
}

/// The disk's own rate is that of one thread's direct I/O, 8 MiB at a time, in a new file.
pub(super) fn disk(bench: &Bench) -> Result<()> {
    if !bench.wants("spill_disk/write") && !bench.wants("spill_disk/read") {
        return Ok(());
    }
    let (folder, count) = (tempfile::tempdir()?, bench.scaled(320, 2));
    let bytes = count * PIECE;
    let shelf =
        || Shelf::new(bench, SpillStore::builder(&bench.device).directory(folder.path(), bytes));
    let memory = PinnedCache::new(&bench.device, 8 * MIB).alloc::<u8>(&bench.stream, 8 * MIB)?;
    let memory = RefCell::new(memory);
    let each_block = |call: &dyn Fn(&mut [u8], u64) -> std::io::Result<()>| {
        let mut memory = memory.borrow_mut();
        let block = memory.host_slice_mut()?;
        time(1, || {
            let mut starts = (0..bytes).step_by(8 * MIB);
            Ok(starts
                .try_for_each(|at| call(&mut block[..(8 * MIB).min(bytes - at)], at as u64))?)
        })
    };
    let written = || -> Result<(File, Duration)> {
        let path = tempfile::NamedTempFile::new_in(&folder)?;
        let direct = bench.scaled(libc::O_DIRECT, 0);
        let file = File::options().read(true).write(true).custom_flags(direct).open(&path)?;
        let taken = each_block(&|block, at| file.write_all_at(block, at))?;
        Ok((file, taken))
    };
    let writers = [
        Subject::batched("ferrule", |_| {
            let shelf = shelf()?;
            let _parts = shelf.fill(PIECE, count)?;
            shelf.time_spill()
        }),
        Subject::batched("disk", |_| Ok(written()?.1)),
    ];
    bench.compare("spill_disk/write", plan(3, bytes), writers);
    let readers = [
        Subject::batched("ferrule", |_| {
            let shelf = shelf()?;
            let parts = shelf.fill(PIECE, count)?;
            shelf.time_spill()?;
            time(1, || {
                for part in &parts {
                    part.prefetch(&shelf.budget);
                }
                for part in &parts {
                    block_on(part.get(&shelf.budget, &bench.stream))?;
                }
                Ok(bench.device.synchronize()?)
            })
        }),
        Subject::batched("disk", |_| {
            let (file, _) = written()?;
            each_block(&|block, at| file.read_exact_at(block, at))
        }),
    ];
    bench.compare("spill_disk/read", plan(3, bytes), readers);
    Ok(())
}

/// The file is in the page cache. `host` is the same call to or from the host's memory alone.
pub(super) fn files(bench: &Bench) -> Result<()> {
    if !bench.wants("read_file/3MiB") && !bench.wants("write_file/3MiB") {
        return Ok(());
    }
    let (stream, count) = (&bench.stream, bench.scaled(64, 1));
    let (file, threads) = (tempfile::tempfile()?, CopyThreads::new(&bench.device)?);
    let buffer = RefCell::new(stream.zeros::<u8>(PIECE)?);
    let on_host = RefCell::new(vec![1; PIECE]);
    let all = |call: &dyn Fn(u64) -> cuda_core::Result<()>| {
        (0..count).try_for_each(|index| call((index * PIECE) as u64))?;
        Ok(stream.synchronize()?)
    };
    let write_from_host = || all(&|at| Ok(file.write_all_at(&on_host.borrow(), at)?));
    write_from_host()?;
    let writers = [
        Subject::each("ferrule", || all(&|at| stream.write_file(&file, [(at, &*buffer.borrow())]))),
        Subject::each("ferrule-threads", || {
            all(&|at| threads.write_file(stream, &file, [(at, &*buffer.borrow())]))
        }),
        Subject::each("host", write_from_host),
    ];
    bench.compare("write_file/3MiB", plan(5, count * PIECE), writers);
    let readers = [
        Subject::each("ferrule", || {
            all(&|at| stream.read_file(&file, [(at, &mut *buffer.borrow_mut())]))
        }),
        Subject::each("ferrule-threads", || {
            all(&|at| threads.read_file(stream, &file, [(at, &mut *buffer.borrow_mut())]))
        }),
        Subject::each("host", || all(&|at| Ok(file.read_exact_at(&mut on_host.borrow_mut(), at)?))),
    ];
    bench.compare("read_file/3MiB", plan(5, count * PIECE), readers);
    Ok(())
}
