//! Events.

use std::sync::OnceLock;
use std::time::Instant;

use super::prelude::*;
use crate::sim::model::capture::Frontier;
use crate::sim::model::schedule::Coupling;
use crate::sim::model::work::{Comparison, Word};

pub(super) const DISABLE_TIMING: u32 = 2;
pub(super) const INTERPROCESS: u32 = 4;
const EXTERNAL: u32 = 1;

#[derive(Clone)]
enum Record {
    Never,
    Queued { point: Point, time: Option<Arc<OnceLock<Instant>>> },
    Captured(Frontier),
}

#[derive(Clone)]
pub(crate) struct Event {
    pub(crate) context: usize,
    flags: u32,
    record: Record,
    /// For an interprocess event: how often any process has recorded it, and which record ran last.
    pub(super) counters: Option<Arc<Block>>,
}

impl Event {
    pub(super) const COUNTER_BYTES: u64 = 16;

    pub(super) fn new(context: usize, flags: u32, counters: Option<Arc<Block>>) -> Self {
        Self { context, flags, record: Record::Never, counters }
    }

    /// The wait for the latest record of an interprocess event, made in whichever process.
    fn shared_wait(&self) -> Res<Option<Work>> {
        let Some(block) = &self.counters else { return Ok(None) };
        let value = Piece::new(block, 0, 8).exchange(None)?;
        let word = Word::Counter(Piece::new(block, 8, 8));
        Ok(Some(Work::Wait { word, value, until: Comparison::AtLeast }))
    }
}

impl Call<'_> {
    pub(super) fn event(&mut self, handle: usize) -> Res<Event> {
        let event = self.events.get(&handle).cloned().ok_or_else(|| self.stale("event", handle))?;
        self.context_status(event.context)?;
        Ok(event)
    }

    /// Makes an event mark the work that `lane` holds now.
    pub(super) fn record_now(&mut self, handle: usize, lane: LaneId) -> Res {
        let (event, name) = (self.event(handle)?, self.name);
        let time = (event.flags & DISABLE_TIMING == 0).then(Arc::<OnceLock<_>>::default);
        if let Some(time) = &time {
            self.enqueue(lane, name, Work::Timestamp(time.clone()));
        }
        if let Some(block) = &event.counters {
            let recorded = Piece::new(block, 0, 8);
            let value = recorded.exchange(None)? + 1;
            recorded.exchange(Some(value))?;
            let word = Word::Counter(Piece::new(block, 8, 8));
            self.enqueue(lane, name, Work::Store { word, value });
        }
        let record = Record::Queued { point: self.schedule.tail(lane), time };
        self.events.insert(handle, Event { record, ..event });
        Ok(())
    }

    /// The point that the host must see for an event to be complete.
    fn completion(&mut self, handle: usize) -> Res<Option<Point>> {
        let event = self.event(handle)?;
        let point = match &event.record {
            Record::Captured(frontier) => {
                self.captures.open.entry(frontier.capture).and_modify(|it| it.is_invalid = true);
                return Err(CAPTURED_EVENT);
            }
            Record::Queued { point, .. } => Some(point.clone()),
            Record::Never => None,
        };
        self.outside_capture()?;
        match event.shared_wait()? {
            Some(Work::Wait { word, value, until }) if !self.is_satisfied(&word, value, until) => {
                let lane = self.side_lane(event.context);
                point.inspect(|point| self.schedule.join(lane, point));
                let name = self.name;
                self.enqueue(lane, name, Work::Wait { word, value, until });
                Ok(Some(self.schedule.tail(lane)))
            }
            _ => Ok(point),
        }
    }
}

pub(super) fn create(c: &mut Call<'_>, out: Ptr<CUevent>, flags: u32) -> Res {
    let context = c.current()?;
    let is_shared = flags & INTERPROCESS != 0;
    require(flags < 8 && (!is_shared || flags & DISABLE_TIMING != 0), INVALID_VALUE)?;
    let counters = is_shared.then(|| Block::aliasable(Event::COUNTER_BYTES));
    let handle = c.new_handle();
    out.put_handle(handle)?;
    c.events.insert(handle, Event::new(context, flags, counters));
    Ok(())
}

pub(super) fn destroy(c: &mut Call<'_>, handle: usize) -> Res {
    let event = c.events.remove(&handle).ok_or_else(|| c.stale("event", handle))?;
    c.context_status(event.context)
}

