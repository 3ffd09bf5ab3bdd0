//! One entry on its way between tiers. If the move is dropped unfinished, the data is where it was.

use std::sync::Arc;
use std::task::Waker;

use super::entry::{Entry, EntryId, OnDevice, Order, Saved, Scope};
use super::table::{Awaited, Entries, Table, Transit};
use crate::alloc::BudgetAccount;
use crate::base::Error;
use crate::context::Fallible;
use crate::memory::Buffer;

pub(super) enum Route {
    /// Off the device, out of that budget.
    Out(Arc<BudgetAccount>),
    /// From pinned memory to the file.
    Down,
    /// To the device, into that budget.
    In(Arc<BudgetAccount>),
}

impl Route {
    pub(super) fn out(entry: &Entry) -> Self {
        Self::Out(entry.on_device.as_ref().expect("what leaves is on the device").account.clone())
    }
}

/// Never drop it under the table's lock.
pub(super) struct Moving {
    table: Arc<Table>,
    route: Route,
    pub(super) order: Order,
    pub(super) bytes: usize,
    /// The entry's copies when the move began.
    pub(super) on_device: Option<Arc<Buffer<u8>>>,
    pub(super) saved: Option<Saved>,
    /// What a new copy off the device depends on.
    pub(super) dependencies: Vec<Arc<Fallible>>,
    is_with_workers: bool,
}

impl Moving {
    /// The entry exists, and is not moving.
    pub(super) fn begin(
        table: &Arc<Table>,
        entries: &mut Entries,
        id: EntryId,
        route: impl FnOnce(&Entry) -> Route,
    ) -> Self {
        let begin = |entry: &mut Entry| {
            entry.is_moving = true;
            Self {
                table: table.clone(),
                route: route(entry),
                order: entry.order,
                bytes: entry.bytes,
                on_device: entry.on_device.as_ref().map(|copy| copy.buffer.clone()),
                saved: entry.saved.clone(),
                dependencies: Vec::new(),
                is_with_workers: false,
            }
        };
        let moving = entries.edit(id, begin).expect("only an entry that exists is moved");
        moving.count(entries, usize::wrapping_add);
        moving
    }

    /// Adds it to the bytes in transit, or takes it away.
    fn count(&self, entries: &mut Entries, apply: fn(usize, usize) -> usize) {
        let (Route::Out(account) | Route::In(account)) = &self.route else {
            entries.demoting = apply(entries.demoting, self.bytes);
            return;
        };
        // Every level, since a reservation between them may end meanwhile.
        let budgets = account.levels().map(|level| Scope::Budget(level.id()));
        for scope in budgets.chain([Scope::Device]) {
            let transit = entries.transit.entry(scope).or_default();
            match self.route {
                Route::In(_) => transit.arriving = apply(transit.arriving, self.bytes),
                _ => transit.leaving = apply(transit.leaving, self.bytes),
            }
            if *transit == Transit::default() {
                entries.transit.remove(&scope);
            }
        }
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.on_device.as_ref().is_some_and(|buffer| buffer.allocation().resource().is_asleep())
    }

    /// Whether a flag holds the work that writes the device's copy.
    pub(super) fn is_held_by_flag(&self) -> bool {
        let mut writes =
            self.on_device.iter().flat_map(|it| it.allocation().resource().last_writes());
        writes.any(|write| write.is_held_by_flag())
    }

    /// From now on, a request that finds the tiers full waits for it.
    pub(super) fn hand_to_workers(&mut self) {
        if let Ok(mut entries) = self.table.lock() {
            entries.with_workers += 1;
            self.is_with_workers = true;
        }
    }

    /// Ends a move out or down, with the new copy if one was made. The device's copy goes, unless it has
    /// found a user meanwhile.
    pub(super) fn finish_saving(mut self, mut copy: Option<Saved>) {
        // The figures must not show room that this still has.
        self.on_device = None;
        self.saved = None;
        let Ok(mut entries) = self.table.lock() else { return };
        let bytes = self.bytes as u64;
        if copy.is_some() && matches!(self.route, Route::Out(_)) {
            entries.stats.spilled += bytes;
        }
        if let Some(Saved::Disk(_)) = copy {
            entries.stats.written += bytes;
        }
        let evicted = entries.edit(self.order.id, |entry| {
            if copy.is_some() {
                std::mem::swap(&mut entry.saved, &mut copy);
            }
            entry.dependencies.append(&mut self.dependencies);
            entry.dependencies.retain(|work| !work.has_succeeded());
            entry.order.is_prefetched = false;
            entry.on_device.take_if(|_| entry.users == 0)
        });
        drop(entries);
        drop((evicted, copy));
    }

    pub(super) fn finish_loading(self, buffer: Buffer<u8>) {
        let (Ok(mut entries), Route::In(account)) = (self.table.lock(), &self.route) else {
            return;
        };
        let mut copy = Some(OnDevice { buffer: Arc::new(buffer), account: account.clone() });
        entries.stats.unspilled += self.bytes as u64;
        if let Some(Saved::Disk(_)) = self.saved {
            entries.stats.read += self.bytes as u64;
        }
        entries.edit(self.order.id, |entry| entry.on_device = copy.take());
        drop(entries);
    }

    pub(super) fn fail_loading(self, error: Error) {
        if let Ok(mut entries) = self.table.lock() {
            entries.edit(self.order.id, |entry| entry.failure = Some(error));
        }
    }
}

impl Drop for Moving {
    fn drop(&mut self) {
        // Whoever is woken must find the memory free.
        self.on_device = None;
        self.saved = None;
        let Ok(mut entries) = self.table.lock() else { return };
        self.count(&mut entries, usize::wrapping_sub);
        entries.with_workers -= usize::from(self.is_with_workers);
        let mut wakers = Vec::new();
        let by_workers = self.is_with_workers.then_some(Awaited::WorkersMove);
        for awaited in by_workers.into_iter().chain([Awaited::AnyMove]) {
            let ends = entries.ends(awaited);
            ends.count += 1;
            wakers.append(&mut ends.wakers);
        }
        let stays = entries.edit(self.order.id, |entry| {
            entry.is_moving = false;
            wakers.append(&mut entry.wakers);
            entry.on_device.is_some()
        });
        drop(entries);
        wakers.into_iter().for_each(Waker::wake);
        if let (Route::In(account), Some(true)) = (&self.route, stays) {
            account.wake_waiters();
        }
    }
}
