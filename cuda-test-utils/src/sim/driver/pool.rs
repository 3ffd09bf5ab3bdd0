//! Making and destroying pools, and stream-ordered allocation.

use super::prelude::*;
use crate::sim::model::pool::{ALIGNMENT, CHUNK, Pool, PoolSpec, Role};

/// A destroyed pool's handle. The next pool gets it, along with the peer access left on it.
pub(crate) struct RetiredPool {
    handle: usize,
    place: Place,
    grants: Arc<Grants>,
}

impl Call<'_> {
    pub(super) fn pool_id(&mut self, handle: usize) -> Res<usize> {
        let id = self.pool_ids.get(&handle).copied();
        id.ok_or_else(|| self.stale("pool", handle)).map_err(|_| INVALID_VALUE)
    }

    pub(super) fn pool(&mut self, handle: usize) -> Res<&mut Pool> {
        let id = self.pool_id(handle)?;
        self.pools.get_mut(&id).ok_or(INVALID_VALUE)
    }

    /// Reserves a pool's address space, and returns its handle.
    pub(super) fn open_pool(&mut self, spec: PoolSpec, block: Arc<Block>) -> Res<usize> {
        let base = self.find_addresses(spec.place, &block, spec.window())?;
        let id = self.new_handle();
        let retired = self.retired_pools.pop_if(|_| spec.role == Role::Created);
        let handle = retired.as_ref().map_or(id, |retired| retired.handle);
        let pool = Pool::new(spec, handle, base, block);
        if let Some(retired) = retired.filter(|it| it.place == spec.place)
            && matches!(spec.place, Place::Device(_))
        {
            let devices = (0..self.config.order.len()).map(Place::Device);
            devices.for_each(|device| pool.grants.set(device, retired.grants.get(device)));
        }
        self.pools.insert(id, pool);
        self.pool_ids.insert(handle, id);
        Ok(handle)
    }

    /// Where a pool of this type and location keeps its memory, if the driver has such pools.
    fn pool_place(&self, kind: CUmemAllocationType, location: CUmemLocation) -> Res<Place> {
        self.needs(Capability::Pools)?;
        let is_13 = self.is_at_least(DriverVersion::V13_0);
        if kind == CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_MANAGED && is_13 {
            self.needs(Capability::Managed)?;
            if location.type_ != CUmemLocationType::CU_MEM_LOCATION_TYPE_NONE {
                self.place(location)?;
            }
            return Ok(Place::Managed);
        }
        require(kind == CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE)?;
        let place = self.place(location).map_err(|_| INVALID_VALUE)?;
        require(place != Place::Host || is_13, INVALID_VALUE)?;
        if !matches!(place, Place::Device(_)) {
            self.needs(Capability::HostPools)?;
        }
        Ok(place)
    }

    /// The cap of a pool that has none.
    pub(super) fn all_of(&self, place: Place) -> u64 {
        let is_device = matches!(place, Place::Device(_));
        let bytes = if is_device { self.config.memory } else { self.config.host_memory };
        bytes.div_ceil(CHUNK).saturating_mul(CHUNK)
    }

    fn default_pool(&mut self, place: Place) -> Res<usize> {
        self.needs(Capability::Pools)?;
        if let Some(&handle) = self.default_pools.get(&place) {
            return Ok(handle);
        }
        let cap = self.all_of(place);
        let spec = PoolSpec { role: Role::Default, place, cap, is_exportable: false };
        let handle = self.open_pool(spec, Block::private(spec.window()))?;
        self.default_pools.insert(place, handle);
        Ok(handle)
    }

    fn current_pool(&mut self, place: Place) -> Res<usize> {
        self.current_pools.get(&place).copied().map_or_else(|| self.default_pool(place), Ok)
    }

    fn make_current(&mut self, place: Place, handle: usize) -> Res {
        let spec = self.pool(handle)?.spec;
        require(spec.place == place && !matches!(spec.role, Role::Imported(_)), INVALID_VALUE)?;
        self.current_pools.insert(place, handle);
        Ok(())
    }

    /// Frees `region` for the host now, and for the device when `lane` gets there.
    pub(super) fn free_in_order(&mut self, lane: LaneId, region: Arc<Region>) -> Res {
        self.queue(lane, Work::Free(region.clone()))?;
        self.memory.regions.remove(&region.start);
        let point = self.schedule.tail(lane);
        match region.origin {
            Origin::Pool(id) => {
                let range = region.offset..region.offset + region.len.next_multiple_of(ALIGNMENT);
                self.pools.entry(id).and_modify(|pool| pool.note_free(range, point));
                self.unsettled_pools.insert(id);
            }
            Origin::Graph => self.release_graph_memory(&region),
            _ => {}
        }
        self.settle_books(&region);
        Ok(())
    }
}

