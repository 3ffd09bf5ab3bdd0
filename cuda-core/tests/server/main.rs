//! The library as a server uses it: many threads, streams and graphs over the same buffers.
#![cfg(target_os = "linux")]

mod callbacks;
mod costs;
mod full_cap;
mod hooks;
mod late_drops;
mod mixed;
mod operations;
mod overlap;
mod random;
mod remapping;
mod replays;
mod requests;
#[path = "../../examples/soak/serving/mod.rs"]
mod serving;
mod shared_capture;
mod sleep;
mod sleep_apart;
mod support;
mod waiting;
