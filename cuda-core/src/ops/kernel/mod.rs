//! Loading kernels, and launching them with their buffers in order.

mod argument;
mod function;
mod grid;
mod image;
mod launch;
mod limits;
mod module;
mod stored;
mod tensor_map;

pub use argument::{ArgumentList, Indirect, KernelArgument, KernelArguments};
pub(crate) use argument::{PassToKernel, Passed};
pub use function::Kernel;
pub use grid::Grid;
#[cfg(feature = "link-objects")]
pub(super) use image::packed;
pub(super) use image::{Format as ImageFormat, HOW_TO_LINK, Image, is_packed, linking_advice};
pub use module::Module;
pub(crate) use stored::StoredLaunch;
pub use tensor_map::{TensorArgument, TensorElement, TensorMap, TensorMapBuilder};
