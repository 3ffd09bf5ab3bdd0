//! `ferrule run`, and the commands for the programs that it has started.

mod library;
mod list;
mod run;
mod sleep;

use std::io::{self, Write};

pub use library::HookLibrary;
pub use list::Ps;
pub use run::Run;
pub use sleep::{Sleep, Wake};

use crate::Status;
use crate::text::printable;

/// A command that has not done its job, with the status that it ends with.
struct Refusal(Status, String);

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self(Status::Failed, error.to_string())
    }
}

fn report(outcome: Result<(), Refusal>) -> Status {
    let Err(Refusal(status, message)) = outcome else { return Status::Clean };
    _ = writeln!(io::stderr(), "error: {}", printable(&message));
    status
}
