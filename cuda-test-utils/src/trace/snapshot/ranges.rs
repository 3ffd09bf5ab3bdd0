//! A map from address ranges that do not overlap.

use std::collections::BTreeMap;
use std::ops::Range;

pub(super) struct Ranges<T>(BTreeMap<u64, (u64, T)>);

impl<T: Copy> Ranges<T> {
    pub(super) fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(super) fn insert(&mut self, range: Range<u64>, value: T) {
        if !range.is_empty() {
            self.0.insert(range.start, (range.end, value));
        }
    }

    /// The highest that overlaps `range`.
    pub(super) fn overlapping(&self, range: &Range<u64>) -> Option<(Range<u64>, T)> {
        let (&start, &(end, value)) = self.0.range(..range.end).next_back()?;
        (end > range.start).then_some((start..end, value))
    }

    pub(super) fn remove_overlapping(&mut self, range: &Range<u64>) -> Option<(Range<u64>, T)> {
        let (found, value) = self.overlapping(range)?;
        self.0.remove(&found.start);
        Some((found, value))
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = (Range<u64>, T)> {
        self.0.into_iter().map(|(start, (end, value))| (start..end, value))
    }
}
