//! Learning of finished work without blocking a thread.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::{Event, Stream};
use crate::base::{Epoch, Error, Mutex, Rank, Result, TaskKey};
use crate::context::Fallible;

/// A future that is ready once some GPU work has finished.
///
/// It works on any executor: the driver's own thread wakes the task. It borrows nothing, so
/// dropping or forgetting it affects neither the work nor its buffers. It holds its [`Stream`], so
/// keep the device open elsewhere if dropping it must never wait.
///
/// That thread takes about 70 µs to wake a task, where a blocking wait takes 7. For work that is
/// about to end, such as a decode step, call [`Stream::synchronize`] on a thread of its own, or poll
/// [`Stream::is_idle`] between yields to the executor.
///
/// ```
/// # use cuda_core::{Result, Stream};
/// async fn clear(stream: &Stream) -> Result<()> {
///     let zeros = stream.zeros::<f32>(1 << 20)?;
///     stream.completion()?.await
/// }
/// # cuda_test_utils::block_on(clear(&cuda_test_utils::stream()))?;
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a future does nothing unless it is awaited"]
pub struct Completion {
    progress: Arc<Mutex<CompletionState>>,
    /// Keeps the context, and so the callback, alive.
    stream: Stream,
    /// That of the work that it stands for.
    epoch: Epoch,
    /// What an event's work depends on. Unlike a stream, an event reports a failure each time.
    dependencies: Vec<Arc<Fallible>>,
}

static_assertions::assert_impl_all!(Completion: Send, Sync, Unpin);

#[derive(Debug, Default)]
struct CompletionState {
    outcome: Option<cuda_driver::Result<()>>,
    waker: Option<Waker>,
}

impl Stream {
    /// Runs `callback` on a driver thread after the work queued so far, and before later work.
    ///
    /// It runs exactly once, and is given the error if that work failed. A panic in it goes no
    /// further. It must not wait for GPU work. Calls that reach the driver from inside it are
    /// refused. It may drop anything: what needs the driver is freed by another thread's later call,
    /// before any figure could count it or any request be refused for lack of it.
    ///
    /// # Errors
    /// [`ErrorKind::Capture`](crate::ErrorKind::Capture) in a capture.
    pub fn add_callback(&self, callback: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        self.check_suits_closure()?;
        self.driver().check_process()?;
        // The stream's next wait reports a failure too, since a callback may ignore it.
        let dependencies = self.timeline().ticket().dependencies();
        self.queue().add_callback(move |outcome| {
            let outcome = outcome.map_err(Error::from);
            callback(outcome.and_then(|()| dependencies.iter().try_for_each(|work| work.check())));
        })
    }

    /// A future for the work queued so far.
    pub fn completion(&self) -> Result<Completion> {
        self.completion_after(|| ())
    }

    pub(crate) fn completion_after(
        &self,
        on_success: impl FnOnce() + Send + 'static,
    ) -> Result<Completion> {
        let progress = Arc::new(Mutex::new(Rank::Completion, CompletionState::default()));
        let shared = Arc::downgrade(&progress);
        let epoch = self.timeline().now();
        self.queue().add_callback(move |outcome| {
            outcome.is_ok().then(on_success);
            let waker = shared.upgrade().and_then(|progress| {
                let mut progress = progress.lock();
                progress.outcome = Some(outcome);
                progress.waker.take()
            });
            if let Some(waker) = waker {
                waker.wake();
            }
        })?;
        Ok(Completion { progress, stream: self.clone(), epoch, dependencies: Vec::new() })
    }
}

impl Event {
    /// A future for the work that the event marks now. It holds up no stream of yours.
    pub fn completion(&self) -> Result<Completion> {
        let watcher = self.device().new_stream()?;
        watcher.wait_event(self)?;
        let completion = watcher.completion_after(self.progress_note())?;
        Ok(Completion { dependencies: self.dependencies.clone(), ..completion })
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let waker = context.waker().clone();
        self.stream.timeline().note_awaiter(TaskKey::of(&waker));
        let mut progress = self.progress.lock_unless_forked(self.stream.driver())?;
        match progress.outcome.clone() {
            Some(outcome) => {
                drop(progress);
                // Destroys the dropped pools that only the callback kept, which it could not do.
                self.stream.driver().keeping_pools(|| ());
                self.stream.gpu().shared().run_deferred();
                outcome?;
                self.stream.timeline().report_failure(self.epoch)?;
                Poll::Ready(self.dependencies.iter().try_for_each(|work| work.check()))
            }
            None => {
                let stale = progress.waker.replace(waker);
                drop(progress);
                drop(stale);
                Poll::Pending
            }
        }
    }
}
