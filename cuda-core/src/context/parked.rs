//! Freed memory that waits for the work of any number of streams, so that none of those waits for another.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::{Pending, StreamId, Ticket, Tickets};
use crate::base::Epoch;

/// With no cap, how much may be parked before its next user waits for the oldest, on a device of `total`
/// bytes. Otherwise a producer that runs far ahead of its consumers would take the whole device.
pub(crate) fn most_run_ahead(total: usize) -> usize {
    total / 16
}

/// An item is in the lane of the last of its tickets. When that finishes, it moves to the next.
pub(crate) struct Parked<T> {
    lanes: Pending<ParkedItem<T>>,
    pushed: u64,
}

pub(crate) struct ParkedItem<T> {
    pub(crate) item: T,
    pub(crate) work: Tickets,
    /// Lower for one that was parked earlier.
    order: u64,
}

impl<T> ParkedItem<T> {
    /// Whether the order of `stream` is enough for it to use the item now.
    pub(crate) fn is_usable_on(&self, stream: StreamId) -> bool {
        self.work.iter().all(|work| work.stream() == stream || work.is_known_finished())
    }
}

impl<T> Default for Parked<T> {
    fn default() -> Self {
        Self { lanes: Pending::default(), pushed: 0 }
    }
}

impl<T> Parked<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.lanes.streams() == 0
    }

    /// `work` has one ticket or more, and no two of one stream.
    pub(crate) fn push(&mut self, work: Tickets, item: T) {
        self.pushed += 1;
        let last = work.last().expect("an item is parked on some work").clone();
        self.lanes.push(last, ParkedItem { item, work, order: self.pushed });
    }

    /// For the tickets to poll.
    pub(crate) fn lanes(&self) -> &Pending<ParkedItem<T>> {
        &self.lanes
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &ParkedItem<T>> {
        self.lanes.iter()
    }

    pub(crate) fn oldest_first(&self) -> Vec<&ParkedItem<T>> {
        let mut all = Vec::from_iter(self.iter());
        all.sort_by_key(|parked| parked.order);
        all
    }

    /// Each stream's last ticket.
    pub(crate) fn all_work(&self) -> Tickets {
        last_of_each_stream(self.iter().flat_map(|parked| &parked.work))
    }

    /// See [`Pending::edit_lane`]. Not all of the lane's items need be usable on its stream.
    pub(crate) fn edit_lane<R>(
        &mut self,
        stream: StreamId,
        edit: impl FnOnce(&mut VecDeque<(Epoch, ParkedItem<T>)>) -> R,
    ) -> Option<R> {
        self.lanes.edit_lane(stream, edit)
    }

    /// Passes on each item whose work is all known to have finished.
    pub(crate) fn take_finished(&mut self, mut release: impl FnMut(T)) {
        let mut moving = Vec::new();
        self.lanes.take_finished(|parked| release_or_move(parked, &mut release, &mut moving));
        self.move_on(moving);
    }

    /// Like [`Parked::take_finished`], for one lane.
    pub(crate) fn take_finished_on(&mut self, stream: StreamId, mut release: impl FnMut(T)) {
        let mut moving = Vec::new();
        self.lanes
            .take_finished_on(stream, |parked| release_or_move(parked, &mut release, &mut moving));
        self.move_on(moving);
    }

    fn move_on(&mut self, moving: Vec<(Ticket, ParkedItem<T>)>) {
        for (next, parked) in moving {
            self.lanes.push(next, parked);
        }
    }

    /// Takes the items that `pick` accepts, finished or not.
    pub(crate) fn take_if(
        &mut self,
        pick: impl FnMut(&ParkedItem<T>) -> bool,
    ) -> Vec<ParkedItem<T>> {
        self.lanes.take_if(pick)
    }
}

fn release_or_move<T>(
    mut parked: ParkedItem<T>,
    release: &mut impl FnMut(T),
    moving: &mut Vec<(Ticket, ParkedItem<T>)>,
) {
    parked.work.retain(|work| !work.is_known_finished());
    match parked.work.last() {
        Some(next) => moving.push((next.clone(), parked)),
        None => release(parked.item),
    }
}

/// The tickets that cover all of `work`, without those that are known to have finished.
pub(crate) fn last_of_each_stream<'a>(work: impl IntoIterator<Item = &'a Ticket>) -> Tickets {
    let unfinished = work.into_iter().filter(|it| !it.is_known_finished());
    let mut work = SmallVec::<[&Ticket; 4]>::from_iter(unfinished);
    work.sort_unstable_by_key(|it| (it.stream(), std::cmp::Reverse(it.epoch)));
    work.dedup_by_key(|it| it.stream());
    work.into_iter().cloned().collect()
}
