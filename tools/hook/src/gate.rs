//! Holds back the program's calls during a sleep.
//!
//! Each thread says in a word of its own which class of call it is in, and then reads the gate. A
//! sleep sets the gate, and then reads the words. So threads write nothing that they share. Where the
//! kernel can make every thread pass a barrier, the sleep pays for that, and a call for none.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, compiler_fence, fence};
use std::sync::{LazyLock, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use cuda_core::Result;
use rustix::thread::{MembarrierCommand, membarrier};

use crate::sleep;

/// What a call needs of the GPU. A gate that holds back one class holds back those after it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    /// It only asks or waits, and needs only the context.
    Query = 1,
    /// It is NVML's, which waits while the context is released. It is no sign that the program is busy.
    Monitor,
    /// It touches no contents, as a free does. It may come during a sleep, but not as one begins or ends.
    Upkeep,
    /// It needs the memory.
    Work,
}

const OUTSIDE: u8 = 0;
const OPEN: u8 = Class::Work as u8 + 1;
const POLL: Duration = Duration::from_micros(50);

/// The first class that is held back.
static GATE: AtomicU8 = AtomicU8::new(OPEN);
static HAS_MEMBARRIER: AtomicBool = AtomicBool::new(false);
/// Whether calls note the time, which only a program that sleeps when it is idle needs.
static IS_TIMED: AtomicBool = AtomicBool::new(false);
/// The head of a list that only grows, so that reading it takes no lock.
static CALLERS: Caller = Caller::new();

/// A thread that calls the driver. When it ends, another takes its place.
#[repr(align(128))]
struct Caller {
    inside: AtomicU8,
    /// By [`now`].
    last_work: AtomicU64,
    is_taken: AtomicBool,
    next: OnceLock<&'static Caller>,
}

thread_local! {
    static CALLER: Cell<Option<&'static Caller>> = const { Cell::new(None) };
}

impl Caller {
    const fn new() -> Self {
        Self {
            inside: AtomicU8::new(OUTSIDE),
            last_work: AtomicU64::new(0),
            is_taken: AtomicBool::new(false),
            next: OnceLock::new(),
        }
    }

    fn all() -> impl Iterator<Item = &'static Self> {
        std::iter::successors(Some(&CALLERS), |caller| caller.next.get().copied())
    }

    #[inline]
    fn this() -> &'static Self {
        CALLER.get().unwrap_or_else(Self::take)
    }

    /// A key's destructor runs after those of thread-locals, which may still call the driver.
    #[cold]
    fn take() -> &'static Self {
        extern "C" fn give_back(_: *mut c_void) {
            if let Some(caller) = CALLER.take() {
                caller.is_taken.store(false, Release);
            }
        }
        static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
            let mut key = 0;
            // SAFETY: `key` is writable, and this library is never unloaded.
            (unsafe { libc::pthread_key_create(&mut key, Some(give_back)) } == 0).then_some(key)
        });
        let mut caller = &CALLERS;
        while caller.is_taken.swap(true, SeqCst) {
            caller = caller.next.get_or_init(|| Box::leak(Box::new(Self::new())));
        }
        CALLER.set(Some(caller));
        if let Some(key) = *KEY {
            // SAFETY: the key is live, and its value is only ever compared with null.
            unsafe { libc::pthread_setspecific(key, std::ptr::from_ref(caller).cast()) };
        }
        caller
    }
}

/// Before the first sleep.
pub(crate) fn start(is_timed: bool) {
    HAS_MEMBARRIER.store(membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(), SeqCst);
    IS_TIMED.store(is_timed, Relaxed);
    note_work();
}

/// A call in progress.
pub(crate) struct Pass {
    caller: &'static Caller,
    class: Class,
    outer: u8,
}

impl Pass {
    /// Whether the driver, or a tool that it calls back, made this call inside another.
    pub(crate) fn is_nested(&self) -> bool {
        self.outer >= self.class as u8
    }
}

impl Drop for Pass {
    #[inline]
    fn drop(&mut self) {
        if self.class == Class::Work && IS_TIMED.load(Relaxed) {
            self.caller.last_work.store(now(), Relaxed);
        }
        self.caller.inside.store(self.outer, Release);
    }
}

