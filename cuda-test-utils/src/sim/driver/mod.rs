//! The driver's functions, a topic to a module. `table` says which symbol each one serves.

pub(crate) mod attributes;
mod capture;
pub(crate) mod checkpoint;
pub(crate) mod context;
mod copy;
mod device;
pub(crate) mod event;
mod fill;
pub(crate) mod function;
pub(crate) mod graph;
pub(crate) mod graph_memory;
pub(crate) mod graph_node;
mod graph_params;
pub(crate) mod graph_query;
pub(crate) mod graphics;
pub(crate) mod green;
mod launch;
mod linear;
pub(crate) mod log;
pub(crate) mod managed;
pub(crate) mod module;
mod peer;
mod pointer;
pub(crate) mod pool;
mod pool_options;
pub(crate) mod share;
mod stream;
mod table;
mod tensor_map;
mod version;
pub(crate) mod vmm;

pub(crate) use table::{is_modelled, resolve};
pub(crate) use version::works_before_init;

/// What nearly every handler needs.
mod prelude {
    pub(super) use std::ffi::{c_char, c_void};
    pub(super) use std::sync::Arc;

    pub(super) use cuda_sys::*;

    pub(super) use crate::sim::abi::Ptr;
    pub(super) use crate::sim::call::Call;
    pub(super) use crate::sim::code::*;
    pub(super) use crate::sim::model::block::{Block, Piece};
    pub(super) use crate::sim::model::history::Mode;
    pub(super) use crate::sim::model::memory::{Engine, Grants, Origin, Place, Region};
    pub(super) use crate::sim::model::order::{LaneId, Point};
    pub(super) use crate::sim::model::work::Work;
    pub(super) use crate::sim::{Capability, DriverVersion, FindingKind};
}
