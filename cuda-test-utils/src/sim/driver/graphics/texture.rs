//! Texture and surface objects.

use cuda_driver::{ArrayLayout, Channel, TexelFormat};

use crate::sim::driver::prelude::*;

const ALIGNMENT: u64 = 512;
const PITCH_ALIGNMENT: usize = 32;
const LONGEST_LINEAR: usize = 1 << 28;
const LARGEST_PITCHED: [usize; 2] = [131_072, 65000];

/// A surface is a texture with the default description.
#[derive(Clone)]
pub(crate) struct Texture {
    pub(crate) source: Source,
    pub(crate) description: CUDA_TEXTURE_DESC,
    pub(crate) device: usize,
}

#[derive(Clone)]
pub(crate) enum Source {
    /// By handle, since their memory may change.
    Levels(Vec<usize>),
    Memory {
        address: u64,
        layout: ArrayLayout,
        pitch: usize,
    },
}

pub(super) fn decode_format(format: CUarray_format, channels: u32) -> Res<TexelFormat> {
    let channel = match format {
        CUarray_format::CU_AD_FORMAT_UNSIGNED_INT8 => Channel::U8,
        CUarray_format::CU_AD_FORMAT_SIGNED_INT8 => Channel::I8,
        CUarray_format::CU_AD_FORMAT_UNSIGNED_INT16 => Channel::U16,
        CUarray_format::CU_AD_FORMAT_SIGNED_INT16 => Channel::I16,
        CUarray_format::CU_AD_FORMAT_UNSIGNED_INT32 => Channel::U32,
        CUarray_format::CU_AD_FORMAT_SIGNED_INT32 => Channel::I32,
        CUarray_format::CU_AD_FORMAT_HALF => Channel::F16,
        CUarray_format::CU_AD_FORMAT_FLOAT => Channel::F32,
        _ => return Err(INVALID_VALUE),
    };
    require(matches!(channels, 1 | 2 | 4), INVALID_VALUE)?;
    Ok(TexelFormat { channel, channels })
}

fn in_memory(address: u64, format: TexelFormat, extent: [usize; 3], pitch: usize) -> Res<Source> {
    require(address.is_multiple_of(ALIGNMENT) && extent[0] > 0, INVALID_VALUE)?;
    let layout = ArrayLayout { format, extent, is_layered: false, levels: 1, is_writable: false };
    Ok(Source::Memory { address, layout, pitch })
}

impl Call<'_> {
    fn source(
        &mut self,
        CUDA_RESOURCE_DESC { resType, res, .. }: CUDA_RESOURCE_DESC,
    ) -> Res<Source> {
        // SAFETY: the caller has filled in the member that the type names.
        unsafe {
            match resType {
                CUresourcetype::CU_RESOURCE_TYPE_ARRAY => {
                    let handle = res.array.hArray.addr();
                    self.level(handle).map(|_| Source::Levels(vec![handle]))
                }
                CUresourcetype::CU_RESOURCE_TYPE_MIPMAPPED_ARRAY => Ok(Source::Levels(
                    self.array(res.mipmap.hMipmappedArray.addr())?.levels.clone(),
                )),
                CUresourcetype::CU_RESOURCE_TYPE_LINEAR => {
                    let line = res.linear;
                    let format = decode_format(line.format, line.numChannels)?;
                    let len = line.sizeInBytes / format.size();
                    require(len <= LONGEST_LINEAR, INVALID_VALUE)?;
                    in_memory(line.devPtr, format, [len, 0, 0], len * format.size())
                }
                CUresourcetype::CU_RESOURCE_TYPE_PITCH2D => {
                    let rows = res.pitch2D;
                    let format = decode_format(rows.format, rows.numChannels)?;
                    let pitch = rows.pitchInBytes;
                    let fits = rows.width <= LARGEST_PITCHED[0].min(pitch / format.size())
                        && (1..=LARGEST_PITCHED[1]).contains(&rows.height);
                    require(fits && pitch.is_multiple_of(PITCH_ALIGNMENT), INVALID_VALUE)?;
                    in_memory(rows.devPtr, format, [rows.width, rows.height, 0], pitch)
                }
                _ => Err(INVALID_VALUE),
            }
        }
    }

    fn add_texture(
        &mut self,
        out: Ptr<u64>,
        source: Source,
        description: CUDA_TEXTURE_DESC,
    ) -> Res {
        let context = self.current()?;
        let device = self.device_of(context)?;
        out.check()?;
        let handle = self.new_object();
        self.graphics.textures.insert(handle, Texture { source, description, device });
        out.put(handle as u64)
    }
}

pub(crate) fn create(
    c: &mut Call<'_>,
    out: Ptr<u64>,
    resource: Ptr<CUDA_RESOURCE_DESC>,
    description: Ptr<CUDA_TEXTURE_DESC>,
    view: Ptr<CUDA_RESOURCE_VIEW_DESC>,
) -> Res {
    if !view.is_null() {
        return Err(c.unmodelled("resource views"));
    }
    let source = c.source(resource.get()?)?;
    c.add_texture(out, source, description.get()?)
}

pub(crate) fn create_surface(
    c: &mut Call<'_>,
    out: Ptr<u64>,
    resource: Ptr<CUDA_RESOURCE_DESC>,
) -> Res {
    let source = c.source(resource.get()?)?;
    let Source::Levels(levels) = &source else { return Err(INVALID_VALUE) };
    require(levels.len() == 1 && c.level(levels[0])?.layout.is_writable, INVALID_VALUE)?;
    c.add_texture(out, source, CUDA_TEXTURE_DESC::default())
}

pub(crate) fn destroy(c: &mut Call<'_>, handle: u64) -> Res {
    c.current()?;
    c.destroy_object("texture or surface", handle as usize)?;
    c.graphics.textures.remove(&(handle as usize));
    Ok(())
}