/// Returns once the gate admits the class, which may take a wake.
#[inline]
pub(crate) fn enter(class: Class) -> Result<Pass> {
    let caller = Caller::this();
    let outer = caller.inside.load(Relaxed);
    if outer < class as u8 {
        caller.inside.store(class as u8, Relaxed);
        if HAS_MEMBARRIER.load(Relaxed) {
            compiler_fence(SeqCst)
        } else {
            fence(SeqCst)
        }
        if !admits(class) {
            wait(caller, class, outer)?;
        }
    }
    Ok(Pass { caller, class, outer })
}

#[cold]
fn wait(caller: &Caller, class: Class, outer: u8) -> Result<()> {
    while !admits(class) {
        caller.inside.store(outer, Release);
        sleep::wait_at_gate(class)?;
        caller.inside.store(class as u8, SeqCst);
    }
    Ok(())
}

/// `None` if the gate holds the class back.
pub(crate) fn try_enter(class: Class) -> Option<Pass> {
    let caller = Caller::this();
    let outer = caller.inside.fetch_max(class as u8, SeqCst);
    let pass = Pass { caller, class, outer };
    (pass.is_nested() || admits(class)).then_some(pass)
}

/// For the thread that sleeps or wakes. It passes the gate, and is not waited for.
pub(crate) fn exempt<T>(work: impl FnOnce() -> T) -> T {
    let caller = Caller::this();
    let outer = caller.inside.swap(OPEN, SeqCst);
    let _restore = Pass { caller, class: Class::Query, outer };
    work()
}

/// Runs `wait` as if this thread were in no call, so that a sleep may come meanwhile.
pub(crate) fn step_out(wait: impl FnOnce()) -> Result<()> {
    let caller = Caller::this();
    let mut classes = [Class::Query, Class::Monitor, Class::Upkeep, Class::Work].into_iter();
    let class = classes.find(|&class| class as u8 == caller.inside.load(Relaxed));
    if class.is_some() {
        caller.inside.store(OUTSIDE, Release);
    }
    wait();
    // The call's own pass is still there to be dropped.
    class.map_or(Ok(()), |class| enter(class).map(std::mem::forget))
}

pub(crate) fn is_exempt() -> bool {
    Caller::this().inside.load(Relaxed) == OPEN
}

#[inline]
pub(crate) fn admits(class: Class) -> bool {
    (class as u8) < GATE.load(SeqCst)
}

pub(crate) fn open() {
    GATE.store(OPEN, SeqCst);
}

pub(crate) fn hold_back(class: Class) {
    GATE.store(class as u8, SeqCst);
}

/// Whether any thread is in a call to CUDA.
pub(crate) fn is_in_use() -> bool {
    let unused = [OUTSIDE, Class::Monitor as u8, OPEN];
    Caller::all().any(|caller| !unused.contains(&caller.inside.load(SeqCst)))
}

/// Whether any thread is in a call of this class, or of one after it.
fn is_occupied(class: Class) -> bool {
    Caller::all().any(|caller| (class as u8..OPEN).contains(&caller.inside.load(SeqCst)))
}

/// Holds back the class, and says whether its calls had all returned by the deadline.
pub(crate) fn close(class: Class, deadline: Instant) -> bool {
    hold_back(class);
    if HAS_MEMBARRIER.load(SeqCst) && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // A filter on system calls has been added since. Calls pay from now on, and this try is off.
        HAS_MEMBARRIER.store(false, SeqCst);
        return false;
    }
    while is_occupied(class) {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(POLL);
    }
    true
}

/// Counts this moment as work.
pub(crate) fn note_work() {
    Caller::this().last_work.store(now(), Relaxed);
}

/// How long ago the last work was queued.
pub(crate) fn idle_time() -> Duration {
    if is_occupied(Class::Work) {
        return Duration::ZERO;
    }
    let last = Caller::all().map(|caller| caller.last_work.load(Relaxed)).max().unwrap_or(0);
    Duration::from_nanos(now().saturating_sub(last))
}

/// Nanoseconds, to within a few milliseconds. It is several times cheaper than [`Instant`].
#[inline]
fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
