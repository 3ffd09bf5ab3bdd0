//! Page-locking host memory that the user allocated.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::{DeviceAttribute, DevicePtr, HostRegistration, RegisterFlags};

use crate::base::{Error, ErrorKind, MemoryKind, Mutex, Rank, Rejected, Result, Shortage, Usage};
use crate::context::Blocking;
use crate::memory::{
    Allocation, Buffer, Extent, FreeWhen, Freed, Frozen, Owner, Readiness, View, ViewMut,
};
use crate::runtime::Stream;

/// A pinned buffer over host storage of your own, such as a `Vec` or a file's mapping.
///
/// It owns the storage meanwhile, so forgetting it is only a leak. Ending the registration, by
/// [`Registered::into_inner`] or by a drop, waits for the work that uses the buffer.
///
/// ```
/// # let stream = cuda_test_utils::stream();
/// let mut registered = stream.register(vec![0u32; 1 << 16])?;
/// stream.fill(&mut registered, 7)?;
/// let mine: Vec<u32> = registered.into_inner()?;
/// assert_eq!(mine, [7; 1 << 16]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub struct Registered<T, S = Vec<T>> {
    buffer: Buffer<T>,
    owner: Arc<Storage<S>>,
}

static_assertions::assert_impl_all!(Registered<f32>: Send, Sync);

/// Storage that stays in place, and that is leaked unless it is reclaimed. It is no `Box`, since
/// moving one would end the borrow of its elements.
struct StoragePtr<S>(NonNull<S>);

// SAFETY: it is an owning pointer.
unsafe impl<S: Send> Send for StoragePtr<S> {}

impl<S> StoragePtr<S> {
    /// # Safety
    /// Nothing uses the storage's elements any more.
    unsafe fn reclaim(self) -> S {
        // SAFETY: the pointer came from a box, and `self` is its only copy.
        *unsafe { Box::from_raw(self.0.as_ptr()) }
    }
}

struct Storage<S> {
    /// Taken by whichever comes first: `into_inner`, or the buffer's free.
    loan: Mutex<Option<RegisteredStorage<S>>>,
    host: DevicePtr,
    is_empty: bool,
}

struct RegisteredStorage<S> {
    /// Empty storage has none.
    registration: Option<HostRegistration>,
    storage: StoragePtr<S>,
}

impl Stream {
    /// Page-locks `storage` in place, so that kernels may use it and copies run at full speed.
    ///
    /// # Errors
    /// The driver refuses memory that is already pinned, and may refuse memory that shares a page
    /// with some. [`ErrorKind::OutOfMemory`] if the host has no room for its untouched pages. The
    /// storage comes back with the error.
    pub fn register<T, S>(&self, storage: S) -> Result<Registered<T, S>, Rejected<S>>
    where
        T: Pod,
        S: DerefMut<Target = [T]> + Send + 'static,
    {
        let storage = StoragePtr(NonNull::from(Box::leak(Box::new(storage))));
        // SAFETY: nothing else reaches the storage until it is reclaimed.
        let elements: &mut [T] = unsafe { &mut *storage.0.as_ptr() };
        // SAFETY: the elements are the storage's, and are borrowed mutably.
        unsafe { self.lend_storage(storage, std::ptr::from_mut(elements), RegisterFlags::empty()) }
    }

    /// Like [`Stream::register`], for storage that is only read, such as a file's read-only mapping.
    /// The storage is dropped after the last clone of the result, and the work that uses it.
    ///
    /// # Errors
    /// Also [`ErrorKind::NotSupported`] if the device cannot register memory as read-only.
    pub fn register_read_only<T, S>(&self, storage: S) -> Result<Frozen<T>, Rejected<S>>
    where
        T: Pod,
        S: Deref<Target = [T]> + Send + 'static,
    {
        let storage = StoragePtr(NonNull::from(Box::leak(Box::new(storage))));
        // SAFETY: nothing else reaches the storage until it is reclaimed.
        let elements: &[T] = unsafe { storage.0.as_ref() };
        // SAFETY: the elements are the storage's. A new buffer is in no graph, so it is frozen.
        let registered = unsafe { self.lend_storage(storage, elements, RegisterFlags::READ_ONLY)? };
        Ok(registered.buffer.freeze().map_err(Error::from).expect("a new buffer can be frozen"))
    }

