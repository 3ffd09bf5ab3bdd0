//! `ferrule sleep` and `ferrule wake`.

use std::time::{Duration, Instant};
use std::{io, thread};

use clap::Args;
use ferrule_control::{
    Connection, Discard, Failure, Folder, Job, Marker, Program, SleepOptions, State,
    Status as Process, is_tag_name, retry_while_busy,
};

use super::list::{Survey, at_once, jobs_of};
use super::{Refusal, report};
use crate::Status;

const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(10);

/// Gives a program's GPU memory back. Its work waits for `ferrule wake`
#[derive(Debug, Args)]
pub struct Sleep {
    /// What `ferrule run` became, which includes its children, or one of those alone
    pid: u32,
    /// Lose the contents of the memory with these tags, rather than save them
    #[arg(long, value_name = "TAG", value_delimiter = ',', value_parser = tag)]
    discard: Vec<String>,
    /// Release the context too, and so hold nothing. It is slower
    #[arg(long)]
    release_context: bool,
}

/// Puts a sleeping program's GPU memory back
#[derive(Debug, Args)]
pub struct Wake {
    /// What `ferrule run` became, which includes its children, or one of those alone
    pid: u32,
}

fn tag(text: &str) -> Result<String, &'static str> {
    let rule = "a tag has up to 64 letters, digits, dots, dashes and underscores";
    is_tag_name(text).then(|| text.to_owned()).ok_or(rule)
}

/// The processes that a command is for.
struct Target {
    folder: Folder,
    pid: u32,
    /// Unless it is for one process alone.
    job: Option<Job>,
}

impl Target {
    fn find(pid: u32) -> Result<Self, Refusal> {
        let folder = Folder::open()?;
        let job = jobs_of(pid).into_iter().find(|job| job.pid == pid);
        let mut target = Self { folder, pid, job };
        if target.job.is_none() {
            // It may have written over its environment, or have left only its children.
            let processes = target.processes()?;
            let mut jobs = processes.iter().flat_map(|(_, process)| &process.jobs);
            target.job = jobs.find(|job| job.pid == pid).cloned();
            if processes.is_empty() {
                let message = format!(
                    "{pid} is not a program of yours under `ferrule run`; see `ferrule ps`"
                );
                return Err(Refusal(Status::Failed, message));
            }
        }
        Ok(target)
    }

    fn processes(&self) -> Result<Vec<(Program, Process)>, Refusal> {
        let is_member = |jobs: &[Job]| match &self.job {
            Some(job) => jobs.contains(job),
            None => jobs.iter().any(|job| job.pid == self.pid),
        };
        let is_target = |&pid: &u32| pid == self.pid || is_member(&jobs_of(pid));
        let failed = |message| Err(Refusal(Status::Findings, message));
        let since = Instant::now();
        loop {
            let Survey { mut processes, silent } = Survey::take(&self.folder, Program::status)?;
            if !silent.is_empty()
                && let Some(pid) = stopped_processes()?.find(is_target)
            {
                return failed(format!("{pid} is stopped; send it SIGCONT first"));
            }
            // One that is only slow must not be left out.
            let Some(slow) = silent.iter().filter_map(Program::pid).find(is_target) else {
                processes.retain(|(_, it)| it.pid == self.pid || is_member(&it.jobs));
                return Ok(processes);
            };
            if since.elapsed() > PATIENCE {
                return failed(format!("{slow} has not answered in a minute"));
            }
            thread::sleep(PAUSE);
        }
    }
}

fn stopped_processes() -> io::Result<impl Iterator<Item = u32>> {
    Ok(std::fs::read_dir("/proc")?.flatten().filter_map(|entry| {
        let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
        stat.rsplit_once(") ").filter(|(_, rest)| rest.starts_with(['T', 't']))?;
        entry.file_name().to_str()?.parse().ok()
    }))
}

/// Gives one command. A process that has ended needs none, and has no connection.
fn ask(
    (program, process): &(Program, Process),
    command: &str,
) -> Result<Option<Connection>, Failure> {
    let connection = program.connect(None).map_err(|error| error.to_string())?;
    let Some(mut connection) = connection else { return Ok(None) };
    match connection.ask(command) {
        Ok(_) => Ok(Some(connection)),
        Err(_) if matches!(program.status(), Ok(None)) => Ok(None),
        Err(Failure::Error(error)) => Err(format!("process {}: {error}", process.pid).into()),
        Err(busy) => Err(busy),
    }
}

/// An error counts before a process that is only busy.
fn all_of<T>(outcomes: Vec<Result<T, Failure>>) -> Result<Vec<T>, Failure> {
    let mut errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    match errors.find(|failure| **failure != Failure::Busy) {
        Some(error) => Err(error.clone()),
        None => outcomes.into_iter().collect(),
    }
}

/// None sleeps until all are ready to. If one then fails, those that were awake are woken.
fn hold(processes: &[&(Program, Process)], options: &SleepOptions) -> Result<(), Failure> {
    let prepare = |patience: Duration| {
        let command = format!("hold {}{options}", patience.as_millis());
        all_of(at_once(processes, |process| ask(process, &command)))
    };
    let ready = retry_while_busy(prepare)?;
    let outcomes = at_once(ready.into_iter().flatten(), |mut connection| connection.ask("go"));
    all_of(outcomes).map(drop).inspect_err(|_| {
        // What has been discarded must not wake unasked.
        let undone = processes
            .iter()
            .filter(|it| it.1.state != State::Held && options.discard == Discard::Nothing);
        at_once(undone, |process| ask(process, "wake").is_ok());
    })
}

impl Sleep {
    /// Returns once the memory is free.
    pub fn run(self) -> Status {
        report(self.sleep())
    }

    fn sleep(self) -> Result<(), Refusal> {
        let target = Target::find(self.pid)?;
        let discard =
            if self.discard.is_empty() { Discard::Nothing } else { Discard::Tags(self.discard) };
        let options = SleepOptions { discard, releases_context: self.release_context };
        let mark = |job: &Job| job.set(&target.folder, Marker::Held);
        let is_newly_marked = target.job.as_ref().map(mark).transpose()? == Some(true);
        let held = target.processes().and_then(|processes| {
            let failed = |failure| {
                Refusal(Status::Findings, format!("{} cannot sleep: {failure}", self.pid))
            };
            hold(&Vec::from_iter(&processes), &options).map_err(failed)
        });
        if let Some(job) = target.job.as_ref().filter(|_| held.is_err() && is_newly_marked) {
            job.clear(&target.folder, Marker::Held);
        }
        held
    }
}

impl Wake {
    /// Returns once the memory is back.
    pub fn run(self) -> Status {
        report(self.wake())
    }

    fn wake(self) -> Result<(), Refusal> {
        let target = Target::find(self.pid)?;
        let marked = target.job.as_ref().filter(|job| job.clear(&target.folder, Marker::Held));
        let woken = target.processes().and_then(|processes| {
            all_of(at_once(&processes, |process| ask(process, "wake"))).map(drop).map_err(
                |failure| {
                    for releases_context in [false, true] {
                        let were = |(_, it): &&(Program, Process)| {
                            it.state == State::Held && it.is_context_released == releases_context
                        };
                        let options = SleepOptions { releases_context, ..SleepOptions::default() };
                        _ = hold(&Vec::from_iter(processes.iter().filter(were)), &options);
                    }
                    Refusal(Status::Findings, format!("{} cannot wake: {failure}", self.pid))
                },
            )
        });
        if let Some(job) = marked.filter(|_| woken.is_err()) {
            job.set(&target.folder, Marker::Held)?;
        }
        woken
    }
}
