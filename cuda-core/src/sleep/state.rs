//! The steps of every sleep and wake, whatever the memory is.

use std::sync::Arc;

use super::{Backup, Keep};
use crate::base::{Error, ErrorKind, FairRwLock, Mutex, Rank, Result, RwGuard, slow_path};
use crate::context::{
    DeferredCalls, DeferredDrop, DeviceState, Entered, Gate, Phase, Teardown, Timeline,
};
use crate::memory::Loan;

/// What differs between the things that sleep. One thread at a time calls it, with no lock held.
pub(crate) trait SleepingMemory {
    fn name(&self) -> &'static str;

    /// Refuses or admits the uses that take no pass from the gate.
    fn set_asleep(&self, _is_asleep: bool) {}

    /// Waits for those that have begun.
    fn wait_until_unused(&self, _: &Entered) -> Result<()> {
        Ok(())
    }

    fn save(&self, entered: &Entered, keep: Keep<'_>) -> Result<Backup>;

    /// It may fail part way.
    fn unmap(&self, entered: &Entered, keep: Keep<'_>) -> Result<()>;

    /// Maps what is unmapped, and restores it: all of that, or none.
    fn remap(&self, entered: &Entered, backup: &Backup) -> Result<()>;
}

#[derive(Debug)]
pub(crate) struct SleepState {
    /// It has the phase.
    gate: Arc<Gate>,
    /// Held for the whole of a sleep or a wake.
    changing: FairRwLock,
    backup: DeferredDrop<Mutex<Backup>>,
    gpu: DeviceState,
}

impl Teardown for Mutex<Backup> {
    const DISTURBS_CAPTURES: bool = false;
}

impl SleepState {
    pub(crate) fn new(gpu: &DeviceState) -> Self {
        Self {
            gate: Arc::default(),
            changing: FairRwLock::default(),
            backup: gpu.deferred_drop(Mutex::new(Rank::Owner, Backup::default())),
            gpu: gpu.clone(),
        }
    }

    #[inline]
    pub(crate) fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    /// From the start of a sleep to the end of a wake.
    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        matches!(self.gate.phase(), Phase::Changing | Phase::Asleep)
    }

    pub(crate) fn sleep(&self, memory: &impl SleepingMemory, keep: Keep<'_>) -> Result<()> {
        let entered = &self.gpu.enter()?;
        let _span = slow_path!("sleep", holder = memory.name());
        let Some(_change) = self.begin_change(entered, Phase::Awake)? else { return Ok(()) };
        self.gate.name_sleeper(memory.name());
        self.gpu.call(entered, |_| {
            let streams = self.gate.set_phase(Phase::Changing);
            memory.set_asleep(true);
            self.gate.wait_for_operations(&streams);
            let outcome = self.give_up_memory(entered, memory, keep, &streams);
            // If waking fails too, it stays asleep, and a later wake completes the job.
            if outcome.is_ok() || self.restore(entered, memory).is_err() {
                self.gate.set_phase(Phase::Asleep);
            }
            outcome
        })
    }

    pub(crate) fn wake(&self, memory: &impl SleepingMemory) -> Result<()> {
        let entered = &self.gpu.enter()?;
        let _span = slow_path!("wake", holder = memory.name());
        let Some(_change) = self.begin_change(entered, Phase::Asleep)? else { return Ok(()) };
        self.gpu.call(entered, |_| {
            // Some calls keep the memory asleep while the driver looks at its addresses.
            self.gate.wait_for_operations(&self.gate.set_phase(Phase::Changing));
            self.restore(entered, memory).inspect_err(|_| _ = self.gate.set_phase(Phase::Asleep))
        })
    }

    /// Waits for other threads' sleeps and wakes. It is `None` unless the phase is then `from`.
    fn begin_change(&self, _: &Entered, from: Phase) -> Result<Option<RwGuard<'_>>> {
        DeferredCalls::refuse("a sleep or a wake")?;
        Loan::end_all_of_this_thread();
        if self.changing.is_held_by_this_thread() || self.gate.is_entered_by_this_thread() {
            let problem =
                "a hook cannot sleep or wake the memory whose use or change has called it";
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        let change = self.changing.exclusive();
        if self.gate.phase() == Phase::Changing {
            let problem = "a panic has interrupted a sleep or a wake of this memory; drop it";
            return Err(Error::of(ErrorKind::Other, problem));
        }
        Ok((self.gate.phase() == from).then_some(change))
    }

    /// Everything is saved before anything is unmapped, as saving is the likelier to fail.
    fn give_up_memory(
        &self,
        entered: &Entered,
        memory: &impl SleepingMemory,
        keep: Keep<'_>,
        streams: &[Arc<Timeline>],
    ) -> Result<()> {
        let work = Vec::from_iter(streams.iter().map(Timeline::ticket));
        // Each is marked before any is waited for, so that none is waited for past this point.
        for ticket in &work {
            ticket.is_pending(entered);
        }
        work.iter().try_for_each(|ticket| ticket.await_flag_holds(entered, "a sleep"))?;
        memory.wait_until_unused(entered)?;
        work.iter().try_for_each(|ticket| ticket.wait(entered))?;
        let saved = memory.save(entered, keep)?;
        *self.backup.lock() = saved;
        memory.unmap(entered, keep)
    }

    /// On success the memory is awake.
    fn restore(&self, entered: &Entered, memory: &impl SleepingMemory) -> Result<()> {
        let backup = std::mem::take(&mut *self.backup.lock());
        if let Err(error) = memory.remap(entered, &backup) {
            *self.backup.lock() = backup;
            return Err(error);
        }
        self.gate.set_phase(Phase::Awake);
        memory.set_asleep(false);
        backup.release();
        Ok(())
    }
}

impl Drop for SleepState {
    fn drop(&mut self) {
        if !self.gpu.driver().is_forked() {
            self.gate.release_streams_if_closed();
        }
    }
}
