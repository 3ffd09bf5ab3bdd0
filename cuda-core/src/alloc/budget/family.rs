//! What a budget shares with all that are made from it, and their lines in the memory report.

use std::sync::{Arc, Once, OnceLock, Weak};

use super::waiters::Waiters;
use super::{BudgetAccount, Holding};
use crate::base::{MemoryHolder, MemoryKind, Mutex, Rank};
use crate::context::{
    Cache, DeviceState, DriverLink, DriverState, DropWatcher, Entered, WeakDeviceState, push_weak,
};

pub(super) struct Family {
    pub(super) driver: DriverLink,
    /// The device of its first allocation, whose report lists its labels. Set under `unlisted`.
    device: OnceLock<(WeakDeviceState, MemoryKind)>,
    /// The labels from before that.
    unlisted: Mutex<Vec<Weak<Listing>>>,
    pub(super) waiters: Waiters,
    holdings: Mutex<Vec<Weak<Holding>>>,
    watches_drops: Once,
}

/// A labelled budget's line in the memory report.
pub(super) struct Listing {
    pub(super) label: Arc<str>,
    account: Weak<BudgetAccount>,
}

impl Family {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            driver: DriverLink::default(),
            device: OnceLock::new(),
            unlisted: Mutex::new(Rank::BudgetLabel, Vec::new()),
            waiters: Waiters::default(),
            holdings: Mutex::new(Rank::BudgetLabel, Vec::new()),
            watches_drops: Once::new(),
        })
    }

    #[inline]
    pub(super) fn attach(&self, gpu: &DeviceState, kind: impl FnOnce() -> MemoryKind) {
        if self.device.get().is_none() {
            self.attach_first(gpu, kind());
        }
    }

    #[cold]
    fn attach_first(&self, gpu: &DeviceState, kind: MemoryKind) {
        self.driver.set(gpu.shared());
        let mut unlisted = self.unlisted.lock();
        self.device.get_or_init(|| (gpu.downgrade(), kind));
        for listing in unlisted.drain(..).filter_map(|listing| listing.upgrade()) {
            gpu.add_cache(&listing, Some(listing.label.clone()));
        }
    }

    pub(super) fn gpu(&self) -> Option<DeviceState> {
        self.device.get()?.0.upgrade()
    }

    pub(super) fn add_holding(&self, holding: &Arc<Holding>) {
        push_weak(&mut self.holdings.lock(), Arc::downgrade(holding));
    }

    pub(super) fn holdings(&self) -> Vec<Arc<Holding>> {
        self.holdings.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// It is listed for as long as the result exists.
    pub(super) fn list(&self, account: &Arc<BudgetAccount>, label: Arc<str>) -> Arc<Listing> {
        let listing = Arc::new(Listing { label, account: Arc::downgrade(account) });
        let mut unlisted = self.unlisted.lock();
        let Some((gpu, _)) = self.device.get() else {
            push_weak(&mut unlisted, Arc::downgrade(&listing));
            return listing;
        };
        drop(unlisted);
        if let Some(gpu) = gpu.upgrade() {
            gpu.add_cache(&listing, Some(listing.label.clone()));
        }
        listing
    }

    /// A buffer that is dropped in a callback is freed by some later call. If every task is waiting,
    /// one of them must be woken to make that call.
    pub(super) fn watch_drops(self: &Arc<Self>, driver: &DriverState) {
        self.watches_drops.call_once(|| driver.watch_drops(Arc::downgrade(self) as _));
    }
}

impl DropWatcher for Family {
    fn on_deferred_drop(&self) {
        self.waiters.wake_everywhere();
    }
}

impl Cache for Listing {
    fn holding(&self, _: &Entered) -> MemoryHolder {
        let account = self.account.upgrade();
        let usage = account.as_ref().map(|account| account.figures().usage()).unwrap_or_default();
        let kind = account.and_then(|account| Some(account.family().device.get()?.1));
        MemoryHolder {
            kind: kind.unwrap_or(MemoryKind::Device),
            is_nested: true,
            ..MemoryHolder::new("a budget", usage)
        }
    }
}
