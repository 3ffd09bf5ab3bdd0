//! Sharing between processes. Where it takes two, the other is this binary, run again.
#![cfg(target_os = "linux")]

mod devices;
mod events;
mod failures;
mod header;
mod ipc;
mod peer;
mod pools;
mod socket;
mod stored;
mod support;
mod virtual_buffers;
mod weights;
