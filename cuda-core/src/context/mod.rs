//! A device's shared state, its queues, how far each has got, and what waits to be released.

mod biased;
mod caches;
mod deferred_calls;
mod device_state;
mod diagnosis;
mod driver_state;
mod drop_queue;
mod entered;
mod fallible;
mod flag_holds;
mod gate;
mod generation;
mod green;
mod host;
mod ledger;
mod leftovers;
#[cfg(all(test, loom))]
mod loom_models;
mod marking;
mod parked;
mod peers;
mod pending;
mod probe;
mod queue;
mod recovery;
mod spare;
mod splits;
mod teardown;
mod ticket;
mod timeline;

pub(crate) use biased::BiasedLock;
pub(crate) use caches::{Account, Cache, Label, push_weak};
pub(crate) use deferred_calls::DeferredCalls;
pub(crate) use device_state::{DeviceState, WeakDeviceState};
pub(crate) use driver_state::DriverState;
pub(crate) use drop_queue::{DriverLink, DropWatcher, Drops};
pub(crate) use entered::Entered;
pub(crate) use fallible::Fallible;
pub(crate) use gate::{Activity, Gate, IfAsleep, InProgress, Pass, Phase};
pub(crate) use generation::Generation;
pub(crate) use green::Green;
pub(crate) use host::{HostClaim, HostLink, LARGE_ON_HOST};
pub(crate) use ledger::LedgerEntry;
#[cfg(all(test, loom))]
pub(crate) use loom_models::{ModelStream, model};
pub(crate) use parked::{Parked, ParkedItem, last_of_each_stream, most_run_ahead};
pub(crate) use pending::{PATIENCE, Pending, first_pending, wait_briefly, wait_for_all};
pub use probe::AddressSpace;
pub(crate) use probe::pool_addresses;
pub(crate) use queue::{CaptureFlag, Queue, Role};
pub(crate) use recovery::Need;
pub(crate) use spare::{KeepsSpares, SpareLock, SparesOpen};
pub(crate) use splits::{Split, SplitPart};
pub(crate) use teardown::{Blocking, DeferredDrop, Teardown};
pub(crate) use ticket::{Progress, StreamId, Ticket, Tickets};
pub(crate) use timeline::Timeline;
