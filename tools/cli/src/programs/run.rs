//! `ferrule run`.

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, io};

use clap::Args;
use cuda_core::MIB;
use ferrule_control::{Folder, Job, variables};
use rustix::fs::{Access, access, getxattr};
use rustix::process::{getegid, geteuid};

use super::{HookLibrary, Refusal, report};
use crate::Status;

/// As in a shell.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
const PAGE: usize = 2 * MIB;

/// Rust ignores `SIGPIPE` before `main`, and resets it for a new program. That one gets what we got.
static IS_SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note_sigpipe() {
        // SAFETY: it only reads the action, into a structure for which zeros are valid.
        let action = unsafe {
            let mut action = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            action
        };
        IS_SIGPIPE_IGNORED.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
    }
    note_sigpipe
};

/// Becomes a CUDA program, unchanged, with a cap on its GPU memory and a way to put it to sleep
#[derive(Debug, Args)]
#[command(after_help = "The program's children come under the same cap and commands.")]
pub struct Run {
    /// The most memory on each GPU, such as 8GiB
    #[arg(long, value_name = "SIZE", value_parser = cap)]
    cap: Option<usize>,
    /// Sleep after this long with no work, such as 30s, or sooner if another program needs the room
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    sleep_after: Option<Duration>,
    /// Release the context too in such a sleep, and so hold nothing
    #[arg(long, requires = "sleep_after")]
    release_context: bool,
    /// Write a record for `ferrule replay`, at exit and at the first out-of-memory error
    #[arg(long, value_name = "FILE", value_parser = clap::builder::TypedValueParser::try_map(clap::builder::OsStringValueParser::new(), record))]
    record: Option<PathBuf>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn cap(text: &str) -> Result<usize, String> {
    let bytes = parse_size::parse_size(text.trim()).ok().and_then(|it| usize::try_from(it).ok());
    match bytes {
        None => Err("expected a number of bytes, alone or with a unit: 8GiB".to_owned()),
        Some(..PAGE) => {
            Err("a GPU's memory comes in pages of 2MiB; is the unit missing?".to_owned())
        }
        Some(bytes) => Ok(bytes),
    }
}

/// Absolute, since the program may change its folder.
fn record(text: OsString) -> io::Result<PathBuf> {
    let path = path::absolute(text)?;
    let folder = path.parent().filter(|folder| folder.is_dir() && !path.is_dir());
    let folder =
        folder.ok_or_else(|| io::Error::other("expected a file in a folder that exists"))?;
    access(if path.exists() { &path } else { folder }, Access::WRITE_OK)?;
    Ok(path)
}

impl Run {
    /// It returns only if the program could not be started.
    pub fn run(self, library: HookLibrary) -> ExitCode {
        let mut command = match self.prepare(library) {
            Ok(command) => command,
            Err(refusal) => return report(Err(refusal)).into(),
        };
        let restore_sigpipe = || {
            if IS_SIGPIPE_IGNORED.load(Relaxed) {
                // SAFETY: it installs no handler.
                unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
            }
            Ok(())
        };
        // SAFETY: there is no fork.
        let error = unsafe { command.pre_exec(restore_sigpipe) }.exec();
        report(Err(Refusal(
            Status::Failed,
            format!("cannot run {}: {error}", self.command[0].display()),
        )));
        ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
            NOT_FOUND
        } else {
            CANNOT_EXECUTE
        })
    }

    fn prepare(&self, library: HookLibrary) -> Result<Command, Refusal> {
        let program = Path::new(&self.command[0]);
        if find(program).is_some_and(|file| gains_privileges(&file)) {
            let reason = "it gains privileges as it starts, so the loader would leave the hook out";
            return Err(Refusal(
                Status::Failed,
                format!("cannot run {}: {reason}", program.display()),
            ));
        }
        Job::remove_stale_markers(&Folder::open()?)?;
        let outer = env::var_os(variables::JOBS).and_then(|text| Job::parse_all(text.as_bytes()));
        let mut jobs = outer.unwrap_or_default();
        jobs.push(Job {
            id: RandomState::new().hash_one(std::process::id()),
            pid: std::process::id(),
            cap: self.cap,
            sleep_after: self.sleep_after,
            releases_context: self.release_context,
        });

        let mut preloads = library.unpack()?.into_os_string();
        if let Some(others) = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
            preloads.extend([":".into(), others]);
        }
        let mut command = Command::new(program);
        command.args(&self.command[1..]).env("LD_PRELOAD", preloads).env_remove(variables::SWITCH);
        command.env(variables::JOBS, serde_json::to_string(&jobs).map_err(io::Error::from)?);
        command.envs(self.record.as_ref().map(|path| (variables::RECORD, path)));
        Ok(command)
    }
}

fn find(program: &Path) -> Option<PathBuf> {
    if program.as_os_str().as_bytes().contains(&b'/') {
        return Some(program.to_owned());
    }
    let mut files = env::split_paths(&env::var_os("PATH")?)
        .map(|it| it.join(program))
        .collect::<Vec<_>>()
        .into_iter();
    files.find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok())
}

fn gains_privileges(file: &Path) -> bool {
    let Ok(found) = fs::metadata(file) else { return false };
    let changes_user = found.mode() & libc::S_ISUID != 0 && found.uid() != geteuid().as_raw();
    let changes_group = found.mode() & libc::S_ISGID != 0 && found.gid() != getegid().as_raw();
    let has_capabilities = getxattr(file, "security.capability", &mut [0u8; 0][..]).is_ok();
    changes_user || changes_group || (has_capabilities && !geteuid().is_root())
}
