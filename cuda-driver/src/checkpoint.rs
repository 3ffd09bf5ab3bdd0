//! The driver's checkpoint, which moves all that a process holds on its GPUs into host memory.

use std::ffi::c_int;
use std::time::Duration;

use cuda_sys::{CUcheckpointLockArgs, CUprocessState};

use crate::{Driver, Error, Rejected, Result};

/// A process that uses CUDA, in the state that the driver has it in. It needs CUDA 12.8.
///
/// ```no_run
/// use std::time::Duration;
/// use cuda_driver::{Driver, Process};
///
/// if let Process::Running(running) = Driver::load()?.process(std::process::id())? {
///     let checkpointed = running.lock(Duration::from_secs(5))?.checkpoint()?;
///     // The process holds nothing on any GPU.
///     checkpointed.restore()?.unlock()?;
/// }
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum Process {
    /// It may call the driver.
    Running(RunningProcess),
    /// Its calls wait. Whoever locked it may still need that, so dropping this handle does nothing.
    Locked(LockedProcess),
    /// Its calls wait, and it holds nothing on any GPU.
    Checkpointed(CheckpointedProcess),
    /// A checkpoint or a restore is under way.
    Changing,
    /// A checkpoint or a restore has failed, and it can never use CUDA again.
    Failed,
}

/// A process whose calls reach the driver.
#[derive(Debug, Clone)]
pub struct RunningProcess(Target);

/// A process whose work has finished, and whose calls wait. Dropping this unlocks it, unless it
/// was only found, by [`Driver::process`].
///
/// If it is this process, a thread that calls the driver before it unlocks waits for itself.
#[derive(Debug)]
#[must_use = "dropping it unlocks the process"]
pub struct LockedProcess {
    target: Target,
    must_unlock: bool,
}

/// A locked process whose GPU state is in host memory.
///
/// Dropping this leaves it so, since a restore without room is fatal. [`Driver::process`] finds it again.
#[derive(Debug)]
#[must_use = "the process stays checkpointed until it is restored"]
pub struct CheckpointedProcess(Target);

#[derive(Debug, Clone)]
struct Target {
    driver: Driver,
    id: c_int,
}

static_assertions::assert_impl_all!(Process: Send, Sync);

impl Driver {
    /// The process with that ID, which may be this one.
    pub fn process(&self, id: u32) -> Result<Process> {
        let id = id.try_into().map_err(|_| Error::invalid(format!("{id} is not a process ID")))?;
        let mut state = CUprocessState::CU_PROCESS_STATE_FAILED;
        // SAFETY: `state` is writable.
        unsafe { call!(self, cuCheckpointProcessGetState(id, &mut state))? };
        let target = Target { driver: self.clone(), id };
        Ok(match state {
            CUprocessState::CU_PROCESS_STATE_RUNNING => Process::Running(RunningProcess(target)),
            CUprocessState::CU_PROCESS_STATE_LOCKED => {
                Process::Locked(LockedProcess { target, must_unlock: false })
            }
            CUprocessState::CU_PROCESS_STATE_CHECKPOINTED => {
                Process::Checkpointed(CheckpointedProcess(target))
            }
            CUprocessState::CU_PROCESS_STATE_FAILED => Process::Failed,
            _ => Process::Changing,
        })
    }
}

impl RunningProcess {
    /// Holds back the process's calls, and waits for the work that it has queued.
    ///
    /// # Errors
    /// [`ErrorCode::NOT_READY`](crate::ErrorCode::NOT_READY) after `timeout`. It then goes on running.
    pub fn lock(&self, timeout: Duration) -> Result<LockedProcess> {
        // To the driver, zero means no limit.
        let milliseconds = timeout.as_millis().clamp(1, u32::MAX.into()) as u32;
        let mut options = CUcheckpointLockArgs { timeoutMs: milliseconds, ..Default::default() };
        // SAFETY: the options are valid, with their reserved fields zero.
        unsafe { call!(&self.0.driver, cuCheckpointProcessLock(self.0.id, &mut options))? };
        Ok(LockedProcess::new(self.0.clone()))
    }
}

impl LockedProcess {
    fn new(target: Target) -> Self {
        Self { target, must_unlock: true }
    }

    /// Copies the process's device memory to the host, and releases all that it has on its GPUs.
    ///
    /// The driver refuses a process that has managed memory, or shares memory with another. One that has
    /// an array from [`Array::create_unmapped`](crate::Array::create_unmapped) is refused here.
    pub fn checkpoint(mut self) -> Result<CheckpointedProcess, Rejected<Self>> {
        let Target { driver, id } = &self.target;
        if let Err(error) = crate::checkpoint_guard::check(*id) {
            return Err(Rejected { error, value: self });
        }
        // SAFETY: zeroed options are the defaults.
        match unsafe { call!(driver, cuCheckpointProcessCheckpoint(*id, &mut Default::default())) }
        {
            Ok(()) => {
                self.must_unlock = false;
                Ok(CheckpointedProcess(self.target.clone()))
            }
            Err(error) => Err(Rejected { error, value: self }),
        }
    }

    /// Lets the process's calls go on, and returns the error that dropping sends to the hook.
    pub fn unlock(mut self) -> Result<RunningProcess> {
        self.release()?;
        Ok(RunningProcess(self.target.clone()))
    }

    fn release(&mut self) -> Result<()> {
        self.must_unlock = false;
        let Target { driver, id } = &self.target;
        // SAFETY: zeroed options are the defaults.
        unsafe { call!(driver, cuCheckpointProcessUnlock(*id, &mut Default::default())) }
    }
}

impl Drop for LockedProcess {
    fn drop(&mut self) {
        if self.must_unlock
            && let Err(error) = self.release()
        {
            self.target.driver.report_drop_error(&error);
        }
    }
}

impl CheckpointedProcess {
    /// Puts the process's state back on its GPUs, at the same addresses.
    ///
    /// Make sure of the room first. After running out of memory here, the driver never restores it.
    pub fn restore(self) -> Result<LockedProcess, Rejected<Self>> {
        let Target { driver, id } = &self.0;
        // SAFETY: zeroed options are the defaults.
        match unsafe { call!(driver, cuCheckpointProcessRestore(*id, &mut Default::default())) } {
            Ok(()) => Ok(LockedProcess::new(self.0)),
            Err(error) => Err(Rejected { error, value: self }),
        }
    }
}
