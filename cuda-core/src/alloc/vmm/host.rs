//! Host access to a virtual buffer that lives on the host.

use bytemuck::Pod;

use super::VirtualBuffer;
use crate::base::{Error, ErrorKind, Result};

impl<T: Pod> VirtualBuffer<T> {
    /// The elements of a buffer at a host location, once the GPU has finished writing them.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] for device memory, and [`ErrorKind::Asleep`].
    /// [`ErrorKind::InUse`] if a graph writes the buffer or it has been exported, since it could
    /// then change under the slice: download it instead.
    pub fn host_slice(&self) -> Result<&[T]> {
        self.check_host_access()?;
        self.buffer.host_slice()
    }

    /// Like [`VirtualBuffer::host_slice`], once the GPU has finished reading too.
    ///
    /// # Errors
    /// Also [`ErrorKind::InUse`] while any graph holds the buffer: use
    /// [`VirtualBuffer::with_host_slice`].
    pub fn host_slice_mut(&mut self) -> Result<&mut [T]> {
        self.check_host_access()?;
        self.buffer.host_slice_mut()
    }

    /// Like [`VirtualBuffer::host_slice_mut`], for a buffer that a graph may hold. While `work` runs,
    /// replaying such a graph is an error.
    pub fn with_host_slice<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        self.check_host_access()?;
        self.buffer.with_host_slice(work)
    }

    fn check_host_access(&self) -> Result<()> {
        if !self.kind().is_host_visible() {
            let problem = "the virtual buffer lives on a device, which the host cannot address";
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        if self.exported {
            let problem = "the buffer was exported, so another process could write under a slice";
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        Ok(())
    }
}
