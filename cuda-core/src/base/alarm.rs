//! Waking a task at a given time, on any executor. One thread serves the process while any alarm is set.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use super::{Error, Result};

/// How long the thread stays for another alarm.
const LINGER: Duration = Duration::from_millis(100);

struct Alarms {
    by_time: BTreeMap<Instant, Vec<Waker>>,
    has_thread: bool,
}

static ALARMS: Mutex<Alarms> = Mutex::new(Alarms { by_time: BTreeMap::new(), has_thread: false });
static CHANGED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, Alarms> {
    ALARMS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An alarm cannot be cancelled, so that no drop takes the lock, as one in a forked child might.
pub(crate) fn wake_at(time: Instant, waker: Waker) -> Result<()> {
    let mut alarms = lock();
    if !alarms.has_thread {
        let started = thread::Builder::new().name("ferrule-alarm".into()).spawn(serve);
        started.map_err(|error| Error::from(error).about("starting a thread to time a wait"))?;
        alarms.has_thread = true;
    }
    alarms.by_time.entry(time).or_default().push(waker);
    CHANGED.notify_one();
    Ok(())
}

fn serve() {
    let mut alarms = lock();
    loop {
        let now = Instant::now();
        if let Some(due) = alarms.by_time.first_entry().filter(|first| *first.key() <= now) {
            let wakers = due.remove();
            drop(alarms);
            for waker in wakers {
                _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
            }
            alarms = lock();
            continue;
        }
        let nap = alarms.by_time.keys().next().map(|&next| next - now);
        let woken = CHANGED.wait_timeout(alarms, nap.unwrap_or(LINGER));
        alarms = woken.unwrap_or_else(PoisonError::into_inner).0;
        if alarms.by_time.is_empty() {
            alarms.has_thread = false;
            return;
        }
    }
}
