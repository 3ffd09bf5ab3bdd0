//! Waits on flags that nothing has met yet.
//!
//! Any thread may be the one that is to store the value. So the library's own waits, which the user has
//! not asked for, do not block forever behind one: a drop is left for later, and any other call is refused.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use super::{DeviceState, DriverState, Entered, Fallible, PATIENCE, Ticket};
use crate::base::{Backoff, Error, ErrorKind, Mutex, Rank, Result};

/// Those of all a driver's streams. Some may have ended.
pub(super) struct FlagHolds {
    has_any: AtomicBool,
    list: Mutex<Vec<Arc<Fallible>>>,
}

impl Default for FlagHolds {
    fn default() -> Self {
        Self { has_any: AtomicBool::new(false), list: Mutex::new(Rank::Fallible, Vec::new()) }
    }
}

impl DriverState {
    /// Notes that `wait`, and all the work that comes after it, is held until the result succeeds.
    pub(crate) fn begin_flag_hold(&self, wait: &Ticket) -> Arc<Fallible> {
        let hold = Fallible::flag_hold();
        hold.ends_with(wait);
        wait.timeline.depend_on([hold.clone()]);
        let mut list = self.flag_holds.list.lock();
        if list.len() == list.capacity() {
            list.retain(|hold| !hold.has_succeeded());
            let len = list.len();
            list.reserve(len);
        }
        list.push(hold.clone());
        self.flag_holds.has_any.store(true, Release);
        hold
    }

    #[inline]
    pub(super) fn may_have_flag_holds(&self) -> bool {
        self.flag_holds.has_any.load(Acquire)
    }

    /// Those that are not known to have ended.
    pub(super) fn flag_holds(&self) -> Vec<Arc<Fallible>> {
        if !self.may_have_flag_holds() {
            return Vec::new();
        }
        let mut list = self.flag_holds.list.lock();
        list.retain(|hold| !hold.has_succeeded());
        self.flag_holds.has_any.store(!list.is_empty(), Release);
        list.clone()
    }

    /// Whether any stream is held now.
    pub(super) fn has_flag_hold(&self, entered: &Entered) -> bool {
        live_hold(entered, || self.flag_holds()).is_some()
    }

    /// Call before `what`, in which the driver may wait for every device.
    pub(crate) fn await_flag_holds(&self, entered: &Entered, what: &str) -> Result<()> {
        outlast_all(entered, what, || self.flag_holds())
    }
}

impl DeviceState {
    /// Call before `what`, in which the driver waits for this whole device.
    pub(crate) fn await_flag_holds(&self, entered: &Entered, what: &str) -> Result<()> {
        if !self.shared().may_have_flag_holds() {
            return Ok(());
        }
        let holds = || self.timelines().iter().flat_map(|it| it.ticket().flag_holds()).collect();
        outlast_all(entered, what, holds)
    }
}

impl Ticket {
    pub(crate) fn is_held_by_flag(&self) -> bool {
        self.flag_holds().next().is_some()
    }

    /// Call while waiting for the work. Says whether a flag has held it for too long to go on. Only the
    /// oldest hold is timed, so a flag that keeps counting is waited for.
    pub(super) fn is_stuck(&self, entered: &Entered) -> bool {
        self.flag_holds().find(|hold| hold.still_holds(entered)).is_some_and(|it| is_overdue(&it))
    }

    /// Call once `what` has given up waiting for the work, to say if a flag was the cause.
    pub(crate) fn check_not_stuck(&self, entered: &Entered, what: &str) -> Result<()> {
        if self.is_stuck(entered) { Err(held_by_flag(what)) } else { Ok(()) }
    }

    /// Call before `what` waits for the work.
    pub(crate) fn await_flag_holds(&self, entered: &Entered, what: &str) -> Result<()> {
        self.flag_holds().try_for_each(|hold| outlast(entered, &hold, what))
    }

    pub(super) fn flag_holds(&self) -> impl Iterator<Item = Arc<Fallible>> + use<> {
        self.dependencies().into_iter().filter(|work| work.is_flag_hold())
    }
}

impl Fallible {
    /// It asks the stream, since the flag may have been met in a way that its schedule cannot tell.
    pub(super) fn still_holds(&self, entered: &Entered) -> bool {
        !self.has_succeeded() && self.end().is_some_and(|wait| wait.is_pending(entered))
    }
}

fn is_overdue(hold: &Fallible) -> bool {
    hold.awaited_for() >= PATIENCE
}

fn outlast(entered: &Entered, hold: &Fallible, what: &str) -> Result<()> {
    let mut backoff = Backoff::default();
    while hold.still_holds(entered) {
        if is_overdue(hold) {
            return Err(held_by_flag(what));
        }
        backoff.pause();
    }
    Ok(())
}

/// It looks again if new ones have begun while it asked about the others.
fn live_hold(entered: &Entered, holds: impl Fn() -> Vec<Arc<Fallible>>) -> Option<Arc<Fallible>> {
    let mut ended = Vec::new();
    loop {
        let mut new = holds();
        new.retain(|hold| !ended.iter().any(|it| Arc::ptr_eq(it, hold)));
        new.first()?;
        if let Some(hold) = new.iter().find(|hold| hold.still_holds(entered)) {
            return Some(hold.clone());
        }
        ended.extend(new);
    }
}

/// Waits for a moment with no hold. The driver's wait for a device does not end while another thread
/// keeps queuing a new wait before it releases the last.
fn outlast_all(
    entered: &Entered,
    what: &str,
    holds: impl Fn() -> Vec<Arc<Fallible>>,
) -> Result<()> {
    let mut since = None;
    loop {
        if live_hold(entered, &holds).is_none() {
            return Ok(());
        }
        if since.is_some_and(|since: Instant| since.elapsed() >= PATIENCE) {
            return Err(held_by_flag(what));
        }
        holds().iter().try_for_each(|hold| outlast(entered, hold, what))?;
        since.get_or_insert_with(Instant::now);
    }
}

pub(super) fn held_by_flag(what: &str) -> Error {
    let problem = format!(
        "{what} has to wait for a stream that has been held by a flag for over {PATIENCE:?}; \
         store the flag's value first, or do this before `wait_until`"
    );
    Error::of(ErrorKind::InUse, problem)
}
