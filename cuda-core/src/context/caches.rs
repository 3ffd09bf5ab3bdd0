//! The holders of a device's memory. Whatever finds the device full asks them all for what is idle.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use cuda_driver::GraphMemoryCounter;

use super::{DeviceState, Entered, Ticket};
use crate::base::{MIB, MemoryHolder, Mutex, Rank, Result, Usage, slow_path};

/// The driver takes memory in steps, and keeps some for itself.
const MARGIN: usize = 64 * MIB;

/// Something that keeps a device's memory for reuse. It is called with no lock held.
pub(crate) trait Cache: Send + Sync {
    fn holding(&self, entered: &Entered) -> MemoryHolder;

    /// Gives the device what is idle, without waiting, and says how many bytes that was.
    fn release_idle(&self, _: &Entered) -> Result<usize> {
        Ok(0)
    }

    /// The queued work that kept the last release from giving more.
    fn work_on_freed_memory(&self) -> Vec<Ticket> {
        Vec::new()
    }
}

/// What a user calls a holder.
pub(crate) type Label = Option<Arc<str>>;

/// A holder that keeps nothing idle.
#[derive(Debug)]
pub(crate) struct Account {
    holder: MemoryHolder,
    bytes: AtomicUsize,
}

impl Account {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn set(&self, bytes: usize) {
        self.bytes.store(bytes, Ordering::Relaxed);
    }
}

impl Cache for Account {
    fn holding(&self, _: &Entered) -> MemoryHolder {
        let usage = Usage { live: self.bytes(), ..Usage::default() };
        MemoryHolder { usage, ..self.holder.clone() }
    }
}

pub(super) struct Caches(Mutex<Vec<(Weak<dyn Cache>, Label)>>);

impl Default for Caches {
    fn default() -> Self {
        Self(Mutex::new(Rank::Ledger, Vec::new()))
    }
}

impl Caches {
    fn all(&self) -> Vec<(Arc<dyn Cache>, Label)> {
        let listed = self.0.lock();
        listed.iter().filter_map(|(cache, label)| Some((cache.upgrade()?, label.clone()))).collect()
    }

    /// Those that hold any memory, each with what it holds.
    fn holding(&self, entered: &Entered) -> impl Iterator<Item = (Arc<dyn Cache>, MemoryHolder)> {
        let ask = |(cache, label): (Arc<dyn Cache>, _)| {
            let holder = MemoryHolder { label, ..cache.holding(entered) };
            (holder.bytes() > 0).then_some((cache, holder))
        };
        self.all().into_iter().filter_map(ask)
    }
}

impl DeviceState {
    pub(crate) fn add_cache(&self, cache: &Arc<impl Cache + 'static>, label: Label) {
        let listed = (Arc::downgrade(cache) as _, label);
        push_pruned(&mut self.caches().0.lock(), listed, |(cache, _)| cache.strong_count() > 0);
    }

    /// Lists `holder` for as long as the result exists.
    pub(crate) fn open_account(&self, holder: MemoryHolder) -> Arc<Account> {
        let label = holder.label.clone();
        let bytes = holder.bytes().into();
        let account = Arc::new(Account { holder, bytes });
        self.add_cache(&account, label);
        account
    }

    /// Largest first. Hold no lock.
    pub(crate) fn memory_holders(&self, entered: &Entered) -> Vec<MemoryHolder> {
        let mut holders = Vec::from_iter(self.caches().holding(entered).map(|(_, holder)| holder));
        if let Ok(bytes @ 1..) = self.context(entered).graph_memory(GraphMemoryCounter::Reserved) {
            holders.push(MemoryHolder::of_bytes("the driver's graph memory", bytes as usize));
        }
        holders.sort_by_key(|holder| Reverse(holder.bytes()));
        holders
    }

    pub(super) fn work_on_freed_memory(&self) -> Vec<Ticket> {
        self.caches().all().iter().flat_map(|(cache, _)| cache.work_on_freed_memory()).collect()
    }

    /// If the device lacks `bytes`, frees idle memory until it has them, unless all of it would be
    /// too little. Zero is for an unknown amount. Says whether it freed any.
    pub(crate) fn reclaim(&self, entered: &Entered, bytes: usize) -> bool {
        let _span = slow_path!("reclaim", bytes = bytes);
        let free = || self.memory_info(entered).map(|it| it.free);
        let lacks = || free().is_ok_and(|free| bytes == 0 || free < bytes.saturating_add(MARGIN));
        let mut any_is_freed = self.shared().finish_drops(entered);
        let on_device =
            self.caches().holding(entered).filter(|(_, holder)| holder.takes_device_memory());
        let (caches, usages): (Vec<_>, Vec<_>) =
            on_device.map(|(cache, holder)| (cache, holder.usage)).unzip();
        let idle: usize = usages.iter().map(|usage| usage.cached + usage.awaiting_free).sum();
        let mut is_short = lacks() && free().is_ok_and(|free| free.saturating_add(idle) >= bytes);
        for cache in caches {
            // A cache that fails here is only one that has nothing to give.
            if is_short && cache.release_idle(entered).is_ok_and(|bytes| bytes > 0) {
                any_is_freed = true;
                is_short = lacks();
            }
        }
        any_is_freed
    }
}

pub(crate) fn push_weak<T: ?Sized>(list: &mut Vec<Weak<T>>, item: Weak<T>) {
    push_pruned(list, item, |item| item.strong_count() > 0);
}

/// Adds to a list, which forgets its dead whenever it is full.
fn push_pruned<T>(list: &mut Vec<T>, item: T, is_live: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_live);
        list.reserve(list.len());
    }
    list.push(item);
}
