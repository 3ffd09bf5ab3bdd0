//! Virtual buffers, which travel as one descriptor for each chunk.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::{Access, HandleTypes, Location, PhysicalMemory, Reservation};

use super::header::{MAX_DESCRIPTORS, Place, malformed};
use super::{Export, ExportKind, Header, refused_as};
use crate::alloc::VirtualBuffer;
use crate::backing::Addresses;
use crate::base::{Error, ErrorKind, MemoryKind, Result, Shortage};
use crate::memory::{Allocation, Buffer};
use crate::runtime::Stream;

const HOLDER: &str = "an imported virtual buffer";

impl<T: Pod> VirtualBuffer<T> {
    /// Waits for the work that writes the buffer, and exports the chunks that it has now.
    ///
    /// Importers keep those chunks alive, and can read and write all of them, whatever this buffer
    /// does later. They do not follow it when it grows or wakes. An exported chunk never returns to
    /// a [`PagePool`](crate::PagePool), and an exported host buffer gives no more host slices.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] unless it was built with [`HandleTypes::FILE_DESCRIPTOR`].
    /// [`ErrorKind::InvalidArgument`] past 4,096 chunks, and [`ErrorKind::Asleep`].
    pub fn export(&mut self) -> Result<Export> {
        if !self.handle_types().contains(HandleTypes::FILE_DESCRIPTOR) {
            let problem = "the buffer was not built with exportable(HandleTypes::FILE_DESCRIPTOR)";
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        let count = self.mapped_bytes() / self.chunk_size();
        if count > MAX_DESCRIPTORS {
            return Err(Error::invalid(format!(
                "{count} chunks are past an export's limit of {MAX_DESCRIPTORS}; use a larger \
                 chunk_size"
            )));
        }
        let home = super::wait_for_writes(self.view())?;
        let mut header = Header {
            descriptors: count as u32,
            bytes: self.view().byte_len() as u64,
            chunk_size: self.chunk_size() as u64,
            ..Header::new(ExportKind::VirtualBuffer, home.device().context())?
        };
        match self.location() {
            Location::Device(id) => header.device = home.driver().device(id.ordinal())?.uuid()?,
            _ => header.place = Place::Host,
        }
        let descriptors = self.give_out_chunks(|chunk| {
            chunk.export().map_err(|error| match error.kind() {
                cuda_driver::ErrorKind::Other => Error::of(
                    ErrorKind::Other,
                    format!("{error}; the export needs {count} descriptors, so check the limit of open files"),
                ),
                _ => error.into(),
            })
        })?;
        Export::new(header, descriptors)
    }
}

impl Export {
    /// Maps an exported virtual buffer on `stream`'s device. It reserves only the addresses that
    /// it maps, and stays valid whatever becomes of the exporter, or of this `Export`.
    ///
    /// With [`Access::Read`], every write through the buffer is an error, and the GPU enforces that
    /// on kernels. Other processes can still change the elements at any time. That is safe, since
    /// the buffer gives no host slices, but check any element that a kernel uses as an index.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if the export is of another kind or device, or its
    /// descriptors are not memory of the size that it claims.
    pub fn import_virtual<T: Pod>(&self, stream: &Stream, access: Access) -> Result<Buffer<T>> {
        self.map_chunks(ExportKind::VirtualBuffer, HOLDER, stream, access)
    }

    /// Turns a virtual buffer's export into one of the weights in it, which `list` describes.
    #[cfg(feature = "safetensors")]
    pub(crate) fn into_weights(self, list: OwnedFd) -> Result<Self> {
        let Self { header, mut descriptors } = self;
        descriptors.push(list);
        let count = descriptors.len() as u32;
        Self::new(Header { kind: ExportKind::Weights, descriptors: count, ..header }, descriptors)
    }

    /// The memory of exported weights, and the list of its tensors.
    #[cfg(feature = "safetensors")]
    pub(crate) fn map_weights(&self, stream: &Stream) -> Result<(Buffer<u8>, &OwnedFd)> {
        let memory =
            self.map_chunks(ExportKind::Weights, "imported weights", stream, Access::Read)?;
        Ok((memory, &self.descriptors[self.descriptors.len() - 1]))
    }

    fn map_chunks<T: Pod>(
        &self,
        kind: ExportKind,
        holder: &'static str,
        stream: &Stream,
        access: Access,
    ) -> Result<Buffer<T>> {
        let stream = stream.for_allocation()?;
        let header = self.header_for(kind, stream.device())?;
        let (bytes, len) = header.size_in::<T>()?;
        if access == Access::None {
            return Err(Error::invalid("an import needs Access::Read or Access::ReadWrite"));
        }
        if bytes == 0 {
            return Buffer::from_allocation(Allocation::empty(stream, MemoryKind::Device), 0);
        }
        let gpu = stream.gpu();
        let count = header.bytes.div_ceil(header.chunk_size) as usize;
        let entered = &gpu.enter()?;
        let size = usize::try_from(self.header.chunk_size).map_err(malformed)?;
        let total = size.checked_mul(count).ok_or_else(|| malformed("its size overflows"))?;
        // Only a whole chunk maps, so the driver is what checks the claimed size.
        let misstated = |error| {
            refused_as(&format!("the export's chunks are not of the {size} bytes it claims"), error)
        };
        let reserved = Reservation::reserve(gpu.context(entered), total, 0, None)
            .map_err(|error| misstated(error.into()));
        let addresses =
            Addresses::from(reserved.map_err(|error| {
                gpu.explain(entered, error, Shortage::of_addresses(holder, total))
            })?);
        let import = |descriptor: &OwnedFd| {
            PhysicalMemory::import(gpu.context(entered), descriptor.as_fd(), size).map(Arc::new)
        };
        let chunks = self.descriptors[..count].iter().map(import).collect::<Result<Vec<_>, _>>();
        let chunks = chunks
            .map_err(|error| refused_as("the export's descriptor is not GPU memory", error))?;
        let run = addresses
            .map(addresses.start(), chunks.into_iter().map(Ok), &[(gpu.location(), access)])
            .map_err(misstated)?;
        let allocation =
            Allocation::of_mappings(stream, run, bytes, gpu.ledger().enter(holder, total))
                .listed_as(holder);
        if access == Access::Read {
            allocation.resource().make_read_only();
        }
        Buffer::from_allocation(allocation, len)
    }
}
