//! One device's figures and caps.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use cuda_core::{Error, ErrorKind, Result, Uuid};
use ferrule_control::Folder;

use super::job_table::Share;
use crate::failure::io_error;
use crate::settings::Settings;

const NO_CAP: usize = usize::MAX;

/// A count of bytes, with its peak.
#[derive(Default)]
pub(crate) struct Gauge {
    now: AtomicUsize,
    peak: AtomicUsize,
}

/// Bytes that are in a gauge until this is dropped.
pub(crate) struct Counted(&'static Gauge, usize);

impl Gauge {
    pub(crate) fn now(&self) -> usize {
        self.now.load(Relaxed)
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub(crate) fn reset_peak(&self) {
        self.peak.store(self.now(), Relaxed);
    }

    pub(crate) fn count(&'static self, bytes: usize) -> Counted {
        self.peak.fetch_max(self.now.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Counted(self, bytes)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.now.fetch_sub(self.1, Relaxed);
    }
}

pub(crate) struct Account {
    own_cap: AtomicUsize,
    /// One for each job that has a cap.
    shares: Vec<Share>,
    /// What counts against the caps.
    pub(crate) reserved: Gauge,
    /// What a wake would add to that.
    pub(crate) asleep: Gauge,
    /// What the program holds outside the arenas, awake or not.
    pub(crate) direct: Gauge,
}

/// Room under the caps, until it is dropped.
pub(crate) struct Charge {
    account: &'static Account,
    bytes: usize,
}

impl Account {
    pub(crate) fn open(device: Uuid, settings: &Settings, folder: Option<&Folder>) -> Result<Self> {
        let mut shares = Vec::new();
        for job in &settings.jobs {
            if let Some((cap, folder)) = job.cap.zip(folder) {
                shares.push(Share::claim(folder, job.id, device, cap).map_err(io_error)?);
            }
        }
        let own_cap = AtomicUsize::new(settings.cap.unwrap_or(NO_CAP));
        let (reserved, asleep, direct) = Default::default();
        Ok(Self { own_cap, shares, reserved, asleep, direct })
    }

    pub(crate) fn lower_cap(&self, cap: usize) {
        self.own_cap.fetch_min(cap, Relaxed);
    }

    /// The lowest.
    pub(crate) fn cap(&self) -> Option<usize> {
        let lowest =
            self.shares.iter().map(Share::cap).fold(self.own_cap.load(Relaxed), usize::min);
        (lowest != NO_CAP).then_some(lowest)
    }

    /// What the caps would allow if no other process held anything.
    pub(crate) fn room_alone(&self) -> usize {
        self.cap().unwrap_or(NO_CAP).saturating_sub(self.reserved.now())
    }

    pub(crate) fn room(&self) -> usize {
        self.shares.iter().map(Share::room).fold(self.room_alone(), usize::min)
    }

    pub(crate) fn charge(&'static self, bytes: usize) -> Result<Charge> {
        let cap = self.cap().unwrap_or(isize::MAX as usize);
        let add = |now: usize| now.checked_add(bytes).filter(|&sum| sum <= cap || bytes == 0);
        self.reserved.now.fetch_update(SeqCst, SeqCst, add).map_err(|_| cap_reached())?;
        let charge = Charge { account: self, bytes };
        for share in &self.shares {
            share.add(bytes);
        }
        if self.shares.iter().all(Share::is_within_cap) { Ok(charge) } else { Err(cap_reached()) }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("its cap is reached")]
pub(super) struct CapReached;

pub(super) fn cap_reached() -> Error {
    Error::new(ErrorKind::OutOfMemory, CapReached)
}

impl Charge {
    /// Counts towards the peak, now that the driver has given the memory.
    pub(crate) fn spent(self) -> Self {
        self.account.reserved.peak.fetch_max(self.account.reserved.now(), Relaxed);
        self
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn resize(&mut self, bytes: usize) -> Result<()> {
        match bytes.checked_sub(self.bytes) {
            Some(0) => {}
            Some(more) => std::mem::forget(self.account.charge(more)?.spent()),
            None => drop(Self { account: self.account, bytes: self.bytes - bytes }),
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.reserved.now.fetch_sub(self.bytes, SeqCst);
        for share in &self.account.shares {
            share.subtract(self.bytes);
        }
    }
}
