//! From a checkpoint's files to device memory.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use super::Tensor;
use super::checkpoint::{self, Shard};
use super::header::TensorEntry;
use crate::base::{MIB, Result};
use crate::fit::ALIGNMENT;
use crate::memory::{Buffer, MemoryResource};
use crate::ops::FileRead;
use crate::runtime::Stream;

/// Neighbours share an allocation of up to this size. It is mapped in a few large chunks, which load,
/// sleep and wake far faster than many small ones.
const SLAB: usize = 64 * MIB;

/// With a progress callback, about this many bytes are read between its calls. It cannot run during
/// a read, since a sleep or a decommit that it began would wait for that read.
const BATCH: usize = 512 * MIB;

/// The options of a load. The [module's page](super) has an example.
#[must_use]
pub struct Loader<'a> {
    stream: &'a Stream,
    resource: &'a dyn MemoryResource,
    progress: Box<dyn FnMut(usize, usize) + 'a>,
    batch: usize,
}

type ShardEntry<'a> = (&'a Shard, &'a TensorEntry);

fn room_for((_, entry): &ShardEntry<'_>) -> usize {
    entry.bytes().next_multiple_of(ALIGNMENT as usize)
}

fn describe((shard, entry): &ShardEntry<'_>) -> String {
    format!("{}: the tensor {:?}", shard.path.display(), entry.name)
}

impl<'a> Loader<'a> {
    /// A load on `stream`, into its device's default resource.
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, resource: stream.device(), progress: Box::new(|_, _| ()), batch: usize::MAX }
    }

    /// Allocates from `resource` instead.
    pub fn resource(self, resource: &'a dyn MemoryResource) -> Self {
        Self { resource, ..self }
    }

    /// Calls `progress` now and then, on this thread, with the bytes so far and the bytes in all. The
    /// last call has the two equal.
    pub fn on_progress(self, progress: impl FnMut(usize, usize) + 'a) -> Self {
        Self { progress: Box::new(progress), batch: BATCH, ..self }
    }

    /// Loads a `.safetensors` file, the shards that a `.safetensors.index.json` lists, or a folder that
    /// holds either. The files have been read when it returns, and any stream may use the tensors.
    ///
    /// A folder gives its model rather than an adapter, and the plain weights rather than a variant
    /// such as `fp16`. Name a file or an index to load another.
    ///
    /// Small tensors share allocations of up to 64 MiB, each of which is freed with its last tensor.
    ///
    /// # Errors
    /// A checkpoint that is incomplete or ambiguous, a damaged file, or too little memory. The message
    /// names the file and the tensor, and nothing stays allocated.
    #[track_caller]
    pub fn load(mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
        self.stream.queue().check_runs()?;
        let shards = checkpoint::open(path.as_ref())?;
        // The first error is the one to report.
        self.load_all(&shards).inspect_err(|_| _ = self.resource.trim())
    }

    #[track_caller]
    fn load_all(&mut self, shards: &[Shard]) -> Result<BTreeMap<String, Tensor>> {
        let placed =
            shards.iter().flat_map(|shard| shard.entries.iter().map(move |it| (shard, it)));
        let placed = Vec::from_iter(placed);
        let mut slabs = Vec::new();
        let mut rest = &placed[..];
        while let [first, others @ ..] = rest {
            let mut bytes = room_for(first);
            let fits = |next: &&ShardEntry<'_>| {
                let fits = bytes + room_for(next) <= SLAB;
                bytes += if fits { room_for(next) } else { 0 };
                fits
            };
            let (group, later) = rest.split_at(1 + others.iter().take_while(fits).count());
            let slab: Result<Buffer<u8>> =
                MemoryResource::alloc(&self.resource, self.stream, bytes);
            slabs.push((slab.map_err(|error| error.about(describe(first)))?, group));
            rest = later;
        }

        let total = placed.iter().map(|(_, entry)| entry.bytes()).sum();
        let read = self.read(&mut slabs, total);
        let read = read.and_then(|()| shards.iter().try_for_each(Shard::check_unchanged));
        // Only memory whose copies have finished can be trimmed.
        read.inspect_err(|_| _ = self.stream.synchronize())?;

        let mut tensors = BTreeMap::new();
        for (slab, group) in slabs {
            let slab = slab.freeze()?;
            let mut start = 0;
            for tensor @ (_, TensorEntry { name, info, .. }) in group {
                let dtype = info.dtype;
                let shape = info.shape.clone();
                let bytes = slab.slice(start..start + tensor.1.bytes())?;
                tensors.insert(name.clone(), Tensor { name: name.clone(), dtype, shape, bytes });
                start += room_for(tensor);
            }
        }
        (self.progress)(total, total);
        Ok(tensors)
    }

    fn read(&mut self, slabs: &mut [(Buffer<u8>, &[ShardEntry<'_>])], total: usize) -> Result<()> {
        let mut slabs = slabs.iter_mut().peekable();
        let mut done = 0;
        while slabs.peek().is_some() {
            (self.progress)(done, total);
            let mut reads = Vec::new();
            let mut tensors = Vec::new();
            let mut bytes = 0;
            while let Some((slab, group)) = slabs.next_if(|_| bytes < self.batch) {
                let mut free = slab.view_mut();
                for tensor @ (shard, entry) in *group {
                    let room;
                    (room, free) = free.split_at(room_for(tensor))?;
                    let target = room.slice(..entry.bytes())?;
                    reads.push(FileRead { file: &shard.file, offset: entry.offset, target });
                    tensors.push(tensor);
                    bytes += entry.bytes();
                }
            }
            self.stream.read_files(&reads, |index| describe(tensors[index]))?;
            done += bytes;
        }
        Ok(())
    }
}

impl fmt::Debug for Loader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("stream", self.stream).finish_non_exhaustive()
    }
}
