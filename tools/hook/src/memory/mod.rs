//! The program's device memory.
//!
//! All that can sleep is physical memory in the [`Ledger`]: what the program creates itself, what
//! stands in for `cuMemAlloc`'s, and the chunks of the arenas that serve small and stream-ordered
//! requests. The rest is left to the driver, and is only counted, in [`Charges`].

mod account;
mod arena_driver;
mod backup;
mod blocks;
mod charges;
mod eviction;
mod graph_pools;
mod heap;
mod job_table;
mod lanes;
mod ledger;
mod linear;
mod pending;
mod pools;
mod shortage;

pub(crate) use account::Account;
pub(crate) use backup::host_bytes;
pub(crate) use blocks::{Block, Blocks};
pub(crate) use charges::{Charged, Charges};
pub(crate) use graph_pools::{GraphPools, PoolId};
pub(crate) use heap::{ArenaKind, Heap};
pub(crate) use lanes::{Lane, ProgramStream};
pub(crate) use ledger::{Ledger, Owner};
pub(crate) use linear::{Backing, Linear, LinearInfo, Linears};
pub(crate) use pools::{Pool, PoolKey, Pools};
