//! One budget's count, and its place under its parent.

use std::iter::successors;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use rustc_hash::FxHashMap;

use super::family::{Family, Listing};
use super::holding::{Form, Holding, prune};
use super::taker::Taker;
use crate::base::{Mutex, Rank, Usage};
use crate::context::{BiasedLock, Label};
use crate::runtime::Stream;

/// Never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct AccountId(u64);

/// Locks are taken from child to parent, so a refused charge is never seen by another thread.
pub(crate) struct BudgetAccount {
    books: BiasedLock<Books>,
    parent: Option<Arc<BudgetAccount>>,
    /// Whether the parent has been charged the whole limit. It changes only under the lock.
    is_prepaid: AtomicBool,
    /// Whether a request may be queued here. It changes only under the waiters' lock.
    pub(super) is_watched: AtomicBool,
    family: Arc<Family>,
    id: AccountId,
    /// As it was made. A reservation that has ended is no longer prepaid.
    funding: Funding,
    children: AtomicUsize,
    /// What it counts that will never be freed, so that nobody waits for it.
    leaked: AtomicUsize,
    /// How far a reservation's limit has been raised for buffers that outsiders keep in it.
    pub(super) overdraft: AtomicUsize,
    listing: Mutex<Option<Arc<Listing>>>,
}

struct Books {
    figures: Figures,
    /// Kept for their takers' next buffers. Each holds the account, so its last handle clears them.
    holdings: FxHashMap<Taker, Arc<Holding>>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Figures {
    limit: usize,
    used: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Funding {
    /// The parent is charged for each allocation.
    AsUsed,
    /// The parent has been charged the whole limit.
    Prepaid,
}

/// A charge for memory that has yet to be taken. Dropping it refunds that.
pub(super) struct Charge<'a> {
    account: &'a BudgetAccount,
    bytes: usize,
}

/// A budget that lacks room, as it was then.
#[derive(Clone, Copy)]
pub(super) struct Refusal<'a> {
    pub(super) level: &'a BudgetAccount,
    pub(super) figures: Figures,
}

impl Figures {
    pub(crate) fn limit(self) -> usize {
        self.limit
    }

    pub(super) fn used(self) -> usize {
        self.used
    }

    #[inline]
    pub(crate) fn room(self) -> usize {
        self.limit - self.used
    }

    pub(super) fn usage(self) -> Usage {
        Usage { live: self.used, cap: Some(self.limit), ..Usage::default() }
    }
}

impl BudgetAccount {
    pub(super) fn root(limit: usize, family: Arc<Family>) -> Arc<Self> {
        Self::new(limit, None, Funding::AsUsed, family)
    }

    pub(super) fn child(self: &Arc<Self>, limit: usize, funding: Funding) -> Arc<Self> {
        self.children.fetch_add(1, Relaxed);
        Self::new(limit, Some(self.clone()), funding, self.family.clone())
    }

