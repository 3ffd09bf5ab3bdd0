//! Where buffers come from, besides the arena: pools, pinned and managed memory, virtual buffers, and
//! adaptors over any of them.

mod budget;
mod default;
mod metered;
mod pinned_cache;
pub(crate) mod plain;
mod pool;
mod pressure;
mod registered;
mod vmm;

pub use budget::Budget;
pub(crate) use budget::{AccountId, BudgetAccount, Held, Hold, Holding, Taker};
pub(crate) use default::DefaultResource;
pub use metered::{Metered, MeteredStats};
pub use pinned_cache::PinnedCache;
pub use plain::{PlainDevice, PlainManaged, PlainPinned};
pub(crate) use pool::PoolState;
pub use pool::{CapDecided, CapUndecided, CurrentPool, Pool, PoolBuilder};
pub use pressure::{OnPressure, Pressure, Relief};
pub use registered::Registered;
pub use vmm::{Growth, PagePool, PagePoolBuilder, VirtualBuffer, VirtualBufferBuilder};
