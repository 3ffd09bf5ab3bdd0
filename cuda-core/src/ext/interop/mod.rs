//! Sharing memory and streams with other libraries in this process.
//!
//! | Library | Use |
//! |---|---|
//! | cudarc | The module `cudarc`, behind the feature of that name |
//! | PyTorch, CuPy, JAX | The module `dlpack`, behind the feature of that name |
//! | Vulkan | The module `external`, on Linux |
//! | OpenGL | The module [`opengl`] |
//! | Any other | [`Device::adopt_stream`](crate::Device::adopt_stream), [`Stream::acquire`](crate::Stream::acquire) and [`with_foreign`] |

#[cfg(feature = "cudarc")]
pub mod cudarc;
#[cfg(feature = "dlpack")]
pub mod dlpack;
#[cfg(target_os = "linux")]
pub mod external;
mod foreign;
#[cfg(feature = "nccl")]
mod group;
pub mod opengl;
mod pointers;

pub use foreign::with_foreign;
pub use pointers::{Classified, classify};
