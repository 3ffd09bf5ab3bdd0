//! A charge that may need room to be made: now, in its turn, or ahead of need.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::BudgetAccount;
use super::account::{Charge, Refusal};
use super::taker::Taker;
use super::waiters::{Attempt, Place};
use super::watch::Timeouts;
use crate::base::{BudgetVerdict, Error, OutOfMemoryCause, Result, Shortage};
use crate::context::{DriverState, Entered, TimeSlice};
use crate::runtime::Stream;
use crate::spill::{Evictor, Scope, SpillStore, Urgency};

#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) account: &'a BudgetAccount,
    pub(super) store: Option<&'a SpillStore>,
    pub(super) bytes: usize,
    /// That of the task which asks, if it is for a buffer.
    pub(super) stream: Option<&'a Stream>,
    /// The reservation that the bytes are to be added to.
    pub(super) growing: Option<&'a Arc<BudgetAccount>>,
    pub(super) timeouts: Timeouts,
}

impl<'a> Request<'a> {
    /// Blocks for spilling and for deferred drops, and for no other holder.
    pub(super) fn now(self) -> Result<Charge<'a>> {
        let driver = self.account.family().driver.get();
        if let Some(driver) = &driver {
            driver.driver().check_process()?;
        }
        let refusal = match self.account.charge(self.bytes) {
            Ok(charge) => return Ok(self.granted(charge)),
            Err(refusal) => refusal,
        };
        let Some(Ok(entered)) = driver.as_ref().map(|driver| driver.enter()) else {
            return Err(self.error(refusal, OutOfMemoryCause::BudgetReached));
        };
        self.check_caps()?;
        let charged = match self.charge_by_spilling(Urgency::Needed)? {
            Err(refusal) => driver.map_or(Err(refusal), |driver| {
                driver.retry_after_drops(&entered, || self.account.charge(self.bytes))
            }),
            charged => charged,
        };
        let charge = charged.map_err(|it| self.error(it, OutOfMemoryCause::BudgetReached))?;
        Ok(self.granted(charge))
    }

    /// Waits for nothing, and takes no room that another request is waiting for.
    pub(super) fn ahead(self) -> Option<Charge<'a>> {
        if self.cap_exceeded().is_some() || self.account.family().waiters.has_any(self.account) {
            return None;
        }
        Some(self.granted(self.charge_by_spilling(Urgency::Ahead).ok()?.ok()?))
    }

    pub(super) async fn in_turn(self) -> Result<Charge<'a>> {
        let mut place = Place::new(self);
        let mut evictor = Evictor::new(self.store, Urgency::Needed);
        let mut slice = TimeSlice::default();
        let family = self.account.family();
        let poll = |context: &mut Context<'_>| {
            let driver = family.driver.get();
            let entered = driver.as_ref().map(|driver| driver.enter()).transpose()?;
            let driver = driver.as_deref().zip(entered.as_ref());
            let outcome = slice.poll(context, |it| self.poll(driver, &mut place, &mut evictor, it));
            if outcome.is_pending() {
                family.keep_watch(self.timeouts, entered.as_ref())?;
            }
            outcome
        };
        Ok(self.granted(poll_fn(poll).await?))
    }

    fn poll(
        self,
        driver: Option<(&DriverState, &Entered)>,
        place: &mut Place<'a>,
        evictor: &mut Evictor<'_>,
        context: &mut Context<'_>,
    ) -> Poll<Result<Charge<'a>>> {
        let family = self.account.family();
        let taker = Taker::of_poll(context, place, self.stream);
        let evicted = evictor.freed;
        let mut verdict = None;
        loop {
            let attempt = place.attempt(taker, context.waker().clone());
            // Once it is queued, since a cap that shrinks from then on wakes it.
            if !matches!(attempt, Attempt::Granted(_)) {
                self.check_caps()?;
            }
            let refusal = match attempt {
                Attempt::Granted(charge) => return Poll::Ready(Ok(charge)),
                Attempt::Behind => return Poll::Pending,
                Attempt::Deadlocked(refusal) => {
                    return Poll::Ready(Err(self.error(refusal, OutOfMemoryCause::Deadlock)));
                }
                Attempt::Short(refusal, cause) => {
                    verdict = verdict.or(cause);
                    refusal
                }
            };
            let (scope, lacking) = self.shortfall(refusal);
            if ready!(evictor.poll_make_room(scope, lacking, context))? {
                continue;
            }
            if let Some((driver, entered)) = driver {
                family.watch_drops(driver);
                if driver.await_drops(entered, Duration::MAX) {
                    continue;
                }
            }
            let is_alone = refusal.level.has_one_holder();
            let lent = self.lent_to_outsiders(refusal.level);
            if self.overdraw(refusal.level, lent) {
                continue;
            }
            TimeSlice::check_not_cut_short()?;
            // The survey counted the buffers that could be spilled.
            if let Some(cause) = verdict.filter(|_| evictor.freed == evicted) {
                return Poll::Ready(Err(self.error(refusal, cause)));
            }
            if !is_alone || lent > 0 {
                return Poll::Pending;
            }
            // Its last child may have given room back since the attempt.
            if refusal.level.figures().room() < self.bytes {
                return Poll::Ready(Err(self.error(refusal, OutOfMemoryCause::Deadlock)));
            }
        }
    }

    fn charge_by_spilling(self, urgency: Urgency) -> Result<Result<Charge<'a>, Refusal<'a>>> {
        let mut evictor = Evictor::new(self.store, urgency);
        loop {
            let charged = self.account.charge(self.bytes);
            let Err(refusal) = charged else { return Ok(charged) };
            let (scope, lacking) = self.shortfall(refusal);
            let has_room = pollster::block_on(evictor.make_room(scope, lacking))?
                || (urgency == Urgency::Needed
                    && self.overdraw(refusal.level, self.lent_to_outsiders(refusal.level)));
            if !has_room {
                return Ok(charged);
            }
        }
    }

    /// The spillable bytes in a reservation that its own holder is not using. With nothing left to
    /// evict there, those are buffers that other jobs are reading.
    fn lent_to_outsiders(self, level: &BudgetAccount) -> usize {
        let Some(store) = self.store.filter(|_| level.reserved_from().is_some()) else { return 0 };
        store.resident_in(level).saturating_sub(level.family().waiters.held_from_inside(level))
    }

    /// Has a reservation's parent make up for what it has `lent`, so that sharing a buffer cannot break
    /// its promise. Says whether the request is worth another try.
    fn overdraw(self, level: &BudgetAccount, lent: usize) -> bool {
        let Some(account) = level.reserved_from() else { return false };
        let bytes = self.bytes.saturating_sub(level.figures().room());
        if bytes > lent.saturating_sub(level.overdraft.load(Relaxed)) {
            return false;
        }
        let request = Request { account, bytes, growing: None, ..self };
        let Ok(Ok(charge)) = request.charge_by_spilling(Urgency::Needed) else { return false };
        level.overdraft.fetch_add(bytes, Relaxed);
        level.raise_limit(charge);
        true
    }

    fn shortfall(self, refusal: Refusal<'_>) -> (Scope, usize) {
        (Scope::Budget(refusal.level.id()), self.bytes - refusal.figures.room())
    }

    fn granted(self, charge: Charge<'a>) -> Charge<'a> {
        if let Some(store) = self.store {
            store.spill_ahead(self.account);
        }
        charge
    }

    /// A budget that would refuse it even if it had no other user.
    fn cap_exceeded(self) -> Option<Refusal<'a>> {
        let held = self.growing.map_or(0, |reservation| reservation.figures().limit());
        let is_too_small =
            |level: &&BudgetAccount| self.bytes > level.most_room().saturating_sub(held);
        let level = self.account.charged_levels().find(is_too_small)?;
        Some(Refusal { level, figures: level.figures() })
    }

    fn check_caps(self) -> Result<()> {
        let exceeded = self.cap_exceeded();
        exceeded.map_or(Ok(()), |refusal| Err(self.error(refusal, OutOfMemoryCause::BudgetReached)))
    }

    fn error(self, refusal: Refusal<'_>, cause: OutOfMemoryCause) -> Error {
        let shortage = Shortage::of_memory("a budget", self.bytes, refusal.figures.usage());
        let mut holders = Vec::new();
        if cause != OutOfMemoryCause::BudgetReached {
            for holding in self.account.family().holdings() {
                let is_counted = holding.charged_levels().any(|it| it.id() == refusal.level.id());
                if let bytes @ 1.. = if is_counted { holding.bytes() } else { 0 } {
                    holders.push((holding.account.label(), bytes));
                }
            }
        }
        let (label, is_reservation) = (refusal.level.label(), refusal.level.has_one_holder());
        let verdict = BudgetVerdict { cause, label, holders, is_reservation };
        let Some(gpu) = self.stream.map(Stream::gpu) else { return shortage.over_budget(verdict) };
        gpu.enter().map_or_else(|error| error, |it| gpu.over_budget(&it, shortage, verdict))
    }
}
