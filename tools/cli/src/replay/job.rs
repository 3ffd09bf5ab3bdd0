//! What a file says of its job, whatever replays it, in the words of the report and the page.

use cuda_test_utils::trace::{
    Failure, FailureCause, Holder, OtherDevice, PrivatePool, Trace, Usage,
};

use crate::text::{printable, size};

pub(super) struct Job {
    pub(super) trace: Trace,
    pub(super) peak: Usage,
}

impl Job {
    pub(super) fn new(trace: Trace) -> Self {
        Self { peak: trace.peak(), trace }
    }

    pub(super) fn name(&self) -> String {
        printable(self.trace.name())
    }

    /// Only PyTorch's own snapshots tell what its allocator had reserved.
    pub(super) fn is_pytorchs(&self) -> bool {
        self.trace.recorded_peak_reserved().is_some()
    }

    /// The least that any allocator needs to grant the last failed request too.
    pub(super) fn needed_with_failure(&self) -> usize {
        let at_failure = self.trace.failure().map(|it| it.usage.needed().saturating_add(it.bytes));
        self.peak.needed().max(at_failure.unwrap_or(0))
    }

    /// The moment to explain: the failure, or else the peak.
    pub(super) fn focus(&self) -> (&'static str, &Usage) {
        self.trace.failure().map_or(("the peak", &self.peak), |it| ("the failure", &it.usage))
    }

    pub(super) fn headline(&self, failure: &Failure) -> String {
        let device = self.trace.device().map(|it| format!(" on device {it}")).unwrap_or_default();
        format!("{}: ran out of memory{device}, asking for {}", self.name(), size(failure.bytes))
    }

    /// Labelled lines to follow the headline.
    pub(super) fn failure_facts(&self, failure: &Failure) -> Vec<(&'static str, String)> {
        let line = failure.line.map(|line| format!("line {line} of the log"));
        let place = failure.site.as_deref().map(printable).or(line);
        let mut facts = Vec::from_iter(place.map(|place| ("where", place)));
        facts.push(("why", cause(failure)));
        if let earlier @ 1.. = self.trace.failed_allocations() - 1 {
            facts.push(("before", format!("other failed requests: {earlier}")));
        }
        if let later @ 1.. = failure.later_allocations {
            facts.push(("after", format!("the job went on; later allocations: {later}")));
        }
        facts
    }

    /// What a reader should know of the file.
    pub(super) fn notes(&self) -> Vec<String> {
        let (trace, mut notes) = (&self.trace, Vec::new());
        if let Some(line) = trace.cut_line() {
            notes.push(format!("line {line} is cut short, and was left out"));
        }
        if let count @ 1.. = trace.unmatched_frees() {
            notes.push(format!("skipped, as frees with no allocation: {count}"));
        }
        if trace.has_gaps() {
            let effect = "what happened meanwhile is unknown, so the peak may have been higher";
            notes.push(format!("the history stopped and started again: {effect}"));
        }
        let Some(device) = trace.device() else { return notes };
        if self.is_pytorchs()
            && trace.ops().len() == trace.never_freed()
            && trace.failure().is_none()
        {
            let advice = "call torch.cuda.memory._record_memory_history() to see a peak";
            notes.push(format!("the snapshot has no frees; if it has no history, {advice}"));
        }
        let mut holders = self.peak.holders.iter().chain(&self.focus().1.holders);
        if self.is_pytorchs() && holders.any(|holder| holder.site.is_none()) {
            let advice = "start the history before the model is built, with the default stacks";
            notes.push(format!("buffers older than the history may have no site: {advice}"));
        }
        if let others @ [_, ..] = trace.other_devices() {
            notes.push(format!("this is device {device}; --device can choose from {others:?}"));
        }
        notes.extend(trace.other_device_figures().iter().map(other_device));
        notes
    }
}

fn other_device(other: &OtherDevice) -> String {
    let outcome = match other.failed_bytes {
        Some(bytes) => format!("ran out of memory asking for {}", size(bytes)),
        None => "no failure".to_owned(),
    };
    format!("device {}: peak live {}, {outcome}", other.device, size(other.peak_live))
}

fn cause(failure: &Failure) -> String {
    const UNRECORDED: &str = "the file does not record the device's free memory";
    let cached = failure.usage.cached.map(|bytes| format!("{} was cached", size(bytes)));
    let free = failure.device_free.map(|bytes| format!("{} was free on the device", size(bytes)));
    let figures = Vec::from_iter(free.iter().chain(&cached).cloned()).join(", and ");
    let had_room = failure.device_free.is_some_and(|free| free >= failure.bytes);
    match (failure.cause, free, cached) {
        (FailureCause::Fragmented, None, None) => {
            format!("probably fragmented memory: the job had held more before ({UNRECORDED})")
        }
        (FailureCause::Fragmented, Some(free), Some(cached)) if had_room => format!(
            "the memory was fragmented under a limit: {cached}, but not in one piece ({free})"
        ),
        (FailureCause::Fragmented, ..) => {
            format!("the memory was fragmented: {figures}, but not in one piece")
        }
        (FailureCause::Limit, ..) => format!("a limit on the job refused it: {figures}"),
        (_, None, _) => {
            format!("probably a full device: the job had never held that much ({UNRECORDED})")
        }
        _ => format!("the device was full: {figures}"),
    }
}

/// `1.0 GiB live, 1.0 GiB idle in private pools, 4.0 MiB cached`.
pub(super) fn breakdown(usage: &Usage) -> String {
    let mut parts = vec![format!("{} live", size(usage.live))];
    if usage.private > 0 {
        parts.push(format!("{} idle in private pools", size(usage.private)));
    }
    parts.extend(usage.cached.map(|bytes| format!("{} cached", size(bytes))));
    parts.join(", ")
}

/// A holder's site, or else the size that its buffers share.
pub(super) fn holder_name(holder: &Holder) -> String {
    let unnamed = || format!("(no site) {} each", size(holder.bytes / holder.buffers));
    holder.site.as_deref().map_or_else(unnamed, printable)
}

pub(super) fn pool_name(pool: &PrivatePool) -> String {
    match pool.id {
        Some([first, second]) => format!("pool ({first}, {second})"),
        None => "pools released before the snapshot".to_owned(),
    }
}
