//! Memory that is left to the driver. It counts against the cap, and stays awake.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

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

    fn resize(&mut self, bytes: usize) -> Result<()> {
        self.charge.resize(bytes)?;
        // The peak must not count the old size and the new together.
        self._direct = self.gpu.account.direct.count(0);
        self._direct = self.gpu.account.direct.count(bytes);
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Charges {
    entries: Mutex<BTreeMap<Charged, Entry>>,
    /// By address.
    pooled: Mutex<BTreeMap<u64, Pooled>>,
    graph_trims: AtomicU64,
}

/// An allocation from one of the driver's pools.
enum Pooled {
    In(Charged),
    /// Its pool has been destroyed, but the driver keeps the memory until the last of these is freed.
    Outliving {
        _entry: Arc<Entry>,
    },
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
        // The lock is not kept while the driver destroys it, which may wait for work.
        let is_its = |(_, it): &(&u64, &Pooled)| matches!(it, Pooled::In(of) if *of == holder);
        let live = Vec::from_iter(lock(&self.pooled).iter().filter(is_its).map(|(&at, _)| at));
        if let Err(error) = destroy() {
            lock(&self.entries).extend(entry.map(|entry| (holder, entry)));
            return Err(error);
        }
        let Some(entry) = entry.map(Arc::new) else { return Ok(()) };
        let mut pooled = lock(&self.pooled);
        for address in live {
            pooled
                .entry(address)
                .and_modify(|it| *it = Pooled::Outliving { _entry: entry.clone() });
        }
        Ok(())
    }

    pub(crate) fn note_pooled(&self, address: u64, pool: Charged) {
        lock(&self.pooled).insert(address, Pooled::In(pool));
    }

    /// Before the driver frees it, since another thread may get the address next.
    pub(crate) fn note_free(&self, address: u64) {
        lock(&self.pooled).remove(&address);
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
            entry.resize(bytes)?;
        } else {
            let (charge, _direct) =
                (gpu.account.charge(bytes)?.spent(), gpu.account.direct.count(bytes));
            entries.insert(holder, Entry { charge, _direct, gpu, home });
        }
        Ok(())
    }

    /// Charges what the driver says that a pool, or graphs, hold now.
    pub(crate) fn measure(&self, holder: Charged, gpu: &'static Gpu) -> Result<()> {
        self.set(holder, (gpu, None), || reserved_by(holder, gpu))
    }

    /// Like [`Charges::measure`], for a pool that another thread may have destroyed.
    pub(crate) fn measure_again(&self, holder: Charged, gpu: &Gpu) -> Result<()> {
        match lock(&self.entries).get_mut(&holder) {
            Some(entry) => entry.resize(reserved_by(holder, gpu)?),
            None => Ok(()),
        }
    }

    pub(crate) fn has_array_without_memory(&self) -> bool {
        let entries = lock(&self.entries);
        entries
            .iter()
            .any(|(it, entry)| matches!(it, Charged::Array(_)) && entry.charge.bytes() == 0)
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
        self.measure_again(holder, gpu)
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

fn reserved_by(holder: Charged, gpu: &Gpu) -> Result<usize> {
    if let Charged::Pool(pool) = holder {
        return pool_counter(pool as _, CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
    }
    let (counter, mut bytes) = (CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, 0u64);
    let out = (&raw mut bytes).cast();
    // SAFETY: the counter is 64 bits wide.
    unsafe { real!(cuDeviceGetGraphMemAttribute(gpu.device.as_raw(), counter, out))? };
    Ok(bytes as usize)
}

fn pool_counter(pool: CUmemoryPool, counter: CUmemPool_attribute) -> Result<usize> {
    let mut bytes = 0u64;
    // SAFETY: the counters are 64 bits wide, and the program has not destroyed the pool.
    unsafe { real!(cuMemPoolGetAttribute(pool, counter, (&raw mut bytes).cast()))? };
    Ok(bytes as usize)
}
