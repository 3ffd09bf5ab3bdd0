//! Work on the host that is ordered as a use of a pinned buffer.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use cuda_driver::{DevicePtr, Driver, HostFunction};

use crate::base::{Error, ErrorKind, MemoryKind, Result};
use crate::context::Fallible;
use crate::memory::ViewMut;
use crate::runtime::Stream;

impl Stream {
    /// Queues `work`, which gets the elements of a pinned buffer on a driver thread. It is ordered as
    /// a write of the buffer. In a capture, it runs at each replay.
    ///
    /// It holds up the stream until it returns, and does not run once the context is lost. As in
    /// [`Stream::add_callback`], it must not wait for GPU work, and its calls to the driver are refused.
    /// If it panics, the next wait or read on each stream that uses its results fails with
    /// [`ErrorKind::Aborted`], as does the buffer's next host slice if that comes first.
    ///
    /// ```
    /// use cuda_core::{MemoryResource, PinnedCache};
    /// # let stream = cuda_test_utils::stream();
    /// let mut staged = PinnedCache::new(stream.device(), cuda_core::MIB * 4).alloc::<u32>(&stream, 4)?;
    /// let mut values = stream.upload(&[3u32, 1, 4, 1])?;
    /// stream.copy(&values, &mut staged)?;
    /// stream.run_on_host(&mut staged, |values| values.sort())?;
    /// stream.copy(&staged, &mut values)?;
    /// assert_eq!(stream.download(&values)?, [1, 1, 3, 4]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] unless the memory is pinned. [`ErrorKind::Capture`] in the body of
    /// a conditional node.
    pub fn run_on_host<'a, T: Pod>(
        &self,
        buffer: impl Into<ViewMut<'a, T>>,
        mut work: impl FnMut(&mut [T]) + Send + 'static,
    ) -> Result<()> {
        let buffer = buffer.into();
        let address = host_address(&buffer)?;
        let len = buffer.len();
        // SAFETY: it is called only in the write that is declared below, which keeps the memory and
        // has it alone. The host reaches these aligned elements, and any bits are a `T`.
        let work = move || work(unsafe { std::slice::from_raw_parts_mut(address.as_host(), len) });
        // It can read the elements too, so none may be lost.
        let accesses = [buffer.view().access(), buffer.access()].into_iter().flatten();
        let Some(capture) = self.capture() else {
            let _submission = self.submit(accesses)?;
            let call = self.timeline().begin_fallible();
            let theirs = call.clone();
            let queued = self.queue().add_callback(move |outcome| {
                if outcome.is_ok() {
                    run_noting_panic(Some(&theirs), work);
                }
            });
            return queued.inspect_err(|_| call.succeed());
        };
        capture.admit_outer_node("work on the host")?;
        let node = Arc::new(HostNode::new(self.driver(), work));
        let submission = self.submit(accesses)?;
        // SAFETY: the graph keeps the function until its last replay has finished.
        unsafe { submission.raw().launch_host_function(&node.function)? };
        capture.nodes.lock().host_nodes.push(node);
        Ok(())
    }
}

/// Host work in a graph.
pub(super) struct HostNode {
    function: HostFunction,
    /// One for each call that replays have queued, oldest first. Replays never overlap.
    calls: Arc<Mutex<VecDeque<Arc<Fallible>>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl HostNode {
    fn new(driver: &Driver, work: impl FnMut() + Send + 'static) -> Self {
        let calls = Arc::<Mutex<VecDeque<Arc<Fallible>>>>::default();
        let queued = calls.clone();
        let work = Mutex::new(work);
        let function = HostFunction::new(driver, move || {
            // There is none for a launch through the raw handle.
            let call = lock(&queued).pop_front();
            run_noting_panic(call.as_deref(), &mut *lock(&work));
        });
        Self { function, calls }
    }

    /// Call before each replay.
    pub(super) fn expect_call(&self, stream: &Stream) {
        lock(&self.calls).push_back(stream.timeline().begin_fallible());
        self.function.expect_call();
    }

    /// Undoes [`HostNode::expect_call`], after a replay that failed.
    pub(super) fn cancel_call(&self) {
        if let Some(call) = lock(&self.calls).pop_back() {
            call.succeed();
        }
        self.function.cancel_call();
    }
}

fn run_noting_panic(call: Option<&Fallible>, work: impl FnOnce()) {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let Some(call) = call else { return };
    let Err(payload) = &outcome else { return call.succeed() };
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    call.fail(|| {
        format!(
            "work on the host panicked ({text}); its buffer may be half written, so write that again, \
             and repeat the work that used it"
        )
    });
}

fn host_address<T: Pod>(buffer: &ViewMut<'_, T>) -> Result<DevicePtr> {
    let allocation = buffer.allocation();
    if allocation.size() == 0 {
        return Ok(DevicePtr::from_raw(align_of::<T>() as u64));
    }
    if buffer.kind() != MemoryKind::Pinned {
        return Err(Error::of(ErrorKind::NotSupported, "work on the host takes a pinned buffer"));
    }
    let offset = buffer.start().as_raw() - allocation.start().as_raw();
    Ok(allocation.host_address().byte_add(offset as usize))
}
