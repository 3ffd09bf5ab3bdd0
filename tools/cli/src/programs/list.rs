//! `ferrule ps`, and finding programs.

use std::io::{self, Write};
use std::time::Duration;
use std::{fs, thread};

use clap::Args;
use ferrule_control::{Folder, Job, Marker, Program, State, Status as Process, variables};
use serde_json::json;

use super::report;
use crate::Status;
use crate::text::{printable, size};

const HEADINGS: [&str; 9] =
    ["PID", "STATE", "GPU", "CAP", "MEMORY", "ASLEEP", "DRIVER", "HOST", "COMMAND"];

/// Lists your programs that are under `ferrule run`, with their state, cap and memory
#[derive(Debug, Args)]
pub struct Ps {
    #[arg(from_global)]
    json: bool,
}

/// What the processes in the folder have said.
#[derive(Default)]
pub(super) struct Survey {
    pub(super) processes: Vec<(Program, Process)>,
    /// Those that did not answer.
    pub(super) silent: Vec<Program>,
}

/// Calls `work` for each at once, and gives the results in order.
pub(super) fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let work = &work;
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(move || work(item))));
        let joined = threads.into_iter().map(|thread| thread.join());
        joined
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

impl Survey {
    pub(super) fn take(
        folder: &Folder,
        ask: fn(&Program) -> io::Result<Option<Process>>,
    ) -> io::Result<Self> {
        let mut survey = Self::default();
        for (answer, program) in at_once(folder.programs()?, |program| (ask(&program), program)) {
            match answer {
                Ok(process) => survey.processes.extend(process.map(|process| (program, process))),
                Err(_) => survey.silent.push(program),
            }
        }
        Ok(survey)
    }
}

/// The jobs in a process's environment, which has them before it starts CUDA.
pub(super) fn jobs_of(pid: u32) -> Vec<Job> {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let value = |name: &str| {
        let mut entries = environment.split(|&byte| byte == 0);
        entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    };
    let own_folder = std::env::var_os(variables::FOLDER).unwrap_or_default();
    let shares_folder =
        value(variables::FOLDER).unwrap_or_default() == own_folder.as_encoded_bytes();
    value(variables::JOBS).filter(|_| shares_folder).and_then(Job::parse_all).unwrap_or_default()
}

/// The first process of a job, if it has not started CUDA itself.
fn launcher(folder: &Folder, pid: u32) -> Option<Process> {
    use std::os::unix::fs::MetadataExt;
    let is_own =
        fs::metadata(format!("/proc/{pid}")).ok()?.uid() == rustix::process::geteuid().as_raw();
    let jobs = Some(jobs_of(pid)).filter(|jobs| is_own && jobs.iter().any(|job| job.pid == pid))?;
    let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    Some(Process {
        pid,
        command: String::from_utf8_lossy(&command)
            .split_terminator('\0')
            .map(str::to_owned)
            .collect(),
        state: if jobs.iter().any(|job| job.has(folder, Marker::Held)) {
            State::Held
        } else {
            State::Awake
        },
        jobs,
        is_context_released: false,
        idle: Duration::ZERO,
        host: 0,
        devices: Vec::new(),
    })
}

impl Ps {
    /// Prints a row for each process and device.
    pub fn run(&self, output: &mut impl Write) -> io::Result<Status> {
        let (processes, silent) = match find_all() {
            Ok(found) => found,
            Err(error) => return Ok(report(Err(error.into()))),
        };
        if silent > 0 {
            writeln!(io::stderr(), "warning: {silent} did not answer, and may be stopped")?;
        }
        if self.json {
            processes.iter().try_for_each(|process| writeln!(output, "{}", to_json(process)))?;
        } else {
            print_table(&processes, output)?;
        }
        Ok(Status::Clean)
    }
}

fn find_all() -> io::Result<(Vec<Process>, usize)> {
    let folder = Folder::open()?;
    let Survey { processes, silent } = Survey::take(&folder, Program::full_status)?;
    let mut processes = Vec::from_iter(processes.into_iter().map(|(_, process)| process));
    for entry in fs::read_dir("/proc")?.flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && !processes.iter().any(|process| process.pid == pid)
        {
            processes.extend(launcher(&folder, pid));
        }
    }
    processes.sort_by_key(|process| {
        (process.jobs.first().map_or(process.pid, |job| job.pid), process.pid)
    });
    Ok((processes, silent.len()))
}

fn job_cap(process: &Process) -> Option<usize> {
    process.jobs.iter().filter_map(|job| job.cap).min()
}

fn to_json(process: &Process) -> serde_json::Value {
    json!({
        "pid": process.pid,
        "run": process.jobs.last().map(|job| job.pid),
        "command": process.command,
        "state": process.state,
        "context_released": process.is_context_released,
        "cap": process.devices.iter().find_map(|device| device.cap).or(job_cap(process)),
        "host": process.host,
        "devices": process.devices,
    })
}

fn print_table(processes: &[Process], output: &mut impl Write) -> io::Result<()> {
    let amount = |bytes: Option<usize>| bytes.map_or("-".to_owned(), size);
    let mut rows = vec![HEADINGS.map(str::to_owned)];
    for process in processes {
        let state = match process.state {
            State::Awake => "awake",
            State::Asleep => "asleep",
            State::Held => "held",
        };
        let devices = process.devices.iter().map(Some);
        for device in devices.chain(process.devices.is_empty().then_some(None)) {
            rows.push([
                process.pid.to_string(),
                state.to_owned(),
                device.map_or("-".to_owned(), |it| it.device.to_string()),
                amount(device.map_or(job_cap(process), |it| it.cap)),
                amount(device.map(|it| it.memory)),
                amount(device.map(|it| it.asleep)),
                amount(device.and_then(|it| it.driver)),
                amount(device.map(|_| process.host)),
                printable(&process.command.join(" ")),
            ]);
        }
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for [cells @ .., command] in &rows {
        for (column, cell) in cells.iter().enumerate() {
            write!(output, "{cell:0$}  ", width(column))?;
        }
        writeln!(output, "{command}")?;
    }
    Ok(())
}
