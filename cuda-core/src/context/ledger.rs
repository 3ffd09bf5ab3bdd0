//! Who holds address space.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use cuda_driver::Driver;

use super::caches::push_weak;
use crate::base::{AddressHolder, Mutex, Rank};

const DROPPED_POOL: &str = "a dropped pool that outlasts another thread's wait";
const DROPPED_POOL_PATIENCE: Duration = Duration::from_secs(1);

/// The pools and reservations of one device.
pub(crate) struct Ledger(Mutex<Lines>);

#[derive(Default)]
struct Lines {
    all: Vec<Weak<Line>>,
    permanent: Vec<LedgerEntry>,
}

impl Default for Ledger {
    fn default() -> Self {
        Self(Mutex::new(Rank::Ledger, Lines::default()))
    }
}

impl Lines {
    fn enter(&mut self, holder: &'static str, bytes: usize) -> LedgerEntry {
        let line = Arc::new(Line { holder, bytes: bytes.into() });
        push_weak(&mut self.all, Arc::downgrade(&line));
        LedgerEntry(line)
    }
}

/// One holder's line in the ledger, which goes when this is dropped.
#[derive(Debug)]
pub(crate) struct LedgerEntry(Arc<Line>);

#[derive(Debug)]
struct Line {
    holder: &'static str,
    bytes: AtomicUsize,
}

impl Ledger {
    pub(crate) fn enter(&self, holder: &'static str, bytes: usize) -> LedgerEntry {
        self.0.lock().enter(holder, bytes)
    }

    /// For address space that is never given back. A holder is entered only once.
    pub(crate) fn enter_forever(&self, holder: &'static str, bytes: usize) {
        let mut lines = self.0.lock();
        if lines.permanent.iter().all(|entry| entry.0.holder != holder) {
            let entry = lines.enter(holder, bytes);
            lines.permanent.push(entry);
        }
    }

    /// Moves a pool's line to a name that says why it is still there.
    pub(crate) fn note_dropped_pool(&self, entry: LedgerEntry) -> LedgerEntry {
        self.enter(DROPPED_POOL, entry.0.bytes.swap(0, Ordering::Relaxed))
    }

    /// After a drain, the waits that keep dropped pools are about to return. Gives them time to.
    pub(super) fn await_dropped_pools(&self, driver: &Driver) {
        let since = Instant::now();
        let any_is_left = || self.holders().iter().any(|holder| holder.name == DROPPED_POOL);
        while any_is_left() && since.elapsed() < DROPPED_POOL_PATIENCE {
            thread::sleep(Duration::from_millis(1));
            // A callback that was the last to keep a pool could not destroy it.
            driver.keeping_pools(|| ());
        }
    }

    /// Largest first.
    pub(crate) fn holders(&self) -> Vec<AddressHolder> {
        let mut holders: Vec<_> = (self.0.lock().all)
            .iter()
            .filter_map(Weak::upgrade)
            .map(|line| AddressHolder {
                name: line.holder,
                bytes: line.bytes.load(Ordering::Relaxed),
            })
            .filter(|holder| holder.bytes > 0)
            .collect();
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders
    }
}

impl LedgerEntry {
    pub(crate) fn bytes(&self) -> usize {
        self.0.bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn set(&self, bytes: usize) {
        self.0.bytes.store(bytes, Ordering::Relaxed);
    }
}
