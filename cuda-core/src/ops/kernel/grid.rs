use cuda_driver::{ClusterScheduling, Dim3, LaunchConfig, LaunchFlags, StreamPriority};

/// The shape of a launch. It is checked against the kernel and the device when it is used.
///
/// ```
/// use cuda_core::{Grid, KIB};
///
/// let one_thread_each = Grid::for_len(1_000_000);
/// let tiles = Grid::new((64, 64), (16, 16)).shared_memory(100 * KIB).cluster((2, 1));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Grid {
    pub(super) extent: GridExtent,
    pub(super) shared_memory: usize,
    pub(super) cluster: Option<Dim3>,
    flags: LaunchFlags,
    priority: Option<StreamPriority>,
    cluster_scheduling: Option<ClusterScheduling>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum GridExtent {
    AtLeast { threads: usize },
    Exactly { blocks: Dim3, threads: Dim3 },
}

impl Grid {
    #[inline]
    fn of(extent: GridExtent) -> Self {
        let (cluster, flags, priority, cluster_scheduling) = Default::default();
        Self { extent, shared_memory: 0, cluster, flags, priority, cluster_scheduling }
    }

    /// A size of shared memory that this cuts short is refused by the kernel's check.
    #[inline(always)]
    pub(super) fn config(&self, blocks: Dim3, threads: Dim3) -> LaunchConfig {
        let mut config = LaunchConfig::new(blocks, threads);
        config.shared_memory = self.shared_memory as u32;
        config.cluster = self.cluster;
        config.flags = self.flags;
        config.priority = self.priority;
        config.cluster_scheduling = self.cluster_scheduling;
        config
    }

    /// Whether the two differ only in their extents and shared memory.
    pub(crate) fn is_scheduled_like(&self, other: &Self) -> bool {
        *self == Self { extent: self.extent, shared_memory: self.shared_memory, ..*other }
    }

    /// `blocks` of `threads` each. Both are a number, a pair or a triple.
    #[inline]
    pub fn new(blocks: impl Into<Dim3>, threads: impl Into<Dim3>) -> Self {
        Self::of(GridExtent::Exactly { blocks: blocks.into(), threads: threads.into() })
    }

    /// At least `len` threads along `x`, in blocks of 256, or fewer if the kernel allows no more,
    /// or in the block that it requires. The kernel must ignore the spare ones.
    /// With a `len` of 0, nothing runs.
    #[inline]
    pub fn for_len(len: usize) -> Self {
        Self::of(GridExtent::AtLeast { threads: len })
    }

    /// Gives each block `bytes` of dynamic shared memory. Past 48 KiB, the kernel is opted in.
    #[inline]
    pub fn shared_memory(self, bytes: usize) -> Self {
        Self { shared_memory: bytes, ..self }
    }

    /// Groups the blocks into clusters, which must divide the grid. Needs compute capability 9.0.
    /// Past the portable 8 blocks, the kernel is opted in.
    #[inline]
    pub fn cluster(self, blocks: impl Into<Dim3>) -> Self {
        Self { cluster: Some(blocks.into()), ..self }
    }

    /// Says how the blocks of each cluster are placed.
    #[inline]
    pub fn cluster_scheduling(self, scheduling: ClusterScheduling) -> Self {
        Self { cluster_scheduling: Some(scheduling), ..self }
    }

    /// Schedules the kernel at `priority`, in place of its stream's. A graph runs at the priority of
    /// the stream that replays it.
    #[inline]
    pub fn priority(self, priority: StreamPriority) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Keeps every block resident at once, so that the whole grid can synchronise.
    #[inline]
    pub fn cooperative(self) -> Self {
        Self { flags: self.flags | LaunchFlags::COOPERATIVE, ..self }
    }

    /// Lets the kernel start before the one ahead of it in the stream has finished. Needs compute
    /// capability 9.0.
    ///
    /// The kernel must call `cudaGridDependencySynchronize` before it touches what earlier work
    /// uses. A new buffer counts: it may be memory that the earlier kernel still has.
    #[inline]
    pub fn programmatic_dependent(self) -> Self {
        Self { flags: self.flags | LaunchFlags::PROGRAMMATIC_DEPENDENT, ..self }
    }
}
