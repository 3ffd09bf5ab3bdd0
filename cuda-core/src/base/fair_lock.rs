//! The one way to wait for another thread's operation: a lock that parks, and serves in turn.
//!
//! A thread asks with a *claim*, and holds it until its operation ends. Claims that conflict are
//! granted in the order in which they were made. Two rules keep a thread from waiting for itself:
//! its own claims never conflict, and once it holds one it goes ahead of waiting threads, which may
//! be waiting for that one.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use super::sync::{self, Condvar, MutexGuard, per_thread};
use super::{Rank, ThreadKey, holds_lock};

/// Most operations are one driver call, which ends sooner than a parked thread wakes.
const YIELDS_BEFORE_PARKING: u32 = if cfg!(all(test, loom)) { 0 } else { 16 };

per_thread! {
    /// How many claims this thread holds, on all locks.
    static HOLDS: Cell<usize> = Cell::new(0);
}

/// The state under a [`FairLock`], which says what may not overlap.
pub(crate) trait Conflicts {
    type Claim;

    fn conflict(&self, one: &Self::Claim, other: &Self::Claim) -> bool;
}

/// Whether a claim waits behind earlier ones that have yet to be granted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Precedence {
    InTurn,
    Ahead,
}

pub(crate) struct FairLock<S: Conflicts> {
    rank: Rank,
    claims: sync::Mutex<Claims<S>>,
    released: Condvar,
}

struct Claims<S: Conflicts> {
    state: S,
    /// Oldest first.
    all: Vec<NumberedClaim<S::Claim>>,
    last_number: u64,
    parked_threads: usize,
}

struct NumberedClaim<C> {
    claim: C,
    number: u64,
    thread: ThreadKey,
    is_granted: bool,
}

/// A granted claim, for a guard that cannot borrow its lock. Pass it to [`FairLock::release`].
#[derive(Debug)]
pub(crate) struct HoldId(u64, PhantomData<*const ()>);

#[must_use]
pub(crate) struct FairGuard<'a, S: Conflicts> {
    lock: &'a FairLock<S>,
    id: HoldId,
}

impl<S: Conflicts> Claims<S> {
    fn granted(&self) -> impl Iterator<Item = &NumberedClaim<S::Claim>> {
        self.all.iter().filter(|it| it.is_granted)
    }

    fn position(&self, number: u64) -> usize {
        self.all.iter().rposition(|it| it.number == number).expect("a claim is released once")
    }

    #[inline]
    fn push(&mut self, claim: S::Claim) -> usize {
        self.last_number += 1;
        let number = self.last_number;
        let thread = ThreadKey::current();
        self.all.push(NumberedClaim { claim, number, thread, is_granted: false });
        self.all.len() - 1
    }

    #[inline]
    fn may_grant(&self, at: usize, precedence: Precedence) -> bool {
        if self.all.len() == 1 {
            return true;
        }
        let ours = &self.all[at];
        let goes_ahead =
            precedence == Precedence::Ahead || self.granted().any(|it| it.thread == ours.thread);
        let waiting = self.all[..at].iter().filter(|it| !it.is_granted && !goes_ahead);
        let mut others = self.granted().chain(waiting).filter(|it| it.thread != ours.thread);
        !others.any(|other| self.state.conflict(&ours.claim, &other.claim))
    }

    #[inline]
    fn grant(&mut self, at: usize) -> HoldId {
        HOLDS.with(|holds| holds.set(holds.get() + 1));
        self.all[at].is_granted = true;
        HoldId(self.all[at].number, PhantomData)
    }
}

impl<S: Conflicts> FairLock<S> {
    pub(crate) fn new(rank: Rank, state: S) -> Self {
        let claims = Claims { state, all: Vec::new(), last_number: 0, parked_threads: 0 };
        Self { rank, claims: sync::Mutex::new(claims), released: Condvar::new() }
    }

    #[inline]
    fn with_claims<R>(&self, work: impl FnOnce(&mut Claims<S>) -> R) -> R {
        let _rank = self.rank.acquire();
        work(&mut sync::lock(&self.claims))
    }

