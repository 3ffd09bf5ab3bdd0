//! Compiling CUDA C++ at run time, with NVRTC, and linking it with nvJitLink.

#[cfg(feature = "compile-cache")]
mod cache;
mod clashes;
mod compiled;
mod compiler;
mod cuda_header;
mod error;
mod find;
mod headers;
mod linker;
mod locate;
mod program;
mod target;
mod units;

#[cfg(feature = "compile-cache")]
pub use cache::{CompileCache, CompileCacheStats};
pub use compiled::Compiled;
pub use compiler::Compiler;
pub use error::CompileError;
pub use linker::Linker;
pub use program::Program;
pub use target::Target;
