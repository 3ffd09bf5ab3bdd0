//! The three ways to grow.

use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::{PhysicalMemory, Reservation};

use super::VirtualBuffer;
use super::space::{HOLDER, Run, map};
use crate::backing::Addresses;
use crate::base::{Error, ErrorKind, Result, Shortage};
use crate::context::{Entered, Pass};
use crate::memory::byte_size;

/// Where a [`VirtualBuffer`] found the addresses to grow into.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Growth {
    /// It had reserved them already. The address is kept.
    InReservation,
    /// It reserved the range that follows its own. The address is kept.
    Adjacent,
    /// It mapped its chunks at a new address. Raw pointers into it are no longer valid.
    Moved,
}

/// What stands behind new elements.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Commitment {
    Committed,
    Uncommitted,
}

/// What a buffer will be like after a grow.
#[derive(Clone, Copy)]
struct Goal {
    pages: Commitment,
    len: usize,
    /// In whole chunks.
    bytes: usize,
}

/// Why the range that follows a buffer's own cannot be had.
enum Blocked {
    Taken,
    Refused(cuda_driver::Error),
}

/// A grow in place with all its driver calls made. Dropping it undoes them.
struct Extension {
    len: usize,
    run: Run,
    /// The buffer's addresses, if they had to be extended.
    addresses: Option<Addresses>,
    /// Keeps the page pool awake meanwhile.
    _pass: Option<Pass>,
}

impl<T: Pod> VirtualBuffer<T> {
    /// Adds `count` elements at the end, without copying, and says where it found the addresses.
    ///
    /// New chunks hold zeros, and never another buffer's data. Only a move waits for the work that
    /// uses the buffer. Past its reservation the buffer doubles that, so the cost of a grow stays flat.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`], [`ErrorKind::Asleep`], or [`ErrorKind::InUse`] if the buffer
    /// would have to move while a graph holds it. The buffer is then unchanged.
    pub fn grow(&mut self, count: usize) -> Result<Growth> {
        let (entered, _pass) = self.begin_change()?;
        let goal = self.goal(count, Commitment::Committed)?;
        match self.addresses_in_place(&entered, goal) {
            Ok(addresses) => {
                self.prepare(&entered, goal, addresses).map(|ready| self.extend(ready))
            }
            Err(_) => self.relocate(&entered, goal).map(|()| Growth::Moved),
        }
    }

    /// Like [`VirtualBuffer::grow`], but it never moves the buffer, and so never waits for its work.
    ///
    /// # Errors
    /// Also [`ErrorKind::InUse`] if the addresses that follow the reservation are taken.
    pub fn grow_in_place(&mut self, count: usize) -> Result<Growth> {
        self.prepare_in_place(count, Commitment::Committed).map(|ready| self.extend(ready))
    }

    /// Like [`VirtualBuffer::grow_in_place`], and the new chunks take no memory until they are
    /// [committed](VirtualBuffer::commit). It takes as long, since a placeholder is mapped at each.
    ///
    /// # Errors
    /// Also [`ErrorKind::NotSupported`] for a buffer on the host.
    pub fn grow_uncommitted(&mut self, count: usize) -> Result<Growth> {
        self.check_may_share_chunk()?;
        self.prepare_in_place(count, Commitment::Uncommitted).map(|ready| self.extend(ready))
    }

