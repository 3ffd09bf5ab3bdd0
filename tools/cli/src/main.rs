//! The `ferrule` command.

mod host_memory;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use cuda_core::Driver;
use cuda_test_utils::lint;
use ferrule_cli::{Doctor, Status};

#[global_allocator]
static HEAP: host_memory::ExitWhenFull = host_memory::ExitWhenFull;

#[cfg(target_os = "linux")]
static HOOK: ferrule_cli::HookLibrary = ferrule_cli::HookLibrary(ferrule_embed::hook_library!());

/// Caps and sleeps CUDA programs, examines a GPU host, finds uncapped memory pools, and shows how much GPU memory a job needs.
#[derive(Parser)]
#[command(
    name = "ferrule",
    version,
    propagate_version = true,
    after_help = "Exit status: 0 when all is well; 1 on findings, no usable GPU, a trace that \
                  does not fit, or a sleep or wake that failed; 2 for bad arguments or input."
)]
struct Arguments {
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(target_os = "linux")]
    Run(ferrule_cli::Run),
    #[cfg(target_os = "linux")]
    Ps(ferrule_cli::Ps),
    #[cfg(target_os = "linux")]
    Sleep(ferrule_cli::Sleep),
    #[cfg(target_os = "linux")]
    Wake(ferrule_cli::Wake),
    /// Prints the path of the hook's shared library, for LD_PRELOAD
    #[cfg(target_os = "linux")]
    HookPath,
    /// Needs Linux
    #[cfg(not(target_os = "linux"))]
    #[command(aliases = ["ps", "sleep", "wake", "hook-path"])]
    Run {
        #[arg(allow_hyphen_values = true, hide = true)]
        arguments: Vec<OsString>,
    },
    Doctor(Doctor),
    Lint(Lint),
    #[cfg(target_os = "linux")]
    Replay(ferrule_cli::Replay),
    /// Needs Linux
    #[cfg(not(target_os = "linux"))]
    Replay {
        #[arg(allow_hyphen_values = true, hide = true)]
        arguments: Vec<OsString>,
    },
}

/// Finds uncapped CUDA memory pools in Rust source, and uses of the driver's default pool
#[derive(Args)]
#[command(
    after_help = "`// uncapped-pool-ok: <reason>`, on the line or the one above, excuses a finding."
)]
struct Lint {
    /// Files and folders to check whole [default: the tests, examples, benches and cfg(test) code of
    /// the workspace that you are in]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// How to write the findings
    #[arg(long, value_parser = ["text", "json", "github"], conflicts_with = "json")]
    format: Option<String>,
}

fn main() -> ExitCode {
    let Arguments { json, command } = Arguments::parse();
    match command {
        #[cfg(target_os = "linux")]
        Command::Run(run) => run.run(HOOK),
        #[cfg(target_os = "linux")]
        Command::Ps(ps) => Status::of(ps.run(&mut io::stdout())).into(),
        #[cfg(target_os = "linux")]
        Command::Sleep(sleep) => sleep.run().into(),
        #[cfg(target_os = "linux")]
        Command::Wake(wake) => wake.run().into(),
        #[cfg(target_os = "linux")]
        Command::HookPath => HOOK.print_path().into(),
        #[cfg(not(target_os = "linux"))]
        Command::Run { .. } => {
            eprintln!("error: run, ps, sleep and wake need Linux");
            Status::Failed.into()
        }
        Command::Doctor(doctor) => {
            let driver = Driver::load().map_err(Into::into);
            Status::of(doctor.run(driver, &mut io::stdout())).into()
        }
        Command::Lint(Lint { paths, format }) => {
            let format = format.as_deref().unwrap_or(if json { "json" } else { "text" });
            let options = ["--format", format, "--"].map(OsString::from);
            lint::run_cli(options.into_iter().chain(paths.into_iter().map(Into::into)))
        }
        #[cfg(not(target_os = "linux"))]
        Command::Replay { .. } => {
            eprintln!("error: replay needs Linux; copy the file there, where it needs no GPU");
            Status::Failed.into()
        }
        #[cfg(target_os = "linux")]
        Command::Replay(replay) => {
            let load_driver = || Driver::load().map_err(Into::into);
            Status::of(replay.run(load_driver, &mut io::stdout(), &mut io::stderr())).into()
        }
    }
}
