//! Keeps checkpoints away from a process that has arrays with deferred mapping. With one that is
//! mapped, driver 580 crashes the process in the restore; with one that is not, the checkpoint hangs.
//!
//! The mark is a named descriptor, since the checkpoint may be taken by another process.

use std::ffi::{CStr, OsStr};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{fs, io};

use crate::{Error, Result};

const NAME: &CStr = c"ferrule-no-checkpoint";

/// While one exists, [`check`] refuses this process.
#[derive(Debug)]
pub(crate) struct NoCheckpoint {
    _mark: Arc<OwnedFd>,
}

impl NoCheckpoint {
    pub(crate) fn new() -> Result<Self> {
        static MARK: Mutex<Weak<OwnedFd>> = Mutex::new(Weak::new());
        let mut shared = MARK.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(mark) = shared.upgrade() {
            return Ok(Self { _mark: mark });
        }
        // SAFETY: the name ends in a NUL.
        let raw = unsafe { libc::memfd_create(NAME.as_ptr(), libc::MFD_CLOEXEC) };
        if raw < 0 {
            let error = io::Error::last_os_error();
            return Err(Error::invalid(format!("such an array needs a descriptor: {error}")));
        }
        // SAFETY: it is open, and new.
        let mark = Arc::new(unsafe { OwnedFd::from_raw_fd(raw) });
        *shared = Arc::downgrade(&mark);
        Ok(Self { _mark: mark })
    }
}

/// The process is locked, so it makes no array meanwhile.
pub(crate) fn check(process: i32) -> Result<()> {
    let link = [b"/memfd:", NAME.to_bytes(), b" (deleted)"].concat();
    let entries = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    let mut targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
    if targets.any(|target| target.as_os_str() == OsStr::from_bytes(&link)) {
        return Err(Error::invalid(
            "the driver cannot checkpoint a process that has an array with deferred mapping; drop \
             those arrays first, or build them without `remappable`",
        ));
    }
    Ok(())
}
