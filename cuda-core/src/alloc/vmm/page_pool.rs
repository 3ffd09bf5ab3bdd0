//! Chunks that are made ahead of time and pass from buffer to buffer.

use std::marker::PhantomData;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cuda_driver::{HandleTypes, Location, PhysicalMemory};

use super::chunks::{Chunk, ChunkOptions, ChunkSpec, Refusal, chunk_setters};
use super::sleep::POOL_ASLEEP;
use super::space::Backing;
use crate::alloc::{CapDecided, CapUndecided};
use crate::backing::Staging;
use crate::base::{
    Cap, Error, FairRwLock, MemoryHolder, Mutex, Rank, Result, Shortage, Usage, close, slow_path,
};
use crate::context::{Cache, DeferredDrop, Drops, Entered, Label, Teardown, push_weak};
use crate::runtime::Device;
use crate::sleep::SleepState;

pub(super) const NAME: &str = "a page pool";

/// Physical chunks for [`VirtualBuffer`](crate::VirtualBuffer)s, under one cap. Clones share them.
///
/// A chunk comes back when its buffer shrinks, decommits it or is dropped, which is after the work
/// that uses it. It is zeroed before its next buffer gets it. The pool holds no address space.
///
/// ```
/// use cuda_core::{MIB, PagePool, VirtualBuffer};
/// # let stream = cuda_test_utils::stream();
/// let pages = PagePool::builder(stream.device()).cap(64 * MIB).build()?;
/// pages.prefill(8 * MIB)?;
///
/// let mut buffer = VirtualBuffer::<u8>::builder(&stream).page_pool(&pages).build()?;
/// buffer.grow(2 * MIB)?;
/// assert_eq!(pages.usage()?.cached, 6 * MIB);
/// drop(buffer);
/// assert_eq!(pages.trim()?, 8 * MIB);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct PagePool(pub(super) Arc<Pages>);

static_assertions::assert_impl_all!(PagePool: Send, Sync);

/// Options for a [`PagePool`]. They hold for every buffer that uses it. There is no `build` until
/// the cap is set.
#[derive(Debug, Clone)]
#[must_use]
pub struct PagePoolBuilder<Cap = CapDecided> {
    device: Device,
    cap: usize,
    chunks: ChunkOptions,
    label: Label,
    state: PhantomData<Cap>,
}

static_assertions::assert_impl_all!(PagePoolBuilder: Send, Sync);

#[derive(Debug)]
pub(super) struct Pages {
    pub(super) spec: ChunkSpec,
    pub(super) stock: DeferredDrop<Mutex<Stock>>,
    /// Shared by the threads that are creating or releasing chunks. It is taken and let go under
    /// that lock.
    in_flight: FairRwLock,
    pub(super) sleep: SleepState,
    pub(super) staging: Arc<Staging>,
}

pub(super) struct Stock {
    pub(super) buffers: Vec<Weak<Backing>>,
    idle: Vec<IdleChunk>,
    /// The chunks, idle or not.
    cap: Cap,
}

struct IdleChunk {
    memory: Arc<PhysicalMemory>,
    is_recycled: bool,
}

impl Teardown for Mutex<Stock> {
    const DISTURBS_CAPTURES: bool = false;

    fn is_slow(&self) -> bool {
        false
    }
}

impl PagePoolBuilder<CapUndecided> {
    /// The most bytes that the pool holds, in buffers and idle together.
    pub fn cap(self, bytes: usize) -> PagePoolBuilder<CapDecided> {
        let Self { device, chunks, label, .. } = self;
        PagePoolBuilder { device, cap: bytes, chunks, label, state: PhantomData }
    }
}

impl<Cap> PagePoolBuilder<Cap> {
    chunk_setters!();

    /// What [`Device::memory_report`] and out-of-memory errors call it.
    pub fn label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.label = Some(label.into());
        self
    }
}

impl PagePoolBuilder<CapDecided> {
    /// An empty pool.
    ///
    /// # Errors
    /// The cap is less than a chunk, or the options cannot be met. The message names the option.
    pub fn build(self) -> Result<PagePool> {
        let spec = self.chunks.resolve(self.device.gpu())?;
        let most_chunks = self.cap / spec.size;
        if most_chunks == 0 {
            return Err(Error::invalid(format!(
                "the cap of {} bytes is less than the chunk_size of {}",
                self.cap, spec.size
            )));
        }
        let cap = Cap::new(Some(most_chunks * spec.size));
        let stock = Stock { buffers: Vec::new(), idle: Vec::new(), cap };
        let stock = spec.gpu.deferred_drop(Mutex::new(Rank::PagePool, stock));
        let staging = self.device.staging().clone();
        let sleep = SleepState::new(&spec.gpu);
        let pages =
            Arc::new(Pages { stock, in_flight: FairRwLock::default(), sleep, staging, spec });
        self.device.gpu().add_cache(&pages, self.label);
        Ok(PagePool(pages))
    }
}

impl PagePool {
    /// Starts a pool on `device`. It builds after [`PagePoolBuilder::cap`].
    pub fn builder(device: &Device) -> PagePoolBuilder<CapUndecided> {
        let chunks = ChunkOptions::default();
        PagePoolBuilder { device: device.clone(), cap: 0, chunks, label: None, state: PhantomData }
    }

