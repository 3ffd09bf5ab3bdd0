//! The environment variables.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};
use std::sync::Mutex;

use cuda_core::{Error, ErrorKind, Result};
use ferrule_control::{Job, variables};

use crate::lock;

/// A snapshot of this many is well within what `ferrule replay` reads.
const DEFAULT_RECORD_STEPS: usize = 500_000;

/// What the program has set in the place of variables.
static OVERRIDES: Mutex<Vec<(&str, OsString)>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(crate) struct Settings {
    /// For each device, of this process alone.
    pub(crate) cap: Option<usize>,
    /// The outermost first.
    pub(crate) jobs: Vec<Job>,
    pub(crate) record: Option<PathBuf>,
    /// Whether the record's name is already this process's own.
    pub(crate) is_record_unique: bool,
    pub(crate) record_steps: usize,
    pub(crate) control: Option<PathBuf>,
}

impl Settings {
    /// A bad value is an error, since a program must not run uncapped by a slip.
    pub(crate) fn read() -> Result<Self> {
        Self::read_with(&lock(&OVERRIDES))
    }

    /// Uses these values from now on, unless one is bad.
    pub(crate) fn set(values: Vec<(&'static str, OsString)>) -> Result<Self> {
        let settings = Self::read_with(&values)?;
        *lock(&OVERRIDES) = values;
        Ok(settings)
    }

    fn read_with(overrides: &[(&str, OsString)]) -> Result<Self> {
        let variable = |name: &str| {
            let set = overrides.iter().find(|(known, _)| *known == name);
            set.map(|(_, value)| value.clone()).or_else(|| env::var_os(name))
        };
        let bytes = |text: &OsStr| parse_size::parse_size(text.as_bytes()).ok()?.try_into().ok();
        let count = |text: &OsStr| text.to_str()?.parse().ok();
        let jobs = |text: &OsStr| Job::parse_all(text.as_bytes());
        let (size, place) =
            ("a number of bytes, alone or with a unit: 8GiB", "a file in a folder that exists");
        parse(variable, variables::SWITCH, "`on` or `off`", switch)?;
        Ok(Self {
            cap: parse(variable, variables::CAP, size, bytes)?,
            jobs: parse(variable, variables::JOBS, "as `ferrule run` set it", jobs)?
                .unwrap_or_default(),
            record: parse(variable, variables::RECORD, place, file)?,
            is_record_unique: variable(variables::RECORD)
                .is_some_and(|name| name.to_string_lossy().contains("%p")),
            record_steps: parse(variable, variables::RECORD_STEPS, "a whole number", count)?
                .unwrap_or(DEFAULT_RECORD_STEPS),
            control: parse(variable, variables::CONTROL, place, file)?,
        })
    }

    /// The innermost job that sleeps when it is idle.
    pub(crate) fn idle_job(&self) -> Option<&Job> {
        self.jobs.iter().rfind(|job| job.sleep_after.is_some())
    }

    /// Whether something was asked for that needs the hook to see every call.
    pub(crate) fn needs_the_hook(&self) -> bool {
        self.cap.is_some() || self.jobs.iter().any(|job| job.cap.is_some())
    }
}

pub(crate) fn is_switched_off() -> bool {
    matches!(parse(|name| env::var_os(name), variables::SWITCH, "", switch), Ok(Some(false)))
}

fn switch(text: &OsStr) -> Option<bool> {
    match text.to_ascii_lowercase().to_str()? {
        "on" | "1" => Some(true),
        "off" | "0" => Some(false),
        _ => None,
    }
}

fn parse<T>(
    variable: impl Fn(&str) -> Option<OsString>,
    name: &str,
    expected: &str,
    convert: impl Fn(&OsStr) -> Option<T>,
) -> Result<Option<T>> {
    let value = variable(name).unwrap_or_default();
    let text = OsStr::from_bytes(value.as_bytes().trim_ascii());
    let bad = || format!("{name} is {value:?}, but must be {expected}");
    let converted = || convert(text).ok_or_else(|| Error::new(ErrorKind::InvalidArgument, bad()));
    (!text.is_empty()).then(converted).transpose()
}

/// Absolute, since the program may change its folder, and with the process's ID for `%p`.
fn file(text: &OsStr) -> Option<PathBuf> {
    let with_id = text.to_str().map(|text| text.replace("%p", &std::process::id().to_string()));
    let path = path::absolute(with_id.as_deref().map_or(text, OsStr::new)).ok()?;
    (path.parent()?.is_dir() && !path.is_dir()).then_some(path)
}
