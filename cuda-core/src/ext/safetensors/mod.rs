//! Loading [safetensors](https://huggingface.co/docs/safetensors) checkpoints into frozen tensors.
//!
//! A [`Checkpoint`] lists the tensors, and selects or slices them. A [`Loader`] loads them into any
//! resource. [`Weights`] have memory of their own, which wakes from the files and can be shared.
//!
//! ```no_run
//! use cuda_core::safetensors::Loader;
//!
//! # let stream = cuda_core::Device::open(0)?.new_stream()?;
//! let tensors = Loader::new(&stream)
//!     .on_progress(|done, total| eprint!("\r{}%", 100 * done / total.max(1)))
//!     .load("models/gpt2")?;
//! let embedding = &tensors["wte.weight"];
//! println!("{:?} of {:?}", embedding.shape(), embedding.dtype());
//! let elements = embedding.elements::<f32>()?;
//! # Ok::<(), cuda_core::Error>(())
//! ```

mod checkpoint;
mod folder;
mod gather;
mod header;
mod host;
mod index;
mod info;
mod json;
mod loader;
mod names;
mod read;
mod shard;
#[cfg(target_os = "linux")]
mod share;
mod slice;
mod source;
mod store;
mod tensor;
mod weights;

pub use ::safetensors::Dtype;
pub use checkpoint::Checkpoint;
pub use info::TensorInfo;
pub use loader::Loader;
pub use slice::Selection;
pub use source::CheckpointSource;
pub use tensor::Tensor;
pub use weights::{Weights, WeightsBuilder};
