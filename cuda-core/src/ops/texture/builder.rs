//! Describing an array, and making it.

use std::fmt;
use std::marker::PhantomData;

use cuda_driver::ArrayLayout;

use super::{Array, Texel};
use crate::alloc::Budget;
use crate::base::{Error, ErrorKind, MIB, Result};
use crate::context::Need;
use crate::runtime::Stream;
use crate::sleep::{ARRAY, ArrayMemory, tile_pool};

/// The driver packs arrays of up to half a page together, and gives others whole pages.
const PAGE: usize = 2 * MIB;
/// The bytes and rows of the smallest tile, to which the driver pads each level.
const TILE: [usize; 2] = [64, 8];

/// The options of an [`Array`].
#[must_use]
pub struct ArrayBuilder<'a, T> {
    stream: &'a Stream,
    shape: Vec<usize>,
    layers: Option<usize>,
    levels: usize,
    is_writable: bool,
    is_remappable: bool,
    budget: Option<Budget<()>>,
    texel: PhantomData<T>,
}

impl<T: Texel> Array<T> {
    /// Starts to describe an array on `stream`'s device. The shape is `[width]`, `[height, width]` or
    /// `[depth, height, width]`.
    pub fn builder<'a>(stream: &'a Stream, shape: &[usize]) -> ArrayBuilder<'a, T> {
        ArrayBuilder {
            stream,
            shape: shape.to_vec(),
            layers: None,
            levels: 1,
            is_writable: false,
            is_remappable: false,
            budget: None,
            texel: PhantomData,
        }
    }
}

impl<T: Texel> ArrayBuilder<'_, T> {
    /// Makes it a stack of images of one or two dimensions, which are never blended with each other.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers: Some(layers), ..self }
    }

    /// Gives it mipmaps: this many levels in all, each half the size of the last, rounded down.
    pub fn levels(self, levels: usize) -> Self {
        Self { levels, ..self }
    }

    /// Lets kernels write it, through surfaces. Copies write any array.
    pub fn writable(self) -> Self {
        Self { is_writable: true, ..self }
    }

    /// Lets it [`Sleep`](crate::Sleep) while graphs hold it. It then takes whole pages of 2 MiB, and the
    /// driver cannot checkpoint the process while it exists.
    pub fn remappable(self) -> Self {
        Self { is_remappable: true, ..self }
    }

    /// Counts its [memory](Array::memory_size) against `budget` until it has been freed, as a buffer's.
    pub fn budget<R>(self, budget: &Budget<R>) -> Self {
        Self { budget: Some(budget.over(())), ..self }
    }

    /// Makes the array, whose texels are unspecified.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for a shape that the device cannot sample, and
    /// [`ErrorKind::OutOfMemory`] if the device or the budget has no room.
    pub fn build(self) -> Result<Array<T>> {
        let layout = self.layout()?;
        let stream = self.stream.for_allocation()?;
        let gpu = stream.gpu();
        let built = gpu.enter_and_call(|_| {
            let memory = if self.is_remappable {
                let create = |it: &_| cuda_driver::Array::create_unmapped(it, layout);
                let raw = gpu.with_recovery(Need::unknown(ARRAY), create)?;
                let page = tile_pool(gpu).granularity(gpu.driver())?;
                ArrayMemory::new(gpu, layout, raw.memory_size()?.next_multiple_of(page), Some(raw))
            } else {
                ArrayMemory::new(gpu, layout, padded_size(layout), None)
            };
            Array::new(stream, memory, self.budget.as_ref())
        });
        built.map_err(|error| self.explain(error))
    }

    fn layout(&self) -> Result<ArrayLayout> {
        let refuse = |problem: &str| Err(Error::invalid(format!("{self:?}: {problem}")));
        let extent = match (self.shape.as_slice(), self.layers) {
            (shape, layers) if shape.contains(&0) || layers == Some(0) => {
                return refuse("an array cannot be empty");
            }
            (&[width], layers) => [width, 0, layers.unwrap_or(0)],
            (&[height, width], layers) => [width, height, layers.unwrap_or(0)],
            (&[depth, height, width], None) => [width, height, depth],
            _ => return refuse("an array has one to three dimensions, or one or two with layers"),
        };
        let most = self.shape.iter().fold(1, |most, len| most.max(len.ilog2() as usize + 1));
        if !(1..=most).contains(&self.levels) {
            return refuse(&format!("that shape has 1 to {most} levels"));
        }
        Ok(ArrayLayout {
            format: T::FORMAT,
            extent,
            is_layered: self.layers.is_some(),
            levels: self.levels as u32,
            is_writable: self.is_writable,
        })
    }

    /// All else has been checked, so the driver's bare refusal is of the size.
    fn explain(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::InvalidArgument => error.about(format_args!(
                "{self:?} is past the device's limits, which are its MaximumTexture and \
                 MaximumSurface attributes"
            )),
            _ => error,
        }
    }
}

/// About what the driver takes for an array with memory of its own. It does not say.
fn padded_size(layout: ArrayLayout) -> usize {
    let padded = |len: usize, unit: usize| len.div_ceil(unit).saturating_mul(unit);
    let levels = (0..layout.levels).map(|level| {
        let [width, height, depth] = layout.level(level).copy_size();
        padded(width, TILE[0]).saturating_mul(padded(height, TILE[1])).saturating_mul(depth)
    });
    let bytes = levels.fold(0, usize::saturating_add);
    if bytes > PAGE / 2 { padded(bytes, PAGE) } else { bytes }
}

impl<T> fmt::Debug for ArrayBuilder<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an array of shape {:?}", self.shape)?;
        self.layers.iter().try_for_each(|layers| write!(f, " with {layers} layers"))?;
        write!(f, " in {} levels", self.levels)
    }
}
