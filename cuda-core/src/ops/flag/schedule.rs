//! The waits and signals that are queued on a flag, and whether every wait can still end.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::context::{DriverState, Fallible, Ticket};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FlagOperation {
    Wait(u32),
    Signal(u32),
}

/// A signal that a live graph gives at each replay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct OfferedSignal {
    pub(super) value: u32,
    /// What that graph first waits for on the same flag, if anything.
    pub(super) after: Option<u32>,
}

enum Queued {
    Wait(Wait),
    Signal(u32, Ticket),
}

struct Wait {
    wanted: u32,
    work: Ticket,
    outcome: Arc<Fallible>,
    /// Until a store or a signal that can run has met it.
    hold: Option<Hold>,
}

/// Ends when it is dropped.
struct Hold(Arc<Fallible>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.succeed();
    }
}

impl Wait {
    /// Whether `work` is known to come after it.
    fn holds(&self, work: &Ticket) -> bool {
        work.depends_on(&self.outcome)
            || self.hold.as_ref().is_some_and(|it| work.depends_on(&it.0))
    }
}

/// Its operations are in the order in which they were queued, and may have finished.
#[derive(Default)]
pub(super) struct Schedule {
    /// Those that the values given so far let through, if they run in that order.
    passed: VecDeque<Queued>,
    /// The first wait that those values do not meet, and all that came after it.
    blocked: VecDeque<Queued>,
    /// The flag's value once `passed` has run.
    value: u32,
    /// What it was before the newest signal in `passed`, unless there has been a store since.
    before_signal: Option<u32>,
    pub(super) offers: Vec<OfferedSignal>,
    lacks_handles: bool,
    /// Its waits have been released by a value that nobody gave it.
    pub(super) is_released: bool,
}

/// How to let a flag's stuck waits go.
pub(super) struct Release {
    /// It meets every wait.
    pub(super) value: u32,
    /// The waits to see through, if a queued signal may take that value away again.
    pub(super) endangered: Vec<Ticket>,
}

/// The driver's comparison, which wraps.
fn reaches(value: u32, wanted: u32) -> bool {
    value.wrapping_sub(wanted).cast_signed() >= 0
}

impl Queued {
    fn ticket(&self) -> &Ticket {
        let (Self::Wait(Wait { work, .. }) | Self::Signal(_, work)) = self;
        work
    }

    fn signal(&self) -> Option<(u32, &Ticket)> {
        if let Self::Signal(value, ticket) = self { Some((*value, ticket)) } else { None }
    }

    fn wait(&self) -> Option<(u32, &Ticket)> {
        if let Self::Wait(wait) = self { Some((wait.wanted, &wait.work)) } else { None }
    }

    fn wait_mut(&mut self) -> Option<&mut Wait> {
        if let Self::Wait(wait) = self { Some(wait) } else { None }
    }
}

impl Schedule {
    fn all(&self) -> impl DoubleEndedIterator<Item = &Queued> + Clone {
        self.passed.iter().chain(&self.blocked)
    }

    /// Whether a wait that is queued now would be met by what the flag has been given.
    pub(super) fn will_reach(&self, wanted: u32) -> bool {
        self.blocked.is_empty() && reaches(self.value, wanted)
    }

    /// Whether a signal of `value` after `earlier` is meant for a wait that holds it. A higher value may
    /// be the next step of a count that the host takes part in, and so may one after another signal.
    pub(super) fn is_behind_its_wait(&self, value: u32, earlier: &Ticket) -> bool {
        let mut latest = self.blocked.iter().rev().map_while(|queued| match queued {
            Queued::Wait(wait) => Some(wait),
            Queued::Signal(..) => None,
        });
        latest.any(|wait| wait.wanted == value && wait.hold.is_some() && wait.holds(earlier))
    }

    pub(super) fn note_queued(
        &mut self,
        operation: FlagOperation,
        work: Ticket,
        driver: &DriverState,
    ) {
        let queued = match operation {
            FlagOperation::Signal(value) => {
                let waits = self.blocked.iter_mut().filter_map(Queued::wait_mut);
                for wait in waits.filter(|wait| reaches(value, wait.wanted)) {
                    if !wait.holds(&work) && !work.is_held_by_flag() {
                        wait.hold = None;
                    }
                    wait.work.inherit_from(&work);
                }
                Queued::Signal(value, work)
            }
            FlagOperation::Wait(wanted) => {
                // The stream goes on to use the results of whichever one signals.
                let signals = self.all().rev().filter_map(Queued::signal);
                if let Some((_, signal)) = signals.take_while(|it| reaches(it.0, wanted)).last() {
                    work.timeline.inherit_from(signal);
                }
                let outcome = Fallible::new();
                outcome.ends_with(&work);
                work.timeline.depend_on([outcome.clone()]);
                let hold = (!self.will_reach(wanted)).then(|| Hold(driver.begin_flag_hold(&work)));
                Queued::Wait(Wait { wanted, work, outcome, hold })
            }
        };
        for list in [&mut self.passed, &mut self.blocked] {
            if list.len() == list.capacity() {
                list.retain(|queued| !queued.ticket().is_settled());
                list.reserve(list.len());
            }
        }
        self.blocked.push_back(queued);
        self.advance();
    }

