//! Holding a grid against what the device and the kernel allow.

use std::sync::atomic::{AtomicBool, Ordering};

use cuda_driver::{
    DeviceAttribute, Dim3, Function, FunctionAttribute as KernelAttribute, LaunchConfig,
    LaunchFlags,
};

use super::grid::GridExtent;
use super::image::Declared;
use super::{Grid, Kernel};
use crate::base::{Error, ErrorKind, Result};
use crate::runtime::{Device, Stream};

const ONE: Dim3 = Dim3 { x: 1, y: 1, z: 1 };
const USUAL_BLOCK: u32 = 256;
const PORTABLE_CLUSTER: u64 = 8;

#[derive(Debug)]
pub(super) struct Limits {
    grid: Dim3,
    /// The smallest and the largest block. They are equal if the kernel requires one.
    least_block: Dim3,
    block: Dim3,
    /// The block of `Grid::for_len`.
    usual_block: Dim3,
    threads: u32,
    pub(super) declared: Declared,
    /// Dynamic shared memory, without opting in and with it.
    usual_shared: usize,
    pub(super) most_shared: usize,
    shared_raised: AtomicBool,
    pub(super) required_cluster: Option<Dim3>,
    /// Whether every launch has a cluster to check.
    is_clustered: bool,
    pub(super) multiprocessors: u32,
    has_clusters: bool,
    has_cooperative: bool,
    has_programmatic: bool,
}

impl Limits {
    pub(super) fn read(device: &Device, function: &Function, declared: Declared) -> Result<Self> {
        use {DeviceAttribute as D, KernelAttribute as K};
        let of_device = |attribute| device.attribute(attribute).map(i32::unsigned_abs);
        let of_kernel = |attribute| function.attribute(attribute).map(i32::unsigned_abs);
        let extents =
            |x, y, z| Ok::<Dim3, Error>((of_device(x)?, of_device(y)?, of_device(z)?).into());
        let static_shared = of_kernel(K::StaticSharedBytes)?;
        let dynamic =
            |total| of_device(total).map(|all| all.saturating_sub(static_shared) as usize);
        let has_clusters = device.supports(D::ClusterLaunch)?;
        let required_cluster =
            match has_clusters.then(|| of_kernel(K::RequiredClusterWidth)).transpose()? {
                None | Some(0) => None,
                Some(x) => {
                    let y = of_kernel(K::RequiredClusterHeight)?;
                    let z = of_kernel(K::RequiredClusterDepth)?;
                    Some((x, y.max(1), z.max(1)).into())
                }
            };
        let usual_shared = dynamic(D::MaxSharedMemoryPerBlock)?;
        let threads = of_kernel(K::MaxThreadsPerBlock)?.max(1);
        let largest_block = extents(D::MaxBlockDimX, D::MaxBlockDimY, D::MaxBlockDimZ)?;
        Ok(Self {
            grid: extents(D::MaxGridDimX, D::MaxGridDimY, D::MaxGridDimZ)?,
            least_block: declared.block.unwrap_or(ONE),
            block: declared.block.unwrap_or(largest_block),
            usual_block: declared.block.unwrap_or(threads.min(USUAL_BLOCK).into()),
            threads,
            declared,
            usual_shared,
            most_shared: dynamic(D::MaxSharedMemoryPerBlockOptin)?.max(usual_shared),
            shared_raised: AtomicBool::new(false),
            required_cluster,
            is_clustered: required_cluster.is_some() || declared.needs_cluster,
            multiprocessors: of_device(D::MultiprocessorCount)?,
            has_clusters,
            has_cooperative: device.supports(D::CooperativeLaunch)?,
            has_programmatic: of_device(D::ComputeCapabilityMajor)? >= 9,
        })
    }
}

#[inline]
pub(super) fn volume(extent: Dim3) -> u64 {
    (u64::from(extent.x) * u64::from(extent.y)).saturating_mul(extent.z.into())
}

