//! Memory and semaphores that are shared with another API, such as Vulkan, by opaque descriptors.
//!
//! Give that API the device whose UUID is [`Device::uuid`].
#![allow(unsafe_code)]

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::{
    Access, ExternalMapping, ExternalSemaphore, HandleTypes, PhysicalMemory, PhysicalProperties,
    Reservation,
};
pub use cuda_driver::{Dedication, SemaphoreKind};

use crate::backing::Addresses;
use crate::base::{Error, MemoryKind, Result};
use crate::context::Need;
use crate::ext::share::refused_as;
use crate::memory::{Allocation, Buffer, Extent, Readiness, Release, Use, byte_size};
use crate::ops::{KernelArguments, Passed};
use crate::runtime::{Device, Stream};

const IMPORTED: &str = "another API's memory";
const EXPORTED: &str = "memory for another API";

/// One allocation of device memory, on its way between Ferrule and another API.
#[derive(Debug)]
pub struct ExternalMemory {
    /// An opaque descriptor, as from `vkGetMemoryFdKHR` or for `VkImportMemoryFdInfoKHR`.
    pub descriptor: OwnedFd,
    /// The size of the whole allocation.
    pub bytes: usize,
    /// How it was allocated.
    pub dedication: Dedication,
}

impl ExternalMemory {
    /// Maps it on `stream`'s device, as a buffer of as many elements as fit. The descriptor is closed,
    /// whatever the outcome, and the other API may free its own handle at any time.
    ///
    /// Dropping the buffer waits for the device.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument) if it is not memory of this
    /// device, or is smaller than `bytes`.
    ///
    /// # Safety
    /// The descriptor is an opaque export of memory, which was allocated as `dedication` says.
    pub unsafe fn import<T: Pod>(self, stream: &Stream) -> Result<Buffer<T>> {
        let Self { descriptor, bytes, dedication } = self;
        let stream = stream.for_allocation()?;
        // SAFETY: the caller's promise is the same.
        let import =
            |it: &_| unsafe { ExternalMapping::import(it, descriptor.as_fd(), bytes, dedication) };
        let mapping =
            stream.gpu().with_recovery(Need::unknown(IMPORTED), import).map_err(|error| {
                refused_as(
                    &format!("the descriptor is not {bytes} bytes of this device's memory"),
                    error,
                )
            })?;
        let address = mapping.address();
        let extent = Extent { address, bytes, kind: MemoryKind::Device };
        // SAFETY: the mapping keeps that much. Device memory has no Rust references into it for the
        // other API to invalidate.
        let memory =
            unsafe { Allocation::holding(stream, extent, address, Readiness::Idle, mapping) };
        let len = bytes.checked_div(size_of::<T>()).unwrap_or(0);
        Buffer::from_allocation(memory.listed_as(IMPORTED), len)
    }

    /// A new buffer of `len` elements, whose values are unspecified, and its memory for another API to
    /// import. That is whole pages of 2 MiB, and lasts until both have let go of it.
    pub fn allocate<T: Pod>(stream: &Stream, len: usize) -> Result<(Buffer<T>, Self)> {
        let stream = stream.for_allocation()?;
        let gpu = stream.gpu();
        let entered = &gpu.enter()?;
        let properties =
            PhysicalProperties::new(gpu.location()).handle_types(HandleTypes::FILE_DESCRIPTOR);
        let page = properties.granularity(gpu.driver())?;
        let bytes = byte_size::<T>(len)?.max(1).next_multiple_of(page);
        let create = |context: &_| PhysicalMemory::create(context, bytes, &properties);
        let physical = gpu.with_recovery(Need { purpose: EXPORTED, bytes }, create)?;
        let descriptor = physical.export()?;
        let reserve = |context: &_| Reservation::reserve(context, bytes, 0, None);
        let addresses = Addresses::from(gpu.reserve_addresses(entered, EXPORTED, bytes, reserve)?);
        let grants = [(gpu.location(), Access::ReadWrite)];
        let run = addresses.map(addresses.start(), [Ok(Arc::new(physical))], &grants)?;
        let memory =
            Allocation::of_mappings(stream, run, bytes, gpu.ledger().enter(EXPORTED, bytes));
        let buffer = Buffer::from_allocation(memory.listed_as(EXPORTED), len)?;
        Ok((buffer, Self { descriptor, bytes, dedication: Dedication::General }))
    }
}

/// Another API's semaphore, which streams wait on and signal. Queued work and graphs keep it alive,
/// and dropping it does not wait for them.
pub struct Semaphore {
    /// It comes before `uses`, so that the owner of that has the last share.
    raw: Arc<ExternalSemaphore>,
    kind: SemaphoreKind,
    /// Every use is declared as a read of this, which keeps the semaphore and orders nothing.
    uses: Buffer<u8>,
}

