//! Arrays, their memory, and copies to and from them.

use std::ptr::null_mut;

use cuda_sys::{
    CUDA_ARRAY_MEMORY_REQUIREMENTS, CUDA_ARRAY3D_DEFERRED_MAPPING, CUDA_MEMCPY3D, CUarray,
    CUarrayMapInfo, CUmemHandleType, CUmemOperationType, CUmemorytype, CUmipmappedArray,
    CUresourcetype,
};

use super::{ArrayLayout, TextureSource};
#[cfg(target_os = "linux")]
use crate::checkpoint_guard::NoCheckpoint;
use crate::handle::{Destroy, Handle};
use crate::{Context, DevicePtr, Error, PhysicalMemory, Result, Stream};

/// Texels in a layout that only the driver knows. Destroying it waits for all work on the device.
///
/// ```
/// use cuda_driver::{Array, ArrayLayout, Channel, TexelFormat};
///
/// # let device = cuda_test_utils::device();
/// # let context = device.context();
/// let format = TexelFormat { channel: Channel::F32, channels: 4 };
/// let layout =
///     ArrayLayout { format, extent: [64, 32, 0], is_layered: false, levels: 3, is_writable: true };
/// let array = Array::create(context, layout)?;
/// assert!(array.level(2).is_ok() && array.level(3).is_err());
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Debug)]
pub struct Array {
    handle: Handle<RawArray>,
    #[cfg(target_os = "linux")]
    _no_checkpoint: Option<NoCheckpoint>,
}

static_assertions::assert_impl_all!(Array: Send, Sync);

/// A mipmapped array has lower limits on its extent, so one level is never made as that.
#[derive(Debug, Clone, Copy)]
enum RawArray {
    Plain(CUarray),
    Mipmapped(CUmipmappedArray),
}

impl Destroy for RawArray {
    unsafe fn destroy(self, context: &Context) -> Result<()> {
        // SAFETY: the caller owns the array and never uses it again.
        unsafe {
            match self {
                Self::Plain(raw) => call_in!(context, cuArrayDestroy(raw)),
                Self::Mipmapped(raw) => call_in!(context, cuMipmappedArrayDestroy(raw)),
            }
        }
    }
}

/// One level of an array. Like a [`DevicePtr`], it owns nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ArrayLevel(pub(super) usize);

impl ArrayLevel {
    pub(super) fn from_raw(raw: CUarray) -> Self {
        Self(raw.expose_provenance())
    }

    /// The raw handle.
    pub fn as_raw(self) -> CUarray {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// A box in a level. Each list has bytes along a row, then rows, then slices or layers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ArrayRegion {
    /// The level that holds it.
    pub level: ArrayLevel,
    /// Its first corner.
    pub start: [usize; 3],
    /// Its sides, none of which is zero.
    pub size: [usize; 3],
}

impl ArrayRegion {
    fn as_copy(self) -> CUDA_MEMCPY3D {
        let [width, height, depth] = self.size;
        CUDA_MEMCPY3D { WidthInBytes: width, Height: height, Depth: depth, ..Default::default() }
    }
}

impl Array {
    handle_methods!();

    /// An array with memory of its own.
    pub fn create(context: &Context, layout: ArrayLayout) -> Result<Self> {
        Self::with_flags(context, layout, 0)
    }

    /// An array that has no memory until [`Stream::map_array`] gives it some. While it exists, the
    /// process cannot be checkpointed.
    pub fn create_unmapped(context: &Context, layout: ArrayLayout) -> Result<Self> {
        Self::with_flags(context, layout, CUDA_ARRAY3D_DEFERRED_MAPPING)
    }

    fn with_flags(context: &Context, layout: ArrayLayout, flags: u32) -> Result<Self> {
        context.driver().check_process()?;
        #[cfg(target_os = "linux")]
        let _no_checkpoint =
            (flags == CUDA_ARRAY3D_DEFERRED_MAPPING).then(NoCheckpoint::new).transpose()?;
        let mut descriptor = layout.as_raw();
        descriptor.Flags |= flags;
        // SAFETY: the pointers are valid, and the array is ours alone.
        unsafe {
            let raw = if layout.levels == 1 {
                let mut raw = null_mut();
                call_in!(context, cuArray3DCreate_v2(&mut raw, &descriptor))?;
                RawArray::Plain(raw)
            } else {
                let mut raw = null_mut();
                call_in!(context, cuMipmappedArrayCreate(&mut raw, &descriptor, layout.levels))?;
                RawArray::Mipmapped(raw)
            };
            Ok(Self {
                handle: Handle::owned(context, raw),
                #[cfg(target_os = "linux")]
                _no_checkpoint,
            })
        }
    }

