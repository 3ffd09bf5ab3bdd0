//! Tensor maps: what the tensor memory accelerator (TMA) is told about a tensor.

use std::ffi::c_void;

use cuda_sys::{
    CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave,
    CUtensorMapL2promotion, CUtensorMapSwizzle,
};

use crate::{Context, DevicePtr, Result, Version};

/// One more than the driver allows, so that it sees a rank that is too high, and reads no further.
const ROOM: usize = 6;

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named after its type")]
pub enum TensorType {
    U8,
    U16,
    U32,
    I32,
    U64,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

/// How a tile's rows are shuffled over the banks of shared memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Swizzle {
    /// Not at all.
    #[default]
    None,
    /// In spans of 32 bytes.
    Bytes32,
    /// In spans of 64 bytes.
    Bytes64,
    /// In spans of 128 bytes.
    Bytes128,
}

/// How a tensor's channels are sliced in memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interleave {
    /// Not at all.
    #[default]
    None,
    /// In slices of 16 bytes, as in NC/8HWC8.
    Bytes16,
    /// In slices of 32 bytes, as in NC/16HWC16.
    Bytes32,
}

/// How much the L2 cache fetches for each request.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum L2Promotion {
    /// No more than is asked for.
    #[default]
    None,
    /// 64 bytes.
    Bytes64,
    /// 128 bytes.
    Bytes128,
    /// 256 bytes.
    Bytes256,
}

/// What one load or store moves. Lists are innermost first.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorWindow {
    /// A box with these sides.
    Tiled(Vec<u32>),
    /// A column of pixels, for a convolution.
    Im2col {
        /// Where the pixels begin in each spatial dimension, from the first element.
        lower: Vec<i32>,
        /// Where they end, from the last element.
        upper: Vec<i32>,
        /// The channels of each pixel.
        channels: u32,
        /// The pixels of a column.
        pixels: u32,
    },
}

/// A tensor in the driver's terms. Lists are innermost first.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorLayout {
    /// The type of the elements.
    pub element: TensorType,
    /// The length of each dimension.
    pub extents: Vec<u64>,
    /// The stride in bytes of each dimension but the innermost.
    pub strides: Vec<u64>,
    /// The step from one element of a window to the next, in each dimension. Without an
    /// interleave, the hardware ignores the first.
    pub steps: Vec<u32>,
    /// What one load or store moves.
    pub window: TensorWindow,
    /// How the channels are sliced.
    pub interleave: Interleave,
    /// How a window is laid out in shared memory.
    pub swizzle: Swizzle,
    /// How much the L2 cache fetches.
    pub l2_promotion: L2Promotion,
    /// Whether what lies outside the tensor reads as NaN, and not as zero.
    pub fills_with_nan: bool,
}

/// The 128 bytes that a kernel takes as a `CUtensorMap`. It owns nothing.
#[derive(Debug, Clone, Copy)]
pub struct TensorMap(CUtensorMap);

impl TensorType {
    /// The size of an element in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    fn as_raw(self) -> CUtensorMapDataType {
        use CUtensorMapDataType as Raw;
        match self {
            Self::U8 => Raw::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            Self::U16 => Raw::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            Self::U32 => Raw::CU_TENSOR_MAP_DATA_TYPE_UINT32,
            Self::I32 => Raw::CU_TENSOR_MAP_DATA_TYPE_INT32,
            Self::U64 => Raw::CU_TENSOR_MAP_DATA_TYPE_UINT64,
            Self::I64 => Raw::CU_TENSOR_MAP_DATA_TYPE_INT64,
            Self::F16 => Raw::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            Self::Bf16 => Raw::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            Self::F32 => Raw::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            Self::F64 => Raw::CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
        }
    }
}

impl TensorLayout {
    /// A layout with steps of 1, and none of the options.
    pub fn new(
        element: TensorType,
        extents: Vec<u64>,
        strides: Vec<u64>,
        window: TensorWindow,
    ) -> Self {
        let (steps, fills_with_nan) = (vec![1; extents.len()], false);
        let (interleave, swizzle, l2_promotion) = Default::default();
        Self {
            element,
            extents,
            strides,
            steps,
            window,
            interleave,
            swizzle,
            l2_promotion,
            fills_with_nan,
        }
    }

    /// The bytes from the tensor's first to past its last, or `u64::MAX` if they are more.
    pub fn byte_extent(&self) -> u64 {
        let innermost = match self.interleave {
            Interleave::None => self.element.size() as u64,
            Interleave::Bytes16 => 16,
            Interleave::Bytes32 => 32,
        };
        let strides = [&innermost].into_iter().chain(&self.strides);
        let spans = self.extents.iter().zip(strides);
        let spans = spans.map(|(extent, &stride)| extent.saturating_sub(1).saturating_mul(stride));
        spans.fold(innermost, u64::saturating_add)
    }

