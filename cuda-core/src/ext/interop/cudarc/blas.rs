//! cuBLAS on this crate's streams, and in its graphs.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Deref;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, PoisonError};

use ::cudarc::cublas::result::CublasError;
use ::cudarc::cublas::{CudaBlas, sys};
use ::cudarc::driver::CudaStream;
use bytemuck::Pod;

use super::{Lent, LentMut, SharedStream};
use crate::base::{Error, ErrorKind, MIB, MemoryKind, Result};
use crate::context::{Blocking, DeferredDrop, DeviceState, Entered, Need, Teardown};
use crate::fit::ALIGNMENT;
use crate::memory::{Buffer, View, ViewMut};
use crate::runtime::{Device, Stream};

/// What cuBLAS's manual recommends from Hopper on.
const WORKSPACE: usize = 32 * MIB;
/// With less than this free, a handle that cannot be made is put down to a lack of memory.
const NEARLY_FULL: usize = 512 * MIB;

/// A cuBLAS handle with a workspace, for any stream of its device, a capture's included.
///
/// Without a workspace, a captured call takes the driver's graph memory, and so twice the device's
/// memory in address space. Each call counts as writing the workspace, so calls and graphs that use
/// one `Blas` run one after another. Give each worker its own.
///
/// ```no_run
/// use cuda_core::{Graph, interop::cudarc::Blas};
/// use cudarc::cublas::Gemm;
/// # fn main() -> cuda_core::Result<()> {
/// # let device = cuda_core::Device::open(0)?;
/// # let stream = device.new_stream()?;
/// # let (a, b, mut c) = (stream.zeros::<f32>(1)?, stream.zeros(1)?, stream.zeros(1)?);
/// # let config: cudarc::cublas::GemmConfig<f32> = unimplemented!();
/// let mut blas = Blas::new(&device)?;
/// let mut graph = Graph::capture(&device, |capture| {
///     blas.on(capture, |blas| {
///         // SAFETY: the dimensions are those of the buffers.
///         Ok(unsafe { blas.gemm(config, &blas.lend(&a)?, &blas.lend(&b)?, &mut blas.lend_mut(&mut c)?) }?)
///     })
/// })?;
/// graph.replay(&stream)
/// # }
/// ```
pub struct Blas {
    /// Graphs keep it too.
    handle: Arc<DeferredDrop<Handle>>,
    workspace: Buffer<u8>,
    /// What the handle is bound to between calls, so that it names no stream that may be destroyed.
    resting: Arc<CudaStream>,
}

/// A cuBLAS handle that is bound to a stream, in [`Blas::on`]. It dereferences to cudarc's.
#[derive(Debug)]
pub struct BlasCalls<'a> {
    blas: &'a CudaBlas,
    shared: &'a SharedStream,
}

struct Handle {
    /// Only the `Blas` locks it, and the drop takes it.
    blas: Mutex<Option<CudaBlas>>,
    gpu: DeviceState,
}

static_assertions::assert_impl_all!(Blas: Send, Sync);

impl Blas {
    /// A handle with a workspace of 32 MiB from the device's default resource.
    ///
    /// # Errors
    /// As [`Blas::with_workspace`].
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_workspace(device.new_stream()?.alloc(WORKSPACE)?)
    }

    /// A handle on the device of `workspace`, which is device memory that is aligned to 256 bytes.
    ///
    /// # Errors
    /// [`ErrorKind::NotFound`] if cuBLAS is not installed, and [`ErrorKind::NotSupported`] unless
    /// the device runs on the system's driver.
    pub fn with_workspace(workspace: Buffer<u8>) -> Result<Self> {
        let is_aligned = workspace.view().start().is_aligned_to(ALIGNMENT as usize);
        if workspace.is_empty() || workspace.kind() != MemoryKind::Device || !is_aligned {
            return Err(Error::invalid(
                "a workspace is device memory that is aligned to 256 bytes",
            ));
        }
        let device = workspace.home().device().clone();
        let resting = device.to_cudarc()?.default_stream();
        let gpu = device.gpu();
        let blas = gpu.with_recovery(Need::unknown("cuBLAS"), |_| create(&device, &resting))?;
        let handle = Handle { blas: Mutex::new(Some(blas)), gpu: gpu.clone() };
        Ok(Self { handle: Arc::new(gpu.deferred_drop(handle)), workspace, resting })
    }

    /// Runs `calls` with the handle bound to `stream`. In a capture they are recorded, and the graph
    /// holds and orders the buffers that are lent to them. Meanwhile other threads wait to end that
    /// capture, or to add a conditional node, a launch node or a child graph, and `calls` may add none.
    ///
    /// # Errors
    /// The error of `calls`, or the stream is on another device.
    pub fn on<R>(
        &mut self,
        stream: &Stream,
        calls: impl FnOnce(&BlasCalls<'_>) -> Result<R>,
    ) -> Result<R> {
        let _recording = stream.capture().map(|capture| capture.begin_operation()).transpose()?;
        // SAFETY: the stream is borrowed for longer than `shared` exists. cudarc's name for it goes
        // only to the handle, which gives it to nobody, and which `Bound` takes it from again.
        let shared = unsafe { SharedStream::export(stream, self.resting.context())? };
        let shared = SharedStream { home: self.resting.clone(), ..shared };
        let bytes = self.workspace.len();
        let address = self.workspace.view().start();
        let _workspace = shared.lend_mut(&mut self.workspace)?;
        if let Some(capture) = stream.capture() {
            capture.keep(&self.handle);
        }
        let mut handle = self.handle.blas.lock().unwrap_or_else(PoisonError::into_inner);
        let blas = handle.as_mut().expect("only the drop takes the handle");
        stream.device().context().with_current(|| {
            let bound = Bound { blas, resting: &self.resting };
            // SAFETY: the workspace is lent on this stream, which orders the handle's uses. Setting
            // the stream resets the workspace, so that comes second.
            unsafe {
                bound.blas.set_stream(shared.theirs.clone())?;
                sys::cublasSetWorkspace_v2(*bound.blas.handle(), address.as_host(), bytes)
                    .result()?;
            }
            calls(&BlasCalls { blas: bound.blas, shared: &shared })
        })?
    }
}

