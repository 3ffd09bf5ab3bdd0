//! Texture and surface objects.

use std::ptr::{null, with_exposed_provenance_mut};

use cuda_sys::{
    CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION, CU_TRSF_NORMALIZED_COORDINATES,
    CU_TRSF_READ_AS_INTEGER, CUDA_RESOURCE_DESC, CUDA_TEXTURE_DESC, CUaddress_mode, CUfilter_mode,
    CUmipmappedArray, CUresourcetype, CUsurfObject, CUtexObject,
};

use super::{ArrayLevel, Channel, TexelFormat};
use crate::handle::{Destroy, Handle};
use crate::{Context, DevicePtr, Error, Result};

/// What a texture gives past its edges.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AddressMode {
    /// The nearest texel.
    #[default]
    Clamp,
    /// Zero.
    Border,
    /// The image again. It needs normalised coordinates.
    Wrap,
    /// The image's reflection. It needs normalised coordinates.
    Mirror,
}

/// How a texture is read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Sampler {
    is_linear: bool,
    address: AddressMode,
    is_normalized: bool,
    scales_integers: bool,
}

impl Sampler {
    /// Gives the texel that holds the point, in the nearest level.
    pub fn nearest() -> Self {
        Self::default()
    }

    /// Blends the texels around the point, and the two nearest levels. The weights have 8 bits.
    pub fn linear() -> Self {
        Self { is_linear: true, ..Self::default() }
    }

    /// Sets what lies past the edges, in every dimension.
    pub fn address_mode(self, address: AddressMode) -> Self {
        Self { address, ..self }
    }

    /// Makes coordinates run from 0 to 1, and not count texels. Mipmaps need this.
    pub fn normalized(self) -> Self {
        Self { is_normalized: true, ..self }
    }

    /// Gives integers of 8 or 16 bits as floats from 0 to 1, or from -1 if they are signed.
    pub fn integers_as_floats(self) -> Self {
        Self { scales_integers: true, ..self }
    }

    /// The driver accepts most of these, and samples in some other way.
    fn check(self, source: Source, format: TexelFormat) -> Result<()> {
        let is_float = matches!(format.channel, Channel::F16 | Channel::F32);
        let repeats = matches!(self.address, AddressMode::Wrap | AddressMode::Mirror);
        let is_fetch = Self { scales_integers: false, ..self } == Self::nearest();
        let problem = match source {
            Source::Linear { .. } if !is_fetch => {
                "a buffer of one dimension is fetched by index: use Sampler::nearest, or an array"
            }
            Source::Mipmap(_) if !self.is_normalized => "mipmaps need Sampler::normalized",
            _ if repeats && !self.is_normalized => "Wrap and Mirror need Sampler::normalized",
            _ if is_float => return Ok(()),
            _ if format.channel.size() == 4 && (self.is_linear || self.scales_integers) => {
                "integers of 32 bits are neither blended nor read as floats: use Sampler::nearest"
            }
            _ if self.is_linear && !self.scales_integers => {
                "only floats are blended: add Sampler::integers_as_floats"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(problem))
    }

    fn as_raw(self, source: Source) -> CUDA_TEXTURE_DESC {
        let address = match self.address {
            AddressMode::Clamp => CUaddress_mode::CU_TR_ADDRESS_MODE_CLAMP,
            AddressMode::Border => CUaddress_mode::CU_TR_ADDRESS_MODE_BORDER,
            AddressMode::Wrap => CUaddress_mode::CU_TR_ADDRESS_MODE_WRAP,
            AddressMode::Mirror => CUaddress_mode::CU_TR_ADDRESS_MODE_MIRROR,
        };
        let filter = if self.is_linear {
            CUfilter_mode::CU_TR_FILTER_MODE_LINEAR
        } else {
            CUfilter_mode::CU_TR_FILTER_MODE_POINT
        };
        let mut raw = CUDA_TEXTURE_DESC {
            addressMode: [address; 3],
            filterMode: filter,
            ..Default::default()
        };
        if self.is_normalized {
            raw.flags |= CU_TRSF_NORMALIZED_COORDINATES;
        }
        if !self.scales_integers {
            raw.flags |= CU_TRSF_READ_AS_INTEGER;
        }
        if let Source::Mipmap(_) = source {
            raw.flags |= CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION;
            raw.mipmapFilterMode = filter;
            // The last level of the largest mipmap.
            raw.maxMipmapLevelClamp = 15.0;
        }
        raw
    }
}

/// What a texture reads. It owns nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TextureSource(Source);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Level(ArrayLevel),
    Mipmap(usize),
    Linear { address: DevicePtr, len: usize },
    Pitched { address: DevicePtr, width: usize, height: usize, pitch: usize },
}

impl TextureSource {
    /// One level of an array.
    pub fn level(level: ArrayLevel) -> Self {
        Self(Source::Level(level))
    }

    pub(super) fn mipmap(raw: CUmipmappedArray) -> Self {
        Self(Source::Mipmap(raw.expose_provenance()))
    }

