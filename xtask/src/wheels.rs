//! NVIDIA's headers, unpacked from the wheels pinned in `ci/cuda-wheels.txt`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::workspace;

/// It includes `cuda.h`, and so declares all of the driver that is bound.
#[cfg(any(feature = "abi", feature = "bindings"))]
pub(crate) const DRIVER_HEADER: &str = "cudaGL.h";

/// Where a compiler finds what `header` includes.
#[cfg(any(feature = "abi", feature = "bindings"))]
pub(crate) fn include_options(header: &Path) -> Vec<String> {
    let ours = workspace::root().join("xtask/include");
    let folders = header.parent().into_iter().chain([ours.as_path()]);
    folders.map(|folder| format!("-I{}", folder.display())).collect()
}

/// The folder holding `header`: the toolkit's at `CUDA_PATH` if set, else that of the wheel `label`.
#[cfg(any(feature = "abi", feature = "bindings"))]
pub(crate) fn current_headers(label: &str, header: &str) -> Result<PathBuf> {
    let Some(toolkit) = std::env::var_os("CUDA_PATH").filter(|path| !path.is_empty()) else {
        return folder_of(label, header);
    };
    let include = Path::new(&toolkit).join("include");
    ensure!(
        include.join(header).is_file(),
        "CUDA_PATH is set but {} has no {header}; unset it to use the pinned wheels",
        include.display()
    );
    eprintln!("using {header} from CUDA_PATH");
    Ok(include)
}

/// The folder holding `file` in the wheels `label`, which are fetched on first use.
pub(crate) fn folder_of(label: &str, file: &str) -> Result<PathBuf> {
    let wheel = fetch(label)?;
    find(&wheel, file).with_context(|| format!("{} has no {file}", wheel.display()))
}

fn fetch(label: &str) -> Result<PathBuf> {
    let pins = fs::read_to_string(workspace::root().join("ci/cuda-wheels.txt"))?;
    let requirements = pins
        .lines()
        .filter_map(|line| line.split_once(' '))
        .filter(|(name, _)| *name == label)
        .map(|(_, requirement)| requirement.trim())
        .collect::<Vec<_>>();
    ensure!(!requirements.is_empty(), "ci/cuda-wheels.txt pins no wheel labelled {label}");
    let requirement = requirements.join("+");
    let cache = workspace::root().join("target/cuda-wheels");
    let unpacked = cache.join(requirement.replace("==", "-"));
    if !unpacked.is_dir() {
        eprintln!("fetching {requirement}");
        // Renamed only once whole, so that an interrupted download is never taken for a wheel.
        let partial = cache.join(format!("partial-{}", std::process::id()));
        let status = Command::new("python3")
            .args(["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"])
            .args(["--only-binary", ":all:", "--target"])
            .arg(&partial)
            .args(requirements)
            .env("PIP_ROOT_USER_ACTION", "ignore")
            .stdout(std::io::stderr())
            .status()
            .context("fetching headers needs python3 with pip")?;
        ensure!(status.success(), "pip could not fetch {requirement}");
        fs::rename(&partial, &unpacked)?;
    }
    Ok(unpacked)
}

fn find(folder: &Path, file: &str) -> Option<PathBuf> {
    if folder.join(file).is_file() {
        return Some(folder.to_owned());
    }
    fs::read_dir(folder).ok()?.flatten().find_map(|entry| find(&entry.path(), file))
}
