//! Letting streams go when nothing is left that could give them the value that they wait for.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::FlagState;
use super::schedule::{Release, Schedule};
use crate::base::Result;
use crate::context::{Entered, Teardown, Ticket, first_pending};

impl FlagState {
    /// Makes a change that may leave a wait with no way to end, and releases the flag if it has.
    pub(super) fn change_and_release(self: &Arc<Self>, change: impl FnOnce(&mut Schedule)) {
        let gpu = self.word.gpu();
        let Ok(mut schedule) = self.schedule.lock_unless_forked(gpu.driver()) else { return };
        change(&mut schedule);
        // Some of the operations may have run already. A callback cannot ask, and does without.
        let tickets = schedule.tickets_to_ask();
        drop(schedule);
        if tickets.is_empty() {
            return;
        }
        if let Ok(entered) = gpu.enter() {
            let mut busy = Vec::new();
            for ticket in &tickets {
                if !busy.contains(&ticket.stream()) && !ticket.poll(&entered).unwrap_or(false) {
                    busy.push(ticket.stream());
                }
            }
        }
        let mut schedule = self.schedule.lock();
        if schedule.is_stuck(self.word.load())
            && let Some(release) = schedule.give_up()
        {
            self.word.store(release.value);
            drop(schedule);
            if !release.endangered.is_empty() {
                gpu.report(Keeper::start(self, release).map(|it| gpu.shared().postpone(it)));
            }
        }
    }
}

/// Stores a flag's value again and again, until its waits have ended, since a signal that is queued
/// between two of them overwrites it. Nothing can be put into the middle of a stream or a graph to do
/// that, so it takes a thread.
struct Keeper {
    waits: Vec<Ticket>,
    /// Taken by the drop. The thread ends when the sender does.
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Keeper {
    const PERIOD: Duration = Duration::from_millis(1);

    fn start(flag: &Arc<FlagState>, release: Release) -> Result<Self> {
        let flag = flag.clone();
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("ferrule-flag".into()).spawn(move || {
            while stopped.recv_timeout(Self::PERIOD) == Err(RecvTimeoutError::Timeout) {
                flag.word.store(release.value);
            }
        })?;
        Ok(Self { waits: release.endangered, thread: Some((stop, thread)) })
    }
}

impl Teardown for Keeper {
    const DISTURBS_CAPTURES: bool = false;

    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        first_pending(entered, self.waits.iter().cloned())
    }

    fn frees_memory(&self) -> bool {
        false
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}
