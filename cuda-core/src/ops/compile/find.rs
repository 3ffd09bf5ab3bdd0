//! Loading the libraries that are installed.

#![allow(unsafe_code)]

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use cuda_driver::nvjitlink::NvJitLink;
use cuda_driver::nvrtc::Nvrtc;
use cuda_driver::{ComputeCapability, Version};

use super::Compiler;
#[cfg(feature = "compile-cache")]
use super::cache::Build;
use super::error::refused;
use super::headers::Headers;
use super::locate::{NVJITLINK, NVRTC};
use crate::base::{Error, ErrorKind, Mutex, Rank, Result};
use crate::runtime::Device;

/// One NVRTC, and what came with it.
#[derive(Debug)]
pub(super) struct Install {
    pub(super) nvrtc: Nvrtc,
    pub(super) path: Option<PathBuf>,
    pub(super) version: Version,
    pub(super) architectures: Vec<ComputeCapability>,
    pub(super) headers: Headers,
    /// Taken at once, since the file may be replaced while the library is loaded.
    #[cfg(feature = "compile-cache")]
    pub(super) build: Option<Build>,
    linker: OnceLock<FoundLinker>,
}

/// An nvJitLink that suits an [`Install`].
#[derive(Debug)]
pub(super) struct FoundLinker {
    pub(super) library: NvJitLink,
    pub(super) version: Version,
    #[cfg(feature = "compile-cache")]
    pub(super) build: Option<Build>,
}

impl FoundLinker {
    /// # Safety
    /// The library is nvJitLink.
    unsafe fn load(path: &Path) -> Result<Self> {
        const LAST_WITH_NO_VERSION: Version = Version::new(12, 2);
        // SAFETY: passed on to the caller.
        let library = unsafe { NvJitLink::load_from(path) }.map_err(refused)?;
        Ok(Self {
            version: library.version().map_err(refused)?.unwrap_or(LAST_WITH_NO_VERSION),
            #[cfg(feature = "compile-cache")]
            build: library.path().as_deref().and_then(Build::of),
            library,
        })
    }

    /// Whether it can read what that version of NVRTC makes. The driver's version does not matter.
    pub(super) fn suits(&self, compiler: Version) -> bool {
        self.version.major() == compiler.major() && self.version >= compiler
    }
}

/// The device that a compiler is wanted for.
#[derive(Clone, Copy, PartialEq)]
struct Needs {
    driver_major: u32,
    architecture: ComputeCapability,
}

impl Install {
    /// # Safety
    /// As [`Compiler::load_from`].
    unsafe fn load(path: &Path) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let nvrtc = unsafe { Nvrtc::load_from(path) };
        let nvrtc = nvrtc.map_err(|error| Error::new(ErrorKind::NotFound, error))?;
        let path = nvrtc.path();
        let version = nvrtc.version().map_err(refused)?;
        Ok(Self {
            architectures: nvrtc.architectures().map_err(refused)?,
            headers: Headers::installed_with(path.as_deref(), version),
            #[cfg(feature = "compile-cache")]
            build: path.as_deref().and_then(Build::of),
            linker: OnceLock::new(),
            path,
            version,
            nvrtc,
        })
    }

    fn find(needs: Option<Needs>) -> Result<Arc<Self>> {
        type Found = Vec<(Option<Needs>, Arc<Install>)>;
        static FOUND: Mutex<Found> = Mutex::new(Rank::Compilers, Vec::new());
        if let Some((_, found)) = FOUND.lock().iter().find(|(asked, _)| *asked == needs) {
            return Ok(found.clone());
        }
        let mut attempts = Vec::new();
        for path in NVRTC.candidates(None) {
            // SAFETY: what is installed under NVRTC's name, or named by the user, is trusted to be it.
            attempts.push(match unsafe { Self::load(&path) }.map(Arc::new) {
                Ok(found) => match needs.and_then(|needs| found.shortfall(needs)) {
                    Some(why) => format!("{} is NVRTC {}, {why}", path.display(), found.version),
                    None => {
                        FOUND.lock().push((needs, found.clone()));
                        return Ok(found);
                    }
                },
                Err(error) => error.to_string(),
            });
        }
        let major = needs.map_or(13, Needs::newest_major);
        Err(Error::of(ErrorKind::NotFound, NVRTC.not_found(major, &attempts)))
    }

    pub(super) fn linker(&self) -> Result<&FoundLinker> {
        if let Some(found) = self.linker.get() {
            return Ok(found);
        }
        let mut attempts = Vec::new();
        for path in NVJITLINK.candidates(self.path.as_deref()) {
            // SAFETY: what is installed under its name, or named by the user, is trusted to be it.
            attempts.push(match unsafe { FoundLinker::load(&path) } {
                Ok(found) if found.suits(self.version) => {
                    return Ok(self.linker.get_or_init(|| found));
                }
                Ok(found) => format!(
                    "{} is nvJitLink {}, and NVRTC {} needs one of its major version and no older",
                    path.display(),
                    found.version,
                    self.version
                ),
                Err(error) => error.to_string(),
            });
        }
        Err(Error::of(ErrorKind::NotFound, NVJITLINK.not_found(self.version.major(), &attempts)))
    }

    fn shortfall(&self, needs: Needs) -> Option<String> {
        if self.version.major() > needs.driver_major {
            return Some("too new for the driver".to_owned());
        }
        let oldest = self.architectures.iter().min()?;
        let own = needs.architecture;
        (*oldest > own).then(|| {
            format!("which starts at compute capability {oldest}, and the device's is {own}")
        })
    }
}

impl Needs {
    fn newest_major(self) -> u32 {
        const OLDEST_IN_13: ComputeCapability = ComputeCapability { major: 7, minor: 5 };
        if self.architecture < OLDEST_IN_13 { 12 } else { self.driver_major }
    }
}

impl Compiler {
    /// NVRTC 13 or 12, from the first of these places that has it. Later calls get the same one.
    ///
    /// 1. The file or folder in `FERRULE_NVRTC_PATH`. If that is set, nothing else is tried.
    /// 2. The loader's search path.
    /// 3. The toolkit at `CUDA_PATH`, `CUDA_HOME`, `CONDA_PREFIX` or `/usr/local/cuda`.
    /// 4. NVIDIA's wheels, in `PYTHONPATH`, the active environment, `~/.local` or a Python on `PATH`.
    ///
    /// Neither this nor compiling with the result initialises CUDA, so the process may still fork.
    ///
    /// # Errors
    /// [`ErrorKind::NotFound`], with what was tried and how to install it.
    pub fn find() -> Result<Self> {
        Install::find(None).map(Self::of)
    }

    /// Like [`Compiler::find`], but passes over an NVRTC too new for the device or its driver.
    pub fn find_for(device: &Device) -> Result<Self> {
        let driver_major = device.driver().version().major();
        let needs = Needs { driver_major, architecture: device.compute_capability()? };
        Ok(Self { may_use_driver: true, ..Self::of(Install::find(Some(needs))?) })
    }

    /// The NVRTC at `path`.
    ///
    /// # Safety
    /// The library is NVRTC. Loading runs its initialisers.
    pub unsafe fn load_from(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Install::load(path.as_ref()) }.map(Arc::new).map(Self::of)
    }
}
