//! Green contexts: parts of a device's multiprocessors, within its primary context.

use std::fmt;
use std::ptr::null_mut;

use cuda_sys::{CUdevResource, CUdevResourceType, CUgreenCtx, CUgreenCtxCreate_flags};

use crate::context_mark::Membership;
use crate::handle::Handle;
use crate::{Context, Device, Error, Result, Stream, StreamFlags, StreamPriority, Version};

const MULTIPROCESSORS: CUdevResourceType = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;

/// Some of a device's multiprocessors. Groups are disjoint only if they come from one split.
#[derive(Clone)]
pub struct SmGroup {
    raw: CUdevResource,
    device: Device,
}

// SAFETY: it is a description. The driver only reads it, and its one pointer is the driver's.
unsafe impl Send for SmGroup {}
// SAFETY: as above.
unsafe impl Sync for SmGroup {}

/// A part of the primary context whose streams run kernels on some multiprocessors only. It shares
/// that context's memory, modules and events. Destroy its streams and graphs first.
///
/// Make each once. Its 4 MiB of device memory come back only when the primary context ends.
///
/// ```
/// use cuda_driver::{GreenContext, StreamPriority};
///
/// # let device = cuda_test_utils::device();
/// # let context = device.context();
/// # if context.driver().version() < GreenContext::SINCE { return Ok(()) }
/// let (groups, _rest) = context.device().multiprocessors()?.split(16, 1)?;
/// let green = GreenContext::create(context, &groups)?;
/// assert!(green.sm_count()? >= 16);
/// // SAFETY: the stream is dropped first.
/// unsafe { green.create_stream(StreamPriority::DEFAULT)? }.synchronize()?;
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Debug)]
pub struct GreenContext {
    /// Dropped first.
    membership: Membership,
    handle: Handle<CUgreenCtx>,
}

destroyed_by!(CUgreenCtx, cuGreenCtxDestroy);
static_assertions::assert_impl_all!(GreenContext: Send, Sync);

fn sm_count(resource: &CUdevResource) -> u32 {
    // SAFETY: the union is plain numbers, and was zeroed before the driver filled it.
    let count = unsafe { resource.__bindgen_anon_1.sm.smCount };
    if resource.type_ == MULTIPROCESSORS { count } else { 0 }
}

impl Device {
    /// All of the device's multiprocessors. Needs CUDA 12.4.
    pub fn multiprocessors(&self) -> Result<SmGroup> {
        let mut raw = CUdevResource::default();
        // SAFETY: `raw` is writable.
        unsafe {
            call!(self.driver(), cuDeviceGetDevResource(self.as_raw(), &mut raw, MULTIPROCESSORS))?
        };
        Ok(SmGroup { raw, device: self.clone() })
    }
}

impl SmGroup {
    /// How many multiprocessors it has.
    pub fn count(&self) -> u32 {
        sm_count(&self.raw)
    }

    /// Up to `groups` equal groups of at least `least` multiprocessors, and the rest. The driver
    /// rounds the size up, and may make fewer groups than would divide the whole.
    pub fn split(&self, least: u32, groups: u32) -> Result<(Vec<Self>, Self)> {
        let mut made = groups.min(self.count());
        let mut parts = vec![CUdevResource::default(); made as usize];
        let (out, mut rest) = (parts.as_mut_ptr(), CUdevResource::default());
        // SAFETY: there is room for `made` groups, and the other pointers are valid.
        unsafe {
            call!(
                self.device.driver(),
                cuDevSmResourceSplitByCount(out, &mut made, &self.raw, &mut rest, 0, least)
            )?;
        }
        let group = |raw| Self { raw, device: self.device.clone() };
        Ok((parts.into_iter().take(made as usize).map(group).collect(), group(rest)))
    }
}

impl fmt::Debug for SmGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SmGroup({})", self.count())
    }
}

impl GreenContext {
    /// The first driver that makes streams in one.
    pub const SINCE: Version = Version::new(12, 5);

    /// The primary context, which this handle keeps alive.
    #[inline]
    pub fn context(&self) -> &Context {
        self.handle.context()
    }

