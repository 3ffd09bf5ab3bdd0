//! Importing pools and their buffers.
//!
//! The driver gives one handle for all imports of a pool or an allocation, and the first free ends
//! them all. So imports are counted, and importing and freeing happen under the count's lock.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::{Access, DeviceMemory, DevicePtr, MemoryPool};

use super::header::Place;
use super::{Export, ExportKind, Header, refused_as};
use crate::base::{Error, MemoryKind, Mutex, Rank, Result, Shortage, close};
use crate::context::{Blocking, DeferredDrop, LedgerEntry, Teardown, pool_addresses};
use crate::memory::{Allocation, Buffer, Extent, FreeWhen, Freed, Owner, Readiness};
use crate::runtime::{Device, Stream};

const HOLDER: &str = "an imported pool";

static IMPORTED: Mutex<Vec<Import>> = Mutex::new(Rank::ImportedPools, Vec::new());

/// Another process's pool. It cannot allocate, but it maps the buffers that that process exports.
///
/// Clones are cheap, and imported buffers keep the pool open.
///
/// ```
/// use std::os::unix::net::UnixStream;
/// use cuda_core::share::Export;
/// use cuda_core::{Driver, Result};
///
/// fn read_from_server(socket: &UnixStream) -> Result<Vec<f32>> {
///     let (pool, buffer) = (Export::receive(socket)?, Export::receive(socket)?);
///     let stream = pool.open_device(&Driver::load()?)?.new_stream()?;
///     // SAFETY: the server is ours, and keeps the buffer until we hang up.
///     let buffer = unsafe { pool.import_pool(stream.device())?.import_buffer(&stream, &buffer)? };
///     stream.download(&buffer)
/// }
/// # assert!(read_from_server(&{ UnixStream::pair()?.0 }).is_err());
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct ImportedPool(Arc<DeferredDrop<ImportRef>>);

static_assertions::assert_impl_all!(ImportedPool: Send, Sync);

/// A pool that this process has open.
#[derive(Debug)]
struct Import {
    pool: MemoryPool,
    claims: usize,
    /// The driver leaves a pinned pool's imported buffers in the GPU's address map. Were the pool
    /// destroyed, whatever got those addresses next would fail with `ALREADY_MAPPED`.
    stays_open: bool,
    /// How many buffers stand for each mapped allocation.
    buffers: HashMap<DevicePtr, usize>,
    _entry: LedgerEntry,
}

/// One count on an [`Import`].
#[derive(Debug)]
struct ImportRef {
    /// The address that is the driver's handle.
    handle: usize,
    header: Header,
    device: Device,
}

fn position(imports: &[Import], handle: usize, device: &Device) -> Option<usize> {
    imports.iter().position(|Import { pool, .. }| {
        pool.as_raw().addr() == handle && pool.context().driver() == device.driver()
    })
}

impl Export {
    /// Opens an exported pool. The driver reserves as many addresses for it as in the exporter.
    ///
    /// Importing a pool again is harmless: it stays open until all its imports are dropped.
    /// **A pinned pool stays open until the process ends**, and keeps its addresses and the device's
    /// context, since the driver cannot reuse those addresses. A host
    /// [`VirtualBuffer`](crate::VirtualBuffer) has no such cost.
    ///
    /// # Errors
    /// The export is of another kind or device, is this process's own, or is not a pool.
    ///
    /// # Safety
    /// The pool is another process's, and no other library in this process has imported it. The
    /// driver would give both the same handle, and either could destroy it.
    pub unsafe fn import_pool(&self, device: &Device) -> Result<ImportedPool> {
        let header = *self.header_for(ExportKind::Pool, device)?;
        let handle = self.claim_pool(device)?;
        let claim = ImportRef { handle, header, device: device.clone() };
        if header.place == Place::Host {
            claim.with(|import| {
                import.pool.set_access(device.location(), Access::ReadWrite)?;
                import.stays_open = true;
                Ok(())
            })?;
        }
        Ok(ImportedPool(Arc::new(device.gpu().deferred_drop(claim))))
    }

    fn claim_pool(&self, device: &Device) -> Result<usize> {
        let gpu = device.gpu();
        let entered = &gpu.enter()?;
        let context = gpu.context(entered);
        let addresses = pool_addresses(match usize::try_from(self.header.bytes) {
            Ok(cap) if cap > 0 => cap,
            _ => context.device().total_memory()?,
        });

        let mut imports = IMPORTED.lock();
        let raw = match MemoryPool::import_raw(context, self.descriptors[0].as_fd()) {
            Ok(raw) => raw,
            Err(error) => {
                // The diagnosis calls the user's hook.
                drop(imports);
                let error = refused_as("the export's descriptor is not a pool", error);
                return Err(gpu.explain(entered, error, Shortage::of_addresses(HOLDER, addresses)));
            }
        };
        match position(&imports, raw.addr(), device) {
            Some(index) => imports[index].claims += 1,
            None => imports.push(Import {
                // SAFETY: no import has this handle, and our caller rules out other owners.
                pool: unsafe { MemoryPool::from_raw(context, raw) },
                claims: 1,
                stays_open: false,
                buffers: HashMap::new(),
                _entry: gpu.ledger().enter(HOLDER, addresses),
            }),
        }
        Ok(raw.addr())
    }
}

