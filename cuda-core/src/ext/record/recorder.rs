//! Starting and stopping.

use std::fmt;
use std::sync::Arc;

use super::log::Log;
use super::tag::TagsWanted;
use super::{History, SharedLog};
use crate::base::{Error, ErrorKind, Mutex, Rank, Result};
use crate::context::Drops;
use crate::runtime::Device;

const DEFAULT_MAX_ENTRIES: usize = 100_000;

/// Records the buffers that any resource allocates on a device, from any thread, until dropped.
///
/// While it runs, an out-of-memory error lists the largest holders, and each allocation and free
/// takes a lock. Other devices are not slowed. The
/// [module's page](super) has an example.
#[must_use = "recording stops when the recorder is dropped"]
pub struct Recorder {
    device: Device,
    log: Arc<Mutex<Log>>,
    _tags: TagsWanted,
}

/// The options for a [`Recorder`].
#[derive(Debug, Clone)]
#[must_use]
pub struct RecorderBuilder {
    device: Device,
    max_entries: usize,
}

static_assertions::assert_impl_all!(Recorder: Send, Sync);

impl Recorder {
    /// Begins the options for a recorder on `device`.
    pub fn builder(device: &Device) -> RecorderBuilder {
        RecorderBuilder { device: device.clone(), max_entries: DEFAULT_MAX_ENTRIES }
    }

    /// A copy of what has been recorded so far.
    ///
    /// # Errors
    /// [`ErrorKind::Forked`] in a forked child.
    pub fn history(&self) -> Result<History> {
        let gpu = self.device.gpu();
        let entered = gpu.enter()?;
        gpu.shared().settle(Drops::All);
        let holders = gpu.memory_holders(&entered);
        Ok(self.log.lock().history(self.device.id(), holders))
    }
}

impl RecorderBuilder {
    /// Keeps only the newest `entries` steps: 100,000 by default. Live buffers are known however
    /// old they are, so 0 is enough to list the holders.
    pub fn max_entries(mut self, entries: usize) -> Self {
        self.max_entries = entries;
        self
    }

    /// Starts recording. Buffers that exist already stay unknown to the recorder.
    ///
    /// # Errors
    /// [`ErrorKind::InUse`] if the device has a recorder.
    pub fn start(self) -> Result<Recorder> {
        let Self { device, max_entries } = self;
        device.driver().check_process()?;
        let log = Arc::new(Mutex::new(Rank::Recorder, Log::new(max_entries)));
        if !device.gpu().observers().start_recording(&SharedLog(log.clone())) {
            return Err(Error::of(ErrorKind::InUse, "the device already has a recorder"));
        }
        Ok(Recorder { device, log, _tags: TagsWanted::new() })
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if !self.device.driver().is_forked() {
            self.device.gpu().observers().stop_recording();
        }
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recorder({:?})", self.device)
    }
}
