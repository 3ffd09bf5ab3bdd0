//! Virtual memory: reservations, physical memory and the mappings between them.

use std::collections::BTreeMap;

use super::prelude::*;
use crate::sim::model::block::Alias;
use crate::sim::model::space::GRANULARITY;

/// Lives until its last handle is released and its last mapping is gone.
pub(crate) struct Physical {
    pub(crate) len: u64,
    pub(crate) references: usize,
    pub(super) place: Place,
    pub(super) block: Arc<Block>,
    handle_types: CUmemAllocationHandleType,
    is_for_rdma: bool,
    pub(super) is_tile_pool: bool,
    /// It stands behind the uncommitted elements of a virtual buffer.
    pub(crate) is_placeholder: bool,
    /// Imported memory is on its exporter's books.
    is_charged: bool,
    /// By address, with the real mapping of those that the host may reach.
    mappings: BTreeMap<u64, Option<Alias>>,
}

impl Physical {
    pub(super) fn imported(block: Arc<Block>, len: u64, place: Place) -> Self {
        Self {
            len,
            references: 1,
            place,
            block,
            handle_types: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            is_for_rdma: false,
            is_tile_pool: false,
            is_placeholder: false,
            is_charged: false,
            mappings: BTreeMap::new(),
        }
    }
}

fn check_size(len: usize) -> Res<u64> {
    require(len > 0 && (len as u64).is_multiple_of(GRANULARITY), INVALID_VALUE)?;
    Ok(len as u64)
}

impl Call<'_> {
    pub(super) fn physical(&mut self, handle: u64) -> Res<&mut Physical> {
        if self.physicals.get(&handle).is_none_or(|physical| physical.references == 0) {
            self.stale("physical allocation", handle as usize);
            return Err(INVALID_VALUE);
        }
        self.physicals.get_mut(&handle).ok_or(INVALID_VALUE)
    }

    fn drop_if_unused(&mut self, handle: u64) {
        let is_used =
            self.physicals.get(&handle).is_none_or(|it| it.references + it.mappings.len() > 0);
        if !is_used
            && let Some(physical) = self.physicals.remove(&handle)
            && physical.is_charged
        {
            self.space.refund(physical.place, physical.len);
        }
    }

    fn vmm_place(&self, prop: &CUmemAllocationProp) -> Res<Place> {
        self.needs(Capability::Vmm)?;
        require(prop.type_ == CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE)?;
        let place = self.place(prop.location)?;
        require(place != Place::Host || self.is_at_least(DriverVersion::V13_0), INVALID_VALUE)?;
        if !matches!(place, Place::Device(_)) {
            self.needs(Capability::HostVmm)?;
        }
        Ok(place)
    }

    fn is_reserved(&self, mut address: u64, end: u64) -> bool {
        while address < end {
            match self.reservations.range(..=address).next_back() {
                Some((start, len)) if start + len > address => address = start + len,
                _ => return false,
            }
        }
        true
    }

    /// The mappings in a range, none of which may stick out of it.
    fn whole_mappings(&self, start: u64, len: usize) -> Res<Vec<Arc<Region>>> {
        let end = start.checked_add(check_size(len)?).ok_or(INVALID_VALUE)?;
        require(self.is_reserved(start, end), INVALID_VALUE)?;
        let is_edge = |address| self.memory.find(address).is_none_or(|it| it.start == address);
        require(is_edge(start) && is_edge(end), INVALID_VALUE)?;
        Ok(self.memory.regions.range(start..end).map(|(_, region)| region.clone()).collect())
    }
}

pub(super) fn granularity(
    c: &mut Call<'_>,
    out: Ptr<usize>,
    prop: Ptr<CUmemAllocationProp>,
    option: CUmemAllocationGranularity_flags,
) -> Res {
    c.vmm_place(&prop.get()?)?;
    require(option.0 <= 1, INVALID_VALUE)?;
    out.put(GRANULARITY as usize)
}

pub(super) fn reserve(
    c: &mut Call<'_>,
    out: Ptr<u64>,
    len: usize,
    alignment: usize,
    hint: u64,
    flags: u64,
) -> Res {
    c.needs(Capability::Vmm)?;
    let len = check_size(len)?;
    let is_aligned = alignment.count_ones() <= 1 && hint.is_multiple_of(GRANULARITY);
    require(is_aligned && flags == 0 && !out.is_null(), INVALID_VALUE)?;
    let start = c.space.reserve(len, GRANULARITY.max(alignment as u64), hint)?;
    c.reservations.insert(start, len);
    out.put(start)
}

pub(super) fn unreserve(c: &mut Call<'_>, start: u64, len: usize) -> Res {
    let len = len as u64;
    require(c.reservations.get(&start) == Some(&len), INVALID_VALUE)?;
    require(!c.memory.overlaps(start..start + len), INVALID_VALUE)?;
    c.reservations.remove(&start);
    c.space.unreserve(start, len);
    Ok(())
}