    /// # Safety
    /// `elements` last as long as the storage stays in place. The result writes them only if their
    /// pointer allows that.
    unsafe fn lend_storage<T: Pod, S: Send + 'static>(
        &self,
        storage: StoragePtr<S>,
        elements: *const [T],
        flags: RegisterFlags,
    ) -> Result<Registered<T, S>, Rejected<S>> {
        let len = elements.len();
        let bytes = elements.len() * size_of::<T>();
        let host = DevicePtr::from_host(elements.cast::<T>());
        // SAFETY: the storage stays in place until the registration has ended.
        let (stream, registration, address) = match unsafe { self.page_lock(host, bytes, flags) } {
            Ok(locked) => locked,
            // SAFETY: no buffer was made.
            Err(error) => return Err(Rejected { error, value: unsafe { storage.reclaim() } }),
        };
        let loan = Mutex::new(Rank::Owner, Some(RegisteredStorage { registration, storage }));
        let owner = Arc::new(Storage { loan, host, is_empty: bytes == 0 });
        let extent = Extent { address, bytes, kind: MemoryKind::Pinned };
        // SAFETY: the memory is pinned, ready and ours alone, until the owner gets it back.
        let allocation =
            unsafe { Allocation::owned(stream, extent, Readiness::Idle, owner.clone()) };
        let buffer = Buffer::from_allocation(allocation, len);
        Ok(Registered { buffer: buffer.expect("the device maps a slice by whole pages"), owner })
    }

    /// # Safety
    /// The memory stays allocated until the registration has ended.
    unsafe fn page_lock(
        &self,
        host: DevicePtr,
        bytes: usize,
        flags: RegisterFlags,
    ) -> Result<(&Stream, Option<HostRegistration>, DevicePtr)> {
        let stream = self.for_allocation()?;
        if bytes == 0 {
            return Ok((stream, None, DevicePtr::NULL));
        }
        if flags.contains(RegisterFlags::READ_ONLY)
            && !stream.device().supports(DeviceAttribute::ReadOnlyHostRegisterSupported)?
        {
            let problem = "this device cannot register host memory as read-only";
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        let gpu = stream.gpu();
        let flags = flags | RegisterFlags::PORTABLE | RegisterFlags::DEVICE_MAP;
        let shortage = Shortage::of_memory("cuMemHostRegister", bytes, Usage::default());
        let entered = &gpu.enter()?;
        // SAFETY: passed on to the caller.
        let register = |context: &_| unsafe {
            HostRegistration::register(context, host.as_host(), bytes, flags)
        };
        let registration = match absent_bytes(host, bytes) {
            0 => gpu.call(entered, register),
            absent => gpu.pin(entered, absent, register),
        };
        let registration =
            registration.map_err(|error| gpu.explain_on_host(entered, error, shortage))?;
        Ok((stream, Some(registration), gpu.context(entered).device_address_of(host)?))
    }
}

/// How much of a range is not in memory yet. Locking it brings that in.
#[cfg(target_os = "linux")]
fn absent_bytes(start: DevicePtr, bytes: usize) -> usize {
    const PAGES_AT_ONCE: usize = 4096;
    // SAFETY: it only reads a setting.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let end = start.as_raw() as usize + bytes;
    let mut absent = 0;
    for first in (start.as_raw() as usize / page * page..end).step_by(PAGES_AT_ONCE * page) {
        let mut states = [1u8; PAGES_AT_ONCE];
        let length = (end - first).min(PAGES_AT_ONCE * page);
        let first = DevicePtr::from_raw(first as u64).as_host();
        // SAFETY: `states` has a byte for each page. If the call fails, they count as present.
        unsafe { libc::mincore(first, length, states.as_mut_ptr()) };
        absent += states.iter().filter(|&&state| state & 1 == 0).count() * page;
    }
    absent
}

/// Other systems do not say how much the host has left.
#[cfg(not(target_os = "linux"))]
fn absent_bytes(_: DevicePtr, _: usize) -> usize {
    0
}

