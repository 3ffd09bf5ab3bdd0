//! What a recorder notes.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use crate::oom::Size;
use crate::sort::{falling, sorted_by};
use crate::{DevicePtr, MemoryKind};

/// Who asked for memory.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Site {
    /// The call. Put `#[track_caller]` on a helper of your own to get its caller here instead.
    pub location: &'static Location<'static>,
    /// The innermost [`with_tag`](super::with_tag) around the call.
    pub tag: Option<Arc<str>>,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.location)?;
        self.tag.iter().try_for_each(|tag| write!(f, " {tag:?}"))
    }
}

/// One request for memory.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Counts the recorder's requests from 0, and so pairs a free with its allocation.
    pub id: u64,
    /// The first byte, or null if the request failed.
    pub address: DevicePtr,
    /// The size asked for.
    pub bytes: usize,
    /// Where the memory lives.
    pub kind: MemoryKind,
    /// Who asked.
    pub site: Site,
    /// The raw handle of the stream that it was allocated on.
    pub(super) stream: usize,
}

/// What happened to a [`Record`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// It was allocated.
    Alloc,
    /// It went back to its resource.
    Free,
    /// It was refused.
    #[non_exhaustive]
    OutOfMemory {
        /// The device's free memory then, if that could be read.
        device_free: Option<usize>,
    },
}

/// One step of a [`History`](super::History).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// What happened.
    pub action: Action,
    /// When, on the host, since the recorder started.
    pub time: Duration,
    /// To what.
    pub record: Record,
}

/// The live buffers of one kind that one site allocated.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// Who allocated them.
    pub site: Site,
    /// Where they live.
    pub kind: MemoryKind,
    /// How many there are.
    pub buffers: usize,
    /// Their total size.
    pub bytes: usize,
}

impl Holder {
    /// Largest first.
    pub(super) fn of<'a>(live: impl Iterator<Item = &'a Record>) -> Vec<Self> {
        let mut groups = BTreeMap::new();
        for Record { site, kind, bytes, .. } in live {
            let empty = || Self { site: site.clone(), kind: *kind, buffers: 0, bytes: 0 };
            let holder = groups.entry((site, *kind as u8)).or_insert_with(empty);
            holder.buffers += 1;
            holder.bytes += bytes;
        }
        sorted_by(groups.into_values().collect(), |holder| falling(holder.bytes))
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            MemoryKind::Device => "",
            MemoryKind::Pinned => " pinned",
            MemoryKind::Managed => " managed",
        };
        let plural = if self.buffers == 1 { "" } else { "s" };
        write!(
            f,
            "{} in {}{kind} buffer{plural} from {}",
            Size(self.bytes),
            self.buffers,
            self.site
        )
    }
}
