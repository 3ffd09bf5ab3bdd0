//! Where one spillable buffer's data is.

use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::file::Record;
use crate::alloc::{AccountId, BudgetAccount};
use crate::base::Error;
use crate::context::Fallible;
use crate::memory::Buffer;

/// Never reused within a store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct EntryId(pub(super) u64);

/// Where room is wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Scope {
    Budget(AccountId),
    /// In whatever memory is under the budgets.
    Device,
}

/// Entries that could give room of one kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum List {
    Evictable(Scope),
    /// On the device, and kept there by its users. It can give none.
    InUse,
    /// In pinned memory alone.
    Demotable,
    /// On the device too, so that the copy can be dropped.
    SparePinned,
    SpareOnDisk,
}

/// The least goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Order {
    /// It has been asked for, and not yet used.
    pub(super) is_prefetched: bool,
    pub(super) priority: i32,
    /// The table's clock at its last use.
    pub(super) used_at: u64,
    pub(super) id: EntryId,
}

#[derive(Clone)]
pub(super) struct OnDevice {
    pub(super) buffer: Arc<Buffer<u8>>,
    pub(super) account: Arc<BudgetAccount>,
}

/// A copy off the device, of the present contents.
#[derive(Clone)]
pub(super) enum Saved {
    Pinned(Arc<Buffer<u8>>),
    Disk(Arc<Record>),
}

/// With neither copy, a sleep has discarded its contents.
pub(super) struct Entry {
    pub(super) bytes: usize,
    pub(super) order: Order,
    pub(super) on_device: Option<OnDevice>,
    pub(super) saved: Option<Saved>,
    /// Its guards, and the requests for one. They keep it on the device.
    pub(super) users: usize,
    /// A [`Moving`](super::moving::Moving) has it. Nothing else changes its copies meanwhile.
    pub(super) is_moving: bool,
    /// Why its last read from the file failed.
    pub(super) failure: Option<Error>,
    /// The work behind its contents that may have been aborted.
    pub(super) dependencies: Vec<Arc<Fallible>>,
    /// Woken when a move ends.
    pub(super) wakers: Vec<Waker>,
    /// The lists that it is in.
    pub(super) listed: Lists,
}

pub(super) type Lists = SmallVec<[List; 6]>;

impl Entry {
    /// The lists that it belongs in.
    pub(super) fn lists(&self) -> Lists {
        let mut lists = Lists::new();
        if self.is_moving || self.bytes == 0 {
            return lists;
        }
        match &self.on_device {
            Some(_) if self.users > 0 => lists.push(List::InUse),
            Some(OnDevice { account, .. }) => {
                let budgets = account.charged_levels().map(|level| Scope::Budget(level.id()));
                lists.extend(budgets.chain([Scope::Device]).map(List::Evictable));
            }
            None => {}
        }
        lists.extend(match (&self.saved, &self.on_device) {
            (Some(Saved::Pinned(_)), None) => Some(List::Demotable),
            (Some(Saved::Pinned(_)), Some(_)) => Some(List::SparePinned),
            (Some(Saved::Disk(_)), Some(_)) => Some(List::SpareOnDisk),
            _ => None,
        });
        lists
    }

    /// Its bytes on the device, in pinned memory and in the file.
    pub(super) fn footprint(&self) -> [usize; 3] {
        let is_in = [
            self.on_device.is_some(),
            matches!(self.saved, Some(Saved::Pinned(_))),
            matches!(self.saved, Some(Saved::Disk(_))),
        ];
        is_in.map(|is_in| if is_in { self.bytes } else { 0 })
    }
}

/// Adds the waker, unless its task is listed. It is then left to be dropped outside the lock.
pub(super) fn enlist(wakers: &mut Vec<Waker>, waker: &mut Option<Waker>) {
    wakers.extend(waker.take_if(|waker| !wakers.iter().any(|listed| listed.will_wake(waker))));
}
