//! Untyped memory. Whatever makes or changes its extent is here, and is `unsafe`.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::sync::Arc;

use cuda_driver::DevicePtr;

use super::free::{Memory, PendingFree};
use super::listener::DropOnFree;
use super::order::Resource;
use super::{Captured, FreeListener, FreeWhen, Freed, Owner};
use crate::arena::{HeapSlot, Hit};
use crate::base::{Epoch, MemoryHolder, MemoryKind, Result, close};
use crate::context::{Ticket, Tickets};
use crate::fit::ALIGNMENT;
use crate::runtime::Stream;

/// Frees what was given to [`Allocation::from_raw`].
pub trait Deallocate: Send + Sync + 'static {
    /// Takes the memory back. Work that uses it may still be queued, but `stream` is ordered after
    /// all of that: free in stream order, or wait for the stream.
    ///
    /// # Safety
    /// `address` and `bytes` are those of an allocation that this owner backs, which is passed
    /// here once.
    unsafe fn deallocate(&self, stream: &Stream, address: DevicePtr, bytes: usize) -> Result<()>;

    /// Where the host reaches the host-visible allocation at `address`. That is the same address,
    /// except for some write-combined and registered memory.
    fn host_address(&self, address: DevicePtr) -> DevicePtr {
        address
    }
}

struct Foreign(Arc<dyn Deallocate>);

impl Owner for Foreign {
    fn free_when(&self) -> FreeWhen {
        FreeWhen::StreamOrdered
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        // SAFETY: `freed` shows that this is the allocation's one free, in the stream's order.
        unsafe { self.0.deallocate(freed.stream(), freed.address(), freed.bytes()) }
    }

    fn is_slow(&self) -> bool {
        true
    }

    fn host_address(&self, address: DevicePtr) -> DevicePtr {
        self.0.host_address(address)
    }
}

/// Some memory, as the device addresses it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) address: DevicePtr,
    pub(crate) bytes: usize,
    pub(crate) kind: MemoryKind,
}

/// From when new memory may be used.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    /// At once, by the host too.
    Idle,
    /// After the work that its stream has been given so far.
    StreamOrdered,
}

/// Untyped memory, as a [`MemoryResource`](crate::MemoryResource) hands it out.
///
/// Dropping it frees the memory, after the work that uses it.
///
/// ```
/// use cuda_core::{Buffer, MemoryKind};
///
/// # let stream = cuda_test_utils::stream();
/// let allocation = stream.zeros::<u8>(1024)?.into_allocation();
/// assert_eq!((allocation.size(), allocation.kind()), (1024, MemoryKind::Device));
/// let words = Buffer::<u32>::from_allocation(allocation, 256)?;
/// assert_eq!(stream.download(&words)?, [0; 256]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub struct Allocation(ManuallyDrop<Parts>);

static_assertions::assert_impl_all!(Allocation: Send, Sync);

/// Taken apart by the drop.
struct Parts {
    resource: Resource,
    memory: Memory,
}

impl Allocation {
    /// Takes charge of memory from elsewhere. `owner` gets it back when the allocation is dropped.
    ///
    /// # Safety
    /// - `bytes` at `address` are memory of that `kind`, which work queued on `stream` from now on
    ///   may use. If the kind is host-visible, the host reaches it at the owner's
    ///   [`Deallocate::host_address`], which is as well aligned.
    /// - The memory stays valid until `owner` gets it back, and nothing else uses it meanwhile.
    /// - `stream` is not capturing. The one that [`MemoryResource::alloc`] passes on never is.
    ///
    /// [`MemoryResource::alloc`]: crate::MemoryResource::alloc
    #[inline]
    pub unsafe fn from_raw(
        stream: &Stream,
        address: DevicePtr,
        bytes: usize,
        kind: MemoryKind,
        owner: Arc<dyn Deallocate>,
    ) -> Self {
        let extent = Extent { address, bytes, kind };
        let owner = Arc::new(Foreign(owner));
        // SAFETY: the caller's promise covers it.
        let allocation = unsafe { Self::owned(stream, extent, Readiness::StreamOrdered, owner) };
        allocation.resource().expose();
        allocation
    }