static_assertions::assert_impl_all!(Semaphore: Send, Sync);

#[derive(Clone, Copy)]
enum Operation {
    Wait,
    Signal,
}

impl Semaphore {
    /// Imports an opaque descriptor, as from `vkGetSemaphoreFdKHR`. It is closed, whatever the outcome.
    ///
    /// # Safety
    /// It is a semaphore of that kind, and its uses in both APIs keep to Vulkan's rules. A timeline's
    /// signals rise. A binary one's signals and waits alternate, and each wait is queued after its signal.
    /// Until a timeline's signal has been queued, whoever is to queue it makes no call that waits for the
    /// stream or the device, as dropping an array does.
    pub unsafe fn import(
        device: &Device,
        descriptor: OwnedFd,
        kind: SemaphoreKind,
    ) -> Result<Self> {
        let stream = device.new_stream()?;
        // SAFETY: the caller's promise is the same.
        let import =
            |context: &_| unsafe { ExternalSemaphore::import(context, descriptor.as_fd(), kind) };
        let raw = device
            .gpu()
            .with_recovery(Need::unknown("a semaphore"), import)
            .map(Arc::new)
            .map_err(|error| {
                refused_as(
                    &format!("the descriptor is not a {kind:?} semaphore of this device"),
                    error,
                )
            })?;
        let release = Release::Later;
        // SAFETY: its view is only declared, and the stream is new.
        let uses =
            unsafe { Buffer::standing_for(&stream, 1, Readiness::Idle, release, raw.clone())? };
        Ok(Self { raw, kind, uses })
    }
}

impl Stream {
    /// Takes `memory` over from the other API, once `semaphore` has reached `value`, which is `None` for
    /// a binary one. Later work on this stream follows the wait, and so do uses of that memory on any.
    ///
    /// `memory` is a tuple, as for a launch: `(&mut frame,)`, or `()`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument) if the value does not suit the
    /// semaphore's kind, that is another device's, or the memory is not mutable. A conditional node's body cannot hold it.
    pub fn wait_semaphore(
        &self,
        semaphore: &Semaphore,
        value: impl Into<Option<u64>>,
        memory: impl KernelArguments,
    ) -> Result<()> {
        self.use_semaphore(semaphore, value.into(), memory, Operation::Wait)
    }

    /// Hands `memory` to the other API: signals `semaphore` after this stream's work so far, and after
    /// the uses of that memory on any stream. See [`Stream::wait_semaphore`].
    pub fn signal_semaphore(
        &self,
        semaphore: &Semaphore,
        value: impl Into<Option<u64>>,
        memory: impl KernelArguments,
    ) -> Result<()> {
        self.use_semaphore(semaphore, value.into(), memory, Operation::Signal)
    }

    fn use_semaphore(
        &self,
        semaphore: &Semaphore,
        value: Option<u64>,
        memory: impl KernelArguments,
        operation: Operation,
    ) -> Result<()> {
        let value = match (semaphore.kind, value) {
            (SemaphoreKind::Timeline, Some(value)) => value,
            (SemaphoreKind::Binary, None) => 0,
            _ => {
                let problem = "a timeline semaphore takes a value, and a binary one takes `None`";
                return Err(Error::invalid(problem));
            }
        };
        semaphore.uses.allocation().check_binding(self)?;
        if let Some(capture) = self.capture() {
            capture.admit_outer_node("a use of a semaphore")?;
        }
        memory.lend(|passed, _| {
            // Reads are not ordered with each other, so other streams' would cross the handover.
            if passed.iter().filter_map(Passed::access).any(|it| it.1 == Use::Read) {
                return Err(Error::invalid(
                    "a wait or a signal takes its memory as `&mut`, or as mutable views",
                ));
            }
            // The driver refuses a semaphore on a green context's stream.
            self.outside_partition(|stream| {
                let accesses = passed.iter().filter_map(|it| Some(it.access()?.0));
                let submission = stream.submit(accesses.chain(semaphore.uses.view().access()))?;
                let raw = submission.raw();
                // SAFETY: the semaphore is of this context, and outlives the declared use. Its importer
                // has vouched for the order of the signals.
                Ok(unsafe {
                    match operation {
                        Operation::Wait => raw.wait_semaphore(&semaphore.raw, value),
                        Operation::Signal => raw.signal_semaphore(&semaphore.raw, value),
                    }
                }?)
            })
        })
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Semaphore({:?})", self.kind)
    }
}
