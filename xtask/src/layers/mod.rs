//! `cargo xtask layers`: cuda-core's `base` and `fit` stand alone, and `unsafe` is opted into by the file.

mod imports;
mod source;
#[cfg(test)]
mod tests;
mod unsafe_code;

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Result, ensure};

use crate::workspace;
use source::Source;

const SOURCES: &str = "cuda-core/src";
/// These import from no other folder, except that `fit` may use `base`.
const STANDALONE: [&str; 2] = ["base", "fit"];
const FOLDERS: [&str; 13] = [
    "base", "fit", "context", "backing", "runtime", "memory", "alloc", "arena", "sleep", "ops",
    "graph", "spill", "ext",
];
const ROOT_FILES: [&str; 2] = ["lib.rs", "compile_fail.rs"];

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Violation {
    /// From the top of the sources.
    path: String,
    line: usize,
    rule: &'static str,
    message: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: [{}] {}", self.path, self.line, self.rule, self.message)
    }
}

pub(crate) fn run() -> Result<()> {
    let sources = Source::read_all(&workspace::root().join(SOURCES))?;
    let violations = check(&sources);
    for violation in &violations {
        eprintln!("{SOURCES}/{violation}");
    }
    ensure!(violations.is_empty(), "{} violations in {SOURCES}", violations.len());
    let (opted_in, files) = (unsafe_code::files_opted_in(&sources), sources.len());
    println!("{SOURCES} is layered, and {opted_in} of its {files} files opt in to unsafe code");
    Ok(())
}

fn check(sources: &[Source]) -> BTreeSet<Violation> {
    let mut violations = BTreeSet::from_iter(unsafe_code::check(sources));
    for source in sources {
        match source.folder() {
            Some(folder) if FOLDERS.contains(&folder) => violations.extend(imports::check(source)),
            None if ROOT_FILES.contains(&source.path.as_str()) => {}
            Some(folder) => {
                let message = format!("{folder}/ is not one of {}", FOLDERS.join(", "));
                violations.insert(source.violation(1, "unknown-folder", message));
            }
            None => {
                let message = format!("only {} may be in no folder", ROOT_FILES.join(" and "));
                violations.insert(source.violation(1, "stray-file", message));
            }
        }
    }
    violations
}