pub(super) fn create(c: &mut Call<'_>, out: Ptr<CUmemoryPool>, props: Ptr<CUmemPoolProps>) -> Res {
    let props = props.get()?;
    out.check()?;
    let place = c.pool_place(props.allocType, props.location)?;
    let is_exportable = c.wants_descriptor(props.handleTypes)?;
    let may_cap = c.is_at_least(DriverVersion::V12_2) && place != Place::Managed;
    let is_valid = (props.maxSize == 0 || may_cap)
        && !(is_exportable && matches!(place, Place::Host | Place::Managed))
        && (props.usage == 0 || c.is_at_least(DriverVersion::new(12, 8)))
        && (props.gpuDirectRDMACapable == 0 || c.config.version > DriverVersion::V13_0)
        && props.reserved.iter().all(|&byte| byte == 0);
    require(is_valid, INVALID_VALUE)?;
    let cap = match props.maxSize as u64 {
        0 => c.all_of(place),
        cap => cap.checked_next_multiple_of(CHUNK).ok_or(OUT_OF_MEMORY)?,
    };
    let spec = PoolSpec { role: Role::Created, place, cap, is_exportable };
    let window = spec.window();
    let block = if is_exportable { Block::exportable(window)? } else { Block::private(window) };
    out.put_handle(c.open_pool(spec, block)?)
}

pub(super) fn destroy(c: &mut Call<'_>, handle: usize) -> Res {
    let id = c.pool_id(handle)?;
    let state = &mut **c;
    let pool = state.pools.get_mut(&id).filter(|pool| pool.spec.role != Role::Default);
    let pool = pool.ok_or(INVALID_VALUE)?;
    pool.handle = None;
    pool.collect(&state.schedule);
    let has_queued_frees = pool.has_queued_frees();
    if pool.spec.role == Role::Created {
        let (place, grants) = (pool.spec.place, pool.grants.clone());
        state.retired_pools.push(RetiredPool { handle, place, grants });
    }
    state.pool_ids.remove(&handle);
    state.current_pools.retain(|_, current| *current != handle);
    if has_queued_frees {
        let message = format!("the pool {handle:#x} is destroyed before its last free has run");
        state.report(FindingKind::PoolDestroyedWithFreeQueued, None, message);
    }
    if let Some((stream, cause)) = state.visit_to(id) {
        let message = format!(
            "the pool {handle:#x} is destroyed while stream {stream}, which has used it, is behind \
             {cause}"
        );
        state.report(FindingKind::PoolTeardownRace, None, message);
    }
    state.settle_pool(id);
    Ok(())
}

pub(super) fn device_default(c: &mut Call<'_>, out: Ptr<CUmemoryPool>, device: i32) -> Res {
    let place = Place::Device(c.device(device)?);
    out.put_handle(c.default_pool(place)?)
}

pub(super) fn device_current(c: &mut Call<'_>, out: Ptr<CUmemoryPool>, device: i32) -> Res {
    let place = Place::Device(c.device(device)?);
    out.put_handle(c.current_pool(place)?)
}

