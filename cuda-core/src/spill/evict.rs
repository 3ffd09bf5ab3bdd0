//! Making room on the device. [`Evictor::poll_evict`] is the whole of its policy.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use rustc_hash::FxHashSet;

use super::entry::{Entry, EntryId, List, Scope, enlist};
use super::moving::{Moving, Route};
use super::table::{Awaited, Entries, Transit, first_of};
use super::tiers::Obstacle;
use super::{SpillStore, Store};
use crate::alloc::BudgetAccount;
use crate::base::{Error, ErrorKind, MIB, Result};
use crate::context::TimeSlice;

/// The copies of one driver call. More would keep the first buffer's memory until the last is copied.
pub(super) const BATCH_BYTES: usize = 8 * MIB;
const BATCH_BUFFERS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// A request cannot go on without the room.
    Needed,
    /// It waits for nothing, and leaves prefetched buffers.
    Ahead,
}

/// Makes room for one request.
pub(crate) struct Evictor<'a> {
    store: Option<&'a Store>,
    urgency: Urgency,
    /// The count of failed writes, from when it began to look for room.
    failures_seen: Option<u64>,
    /// With the count of such moves that had ended by then.
    waiting: Option<(Awaited, u64)>,
    has_found_nothing: bool,
    /// The error from the first buffer that was asleep, and those that it has passed over since.
    sleepers: Option<(Error, FxHashSet<EntryId>)>,
    /// All that it has evicted.
    pub(crate) freed: usize,
}

impl<'a> Evictor<'a> {
    pub(crate) fn new(store: Option<&'a SpillStore>, urgency: Urgency) -> Self {
        let store = store.map(|store| &*store.0);
        Self {
            store,
            urgency,
            failures_seen: None,
            waiting: None,
            has_found_nothing: false,
            sleepers: None,
            freed: 0,
        }
    }

    /// Frees about `bytes`, and says whether the request is worth another try.
    pub(crate) async fn make_room(&mut self, scope: Scope, bytes: usize) -> Result<bool> {
        poll_fn(|context| self.poll_make_room(scope, bytes, context)).await
    }

    pub(crate) fn poll_make_room(
        &mut self,
        scope: Scope,
        bytes: usize,
        context: &mut Context<'_>,
    ) -> Poll<Result<bool>> {
        let Some(store) = self.store else { return Poll::Ready(Ok(false)) };
        store.to_host.driver().check_thread()?;
        if self.urgency == Urgency::Ahead {
            let evicted = TimeSlice::default().run(|| self.poll_evict(store, scope, bytes, None));
            return Poll::Ready(Ok(matches!(evicted, Poll::Ready(Ok(true)))));
        }
        if let Some((awaited, count)) = self.waiting.take() {
            let mut waker = Some(context.waker().clone());
            let mut entries = store.table.lock()?;
            if entries.ends(awaited).count == count {
                return self.wait_for(awaited, &mut entries, &mut waker);
            }
            // The move that has ended may have made the room.
            if self.failed_write(&entries).is_none() {
                self.has_found_nothing = false;
                return Poll::Ready(Ok(true));
            }
        }
        let evicted =
            std::task::ready!(self.poll_evict(store, scope, bytes, Some(context.waker())));
        self.failures_seen = None;
        let has_evicted = evicted.or_else(|error| store.evict_saved(scope, bytes).ok_or(error))?;
        // So may another thread, since the request last tried. It gets one more try.
        self.has_found_nothing = !has_evicted && !self.has_found_nothing;
        Poll::Ready(Ok(has_evicted || self.has_found_nothing))
    }

    /// Fails if it has left any buffer because that was asleep.
    pub(super) fn check_none_asleep(self) -> Result<()> {
        self.sleepers.filter(|(_, ids)| !ids.is_empty()).map_or(Ok(()), |(error, _)| Err(error))
    }

