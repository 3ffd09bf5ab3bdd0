//! The queues behind streams, and who is ordered after whom.

use std::collections::{BTreeSet, VecDeque};

use super::order::{Clock, LaneId, Point, Sightings, Stamp, Ticket};
use super::work::Work;

/// Queued work.
pub(crate) struct Op {
    pub(crate) point: Point,
    /// The driver call or kernel, for findings.
    pub(crate) label: &'static str,
    pub(crate) work: Work,
}

/// How a lane is ordered against its context's legacy stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coupling {
    Legacy,
    Blocking,
    NonBlocking,
}

/// The queue behind a stream, or behind one branch of a graph.
pub(crate) struct Lane {
    pub(crate) context: usize,
    pub(crate) coupling: Coupling,
    pub(crate) priority: i32,
    pub(crate) green: Option<usize>,
    /// If its last work is graphs that were launched in a green context: where they begin and end.
    green_graphs: Option<(Point, Ticket)>,
    queue: VecDeque<Op>,
    tail: Ticket,
    after: Clock,
    done: Ticket,
    sightings: Sightings,
}

#[derive(Default)]
pub(crate) struct Schedule {
    pub(crate) lanes: Vec<Lane>,
    /// Lanes with work that the host has not seen finish.
    unseen: BTreeSet<LaneId>,
    /// Lanes with work that has not run.
    busy: BTreeSet<LaneId>,
    now: Ticket,
}

impl Schedule {
    pub(crate) fn add_lane(&mut self, context: usize, coupling: Coupling) -> LaneId {
        self.lanes.push(Lane {
            context,
            coupling,
            priority: 0,
            green: None,
            green_graphs: None,
            queue: VecDeque::new(),
            tail: 0,
            after: Clock::default(),
            done: 0,
            sightings: Sightings::default(),
        });
        self.lanes.len() - 1
    }

    pub(crate) fn now(&self) -> Ticket {
        self.now
    }

    pub(crate) fn tail(&self, lane: LaneId) -> Point {
        let Lane { tail, after, .. } = &self.lanes[lane];
        Point { stamp: Stamp { lane, ticket: *tail }, after: after.clone() }
    }

    /// The ends of all lanes that the host has not seen finish.
    pub(crate) fn unseen_tails(&self, wanted: impl Fn(&Lane) -> bool) -> Vec<Point> {
        let lanes = self.unseen.iter().filter(|&&lane| wanted(&self.lanes[lane]));
        lanes.map(|&lane| self.tail(lane)).collect()
    }

    /// The end of what a wait for the primary context covers in a lane.
    pub(crate) fn tail_in_primary(&self, lane: LaneId) -> Point {
        match &self.lanes[lane].green_graphs {
            Some((before, end)) if *end == self.lanes[lane].tail => before.clone(),
            _ => self.tail(lane),
        }
    }

    /// Notes that all of a lane past `before` is graphs that were launched in a green context.
    pub(crate) fn hide_from_primary(&mut self, before: Point) {
        let lane = &mut self.lanes[before.stamp.lane];
        lane.green_graphs = Some((before, lane.tail));
    }

    /// What a wait for a context covers. That leaves out the graphs on its green contexts' streams.
    pub(crate) fn unseen_in_context(&self, context: usize) -> Vec<Point> {
        let lanes = self.unseen.iter().filter(|&&lane| self.lanes[lane].context == context);
        lanes.map(|&lane| self.tail_in_primary(lane)).collect()
    }

    pub(crate) fn busy_tails(&self) -> Vec<Stamp> {
        self.busy.iter().map(|&lane| Stamp { lane, ticket: self.lanes[lane].tail }).collect()
    }

