//! Where NVIDIA's compiler libraries may be.

use std::env;
use std::path::{Path, PathBuf};

/// One of the toolkit's libraries, in its CUDA 13 and 12 forms.
pub(super) struct Library {
    pub(super) title: &'static str,
    /// Names the library, or its folder. When it is set, nothing else is tried.
    variable: &'static str,
    names: [&'static str; 2],
    /// Its wheel, without the `-cu12` that CUDA 12 adds.
    wheel: &'static str,
    /// Its folder among the CUDA 12 wheels. Those of CUDA 13 share one.
    wheel_folder: &'static str,
}

pub(super) const NVRTC: Library = Library {
    title: "NVRTC",
    variable: "FERRULE_NVRTC_PATH",
    names: if cfg!(windows) {
        ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
    } else {
        ["libnvrtc.so.13", "libnvrtc.so.12"]
    },
    wheel: "nvidia-cuda-nvrtc",
    wheel_folder: "cuda_nvrtc",
};

pub(super) const NVJITLINK: Library = Library {
    title: "nvJitLink",
    variable: "FERRULE_NVJITLINK_PATH",
    names: if cfg!(windows) {
        ["nvJitLink_130_0.dll", "nvJitLink_120_0.dll"]
    } else {
        ["libnvJitLink.so.13", "libnvJitLink.so.12"]
    },
    wheel: "nvidia-nvjitlink",
    wheel_folder: "nvjitlink",
};

const TOOLKIT_FOLDERS: &[&str] = if cfg!(windows) {
    &["bin/x64", "bin", "Library/bin/x64", "Library/bin"]
} else {
    &["lib64", "lib"]
};
const WHEEL_LIBRARIES: &str = if cfg!(windows) { "bin" } else { "lib" };
const CUDA_13_WHEELS: &str =
    if cfg!(windows) { "nvidia/cu13/bin/x86_64" } else { "nvidia/cu13/lib" };

impl Library {
    fn chosen_by_user(&self) -> Option<PathBuf> {
        env::var_os(self.variable).filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    /// The files to try, best first. A bare name is for the loader to find. Those in the same install
    /// as the library `beside` lead.
    pub(super) fn candidates(&self, beside: Option<&Path>) -> Vec<PathBuf> {
        match self.chosen_by_user() {
            Some(folder) if folder.is_dir() => return under_each(&[folder], &self.names),
            Some(file) => return vec![file],
            None => {}
        }
        let cuda_12_wheel = format!("nvidia/{}/{WHEEL_LIBRARIES}", self.wheel_folder);
        let mut folders = under_each(&toolkits(), TOOLKIT_FOLDERS);
        folders.extend(under_each(&python_folders(), &[CUDA_13_WHEELS, &cuda_12_wheel]));
        let up = |levels| beside.and_then(|library| library.ancestors().nth(levels));
        let near = [up(1).map(Path::to_owned), up(4).map(|packages| packages.join(&cuda_12_wheel))];
        let near: Vec<_> = near.into_iter().flatten().collect();
        [self.files_in(&near), self.names.map(PathBuf::from).into(), self.files_in(&folders)]
            .concat()
    }

    fn files_in(&self, folders: &[PathBuf]) -> Vec<PathBuf> {
        under_each(folders, &self.names).into_iter().filter(|file| file.is_file()).collect()
    }

    /// Says where the search went, how to get the library for CUDA `major`, and why each candidate
    /// would not do.
    pub(super) fn not_found(&self, major: u32, attempts: &[String]) -> String {
        let Self { title, variable, wheel, .. } = self;
        let suffix = if major == 12 { "-cu12" } else { "" };
        let searched = match self.chosen_by_user() {
            Some(_) => format!("at {variable}"),
            None => "on the loader's path, in CUDA_PATH or among Python's packages".to_owned(),
        };
        format!(
            "no usable {title} was found {searched}; run `pip install {wheel}{suffix}`, or install \
             the CUDA toolkit and set CUDA_PATH, or set {variable} to the library\n  {}",
            attempts.join("\n  ")
        )
    }
}

fn under_each(roots: &[PathBuf], names: &[&str]) -> Vec<PathBuf> {
    roots.iter().flat_map(|root| names.iter().map(|name| root.join(name))).collect()
}

/// Relative entries are left out: code is never loaded from the working directory unasked.
fn listed_in(variable: &str) -> Vec<PathBuf> {
    let paths = env::var_os(variable).unwrap_or_default();
    env::split_paths(&paths).filter(|path| path.is_absolute()).collect()
}

fn toolkits() -> Vec<PathBuf> {
    let mut roots = ["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"].map(listed_in).concat();
    roots.extend(cfg!(unix).then(|| PathBuf::from("/usr/local/cuda")));
    roots
}

/// Where pip installs, worked out without running Python.
fn python_folders() -> Vec<PathBuf> {
    let in_home = under_each(&listed_in("HOME"), &[".local"]);
    let mut prefixes = [listed_in("VIRTUAL_ENV"), listed_in("CONDA_PREFIX"), in_home].concat();
    for folder in listed_in("PATH") {
        if folder.join("python3").is_file() {
            prefixes.extend(folder.parent().map(Path::to_owned));
        }
        if folder.join("python.exe").is_file() {
            prefixes.push(folder);
        }
    }
    prefixes.extend(cfg!(unix).then(|| PathBuf::from("/usr/local")));
    let mut folders = listed_in("PYTHONPATH");
    for prefix in prefixes.iter() {
        folders.extend(package_folders(prefix));
    }
    folders
}

fn package_folders(prefix: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)))
        .collect();
    folders.sort_unstable();
    folders.push(prefix.join("Lib/site-packages"));
    folders
}