fn create(device: &Device, stream: &Arc<CudaStream>) -> Result<CudaBlas> {
    // cudarc panics where it finds no library.
    let create = || std::panic::catch_unwind(|| CudaBlas::new(stream.clone()));
    let created = device.context().with_current(create)?.map_err(|_| {
        Error::of(ErrorKind::NotFound, "cuBLAS was not found; put it on the library path")
    })?;
    // cuBLAS has several codes for a device with no room for its own code and buffers.
    let is_full = || device.memory_info().is_ok_and(|memory| memory.free < NEARLY_FULL);
    created.map_err(|error| {
        if is_full() { Error::new(ErrorKind::OutOfMemory, error) } else { error.into() }
    })
}

struct Bound<'a> {
    blas: &'a mut CudaBlas,
    resting: &'a Arc<CudaStream>,
}

impl Drop for Bound<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle makes no call until it is bound again, so a failure here is harmless.
        _ = unsafe { self.blas.set_stream(self.resting.clone()) };
    }
}

impl BlasCalls<'_> {
    /// [`SharedStream::lend`], on the stream that the handle is bound to.
    pub fn lend<'a, T: Pod>(&'a self, source: impl Into<View<'a, T>>) -> Result<Lent<'a, T>> {
        self.shared.lend(source)
    }

    /// [`SharedStream::lend_mut`], on the stream that the handle is bound to.
    pub fn lend_mut<'a, T: Pod>(
        &'a self,
        target: impl Into<ViewMut<'a, T>>,
    ) -> Result<LentMut<'a, T>> {
        self.shared.lend_mut(target)
    }
}

impl Deref for BlasCalls<'_> {
    type Target = CudaBlas;

    fn deref(&self) -> &CudaBlas {
        self.blas
    }
}

impl Teardown for Handle {
    fn blocking(&self) -> Blocking {
        Blocking::OnDevice
    }

    fn is_held_up(&self, entered: &Entered) -> bool {
        self.gpu.context(entered).without_captures(|| ()).is_none()
    }
}

impl Drop for Handle {
    /// cuBLAS waits for the whole device, which would ruin an open capture.
    fn drop(&mut self) {
        let gpu = &self.gpu;
        let blas = self.blas.get_mut().unwrap_or_else(PoisonError::into_inner);
        // cudarc panics if the call fails, as it does in a context that is lost.
        let mut destroy = || _ = std::panic::catch_unwind(AssertUnwindSafe(|| drop(blas.take())));
        let destroyed = gpu.enter().ok().and_then(|entered| {
            let context = gpu.context(&entered);
            context.without_captures(|| context.with_current(&mut destroy))
        });
        if destroyed.is_none() {
            gpu.shared().postpone(Self { blas: Mutex::new(blas.take()), gpu: gpu.clone() });
        }
        std::mem::forget(blas.take());
    }
}

impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        let is_short = error.0 == sys::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED;
        Self::new(if is_short { ErrorKind::OutOfMemory } else { ErrorKind::Other }, error)
    }
}

impl fmt::Debug for Blas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Blas").field("workspace", &self.workspace).finish_non_exhaustive()
    }
}