impl<T: Pod, S> Registered<T, S> {
    /// Waits for the work that uses the buffer, ends the registration, and gives the storage back.
    ///
    /// # Errors
    /// [`ErrorKind::InUse`] while a graph holds the buffer, or the driver's error. The buffer
    /// comes back with the error, still registered.
    pub fn into_inner(mut self) -> Result<S, Rejected<Box<Self>>> {
        let storage = match self.end_loan() {
            Ok(storage) => storage,
            Err(error) => return Err(Rejected { error, value: Box::new(self) }),
        };
        drop(self);
        // SAFETY: the buffer is gone, no graph held it, and its work has finished.
        Ok(unsafe { storage.reclaim() })
    }

    fn end_loan(&mut self) -> Result<StoragePtr<S>> {
        let in_use = || Error::of(ErrorKind::InUse, "a graph holds the buffer; drop it first");
        let allocation = self.buffer.allocation();
        if allocation.resource().use_by_graphs()?.is_some() {
            return Err(in_use());
        }
        let gpu = allocation.origin().gpu();
        let entered = &gpu.enter()?;
        gpu.shared().await_flag_holds(entered, "unpinning memory")?;
        allocation.resource().wait_until_unused(entered)?;
        let mut loan = self.owner.loan.lock();
        let registration = &mut loan.as_mut().ok_or_else(in_use)?.registration;
        if registration.is_some() {
            gpu.call(entered, |context| {
                registration.take().map_or(Ok(()), HostRegistration::close).inspect_err(|_| {
                    let host = self.owner.host;
                    let bytes = allocation.size();
                    // SAFETY: the registration has not ended, and `close` gave up its only handle.
                    *registration =
                        Some(unsafe { HostRegistration::from_raw(context, host, bytes) });
                })
            })?;
        }
        loan.take().map(|loan| loan.storage).ok_or_else(in_use)
    }

    /// An ordinary pinned buffer, which drops the storage in the end.
    pub fn into_buffer(self) -> Buffer<T> {
        self.buffer
    }

    /// All of the buffer, to write.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.buffer.view_mut()
    }

    /// Part of the buffer, to write. A range out of bounds is an error.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.buffer.slice_mut(range)
    }

    /// See [`Buffer::host_slice_mut`].
    pub fn host_slice_mut(&mut self) -> Result<&mut [T]> {
        self.buffer.host_slice_mut()
    }

    /// See [`Buffer::with_host_slice`].
    pub fn with_host_slice<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        self.buffer.with_host_slice(work)
    }
}

/// There is no `DerefMut`, with which the buffer could be swapped away from its storage.
impl<T, S> Deref for Registered<T, S> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        &self.buffer
    }
}

impl<'a, T: Pod, S> From<&'a Registered<T, S>> for View<'a, T> {
    fn from(registered: &'a Registered<T, S>) -> Self {
        registered.view()
    }
}

impl<'a, T: Pod, S> From<&'a mut Registered<T, S>> for ViewMut<'a, T> {
    fn from(registered: &'a mut Registered<T, S>) -> Self {
        registered.view_mut()
    }
}

impl<T, S> fmt::Debug for Registered<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registered").field(&self.buffer).finish()
    }
}

impl<S: Send + 'static> Owner for Storage<S> {
    fn blocking(&self) -> Blocking {
        if self.is_empty { Blocking::OnOwnWork } else { Blocking::OnDevice }
    }

    fn free_when(&self) -> FreeWhen {
        if self.is_empty { FreeWhen::AtOnce } else { FreeWhen::Idle }
    }

    fn free(self: Arc<Self>, _: Freed<'_>) -> Result<()> {
        let Some(RegisteredStorage { registration, storage }) = self.loan.lock().take() else {
            return Ok(());
        };
        registration.map_or(Ok(()), HostRegistration::close)?;
        // SAFETY: the buffer is gone, and its work has finished.
        drop(unsafe { storage.reclaim() });
        Ok(())
    }

    fn host_address(&self, _: DevicePtr) -> DevicePtr {
        self.host
    }
}
