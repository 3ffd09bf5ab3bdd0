//! Why a trace could not be read.

use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::{fmt, io};

/// A trace that could not be read. It prints as `path: line N: cause`.
#[derive(Debug, thiserror::Error)]
pub struct ReadError {
    kind: ReadErrorKind,
    path: Option<PathBuf>,
    line: Option<usize>,
    cause: String,
    is_over_max_bytes: bool,
    /// Wrapped because an `io::Error` would cost this type its unwind safety. It is only ever read.
    source: Option<AssertUnwindSafe<io::Error>>,
}

/// The sort of fault behind a [`ReadError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReadErrorKind {
    /// The input is missing, unreadable, or damaged gzip.
    Io,
    /// The input is past a stated limit.
    TooLarge,
    /// The input is in none of the formats: no row names the columns that are needed.
    Header,
    /// A row is malformed or contradicts an earlier one.
    Row,
    /// A pickle is damaged, or is not a PyTorch memory snapshot.
    Snapshot,
}

impl ReadError {
    pub(super) fn new(kind: ReadErrorKind, cause: impl fmt::Display) -> Self {
        let cause = cause.to_string();
        Self { kind, path: None, line: None, cause, is_over_max_bytes: false, source: None }
    }

    pub(super) fn over_max_bytes(what: &str, max_bytes: u64) -> Self {
        let cause = format!("{what} is larger than the limit of {max_bytes} bytes");
        Self { is_over_max_bytes: true, ..Self::new(ReadErrorKind::TooLarge, cause) }
    }

    /// The error of a read, which may be one of ours that was passed through `io::Read`.
    pub(super) fn of_input(error: io::Error) -> Self {
        let other = |error: io::Error| Self::io(format!("cannot read the input: {error}"), error);
        error.downcast().unwrap_or_else(other)
    }

    pub(super) fn io(cause: String, source: io::Error) -> Self {
        Self { source: Some(AssertUnwindSafe(source)), ..Self::new(ReadErrorKind::Io, cause) }
    }

    pub(super) fn at_line(self, line: usize) -> Self {
        Self { line: Some(line), ..self }
    }

    /// A snapshot has no rows to blame.
    pub(super) fn in_snapshot(self) -> Self {
        match self.kind {
            ReadErrorKind::Row => Self { kind: ReadErrorKind::Snapshot, ..self },
            _ => self,
        }
    }

    pub(super) fn in_file(self, path: &Path) -> Self {
        Self { path: Some(path.to_owned()), ..self }
    }

    /// The sort of fault.
    pub fn kind(&self) -> ReadErrorKind {
        self.kind
    }

    /// Whether a larger [`Reader::max_bytes`](super::Reader::max_bytes) would have let it through.
    pub fn is_over_max_bytes(&self) -> bool {
        self.is_over_max_bytes
    }

    /// The line at fault, counted from 1 as an editor does.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// The file at fault, when the input was a file.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = &self.path {
            write!(f, "{}: ", path.display())?;
        }
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&self.cause)
    }
}

/// Quotes input for a message: short, and with control characters escaped.
pub(super) fn excerpt(text: &str) -> String {
    const MOST_CHARS: usize = 60;
    match text.char_indices().nth(MOST_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