    fn options(
        &self,
    ) -> (CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill)
    {
        use {CUtensorMapFloatOOBfill as F, CUtensorMapInterleave as I};
        use {CUtensorMapL2promotion as L, CUtensorMapSwizzle as S};
        let interleave = match self.interleave {
            Interleave::None => I::CU_TENSOR_MAP_INTERLEAVE_NONE,
            Interleave::Bytes16 => I::CU_TENSOR_MAP_INTERLEAVE_16B,
            Interleave::Bytes32 => I::CU_TENSOR_MAP_INTERLEAVE_32B,
        };
        let swizzle = match self.swizzle {
            Swizzle::None => S::CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes32 => S::CU_TENSOR_MAP_SWIZZLE_32B,
            Swizzle::Bytes64 => S::CU_TENSOR_MAP_SWIZZLE_64B,
            Swizzle::Bytes128 => S::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let promotion = match self.l2_promotion {
            L2Promotion::None => L::CU_TENSOR_MAP_L2_PROMOTION_NONE,
            L2Promotion::Bytes64 => L::CU_TENSOR_MAP_L2_PROMOTION_L2_64B,
            L2Promotion::Bytes128 => L::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            L2Promotion::Bytes256 => L::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        };
        let fill = match self.fills_with_nan {
            true => F::CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA,
            false => F::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        };
        (interleave, swizzle, promotion, fill)
    }
}

/// A list that is too short ends in zeros.
fn padded<T: Copy + Default>(list: &[T]) -> [T; ROOM] {
    std::array::from_fn(|index| list.get(index).copied().unwrap_or_default())
}

impl TensorMap {
    /// Describes the tensor at `address`. Needs compute capability 9.0.
    pub fn encode(context: &Context, layout: &TensorLayout, address: DevicePtr) -> Result<Self> {
        let mut map = Self(CUtensorMap::default());
        let (element, rank) = (layout.element.as_raw(), layout.extents.len().min(ROOM) as u32);
        let (extents, strides) = (padded(&layout.extents), padded(&layout.strides));
        let (steps, address) = (padded(&layout.steps), address.as_host::<c_void>());
        let (interleave, swizzle, promotion, fill) = layout.options();
        let (extents, strides, steps) = (extents.as_ptr(), strides.as_ptr(), steps.as_ptr());
        // SAFETY: the map is writable and aligned, and each list has at least `rank` entries.
        unsafe {
            match &layout.window {
                TensorWindow::Tiled(sides) => call_in!(
                    context,
                    cuTensorMapEncodeTiled(
                        &mut map.0,
                        element,
                        rank,
                        address,
                        extents,
                        strides,
                        padded(sides).as_ptr(),
                        steps,
                        interleave,
                        swizzle,
                        promotion,
                        fill,
                    )
                ),
                TensorWindow::Im2col { lower, upper, channels, pixels } => call_in!(
                    context,
                    cuTensorMapEncodeIm2col(
                        &mut map.0,
                        element,
                        rank,
                        address,
                        extents,
                        strides,
                        padded(lower).as_ptr(),
                        padded(upper).as_ptr(),
                        *channels,
                        *pixels,
                        steps,
                        interleave,
                        swizzle,
                        promotion,
                        fill,
                    )
                ),
            }?;
        }
        let architecture = || Ok(context.device().compute_capability()?.major);
        map.mend(context.driver().version(), layout.byte_extent(), architecture)?;
        Ok(map)
    }

    /// On Blackwell, drivers up to CUDA 13.3 set a bit that makes a tensor under 128 KiB fault
    /// unless it is dense. NVIDIA's release notes for driver 595 say to clear it.
    fn mend(
        &mut self,
        driver: Version,
        bytes: u64,
        architecture: impl FnOnce() -> Result<u32>,
    ) -> Result<()> {
        if bytes < 128 << 10 && driver < Version::new(13, 4) && (10..=12).contains(&architecture()?)
        {
            self.0.opaque[1] &= !(1 << 21);
        }
        Ok(())
    }

    /// The map as a kernel's argument.
    pub fn as_words(&self) -> &[u64; 16] {
        &self.0.opaque
    }
}

static_assertions::const_assert_eq!(align_of::<TensorMap>(), 128);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_small_tensors_on_blackwell_under_older_drivers_lose_the_bit() {
        let loses_bit = |driver, bytes, architecture| {
            let mut map = TensorMap(CUtensorMap { opaque: [u64::MAX; 16] });
            map.mend(driver, bytes, || Ok(architecture)).unwrap();
            assert_eq!(map.as_words().map(|word| word | 1 << 21), [u64::MAX; 16]);
            map.as_words()[1] != u64::MAX
        };
        let (old, new) = (Version::new(13, 3), Version::new(13, 4));
        assert!(loses_bit(old, (128 << 10) - 1, 10) && loses_bit(old, 16, 12));
        assert!(!loses_bit(old, 128 << 10, 10));
        assert!(!loses_bit(old, 16, 9) && !loses_bit(new, 16, 10));
    }
}
