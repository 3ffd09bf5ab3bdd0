//! Sharing weights, pools, buffers and events with other processes on one Linux machine.
//!
//! Each `export` method gives an [`Export`], which is sent over a Unix socket and imported there.
//!
//! **A descriptor lets its holder read and write the memory for as long as it likes.** A pool's
//! covers all the pool's buffers, and a virtual buffer's covers its whole chunks. Neither can be
//! revoked, and a read-only import binds only the importer that asks for it. Streams of different
//! processes are not ordered against each other, except through a shared event.

mod event;
mod header;
mod imported_pool;
mod ipc;
mod mapped;
mod pool;
mod socket;

use std::hash::{BuildHasher, Hash, RandomState};
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use bytemuck::Pod;
use cuda_driver::{Context, Driver, Uuid};
pub use header::ExportKind;
use header::{Header, NO_HANDLE, Place, malformed};
pub use imported_pool::ImportedPool;
pub use ipc::import_ipc;
use rustix::io::{FdFlags, fcntl_setfd};

use crate::base::{Error, ErrorKind, Result};
use crate::memory::View;
use crate::runtime::{Device, Stream};

/// A checked header and its close-on-exec descriptors. It can be sent and imported many times.
///
/// ```
/// use std::os::unix::net::UnixStream;
/// use cuda_core::share::Export;
/// use cuda_core::{Access, HandleTypes, VirtualBuffer};
/// # let stream = cuda_test_utils::stream();
/// let (here, there) = UnixStream::pair()?;
/// let shareable = VirtualBuffer::builder(&stream).exportable(HandleTypes::FILE_DESCRIPTOR);
/// let mut weights = shareable.build()?;
/// weights.grow(4)?;
/// stream.fill(&mut weights, 0.5f32)?;
/// weights.export()?.send(&here)?;
///
/// // In the other process:
/// let export = Export::receive(&there)?;
/// let stream = export.open_device(stream.device().driver())?.new_stream()?;
/// let mapped = export.import_virtual::<f32>(&stream, Access::Read)?;
/// assert_eq!(stream.download(&mapped)?, [0.5; 4]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Export {
    header: Header,
    descriptors: Vec<OwnedFd>,
}

static_assertions::assert_impl_all!(Export: Send, Sync);

/// A number for `value` that means something only to this process, and gives no address away.
fn token(value: impl Hash) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one((std::process::id(), value))
}

impl Header {
    /// For an export from `context`'s device, with the fields that depend on the kind left zero.
    fn new(kind: ExportKind, context: &Context) -> Result<Self> {
        Ok(Self {
            kind,
            place: Place::Device,
            descriptors: 0,
            device: context.device().uuid()?,
            bytes: 0,
            chunk_size: 0,
            process: token(()),
            pool: 0,
            handle: NO_HANDLE,
        })
    }
}

impl Export {
    fn new(header: Header, descriptors: Vec<OwnedFd>) -> Result<Self> {
        header.check()?;
        let claimed = header.descriptors;
        let found = descriptors.len();
        if claimed as usize != found {
            return Err(malformed(format!("it counts {claimed} descriptors, but has {found}")));
        }
        Ok(Self { header, descriptors })
    }

    /// Puts together an export that came by some other transport than [`Export::receive`].
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] for another version, and [`ErrorKind::InvalidArgument`] for a
    /// header that is malformed or past a limit. The descriptors are closed.
    pub fn from_parts(header: &[u8], descriptors: Vec<OwnedFd>) -> Result<Self> {
        let export = Self::new(Header::decode(header)?, descriptors)?;
        for descriptor in &export.descriptors {
            fcntl_setfd(descriptor, FdFlags::CLOEXEC).map_err(std::io::Error::from)?;
        }
        Ok(export)
    }

    /// The header's bytes and the descriptors, for a transport of your own.
    pub fn into_parts(self) -> (Vec<u8>, Vec<OwnedFd>) {
        (self.header.encode(), self.descriptors)
    }

    /// What was exported.
    pub fn kind(&self) -> ExportKind {
        self.header.kind
    }

    /// The exporter's device. Two processes may number their devices differently.
    pub fn device_uuid(&self) -> Uuid {
        self.header.device
    }

    /// Opens the exporter's device, whatever its ordinal is here.
    ///
    /// # Errors
    /// [`ErrorKind::NoDevice`] if this process cannot see it.
    pub fn open_device(&self, driver: &Driver) -> Result<Device> {
        let uuid = self.device_uuid();
        for ordinal in 0..driver.device_count()? {
            if driver.device(ordinal)?.uuid()? == uuid {
                return Device::open_with(driver, ordinal);
            }
        }
        let problem =
            format!("the export's device, {uuid}, is not visible; see CUDA_VISIBLE_DEVICES");
        Err(Error::of(ErrorKind::NoDevice, problem))
    }

    /// The header, if it is of `kind` and `device` can import it.
    fn header_for(&self, kind: ExportKind, device: &Device) -> Result<&Header> {
        let header = &self.header;
        let here = device.uuid()?;
        if header.kind != kind {
            return Err(Error::invalid(format!("the export is {}, not {kind}", header.kind)));
        }
        if header.place == Place::Device && header.device != here {
            return Err(Error::invalid(format!(
                "the export is on {}, not on {here}; use Export::open_device",
                header.device
            )));
        }
        // The driver supports that for physical memory alone.
        let is_physical = matches!(kind, ExportKind::VirtualBuffer | ExportKind::Weights);
        if !is_physical && header.process == token(()) {
            let problem = format!("{kind} cannot be imported by the process that exported it");
            return Err(Error::invalid(problem));
        }
        Ok(header)
    }
}

impl Header {
    /// The claimed size, in bytes and in elements.
    fn size_in<T>(&self) -> Result<(usize, usize)> {
        let bytes = usize::try_from(self.bytes).map_err(malformed)?;
        if bytes.checked_rem(size_of::<T>()) != Some(0) {
            let name = std::any::type_name::<T>();
            return Err(Error::invalid(format!(
                "the export's {bytes} bytes do not divide into {name}"
            )));
        }
        Ok((bytes, bytes / size_of::<T>()))
    }
}

/// Says what the driver's bare refusal of an import means.
pub(super) fn refused_as(problem: &str, error: impl Into<Error>) -> Error {
    let error = error.into();
    match error.kind() {
        ErrorKind::InvalidArgument | ErrorKind::NotSupported | ErrorKind::Other => {
            Error::invalid(format!("{problem} ({error})"))
        }
        _ => error,
    }
}

/// Blocks until another process may read `elements`, and returns their home stream.
fn wait_for_writes<T: Pod>(elements: View<'_, T>) -> Result<Stream> {
    let home = elements.allocation().resource().home();
    // The other process goes on using it unseen.
    home.acquire(elements)?;
    home.synchronize().map(|()| home)
}
