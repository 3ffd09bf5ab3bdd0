//! Copies, fills and launches, and the modules and compiler behind those.

mod compile;
mod flag;
mod kernel;
mod managed;
mod reach;
mod texture;
mod transfer;

#[cfg(feature = "compile-cache")]
pub use compile::{CompileCache, CompileCacheStats};
pub use compile::{CompileError, Compiled, Compiler, Linker, Program, Target};
pub use flag::Flag;
pub(crate) use flag::{CapturedFlags, FlagUse, Offer};
#[cfg(target_os = "linux")]
pub(crate) use kernel::Passed;
pub(crate) use kernel::StoredLaunch;
pub use kernel::{
    ArgumentList, Grid, Indirect, Kernel, KernelArgument, KernelArguments, Module, TensorArgument,
    TensorElement, TensorMap, TensorMapBuilder,
};
pub(crate) use reach::{Engine, Operand, Route};
pub(crate) use texture::Objects;
pub use texture::{
    Array, ArrayBuilder, ArrayView, ArrayViewMut, Surface, Texel, Texture, TextureBuffer,
};
pub use transfer::{CopyThreads, DownloadFuture, Rows};