    /// Does what dropping does, and returns the error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        self.leave().close()
    }

    /// The raw handle, which stays owned by `self`.
    #[inline]
    pub fn as_raw(&self) -> CUgreenCtx {
        self.handle.raw()
    }

    /// Gives up ownership. The caller destroys the raw handle, and keeps its context alive.
    pub fn into_raw(self) -> CUgreenCtx {
        self.leave().disown()
    }

    /// Takes ownership of a raw handle.
    ///
    /// # Safety
    /// `raw` is live, is a part of `primary`, and nothing else will destroy it.
    pub unsafe fn from_raw(primary: &Context, raw: CUgreenCtx) -> Self {
        // SAFETY: the caller's promise is the same.
        Self::join(unsafe { Handle::owned(primary, raw) })
    }

    /// Uses a raw handle that someone else owns and will destroy. While the result exists,
    /// [`Context::synchronize`] covers the graphs on that green context's streams.
    ///
    /// # Safety
    /// `raw` is a part of `primary`, and outlives the result, which is dropped and not forgotten.
    pub unsafe fn borrow_raw(primary: &Context, raw: CUgreenCtx) -> Self {
        // SAFETY: the caller's promise is the same.
        Self::join(unsafe { Handle::borrowed(primary, raw) })
    }

    fn join(handle: Handle<CUgreenCtx>) -> Self {
        Self { membership: Membership::new(handle.context(), handle.raw()), handle }
    }

    fn leave(self) -> Handle<CUgreenCtx> {
        drop(self.membership);
        self.handle
    }

    /// A context on `groups`, which come from one split. `primary` is their device's primary context.
    pub fn create(primary: &Context, groups: &[SmGroup]) -> Result<Self> {
        let device = primary.device();
        let is_ours =
            |it: &SmGroup| it.device.driver() == device.driver() && it.device.id() == device.id();
        if !groups.iter().all(is_ours) {
            return Err(Error::invalid("the multiprocessors are another device's"));
        }
        let mut resources = Vec::from_iter(groups.iter().map(|group| group.raw));
        let (list, count) = (resources.as_mut_ptr(), resources.len() as u32);
        let (mut description, mut raw) = (null_mut(), null_mut());
        let flags = CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0 as _;
        // SAFETY: the list has `count` entries, the outputs are writable, and the result is ours.
        unsafe {
            call_in!(primary, cuDevResourceGenerateDesc(&mut description, list, count))?;
            call_in!(primary, cuGreenCtxCreate(&mut raw, description, device.as_raw(), flags))?;
            Ok(Self::from_raw(primary, raw))
        }
    }

    /// How many multiprocessors it has.
    pub fn sm_count(&self) -> Result<u32> {
        let (context, mut resource) = (self.context(), CUdevResource::default());
        // SAFETY: the context is live and `resource` is writable.
        unsafe {
            call_in!(
                context,
                cuGreenCtxGetDevResource(self.as_raw(), &mut resource, MULTIPROCESSORS)
            )?
        };
        Ok(sm_count(&resource))
    }

    /// A new non-blocking stream, whose [`Stream::context`] is the primary one.
    ///
    /// # Safety
    /// `self` outlives the stream, its work, and the graphs captured on it.
    pub unsafe fn create_stream(&self, priority: StreamPriority) -> Result<Stream> {
        let (context, mut raw, flags) =
            (self.context(), null_mut(), StreamFlags::NON_BLOCKING.bits());
        // SAFETY: `raw` is writable, and the stream that it receives is ours alone.
        unsafe {
            call_in!(context, cuGreenCtxStreamCreate(&mut raw, self.as_raw(), flags, priority.0))?;
            Ok(Stream::from_raw(context, raw))
        }
    }

    /// This context in the form that can be made current.
    ///
    /// # Safety
    /// `self` outlives the result, and every handle made from it.
    pub unsafe fn as_context(&self) -> Result<Context> {
        let mut raw = null_mut();
        // SAFETY: `raw` is writable, and the caller keeps the context that it receives.
        unsafe {
            call_in!(self.context(), cuCtxFromGreenCtx(&mut raw, self.as_raw()))?;
            Ok(Context::borrow_raw(self.context().device(), raw))
        }
    }
}

impl Stream {
    /// The green context that the stream was made in, if that is a part of [`Stream::context`].
    /// Drivers before CUDA 12.5 cannot tell.
    pub fn green_context(&self) -> Result<Option<CUgreenCtx>> {
        if self.context().driver().version() < GreenContext::SINCE {
            return Ok(None);
        }
        let (mut primary, mut green) = (null_mut(), null_mut());
        // SAFETY: the stream is live, and both outputs are writable.
        unsafe { call_on!(self, cuStreamGetCtx_v2(self.as_raw(), &mut primary, &mut green))? };
        Ok((primary == self.context().as_raw() && !green.is_null()).then_some(green))
    }
}
