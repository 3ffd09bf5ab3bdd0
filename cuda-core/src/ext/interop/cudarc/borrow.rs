//! cudarc's streams and slices, as streams and views of this crate.
#![allow(unsafe_code)]

use std::sync::Arc;

use ::cudarc::driver::sys::CUdeviceptr;
use ::cudarc::driver::{CudaContext, CudaStream, CudaView, CudaViewMut, DeviceSlice, SyncOnDrop};
use bytemuck::Pod;
use cuda_driver::DevicePtr;

use super::super::with_foreign;
use super::{SharedStream, call_cudarc, check_context};
use crate::base::Result;
use crate::memory::{View, ViewMut};
use crate::runtime::{Device, Stream};

impl SharedStream {
    /// Shares a stream of cudarc's, which is kept for as long as anything here needs it.
    ///
    /// While cudarc is capturing it, this crate refuses work on it. Begin such a capture only while
    /// no other thread is using the stream, or allocating or trimming where it has freed memory.
    ///
    /// It may be the per-thread default stream, as a candle device's is: see
    /// [`Device::adopt_stream`].
    ///
    /// # Errors
    /// The stream is not in `device`'s primary context.
    pub fn adopt(device: &Device, stream: &Arc<CudaStream>) -> Result<Self> {
        check_context(device, stream.context())?;
        // SAFETY: the stream lives as long as its `Arc`, which is the owner.
        let ours = unsafe { device.adopt_stream(stream.cu_stream().cast(), stream.clone())? };
        Ok(Self { theirs: stream.clone(), home: stream.clone(), ours })
    }

    /// Shares a stream of this crate's. Prefer [`SharedStream::adopt`], which is safe.
    ///
    /// Given the stream of a capture's closure, it records cudarc's calls in the graph, which holds
    /// and orders the buffers that are lent to them. For cuBLAS, the `cublas` feature has `Blas`.
    ///
    /// # Errors
    /// `context` is not that of the stream's device.
    ///
    /// # Safety
    /// cudarc can neither keep `stream` alive nor count it among its own. So:
    /// - `stream` outlives every cudarc object made from [`SharedStream::cudarc`], slices included.
    /// - cudarc neither begins nor ends a capture of it.
    /// - What a graph records of cudarc's own, such as slices and modules, outlives that graph. Those
    ///   slices have event tracking off, and the caller orders them against its replays.
    /// - Unless `context` has a stream from its own `new_stream`, the caller orders the cudarc
    ///   slices that move between this stream and another.
    pub unsafe fn export(stream: &Stream, context: &Arc<CudaContext>) -> Result<Self> {
        check_context(stream.device(), context)?;
        stream.begin()?;
        // SAFETY: the stream is in that context, and the caller keeps it alive.
        let theirs = unsafe { context.wrap_borrowed_stream(stream.as_raw().cast()) };
        Ok(Self { home: theirs.clone(), theirs, ours: stream.clone() })
    }

    /// Runs `work` on a view of cudarc's memory, after cudarc's earlier writes.
    ///
    /// The view may be used on any stream. cudarc's later writes, and its free, come after those
    /// uses. A graph that captured the view refuses replays once this has returned.
    ///
    /// # Errors
    /// The error of `work`, or the slice is on another device.
    pub fn with_view<T: Pod, R>(
        &self,
        slice: CudaView<'_, T>,
        work: impl FnOnce(View<'_, T>) -> Result<R>,
    ) -> Result<R> {
        let home = slice.stream().clone();
        let len = slice.len();
        // SAFETY: these are the slice's own, and `work` can only read.
        unsafe {
            self.borrow(&home, len, || slice.view_ptr(&self.theirs), |view| work(view.view()))
        }
    }

    /// Like [`SharedStream::with_view`], to write.
    pub fn with_view_mut<T: Pod, R>(
        &self,
        slice: CudaViewMut<'_, T>,
        work: impl FnOnce(ViewMut<'_, T>) -> Result<R>,
    ) -> Result<R> {
        let home = slice.stream().clone();
        let len = slice.len();
        // SAFETY: these are the slice's own, and it is borrowed mutably.
        unsafe { self.borrow(&home, len, || slice.view_ptr_mut(&self.theirs), work) }
    }

    /// # Safety
    /// `acquire` gives `len` elements of a borrowed slice, for the use that `work` makes of them on
    /// this stream. The slice belongs to `home`.
    unsafe fn borrow<'s, T: Pod, R>(
        &'s self,
        home: &'s CudaStream,
        len: usize,
        acquire: impl FnOnce() -> (CUdeviceptr, SyncOnDrop<'s>),
        work: impl FnOnce(ViewMut<'_, T>) -> Result<R>,
    ) -> Result<R> {
        let device = self.ours.device();
        check_context(device, home.context())?;
        self.ours.queue().check_runs()?;
        // cudarc's own events may be switched off, so the slice's stream is joined both ways too.
        self.join(&self.theirs, home)?;
        let (address, guard) = call_cudarc(device, || {
            let acquired = acquire();
            self.theirs.context().check_err().map(|()| acquired)
        })?;
        let _return = Return { shared: self, home, guard: Some(guard) };
        // SAFETY: this stream is after cudarc's uses, and `Return` puts its later ones after ours.
        unsafe { with_foreign(&self.ours, DevicePtr::from_raw(address), len, work) }
    }
}

/// Tells cudarc that the slice was in use up to this point in the shared stream.
struct Return<'s> {
    shared: &'s SharedStream,
    home: &'s CudaStream,
    guard: Option<SyncOnDrop<'s>>,
}

impl Drop for Return<'_> {
    fn drop(&mut self) {
        let SharedStream { ours, theirs, .. } = self.shared;
        let recorded = call_cudarc(ours.device(), || {
            self.guard = None;
            theirs.context().check_err()
        });
        if let Err(error) = recorded.and_then(|()| self.shared.join(self.home, theirs)) {
            // The memory is not ours to leak, so the host waits.
            _ = ours.synchronize();
            ours.gpu().report(Err(error));
        }
    }
}
