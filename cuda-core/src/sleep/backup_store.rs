//! Pinned memory that backups reuse, and the frozen contents that it goes on holding.

use std::fmt;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::saved::Saved;
use crate::backing::{FrozenRun, PinnedSlabs};
use crate::base::{Mutex, OutOfMemoryCause, Rank, Result};
use crate::context::{DeviceState, Entered};

/// The contents of one frozen run.
pub(super) type Copies = Vec<Arc<Saved>>;

pub(crate) struct BackupStore {
    slabs: Arc<PinnedSlabs>,
    /// By the address of the `FrozenRun`, which the weak reference keeps from being reused.
    frozen: Mutex<FxHashMap<usize, (Weak<FrozenRun>, Copies)>>,
}

impl BackupStore {
    pub(crate) fn new(gpu: &DeviceState, cap: usize) -> Self {
        let slabs = PinnedSlabs::new(gpu, "a host backup", cap);
        Self { slabs, frozen: Mutex::new(Rank::Owner, FxHashMap::default()) }
    }

    pub(crate) fn gpu(&self) -> &DeviceState {
        self.slabs.gpu()
    }

    /// The slabs, without the copies of frozen buffers that are gone.
    pub(crate) fn slabs(&self) -> Result<&Arc<PinnedSlabs>> {
        self.frozen
            .lock_unless_forked(self.gpu().driver())?
            .retain(|_, (run, _)| run.strong_count() > 0);
        Ok(&self.slabs)
    }

    /// Runs `save`, which takes about `bytes` of the slabs. A host that has too little is not left full
    /// of idle slabs.
    pub(super) fn with_room_for<R>(
        &self,
        entered: &Entered,
        bytes: usize,
        save: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let slabs = self.slabs()?;
        let gpu = self.gpu();
        let before = slabs.known_usage();
        // Past the cap, the cap is the error to give.
        let grows = bytes > before.cached && bytes <= slabs.cap.saturating_sub(before.live);
        let claim = || gpu.claim_host_memory_for(entered, slabs.name, bytes - before.cached);
        let _claim = grows.then(claim).transpose()?;
        save().inspect_err(|error| {
            // Another process has taken the room meanwhile.
            if error.out_of_memory().is_some_and(|it| it.cause == OutOfMemoryCause::HostFull) {
                gpu.report(slabs.trim(entered).map(drop));
            }
        })
    }

    pub(super) fn copies_of(&self, frozen: &Weak<FrozenRun>) -> Option<Copies> {
        self.frozen.lock().get(&frozen.as_ptr().addr()).map(|(_, copies)| copies.clone())
    }

    pub(super) fn remember(&self, frozen: Weak<FrozenRun>, copies: Copies) {
        self.frozen.lock().insert(frozen.as_ptr().addr(), (frozen, copies));
    }
}

impl fmt::Debug for BackupStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackupStore").field("cap", &self.slabs.cap).finish_non_exhaustive()
    }
}
