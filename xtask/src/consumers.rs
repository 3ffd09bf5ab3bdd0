//! Building and running the programs of `ci/consumers` outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::workspace::{self, CRATES};

/// A build that has one of these needs more than Rust.
const NATIVE_BUILD_CRATES: [&str; 5] = ["bindgen", "cc", "clang-sys", "cmake", "pkg-config"];

/// Cargo for someone with no toolkit or C compiler. It keeps nothing that only a later build would use.
pub(crate) fn users_cargo(folder: &Path, target: &Path) -> Command {
    let mut command = workspace::cargo();
    as_user(&mut command, folder, target);
    command
}

/// The same, for a command that runs cargo.
pub(crate) fn as_user<'a>(
    command: &'a mut Command,
    folder: &Path,
    target: &Path,
) -> &'a mut Command {
    command.current_dir(folder).env("CARGO_TARGET_DIR", target);
    command.env_remove("CUDA_PATH").env("CC", "false").env("CXX", "false");
    command.env("CARGO_INCREMENTAL", "0").env("CARGO_PROFILE_DEV_DEBUG", "0")
}

/// A copy of the workspace in `ci/consumers`, which has a program for each layer.
pub(crate) struct Consumers {
    origin: &'static str,
    folder: PathBuf,
    target: PathBuf,
}

impl Consumers {
    /// Copies them into `scratch`. `source` gives the manifest key that says where one of
    /// our crates comes from.
    pub(crate) fn create(
        scratch: &Path,
        origin: &'static str,
        target: &Path,
        source: impl Fn(&str) -> String,
    ) -> Result<Self> {
        let folder = scratch.join(origin);
        workspace::copy_sources(&workspace::root().join("ci/consumers"), &folder)?;
        fs::copy(workspace::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
        let mut manifest = fs::read_to_string(folder.join("Cargo.toml"))?;
        for name in CRATES {
            let in_checkout = format!("path = \"../../{name}\"");
            ensure!(manifest.contains(&in_checkout), "ci/consumers/Cargo.toml lacks {in_checkout}");
            manifest = manifest.replace(&in_checkout, &source(name));
        }
        fs::write(folder.join("Cargo.toml"), manifest)?;
        Ok(Self { origin, folder, target: target.to_owned() })
    }

    pub(crate) fn patch_registry(&self, source: impl Fn(&str) -> String) -> Result<()> {
        let path = self.folder.join("Cargo.toml");
        let patches = CRATES.map(|name| format!("ferrule-{name} = {{ {} }}\n", source(name)));
        let manifest = fs::read_to_string(&path)?;
        Ok(fs::write(path, format!("{manifest}\n[patch.crates-io]\n{}", patches.concat()))?)
    }

    fn cargo(&self) -> Command {
        users_cargo(&self.folder, &self.target)
    }

    pub(crate) fn check(&self) -> Result<()> {
        for package in CRATES.map(|name| format!("--package=uses-{name}")) {
            println!("--- {}: {package}", self.origin);
            let arguments = ["tree", "--prefix=none", "--edges=normal,build,dev", &package];
            let tree = workspace::output(self.cargo().args(arguments))?;
            for dependency in tree.lines().filter_map(|line| line.split(' ').next()) {
                ensure!(!NATIVE_BUILD_CRATES.contains(&dependency), "{package} needs {dependency}");
            }
            let action = if package.ends_with("test-utils") { "test" } else { "run" };
            workspace::run(self.cargo().args([action, "--quiet", &package]))?;
        }
        Ok(())
    }
}
