//! Releasing the contexts too, through the driver's checkpoint of what a sleep has left.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use cuda_core::driver::{CheckpointedProcess, Process};
use cuda_core::{Error, ErrorKind, GIB, MIB, Result, Version};

use super::smi;
use super::turns::{self, Need};
use crate::gate::{self, Class};
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::memory::Backing;
use crate::{lock, record};

const PATIENCE: Duration = Duration::from_secs(5);
/// A restore takes up to half as much again as it keeps, and this.
const RESTORE_SLACK: usize = 32 * MIB;

pub(super) struct Checkpoint {
    /// `None` once a restore has used it up.
    process: Option<CheckpointedProcess>,
    /// What the restore needs on each device.
    needs: Vec<(&'static Gpu, usize)>,
}

fn refusal(reason: &str) -> Error {
    Error::new(ErrorKind::NotSupported, format!("the context cannot be released: {reason}"))
}

/// Refuses what is known to fail, before anything has changed.
pub(super) fn check(hook: &Hook) -> Result<()> {
    hook.driver.require("releasing the context", Version::new(12, 8))?;
    /// The ordinals of the devices whose free memory has been read.
    static KNOWN: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    for gpu in hook.used_gpus().filter(|gpu| !lock(&KNOWN).contains(&gpu.ordinal())) {
        let unknown =
            || refusal("nvidia-smi does not tell the device's free memory, which a wake must know");
        smi::free_memory(gpu).ok_or_else(unknown)?;
        lock(&KNOWN).push(gpu.ordinal());
    }
    // The driver's checkpoint would hang.
    if hook.charges.has_array_without_memory() {
        return Err(refusal("the program has a sparse array, or one with deferred mapping"));
    }
    let mut is_shared = hook.ledger().has_shared_memory() || crate::calls::has_imported();
    for linear in hook.linears.live().values() {
        match linear.backing {
            Backing::Driver { is_managed: true, .. } => {
                return Err(refusal("the program has managed memory"));
            }
            Backing::Import(_) => is_shared = true,
            _ => {}
        }
    }
    if is_shared { Err(refusal("the program shares memory with another")) } else { Ok(()) }
}

impl Checkpoint {
    /// On success the gate holds back every call, and on failure it is the caller's to set.
    pub(super) fn take(hook: &'static Hook) -> Result<Self> {
        check(hook)?;
        if !gate::close(Class::Query, Instant::now() + PATIENCE) {
            return Err(refusal("one of the program's calls does not return"));
        }
        for gpu in hook.used_gpus() {
            // The program may exit before it has a context again.
            if let Some(history) = record::history(gpu)? {
                record::keep(gpu, history);
            }
        }
        // The less that the driver has to take apart, the sooner it is done.
        hook.ledger().unpin_backup();
        // What the process holds there, or else what is free.
        let survey = |gpu: &Gpu| gpu.own_memory().ok_or_else(|| smi::free_memory(gpu));
        let before = Vec::from_iter(hook.used_gpus().map(|gpu| (gpu, survey(gpu))));
        let Process::Running(running) = hook.driver.process(std::process::id())? else {
            return Err(refusal("another program has locked this one"));
        };
        let process = running.lock(PATIENCE)?.checkpoint().map_err(|rejected| rejected.error)?;
        let need = |(gpu, own): (&'static Gpu, Result<usize, Option<usize>>)| {
            let counted = gpu.account.reserved.now();
            let held = own.unwrap_or_else(|free| {
                // The change in free memory may be partly another program's doing.
                let gained = smi::free_memory(gpu).unwrap_or(0).saturating_sub(free.unwrap_or(0));
                gained.clamp(counted + GIB, counted + 4 * GIB)
            });
            (gpu, held + held.saturating_sub(counted) / 2 + RESTORE_SLACK)
        };
        Ok(Self { process: Some(process), needs: before.into_iter().map(need).collect() })
    }

    /// Restores the contexts, if there is room for them and, `with_memory`, for all that is asleep.
    /// The driver gives no second chance, so nothing is tried without that.
    pub(super) fn restore(&mut self, hook: &'static Hook, with_memory: bool) -> Result<()> {
        let needs = |with_memory: bool| {
            Vec::from_iter(self.needs.iter().map(|&(gpu, bytes)| {
                let asleep = if with_memory { gpu.account.asleep.now() } else { 0 };
                Need { gpu, on_device: bytes + asleep, under_cap: asleep }
            }))
        };
        let (least, all) = (needs(false), needs(with_memory));
        turns::make_room(hook, &all, |room| {
            let mut is_there = room.was_there();
            let mut may_come = room.is_enough;
            while !is_there && may_come {
                may_come = room.is_coming();
                is_there = turns::is_there_room(hook, &least);
            }
            if !(room.is_ours && is_there) {
                return Err(super::no_room(&all));
            }
            let lost = |cause: &dyn std::fmt::Display| {
                Error::new(
                    ErrorKind::ContextLost,
                    format!("the context cannot be restored: {cause}"),
                )
            };
            let process = self.process.take().ok_or_else(|| lost(&"an earlier restore failed"))?;
            let restored = process.restore().map_err(|rejected| {
                self.process = Some(rejected.value);
                lost(&rejected.error)
            });
            Ok(restored?.unlock().map(drop)?)
        })
    }
}
