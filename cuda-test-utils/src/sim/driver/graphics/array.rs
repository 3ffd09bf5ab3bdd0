//! Arrays. Each keeps its levels packed, one after another, at addresses that no call gives out.

use cuda_driver::ArrayLayout;

use super::texture::decode_format;
use crate::sim::driver::copy::{Side, Timing};
use crate::sim::driver::prelude::*;
use crate::sim::driver::vmm;
use crate::sim::model::work::Shape;

pub(super) struct Array {
    /// Their handles. A plain array is its own level.
    pub(super) levels: Vec<usize>,
    bytes: u64,
    /// The same for life, so that a captured copy finds the memory that it has at each replay.
    start: u64,
    pub(super) is_deferred: bool,
    /// The physical memory that a deferred array is mapped to.
    physical: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Level {
    pub(crate) descriptor: CUDA_ARRAY3D_DESCRIPTOR,
    pub(crate) layout: ArrayLayout,
    /// `None` while it has no memory.
    pub(crate) address: Option<u64>,
}

impl Level {
    pub(crate) fn new(mut descriptor: CUDA_ARRAY3D_DESCRIPTOR, level: u32) -> Res<Self> {
        let layout = ArrayLayout {
            format: decode_format(descriptor.Format, descriptor.NumChannels)?,
            extent: [descriptor.Width, descriptor.Height, descriptor.Depth],
            is_layered: descriptor.Flags & CUDA_ARRAY3D_LAYERED != 0,
            levels: 1,
            is_writable: descriptor.Flags & CUDA_ARRAY3D_SURFACE_LDST != 0,
        };
        let layout = layout.level(level);
        [descriptor.Width, descriptor.Height, descriptor.Depth] = layout.extent;
        Ok(Self { descriptor, layout, address: None })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.layout.copy_size().iter().product::<usize>() as u64
    }
}

/// An H100's.
fn largest_extent(layout: ArrayLayout, is_mipmapped: bool) -> [usize; 3] {
    let has_height = usize::from(layout.extent[1] > 0);
    match layout.extent {
        _ if layout.is_layered => [32768, 32768 * has_height, 2048],
        [_, height, depth] if height > 0 && depth > 0 => [16384; 3],
        _ if is_mipmapped => [32768, 32768 * has_height, 0],
        [_, 0, _] if layout.is_writable => [32768, 0, 0],
        _ => [131_072, 65536 * has_height, 0],
    }
}

impl Call<'_> {
    pub(super) fn level(&mut self, handle: usize) -> Res<Level> {
        let level = self.graphics.levels.get(&handle).copied();
        level.ok_or_else(|| self.stale("array", handle))
    }

