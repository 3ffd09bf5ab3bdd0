//! A store's entries, in the order in which each kind of room is taken from them.
//!
//! Nothing is copied, freed or woken under the lock: callers take what they need out of it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;

use cuda_driver::Driver;
use rustc_hash::FxHashMap;

use super::SpillStats;
use super::entry::{Entry, EntryId, List, Lists, OnDevice, Order, Saved, Scope};
use crate::base::{Error, Guard, Mutex, Rank, Result};

pub(super) struct Table {
    entries: Mutex<Entries>,
    driver: Driver,
}

#[derive(Default)]
pub(super) struct Entries {
    by_id: FxHashMap<EntryId, Entry>,
    /// None is empty.
    lists: FxHashMap<List, BTreeSet<Order>>,
    clock: u64,
    pub(super) stats: SpillStats,
    /// None is all zero.
    pub(super) transit: FxHashMap<Scope, Transit>,
    /// The bytes on their way from pinned memory to the file.
    pub(super) demoting: usize,
    /// The moves that the workers have yet to finish.
    pub(super) with_workers: usize,
    pub(super) last_failed_write: Option<Arc<Error>>,
    /// By [`Awaited`].
    ends: [Ends; 2],
}

/// What a request that is short of room waits for. One that has found the tiers full must not hear of
/// another's attempt, or the two would keep waking each other.
#[derive(Clone, Copy)]
pub(super) enum Awaited {
    AnyMove,
    WorkersMove,
}

/// How many such moves have ended, and who waits for the next.
#[derive(Default)]
pub(super) struct Ends {
    pub(super) count: u64,
    pub(super) wakers: Vec<Waker>,
}

/// The bytes of a scope that are being moved.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Transit {
    pub(super) leaving: usize,
    pub(super) arriving: usize,
}

impl Table {
    pub(super) fn new(driver: &Driver) -> Self {
        Self { entries: Mutex::new(Rank::SpillTable, Entries::default()), driver: driver.clone() }
    }

    /// It fails only in a forked child.
    pub(super) fn lock(&self) -> Result<Guard<'_, Entries>> {
        self.entries.lock_unless_forked(&self.driver)
    }
}

impl Entries {
    pub(super) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub(super) fn insert(&mut self, bytes: usize, priority: i32, on_device: OnDevice) -> EntryId {
        let used_at = self.tick();
        let id = EntryId(used_at);
        let entry = Entry {
            bytes,
            order: Order { is_prefetched: false, priority, used_at, id },
            on_device: None,
            saved: None,
            users: 0,
            is_moving: false,
            failure: None,
            dependencies: Vec::new(),
            wakers: Vec::new(),
            listed: Lists::new(),
        };
        self.by_id.insert(id, entry);
        self.edit(id, |entry| entry.on_device = Some(on_device));
        id
    }

    /// Returns what is to be dropped outside the lock.
    pub(super) fn remove(&mut self, id: EntryId) -> impl Sized + use<> {
        let copies = self.edit(id, |entry| (entry.on_device.take(), entry.saved.take()));
        (copies, self.by_id.remove(&id))
    }

    pub(super) fn get(&self, id: EntryId) -> Option<&Entry> {
        self.by_id.get(&id)
    }

    /// The one way to change an entry, which keeps the lists and the figures right. It is `None` if
    /// the buffer has been dropped.
    pub(super) fn edit<R>(
        &mut self,
        id: EntryId,
        change: impl FnOnce(&mut Entry) -> R,
    ) -> Option<R> {
        let entry = self.by_id.get_mut(&id)?;
        let order = entry.order;
        let before = entry.footprint();
        let outcome = change(entry);
        let SpillStats { device, pinned, disk, .. } = &mut self.stats;
        for ((total, before), after) in
            [device, pinned, disk].into_iter().zip(before).zip(entry.footprint())
        {
            *total = *total - before + after;
        }
        let lists = entry.lists();
        if order == entry.order && lists == entry.listed {
            return Some(outcome);
        }
        for list in &entry.listed {
            let members = self.lists.get_mut(list).expect("a list lasts while it has members");
            members.remove(&order);
            if members.is_empty() {
                self.lists.remove(list);
            }
        }
        for list in &lists {
            self.lists.entry(*list).or_default().insert(entry.order);
        }
        entry.listed = lists;
        Some(outcome)
    }

    pub(super) fn members(&self, list: List) -> impl Iterator<Item = &Entry> {
        self.lists.get(&list).into_iter().flatten().map(|order| &self.by_id[&order.id])
    }

    /// For a budget whose charges reach further than they did.
    pub(super) fn list_again(&mut self, scope: Scope) {
        for id in first_of(self.members(List::Evictable(scope)), usize::MAX) {
            self.edit(id, |_| ());
        }
    }

    /// Takes copies of at least `bytes` from a list of spare ones, or else all of them.
    pub(super) fn take_spare(&mut self, list: List, bytes: usize) -> Vec<Saved> {
        let ids = first_of(self.members(list), bytes);
        ids.into_iter().filter_map(|id| self.edit(id, |entry| entry.saved.take())?).collect()
    }

    pub(super) fn ends(&mut self, awaited: Awaited) -> &mut Ends {
        &mut self.ends[awaited as usize]
    }

    pub(super) fn transit(&self, scope: Scope) -> Transit {
        self.transit.get(&scope).copied().unwrap_or_default()
    }
}

/// The fewest that hold `bytes`, or else all.
pub(super) fn first_of<'a>(
    mut entries: impl Iterator<Item = &'a Entry>,
    mut bytes: usize,
) -> Vec<EntryId> {
    let mut ids = Vec::new();
    while bytes > 0
        && let Some(entry) = entries.next()
    {
        bytes = bytes.saturating_sub(entry.bytes);
        ids.push(entry.order.id);
    }
    ids
}
