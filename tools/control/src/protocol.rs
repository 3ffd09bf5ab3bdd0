//! What is said on a program's socket.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use serde::{Deserialize, Serialize};

use crate::Job;

const LONGEST_TAG: usize = 64;

/// Whether a process's memory is on the GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It is.
    Awake,
    /// It is not, and work wakes it.
    Asleep,
    /// It is not, and work waits until it is told to wake.
    Held,
}

/// A process's answer to `status`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    /// As it sees itself.
    pub pid: u32,
    /// Its arguments.
    pub command: Vec<String>,
    /// The outermost first.
    pub jobs: Vec<Job>,
    /// Whether it is awake.
    pub state: State,
    /// Whether it is in the driver's checkpoint.
    pub is_context_released: bool,
    /// Since its last work.
    pub idle: Duration,
    /// The host memory that it keeps for sleeping.
    pub host: usize,
    /// Those that it has used.
    pub devices: Vec<DeviceStatus>,
}

/// What a process has on one device, in bytes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeviceStatus {
    /// The ordinal, as the process sees it.
    pub device: usize,
    /// As `nvidia-smi -L` prints it.
    pub uuid: String,
    /// The lowest of those that it is under.
    pub cap: Option<usize>,
    /// What counts against the cap.
    pub memory: usize,
    /// What a wake would add to that.
    pub asleep: usize,
    /// What the driver holds beside that. It is looked up only for `status driver`.
    pub driver: Option<usize>,
}

/// Which contents a sleep does not save.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Discard {
    /// All are saved.
    #[default]
    Nothing,
    /// Those with one of these tags.
    Tags(Vec<String>),
    /// All that is tagged or stream-ordered.
    All,
}

/// The words that may follow `sleep`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SleepOptions {
    /// `discard`, or `discard=TAG,TAG`.
    pub discard: Discard,
    /// `release-context`.
    pub releases_context: bool,
}

/// Whether a command can carry this as a tag.
pub fn is_tag_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_alphanumeric() || "_-.".contains(c);
    (1..=LONGEST_TAG).contains(&name.len()) && name.chars().all(is_allowed)
}

impl SleepOptions {
    /// `None` if a word is unknown.
    pub fn parse(words: &[&str]) -> Option<Self> {
        let mut options = Self::default();
        for &word in words {
            match word {
                "release-context" => options.releases_context = true,
                _ if options.discard != Discard::Nothing => return None,
                "discard" => options.discard = Discard::All,
                _ => {
                    let tags = word.strip_prefix("discard=")?.split(',');
                    options.discard = Discard::Tags(tags.map(str::to_owned).collect());
                }
            }
        }
        Some(options)
    }
}

/// Each word comes after a space.
impl fmt::Display for SleepOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.discard {
            Discard::Nothing => {}
            Discard::Tags(tags) => write!(f, " discard={}", tags.join(","))?,
            Discard::All => f.write_str(" discard")?,
        }
        if self.releases_context { f.write_str(" release-context") } else { Ok(()) }
    }
}

/// Why a command was not carried out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Failure<E = String> {
    /// The process's work or its capture did not end in time. Nothing has changed.
    Busy,
    /// Anything else.
    Error(E),
}

impl<E> From<E> for Failure<E> {
    fn from(error: E) -> Self {
        Self::Error(error)
    }
}

impl<E: fmt::Display> fmt::Display for Failure<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Busy => f.write_str("its work on the GPU, or a capture, did not end in a minute"),
            Self::Error(error) => error.fmt(f),
        }
    }
}

/// Tries a sleep for about a minute. Each attempt is told how long it may hold back new calls.
///
/// Queued work may be waiting for a call that is being held back, so no attempt can wait for good.
/// Short attempts find a moment when it is not, and ever longer ones outlast a long queue.
pub fn retry_while_busy<T, E>(
    mut attempt: impl FnMut(Duration) -> Result<T, Failure<E>>,
) -> Result<T, Failure<E>> {
    const SHORT: Duration = Duration::from_millis(100);
    const LIMIT: Duration = Duration::from_secs(60);
    const PAUSE: Duration = Duration::from_millis(2);
    let start = Instant::now();
    let (mut long, mut next_long) = (2 * SHORT, 2 * SHORT);
    loop {
        let is_long = start.elapsed() >= next_long;
        let outcome = attempt(if is_long { long } else { SHORT });
        if !matches!(outcome, Err(Failure::Busy)) || start.elapsed() > LIMIT {
            return outcome;
        }
        if is_long {
            next_long = start.elapsed() + long / 2;
            long *= 2;
        }
        thread::sleep(PAUSE);
    }
}
