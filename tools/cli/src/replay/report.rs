//! The result of one trace through one allocator, as text and as JSON.

use std::io::{self, Write};

use cuda_core::MIB;
use cuda_test_utils::trace::{Failure, FailureCause, Holder, Usage};
use serde_json::{Value, json};

use super::job::{Job, breakdown, holder_name, pool_name};
use super::measure::{Allocator, Figures, Gpu};
use crate::text::size;

pub(super) struct Report<'a> {
    pub(super) job: &'a Job,
    pub(super) allocator: Allocator,
    pub(super) gpu: Option<&'a Gpu>,
    pub(super) figures: Figures,
    pub(super) caps: Option<Caps>,
    /// How many holders to list.
    pub(super) holders: usize,
}

/// What `--find-cap` found.
#[derive(Clone, Copy)]
pub(super) struct Caps {
    pub(super) smallest: usize,
    /// For a job that went on after its last failure.
    pub(super) without_failures: Option<usize>,
}

impl Caps {
    /// What the smallest cap is for, and what it includes.
    pub(super) fn notes(self, job: &Job, allocator: Allocator) -> Vec<String> {
        let mut notes = vec![match allocator {
            Allocator::Arena if job.is_pytorchs() => "the cap is for Ferrule's arena, as \
                in ferrule_torch.install(cap=, whole=True); PyTorch's own allocator may need more"
                .to_owned(),
            Allocator::Arena => {
                "the cap is for Ferrule's arena, or for `ferrule run` if that made the \
                record; others may need more"
                    .to_owned()
            }
            Allocator::Pool => "the cap is for the driver's pool; others may need more".to_owned(),
        }];
        if job.trace.failure().is_some() {
            let rest = match self.without_failures {
                Some(cap) => format!("without that, {} MiB is enough", cap / MIB),
                None => "the job may need more after that".to_owned(),
            };
            notes.push(format!("the cap includes what the job was refused; {rest}"));
        }
        notes
    }
}

/// It leads a file's report, and shows even if the replay then fails.
pub(super) fn print_failure(job: &Job, holders: usize, out: &mut impl Write) -> io::Result<()> {
    let Some(failure) = job.trace.failure() else { return Ok(()) };
    writeln!(out, "{}", job.headline(failure))?;
    for (label, fact) in job.failure_facts(failure) {
        writeln!(out, "  {label:<7}{fact}")?;
    }
    print_usage("the failure", &failure.usage, holders, out)?;
    writeln!(out)
}

fn print_usage(
    moment: &str,
    usage: &Usage,
    holders: usize,
    out: &mut impl Write,
) -> io::Result<()> {
    writeln!(out, "  at {moment}: {}", breakdown(usage))?;
    if holders > 0 && !usage.holders.is_empty() {
        writeln!(out, "  largest holders at {moment}:")?;
    }
    for holder in usage.holders.iter().take(holders) {
        let (bytes, name) = (size(holder.bytes), holder_name(holder));
        writeln!(out, "  {bytes:>12} in {:<5} {name}", holder.buffers)?;
    }
    Ok(())
}