pub(super) fn create(
    c: &mut Call<'_>,
    out: Ptr<u64>,
    len: usize,
    prop: Ptr<CUmemAllocationProp>,
    flags: u64,
) -> Res {
    let prop = prop.get()?;
    let (place, len, handle_types) =
        (c.vmm_place(&prop)?, check_size(len)?, prop.requestedHandleTypes);
    let is_exportable = c.wants_descriptor(handle_types)?;
    let is_for_rdma = prop.allocFlags.gpuDirectRDMACapable != 0;
    let is_device = matches!(place, Place::Device(_));
    let is_possible = !(is_exportable && place == Place::Host) && (is_device || !is_for_rdma);
    require(is_possible && flags == 0 && !out.is_null(), INVALID_VALUE)?;
    require(!is_for_rdma || c.config.has(Capability::GpuDirectRdma), INVALID_DEVICE)?;
    c.space.charge(place, len)?;
    let block = match (is_exportable, is_device) {
        (true, _) => Block::exportable(len).inspect_err(|_| c.space.refund(place, len))?,
        (false, true) => Block::private(len),
        (false, false) => Block::aliasable(len),
    };
    let is_tile_pool = u32::from(prop.allocFlags.usage) & CU_MEM_CREATE_USAGE_TILE_POOL != 0;
    let imported = Physical { is_tile_pool, ..Physical::imported(block, len, place) };
    let handle = c.new_handle() as u64;
    c.physicals
        .insert(handle, Physical { handle_types, is_for_rdma, is_charged: true, ..imported });
    out.put(handle)
}

pub(super) fn release(c: &mut Call<'_>, handle: u64) -> Res {
    c.physical(handle)?.references -= 1;
    c.drop_if_unused(handle);
    Ok(())
}

pub(super) fn retain(c: &mut Call<'_>, out: Ptr<u64>, address: u64) -> Res {
    let Some(Origin::Mapping(handle)) = c.memory.find(address).map(|region| region.origin) else {
        return Err(INVALID_VALUE);
    };
    out.put(handle)?;
    c.physicals.entry(handle).and_modify(|physical| physical.references += 1);
    Ok(())
}

pub(super) fn properties(c: &mut Call<'_>, out: Ptr<CUmemAllocationProp>, handle: u64) -> Res {
    let physical = c.physical(handle)?;
    let mut prop = CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: physical.handle_types,
        location: physical.place.location(),
        ..Default::default()
    };
    prop.allocFlags.gpuDirectRDMACapable = physical.is_for_rdma.into();
    out.put(prop)
}

pub(super) fn map(
    c: &mut Call<'_>,
    start: u64,
    len: usize,
    offset: usize,
    handle: u64,
    flags: u64,
) -> Res {
    let len = check_size(len)?;
    let end = start.checked_add(len).ok_or(INVALID_VALUE)?;
    require(offset == 0 && c.physical(handle)?.len == len, NOT_SUPPORTED)?;
    let is_vacant = c.is_reserved(start, end) && !c.memory.overlaps(start..end);
    require(is_vacant && start.is_multiple_of(GRANULARITY) && flags == 0, INVALID_VALUE)?;
    let physical = c.physical(handle)?;
    physical.mappings.insert(start, None);
    let (block, place, origin) = (physical.block.clone(), physical.place, Origin::Mapping(handle));
    let (grants, id) = (Arc::default(), c.new_handle() as u64);
    c.add_region(Region { start, len, block, offset: 0, origin, place, context: None, grants, id });
    Ok(())
}

pub(super) fn unmap(c: &mut Call<'_>, start: u64, len: usize) -> Res {
    for region in c.whole_mappings(start, len)? {
        c.free_now(&region);
        if let Origin::Mapping(handle) = region.origin {
            c.physicals.entry(handle).and_modify(|it| _ = it.mappings.remove(&region.start));
            c.drop_if_unused(handle);
        }
    }
    Ok(())
}

pub(super) fn set_access(
    c: &mut Call<'_>,
    start: u64,
    len: usize,
    descriptions: Ptr<CUmemAccessDesc>,
    count: usize,
) -> Res {
    let regions = c.whole_mappings(start, len)?;
    let mapped: u64 = regions.iter().map(|region| region.len).sum();
    require(mapped == len as u64 && count > 0, INVALID_VALUE)?;
    let mut changes = Vec::new();
    for CUmemAccessDesc { location, flags } in descriptions.to_vec(count)? {
        let accessor = c.place(location)?;
        require(matches!(flags.0, 0 | 1 | 3), INVALID_VALUE)?;
        let refusal =
            if matches!(accessor, Place::Device(_)) { INVALID_DEVICE } else { NOT_SUPPORTED };
        require(regions.iter().all(|region| c.can_reach(accessor, region.place)), refusal)?;
        changes.push((accessor, flags.0));
    }
    for region in regions {
        for &(accessor, flags) in &changes {
            region.grants.set(accessor, flags);
        }
        if region.grants.get(Place::Host) != 0
            && let Origin::Mapping(handle) = region.origin
            && let Some(physical) = c.physicals.get_mut(&handle)
            && let Some(alias @ None) = physical.mappings.get_mut(&region.start)
        {
            *alias = Some(region.block.alias_at(region.start)?);
        }
    }
    Ok(())
}

pub(super) fn access(
    c: &mut Call<'_>,
    out: Ptr<u64>,
    location: Ptr<CUmemLocation>,
    at: u64,
) -> Res {
    let accessor = c.place(location.get()?)?;
    let region = c.memory.find(at).filter(|region| region.is_mapping()).ok_or(INVALID_VALUE)?;
    out.put(region.grants.get(accessor).into())
}
