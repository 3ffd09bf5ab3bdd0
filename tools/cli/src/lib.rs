//! What the commands do, apart from the program so that tests can choose the driver.

mod doctor;
#[cfg(target_os = "linux")]
mod programs;
#[cfg(target_os = "linux")]
mod replay;
#[cfg(target_os = "linux")]
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

pub use doctor::Doctor;
#[cfg(target_os = "linux")]
pub use programs::{HookLibrary, Ps, Run, Sleep, Wake};
#[cfg(target_os = "linux")]
pub use replay::Replay;

/// How a command ended. Of several outcomes, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Status {
    /// All is well: exit code 0.
    Clean,
    /// It found a problem, such as a trace that does not fit its cap: exit code 1.
    Findings,
    /// It could not do what was asked: exit code 2.
    Failed,
}

impl Status {
    /// The status of a command whose output may have failed. It tells the user if so.
    pub fn of(outcome: io::Result<Self>) -> Self {
        outcome.unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::BrokenPipe {
                _ = writeln!(io::stderr(), "error: cannot write the output: {error}");
            }
            Self::Failed
        })
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}
