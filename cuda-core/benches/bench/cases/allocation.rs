//! Allocating and freeing one block, on one thread and on several.

use std::cell::RefCell;
use std::time::Duration;

use cuda_core::{GIB, KIB, MIB};

use crate::Bench;
use crate::allocators::{Contender, Room};
use crate::measure::{Batch, Plan, Subject, Unit};

const SIZES: [(&str, usize); 3] =
    [("alloc_drop/1KiB", KIB), ("alloc_drop/1MiB", MIB), ("alloc_drop/64MiB", 64 * MIB)];
const THREADS: [(&str, usize); 2] = [("threads/1", 1), ("threads/8", 8)];

pub(super) fn is_wanted(bench: &Bench) -> bool {
    SIZES.iter().chain(&THREADS).any(|(case, _)| bench.wants(case))
}

pub(super) fn run(bench: &Bench, contenders: &mut [Contender<'_>]) {
    if !is_wanted(bench) {
        return;
    }
    for one in contenders.iter_mut() {
        bench.report.attempt("alloc_drop", one.name, || one.allocator.start(Room::Ample(GIB)));
    }
    for (case, bytes) in SIZES {
        let subjects = contenders
            .iter_mut()
            .map(|one| Subject::batched(one.name, move |count| one.allocator.pairs(bytes, count)));
        bench.compare(case, Plan::SHORT_CALLS, subjects);
    }
    race(bench, contenders);
    for one in contenders {
        bench.report.attempt("alloc_drop", one.name, || one.allocator.stop());
    }
}

fn race(bench: &Bench, contenders: &mut [Contender<'_>]) {
    let shared: Vec<_> =
        contenders.iter_mut().map(|one| (one.name, RefCell::new(&mut one.allocator))).collect();
    let entrants = THREADS.into_iter().flat_map(|(case, threads)| {
        shared.iter().map(move |(name, allocator)| {
            let run = move |count| allocator.borrow_mut().race(threads, 4 * KIB, count);
            (case, Unit::PairsPerSecond { threads }, Subject::batched(name, run))
        })
    });
    bench.compare_cases(15, Batch::Lasting(Duration::from_millis(bench.scaled(20, 1))), entrants);
}
