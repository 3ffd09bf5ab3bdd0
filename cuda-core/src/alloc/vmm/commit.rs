//! Giving back and taking memory anywhere in a buffer, while graphs hold it.
//!
//! A graph may touch any address that it captured, so none is left unmapped. One placeholder chunk
//! stands behind all those that are not committed.

use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::PhysicalMemory;

use super::VirtualBuffer;
use super::chunks::Chunk;
use super::space::Run;
use crate::backing::ReplaceError;
use crate::base::{Error, ErrorKind, Result};
use crate::memory::Bar;

pub(super) const BROKEN: Bar = Bar(
    ErrorKind::Other,
    "the virtual buffer has lost its memory, which the driver would not map again; drop it",
);

impl<T: Pod> VirtualBuffer<T> {
    /// Gives the chunks that lie wholly in `range` back to the device or to the page pool. The length
    /// and the address stay, so graphs that hold the buffer need no new capture.
    ///
    /// Until they are committed again, those elements all share one chunk, which the buffer keeps:
    /// using them is harmless, but their values are unspecified. If there is anything to give back,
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
        let (_pass, bytes, size) = (self.begin_change()?, self.bytes_of(range)?, self.chunk_size());
        self.check_may_share_chunk()?;
        let is_to_end = bytes.end == self.view().byte_len();
        let end = if is_to_end { self.chunk_count() } else { bytes.end / size };
        let chunks = self.narrow(bytes.start.div_ceil(size)..end, Option::is_some);
        if chunks.is_empty() {
            return Ok(());
        }
        let space = self.backing.space();
        let placeholder = space.run.placeholder.iter().chain(&space.run.chunks[chunks.start]);
        let placeholder = placeholder.map(|chunk| chunk.memory.clone()).next();
        drop(space);
        self.remap(
            chunks.start,
            &Vec::from_iter(chunks.clone().filter_map(|_| placeholder.clone())),
        )?;

        let run = &mut self.backing.space().run;
        let mut released = Vec::from_iter(run.chunks[chunks].iter_mut().filter_map(Option::take));
        run.uncommitted += released.len();
        run.placeholder.get_or_insert_with(|| released.swap_remove(0));
        self.backing.note_run(run);
        Ok(())
    }

    /// Puts memory of their own behind the elements in `range`, in whole chunks. Those that were
    /// committed keep their values, and those of the others are unspecified.
    ///
    /// If all are committed it makes no driver call. Otherwise it waits as
    /// [`VirtualBuffer::decommit`] does.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`], [`ErrorKind::Asleep`], or a range out of bounds. The buffer is then
    /// unchanged.
    pub fn commit(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let (_pass, bytes, size) = (self.begin_change()?, self.bytes_of(range)?, self.chunk_size());
        let chunks = self.narrow(bytes.start / size..bytes.end.div_ceil(size), Option::is_none);
        if bytes.is_empty() || chunks.is_empty() {
            return Ok(());
        }
        let memory_of = |chunk: &Option<Chunk>| Some(chunk.as_ref()?.memory.clone());
        let held =
            Vec::from_iter(self.backing.space().run.chunks[chunks.clone()].iter().map(memory_of));
        let lacking = held.iter().filter(|memory| memory.is_none()).count();
        let new = self.supply().take(lacking, self.mapped_bytes() / size)?;
        let mut unused = new.iter().map(|chunk| chunk.memory.clone());
        let memories =
            Vec::from_iter(held.into_iter().filter_map(|it| it.or_else(|| unused.next())));
        self.remap(chunks.start, &memories)?;

        let run = &mut self.backing.space().run;
        let places = run.chunks[chunks].iter_mut().filter(|chunk| chunk.is_none());
        places.zip(new).for_each(|(place, chunk)| *place = Some(chunk));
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

    fn remap(&mut self, first: usize, memories: &[Arc<PhysicalMemory>]) -> Result<()> {
        let (resource, backing) = (self.buffer.allocation().resource(), &self.backing);
        resource.while_unused(|| {
            self.gate.close();
            let space = &mut *backing.space();
            let replaced =
                space.run.mapped.replace(&space.addresses, first, memories, &backing.grants);
            if !matches!(replaced, Err(ReplaceError::CutShort(_))) {
                self.gate.open();
            }
            match replaced {
                Ok(()) => Ok(()),
                Err(ReplaceError::Unchanged(error)) => Err(error),
                Err(ReplaceError::CutShort(error)) => {
                    resource.set_bar(Some(BROKEN));
                    (self.is_broken, space.run) = (true, Run::default());
                    backing.note_run(&mut space.run);
                    Err(error)
                }
            }
        })
    }
}
