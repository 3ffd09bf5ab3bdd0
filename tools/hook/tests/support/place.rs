//! A folder where programs run, apart from those of other tests and of the user.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use cuda_test_utils::TestDriver;
use tempfile::TempDir;

/// A library that cargo has built beside the tests.
pub(crate) fn library(name: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(format!("lib{name}.so"))
}

pub(crate) fn is_simulated() -> bool {
    // The library takes none of the simulator's settings, so CI need not repeat these tests for each.
    env::var_os("SIMULATED_DRIVER").is_some()
        || env::var("CUDA_TEST_DRIVER").is_ok_and(|driver| driver == "sim")
        || TestDriver::from_env().unwrap().machine().is_some()
}

/// One of the simulated driver's own functions, of type `T`.
pub(crate) fn simulated<T: Copy>(name: &str) -> Option<T> {
    // SAFETY: the driver is safe to load, and each caller names the function's type.
    unsafe {
        let driver = std::mem::ManuallyDrop::new(libloading::Library::new("libcuda.so.1").unwrap());
        driver.get::<T>(format!("simulated_{name}")).ok().map(|function| *function)
    }
}

/// How many races and other faults it has found in this process.
pub(crate) fn findings() -> usize {
    simulated::<extern "C" fn() -> usize>("findings").map_or(0, |count| count())
}

pub(crate) struct Place(TempDir);

impl Place {
    /// Unless the tests are on a GPU, it has the simulator in the place of NVIDIA's files.
    pub(crate) fn new() -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        if is_simulated() {
            for name in ["libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"] {
                symlink(library("simulated_libcuda"), place.file(name)).unwrap();
            }
            fs::write(place.file("nvidia-smi"), include_str!("nvidia-smi")).unwrap();
            fs::set_permissions(place.file("nvidia-smi"), Permissions::from_mode(0o755)).unwrap();
        }
        place
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for (name, _) in env::vars_os().filter(|it| it.0.to_string_lossy().starts_with("FERRULE_"))
        {
            command.env_remove(name);
        }
        command.current_dir(&self.0).env("FERRULE_RUNTIME_DIR", self.file("programs"));
        if is_simulated() {
            let path = env::var_os("PATH").unwrap_or_default();
            let path = [self.0.path().to_owned()].into_iter().chain(env::split_paths(&path));
            command.env("PATH", env::join_paths(path).unwrap());
            command.env("LD_LIBRARY_PATH", self.0.path()).env("SIMULATED_DRIVER", "1");
        }
        command
    }
}
