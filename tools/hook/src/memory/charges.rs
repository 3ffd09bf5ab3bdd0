//! Memory that is left to the driver. It counts against the cap, and stays awake.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use cuda_core::Result;
use cuda_core::driver::sys::{CUgraphMem_attribute, CUmemPool_attribute, CUmemoryPool};

use super::account::{Charge, Counted};
use crate::contexts::Home;
use crate::failure::real;
use crate::gpu::Gpu;
use crate::lock;

/// What holds the memory. Each has a handle or an ordinal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Charged {
    Array(usize),
    /// A context's stacks or heap, by the limit's number.
    Limit {
        context: usize,
        limit: u32,
    },
    Pool(usize),
    /// What the graphs of a device allocate.
    Graphs(usize),
}

/// Room under the cap, for memory that the driver has given.
pub(crate) struct Entry {
    charge: Charge,
    _direct: Counted,
    gpu: &'static Gpu,
    /// Unless it outlives every context.
    home: Option<Home>,
}

impl Entry {
    /// Runs `allocate` if the cap has room.
    pub(crate) fn paying_for(
        home: Home,
        bytes: usize,
        allocate: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let (gpu, charge) = (home.gpu, home.gpu.account.charge(bytes)?);
        allocate()?;
        let _direct = gpu.account.direct.count(bytes);
        Ok(Self { charge: charge.spent(), _direct, gpu, home: Some(home) })
    }
}

#[derive(Default)]
pub(crate) struct Charges {
    entries: Mutex<BTreeMap<Charged, Entry>>,
    graph_trims: AtomicU64,
}

impl Charges {
    /// Runs `allocate` if the cap has room. That says what it has made.
    pub(crate) fn add(
        &self,
        home: Home,
        bytes: usize,
        allocate: impl FnOnce() -> Result<Charged>,
    ) -> Result<()> {
        let mut made = None;
        let entry = Entry::paying_for(home, bytes, || allocate().map(|it| made = Some(it)))?;
        lock(&self.entries).extend(made.map(|made| (made, entry)));
        Ok(())
    }

    /// Runs `destroy`. The handle is forgotten first, since another thread may get it next.
    pub(crate) fn remove(
        &self,
        holder: Charged,
        destroy: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let entry = lock(&self.entries).remove(&holder);
        destroy().inspect_err(|_| lock(&self.entries).extend(entry.map(|entry| (holder, entry))))
    }

    pub(crate) fn bytes_of(&self, holder: Charged) -> usize {
        lock(&self.entries).get(&holder).map_or(0, |entry| entry.charge.bytes())
    }

    /// Fails, and changes nothing, if the cap has no room for an increase.
    pub(crate) fn set(
        &self,
        holder: Charged,
        (gpu, home): (&'static Gpu, Option<Home>),
        bytes: impl FnOnce() -> Result<usize>,
    ) -> Result<()> {
        let mut entries = lock(&self.entries);
        let bytes = bytes()?;
        if let Some(entry) = entries.get_mut(&holder) {
            entry.charge.resize(bytes)?;
            entry._direct = gpu.account.direct.count(0);
            entry._direct = gpu.account.direct.count(bytes);
        } else {
            let (charge, _direct) =
                (gpu.account.charge(bytes)?.spent(), gpu.account.direct.count(bytes));
            entries.insert(holder, Entry { charge, _direct, gpu, home });
        }
        Ok(())
    }

    /// Charges what the driver says that a pool, or graphs, hold now.
    pub(crate) fn measure(&self, holder: Charged, gpu: &'static Gpu) -> Result<()> {
        self.set(holder, (gpu, None), || match holder {
            Charged::Pool(pool) => {
                pool_counter(pool as _, CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
            }
            _ => {
                let (counter, mut bytes) =
                    (CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, 0u64);
                // SAFETY: the counter is 64 bits wide.
                unsafe {
                    real!(cuDeviceGetGraphMemAttribute(
                        gpu.device.as_raw(),
                        counter,
                        (&raw mut bytes).cast()
                    ))?
                };
                Ok(bytes as usize)
            }
        })
    }

    /// The device's pools and graphs, which grow and shrink by themselves.
    pub(crate) fn caches_on(&self, gpu: &Gpu) -> Vec<Charged> {
        let entries = lock(&self.entries);
        let caches = entries.iter().filter(|(_, entry)| entry.gpu.is(gpu) && entry.home.is_none());
        caches.map(|(&holder, _)| holder).collect()
    }

    /// Has the driver release what a pool, or graphs, are not using.
    pub(crate) fn trim(&self, holder: Charged, gpu: &'static Gpu) -> Result<()> {
        // The lock keeps the pool from being destroyed meanwhile.
        let entries = lock(&self.entries);
        match holder {
            _ if !entries.contains_key(&holder) => return Ok(()),
            // SAFETY: a pool is live while it has an entry.
            Charged::Pool(pool) => unsafe { real!(cuMemPoolTrimTo(pool as _, 0))? },
            _ => {
                self.graph_trims.fetch_add(1, SeqCst);
                // SAFETY: it takes no pointer.
                unsafe { real!(cuDeviceGraphMemTrim(gpu.device.as_raw()))? };
            }
        }
        drop(entries);
        self.measure(holder, gpu)
    }

    /// It changes whenever graphs may have lost their memory.
    pub(crate) fn graph_trims(&self) -> u64 {
        self.graph_trims.load(SeqCst)
    }

    pub(crate) fn remove_all_in(&self, home: Home) {
        lock(&self.entries).retain(|_, entry| entry.home != Some(home));
    }

    pub(crate) fn pool_idle_bytes(pool: CUmemoryPool) -> Result<usize> {
        let reserved =
            pool_counter(pool, CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        let used = pool_counter(pool, CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        Ok(reserved.saturating_sub(used))
    }
}

fn pool_counter(pool: CUmemoryPool, counter: CUmemPool_attribute) -> Result<usize> {
    let mut bytes = 0u64;
    // SAFETY: the counters are 64 bits wide, and the program has not destroyed the pool.
    unsafe { real!(cuMemPoolGetAttribute(pool, counter, (&raw mut bytes).cast()))? };
    Ok(bytes as usize)
}
