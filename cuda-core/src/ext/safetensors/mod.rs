//! Loading [safetensors](https://huggingface.co/docs/safetensors) checkpoints into frozen tensors.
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
mod header;
mod index;
mod json;
mod loader;
mod names;
mod tensor;

pub use ::safetensors::Dtype;
pub use loader::Loader;
pub use tensor::Tensor;
