//! Test CUDA memory code without a GPU, and keep uncapped pools out of a test suite.
//!
//! | Part | Feature | For |
//! |---|---|---|
//! | Fixtures: `rig`, `device`, `stream`, `pool`, `pinned_pool`, `current_pool` | `driver` | Tests that fail on leaks, races and errors in drops |
//! | `Latch`, `fail_each_call`, `isolated` | `driver` | Pending work, failure paths, child processes |
//! | `kernels` | `driver` | Small kernels that run on a GPU and on the simulator |
//! | `sim`, `TestDriver` | `sim` | The simulated driver |
//! | `trace` | `trace` | Reading and replaying allocation traces |
//! | `lint` | `lint` | Finding uncapped and default pools in source code |
//! | `require!`, `skip` | | Skips that are reported |
//!
//! The default feature, `driver`, includes `sim`. Both need Linux.

#[cfg(feature = "lint")]
pub mod lint;
mod skip;
#[cfg(feature = "trace")]
pub mod trace;

#[cfg(all(feature = "sim", target_os = "linux"))]
pub mod sim;
#[cfg(all(feature = "sim", target_os = "linux"))]
mod test_driver;

#[cfg(all(feature = "driver", target_os = "linux"))]
mod executor;
#[cfg(all(feature = "driver", target_os = "linux"))]
mod fixtures;
#[cfg(all(feature = "driver", target_os = "linux"))]
mod heap;
#[cfg(all(feature = "driver", target_os = "linux"))]
pub mod kernels;
#[cfg(all(feature = "driver", target_os = "linux"))]
mod process;

pub use skip::{TestOutcome, skip};
#[cfg(all(feature = "sim", target_os = "linux"))]
pub use test_driver::TestDriver;
#[cfg(all(feature = "driver", target_os = "linux"))]
pub use {
    executor::block_on,
    fixtures::{
        DEFAULT_CAP, Fixture, Latch, Rig, Sweep, current_pool, device, fail_each_call, pinned_pool,
        pool, rig, stream,
    },
    heap::{CountingAllocator, heap_allocations},
    process::isolated,
};
