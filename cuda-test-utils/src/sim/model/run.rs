//! Queuing work, and running as little of it as is asked for.

use cuda_sys::CUresult;

use super::order::{LaneId, Point, Stamp};
use super::schedule::Coupling;
use super::state::State;
use super::work::{HostCall, Work};
use crate::sim::code::{Res, SUCCESS};

/// A queue that grows past this runs its older half, as a real one would have long before.
const QUEUE_LIMIT: usize = 4096;

impl State {
    /// Adds work to a stream, or to the graph that the stream is being captured into.
    pub(crate) fn submit(&mut self, lane: LaneId, label: &'static str, work: Work) -> Res {
        if self.captures.is_capturing(lane) {
            return self.captures.add_node(lane, label, work);
        }
        self.couple(lane)?;
        self.enqueue(lane, label, work);
        Ok(())
    }

    /// Applies the implicit order between the legacy stream and blocking streams.
    pub(crate) fn couple(&mut self, lane: LaneId) -> Res {
        let context = self.schedule.lanes[lane].context;
        let partner = match self.schedule.lanes[lane].coupling {
            Coupling::NonBlocking => return Ok(()),
            Coupling::Blocking => Coupling::Legacy,
            Coupling::Legacy => {
                self.check_legacy_use(context)?;
                Coupling::Blocking
            }
        };
        let tails =
            self.schedule.unseen_tails(|it| it.context == context && it.coupling == partner);
        tails.iter().for_each(|tail| self.schedule.join(lane, tail));
        Ok(())
    }

    pub(crate) fn enqueue(&mut self, lane: LaneId, label: &'static str, work: Work) {
        let is_awaited_outside = matches!(work, Work::Host(_) | Work::Store { .. });
        self.schedule.push(lane, label, work);
        if is_awaited_outside {
            self.urgent.push_back(self.schedule.tail(lane));
        }
        let queue = self.schedule.queued(lane);
        if queue.len().is_multiple_of(QUEUE_LIMIT) {
            let middle = queue[queue.len() - QUEUE_LIMIT / 2].point.clone();
            self.run_to(&middle);
        }
    }

    /// Runs what `point` depends on, without blocking. Returns whether it was reached.
    pub(crate) fn run_to(&mut self, point: &Point) -> bool {
        let goals: Vec<Stamp> = point.stamps().collect();
        if self.run_towards(&goals) {
            return true;
        }
        // A wait on a word may be for a store or a kernel in any other stream.
        self.run_all();
        goals.iter().all(|goal| self.schedule.is_done(*goal))
    }

    pub(crate) fn run_all(&mut self) {
        self.run_towards(&self.schedule.busy_tails());
    }

    fn run_towards(&mut self, goals: &[Stamp]) -> bool {
        loop {
            let (mut progressed, mut reached) = (false, true);
            for &goal in goals {
                while !self.schedule.is_done(goal) && self.step(goal.lane) {
                    progressed = true;
                }
                reached &= self.schedule.is_done(goal);
            }
            if reached || !progressed {
                return reached;
            }
        }
    }

    /// Runs the next operation of `lane` if nothing holds it.
    fn step(&mut self, lane: LaneId) -> bool {
        let Some(op) = self.schedule.ready(lane) else { return false };
        let context = self.schedule.lanes[lane].context;
        let is_alive = self.context_status(context).is_ok();
        let is_held = match &op.work {
            Work::Host(call) => is_alive || call.survives_fault || self.calling == Some(lane),
            Work::Wait { word, value, until } => {
                is_alive && !self.is_satisfied(word, *value, *until)
            }
            Work::Semaphore(work) => is_alive && self.is_held_by(work),
            _ => false,
        };
        if is_held {
            return false;
        }
        let Some(op) = self.schedule.pop(lane) else { return false };
        if (is_alive || matches!(op.work, Work::Allocate(_) | Work::Free(_)))
            && let Err(fault) = self.execute(&op)
        {
            self.lose_context(context, fault);
        }
        true
    }

    /// Runs the work that someone outside the driver waits for, up to the first host function
    /// that is due. The caller calls that, and then `finish_host_call`.
    pub(crate) fn next_host_call(&mut self) -> Option<(HostCall, CUresult)> {
        while self.urgent.front().is_some_and(|point| self.schedule.is_done(point.stamp)) {
            self.urgent.pop_front();
        }
        let first = self.urgent.front()?.clone();
        let is_own_turn = |state: &Self, point: &Point| {
            state.schedule.ready(point.stamp.lane).is_some_and(|op| op.point.stamp == point.stamp)
        };
        if !self.run_towards(&first.stamps().collect::<Vec<_>>()) && !is_own_turn(self, &first) {
            self.run_all();
        }
        let due = self.schedule.busy_tails().into_iter().filter_map(|tail| {
            let op = self.schedule.ready(tail.lane)?;
            let Work::Host(call) = &op.work else { return None };
            Some((op.point.clone(), call.clone()))
        });
        let (point, call) = due.min_by_key(|(point, _)| point.stamp.ticket)?;
        let lane = point.stamp.lane;
        let status = self.context_status(self.schedule.lanes[lane].context).err();
        if status.is_some() && !call.survives_fault {
            self.schedule.pop(lane);
            return None;
        }
        // The function may tell any thread that the stream has come this far.
        let earlier = Stamp { lane, ticket: self.schedule.last_done(lane) };
        self.schedule.observe(&Point { stamp: earlier, after: point.after });
        self.calling = Some(lane);
        Some((call, status.unwrap_or(SUCCESS)))
    }

    pub(crate) fn finish_host_call(&mut self) {
        if let Some(op) = self.calling.take().and_then(|lane| self.schedule.pop(lane)) {
            self.schedule.observe(&op.point);
        }
    }
}
