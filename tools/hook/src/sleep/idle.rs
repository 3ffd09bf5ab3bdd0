//! Sleeping when there is no work.

use std::thread;
use std::time::Duration;

use cuda_core::{Error, ErrorKind, Result};
use ferrule_control::{Failure, SleepOptions, State};

use super::Cause;
use crate::failure::{contain, tell};
use crate::hook::Hook;
use crate::{gate, process};

/// A program that has had no work for this long gives way to one that needs its memory.
const GRACE: Duration = Duration::from_millis(20);
/// A program whose GPU is still busy after this was not idle.
const PATIENCE: Duration = Duration::from_millis(100);

pub(crate) fn watch_idleness(hook: &'static Hook) {
    let Some(job) = hook.settings.idle_job() else { return };
    let after = job.sleep_after.unwrap_or_default();
    let has_more_to_give = move || match super::state() {
        State::Awake => hook.used_gpus().next().is_some(),
        // A query has brought the context back.
        State::Asleep => job.releases_context && !super::is_context_released(),
        State::Held => false,
    };
    let watch = move || {
        let mut last_error = String::new();
        loop {
            thread::sleep(after.saturating_sub(gate::idle_time()).max(GRACE));
            if !has_more_to_give() {
                thread::sleep(after);
            } else if gate::idle_time() >= after {
                match contain(|| sleep_if_idle_for(hook, after)) {
                    Ok(true) => continue,
                    Err(error) if error.to_string() != last_error => {
                        last_error = error.to_string();
                        tell(format_args!("cannot sleep: {last_error}"));
                    }
                    _ => {}
                }
                gate::note_work();
            }
        }
    };
    if let Err(error) = process::spawn(watch) {
        tell(format_args!("cannot watch for idleness: {error}"));
    }
}

/// Sleeps for another program's sake, unless this one is busy. Says whether it did.
pub(crate) fn give_way(hook: &'static Hook) -> Result<bool> {
    if hook.settings.idle_job().is_none() {
        return Err(Error::new(ErrorKind::InvalidArgument, "the program has no --sleep-after"));
    }
    // The clock of the last work is coarse.
    thread::sleep(GRACE.saturating_sub(gate::idle_time()));
    sleep_if_idle_for(hook, GRACE / 2)
}

fn sleep_if_idle_for(hook: &'static Hook, time: Duration) -> Result<bool> {
    // A thread that waits for the GPU is not idle either.
    if gate::idle_time() < time || gate::is_in_use() {
        return Ok(false);
    }
    let releases_context = hook.settings.idle_job().is_some_and(|job| job.releases_context);
    let options = SleepOptions { releases_context, ..SleepOptions::default() };
    match super::attempt(hook, &options, Cause::Idleness, PATIENCE, || gate::idle_time() >= time) {
        Ok(()) => Ok(true),
        Err(Failure::Busy) => Ok(false),
        Err(Failure::Error(error)) => Err(error),
    }
}
