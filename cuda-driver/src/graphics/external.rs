//! Memory and semaphores that another API, such as Vulkan, has exported as descriptors.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use cuda_sys::{
    CUDA_EXTERNAL_MEMORY_BUFFER_DESC, CUDA_EXTERNAL_MEMORY_DEDICATED,
    CUDA_EXTERNAL_MEMORY_HANDLE_DESC, CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC,
    CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS, CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS, CUexternalMemory,
    CUexternalMemoryHandleType, CUexternalSemaphore, CUexternalSemaphoreHandleType,
};

use crate::handle::Handle;
use crate::{Context, DeviceMemory, DevicePtr, Error, Result, Stream};

/// How the other API allocated some memory. The wrong one gives wrong data, and no error.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Dedication {
    /// For one buffer or image, as with `VkMemoryDedicatedAllocateInfo`.
    Dedicated,
    /// For any resources that are bound to it.
    General,
}

/// How the other API made a semaphore.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum SemaphoreKind {
    /// Each wait takes one signal, which was queued before it.
    Binary,
    /// Signals raise a counter, and a wait is for a value.
    Timeline,
}

/// Another API's memory, mapped. Dropping it waits for all work on the device.
#[derive(Debug)]
pub struct ExternalMapping {
    /// It must be freed first.
    mapping: DeviceMemory,
    _memory: Handle<CUexternalMemory>,
}

/// Another API's semaphore.
#[derive(Debug)]
pub struct ExternalSemaphore {
    handle: Handle<CUexternalSemaphore>,
}

destroyed_by!(CUexternalMemory, cuDestroyExternalMemory);
destroyed_by!(CUexternalSemaphore, cuDestroyExternalSemaphore);
static_assertions::assert_impl_all!(ExternalMapping: Send, Sync);
static_assertions::assert_impl_all!(ExternalSemaphore: Send, Sync);

/// Gives a copy of `descriptor` to `import`, and sees that the copy is closed exactly once.
///
/// The driver closes it on success, and after some failures but not others. By then another thread
/// may have the number, so the original is used to tell.
fn hand_over(
    context: &Context,
    descriptor: BorrowedFd<'_>,
    import: impl FnOnce(c_int) -> Result<()>,
) -> Result<()> {
    // Another thread's copy of the same descriptor could not be told from this one.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    context.driver().check_thread()?;
    let _alone = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let copy = descriptor.try_clone_to_owned();
    let copy =
        copy.map_err(|error| Error::invalid(format!("cannot copy the descriptor: {error}")))?;
    let number = copy.into_raw_fd();
    import(number).inspect_err(|_| {
        if is_same_open_file(descriptor, number) {
            // SAFETY: the driver has left it open, so it is still ours.
            drop(unsafe { OwnedFd::from_raw_fd(number) });
        }
    })
}

/// Every export is of one device file, so inodes say nothing. Only copies share their status flags.
fn is_same_open_file(ours: BorrowedFd<'_>, number: c_int) -> bool {
    let ours = ours.as_raw_fd();
    // SAFETY: only our own file's flags change, and they are put back. A closed number is an error.
    unsafe {
        let flags = libc::fcntl(ours, libc::F_GETFL);
        let is_mirrored = |flags: c_int| {
            libc::fcntl(ours, libc::F_SETFL, flags);
            libc::fcntl(number, libc::F_GETFL) == libc::fcntl(ours, libc::F_GETFL)
        };
        is_mirrored(flags ^ libc::O_NONBLOCK) & is_mirrored(flags)
    }
}

impl ExternalMapping {
    /// Imports an opaque descriptor, and maps all of its `bytes`. The driver gets a copy of it.
    ///
    /// # Safety
    /// It is memory of this device, allocated as `dedication` says.
    pub unsafe fn import(
        context: &Context,
        descriptor: BorrowedFd<'_>,
        bytes: usize,
        dedication: Dedication,
    ) -> Result<Self> {
        let size = bytes as u64;
        let is_dedicated = dedication == Dedication::Dedicated;
        let mut description = CUDA_EXTERNAL_MEMORY_HANDLE_DESC {
            type_: CUexternalMemoryHandleType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD,
            size,
            flags: if is_dedicated { CUDA_EXTERNAL_MEMORY_DEDICATED } else { 0 },
            ..Default::default()
        };
        let whole = CUDA_EXTERNAL_MEMORY_BUFFER_DESC { size, ..Default::default() };
        let mut raw = null_mut();
        let mut address = 0;
        // SAFETY: the pointers are valid, and both objects are ours alone. The mapping is what
        // checks the size.
        unsafe {
            hand_over(context, descriptor, |number| {
                description.handle.fd = number;
                call_in!(context, cuImportExternalMemory(&mut raw, &description))
            })?;
            let memory = Handle::owned(context, raw);
            call_in!(context, cuExternalMemoryGetMappedBuffer(&mut address, raw, &whole))?;
            let mapping = DeviceMemory::from_raw(context, DevicePtr::from_raw(address), bytes);
            Ok(Self { mapping, _memory: memory })
        }
    }

    /// The first byte.
    pub fn address(&self) -> DevicePtr {
        self.mapping.address()
    }
}

impl ExternalSemaphore {
    handle_methods!(CUexternalSemaphore);

    /// Imports an opaque descriptor. The driver gets a copy of it.
    ///
    /// # Safety
    /// It is a semaphore of that kind, of this device.
    pub unsafe fn import(
        context: &Context,
        descriptor: BorrowedFd<'_>,
        kind: SemaphoreKind,
    ) -> Result<Self> {
        use CUexternalSemaphoreHandleType as Raw;
        let type_ = match kind {
            SemaphoreKind::Binary => Raw::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD,
            SemaphoreKind::Timeline => Raw::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD,
        };
        let mut description = CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC { type_, ..Default::default() };
        let mut raw = null_mut();
        // SAFETY: the pointers are valid, and the semaphore is ours alone.
        unsafe {
            hand_over(context, descriptor, |number| {
                description.handle.fd = number;
                call_in!(context, cuImportExternalSemaphore(&mut raw, &description))
            })?;
            Ok(Self::from_raw(context, raw))
        }
    }
}

impl Stream {
    /// Holds later work back until a timeline has reached `value`, or a binary semaphore is signalled.
    /// The driver refuses this, and a signal, on a green context's stream.
    ///
    /// # Safety
    /// The semaphore is of this stream's context, and outlives the wait. A binary one's signal has
    /// been queued.
    pub unsafe fn wait_semaphore(&self, semaphore: &ExternalSemaphore, value: u64) -> Result<()> {
        let mut wait = CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS::default();
        wait.params.fence.value = value;
        let raw = semaphore.as_raw();
        // SAFETY: the caller vouches for the semaphore.
        unsafe {
            call_in!(self.context(), cuWaitExternalSemaphoresAsync(&raw, &wait, 1, self.as_raw()))
        }
    }

    /// Queues a signal, which sets a timeline to `value`.
    ///
    /// # Safety
    /// The semaphore is of this stream's context, and outlives the signal.
    pub unsafe fn signal_semaphore(&self, semaphore: &ExternalSemaphore, value: u64) -> Result<()> {
        let mut signal = CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS::default();
        signal.params.fence.value = value;
        let raw = semaphore.as_raw();
        // SAFETY: the caller vouches for the semaphore.
        unsafe {
            call_in!(
                self.context(),
                cuSignalExternalSemaphoresAsync(&raw, &signal, 1, self.as_raw())
            )
        }
    }
}
