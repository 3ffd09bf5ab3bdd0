#![allow(unsafe_code)]

use cuda_driver::{Context, DevicePtr};

use super::abi::{self, Description};
use super::element::data_type_of;
use super::layout::check_rank;
use super::{Element, Layout, ManagedTensor, Tensor};
use crate::base::{Error, ErrorKind, MemoryKind, Result};
use crate::memory::{Allocation, Buffer, Extent, Readiness, byte_size};
use crate::runtime::Stream;

impl<T: Element> Tensor<T> {
    /// Takes a producer's tensor, without a copy. Writing one that is read-only is an error.
    ///
    /// The buffer runs from the tensor's lowest element to its highest, so with gaps in the layout
    /// it also covers elements that are not the tensor's. Dropping it blocks until the work that
    /// uses it has finished, then calls the deleter: the producer may reuse the memory at once.
    ///
    /// # Errors
    /// The elements are not `T`s, the memory is out of the device's reach, or the description is
    /// malformed; or it is an export of ours whose buffer a graph uses. The tensor is deleted.
    pub fn import(managed: ManagedTensor) -> Result<Self> {
        let stream = managed.stream().clone();
        let description = *managed.description();
        stream.driver().check_process()?;
        stream.queue().check_runs()?;
        if managed.is_in_graph {
            let problem = "a graph uses the exported buffer, and its replays would race with the \
                           import; use the buffer itself, or drop the graph before the export";
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        let found = description.data_type;
        let wanted = data_type_of::<T>()?;
        if found != wanted {
            return Err(Error::invalid(format!("the tensor holds {found}, not {wanted}")));
        }
        let kind = memory_kind(&description, &stream)?;
        let layout = read_layout(&managed)?;
        let Some((before, after)) = layout.reach() else {
            return Self::new(
                Buffer::from_allocation(Allocation::empty(&stream, kind), 0)?,
                layout,
            );
        };
        let len = before + after + 1;
        let bytes = byte_size::<T>(len)?;
        let start = lowest_address(&description, before * size_of::<T>(), bytes)?;
        let read_only = managed.is_read_only();
        let address = match kind {
            MemoryKind::Pinned => device_address(stream.device().context(), start)?,
            _ => start,
        };
        let extent = Extent { address, bytes, kind };
        let gate = managed.gate.clone();
        // SAFETY: a managed tensor's memory is as described, and ours on its stream until deleted.
        let memory = unsafe {
            Allocation::holding(&stream, extent, start, Readiness::StreamOrdered, managed)
        };
        let memory = match gate {
            Some(gate) => memory.resource().put_behind(gate).map(|()| memory)?,
            None => memory.listed_as("an imported tensor"),
        };
        if read_only {
            memory.resource().make_read_only();
        }
        Self::new(Buffer::from_allocation(memory, len)?, layout.with_offset(before))
    }
}

/// The driver will not look up a host pool's memory, whose two addresses are the same.
fn device_address(context: &Context, host: DevicePtr) -> Result<DevicePtr> {
    match context.device_address_of(host) {
        Err(error) if error.kind() == cuda_driver::ErrorKind::InvalidValue => {
            context.pointer_info(host)?.map(|_| host).ok_or_else(|| {
                Error::invalid(format!("the tensor claims that {host:?} is pinned, but it is not"))
            })
        }
        outcome => Ok(outcome?),
    }
}

fn memory_kind(description: &Description, stream: &Stream) -> Result<MemoryKind> {
    let Description { device_type, device_id, .. } = *description;
    let Some(&(_, kind)) = abi::DEVICE_TYPES.iter().find(|(known, _)| *known == device_type) else {
        return Err(Error::of(
            ErrorKind::NotSupported,
            format!(
                "the tensor's device type is {device_type}, not CUDA device, pinned or managed \
                 memory; move it to the GPU first"
            ),
        ));
    };
    let ordinal = stream.device().id().ordinal();
    if kind == MemoryKind::Device && usize::try_from(device_id) != Ok(ordinal) {
        return Err(Error::invalid(format!(
            "the tensor is on device {device_id}, but the stream on device {ordinal}"
        )));
    }
    Ok(kind)
}

fn read_layout(managed: &ManagedTensor) -> Result<Layout> {
    let Description { rank, shape, strides, .. } = *managed.description();
    let rank = usize::try_from(rank)
        .map_err(|_| Error::invalid(format!("the tensor claims {rank} dimensions")))?;
    check_rank(rank)?;
    if rank == 0 {
        return Layout::packed(&[]);
    }
    let read = |array: *const i64| {
        // SAFETY: a managed tensor's arrays, where it has them, are as long as its rank.
        (!array.is_null()).then(|| unsafe { std::slice::from_raw_parts(array, rank) })
    };
    let shape = read(shape).ok_or_else(|| Error::invalid("the tensor has no shape"))?;
    let extents: Result<Vec<_>, _> = shape.iter().map(|&extent| usize::try_from(extent)).collect();
    let extents = extents.map_err(|_| {
        Error::invalid(format!("the tensor's shape {shape:?} has a negative extent"))
    })?;
    match read(strides) {
        Some(strides) => {
            Layout::strided(&extents, &Vec::from_iter(strides.iter().map(|&step| step as isize)))
        }
        None => Layout::packed(&extents),
    }
}

/// The start of `bytes` of memory, of which `before` precede the tensor's first element.
fn lowest_address(description: &Description, before: usize, bytes: usize) -> Result<DevicePtr> {
    let data = DevicePtr::from_host(description.data);
    let offset = description.byte_offset;
    let first = data.as_raw().checked_add(offset).filter(|_| data != DevicePtr::NULL);
    let start = first.and_then(|first| first.checked_sub(before as u64));
    match start.filter(|start| start.checked_add(bytes as u64).is_some()) {
        Some(start) => Ok(DevicePtr::from_raw(start)),
        None => Err(Error::invalid(format!(
            "{bytes} bytes of a tensor cannot lie at {data:?} with a byte offset of {offset}"
        ))),
    }
}
