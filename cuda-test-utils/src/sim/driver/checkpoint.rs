//! The checkpoint of the machine's own process.

use std::time::{Duration, Instant};

use super::prelude::*;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ProcessState {
    #[default]
    Running,
    Locked,
    Checkpointed,
    Failed,
}

pub(crate) fn works_while_locked(name: &str) -> bool {
    name.starts_with("cuCheckpoint")
}

impl Call<'_> {
    fn own_process(&mut self, id: i32) -> Res<ProcessState> {
        if id as u32 != std::process::id() {
            return Err(self.unmodelled("the checkpoint of another process"));
        }
        Ok(self.process)
    }
}

pub(super) fn state(c: &mut Call<'_>, id: i32, out: Ptr<CUprocessState>) -> Res {
    out.put(match c.own_process(id)? {
        ProcessState::Running => CUprocessState::CU_PROCESS_STATE_RUNNING,
        ProcessState::Locked => CUprocessState::CU_PROCESS_STATE_LOCKED,
        ProcessState::Checkpointed => CUprocessState::CU_PROCESS_STATE_CHECKPOINTED,
        ProcessState::Failed => CUprocessState::CU_PROCESS_STATE_FAILED,
    })
}

pub(super) fn lock(c: &mut Call<'_>, id: i32, options: Ptr<CUcheckpointLockArgs>) -> Res {
    require(c.own_process(id)? == ProcessState::Running, ILLEGAL_STATE)?;
    let timeout = match options.get().map_or(0, |options| options.timeoutMs) {
        0 => c.config.patience,
        milliseconds => Duration::from_millis(milliseconds.into()),
    };
    let since = Instant::now();
    loop {
        c.run_all();
        if c.schedule.busy_tails().is_empty() {
            c.process = ProcessState::Locked;
            return Ok(());
        }
        require(since.elapsed() < timeout, NOT_READY)?;
        c.pause();
    }
}

pub(super) fn checkpoint(c: &mut Call<'_>, id: i32, _: Ptr<CUcheckpointCheckpointArgs>) -> Res {
    require(c.own_process(id)? == ProcessState::Locked, ILLEGAL_STATE)?;
    let is_shared = !c.opened.is_empty() || !c.exports.open().is_empty();
    require(c.space.managed_used == 0 && !is_shared, NOT_SUPPORTED)?;
    if c.graphics.has_deferred_arrays() {
        let message =
            "with an array of deferred mapping, a checkpoint hangs or its restore crashes";
        c.report(FindingKind::Deadlock, None, message.to_owned());
    }
    c.process = ProcessState::Checkpointed;
    Ok(())
}

pub(super) fn restore(c: &mut Call<'_>, id: i32, _: Ptr<CUcheckpointRestoreArgs>) -> Res {
    require(c.own_process(id)? == ProcessState::Checkpointed, ILLEGAL_STATE)?;
    let fits = c.space.device_used.iter().all(|&used| used <= c.space.device_share());
    c.process = if fits { ProcessState::Locked } else { ProcessState::Failed };
    require(fits, OUT_OF_MEMORY)
}

pub(super) fn unlock(c: &mut Call<'_>, id: i32, _: Ptr<CUcheckpointUnlockArgs>) -> Res {
    require(c.own_process(id)? == ProcessState::Locked, ILLEGAL_STATE)?;
    c.process = ProcessState::Running;
    Ok(())
}