pub(super) fn set_device_current(c: &mut Call<'_>, device: i32, handle: usize) -> Res {
    let place = Place::Device(c.device(device)?);
    c.make_current(place, handle)
}

pub(super) fn default(
    c: &mut Call<'_>,
    out: Ptr<CUmemoryPool>,
    location: Ptr<CUmemLocation>,
    kind: CUmemAllocationType,
) -> Res {
    let place = c.pool_place(kind, location.get()?)?;
    out.put_handle(c.default_pool(place)?)
}

pub(super) fn current(
    c: &mut Call<'_>,
    out: Ptr<CUmemoryPool>,
    location: Ptr<CUmemLocation>,
    kind: CUmemAllocationType,
) -> Res {
    let place = c.pool_place(kind, location.get()?)?;
    out.put_handle(c.current_pool(place)?)
}

pub(super) fn set_current(
    c: &mut Call<'_>,
    location: Ptr<CUmemLocation>,
    kind: CUmemAllocationType,
    handle: usize,
) -> Res {
    let place = c.pool_place(kind, location.get()?)?;
    c.make_current(place, handle)
}

pub(super) fn alloc(c: &mut Call<'_>, out: Ptr<u64>, len: usize, stream: usize) -> Res {
    let lane = c.lane(stream)?;
    c.needs(Capability::Pools)?;
    let device = c.lane_device(lane)?;
    if c.captures.is_capturing(lane) {
        return out.put(c.capture_allocation(lane, device, len as u64)?);
    }
    c.outside_capture()?;
    let pool = c.current_pool(Place::Device(device))?;
    alloc_from(c, out, len, pool, stream)
}

pub(super) fn alloc_from(
    c: &mut Call<'_>,
    out: Ptr<u64>,
    len: usize,
    handle: usize,
    stream: usize,
) -> Res {
    let (lane, id, len) = (c.lane(stream)?, c.pool_id(handle)?, len as u64);
    let Pool { spec: PoolSpec { role, place, .. }, base, block, grants, .. } = &c.pools[&id];
    let (place, base, block, grants) = (*place, *base, block.clone(), grants.clone());
    require(!matches!(role, Role::Imported(_)) && !out.is_null(), INVALID_VALUE)?;
    if c.captures.is_capturing(lane) {
        let Place::Device(device) = place else {
            return Err(c.unmodelled("capturing an allocation of host or managed memory"));
        };
        return out.put(c.capture_allocation(lane, device, len)?);
    }
    c.outside_capture()?;
    if len == 0 {
        return out.put(0);
    }
    c.couple(lane)?;
    let offset =
        c.carve(id, lane, len.checked_next_multiple_of(ALIGNMENT).ok_or(OUT_OF_MEMORY)?)?;
    let (start, origin, id, name) =
        (base + offset, Origin::Pool(id), c.new_handle() as u64, c.name);
    let region = Region { start, len, block, offset, origin, place, context: None, grants, id };
    let region = Arc::new(region);
    c.memory.regions.insert(start, region.clone());
    c.enqueue(lane, name, Work::Allocate(region));
    out.put(start)
}

pub(super) fn free(c: &mut Call<'_>, address: u64, stream: usize) -> Res {
    let lane = c.lane(stream)?;
    if address == 0 {
        return Ok(());
    }
    if c.captures.is_capturing(lane) {
        return c.capture_free(lane, address);
    }
    c.outside_capture()?;
    let region = c.allocation(address)?;
    match region.origin {
        Origin::PoolImport(_) => {
            // The driver looks up the current pool here, and so may make the default one.
            let device = c.lane_device(lane)?;
            c.current_pool(Place::Device(device))?;
            c.free_in_order(lane, region)
        }
        Origin::Pool(_) | Origin::Graph | Origin::Linear => c.free_in_order(lane, region),
        _ => Err(INVALID_VALUE),
    }
}
