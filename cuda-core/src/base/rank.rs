//! The order in which locks are taken. Debug builds check it.

use std::cell::Cell;
use std::marker::PhantomData;

use super::sync::per_thread;

/// A thread may take only a lock that is later in this list than all that it holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rank {
    /// The pools that `Pool::make_current` has set, in the whole process.
    CurrentPools,
    /// The open devices, in the whole process.
    Devices,
    /// The NVRTC libraries that have been found.
    Compilers,
    /// The pools of other processes that this one has open.
    #[cfg(target_os = "linux")]
    ImportedPools,
    /// An arena's idle memory, chunks and list of heaps.
    Arena,
    /// A virtual buffer's mappings.
    VirtualBuffer,
    PagePool,
    /// The devices that may reach a pool.
    PoolPeers,
    /// What an allocation's owner keeps until the free.
    Owner,
    /// The globals of a module that buffers stand for.
    ModuleGlobals,
    /// A device's splits of its multiprocessors, or the green contexts of one.
    Splits,
    /// What an open capture has used.
    Capture,
    /// An allocation's readers and writer.
    Tracker,
    /// The order between graph replays and other uses.
    ReplayLock,
    /// A flag's queued waits and signals.
    Flag,
    /// Where a spill store's buffers are.
    SpillTable,
    /// The free space of a spill store's file.
    SpillFile,
    /// The requests that wait for a family of budgets.
    BudgetWaiters,
    BudgetLabel,
    /// The only rank that nests: a budget, then its parent.
    Budget,
    Metered,
    Recorder,
    /// The slabs of a pinned cache.
    PinnedSlabs,
    /// A pool's cap and pending frees.
    PoolBooks,
    /// A stream's heaps.
    Heaps,
    /// The slots that arenas have among a stream's heaps, in the whole process.
    HeapSlots,
    Gate,
    /// A stream's count of operations in progress.
    Activity,
    /// A stream's events.
    Timeline,
    /// The work that a stream depends on, and that may yet fail.
    Fallible,
    /// A device's streams, open or dropped.
    Streams,
    /// A device's holders of address space, and its hooks.
    Ledger,
    /// A device's frozen buffers.
    FrozenSpans,
    /// A large transfer's remaining pieces.
    Transfer,
    /// A future's outcome.
    Completion,
    /// Values that wait for a thread that may drop them.
    Deferred,
    /// The holders and waiters of a fair lock that has no other state.
    Waiters,
}

per_thread! {
    /// A bit for each rank that this thread holds.
    static HELD: Cell<u64> = Cell::new(0);
}

/// Set beside a rank's bit by [`Rank::acquire_leaf`]. No rank is later, so no lock may follow it.
const LEAF: u64 = 1 << 63;

/// Whether this thread holds a lock that release builds take no note of. Only debug builds know.
pub(crate) fn holds_leaf_lock() -> bool {
    HELD.with(Cell::get) & LEAF != 0
}

/// Whether this thread holds a lock of this crate's.
#[inline]
pub(crate) fn holds_lock() -> bool {
    HELD.with(Cell::get) != 0
}

/// A thread's note that it holds a lock. It has the bit to clear, which is none if the rank nests.
#[derive(Debug)]
pub(crate) struct HeldRank(u64, PhantomData<*const ()>);

impl Rank {
    #[inline(always)]
    #[track_caller]
    pub(crate) fn acquire(self) -> HeldRank {
        let bit = 1 << self as u32;
        let held = HELD.with(|held| held.replace(held.get() | bit));
        let first_forbidden = if self == Self::Budget { bit << 1 } else { bit };
        debug_assert!(held < first_forbidden, "{self:?} locked under rank number {}", held.ilog2());
        HeldRank(bit & !held, PhantomData)
    }

    /// For a section that takes no other lock and drops nothing of the driver's. Debug builds panic
    /// if it does, and release builds note nothing.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn acquire_leaf(self) -> Option<HeldRank> {
        cfg!(debug_assertions).then(|| {
            let mut rank = self.acquire();
            HELD.with(|held| held.set(held.get() | LEAF));
            rank.0 |= LEAF;
            rank
        })
    }
}

impl Drop for HeldRank {
    #[inline(always)]
    fn drop(&mut self) {
        HELD.with(|held| held.set(held.get() & !self.0));
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    fn locks_in_order_may_be_released_in_any() {
        let outer = Rank::Arena.acquire();
        let inner = Rank::Heaps.acquire();
        drop(outer);
        assert!(holds_lock());
        drop(inner);
        assert!(!holds_lock());
    }

    #[test]
    #[should_panic = "Arena locked under"]
    fn a_lock_out_of_order_is_caught() {
        let _held = (Rank::Heaps.acquire(), Rank::Arena.acquire());
    }

    #[test]
    #[should_panic = "Deferred locked under"]
    fn a_drop_that_is_deferred_under_a_leaf_lock_is_caught() {
        let _leaf = Rank::Heaps.acquire_leaf();
        assert!(holds_leaf_lock());
        Rank::Deferred.acquire();
    }

    #[test]
    #[should_panic = "Tracker locked under"]
    fn two_locks_of_one_rank_are_caught() {
        let _held = (Rank::Tracker.acquire(), Rank::Tracker.acquire());
    }
}
