//! Working beside [cudarc](https://docs.rs/cudarc), a buffer at a time.
//!
//! Both libraries use a device's primary context. A [`SharedStream`] is one stream under both its
//! names: it lends buffers to cudarc's launches and libraries, and borrows cudarc's slices.
//!
//! ```
//! use cuda_core::interop::cudarc::SharedStream;
//!
//! # let device = cuda_test_utils::device();
//! # if device.rig().machine().is_some() { return Ok(()); }
//! let shared = SharedStream::adopt(&device, &device.to_cudarc()?.new_stream()?)?;
//! let ours = shared.stream().upload(&[1u32, 2, 3])?;
//! let theirs = shared.cudarc().clone_dtod(&shared.lend(&ours)?)?;
//! let values = shared.with_view(theirs.as_view(), |view| shared.stream().download(view))?;
//! assert_eq!(values, [1, 2, 3]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(feature = "cublas")]
mod blas;
mod borrow;
mod lend;
#[cfg(feature = "nccl")]
mod nccl;

use std::sync::Arc;

use ::cudarc::driver::sys::CUresult;
use ::cudarc::driver::{CudaContext, CudaStream, DriverError};
#[cfg(feature = "cublas")]
pub use blas::{Blas, BlasCalls};
pub use lend::{Lent, LentMut};
#[cfg(feature = "nccl")]
pub use nccl::{Nccl, NcclRank};

use cuda_driver::Driver;

use crate::base::{Error, ErrorKind, Result};
use crate::runtime::{Device, Stream};

impl Device {
    /// The device of a cudarc context.
    ///
    /// # Errors
    /// The context is not its device's primary one.
    pub fn from_cudarc(context: &CudaContext) -> Result<Self> {
        let device = Self::open(context.ordinal())?;
        check_context(&device, context).map(|()| device)
    }

    /// A new cudarc handle on this device's context. cudarc orders only the streams and slices that
    /// come from one handle, so make one and keep it.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] unless the device runs on the system's driver, as cudarc does.
    pub fn to_cudarc(&self) -> Result<Arc<CudaContext>> {
        self.driver().check_process()?;
        let ordinal = self.id().ordinal();
        // cudarc would panic where there is no driver.
        let system = Driver::load().and_then(|driver| driver.device(ordinal)?.primary_context());
        if !system.is_ok_and(|system| system.as_raw() == self.context().as_raw()) {
            let reason = "cudarc calls the system's driver, but this device belongs to another";
            return Err(Error::of(ErrorKind::NotSupported, reason));
        }
        call_cudarc(self, || CudaContext::new(ordinal))
    }
}

/// One stream, as this crate and as cudarc know it. Clones are cheap.
#[derive(Debug, Clone)]
pub struct SharedStream {
    theirs: Arc<CudaStream>,
    /// What a lent buffer gives as its stream. It is another where safe code must not get `theirs`.
    home: Arc<CudaStream>,
    ours: Stream,
}

static_assertions::assert_impl_all!(SharedStream: Send, Sync);

impl SharedStream {
    /// The stream, for this crate's calls.
    pub fn stream(&self) -> &Stream {
        &self.ours
    }

    /// The stream, for cudarc's calls.
    pub fn cudarc(&self) -> &Arc<CudaStream> {
        &self.theirs
    }

    /// Makes `later` wait for what `earlier` has queued so far.
    fn join(&self, later: &CudaStream, earlier: &CudaStream) -> Result<()> {
        if later == earlier {
            return Ok(());
        }
        call_cudarc(self.ours.device(), || later.join(earlier))
    }
}

fn check_context(device: &Device, context: &CudaContext) -> Result<()> {
    if context.cu_ctx().cast() == device.context().as_raw() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "cudarc's context, on device {}, is not the primary context of {device:?}",
        context.ordinal()
    )))
}

/// cudarc leaves its context current, so the thread's own is put back afterwards.
fn call_cudarc<R>(device: &Device, call: impl FnOnce() -> Result<R, DriverError>) -> Result<R> {
    device.context().with_current(call)?.map_err(Error::from)
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let is_short = error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        Self::new(if is_short { ErrorKind::OutOfMemory } else { ErrorKind::Other }, error)
    }
}
