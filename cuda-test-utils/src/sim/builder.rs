//! Choosing a machine's devices, limits and driver.

use std::fmt;
use std::time::Duration;

use super::Machine;
use super::model::memory::Grants;

/// The CUDA version that a simulated driver reports. Newer functions are absent from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DriverVersion(u32);

impl DriverVersion {
    /// CUDA 12.0: pools have no cap and live on devices only.
    pub const V12_0: Self = Self::new(12, 0);
    /// CUDA 12.2: adds pool caps and memory on host NUMA nodes.
    pub const V12_2: Self = Self::new(12, 2);
    /// CUDA 12.9: has kernel parameter queries and the first form of batched copies.
    pub const V12_9: Self = Self::new(12, 9);
    /// CUDA 13.0, the default: adds host and managed pools.
    pub const V13_0: Self = Self::new(13, 0);

    /// Any other version.
    pub const fn new(major: u16, minor: u16) -> Self {
        Self(major as u32 * 1000 + minor as u32 * 10)
    }

    /// The version as `cuDriverGetVersion` gives it.
    pub const fn as_raw(self) -> u32 {
        self.0
    }
}

impl fmt::Display for DriverVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

/// Something that a simulated device has unless [`MachineBuilder::without`] takes it away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Capability {
    /// Virtual memory management.
    Vmm,
    /// Virtual memory backed by the host or by one of its NUMA nodes.
    HostVmm,
    /// Stream-ordered pools of any kind.
    Pools,
    /// Pools on the host or on one of its NUMA nodes.
    HostPools,
    /// Managed memory, pooled or not.
    Managed,
    /// Access to one device's memory from another.
    PeerAccess,
    /// Exporting pools, virtual memory and events to other processes.
    Sharing,
    /// Virtual memory that is fit for GPUDirect RDMA.
    GpuDirectRdma,
    /// Registering host memory that the program owns.
    HostRegister,
    /// Cooperative launches.
    CooperativeLaunch,
    /// Thread block clusters.
    Clusters,
    /// Using managed memory on the host while kernels run, and so prefetch and advice. Windows,
    /// WSL and Jetson lack it.
    ConcurrentManagedAccess,
}

/// The options of a [`Machine`]. By default it has one device like an 80 GiB H100, on CUDA 13.0.
///
/// ```
/// use cuda_test_utils::sim::{Capability, DriverVersion, Machine};
///
/// let machine = Machine::builder()
///     .devices(2)
///     .driver_version(DriverVersion::V12_0)
///     .without(Capability::PeerAccess)
///     .build();
/// assert!(!machine.api().has(&cuda_sys::symbols::cuFuncGetParamInfo));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct MachineBuilder {
    /// The physical device behind each ordinal.
    pub(crate) order: Vec<u8>,
    pub(crate) memory: u64,
    pub(crate) host_memory: u64,
    pub(crate) host_limit: Option<u64>,
    /// The page cache, if the device is integrated.
    pub(crate) integrated: Option<u64>,
    pub(crate) address_space: u64,
    pub(crate) version: DriverVersion,
    pub(crate) patience: Duration,
    lacks: Vec<Capability>,
}

impl Default for MachineBuilder {
    fn default() -> Self {
        Self {
            order: vec![0],
            memory: 80 << 30,
            host_memory: 128 << 30,
            host_limit: None,
            integrated: None,
            address_space: 127 << 40,
            version: DriverVersion::V13_0,
            patience: Duration::from_secs(60),
            lacks: Vec::new(),
        }
    }
}

impl MachineBuilder {
    /// The number of devices. With none, `cuInit` fails as it does on a host without a GPU.
    ///
    /// # Panics
    ///
    /// If `count` is above 31.
    pub fn devices(self, count: usize) -> Self {
        self.visible_devices((0..=u8::MAX).take(count))
    }

    /// The physical device behind each ordinal, like `CUDA_VISIBLE_DEVICES`. A physical device has
    /// the same UUID and PCI address on every machine.
    ///
    /// # Panics
    ///
    /// If there are more than 31.
    pub fn visible_devices(mut self, physical: impl IntoIterator<Item = u8>) -> Self {
        self.order = physical.into_iter().collect();
        let most = Grants::MAX_DEVICES;
        assert!(self.order.len() <= most, "a simulated machine has at most {most} devices");
        self
    }

    /// The memory of each device. It costs the host nothing until it is written.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.memory = bytes as u64;
        self
    }

    /// How much host memory may be pinned, and how much may be managed. The default is 128 GiB.
    pub fn host_memory(mut self, bytes: usize) -> Self {
        self.host_memory = bytes as u64;
        self
    }

    /// How much of the host's memory the process may take, as in a container. Pinned memory counts.
    /// The driver pins past it, where Linux would kill the process. By default there is no limit.
    pub fn host_limit(mut self, bytes: usize) -> Self {
        self.host_limit = Some(bytes as u64);
        self
    }

    /// Makes the device share the host's memory, as on Jetson and GB10, with `page_cache` bytes of it
    /// holding files. The driver counts those as used, and yields them to an allocation. An
    /// asynchronous copy reads pageable memory when it runs, not when it is queued.
    pub fn integrated(mut self, page_cache: usize) -> Self {
        self.integrated = Some(page_cache as u64);
        self
    }

    /// How much address space the driver may reserve. The default is 127 TiB.
    pub fn address_space_budget(mut self, bytes: usize) -> Self {
        self.address_space = bytes as u64;
        self
    }

    /// The driver's version. Functions that are newer are absent, and newer options refused.
    pub fn driver_version(mut self, version: DriverVersion) -> Self {
        self.version = version;
        self
    }

    /// Takes a capability away from every device.
    pub fn without(mut self, capability: Capability) -> Self {
        self.lacks.push(capability);
        self
    }

    /// How long a call waits for a held stream before it reports a deadlock and loses the
    /// context. The default is a minute.
    pub fn deadlock_after(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Makes the machine.
    pub fn build(self) -> Machine {
        Machine::from_builder(self)
    }

    pub(crate) fn has(&self, capability: Capability) -> bool {
        !self.lacks.contains(&capability)
    }
}
