//! Sleep and wake. One lock is held through each, and calls that the gate holds back wait for it.

mod checkpoint;
mod idle;
mod quiet;
mod smi;
pub(crate) mod turns;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, Once, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use checkpoint::Checkpoint;
use cuda_core::driver::sys::CUresult;
use cuda_core::{Error, ErrorKind, MIB, Result};
use ferrule_control::{Discard, Failure, Marker, SleepOptions, State};
pub(crate) use idle::{give_way, watch_idleness};
use turns::Need;

use crate::failure::{is_full, refused, tell};
use crate::gate::{self, Class};
use crate::hook::Hook;
use crate::lock;
use crate::process::{self, ThreadNumber};
use crate::tags::{self, Discards};

/// How often a call that waits looks for room, or for the process's exit.
const RECHECK: Duration = Duration::from_millis(50);
/// For frees that are in progress as a wake begins.
const UPKEEP_PATIENCE: Duration = Duration::from_secs(60);

static SLEEPER: Mutex<Sleeper> =
    Mutex::new(Sleeper { asleep: None, is_final: false, found_no_room: None });
static CHANGED: Condvar = Condvar::new();
/// Copies, which can be read during a sleep or a wake.
static STATE: Mutex<State> = Mutex::new(State::Awake);
static IS_CONTEXT_RELEASED: AtomicBool = AtomicBool::new(false);

/// Who asks for a sleep or a wake.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The program itself.
    Call,
    /// `sleep` or `wake` on a socket.
    Socket,
    /// `ferrule sleep`.
    Hold,
    Idleness,
}

/// What ends a sleep.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Until {
    Work,
    /// Any wake that is asked for. It has the thread that discarded, if that is the program's.
    Asked(Option<ThreadNumber>),
    /// A wake from outside the program.
    Released,
}

struct Asleep {
    until: Until,
    checkpoint: Option<Checkpoint>,
}

struct Sleeper {
    asleep: Option<Asleep>,
    /// The process is exiting, so no more sleeps begin.
    is_final: bool,
    /// When a call last did. Threads that all kept looking would leave other programs no turn.
    found_no_room: Option<Instant>,
}

pub(crate) fn state() -> State {
    *lock(&STATE)
}

pub(crate) fn is_context_released() -> bool {
    IS_CONTEXT_RELEASED.load(Relaxed)
}

/// Waits for a sleep or a wake in progress, which the driver's shutdown must not overlap.
pub(crate) fn stay_as_it_is() {
    // A signal's handler may exit in the middle of this thread's own wake.
    if !gate::is_exempt() {
        lock(&SLEEPER).is_final = true;
    }
}

/// A process that starts CUDA after `ferrule sleep` waits as the others do.
pub(crate) fn hold_if_marked(hook: &Hook) {
    let Some(folder) = &hook.folder else { return };
    if hook.settings.jobs.iter().any(|job| job.has(folder, Marker::Held)) {
        change(&mut lock(&SLEEPER), |sleeper| {
            sleeper.asleep = Some(Asleep { until: Until::Released, checkpoint: None });
        });
    }
}

/// Runs `work`, and then sets the gate for the state that it has left, even if it has panicked.
fn change<T>(sleeper: &mut Sleeper, work: impl FnOnce(&mut Sleeper) -> T) -> T {
    struct Settle<'a>(&'a mut Sleeper);
    impl Drop for Settle<'_> {
        fn drop(&mut self) {
            let asleep = self.0.asleep.as_ref();
            let is_released = asleep.is_some_and(|asleep| asleep.checkpoint.is_some());
            IS_CONTEXT_RELEASED.store(is_released, Relaxed);
            *lock(&STATE) = match asleep.map(|asleep| asleep.until) {
                None => State::Awake,
                Some(Until::Work) => State::Asleep,
                Some(_) => State::Held,
            };
            match asleep {
                None => gate::open(),
                Some(_) => gate::hold_back(if is_released { Class::Query } else { Class::Work }),
            }
            CHANGED.notify_all();
        }
    }
    let settle = Settle(sleeper);
    gate::exempt(|| work(settle.0))
}

