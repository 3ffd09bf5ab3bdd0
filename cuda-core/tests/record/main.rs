//! The recorder, and what it writes.

mod csv;
mod processes;
mod recording;
mod report;
mod snapshot;
#[cfg(feature = "tracing")]
mod spans;
mod stored;
mod unpickle;

use cuda_core::record::{Action, History, Recorder};
use cuda_core::{Device, Stream};

/// Text that means something to a spreadsheet, a CSV reader, a terminal or a browser.
const HOSTILE_TAG: &str = "=cmd|' /C x'!A0,\"é\"\r\nfree,0,8,0\u{1b}[2J</script>";

fn start(device: &Device) -> (Recorder, Stream) {
    (Recorder::builder(device).start().unwrap(), device.new_stream().unwrap())
}

fn steps(history: &History) -> Vec<(Action, u64, usize)> {
    history.entries().iter().map(|e| (e.action, e.record.id, e.record.bytes)).collect()
}
