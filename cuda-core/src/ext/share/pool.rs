//! Exporting pools and their buffers.
#![allow(unsafe_code)]

use bytemuck::Pod;
use cuda_driver::HandleTypes;

use super::header::{MAX_BYTES, Place};
use super::{Export, ExportKind, Header, token, wait_for_writes};
use crate::alloc::Pool;
use crate::base::{Error, ErrorKind, Result};
use crate::memory::{Buffer, MemoryResource};

impl Pool {
    /// Lets another process import the pool's buffers. That process can read and write all the
    /// pool's memory, exported or not, so keep a pool for what is to be shared.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] unless it was built with
    /// [`exportable`](crate::PoolBuilder::exportable), or if it is pinned: see
    /// [`Pool::export_pinned`].
    pub fn export(&self) -> Result<Export> {
        if self.kind().is_host_visible() {
            let problem = "another process could write under the host slices of a pinned pool; \
                           see Pool::export_pinned";
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        // SAFETY: the buffers give no host slices.
        unsafe { self.export_pinned() }
    }

    /// Like [`Pool::export`], for a pool that may be pinned. An importer keeps such a pool open for
    /// good: see [`Export::import_pool`].
    ///
    /// # Safety
    /// No process writes one of the pool's buffers while a host slice of it exists here, nor reads
    /// one while a mutable slice does.
    pub unsafe fn export_pinned(&self) -> Result<Export> {
        let bytes = self.cap().map_or(0, |cap| MAX_BYTES.min(cap as u64));
        let header = Header { descriptors: 1, bytes, ..self.header(ExportKind::Pool)? };
        Export::new(header, vec![self.raw().export()?])
    }

    fn header(&self, kind: ExportKind) -> Result<Header> {
        if !self.handle_types().contains(HandleTypes::FILE_DESCRIPTOR) {
            let problem = "the pool was not built with exportable(HandleTypes::FILE_DESCRIPTOR)";
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        Ok(Header {
            place: if self.kind().is_host_visible() { Place::Host } else { Place::Device },
            pool: token(self.raw().as_raw()),
            ..Header::new(kind, self.raw().context())?
        })
    }
}

impl<T: Pod> Buffer<T> {
    /// Waits for the work that writes the buffer, and names it to the processes that have imported
    /// its pool. Keep the buffer until they have dropped their imports.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] unless it is a buffer of an exportable [`Pool`], and not empty.
    pub fn export(&self) -> Result<Export> {
        let pool = Pool::of(self.view().allocation()).ok_or_else(|| {
            let problem = "only a buffer that holds memory of an exportable Pool can be exported";
            Error::of(ErrorKind::NotSupported, problem)
        })?;
        let header = pool.header(ExportKind::PoolBuffer)?;
        wait_for_writes(self.view())?;
        pool.prepare_to_export_buffers()?;
        let handle = pool.raw().export_allocation(self.address())?;
        Export::new(Header { bytes: self.view().byte_len() as u64, handle, ..header }, Vec::new())
    }
}
