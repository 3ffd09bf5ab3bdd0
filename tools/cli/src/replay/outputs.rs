//! The files that a replay writes.

use std::fs::File;
use std::io;
use std::path::Path;

use cuda_test_utils::trace::{Holder, ReadErrorKind, RequestTrace, Trace};

use super::chart::ChartFormat;
use super::{Fallible, Replay};

impl Replay {
    /// Refuses before any work is done, and before anything is overwritten.
    pub(super) fn check_outputs(&self) -> Fallible<()> {
        if self.chart.as_deref().is_some_and(|chart| ChartFormat::of(chart).is_none()) {
            return Err("--chart takes a name that ends in .svg or .html".into());
        }
        if self.chart.is_some() && self.chart == self.snapshot {
            return Err("--chart and --snapshot name the same file".into());
        }
        for (option, path) in [("--snapshot", &self.snapshot), ("--chart", &self.chart)] {
            let Some(path) = path else { continue };
            if self.files.len() > 1 || self.allocator.len() > 1 {
                return Err(format!("{option} takes one trace and one allocator").into());
            }
            if path.is_file() && self.is_users_trace(path) {
                return Err(format!("{option} would overwrite the trace {}", path.display()).into());
            }
        }
        Ok(())
    }

    /// As in `--snapshot traces/*`, with the snapshot's own name forgotten. Only the snapshot of an
    /// earlier replay may be replaced.
    fn is_users_trace(&self, path: &Path) -> bool {
        let is_input = |file: &Path| file.canonicalize().ok() == path.canonicalize().ok();
        let is_replayed = |holder: &Holder| {
            holder.site.as_ref().is_some_and(|site| site.contains("src/trace/replay.rs:"))
        };
        self.files.iter().any(|file| is_input(file))
            || match Trace::from_path(path) {
                Ok(trace) if trace.device().is_none() => true,
                Ok(trace) => !trace.holders_at_peak().iter().all(is_replayed),
                Err(error) if error.kind() == ReadErrorKind::Header => {
                    RequestTrace::from_path(path).is_ok()
                }
                // One that is damaged, or too large to check, may be the only copy.
                Err(_) => true,
            }
    }
}

pub(super) fn write(path: &Path, fill: impl FnOnce(File) -> io::Result<()>) -> Fallible<()> {
    let written = File::create(path).and_then(fill);
    Ok(written.map_err(|error| format!("cannot write {}: {error}", path.display()))?)
}
