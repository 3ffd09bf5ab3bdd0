//! Who holds address space, and who wants to hear of a shortage.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use cuda_driver::Driver;

use super::OutOfMemory;
use crate::sort::{falling, sorted_by};
use crate::sync::lock;

const DROPPED_POOL: &str = "a dropped pool that outlasts another thread's wait";
const DROPPED_POOL_PATIENCE: Duration = Duration::from_secs(1);

type Hook = Arc<dyn Fn(&OutOfMemory) + Send + Sync>;

/// The pools and reservations of one device.
#[derive(Default)]
pub(crate) struct Ledger {
    lines: Mutex<Vec<Weak<Line>>>,
    permanent: Mutex<Vec<LedgerEntry>>,
    hook: Mutex<Option<Hook>>,
}

/// A pool or a reservation, and the address space that it holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct AddressHolder {
    /// What it is, such as "an uncapped pool". The wording may change.
    pub name: &'static str,
    /// How much it holds. The driver does not say what a pool reserves, so that is an estimate.
    pub bytes: usize,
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
        let line = Arc::new(Line { holder, bytes: bytes.into() });
        let mut lines = lock(&self.lines);
        if lines.len() == lines.capacity() {
            lines.retain(|line| line.strong_count() > 0);
        }
        lines.push(Arc::downgrade(&line));
        LedgerEntry(line)
    }

    /// For address space that is never given back. A holder is entered only once.
    pub(crate) fn enter_for_good(&self, holder: &'static str, bytes: usize) {
        let mut permanent = lock(&self.permanent);
        if permanent.iter().all(|entry| entry.0.holder != holder) {
            permanent.push(self.enter(holder, bytes));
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
        let holders = lock(&self.lines)
            .iter()
            .filter_map(Weak::upgrade)
            .map(|line| AddressHolder {
                name: line.holder,
                bytes: line.bytes.load(Ordering::Relaxed),
            })
            .filter(|holder| holder.bytes > 0)
            .collect();
        sorted_by(holders, |holder| falling(holder.bytes))
    }

    pub(super) fn set_hook(&self, hook: Hook) {
        let previous = lock(&self.hook).replace(hook);
        drop(previous);
    }

    pub(super) fn call_hook(&self, report: &OutOfMemory) {
        let hook = lock(&self.hook).clone();
        hook.inspect(|hook| hook(report));
    }
}

impl fmt::Debug for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ledger").finish_non_exhaustive()
    }
}

impl LedgerEntry {
    pub(crate) fn set(&self, bytes: usize) {
        self.0.bytes.store(bytes, Ordering::Relaxed);
    }
}