/// One try at a sleep, which holds back new calls for up to `patience` while the GPU finishes.
/// `confirm` is the last chance to call it off.
pub(crate) fn attempt(
    hook: &'static Hook,
    options: &SleepOptions,
    cause: Cause,
    patience: Duration,
    confirm: impl FnOnce() -> bool,
) -> Result<(), Failure<Error>> {
    quiet::check(hook)?;
    let discards = options.discard != Discard::Nothing;
    let until = match cause {
        Cause::Hold => Until::Released,
        _ if discards => Until::Asked((cause == Cause::Call).then(ThreadNumber::this)),
        _ => Until::Work,
    };
    // Asleep already, it loses nothing, but would stay so for a tag that it does not have.
    tags::check(&options.discard)?;
    let plan = match state() {
        State::Awake if discards => {
            Some((hook.ledger().generation(), Discards::plan(&options.discard)?))
        }
        _ => None,
    };
    let mut sleeper = match cause {
        // The holder may be waiting for the program that asks for this sleep.
        Cause::Idleness => match SLEEPER.try_lock() {
            Ok(sleeper) => sleeper,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Err(Failure::Busy),
        },
        _ => lock(&SLEEPER),
    };
    if sleeper.is_final {
        return Err(if cause == Cause::Idleness {
            Failure::Busy
        } else {
            Error::new(ErrorKind::InUse, "the program is exiting").into()
        });
    }
    change(&mut sleeper, |sleeper| {
        let was_awake = sleeper.asleep.is_none();
        if was_awake {
            quiet::reach(hook, Instant::now() + patience)?;
            // The plan has addresses, which must still be those of the same memory.
            let is_stale = |(generation, plan): &(u64, Discards)| {
                !plan.ranges.is_empty() && *generation != hook.ledger().generation()
            };
            if discards && plan.as_ref().is_none_or(is_stale) {
                return Err(Failure::Busy);
            }
            if options.releases_context {
                checkpoint::check(hook)?;
            }
            sleeper.evict(hook, &plan.map(|(_, plan)| plan).unwrap_or_default(), until, confirm)?;
        } else if !confirm() {
            return Err(Failure::Busy);
        }
        if options.releases_context
            && let Err(error) = sleeper.release_context(hook)
        {
            // What has been discarded must not wake unasked.
            if was_awake && !discards {
                sleeper.wake(hook).map_err(|cause| left_asleep(&error, &cause))?;
            }
            return Err(error.into());
        }
        if let Some(asleep) = &mut sleeper.asleep
            && (asleep.until == Until::Work || until == Until::Released)
        {
            asleep.until = until;
        }
        Ok(())
    })
}

fn left_asleep(error: &Error, cause: &Error) -> Error {
    Error::new(
        error.kind(),
        format!("{error}; it is left asleep, since a wake failed too: {cause}"),
    )
}

fn no_room(needs: &[Need]) -> Error {
    let each = needs
        .iter()
        .map(|it| format!("{} MiB on device {}", it.on_device.div_ceil(MIB), it.gpu.ordinal()));
    let message =
        format!("there is no room to wake, which takes {}", Vec::from_iter(each).join(" and "));
    Error::new(ErrorKind::OutOfMemory, message)
}

impl Sleeper {
    fn evict(
        &mut self,
        hook: &'static Hook,
        discards: &Discards,
        until: Until,
        confirm: impl FnOnce() -> bool,
    ) -> Result<(), Failure<Error>> {
        let wait = hook.begin_wait().ok_or(Failure::Busy)?;
        for gpu in hook.used_gpus() {
            gpu.existing_heap().map(|heap| heap.settle(&wait)).transpose()?;
            hook.trim(gpu)?;
        }
        drop(wait);
        let prepared = hook.ledger().prepare(hook, discards)?;
        if !confirm() {
            return Err(Failure::Busy);
        }
        self.asleep = Some(Asleep { until, checkpoint: None });
        let evicted = hook.ledger().evict(prepared);
        if let Err(error) = evicted {
            self.wake(hook).map_err(|cause| left_asleep(&error, &cause))?;
            return Err(error.into());
        }
        Ok(())
    }

    fn release_context(&mut self, hook: &'static Hook) -> Result<()> {
        if let Some(asleep) = self.asleep.as_mut().filter(|asleep| asleep.checkpoint.is_none()) {
            asleep.checkpoint = Some(Checkpoint::take(hook)?);
            IS_CONTEXT_RELEASED.store(true, Relaxed);
        }
        Ok(())
    }

