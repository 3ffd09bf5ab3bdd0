//! Ending the waits that only time shows to be hopeless. [`Watch::judge`] is the whole of its policy.
//!
//! A task that waits for memory that it keeps looks like a producer whose consumer has yet to let go.
//! So while any request waits, an alarm has one of them survey the holders now and then.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::AccountId;
use super::family::Family;
use super::survey::{Pulse, Share, ShareId, Survey, totals};
use super::taker::Clue;
use super::waiters::{Ruling, Serial, Wait};
use crate::base::{OutOfMemoryCause, Result, wake_at};
use crate::context::Entered;

/// How many surveys there are in a timeout.
const SURVEYS: u32 = 16;
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    pub(super) deadlock: Duration,
    pub(super) stall: Duration,
}

impl Timeouts {
    pub(super) const DEFAULT: Self =
        Self { deadlock: Duration::from_secs(5), stall: Duration::from_secs(300) };

    fn shortest(self) -> Duration {
        self.deadlock.min(self.stall)
    }

    /// How long a request holds up those behind it to no purpose.
    fn grace(self) -> Duration {
        self.shortest() / 2
    }

    /// The time between surveys.
    pub(super) fn period(self) -> Duration {
        (self.shortest() / SURVEYS).max(SHORTEST_PERIOD)
    }
}

/// Something that may stand still.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    Share(ShareId),
    /// All the memory of the budget that a request waits for.
    Budget(Serial),
    /// The least of that budget that has been in use during the wait.
    LeastUsed(Serial),
    /// A request that has been woken, and not polled.
    Unpolled(Serial),
}

#[derive(Default)]
pub(crate) struct Watch {
    /// With how long each has been as it is.
    subjects: FxHashMap<Subject, (Pulse, Duration)>,
    /// The shares that each request has been found to wait for.
    in_the_way: FxHashMap<Serial, FxHashSet<ShareId>>,
    last_survey: Option<Instant>,
    last_failure: Option<Instant>,
}

impl Watch {
    fn observe(&mut self, survey: &Survey, waits: &[Wait]) {
        let period = waits.iter().map(|wait| wait.timeouts.period()).min().unwrap_or_default();
        let last_survey = self.last_survey.replace(Instant::now());
        // Time in which nobody looked, as in a stopped process, shows nothing.
        let step = last_survey.map_or(Duration::ZERO, |it| it.elapsed().min(2 * period));
        let before = std::mem::take(&mut self.subjects);
        let mut note = |subject, pulse| {
            let same = before.get(&subject).filter(|it| it.0 == pulse && pulse != Pulse::Busy);
            self.subjects.insert(subject, (pulse, same.map_or(Duration::ZERO, |it| it.1 + step)));
        };
        for share in &survey.shares {
            note(Subject::Share(share.id), share.pulse);
        }
        let used = totals(survey.shares.iter());
        for wait in waits {
            let serial = wait.serial();
            let mut least = used.get(&wait.level).map_or(0, |&bytes| bytes as u64);
            if let Some((Pulse::Idle(earlier), _)) = before.get(&Subject::LeastUsed(serial)) {
                least = least.min(*earlier);
            }
            note(Subject::LeastUsed(serial), Pulse::Idle(least));
            note(Subject::Budget(serial), survey.pulse_of(wait.level));
            if wait.is_woken {
                note(Subject::Unpolled(serial), Pulse::Idle(0));
            }
        }
    }

    fn has_stood_for(&self, subject: Subject, time: Duration) -> bool {
        self.subjects.get(&subject).is_some_and(|&(_, still)| !still.is_zero() && still >= time)
    }

