//! A loaded checkpoint that stays tied to its files.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use cuda_driver::HandleTypes;

use super::read::{Check, Checksums, Progress};
use super::store::{Memory, Store, fill};
use super::{Checkpoint, CheckpointSource, Tensor};
use crate::alloc::VirtualBuffer;
use crate::arena::{Arena, ArenaCap};
use crate::base::{Error, ErrorKind, GIB, Result};
use crate::memory::Frozen;
use crate::runtime::Device;
use crate::sleep::{HostBackup, Keep, SleepContents};

/// Mapping costs by the chunk, and an export takes a descriptor for each.
const LARGEST_CHUNK: usize = GIB;

/// A checkpoint in device memory of its own. It can sleep with no copy and wake from its files, take
/// another checkpoint at the same addresses, and be shared with other processes.
///
/// While awake it counts against the cap of [`Device::arena`], or [of another](WeightsBuilder::cap_of).
/// Its tensors may outlive it. The memory is freed with the last of them, which waits for their readers.
///
/// ```no_run
/// use cuda_core::SleepContents;
/// use cuda_core::safetensors::Weights;
///
/// # let device = cuda_core::Device::open(0)?;
/// let mut weights = Weights::builder(&device).load("steps/100")?;
/// let embedding = weights.tensors()["wte.weight"].elements::<f32>()?;
///
/// weights.sleep(SleepContents::Discard)?;
/// weights.wake_from("steps/200")?;
/// // `embedding`, and each graph that reads it, now have the new values.
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub struct Weights {
    tensors: BTreeMap<String, Tensor>,
    memory: Frozen<u8>,
    pub(super) store: Arc<Store>,
    pub(super) checkpoint: Checkpoint,
    checksums: Checksums,
}

static_assertions::assert_impl_all!(Weights: Send, Sync);

/// The options of [`Weights`].
#[must_use]
pub struct WeightsBuilder<'a> {
    device: &'a Device,
    arena: Option<&'a Arena>,
    label: Arc<str>,
    handle_types: HandleTypes,
    progress: Option<Progress<'a>>,
}

impl<'a> WeightsBuilder<'a> {
    /// What [`Device::memory_report`] and out-of-memory errors call them. The default is "weights".
    pub fn label(self, label: impl Into<Arc<str>>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Counts them against `arena`'s cap, and not that of [`Device::arena`]. The arena releases idle
    /// memory to make room for a load or a wake. They sleep apart from it, and are not in its figures.
    pub fn cap_of(self, arena: &'a Arena) -> Self {
        Self { arena: Some(arena), ..self }
    }

    /// Lets them be exported in these ways.
    pub fn exportable(self, handle_types: HandleTypes) -> Self {
        Self { handle_types, ..self }
    }

    /// As [`Loader::on_progress`](super::Loader::on_progress), for the first load.
    pub fn on_progress(self, progress: impl FnMut(usize, usize) + 'a) -> Self {
        Self { progress: Some(Box::new(progress)), ..self }
    }

    /// Loads the checkpoint at a path, or one that is open, on a stream of its own, and waits for that.
    ///
    /// # Errors
    /// Those of [`Checkpoint::open`]; the cap or the device has too little room; or a file has changed
    /// since it was opened. Nothing stays allocated.
    pub fn load(mut self, source: impl CheckpointSource) -> Result<Weights> {
        let checkpoint = source.open_for(self.device.driver())?;
        let arena = self.arena.map_or_else(|| self.device.arena(), Ok)?;
        let cap = ArenaCap::of(arena, self.device.gpu())?;
        let bytes = checkpoint.padded_size();
        // Equal chunks, so that the last is not mostly empty.
        let chunks = bytes.div_ceil(LARGEST_CHUNK).max(1);
        let buffer = VirtualBuffer::builder(&self.device.new_stream()?)
            .reserve_elements(bytes)
            .chunk_size(bytes.div_ceil(chunks).max(1))
            .exportable(self.handle_types)
            .label(self.label)
            .build()?;
        let mut mapped = Memory::map(buffer, bytes, cap)?;
        let mut checksums = Checksums::default();
        let check = Check::Recording(&mut checksums);
        fill(&mut mapped.buffer, &checkpoint, self.progress.as_mut(), check)?;

        let (store, memory) = Store::new(mapped)?;
        let mut tensors = BTreeMap::new();
        for info in checkpoint.tensors() {
            tensors.insert(info.name.clone(), Tensor::at(&memory, info.place, info)?);
        }
        if let Some(progress) = &mut self.progress {
            progress(checkpoint.size(), checkpoint.size());
        }
        Ok(Weights { tensors, memory, store, checkpoint, checksums })
    }
}

impl Weights {
    /// Options for weights on `device`.
    pub fn builder(device: &Device) -> WeightsBuilder<'_> {
        let handle_types = HandleTypes::default();
        WeightsBuilder {
            device,
            arena: None,
            label: "weights".into(),
            handle_types,
            progress: None,
        }
    }