    /// # Safety
    /// - The extent is memory of its kind, which may be used as `readiness` says. If the kind is
    ///   host-visible, the host reaches it at [`Owner::host_address`], which is as well aligned.
    /// - It stays valid until `owner` gets it back, and nothing else uses it meanwhile.
    /// - If `stream` is capturing, the result becomes a temporary of that capture.
    #[inline(always)]
    pub(crate) unsafe fn owned(
        stream: &Stream,
        extent: Extent,
        readiness: Readiness,
        owner: Arc<dyn Owner>,
    ) -> Self {
        let Extent { address, bytes, kind } = extent;
        let busy_until = match readiness {
            Readiness::Idle => Epoch::START,
            Readiness::StreamOrdered => stream.timeline().now(),
        };
        let resource = Resource::new(stream.take_spare(), kind, HeapSlot::NONE, busy_until);
        Self::new(resource, Memory { address, bytes, block: None, owner: Some(owner) })
    }

    /// The size of the block that holds `bytes`.
    #[inline(always)]
    pub(crate) fn block_size(bytes: NonZeroUsize) -> u64 {
        (bytes.get() as u64).saturating_add(ALIGNMENT - 1) & !(ALIGNMENT - 1)
    }

    /// Its size, with the padding after it if it is a whole block of an arena.
    pub(super) fn padded_size(&self) -> usize {
        match NonZeroUsize::new(self.size()) {
            Some(bytes) if self.0.memory.block.is_some() => Self::block_size(bytes) as usize,
            _ => self.size(),
        }
    }

    /// A block of one of a stream's heaps. It has the [`Allocation::block_size`] of `bytes`.
    #[inline(always)]
    pub(crate) fn from_heap(hit: Hit, bytes: NonZeroUsize) -> Self {
        let (stream, block, placed) = hit.into_parts(Self::block_size(bytes));
        let resource = Resource::new(stream, MemoryKind::Device, block.slot(), placed.busy_until);
        let address = DevicePtr::from_raw(placed.address);
        let bytes = bytes.get();
        Self::new(resource, Memory { address, bytes, block: Some(block), owner: None })
    }

    /// A block of the stream's heap at `slot`, if that has room.
    #[inline(always)]
    pub(crate) fn from_hit(stream: &Stream, slot: HeapSlot, bytes: NonZeroUsize) -> Option<Self> {
        let hit = stream.hit(slot, Self::block_size(bytes))?;
        Some(Self::from_heap(hit, bytes))
    }

    pub(crate) fn empty(stream: &Stream, kind: MemoryKind) -> Self {
        let resource = Resource::new(stream.for_buffer(), kind, HeapSlot::NONE, Epoch::START);
        Self::new(resource, Memory { address: DevicePtr::NULL, bytes: 0, block: None, owner: None })
    }

    #[inline(always)]
    fn new(resource: Resource, memory: Memory) -> Self {
        Self(ManuallyDrop::new(Parts { resource, memory }))
    }

    /// The first byte.
    #[inline]
    pub fn address(&self) -> DevicePtr {
        self.resource().expose();
        self.start()
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.memory.bytes
    }

