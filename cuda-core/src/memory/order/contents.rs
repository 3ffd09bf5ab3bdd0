//! Which of a resource's bytes hold nothing: lost to a discard, or not committed.

use std::ops::Range;

use rangemap::RangeSet;

use super::access::{Coverage, Footprint};
use super::attributes::Attribute;
use super::replay_lock::ReplayLock;
use super::{Resource, Use};
use crate::base::{Error, ErrorKind, Result};
use crate::context::{DeviceState, Gate, Generation};

/// Ranges are of bytes, from the start of the allocation.
#[derive(Debug, Clone)]
pub(super) struct Contents {
    /// A tracker is not told its resource's size, so this is `usize::MAX` until a use shows it.
    size: usize,
    /// The discards up to this one have been taken in.
    seen: Generation,
    lost: RangeSet<usize>,
    uncommitted: RangeSet<usize>,
}

fn remove(ranges: &mut RangeSet<usize>, range: Range<usize>) {
    if !range.is_empty() {
        ranges.remove(range);
    }
}

/// The first bytes of `footprint` that are in `ranges`.
fn first_overlap(ranges: &RangeSet<usize>, footprint: Footprint) -> Option<Range<usize>> {
    if ranges.is_empty() {
        return None;
    }
    footprint.ranges().find_map(|used| {
        let found = ranges.overlapping(&used).next()?;
        Some(found.start.max(used.start)..found.end.min(used.end))
    })
}

impl Contents {
    pub(super) fn new(made_in: Generation) -> Self {
        Self {
            size: usize::MAX,
            seen: made_in,
            lost: RangeSet::new(),
            uncommitted: RangeSet::new(),
        }
    }

    pub(super) fn catch_up(&mut self, last_discard: Generation) {
        if last_discard > self.seen {
            self.seen = last_discard;
            self.lost = self.uncommitted.gaps(&(0..self.size)).collect();
        }
    }

    pub(super) fn limit_to(&mut self, size: usize) {
        if size < self.size {
            self.resize(size);
        }
    }

    fn resize(&mut self, size: usize) {
        self.size = size;
        remove(&mut self.lost, size..usize::MAX);
    }

    /// Those of a part that covers `bytes`.
    pub(super) fn of_part(&self, bytes: Range<usize>) -> Self {
        let shift = |lost: &Range<usize>| {
            lost.start.saturating_sub(bytes.start)..lost.end.min(bytes.end) - bytes.start
        };
        let lost = self.lost.overlapping(&bytes).map(shift).filter(|lost| !lost.is_empty());
        Self { size: bytes.len(), lost: lost.collect(), ..Self::new(self.seen) }
    }

    pub(super) fn has_lost(&self) -> bool {
        !self.lost.is_empty()
    }

    /// Whether every use is allowed.
    pub(super) fn is_whole(&self) -> bool {
        self.lost.is_empty() && self.uncommitted.is_empty()
    }

    pub(super) fn check(&self, usage: Use, footprint: Footprint, is_frozen: bool) -> Result<()> {
        if footprint.coverage == Coverage::All
            && let Some(bytes) = first_overlap(&self.uncommitted, footprint)
        {
            return Err(Error::invalid(format!(
                "bytes {bytes:?} of the virtual buffer are not committed; commit them first"
            )));
        }
        match first_overlap(&self.lost, footprint) {
            Some(bytes) if usage == Use::Read => Err(discarded(bytes, is_frozen)),
            _ => Ok(()),
        }
    }

    /// For a read of all of it.
    pub(super) fn check_none_lost(&self) -> Result<()> {
        self.lost.first().map_or(Ok(()), |bytes| Err(discarded(bytes.clone(), false)))
    }

    pub(super) fn note_write(&mut self, footprint: Footprint) {
        if self.has_lost() {
            for range in footprint.ranges() {
                self.lost.remove(range);
            }
        }
    }

    /// Counts as lost what is lost in `other` too.
    pub(super) fn add_losses_of(&mut self, other: &Self) {
        self.lost.extend(other.lost.iter().cloned());
    }

    /// `later` is a copy of these contents, in which some writes have been noted.
    pub(super) fn take_writes_of(&mut self, later: &Self) {
        self.lost = self.lost.intersection(&later.lost).collect();
    }
}

#[cold]
fn discarded(bytes: Range<usize>, is_frozen: bool) -> Error {
    let problem = if is_frozen {
        "the frozen buffer lost its contents in a sleep with SleepContents::Discard; load it again \
         into a new buffer, and keep it in memory that sleeps with SleepContents::Save"
            .to_owned()
    } else {
        format!(
            "bytes {bytes:?} of the buffer were lost in a sleep with SleepContents::Discard; write \
             them, as with a fill, before they are read"
        )
    };
    Error::of(ErrorKind::Discarded, problem)
}

/// Notes that the memory behind `gate`, which is closed, has lost its contents.
pub(crate) fn note_discard(gpu: &DeviceState, gate: &Gate) {
    gate.note_discard();
    gpu.shared().replay_lock.changes.note_discard();
}

/// For a virtual buffer, which is borrowed mutably.
impl Resource {
    /// Sets the size of its elements, which is what a discard can lose.
    pub(crate) fn set_element_bytes(&self, bytes: usize) {
        self.lock().contents().resize(bytes);
    }

    /// Notes that `bytes` have been given memory of their own, or are no longer part of the buffer.
    pub(crate) fn note_committed(&self, bytes: Range<usize>) {
        let mut tracked = self.lock();
        let uncommitted = &mut tracked.contents().uncommitted;
        remove(uncommitted, bytes);
        self.attributes.set(Attribute::Sparse, !uncommitted.is_empty());
    }

    /// Notes that the placeholder stands behind `bytes`. No replay that uses them is being queued.
    pub(crate) fn note_uncommitted(&self, bytes: Range<usize>) {
        if bytes.is_empty() {
            return;
        }
        let mut tracked = self.lock();
        let contents = tracked.contents();
        contents.lost.remove(bytes.clone());
        contents.uncommitted.insert(bytes);
        self.attributes.set(Attribute::Sparse, true);
        ReplayLock::of(self.origin()).changes.note_decommit();
    }
}
