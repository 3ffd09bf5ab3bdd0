//! A simulated CUDA driver, for testing GPU memory code without a GPU.
//!
//! A [`Machine`] sits behind the `cuda-sys` function table, so everything above it runs
//! unchanged. Its streams run late, it refuses what the real driver refuses, and it reports what
//! the real one lets pass: races, use after free, unmapping under pending work, and leaks.
//!
//! ```
//! use cuda_test_utils::sim::{LeakKind, Machine};
//!
//! let machine = Machine::builder().memory(1 << 30).build();
//! let api = machine.api();
//! let (mut context, mut address) = (std::ptr::null_mut(), 0);
//! // SAFETY: each pointer is to a live variable of the right type.
//! unsafe {
//!     api.cuInit(0)?;
//!     api.cuDevicePrimaryCtxRetain(&mut context, 0)?;
//!     api.cuCtxSetCurrent(context)?;
//!     api.cuMemAlloc_v2(&mut address, 4096)?;
//! }
//! assert_eq!(machine.usage().device_memory, 4096);
//! assert!(machine.leaks().iter().any(|leak| leak.kind == LeakKind::DeviceMemory));
//! # Ok::<(), cuda_sys::MissingSymbol>(())
//! ```

mod abi;
mod builder;
mod call;
mod call_log;
mod code;
mod driver;
mod image;
mod launch;
mod machine;
mod model;
mod other_api;
mod report;
mod sampling;
mod stand_in;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use builder::{Capability, DriverVersion, MachineBuilder};
pub use call_log::{CallLog, CallRecord};
pub use launch::Launch;
pub use machine::Machine;
pub use report::{Finding, FindingKind, Leak, LeakKind, Usage};
pub use sampling::SampledTexture;
pub use stand_in::Touch;

/// A test that has panicked must still be able to tear down and read its findings.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
