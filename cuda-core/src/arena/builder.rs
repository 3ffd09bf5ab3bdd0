use std::sync::Arc;
use std::time::Duration;

use cuda_driver::{DeviceAttribute, PhysicalProperties};

use super::cap::{SharedCap, check_size};
use super::policy::Policy;
use super::state::{ArenaInner, Mode};
use super::{Arena, ArenaHandle, Backend, HeapSlot, PassThrough};
use crate::backing::Staging;
use crate::base::{Error, ErrorKind, Result};
use crate::context::{DeviceState, Label};
use crate::fit::ALIGNMENT;
use crate::runtime::Device;

/// Turns on [`ArenaBuilder::pass_through`] for every device's default arena.
const PASS_THROUGH_VARIABLE: &str = "FERRULE_PASS_THROUGH";

/// The options of an [`Arena`], from [`Arena::builder`].
#[derive(Debug, Clone)]
#[must_use]
pub struct ArenaBuilder {
    gpu: DeviceState,
    staging: Arc<Staging>,
    cap: Option<usize>,
    chunk_size: Option<usize>,
    max_wait: Duration,
    is_pass_through: bool,
    label: Label,
}

static_assertions::assert_impl_all!(ArenaBuilder: Send, Sync);

impl ArenaBuilder {
    pub(super) fn new(device: &Device) -> Self {
        let gpu = device.gpu().clone();
        let staging = device.staging().clone();
        Self {
            gpu,
            staging,
            cap: None,
            chunk_size: None,
            max_wait: Duration::MAX,
            is_pass_through: false,
            label: None,
        }
    }

    /// The most device memory that the arena holds at any moment. By default there is no cap.
    ///
    /// Memory comes in granules, of 2 MiB on current GPUs, so a part of one goes unused.
    pub fn cap(self, bytes: usize) -> Self {
        Self { cap: Some(bytes), ..self }
    }

    /// The most memory that is mapped as one piece, rounded down to whole granules.
    ///
    /// Larger chunks make growing faster. Smaller ones fit more under a cap, since one live buffer
    /// keeps a whole chunk in place. The default is 1/2048 of the cap, or else of the device, and at
    /// most 32 MiB. Blocks of up to 1 MiB are always in chunks of one granule.
    pub fn chunk_size(self, bytes: usize) -> Self {
        Self { chunk_size: Some(bytes), ..self }
    }

    /// How long an allocation may wait for streams to finish with freed memory, when there is no
    /// other to be had. After that it fails as out of memory. By default it waits forever.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// Makes each buffer a driver allocation of its own, so that `compute-sanitizer` sees overruns.
    ///
    /// This is slow, and a drop waits for the device. The cap and the statistics hold; sleep and
    /// peer access are refused. `FERRULE_PASS_THROUGH=1` does the same for the default arena.
    pub fn pass_through(self) -> Self {
        Self { is_pass_through: true, ..self }
    }

    /// What [`Device::memory_report`] and out-of-memory errors call it.
    pub fn label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Makes the arena. It takes no memory and no addresses until the first allocation.
    ///
    /// # Errors
    /// - [`ErrorKind::InvalidArgument`]: the cap or the chunk size is less than one granule.
    /// - [`ErrorKind::NotSupported`]: the device has no virtual memory management.
    pub fn build(self) -> Result<Arena> {
        let cap = SharedCap::new(self.cap);
        if !self.is_pass_through {
            let arena = self.build_heaps(Mode::Shared, cap)?;
            return Ok(Arena { slot: arena.slot, backend: Backend::Heaps(arena) });
        }
        self.check_sizes(1)?;
        let resource = PassThrough::new(&self.gpu, cap, self.label)?;
        Ok(Arena { slot: HeapSlot::NONE, backend: Backend::PassThrough(resource) })
    }

    /// With no cap of its own, it is under that of `default`, the device's arena.
    pub(super) fn build_for_graphs(self, mode: Mode, default: &Arena) -> Result<ArenaHandle> {
        let cap =
            self.cap.map_or_else(|| default.shared_cap().clone(), |it| SharedCap::new(Some(it)));
        self.build_heaps(mode, cap)
    }

    fn build_heaps(self, mode: Mode, cap: Arc<SharedCap>) -> Result<ArenaHandle> {
        let granularity = self.granularity()?;
        self.check_sizes(granularity)?;
        let device_memory = self.gpu.device().total_memory()?;
        let Self { chunk_size, max_wait, .. } = self;
        let policy = Policy { granularity, cap, device_memory, chunk_size, max_wait };
        Ok(ArenaHandle::new(ArenaInner::new(&self.staging, &self.gpu, policy, mode, self.label)))
    }

    fn check_sizes(&self, granularity: u64) -> Result<()> {
        for (option, bytes) in [("cap", self.cap), ("chunk size", self.chunk_size)] {
            if let Some(bytes) = bytes {
                check_size(option, bytes, granularity)?;
            }
        }
        Ok(())
    }

    fn granularity(&self) -> Result<u64> {
        if !self.gpu.device().supports(DeviceAttribute::VirtualMemoryManagementSupported)? {
            let message = "an arena needs virtual memory management, which this device lacks";
            return Err(Error::of(ErrorKind::NotSupported, message));
        }
        let granularity =
            PhysicalProperties::new(self.gpu.location()).granularity(self.gpu.driver())?;
        Ok((granularity as u64).max(ALIGNMENT))
    }
}

impl Arena {
    /// A device's default arena.
    pub(crate) fn for_device(device: &Device) -> Result<Self> {
        let builder = Self::builder(device);
        match std::env::var_os(PASS_THROUGH_VARIABLE) {
            Some(value) if !value.is_empty() && value != "0" => builder.pass_through().build(),
            _ => builder.build(),
        }
    }
}

impl ArenaHandle {
    /// For graphs' temporaries. It asks nothing of its streams while they capture.
    ///
    /// It sleeps with the device's default arena.
    pub(crate) fn for_graphs(device: &Device, cap: Option<usize>) -> Result<Self> {
        let builder = ArenaBuilder { cap, ..Arena::builder(device) };
        let default = device.arena()?;
        let heap = builder.build_for_graphs(Mode::Graphs, default)?;
        if let Backend::Heaps(default) = &default.backend {
            default.graph_heaps.add(&heap);
        }
        Ok(heap)
    }
}
