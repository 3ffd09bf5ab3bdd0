//! Loading a checkpoint into buffers of any resource.

use std::collections::BTreeMap;
use std::fmt;

use super::read::{Check, Progress, read};
use super::{Checkpoint, CheckpointSource, Tensor, TensorInfo};
use crate::base::{MIB, Result};
use crate::memory::{Buffer, MemoryResource};
use crate::runtime::Stream;

/// Neighbours share an allocation of up to this size. It is mapped in a few large chunks, which load,
/// sleep and wake far faster than many small ones.
const SLAB: usize = 64 * MIB;

/// The options of a load. The [module's page](super) has an example.
#[must_use]
pub struct Loader<'a> {
    stream: &'a Stream,
    resource: &'a dyn MemoryResource,
    progress: Option<Progress<'a>>,
}

impl<'a> Loader<'a> {
    /// A load on `stream`, into its device's default resource.
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, resource: stream.device(), progress: None }
    }

    /// Allocates from `resource` instead.
    pub fn resource(self, resource: &'a dyn MemoryResource) -> Self {
        Self { resource, ..self }
    }

    /// Calls `progress` now and then, on this thread, with the bytes so far and the bytes in all. The
    /// last call has the two equal.
    pub fn on_progress(self, progress: impl FnMut(usize, usize) + 'a) -> Self {
        Self { progress: Some(Box::new(progress)), ..self }
    }

    /// Loads the checkpoint at a path, or one that is open. The files have been read when it returns,
    /// and any stream may use the tensors.
    ///
    /// Small tensors share allocations of up to 64 MiB, each of which is freed with its last tensor.
    ///
    /// # Errors
    /// Those of [`Checkpoint::open`], too little memory, or [`ErrorKind::Io`](crate::ErrorKind::Io) if a
    /// file has changed since it was opened. The message names the file and the tensor, and nothing stays
    /// allocated.
    #[track_caller]
    pub fn load(mut self, source: impl CheckpointSource) -> Result<BTreeMap<String, Tensor>> {
        let checkpoint = &source.open_for(self.stream.driver())?;
        self.stream.queue().check_runs()?;
        // The first error is the one to report.
        self.load_all(checkpoint).inspect_err(|_| _ = self.resource.trim())
    }

    #[track_caller]
    fn load_all(&mut self, checkpoint: &Checkpoint) -> Result<BTreeMap<String, Tensor>> {
        let mut slabs: Vec<(Buffer<u8>, &[TensorInfo])> = Vec::new();
        let mut rest = checkpoint.tensors();
        while let [first, others @ ..] = rest {
            let count = others.partition_point(|tensor| tensor.end() - first.place <= SLAB);
            let bytes = rest[count].end() - first.place;
            let slab = MemoryResource::alloc(&self.resource, self.stream, bytes);
            let slab = slab.map_err(|error| error.about(checkpoint.describe(first)))?;
            slabs.push((slab, &rest[..=count]));
            rest = &others[count..];
        }

        let mut targets = Vec::from_iter(slabs.iter_mut().map(|(slab, _)| slab.view_mut()));
        // Only memory whose copies have finished can be trimmed.
        let finish_copies = |_: &_| {
            if !self.stream.timeline().ticket().is_held_by_flag() {
                _ = self.stream.synchronize();
            }
        };
        read(self.stream, checkpoint, &mut targets, self.progress.as_mut(), Check::Untouched)
            .inspect_err(finish_copies)?;

        let mut tensors = BTreeMap::new();
        for (slab, group) in slabs {
            let slab = slab.freeze()?;
            for info in group {
                tensors.insert(
                    info.name.clone(),
                    Tensor::at(&slab, info.place - group[0].place, info)?,
                );
            }
        }
        if let Some(progress) = &mut self.progress {
            progress(checkpoint.size(), checkpoint.size());
        }
        Ok(tensors)
    }
}

impl fmt::Debug for Loader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("stream", self.stream).finish_non_exhaustive()
    }
}
