//! Taking turns on a full GPU with the same user's other programs.
//!
//! Each takes device memory under a shared lock on one file. One that is short of room takes the lock
//! alone, so that what it has others give up comes to it. The kernel ends a killed program's lock.

use std::cell::Cell;
use std::fs::File;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use cuda_core::{MIB, Result};
use ferrule_control::{Program, State, Status};
use rustix::fs::{FlockOperation, flock};

use crate::failure::is_full;
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::lock;
use crate::process::{Private, without_signals};

/// After this, the holder is taken to be stopped.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
/// A first sleep pins its host memory.
const YIELD_PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_micros(500);
/// For page tables, and for rounding.
const SLACK: usize = 8 * MIB;

static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);
/// The lock that one of our threads has alone. The others join it, since it may be waiting for an
/// arena that they are growing.
static ALONE: Mutex<Weak<Locked>> = Mutex::new(Weak::new());

thread_local! {
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

/// The file, while this process has a lock on it.
struct Locked(Private<File>);

impl Drop for Locked {
    fn drop(&mut self) {
        _ = flock(&*self.0, FlockOperation::Unlock);
    }
}

/// The lock, unless this thread had it already or could not get it.
pub(crate) struct Turn {
    locked: Option<Arc<Locked>>,
    is_alone: bool,
}

impl Turn {
    fn take(hook: &Hook, operation: FlockOperation) -> Self {
        let is_alone = operation == FlockOperation::NonBlockingLockExclusive;
        let open = || {
            let path = hook.folder.as_ref()?.path().join("turn");
            let file = Private::new(File::options().append(true).create(true).open(path).ok()?);
            // A stopped holder costs one wait, and not one for each allocation.
            let since = Instant::now();
            let patience = if HAS_GIVEN_UP.load(Relaxed) { Duration::ZERO } else { LOCK_PATIENCE };
            while let Err(error) = flock(&*file, operation) {
                if let Some(own) = lock(&ALONE).upgrade().filter(|_| !is_alone) {
                    return Some(own);
                }
                if error != rustix::io::Errno::WOULDBLOCK || since.elapsed() >= patience {
                    HAS_GIVEN_UP.store(true, Relaxed);
                    return None;
                }
                thread::sleep(POLL);
            }
            HAS_GIVEN_UP.store(false, Relaxed);
            Some(Arc::new(Locked(file)))
        };
        let locked = if HAS_TURN.get() { None } else { open() };
        if let Some(locked) = &locked {
            HAS_TURN.set(true);
            if is_alone {
                *lock(&ALONE) = Arc::downgrade(locked);
            }
        }
        Self { locked, is_alone }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.locked.is_some() {
            HAS_TURN.set(false);
            if self.is_alone {
                *lock(&ALONE) = Weak::new();
            }
        }
    }
}

/// Hold it while taking device memory. Take it before the ledger.
pub(crate) fn share(hook: &Hook) -> Turn {
    Turn::take(hook, FlockOperation::NonBlockingLockShared)
}

/// Memory that is wanted on one device.
pub(crate) struct Need {
    pub(crate) gpu: &'static Gpu,
    pub(crate) on_device: usize,
    pub(crate) under_cap: usize,
}

impl Need {
    pub(crate) fn of_allocation(gpu: &'static Gpu, bytes: usize) -> Self {
        Self { gpu, on_device: bytes, under_cap: bytes }
    }

    /// What is lacking of it now.
    fn shortfall(&self, hook: &Hook) -> Self {
        let free = free_memory(hook, self.gpu).unwrap_or(0);
        Self {
            gpu: self.gpu,
            on_device: self.on_device.saturating_sub(free),
            under_cap: self.under_cap.saturating_sub(self.gpu.account.room()),
        }
    }

    fn is_nothing(&self) -> bool {
        self.on_device == 0 && self.under_cap == 0
    }
}

fn free_memory(hook: &Hook, gpu: &Gpu) -> Option<usize> {
    let contexts =
        if super::is_context_released() { Vec::new() } else { hook.contexts_on(gpu).ok()? };
    match contexts.first() {
        Some(context) => context.memory_info().ok().map(|memory| memory.free),
        None => super::smi::free_memory(gpu),
    }
}

pub(crate) fn is_there_room(hook: &Hook, needs: &[Need]) -> bool {
    needs.iter().all(|need| need.shortfall(hook).is_nothing())
}

/// What other programs are giving up.
pub(crate) struct Room<'a> {
    sleepers: Vec<ScopedJoinHandle<'a, ()>>,
    /// Whether it will be enough.
    pub(crate) is_enough: bool,
    /// Whether this program has the lock alone.
    pub(crate) is_ours: bool,
}

