#![allow(unsafe_code)]

use std::sync::Arc;

use cuda_driver::DevicePtr;

use super::abi::{self, Description};
use super::element::data_type_of;
use super::{DataType, Element, Layout, ManagedTensor, Tensor};
use crate::base::{Error, ErrorKind, MemoryKind, Result};
use crate::memory::{Allocation, Frozen, Use, View};
use crate::runtime::Stream;

/// A claim on a tensor that a consumer is using. If this is dropped, the consumer's deleter frees
/// the memory.
#[derive(Debug)]
pub struct Exported<T>(Arc<Tensor<T>>);

static_assertions::assert_impl_all!(Exported<f32>: Send, Sync);

impl<T> Exported<T> {
    /// The tensor, once the consumer has called its deleter. Later uses come after the consumer's.
    ///
    /// # Errors
    /// The consumer still has it, and the claim comes back.
    pub fn reclaim(self) -> Result<Tensor<T>, Self> {
        Arc::try_unwrap(self.0).map_err(Self)
    }
}

impl<T: Element> Tensor<T> {
    /// Hands the tensor to a consumer that will read and write it on `consumer`.
    ///
    /// That stream is ordered after the buffer's earlier uses, and whatever it has queued when the
    /// deleter is called comes before the next use or the free.
    ///
    /// The host does not wait for device memory. For pinned or managed memory it waits for those
    /// earlier uses, since a consumer such as NumPy reads it with no stream.
    ///
    /// # Errors
    /// The memory is read-only or asleep, it is pinned or managed and a graph writes it, or the
    /// stream is capturing. The tensor is dropped.
    pub fn export(mut self, consumer: &Stream) -> Result<(ManagedTensor, Exported<T>)> {
        consumer.queue().check_runs()?;
        prepare_for_host(self.buffer.allocation(), Use::Write)?;
        consumer.acquire_mut(&mut self.buffer)?;
        let tensor = Arc::new(self);
        // SAFETY: the write is declared, and the claim gives no access while the consumer has it.
        Ok((unsafe { tensor.describe(consumer, 0)? }, Exported(tensor)))
    }

    /// Like [`Tensor::export`], with DLPack's read-only flag. The tensor stays readable here, and
    /// may go to any number of consumers.
    pub fn export_read_only(self: &Arc<Self>, consumer: &Stream) -> Result<ManagedTensor> {
        consumer.queue().check_runs()?;
        prepare_for_host(self.buffer.allocation(), Use::Read)?;
        consumer.acquire(&self.buffer)?;
        // SAFETY: the read is declared, and nobody can write while the consumer has a share.
        unsafe { self.describe(consumer, abi::READ_ONLY) }
    }

    /// # Safety
    /// `consumer` may use the buffer as `flags` allow, for as long as the result exists.
    unsafe fn describe(self: &Arc<Self>, consumer: &Stream, flags: u64) -> Result<ManagedTensor> {
        // The buffer may have been replaced through `buffer_mut`.
        self.layout.check_fits(self.buffer.len())?;
        let elements = (self.buffer.view(), data_type_of::<T>()?);
        // SAFETY: the tensor keeps its buffer, and the caller vouches for the stream.
        unsafe { describe(elements, &self.layout, self.clone(), consumer, flags) }
    }
}

impl<T: Element> Frozen<T> {
    /// Hands the tensor that `layout` picks out to a consumer that will read it on `consumer`, with
    /// DLPack's read-only flag. It stays readable here, and may go to any number of consumers.
    ///
    /// The memory lasts until the consumer has called the deleter, and `consumer` has finished what it
    /// has been given by then.
    ///
    /// # Errors
    /// The layout reaches outside the buffer, the memory is asleep, or the stream is capturing.
    pub fn export_dlpack(&self, layout: &Layout, consumer: &Stream) -> Result<ManagedTensor> {
        self.export_as(data_type_of::<T>()?, layout, consumer)
    }

    /// The layout counts elements of `data_type`, whose size is whole bytes.
    pub(crate) fn export_as(
        &self,
        data_type: DataType,
        layout: &Layout,
        consumer: &Stream,
    ) -> Result<ManagedTensor> {
        layout.check_fits(self.view().byte_len() / size_of_element(data_type))?;
        consumer.queue().check_runs()?;
        prepare_for_host(self.view().allocation(), Use::Read)?;
        consumer.acquire(self)?;
        // SAFETY: the read is declared, nobody can write, and the clone keeps the memory.
        unsafe {
            describe((self.view(), data_type), layout, self.clone(), consumer, abi::READ_ONLY)
        }
    }
}

fn size_of_element(data_type: DataType) -> usize {
    usize::from(data_type.bits) * usize::from(data_type.lanes) / 8
}

/// # Safety
/// The layout fits in the elements, which `owner` keeps. `consumer` may use them as `flags` allow, for
/// as long as the result exists.
unsafe fn describe<T: Element>(
    (elements, data_type): (View<'_, T>, DataType),
    layout: &Layout,
    owner: impl Send + 'static,
    consumer: &Stream,
    flags: u64,
) -> Result<ManagedTensor> {
    let kind = elements.kind();
    let Some(&(device_type, _)) = abi::DEVICE_TYPES.iter().find(|(_, known)| *known == kind) else {
        let reason = format!("DLPack has no device type for {kind:?} memory");
        return Err(Error::of(ErrorKind::NotSupported, reason));
    };
    let memory = elements.allocation();
    let harmless = (flags == abi::READ_ONLY).then_some(Use::Read);
    let is_in_graph = memory.resource().use_by_graphs()? > harmless;
    let skipped = (elements.start().as_raw() - memory.start().as_raw()) as usize;
    let start = memory.host_address().byte_add(skipped);
    let device = memory.origin().device().id();
    let shape = Vec::from_iter(layout.shape().iter().map(|&extent| extent as i64));
    let strides = Vec::from_iter(layout.strides().iter().map(|&stride| stride as i64));
    // Some consumers ignore `byte_offset`, so the pointer itself is moved.
    let first = layout
        .reach()
        .map_or(DevicePtr::NULL, |_| start.byte_add(layout.offset() * size_of_element(data_type)));
    let description = Description {
        data: first.as_host(),
        device_type,
        device_id: if kind == MemoryKind::Device { device.ordinal() as i32 } else { 0 },
        rank: shape.len() as i32,
        data_type,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    // The consumer goes on using the stream, so that is kept too.
    let kept = (shape, strides, owner, consumer.clone());
    // SAFETY: the description points into what is kept, and the caller vouches for the stream.
    let mut managed = unsafe { ManagedTensor::pack(description, flags, kept, consumer) };
    managed.gate = memory.resource().gate();
    managed.is_in_graph = is_in_graph;
    Ok(managed)
}

/// A consumer may use pinned or managed memory on the host, knowing none of its state.
fn prepare_for_host(memory: &Allocation, usage: Use) -> Result<()> {
    if !memory.kind().is_host_visible() || memory.size() == 0 {
        return Ok(());
    }
    if memory.resource().use_by_graphs()? == Some(Use::Write) {
        let reason = "a graph writes this host memory, and could be replayed under its consumer";
        return Err(Error::of(ErrorKind::InUse, reason));
    }
    memory.undo_discard()?;
    memory.resource().admit_host(usage)
}
