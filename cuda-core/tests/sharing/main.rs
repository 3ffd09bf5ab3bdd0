//! Memory that many streams and caches share. These tests count calls and bytes, never time.
#![cfg(target_os = "linux")]

mod checked;
mod costs;
mod driver_needs;
mod finished;
mod handles;
mod host_limit;
mod integrated;
mod many_blocks;
mod many_streams;
mod misses;
mod peaks;
mod plentiful;
mod random;
mod reclaim;
mod results;
mod stress;
mod support;
mod survivors;
