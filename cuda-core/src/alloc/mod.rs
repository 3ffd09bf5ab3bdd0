//! Where buffers come from: the arena, pools, pinned and managed memory, virtual buffers, and
//! adaptors over any of them.

mod arena;
mod budget;
mod default;
mod host_backup;
mod metered;
mod pinned_cache;
pub(crate) mod plain;
mod pool;
mod pressure;
mod registered;
mod temporaries;
mod vmm;

pub use arena::{Arena, ArenaBuilder, GraphPool, GraphPoolBuilder};
pub(crate) use arena::{ArenaHandle, Core, GraphShare};
pub use budget::Budget;
pub(crate) use default::DefaultResource;
pub use host_backup::HostBackup;
pub use metered::{Metered, MeteredStats};
pub use pinned_cache::PinnedCache;
pub use plain::{PlainDevice, PlainManaged, PlainPinned};
pub(crate) use pool::PoolState;
pub use pool::{CapDecided, CapUndecided, CurrentPool, Pool, PoolBuilder};
pub use pressure::{OnPressure, Pressure, Relief};
pub use registered::Registered;
pub(crate) use temporaries::Temporaries;
pub use vmm::{Growth, PagePool, PagePoolBuilder, VirtualBuffer, VirtualBufferBuilder};
