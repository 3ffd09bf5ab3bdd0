//! Devices, streams, events and buffers.

mod contexts;
mod copies;
mod devices;
mod dropped_flags;
mod errors;
mod failures;
mod flags;
mod fork;
mod frozen;
mod held_streams;
mod limits;
mod neighbours;
mod ordering;
mod pipelines;
mod reopening;
mod resources;
mod split;
mod streams;
mod truncate;
mod views;
