//! Who is inside the gate, and when a retired pool may be destroyed. It makes no driver call itself,
//! so that loom can run it.

use std::mem;
use std::time::Duration;

use crate::Result;
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::{self, Arc, Condvar, Mutex, MutexGuard};

/// How long a call lets the brief ones before it leave. Calls that kept overlapping would put the
/// destruction off forever, but one that was taken for brief may block after all.
const COURTESY: Duration = Duration::from_millis(2);

/// What the gate needs from the driver.
pub(crate) trait Host {
    type Pool;

    /// Whether this thread may take the gate's lock.
    fn may_use_gate(&self) -> bool;

    /// Runs under the lock, with the gate vacant.
    fn destroy(&self, pool: &mut Self::Pool) -> Result<()>;

    /// Tells of a destruction that was put off. Runs outside the lock.
    fn report(&self, pool: Self::Pool, outcome: Result<()>);
}

/// How long a call may stay in the driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stay {
    Brief,
    UntilWorkIsDone,
}

pub(crate) struct Gate<H: Host> {
    /// Held while pools are destroyed.
    state: Mutex<State<H::Pool>>,
    emptied: Condvar,
    /// Whether `State::retired` has any. Only a hint: what is safe is decided under the lock.
    has_retired: AtomicBool,
}

struct State<P> {
    brief: usize,
    waiting: usize,
    /// Each callback that has yet to start holds a clone.
    callbacks: Arc<()>,
    retired: Vec<P>,
}

/// A callback's place inside the gate. Dropping it takes no lock and makes no driver call.
pub(crate) struct PendingCallback {
    _share: Arc<()>,
}

/// One call's place inside the gate.
pub(super) struct Visit<'a, H: Host>(&'a Gate<H>, &'a H, Stay);

impl<P> State<P> {
    fn count(&mut self, stay: Stay) -> &mut usize {
        match stay {
            Stay::Brief => &mut self.brief,
            Stay::UntilWorkIsDone => &mut self.waiting,
        }
    }

    fn has_only_brief_calls(&mut self) -> bool {
        self.waiting == 0 && Arc::get_mut(&mut self.callbacks).is_some()
    }

    fn is_vacant(&mut self) -> bool {
        self.brief == 0 && self.has_only_brief_calls()
    }

    fn is_about_to_empty(&mut self) -> bool {
        !self.retired.is_empty() && self.brief > 0 && self.has_only_brief_calls()
    }
}

impl<H: Host> Default for Gate<H> {
    fn default() -> Self {
        let state = State { brief: 0, waiting: 0, callbacks: Arc::default(), retired: Vec::new() };
        Self { state: Mutex::new(state), emptied: Condvar::new(), has_retired: false.into() }
    }
}

impl<H: Host> Gate<H> {
    /// Whether pools are waiting for the calls inside to leave.
    pub(crate) fn has_retired(&self) -> bool {
        self.has_retired.load(Ordering::Relaxed)
    }

    pub(super) fn visit<'a>(&'a self, host: &'a H, stay: Stay) -> Option<Visit<'a, H>> {
        host.may_use_gate().then(|| {
            *self.approach(host).count(stay) += 1;
            Visit(self, host, stay)
        })
    }

    pub(super) fn expect_callback(&self, host: &H) -> Option<PendingCallback> {
        let enter = || PendingCallback { _share: self.approach(host).callbacks.clone() };
        host.may_use_gate().then(enter)
    }

    pub(super) fn destroy_due_pools(&self, host: &H) {
        if self.has_retired() && host.may_use_gate() {
            self.destroy_retired_if_vacant(host, self.lock());
        }
    }

    /// Destroys `pool` and gives it back with the outcome, or keeps it until the gate is vacant.
    /// The caller has checked [`Host::may_use_gate`].
    pub(super) fn retire(&self, host: &H, mut pool: H::Pool) -> Option<(H::Pool, Result<()>)> {
        let mut state = self.approach(host);
        if state.is_vacant() {
            let outcome = host.destroy(&mut pool);
            return Some((pool, outcome));
        }
        state.retired.push(pool);
        self.has_retired.store(true, Ordering::Relaxed);
        None
    }

    fn lock(&self) -> MutexGuard<'_, State<H::Pool>> {
        sync::lock(&self.state)
    }

    /// Locks the gate, after letting retired pools go if they can.
    fn approach(&self, host: &H) -> MutexGuard<'_, State<H::Pool>> {
        if !self.has_retired() {
            return self.lock();
        }
        let state = sync::wait_timeout_while(
            &self.emptied,
            &self.state,
            COURTESY,
            State::is_about_to_empty,
        );
        self.destroy_retired_if_vacant(host, state);
        self.lock()
    }

    fn destroy_retired_if_vacant(&self, host: &H, mut state: MutexGuard<'_, State<H::Pool>>) {
        if state.retired.is_empty() || !state.is_vacant() {
            return;
        }
        let mut retired = mem::take(&mut state.retired);
        let outcomes: Vec<_> = retired.iter_mut().map(|pool| host.destroy(pool)).collect();
        self.has_retired.store(false, Ordering::Relaxed);
        drop(state);
        self.emptied.notify_all();
        for (pool, outcome) in retired.into_iter().zip(outcomes) {
            host.report(pool, outcome);
        }
    }
}

impl<H: Host> Drop for Visit<'_, H> {
    fn drop(&mut self) {
        let Self(gate, host, stay) = *self;
        if host.may_use_gate() {
            let mut state = gate.lock();
            *state.count(stay) -= 1;
            gate.destroy_retired_if_vacant(host, state);
        }
    }
}
