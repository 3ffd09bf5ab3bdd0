//! Commands as lines of text: from Rust, from C, or through a socket.

mod socket;

use std::ffi::{CStr, c_char, c_int};

use cuda_core::{Error, ErrorKind, Result};
use ferrule_control::{DeviceStatus, Failure, SleepOptions, State, Status, retry_while_busy};
use serde::{Deserialize, Serialize};
pub(crate) use socket::{bind, serve, stop_listening};

use crate::failure::{contain, io_error};
use crate::gate::{self, Class};
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::memory::{self, ArenaKind};
use crate::sleep::{self, Cause};
use crate::tags::{self, Reach};
use crate::{attach, record};

const COMMANDS: &str = "sleep, sleep discard, sleep discard=TAG,TAG, sleep release-context, wake, \
                        trim, stats, reset-peaks or record";
pub(crate) const COMMAND_SYMBOL: &CStr = c"ferrule_hook_command";
const REPLY_BYTES: usize = 1 << 14;
/// What a failed command returns, from 1 on. Any other kind counts as the first.
const FAILURES: [ErrorKind; 5] = [
    ErrorKind::Other,
    ErrorKind::OutOfMemory,
    ErrorKind::InvalidArgument,
    ErrorKind::NotSupported,
    ErrorKind::Capture,
];

pub(crate) type CommandFunction = unsafe extern "C" fn(*const c_char, *mut c_char, usize) -> c_int;

/// One device's part of the reply to `stats`.
#[derive(Serialize, Deserialize)]
pub(crate) struct DeviceStats {
    pub(crate) device: usize,
    pub(crate) live: usize,
    pub(crate) peak_live: usize,
    pub(crate) reserved: usize,
    pub(crate) peak_reserved: usize,
    pub(crate) cap: Option<usize>,
    asleep: bool,
    /// The parts of `live` and its peak that are stream-ordered.
    ordered: usize,
    peak_ordered: usize,
}

/// Has this process's hook carry out the program's own command. Returns what follows `ok`.
pub(crate) fn call(command: &str) -> Result<String> {
    let Some(other) = attach::other_hook() else { return execute(command, Cause::Call) };
    let (command, mut reply) = (format!("{command}\0"), vec![0u8; REPLY_BYTES]);
    // SAFETY: the command is a C string, and the reply has that much room.
    let code = unsafe { other(command.as_ptr().cast(), reply.as_mut_ptr().cast(), reply.len()) };
    let reply = CStr::from_bytes_until_nul(&reply).unwrap_or_default().to_string_lossy();
    let rest = reply.split_once(' ').map_or("", |(_, rest)| rest).to_owned();
    match FAILURES.get((code as usize).wrapping_sub(1)) {
        Some(&kind) => Err(Error::new(kind, rest)),
        None => Ok(rest),
    }
}

fn execute(command: &str, cause: Cause) -> Result<String> {
    let unknown = || Error::new(ErrorKind::InvalidArgument, format!("expected {COMMANDS}"));
    match Vec::from_iter(command.split_whitespace())[..] {
        ["sleep", ref options @ ..] => {
            let (options, hook) = (SleepOptions::parse(options).ok_or_else(unknown)?, Hook::get()?);
            match retry_while_busy(|patience| {
                sleep::attempt(hook, &options, cause, patience, || true)
            }) {
                Err(Failure::Error(error)) => return Err(error),
                Err(busy) => return Err(Error::new(ErrorKind::InUse, busy.to_string())),
                Ok(()) => {}
            }
        }
        ["wake"] => sleep::wake(Hook::get()?, cause)?,
        ["record"] => record::write(Hook::get()?)?,
        ["reset-peaks"] => Hook::get()?.gpus.iter().for_each(Gpu::reset_peaks),
        ["trim"] => return Ok(trim(Hook::get()?)?.to_string()),
        ["stats"] => {
            let gpus = Hook::started().into_iter().flat_map(Hook::used_gpus);
            return json(&Vec::from_iter(gpus.map(stats)));
        }
        [verb @ ("tag" | "tag-ordered"), ref name @ ..]
            if cause == Cause::Call && name.len() < 2 =>
        {
            let reach = if verb == "tag" { Reach::All } else { Reach::StreamOrdered };
            return Ok(tags::set(name.first().copied(), reach)?.unwrap_or_default());
        }
        _ => return Err(unknown()),
    }
    Ok(String::new())
}

fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| io_error(error.into()))
}

fn trim(hook: &'static Hook) -> Result<usize> {
    // A sleep has left nothing idle.
    if sleep::state() != State::Awake {
        return Ok(0);
    }
    let _pass = gate::enter(Class::Upkeep)?;
    if !hook.contexts.is_any_capturing() {
        hook.ledger().trim_backup();
    }
    hook.used_gpus().map(|gpu| hook.trim(gpu)).sum()
}

fn stats(gpu: &Gpu) -> DeviceStats {
    let all = gpu.stats();
    let ordered = gpu.existing_heap().map(|heap| heap.stats(|kind| kind != ArenaKind::Linear));
    let ordered = ordered.unwrap_or_default();
    DeviceStats {
        device: gpu.ordinal(),
        live: all.live,
        peak_live: all.peak_live,
        reserved: all.reserved,
        peak_reserved: all.peak_reserved,
        cap: all.cap,
        asleep: sleep::state() != State::Awake,
        ordered: ordered.live,
        peak_ordered: ordered.peak_live,
    }
}

/// It waits for nothing. Asking what the driver holds is slow.
fn status(hook: &Hook, asks_driver: bool) -> Status {
    let (state, is_context_released) = (sleep::state(), sleep::is_context_released());
    let device = |gpu: &Gpu| {
        let (counted, asleep) = (gpu.account.reserved.now(), gpu.account.asleep.now());
        let (memory, asleep) =
            if is_context_released { (0, counted + asleep) } else { (counted, asleep) };
        let held = if is_context_released {
            Some(0)
        } else {
            // NVML must not be at work while the context is being released.
            let pass = asks_driver.then(|| gate::try_enter(Class::Monitor)).flatten();
            pass.and_then(|_pass| gpu.own_memory())
        };
        DeviceStatus {
            device: gpu.ordinal(),
            uuid: gpu.uuid.to_string(),
            cap: gpu.account.cap(),
            memory,
            asleep,
            driver: held.map(|held| held.saturating_sub(memory)),
        }
    };
    Status {
        pid: std::process::id(),
        command: std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect(),
        jobs: hook.settings.jobs.clone(),
        state,
        is_context_released,
        idle: gate::idle_time(),
        host: memory::host_bytes(),
        devices: hook.used_gpus().map(device).collect(),
    }
}

fn reply_to(outcome: &Result<String>) -> String {
    match outcome {
        Ok(rest) => format!("ok {rest}").trim_end().to_owned(),
        Err(error) => format!("error: {error}").replace('\n', " "),
    }
}

/// Gives C the reply, cut to fit, and 0 for success.
///
/// # Safety
/// `reply` is null, or has room for `capacity` bytes.
pub(crate) unsafe fn reply_in_c(
    outcome: Result<String>,
    reply: *mut c_char,
    capacity: usize,
) -> c_int {
    let text = reply_to(&outcome);
    if let Some(room) = capacity.checked_sub(1).filter(|_| !reply.is_null()) {
        let length = text.len().min(room);
        // SAFETY: the text and its terminator fit.
        unsafe {
            reply.copy_from_nonoverlapping(text.as_ptr().cast(), length);
            reply.add(length).write(0);
        }
    }
    let Err(error) = outcome else { return 0 };
    FAILURES.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as c_int + 1
}

/// # Safety
/// `command` is a C string, and `reply` is null or has room for `capacity` bytes.
pub(crate) unsafe extern "C" fn command_in_c(
    command: *const c_char,
    reply: *mut c_char,
    capacity: usize,
) -> c_int {
    // SAFETY: the caller vouches for both.
    unsafe {
        let command = if command.is_null() { c"" } else { CStr::from_ptr(command) };
        reply_in_c(contain(|| call(&command.to_string_lossy())), reply, capacity)
    }
}

/// An exported name may come to mean another hook's function, so ours has a second.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrule_hook_command(
    command: *const c_char,
    reply: *mut c_char,
    capacity: usize,
) -> c_int {
    // SAFETY: the caller's promise is the same.
    unsafe { command_in_c(command, reply, capacity) }
}
