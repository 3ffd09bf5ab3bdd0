//! Living in another's process: its forks, its exit and its signals.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::{io, mem, ptr, thread};

use crate::failure::contain_and_tell;
use crate::hook::Hook;
use crate::record::python;
use crate::{control, record, sleep};

const NO_DESCRIPTOR: i32 = -1;

static IS_FORKED: AtomicBool = AtomicBool::new(false);
static PRIVATE_DESCRIPTORS: [AtomicI32; 256] = [const { AtomicI32::new(NO_DESCRIPTOR) }; 256];

thread_local! {
    static IS_EXITING: Cell<bool> = const { Cell::new(false) };
}

/// From the start of CUDA on. A child that is forked earlier starts its own.
pub(crate) fn watch() {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Relaxed);
        for slot in &PRIVATE_DESCRIPTORS {
            let descriptor = slot.swap(NO_DESCRIPTOR, Relaxed);
            if descriptor != NO_DESCRIPTOR {
                // SAFETY: its owner is the hook, which never runs again in this process.
                unsafe { libc::close(descriptor) };
            }
        }
    }
    // SAFETY: the functions are ours, and the first makes only calls that a forked child may.
    unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        libc::atexit(at_exit);
    }
}

/// Whether this is a forked child of a process that had started CUDA.
#[inline]
pub(crate) fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

/// `exit` destroys its thread's locals first, and so before any library shuts CUDA down.
pub(crate) fn watch_exit_on_main_thread() {
    struct Watcher;
    impl Drop for Watcher {
        fn drop(&mut self) {
            at_exit();
        }
    }
    thread_local!(static WATCHER: Watcher = const { Watcher });
    if is_main_thread() {
        WATCHER.with(|_| ());
    }
}

/// On any other thread, the handlers that were registered after ours would run first, and wait for a wake.
#[unsafe(no_mangle)]
extern "C" fn exit(status: c_int) -> ! {
    at_exit();
    // SAFETY: the next function of this name has this signature.
    unsafe {
        let next = libc::dlsym(libc::RTLD_NEXT, c"exit".as_ptr());
        match mem::transmute::<*mut c_void, Option<unsafe extern "C" fn(c_int) -> !>>(next) {
            Some(next) => next(status),
            None => libc::_exit(status),
        }
    }
}

fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

extern "C" fn at_exit() {
    let Some(hook) = Hook::started() else { return };
    if IS_EXITING.replace(true) {
        return;
    }
    sleep::stay_as_it_is();
    control::stop_listening();
    _ = contain_and_tell(|| record::write_if_kept(hook));
}

/// Whether this thread is ending the process, and so must not wait for a wake.
pub(crate) fn is_exiting() -> bool {
    IS_EXITING.get() || (is_main_thread() && python::is_finalizing())
}

/// A socket or a lock that a forked child closes. It would otherwise outlive this process.
pub(crate) struct Private<T: AsRawFd> {
    owner: T,
    slot: Option<&'static AtomicI32>,
}

impl<T: AsRawFd> Private<T> {
    pub(crate) fn new(owner: T) -> Self {
        let take = |slot: &&AtomicI32| {
            slot.compare_exchange(NO_DESCRIPTOR, owner.as_raw_fd(), SeqCst, Relaxed).is_ok()
        };
        Self { slot: PRIVATE_DESCRIPTORS.iter().find(take), owner }
    }
}

impl<T: AsRawFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            slot.store(NO_DESCRIPTOR, SeqCst);
        }
    }
}

/// Runs `start`, so that the threads that it starts take none of the program's signals.
pub(crate) fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: both sets are writable, and the thread's own is put back.
    unsafe {
        let (mut all, mut own) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut own);
        let started = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &own, ptr::null_mut());
        started
    }
}

pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    without_signals(|| thread::Builder::new().name("ferrule-hook".to_owned()).spawn(work).map(drop))
}

/// Unlike the standard library's thread handle, it lasts while a thread's locals are destroyed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ThreadNumber(u64);

impl ThreadNumber {
    pub(crate) fn this() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
        if NUMBER.get() == 0 {
            NUMBER.set(NEXT.fetch_add(1, Relaxed));
        }
        Self(NUMBER.get())
    }
}
