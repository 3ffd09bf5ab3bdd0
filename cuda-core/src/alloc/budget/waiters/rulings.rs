//! What a [`Watch`] sees of the queues, and does to them.

use std::task::Waker;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::super::AccountId;
use super::super::taker::{Clue, Clues};
use super::super::watch::{Timeouts, Watch};
use super::{Class, Held, Serial, Turn, Waiters, take_due};
use crate::base::OutOfMemoryCause;

/// A queued request, as a survey found it.
pub(crate) struct Wait {
    turn: Turn,
    pub(crate) level: AccountId,
    /// The most of its budget that others can have, for it to fit.
    slack: usize,
    pub(crate) clues: Clues,
    pub(crate) timeouts: Timeouts,
    pub(crate) is_first: bool,
    pub(crate) is_woken: bool,
}

pub(crate) enum Ruling {
    /// Its task is not polling it, so it leaves the queue until that does.
    StepAside,
    /// Requests with any of these clues need not wait behind it. It replaces the last such ruling.
    LetPass(FxHashSet<Clue>),
    Fail(OutOfMemoryCause),
}

impl Wait {
    pub(crate) fn serial(&self) -> Serial {
        self.turn.1
    }

    /// Whether it cannot be met while that much of each budget is kept.
    pub(crate) fn is_blocked_by(&self, kept: &FxHashMap<AccountId, usize>) -> bool {
        kept.get(&self.level).is_some_and(|&bytes| bytes > self.slack)
    }
}

impl Waiters {
    /// Says whether an alarm is needed for that time, as no survey is planned by then.
    pub(crate) fn plan_survey(&self, time: Instant) -> bool {
        let next = &mut self.0.lock().next_survey;
        let is_sooner = next.is_none_or(|next| time < next);
        if is_sooner {
            *next = Some(time);
        }
        is_sooner
    }

    /// Wakes a request to make the survey that was planned for `time`. Returns how soon another is due.
    pub(crate) fn call_survey(&self, time: Instant) -> Option<Duration> {
        let mut queues = self.0.lock();
        queues.next_survey.take_if(|next| *next == time)?;
        let waiters = queues.by_level.values().flat_map(|queue| queue.values());
        let period = waiters.map(|waiter| waiter.timeouts.period()).min();
        queues.is_survey_due = period.is_some();
        if period.is_none() {
            queues.watch = Watch::default();
        }
        let mut waiters = queues.by_level.values_mut().flat_map(|queue| queue.values_mut().rev());
        let waker = waiters.find_map(|waiter| waiter.waker.take());
        drop(queues);
        waker.into_iter().for_each(Waker::wake);
        period
    }

    /// Give it back to [`Waiters::apply`].
    pub(crate) fn take_watch_if_due(&self) -> Option<Watch> {
        let mut queues = self.0.lock();
        if !queues.is_survey_due || queues.is_surveying {
            return None;
        }
        (queues.is_survey_due, queues.is_surveying) = (false, true);
        Some(std::mem::take(&mut queues.watch))
    }

    pub(crate) fn holds(&self) -> Vec<Held> {
        self.0.lock().holds.values().cloned().collect()
    }

    /// Each budget's are in their order.
    pub(crate) fn waits(&self) -> Vec<Wait> {
        let mut waits = Vec::new();
        for (&level, queue) in &self.0.lock().by_level {
            for (index, (&turn, waiter)) in queue.iter().enumerate() {
                let mut clues = waiter.taker.clues_of_request();
                clues.extend(waiter.growing.as_ref().map(|it| Clue::Reservation(it.id())));
                waits.push(Wait {
                    turn,
                    level,
                    slack: waiter.limit.saturating_sub(waiter.bytes),
                    clues,
                    timeouts: waiter.timeouts,
                    is_first: index == 0 || turn.0 == Class::Holder,
                    is_woken: waiter.waker.is_none(),
                });
            }
        }
        waits
    }

    /// It passes over the requests that have moved on since the survey.
    pub(crate) fn apply(&self, rulings: Vec<(&Wait, Ruling)>, watch: Watch) {
        let (mut wakers, mut removed) = (Vec::new(), Vec::new());
        let mut guard = self.0.lock();
        let queues = &mut *guard;
        (queues.watch, queues.is_surveying) = (watch, false);
        for (&Wait { level, turn, .. }, ruling) in rulings {
            let Some(queue) = queues.by_level.get_mut(&level) else { continue };
            let Some(waiter) = queue.get_mut(&turn) else { continue };
            match ruling {
                Ruling::Fail(cause) => {
                    waiter.verdict = Some(cause);
                    wakers.extend(waiter.waker.take());
                }
                Ruling::LetPass(holders) if holders.is_empty() => {
                    queues.in_the_way.remove(&turn.1);
                }
                Ruling::LetPass(holders) => {
                    let newcomers = queue.range_mut(Turn(Class::Newcomer, Serial(0))..);
                    for (_, waiter) in newcomers.filter(|(other, _)| **other != turn) {
                        if waiter.taker.clues_of_request().iter().any(|it| holders.contains(it)) {
                            wakers.extend(waiter.waker.take());
                        }
                    }
                    queues.in_the_way.insert(turn.1, holders);
                }
                Ruling::StepAside if waiter.waker.is_none() => {
                    removed.extend(queue.remove(&turn));
                    take_due(queue, &mut wakers);
                    queues.by_level.retain(|_, queue| !queue.is_empty());
                }
                Ruling::StepAside => {}
            }
        }
        drop((guard, removed));
        wakers.into_iter().for_each(Waker::wake);
    }
}
