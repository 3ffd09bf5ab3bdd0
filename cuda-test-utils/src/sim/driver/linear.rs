//! Plain device, pinned, registered and managed memory.

use super::prelude::*;
use crate::sim::model::pool::ALIGNMENT;
use crate::sim::model::schedule::Coupling;
use crate::sim::model::space::GRANULARITY;

/// What an allocation costs: small ones share pages, large ones take whole ones.
fn footprint(len: u64) -> Res<u64> {
    let unit = if len > GRANULARITY / 2 { GRANULARITY } else { ALIGNMENT };
    len.checked_next_multiple_of(unit).ok_or(OUT_OF_MEMORY)
}

impl Call<'_> {
    /// Makes an allocation that belongs to the current context, and returns its address.
    pub(super) fn allocate(&mut self, origin: Origin, len: u64) -> Res<u64> {
        let context = self.current()?;
        let place = match origin {
            Origin::Pinned { .. } => Place::Host,
            Origin::Managed => Place::Managed,
            _ => Place::Device(self.device_of(context)?),
        };
        let cost = footprint(len)?;
        self.space.charge(place, cost)?;
        let block = Block::private(len);
        let start = self.find_addresses(place, &block, cost);
        let start = start.inspect_err(|_| self.space.refund(place, cost))?;
        let grants = match place {
            Place::Device(_) => self.contexts[&context].grants.clone(),
            _ => Grants::everyone(),
        };
        let (context, id) = (Some(context), self.new_handle() as u64);
        self.add_region(Region {
            start,
            len,
            block,
            offset: 0,
            origin,
            place,
            context,
            grants,
            id,
        });
        Ok(start)
    }

    /// Charges `len` bytes of address space for `block`, and says where it lies.
    pub(super) fn find_addresses(&mut self, place: Place, block: &Block, len: u64) -> Res<u64> {
        self.space.charge_addresses(len)?;
        let start = match place {
            Place::Device(_) => self.space.take_window(len),
            _ => block.base().map(|base| base as u64),
        };
        start.inspect_err(|_| self.space.reserved -= len)
    }

    /// Frees a region that is not stream-ordered.
    pub(super) fn free_now(&mut self, region: &Region) {
        let name = self.name;
        self.remove_region(region.start, name);
        self.settle_books(region);
    }

    /// Gives back what a region that has been removed was charged.
    pub(super) fn settle_books(&mut self, region: &Region) {
        self.hints.remove(&region.id);
        let cost = footprint(region.len).unwrap_or(region.len);
        match region.origin {
            Origin::Linear | Origin::Global | Origin::Managed | Origin::Pinned { .. } => {
                self.space.refund(region.place, cost);
                self.space.reserved -= cost;
                self.space.give_window(region.start, cost);
            }
            Origin::IpcImport => {
                self.opened.remove(&region.id);
                self.space.reserved -= region.len;
                self.space.give_window(region.start, region.len);
            }
            Origin::External => self.space.give_window(region.start, region.len),
            Origin::Registered => self.space.refund(Place::Host, region.len),
            Origin::PoolImport(pool) => {
                self.pools.entry(pool).and_modify(|pool| pool.allocations -= 1);
                self.settle_pool(pool);
            }
            Origin::Pool(_) | Origin::Mapping(_) | Origin::Graph => {}
        }
    }

    /// The allocation that starts at `address`.
    pub(super) fn allocation(&self, address: u64) -> Res<Arc<Region>> {
        self.memory.regions.get(&address).cloned().ok_or(INVALID_VALUE)
    }

    /// A lane for work that belongs to no stream.
    pub(super) fn side_lane(&mut self, context: usize) -> LaneId {
        self.schedule.add_lane(context, Coupling::NonBlocking)
    }

    /// Waits for the work that could use `region`, as the driver does, and frees it.
    pub(super) fn drain_and_free(&mut self, region: &Region) -> Res {
        self.outside_capture()?;
        let contexts = [region.context, self.current().ok()];
        let status = contexts.into_iter().flatten().try_for_each(|context| self.drain(context));
        // Another thread may have freed it during the wait.
        require(self.allocation(region.start)?.id == region.id, INVALID_VALUE)?;
        self.free_now(region);
        status
    }
}

pub(super) fn alloc(c: &mut Call<'_>, out: Ptr<u64>, len: usize) -> Res {
    c.current()?;
    c.outside_capture()?;
    require(len > 0 && !out.is_null(), INVALID_VALUE)?;
    out.put(c.allocate(Origin::Linear, len as u64)?)
}

