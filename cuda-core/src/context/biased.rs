//! A spin lock that costs its usual thread no locked instruction.
//!
//! A thread that takes the lock many times in a row is given its *bias*. From then on it locks by
//! noting the lock in its own [`ThreadRecord`], and checking that it still has the bias. Any other thread
//! takes the spin lock, clears the bias, and waits for that note to go. Each side stores and then
//! loads, so a barrier must come between: the rare side pays for both, with `membarrier`. Where the
//! system has no such call, or once it has failed, no bias is given.
//!
//! It is only for what every allocation or launch takes: heaps, a cap's count and an `Activity`.
//!
//! | Field | Written by |
//! |---|---|
//! | `ThreadRecord::inside` | The record's thread |
//! | `bias`, `streak` | The holder of the spin lock |
//! | `value` | The holder of a guard |
#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::{self, NonNull};

use crate::base::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::base::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use crate::base::sync::per_thread;
use crate::base::{Backoff, HeldRank, Rank, ThreadKey};

/// The acquisitions in a row that earn the bias. Each revocation doubles them, up to the second.
const STREAKS: (u32, u32) = if cfg!(all(test, loom)) { (1, 1) } else { (128, 1 << 16) };

/// For short sections that never block.
pub(crate) struct BiasedLock<T> {
    bias: AtomicPtr<ThreadRecord>,
    locked: AtomicBool,
    rank: Rank,
    streak: UnsafeCell<Streak>,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder of the one guard reaches the value.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

// As with a mutex: no user's code runs under the lock, so a panic leaves no update half done.
impl<T> RefUnwindSafe for BiasedLock<T> {}
impl<T> UnwindSafe for BiasedLock<T> {}

struct Streak {
    thread: ThreadKey,
    length: u32,
    needed: u32,
}

/// Never freed, since any lock may still name it. When its thread ends it passes to another.
#[derive(Default)]
#[repr(align(128))]
struct ThreadRecord {
    /// The address of the lock that the thread holds by its bias, or zero.
    inside: AtomicUsize,
}

per_thread! {
    static RECORD: Cell<Option<&'static ThreadRecord>> = Cell::new(None);
}

/// It has a pointer and no reference, so the lock may be freed as soon as it is released.
pub(crate) struct BiasedGuard<'a, T> {
    lock: NonNull<BiasedLock<T>>,
    /// `None` if the spin lock is held.
    record: Option<&'static ThreadRecord>,
    _rank: Option<HeldRank>,
    _borrow: PhantomData<&'a mut T>,
}

impl<T> BiasedLock<T> {
    pub(crate) fn new(rank: Rank, value: T) -> Self {
        let streak = Streak { thread: ThreadKey::NONE, length: 0, needed: STREAKS.0 };
        Self {
            bias: AtomicPtr::new(ptr::null_mut()),
            locked: AtomicBool::new(false),
            rank,
            streak: UnsafeCell::new(streak),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> BiasedGuard<'_, T> {
        self.lock_noting(Some(self.rank.acquire()))
    }

    /// See [`Rank::acquire_leaf`].
    #[inline(always)]
    pub(crate) fn lock_leaf(&self) -> BiasedGuard<'_, T> {
        self.lock_noting(self.rank.acquire_leaf())
    }

    #[inline(always)]
    fn lock_noting(&self, _rank: Option<HeldRank>) -> BiasedGuard<'_, T> {
        let record = RECORD.with(Cell::get).filter(|record| self.enter_by_bias(record));
        if record.is_none() {
            self.spin_lock();
        }
        BiasedGuard { lock: NonNull::from(self), record, _rank, _borrow: PhantomData }
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    #[inline(always)]
    fn enter_by_bias(&self, record: &ThreadRecord) -> bool {
        if record.inside.load(Relaxed) != 0 {
            return false;
        }
        record.inside.store(ptr::from_ref(self).addr(), Release);
        system::light_barrier();
        let is_ours = ptr::eq(self.bias.load(Acquire), record);
        if !is_ours {
            record.inside.store(0, Release);
        }
        is_ours
    }

    #[inline(never)]
    fn spin_lock(&self) {
        let mut backoff = Backoff::default();
        while self.locked.compare_exchange(false, true, Acquire, Relaxed).is_err() {
            while self.locked.load(Relaxed) {
                backoff.pause();
            }
        }
        // SAFETY: a bias is null or a record, and records are never freed.
        let Some(record) = (unsafe { self.bias.load(Relaxed).as_ref() }) else { return };
        self.bias.store(ptr::null_mut(), Relaxed);
        if !RECORD.with(Cell::get).is_some_and(|ours| ptr::eq(ours, record)) {
            system::heavy_barrier();
            // SAFETY: this thread holds the spin lock.
            let streak = unsafe { &mut *self.streak.get() };
            streak.needed = (2 * streak.needed).min(STREAKS.1);
        }
        Backoff::until(|| record.inside.load(Acquire) != ptr::from_ref(self).addr());
    }