impl ImportedPool {
    /// Maps one of the pool's buffers. It gives no host slices, even if the pool is pinned.
    ///
    /// A buffer may be imported many times, and stays mapped until all of those are dropped. They
    /// are not ordered against each other. Dropping one waits for the work that uses it, so the
    /// exporter may be told at once.
    ///
    /// # Errors
    /// The export is of another kind or pool, or claims more bytes than the allocation has.
    ///
    /// # Safety
    /// The export's handle is what [`Buffer::export`] made, and the exporter neither drops that
    /// buffer nor exits before this one is dropped. The driver leaves anything else undefined.
    pub unsafe fn import_buffer<T: Pod>(
        &self,
        stream: &Stream,
        export: &Export,
    ) -> Result<Buffer<T>> {
        let stream = stream.for_allocation()?;
        let claim = &self.0;
        let header = export.header_for(ExportKind::PoolBuffer, stream.device())?;
        let (bytes, len) = header.size_in::<T>()?;
        if (header.process, header.pool) != (claim.header.process, claim.header.pool) {
            return Err(Error::invalid("the exported buffer belongs to another pool"));
        }
        if *stream.device() != claim.device {
            return Err(Error::invalid(
                "the pool was imported on another device than the stream's",
            ));
        }
        let address = claim.with(|import| {
            // SAFETY: the caller's promise is the same.
            let address = unsafe { import.pool.import_allocation(&header.handle)? };
            *import.buffers.entry(address).or_default() += 1;
            Ok(address)
        })?;
        let extent = Extent { address, bytes, kind: MemoryKind::Device };
        // SAFETY: the count keeps it mapped. It is handed out only if it holds `bytes`.
        let allocation =
            unsafe { Allocation::owned(stream, extent, Readiness::Idle, claim.clone()) };
        let allocation = allocation.listed_as("a buffer of an imported pool");
        let held = claim.device.context().bytes_after(address)?;
        if bytes > held {
            let problem = format!("the export claims {bytes} bytes, but its allocation has {held}");
            return Err(Error::invalid(problem));
        }
        Buffer::from_allocation(allocation, len)
    }

    /// Drops this handle. If it is the last owner, returns the error that dropping sends to the
    /// hook.
    pub fn close(self) -> Result<()> {
        close(self.0.device.driver().clone(), self)
    }
}

impl ImportRef {
    fn with<R>(&self, work: impl FnOnce(&mut Import) -> Result<R>) -> Result<R> {
        let mut imports = IMPORTED.lock();
        let index = position(&imports, self.handle, &self.device);
        work(&mut imports[index.ok_or_else(|| Error::invalid("the imported pool is closed"))?])
    }
}

impl Import {
    fn free(&mut self, address: DevicePtr, bytes: usize) -> Result<()> {
        let count = self.buffers.entry(address).or_insert(1);
        if *count > 1 {
            *count -= 1;
            return Ok(());
        }
        // The count stays after a failure, which keeps the pool from being destroyed.
        // The free is not in stream order, which would bring the default pool into being.
        // SAFETY: this was the last buffer, and the work of each has finished. The driver frees by
        // the address alone.
        unsafe { DeviceMemory::from_raw(self.pool.context(), address, bytes) }.close()?;
        self.buffers.remove(&address);
        Ok(())
    }
}

impl Owner for DeferredDrop<ImportRef> {
    fn blocking(&self) -> Blocking {
        Blocking::AsPromised
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn free_when(&self) -> FreeWhen {
        FreeWhen::Idle
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        self.with(|import| import.free(freed.address(), freed.bytes()))
    }
}

impl Teardown for ImportRef {}

impl Drop for ImportRef {
    fn drop(&mut self) {
        let mut imports = IMPORTED.lock();
        let Some(index) = position(&imports, self.handle, &self.device) else { return };
        let import = &mut imports[index];
        import.claims -= 1;
        // A buffer that could not be freed leaks the pool with it. The pool need not be retired,
        // as no stream has allocated from it or freed to it.
        if import.claims == 0 && import.buffers.is_empty() && !import.stays_open {
            imports.swap_remove(index);
        }
    }
}
