#![doc = include_str!("../README.md")]
#![cfg(all(
    target_os = "linux",
    target_env = "gnu",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]

mod attach;
mod calls;
mod children;
mod contexts;
mod control;
mod failure;
mod gate;
mod gpu;
mod hook;
mod ipc;
mod memory;
mod process;
mod record;
mod settings;
mod sleep;
mod tags;
mod torch;

use std::sync::{Mutex, MutexGuard, PoisonError};

use control::{DeviceStats, call};
pub use cuda_core::{Error, ErrorKind, MemoryStats, Result, SleepContents};
use ferrule_control::{Discard, SleepOptions, is_tag_name};

/// Waits for the program's work, and gives its memory back to the devices. Addresses are kept, and
/// other threads need not stop first.
///
/// With [`SleepContents::Save`], the next work wakes it. [`SleepContents::Discard`] loses what is
/// tagged or stream-ordered, and then only [`wake`] does: other threads' work waits, and this one's fails.
///
/// # Errors
/// [`ErrorKind::OutOfMemory`] if the host cannot hold the contents, and [`ErrorKind::Capture`] if this
/// thread is capturing a graph. The program stays awake.
pub fn sleep(contents: SleepContents) -> Result<()> {
    sleep_with(if contents == SleepContents::Save { Discard::Nothing } else { Discard::All })
}

/// Like [`sleep`], and loses only the contents with one of these [tags](with_tag).
pub fn sleep_discarding(tags: &[&str]) -> Result<()> {
    let names = tags.iter().map(|name| checked(name).map(str::to_owned)).collect::<Result<_>>()?;
    sleep_with(if tags.is_empty() { Discard::Nothing } else { Discard::Tags(names) })
}

fn sleep_with(discard: Discard) -> Result<()> {
    call(&format!("sleep{}", SleepOptions { discard, releases_context: false })).map(drop)
}

/// Puts memory behind the program's buffers again. After `ferrule sleep`, it waits for `ferrule wake`.
///
/// # Errors
/// [`ErrorKind::OutOfMemory`] if a device is too full. It stays asleep, and a later call may succeed.
pub fn wake() -> Result<()> {
    call("wake").map(drop)
}

/// Runs `work`, and tags the memory that this thread allocates meanwhile, libraries' included.
///
/// # Errors
/// [`ErrorKind::InvalidArgument`] unless the name is up to 64 letters, digits, dots, dashes and underscores.
pub fn with_tag<R>(name: &str, work: impl FnOnce() -> R) -> Result<R> {
    struct OuterTag(String);
    impl Drop for OuterTag {
        fn drop(&mut self) {
            _ = call(&format!("tag {}", self.0));
        }
    }
    let _outer = OuterTag(call(&format!("tag {}", checked(name)?))?);
    Ok(work())
}

fn checked(name: &str) -> Result<&str> {
    if is_tag_name(name) { Ok(name) } else { Err(tags::bad_name(name)) }
}

/// Releases idle device memory, and the host memory of earlier sleeps. Says how many bytes the former was.
pub fn trim() -> Result<usize> {
    Ok(call("trim")?.parse().unwrap_or(0))
}

/// The figures of the device at `ordinal`, once the program has used it.
pub fn stats(ordinal: usize) -> Option<MemoryStats> {
    let all: Vec<DeviceStats> = serde_json::from_str(&call("stats").ok()?).ok()?;
    let found = all.into_iter().find(|stats| stats.device == ordinal)?;
    let mut stats = MemoryStats::default();
    (stats.live, stats.peak_live) = (found.live, found.peak_live);
    (stats.reserved, stats.peak_reserved) = (found.reserved, found.peak_reserved);
    stats.cap = found.cap;
    Some(stats)
}

/// Writes the file that `FERRULE_RECORD` names, as happens anyway when the program exits.
pub fn write_record() -> Result<()> {
    call("record").map(drop)
}

/// A panic is caught before it reaches the program, which goes on calling us.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