impl Room<'_> {
    /// Whether there was room without anyone's sleep.
    pub(crate) fn was_there(&self) -> bool {
        self.is_enough && self.sleepers.is_empty()
    }

    pub(crate) fn is_coming(&self) -> bool {
        self.sleepers.iter().any(|sleeper| !sleeper.is_finished())
    }

    pub(crate) fn wait(&self) {
        while self.is_coming() {
            thread::sleep(POLL);
        }
    }
}

/// Runs `attempt` while idle programs go to sleep to make room for it. If one of them turns out to be
/// busy, others are asked.
pub(crate) fn make_room<T>(
    hook: &Hook,
    needs: &[Need],
    mut attempt: impl FnMut(&Room<'_>) -> Result<T>,
) -> Result<T> {
    let turn = Turn::take(hook, FlockOperation::NonBlockingLockExclusive);
    let is_ours = turn.locked.is_some() || hook.folder.is_none();
    let (mut candidates, mut slack) = (candidates(hook), 0);
    loop {
        let mut lacking = Vec::from_iter(needs.iter().map(|need| {
            Need { on_device: need.on_device.saturating_add(slack), ..*need }.shortfall(hook)
        }));
        let mut chosen =
            Vec::from_iter(candidates.extract_if(.., |(_, it)| helps(hook, it, &mut lacking)));
        let is_enough = lacking.iter().all(Need::is_nothing);
        if !is_enough {
            chosen.clear();
        }
        let outcome = thread::scope(|scope| {
            let ask = |(program, _): &(Program, Status)| {
                let mut connection = program.connect(Some(YIELD_PATIENCE)).ok()??;
                let wait = move || drop(connection.ask("yield"));
                without_signals(|| thread::Builder::new().spawn_scoped(scope, wait)).ok()
            };
            let sleepers = Vec::from_iter(chosen.iter().filter_map(ask));
            let is_enough = is_enough && sleepers.len() == chosen.len();
            attempt(&Room { sleepers, is_enough, is_ours })
        });
        if !is_full(&outcome) || !is_enough || (chosen.is_empty() && slack > 0) {
            return outcome;
        }
        slack = SLACK;
    }
}

/// The other programs that take turns and are awake, the least recently used first.
fn candidates(hook: &Hook) -> Vec<(Program, Status)> {
    let Some(folder) = &hook.folder else { return Vec::new() };
    let mut found = Vec::new();
    for program in folder.turn_takers().unwrap_or_default() {
        if program.socket() != folder.socket(hook.key, true)
            && let Ok(Some(status)) = program.status()
            && status.state == State::Awake
        {
            found.push((program, status));
        }
    }
    found.sort_by_key(|(_, status)| std::cmp::Reverse(status.idle));
    found
}

/// Takes what that program's sleep would give off what is lacking, and says whether that was anything.
fn helps(hook: &Hook, other: &Status, lacking: &mut [Need]) -> bool {
    let shares_cap =
        hook.settings.jobs.iter().any(|job| job.cap.is_some() && other.jobs.contains(job));
    let mut does_help = false;
    for need in lacking {
        let uuid = need.gpu.uuid.to_string();
        let held = other.devices.iter().find(|it| it.uuid == uuid).map_or(0, |it| it.memory);
        if held > 0 && (need.on_device > 0 || (shares_cap && need.under_cap > 0)) {
            need.on_device = need.on_device.saturating_sub(held);
            need.under_cap = need.under_cap.saturating_sub(if shares_cap { held } else { 0 });
            does_help = true;
        }
    }
    does_help
}
