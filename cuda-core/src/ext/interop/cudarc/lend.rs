//! Buffers of this crate, in cudarc's calls.
//!
//! On the shared stream no guard is needed: the buffer notes the stream before the call, and its
//! next use waits for whatever that stream has queued by then.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;

use ::cudarc::driver::sys::{CUdeviceptr, CUresult};
use ::cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};
use bytemuck::Pod;

use super::SharedStream;
use crate::base::{Error, ErrorKind, Result};
use crate::memory::{Loan, View, ViewMut};
use crate::runtime::Device;

/// A view that cudarc may read: a `DevicePtr`, and by reference a kernel argument.
///
/// Calls on the [`SharedStream`] that lent it are ordered with the buffer's other uses, even if
/// this or cudarc's guard is forgotten. On any other stream, a call that takes a `DevicePtr` blocks
/// the host until it has run. A launch does not say its stream, so it must be the shared one. cudarc's
/// copy to another device does not say its stream either, and is refused.
///
/// While it exists, other threads wait to put its memory to sleep, or to replay a graph that conflicts
/// with it. So drop it after the calls.
///
/// cudarc's traits cannot fail. If the buffer has become unusable since it was lent, they give a
/// null pointer, and the context's next call reports an error.
#[derive(Debug)]
pub struct Lent<'a, T> {
    view: View<'a, T>,
    address: CUdeviceptr,
    shared: &'a SharedStream,
    loan: Loan,
    was_asked_for_stream: Cell<bool>,
}

/// Like [`Lent`], for calls that write: a `DevicePtrMut`, and by `&mut` a kernel argument.
#[derive(Debug)]
pub struct LentMut<'a, T> {
    view: ViewMut<'a, T>,
    address: CUdeviceptr,
    shared: &'a SharedStream,
    loan: Loan,
    was_asked_for_stream: Cell<bool>,
}

static_assertions::assert_not_impl_any!(Lent<'static, u8>: Send, Sync);
static_assertions::assert_not_impl_any!(LentMut<'static, u8>: Send, Sync);

impl SharedStream {
    /// Orders this stream to read `source`, and lends it to cudarc.
    pub fn lend<'a, T: Pod>(&'a self, source: impl Into<View<'a, T>>) -> Result<Lent<'a, T>> {
        let view = source.into();
        let loan = self.ours.lend_access(view.access())?;
        Ok(Lent {
            view,
            address: view.start().as_raw(),
            shared: self,
            loan,
            was_asked_for_stream: Cell::new(false),
        })
    }

    /// Orders this stream to write `target`, and lends it to cudarc.
    pub fn lend_mut<'a, T: Pod>(
        &'a self,
        target: impl Into<ViewMut<'a, T>>,
    ) -> Result<LentMut<'a, T>> {
        let view = target.into();
        let loan = self.ours.lend_access(view.access())?;
        Ok(LentMut {
            address: view.start().as_raw(),
            view,
            shared: self,
            loan,
            was_asked_for_stream: Cell::new(false),
        })
    }

    /// cudarc's copy between contexts asks its source for its stream, and then for its address on that
    /// stream, with the target's context current. The copy runs on a stream that we never learn of.
    fn check_not_copied_away(&self, was_asked_for_stream: bool, caller: &CudaStream) -> Result<()> {
        let may_be_copy = was_asked_for_stream && *caller == *self.home;
        if may_be_copy && Self::is_another_context_current(self.ours.device())? {
            return Err(Error::invalid(
                "cudarc cannot order a copy of a lent buffer to another device; use Stream::copy",
            ));
        }
        Ok(())
    }

    fn is_another_context_current(device: &Device) -> Result<bool> {
        let current = ::cudarc::driver::result::ctx::get_current()?;
        Ok(current.is_some_and(|current| current.cast() != device.context().as_raw()))
    }

    /// Passes on an address that this stream has acquired, for a call on `caller`.
    fn hand_over<'c>(
        &self,
        acquired: Result<cuda_driver::DevicePtr>,
        caller: &'c CudaStream,
    ) -> (CUdeviceptr, SyncOnDrop<'c>) {
        if let (Ok(address), Some(capture)) = (&acquired, self.ours.capture())
            && *caller != *self.theirs
        {
            // A wait would draw that stream into the capture, and a null pointer would fault.
            capture.used.spoil(
                "a buffer that the capture had lent was given to a call on another stream, which \
                 ran at once and is not in the graph",
            );
            return (address.as_raw(), SyncOnDrop::sync_stream(caller));
        }
        match acquired.and_then(|address| self.join(caller, &self.theirs).map(|()| address)) {
            Ok(address) if *caller == *self.theirs => (address.as_raw(), SyncOnDrop::Sync(None)),
            // A borrowed stream cannot be kept for the buffer to wait on later.
            Ok(address) => (address.as_raw(), SyncOnDrop::sync_stream(caller)),
            Err(error) => {
                self.ours.gpu().report(Err(error));
                caller
                    .context()
                    .record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_ILLEGAL_STATE)));
                (0, SyncOnDrop::Sync(None))
            }
        }
    }
}

/// Another thread's sleep refuses new uses, but waits for a loan, whose address is still good.
fn despite_sleep(
    acquired: Result<cuda_driver::DevicePtr>,
    loan: &Loan,
    address: CUdeviceptr,
) -> Result<cuda_driver::DevicePtr> {
    match acquired {
        Err(error) if error.kind() == ErrorKind::Asleep && loan.is_held() => {
            Ok(cuda_driver::DevicePtr::from_raw(address))
        }
        acquired => acquired,
    }
}

impl<T: Pod> DeviceSlice<T> for Lent<'_, T> {
    fn len(&self) -> usize {
        self.view.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.was_asked_for_stream.set(true);
        &self.shared.home
    }
}

impl<T: Pod> DeviceSlice<T> for LentMut<'_, T> {
    fn len(&self) -> usize {
        self.view.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.was_asked_for_stream.set(true);
        &self.shared.home
    }
}

impl<T: Pod> DevicePtr<T> for Lent<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let is_orderable =
            self.shared.check_not_copied_away(self.was_asked_for_stream.take(), stream);
        let acquired = is_orderable.and_then(|()| self.shared.ours.acquire(self.view));
        self.shared.hand_over(despite_sleep(acquired, &self.loan, self.address), stream)
    }
}

impl<T: Pod> DevicePtr<T> for LentMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let is_orderable =
            self.shared.check_not_copied_away(self.was_asked_for_stream.take(), stream);
        let acquired = is_orderable.and_then(|()| self.shared.ours.acquire(&self.view));
        self.shared.hand_over(despite_sleep(acquired, &self.loan, self.address), stream)
    }
}

impl<T: Pod> DevicePtrMut<T> for LentMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let acquired = self.shared.ours.acquire_mut(&mut self.view);
        self.shared.hand_over(despite_sleep(acquired, &self.loan, self.address), stream)
    }
}

// SAFETY: the argument is the address of the view, which is borrowed for as long as the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Lent<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, lent: &'b Lent<'_, T>) -> &mut Self {
        self.arg(&lent.address)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut LentMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, lent: &'b mut LentMut<'_, T>) -> &mut Self {
        self.arg(&lent.address)
    }
}