    /// Grows each buffer in place by `count` elements, or else leaves them all as they were.
    ///
    /// ```
    /// use cuda_core::{MIB, PagePool, VirtualBuffer};
    /// # let stream = cuda_test_utils::stream();
    /// let pages = PagePool::builder(stream.device()).cap(6 * MIB).build()?;
    /// let layer = VirtualBuffer::<u8>::builder(&stream).reserve_elements(64 * MIB).page_pool(&pages);
    /// let mut layers = [layer.build()?, layer.build()?];
    ///
    /// VirtualBuffer::grow_together(&mut layers, 2 * MIB)?;
    /// // The pool has room for only one of the two.
    /// assert!(VirtualBuffer::grow_together(&mut layers, 2 * MIB).is_err());
    /// assert!(layers.iter().all(|layer| layer.len() == 2 * MIB));
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// The first that [`VirtualBuffer::grow_in_place`] would give.
    pub fn grow_together<'a>(
        buffers: impl IntoIterator<Item = &'a mut Self>,
        count: usize,
    ) -> Result<()> {
        let prepare = |buffer: &'a mut Self| {
            Ok((buffer.prepare_in_place(count, Commitment::Committed)?, buffer))
        };
        for (ready, buffer) in buffers.into_iter().map(prepare).collect::<Result<Vec<_>>>()? {
            buffer.extend(ready);
        }
        Ok(())
    }

    fn goal(&self, count: usize, pages: Commitment) -> Result<Goal> {
        let has_room = self.view().byte_len() < self.chunk_count() * self.chunk_size();
        if (count > 0 && has_room && pages == Commitment::Committed)
            && self.backing.space().run.chunks.last().is_some_and(Option::is_none)
        {
            return Err(Error::invalid("the buffer would grow into a chunk that is not committed"));
        }
        let len = self.len().checked_add(count).ok_or_else(|| {
            Error::invalid(format!("growing {} elements by {count} overflows", self.len()))
        })?;
        Ok(Goal { pages, len, bytes: byte_size::<T>(len)?.next_multiple_of(self.chunk_size()) })
    }

    fn prepare_in_place(&self, count: usize, pages: Commitment) -> Result<Extension> {
        let (entered, _pass) = self.begin_change()?;
        let goal = self.goal(count, pages)?;
        let addresses = self
            .addresses_in_place(&entered, goal)
            .map_err(|why| self.explain(&entered, why, goal))?;
        Ok(Extension { _pass, ..self.prepare(&entered, goal, addresses)? })
    }

    /// `None` if the reservation is enough. Otherwise it asks to double that, and halves the
    /// request while the driver refuses, down to what the goal needs.
    fn addresses_in_place(
        &self,
        entered: &Entered,
        goal: Goal,
    ) -> Result<Option<Addresses>, Blocked> {
        let reserved = self.address_space();
        let gpu = self.backing.gpu();
        if goal.bytes <= reserved {
            return Ok(None);
        }
        let addresses = self.backing.space().addresses.clone();
        let least = goal.bytes - reserved;
        let mut bytes = least.max(reserved);
        loop {
            match addresses.extended(gpu.context(entered), bytes) {
                Ok(Some(addresses)) => return Ok(Some(addresses)),
                _ if bytes > least => {
                    bytes = (bytes / 2).next_multiple_of(self.chunk_size()).max(least);
                }
                Ok(None) => return Err(Blocked::Taken),
                Err(error) => return Err(Blocked::Refused(error)),
            }
        }
    }

    fn explain(&self, entered: &Entered, blocked: Blocked, goal: Goal) -> Error {
        let reserved = self.address_space();
        let needed = goal.bytes;
        match blocked {
            Blocked::Taken => Error::of(
                ErrorKind::InUse,
                format!(
                    "the buffer cannot grow in place to {needed} bytes: it reserved {reserved}, and \
                 the addresses after those are taken; reserve more, or let it move"
                ),
            ),
            Blocked::Refused(error) => self.backing.gpu().explain(
                entered,
                error,
                Shortage::of_addresses(HOLDER, needed - reserved),
            ),
        }
    }

    fn prepare(
        &self,
        entered: &Entered,
        goal: Goal,
        addresses: Option<Addresses>,
    ) -> Result<Extension> {
        let held = self.chunk_count();
        let size = self.chunk_size();
        let count = (goal.bytes / size).saturating_sub(held);
        let mut run = Run::default();
        if count > 0 {
            let memories;
            (run, memories) = self.take_chunks(entered, count, goal.pages)?;
            let within =
                addresses.clone().unwrap_or_else(|| self.backing.space().addresses.clone());
            let map = || map(&within, held * size, memories.iter().cloned(), &self.backing.grants);
            // On Windows a shortage may show only now.
            let shortage = Shortage::of_memory(HOLDER, count * size, Default::default());
            let gpu = self.backing.gpu();
            let mapped = gpu.with_reclaim(entered, shortage.bytes, map);
            run.mapped = mapped.map_err(|error| gpu.explain(entered, error, shortage))?;
            self.backing.zero_chunks(entered, &run.mapped, &run.recycled())?;
        }
        Ok(Extension { len: goal.len, run, addresses, _pass: None })
    }

    /// A run that is not yet mapped, and what to map for it.
    fn take_chunks(
        &self,
        entered: &Entered,
        count: usize,
        pages: Commitment,
    ) -> Result<(Run, Vec<Arc<PhysicalMemory>>)> {
        let take =
            |count| self.supply().take(entered, count, self.mapped_bytes() / self.chunk_size());
        let uncommitted = || std::iter::repeat_with(|| None).take(count);
        let placeholder = self.backing.space().run.placeholder.as_ref().map(|it| it.memory.clone());
        let run = match (pages, placeholder) {
            (Commitment::Committed, _) => Run::of(take(count)?.into_iter().map(Some), None),
            (Commitment::Uncommitted, None) => Run::of(uncommitted(), take(1)?.pop()),
            (Commitment::Uncommitted, Some(memory)) => {
                return Ok((Run::of(uncommitted(), None), vec![memory; count]));
            }
        };
        let memories = run.memories().collect();
        Ok((run, memories))
    }

    fn extend(&mut self, ready: Extension) -> Growth {
        let mut space = self.backing.space();
        let held = space.run.chunks.len();
        let size = self.chunk_size();
        // A grow adds chunks that are all committed, or none of them.
        let uncommitted = held * size..(held + ready.run.uncommitted) * size;
        self.allocation().resource().note_uncommitted(uncommitted);
        space.run.append(ready.run);
        self.backing.note_run(&mut space.run);
        let old =
            ready.addresses.map(|addresses| std::mem::replace(&mut space.addresses, addresses));
        drop(space);
        self.set_len(ready.len);
        if old.is_some() { Growth::Adjacent } else { Growth::InReservation }
    }

    fn relocate(&mut self, entered: &Entered, goal: Goal) -> Result<()> {
        self.check_no_graph("move to find more addresses")?;
        let backing = self.backing.clone();
        let held = self.chunk_count();
        let gpu = backing.gpu();
        let reserve =
            |bytes| Reservation::reserve(gpu.context(entered), bytes, backing.alignment, None);
        let addresses = Addresses::from(match goal.bytes.checked_mul(2).map(reserve) {
            Some(Ok(ample)) => ample,
            _ => gpu.reserve_addresses(entered, HOLDER, goal.bytes, |_| reserve(goal.bytes))?,
        });
        let (mut run, new) =
            self.take_chunks(entered, goal.bytes / self.chunk_size() - held, goal.pages)?;
        let old = Vec::from_iter(backing.space().run.memories());
        run.mapped = map(&addresses, 0, old.into_iter().chain(new), &backing.grants)?;
        let recycled = Vec::from_iter(run.recycled().into_iter().map(|place| held + place));
        backing.zero_chunks(entered, &run.mapped, &recycled)?;
        if held > 0 {
            self.allocation().resource().wait_until_unused(entered)?;
        }
        // The last step that can fail, and one call, so the old range is whole or gone.
        backing.space().run.mapped.truncate(0)?;
        self.extend(Extension { len: goal.len, run, addresses: Some(addresses), _pass: None });
        Ok(())
    }
}
