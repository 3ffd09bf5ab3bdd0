//! One driver call: finding its machine, locking it, and waiting without the lock.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use cuda_sys::{CUresult, Interceptor, Symbol};

use super::code::*;
use super::driver::checkpoint::{ProcessState, works_while_locked};
use super::launch::describe_panic;
use super::model::order::Point;
use super::model::state::State;
use super::{FindingKind, MachineBuilder, driver, lock};

/// How often a held stream is looked at: a plain store to its word wakes nobody.
const POLL: Duration = Duration::from_micros(200);

pub(crate) struct Shared {
    pub(crate) state: Mutex<State>,
    progress: Condvar,
    process: u32,
}

impl Shared {
    pub(crate) fn new(config: MachineBuilder) -> Self {
        let state = Mutex::new(State::new(config));
        Self { state, progress: Condvar::new(), process: std::process::id() }
    }

    fn pause<'a>(&self, guard: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.progress.wait_timeout(guard, POLL).unwrap_or_else(PoisonError::into_inner).0
    }
}

/// What the simulator is running on this thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Inside {
    Nothing,
    /// A kernel, or other code that runs with the machine locked.
    Kernel,
    HostFunction,
}

thread_local! {
    static BOUND: Cell<Option<(*const Arc<Shared>, &'static Symbol)>> = const { Cell::new(None) };
    static INSIDE: Cell<Inside> = const { Cell::new(Inside::Nothing) };
    static THREAD: Cell<u64> = const { Cell::new(0) };
    /// The machine behind the pointers that this thread has had from `cuGetProcAddress`.
    static DIRECT: RefCell<Weak<Shared>> = const { RefCell::new(Weak::new()) };
}

/// Runs code of the program's from which the driver may not be called. It must not unwind.
pub(crate) fn inside<T>(what: Inside, body: impl FnOnce() -> T) -> T {
    let before = INSIDE.replace(what);
    let value = body();
    INSIDE.set(before);
    value
}

/// Tells the entry points, which are plain C functions, which machine a call is for.
pub(crate) struct Binder(pub(crate) Arc<Shared>);

// SAFETY: a call either runs once, unchanged, or does not run and reports an error.
unsafe impl Interceptor for Binder {
    fn call(&self, symbol: &'static Symbol, next: &mut dyn FnMut() -> CUresult) -> CUresult {
        if !driver::is_modelled(symbol) {
            return serve(&self.0, symbol.name(), &mut |call| Err(call.unmodelled("this call")));
        }
        let before = BOUND.replace(Some((ptr::from_ref(&self.0), symbol)));
        let code = next();
        BOUND.set(before);
        code
    }
}

type Handler<'a> = &'a mut dyn FnMut(&mut Call<'_>) -> Res;

/// The body of every entry point.
pub(crate) fn enter(handler: Handler<'_>) -> CUresult {
    if let Some((shared, symbol)) = BOUND.get() {
        // SAFETY: the binder that set the pointer is further up this thread's stack.
        return serve(unsafe { &*shared }, symbol.base_name(), handler);
    }
    match DIRECT.try_with(|machine| machine.borrow().upgrade()) {
        Ok(Some(shared)) => serve(&shared, "a call through cuGetProcAddress", handler),
        _ => NOT_INITIALIZED,
    }
}

pub(crate) fn serve(shared: &Arc<Shared>, name: &'static str, handler: Handler<'_>) -> CUresult {
    if shared.process != std::process::id() {
        // The thread that held the lock, if any did, does not exist in this process.
        if let Ok(mut state) = shared.state.try_lock() {
            state.report(FindingKind::ForbiddenCall, None, format!("{name} in a forked child"));
        }
        return NOT_INITIALIZED;
    }
    let inside = INSIDE.get();
    if inside == Inside::Kernel {
        return NOT_PERMITTED;
    }
    let mut call = Call { shared, guard: Some(lock(&shared.state)), name, thread: thread_number() };
    if inside == Inside::HostFunction {
        call.report(FindingKind::ForbiddenCall, None, format!("{name} in a host function"));
        return NOT_PERMITTED;
    }
    if !call.is_initialised && !driver::works_before_init(name) {
        return NOT_INITIALIZED;
    }
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let result = call.wait_until_unlocked().and_then(|()| handler(&mut call));
        call.start_worker();
        result.inspect_err(|&code| call.log_failure(code))
    }));
    match outcome {
        Ok(result) => result.err().unwrap_or(SUCCESS),
        Err(payload) => {
            drop(call);
            lock(&shared.state).report(FindingKind::Panic, None, describe_panic(name, &*payload));
            UNKNOWN
        }
    }
}

