//! The driver's pools, as the program has come to know them.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use cuda_core::driver::sys::CUmemoryPool;
use rustc_hash::FxHashMap;

use crate::gpu::Gpu;

/// A pool that an arena stands in for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PoolKey {
    Default,
    Created { handle: usize, cap: Option<usize> },
}

impl PoolKey {
    pub(super) fn cap(self) -> Option<usize> {
        if let Self::Created { cap, .. } = self { cap } else { None }
    }
}

/// A pool of memory that a device holds, or that may move there.
#[derive(Clone, Copy)]
pub(crate) struct Pool {
    /// `None` for managed memory, which counts on the device of the stream.
    pub(crate) gpu: Option<&'static Gpu>,
    /// `None` if only the driver can serve it, as when it can be exported.
    pub(crate) key: Option<PoolKey>,
}

#[derive(Default)]
pub(crate) struct Pools(RwLock<Known>);

#[derive(Default)]
struct Known {
    pools: FxHashMap<usize, Pool>,
    /// By ordinal, where the program has set one.
    current: FxHashMap<usize, usize>,
}

impl Pools {
    fn read(&self) -> RwLockReadGuard<'_, Known> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Known> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` for the host's pools, and for imported ones.
    pub(crate) fn get(&self, handle: CUmemoryPool) -> Option<Pool> {
        self.read().pools.get(&handle.addr()).copied()
    }

    /// A pool that is known already stays as it is.
    pub(crate) fn add(&self, handle: CUmemoryPool, pool: Pool) {
        self.write().pools.entry(handle.addr()).or_insert(pool);
    }

    pub(crate) fn remove(&self, handle: CUmemoryPool) -> Option<Pool> {
        let mut known = self.write();
        known.current.retain(|_, current| *current != handle.addr());
        known.pools.remove(&handle.addr())
    }

    /// `None` stands for the default pool, whose lookup would reserve twice the device's size.
    pub(crate) fn current(&self, gpu: &Gpu) -> Option<CUmemoryPool> {
        self.read().current.get(&gpu.ordinal()).map(|&handle| handle as CUmemoryPool)
    }

    pub(crate) fn set_current(&self, gpu: &Gpu, handle: CUmemoryPool) {
        self.write().current.insert(gpu.ordinal(), handle as usize);
    }
}
