//! Steering managed memory: advice, prefetch and discard.
#![allow(unsafe_code)]

use bytemuck::Pod;
use cuda_driver::{Advice, DeviceAttribute, Location, ManagedAdvice, Version};
use smallvec::SmallVec;

use crate::base::{Error, ErrorKind, KIB, MemoryKind, Result};
use crate::context::DeviceState;
use crate::memory::{Buffer, View, ViewMut};
use crate::runtime::Stream;

/// The largest page size of any host. Discarding part of a page must not lose the rest of it.
const PAGE: u64 = 64 * KIB as u64;

impl<T: Pod> View<'_, T> {
    /// Tells the driver how this managed memory will be used. The contents never change.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] for any other kind of memory, and on a device without concurrent
    /// managed access, as under Windows.
    pub fn advise(self, advice: Advice) -> Result<()> {
        require_managed(self.kind(), "advice")?;
        if self.byte_len() > 0 {
            let gpu = self.allocation().origin().gpu();
            let named = match advice {
                Advice::PreferredLocation(at) | Advice::AccessedBy(at) => Some(at),
                _ => None,
            };
            require_migration(gpu, named, "advice")?;
            // SAFETY: the view borrows this managed memory.
            unsafe { gpu.context(&gpu.enter()?).advise(self.start(), self.byte_len(), advice)? };
        }
        Ok(())
    }

    /// The advice, and the last prefetch, that hold for all of this managed memory.
    ///
    /// # Errors
    /// As [`View::advise`].
    pub fn advice(self) -> Result<ManagedAdvice> {
        require_managed(self.kind(), "advice")?;
        if self.byte_len() == 0 {
            return Ok(ManagedAdvice::default());
        }
        let gpu = self.allocation().origin().gpu();
        require_migration(gpu, None, "advice")?;
        gpu.enter_and_call(|context| context.advice(self.start(), self.byte_len()))
    }
}

impl<T: Pod> Buffer<T> {
    /// [`View::advice`], for all of the buffer.
    pub fn advice(&self) -> Result<ManagedAdvice> {
        self.view().advice()
    }

    /// [`View::advise`], for all of the buffer.
    pub fn advise(&self, advice: Advice) -> Result<()> {
        self.view().advise(advice)
    }
}

impl Stream {
    /// Queues a move of managed memory to where it is needed next, which saves page faults.
    ///
    /// ```
    /// use cuda_core::{Advice, Location, MemoryResource, PlainManaged};
    ///
    /// # let stream = cuda_test_utils::stream();
    /// let mut table = PlainManaged::new().alloc::<u32>(&stream, 1024)?;
    /// table.advise(Advice::PreferredLocation(stream.device().location()))?;
    /// stream.fill(&mut table, 7)?;
    /// stream.prefetch(&table, Location::Host)?;
    /// assert_eq!(table.host_slice()?, [7; 1024]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`View::advise`], and [`ErrorKind::Capture`] in a capture.
    pub fn prefetch<'a, T: Pod>(
        &self,
        source: impl Into<View<'a, T>>,
        to: impl Into<Location>,
    ) -> Result<()> {
        self.prefetch_batch([(source, to)])
    }

    /// Queues a [`Stream::prefetch`] for each pair of memory and place, in no order among
    /// themselves. On CUDA 13 that is one driver call, except on a default stream.
    ///
    /// # Errors
    /// As [`Stream::prefetch`], for any pair. Nothing is moved then.
    pub fn prefetch_batch<'a, T: Pod>(
        &self,
        moves: impl IntoIterator<Item = (impl Into<View<'a, T>>, impl Into<Location>)>,
    ) -> Result<()> {
        let mut accesses = SmallVec::<[_; 1]>::new();
        let mut ranges = SmallVec::<[_; 1]>::new();
        for (source, to) in moves {
            let (source, to): (View<'a, T>, _) = (source.into(), to.into());
            require_managed(source.kind(), "a prefetch")?;
            if source.byte_len() > 0 {
                require_migration(self.gpu(), Some(to), "a prefetch")?;
                accesses.extend(source.access());
                ranges.push((source.start(), source.byte_len(), to));
            }
        }
        self.queue().check_runs()?;
        let submission = self.submit(accesses.iter().copied())?;
        let raw = submission.raw();
        // SAFETY: the memory is managed, and is freed only after these declared uses.
        unsafe {
            if ranges.len() > 1 && raw.takes_batches() {
                raw.prefetch_batch(&ranges)?;
            } else {
                ranges.iter().try_for_each(|&(start, bytes, to)| raw.prefetch(start, bytes, to))?;
            }
        }
        Ok(())
    }

    /// Queues a note that managed memory's contents are no longer wanted, so that the driver drops
    /// its pages instead of moving them. The elements then have unspecified values.
    ///
    /// A discarded page could read differently each time. So the buffer's next host slice first
    /// moves all of it to the host, which fixes the values. If the buffer is a pool's, so does the
    /// first host slice of each later buffer from that pool. An imported tensor keeps its pages.
    ///
    /// # Errors
    /// As [`Stream::prefetch`], and [`ErrorKind::DriverTooOld`] before CUDA 13.
    pub fn discard<'a, T: Pod>(&self, target: impl Into<ViewMut<'a, T>>) -> Result<()> {
        let target = target.into();
        let view = target.view();
        require_managed(view.kind(), "a discard")?;
        self.driver().require("discarding managed memory", Version::new(13, 0))?;
        self.queue().check_runs()?;
        let start = view.start().as_raw();
        let first = start.next_multiple_of(PAGE);
        let end = start + view.byte_len() as u64;
        let bytes = (end / PAGE * PAGE).saturating_sub(first) as usize;
        let submission = self.submit(target.access().filter(|_| bytes > 0))?;
        if bytes > 0 {
            require_migration(self.gpu(), None, "a discard")?;
            if !view.allocation().admit_discard() {
                return Ok(());
            }
            let address = target.start().byte_add((first - start) as usize);
            view.allocation().resource().set_discarded(true);
            // SAFETY: the pages lie inside the view, whose other uses are ordered around this
            // write, and the host reads them only after `undo_discard`.
            unsafe { submission.raw().discard(address, bytes)? };
        }
        Ok(())
    }
}

fn require_managed(kind: MemoryKind, what: &str) -> Result<()> {
    if kind == MemoryKind::Managed {
        return Ok(());
    }
    let message = format!("{what} needs managed memory, but this buffer's kind is {kind:?}");
    Err(Error::of(ErrorKind::NotSupported, message))
}

/// The driver's own answer would be that there is no such device.
fn require_migration(gpu: &DeviceState, named: Option<Location>, what: &str) -> Result<()> {
    let own = gpu.device();
    let other = match named {
        Some(Location::Device(id)) if id != own.id() => Some(gpu.driver().device(id.ordinal())?),
        _ => None,
    };
    for device in [own].into_iter().chain(&other) {
        if !device.supports(DeviceAttribute::ConcurrentManagedAccess)? {
            let ordinal = device.id().ordinal();
            let message =
                format!("{what} needs concurrent managed access, which device {ordinal} lacks");
            return Err(Error::of(ErrorKind::NotSupported, message));
        }
    }
    Ok(())
}
