//! Stream ordering.
//!
//! Every allocation has a home stream. Use there costs one comparison, of the [`FastPathStream`](fast_path::FastPathStream), and
//! notes the stream's epoch. Everything else goes through a [`Tracker`], which exists only once it is
//! needed, and has a ticket for each stream that has used the memory since it was last written.
//!
//! Waits are queued when a conflict arises, not when the earlier use was made. Between direct uses
//! that is sound because a write holds `&mut`, and views stay on one thread: every earlier use is
//! queued by then. A replay borrows nothing, so the [`replay_lock`] keeps it apart from them.

mod access;
mod accesses;
mod attributes;
mod branches;
mod captured;
mod contents;
mod fast_path;
mod groups;
mod handover;
mod holdings;
mod host;
mod loan;
#[cfg(all(test, loom))]
mod loom_models;
mod peer_uses;
mod readers;
mod replay_lock;
mod replays;
mod resource;
mod retired;
mod spilling;
mod submission;
mod temporaries;
mod token;
mod tracker;
mod use_log;
mod users;

pub(crate) use access::Access;
pub(crate) use branches::{EdgeStart, LastUses, Segments};
pub(crate) use captured::{Captured, CapturedUses, OpenBody};
pub(crate) use contents::note_discard;
pub(crate) use holdings::{Holdings, Mappings};
pub(crate) use loan::Loan;
pub(crate) use peer_uses::{Engine, PeerUse, PeerUses};
pub(crate) use replay_lock::ReplayLock;
pub(crate) use replays::Replays;
pub(crate) use resource::Resource;
pub(crate) use token::Token;
pub(crate) use tracker::{Liveness, Tracker};
pub(crate) use use_log::{Runs, UseLog};
pub(crate) use users::NodeNumber;

use crate::base::{Error, ErrorKind};

/// What an operation does to memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Use {
    Read,
    Write,
}

impl Use {
    fn conflicts_with(self, other: Use) -> bool {
        self.max(other) == Use::Write
    }
}

/// Why some memory cannot be used at present, by a replay or in any other way.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Blocked(pub(crate) ErrorKind, pub(crate) &'static str);

impl From<Blocked> for Error {
    fn from(Blocked(kind, reason): Blocked) -> Self {
        Self::of(kind, reason)
    }
}
