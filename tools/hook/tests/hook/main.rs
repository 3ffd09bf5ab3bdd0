//! A program that links the hook, and calls the driver's functions by name as cudarc and PyTorch do.
#![cfg(target_os = "linux")]

mod cap;
mod captures;
mod crowd;
mod driver_calls;
mod program;
mod sleep;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod torch;

use ferrule_hook as _;
