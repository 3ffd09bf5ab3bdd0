//! Host access to pinned and managed buffers.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use bytemuck::Pod;
use cuda_driver::{DeviceAttribute, DevicePtr, Location};

use super::{Access, Allocation, Buffer, Use};
use crate::base::{Error, ErrorKind, MemoryKind, Result};

impl<T: Pod> Buffer<T> {
    /// The elements of a pinned or managed buffer, once the GPU has finished writing them.
    ///
    /// After copies it waits for just those copies; after other work, for their streams.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] for device memory. [`ErrorKind::InUse`] while a graph that
    /// writes the buffer exists: use [`Buffer::with_host_slice`].
    pub fn host_slice(&self) -> Result<&[T]> {
        let elements = self.host_pointer()?;
        if self.allocation.size() > 0 {
            self.allocation.resource().admit_host(Use::Read)?;
        }
        // SAFETY: the host reaches these `len` aligned elements, and any bits are a `T`. Queued
        // writes have finished, and new ones need `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(elements, self.len) })
    }

    /// Like [`Buffer::host_slice`], once the GPU has finished reading too.
    ///
    /// # Errors
    /// Also [`ErrorKind::InUse`] while any graph holds the buffer: use [`Buffer::with_host_slice`].
    pub fn host_slice_mut(&mut self) -> Result<&mut [T]> {
        let elements = self.host_pointer()?;
        if self.allocation.size() > 0 {
            self.allocation.resource().admit_host(Use::Write)?;
        }
        // SAFETY: as in `host_slice`, and `&mut self` rules out every other host access.
        Ok(unsafe { std::slice::from_raw_parts_mut(elements, self.len) })
    }

    /// Like [`Buffer::host_slice_mut`], for a buffer that a graph may hold. While `work` runs,
    /// replaying such a graph is an error.
    pub fn with_host_slice<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let elements = self.host_pointer()?;
        let len = self.len;
        // SAFETY: as in `host_slice_mut`; it is called only while the memory is lent or empty.
        let work = || work(unsafe { std::slice::from_raw_parts_mut(elements, len) });
        if self.allocation.size() > 0 {
            self.allocation.resource().lend_to_host(work)
        } else {
            Ok(work())
        }
    }

    /// For memory that grows, shrinks or moves.
    ///
    /// # Safety
    /// As [`Allocation::owned`] of the first `len` elements at `address`, unless the buffer is
    /// blocked. They are aligned, and within `bytes`.
    pub(crate) unsafe fn set_extent(&mut self, address: DevicePtr, bytes: usize, len: usize) {
        // SAFETY: passed on to the caller.
        unsafe { self.allocation.set_extent(address, bytes) };
        self.len = len;
    }

    fn host_pointer(&self) -> Result<*mut T> {
        let device = self.allocation.origin().device();
        let refusal = match self.kind() {
            _ if self.allocation.size() == 0 => return Ok(NonNull::dangling().as_ptr()),
            MemoryKind::Device => "the host cannot address device memory; download it instead",
            // There, touching managed memory while any kernel runs ends the process.
            MemoryKind::Managed
                if !device.supports(DeviceAttribute::ConcurrentManagedAccess)? =>
            {
                "this device cannot share managed memory with the host safely; download it instead"
            }
            _ => {
                self.allocation.undo_discard()?;
                return Ok(self.allocation.host_address().as_host());
            }
        };
        Err(Error::of(ErrorKind::NotSupported, refusal))
    }
}

impl Allocation {
    /// Gives every byte of discarded managed memory a fixed value again, as a slice needs.
    pub(crate) fn undo_discard(&self) -> Result<()> {
        let resource = self.resource();
        if !resource.is_discarded() {
            return Ok(());
        }
        let home = resource.home();
        let submission = home.outside_capture(|_| home.submit([Access::whole(self, Use::Read)]))?;
        // SAFETY: only managed memory is discarded, and the read is declared.
        unsafe { submission.raw().prefetch(self.start(), self.size(), Location::Host)? };
        drop(submission);
        home.synchronize()?;
        resource.set_discarded(false);
        Ok(())
    }
}
