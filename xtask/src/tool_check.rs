//! The part of `cargo xtask package-check` that uses the tools as someone with only Rust would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::consumers::{as_user, users_cargo};
use crate::workspace::{self, CRATES};

/// The folders under `tools`. Each is published as `ferrule-<folder>`.
pub(crate) const TOOLS: [&str; 4] = ["cli", "control", "embed", "hook"];

const SNAPSHOT: &str = "cuda-test-utils/tests/trace/pickles/protocol-4.pickle";
const SNAPSHOT_PEAK: u64 = 57_700;
/// Prints the driver's codes for 8 MiB, and then for 32.
const ALLOCATE: &str = "
from ctypes import *
driver, context, address = CDLL('libcuda.so.1'), c_void_p(), c_uint64()
driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(byref(context), 0), driver.cuCtxSetCurrent(context)
print(*(driver.cuMemAlloc_v2(byref(address), c_size_t(size << 20)) for size in (8, 32)))";

pub(crate) enum Origin<'a> {
    /// Gives the folder where a package, named without `ferrule-`, is unpacked.
    Packages(&'a dyn Fn(&str) -> PathBuf),
    Git(&'a str),
}

pub(crate) fn check_tools(origin: &Origin<'_>, folder: &Path, target: &Path) -> Result<()> {
    fs::create_dir(folder)?;
    let cargo = |action: &str| {
        let mut command = users_cargo(folder, target);
        command.args([action, "--quiet"]);
        // The packages name each other by version alone.
        if let Origin::Packages(folder_of) = origin {
            let patch = |name| format!("patch.crates-io.ferrule-{name}.path={:?}", folder_of(name));
            let libraries = CRATES.iter().chain(&TOOLS[1..]);
            command.args(libraries.map(|name| format!("--config={}", patch(name))));
        }
        command
    };

    println!("--- the command, in {}", folder.display());
    let mut install = cargo("install");
    match origin {
        Origin::Packages(folder_of) => install.arg("--path").arg(folder_of("cli")),
        Origin::Git(url) => install.args(["--locked", "--git", url, "ferrule-cli"]),
    };
    workspace::run(install.args(["--debug", "--root"]).arg(folder))?;
    replay_a_snapshot(folder)?;
    let mut capped = Command::new(folder.join("bin/ferrule"));
    assert_capped(capped.args(["run", "--cap", "16MiB", "--", "python3", "-c", ALLOCATE]), folder)?;

    println!("--- the hook, in {}", folder.display());
    write_hook_user(origin, folder)?;
    workspace::run(&mut cargo("build"))
}

/// Builds the wheel, and installs it in a new environment.
pub(crate) fn check_wheel(folder: &Path, target: &Path) -> Result<()> {
    println!("--- the wheel, in {}", folder.display());
    fs::create_dir(folder)?;
    let pip = |arguments: &[&str]| {
        let mut command = Command::new("python3");
        as_user(&mut command, folder, target).args(["-m", "pip", "--quiet"]).args(arguments);
        command
    };
    let mut build = pip(&["wheel", "--config-settings=build-args=--profile dev"]);
    workspace::run(build.arg(workspace::root()))?;
    workspace::run(Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(folder))?;
    let install = ["--python=bin/python", "install", "--no-index", "--find-links=.", "ferrule"];
    workspace::run(&mut pip(&install))?;

    let python = folder.join("bin/python");
    let mut capped = Command::new(folder.join("bin/ferrule"));
    assert_capped(capped.args(["run", "--cap=16MiB"]).arg(&python).args(["-c", ALLOCATE]), folder)?;
    let program = format!("import ferrule_torch; ferrule_torch.install(cap='16MiB')\n{ALLOCATE}");
    assert_capped(Command::new(python).args(["-c", &program]), folder)
}

/// Runs a command that ends in [`ALLOCATE`], on the simulator.
fn assert_capped(command: &mut Command, folder: &Path) -> Result<()> {
    fs::copy(crate::compatibility::simulated_driver()?, folder.join("libcuda.so.1"))?;
    command.current_dir(folder).env("LD_LIBRARY_PATH", folder);
    command.env("XDG_CACHE_HOME", folder).env("FERRULE_RUNTIME_DIR", folder.join("programs"));
    let codes = workspace::output(command)?;
    ensure!(codes.trim() == "0 2", "under a cap, the allocations gave {codes}");
    Ok(())
}

fn replay_a_snapshot(folder: &Path) -> Result<()> {
    fs::copy(workspace::root().join(SNAPSHOT), folder.join("job.pickle"))?;
    let mut ferrule = Command::new(folder.join("bin/ferrule"));
    ferrule.args(["replay", "job.pickle", "--json", "--find-cap", "--chart", "job.html"]);
    let report: Value = serde_json::from_str(&workspace::output(ferrule.current_dir(folder))?)?;
    ensure!(report["peak_live"] == SNAPSHOT_PEAK, "the installed command reported {report}");
    ensure!(folder.join("job.html").is_file(), "the installed command drew no chart");
    Ok(())
}

/// A shared library, such as a server's Python module.
fn write_hook_user(origin: &Origin<'_>, folder: &Path) -> Result<()> {
    let source = match origin {
        Origin::Packages(folder_of) => format!("path = {:?}", folder_of("hook")),
        Origin::Git(url) => format!("git = {url:?}"),
    };
    let manifest = format!(
        "[workspace]\n[package]\nname = \"uses-hook\"\nedition = \"2024\"\n\
         [lib]\npath = \"lib.rs\"\ncrate-type = [\"cdylib\"]\n\
         [dependencies]\nferrule-hook = {{ {source} }}\n"
    );
    fs::write(folder.join("Cargo.toml"), manifest)?;
    fs::copy(workspace::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    Ok(fs::write(folder.join("lib.rs"), "use ferrule_hook as _;\n")?)
}