    /// Runs a short section on the state, whoever holds a claim.
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut S) -> R) -> R {
        self.with_claims(|claims| work(&mut claims.state))
    }

    /// Blocks until `claim` is granted, and runs `then` at that instant.
    #[inline]
    pub(crate) fn acquire<R>(
        &self,
        claim: S::Claim,
        precedence: Precedence,
        then: impl FnOnce(&mut S, &S::Claim) -> R,
    ) -> (FairGuard<'_, S>, R) {
        let is_under_lock = holds_lock();
        let _rank = self.rank.acquire();
        let mut claims = sync::lock(&self.claims);
        let mut at = claims.push(claim);
        if !claims.may_grant(at, precedence) {
            debug_assert!(!is_under_lock, "a thread would park under a lock");
            let number = claims.last_number;
            let is_turn =
                |claims: &Claims<S>| claims.may_grant(claims.position(number), precedence);
            claims = self.wait_until(claims, Duration::MAX, &is_turn);
            at = claims.position(number);
        }
        let id = claims.grant(at);
        let Claims { state, all, .. } = &mut *claims;
        let value = then(state, &all[at].claim);
        (FairGuard { lock: self, id }, value)
    }

    /// Like [`FairLock::acquire`], unless that would wait, or `admit` gives nothing.
    #[inline]
    pub(crate) fn try_acquire<R>(
        &self,
        claim: S::Claim,
        admit: impl FnOnce(&mut S, &S::Claim) -> Option<R>,
    ) -> Option<(FairGuard<'_, S>, R)> {
        let admitted = self.with_claims(|claims| {
            let at = claims.push(claim);
            let may_grant = claims.may_grant(at, Precedence::InTurn);
            match may_grant.then(|| admit(&mut claims.state, &claims.all[at].claim)).flatten() {
                Some(value) => Some((claims.grant(at), value)),
                None => claims.all.pop().and(None),
            }
        });
        admitted.map(|(id, value)| (FairGuard { lock: self, id }, value))
    }

    #[cold]
    fn wait_until<'a>(
        &'a self,
        mut claims: MutexGuard<'a, Claims<S>>,
        patience: Duration,
        is_over: &dyn Fn(&Claims<S>) -> bool,
    ) -> MutexGuard<'a, Claims<S>> {
        let start = Instant::now();
        let mut yields = 0..YIELDS_BEFORE_PARKING;
        while !is_over(&claims) && start.elapsed() < patience {
            if yields.next().is_some() {
                drop(claims);
                sync::yield_now();
                claims = sync::lock(&self.claims);
            } else {
                claims.parked_threads += 1;
                claims =
                    sync::park(&self.released, claims, patience.saturating_sub(start.elapsed()));
                claims.parked_threads -= 1;
            }
        }
        claims
    }

    pub(crate) fn release(&self, id: &HoldId) {
        self.release_and(id, |_, _| ());
    }

    #[inline]
    fn release_and(&self, id: &HoldId, then: impl FnOnce(&mut S, S::Claim)) {
        HOLDS.with(|holds| holds.set(holds.get() - 1));
        let any_is_parked = self.with_claims(|claims| {
            let ended = claims.all.remove(claims.position(id.0));
            then(&mut claims.state, ended.claim);
            claims.parked_threads > 0
        });
        if any_is_parked {
            self.released.notify_all();
        }
    }

    /// Blocks until the claims that other threads hold now are released, or for `patience`. It holds
    /// no later claim up.
    pub(crate) fn wait_for_holders(&self, patience: Duration) {
        debug_assert!(!holds_lock(), "a thread would park under a lock");
        let _rank = self.rank.acquire();
        let claims = sync::lock(&self.claims);
        let last = claims.last_number;
        let thread = ThreadKey::current();
        let are_released =
            |claims: &Claims<S>| claims.granted().all(|it| it.number > last || it.thread == thread);
        drop(self.wait_until(claims, patience, &are_released));
    }

    pub(crate) fn holders(&self) -> usize {
        self.with_claims(|claims| claims.granted().count())
    }

    pub(crate) fn is_held_by_this_thread(&self) -> bool {
        self.with_claims(|claims| claims.granted().any(|it| it.thread == ThreadKey::current()))
    }

    pub(crate) fn is_held_by_another_thread(&self) -> bool {
        self.with_claims(|claims| claims.granted().any(|it| it.thread != ThreadKey::current()))
    }
}

