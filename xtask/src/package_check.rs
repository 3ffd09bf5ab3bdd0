//! `cargo xtask package-check`: each package works for someone who has only Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::consumers::Consumers;
use crate::tool_check::{Origin, TOOLS, check_tools, check_wheel};
use crate::workspace::{self, CRATES};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const REQUIRED_FILES: [&str; 3] = ["README.md", "LICENSE-MIT", "LICENSE-APACHE"];

pub(crate) fn run() -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("ferrule-package-check-").tempdir()?;
    let scratch = scratch.path();
    let target = scratch.join("target");

    let unpacked = package(scratch, &target)?;
    let from_package = |name: &str| {
        format!("path = {:?}", unpacked.join(format!("ferrule-{name}-{VERSION}")).display())
    };
    let packaged = Consumers::create(scratch, "packaged", &target, from_package)?;
    // The packages name each other by version alone.
    packaged.patch_registry(from_package)?;
    packaged.check()?;
    let folder_of = |name: &str| unpacked.join(format!("ferrule-{name}-{VERSION}"));
    check_tools(&Origin::Packages(&folder_of), &scratch.join("packaged-tools"), &target)?;

    let repository = snapshot(scratch)?;
    let url = format!("file://{}", repository.display());
    Consumers::create(scratch, "git", &target, |_| format!("git = {url:?}"))?.check()?;
    check_tools(&Origin::Git(&url), &scratch.join("git-tools"), &target)?;
    check_wheel(&scratch.join("wheel"), &target)
}

/// Packages the workspace, and returns the folder where the archives are unpacked. Cargo need not
/// verify them, since each is built from there.
fn package(scratch: &Path, target: &Path) -> Result<PathBuf> {
    let arguments =
        ["package", "--workspace", "--exclude=simulated-libcuda", "--allow-dirty", "--no-verify"];
    workspace::run(workspace::cargo().args(arguments).arg("--target-dir").arg(target))?;

    let unpacked = scratch.join("crates");
    fs::create_dir(&unpacked)?;
    for name in CRATES.iter().chain(&TOOLS).map(|name| format!("ferrule-{name}-{VERSION}")) {
        let archive = target.join(format!("package/{name}.crate"));
        workspace::run(Command::new("tar").arg("-xzf").arg(archive).current_dir(&unpacked))?;
        for file in REQUIRED_FILES {
            ensure!(unpacked.join(&name).join(file).is_file(), "the package {name} has no {file}");
        }
    }
    Ok(unpacked)
}

/// Commits the working tree to a new repository, so that uncommitted changes are checked too.
fn snapshot(scratch: &Path) -> Result<PathBuf> {
    let repository = scratch.join("ferrule.git");
    workspace::run(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository))?;
    for action in [&["add", "--all"][..], &["commit", "--quiet", "--message=Snapshot"]] {
        workspace::run(
            Command::new("git")
                .current_dir(workspace::root())
                .env("GIT_DIR", &repository)
                .env("GIT_WORK_TREE", workspace::root())
                .env("GIT_INDEX_FILE", repository.join("index"))
                .args(["-c", "user.name=xtask", "-c", "user.email=", "-c", "commit.gpgsign=false"])
                .args(action),
        )?;
    }
    Ok(repository)
}
