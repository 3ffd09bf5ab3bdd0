//! The requests that wait for a family's budgets, and what their tasks are known to hold.
//!
//! A request is queued at one budget: the one that lacks room, or where an earlier request waits. It
//! keeps its turn when it moves. It takes its bytes all at once, when it is polled, so a request that
//! is dropped has nothing to give back.

mod rulings;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Instant;

pub(super) use rulings::{Ruling, Wait};
use rustc_hash::{FxHashMap, FxHashSet};

use super::account::{Charge, Refusal};
use super::request::Request;
use super::taker::{Clue, Taker};
use super::watch::{Timeouts, Watch};
use super::{AccountId, BudgetAccount, Holding};
use crate::base::{Mutex, OutOfMemoryCause, Rank};
use crate::context::StreamId;
use crate::runtime::Stream;
use crate::spill::EntryId;

pub(super) struct Waiters(Mutex<Queues>);

#[derive(Default)]
struct Queues {
    /// None is empty.
    by_level: FxHashMap<AccountId, BTreeMap<Turn, Waiter>>,
    holds: BTreeMap<(StreamId, Serial), Held>,
    last: Serial,
    /// For each request that has been found to wait for memory that stands still, whose that may be.
    in_the_way: FxHashMap<Serial, FxHashSet<Clue>>,
    next_survey: Option<Instant>,
    is_survey_due: bool,
    is_surveying: bool,
    watch: Watch,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Serial(u64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn(Class, Serial);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// It waits behind nobody, since they may be waiting for what its task holds.
    Holder,
    Newcomer,
}

struct Waiter {
    /// Taken when it is woken.
    waker: Option<Waker>,
    bytes: usize,
    /// The most room that the budget which it waits for could have.
    limit: usize,
    taker: Taker,
    growing: Option<Arc<BudgetAccount>>,
    timeouts: Timeouts,
    /// Why it is to fail, unless its next try makes room.
    verdict: Option<OutOfMemoryCause>,
}

/// A spillable buffer that a task keeps on the device.
#[derive(Clone)]
pub(crate) struct Held {
    pub(crate) entry: EntryId,
    pub(crate) bytes: usize,
    pub(crate) charged_to: Arc<BudgetAccount>,
    /// The budget that it was got through.
    pub(crate) through: Arc<BudgetAccount>,
    /// What counts it, unless it is empty.
    pub(crate) holding: Option<Arc<Holding>>,
    pub(crate) taker: Taker,
}

/// Lists a [`Held`] for as long as it exists.
pub(crate) struct Hold {
    account: Arc<BudgetAccount>,
    key: (StreamId, Serial),
}

/// A request's place in the queues. Dropping it gives that up.
pub(super) struct Place<'a> {
    request: Request<'a>,
    queued: Option<(&'a BudgetAccount, Turn)>,
}

pub(super) enum Attempt<'a> {
    Granted(Charge<'a>),
    /// It is queued behind another.
    Behind,
    /// It is queued, and its turn has come. A survey may have found that it should fail.
    Short(Refusal<'a>, Option<OutOfMemoryCause>),
    Deadlocked(Refusal<'a>),
}

impl Default for Waiters {
    fn default() -> Self {
        Self(Mutex::new(Rank::BudgetWaiters, Queues::default()))
    }
}

impl Waiters {
    /// Whether a charge to `account` could take room that a request waits for.
    pub(super) fn has_any(&self, account: &BudgetAccount) -> bool {
        let queues = self.0.lock();
        account.charged_levels().any(|level| queues.by_level.contains_key(&level.id()))
    }

    /// The bytes in `reservation` that were got through it, or through a budget inside it.
    pub(super) fn held_from_inside(&self, reservation: &BudgetAccount) -> usize {
        let mut entries = FxHashSet::default();
        let queues = self.0.lock();
        let own = queues.holds.values().filter(|held| {
            held.charged_to.is_charged_to(reservation)
                && held.through.levels().any(|level| level.id() == reservation.id())
                && entries.insert(held.entry)
        });
        own.map(|held| held.bytes).sum()
    }

    /// Wakes the requests at `level` whose turn it is.
    pub(super) fn wake(&self, level: &BudgetAccount) {
        let mut wakers = Vec::new();
        match self.0.lock().by_level.get_mut(&level.id()) {
            Some(queue) => take_due(queue, &mut wakers),
            None => level.is_watched.store(false, Relaxed),
        }
        wakers.into_iter().for_each(Waker::wake);
    }

    pub(super) fn wake_everywhere(&self) {
        let mut wakers = Vec::new();
        for queue in self.0.lock().by_level.values_mut() {
            take_due(queue, &mut wakers);
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// Those of every holder, or else of the first newcomer.
fn take_due(queue: &mut BTreeMap<Turn, Waiter>, wakers: &mut Vec<Waker>) {
    for (index, (Turn(class, _), waiter)) in queue.iter_mut().enumerate() {
        if index > 0 && *class == Class::Newcomer {
            break;
        }
        wakers.extend(waiter.waker.take());
    }
}

impl Queues {
    fn next_serial(&mut self) -> Serial {
        self.last.0 += 1;
        self.last
    }

    fn holds_of(&self, stream: StreamId) -> impl Iterator<Item = &Held> {
        self.holds.range((stream, Serial(0))..=(stream, Serial(u64::MAX))).map(|(_, held)| held)
    }

    fn new_turn(&mut self, request: Request<'_>) -> Turn {
        let holds = request.growing.is_some()
            || request.stream.is_some_and(|stream| self.holds_of(stream.id()).next().is_some());
        Turn(if holds { Class::Holder } else { Class::Newcomer }, self.next_serial())
    }

    /// Whether an earlier request waits for what the taker's task may hold.
    fn is_in_the_way(&self, taker: Taker, turn: Turn) -> bool {
        self.in_the_way.iter().any(|(&waiting, holders)| {
            waiting != turn.1 && taker.clues_of_request().iter().any(|it| holders.contains(it))
        })
    }

    fn remove(&mut self, level: &BudgetAccount, turn: Turn) -> Option<Waiter> {
        let queue = self.by_level.get_mut(&level.id())?;
        let waiter = queue.remove(&turn);
        if queue.is_empty() {
            self.by_level.remove(&level.id());
        }
        waiter
    }

    fn is_behind(&self, level: &BudgetAccount, turn: Turn) -> bool {
        let first = self.by_level.get(&level.id()).and_then(BTreeMap::first_key_value);
        turn.0 == Class::Newcomer && first.is_some_and(|(first, _)| *first < turn)
    }

    /// Whether the request would still lack room once every task that can go on has let go.
    fn is_deadlocked(&self, turn: Turn) -> bool {
        let mut stuck = Vec::new();
        for (&level, queue) in &self.by_level {
            let holders = queue.iter().take_while(|(turn, _)| turn.0 == Class::Holder);
            stuck.extend(holders.map(|(&turn, waiter)| (turn, level, waiter)));
        }
        while stuck.iter().any(|&(other, ..)| other == turn) {
            let held = self.held_by(stuck.iter().map(|&(.., waiter)| waiter));
            let before = stuck.len();
            stuck.retain(|(_, level, waiter)| {
                waiter.bytes > waiter.limit.saturating_sub(*held.get(level).unwrap_or(&0))
            });
            if stuck.len() == before {
                return true;
            }
        }
        false
    }

    /// What the waiters' tasks hold of each budget.
    fn held_by<'w>(
        &self,
        waiters: impl Iterator<Item = &'w Waiter>,
    ) -> FxHashMap<AccountId, usize> {
        let mut totals = FxHashMap::<AccountId, usize>::default();
        let mut add = |account: &BudgetAccount, bytes: usize| {
            for level in account.charged_levels() {
                *totals.entry(level.id()).or_default() += bytes;
            }
        };
        let mut tasks = FxHashSet::default();
        let mut reservations = FxHashSet::default();
        for waiter in waiters {
            tasks.extend(waiter.taker.clues_of_task().map(|task| (waiter.taker.stream, task)));
            if let Some(reservation) = &waiter.growing
                && let Some(parent) = reservation.reserved_from()
                && reservations.insert(reservation.id())
            {
                add(parent, reservation.figures().limit());
            }
        }
        let mut entries = FxHashSet::default();
        for held in self.holds.values() {
            // Tasks may share a stream, and the futures of one task may have a stream each.
            let is_waiting = |task| tasks.contains(&(held.taker.stream, task));
            let is_stuck = held.taker.clues_of_task().any(is_waiting)
                || reservations.contains(&held.through.id());
            if is_stuck && entries.insert(held.entry) {
                add(&held.charged_to, held.bytes);
            }
        }
        totals
    }
}

impl<'a> Place<'a> {
    pub(super) fn new(request: Request<'a>) -> Self {
        Self { request, queued: None }
    }

    /// Charges the request if it may be, or else queues it.
    pub(super) fn attempt(&mut self, taker: Taker, waker: Waker) -> Attempt<'a> {
        let Request { account, bytes, growing, timeouts, .. } = self.request;
        let waiters = &account.family().waiters;
        let mut waker = Some(waker);
        let mut queues = waiters.0.lock();
        let before = self.queued.take();
        let stale = before.and_then(|(level, turn)| queues.remove(level, turn));
        let mut turn = before.map_or_else(|| queues.new_turn(self.request), |(_, turn)| turn);
        let verdict = stale.as_ref().and_then(|waiter| waiter.verdict);
        if verdict.is_some() || queues.is_in_the_way(taker, turn) {
            turn.0 = Class::Holder;
        }
        let ahead = account.charged_levels().find(|level| queues.is_behind(level, turn));
        let (mut attempt, wait) = match ahead {
            Some(level) => (Attempt::Behind, Some(Refusal { level, figures: level.figures() })),
            None => match charge_or_watch(account, bytes) {
                Ok(charge) => (Attempt::Granted(charge), None),
                Err(refusal) => (Attempt::Short(refusal, verdict), Some(refusal)),
            },
        };
        let mut refused = None;
        if let Some(refusal @ Refusal { level, .. }) = wait {
            let waiter = Waiter {
                waker: waker.take(),
                bytes,
                limit: level.most_room(),
                taker,
                growing: growing.cloned(),
                timeouts,
                verdict: None,
            };
            queues.by_level.entry(level.id()).or_default().insert(turn, waiter);
            // It leaves under this lock, so that only one of the deadlocked requests fails.
            if turn.0 == Class::Holder && queues.is_deadlocked(turn) {
                refused = queues.remove(level, turn);
                attempt = Attempt::Deadlocked(refusal);
            } else {
                self.queued = Some((level, turn));
            }
        }
        if self.queued.is_none() {
            queues.in_the_way.remove(&turn.1);
        }
        drop(queues);
        drop((waker, stale, refused));
        if let Some((left, _)) = before
            && self.queued.is_none_or(|(level, _)| level.id() != left.id())
        {
            waiters.wake(left);
        }
        attempt
    }
}

/// After a refusal, each refund to that budget wakes its queue. Hold the waiters' lock.
fn charge_or_watch(account: &BudgetAccount, bytes: usize) -> Result<Charge<'_>, Refusal<'_>> {
    loop {
        match account.charge(bytes) {
            // A refund may have come before the flag.
            Err(refusal) if !refusal.level.is_watched.swap(true, Relaxed) => {}
            outcome => return outcome,
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let family = self.request.account.family();
        if let Some((level, turn)) = self.queued.filter(|_| !family.driver.is_forked()) {
            let mut queues = family.waiters.0.lock();
            let waiter = queues.remove(level, turn);
            queues.in_the_way.remove(&turn.1);
            drop((queues, waiter));
            family.waiters.wake(level);
        }
    }
}

impl Hold {
    pub(crate) fn new(stream: &Stream, held: Held) -> Self {
        let account = held.charged_to.clone();
        let mut queues = account.family().waiters.0.lock();
        let key = (stream.id(), queues.next_serial());
        queues.holds.insert(key, held);
        drop(queues);
        Self { account, key }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let family = self.account.family();
        if !family.driver.is_forked() {
            let held = family.waiters.0.lock().holds.remove(&self.key);
            drop(held);
        }
    }
}
