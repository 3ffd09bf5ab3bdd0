use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::sync::Arc;

use cuda_driver::{DeviceAttribute, HandleTypes, Location, NumaNode, PoolLimit, PoolProperties};

use super::books::FREE_PADDING;
use super::{Pool, PoolState};
use crate::base::{Error, ErrorKind, MemoryKind, Result};
use crate::context::{DeviceState, Label, pool_addresses};
use crate::runtime::Device;

/// Marks a [`PoolBuilder`] or a [`PagePoolBuilder`](crate::PagePoolBuilder) whose cap is yet to be
/// decided.
#[derive(Debug, Clone, Copy)]
pub enum CapUndecided {}

/// Marks a builder whose cap is decided, and which can therefore build.
#[derive(Debug, Clone, Copy)]
pub enum CapDecided {}

/// The options for a [`Pool`]. There is no `build` until the cap is decided:
///
/// ```compile_fail,E0599
/// # let device = cuda_core::Device::open(0)?;
/// let pool = cuda_core::Pool::builder(&device).build()?;
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct PoolBuilder<Cap = CapDecided> {
    device: Device,
    options: Options,
    label: Label,
    cap: PhantomData<Cap>,
}

static_assertions::assert_impl_all!(PoolBuilder: Send, Sync);

#[derive(Debug, Clone, Copy)]
pub(super) struct Options {
    pub(super) cap: Option<usize>,
    pub(super) kind: MemoryKind,
    pub(super) release_threshold: usize,
    pub(super) handle_types: HandleTypes,
    node: Option<NumaNode>,
}

/// What to ask of the driver.
pub(super) struct PoolPlan {
    pub(super) properties: PoolProperties,
    /// The address space that the pool will reserve.
    pub(super) addresses: usize,
}

impl PoolBuilder<CapUndecided> {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            options: Options::device(None),
            label: None,
            cap: PhantomData,
        }
    }

    /// Lets the pool's buffers hold `bytes` together, and not one more. Zero is an error.
    ///
    /// The pool reserves a little over twice that in address space. Before CUDA 12.2, and for
    /// managed memory, the cap holds too, but the driver reserves as much as for an uncapped pool.
    pub fn cap(self, bytes: usize) -> PoolBuilder<CapDecided> {
        self.decide(Some(bytes))
    }

    /// Sets no limit. **The pool reserves twice the device's memory in address space**, or twice
    /// the host's if it is pinned, until it is destroyed.
    pub fn uncapped(self) -> PoolBuilder<CapDecided> {
        self.decide(None)
    }

    fn decide(self, cap: Option<usize>) -> PoolBuilder<CapDecided> {
        let options = Options { cap, ..self.options };
        PoolBuilder { device: self.device, options, label: self.label, cap: PhantomData }
    }
}

impl<Cap> PoolBuilder<Cap> {
    /// What [`Device::memory_report`] and out-of-memory errors call it.
    pub fn label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.label = Some(label.into());
        self
    }
    /// Makes it a pool of page-locked host memory, which the device may use. Needs CUDA 12.2.
    pub fn pinned(mut self) -> Self {
        self.options.kind = MemoryKind::Pinned;
        self
    }

    /// Like [`PoolBuilder::pinned`], on one of the host's NUMA nodes.
    pub fn pinned_on(mut self, node: NumaNode) -> Self {
        self.options.node = Some(node);
        self.pinned()
    }

    /// Makes it a pool of managed memory that prefers the device. Needs CUDA 13.
    pub fn managed(mut self) -> Self {
        self.options.kind = MemoryKind::Managed;
        self
    }

    /// Lets the pool be shared with other processes in these ways. Managed pools cannot be.
    pub fn exportable(mut self, handle_types: HandleTypes) -> Self {
        self.options.handle_types = handle_types;
        self
    }

    /// How many bytes the pool keeps when a stream is synchronised. By default it keeps them all.
    pub fn release_threshold(mut self, bytes: usize) -> Self {
        self.options.release_threshold = bytes;
        self
    }
}

