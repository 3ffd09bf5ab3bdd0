//! Giving back and taking memory anywhere in a buffer, while graphs hold it.
//!
//! A graph may touch any address that it captured, so none is left unmapped. One placeholder chunk
//! stands behind all those that are not committed.

use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::PhysicalMemory;

use super::VirtualBuffer;
use super::chunks::{Chunk, Placeholder};
use super::space::Run;
use crate::backing::{MappedRun, ReplaceError};
use crate::base::{Error, ErrorKind, Result};
use crate::context::{Entered, Phase};
use crate::memory::{Blocked, Resource};

pub(super) const BROKEN: Blocked = Blocked(
    ErrorKind::Other,
    "the virtual buffer has lost its memory, which the driver would not map again; drop it",
);

impl<T: Pod> VirtualBuffer<T> {
    /// Gives the chunks that lie wholly in `range` back to the device or to the page pool. The length
    /// and the address stay, so graphs that hold the buffer need no new capture.
    ///
    /// Until they are committed again, a copy, a fill or a download of those elements is refused, and
    /// so is a replay that has one. Kernels must leave them alone. If there is anything to give back,
    /// it waits for the work that uses the buffer, and replays on other threads wait for it.
    ///
    /// ```
    /// use cuda_core::{Graph, MIB, VirtualBuffer};
    /// # let stream = cuda_test_utils::stream();
    /// let mut cache = VirtualBuffer::<u8>::builder(&stream).reserve_elements(64 * MIB).build()?;
    /// cache.grow_uncommitted(64 * MIB)?;
    /// let mut step = Graph::capture(stream.device(), |it| it.fill(cache.slice_mut(..4)?, 7))?;
    ///
    /// cache.commit(..8 * MIB)?; // A request begins.
    /// step.replay(&stream)?;
    /// assert_eq!(stream.download(cache.slice(..4)?)?, [7; 4]);
    /// cache.decommit(..8 * MIB)?; // It ends.
    /// assert_eq!(cache.mapped_bytes(), cache.chunk_size());
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::Asleep`], a range out of bounds, [`ErrorKind::NotSupported`] for a buffer on the
    /// host, or [`ErrorKind::InUse`] for one that has been exported. The buffer is then unchanged.
    pub fn decommit(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let (entered, _pass) = self.begin_change()?;
        let bytes = self.bytes_of(range)?;
        let size = self.chunk_size();
        self.check_may_share_chunk()?;
        let is_to_end = bytes.end == self.view().byte_len();
        let end = if is_to_end { self.chunk_count() } else { bytes.end / size };
        let chunks = self.narrow(bytes.start.div_ceil(size)..end, Option::is_some);
        if chunks.is_empty() {
            return Ok(());
        }
        let space = self.backing.space();
        let placeholder =
            space.run.placeholder.as_deref().or(space.run.chunks[chunks.start].as_ref());
        let memories =
            vec![placeholder.expect("the first chunk is committed").memory.clone(); chunks.len()];
        drop(space);
        self.remap(&entered, chunks.start, &memories, &[], |resource| {
            resource.note_uncommitted(chunks.start * size..chunks.end * size);
        })?;

        let run = &mut self.backing.space().run;
        let released = run.chunks[chunks.clone()].iter_mut().filter_map(Option::take);
        let mut released = Vec::from_iter(released);
        run.uncommitted += released.len();
        if run.placeholder.is_none() {
            run.placeholder = Some(Placeholder::new(released.swap_remove(0)));
            // Not before the remapping, which must be able to fail and change nothing.
            self.backing.gpu().report(self.backing.zero_chunks(
                &entered,
                &run.mapped,
                &[chunks.start],
            ));
        }
        self.backing.note_run(run);
        Ok(())
    }

    /// Puts memory of their own behind the elements in `range`, in whole chunks. Those that were
    /// committed keep their values, and the others are zeros.
    ///
    /// If all are committed it makes no driver call. Otherwise it waits as
    /// [`VirtualBuffer::decommit`] does.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`], [`ErrorKind::Asleep`], or a range out of bounds. The buffer is then
    /// unchanged.
    pub fn commit(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let (entered, _pass) = self.begin_change()?;
        let bytes = self.bytes_of(range)?;
        let size = self.chunk_size();
        let chunks = self.narrow(bytes.start / size..bytes.end.div_ceil(size), Option::is_none);
        if bytes.is_empty() || chunks.is_empty() {
            return Ok(());
        }
        let memory_of = |chunk: &Option<Chunk>| Some(chunk.as_ref()?.memory.clone());
        let held =
            Vec::from_iter(self.backing.space().run.chunks[chunks.clone()].iter().map(memory_of));
        let lacking = held.iter().filter(|memory| memory.is_none()).count();
        let new = self.supply().take(&entered, lacking, self.mapped_bytes() / size)?;
        let mut unused = new.iter();
        let mut memories = Vec::new();
        let mut recycled = Vec::new();
        for memory in held {
            memories.push(memory.unwrap_or_else(|| {
                let chunk = unused.next().expect("there is a new chunk for each that is lacking");
                recycled.extend(chunk.is_recycled.then_some(memories.len()));
                chunk.memory.clone()
            }));
        }
        self.remap(&entered, chunks.start, &memories, &recycled, |resource| {
            resource.note_committed(chunks.start * size..chunks.end * size);
        })?;

        let run = &mut self.backing.space().run;
        let places = run.chunks[chunks].iter_mut().filter(|chunk| chunk.is_none());
        for (place, chunk) in places.zip(new) {
            *place = Some(chunk);
        }
        run.uncommitted -= lacking;
        self.backing.note_run(run);
        Ok(())
    }

    /// A Rust slice must not alias itself, and another process would go on mapping the old chunks.
    pub(super) fn check_may_share_chunk(&self) -> Result<()> {
        if self.kind().is_host_visible() {
            let problem = "all of a virtual buffer on the host is committed";
            return Err(Error::of(ErrorKind::NotSupported, problem));
        }
        if self.exported {
            return Err(Error::of(ErrorKind::InUse, "all of an exported buffer is committed"));
        }
        Ok(())
    }

    fn bytes_of(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let part = self.slice(range)?;
        let start = (part.start().as_raw() - self.allocation().start().as_raw()) as usize;
        Ok(start..start + part.byte_len())
    }

    /// From the first to the last of `chunks` that `is_wanted`.
    fn narrow(
        &self,
        chunks: Range<usize>,
        is_wanted: impl Fn(&Option<Chunk>) -> bool,
    ) -> Range<usize> {
        let space = self.backing.space();
        let mut wanted = chunks.filter(|&index| is_wanted(&space.run.chunks[index]));
        wanted.next().map_or(0..0, |first| first..wanted.next_back().unwrap_or(first) + 1)
    }

    /// Maps `memories` from the chunk `first` on, and zeroes those at the places `recycled`. On success
    /// it calls `note`, before any replay can go on.
    fn remap(
        &self,
        entered: &Entered,
        first: usize,
        memories: &[Arc<PhysicalMemory>],
        recycled: &[usize],
        note: impl FnOnce(&Resource),
    ) -> Result<()> {
        let resource = self.buffer.allocation().resource();
        let backing = &self.backing;
        resource.while_unused(entered, || {
            let _remapping = backing.gate.lock_for_remapping();
            let space = &mut *backing.space();
            let zero = |new: &MappedRun| backing.zero_chunks(entered, new, recycled);
            let replaced =
                space.run.mapped.replace(&space.addresses, first, memories, &backing.grants, zero);
            match replaced {
                Ok(()) => {
                    note(resource);
                    Ok(())
                }
                Err(ReplaceError::Unchanged(error)) => Err(error),
                Err(ReplaceError::CutShort(error)) => {
                    resource.set_blocked(Some(BROKEN));
                    backing.gate.set_phase(Phase::Broken);
                    space.run = Run::default();
                    backing.note_run(&mut space.run);
                    Err(error)
                }
            }
        })
    }
}
