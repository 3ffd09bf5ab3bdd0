//! Kernel launches, and the checks on their geometry.

use super::attributes::{MAX_BLOCK, MAX_GRID, MAX_THREADS_PER_BLOCK, MULTIPROCESSORS};
use super::function::Function;
use super::prelude::*;
use crate::sim::launch::{Geometry, KernelCall};

const PORTABLE_CLUSTER: u64 = 8;
const LARGEST_CLUSTER: u64 = 16;

struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared_memory: u32,
    cluster: Option<[u32; 3]>,
    is_cooperative: bool,
    stream: usize,
}

fn volume(extents: [u32; 3]) -> u64 {
    extents.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}

impl Config {
    fn new(grid: [u32; 3], block: [u32; 3], shared_memory: u32, stream: usize) -> Self {
        Self { grid, block, shared_memory, cluster: None, is_cooperative: false, stream }
    }

    fn read(c: &mut Call<'_>, pointer: Ptr<CUlaunchConfig>) -> Res<Self> {
        use CUlaunchAttributeID as Id;
        let raw = pointer.get()?;
        let grid = [raw.gridDimX, raw.gridDimY, raw.gridDimZ];
        let block = [raw.blockDimX, raw.blockDimY, raw.blockDimZ];
        let mut config = Self::new(grid, block, raw.sharedMemBytes, raw.hStream as usize);
        for attribute in pointer.follow(raw.attrs).to_vec(raw.numAttrs as usize)? {
            match attribute.id {
                Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE => {
                    // SAFETY: the id says which field is set.
                    config.is_cooperative = unsafe { attribute.value.cooperative } != 0;
                }
                Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
                    // SAFETY: the id says which field is set.
                    let cluster = unsafe { attribute.value.clusterDim };
                    config.cluster = Some([cluster.x, cluster.y, cluster.z]);
                }
                // These only allow or tune overlap, and running in order is always right.
                Id::CU_LAUNCH_ATTRIBUTE_IGNORE
                | Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
                | Id::CU_LAUNCH_ATTRIBUTE_PRIORITY
                | Id::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
                | Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
                | Id::CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {}
                _ => return Err(c.unmodelled("this launch attribute")),
            }
        }
        Ok(config)
    }

    fn check(&self, function: &Function, multiprocessors: u32) -> Res<Geometry> {
        let Self { grid, block, shared_memory, .. } = *self;
        let fits =
            |extents: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&extents[i]));
        let threads = volume(block);
        require(fits(grid, MAX_GRID) && fits(block, MAX_BLOCK), INVALID_VALUE)?;
        require(threads <= MAX_THREADS_PER_BLOCK.into(), INVALID_VALUE)?;
        require(threads <= function.max_threads().into(), INVALID_VALUE)?;
        require(function.entry.block.is_none_or(|required| required == block), INVALID_VALUE)?;
        require(shared_memory <= function.max_dynamic_shared, INVALID_VALUE)?;
        let cluster = self.cluster.or(function.entry.cluster);
        require(cluster.is_some() || !function.entry.needs_cluster, INVALID_CLUSTER_SIZE)?;
        let cluster = cluster.unwrap_or([1; 3]);
        let is_cluster_valid = volume(cluster)
            <= largest_cluster(function).min(multiprocessors.into())
            && function.entry.cluster.is_none_or(|required| required == cluster)
            && (0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis]));
        require(is_cluster_valid, INVALID_CLUSTER_SIZE)?;
        let resident = function.resident_blocks(threads as u32, shared_memory as usize);
        require(resident > 0, LAUNCH_OUT_OF_RESOURCES)?;
        let is_resident = volume(grid) <= u64::from(resident * multiprocessors);
        require(is_resident || !self.is_cooperative, COOPERATIVE_LAUNCH_TOO_LARGE)?;
        Ok(Geometry { grid, block, cluster, shared_memory })
    }
}

fn largest_cluster(function: &Function) -> u64 {
    let most = if function.allows_large_clusters { LARGEST_CLUSTER } else { PORTABLE_CLUSTER };
    function.entry.largest_cluster.map_or(most, |own| most.min(own.into()))
}

/// Copies the arguments from a list of pointers, or from the packed buffer that `extra` names.
fn arguments(
    layout: &[(usize, usize)],
    pointers: Ptr<*mut c_void>,
    mut extra: Ptr<*mut c_void>,
) -> Res<Vec<Vec<u8>>> {
    if extra.is_null() {
        let read = |(index, &(_, size))| pointers.at(index).pointee()?.cast().to_vec(size);
        return layout.iter().enumerate().map(read).collect();
    }
    require(pointers.is_null(), INVALID_VALUE)?;
    let (mut buffer, mut len) = (Ptr::null(), 0);
    while !extra.get()?.is_null() {
        match (extra.get()?, extra.at(1).pointee()?) {
            (key, value) if key == CU_LAUNCH_PARAM_BUFFER_POINTER => buffer = value.cast::<u8>(),
            (key, value) if key == CU_LAUNCH_PARAM_BUFFER_SIZE => len = value.cast().get()?,
            _ => return Err(INVALID_VALUE),
        }
        extra = extra.at(2);
    }
    require(layout.iter().all(|(offset, size)| offset + size <= len), INVALID_VALUE)?;
    layout.iter().map(|&(offset, size)| buffer.at(offset).to_vec(size)).collect()
}

