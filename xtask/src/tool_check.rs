//! The part of `cargo xtask package-check` that uses the tools as someone with only Rust would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::consumers::users_cargo;
use crate::workspace::{self, CRATES};

/// The folders under `tools`. Each is published as `ferrule-<folder>`.
pub(crate) const TOOLS: [&str; 2] = ["cli", "hook"];

const SNAPSHOT: &str = "cuda-test-utils/tests/trace/pickles/protocol-4.pickle";
const SNAPSHOT_PEAK: u64 = 57_700;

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
            command.args(CRATES.map(|name| format!("--config={}", patch(name))));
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

    println!("--- the hook, in {}", folder.display());
    write_hook_user(origin, folder)?;
    workspace::run(&mut cargo("build"))?;
    let mut readelf = Command::new("readelf");
    let links = workspace::output(readelf.arg("-d").arg(target.join("debug/libuses_hook.so")))?;
    ensure!(!links.contains("libcuda"), "the hook's link arguments reached its user:\n{links}");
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