pub(crate) fn thread_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if THREAD.get() == 0 {
        THREAD.set(NEXT.fetch_add(1, Relaxed));
    }
    THREAD.get()
}

/// A driver call in progress. It dereferences to the locked machine.
pub(crate) struct Call<'a> {
    shared: &'a Arc<Shared>,
    /// Absent only within `wait_for`.
    guard: Option<MutexGuard<'a, State>>,
    pub(crate) name: &'static str,
    pub(crate) thread: u64,
}

impl Deref for Call<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.guard.as_ref().expect("the machine is locked")
    }
}

impl DerefMut for Call<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.guard.as_mut().expect("the machine is locked")
    }
}

impl Call<'_> {
    /// Blocks until `point` is reached. Other threads use the machine meanwhile.
    pub(crate) fn wait_for(&mut self, point: &Point) {
        let mut since = None;
        while !self.run_to(point) {
            let since = since.get_or_insert_with(Instant::now);
            if since.elapsed() > self.config.patience {
                self.break_deadlock(point);
                *since = Instant::now();
            }
            self.pause();
        }
        self.schedule.observe(point);
    }

    /// Lets other threads use the machine for a moment.
    pub(crate) fn pause(&mut self) {
        self.start_worker();
        self.guard = self.guard.take().map(|guard| self.shared.pause(guard));
    }

    fn wait_until_unlocked(&mut self) -> Res {
        let mut since = None;
        while self.process != ProcessState::Running && !works_while_locked(self.name) {
            if since.get_or_insert_with(Instant::now).elapsed() >= self.config.patience {
                let message = format!("{} waits for the process to be unlocked", self.name);
                self.report(FindingKind::Deadlock, None, message);
                return Err(ILLEGAL_STATE);
            }
            self.pause();
        }
        Ok(())
    }

    /// Lost contexts skip their work, which ends the wait and lets go of the caller's memory.
    fn break_deadlock(&mut self, point: &Point) {
        let (name, patience, stream) = (self.name, self.config.patience, point.stamp.lane);
        let message = format!("{name} has waited {patience:?} for stream {stream}, which is held");
        self.report(FindingKind::Deadlock, None, message);
        for stamp in point.stamps() {
            let context = self.schedule.lanes[stamp.lane].context;
            self.lose_context(context, LAUNCH_TIMEOUT);
        }
    }

    pub(crate) fn unmodelled(&mut self, what: &str) -> CUresult {
        let message = format!("{}: the simulator does not model {what}", self.name);
        self.report(FindingKind::Unmodelled, None, message);
        NOT_SUPPORTED
    }

    /// Reports a handle that names nothing, which the real driver may well dereference.
    pub(crate) fn stale(&mut self, what: &str, handle: usize) -> CUresult {
        if handle != 0 {
            let message = format!("{}: the {what} {handle:#x} does not exist", self.name);
            self.report(FindingKind::InvalidHandle, None, message);
        }
        INVALID_HANDLE
    }

    /// Sends this thread's calls through bare function pointers to this machine.
    pub(crate) fn adopt_direct_calls(&self) {
        _ = DIRECT.try_with(|machine| machine.replace(Arc::downgrade(self.shared)));
    }

    fn start_worker(&mut self) {
        if !self.has_worker && !self.urgent.is_empty() {
            let shared = self.shared.clone();
            let builder = std::thread::Builder::new().name("simulated-driver".into());
            self.has_worker = builder.spawn(move || work(&shared)).is_ok();
        }
    }
}

/// The driver's own thread. It lives while host functions or stores to polled words are queued.
fn work(shared: &Arc<Shared>) {
    let mut state = lock(&shared.state);
    while !state.urgent.is_empty() && Arc::strong_count(shared) > 1 {
        match state.next_host_call() {
            Some((call, status)) => {
                drop(state);
                inside(Inside::HostFunction, || (call.function)(status));
                state = lock(&shared.state);
                state.finish_host_call();
                shared.progress.notify_all();
            }
            None if state.urgent.front().is_some_and(|it| !state.schedule.is_done(it.stamp)) => {
                state = shared.pause(state);
            }
            None => {}
        }
    }
    state.has_worker = false;
}
