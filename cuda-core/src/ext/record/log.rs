//! The books of a running recorder.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Instant, SystemTime};

use cuda_driver::DeviceId;

use super::{Action, Entry, History, Holder, Record};
use crate::base::MemoryHolder;
use crate::memory::Liveness;

#[derive(Debug)]
pub(super) struct Log {
    capacity: usize,
    started: Instant,
    started_at: SystemTime,
    entries: VecDeque<Entry>,
    lost_entries: u64,
    next_id: u64,
    /// By address. No two overlap.
    live: BTreeMap<u64, Live>,
}

#[derive(Debug)]
struct Live {
    record: Record,
    /// The id that it was allocated with. A truncation gives the record another.
    first_id: u64,
    liveness: Liveness,
}

impl Log {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            capacity,
            started: Instant::now(),
            started_at: SystemTime::now(),
            entries: VecDeque::new(),
            lost_entries: 0,
            next_id: 0,
            live: BTreeMap::new(),
        }
    }

    /// Returns the allocation's id, or `None` if it is part of a buffer that is already counted.
    pub(super) fn allocated(&mut self, record: Record, liveness: Liveness) -> Option<u64> {
        let start = record.address.as_raw();
        while let Some((&address, earlier)) = self.live.range(..record.end()).next_back()
            && earlier.record.end() > start
        {
            if earlier.liveness.is_live() {
                return None;
            }
            // Another thread has freed that memory, and has yet to tell us.
            self.freed(address, earlier.first_id);
        }
        let record = self.numbered(record);
        let id = record.id;
        self.push(Action::Alloc, record.clone());
        self.live.insert(start, Live { record, first_id: id, liveness });
        Some(id)
    }

    pub(super) fn freed(&mut self, address: u64, id: u64) {
        if self.live.get(&address).is_some_and(|live| live.first_id == id)
            && let Some(live) = self.live.remove(&address)
        {
            self.push(Action::Free, live.record);
        }
    }

    /// A trace has no step for this, so it is a free, and an allocation of what is left.
    pub(super) fn truncated(&mut self, address: u64, bytes: usize) {
        let Some(live) = self.live.remove(&address) else { return };
        self.push(Action::Free, live.record.clone());
        if bytes > 0 {
            let record = self.numbered(Record { bytes, ..live.record });
            self.push(Action::Alloc, record.clone());
            self.live.insert(address, Live { record, ..live });
        }
    }

    pub(super) fn refused(&mut self, record: Record, device_free: Option<usize>) {
        let record = self.numbered(record);
        self.push(Action::OutOfMemory { device_free }, record);
    }

    fn numbered(&mut self, record: Record) -> Record {
        self.next_id += 1;
        Record { id: self.next_id - 1, ..record }
    }

    fn push(&mut self, action: Action, record: Record) {
        if self.entries.len() == self.capacity {
            self.lost_entries += 1;
            if self.entries.pop_front().is_none() {
                return;
            }
        }
        self.entries.push_back(Entry { action, time: self.started.elapsed(), record });
    }

    pub(super) fn holders(&self) -> Vec<Holder> {
        Holder::of(self.live.values().map(|live| &live.record))
    }

    pub(super) fn history(&self, device: DeviceId, memory_holders: Vec<MemoryHolder>) -> History {
        History {
            device,
            memory_holders,
            started_at: self.started_at,
            entries: self.entries.iter().cloned().collect(),
            lost_entries: self.lost_entries,
            live: self.live.values().map(|live| live.record.clone()).collect(),
        }
    }
}

impl Record {
    pub(super) fn end(&self) -> u64 {
        self.address.as_raw().saturating_add(self.bytes as u64)
    }
}