    fn new(
        limit: usize,
        parent: Option<Arc<Self>>,
        funding: Funding,
        family: Arc<Family>,
    ) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let books = Books { figures: Figures { limit, used: 0 }, holdings: FxHashMap::default() };
        Arc::new(Self {
            books: BiasedLock::new(Rank::Budget, books),
            parent,
            is_prepaid: AtomicBool::new(funding == Funding::Prepaid),
            is_watched: AtomicBool::new(false),
            family,
            id: AccountId(NEXT.fetch_add(1, Relaxed)),
            funding,
            children: AtomicUsize::new(0),
            leaked: AtomicUsize::new(0),
            overdraft: AtomicUsize::new(0),
            listing: Mutex::new(Rank::BudgetLabel, None),
        })
    }

    pub(crate) fn id(&self) -> AccountId {
        self.id
    }

    #[inline]
    pub(super) fn family(&self) -> &Arc<Family> {
        &self.family
    }

    pub(crate) fn is_related_to(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.family, &other.family)
    }

    pub(crate) fn figures(&self) -> Figures {
        self.books.lock().figures
    }

    /// The room that it would have if everything were freed.
    pub(super) fn most_room(&self) -> usize {
        self.figures().limit.saturating_sub(self.leaked.load(Relaxed))
    }

    /// The parent, if this is a reservation.
    pub(super) fn reserved_from(&self) -> Option<&Self> {
        self.parent.as_deref().filter(|_| self.funding == Funding::Prepaid)
    }

    /// Whether it is a reservation that has not been divided, so that one job has all that is in it.
    pub(crate) fn has_one_holder(&self) -> bool {
        self.funding == Funding::Prepaid && self.children.load(Relaxed) == 0
    }

    #[inline]
    fn payer(&self) -> Option<&Self> {
        self.parent.as_deref().filter(|_| !self.is_prepaid.load(Relaxed))
    }

    /// The budgets that a charge or a refund here reaches: up to the first reservation.
    pub(crate) fn charged_levels(&self) -> impl Iterator<Item = &Self> {
        successors(Some(self), |level| level.payer())
    }

    /// Whether a charge here counts against `level`.
    pub(crate) fn is_charged_to(&self, level: &Self) -> bool {
        self.charged_levels().any(|it| it.id == level.id)
    }

    /// This budget, and all above it.
    pub(crate) fn levels(&self) -> impl Iterator<Item = &Self> {
        successors(Some(self), |level| level.parent.as_deref())
    }

    #[inline]
    pub(super) fn charge(&self, bytes: usize) -> Result<Charge<'_>, Refusal<'_>> {
        self.debit(bytes).map(|()| Charge { account: self, bytes })
    }

    /// Also finds the taker's holding, under the same hold of the lock.
    #[inline]
    pub(super) fn charge_for(
        &self,
        taker: Taker,
        bytes: usize,
    ) -> (Option<Charge<'_>>, Option<Arc<Holding>>) {
        let mut books = self.books.lock();
        let charged = self.debit_in(&mut books.figures, bytes).ok();
        let holding = books.holdings.get(&taker).cloned();
        (charged.map(|()| Charge { account: self, bytes }), holding)
    }

    /// Call on the taker's thread.
    pub(super) fn holding_of(
        self: &Arc<Self>,
        taker: Taker,
        stream: Option<&Stream>,
    ) -> Arc<Holding> {
        let known = self.books.lock().holdings.get(&taker).cloned();
        known.unwrap_or_else(|| {
            let holding = Holding::new(self, Form::Buffers, taker, stream);
            let mut books = self.books.lock();
            prune(&mut books.holdings, |holding| Arc::strong_count(holding) > 1);
            books.holdings.insert(taker, holding.clone());
            holding
        })
    }

    pub(super) fn forget_holdings(&self) {
        let holdings = std::mem::take(&mut self.books.lock().holdings);
        drop(holdings);
    }

    fn debit(&self, bytes: usize) -> Result<(), Refusal<'_>> {
        self.debit_in(&mut self.books.lock().figures, bytes)
    }

    #[inline]
    fn debit_in(&self, figures: &mut Figures, bytes: usize) -> Result<(), Refusal<'_>> {
        if bytes > figures.room() {
            return Err(Refusal { level: self, figures: *figures });
        }
        if let Some(parent) = self.payer() {
            parent.debit(bytes)?;
        }
        figures.used += bytes;
        Ok(())
    }

    /// Calls `note` under the lock.
    #[inline]
    pub(super) fn refund(&self, bytes: usize, note: impl FnOnce()) {
        let mut books = self.books.lock();
        note();
        let is_watched = self.credit_in(&mut books.figures, bytes);
        drop(books);
        if is_watched {
            self.wake_waiters();
        }
    }

    fn credit(&self, bytes: usize) -> bool {
        self.credit_in(&mut self.books.lock().figures, bytes)
    }

    /// Says whether a request may be waiting for it.
    #[inline]
    fn credit_in(&self, figures: &mut Figures, bytes: usize) -> bool {
        figures.used -= bytes;
        let is_watched_above = self.payer().is_some_and(|parent| parent.credit(bytes));
        is_watched_above || self.is_watched.load(Relaxed)
    }

    /// The free of `bytes` will never come.
    pub(super) fn note_leak(&self, bytes: usize) {
        for level in self.levels() {
            level.leaked.fetch_add(bytes, Relaxed);
            // It takes the waiters' lock, so a request that is being queued sees the count or is woken.
            self.family.waiters.wake(level);
        }
    }

    /// Has the requests that are queued here, or above, look again. Hold no lock.
    #[cold]
    pub(crate) fn wake_waiters(&self) {
        for level in self.levels().filter(|level| level.is_watched.load(Relaxed)) {
            self.family.waiters.wake(level);
        }
    }

    pub(super) fn available(&self) -> usize {
        let books = self.books.lock();
        self.payer().map_or(usize::MAX, Self::available).min(books.figures.room())
    }

    /// For a reservation, whose parent has been charged the bytes.
    pub(super) fn raise_limit(&self, charge: Charge<'_>) {
        self.books.lock().figures.limit += charge.keep();
        self.wake_waiters();
    }

    /// Gives the parent up to `bytes` of what a reservation has not spent, and says how much that was.
    pub(super) fn lower_limit(&self, bytes: usize) -> usize {
        let Some(parent) = self.reserved_from() else { return 0 };
        let mut books = self.books.lock();
        let bytes = bytes.min(books.figures.room());
        books.figures.limit -= bytes;
        self.overdraft.store(self.overdraft.load(Relaxed).saturating_sub(bytes), Relaxed);
        parent.credit(bytes);
        drop(books);
        self.wake_waiters();
        bytes
    }

    /// Leaves the parent charged for only what the reservation's buffers hold. Wake the waiters next.
    pub(super) fn end_reservation(&self) {
        let books = self.books.lock();
        self.is_prepaid.store(false, Relaxed);
        if let Some(parent) = self.payer() {
            parent.credit(books.figures.room());
        }
    }

    pub(super) fn set_label(self: &Arc<Self>, label: Arc<str>) {
        let listing = self.family.list(self, label);
        *self.listing.lock() = Some(listing);
    }

    /// Its own, or else the nearest above it.
    pub(super) fn label(&self) -> Label {
        self.levels().find_map(|level| Some(level.listing.lock().as_ref()?.label.clone()))
    }
}

impl Drop for BudgetAccount {
    fn drop(&mut self) {
        if let Some(parent) = &self.parent
            && parent.children.fetch_sub(1, Relaxed) == 1
            && parent.has_one_holder()
        {
            // A request that waits there has nobody left to wait for.
            parent.wake_waiters();
        }
    }
}

impl Charge<'_> {
    /// Leaves the refund to someone else, and returns the bytes.
    #[inline]
    pub(super) fn keep(self) -> usize {
        std::mem::ManuallyDrop::new(self).bytes
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.account.refund(self.bytes, || ());
    }
}
