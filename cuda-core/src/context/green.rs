//! A part of a device's multiprocessors, which its streams and graphs keep.
#![allow(unsafe_code)]

use std::sync::Arc;

use cuda_driver::{Context, GreenContext, SmGroup, StreamFlags, StreamPriority};

use super::{DeferredDrop, DeviceState, Entered, Need, Teardown};
use crate::base::Result;

pub(crate) struct Green {
    handles: DeferredDrop<GreenHandles>,
    sm_count: u32,
}

struct GreenHandles {
    context: GreenContext,
    /// What keeps another library's context alive.
    owner: Option<Arc<dyn Send + Sync>>,
}

impl Teardown for GreenHandles {}

impl Drop for GreenHandles {
    fn drop(&mut self) {
        // The owner may destroy its stream, which visits the pools that the stream has used.
        self.context.context().driver().keeping_pools(|| drop(self.owner.take()));
    }
}

impl Green {
    pub(super) fn create(gpu: &DeviceState, context: &Context, groups: &[SmGroup]) -> Result<Self> {
        let context = GreenContext::create(context, groups)?;
        let handles = gpu.deferred_drop(GreenHandles { context, owner: None });
        Ok(Self { handles, sm_count: groups.iter().map(SmGroup::count).sum() })
    }

    /// The part that another library's stream runs on, if it has one.
    ///
    /// # Safety
    /// `owner` keeps the stream usable.
    pub(crate) unsafe fn of_stream(
        gpu: &DeviceState,
        stream: &cuda_driver::Stream,
        owner: &Arc<dyn Send + Sync>,
    ) -> Result<Option<Arc<Self>>> {
        let Some(raw) = stream.green_context()? else { return Ok(None) };
        // SAFETY: a stream is usable only while its context lives, and the handles keep the owner.
        let context = unsafe { GreenContext::borrow_raw(stream.context(), raw) };
        let handles = gpu.deferred_drop(GreenHandles { context, owner: Some(owner.clone()) });
        Ok(Some(Arc::new(Self { sm_count: handles.context.sm_count()?, handles })))
    }

    pub(crate) fn sm_count(&self) -> u32 {
        self.sm_count
    }
}

impl DeviceState {
    /// A non-blocking stream of the driver's, in `green` if that is given.
    ///
    /// # Safety
    /// `green` outlives the stream, its work, and the graphs captured on it.
    pub(crate) unsafe fn create_stream(
        &self,
        green: Option<&Arc<Green>>,
        priority: StreamPriority,
    ) -> Result<cuda_driver::Stream> {
        self.with_recovery(Need::unknown("a stream"), |context| match green {
            // SAFETY: passed on to the caller.
            Some(green) => unsafe { green.handles.context.create_stream(priority) },
            None => cuda_driver::Stream::create(context, StreamFlags::NON_BLOCKING, priority),
        })
    }

    /// The context that the kernels of `green`, or of the whole device, belong to. The driver refuses
    /// a change to such a kernel, or a conditional node around it, from any other.
    ///
    /// # Safety
    /// `green` outlives the result.
    pub(crate) unsafe fn context_of(
        &self,
        entered: &Entered,
        green: Option<&Arc<Green>>,
    ) -> Result<Context> {
        // SAFETY: passed on to the caller.
        let context = green.map(|green| unsafe { green.handles.context.as_context() });
        Ok(context.transpose()?.unwrap_or_else(|| self.context(entered).clone()))
    }
}