    /// The tensors by name. Any stream may use them.
    ///
    /// Each operation or replay on a clone reads one checkpoint, whole. For a series of them to do so,
    /// keep this borrow until the last is queued.
    pub fn tensors(&self) -> &BTreeMap<String, Tensor> {
        &self.tensors
    }

    /// Whether they are between a sleep and a wake.
    pub fn is_asleep(&self) -> bool {
        self.store.is_asleep()
    }

    /// Waits for the streams that have read the weights, and gives their memory back. Until the wake, a
    /// use or a replay fails with [`ErrorKind::Asleep`]. If they are asleep, this does nothing.
    ///
    /// [`SleepContents::Discard`] copies nothing and takes no host memory: the wake reads the files.
    ///
    /// # Errors
    /// After any error they are awake and unchanged.
    pub fn sleep(&mut self, contents: SleepContents) -> Result<()> {
        self.store.sleep(contents.into())
    }

    /// Like [`Weights::sleep`], and saves them in `backup`, so that the wake needs no file.
    pub fn sleep_to(&mut self, backup: &HostBackup) -> Result<()> {
        self.store.sleep(Keep::In(backup.store()))
    }

    /// Puts the same weights at the same addresses: from the files, unless the sleep saved them. If they
    /// are awake, this does nothing.
    ///
    /// # Errors
    /// [`ErrorKind::Io`] if a file has gone, or a tensor's checksum is no longer the one that it was
    /// loaded with. [`ErrorKind::OutOfMemory`] if the cap or the device has no room. After any error they
    /// are still asleep, and a later call may succeed.
    pub fn wake(&mut self) -> Result<()> {
        if self.store.is_saved() {
            return self.store.wake(None);
        }
        let check = || Check::Against(&self.checksums);
        let outcome =
            self.store.wake(Some(&|buffer| fill(buffer, &self.checkpoint, None, check())));
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Io => error.about(
                "the weights stay asleep, since a file has changed, gone or failed; put it back, or \
                 give `wake_from` a checkpoint",
            ),
            _ => error,
        })
    }

    /// Wakes with the values of another checkpoint, which later wakes read too. It has the same names,
    /// types and shapes, in any order and any shards, so [select](Checkpoint::select) as before.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if the tensors differ, and [`ErrorKind::InUse`] if the weights are
    /// awake. After any error nothing has changed, and [`Weights::wake`] gives the earlier values.
    pub fn wake_from(&mut self, source: impl CheckpointSource) -> Result<()> {
        let checkpoint = source.open_for(self.store.driver())?.laid_out_like(&self.checkpoint)?;
        if !self.is_asleep() {
            let problem = "the weights are awake; put them to sleep before they take other values";
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        let checksums = RefCell::default();
        self.store.wake(Some(&|buffer| {
            fill(buffer, &checkpoint, None, Check::Recording(&mut checksums.borrow_mut()))
        }))?;
        self.memory.note_new_contents();
        self.checkpoint = checkpoint;
        self.checksums = checksums.into_inner();
        Ok(())
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights")
            .field("tensors", &self.tensors.len())
            .field("memory", &self.memory)
            .field("asleep", &self.is_asleep())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for WeightsBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeightsBuilder").field("label", &self.label).finish_non_exhaustive()
    }
}
