//! Where things are, and how to run other programs.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The library crates' folders, lowest layer first. Each is published as `ferrule-<folder>`.
pub(crate) const CRATES: [&str; 4] = ["cuda-sys", "cuda-driver", "cuda-core", "cuda-test-utils"];

/// The checkout. `cargo run` names it at run time, which stays right if the build is shared.
pub(crate) fn root() -> PathBuf {
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&xtask).parent().map(Path::to_owned).unwrap_or_default()
}

pub(crate) fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root());
    command
}

/// Runs `command`, which must succeed.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// Runs `command`, which must succeed, and returns what it printed.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed ({})", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Runs a cargo command that builds, and returns its JSON messages.
pub(crate) fn build_messages(cargo: &mut Command) -> Result<Vec<Value>> {
    let messages = output(cargo.arg("--message-format=json-render-diagnostics"))?;
    Ok(messages.lines().flat_map(serde_json::from_str).collect())
}

pub(crate) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Runs `command` in our place: its exit code is ours.
pub(crate) fn hand_over(command: &mut Command) -> Result<ExitCode> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    Ok(status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, Into::into))
}

/// Rebuilds xtask with `feature` and hands it this invocation.
#[allow(dead_code, reason = "unused when every feature is on")]
pub(crate) fn rerun_with(feature: &str) -> Result<ExitCode> {
    hand_over(
        cargo()
            .current_dir(env::current_dir()?)
            .args([
                "run",
                "--quiet",
                "--package",
                "xtask",
                "--no-default-features",
                "--features",
                feature,
            ])
            .arg("--manifest-path")
            .arg(root().join("Cargo.toml"))
            .arg("--")
            .args(env::args_os().skip(1)),
    )
}

/// Copies a folder of sources, leaving out whatever was built in it.
pub(crate) fn copy_sources(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from).with_context(|| format!("cannot read {}", from.display()))? {
        let name = entry?.file_name();
        let (from, to) = (from.join(&name), to.join(&name));
        if !from.is_dir() {
            fs::copy(&from, to).with_context(|| format!("cannot copy {}", from.display()))?;
        } else if name != "target" && name != "__pycache__" {
            copy_sources(&from, &to)?;
        }
    }
    Ok(())
}