    /// `len` texels at a multiple of the device's `TextureAlignment`.
    pub fn linear(address: DevicePtr, len: usize) -> Self {
        Self(Source::Linear { address, len })
    }

    /// Rows of `width` texels from such an address, whose starts are `pitch` texels apart. That is a
    /// multiple of the device's `TexturePitchAlignment` in bytes.
    pub fn pitched(address: DevicePtr, width: usize, height: usize, pitch: usize) -> Self {
        Self(Source::Pitched { address, width, height, pitch })
    }
}

fn describe_level(level: ArrayLevel) -> CUDA_RESOURCE_DESC {
    let kind = CUresourcetype::CU_RESOURCE_TYPE_ARRAY;
    let mut raw = CUDA_RESOURCE_DESC { resType: kind, ..Default::default() };
    raw.res.array.hArray = level.as_raw();
    raw
}

impl Source {
    fn as_raw(self, format: TexelFormat) -> CUDA_RESOURCE_DESC {
        let mut raw = CUDA_RESOURCE_DESC::default();
        match self {
            Self::Level(level) => return describe_level(level),
            Self::Mipmap(array) => {
                raw.resType = CUresourcetype::CU_RESOURCE_TYPE_MIPMAPPED_ARRAY;
                raw.res.mipmap.hMipmappedArray = with_exposed_provenance_mut(array);
            }
            Self::Linear { address, len } => {
                raw.resType = CUresourcetype::CU_RESOURCE_TYPE_LINEAR;
                raw.res.linear.devPtr = address.as_raw();
                raw.res.linear.format = format.channel.as_raw();
                raw.res.linear.numChannels = format.channels;
                raw.res.linear.sizeInBytes = len.saturating_mul(format.size());
            }
            Self::Pitched { address, width, height, pitch } => {
                raw.resType = CUresourcetype::CU_RESOURCE_TYPE_PITCH2D;
                raw.res.pitch2D.devPtr = address.as_raw();
                raw.res.pitch2D.format = format.channel.as_raw();
                raw.res.pitch2D.numChannels = format.channels;
                raw.res.pitch2D.width = width;
                raw.res.pitch2D.height = height;
                raw.res.pitch2D.pitchInBytes = pitch.saturating_mul(format.size());
            }
        }
        raw
    }
}

/// What a kernel takes as a `cudaTextureObject_t`. Destroying it does not wait for that kernel.
#[derive(Debug)]
pub struct TextureObject {
    handle: Handle<RawTexture>,
}

/// What a kernel takes as a `cudaSurfaceObject_t`. Destroying it does not wait for that kernel.
#[derive(Debug)]
pub struct SurfaceObject {
    handle: Handle<RawSurface>,
}

#[derive(Debug, Clone, Copy)]
struct RawTexture(CUtexObject);

#[derive(Debug, Clone, Copy)]
struct RawSurface(CUsurfObject);

impl Destroy for RawTexture {
    unsafe fn destroy(self, context: &Context) -> Result<()> {
        // SAFETY: the caller owns the object and never uses it again.
        unsafe { call_in!(context, cuTexObjectDestroy(self.0)) }
    }
}

impl Destroy for RawSurface {
    unsafe fn destroy(self, context: &Context) -> Result<()> {
        // SAFETY: the caller owns the object and never uses it again.
        unsafe { call_in!(context, cuSurfObjectDestroy(self.0)) }
    }
}

impl TextureObject {
    handle_methods!();

    /// A texture over texels of `format`. A sampler that they cannot have is refused.
    ///
    /// # Safety
    /// The source is live, and is of `context`.
    pub unsafe fn create(
        context: &Context,
        TextureSource(source): TextureSource,
        format: TexelFormat,
        sampler: Sampler,
    ) -> Result<Self> {
        sampler.check(source, format)?;
        let resource = source.as_raw(format);
        let sampling = sampler.as_raw(source);
        let mut raw = 0;
        // SAFETY: the caller vouches for the source, and the object is ours alone.
        unsafe {
            call_in!(context, cuTexObjectCreate(&mut raw, &resource, &sampling, null()))?;
            Ok(Self { handle: Handle::owned(context, RawTexture(raw)) })
        }
    }

    /// The kernel's argument, which stays owned by `self`.
    pub fn as_raw(&self) -> CUtexObject {
        self.handle.raw().0
    }
}

impl SurfaceObject {
    handle_methods!();

    /// A surface over one level of a writable array.
    ///
    /// # Safety
    /// The level is live, and is of `context`.
    pub unsafe fn create(context: &Context, level: ArrayLevel) -> Result<Self> {
        let mut raw = 0;
        // SAFETY: the caller vouches for the level, and the object is ours alone.
        unsafe {
            call_in!(context, cuSurfObjectCreate(&mut raw, &describe_level(level)))?;
            Ok(Self { handle: Handle::owned(context, RawSurface(raw)) })
        }
    }

    /// The kernel's argument, which stays owned by `self`.
    pub fn as_raw(&self) -> CUsurfObject {
        self.handle.raw().0
    }
}
