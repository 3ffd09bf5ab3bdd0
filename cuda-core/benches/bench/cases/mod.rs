//! The cases, in the order that they run.

mod allocation;
mod calls;
mod caps;
mod crowds;
mod graph_step;
mod growth;
mod handles;
mod join;
mod launch;
mod live_blocks;
pub(crate) mod load;
mod pinning;
mod pipeline;
mod python_peer;
mod serve;
mod sleep;
mod spill;
mod traces;
mod transfer;

use crate::workloads::{self, Workload};
use crate::{Bench, Result, allocators};

pub(crate) fn wanted_workloads(bench: &Bench) -> Result<Vec<Workload>> {
    workloads::read(bench, &[&traces::KINDS.concat()[..], &caps::KINDS].concat())
}

pub(crate) fn run_all(bench: &Bench, workloads: &[Workload]) {
    let group =
        |name, run: fn(&Bench) -> Result<()>| bench.report.attempt(name, "set-up", || run(bench));
    if !bench.options.arena {
        group("launch", launch::direct);
        group("launch", launch::with_texture);
        group("graph_replay", launch::graphs);
        group("graph_step", graph_step::run);
        group("stream", calls::streams);
        group("event", calls::events);
        group("context", calls::contexts);
        group("pinned_alloc", transfer::pinned);
        group("pin", pinning::pin);
        group("download_behind_bulk", pinning::behind_bulk);
        group("upload", transfer::pageable);
        group("grow", growth::run);
        group("sleep", sleep::run);
        group("load", load::run);
        group("serve", serve::run);
        group("spill", spill::pinned);
        group("spill_disk", spill::disk);
        group("read_file", spill::files);
        group("join", join::run);
    }
    group("live_blocks", live_blocks::run);
    group("handles", handles::run);
    group("pipeline", pipeline::run);
    group("threads_varied", crowds::run);

    if !workloads.is_empty() || allocation::is_wanted(bench) {
        let mut contenders = allocators::contenders(bench);
        allocation::run(bench, &mut contenders);
        for workload in workloads {
            traces::run(bench, &mut contenders, workload);
            caps::run(bench, &mut contenders, workload);
        }
    }
}
