//! Tensor maps, which describe a tensor to the tensor memory accelerator (TMA).

mod builder;
mod rules;

use std::fmt;
use std::marker::PhantomData;

pub use builder::TensorMapBuilder;
use bytemuck::Pod;
use cuda_driver::{TensorLayout, TensorType};

use super::argument::{PassToKernel, Passed};
use crate::base::Result;
use crate::memory::{Use, View, ViewMut};

/// An element that a tensor map can describe: an integer of up to 64 bits, or a float. With the
/// feature `half`, `f16` and `bf16` are too. This trait is sealed.
pub trait TensorElement: Pod + Typed {}

#[expect(unnameable_types, reason = "it seals a public trait")]
pub trait Typed {
    #[doc(hidden)]
    const TYPE: TensorType;
}

macro_rules! elements {
    ($($element:ty => $name:ident),*) => {$(
        impl TensorElement for $element {}
        impl Typed for $element {
            const TYPE: TensorType = TensorType::$name;
        }
    )*};
}

elements!(u8 => U8, i8 => U8, u16 => U16, i16 => U16, u32 => U32, i32 => I32, u64 => U64, i64 => I64);
elements!(f32 => F32, f64 => F64);
#[cfg(feature = "half")]
elements!(half::f16 => F16, half::bf16 => Bf16);

/// The layout of a tensor, and the window in which a kernel loads or stores it. It has no address,
/// so one map serves any number of buffers. Needs compute capability 9.0.
///
/// Lists are outermost first, as in NumPy. The kernel gives its coordinates innermost first.
///
/// ```
/// use cuda_core::{Swizzle, TensorMap};
/// # let stream = cuda_test_utils::stream();
/// let map = TensorMap::tiled(&[100, 200], &[16, 32]).swizzle(Swizzle::Bytes128).build()?;
/// let (x, mut y) = (stream.zeros::<f32>(100 * 200)?, stream.zeros::<f32>(100 * 200)?);
/// # if stream.device().compute_capability()?.major < 9 { return Ok(()) }
/// // For a kernel that takes two `const __grid_constant__ CUtensorMap`.
/// let arguments = (map.over(&x)?, map.over_mut(&mut y)?);
/// assert!(map.over(x.slice(4..)?).unwrap_err().to_string().contains("80000 bytes"));
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct TensorMap<T> {
    layout: TensorLayout,
    element: PhantomData<fn() -> T>,
}

/// A [`TensorMap`] over a view, as a kernel's argument. The launch is ordered as a read or a write
/// of that view's buffer, and a graph keeps the buffer.
pub struct TensorArgument<'a> {
    encoded: cuda_driver::TensorMap,
    tensor: View<'a, u8>,
    usage: Use,
}

impl<T: TensorElement> TensorMap<T> {
    /// The argument for a kernel that loads from `tensor`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument) if the view is too short
    /// for the map, or does not begin at a multiple of 16 bytes (32 with that interleave).
    pub fn over<'a>(&self, tensor: impl Into<View<'a, T>>) -> Result<TensorArgument<'a>> {
        self.encode(tensor.into(), Use::Read)
    }

    /// Like [`TensorMap::over`], for a kernel that stores too.
    ///
    /// The hardware stores 16 bytes at a time, so a row that ends short of that is written on into
    /// its padding. The view must have the last row's padding too.
    pub fn over_mut<'a>(&self, tensor: impl Into<ViewMut<'a, T>>) -> Result<TensorArgument<'a>> {
        self.encode(tensor.into().into_view(), Use::Write)
    }

    fn encode<'a>(&self, tensor: View<'a, T>, usage: Use) -> Result<TensorArgument<'a>> {
        rules::check_memory(&self.layout, tensor.start(), tensor.byte_len(), usage)?;
        let context = tensor.allocation().origin().device().context();
        let encoded = cuda_driver::TensorMap::encode(context, &self.layout, tensor.start())?;
        Ok(TensorArgument { encoded, tensor: tensor.cast()?, usage })
    }
}

impl PassToKernel for TensorArgument<'_> {
    fn passed(&self) -> Passed<'_> {
        let bytes = bytemuck::bytes_of(self.encoded.as_words());
        Passed::memory(self.tensor, self.usage).described_by(bytes, "a tensor map")
    }
}

impl fmt::Debug for TensorArgument<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorArgument({:?} of {:?})", self.usage, self.tensor)
    }
}