pub(super) fn alloc_pitch(
    c: &mut Call<'_>,
    out: Ptr<u64>,
    pitch_out: Ptr<usize>,
    width: usize,
    height: usize,
    element: u32,
) -> Res {
    require(matches!(element, 4 | 8 | 16), INVALID_VALUE)?;
    let pitch = width.checked_next_multiple_of(ALIGNMENT as usize).ok_or(OUT_OF_MEMORY)?;
    pitch_out.put(pitch)?;
    alloc(c, out, pitch.checked_mul(height).ok_or(OUT_OF_MEMORY)?)
}

pub(super) fn alloc_managed(c: &mut Call<'_>, out: Ptr<u64>, len: usize, flags: u32) -> Res {
    c.current()?;
    c.needs(Capability::Managed)?;
    c.outside_capture()?;
    require(len > 0 && !out.is_null() && matches!(flags, 1 | 2), INVALID_VALUE)?;
    out.put(c.allocate(Origin::Managed, len as u64)?)
}

pub(super) fn free(c: &mut Call<'_>, address: u64) -> Res {
    if address == 0 {
        return Ok(());
    }
    let region = c.allocation(address)?;
    match region.origin {
        Origin::Linear | Origin::Managed | Origin::External => c.drain_and_free(&region),
        Origin::Pool(_) | Origin::PoolImport(_) | Origin::Graph => {
            // The driver takes the caller's word that the work on it has finished.
            let context = c.current()?;
            c.outside_capture()?;
            c.run_all();
            let lane = c.side_lane(context);
            c.free_in_order(lane, region)?;
            let result = c.finish(lane);
            c.settle_pools();
            result
        }
        _ => Err(INVALID_VALUE),
    }
}

pub(super) fn host_alloc(c: &mut Call<'_>, out: Ptr<*mut c_void>, len: usize, flags: u32) -> Res {
    c.current()?;
    c.outside_capture()?;
    require(flags < 8 && !out.is_null(), INVALID_VALUE)?;
    let address = if len == 0 { 0 } else { c.allocate(Origin::Pinned { flags }, len as u64)? };
    out.put_handle(address as usize)
}

pub(super) fn host_free(c: &mut Call<'_>, address: u64) -> Res {
    if address == 0 {
        return Ok(());
    }
    let region = c.allocation(address)?;
    require(matches!(region.origin, Origin::Pinned { .. }), INVALID_VALUE)?;
    c.drain_and_free(&region)
}

pub(super) fn register(c: &mut Call<'_>, start: u64, len: usize, flags: u32) -> Res {
    const READ_ONLY: u32 = 8;
    let (context, len) = (Some(c.current()?), len as u64);
    c.needs(Capability::HostRegister)?;
    c.outside_capture()?;
    let end = start.checked_add(len).filter(|_| len > 0 && flags < 16).ok_or(INVALID_VALUE)?;
    require(!c.memory.overlaps(start..end), HOST_MEMORY_ALREADY_REGISTERED)?;
    require(c.memory.is_pageable(start), INVALID_VALUE)?;
    c.space.charge(Place::Host, len)?;
    let grants = Grants::everyone();
    if flags & READ_ONLY != 0 {
        (0..c.config.order.len()).for_each(|device| grants.set(Place::Device(device), 1));
    }
    // SAFETY: the caller keeps the memory until it unregisters it, which takes the block away.
    let block = unsafe { Block::borrowed(start, len) };
    let (origin, place, id) = (Origin::Registered, Place::Host, c.new_handle() as u64);
    c.add_region(Region { start, len, block, offset: 0, origin, place, context, grants, id });
    Ok(())
}

pub(super) fn unregister(c: &mut Call<'_>, address: u64) -> Res {
    let region = c.memory.find(address).cloned().ok_or(HOST_MEMORY_NOT_REGISTERED)?;
    require(region.origin == Origin::Registered && region.start == address, INVALID_VALUE)?;
    c.outside_capture()?;
    // The driver waits for the device without promising to, so work that relies on it is reported.
    c.free_now(&region);
    region.context.map_or(Ok(()), |context| c.drain(context))
}

pub(super) fn host_device_pointer(
    c: &mut Call<'_>,
    out: Ptr<u64>,
    address: u64,
    flags: u32,
) -> Res {
    c.current()?;
    let region = c.memory.find(address).ok_or(INVALID_VALUE)?;
    let is_host = !matches!(region.place, Place::Device(_));
    require(is_host && !region.is_pooled() && flags == 0, INVALID_VALUE)?;
    out.put(address)
}

pub(super) fn host_flags(c: &mut Call<'_>, out: Ptr<u32>, address: u64) -> Res {
    const DEVICE_MAP: u32 = 2;
    match c.memory.find(address).map(|region| region.origin) {
        Some(Origin::Pinned { flags }) => out.put(flags | DEVICE_MAP),
        Some(Origin::Registered) => out.put(DEVICE_MAP),
        _ => Err(INVALID_VALUE),
    }
}