    /// The shares of a wait's budget that have stood still for that long.
    fn idle<'s>(
        &self,
        survey: &'s Survey,
        wait: &Wait,
        time: Duration,
    ) -> impl Iterator<Item = &'s Share> {
        let counted = survey.shares.iter().filter(|share| share.levels.contains(&wait.level));
        counted.filter(move |share| self.has_stood_for(Subject::Share(share.id), time))
    }

    /// Tries the remedies that fail nobody first. At most one request fails, and the others then get
    /// time to have its memory.
    fn judge<'w>(&mut self, survey: &Survey, waits: &'w [Wait]) -> Vec<(&'w Wait, Ruling)> {
        let mut rulings = Vec::new();
        let mut in_the_way = std::mem::take(&mut self.in_the_way);
        for wait in waits {
            if self.has_stood_for(Subject::Unpolled(wait.serial()), wait.timeouts.grace()) {
                rulings.push((wait, Ruling::StepAside));
            } else if wait.is_first || in_the_way.contains_key(&wait.serial()) {
                let earlier = in_the_way.remove(&wait.serial());
                let holders = self.holders_in_the_way(survey, wait, earlier.unwrap_or_default());
                rulings.push((wait, Ruling::LetPass(holders)));
            }
        }
        let may_fail = |wait: &&Wait| {
            self.last_failure.is_none_or(|it| it.elapsed() >= wait.timeouts.shortest())
        };
        let deadlocked = self.deadlocked(survey, waits).into_iter().filter(may_fail);
        let victim = match deadlocked.max_by_key(|wait| wait.serial()) {
            Some(wait) => Some((wait, OutOfMemoryCause::Deadlock)),
            None => {
                let stalled = waits.iter().filter(may_fail).find(|it| self.is_stalled(survey, it));
                stalled.map(|wait| (wait, OutOfMemoryCause::Stalled))
            }
        };
        if let Some((wait, cause)) = victim {
            self.last_failure = Some(Instant::now());
            rulings.push((wait, Ruling::Fail(cause)));
        }
        rulings
    }

    /// The tasks that the request may be waiting for, and so must not hold up. A share that has stood
    /// still counts for as long as the request is blocked, since its task works again once it has passed.
    fn holders_in_the_way(
        &mut self,
        survey: &Survey,
        wait: &Wait,
        mut ids: FxHashSet<ShareId>,
    ) -> FxHashSet<Clue> {
        ids.extend(self.idle(survey, wait, wait.timeouts.grace()).map(|share| share.id));
        let shares = survey.shares.iter().filter(|share| ids.contains(&share.id));
        if !wait.is_blocked_by(&totals(shares.clone())) {
            return FxHashSet::default();
        }
        self.in_the_way.insert(wait.serial(), shares.clone().map(|share| share.id).collect());
        clues_of(shares)
    }

    /// The requests that would lack room even once every task that can go on has let go, whose budgets
    /// have stood still, and whose own tasks have some of the memory.
    fn deadlocked<'w>(&self, survey: &Survey, waits: &'w [Wait]) -> Vec<&'w Wait> {
        let is_due = |wait: &Wait| {
            self.has_stood_for(Subject::Budget(wait.serial()), wait.timeouts.deadlock)
        };
        let mut stuck = Vec::from_iter(waits);
        while stuck.iter().any(|wait| is_due(wait)) {
            let tasks = FxHashSet::from_iter(stuck.iter().flat_map(|it| it.clues.iter().copied()));
            let kept = survey.shares.iter().filter(|share| share.is_with(&tasks));
            let (before, totals) = (stuck.len(), totals(kept.clone()));
            stuck.retain(|wait| wait.is_blocked_by(&totals));
            if stuck.len() == before {
                let levels = FxHashSet::<AccountId>::from_iter(stuck.iter().map(|it| it.level));
                let keepers =
                    clues_of(kept.filter(|it| it.levels.iter().any(|it| levels.contains(it))));
                stuck.retain(|it| is_due(it) && it.clues.iter().any(|it| keepers.contains(it)));
                return stuck;
            }
        }
        Vec::new()
    }

    /// Whether memory that nobody uses leaves it no room, whoever has that.
    fn is_stalled(&self, survey: &Survey, wait: &Wait) -> bool {
        let timeout = wait.timeouts.stall;
        self.has_stood_for(Subject::LeastUsed(wait.serial()), timeout)
            && wait.is_blocked_by(&totals(self.idle(survey, wait, timeout)))
    }
}

fn clues_of<'a>(shares: impl Iterator<Item = &'a Share>) -> FxHashSet<Clue> {
    shares.flat_map(Share::clues).collect()
}

impl Family {
    /// Call whenever a request goes on waiting. It makes the survey, if one is due.
    pub(super) fn keep_watch(
        self: &Arc<Self>,
        timeouts: Timeouts,
        entered: Option<&Entered>,
    ) -> Result<()> {
        if let Some(mut watch) = self.waiters.take_watch_if_due() {
            let (waits, survey) = (self.waiters.waits(), Survey::take(self, entered));
            watch.observe(&survey, &waits);
            let rulings = watch.judge(&survey, &waits);
            self.waiters.apply(rulings, watch);
            // The work that a deferred drop was left for may have ended since.
            self.driver.settle();
        }
        self.set_alarm(timeouts.period())
    }

    fn set_alarm(self: &Arc<Self>, period: Duration) -> Result<()> {
        let time = Instant::now().checked_add(period);
        let Some(time) = time.filter(|&time| self.waiters.plan_survey(time)) else { return Ok(()) };
        let alarm = Waker::from(Arc::new(Alarm { family: Arc::downgrade(self), time }));
        wake_at(time, alarm).inspect_err(|_| _ = self.waiters.call_survey(time))
    }
}

struct Alarm {
    family: Weak<Family>,
    time: Instant,
}

impl Wake for Alarm {
    /// It sets the next alarm itself, since the request that it wakes may never be polled.
    fn wake(self: Arc<Self>) {
        if let Some(family) = self.family.upgrade()
            && let Some(period) = family.waiters.call_survey(self.time)
        {
            _ = family.set_alarm(period);
        }
    }
}
