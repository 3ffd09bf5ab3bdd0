#![doc = include_str!("../README.md")]
#![cfg(target_os = "linux")]

mod blocks;
mod call_site;
mod control;
mod driver_api;
mod failure;
mod graph_pools;
mod heap;
mod hook;
mod lanes;
mod pending;
mod record;
mod settings;
mod torch;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cuda_core::{Error, ErrorKind, MemoryStats, Result, SleepContents};
use hook::Hook;

/// Waits for each device, and gives all the hook's memory back to it. Addresses are kept.
///
/// Nothing checks the program's kernels or copies, so call this only while no thread queues work or
/// captures a graph. The next allocation on a device wakes it, as [`wake`] does.
pub fn sleep(contents: SleepContents) -> Result<()> {
    Hook::get()?.heaps().try_for_each(|heap| heap.sleep(contents))
}

/// Puts memory behind the program's buffers again.
///
/// # Errors
/// [`ErrorKind::OutOfMemory`] if a device is too full. It stays asleep, and a later call may succeed.
pub fn wake() -> Result<()> {
    Hook::get()?.heaps().try_for_each(|heap| heap.arena().wake())
}

/// Releases idle memory, without waiting for any work, and says how many bytes that was.
pub fn trim() -> Result<usize> {
    Hook::get()?.heaps().map(|heap| heap.trim()).sum()
}

/// The figures of the device at `ordinal`, once the program has allocated on it.
pub fn stats(ordinal: usize) -> Option<MemoryStats> {
    let heap = Hook::started()?.heaps().find(|heap| heap.ordinal() == ordinal)?;
    Some(heap.arena().stats())
}

/// Writes the file that `FERRULE_RECORD` names, as happens anyway when the program exits.
pub fn write_record() -> Result<()> {
    record::write(Hook::get()?)
}

/// A panic is caught before it reaches the program, which goes on calling us.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
