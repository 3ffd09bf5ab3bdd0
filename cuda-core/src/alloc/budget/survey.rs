//! Who has a family's memory at one moment, and what shows whether they are using it.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::AccountId;
use super::family::Family;
use super::holding::{Form, Holding, HoldingId};
use super::taker::{Clue, Clues};
use crate::context::{Entered, Progress, StreamId};
use crate::spill::EntryId;

/// It is equal in two surveys if nothing has happened between them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pulse {
    Idle(u64),
    /// Work is running.
    Busy,
}

impl Pulse {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Idle(ours), Self::Idle(theirs)) => Self::Idle(ours.wrapping_add(theirs)),
            _ => Self::Busy,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum ShareId {
    Holding(HoldingId),
    Resident(EntryId),
}

/// Memory that the same tasks keep.
pub(super) struct Share {
    pub(super) id: ShareId,
    pub(super) bytes: usize,
    /// The budgets that count it.
    pub(super) levels: SmallVec<[AccountId; 4]>,
    pub(super) pulse: Pulse,
    /// A request with any of these is known to keep it.
    keepers: Clues,
    /// The tasks that took or used it. Any of them may have it now.
    takers: Vec<Clues>,
}

impl Share {
    /// Whether it may be with the tasks that have those clues, and with no other that is known.
    pub(super) fn is_with(&self, tasks: &FxHashSet<Clue>) -> bool {
        let is_among = |clues: &Clues| clues.iter().any(|clue| tasks.contains(clue));
        is_among(&self.keepers) || (!self.takers.is_empty() && self.takers.iter().all(is_among))
    }

    pub(super) fn clues(&self) -> impl Iterator<Item = Clue> {
        self.takers.iter().flatten().chain(&self.keepers).copied()
    }
}

pub(super) struct Survey {
    pub(super) shares: Vec<Share>,
    /// Of all the memory in each budget.
    pulses: FxHashMap<AccountId, Pulse>,
}

impl Survey {
    /// Nothing has been allocated unless the thread has `entered`.
    pub(super) fn take(family: &Family, entered: Option<&Entered>) -> Self {
        let holdings = family.holdings();
        let mut streams = FxHashMap::default();
        let mut pulses = FxHashMap::<AccountId, Pulse>::default();
        let mut users = FxHashMap::<AccountId, Vec<Clues>>::default();
        let mut shares = FxHashMap::default();
        for holding in &holdings {
            let (bytes, clues) = (holding.bytes(), holding.clues());
            let pulse = pulse_of(holding, entered.filter(|_| bytes > 0), &mut streams);
            for level in holding.account.levels() {
                pulses.entry(level.id()).and_modify(|sum| *sum = sum.and(pulse)).or_insert(pulse);
                let is_inside = holding.form == Form::Buffers || level.id() != holding.account.id();
                if is_inside && level.reserved_from().is_some() {
                    users.entry(level.id()).or_default().push(clues.clone());
                }
            }
            let id = ShareId::Holding(holding.id);
            let levels = holding.charged_levels().map(|level| level.id()).collect();
            let (keepers, takers) = (Clues::new(), vec![clues]);
            shares.insert(id, Share { id, bytes, levels, pulse, keepers, takers });
        }
        // A reservation is with whoever draws on it, who may not be the task that made it.
        for holding in holdings.iter().filter(|holding| holding.form == Form::Reservation) {
            let reservation = holding.account.id();
            shares.entry(ShareId::Holding(holding.id)).and_modify(|share| {
                share.pulse = pulses[&reservation];
                share.keepers.push(Clue::Reservation(reservation));
                share.takers = users.remove(&reservation).unwrap_or(share.takers.split_off(0));
            });
        }
        // A spillable buffer is with whoever has got it.
        for held in family.waiters.holds() {
            let id = ShareId::Resident(held.entry);
            let whole = held.holding.as_ref().map(|holding| ShareId::Holding(holding.id));
            let is_new = !shares.contains_key(&id);
            if let Some(whole) = whole.filter(|_| is_new).and_then(|it| shares.get_mut(&it)) {
                let bytes = held.bytes.min(whole.bytes);
                whole.bytes -= bytes;
                let (levels, pulse) = (whole.levels.clone(), whole.pulse);
                let (keepers, takers) = (Clues::new(), Vec::new());
                shares.insert(id, Share { id, bytes, levels, pulse, keepers, takers });
            }
            shares.entry(id).and_modify(|share| {
                share.keepers.extend(held.taker.clues_of_task());
                share.keepers.push(Clue::Reservation(held.through.id()));
            });
        }
        Self { shares: shares.into_values().filter(|share| share.bytes > 0).collect(), pulses }
    }

    pub(super) fn pulse_of(&self, level: AccountId) -> Pulse {
        self.pulses.get(&level).copied().unwrap_or(Pulse::Idle(0))
    }
}

/// A stream's epoch shows the work that has been waited for since the last survey.
fn pulse_of(
    holding: &Holding,
    entered: Option<&Entered>,
    streams: &mut FxHashMap<StreamId, Pulse>,
) -> Pulse {
    let mut pulse = Pulse::Idle(holding.fingerprint());
    let Some(entered) = entered else { return pulse };
    for timeline in holding.timelines() {
        let ask = || match timeline.is_busy(entered) {
            true => Pulse::Busy,
            false => Pulse::Idle(FxBuildHasher.hash_one(timeline.now().0)),
        };
        pulse = pulse.and(*streams.entry(timeline.id()).or_insert_with(ask));
    }
    pulse
}

/// How much of each budget the shares have.
pub(super) fn totals<'a>(shares: impl Iterator<Item = &'a Share>) -> FxHashMap<AccountId, usize> {
    let mut totals = FxHashMap::<AccountId, usize>::default();
    for share in shares {
        for level in &share.levels {
            let total = totals.entry(*level).or_default();
            *total = total.saturating_add(share.bytes);
        }
    }
    totals
}
