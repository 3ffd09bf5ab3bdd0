//! Allocations that stand for objects of one context, such as arrays, textures and semaphores.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::DevicePtr;

use super::{Allocation, Buffer, Extent, FreeWhen, Freed, Owner, Readiness};
use crate::base::{Error, ErrorKind, MemoryKind, Result};
use crate::context::{Blocking, DeviceState, Entered, Teardown, Ticket, Tickets, first_pending};
use crate::runtime::Stream;

/// When the objects are dropped. It is after the work that uses them, either way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Release {
    /// By the allocation's drop, which waits.
    InDrop,
    /// By a later call, so that the drop does not wait.
    Later,
}

struct Bound<V> {
    objects: V,
    release: Release,
    /// What they refer to. Its free does not wait for theirs.
    memory: Option<Allocation>,
}

impl<V: Send + Sync + 'static> Owner for Bound<V> {
    fn blocking(&self) -> Blocking {
        if self.release == Release::InDrop { Blocking::OnDevice } else { Blocking::OnOwnWork }
    }

    fn free_when(&self) -> FreeWhen {
        if self.release == Release::InDrop { FreeWhen::Idle } else { FreeWhen::AtOnce }
    }

    fn note_new_user(&self, stream: &Stream) {
        if let Some(memory) = &self.memory {
            memory.note_new_user(stream);
        }
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        let Self { objects, release, memory } =
            Arc::into_inner(self).expect("only its allocation has it");
        if let Some(memory) = memory {
            for work in freed.users() {
                memory.resource().note_use_of_part(work);
            }
        }
        if release == Release::Later {
            retire(freed.stream().gpu(), objects, freed.users().iter().cloned().collect());
        }
        Ok(())
    }
}

struct Retired<V> {
    /// Taken by the drop.
    objects: Option<V>,
    users: Tickets,
    gpu: DeviceState,
}

/// Drops `objects` once `users` have finished, and does not wait for them.
fn retire(gpu: &DeviceState, objects: impl Send + Sync + 'static, users: Tickets) {
    gpu.shared().postpone(Retired { objects: Some(objects), users, gpu: gpu.clone() });
    gpu.shared().run_deferred();
}

impl<V: Send + Sync + 'static> Teardown for Retired<V> {
    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        first_pending(entered, self.users.iter().cloned())
    }

    fn frees_memory(&self) -> bool {
        false
    }
}

impl<V> Drop for Retired<V> {
    fn drop(&mut self) {
        let wait = |entered| self.users.iter().try_for_each(|user| user.wait(&entered));
        let outcome = self.gpu.enter().and_then(wait);
        if outcome.is_err() {
            std::mem::forget(self.objects.take());
        }
        self.gpu.report(outcome);
    }
}

impl<T: Pod> Buffer<T> {
    /// Orders the uses of `objects` as if they were `len` elements, and keeps them for those.
    ///
    /// # Safety
    /// It has no address, so its views are only ever declared, and never reach a user or a copy.
    /// `stream` is not capturing.
    pub(crate) unsafe fn standing_for(
        stream: &Stream,
        len: usize,
        readiness: Readiness,
        release: Release,
        objects: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let bytes = super::byte_size::<T>(len)?;
        let extent = Extent { address: DevicePtr::NULL, bytes, kind: MemoryKind::Device };
        let owner = Arc::new(Bound { objects, release, memory: None });
        // SAFETY: the caller never touches the extent.
        Self::from_allocation(unsafe { Allocation::owned(stream, extent, readiness, owner) }, len)
    }

    /// Fails unless [`Buffer::bind`] may follow.
    pub(crate) fn prepare_binding(&self) -> Result<()> {
        let resource = self.allocation.resource();
        if resource.use_by_graphs()?.is_some() || resource.origin().capture().is_some() {
            let problem = "a graph holds the buffer; make its texture before any capture uses it";
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        resource.prepare_split()
    }

    /// Some of its elements, as a buffer that keeps `objects` for as long as work uses it.
    pub(crate) fn bind(self, range: Range<usize>, objects: impl Send + Sync + 'static) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        let bytes = range.start * size_of::<T>()..range.end * size_of::<T>();
        let address = self.allocation.start().byte_add(bytes.start);
        let extent = Extent { address, bytes: bytes.len(), kind: self.kind() };
        let home = self.home();
        let owner =
            Arc::new(Bound { objects, release: Release::Later, memory: Some(self.allocation) });
        // SAFETY: the owner keeps the memory, and nothing else can use that. The part is ordered after
        // the earlier uses before it is handed out.
        let part = unsafe { Allocation::owned(&home, extent, Readiness::Idle, owner.clone()) };
        part.resource().inherit(owner.memory.as_ref().expect("it was given").resource(), bytes);
        Self::from_allocation(part, range.len()).expect("a part holds whole elements")
    }

    /// Unless a graph holds the buffer, drops what `take` gives after the work that uses the buffer.
    pub(crate) fn retire_objects<V: Send + Sync + 'static>(&mut self, take: impl FnOnce() -> V) {
        let resource = self.allocation.resource();
        if let Ok(users) = resource.prepare_truncation() {
            retire(resource.origin().gpu(), take(), users);
        }
    }
}

impl Allocation {
    /// For a use through an object of one context, which no grant gives to another device.
    #[inline]
    pub(crate) fn check_binding(&self, stream: &Stream) -> Result<()> {
        if self.is_local_to(stream) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "arrays, textures and semaphores work only on their own device: this one is of device \
             {}, so use a stream of that",
            self.device().ordinal()
        )))
    }
}