    /// Says whether the context had been released.
    fn restore_context(&mut self, hook: &'static Hook, with_memory: bool) -> Result<bool> {
        let Some(asleep) = &mut self.asleep else { return Ok(false) };
        let Some(checkpoint) = &mut asleep.checkpoint else { return Ok(false) };
        checkpoint.restore(hook, with_memory)?;
        asleep.checkpoint = None;
        IS_CONTEXT_RELEASED.store(false, Relaxed);
        gate::note_work();
        Ok(true)
    }

    fn wake(&mut self, hook: &'static Hook) -> Result<()> {
        if self.asleep.is_none() {
            return Ok(());
        }
        let was_released = self.restore_context(hook, true)?;
        if let Err(error) = restore_memory(hook) {
            if was_released {
                _ = self.release_context(hook);
            }
            return Err(error);
        }
        self.asleep = None;
        gate::note_work();
        Ok(())
    }
}

fn restore_memory(hook: &'static Hook) -> Result<()> {
    if !gate::close(Class::Upkeep, Instant::now() + UPKEEP_PATIENCE) {
        return Err(Error::new(ErrorKind::InUse, "one of the program's calls does not return"));
    }
    let needs = hook.gpus.iter().map(|gpu| Need::of_allocation(gpu, gpu.account.asleep.now()));
    let needs = Vec::from_iter(needs.filter(|need| need.on_device > 0));
    let turn = turns::share(hook);
    let mut outcome = match turns::is_there_room(hook, &needs) {
        true => hook.ledger().restore(hook, &|| false),
        false => Err(no_room(&needs)),
    };
    drop(turn);
    if is_full(&outcome) {
        outcome = turns::make_room(hook, &needs, |room| match room.is_enough {
            true => hook.ledger().restore(hook, &|| room.is_coming()),
            false => Err(no_room(&needs)),
        });
    }
    if is_full(&outcome) { Err(no_room(&needs)) } else { outcome }
}

/// The program's own call waits for `ferrule wake`, if that is what the sleep waits for.
pub(crate) fn wake(hook: &'static Hook, cause: Cause) -> Result<()> {
    let mut sleeper = lock(&SLEEPER);
    while cause == Cause::Call
        && sleeper.asleep.as_ref().is_some_and(|it| it.until == Until::Released)
    {
        sleeper = wait_for_change(sleeper);
    }
    change(&mut sleeper, |sleeper| sleeper.wake(hook))
}

fn wait_for_change(sleeper: MutexGuard<'_, Sleeper>) -> MutexGuard<'_, Sleeper> {
    CHANGED.wait_timeout(sleeper, RECHECK).unwrap_or_else(PoisonError::into_inner).0
}

/// For a call that the gate has held back. It returns when the gate is worth another try.
#[cold]
pub(crate) fn wait_at_gate(class: Class) -> Result<()> {
    static TOLD: Once = Once::new();
    let hook = Hook::get()?;
    let mut sleeper = lock(&SLEEPER);
    while let Some(asleep) = sleeper.asleep.as_ref().filter(|_| !gate::admits(class)) {
        let is_too_soon = sleeper.found_no_room.is_some_and(|then| then.elapsed() < RECHECK);
        let outcome = match (asleep.until, class) {
            _ if is_too_soon && !process::is_exiting() => {
                sleeper = wait_for_change(sleeper);
                continue;
            }
            (Until::Work, Class::Work) => change(&mut sleeper, |sleeper| sleeper.wake(hook)),
            _ if process::is_exiting() => {
                return Err(refused("a call at exit", CUresult::CUDA_ERROR_DEINITIALIZED));
            }
            // It would wait for itself.
            (Until::Asked(Some(thread)), Class::Work) if thread == ThreadNumber::this() => {
                let message = "this thread has discarded memory, and must wake it before more work";
                return Err(Error::new(ErrorKind::Discarded, message));
            }
            (Until::Released, _) | (Until::Asked(_), Class::Work) => {
                sleeper = wait_for_change(sleeper);
                continue;
            }
            _ => change(&mut sleeper, |sleeper| sleeper.restore_context(hook, false).map(drop)),
        };
        match outcome {
            // To most programs a launch that fails is fatal.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && !process::is_exiting() => {
                TOLD.call_once(|| tell(format_args!("{error}; its work waits until there is")));
                sleeper.found_no_room = Some(Instant::now());
            }
            outcome => return outcome,
        }
    }
    Ok(())
}
