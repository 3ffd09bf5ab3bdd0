//! Reaching a moment at which nothing uses the program's memory.

use std::fs;
use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use cuda_core::{Error, ErrorKind, Result, Version};
use ferrule_control::Failure;

use crate::failure::io_error;
use crate::gate::{self, Class};
use crate::hook::Hook;
use crate::{attach, lock, process};

/// Refuses a sleep that no waiting would make safe.
pub(super) fn check(hook: &Hook) -> Result<()> {
    attach::check_again()?;
    if hook.contexts.is_this_thread_capturing() {
        return Err(Error::new(ErrorKind::Capture, "this thread is capturing a graph"));
    }
    if may_have_unseen_rdma() {
        let message = "a network card may be using the program's memory through nvidia-peermem, \
                       which the hook cannot see; unload that module, so that dma-buf is used";
        return Err(Error::new(ErrorKind::NotSupported, message));
    }
    Ok(())
}

fn may_have_unseen_rdma() -> bool {
    let is_verbs = |file: fs::DirEntry| {
        fs::read_link(file.path()).is_ok_and(|target| target.starts_with("/dev/infiniband"))
    };
    Path::new("/sys/module/nvidia_peermem").exists()
        && fs::read_dir("/proc/self/fd").is_ok_and(|files| files.flatten().any(is_verbs))
}

/// Closes the gate, and waits for the calls in progress and for the GPU. The caller sets the gate again.
pub(super) fn reach(hook: &'static Hook, deadline: Instant) -> Result<(), Failure<Error>> {
    /// An earlier attempt's wait, which has outlasted it.
    static UNFINISHED: Mutex<Option<Receiver<Result<()>>>> = Mutex::new(None);
    let left = || deadline.saturating_duration_since(Instant::now());
    let captures_ended = hook.begin_wait_by(deadline).ok_or(Failure::Busy)?;
    gate::hold_back(Class::Upkeep);
    // A call in progress may be waiting for it.
    drop(captures_ended);
    if !gate::close(Class::Upkeep, deadline) {
        return Err(Failure::Busy);
    }
    let mut unfinished = lock(&UNFINISHED);
    if let Some(earlier) = &*unfinished
        && matches!(earlier.recv_timeout(left()), Err(mpsc::RecvTimeoutError::Timeout))
    {
        return Err(Failure::Busy);
    }
    let wait = hook.begin_wait().ok_or(Failure::Busy)?;
    // A wait that outlasts this attempt holds captures back, and the work may be waiting for one.
    if hook.driver.require("polling a context", Version::new(12, 5)).is_ok()
        && !wait.poll_until(deadline)?
    {
        return Err(Failure::Busy);
    }
    // The driver's wait has no time limit, so another thread makes it.
    let (sender, receiver) = mpsc::channel();
    let report = move || {
        let waited = wait.for_all_work();
        drop(wait);
        _ = sender.send(waited);
    };
    process::spawn(report).map_err(io_error)?;
    Ok(unfinished.insert(receiver).recv_timeout(left()).map_err(|_| Failure::Busy)??)
}