fn launch(
    c: &mut Call<'_>,
    handle: usize,
    config: &Config,
    pointers: Ptr<*mut c_void>,
    extra: Ptr<*mut c_void>,
) -> Res {
    let lane = c.lane(config.stream)?;
    c.function(handle)?;
    require(!config.is_cooperative || c.config.has(Capability::CooperativeLaunch), NOT_SUPPORTED)?;
    require(config.cluster.is_none() || c.config.has(Capability::Clusters), NOT_SUPPORTED)?;
    require(c.functions[&handle].context == c.schedule.lanes[lane].context, INVALID_HANDLE)?;
    let green = c.schedule.lanes[lane].green;
    // A refused launch ruins the capture that it was meant for.
    let geometry =
        c.geometry(handle, config, green).inspect_err(|_| _ = c.captures.refuse_on(lane))?;
    let (name, work) = c.kernel_work(handle, geometry, green, pointers, extra)?;
    if !c.captures.is_capturing(lane) {
        c.grow_stacks(lane, &work)?;
    }
    c.submit(lane, name, work)
}

impl Call<'_> {
    fn geometry(
        &mut self,
        function: usize,
        config: &Config,
        green: Option<usize>,
    ) -> Res<Geometry> {
        let fits = config.block.iter().zip(MAX_BLOCK).all(|(&side, most)| side <= most);
        self.insist(
            fits,
            INVALID_VALUE,
            format_args!("the block {:?} is too large", config.block),
        )?;
        let multiprocessors = self.multiprocessors(green)?;
        config.check(self.function(function)?, multiprocessors)
    }

    fn kernel_work(
        &mut self,
        handle: usize,
        geometry: Geometry,
        green: Option<usize>,
        pointers: Ptr<*mut c_void>,
        extra: Ptr<*mut c_void>,
    ) -> Res<(&'static str, Work)> {
        let function = &self.functions[&handle];
        let params = arguments(&function.entry.params, pointers, extra)?;
        let Some((name, body)) = self.registered_kernel(&function.entry.name) else {
            let what =
                format!("the kernel {}; see Machine::stand_in_for_kernel", function.entry.name);
            return Err(self.unmodelled(&what));
        };
        let (module, device) = (function.module, self.device_of(function.context)?);
        let stack = function.entry.stack as usize;
        let call =
            KernelCall { stack, body, function: handle, module, device, green, geometry, params };
        Ok((name, Work::Kernel(Arc::new(call))))
    }

    /// What a kernel node does once it has new parameters.
    pub(super) fn changed_kernel(
        &mut self,
        old: &KernelCall,
        pointer: Ptr<CUDA_KERNEL_NODE_PARAMS>,
    ) -> Res<(&'static str, Work)> {
        let (raw, green) = (pointer.get()?, self.current_green());
        self.insist(
            green == old.green,
            INVALID_VALUE,
            format_args!("a kernel cannot change its context"),
        )?;
        let (function, grid) = (raw.func as usize, [raw.gridDimX, raw.gridDimY, raw.gridDimZ]);
        let block = [raw.blockDimX, raw.blockDimY, raw.blockDimZ];
        let cluster = Some(old.geometry.cluster).filter(|&cluster| volume(cluster) > 1);
        let config = Config { cluster, ..Config::new(grid, block, raw.sharedMemBytes, 0) };
        let geometry = self.geometry(function, &config, old.green)?;
        let (pointers, extra) = (pointer.follow(raw.kernelParams), pointer.follow(raw.extra));
        self.kernel_work(function, geometry, old.green, pointers, extra)
    }
}

#[expect(clippy::too_many_arguments, reason = "the driver's signature")]
pub(super) fn plain(
    c: &mut Call<'_>,
    function: usize,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    x: u32,
    y: u32,
    z: u32,
    shared_memory: u32,
    stream: usize,
    pointers: Ptr<*mut c_void>,
    extra: Ptr<*mut c_void>,
) -> Res {
    let config = Config::new([grid_x, grid_y, grid_z], [x, y, z], shared_memory, stream);
    launch(c, function, &config, pointers, extra)
}

#[expect(clippy::too_many_arguments, reason = "the driver's signature")]
pub(super) fn cooperative(
    c: &mut Call<'_>,
    function: usize,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    x: u32,
    y: u32,
    z: u32,
    shared_memory: u32,
    stream: usize,
    pointers: Ptr<*mut c_void>,
) -> Res {
    let config = Config::new([grid_x, grid_y, grid_z], [x, y, z], shared_memory, stream);
    launch(c, function, &Config { is_cooperative: true, ..config }, pointers, Ptr::null())
}

pub(super) fn extended(
    c: &mut Call<'_>,
    config: Ptr<CUlaunchConfig>,
    function: usize,
    pointers: Ptr<*mut c_void>,
    extra: Ptr<*mut c_void>,
) -> Res {
    let config = Config::read(c, config)?;
    launch(c, function, &config, pointers, extra)
}

pub(super) fn max_cluster_size(
    c: &mut Call<'_>,
    out: Ptr<i32>,
    function: usize,
    config: Ptr<CUlaunchConfig>,
) -> Res {
    c.needs(Capability::Clusters)?;
    let lane = c.lane(config.get()?.hStream as usize)?;
    let green = c.schedule.lanes[lane].green;
    let multiprocessors = c.multiprocessors(green)?;
    out.put(largest_cluster(c.function(function)?).min(multiprocessors.into()) as i32)
}

pub(super) fn active_clusters(
    c: &mut Call<'_>,
    out: Ptr<i32>,
    function: usize,
    config: Ptr<CUlaunchConfig>,
) -> Res {
    c.needs(Capability::Clusters)?;
    let config = Config::read(c, config)?;
    let function = c.function(function)?;
    let Geometry { block, cluster, shared_memory, .. } = config.check(function, MULTIPROCESSORS)?;
    let blocks = function.resident_blocks(volume(block) as u32, shared_memory as usize);
    out.put((blocks * MULTIPROCESSORS / volume(cluster) as u32) as i32)
}