    /// Says whether it has freed anything. It is pending only if it has not.
    fn poll_evict(
        &mut self,
        store: &Store,
        scope: Scope,
        bytes: usize,
        waker: Option<&Waker>,
    ) -> Poll<Result<bool>> {
        let mut freed = 0;
        // A buffer that a flag holds would hold up the store's streams, so it is passed over at first.
        let mut held = Some(FxHashSet::default());
        while freed < bytes {
            let mut waker = waker.cloned();
            let mut entries = store.table.lock()?;
            if let Some(error) = self.failed_write(&entries) {
                return Poll::Ready(Err(error));
            }
            let transit = entries.transit(scope);
            let wanted = (bytes - freed).saturating_sub(transit.leaving).min(BATCH_BYTES);
            let is_wanted =
                |entry: &&Entry| self.urgency == Urgency::Needed || !entry.order.is_prefetched;
            let listed = entries.members(List::Evictable(scope)).take_while(is_wanted);
            let passed_over = self.sleepers.iter().map(|(_, ids)| ids).chain(&held);
            let listed =
                listed.filter(|it| !passed_over.clone().any(|ids| ids.contains(&it.order.id)));
            let ids = first_of(listed.take(BATCH_BUFFERS), wanted);
            if ids.is_empty() {
                let is_last_resort =
                    freed == 0 && transit.leaving == 0 && self.urgency == Urgency::Needed;
                if held.take_if(|ids| is_last_resort && !ids.is_empty()).is_some() {
                    continue;
                }
                if freed > 0 || transit == Transit::default() {
                    break;
                }
                return self.wait_for(Awaited::AnyMove, &mut entries, &mut waker);
            }
            let begin = |id| Moving::begin(&store.table, &mut entries, id, Route::out);
            let mut victims = Vec::from_iter(ids.into_iter().map(begin));
            drop(entries);
            if let Some((_, asleep)) = &mut self.sleepers {
                asleep.extend(victims.extract_if(.., |it| it.is_asleep()).map(|it| it.order.id));
            }
            if let Some(held) = &mut held {
                held.extend(
                    victims.extract_if(.., |it| it.is_held_by_flag()).map(|it| it.order.id),
                );
            }
            let saving = store.save(victims);
            freed += saving.freed;
            self.freed += saving.freed;
            match saving.obstacle {
                None => {}
                Some(_) if freed > 0 => break,
                // The store's other buffers may be in memory that is awake.
                Some(Obstacle::Failed(error))
                    if error.kind() == ErrorKind::Asleep
                        && scope == Scope::Device
                        && self.sleepers.is_none() =>
                {
                    self.sleepers = Some((error, FxHashSet::default()));
                }
                Some(obstacle) => {
                    let mut entries = store.table.lock()?;
                    if obstacle.may_pass() && entries.with_workers > 0 {
                        return self.wait_for(Awaited::WorkersMove, &mut entries, &mut waker);
                    }
                    drop(entries);
                    obstacle.into_result()?;
                }
            }
        }
        Poll::Ready(Ok(freed > 0))
    }

    fn wait_for<T>(
        &mut self,
        awaited: Awaited,
        entries: &mut Entries,
        waker: &mut Option<Waker>,
    ) -> Poll<T> {
        let ends = entries.ends(awaited);
        enlist(&mut ends.wakers, waker);
        self.waiting = Some((awaited, ends.count));
        Poll::Pending
    }

    /// The error of a write that has failed since this was first asked.
    fn failed_write(&mut self, entries: &Entries) -> Option<Error> {
        let failures = entries.stats.failed_writes;
        let seen = *self.failures_seen.get_or_insert(failures);
        let error = entries.last_failed_write.clone().filter(|_| failures > seen)?;
        Some(Error::new(error.kind(), error))
    }
}

impl Store {
    /// When nothing more can be saved, evicts out of order what has a copy already.
    fn evict_saved(&self, scope: Scope, bytes: usize) -> Option<bool> {
        let mut entries = self.table.lock().ok()?;
        let saved = entries.members(List::Evictable(scope)).filter(|entry| entry.saved.is_some());
        let ids = first_of(saved, bytes);
        let begin = |id| Moving::begin(&self.table, &mut entries, id, Route::out);
        let victims = Vec::from_iter(ids.into_iter().map(begin));
        drop(entries);
        (self.save(victims).freed > 0).then_some(true)
    }

    /// How much of a budget or a tier with that cap is kept free.
    pub(super) fn headroom_of(&self, cap: usize) -> usize {
        (cap as f64 * self.headroom) as usize
    }
}

impl SpillStore {
    /// Restores the headroom of `account` and the budgets above it. A failure is left for the request
    /// that needs the room.
    pub(crate) fn spill_ahead(&self, account: &BudgetAccount) {
        // One job's reservation is meant to be full.
        for level in account.levels().filter(|level| !level.has_one_holder()) {
            let figures = level.figures();
            let headroom = self.0.headroom_of(figures.limit());
            if figures.room() < headroom {
                // A little more, so that small buffers go in batches.
                let bytes = headroom - figures.room() + (headroom / 4).min(BATCH_BYTES / 2);
                let context = &mut Context::from_waker(Waker::noop());
                let mut evictor = Evictor::new(Some(self), Urgency::Ahead);
                _ = evictor.poll_make_room(Scope::Budget(level.id()), bytes, context);
            }
        }
    }
}
