//! Describing a tensor outermost first, and turning that into the driver's terms.

use std::marker::PhantomData;

use cuda_driver::{Interleave, L2Promotion, Swizzle, TensorLayout, TensorWindow};

use super::rules::{self, broken};
use super::{TensorElement, TensorMap};
use crate::base::Result;

/// The options of a [`TensorMap`], from [`TensorMap::tiled`] or [`TensorMap::im2col`].
#[derive(Debug, Clone)]
#[must_use]
pub struct TensorMapBuilder<T> {
    layout: TensorLayout,
    /// In elements, outermost first.
    strides: Option<Vec<usize>>,
    element: PhantomData<fn() -> T>,
}

fn innermost_first<T: Copy>(list: &[T]) -> Vec<T> {
    list.iter().rev().copied().collect()
}

impl<T: TensorElement> TensorMap<T> {
    /// A tensor of 1 to 5 dimensions, moved in tiles with these sides. What a tile covers outside
    /// the tensor loads as zeros, and is left out of a store: see [`TensorMap::over_mut`].
    pub fn tiled(shape: &[usize], tile: &[u32]) -> TensorMapBuilder<T> {
        TensorMapBuilder::new(shape, TensorWindow::Tiled(innermost_first(tile)))
    }

    /// A batch of images, laid out as NWC, NHWC or NDHWC, and loaded `pixels` at a time with
    /// `channels` of each.
    ///
    /// The pixels are those of a box. For each spatial dimension, `corners` says how far that begins
    /// from the first pixel, and ends from the last: `(-1, -1)` for a filter of 3 with padding of 1.
    pub fn im2col(
        shape: &[usize],
        corners: &[(i32, i32)],
        channels: u32,
        pixels: u32,
    ) -> TensorMapBuilder<T> {
        let (lower, upper) = corners.iter().rev().copied().unzip();
        TensorMapBuilder::new(shape, TensorWindow::Im2col { lower, upper, channels, pixels })
    }
}

impl<T: TensorElement> TensorMapBuilder<T> {
    fn new(shape: &[usize], window: TensorWindow) -> Self {
        let extents = shape.iter().rev().map(|&extent| extent as u64).collect();
        let layout = TensorLayout::new(T::TYPE, extents, Vec::new(), window);
        Self { layout, strides: None, element: PhantomData }
    }

    /// The stride of each dimension in elements, of which the last is 1. By default it is dense.
    pub fn strides(self, strides: &[usize]) -> Self {
        Self { strides: Some(strides.to_vec()), ..self }
    }

    /// Moves every `n`th element of the window, from 1 to 8, in each dimension. Without an
    /// interleave the last step must be 1, since the hardware has none there.
    pub fn steps(mut self, steps: &[u32]) -> Self {
        self.layout.steps = innermost_first(steps);
        self
    }

    /// Shuffles the window in shared memory, against bank conflicts.
    pub fn swizzle(mut self, swizzle: Swizzle) -> Self {
        self.layout.swizzle = swizzle;
        self
    }

    /// Says that the channels are sliced. The innermost dimension then counts slices.
    pub fn interleave(mut self, interleave: Interleave) -> Self {
        self.layout.interleave = interleave;
        self
    }

    /// Has the L2 cache fetch more than each request asks for.
    pub fn l2_promotion(mut self, promotion: L2Promotion) -> Self {
        self.layout.l2_promotion = promotion;
        self
    }

    /// Loads NaN, and not zero, from outside a tensor of floats.
    pub fn fill_with_nan(mut self) -> Self {
        self.layout.fills_with_nan = true;
        self
    }

    /// Checks the description. It needs no GPU.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument), naming the broken rule.
    pub fn build(mut self) -> Result<TensorMap<T>> {
        self.layout.strides = self.byte_strides()?;
        rules::check(&self.layout)?;
        Ok(TensorMap { layout: self.layout, element: PhantomData })
    }

    fn byte_strides(&self) -> Result<Vec<u64>> {
        let rank = self.layout.extents.len();
        let size = size_of::<T>() as u64;
        let Some(strides) = &self.strides else {
            let innermost = rules::slice_bytes(&self.layout).unwrap_or(size);
            let spans = self.layout.extents.iter().scan(innermost, |bytes, &extent| {
                *bytes = bytes.saturating_mul(extent);
                Some(*bytes)
            });
            return Ok(spans.take(rank.saturating_sub(1)).collect());
        };
        if strides.len() != rank || strides.last() != Some(&1) {
            return Err(broken(format_args!(
                "it takes a stride for each of its {rank} dimensions, and the last is 1; got {strides:?}"
            )));
        }
        Ok(strides.iter().rev().skip(1).map(|&it| size.saturating_mul(it as u64)).collect())
    }
}