    pub(super) fn array(&mut self, handle: usize) -> Res<&mut Array> {
        if !self.graphics.arrays.contains_key(&handle) {
            return Err(self.stale("array", handle));
        }
        self.graphics.arrays.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    fn create_array(
        &mut self,
        descriptor: CUDA_ARRAY3D_DESCRIPTOR,
        mipmaps: Option<u32>,
    ) -> Res<usize> {
        const MODELLED: u32 =
            CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_SURFACE_LDST | CUDA_ARRAY3D_DEFERRED_MAPPING;
        self.current()?;
        self.outside_capture()?;
        if descriptor.Flags & !MODELLED != 0 {
            return Err(self.unmodelled("cubemaps, sparse arrays and gathers"));
        }
        let layout = Level::new(descriptor, 0)?.layout;
        let largest = largest_extent(layout, mipmaps.is_some());
        let fits = layout.extent.iter().zip(largest).all(|(&len, most)| len <= most);
        require(fits && descriptor.Width > 0, INVALID_VALUE)?;
        let [width, height, depth] = layout.extent;
        let longest = width.max(height).max(if layout.is_layered { 0 } else { depth });
        let count = mipmaps.unwrap_or(1).clamp(1, longest.ilog2() + 1);
        let levels = (0..count).map(|it| Level::new(descriptor, it)).collect::<Res<Vec<_>>>()?;
        let bytes = levels.iter().map(Level::bytes).sum();
        let is_deferred = descriptor.Flags & CUDA_ARRAY3D_DEFERRED_MAPPING != 0;
        let start = if is_deferred {
            self.space.take_window(bytes)?
        } else {
            self.allocate(Origin::Global, bytes)?
        };
        let handles = Vec::from_iter(levels.iter().map(|_| self.new_handle()));
        let handle = if mipmaps.is_some() { self.new_handle() } else { handles[0] };
        self.graphics.levels.extend(handles.iter().copied().zip(levels));
        self.place_levels(&handles, (!is_deferred).then_some(start));
        let array = Array { levels: handles, bytes, start, is_deferred, physical: None };
        self.graphics.arrays.insert(handle, array);
        Ok(handle)
    }

    pub(super) fn place_levels(&mut self, levels: &[usize], mut address: Option<u64>) {
        for handle in levels {
            if let Some(level) = self.graphics.levels.get_mut(handle) {
                level.address = address;
                address = address.map(|start| start + level.bytes());
            }
        }
    }

    fn take_memory_of(&mut self, handle: usize) -> Res {
        let array = self.array(handle)?;
        let physical = array.physical.take();
        let levels = array.levels.clone();
        match (self.level(levels[0])?.address, physical) {
            (None, _) => {}
            (Some(start), None) => {
                let region = self.allocation(start)?;
                self.free_now(&region);
            }
            (Some(start), Some(physical)) => {
                let name = self.name;
                self.remove_region(start, name);
                vmm::release(self, physical)?;
            }
        }
        self.place_levels(&levels, None);
        Ok(())
    }
}

pub(crate) fn create(
    c: &mut Call<'_>,
    out: Ptr<CUarray>,
    descriptor: Ptr<CUDA_ARRAY3D_DESCRIPTOR>,
) -> Res {
    out.check()?;
    out.put_handle(c.create_array(descriptor.get()?, None)?)
}

pub(crate) fn create_mipmapped(
    c: &mut Call<'_>,
    out: Ptr<CUmipmappedArray>,
    descriptor: Ptr<CUDA_ARRAY3D_DESCRIPTOR>,
    levels: u32,
) -> Res {
    out.check()?;
    out.put_handle(c.create_array(descriptor.get()?, Some(levels))?)
}

pub(crate) fn get_level(c: &mut Call<'_>, out: Ptr<CUarray>, handle: usize, level: u32) -> Res {
    out.put_handle(*c.array(handle)?.levels.get(level as usize).ok_or(INVALID_VALUE)?)
}

pub(crate) fn descriptor(
    c: &mut Call<'_>,
    out: Ptr<CUDA_ARRAY3D_DESCRIPTOR>,
    handle: usize,
) -> Res {
    out.put(c.level(handle)?.descriptor)
}

pub(crate) fn requirements(
    c: &mut Call<'_>,
    out: Ptr<CUDA_ARRAY_MEMORY_REQUIREMENTS>,
    handle: usize,
    device: i32,
) -> Res {
    const ALIGNMENT: usize = 64 << 10;
    c.device(device)?;
    let array = c.array(handle)?;
    require(array.is_deferred, INVALID_VALUE)?;
    let size = (array.bytes as usize).next_multiple_of(ALIGNMENT);
    out.put(CUDA_ARRAY_MEMORY_REQUIREMENTS { size, alignment: ALIGNMENT, ..Default::default() })
}

pub(crate) fn destroy(c: &mut Call<'_>, handle: usize) -> Res {
    let context = c.current()?;
    c.outside_capture()?;
    let status = c.drain(context);
    c.take_memory_of(handle)?;
    let array = c.graphics.arrays.remove(&handle).ok_or(INVALID_HANDLE)?;
    for level in array.levels {
        c.graphics.levels.remove(&level);
    }
    if array.is_deferred {
        c.space.give_window(array.start, array.bytes);
    }
    status
}

/// The change is made at once, so work that is still using the memory is reported.
pub(crate) fn map(
    c: &mut Call<'_>,
    changes: Ptr<CUarrayMapInfo>,
    count: u32,
    stream: usize,
) -> Res {
    let lane = c.lane(stream)?;
    c.captures.refuse_on(lane)?;
    let device = c.lane_device(lane)?;
    for change in changes.to_vec(count as usize)? {
        // SAFETY: each member of both unions is a handle, for which any bits will do.
        let (handle, physical) =
            unsafe { (change.resource.array.addr(), change.memHandle.memHandle) };
        let Array { bytes, start, is_deferred, .. } = *c.array(handle)?;
        require(is_deferred && change.deviceBitMask == 1 << device, INVALID_VALUE)?;
        if change.memOperationType == CUmemOperationType::CU_MEM_OPERATION_TYPE_UNMAP {
            require(physical == 0, INVALID_VALUE)?;
            c.take_memory_of(handle)?;
            continue;
        }
        if change.offset != 0 {
            return Err(c.unmodelled("arrays that share a tile pool"));
        }
        let pool = c.physical(physical)?;
        let suits = pool.is_tile_pool && pool.len >= bytes && pool.place == Place::Device(device);
        require(suits, INVALID_VALUE)?;
        pool.references += 1;
        let block = pool.block.clone();
        c.take_memory_of(handle)?;
        c.show(block, start, bytes, Origin::Global)?;
        let array = c.array(handle)?;
        array.physical = Some(physical);
        let levels = array.levels.clone();
        c.place_levels(&levels, Some(start));
    }
    c.queue(lane, Work::Marker)
}

pub(crate) fn copy(c: &mut Call<'_>, copy: Ptr<CUDA_MEMCPY3D>, stream: usize) -> Res {
    let copy = copy.get()?;
    let size = [copy.WidthInBytes, copy.Height, copy.Depth];
    let mut side = |kind, [host, device, array]: [u64; 3], rows: [usize; 2], at: [usize; 3]| {
        let (base, [pitch, height, depth]) = match kind {
            CUmemorytype::CU_MEMORYTYPE_ARRAY => {
                let level = c.level(array as usize)?;
                (level.address.ok_or(INVALID_VALUE)?, level.layout.copy_size())
            }
            CUmemorytype::CU_MEMORYTYPE_HOST => (host, [rows[0], rows[1], usize::MAX]),
            _ => (device, [rows[0], rows[1], usize::MAX]),
        };
        let fits =
            |axis: usize, len| at[axis].checked_add(size[axis]).is_some_and(|end| end <= len);
        require(fits(0, pitch) && fits(1, height) && fits(2, depth), INVALID_VALUE)?;
        if copy.Depth > 1 && copy.Height < height {
            return Err(c.unmodelled("a copy of parts of several slices"));
        }
        let address = base + ((at[2] * height + at[1]) * pitch + at[0]) as u64;
        let may_be_pageable = kind != CUmemorytype::CU_MEMORYTYPE_DEVICE;
        Ok(Side { address, pitch: pitch as u64, may_be_pageable, peer: None })
    };
    let target = side(
        copy.dstMemoryType,
        [copy.dstHost as u64, copy.dstDevice, copy.dstArray as u64],
        [copy.dstPitch, copy.dstHeight],
        [copy.dstXInBytes, copy.dstY, copy.dstZ],
    )?;
    let source = side(
        copy.srcMemoryType,
        [copy.srcHost as u64, copy.srcDevice, copy.srcArray as u64],
        [copy.srcPitch, copy.srcHeight],
        [copy.srcXInBytes, copy.srcY, copy.srcZ],
    )?;
    let row_bytes = copy.WidthInBytes as u64;
    let rows = (copy.Height * copy.Depth) as u64;
    let is_packed = [target.pitch, source.pitch] == [row_bytes; 2];
    let shape = if is_packed { Shape::line(row_bytes * rows) } else { Shape { row_bytes, rows } };
    c.copy(target, source, shape, Timing::On(stream))
}
