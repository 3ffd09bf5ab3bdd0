//! Errors, locks and counters. Nothing here calls the driver.

mod alarm;
mod backoff;
mod cap;
mod close;
mod epoch;
mod error;
mod fair_lock;
mod file;
mod hook;
mod kind;
mod lock;
mod oom;
mod rank;
pub(crate) mod sync;
mod trace;

pub(crate) use alarm::wake_at;
pub(crate) use backoff::Backoff;
pub(crate) use cap::Cap;
pub(crate) use close::{close, close_late, report_drop_error};
pub(crate) use epoch::Epoch;
pub use error::{Error, ErrorKind, Rejected, Result};
pub(crate) use fair_lock::{
    Conflicts, FairGuard, FairLock, FairRwLock, HoldId, Precedence, RwGuard,
};
pub(crate) use file::{read_at, write_at};
pub(crate) use hook::{call_hook, is_in_hook};
pub use kind::MemoryKind;
pub(crate) use lock::{Guard, Mutex};
pub use oom::{
    AddressHolder, Holder, MemoryHolder, MemoryReport, MemoryStats, OutOfMemory, OutOfMemoryCause,
    Site, Usage,
};
pub(crate) use oom::{BudgetVerdict, Evidence, OtherProcesses, Refuser, Shortage};
pub(crate) use rank::{HeldRank, Rank, holds_leaf_lock, holds_lock};
pub(crate) use sync::{TaskKey, ThreadKey};
pub(crate) use trace::slow_path;

/// Bytes in a kibibyte.
pub const KIB: usize = 1 << 10;
/// Bytes in a mebibyte.
pub const MIB: usize = 1 << 20;
/// Bytes in a gibibyte.
pub const GIB: usize = 1 << 30;