    /// The bytes that an array from [`Array::create_unmapped`] needs.
    pub fn memory_size(&self) -> Result<usize> {
        let context = self.context();
        let device = context.device().as_raw();
        let mut needs = CUDA_ARRAY_MEMORY_REQUIREMENTS::default();
        // SAFETY: the array is live, and `needs` is writable.
        unsafe {
            match self.handle.raw() {
                RawArray::Plain(raw) => {
                    call_in!(context, cuArrayGetMemoryRequirements(&mut needs, raw, device))
                }
                RawArray::Mipmapped(raw) => call_in!(
                    context,
                    cuMipmappedArrayGetMemoryRequirements(&mut needs, raw, device)
                ),
            }?;
        }
        Ok(needs.size)
    }

    /// One of its levels, which lasts as long as `self`.
    pub fn level(&self, level: u32) -> Result<ArrayLevel> {
        match self.handle.raw() {
            RawArray::Plain(raw) if level == 0 => Ok(ArrayLevel::from_raw(raw)),
            RawArray::Plain(_) => Err(Error::invalid(format!("the array has no level {level}"))),
            RawArray::Mipmapped(array) => {
                let mut raw = null_mut();
                // SAFETY: the array is live, and `raw` is writable.
                unsafe {
                    call_in!(self.context(), cuMipmappedArrayGetLevel(&mut raw, array, level))?;
                }
                Ok(ArrayLevel::from_raw(raw))
            }
        }
    }

    /// All of its levels, for a texture.
    pub fn as_source(&self) -> TextureSource {
        match self.handle.raw() {
            RawArray::Plain(raw) => TextureSource::level(ArrayLevel::from_raw(raw)),
            RawArray::Mipmapped(raw) => TextureSource::mipmap(raw),
        }
    }
}

impl Stream {
    /// Puts `memory` behind an array from [`Array::create_unmapped`], or with `None` takes it away.
    /// The array's textures and surfaces stay valid.
    ///
    /// # Safety
    /// The memory is a [tile pool](crate::PhysicalProperties::tile_pool) of the array's size or more,
    /// and outlives its place there. No work uses the array while it has none.
    pub unsafe fn map_array(&self, array: &Array, memory: Option<&PhysicalMemory>) -> Result<()> {
        self.context().check_driver_of(array.context())?;
        let ordinal = self.context().device().id().ordinal() as u32;
        let mut change = CUarrayMapInfo {
            memOperationType: CUmemOperationType::CU_MEM_OPERATION_TYPE_UNMAP,
            memHandleType: CUmemHandleType::CU_MEM_HANDLE_TYPE_GENERIC,
            deviceBitMask: 1u32.checked_shl(ordinal).unwrap_or(0),
            ..Default::default()
        };
        if let Some(memory) = memory {
            change.memOperationType = CUmemOperationType::CU_MEM_OPERATION_TYPE_MAP;
            change.memHandle.memHandle = memory.as_raw();
        }
        match array.handle.raw() {
            RawArray::Plain(raw) => {
                change.resourceType = CUresourcetype::CU_RESOURCE_TYPE_ARRAY;
                change.resource.array = raw;
            }
            RawArray::Mipmapped(raw) => {
                change.resourceType = CUresourcetype::CU_RESOURCE_TYPE_MIPMAPPED_ARRAY;
                change.resource.mipmap = raw;
            }
        }
        // SAFETY: the handles are live, and the caller vouches for the work.
        unsafe { call_in!(self.context(), cuMemMapArrayAsync(&mut change, 1, self.as_raw())) }
    }

    /// Queues a copy of packed texels, from any kind of memory.
    ///
    /// # Safety
    /// As [`Stream::copy`]. The level is of this stream's context.
    pub unsafe fn copy_to_array(&self, from: DevicePtr, to: ArrayRegion) -> Result<()> {
        let copy = CUDA_MEMCPY3D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcDevice: from.as_raw(),
            srcPitch: to.size[0],
            srcHeight: to.size[1],
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_ARRAY,
            dstArray: to.level.as_raw(),
            dstXInBytes: to.start[0],
            dstY: to.start[1],
            dstZ: to.start[2],
            ..to.as_copy()
        };
        // SAFETY: the caller vouches for both sides.
        unsafe { call_in!(self.context(), cuMemcpy3DAsync_v2(&copy, self.as_raw())) }
    }

    /// Queues a copy that packs the texels, to any kind of memory.
    ///
    /// # Safety
    /// As [`Stream::copy_to_array`].
    pub unsafe fn copy_from_array(&self, from: ArrayRegion, to: DevicePtr) -> Result<()> {
        let copy = CUDA_MEMCPY3D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_ARRAY,
            srcArray: from.level.as_raw(),
            srcXInBytes: from.start[0],
            srcY: from.start[1],
            srcZ: from.start[2],
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstDevice: to.as_raw(),
            dstPitch: from.size[0],
            dstHeight: from.size[1],
            ..from.as_copy()
        };
        // SAFETY: the caller vouches for both sides.
        unsafe { call_in!(self.context(), cuMemcpy3DAsync_v2(&copy, self.as_raw())) }
    }
}
