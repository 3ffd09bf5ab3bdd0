//! The one way to hear that an allocation has been freed.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cuda_driver::DevicePtr;

use super::free::Memory;
use super::{Devices, FreeWhen, Freed, Owner};
use crate::alloc::{Holding, PoolState};
use crate::base::Result;
use crate::context::{Blocking, DeferredDrop, DeviceState, Teardown};
use crate::runtime::Stream;

/// It hears after the memory has gone back. If that has to be leaked, so is the listener.
pub(crate) trait FreeListener: Send + Sync + 'static {
    fn on_free(self: Arc<Self>, bytes: usize);

    /// The allocation has given back `_bytes` of its tail, which its free will leave out.
    fn on_truncation(&self, _bytes: usize) {}

    /// The free of `_bytes` will never come.
    fn on_leak(&self, _bytes: usize) {}

    /// See [`Owner::note_new_user`].
    fn on_new_user(&self, _: &Stream) {}

    fn into_holding(self: Arc<Self>) -> Option<Arc<Holding>> {
        None
    }
}

/// A value whose drop is all that is wanted.
pub(super) struct DropOnFree<G: Send + 'static> {
    _guard: DeferredDrop<UserGuard<G>>,
}

/// Its drop may do anything, so a call that must not block leaves that for later.
struct UserGuard<G>(G);

impl<G: Send + 'static> Teardown for UserGuard<G> {
    const DISTURBS_CAPTURES: bool = false;
}

impl<G: Send + 'static> DropOnFree<G> {
    pub(super) fn new(gpu: &DeviceState, guard: G) -> Arc<Self> {
        Arc::new(Self { _guard: gpu.deferred_drop(UserGuard(guard)) })
    }
}

impl<G: Send + Sync + 'static> FreeListener for DropOnFree<G> {
    fn on_free(self: Arc<Self>, _: usize) {}
}

impl Memory {
    /// The first listener of an arena's block takes the place of its owner, which costs no heap
    /// allocation. Any other wraps the owner.
    #[inline]
    pub(super) fn add_listener(&mut self, listener: Arc<impl FreeListener>, bytes: usize) {
        let owner = self.owner.take();
        self.owner = Some(match (&self.block, owner) {
            (Some(_), None) if bytes == self.bytes => listener,
            (_, owner) => Arc::new(Heard { owner, listener, bytes: bytes.into() }),
        });
    }
}

impl<L: FreeListener> Owner for L {
    fn free_when(&self) -> FreeWhen {
        FreeWhen::AtOnce
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        self.on_free(freed.bytes());
        Ok(())
    }

    fn note_block_freed(self: Arc<Self>, bytes: usize) {
        self.on_free(bytes);
    }

    fn note_block_truncated(&self, before: usize, after: usize) {
        self.on_truncation(before - after);
    }

    fn note_leak(&self, bytes: usize) {
        self.on_leak(bytes);
    }

    fn note_new_user(&self, stream: &Stream) {
        self.on_new_user(stream);
    }

    fn into_holding(self: Arc<Self>) -> Option<Arc<Holding>> {
        FreeListener::into_holding(self)
    }
}

/// An allocation's owner, if it has one, and a listener.
struct Heard<L> {
    owner: Option<Arc<dyn Owner>>,
    listener: Arc<L>,
    /// What the listener is told.
    bytes: AtomicUsize,
}

impl<L> Heard<L> {
    fn take(self: Arc<Self>) -> Self {
        Arc::into_inner(self).expect("only its allocation has it")
    }
}

impl<L: FreeListener> Owner for Heard<L> {
    fn blocking(&self) -> Blocking {
        self.owner.as_ref().map_or(Blocking::OnOwnWork, |owner| owner.blocking())
    }

    fn free_when(&self) -> FreeWhen {
        self.owner.as_ref().map_or(FreeWhen::AtOnce, |owner| owner.free_when())
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        let Self { owner, listener, bytes } = self.take();
        let outcome = owner.map_or(Ok(()), |owner| freed.give_to(owner));
        match outcome {
            Ok(()) => listener.on_free(bytes.into_inner()),
            Err(_) => {
                listener.on_leak(bytes.into_inner());
                // It may own the memory, or account for it.
                std::mem::forget(listener);
            }
        }
        outcome
    }

    fn note_block_freed(self: Arc<Self>, block_bytes: usize) {
        let Self { owner, listener, bytes } = self.take();
        if let Some(earlier) = owner {
            earlier.note_block_freed(block_bytes);
        }
        listener.on_free(bytes.into_inner());
    }

    fn note_block_truncated(&self, before: usize, after: usize) {
        if let Some(earlier) = &self.owner {
            earlier.note_block_truncated(before, after);
        }
        self.listener.on_truncation(self.bytes.fetch_min(after, Relaxed).saturating_sub(after));
    }

    fn note_leak(&self, block_bytes: usize) {
        if let Some(earlier) = &self.owner {
            earlier.note_leak(block_bytes);
        }
        self.listener.on_leak(self.bytes.load(Relaxed));
    }

    fn note_new_user(&self, stream: &Stream) {
        if let Some(earlier) = &self.owner {
            earlier.note_new_user(stream);
        }
        self.listener.on_new_user(stream);
    }

    fn is_slow(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.is_slow())
    }

    fn host_address(&self, address: DevicePtr) -> DevicePtr {
        self.owner.as_ref().map_or(address, |owner| owner.host_address(address))
    }

    fn devices(&self) -> Option<Devices> {
        self.owner.as_ref()?.devices()
    }

    fn is_shared(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.is_shared())
    }

    fn admit_discard(&self) -> bool {
        self.owner.as_ref().is_none_or(|owner| owner.admit_discard())
    }

    fn into_holding(self: Arc<Self>) -> Option<Arc<Holding>> {
        let holding = FreeListener::into_holding(self.listener.clone());
        holding.or_else(|| self.owner.clone()?.into_holding())
    }

    fn into_pool(self: Arc<Self>) -> Option<Arc<PoolState>> {
        self.owner.clone()?.into_pool()
    }
}
