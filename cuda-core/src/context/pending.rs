//! Things that wait for GPU work before they can be released.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::flag_holds::held_by_flag;
use super::{Entered, Progress, StreamId, Ticket, TimeSlice, Timeline};
use crate::base::{Backoff, Epoch, Result};

/// The longest wait for work that only might make room. That work may be waiting for the caller.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// A lane for each stream, so that a stuck stream costs one query and holds up no other.
///
/// Only a method that takes an [`Entered`] calls the driver, so its owner may keep it under a lock. The owner polls the
/// tickets of [`Pending::oldest`] with that lock open, and then takes what has finished.
pub(crate) struct Pending<T>(BTreeMap<StreamId, Lane<T>>);

struct Lane<T> {
    timeline: Arc<Timeline>,
    /// Never empty.
    items: VecDeque<(Epoch, T)>,
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Lane<T> {
    /// Says whether any item is left.
    fn take_finished(&mut self, release: impl FnMut(T)) -> bool {
        let is_due = |(epoch, _): &&(Epoch, T)| self.timeline.is_known_finished(*epoch);
        let due = self.items.iter().take_while(is_due).count();
        self.items.drain(..due).map(|(_, item)| item).for_each(release);
        !self.items.is_empty()
    }

    fn oldest(&self) -> Option<Ticket> {
        self.items.front().map(|&(epoch, _)| Ticket::new(&self.timeline, epoch))
    }
}

impl<T> Pending<T> {
    /// How many streams have something waiting.
    #[inline]
    pub(crate) fn streams(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn push(&mut self, ticket: Ticket, item: T) {
        let Ticket { timeline, epoch } = ticket;
        let new_lane = Lane { timeline, items: VecDeque::new() };
        let items = &mut self.0.entry(new_lane.timeline.id()).or_insert(new_lane).items;
        let is_earlier = |(earlier, _): &(Epoch, T)| *earlier <= epoch;
        if items.back().is_none_or(is_earlier) {
            items.push_back((epoch, item));
        } else {
            items.insert(items.partition_point(is_earlier), (epoch, item));
        }
    }

    /// The last item of a stream, which now waits for `epoch` too.
    #[inline]
    pub(crate) fn extend_last(&mut self, stream: StreamId, epoch: Epoch) -> Option<&mut T> {
        let (last, item) = self.0.get_mut(&stream)?.items.back_mut()?;
        *last = epoch.max(*last);
        Some(item)
    }

    /// Lets `edit` change or take a stream's items, which are oldest first. That stream may use
    /// them at once.
    pub(crate) fn edit_lane<R>(
        &mut self,
        stream: StreamId,
        edit: impl FnOnce(&mut VecDeque<(Epoch, T)>) -> R,
    ) -> Option<R> {
        let items = &mut self.0.get_mut(&stream)?.items;
        let outcome = edit(items);
        if items.is_empty() {
            self.0.remove(&stream);
        }
        Some(outcome)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.values().flat_map(|lane| lane.items.iter().map(|(_, item)| item))
    }

    /// The first ticket of each lane.
    pub(crate) fn oldest(&self) -> Vec<Ticket> {
        self.0.values().filter_map(Lane::oldest).collect()
    }

    /// The tickets of the items that `pick` accepts, oldest first in each lane.
    pub(super) fn tickets_of(&self, pick: impl Fn(&T) -> bool) -> Vec<Ticket> {
        let mut tickets = Vec::new();
        for Lane { timeline, items } in self.0.values() {
            let picked = items.iter().filter(|(_, item)| pick(item));
            tickets.extend(picked.map(|&(epoch, _)| Ticket::new(timeline, epoch)));
        }
        tickets
    }

    /// Takes each lane's items up to the first whose work is pending.
    pub(super) fn take_not_pending(&mut self, entered: &Entered) -> Vec<T> {
        let mut taken = Vec::new();
        self.0.retain(|_, lane| {
            while lane.oldest().is_some_and(|work| !work.is_pending(entered)) {
                taken.extend(lane.items.pop_front().map(|(_, item)| item));
            }
            !lane.items.is_empty()
        });
        taken
    }

    /// The first ticket of each lane, starting after the lane of `stream` and going round.
    pub(crate) fn oldest_after(&self, stream: StreamId) -> impl Iterator<Item = Ticket> {
        let later = self.0.range((Bound::Excluded(stream), Bound::Unbounded));
        later.chain(self.0.range(..=stream)).filter_map(|(_, lane)| lane.oldest())
    }

    pub(crate) fn oldest_on(&self, stream: StreamId) -> Option<Ticket> {
        self.0.get(&stream).and_then(Lane::oldest)
    }

    pub(crate) fn newest_on(&self, stream: StreamId) -> Option<Ticket> {
        let lane = self.0.get(&stream)?;
        lane.items.back().map(|&(epoch, _)| Ticket::new(&lane.timeline, epoch))
    }

    /// Passes on each item whose work is known to have finished.
    pub(crate) fn take_finished(&mut self, mut release: impl FnMut(T)) {
        self.0.retain(|_, lane| lane.take_finished(&mut release));
    }

    /// Like [`Pending::take_finished`], for one stream.
    pub(crate) fn take_finished_on(&mut self, stream: StreamId, release: impl FnMut(T)) {
        if self.0.get_mut(&stream).is_some_and(|lane| !lane.take_finished(release)) {
            self.0.remove(&stream);
        }
    }

    /// Takes the items that `pick` accepts, finished or not.
    pub(super) fn take_if(&mut self, mut pick: impl FnMut(&T) -> bool) -> Vec<T> {
        let mut taken = Vec::new();
        self.0.retain(|_, lane| {
            for (epoch, item) in std::mem::take(&mut lane.items) {
                if pick(&item) { taken.push(item) } else { lane.items.push_back((epoch, item)) }
            }
            !lane.items.is_empty()
        });
        taken
    }

    /// Takes every item, finished or not.
    pub(crate) fn take_all(&mut self) -> impl Iterator<Item = (Ticket, T)> + use<T> {
        std::mem::take(&mut self.0).into_values().flat_map(|Lane { timeline, items }| {
            items.into_iter().map(move |(epoch, item)| (Ticket::new(&timeline, epoch), item))
        })
    }
}

pub(crate) fn first_pending(
    entered: &Entered,
    tickets: impl IntoIterator<Item = Ticket>,
) -> Option<Ticket> {
    tickets.into_iter().find(|ticket| ticket.is_pending(entered))
}

/// Returns when the first of `tickets` has finished, or soon anyway, since other threads may free
/// what the caller needs. Says whether one has. It fails once flags have held them all for too long.
pub(crate) fn wait_briefly(entered: &Entered, tickets: &[Ticket]) -> Result<bool> {
    const LONGEST: Duration = Duration::from_millis(2);
    let start = Instant::now();
    let mut backoff = Backoff::default();
    loop {
        for ticket in tickets {
            if ticket.poll(entered)? {
                return Ok(true);
            }
        }
        if !tickets.is_empty() {
            let stuck = tickets.iter().filter(|ticket| ticket.is_stuck(entered)).count();
            if stuck == tickets.len() {
                return Err(held_by_flag("an allocation at the cap"));
            }
            TimeSlice::check(tickets)?;
        }
        backoff.pause();
        if tickets.is_empty() || start.elapsed() >= LONGEST {
            std::thread::yield_now();
            return Ok(false);
        }
    }
}

/// Says whether all of `tickets` finished within `patience`. It passes over a stream that cannot be
/// asked, such as one that its owner is capturing, and gives up on one that a flag has held for too long.
pub(crate) fn wait_for_all(
    entered: &Entered,
    mut tickets: Vec<Ticket>,
    patience: Duration,
) -> bool {
    let start = TimeSlice::start_of_wait();
    tickets.retain(|ticket| ticket.mark().is_ok());
    Backoff::until(|| {
        tickets.retain(|ticket| ticket.poll(entered).is_ok_and(|has_finished| !has_finished));
        tickets.iter().all(|ticket| ticket.is_stuck(entered))
            || start.elapsed() >= patience
            || TimeSlice::check(&tickets).is_err()
    });
    tickets.is_empty()
}
