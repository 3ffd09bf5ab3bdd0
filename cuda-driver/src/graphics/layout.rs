//! What an array holds.

use cuda_sys::{
    CUDA_ARRAY3D_DESCRIPTOR, CUDA_ARRAY3D_LAYERED, CUDA_ARRAY3D_SURFACE_LDST, CUarray_format,
};

use crate::{Error, Result};

/// The type of each channel of a texel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named after its type")]
pub enum Channel {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F16,
    F32,
}

/// The type of an array's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TexelFormat {
    /// The type of each channel.
    pub channel: Channel,
    /// One, two or four.
    pub channels: u32,
}

/// An array in the driver's terms.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ArrayLayout {
    /// The type of the elements.
    pub format: TexelFormat,
    /// The width, height and depth in texels. A dimension that it lacks is zero.
    pub extent: [usize; 3],
    /// Whether the depth is a number of layers.
    pub is_layered: bool,
    /// The number of mipmap levels. The driver makes fewer if the extent has too few halvings.
    pub levels: u32,
    /// Whether it may have surfaces.
    pub is_writable: bool,
}

impl Channel {
    const ALL: [Self; 8] =
        [Self::U8, Self::I8, Self::U16, Self::I16, Self::U32, Self::I32, Self::F16, Self::F32];

    /// The size in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
        }
    }

    pub(super) fn as_raw(self) -> CUarray_format {
        match self {
            Self::U8 => CUarray_format::CU_AD_FORMAT_UNSIGNED_INT8,
            Self::I8 => CUarray_format::CU_AD_FORMAT_SIGNED_INT8,
            Self::U16 => CUarray_format::CU_AD_FORMAT_UNSIGNED_INT16,
            Self::I16 => CUarray_format::CU_AD_FORMAT_SIGNED_INT16,
            Self::U32 => CUarray_format::CU_AD_FORMAT_UNSIGNED_INT32,
            Self::I32 => CUarray_format::CU_AD_FORMAT_SIGNED_INT32,
            Self::F16 => CUarray_format::CU_AD_FORMAT_HALF,
            Self::F32 => CUarray_format::CU_AD_FORMAT_FLOAT,
        }
    }
}

impl TexelFormat {
    /// The size of a texel in bytes.
    pub fn size(self) -> usize {
        self.channel.size() * self.channels as usize
    }
}

impl ArrayLayout {
    /// The layout of one level. Each halves the last, rounding down, and has as many layers.
    #[must_use]
    pub fn level(self, level: u32) -> Self {
        let halve = |len: usize| len.checked_shr(level).unwrap_or(0).max(len.min(1));
        let [width, height, depth] = self.extent;
        let depth = if self.is_layered { depth } else { halve(depth) };
        Self { extent: [halve(width), halve(height), depth], levels: 1, ..self }
    }

    /// The first level as a copy sees it: the bytes of a row, the rows of a slice, and the slices.
    pub fn copy_size(self) -> [usize; 3] {
        let [width, height, depth] = self.extent;
        [width.saturating_mul(self.format.size()), height.max(1), depth.max(1)]
    }

    pub(super) fn as_raw(self) -> CUDA_ARRAY3D_DESCRIPTOR {
        let layered = if self.is_layered { CUDA_ARRAY3D_LAYERED } else { 0 };
        let writable = if self.is_writable { CUDA_ARRAY3D_SURFACE_LDST } else { 0 };
        CUDA_ARRAY3D_DESCRIPTOR {
            Width: self.extent[0],
            Height: self.extent[1],
            Depth: self.extent[2],
            Format: self.format.channel.as_raw(),
            NumChannels: self.format.channels,
            Flags: layered | writable,
        }
    }

    pub(super) fn from_raw(raw: CUDA_ARRAY3D_DESCRIPTOR) -> Result<Self> {
        let channel = Channel::ALL.into_iter().find(|channel| channel.as_raw() == raw.Format);
        let channel = channel.ok_or_else(|| {
            Error::invalid(format!("array format {:#x} is not of plain channels", raw.Format.0))
        })?;
        Ok(Self {
            format: TexelFormat { channel, channels: raw.NumChannels },
            extent: [raw.Width, raw.Height, raw.Depth],
            is_layered: raw.Flags & CUDA_ARRAY3D_LAYERED != 0,
            levels: 1,
            is_writable: raw.Flags & CUDA_ARRAY3D_SURFACE_LDST != 0,
        })
    }
}
