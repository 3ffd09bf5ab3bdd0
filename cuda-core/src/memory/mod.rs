//! Allocations, buffers and views, and the order between their uses.

mod allocation;
mod bound;
mod buffer;
mod devices;
mod free;
mod frozen;
mod host;
mod listener;
mod order;
mod owners;
mod resource;
mod split;
mod truncate;
mod view;

pub use allocation::{Allocation, Deallocate};
pub(crate) use allocation::{Extent, Readiness};
pub(crate) use bound::Release;
pub use buffer::Buffer;
pub(crate) use buffer::{byte_size, element_methods};
pub(crate) use devices::Devices;
pub(crate) use free::{FreeWhen, Freed, Owner, follow, work_elsewhere};
pub use frozen::Frozen;
pub(crate) use listener::FreeListener;
pub(crate) use order::{
    Access, Blocked, Captured, Holdings, Liveness, Loan, OpenBody, ReplayLock, Replays, Resource,
    Runs, Token, Use, note_discard,
};
pub(crate) use order::{CapturedUses, EdgeStart, LastUses, Mappings, NodeNumber, Segments};
pub(crate) use order::{Engine, PeerUse, PeerUses};
pub(crate) use owners::Leases;
pub use resource::MemoryResource;
pub(crate) use split::Whole;
pub use view::{View, ViewMut};
