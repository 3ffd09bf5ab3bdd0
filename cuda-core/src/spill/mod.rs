//! Buffers that move between the device, pinned memory and a file.
//!
//! The [`table`] says where each one is. The thread that needs room [evicts](evict), and the thread
//! that needs a buffer [loads](load) it: each queues the copies on the store's streams, and waits for
//! none of them. The [`workers`] serve the [`file`](mod@file), and pin memory ahead.

mod builder;
mod entry;
mod evict;
mod file;
mod guard;
mod load;
mod moving;
mod spillable;
mod table;
mod tiers;
mod workers;

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::Context;

pub use builder::SpillStoreBuilder;
use entry::List;
pub(crate) use entry::{EntryId, Scope};
pub(crate) use evict::{Evictor, Urgency};
use file::SpillFile;
pub use guard::{Resident, ResidentMut};
pub use spillable::{Spillable, Tier};
use table::Table;
use workers::Workers;

use crate::alloc::{AccountId, Budget, BudgetAccount, PinnedCache};
use crate::base::Result;
use crate::context::{DeferredDrop, TimeSlice};
use crate::runtime::{Device, Stream};

/// Where a device's [`Spillable`] buffers go when their memory is needed: to pinned memory, and from
/// there to a folder. Clones share one store. It has a thread, or four with a folder, which end with it.
///
/// ```
/// use cuda_core::{MIB, MemoryResource, SpillStore, Tier};
///
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let store = SpillStore::builder(&device).pinned(64 * MIB).build()?;
/// let query = store.budget(device.clone(), 4 * MIB);
/// let part = query.spillable(stream.upload_in(&query, &vec![7u8; 3 * MIB])?, 0)?;
///
/// drop(query.alloc::<u8>(&stream, 3 * MIB)?);
/// assert_eq!(part.tier(), Tier::Pinned);
///
/// let rows = cuda_test_utils::block_on(part.get(&query, &stream))?;
/// assert_eq!(stream.download(rows.slice(..2)?)?, [7, 7]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct SpillStore(Arc<Store>);

static_assertions::assert_impl_all!(SpillStore: Send, Sync);

struct Store {
    /// Dropped first, since that waits for the jobs that still hold buffers.
    workers: DeferredDrop<Workers>,
    file: Option<Arc<SpillFile>>,
    table: Arc<Table>,
    pinned: PinnedCache,
    pinned_cap: usize,
    /// Whether a worker is pinning ahead, or has failed to.
    is_pinning: Arc<AtomicBool>,
    /// The share of each budget, and of the pinned memory, that is freed ahead of need.
    headroom: f64,
    to_host: Stream,
    to_device: Stream,
    /// For copies whose source is still being written, so that those hold up no others.
    late: Stream,
}

/// Where a store's buffers are, and what has moved, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SpillStats {
    /// On the device now.
    pub device: usize,
    /// In pinned memory now. A buffer that has come back unchanged counts here too.
    pub pinned: usize,
    /// In the file now. The same holds.
    pub disk: usize,
    /// Ever copied from the device.
    pub spilled: u64,
    /// Ever copied back to it.
    pub unspilled: u64,
    /// Ever written to the file.
    pub written: u64,
    /// Ever read from it.
    pub read: u64,
    /// How many writes have failed. Their data stayed where it was.
    pub failed_writes: u64,
}

impl SpillStore {
    /// Starts a store for buffers on `device`.
    pub fn builder(device: &Device) -> SpillStoreBuilder {
        SpillStoreBuilder::new(device)
    }

    /// Like [`Budget::new`], for a budget that has [spillable](Budget::spillable) buffers.
    ///
    /// When it or a budget inside it lacks room, that budget's buffers are spilled. When `resource`
    /// refuses a request, any of the store's are.
    pub fn budget<R>(&self, resource: R, cap: usize) -> Budget<R> {
        Budget::with_store(resource, cap, Some(self.clone()))
    }

    /// Moves at least `bytes` off the device, or else all the buffers that are not in use.
    ///
    /// # Errors
    /// The other tiers are full, or a copy or a write failed, or a buffer is asleep. The data stays where it was.
    pub async fn spill(&self, bytes: usize) -> Result<()> {
        self.0.to_host.driver().check_thread()?;
        let mut evictor = Evictor::new(Some(self), Urgency::Needed);
        let target = self.stats().device.saturating_sub(bytes);
        let mut slice = TimeSlice::default();
        while let excess @ 1.. = self.stats().device.saturating_sub(target) {
            let mut evict =
                |it: &mut Context<'_>| evictor.poll_make_room(Scope::Device, excess, it);
            if !poll_fn(|context| slice.poll(context, &mut evict)).await? {
                return evictor.check_none_asleep();
            }
        }
        Ok(())
    }

    /// The figures now. In a forked child they are all zero.
    pub fn stats(&self) -> SpillStats {
        self.0.table.lock().map(|table| table.stats).unwrap_or_default()
    }

    /// The bytes of the spillable buffers that are charged to a budget, or on their way in or out.
    pub(crate) fn resident_in(&self, level: &BudgetAccount) -> usize {
        let Ok(entries) = self.0.table.lock() else { return 0 };
        let scope = Scope::Budget(level.id());
        let in_use = entries.members(List::InUse).filter(|entry| {
            entry.on_device.as_ref().is_some_and(|copy| copy.account.is_charged_to(level))
        });
        let listed = in_use.chain(entries.members(List::Evictable(scope)));
        let transit = entries.transit(scope);
        listed.map(|entry| entry.bytes).sum::<usize>() + transit.leaving + transit.arriving
    }

    /// Spilling the buffers of that reservation makes room above it from now on.
    pub(crate) fn note_reservation_ended(&self, account: AccountId) {
        if let Ok(mut table) = self.0.table.lock() {
            table.list_again(Scope::Budget(account));
        }
    }
}

impl fmt::Debug for SpillStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SpillStore").field(&self.stats()).finish()
    }
}