impl Report<'_> {
    /// The first pass in milliseconds, and a later step in nanoseconds. A simulator's say nothing.
    fn times(&self) -> Option<(f64, f64)> {
        let steps = self.job.trace.ops().len().max(1) as f64;
        let [cold, warm] = [self.figures.cold, self.figures.warm].map(|it| it.as_nanos() as f64);
        self.gpu.map(|_| (cold / 1e6, warm / steps))
    }

    fn holders_json(&self, usage: &Usage) -> Value {
        let holder =
            |it: &Holder| json!({ "site": it.site, "buffers": it.buffers, "bytes": it.bytes });
        usage.holders.iter().take(self.holders).map(holder).collect()
    }

    fn failure_json(&self, failure: &Failure) -> Value {
        json!({
            "bytes": failure.bytes,
            "site": failure.site,
            "line": failure.line,
            "cause": match failure.cause {
                FailureCause::Fragmented => "fragmented",
                FailureCause::Limit => "limit",
                _ => "full",
            },
            "device_free": failure.device_free,
            "memory": usage_json(&failure.usage),
            "holders": self.holders_json(&failure.usage),
            "later_allocations": failure.later_allocations,
        })
    }

    pub(super) fn json(&self) -> Value {
        let trace = &self.job.trace;
        let pools =
            trace.private_pools().iter().map(|it| json!({ "id": it.id, "bytes": it.bytes }));
        let others = trace.other_device_figures().iter().map(
            |it| json!({ "device": it.device, "peak_live": it.peak_live, "failed_bytes": it.failed_bytes }),
        );
        json!({
            "trace": trace.name(),
            "driver": if self.gpu.is_some() { "gpu" } else { "sim" },
            "allocator": self.allocator.name(),
            "failure": trace.failure().map(|failure| self.failure_json(failure)),
            "ops": trace.ops().len(),
            "streams": trace.streams(),
            "peak_live": trace.peak_live(),
            "peak_reserved": self.figures.peak_reserved,
            "recorded_peak_reserved": trace.recorded_peak_reserved(),
            "smallest_cap": self.caps.map(|caps| caps.smallest),
            "smallest_cap_without_failures": self.caps.and_then(|caps| caps.without_failures),
            "at_peak": usage_json(&self.job.peak),
            "holders": self.holders_json(&self.job.peak),
            "private_pools": Value::from_iter(pools),
            "cold_ms": self.times().map(|(cold, _)| cold),
            "warm_ns_per_op": self.times().map(|(_, warm)| warm),
            "unmatched_frees": trace.unmatched_frees(),
            "failed_allocations": trace.failed_allocations(),
            "cut_line": trace.cut_line(),
            "has_gaps": trace.has_gaps(),
            "device": trace.device(),
            "other_devices": trace.other_devices(),
            "other_device_figures": Value::from_iter(others),
        })
    }

    pub(super) fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let (job, trace, reserved) = (self.job, &self.job.trace, self.figures.peak_reserved);
        let exact = |bytes| format!("{:10.1} MiB ({bytes} bytes)", bytes as f64 / MIB as f64);
        let (ops, allocator) = (trace.ops().len(), self.allocator.name());
        let place = self.gpu.map_or("the simulator", |gpu| &gpu.description);
        writeln!(out, "{}: {ops} ops through the {allocator}, on {place}", job.name())?;
        writeln!(out, "  peak live     {}", exact(trace.peak_live()))?;
        if !trace.private_pools().is_empty() {
            writeln!(out, "  with pools    {}", exact(job.peak.needed()))?;
        }
        writeln!(out, "  peak reserved {}", exact(reserved))?;
        if let Some(recorded) = trace.recorded_peak_reserved() {
            writeln!(out, "  by PyTorch    {}", exact(recorded))?;
        }
        if let Some(caps) = self.caps {
            writeln!(out, "  smallest cap  {}", exact(caps.smallest))?;
        }
        if let needed @ 1.. = job.peak.needed() {
            writeln!(out, "  footprint     {:10.1} %", 100.0 * reserved as f64 / needed as f64)?;
        }
        if let Some((cold, warm)) = self.times() {
            writeln!(out, "  cold          {cold:10.1} ms")?;
            writeln!(out, "  warm          {warm:10.1} ns/op")?;
        }
        if trace.failure().is_none_or(|failure| failure.usage.step != job.peak.step) {
            print_usage("the peak", &job.peak, self.holders, out)?;
        }
        if !trace.private_pools().is_empty() {
            writeln!(out, "  private pools, which graphs use at each replay:")?;
        }
        for pool in trace.private_pools() {
            writeln!(out, "  {:>12} in {}", size(pool.bytes), pool_name(pool))?;
        }
        let mut notes = self.caps.map(|caps| caps.notes(job, self.allocator)).unwrap_or_default();
        notes.extend(job.notes());
        if self.gpu.is_none() {
            notes.push("times need --on gpu".to_owned());
        }
        for note in notes {
            writeln!(out, "  {note}")?;
        }
        writeln!(out)
    }
}

fn usage_json(usage: &Usage) -> Value {
    json!({ "step": usage.step, "live": usage.live, "private": usage.private, "cached": usage.cached })
}
