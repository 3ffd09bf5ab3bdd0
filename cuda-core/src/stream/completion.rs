//! Learning of finished work without blocking a thread.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use crate::sync::lock;
use crate::{Error, Event, Result, Stream};

/// A future that is ready once some GPU work has finished.
///
/// It works on any executor: the driver's own thread wakes the task. It borrows nothing, so
/// dropping or forgetting it affects neither the work nor its buffers. It holds its [`Stream`], so
/// keep the device open elsewhere if dropping it must never wait.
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
    progress: Arc<Mutex<Progress>>,
    /// Keeps the context, and so the callback, alive.
    stream: Stream,
}

static_assertions::assert_impl_all!(Completion: Send, Sync, Unpin);

#[derive(Debug, Default)]
struct Progress {
    outcome: Option<cuda_driver::Result<()>>,
    waker: Option<Waker>,
}

impl Stream {
    /// Runs `callback` on a driver thread after the work queued so far, and before later work.
    ///
    /// It runs exactly once, and is given the error if that work failed. A panic in it goes no
    /// further. It must not wait for GPU work. Calls that reach the driver from inside it are
    /// refused, so what it drops may be leaked: send buffers and streams to another thread.
    ///
    /// # Errors
    /// [`ErrorKind::Capture`](crate::ErrorKind::Capture) in a capture.
    pub fn add_callback(&self, callback: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        self.queue().check_runs()?;
        Ok(self.queue().raw().add_callback(|outcome| callback(outcome.map_err(Error::from)))?)
    }

    /// A future for the work queued so far.
    pub fn completion(&self) -> Result<Completion> {
        self.queue().check_runs()?;
        let progress = Arc::<Mutex<Progress>>::default();
        let shared = Arc::downgrade(&progress);
        self.queue().raw().add_callback(move |outcome| {
            let waker = shared.upgrade().and_then(|progress| {
                let mut progress = lock(&progress);
                progress.outcome = Some(outcome);
                progress.waker.take()
            });
            if let Some(waker) = waker {
                waker.wake();
            }
        })?;
        Ok(Completion { progress, stream: self.clone() })
    }
}

impl Event {
    /// A future for the work that the event marks now. It holds up no stream of yours.
    pub fn completion(&self) -> Result<Completion> {
        let watcher = self.device().new_stream()?;
        watcher.wait_event(self)?;
        watcher.completion()
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.stream.driver().check_process()?;
        let waker = context.waker().clone();
        let mut progress = lock(&self.progress);
        match progress.outcome.clone() {
            Some(outcome) => {
                drop(progress);
                // Destroys the dropped pools that only the callback kept, which it could not do.
                self.stream.driver().keeping_pools(|| ());
                Poll::Ready(Ok(outcome?))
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
