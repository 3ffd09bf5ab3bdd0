//! Physical chunks: what they are like, and where they come from.

use std::ops::Deref;
use std::sync::Arc;

use cuda_driver::{DeviceAttribute, HandleTypes, Location, PhysicalMemory, PhysicalProperties};

use super::page_pool::Pages;
use super::space::HOLDER;
use crate::base::{Error, ErrorKind, MemoryHolder, MemoryKind, Result, Shortage, Usage, slow_path};
use crate::context::{DeviceState, Entered};

/// The options that buffers and page pools share, as the user gave them.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct ChunkOptions {
    pub(super) location: Option<Location>,
    pub(super) size: Option<usize>,
    pub(super) handle_types: HandleTypes,
    pub(super) gpu_direct_rdma: bool,
}

/// Writes the setters of a builder whose `chunks` are [`ChunkOptions`].
macro_rules! chunk_setters {
    () => {
        /// Where the physical memory lives. The default is the builder's device. The host may
        /// use a buffer on [`Location::HostNuma`] (CUDA 12.2) or [`Location::Host`] (CUDA 13).
        pub fn location(mut self, location: Location) -> Self {
            self.chunks.location = Some(location);
            self
        }

        /// The bytes in each physical chunk, rounded up to the device's granularity, which is
        /// the default. Mapping costs by the chunk, so large buffers want large chunks.
        pub fn chunk_size(mut self, bytes: usize) -> Self {
            self.chunks.size = Some(bytes);
            self
        }

        /// Lets the memory be exported in these ways.
        pub fn exportable(mut self, handle_types: HandleTypes) -> Self {
            self.chunks.handle_types = handle_types;
            self
        }

        /// Lets other PCI devices, such as network cards, reach the memory.
        pub fn gpu_direct_rdma(mut self) -> Self {
            self.chunks.gpu_direct_rdma = true;
            self
        }
    };
}
pub(super) use chunk_setters;

/// A kind of chunk that the device has agreed to.
#[derive(Debug)]
pub(super) struct ChunkSpec {
    pub(super) gpu: DeviceState,
    pub(super) location: Location,
    pub(super) size: usize,
    pub(super) granularity: usize,
    pub(super) handle_types: HandleTypes,
    gpu_direct_rdma: bool,
    properties: PhysicalProperties,
    /// All the memory at the location. Asking for more is refused before any of it is taken.
    ceiling: usize,
}

/// Why chunks could not be had.
pub(super) enum Refusal {
    OverCap,
    TooLarge,
    Driver(Error),
}

/// Where a buffer gets its chunks.
#[derive(Debug)]
pub(super) enum Supply {
    Driver(ChunkSpec),
    Pool(Arc<Pages>),
}

/// Physical memory that returns to its pool, if it has one. Drop it only after its mappings.
#[derive(Debug)]
pub(super) struct Chunk {
    pub(super) memory: Arc<PhysicalMemory>,
    pub(super) pool: Option<Arc<Pages>>,
    /// It is released instead: its buffer is going to sleep, or another process may still map it.
    pub(super) leaves_pool: bool,
    /// It came from the pool with another user's data. Fresh chunks are zeroed by the driver.
    pub(super) is_recycled: bool,
}

/// The chunk that stands behind all of a buffer's uncommitted elements.
#[derive(Debug)]
pub(super) struct Placeholder(pub(super) Chunk);

impl Placeholder {
    pub(super) fn new(chunk: Chunk) -> Self {
        chunk.memory.annotate_as_placeholder(true);
        Self(chunk)
    }
}

impl Deref for Placeholder {
    type Target = Chunk;

    fn deref(&self) -> &Chunk {
        &self.0
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        self.0.memory.annotate_as_placeholder(false);
    }
}

impl ChunkOptions {
    pub(super) fn resolve(&self, gpu: &DeviceState) -> Result<ChunkSpec> {
        let location = self.location.unwrap_or_else(|| gpu.location());
        self.check_combination(location)?;
        let (device, ceiling) = match location {
            Location::Device(id) => {
                let device = gpu.driver().device(id.ordinal())?;
                let total = device.total_memory()?;
                (device, total)
            }
            _ => (gpu.device().clone(), host_memory()),
        };
        self.check_support(&device)?;

        let mut properties = PhysicalProperties::new(location).handle_types(self.handle_types);
        if self.gpu_direct_rdma {
            properties = properties.gpu_direct_rdma();
        }
        let granularity = properties.granularity(gpu.driver())?;
        let asked = self.size.unwrap_or(granularity);
        let size = asked.checked_next_multiple_of(granularity);
        let size = size.filter(|size| (1..=ceiling).contains(size)).ok_or_else(|| {
            Error::invalid(format!(
                "chunk_size must be from 1 to the location's {ceiling} bytes, but is {asked}"
            ))
        })?;
        let Self { handle_types, gpu_direct_rdma, .. } = *self;
        let gpu = gpu.clone();
        Ok(ChunkSpec {
            gpu,
            location,
            size,
            granularity,
            handle_types,
            gpu_direct_rdma,
            properties,
            ceiling,
        })
    }

    fn check_combination(&self, location: Location) -> Result<()> {
        if location == Location::Host && !self.handle_types.is_empty() {
            return Err(Error::invalid(
                "exportable cannot be combined with Location::Host; use Location::HostNuma",
            ));
        }
        if self.gpu_direct_rdma && !matches!(location, Location::Device(_)) {
            return Err(Error::invalid("gpu_direct_rdma cannot be combined with a host location"));
        }
        Ok(())
    }

