//! Downloads that block no thread.
#![allow(unsafe_code)]

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytemuck::Pod;

use crate::backing::{KeptBytes, with_room_for};
use crate::base::{MIB, Mutex, Rank, Result};
use crate::memory::{Use, View};
use crate::ops::reach::{Engine, Route};
use crate::runtime::{Completion, Stream};

/// A longer download passes through its chunk in pieces.
const CHUNK: usize = 2 * MIB;
/// Each takes two places in the stream's queue, and the host blocks when that is full.
const MOST_PIECES: usize = 256;

/// Its length is zero until every piece has arrived.
type Target<T> = Arc<Mutex<Vec<T>>>;

impl Stream {
    /// Queues a download, and returns a future for its elements.
    ///
    /// Like a [`Completion`], it borrows nothing and works on any executor. The buffer may be changed
    /// or dropped at once, and so may the future.
    ///
    /// The driver's thread does the host's copying, and holds up the stream meanwhile. For bulk data,
    /// [`Stream::copy`] to a pinned buffer and await [`Stream::completion`].
    ///
    /// ```
    /// # let stream = cuda_test_utils::stream();
    /// let count = stream.upload(&[7u32])?;
    /// let arrival = stream.download_async(&count)?;
    /// assert_eq!(cuda_test_utils::block_on(arrival)?, [7]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`Stream::download`].
    pub fn download_async<'a, T: Pod + Send>(
        &self,
        source: impl Into<View<'a, T>>,
    ) -> Result<DownloadFuture<T>> {
        let source = source.into();
        self.queue().check_runs()?;
        let _claim = self.gpu().claim_vector(source.byte_len())?;
        let target = Arc::new(Mutex::new(Rank::Transfer, with_room_for(source.len())?));
        let arrival = self.queue_download(source, &target)?;
        Ok(DownloadFuture { arrival, target, len: source.len() })
    }

    /// `target` has room for the source's elements.
    fn queue_download<T: Pod + Send>(
        &self,
        source: View<'_, T>,
        target: &Target<T>,
    ) -> Result<Completion> {
        let bytes = source.byte_len();
        if bytes == 0 {
            return self.completion();
        }
        let route = self.route(Engine::Copy, [(source.allocation(), Use::Read)])?;
        if let Route::Blocked(operand) = route {
            return self.detour(operand, |there| there.queue_download(source, target));
        }
        let piece = bytes.min(CHUNK.max(bytes.div_ceil(MOST_PIECES)));
        let chunk = Arc::new(self.device().staging().chunk_to_await(piece)?);
        let unload = |offset: usize| {
            let chunk = chunk.clone();
            let target = Arc::downgrade(target);
            move || {
                let Some(target) = target.upgrade() else { return };
                // SAFETY: the copy of this piece has finished, and the next waits for this callback.
                // The vector has room for it at that offset.
                unsafe {
                    let to = target.lock().as_mut_ptr().cast::<u8>().add(offset);
                    to.copy_from_nonoverlapping(
                        chunk.address().as_host(),
                        piece.min(bytes - offset),
                    );
                }
            }
        };
        let submission = self.submit_long(source.access())?;
        let queue_all = || {
            let mut offset = 0;
            loop {
                let from = source.start().byte_add(offset);
                // SAFETY: the read is declared, and the callback that follows keeps the chunk.
                unsafe { submission.raw().copy(from, chunk.address(), piece.min(bytes - offset))? };
                let unload = unload(offset);
                offset += piece;
                if offset >= bytes {
                    return self.completion_after(unload);
                }
                self.queue().add_callback(move |outcome| outcome.map_or((), |()| unload()))?;
            }
        };
        // A copy may have been queued with no callback after it.
        queue_all().inspect_err(|_| self.keep_until_idle(chunk.clone()))
    }

    fn keep_until_idle(&self, chunk: Arc<KeptBytes>) {
        if self.gpu().enter().and_then(|entered| self.queue().synchronize(&entered)).is_err() {
            std::mem::forget(chunk);
        }
    }
}

/// A future for the elements of [`Stream::download_async`].
#[derive(Debug)]
#[must_use = "a future does nothing unless it is awaited"]
pub struct DownloadFuture<T> {
    arrival: Completion,
    target: Target<T>,
    len: usize,
}

static_assertions::assert_impl_all!(DownloadFuture<f32>: Send, Sync, Unpin);

impl<T: Pod> Future for DownloadFuture<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.arrival).poll(context).map_ok(|()| {
            let mut elements = std::mem::take(&mut *self.target.lock());
            // SAFETY: the last callback has run after all the others, so each element has been
            // written, and any bits are a `T`. A second poll finds a length of zero.
            unsafe { elements.set_len(std::mem::take(&mut self.len)) };
            elements
        })
    }
}