    /// # Safety
    /// This thread holds the spin lock of `lock`.
    #[inline(never)]
    unsafe fn spin_unlock(lock: *const Self) {
        // SAFETY: the lock lives until the last store below, and the streak is its holder's.
        let (streak, bias, locked) =
            unsafe { (&mut *(*lock).streak.get(), &(*lock).bias, &(*lock).locked) };
        let thread = ThreadKey::current();
        streak.length = if streak.thread == thread { streak.length + 1 } else { 1 };
        streak.thread = thread;
        // Taken at the thread's first lock, so that no later one allocates.
        let record = RECORD.with(Cell::get).or_else(system::take_record);
        if streak.length >= streak.needed {
            streak.length = 0;
            if let Some(record) = record.filter(|_| system::has_barrier()) {
                bias.store(ptr::from_ref(record).cast_mut(), Release);
            }
        }
        locked.store(false, Release);
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the lock's only guard.
        unsafe { &*self.lock.as_ref().value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the lock's only guard.
        unsafe { &mut *self.lock.as_ref().value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.record {
            Some(record) => record.inside.store(0, Release),
            // SAFETY: a guard with no record was made by `spin_lock`.
            None => unsafe { BiasedLock::spin_unlock(self.lock.as_ptr()) },
        }
    }
}

pub(super) use system::prepare;

#[cfg(not(all(test, loom)))]
mod system {
    use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
    use std::sync::{Mutex, PoisonError};

    use super::{RECORD, Relaxed, ThreadRecord};

    static HAS_BARRIER: AtomicBool = AtomicBool::new(false);
    /// The records of threads that have ended. It has no rank, as nothing else is locked under it.
    static UNUSED: Mutex<Vec<&'static ThreadRecord>> = Mutex::new(Vec::new());

    /// Registers for the barrier. That can take milliseconds, so it is not left to the first bias.
    pub(in crate::context) fn prepare() {
        #[cfg(target_os = "linux")]
        {
            use rustix::thread::{MembarrierCommand as Command, membarrier};
            static REGISTERED: std::sync::Once = std::sync::Once::new();
            REGISTERED.call_once(|| {
                let works = membarrier(Command::RegisterPrivateExpedited).is_ok()
                    && membarrier(Command::PrivateExpedited).is_ok();
                HAS_BARRIER.store(works, Ordering::Release);
            });
        }
    }

    pub(super) fn has_barrier() -> bool {
        HAS_BARRIER.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub(super) fn light_barrier() {
        compiler_fence(Ordering::SeqCst);
    }

    /// Makes every running thread of the process pass a full barrier.
    pub(super) fn heavy_barrier() {
        #[cfg(target_os = "linux")]
        if rustix::thread::membarrier(rustix::thread::MembarrierCommand::PrivateExpedited).is_err()
        {
            // A sandbox has since forbidden the call. No processor keeps a store back this long.
            HAS_BARRIER.store(false, Relaxed);
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }

    /// Hands the thread's record on when the thread ends.
    struct RecordReturn;

    impl Drop for RecordReturn {
        fn drop(&mut self) {
            let idle = RECORD.take().filter(|record| record.inside.load(Relaxed) == 0);
            UNUSED.lock().unwrap_or_else(PoisonError::into_inner).extend(idle);
        }
    }

    #[cold]
    pub(super) fn take_record() -> Option<&'static ThreadRecord> {
        thread_local!(static LEASE: RecordReturn = const { RecordReturn });
        if !has_barrier() || LEASE.try_with(|_| ()).is_err() {
            return None;
        }
        let unused = UNUSED.try_lock().ok()?.pop();
        RECORD.set(Some(unused.unwrap_or_else(|| Box::leak(Box::default()))));
        RECORD.get()
    }
}

/// The pair of barriers is modelled as what it amounts to: a full fence on each side.
#[cfg(all(test, loom))]
mod system {
    use loom::sync::atomic::{Ordering, fence};

    use super::{RECORD, ThreadRecord};

    pub(in crate::context) fn prepare() {}

    pub(super) fn has_barrier() -> bool {
        true
    }

    pub(super) fn light_barrier() {
        fence(Ordering::SeqCst);
    }

    pub(super) use light_barrier as heavy_barrier;

    pub(super) fn take_record() -> Option<&'static ThreadRecord> {
        let record = &*Box::leak(Box::default());
        RECORD.with(|ours| ours.set(Some(record)));
        Some(record)
    }
}
