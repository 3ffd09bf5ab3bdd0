//! Project tasks: `cargo xtask --help`.

#[cfg(feature = "abi")]
mod abi;
mod bench;
#[cfg(feature = "bindings")]
mod bindings;
mod ci;
mod compatibility;
mod consumers;
mod gpu_bundle;
#[cfg(feature = "layers")]
mod layers;
#[cfg(feature = "lint")]
mod lint_mempools;
mod package_check;
mod tool_check;
mod wheels;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Tasks for working on Ferrule.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compare cuda-sys with the CUDA 12.0, 12.9 and newest headers (needs a C compiler).
    Abi,
    /// Draw the chart, and print the Markdown tables, for a run of the benchmark.
    Bench(bench::Options),
    /// Regenerate cuda-sys from NVIDIA's headers (needs libclang).
    Bindings {
        /// Write nothing, and fail if the checked-in files differ.
        #[arg(long)]
        check: bool,
    },
    /// Run what CI runs, or only the steps named.
    Ci { steps: Vec<OsString> },
    /// Build and run the code in the manual of each release in ci/releases.txt, on today's libraries.
    Compatibility,
    /// Build tests, examples and the benchmark for a GPU host that has no Rust.
    GpuBundle(gpu_bundle::Options),
    /// Check the order of imports among cuda-core's folders, and which files may hold `unsafe`.
    Layers,
    /// Find uncapped memory pools in tests, examples and benchmarks.
    #[command(disable_help_flag = true)]
    LintMempools {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Package the crates, then build and run small programs on them outside the checkout.
    PackageCheck,
    /// Fetch a wheel pinned in ci/cuda-wheels.txt, and print the path of a file in it.
    Wheel { label: String, file: String },
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        #[cfg(feature = "abi")]
        Task::Abi => abi::run()?,
        #[cfg(not(feature = "abi"))]
        Task::Abi => return workspace::rerun_with("abi"),
        #[cfg(feature = "bindings")]
        Task::Bindings { check } => bindings::run(check)?,
        #[cfg(not(feature = "bindings"))]
        Task::Bindings { .. } => return workspace::rerun_with("bindings"),
        Task::Bench(options) => bench::run(&options)?,
        Task::Ci { steps } => return ci::run(&steps),
        Task::Compatibility => compatibility::run()?,
        Task::GpuBundle(options) => gpu_bundle::run(&options)?,
        #[cfg(feature = "layers")]
        Task::Layers => layers::run()?,
        #[cfg(not(feature = "layers"))]
        Task::Layers => return workspace::rerun_with("layers"),
        #[cfg(feature = "lint")]
        Task::LintMempools { arguments } => return Ok(lint_mempools::run(arguments)),
        #[cfg(not(feature = "lint"))]
        Task::LintMempools { .. } => return workspace::rerun_with("lint"),
        Task::PackageCheck => package_check::run()?,
        Task::Wheel { label, file } => {
            println!("{}", wheels::folder_of(&label, &file)?.join(file).display());
        }
    }
    Ok(ExitCode::SUCCESS)
}
