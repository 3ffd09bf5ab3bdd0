use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::{CUcontext, CUctx_flags};

use crate::{Device, Driver, Error, Result};

/// A share in a context. Clones are equal, and the last one releases it.
///
/// ```
/// # let rig = cuda_test_utils::rig();
/// # let driver = rig.driver();
/// let context = driver.device(0)?.primary_context()?;
/// // Another library's calls would go here.
/// assert!(context.with_current(|| context.is_current())??);
/// assert!(!context.is_current()?);
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Context(Arc<Held>);

#[derive(Debug)]
struct Held {
    device: Device,
    raw: CUcontext,
    claim: Claim,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Claim {
    Primary,
    Created,
    Borrowed,
}

// SAFETY: a context may be current on any number of threads, and the driver locks it.
unsafe impl Send for Held {}
// SAFETY: as above.
unsafe impl Sync for Held {}

static_assertions::assert_impl_all!(Context: Send, Sync);

bitflags::bitflags! {
    /// How a created context behaves. Choose at most one way to wait.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
    pub struct ContextFlags: u32 {
        /// Wait for the GPU by spinning.
        const SPIN = CUctx_flags::CU_CTX_SCHED_SPIN.0 as _;
        /// Wait for the GPU by yielding.
        const YIELD = CUctx_flags::CU_CTX_SCHED_YIELD.0 as _;
        /// Wait for the GPU by sleeping.
        const BLOCKING_SYNC = CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC.0 as _;
        /// Keep local memory at the largest size that a kernel has needed.
        const KEEP_LOCAL_MEMORY = CUctx_flags::CU_CTX_LMEM_RESIZE_TO_MAX.0 as _;
    }
}

/// A device's memory, across all processes, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// Not allocated by anyone.
    pub free: usize,
    /// All of it.
    pub total: usize,
}

impl Device {
    /// A share in the context that the CUDA runtime, and most libraries, use on this device.
    pub fn primary_context(&self) -> Result<Context> {
        let mut raw = null_mut();
        // SAFETY: `raw` is writable.
        unsafe { call!(self.driver(), cuDevicePrimaryCtxRetain(&mut raw, self.as_raw()))? };
        Ok(Context::hold(self, raw, Claim::Primary))
    }
}

impl Context {
    fn hold(device: &Device, raw: CUcontext, claim: Claim) -> Self {
        Self(Arc::new(Held { device: device.clone(), raw, claim }))
    }

    /// A context of its own. Most programs want [`Device::primary_context`].
    pub fn create(device: &Device, flags: ContextFlags) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: `raw` is writable.
        unsafe { call!(device.driver(), cuCtxCreate_v2(&mut raw, flags.bits(), device.as_raw()))? };
        let context = Self::hold(device, raw, Claim::Created);
        // Creating a context also makes it current.
        context.pop()?;
        Ok(context)
    }

    /// Takes ownership of a context made by `cuCtxCreate`.
    ///
    /// # Safety
    /// `raw` is a live context on `device`, and nothing else will destroy it.
    pub unsafe fn from_raw(device: &Device, raw: CUcontext) -> Self {
        Self::hold(device, raw, Claim::Created)
    }

    /// Uses a context that someone else keeps alive.
    ///
    /// # Safety
    /// `raw` is a context on `device`, and outlives the result and every handle made from it.
    pub unsafe fn borrow_raw(device: &Device, raw: CUcontext) -> Self {
        Self::hold(device, raw, Claim::Borrowed)
    }

    /// The raw context, which stays owned by `self`.
    #[inline]
    pub fn as_raw(&self) -> CUcontext {
        self.0.raw
    }

    /// Gives up the claim on the context, which the caller then releases or destroys.
    /// While other shares exist, `self` comes back.
    pub fn into_raw(self) -> Result<CUcontext, Self> {
        let mut held = Arc::try_unwrap(self.0).map_err(Self)?;
        held.claim = Claim::Borrowed;
        Ok(held.raw)
    }

    /// Drops this share. If it is the last, returns the error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        Arc::into_inner(self.0).map_or(Ok(()), |mut held| held.release())
    }

    /// The context's device.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The context's driver.
    #[inline]
    pub fn driver(&self) -> &Driver {
        self.0.device.driver()
    }

    /// Whether this is the calling thread's current context.
    pub fn is_current(&self) -> Result<bool> {
        Ok(self.thread_context()? == self.as_raw())
    }

    /// Runs `work` with this context current, then puts back what was current before.
    pub fn with_current<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        self.scope(|| Ok(work()))
    }

    /// The device's free and total memory.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both are writable.
        unsafe { call_in!(self, cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(MemoryInfo { free, total })
    }

    /// Lets this context reach `peer`'s linear memory, for every library that shares the context.
    pub fn enable_peer_access(&self, peer: &Context) -> Result<()> {
        self.check_driver_of(peer)?;
        // SAFETY: `peer` is live, in this driver.
        unsafe { call_in!(self, cuCtxEnablePeerAccess(peer.as_raw(), 0)) }
    }

    /// Undoes [`Context::enable_peer_access`].
    pub fn disable_peer_access(&self, peer: &Context) -> Result<()> {
        self.check_driver_of(peer)?;
        // SAFETY: `peer` is live, in this driver.
        unsafe { call_in!(self, cuCtxDisablePeerAccess(peer.as_raw())) }
    }

    /// One driver's handle is a wild pointer to another, such as a simulated one.
    #[inline]
    pub(crate) fn check_driver_of(&self, other: &Context) -> Result<()> {
        if self.driver() == other.driver() {
            Ok(())
        } else {
            Err(Error::invalid("the handles belong to different drivers"))
        }
    }

    /// Asked each time, since other libraries change it.
    #[inline]
    pub(crate) fn thread_context(&self) -> Result<CUcontext> {
        let mut current = null_mut();
        // SAFETY: `current` is writable.
        unsafe { call!(self.driver(), cuCtxGetCurrent(&mut current))? };
        Ok(current)
    }

    #[inline]
    pub(crate) fn scope<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let _pushed = if self.is_current()? { None } else { Some(self.push()?) };
        work()
    }

    pub(crate) fn push(&self) -> Result<Pushed<'_>> {
        // SAFETY: the context is live.
        unsafe { call!(self.driver(), cuCtxPushCurrent_v2(self.as_raw()))? };
        Ok(Pushed(self))
    }

    fn pop(&self) -> Result<()> {
        let mut popped = null_mut();
        // SAFETY: `popped` is writable.
        unsafe { call!(self.driver(), cuCtxPopCurrent_v2(&mut popped)) }
    }
}

/// Pops the context from this thread's stack when dropped.
pub(crate) struct Pushed<'a>(&'a Context);

impl Drop for Pushed<'_> {
    fn drop(&mut self) {
        // The call itself is done by now, and its result must reach its owner.
        if let Err(error) = self.0.pop() {
            self.0.driver().report_drop_error(&error);
        }
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.as_raw() == other.as_raw() && self.driver() == other.driver()
    }
}

impl Eq for Context {}

impl Held {
    fn release(&mut self) -> Result<()> {
        let driver = self.device.driver();
        // SAFETY: every handle in the context holds a share, so none is left, and the claim is
        // given up only once.
        unsafe {
            match std::mem::replace(&mut self.claim, Claim::Borrowed) {
                Claim::Primary => call!(driver, cuDevicePrimaryCtxRelease_v2(self.device.as_raw())),
                Claim::Created => call!(driver, cuCtxDestroy_v2(self.raw)),
                Claim::Borrowed => Ok(()),
            }
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Err(error) = self.release() {
            self.device.driver().report_drop_error(&error);
        }
    }
}
