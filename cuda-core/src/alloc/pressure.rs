//! A chance to make room before an allocation fails.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::base::{Error, ErrorKind, MemoryKind, Result, Usage, call_hook};
use crate::memory::{Allocation, MemoryResource};
use crate::runtime::Stream;

type Callback = dyn Fn(&Pressure<'_>) -> Result<Relief> + Send + Sync;

/// Calls back when its resource is out of memory, so that the program can free or spill.
///
/// The callback runs on the allocating thread, with none of this crate's locks held: it may drop
/// buffers, copy them and allocate. If it runs short through this same adaptor, it gets the error
/// rather than another call. If it panics, the request fails as out of memory.
///
/// ```
/// use std::sync::{Arc, Mutex};
/// use cuda_core::{Budget, Buffer, MemoryResource, OnPressure, Relief};
///
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let cache = Arc::new(Mutex::new(Vec::<Buffer<u8>>::new()));
/// let evictable = cache.clone();
/// let memory = OnPressure::new(Budget::new(device.clone(), 4096), move |_| {
///     let evicted = evictable.lock().unwrap().pop();
///     if evicted.is_some() { Relief::Retry } else { Relief::GiveUp }
/// });
/// for _ in 0..10 {
///     let entry = memory.alloc(&stream, 1024)?;
///     cache.lock().unwrap().push(entry);
/// }
/// assert_eq!(cache.lock().unwrap().len(), 4);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct OnPressure<R> {
    resource: R,
    callback: Arc<Callback>,
    max_retries: usize,
}

static_assertions::assert_impl_all!(OnPressure<super::Pool>: Send, Sync);

/// A request that has just run out of memory.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pressure<'a> {
    /// The size of the request.
    pub requested: usize,
    /// How often the callback has been called for this request already.
    pub retries: usize,
    /// The stream that the memory is for.
    pub stream: &'a Stream,
    /// If a budget refused: its [label](crate::Budget::label), or else the nearest above it.
    pub budget: Option<&'a str>,
    /// What the caller will get if no room is made. See [`Error::out_of_memory`].
    pub error: &'a Error,
}

/// The answer to [`Pressure`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Relief {
    /// Some room was made.
    Retry,
    /// There is nothing left to free.
    GiveUp,
}

impl<R> OnPressure<R> {
    /// Tries each request that runs out of memory again, for as long as `callback` says so.
    pub fn new(
        resource: R,
        callback: impl Fn(&Pressure<'_>) -> Relief + Send + Sync + 'static,
    ) -> Self {
        Self::fallible(resource, move |pressure| Ok(callback(pressure)))
    }

    /// Like [`OnPressure::new`], for a callback that can fail. The request then fails with its error.
    pub fn fallible(
        resource: R,
        callback: impl Fn(&Pressure<'_>) -> Result<Relief> + Send + Sync + 'static,
    ) -> Self {
        Self { resource, callback: Arc::new(callback), max_retries: 1024 }
    }

    /// How often one request is tried again at most. The default is 1024.
    #[must_use]
    pub fn max_retries(self, max_retries: usize) -> Self {
        Self { max_retries, ..self }
    }

    /// The resource underneath.
    pub fn inner(&self) -> &R {
        &self.resource
    }

    fn relieve(&self, pressure: &Pressure<'_>) -> Result<Relief> {
        call_hook(&self.callback, |callback| callback(pressure)).unwrap_or(Ok(Relief::GiveUp))
    }
}

impl<R: MemoryResource> MemoryResource for OnPressure<R> {
    fn allocate(&self, stream: &Stream, bytes: NonZeroUsize) -> Result<Allocation> {
        for retries in 0..self.max_retries {
            let error = match self.resource.allocate(stream, bytes) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
                outcome => return outcome,
            };
            let budget = error.out_of_memory().and_then(|report| report.budget.as_deref());
            let pressure =
                Pressure { requested: bytes.get(), retries, stream, budget, error: &error };
            if self.relieve(&pressure)? == Relief::GiveUp {
                return Err(error);
            }
        }
        self.resource.allocate(stream, bytes)
    }

    fn kind(&self) -> MemoryKind {
        self.resource.kind()
    }

    fn usage(&self) -> Result<Usage> {
        self.resource.usage()
    }

    fn trim(&self) -> Result<usize> {
        self.resource.trim()
    }
}

impl<R: fmt::Debug> fmt::Debug for OnPressure<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OnPressure").field(&self.resource).finish()
    }
}