    /// Where the memory lives.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.resource().kind()
    }

    /// Keeps `guard` until the memory has been freed, then drops it. This is how an adaptor learns
    /// of the free. If the memory has to be leaked, so is the guard.
    ///
    /// If the buffer is dropped in a callback, the guard is dropped by a later call that may block,
    /// such as an allocation that is short of memory. So hold no lock over those that its drop takes.
    #[must_use]
    pub fn with_guard(self, guard: impl Send + Sync + 'static) -> Self {
        let bytes = self.size();
        let listener = DropOnFree::new(self.origin().gpu(), guard);
        self.with_listener(listener, bytes)
    }

    /// Gives it a line of its own among the device's holders, until it has been freed.
    pub(crate) fn listed_as(self, name: &'static str) -> Self {
        let holder =
            MemoryHolder { kind: self.kind(), ..MemoryHolder::of_bytes(name, self.size()) };
        let account = self.origin().gpu().open_account(holder);
        self.with_guard(account)
    }

    /// Frees the memory, and returns the error that dropping sends to the hook.
    pub fn close(self) -> Result<()> {
        close(self.origin().driver().clone(), self)
    }

    /// Tells `listener` of the free, as one of `bytes`.
    #[inline]
    pub(crate) fn with_listener(mut self, listener: Arc<impl FreeListener>, bytes: usize) -> Self {
        self.0.memory.add_listener(listener, bytes);
        self
    }

    /// Frees all but the first `bytes` of an arena's block. Other memory is left as it is.
    pub(super) fn truncate(&mut self, bytes: usize) -> Result<()> {
        let Parts { resource, memory } = &mut *self.0;
        let origin = resource.origin();
        origin.driver().check_process()?;
        // Each replay will use the tail again.
        if Captured::holder_of(resource).is_some() {
            return Ok(());
        }
        let users = resource.prepare_truncation()?;
        let Some(block) = &mut memory.block else { return Ok(()) };
        let size = Self::block_size(NonZeroUsize::new(bytes).unwrap_or(NonZeroUsize::MIN));
        let before = std::mem::replace(&mut memory.bytes, bytes);
        let observers = origin.gpu().observers();
        if let Some(log) = observers.is_recording().then(|| observers.recorder()).flatten() {
            log.note_truncation(memory.address, bytes);
        }
        if let Some(block) = origin.split_block(block, size) {
            let address = memory.address.byte_add(size as usize);
            let bytes = before - size as usize;
            let tail = Memory { address, bytes, block: Some(block), owner: None };
            PendingFree::start(tail, origin.for_buffer(), None, users);
        }
        if let Some(listener) = &memory.owner {
            listener.note_block_truncated(before, bytes);
        }
        Ok(())
    }

    /// For memory that grows, shrinks or moves.
    ///
    /// # Safety
    /// What was promised of the old extent holds of the new one.
    pub(super) unsafe fn set_extent(&mut self, address: DevicePtr, bytes: usize) {
        let memory = &mut self.0.memory;
        memory.address = address;
        memory.bytes = bytes;
    }

    /// The first byte, for uses that are declared.
    #[inline(always)]
    pub(crate) fn start(&self) -> DevicePtr {
        self.0.memory.address
    }

    /// The first byte as the host reaches it, if the kind is host-visible.
    pub(crate) fn host_address(&self) -> DevicePtr {
        let owner = self.0.memory.owner.as_ref();
        owner.map_or(self.start(), |owner| owner.host_address(self.start()))
    }

    /// Its devices, if its owner names them.
    #[inline(always)]
    pub(super) fn devices_of_owner(&self) -> Option<super::Devices> {
        self.0.memory.owner.as_ref()?.devices()
    }

    /// See [`Owner::admit_discard`].
    pub(crate) fn admit_discard(&self) -> bool {
        self.0.memory.owner.as_ref().is_none_or(|owner| owner.admit_discard())
    }

    /// See [`Owner::note_new_user`].
    pub(super) fn note_new_user(&self, stream: &Stream) {
        if let Some(owner) = &self.0.memory.owner {
            owner.note_new_user(stream);
        }
    }

    pub(crate) fn owner(&self) -> Option<Arc<dyn Owner>> {
        self.0.memory.owner.clone()
    }

    #[inline(always)]
    pub(crate) fn resource(&self) -> &Resource {
        &self.0.resource
    }

    /// The stream that the memory was allocated on.
    #[inline(always)]
    pub(crate) fn origin(&self) -> &Stream {
        self.resource().origin()
    }
}

impl Parts {
    #[inline(always)]
    fn free(self) {
        let Self { resource, memory } = self;
        let shared = resource.origin().gpu().shared();
        if resource.origin().driver().is_forked() {
            // Another thread may have held any lock at the fork.
            std::mem::forget((resource, memory));
        } else if resource.is_tracked() {
            let open = resource.origin().capture().filter(|_| shared.may_tear_down()).cloned();
            match open.as_ref().and_then(|capture| Some((capture.enter().ok()?, capture))) {
                Some((_recording, capture)) => Captured::free_temporary(capture, resource, memory),
                None => {
                    let (origin, tracker) = resource.into_tracked();
                    tracker.free_when_unreferenced(memory, origin);
                }
            }
        } else if shared.may_tear_down() {
            let (origin, last_use) = resource.into_untracked();
            memory.free_untracked(origin, last_use);
        } else {
            let (origin, last_use) = resource.into_untracked();
            let users = Tickets::from_iter([Ticket::new(origin.timeline(), last_use)]);
            PendingFree::start(memory, origin, None, users);
        }
    }
}

impl Drop for Allocation {
    /// Each branch takes the parts itself. Loading them all first would stall on the stores that have
    /// just made them.
    #[inline]
    fn drop(&mut self) {
        #[inline(never)]
        fn free_slowly(parts: &mut ManuallyDrop<Parts>) {
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::take(parts) }.free();
        }
        let Parts { resource, memory } = &mut *self.0;
        let is_plain = memory.owner.is_none()
            && !resource.is_tracked()
            && !resource.origin().driver().is_forked();
        let Some(block) = memory.block.take_if(|_| is_plain) else {
            return free_slowly(&mut self.0);
        };
        // SAFETY: this is the field's last use. The memory has nothing left to drop.
        let (origin, last_use) = unsafe { std::ptr::read(resource) }.into_untracked();
        origin.free_block(block, last_use);
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Allocation({} bytes of {:?} at {:?})", self.size(), self.kind(), self.start())
    }
}