    /// Orders all later work of `lane` after `point`.
    pub(crate) fn join(&mut self, lane: LaneId, point: &Point) {
        let own = self.tail(lane);
        let is_news = |stamp: &Stamp| !self.is_seen(*stamp) && !own.covers(*stamp);
        let mut merged: Vec<Stamp> = point.stamps().filter(is_news).collect();
        if merged.is_empty() {
            return;
        }
        merged.extend(own.after.iter().filter(|stamp| !self.is_seen(**stamp)));
        merged.sort_unstable_by_key(|stamp| (stamp.lane, Ticket::MAX - stamp.ticket));
        merged.dedup_by_key(|stamp| stamp.lane);
        self.lanes[lane].after = merged.into();
    }

    pub(crate) fn push(&mut self, id: LaneId, label: &'static str, work: Work) {
        self.now += 1;
        let lane = &mut self.lanes[id];
        if lane.sightings.latest() == lane.tail {
            self.unseen.insert(id);
        }
        if lane.queue.is_empty() {
            self.busy.insert(id);
        }
        lane.tail = self.now;
        let stamp = Stamp { lane: id, ticket: self.now };
        lane.queue.push_back(Op { point: Point { stamp, after: lane.after.clone() }, label, work });
    }

    pub(crate) fn queued(&self, lane: LaneId) -> &VecDeque<Op> {
        &self.lanes[lane].queue
    }

    /// The next operation of `lane`, if all that it waits for has run.
    pub(crate) fn ready(&self, lane: LaneId) -> Option<&Op> {
        let op = self.lanes[lane].queue.front()?;
        op.point.after.iter().all(|stamp| self.is_done(*stamp)).then_some(op)
    }

    /// Takes the next operation of `id` off its queue, as done.
    pub(crate) fn pop(&mut self, id: LaneId) -> Option<Op> {
        let lane = &mut self.lanes[id];
        let op = lane.queue.pop_front()?;
        lane.done = op.point.stamp.ticket;
        if lane.queue.is_empty() {
            lane.queue = VecDeque::new();
            self.busy.remove(&id);
        }
        Some(op)
    }

    pub(crate) fn last_done(&self, lane: LaneId) -> Ticket {
        self.lanes[lane].done
    }

    pub(crate) fn is_done(&self, stamp: Stamp) -> bool {
        self.lanes[stamp.lane].done >= stamp.ticket
    }

    pub(crate) fn is_seen(&self, stamp: Stamp) -> bool {
        self.lanes[stamp.lane].sightings.latest() >= stamp.ticket
    }

    pub(crate) fn has_seen(&self, point: &Point) -> bool {
        point.stamps().all(|stamp| self.is_seen(stamp))
    }

    /// The host has learned that `point` was reached.
    pub(crate) fn observe(&mut self, point: &Point) {
        for stamp in point.stamps() {
            if !self.is_seen(stamp) {
                self.note(stamp, self.now);
            }
        }
    }

    /// Orders everything queued after the ticket `when` behind `stamp`.
    pub(crate) fn note(&mut self, stamp: Stamp, when: Ticket) {
        let oldest = self.oldest_queued();
        let lane = &mut self.lanes[stamp.lane];
        lane.sightings.note(stamp.ticket, when, oldest);
        if lane.sightings.latest() == lane.tail {
            self.unseen.remove(&stamp.lane);
        }
    }

    pub(crate) fn oldest_queued(&self) -> Ticket {
        let heads = self.busy.iter().filter_map(|&lane| self.lanes[lane].queue.front());
        heads.map(|op| op.point.stamp.ticket).min().unwrap_or(Ticket::MAX)
    }

    /// Whether the host had seen `earlier` finish when it queued the operation `queued`.
    pub(crate) fn seen_before(&self, earlier: Stamp, queued: Ticket) -> bool {
        self.lanes[earlier.lane].sightings.seen_before(earlier.ticket, queued)
    }

    pub(crate) fn happens_before(&self, earlier: Stamp, later: &Point) -> bool {
        later.covers(earlier) || self.seen_before(earlier, later.stamp.ticket)
    }
}
