//! Threads that stay ready for transfers.

use std::fs::File;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use bytemuck::Pod;
use cuda_driver::Driver;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::files::with_views;
use crate::backing::{MOST_THREADS, Threads};
use crate::base::{Error, ErrorKind, Result};
use crate::memory::{View, ViewMut};
use crate::runtime::{Device, Stream};

/// Threads that share the host's copying in uploads and downloads, and that end when this is dropped.
///
/// [`Stream::upload_into`] and [`Stream::download_into`] start threads for each call, which takes
/// much of the time of a transfer of a few MiB. These are started once. Any threads and streams may
/// use them, one transfer at a time. One that finds them busy starts its own instead of waiting.
///
/// ```
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let threads = cuda_core::CopyThreads::new(&device)?;
/// let (mut batch, mut on_device) = (vec![7u8; 4 << 20], stream.alloc(4 << 20)?);
/// threads.upload_into(&stream, &batch, &mut on_device)?;
/// threads.download_into(&stream, &on_device, &mut batch)?;
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug)]
pub struct CopyThreads {
    /// Taken by the drop.
    pool: Option<ThreadPool>,
    handles: Vec<JoinHandle<()>>,
    is_busy: AtomicBool,
    driver: Driver,
}

/// One transfer's hold on the threads.
struct BusyGuard<'a>(&'a AtomicBool);

impl Drop for BusyGuard<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

static_assertions::assert_impl_all!(CopyThreads: Send, Sync);

impl CopyThreads {
    /// Starts as many as fill PCIe together with the caller, or as the host has other cores.
    pub fn new(device: &Device) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let others = NonZeroUsize::new(cores.min(MOST_THREADS) - 1);
        Self::with_count(device, others.unwrap_or(NonZeroUsize::MIN))
    }

    /// Starts `count` threads.
    pub fn with_count(device: &Device, count: NonZeroUsize) -> Result<Self> {
        device.driver().check_process()?;
        let mut threads = Self {
            pool: None,
            handles: Vec::new(),
            is_busy: false.into(),
            driver: device.driver().clone(),
        };
        let builder = ThreadPoolBuilder::new().num_threads(count.get()).spawn_handler(|worker| {
            let builder = thread::Builder::new().name("ferrule-copy".into());
            builder.spawn(|| worker.run()).map(|handle| threads.handles.push(handle))
        });
        threads.pool = Some(builder.build().map_err(|error| Error::new(ErrorKind::Other, error))?);
        Ok(threads)
    }

    /// [`Stream::upload_into`], on these threads.
    pub fn upload_into<'a, T: Pod>(
        &self,
        stream: &Stream,
        source: &[T],
        target: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.with_threads(|threads| stream.upload_by(threads, source, target.into()))
    }

    /// [`Stream::download_into`], on these threads.
    pub fn download_into<'a, T: Pod>(
        &self,
        stream: &Stream,
        source: impl Into<View<'a, T>>,
        target: &mut [T],
    ) -> Result<()> {
        self.with_threads(|threads| stream.download_by(threads, source.into(), target))
    }

    /// [`Stream::read_file`], on these threads.
    pub fn read_file<'t, T: Pod>(
        &self,
        stream: &Stream,
        file: &File,
        ranges: impl IntoIterator<Item = (u64, impl Into<ViewMut<'t, T>>)>,
    ) -> Result<()> {
        let ranges = with_views(ranges);
        self.with_threads(|threads| stream.read_file_by(threads.for_reading(), file, &ranges))
    }

    /// [`Stream::write_file`], on these threads.
    pub fn write_file<'s, T: Pod>(
        &self,
        stream: &Stream,
        file: &File,
        ranges: impl IntoIterator<Item = (u64, impl Into<View<'s, T>>)>,
    ) -> Result<()> {
        let ranges = with_views(ranges);
        self.with_threads(|threads| stream.write_file_by(threads, file, &ranges))
    }

    fn with_threads(&self, transfer: impl FnOnce(Threads<'_>) -> Result<()>) -> Result<()> {
        self.driver.check_process()?;
        // The other transfer's stream may be waiting for something that follows this one.
        if self.is_busy.swap(true, Ordering::Relaxed) {
            return transfer(Threads::Scoped);
        }
        let _in_use = BusyGuard(&self.is_busy);
        transfer(self.pool.as_ref().map_or(Threads::Scoped, Threads::Pool))
    }
}

impl Drop for CopyThreads {
    fn drop(&mut self) {
        let pool = self.pool.take();
        let handles = std::mem::take(&mut self.handles);
        if self.driver.is_forked() {
            return std::mem::forget((pool, handles));
        }
        drop(pool);
        // A thread that ends may call into the driver, which a callback must not wait for.
        if !self.driver.is_in_callback() {
            for handle in handles {
                _ = handle.join();
            }
        }
    }
}