#[inline]
fn fits(extent: Dim3, least: Dim3, most: Dim3) -> bool {
    let within = |extent: u32, least: u32, most: u32| (least <= extent) & (extent <= most);
    within(extent.x, least.x, most.x)
        & within(extent.y, least.y, most.y)
        & within(extent.z, least.z, most.z)
}

impl Kernel {
    /// The blocks and threads that `grid` stands for, or `None` if it has nothing to run.
    #[inline(always)]
    pub(super) fn extents(&self, grid: &Grid) -> Result<Option<(Dim3, Dim3)>> {
        Ok(match grid.extent {
            GridExtent::AtLeast { threads: 0 } => None,
            GridExtent::AtLeast { threads } => {
                Some((self.cover(threads, grid)?.into(), self.limits().usual_block))
            }
            GridExtent::Exactly { blocks, threads } => Some((blocks, threads)),
        })
    }

    /// Holds a launch against every limit. The caller builds it, since copying one out of a
    /// `Result` stalls the processor for longer than all these checks take.
    #[inline(always)]
    pub(super) fn check(
        &self,
        config: &LaunchConfig,
        shared_memory: usize,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let limits = self.limits();
        if !fits(config.grid, ONE, limits.grid) {
            return Err(self.misfit("grid", config.grid, limits.grid));
        }
        self.check_block(config.block)?;
        self.allow_shared_memory(shared_memory)?;
        if config.cluster.is_some() || limits.is_clustered {
            self.check_cluster(config, stream)?;
        }
        if config.flags.is_empty() { Ok(()) } else { self.check_flags(config, stream) }
    }

    #[inline(always)]
    fn cover(&self, len: usize, grid: &Grid) -> Result<u32> {
        let limits = self.limits();
        let threads = limits.usual_block.x;
        let mut blocks = (len as u64).div_ceil(threads.into());
        if let Some(cluster) = grid.cluster.or(limits.required_cluster) {
            blocks = blocks.checked_next_multiple_of(cluster.x.into()).unwrap_or(blocks);
        }
        let most = limits.grid.x;
        if blocks > most.into() {
            return Err(self.refusal(format_args!(
                "{len} threads need {blocks} blocks of {threads}, and the device's limit is {most}"
            )));
        }
        Ok(blocks as u32)
    }

    /// The block that a bare count of threads stands for.
    pub(super) fn block_of(&self, threads: u32) -> Dim3 {
        let required = self.required_block().filter(|&block| volume(block) == u64::from(threads));
        required.unwrap_or(threads.into())
    }

    #[inline]
    pub(super) fn check_block(&self, block: Dim3) -> Result<()> {
        let limits = self.limits();
        if volume(block) <= limits.threads.into() && fits(block, limits.least_block, limits.block) {
            Ok(())
        } else {
            Err(self.block_refusal(block))
        }
    }

    #[cold]
    fn block_refusal(&self, block: Dim3) -> Error {
        let limits = self.limits();
        let threads = volume(block);
        match self.required_block() {
            Some(required) if required != block => self.refusal(format_args!(
                "it was compiled for a block of {required}, which is {} threads, not {block}",
                volume(required)
            )),
            _ if threads > limits.threads.into() => self.refusal(format_args!(
                "a block of {threads} threads is over the kernel's limit of {} threads per block",
                limits.threads
            )),
            _ => self.misfit("block", block, limits.block),
        }
    }

    #[inline]
    pub(super) fn allow_shared_memory(&self, bytes: usize) -> Result<()> {
        if bytes <= self.limits().usual_shared { Ok(()) } else { self.raise_shared_memory(bytes) }
    }

    /// Raises the limit all the way, so that threads and other handles cannot lower it again.
    fn raise_shared_memory(&self, bytes: usize) -> Result<()> {
        let Limits { most_shared, shared_raised, .. } = self.limits();
        if bytes > *most_shared {
            return Err(self.refusal(format_args!(
                "{bytes} bytes of dynamic shared memory are over its limit of {most_shared} bytes \
                 per block on this device"
            )));
        }
        if !shared_raised.load(Ordering::Acquire) {
            let attribute = KernelAttribute::MaxDynamicSharedBytes;
            self.function().set_attribute(attribute, *most_shared as i32)?;
            shared_raised.store(true, Ordering::Release);
        }
        Ok(())
    }