pub(super) fn record(c: &mut Call<'_>, handle: usize, stream: usize, flags: u32) -> Res {
    let (event, lane) = (c.event(handle)?, c.lane(stream)?);
    require(event.context == c.schedule.lanes[lane].context, INVALID_HANDLE)?;
    require(flags <= EXTERNAL, INVALID_VALUE)?;
    c.captures.check_valid(lane)?;
    if flags == EXTERNAL {
        let reason = "an external record needs a capturing stream";
        c.insist(c.captures.is_capturing(lane), ILLEGAL_STATE, reason)?;
        return c.queue(lane, Work::RecordEvent(handle));
    }
    if let Some(frontier) = c.captures.frontiers.get(&lane).cloned() {
        c.events.insert(handle, Event { record: Record::Captured(frontier), ..event });
        return Ok(());
    }
    c.couple(lane)?;
    c.record_now(handle, lane)
}

pub(super) fn record_context(c: &mut Call<'_>, context: usize, handle: usize) -> Res {
    record_all(c, context, handle, |c| c.all_work_of(context))
}

/// Makes an event mark the ends of several lanes of a context.
pub(super) fn record_all(
    c: &mut Call<'_>,
    context: usize,
    handle: usize,
    tails: impl FnOnce(&mut Call<'_>) -> Res<Vec<Point>>,
) -> Res {
    let event = c.event(handle)?;
    require(event.context == context, INVALID_HANDLE)?;
    if event.flags & (DISABLE_TIMING | INTERPROCESS) != DISABLE_TIMING {
        return Err(c.unmodelled("timed or shared events that mark a context"));
    }
    let (tails, lane) = (tails(c)?, c.side_lane(context));
    tails.iter().for_each(|tail| c.schedule.join(lane, tail));
    let record = Record::Queued { point: c.schedule.tail(lane), time: None };
    c.events.insert(handle, Event { record, ..event });
    Ok(())
}

pub(super) fn query(c: &mut Call<'_>, handle: usize) -> Res {
    c.completion(handle)?.map_or(Ok(()), |point| c.poll(&point))
}

pub(super) fn synchronize(c: &mut Call<'_>, handle: usize) -> Res {
    let Some(point) = c.completion(handle)? else { return Ok(()) };
    let lane = point.stamp.lane;
    c.synchronize_with(&[point]);
    c.lane_status(lane)
}

pub(super) fn elapsed(c: &mut Call<'_>, out: Ptr<f32>, start: usize, end: usize) -> Res {
    let mut timed = |handle| match c.event(handle)?.record {
        Record::Queued { point, time: Some(time) } => Ok((point, time)),
        _ => Err(INVALID_HANDLE),
    };
    let records = [timed(start)?, timed(end)?];
    let [start, end] = records.map(|(point, time)| {
        c.poll(&point)?;
        time.get().copied().ok_or(NOT_READY)
    });
    let (start, end) = (start?, end?);
    let seconds = (end - start.min(end)).as_secs_f32() - (start - end.min(start)).as_secs_f32();
    out.put(seconds * 1000.0)
}

pub(super) fn elapsed_v2(c: &mut Call<'_>, out: Ptr<f32>, start: usize, end: usize) -> Res {
    out.check()?;
    elapsed(c, out, start, end)
}

pub(super) fn stream_wait(c: &mut Call<'_>, stream: usize, handle: usize, flags: u32) -> Res {
    let (lane, event) = (c.lane(stream)?, c.event(handle)?);
    if flags != 0 {
        return Err(c.unmodelled("nodes that wait for an event"));
    }
    c.captures.check_valid(lane)?;
    match &event.record {
        Record::Captured(frontier) => return super::capture::join(c, lane, frontier),
        Record::Queued { point, .. } => {
            c.captures.ruin(CAPTURE_ISOLATION, |capture| capture.lanes.contains(&lane))?;
            c.couple(lane)?;
            c.schedule.join(lane, point);
            if c.schedule.lanes[lane].coupling == Coupling::Legacy {
                // The wait is work of its own, which blocking streams then follow.
                c.queue(lane, Work::Marker)?;
            }
        }
        Record::Never => {}
    }
    event.shared_wait()?.map_or(Ok(()), |wait| c.queue(lane, wait))
}