impl PoolBuilder<CapDecided> {
    /// Creates the pool.
    ///
    /// # Errors
    /// - [`ErrorKind::InvalidArgument`] for a cap of zero.
    /// - [`ErrorKind::NotSupported`] or [`ErrorKind::DriverTooOld`] for this kind of pool.
    /// - [`ErrorKind::OutOfMemory`] if address space is still short after the context has been
    ///   drained once, which releases pools whose teardown is pending.
    pub fn build(self) -> Result<Pool> {
        let state = PoolState::create(self.device.gpu(), self.options)?;
        Ok(Pool::new(state.keeping_open(self.device), self.label))
    }
}

impl Pool {
    /// A pool that the device itself may own.
    pub(crate) fn owned_by(gpu: &DeviceState, cap: usize) -> Result<Self> {
        PoolState::create(gpu, Options::device(Some(cap))).map(|state| Self::new(state, None))
    }
}

impl Options {
    pub(super) fn device(cap: Option<usize>) -> Self {
        Self {
            cap,
            kind: MemoryKind::Device,
            release_threshold: usize::MAX,
            handle_types: HandleTypes::empty(),
            node: None,
        }
    }

    pub(super) fn plan(&self, gpu: &DeviceState) -> Result<PoolPlan> {
        self.check(gpu)?;
        let total = gpu.device().total_memory()?;
        let takes_limit =
            self.kind != MemoryKind::Managed && gpu.driver().version() >= PoolLimit::SINCE;
        let most = if self.kind == MemoryKind::Device { total } else { usize::MAX >> 4 };
        let limit = self.cap.filter(|_| takes_limit).map(|cap| driver_limit(cap.min(most), most));
        let addresses = pool_addresses(limit.unwrap_or(total));
        let limit = limit.and_then(NonZeroUsize::new).map_or(PoolLimit::Uncapped, PoolLimit::Bytes);
        let mut properties = PoolProperties::new(self.location(gpu)?, limit);
        if self.kind == MemoryKind::Managed {
            properties = properties.managed();
        }
        Ok(PoolPlan { properties: properties.handle_types(self.handle_types), addresses })
    }

    fn check(&self, gpu: &DeviceState) -> Result<()> {
        if self.cap == Some(0) {
            return Err(Error::invalid("a pool's cap cannot be zero; for no cap, use uncapped()"));
        }
        if self.kind == MemoryKind::Managed && !self.handle_types.is_empty() {
            return Err(Error::invalid("a managed pool cannot be exportable"));
        }
        if !gpu.device().supports(DeviceAttribute::MemoryPoolsSupported)? {
            return Err(Error::of(ErrorKind::NotSupported, "the device has no memory pools"));
        }
        Ok(())
    }

    fn location(&self, gpu: &DeviceState) -> Result<Location> {
        if self.kind != MemoryKind::Pinned {
            return Ok(gpu.location());
        }
        gpu.driver().require("a pinned pool", PoolLimit::SINCE)?;
        if let Some(node) = self.node {
            return Ok(Location::HostNuma(node));
        }
        // Exports and older drivers need a node, and the one nearest the device is the fastest.
        let device = gpu.device();
        if self.handle_types.is_empty()
            && device.supports(DeviceAttribute::HostMemoryPoolsSupported)?
        {
            return Ok(Location::Host);
        }
        let nearest = device.attribute(DeviceAttribute::HostNumaId)?;
        Ok(Location::HostNuma(NumaNode(u16::try_from(nearest).unwrap_or(0))))
    }

    /// The pool's name in an out-of-memory error.
    pub(super) fn name(&self) -> &'static str {
        match (self.kind, self.cap) {
            (MemoryKind::Device, Some(_)) => "a capped pool",
            (MemoryKind::Device, None) => "an uncapped pool",
            (MemoryKind::Pinned, Some(_)) => "a capped pinned pool",
            (MemoryKind::Pinned, None) => "an uncapped pinned pool",
            (MemoryKind::Managed, _) => "a managed pool",
        }
    }
}

/// The driver's limit counts padding and the gaps between buffers too. Real workloads leave gaps of
/// up to a tenth, so with an eighth to spare the cap is reached first.
fn driver_limit(cap: usize, most: usize) -> usize {
    (cap + cap / 8 + FREE_PADDING).min(most)
}
