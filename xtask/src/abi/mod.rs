//! `cargo xtask abi`: holds `cuda-sys` against what a C compiler makes of the real headers.

mod facts;
mod functions;
mod header;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use self::facts::Fact;
use self::header::Header;
use crate::{wheels, workspace};

const KNOWN_DIFFERENCES: &str = "ci/abi-differences.txt";
const OLDER_HEADERS: [&str; 2] = ["12.0", "12.9"];

#[derive(Clone, Copy, PartialEq)]
enum Age {
    /// The bindings were made from it, so it has every item.
    Current,
    Older,
}

pub(crate) fn run() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    let source = workspace::root().join("cuda-sys/src");
    let generated = source.join("generated");
    let driver =
        facts::measure(&[generated.join("driver_types.rs"), source.join("constants.rs")], scratch)?;
    let table = fs::read_to_string(generated.join("driver_functions.rs"))?;

    let mut headers = vec![("newest", wheels::current_headers("newest", "cuda.h")?, Age::Current)];
    for label in OLDER_HEADERS {
        headers.push((label, wheels::folder_of(label, "cuda.h")?, Age::Older));
    }
    let mut found = BTreeSet::new();
    for (label, folder, age) in headers {
        let header = Header::open(&folder.join(wheels::DRIVER_HEADER))?;
        let mut differences = compare(label, &header, age, &driver, scratch)?;
        differences.extend(functions::compare(&header, &table)?);
        found.extend(differences.iter().map(|difference| format!("{label}: {difference}")));
    }
    for (label, file) in [("nvrtc", "nvrtc.h"), ("nvjitlink", "nvJitLink.h")] {
        let facts = facts::measure(&[generated.join(format!("{label}_types.rs"))], scratch)?;
        let header = Header::open(&wheels::current_headers(label, file)?.join(file))?;
        let differences = compare(label, &header, Age::Current, &facts, scratch)?;
        found.extend(differences.iter().map(|difference| format!("{label}: {difference}")));
    }

    reconcile(&found, &fs::read_to_string(workspace::root().join(KNOWN_DIFFERENCES))?)?;
    println!("the only differences are the {} in {KNOWN_DIFFERENCES}", found.len());
    Ok(())
}

fn compare(
    label: &str,
    header: &Header,
    age: Age,
    facts: &[(Fact, i64)],
    scratch: &Path,
) -> Result<Vec<String>> {
    // New fields are carved out of padding, which therefore moves and shrinks harmlessly.
    let facts: Vec<_> =
        facts.iter().filter(|(fact, _)| age == Age::Current || !fact.is_padding).collect();
    let expressions: Vec<_> = facts.iter().map(|(fact, _)| fact.c.as_str()).collect();
    let values = header.evaluate(&expressions, scratch)?;
    let compared = values.iter().flatten().count();
    println!("{label}: compared {compared} of {} sizes, offsets and constants", facts.len());
    ensure!(compared * 2 > facts.len(), "the {label} header has too few of the items");

    let differences = facts.iter().zip(values).filter_map(|((fact, ours), theirs)| match theirs {
        Some(theirs) if theirs != *ours => Some(format!("{} is {theirs}, not {ours}", fact.label)),
        None if age == Age::Current => Some(format!("{} is not in the header", fact.label)),
        _ => None,
    });
    Ok(differences.collect())
}

/// The list must be exact: an entry that no longer applies could hide a later change.
fn reconcile(found: &BTreeSet<String>, list: &str) -> Result<()> {
    let entries = list.lines().map(str::trim).filter(|l| !l.is_empty() && !l.starts_with('#'));
    let listed: BTreeSet<_> = entries.map(str::to_owned).collect();
    let unlisted = found.difference(&listed).map(|line| format!("\n  unlisted  {line}"));
    let stale = listed.difference(found).map(|line| format!("\n  stale     {line}"));
    let report: String = unlisted.chain(stale).collect();
    ensure!(report.is_empty(), "the headers and {KNOWN_DIFFERENCES} disagree:{report}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlisted_and_stale_differences_both_fail() {
        let found = BTreeSet::from(["12.0: a".to_owned()]);
        assert!(reconcile(&found, "# why\n\n12.0: a\n").is_ok());
        let report = reconcile(&found, "12.0: b").unwrap_err().to_string();
        assert!(report.contains("unlisted  12.0: a") && report.contains("stale     12.0: b"));
    }

    #[test]
    fn a_wrong_field_and_a_wrong_constant_are_found() -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let (rust, c) = (scratch.path().join("types.rs"), scratch.path().join("demo.h"));
        let types = "#[repr(C)] pub struct Pair { pub a: u32, pub type_: u16, pub newer: u16 }
                     pub const LIMIT: u32 = 2;";
        fs::write(&rust, types)?;
        fs::write(&c, "struct Pair { int a; int type; };\nint newer;\n#define LIMIT 3\n")?;
        let facts = facts::measure(&[rust], scratch.path())?;
        let found = compare("demo", &Header::open(&c)?, Age::Older, &facts, scratch.path())?;
        assert_eq!(found, ["size of Pair.type is 4, not 2", "LIMIT is 3, not 2"]);
        Ok(())
    }
}