impl<S: Conflicts> FairGuard<'_, S> {
    /// Releases the claim, and runs `then` at that instant.
    #[inline]
    pub(crate) fn release_and(self, then: impl FnOnce(&mut S, S::Claim)) {
        let guard = ManuallyDrop::new(self);
        guard.lock.release_and(&guard.id, then);
    }

    pub(crate) fn into_id(self) -> HoldId {
        HoldId(ManuallyDrop::new(self).id.0, PhantomData)
    }
}

impl<S: Conflicts> Drop for FairGuard<'_, S> {
    fn drop(&mut self) {
        self.lock.release(&self.id);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sharing {
    Shared,
    Exclusive,
}

pub(crate) struct ReadWrite<T>(pub(crate) T);

impl<T> Conflicts for ReadWrite<T> {
    type Claim = Sharing;

    fn conflict(&self, one: &Sharing, other: &Sharing) -> bool {
        *one == Sharing::Exclusive || *other == Sharing::Exclusive
    }
}

/// A fair lock whose claims are shared or exclusive.
pub(crate) type FairRwLock<T = ()> = FairLock<ReadWrite<T>>;
pub(crate) type RwGuard<'a, T = ()> = FairGuard<'a, ReadWrite<T>>;

impl Default for FairRwLock {
    fn default() -> Self {
        Self::with_state(Rank::Waiters, ())
    }
}

impl<T> FairRwLock<T> {
    pub(crate) fn with_state(rank: Rank, state: T) -> Self {
        Self::new(rank, ReadWrite(state))
    }

    /// A thread that holds a claim on any lock goes ahead, since the holders of this one may be
    /// waiting for that. If nobody ever asks for an exclusive claim, it never waits.
    pub(crate) fn shared(&self) -> RwGuard<'_, T> {
        let holds_any = HOLDS.with(Cell::get) > 0;
        let precedence = if holds_any { Precedence::Ahead } else { Precedence::InTurn };
        self.acquire(Sharing::Shared, precedence, |_, _| ()).0
    }

    pub(crate) fn try_shared<R>(
        &self,
        admit: impl FnOnce(&mut T) -> Option<R>,
    ) -> Option<(RwGuard<'_, T>, R)> {
        self.try_acquire(Sharing::Shared, |state, _| admit(&mut state.0))
    }

    pub(crate) fn exclusive(&self) -> RwGuard<'_, T> {
        self.acquire(Sharing::Exclusive, Precedence::InTurn, |_, _| ()).0
    }

    pub(crate) fn try_exclusive(&self) -> Option<RwGuard<'_, T>> {
        self.try_acquire(Sharing::Exclusive, |_, _| Some(())).map(|(guard, ())| guard)
    }
}

impl<S: Conflicts> fmt::Debug for FairLock<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FairLock({:?})", self.rank)
    }
}

impl<S: Conflicts> fmt::Debug for FairGuard<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::Mutex;
    use std::thread;

    use super::*;

    fn wait_until_parked(lock: &FairRwLock, threads: usize) {
        while lock.with_claims(|claims| claims.parked_threads) < threads {
            thread::yield_now();
        }
    }

    #[test]
    fn waiters_park_and_are_served_in_the_order_that_they_came() {
        let lock = FairRwLock::default();
        let served = Mutex::new(Vec::new());
        let first = lock.shared();
        thread::scope(|scope| {
            for place in 0..6 {
                let lock = &lock;
                let served = &served;
                scope.spawn(move || {
                    let _guard = if place % 2 == 0 { lock.exclusive() } else { lock.shared() };
                    served.lock().unwrap().push(place);
                });
                wait_until_parked(lock, place + 1);
            }
            // It would wait for the first waiter, which waits for this thread.
            drop(lock.shared());
            drop(first);
        });
        assert_eq!(*served.lock().unwrap(), [0, 1, 2, 3, 4, 5]);
    }

    #[test]
    fn a_wait_for_the_holders_ends_with_its_patience() {
        let lock = FairRwLock::default();
        let _held = lock.shared();
        thread::scope(|scope| {
            scope.spawn(|| {
                lock.wait_for_holders(Duration::from_millis(1));
                assert!(lock.is_held_by_another_thread());
            });
        });
    }
}
