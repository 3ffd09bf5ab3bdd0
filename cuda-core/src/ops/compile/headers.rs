//! The toolkit's headers that were installed with an NVRTC.

use std::fs;
use std::path::{Path, PathBuf};

use cuda_driver::Version;

/// A set of headers that NVIDIA packages by itself.
struct Package {
    /// A header that shows it to be installed.
    hallmark: &'static str,
    /// How the names of its headers begin.
    prefixes: &'static [&'static str],
    cuda_13_wheel: &'static str,
    cuda_12_wheel: &'static str,
    /// Where the CUDA 12 wheel puts it. Those of CUDA 13 share a folder.
    cuda_12_folder: &'static str,
    conda: &'static str,
}

const PACKAGES: [Package; 3] = [
    Package {
        hallmark: "cuda_fp16.h",
        prefixes: &[
            "cuda_",
            "cuComplex",
            "cooperative_groups",
            "mma.h",
            "math_constants",
            "vector_",
        ],
        cuda_13_wheel: "nvidia-cuda-runtime",
        cuda_12_wheel: "nvidia-cuda-runtime-cu12",
        cuda_12_folder: "cuda_runtime",
        conda: "cuda-cudart-dev",
    },
    Package {
        hallmark: "crt/mma.h",
        prefixes: &["crt/"],
        cuda_13_wheel: "nvidia-cuda-crt",
        cuda_12_wheel: "nvidia-cuda-nvcc-cu12",
        cuda_12_folder: "cuda_nvcc",
        conda: "cuda-crt",
    },
    Package {
        hallmark: "cuda/atomic",
        prefixes: &["cuda/", "nv/", "cub/", "thrust/"],
        cuda_13_wheel: "nvidia-cuda-cccl",
        cuda_12_wheel: "nvidia-cuda-cccl-cu12",
        cuda_12_folder: "cuda_cccl",
        conda: "cuda-cccl",
    },
];

/// The C and C++ library headers that programs most often ask for.
const STANDARD: &str = "assert.h float.h limits.h math.h stddef.h stdint.h stdio.h stdlib.h \
    string.h cassert cfloat climits cmath cstddef cstdint cstdio cstdlib cstring array limits \
    tuple type_traits utility";

/// The headers in the same install as one NVRTC. No variable is read, since it may name another.
#[derive(Debug)]
pub(super) struct Headers {
    pub(super) folders: Vec<PathBuf>,
    compiler: Version,
    /// The version and the folder of headers that are not the compiler's version, used or not.
    mismatch: Option<(Version, PathBuf)>,
}

impl Headers {
    pub(super) fn installed_with(library: Option<&Path>, compiler: Version) -> Self {
        let mut headers = Self { folders: Vec::new(), compiler, mismatch: None };
        let Some(folders) = library.and_then(|library| folders_around(library, compiler)) else {
            return headers;
        };
        let stated = folders.iter().find_map(|it| Some((stated_version(it)?, it.clone())));
        headers.mismatch = stated.filter(|(version, _)| *version != compiler);
        // pip lets the wheels of one major version drift apart, and they mostly still work.
        if headers.mismatch.as_ref().is_none_or(|(other, _)| other.major() == compiler.major()) {
            headers.folders = folders;
        }
        headers
    }

    /// What to do about a failed compilation, if its log shows the headers to be the cause.
    pub(super) fn advice(&self, log: &str) -> Option<String> {
        let missing = log.split_once("open source file \"").and_then(|it| it.1.split('"').next());
        let install = missing.and_then(|missing| self.how_to_get(missing));
        let mismatch = self.mismatch.as_ref().and_then(|(version, folder)| {
            let folder = folder.display().to_string();
            let compiler = self.compiler;
            (install.is_some() || log.contains(&folder)).then(|| {
                format!("the headers in {folder} are CUDA {version}'s, but NVRTC is {compiler}")
            })
        });
        mismatch.into_iter().chain(install).reduce(|first, second| format!("{first}; {second}"))
    }

    fn how_to_get(&self, missing: &str) -> Option<String> {
        if STANDARD.split(' ').any(|name| name == missing) {
            return Some(format!(
                "NVRTC has no {missing}, nor any other header of the host's C or C++ library; use \
                 those under `cuda/std/`, such as <cuda/std/cstdint>"
            ));
        }
        let has = |header| self.folders.iter().any(|folder| folder.join(header).is_file());
        let absent: Vec<_> = PACKAGES.iter().filter(|package| !has(package.hallmark)).collect();
        absent.iter().flat_map(|it| it.prefixes).find(|&prefix| missing.starts_with(prefix))?;
        let list = |name: fn(&Package) -> &'static str| {
            absent.iter().map(|package| name(package)).collect::<Vec<_>>().join(" ")
        };
        let wheels = match self.compiler.major() {
            12 => list(|package| package.cuda_12_wheel),
            _ => list(|package| package.cuda_13_wheel),
        };
        Some(format!(
            "{missing} was not installed with this NVRTC; in its environment, and for CUDA {}, \
             run `pip install {wheels}` or `conda install {}`",
            self.compiler,
            list(|package| package.conda)
        ))
    }
}

/// The library is in a folder such as `lib` or `bin/x64` under its install's root. A link to it may
/// be in another install, or in a view that joins several packages.
fn folders_around(library: &Path, compiler: Version) -> Option<Vec<PathBuf>> {
    // On Windows a canonical path is one that NVRTC cannot join a header's name to.
    let real = library.canonicalize().ok().filter(|_| cfg!(unix));
    let files = real.as_deref().into_iter().chain([library]);
    let roots = files.flat_map(|file| file.ancestors().skip(2).take(2));
    let mut found: Vec<_> = roots.map(folders_under).filter(|it| !it.is_empty()).collect();
    // The sort is stable, so the nearest wins among equals.
    found.sort_by_key(|folders| !folders.iter().any(|it| stated_version(it) == Some(compiler)));
    found.into_iter().next()
}

fn folders_under(root: &Path) -> Vec<PathBuf> {
    let of_wheels = PACKAGES.map(|package| root.join(package.cuda_12_folder).join("include"));
    let folders = [root.join("include/cccl"), root.join("include")].into_iter().chain(of_wheels);
    folders.filter(|folder| holds_toolkit_headers(folder)).collect()
}

pub(super) fn holds_toolkit_headers(folder: &Path) -> bool {
    PACKAGES.iter().any(|package| folder.join(package.hallmark).is_file())
}

fn stated_version(folder: &Path) -> Option<Version> {
    let text = fs::read(folder.join("cuda.h")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let number = text.split_once("#define CUDA_VERSION")?.1.split_whitespace().next()?;
    number.parse().ok().map(Version::from_raw)
}
