//! The state of an open device, apart from its default resource.
//!
//! Resources hold a `DeviceState` rather than a `Device`, since the device owns one of them.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use cuda_driver::{Context, Driver, ErrorKind, Location, Version};

use super::caches::{Caches, push_weak};
use super::diagnosis::Observers;
use super::ledger::Ledger;
use super::leftovers::Leftovers;
use super::splits::Splits;
use super::{DeferredDrop, DriverState, Entered, HostLink, Teardown, Timeline};
use crate::base::{FairRwLock, Mutex, Rank, Result, report_drop_error};

/// The first driver that can mark a whole context's work with an event.
const MARKS_CONTEXTS: Version = Version::new(12, 5);

#[derive(Clone)]
pub(crate) struct DeviceState(Arc<DeviceStateInner>);

struct DeviceStateInner {
    driver: Driver,
    shared: Arc<DriverState>,
    timelines: Mutex<Vec<Weak<Timeline>>>,
    host_link: HostLink,
    ledger: Ledger,
    caches: Caches,
    observers: Observers,
    /// Shared by operations on other devices' memory, from their check until they are queued.
    /// Taking a grant away is exclusive.
    grants: FairRwLock,
    splits: Splits,
    handles: DeferredDrop<DeviceHandles>,
}

/// In the order in which they end.
struct DeviceHandles {
    leftovers: Leftovers,
    context: LastUse,
}

impl Teardown for DeviceHandles {}

struct LastUse(Context);

impl Drop for LastUse {
    fn drop(&mut self) {
        // Destroys the dropped pools that only callbacks kept. They would keep the context.
        self.0.driver().keeping_pools(|| ());
    }
}

/// Finds a device's state again, for as long as a resource holds it.
#[derive(Debug)]
pub(crate) struct WeakDeviceState(Weak<DeviceStateInner>);

impl WeakDeviceState {
    pub(crate) fn upgrade(&self) -> Option<DeviceState> {
        self.0.upgrade().map(DeviceState)
    }
}

impl DeviceState {
    pub(crate) fn new(context: Context, host_link: HostLink, shared: &Arc<DriverState>) -> Self {
        let driver = context.driver().clone();
        let handles =
            DeviceHandles { leftovers: Leftovers::new(shared), context: LastUse(context) };
        Self(Arc::new(DeviceStateInner {
            driver,
            shared: shared.clone(),
            timelines: Mutex::new(Rank::Streams, Vec::new()),
            host_link,
            ledger: Ledger::default(),
            caches: Caches::default(),
            observers: Observers::default(),
            grants: FairRwLock::default(),
            splits: Splits::new(),
            handles: DeferredDrop::new(shared, handles),
        }))
    }

    pub(crate) fn downgrade(&self) -> WeakDeviceState {
        WeakDeviceState(Arc::downgrade(&self.0))
    }

    /// Wraps a value that holds the driver's handles, so that it may be dropped anywhere.
    pub(crate) fn deferred_drop<T: Teardown>(&self, value: T) -> DeferredDrop<T> {
        DeferredDrop::new(self.shared(), value)
    }

    /// For [`DeviceState::context`], and for users of the layers below.
    #[inline]
    pub(crate) fn raw_context(&self) -> &Context {
        &self.0.handles.context.0
    }

    /// The driver's device, which has the attributes.
    #[inline]
    pub(crate) fn device(&self) -> &cuda_driver::Device {
        self.raw_context().device()
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        &self.0.driver
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<DriverState> {
        &self.0.shared
    }

    pub(crate) fn location(&self) -> Location {
        Location::Device(self.device().id())
    }

    #[inline]
    pub(crate) fn host_link(&self) -> HostLink {
        self.0.host_link
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }

    #[inline]
    pub(crate) fn observers(&self) -> &Observers {
        &self.0.observers
    }

    pub(super) fn caches(&self) -> &Caches {
        &self.0.caches
    }

    pub(super) fn grants(&self) -> &FairRwLock {
        &self.0.grants
    }

    pub(super) fn splits(&self) -> &Splits {
        &self.0.splits
    }

    pub(super) fn leftovers(&self) -> &Leftovers {
        &self.0.handles.leftovers
    }

    /// From now on, streams are destroyed only once they have finished.
    pub(crate) fn note_pool(&self) {
        self.shared().has_pools.store(true, Relaxed);
    }

    /// Sends on the error of a `Drop`, if it had one.
    #[inline]
    pub(crate) fn report(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            report_drop_error(self.driver(), error);
        }
    }

    pub(super) fn register(&self, timeline: &Arc<Timeline>) {
        push_weak(&mut self.0.timelines.lock(), Arc::downgrade(timeline));
    }

    /// Waits for all work in the context, and returns `true`. While a capture is open, which the
    /// wait would ruin, returns `false` at once.
    pub(crate) fn synchronize(&self, entered: &Entered) -> Result<bool> {
        let context = self.context(entered);
        let timelines = self.timelines();
        let epochs = Vec::from_iter(timelines.iter().map(|timeline| timeline.end_epoch()));
        if any_is_captured_by_owner(&timelines)? {
            return Ok(false);
        }
        let mark = (self.driver().version() >= MARKS_CONTEXTS).then(|| context.mark());
        if let Some(Ok(mark)) = mark {
            self.call(entered, |_| mark.synchronize())?;
        } else if context.without_captures(|| ()).is_none() {
            return Ok(false);
        } else {
            // New captures are held up only for the work that we cannot see, or that comes later.
            for timeline in &timelines {
                _ = timeline.ticket().wait(entered);
            }
            if !self.drain_context(entered, &timelines)? {
                return Ok(false);
            }
        }
        for (timeline, epoch) in timelines.into_iter().zip(epochs) {
            timeline.reach(epoch);
        }
        self.shared().run_deferred();
        self.leftovers().sweep(entered);
        Ok(true)
    }

    /// For the user's wait for the device: fails if queued work has, and nobody has been told.
    pub(crate) fn report_failures(&self) -> Result<()> {
        let mut outcome = Ok(());
        for timeline in self.timelines() {
            outcome = outcome.and(timeline.report_failure_to_device());
        }
        outcome
    }

    pub(crate) fn timelines(&self) -> Vec<Arc<Timeline>> {
        self.0.timelines.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Like [`DeviceState::synchronize`], and makes the driver process the frees of every pool.
    pub(crate) fn drain(&self, entered: &Entered) -> Result<bool> {
        Ok(self.synchronize(entered)?
            && (self.driver().version() < MARKS_CONTEXTS || self.drain_context(entered, &[])?))
    }

    fn drain_context(&self, entered: &Entered, timelines: &[Arc<Timeline>]) -> Result<bool> {
        if any_is_captured_by_owner(timelines)? {
            return Ok(false);
        }
        match self.context(entered).synchronize() {
            Err(error) if error.kind() == ErrorKind::Capture => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }
}

/// The context knows only of our own captures.
fn any_is_captured_by_owner(timelines: &[Arc<Timeline>]) -> Result<bool> {
    timelines.iter().try_fold(false, |any, timeline| Ok(any || timeline.is_captured_by_owner()?))
}

impl PartialEq for DeviceState {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for DeviceState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({})", self.device().id().ordinal())
    }
}