    /// The flag was at `old`.
    pub(super) fn note_store(&mut self, old: u32, value: u32) {
        // If only the newest signal could have put it there, that has run, whatever its stream shows.
        let is_proof =
            self.before_signal.take().is_some_and(|before| before != old) && self.value == old;
        let signals =
            self.passed.iter().enumerate().filter_map(|(at, it)| Some((at, it.signal()?)));
        let mut unfinished = signals.filter(|(_, (_, signal))| !signal.is_known_finished());
        if let (Some((at, (signalled, _))), None) = (unfinished.next(), unfinished.next())
            && is_proof
            && signalled == old
        {
            self.passed.remove(at);
        }
        self.value = value;
        self.advance();
    }

    fn advance(&mut self) {
        while let Some(next) = self.blocked.front_mut() {
            match next {
                Queued::Signal(value, _) => {
                    self.before_signal = Some(std::mem::replace(&mut self.value, *value))
                }
                Queued::Wait(wait)
                    if reaches(self.value, wait.wanted) || wait.work.is_known_finished() =>
                {
                    wait.hold = None;
                }
                Queued::Wait(_) => return,
            }
            self.passed.extend(self.blocked.pop_front());
        }
    }

    pub(super) fn note_last_handle_dropped(&mut self) {
        self.lacks_handles = true;
    }

    /// The work whose progress decides whether it [is stuck](Schedule::is_stuck).
    pub(super) fn tickets_to_ask(&self) -> Vec<Ticket> {
        let unfinished = self.all().filter(|it| !it.ticket().is_known_finished());
        let is_in_doubt = self.lacks_handles && unfinished.clone().any(|it| it.wait().is_some());
        unfinished.filter(|_| is_in_doubt).map(Queued::ticket).cloned().collect()
    }

    /// Whether some wait may never end, given that the flag is at `value` now.
    pub(super) fn is_stuck(&self, mut value: u32) -> bool {
        if !self.lacks_handles {
            return false;
        }
        let mut rest = self.all().filter(|queued| !queued.ticket().is_known_finished());
        while let Some(queued) = rest.next() {
            let (wanted, wait) = match queued {
                Queued::Wait(wait) => (wait.wanted, wait),
                Queued::Signal(signalled, _) => {
                    value = *signalled;
                    continue;
                }
            };
            let is_offered = |offer: &OfferedSignal| {
                reaches(offer.value, wanted) && offer.after.is_none_or(|it| reaches(value, it))
            };
            let releases =
                |(value, signal): (u32, &Ticket)| reaches(value, wanted) && !wait.holds(signal);
            let can_end = reaches(value, wanted)
                || self.offers.iter().any(is_offered)
                || rest.clone().filter_map(Queued::signal).any(releases);
            if !can_end {
                return true;
            }
        }
        false
    }

    /// Fails the waits that were never given their value. One word serves them all, so they can only
    /// be released together.
    pub(super) fn give_up(&mut self) -> Option<Release> {
        for Wait { wanted, work, outcome, hold } in
            self.blocked.iter_mut().filter_map(Queued::wait_mut)
        {
            *hold = None;
            if !work.is_known_finished() {
                outcome.fail(|| {
                    format!(
                        "a flag was dropped while a stream waited for it to reach {wanted}, so the \
                         stream went on without that; keep a handle until the value is stored"
                    )
                });
            }
        }
        self.is_released = true;
        let unfinished = self.all().filter(|queued| !queued.ticket().is_known_finished());
        let waits = unfinished.clone().filter_map(Queued::wait);
        let higher = |one, other| if reaches(one, other) { one } else { other };
        let value = waits.clone().map(|(wanted, _)| wanted).reduce(higher)?;
        let may_fall = unfinished.filter_map(Queued::signal).any(|it| !reaches(it.0, value));
        let endangered = waits.filter(|_| may_fall).map(|(_, work)| work.clone()).collect();
        Some(Release { value, endangered })
    }
}

impl Drop for Schedule {
    fn drop(&mut self) {
        // Nothing can fail them now.
        for queued in self.all() {
            if let Queued::Wait(wait) = queued {
                wait.outcome.succeed();
            }
        }
    }
}