    /// The size of each chunk, in bytes.
    pub fn chunk_size(&self) -> usize {
        self.0.spec.size
    }

    /// Creates chunks until at least `bytes` are idle, so that growing by that much creates none.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`](crate::ErrorKind::OutOfMemory) at the cap or on a full device.
    /// No chunk is added then.
    pub fn prefill(&self, bytes: usize) -> Result<()> {
        if self.is_asleep() {
            return Err(POOL_ASLEEP.into());
        }
        let chunks = self.0.obtain(&self.0.spec.gpu.enter()?, bytes.div_ceil(self.chunk_size()))?;
        self.0.stock.lock().idle.extend(chunks);
        Ok(())
    }

    /// Returns the idle chunks to the device, and says how many bytes that was.
    pub fn trim(&self) -> Result<usize> {
        self.0.spec.gpu.shared().run_deferred();
        self.0.release_idle(&self.0.spec.gpu.enter()?)
    }

    /// The bytes in buffers and idle, and the cap in whole chunks.
    pub fn usage(&self) -> Result<Usage> {
        self.0.spec.gpu.shared().settle(Drops::Quick);
        Ok(self.0.usage(&*self.0.stock.lock_unless_forked(self.0.spec.gpu.driver())?))
    }

    /// Drops this handle. If it is the last owner, returns the error that dropping sends to the
    /// hook.
    pub fn close(self) -> Result<()> {
        close(self.0.spec.gpu.driver().clone(), self)
    }
}

impl Pages {
    fn usage(&self, stock: &Stock) -> Usage {
        let cached = stock.idle.len() * self.spec.size;
        Usage {
            live: stock.cap.used() - cached,
            cached,
            cap: stock.cap.limit(),
            ..Usage::default()
        }
    }

    /// Takes `count` chunks out of the stock, creating those that it lacks with the lock open.
    fn obtain(&self, entered: &Entered, count: usize) -> Result<Vec<IdleChunk>> {
        let size = self.spec.size;
        let shortage =
            |usage| Shortage::of_memory("the page pool", count.saturating_mul(size), usage);
        let (mut stock, lacking) = loop {
            let mut stock = self.stock.lock();
            let lacking = count.saturating_sub(stock.idle.len());
            if stock.cap.charge(lacking.saturating_mul(size)) {
                break (stock, lacking);
            }
            let usage = self.usage(&stock);
            let is_changing = self.in_flight.is_held_by_another_thread();
            drop(stock);
            if is_changing {
                self.in_flight.wait_for_holders(Duration::MAX);
            } else if !self.spec.gpu.shared().await_drops(entered, Duration::MAX) {
                return Err(self.spec.explain(entered, Refusal::OverCap, shortage(usage)));
            }
        };
        let first = stock.idle.len() + lacking - count;
        let mut taken = stock.idle.split_off(first);
        if lacking == 0 {
            return Ok(taken);
        }
        let in_flight = self.in_flight.shared();
        drop(stock);
        let created = self.spec.create(entered, lacking);
        let mut stock = self.stock.lock();
        drop(in_flight);
        match created {
            Ok(created) => {
                taken.extend(
                    created.into_iter().map(|memory| IdleChunk { memory, is_recycled: false }),
                );
                Ok(taken)
            }
            Err(refusal) => {
                stock.cap.refund(lacking * size);
                stock.idle.extend(taken);
                let usage = self.usage(&stock);
                drop(stock);
                Err(self.spec.explain(entered, refusal, shortage(usage)))
            }
        }
    }

    pub(super) fn add_buffer(&self, buffer: &Arc<Backing>) {
        push_weak(&mut self.stock.lock().buffers, Arc::downgrade(buffer));
    }

    pub(super) fn take(self: &Arc<Self>, entered: &Entered, count: usize) -> Result<Vec<Chunk>> {
        let lend = |IdleChunk { memory, is_recycled }| Chunk {
            memory,
            pool: Some(self.clone()),
            leaves_pool: false,
            is_recycled,
        };
        Ok(self.obtain(entered, count)?.into_iter().map(lend).collect())
    }

    /// Ends one loan. Without the memory, only its share of the cap comes back.
    pub(super) fn give_back(&self, memory: Option<Arc<PhysicalMemory>>) {
        let mut stock = self.stock.lock();
        match memory {
            Some(memory) => stock.idle.push(IdleChunk { memory, is_recycled: true }),
            None => stock.cap.refund(self.spec.size),
        }
    }
}

impl Cache for Pages {
    fn holding(&self, _: &Entered) -> MemoryHolder {
        self.spec.holder(NAME, self.usage(&self.stock.lock()))
    }

    fn release_idle(&self, entered: &Entered) -> Result<usize> {
        let gpu = &self.spec.gpu;
        let _span = slow_path!("trim", holder = NAME);
        gpu.call(entered, |_| {
            let mut stock = self.stock.lock();
            let idle = std::mem::take(&mut stock.idle);
            let in_flight = self.in_flight.shared();
            drop(stock);
            // They count against the cap until they are gone.
            let bytes = idle.len() * self.spec.size;
            let outcome = close(gpu.driver().clone(), idle);
            let mut stock = self.stock.lock();
            stock.cap.refund(bytes);
            drop(in_flight);
            outcome.map(|()| bytes)
        })
    }
}