    fn check_cluster(&self, config: &LaunchConfig, stream: Option<&Stream>) -> Result<()> {
        let limits = self.limits();
        let grid = config.grid;
        self.require(limits.has_clusters, "clusters, which need compute capability 9.0")?;
        let Some(cluster) = config.cluster.or(limits.required_cluster) else {
            return Err(self.refusal(format_args!(
                "it was compiled to run in clusters; give their size with `Grid::cluster`"
            )));
        };
        if let Some(required) = limits.required_cluster.filter(|&required| required != cluster) {
            return Err(self.refusal(format_args!(
                "it was compiled for a cluster of {required}, not {cluster}"
            )));
        }
        let axes = [(grid.x, cluster.x), (grid.y, cluster.y), (grid.z, cluster.z)];
        if axes.iter().any(|&(blocks, per_cluster)| blocks.checked_rem(per_cluster) != Some(0)) {
            return Err(self
                .refusal(format_args!("a cluster of {cluster} does not divide a grid of {grid}")));
        }
        let blocks = volume(cluster);
        if let Some(most) = limits.declared.largest_cluster.filter(|&most| blocks > most.into()) {
            return Err(self.refusal(format_args!(
                "it was compiled for at most {most} blocks per cluster, not {blocks}"
            )));
        }
        if blocks > PORTABLE_CLUSTER {
            self.function().set_attribute(KernelAttribute::NonPortableClusterSize, 1)?;
        }
        let most = match stream.map(Stream::outside).filter(|it| it.queue().green().is_some()) {
            Some(partitioned) => {
                self.function().largest_cluster_on(partitioned.queue().raw(), config)?
            }
            None if blocks <= PORTABLE_CLUSTER => return Ok(()),
            None => self.function().largest_cluster(config)?,
        };
        if blocks > most.into() {
            return Err(self.refusal(format_args!(
                "a cluster of {blocks} blocks is over the limit of {most} blocks per cluster"
            )));
        }
        Ok(())
    }

    fn check_flags(&self, config: &LaunchConfig, stream: Option<&Stream>) -> Result<()> {
        let limits = self.limits();
        if config.flags.contains(LaunchFlags::PROGRAMMATIC_DEPENDENT) {
            let feature = "programmatic dependent launch, which needs compute capability 9.0";
            self.require(limits.has_programmatic, feature)?;
        }
        if !config.flags.contains(LaunchFlags::COOPERATIVE) {
            return Ok(());
        }
        self.require(limits.has_cooperative, "cooperative launch")?;
        let blocks = volume(config.grid);
        let threads = volume(config.block) as u32;
        let each =
            self.function().blocks_per_multiprocessor(threads, config.shared_memory as usize)?;
        let partition = stream.and_then(|stream| stream.queue().green());
        let multiprocessors = partition.map_or(limits.multiprocessors, |it| it.sm_count());
        let most = u64::from(each) * u64::from(multiprocessors);
        if blocks > most {
            return Err(self.refusal(format_args!(
                "a cooperative grid of {blocks} blocks is over the limit of {most} resident blocks"
            )));
        }
        Ok(())
    }

    fn require(&self, supported: bool, feature: &str) -> Result<()> {
        if supported {
            return Ok(());
        }
        let message = format!("kernel `{}`: the device lacks {feature}", self.name());
        Err(Error::of(ErrorKind::NotSupported, message))
    }

    #[cold]
    fn misfit(&self, what: &str, extent: Dim3, limit: Dim3) -> Error {
        self.refusal(format_args!(
            "a {what} of {extent} is outside the device's limits, (1, 1, 1) to {limit}"
        ))
    }
}
