use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::{Access, DevicePtr, HandleTypes, Location, Reservation};

use super::chunks::{ChunkOptions, Supply, chunk_setters};
use super::space::{Backing, HOLDER};
use super::{PagePool, VirtualBuffer};
use crate::backing::{Addresses, Grant};
use crate::base::{Error, ErrorKind, Result};
use crate::context::Label;
use crate::memory::byte_size;
use crate::runtime::{Device, Stream};
use crate::sleep::SleepState;

/// Options for a [`VirtualBuffer`]. One builder can build many buffers.
#[derive(Debug, Clone)]
#[must_use]
pub struct VirtualBufferBuilder<T> {
    stream: Stream,
    reserve: usize,
    chunks: ChunkOptions,
    pool: Option<PagePool>,
    alignment: usize,
    hint: Option<DevicePtr>,
    access: Access,
    peers: Vec<(Device, Access)>,
    label: Label,
    element: PhantomData<T>,
}

static_assertions::assert_impl_all!(VirtualBufferBuilder<f32>: Send, Sync);

impl<T: Pod> VirtualBufferBuilder<T> {
    pub(super) fn new(stream: &Stream) -> Self {
        Self {
            stream: stream.clone(),
            reserve: 0,
            chunks: ChunkOptions::default(),
            pool: None,
            alignment: align_of::<T>(),
            hint: None,
            access: Access::ReadWrite,
            peers: Vec::new(),
            label: None,
            element: PhantomData,
        }
    }

    /// Reserves addresses for `len` elements, up to which the buffer never moves. This takes no
    /// memory. The default is one chunk's worth.
    pub fn reserve_elements(mut self, len: usize) -> Self {
        self.reserve = len;
        self
    }

    chunk_setters!();

    /// Aligns the address to a power of two, also after a move. It is always aligned to the
    /// granularity.
    pub fn alignment(mut self, bytes: usize) -> Self {
        self.alignment = bytes;
        self
    }

    /// Asks for this address. If it is taken, the buffer gets another.
    pub fn address_hint(mut self, address: DevicePtr) -> Self {
        self.hint = Some(address);
        self
    }

    /// What the stream's device may do. With [`Access::Read`] every write through the buffer is an
    /// error, and the contents come from another process or from a peer's raw pointer.
    pub fn access(mut self, access: Access) -> Self {
        self.access = access;
        self
    }

    /// What another device may do. By default it has no access.
    pub fn peer_access(mut self, peer: &Device, access: Access) -> Self {
        self.peers.retain(|(earlier, _)| earlier != peer);
        if access != Access::None {
            self.peers.push((peer.clone(), access));
        }
        self
    }

    /// Takes chunks from `pool`, which decides their location, size, handle types and RDMA.
    pub fn page_pool(mut self, pool: &PagePool) -> Self {
        self.pool = Some(pool.clone());
        self
    }

    /// What [`Device::memory_report`] and out-of-memory errors call it.
    pub fn label(mut self, label: impl Into<Arc<str>>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// An empty buffer, which holds addresses and no memory.
    ///
    /// # Errors
    /// [`ErrorKind::Asleep`] if its page pool is asleep.
    /// [`ErrorKind::InvalidArgument`], [`ErrorKind::NotSupported`] or [`ErrorKind::DriverTooOld`]
    /// for options that cannot be met, which the message names.
    pub fn build(&self) -> Result<VirtualBuffer<T>> {
        let stream = self.stream.for_allocation()?;
        let supply = self.supply()?;
        let spec = supply.spec();
        let grants = self.grants(spec.location)?;
        let alignment = self.checked_alignment(spec.granularity)?;
        let bytes = byte_size::<T>(self.reserve)?.max(1).next_multiple_of(spec.size);
        let reserve = |context: &_| Reservation::reserve(context, bytes, alignment, self.hint);
        let addresses = Addresses::from(spec.gpu.reserve_addresses(
            &spec.gpu.enter()?,
            HOLDER,
            bytes,
            reserve,
        )?);

        let staging = stream.device().staging().clone();
        let sleep = SleepState::new(stream.gpu());
        let label = self.label.clone();
        let gate = sleep.gate().clone();
        let backing = Backing::new(supply, grants, alignment, addresses, label, staging, gate);
        let buffer = backing.empty_buffer(stream)?;
        if let Some(pages) = backing.supply.pool() {
            buffer.allocation().resource().put_behind(pages.sleep.gate().clone())?;
            pages.add_buffer(&backing);
        }
        if self.access == Access::Read {
            buffer.allocation().resource().make_read_only();
        }
        buffer.allocation().resource().set_own_gate(backing.gate.clone());
        buffer.allocation().resource().set_element_bytes(0);
        Ok(VirtualBuffer { backing, buffer, sleep, exported: false })
    }

    fn supply(&self) -> Result<Supply> {
        let Some(PagePool(pages)) = &self.pool else {
            return self.chunks.resolve(self.stream.gpu()).map(Supply::Driver);
        };
        if pages.spec.gpu.driver() != self.stream.driver() {
            return Err(Error::invalid("the page_pool and the stream have different drivers"));
        }
        self.chunks.check_met_by(&pages.spec)?;
        Ok(Supply::Pool(pages.clone()))
    }

    fn grants(&self, location: Location) -> Result<Vec<Grant>> {
        let own = self.stream.device();
        if self.access == Access::None {
            return Err(Error::invalid("access cannot be Access::None for the stream's device"));
        }
        if self.peers.iter().any(|(peer, _)| peer == own || peer.driver() != own.driver()) {
            return Err(Error::invalid("peer_access takes another device of the stream's driver"));
        }
        let mut grants = Vec::new();
        let peers = self.peers.iter().map(|(peer, access)| (peer, *access));
        for (device, access) in std::iter::once((own, self.access)).chain(peers) {
            if let Location::Device(holder) = location
                && holder != device.id()
                && !device.context().device().can_access_peer(holder)?
            {
                let from = device.id().ordinal();
                let to = holder.ordinal();
                let problem = format!("device {from} has no peer_access to device {to}'s memory");
                return Err(Error::of(ErrorKind::NotSupported, problem));
            }
            grants.push((device.location(), access));
        }
        if !matches!(location, Location::Device(_)) {
            grants.push((location, Access::ReadWrite));
        }
        Ok(grants)
    }

    fn checked_alignment(&self, granularity: usize) -> Result<usize> {
        if !self.alignment.is_power_of_two() {
            let problem = format!("alignment must be a power of two, but is {}", self.alignment);
            return Err(Error::invalid(problem));
        }
        let alignment = self.alignment.max(granularity).max(align_of::<T>());
        match self.hint {
            Some(hint) if !hint.is_aligned_to(alignment) => Err(Error::invalid(format!(
                "the address_hint {hint:?} is not a multiple of the alignment, {alignment}"
            ))),
            _ => Ok(alignment),
        }
    }
}
