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
    /// Likewise. No request that is short of memory waits for them.
    LaterWithoutMemory,
}

struct Bound<V> {
    objects: V,
    release: Release,
}

impl<V: Send + Sync + 'static> Owner for Bound<V> {
    fn blocking(&self) -> Blocking {
        if self.release == Release::InDrop { Blocking::OnDevice } else { Blocking::OnOwnWork }
    }

    fn free_when(&self) -> FreeWhen {
        if self.release == Release::InDrop { FreeWhen::Idle } else { FreeWhen::AtOnce }
    }

    fn free(self: Arc<Self>, freed: Freed<'_>) -> Result<()> {
        if self.release != Release::InDrop {
            let gpu = freed.stream().gpu().clone();
            let shared = gpu.shared().clone();
            let users = freed.users().iter().cloned().collect();
            shared.postpone(Retired { bound: Some(self), users, gpu });
            shared.run_deferred();
        }
        Ok(())
    }

    fn is_bound_to_device(&self) -> bool {
        true
    }
}

struct Retired<V> {
    /// Taken by the drop.
    bound: Option<Arc<Bound<V>>>,
    users: Tickets,
    gpu: DeviceState,
}

impl<V: Send + Sync + 'static> Teardown for Retired<V> {
    fn pending_work(&self, entered: &Entered) -> Option<Ticket> {
        first_pending(entered, self.users.iter().cloned())
    }

    fn frees_memory(&self) -> bool {
        self.bound.as_ref().is_some_and(|bound| bound.release == Release::Later)
    }
}

impl<V> Drop for Retired<V> {
    fn drop(&mut self) {
        let wait = |entered| self.users.iter().try_for_each(|user| user.wait(&entered));
        let outcome = self.gpu.enter().and_then(wait);
        if outcome.is_err() {
            std::mem::forget(self.bound.take());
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
        let owner = Arc::new(Bound { objects, release });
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
            Arc::new(Bound { objects: (objects, self.allocation), release: Release::Later });
        // SAFETY: the owner keeps the memory, and nothing else can use that. The part is ordered after
        // the earlier uses before it is handed out.
        let part = unsafe { Allocation::owned(&home, extent, Readiness::Idle, owner.clone()) };
        part.resource().inherit(owner.objects.1.resource(), bytes);
        Self::from_allocation(part, range.len()).expect("a part holds whole elements")
    }
}

impl Allocation {
    /// Fails if only another device than `stream`'s can use it, whatever has been granted.
    pub(crate) fn check_binding(&self, stream: &Stream) -> Result<()> {
        if self.is_local_to(stream) || !self.owner().is_some_and(|it| it.is_bound_to_device()) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "arrays, textures and semaphores work only on their own device: this one is of device \
             {}, so use a stream of that",
            self.device().ordinal()
        )))
    }
}
