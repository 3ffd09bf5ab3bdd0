//! Out-of-memory errors that explain themselves, and who hears of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cuda_driver::{Context, Location};

use super::{DeviceState, Entered};
use crate::base::{
    BudgetVerdict, Error, Evidence, Mutex, OtherProcesses, OutOfMemory, OutOfMemoryCause, Rank,
    Refuser, Result, Shortage, call_hook,
};
use crate::ext::record::SharedLog;

type Hook = Arc<dyn Fn(&OutOfMemory) + Send + Sync>;

/// A device's out-of-memory hook and its recorder.
pub(crate) struct Observers {
    is_recording: AtomicBool,
    set: Mutex<Listeners>,
}

#[derive(Clone, Default)]
struct Listeners {
    hook: Option<Hook>,
    recorder: Option<SharedLog>,
}

impl Default for Observers {
    fn default() -> Self {
        Self {
            is_recording: AtomicBool::new(false),
            set: Mutex::new(Rank::Ledger, Listeners::default()),
        }
    }
}

impl Observers {
    pub(crate) fn set_hook(&self, hook: Hook) {
        let previous = self.set.lock().hook.replace(hook);
        drop(previous);
    }

    #[inline]
    pub(crate) fn is_recording(&self) -> bool {
        self.is_recording.load(Ordering::Relaxed)
    }

    pub(crate) fn recorder(&self) -> Option<SharedLog> {
        self.set.lock().recorder.clone()
    }

    /// Returns `false` if there is a recorder already.
    pub(crate) fn start_recording(&self, recorder: &SharedLog) -> bool {
        let mut set = self.set.lock();
        set.recorder.get_or_insert_with(|| recorder.clone());
        !self.is_recording.swap(true, Ordering::Relaxed)
    }

    pub(crate) fn stop_recording(&self) {
        let mut set = self.set.lock();
        self.is_recording.store(false, Ordering::Relaxed);
        set.recorder = None;
    }
}

impl DeviceState {
    /// The error for a request that the resource's own cap rules out.
    #[cold]
    pub(crate) fn over_cap(&self, entered: &Entered, shortage: Shortage) -> Error {
        self.diagnose(entered, shortage, Refuser::Cap)
    }

    /// The error for a request that a budget rules out.
    #[cold]
    pub(crate) fn over_budget(
        &self,
        entered: &Entered,
        shortage: Shortage,
        verdict: BudgetVerdict,
    ) -> Error {
        self.announce(verdict.apply(self.examine(entered, shortage, Refuser::Budget)))
    }

    /// The error for a request that all of `location`'s memory could not meet.
    #[cold]
    pub(crate) fn too_large(
        &self,
        entered: &Entered,
        shortage: Shortage,
        location: Location,
    ) -> Error {
        let on_device = matches!(location, Location::Device(_));
        let refuser = if on_device { Refuser::Device } else { Refuser::Host };
        self.diagnose(entered, Shortage { addresses: 0, ..shortage }, refuser)
    }

    /// Adds the diagnosis to the driver's out-of-memory error. Other errors pass unchanged.
    #[cold]
    pub(crate) fn explain(
        &self,
        entered: &Entered,
        error: impl Into<Error>,
        shortage: Shortage,
    ) -> Error {
        self.explain_as(entered, error.into(), shortage, Refuser::Device)
    }

    /// Like [`DeviceState::explain`], for memory that the host backs.
    #[cold]
    pub(crate) fn explain_on_host(
        &self,
        entered: &Entered,
        error: impl Into<Error>,
        shortage: Shortage,
    ) -> Error {
        self.explain_as(entered, error.into(), shortage, Refuser::Host)
    }

    fn explain_as(
        &self,
        entered: &Entered,
        error: Error,
        shortage: Shortage,
        refuser: Refuser,
    ) -> Error {
        if error.is_unexplained_shortage() {
            return self.diagnose(entered, shortage, refuser);
        }
        error
    }

    /// Makes a call that reserves `addresses`. Pools whose teardown is pending hold theirs until
    /// the context is drained, so a shortage gets one drain and one more try.
    pub(crate) fn reserve_addresses<T>(
        &self,
        entered: &Entered,
        resource: &'static str,
        addresses: usize,
        call: impl Fn(&Context) -> cuda_driver::Result<T>,
    ) -> Result<T> {
        let call = || call(self.context(entered));
        let outcome = call().or_else(|first| {
            let short = first.kind() == cuda_driver::ErrorKind::OutOfMemory;
            let may_drain = short && self.await_flag_holds(entered, resource).is_ok();
            if !(may_drain && self.drain(entered).unwrap_or(false)) {
                return Err(first);
            }
            self.ledger().await_dropped_pools(self.driver());
            call()
        });
        outcome.map_err(|error| {
            self.explain(entered, error, Shortage::of_addresses(resource, addresses))
        })
    }

    fn diagnose(&self, entered: &Entered, shortage: Shortage, refuser: Refuser) -> Error {
        self.announce(self.examine(entered, shortage, refuser))
    }

    fn examine(&self, entered: &Entered, shortage: Shortage, refuser: Refuser) -> OutOfMemory {
        let evidence = Evidence {
            shortage,
            refuser,
            device: self.memory_info(entered).ok(),
            addresses_left: match refuser {
                Refuser::Cap | Refuser::Budget => None,
                Refuser::Device | Refuser::Host => {
                    self.addresses_short_of(entered, shortage.addresses)
                }
            },
        };
        let mut report = OutOfMemory::new(&evidence, self.ledger().holders());
        if refuser == Refuser::Host {
            report.host_available = self.driver().host_memory().map(|host| host.allowed);
        }
        if matches!(report.cause, OutOfMemoryCause::DeviceFull | OutOfMemoryCause::Undetermined) {
            report.processes = OtherProcesses::on(self.context(entered).device());
        }
        report.has_drops_behind_flag = self.shared().has_drops_behind_flag(entered);
        report.memory_holders = self.memory_holders(entered);
        report
    }

    /// Adds the recorder's holders, and calls the hook.
    fn announce(&self, mut report: OutOfMemory) -> Error {
        let Listeners { hook, recorder } = self.observers().set.lock().clone();
        report.holders = recorder.map(|recorder| recorder.largest_holders()).unwrap_or_default();
        if let Some(hook) = hook {
            call_hook(&hook, |hook| hook(&report));
        }
        report.into()
    }
}