    fn check_support(&self, device: &cuda_driver::Device) -> Result<()> {
        use DeviceAttribute as Has;
        let exports = |kind| self.handle_types.contains(kind);
        let needs = [
            (true, Has::VirtualMemoryManagementSupported, "virtual memory management"),
            (self.gpu_direct_rdma, Has::GpuDirectRdmaWithCudaVmmSupported, "gpu_direct_rdma"),
            (exports(HandleTypes::FABRIC), Has::HandleTypeFabricSupported, "HandleTypes::FABRIC"),
            (
                exports(HandleTypes::FILE_DESCRIPTOR),
                Has::HandleTypePosixFileDescriptorSupported,
                "HandleTypes::FILE_DESCRIPTOR",
            ),
        ];
        for (wanted, attribute, name) in needs {
            if wanted && !device.supports(attribute)? {
                let problem = format!("device {} does not support {name}", device.id().ordinal());
                return Err(Error::of(ErrorKind::NotSupported, problem));
            }
        }
        Ok(())
    }

    /// Refuses options that a pool's chunks, which are already decided, do not meet.
    pub(super) fn check_met_by(&self, pool: &ChunkSpec) -> Result<()> {
        let size = self.size.map(|size| size.checked_next_multiple_of(pool.granularity));
        let conflicts = [
            (self.location.is_some_and(|location| location != pool.location), "location"),
            (size.is_some_and(|size| size != Some(pool.size)), "chunk_size"),
            (!pool.handle_types.contains(self.handle_types), "exportable"),
            (self.gpu_direct_rdma && !pool.gpu_direct_rdma, "gpu_direct_rdma"),
        ];
        match conflicts.into_iter().find(|&(conflict, _)| conflict) {
            None => Ok(()),
            Some((_, name)) => Err(Error::invalid(format!(
                "{name} differs from that of the page_pool; set it on the pool instead"
            ))),
        }
    }
}

#[cfg(target_os = "linux")]
fn host_memory() -> usize {
    let system = rustix::system::sysinfo();
    (system.totalram as usize).saturating_mul(system.mem_unit as usize)
}

#[cfg(not(target_os = "linux"))]
fn host_memory() -> usize {
    usize::MAX
}

impl ChunkSpec {
    pub(super) fn kind(&self) -> MemoryKind {
        let on_device = matches!(self.location, Location::Device(_));
        if on_device { MemoryKind::Device } else { MemoryKind::Pinned }
    }

    /// What the device's report says of a holder of such chunks.
    pub(super) fn holder(&self, name: &'static str, usage: Usage) -> MemoryHolder {
        // Another device's memory explains none of this one's.
        let is_nested = self.kind() == MemoryKind::Device && self.location != self.gpu.location();
        MemoryHolder { kind: self.kind(), is_nested, ..MemoryHolder::new(name, usage) }
    }

    /// Creates all `count` chunks, or none. Hold no lock.
    pub(super) fn create(
        &self,
        entered: &Entered,
        count: usize,
    ) -> Result<Vec<Arc<PhysicalMemory>>, Refusal> {
        let _span = slow_path!("grow", holder = HOLDER, bytes = count.saturating_mul(self.size));
        if count.saturating_mul(self.size) > self.ceiling {
            return Err(Refusal::TooLarge);
        }
        let is_pinned = count > 0 && self.kind() == MemoryKind::Pinned;
        let claim = is_pinned.then(|| self.gpu.claim_host_memory(entered, count * self.size));
        let _claim = claim.transpose().map_err(Refusal::Driver)?;
        let create =
            || PhysicalMemory::create(self.gpu.context(entered), self.size, &self.properties);
        let create_all = || (0..count).map(|_| Ok(Arc::new(create()?))).collect();
        let is_ours = self.location == self.gpu.location();
        let created = if is_ours {
            self.gpu.with_reclaim(entered, count * self.size, create_all)
        } else {
            create_all()
        };
        created.map_err(Refusal::Driver)
    }

    /// It calls the user's hook, so hold no lock.
    pub(super) fn explain(&self, entered: &Entered, refusal: Refusal, shortage: Shortage) -> Error {
        match (refusal, self.location) {
            (Refusal::OverCap, _) => self.gpu.over_cap(entered, shortage),
            (Refusal::TooLarge, location) => self.gpu.too_large(entered, shortage, location),
            (Refusal::Driver(error), Location::Device(_)) => {
                self.gpu.explain(entered, error, shortage)
            }
            (Refusal::Driver(error), _) => self.gpu.explain_on_host(entered, error, shortage),
        }
    }
}

impl Supply {
    pub(super) fn pool(&self) -> Option<&Arc<Pages>> {
        match self {
            Self::Driver(_) => None,
            Self::Pool(pages) => Some(pages),
        }
    }
    pub(super) fn spec(&self) -> &ChunkSpec {
        match self {
            Self::Driver(spec) => spec,
            Self::Pool(pages) => &pages.spec,
        }
    }

    /// Takes all `count` chunks, or none, for a buffer that already has `held`.
    pub(super) fn take(&self, entered: &Entered, count: usize, held: usize) -> Result<Vec<Chunk>> {
        let spec = match self {
            Self::Driver(spec) => spec,
            Self::Pool(pages) => return pages.take(entered, count),
        };
        let shortage = Shortage {
            resource: HOLDER,
            bytes: count.saturating_mul(spec.size),
            addresses: 0,
            usage: Usage { live: held * spec.size, ..Usage::default() },
        };
        let created = spec
            .create(entered, count)
            .map_err(|refusal| spec.explain(entered, refusal, shortage))?;
        Ok(created
            .into_iter()
            .map(|memory| Chunk { memory, pool: None, leaves_pool: false, is_recycled: false })
            .collect())
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Some(pool) = &self.pool {
            pool.give_back((!self.leaves_pool).then(|| self.memory.clone()));
        }
    }
}
