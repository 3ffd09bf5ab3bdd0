//! The Python peers of sleeping and loading, from `ci/peers/sleep_and_load.py`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::process::{Command, Stdio};

use crate::targets::LOADERS;
use crate::{Bench, data_folder};

/// Runs the script, and records its samples. Each line of its output is a case, a peer and a rate.
pub(super) fn run(bench: &Bench, arguments: &[&OsStr]) {
    if bench.is_smoke_run() || bench.options.no_peers {
        return;
    }
    bench.report.attempt("set-up", "python", || {
        let mut python = Command::new("python3");
        python.arg(data_folder().join("ci/peers/sleep_and_load.py")).args(arguments);
        let output = python.stderr(Stdio::inherit()).output()?;
        let text = String::from_utf8(output.stdout)?;
        let mut samples = BTreeMap::<_, Vec<f64>>::new();
        for line in text.lines() {
            // A peer may print lines of its own.
            if let [case, peer, rate] = Vec::from_iter(line.split(' '))[..]
                && let Some(&peer) =
                    LOADERS.iter().chain(&["torch_memory_saver"]).find(|it| **it == peer)
            {
                samples.entry((case, peer)).or_default().push(rate.parse()?);
            }
        }
        for ((case, peer), rates) in samples {
            bench.report.record(case, peer, "GB/s", &rates);
        }
        if output.status.success() { Ok(()) } else { Err("the script failed".into()) }
    });
}
