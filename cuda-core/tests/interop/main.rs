//! Sharing memory with other libraries.

#[cfg(feature = "cublas")]
mod captured_calls;
#[cfg(feature = "dlpack")]
mod dlpack_bridge;
#[cfg(feature = "dlpack")]
mod dlpack_export;
#[cfg(feature = "dlpack")]
mod dlpack_import;
#[cfg(feature = "dlpack")]
mod dlpack_streams;
mod failures;
mod foreign;
#[cfg(feature = "nccl")]
mod nccl;
#[cfg(feature = "dlpack")]
mod peer;
mod per_thread;
mod pointers;
#[cfg(feature = "cudarc")]
mod with_cudarc;
