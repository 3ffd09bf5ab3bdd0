//! The state of an open device, apart from its default resource.
//!
//! Resources hold a `Gpu` rather than a `Device`, since the device owns one of them.

use std::sync::{Arc, Mutex, Weak};

use cuda_driver::{Context, Driver, Location};

use crate::oom::Ledger;
use crate::record::RecorderSlot;
use crate::stream::{Leftovers, PoolsMade, Queue};
use crate::sync::lock;
use crate::{Error, Result};

#[derive(Debug, Clone)]
pub(crate) struct Gpu(Arc<State>);

#[derive(Debug)]
struct State {
    context: Context,
    queues: Mutex<Vec<Weak<Queue>>>,
    leftovers: Leftovers,
    open_captures: Mutex<usize>,
    ledger: Ledger,
    recorder: RecorderSlot,
}

/// Holds off drains of the context while a capture is open.
#[derive(Debug)]
pub(crate) struct OpenCapture(Gpu);

/// Finds a device's state again, for as long as a resource holds it.
#[derive(Debug)]
pub(crate) struct WeakGpu(Weak<State>);

impl WeakGpu {
    pub(crate) fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub(crate) fn upgrade(&self) -> Option<Gpu> {
        self.0.upgrade().map(Gpu)
    }
}

impl Gpu {
    pub(crate) fn new(context: Context, pools_made: PoolsMade) -> Self {
        Self(Arc::new(State {
            context,
            queues: Mutex::default(),
            leftovers: Leftovers::new(pools_made),
            open_captures: Mutex::default(),
            ledger: Ledger::default(),
            recorder: RecorderSlot::default(),
        }))
    }

    pub(crate) fn downgrade(&self) -> WeakGpu {
        WeakGpu(Arc::downgrade(&self.0))
    }

    /// Makes a call that waits, queries, allocates or frees. Made any other way, it would fail
    /// while another library has a global capture open, and would ruin that capture.
    pub(crate) fn beside_captures<R>(
        &self,
        call: impl FnOnce() -> cuda_driver::Result<R>,
    ) -> Result<R> {
        Ok(self.driver().with_relaxed_capture(call)??)
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        self.0.context.driver()
    }

    pub(crate) fn location(&self) -> Location {
        Location::Device(self.0.context.device().id())
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }

    pub(crate) fn leftovers(&self) -> &Leftovers {
        &self.0.leftovers
    }

    pub(crate) fn recorder(&self) -> &RecorderSlot {
        &self.0.recorder
    }

    /// Sends an error that a `Drop` cannot return to the driver's hook.
    #[cold]
    pub(crate) fn report_drop_error(&self, error: &Error) {
        match error.driver() {
            Some(error) => self.driver().report_drop_error(error),
            None => self.driver().report_drop_error(error),
        }
    }

    pub(crate) fn register(&self, queue: &Arc<Queue>) {
        let mut queues = lock(&self.0.queues);
        if queues.len() == queues.capacity() {
            queues.retain(|queue| queue.strong_count() > 0);
        }
        queues.push(Arc::downgrade(queue));
    }

    /// Every stream that we made or adopted on this device, and that still exists.
    pub(crate) fn queues(&self) -> Vec<Arc<Queue>> {
        lock(&self.0.queues).iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn open_capture(&self) -> OpenCapture {
        *lock(&self.0.open_captures) += 1;
        OpenCapture(self.clone())
    }

    /// Waits for all work in the context, and returns `true`. While a capture is open, which the
    /// wait would ruin, returns `false` at once.
    pub(crate) fn drain(&self) -> Result<bool> {
        // A driver call comes first: a callback must not queue up behind a drain that waits for it.
        self.context().is_current()?;
        let queues = self.queues();
        // Held throughout, so that no capture of ours begins during the wait.
        let open_captures = lock(&self.0.open_captures);
        if *open_captures > 0 {
            return Ok(false);
        }
        for queue in &queues {
            if queue.is_captured_by_owner()? {
                return Ok(false);
            }
        }
        self.context().synchronize()?;
        drop(open_captures);
        self.leftovers().sweep();
        Ok(true)
    }
}

impl PartialEq for Gpu {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.leftovers.finish();
        // Destroys the dropped pools that only callbacks kept. They would keep the context.
        self.context.driver().keeping_pools(|| ());
    }
}

impl Drop for OpenCapture {
    fn drop(&mut self) {
        *lock(&self.0.0.open_captures) -= 1;
    }
}
