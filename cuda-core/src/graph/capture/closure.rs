//! Which streams a capture's closure may give work to.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::Capture;
use crate::base::{Error, ErrorKind, Result, RwGuard, is_in_hook};
use crate::runtime::Stream;

thread_local! {
    /// Whether `INNERMOST` is set. It is cheaper to read, since it has no destructor.
    static IS_IN_CLOSURE: Cell<bool> = const { Cell::new(false) };
    /// The capture of the innermost closure that this thread is running.
    static INNERMOST: RefCell<Option<Arc<Capture>>> = const { RefCell::new(None) };
}

fn with_innermost<R>(capture: Option<Arc<Capture>>, work: impl FnOnce() -> R) -> R {
    struct Restore(Option<Arc<Capture>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_IN_CLOSURE.set(self.0.is_some());
            INNERMOST.replace(self.0.take());
        }
    }
    if capture.is_none() && !IS_IN_CLOSURE.get() {
        return work();
    }
    IS_IN_CLOSURE.set(capture.is_some());
    let _restore = Restore(INNERMOST.replace(capture));
    work()
}

impl Capture {
    /// The capture of the innermost closure that this thread is running.
    pub(crate) fn innermost() -> Option<Arc<Self>> {
        if IS_IN_CLOSURE.get() { INNERMOST.with_borrow(Clone::clone) } else { None }
    }

    /// Runs the user's closure, which records.
    pub(crate) fn run_closure<R>(self: &Arc<Self>, closure: impl FnOnce() -> R) -> R {
        with_innermost(Some(self.clone()), closure)
    }

    /// Like [`Capture::enter`], for what the user asks for.
    pub(crate) fn begin_operation(&self) -> Result<RwGuard<'_>> {
        self.outside().driver().check_thread()?;
        self.check_not_around_closure()?;
        self.enter()
    }

    pub(super) fn check_not_around_closure(&self) -> Result<()> {
        let is_around = |inner: &Arc<Self>| inner.ancestors().any(|it| std::ptr::eq(&**it, self));
        if IS_IN_CLOSURE.get() && INNERMOST.with_borrow(|it| it.as_ref().is_some_and(is_around)) {
            return Err(Error::of(
                ErrorKind::Capture,
                "inside the body of a conditional node, use the stream that its closure is given",
            ));
        }
        Ok(())
    }
}

impl Stream {
    /// Runs `work` as if this thread were in no capture's closure, so that it may use any stream.
    /// What it queues runs once, now, and is not part of the graph.
    ///
    /// `work` is given an ordinary stream: this one, unless it is a capture's.
    ///
    /// ```
    /// # let stream = cuda_test_utils::stream();
    /// let mut output = stream.zeros::<u32>(3)?;
    /// let mut graph = cuda_core::Graph::capture(stream.device(), |capture| {
    ///     let table = capture.outside_capture(|now| now.upload(&[1, 2, 3]))?;
    ///     capture.copy(&table, &mut output)
    /// })?;
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&output)?, [1, 2, 3]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    pub fn outside_capture<R>(&self, work: impl FnOnce(&Stream) -> R) -> R {
        with_innermost(None, || work(self.outside()))
    }

    /// Fails if work queued here would be missing from the graph that this thread is recording.
    #[inline(always)]
    pub(crate) fn check_suits_closure(&self) -> Result<()> {
        if IS_IN_CLOSURE.get() { self.check_is_of_innermost() } else { Ok(()) }
    }

    #[cold]
    fn check_is_of_innermost(&self) -> Result<()> {
        let is_ours = |innermost: &Option<Arc<Capture>>| {
            innermost.as_ref().zip(self.capture()).is_some_and(|(it, ours)| Arc::ptr_eq(it, ours))
        };
        // A hook or a spill store that makes room is no part of the closure that it interrupts.
        if INNERMOST.with_borrow(is_ours) || is_in_hook() || self.timeline().serves_all_users() {
            return Ok(());
        }
        Err(Error::of(
            ErrorKind::Capture,
            "inside a capture's closure, work on another stream would be missing from every replay; \
             use the closure's stream, or `outside_capture` to run the work once, on purpose",
        ))
    }
}
