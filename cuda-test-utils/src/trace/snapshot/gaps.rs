//! Adds the allocations and frees that a history lacks: those before its start, and those of a time
//! when it was stopped.
//!
//! Nothing marks a stop. It shows as two blocks that claim one address.

use rustc_hash::{FxHashMap, FxHashSet};

use super::ranges::Ranges;
use super::records::{Action, DeviceRecords, Entry};

/// A history in which every free has its allocation, and no address is allocated twice.
pub(super) struct WholeHistory {
    pub(super) entries: Vec<Entry>,
    /// How many of the first entries are blocks older than the history.
    pub(super) older: usize,
    pub(super) has_gaps: bool,
}

/// A block whose allocation was not recorded.
struct Unrecorded {
    block: Entry,
    /// The position of its free, or else the history's length.
    freed_at: usize,
    /// The position that it is allocated before.
    allocated_at: usize,
}

#[derive(Default)]
struct Pairing {
    /// In the order of `freed_at`.
    unrecorded: Vec<Unrecorded>,
    /// The positions of the allocations whose frees were not recorded.
    lost_frees: FxHashSet<usize>,
    /// The positions that contradict an earlier one. A stop came before each.
    conflicts: Vec<usize>,
}

pub(super) fn fill(device: &mut DeviceRecords) -> WholeHistory {
    let mut history = std::mem::take(&mut device.history);
    let mut pairing = Pairing::of(&mut history, device);
    if !pairing.conflicts.is_empty() || !pairing.lost_frees.is_empty() {
        pairing.date_unrecorded(&history);
    }
    let Pairing { unrecorded, lost_frees, conflicts } = pairing;

    let mut whole = WholeHistory {
        entries: Vec::with_capacity(history.len() + unrecorded.len() + lost_frees.len()),
        older: unrecorded.partition_point(|it| it.allocated_at == 0),
        has_gaps: !conflicts.is_empty(),
    };
    // A block whose free was lost counts until its memory is used again.
    let mut stale = Ranges::<Entry>::new();
    let mut push = |entry: Entry, has_lost_free: bool| {
        while entry.action == Action::Alloc
            && let Some((_, block)) = stale.remove_overlapping(&entry.range())
        {
            whole.entries.push(Entry { action: Action::Free, ..block });
            whole.has_gaps = true;
        }
        if has_lost_free {
            stale.insert(entry.range(), entry);
        }
        whole.entries.push(entry);
    };
    let mut unrecorded = unrecorded.iter().peekable();
    for position in 0..=history.len() {
        while let Some(next) = unrecorded.next_if(|it| it.allocated_at == position) {
            push(next.block, false);
        }
        if let Some(&entry) = history.get(position) {
            push(entry, lost_frees.contains(&position));
        }
    }
    whole
}

/// One record may have the size that was asked for, and the other that size rounded.
fn have_one_size(first: &Entry, second: &Entry) -> bool {
    const PYTORCH_ROUNDING: usize = 512;
    second.bytes == 0 || first.bytes.abs_diff(second.bytes) < PYTORCH_ROUNDING
}

impl Pairing {
    /// Also gives an allocation with no site that of its active block.
    fn of(history: &mut [Entry], device: &DeviceRecords) -> Self {
        let mut pairing = Self::default();
        // For each address seen, the position of its live allocation.
        let mut addresses = FxHashMap::<u64, Option<usize>>::default();
        for (position, entry) in history.iter().enumerate() {
            match entry.action {
                Action::Alloc => {
                    if let Some(Some(earlier)) = addresses.insert(entry.address, Some(position)) {
                        pairing.lost_frees.insert(earlier);
                        pairing.conflicts.push(position);
                    }
                }
                Action::Free => {
                    pairing.end(entry, position, addresses.insert(entry.address, None), history);
                }
                _ => {}
            }
        }
        for block in &device.active {
            let known = addresses.insert(block.address, None);
            if let Some(position) = pairing.end(block, history.len(), known, history) {
                history[position].site = history[position].site.or(block.site);
            }
        }
        if !device.segments.is_empty() {
            pairing.lost_frees.extend(addresses.into_values().flatten());
        }
        pairing
    }

    /// Finds the allocation of a block that is freed at `position`, or is active at the end.
    fn end(
        &mut self,
        block: &Entry,
        position: usize,
        known: Option<Option<usize>>,
        history: &[Entry],
    ) -> Option<usize> {
        if let Some(live) = known {
            if live.is_some_and(|live| have_one_size(&history[live], block)) {
                return live;
            }
            self.lost_frees.extend(live);
            self.conflicts.push(position);
        }
        let block = Entry { action: Action::Alloc, ..*block };
        self.unrecorded.push(Unrecorded { block, freed_at: position, allocated_at: 0 });
        None
    }

    /// A block whose memory the history used for another is not older than the history. It is placed
    /// at the first conflict after that use, and `unrecorded` is sorted by those places.
    fn date_unrecorded(&mut self, history: &[Entry]) {
        let mut last_uses = Vec::new();
        let mut held = Ranges::new();
        let mut later = self.unrecorded.iter().enumerate().rev().peekable();
        for (position, entry) in history.iter().enumerate().rev() {
            while let Some((index, next)) = later.next_if(|(_, it)| it.freed_at > position) {
                held.insert(next.block.range(), index);
            }
            while matches!(entry.action, Action::Alloc | Action::Free)
                && let Some((_, index)) = held.remove_overlapping(&entry.range())
            {
                last_uses.push((index, position));
                self.conflicts.push(self.unrecorded[index].freed_at);
            }
        }
        self.conflicts.sort_unstable();
        for (index, last_use) in last_uses {
            let next = self.conflicts.partition_point(|&conflict| conflict <= last_use);
            self.unrecorded[index].allocated_at = self.conflicts[next];
        }
        self.unrecorded.sort_by_key(|it| it.allocated_at);
    }
}
