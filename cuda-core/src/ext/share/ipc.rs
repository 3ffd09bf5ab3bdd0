//! Memory that another program shares by `cudaIpcGetMemHandle`, as PyTorch does.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::{ImportedMemory, ShareHandle};

use crate::base::{Error, ErrorKind, MemoryKind, Result};
use crate::context::{Blocking, DeferredDrop, Teardown};
use crate::memory::{Allocation, Buffer, Extent, FreeWhen, Freed, Owner, Readiness, byte_size};
use crate::runtime::Stream;

impl Teardown for ImportedMemory {}

impl Owner for DeferredDrop<ImportedMemory> {
    fn free_when(&self) -> FreeWhen {
        FreeWhen::Idle
    }

    fn blocking(&self) -> Blocking {
        Blocking::AsPromised
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn free(self: Arc<Self>, _: Freed<'_>) -> Result<()> {
        Ok(())
    }
}

/// PyTorch puts a version and one of these in front of its handles.
const TORCH_PLAIN: u8 = b'c';
const TORCH_EXPANDABLE: u8 = b'e';

/// Maps `len` elements of another process's `cudaMalloc` memory, from `byte_offset` on.
///
/// `handle` is the 64 bytes of a `cudaIpcMemHandle_t`, or the 66 in which PyTorch wraps them.
/// Dropping the buffer blocks until the work that uses it has finished.
///
/// # Errors
/// [`ErrorKind::InvalidArgument`] if the handle is malformed, stale or this process's own, or the
/// elements are misaligned or reach past the allocation. [`ErrorKind::NotSupported`] for PyTorch's
/// expandable segments.
///
/// # Safety
/// - The other process keeps the memory until the buffer, and every graph that uses it, is gone.
/// - Uses through other imports and in other processes are yours to order.
pub unsafe fn import_ipc<T: Pod>(
    stream: &Stream,
    handle: &[u8],
    byte_offset: usize,
    len: usize,
) -> Result<Buffer<T>> {
    let stream = stream.for_allocation()?;
    let handle = parse(handle)?;
    let bytes = byte_size::<T>(len)?;
    let gpu = stream.gpu();
    // SAFETY: the caller vouches for the memory, and the driver checks the handle.
    let open = |context: &_| unsafe { ImportedMemory::open(context, &handle) };
    let memory = gpu.deferred_drop(gpu.enter_and_call(open).map_err(explain)?);
    let size = memory.size();
    if byte_offset.checked_add(bytes).is_none_or(|end| end > size) {
        return Err(Error::invalid(format!(
            "{bytes} bytes at offset {byte_offset} do not fit in the shared allocation of {size}"
        )));
    }
    let address = memory.address().byte_add(byte_offset);
    let extent = Extent { address, bytes, kind: MemoryKind::Device };
    // SAFETY: the extent lies in the mapping, which lasts as long as `memory`.
    let allocation =
        unsafe { Allocation::owned(stream.outside(), extent, Readiness::Idle, Arc::new(memory)) };
    Buffer::from_allocation(allocation.listed_as("an imported buffer"), len)
}

fn parse(handle: &[u8]) -> Result<ShareHandle> {
    let bare = match handle {
        _ if handle.len() == size_of::<ShareHandle>() => handle,
        [_, TORCH_EXPANDABLE, ..] => {
            let problem = "the handle is of one of PyTorch's expandable segments; turn \
                           expandable_segments off in the process that shares it";
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        [_, TORCH_PLAIN, rest @ ..] => rest,
        _ => handle,
    };
    bare.try_into().map(ShareHandle).map_err(|_| {
        let len = handle.len();
        Error::invalid(format!(
            "these {len} bytes are no IPC handle, which has 64, or 66 from PyTorch"
        ))
    })
}

fn explain(error: Error) -> Error {
    use cuda_driver::ErrorKind::{InvalidContext, InvalidValue};
    if !matches!(error.driver().map(|it| it.kind()), Some(InvalidContext | InvalidValue)) {
        return error;
    }
    Error::invalid(format!("the IPC handle names no live memory of another process: {error}"))
}
