//! Device attributes, with the values of an H100.

use super::prelude::*;

pub(crate) const MULTIPROCESSORS: u32 = 132;
pub(super) const MAX_THREADS_PER_BLOCK: u32 = 1024;
pub(super) const MAX_THREADS_PER_MULTIPROCESSOR: u32 = 2048;
pub(super) const MAX_BLOCKS_PER_MULTIPROCESSOR: u32 = 32;
pub(super) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(super) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub(super) const SHARED_PER_BLOCK: u32 = 48 << 10;
pub(super) const SHARED_PER_BLOCK_OPT_IN: u32 = 227 << 10;
pub(super) const SHARED_PER_MULTIPROCESSOR: u32 = 228 << 10;
pub(super) const SHARED_RESERVED_PER_BLOCK: u32 = 1 << 10;
pub(super) const MAX_PITCH: u32 = i32::MAX as u32;

/// The highest attribute that drivers know, from each version on.
const NEWEST: [(DriverVersion, u32); 8] = [
    (DriverVersion::new(13, 1), 161),
    (DriverVersion::V13_0, 147),
    (DriverVersion::V12_9, 143),
    (DriverVersion::new(12, 8), 140),
    (DriverVersion::new(12, 5), 135),
    (DriverVersion::V12_2, 134),
    (DriverVersion::new(12, 1), 132),
    (DriverVersion::new(0, 0), 129),
];

pub(super) fn get(
    c: &mut Call<'_>,
    out: Ptr<i32>,
    attribute: CUdevice_attribute,
    device: i32,
) -> Res {
    use CUdevice_attribute as A;
    let device = c.device(device)?;
    let newest = NEWEST.iter().find(|(since, _)| c.is_at_least(*since)).map_or(0, |it| it.1);
    require((1..=newest).contains(&attribute.0), INVALID_VALUE)?;
    let has = |capability| u32::from(c.config.has(capability));
    let value: u32 = match attribute {
        A::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK => MAX_THREADS_PER_BLOCK,
        A::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X | A::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y => {
            MAX_BLOCK[0]
        }
        A::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z => MAX_BLOCK[2],
        A::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X => MAX_GRID[0],
        A::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y | A::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z => {
            MAX_GRID[1]
        }
        A::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK => SHARED_PER_BLOCK,
        A::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => SHARED_PER_BLOCK_OPT_IN,
        A::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => SHARED_PER_MULTIPROCESSOR,
        A::CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK => SHARED_RESERVED_PER_BLOCK,
        A::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => MULTIPROCESSORS,
        A::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR => MAX_THREADS_PER_MULTIPROCESSOR,
        A::CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR => MAX_BLOCKS_PER_MULTIPROCESSOR,
        A::CU_DEVICE_ATTRIBUTE_MAX_PITCH => MAX_PITCH,
        A::CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY
        | A::CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK
        | A::CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR => 1 << 16,
        A::CU_DEVICE_ATTRIBUTE_WARP_SIZE | A::CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT => 32,
        A::CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT | A::CU_DEVICE_ATTRIBUTE_SURFACE_ALIGNMENT => 512,
        A::CU_DEVICE_ATTRIBUTE_CLOCK_RATE => 1_980_000,
        A::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE => 2_619_000,
        A::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH => 5120,
        A::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => 50 << 20,
        A::CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE => 32_768_000,
        A::CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE => (128 << 20) - 4096,
        A::CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT => 3,
        A::CU_DEVICE_ATTRIBUTE_MEM_SYNC_DOMAIN_COUNT => 4,
        A::CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO => 2,
        A::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => 9,
        A::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID => c.pci_bus(device),
        A::CU_DEVICE_ATTRIBUTE_GPU_PCI_DEVICE_ID => 0x2330_10de,
        A::CU_DEVICE_ATTRIBUTE_NUMA_ID => u32::MAX,
        A::CU_DEVICE_ATTRIBUTE_GPU_OVERLAP
        | A::CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY
        | A::CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS
        | A::CU_DEVICE_ATTRIBUTE_ECC_ENABLED
        | A::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING
        | A::CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED
        | A::CU_DEVICE_ATTRIBUTE_GLOBAL_L1_CACHE_SUPPORTED
        | A::CU_DEVICE_ATTRIBUTE_LOCAL_L1_CACHE_SUPPORTED
        | A::CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED
        | A::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        | A::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS
        | A::CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR
        | A::CU_DEVICE_ATTRIBUTE_UNIFIED_FUNCTION_POINTERS => 1,
        A::CU_DEVICE_ATTRIBUTE_INTEGRATED
        | A::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS
        | A::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES => {
            c.config.integrated.is_some().into()
        }
        A::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY => has(Capability::Managed),
        A::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS => {
            has(Capability::Managed) & has(Capability::ConcurrentManagedAccess)
        }
        A::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH => has(Capability::CooperativeLaunch),
        A::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH => has(Capability::Clusters),
        A::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
        | A::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED => has(Capability::HostRegister),
        A::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED => has(Capability::Vmm),
        A::CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        | A::CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED => {
            has(Capability::Vmm) & has(Capability::HostVmm)
        }
        A::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED => has(Capability::Pools),
        A::CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED
        | A::CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED => {
            has(Capability::Pools) & has(Capability::HostPools)
        }
        A::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
        | A::CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED => has(Capability::Sharing),
        A::CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES => {
            has(Capability::Pools) & has(Capability::Sharing)
        }
        A::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED
        | A::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED => {
            has(Capability::GpuDirectRdma)
        }
        // The rest are zero on an H100, or describe what is not simulated, such as textures.
        _ => 0,
    };
    out.put(value as i32)
}
