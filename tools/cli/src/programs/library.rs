//! The hook's shared library, which the command carries inside itself.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use ferrule_control::Folder;
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::report;
use crate::Status;

/// The library's bytes and their hash, if this build has them.
#[derive(Debug, Clone, Copy)]
pub struct HookLibrary(pub Option<(&'static [u8], u64)>);

impl HookLibrary {
    /// Prints its path, for `ferrule_torch`.
    pub fn print_path(self) -> Status {
        let print =
            |path: PathBuf| io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat());
        report(self.unpack().and_then(print).map_err(Into::into))
    }

    /// Puts it in the user's cache, or else in the folder of the sockets.
    pub(super) fn unpack(self) -> io::Result<PathBuf> {
        let missing =
            "this build of the command has no hook, which needs glibc on x86-64 or AArch64";
        let (bytes, hash) = self.0.ok_or_else(|| io::Error::other(missing))?;
        let name = format!("libferrule_hook-{hash:016x}.so");
        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
        let cache =
            cache.or_else(|| Some(env::home_dir()?.join(".cache"))).filter(|it| it.is_absolute());
        if let Some(Ok(path)) = cache.map(|cache| place(&cache.join("ferrule"), &name, bytes)) {
            return Ok(path);
        }
        place(Folder::open()?.path(), &name, bytes).map_err(|error| {
            let remedy = "set XDG_CACHE_HOME to a folder that programs may be run from";
            io::Error::other(format!("cannot unpack the hook: {error}; {remedy}"))
        })
    }
}

/// The loader only warns of a library that it cannot preload, so all that it needs is checked here.
fn place(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<PathBuf> {
    let path = folder.join(name);
    if path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte)) {
        return Err(io::Error::other("LD_PRELOAD cannot hold its path"));
    }
    fs::create_dir_all(folder)?;
    if statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other(format!("{} is mounted noexec", folder.display())));
    }
    if fs::read(&path).ok().as_deref() != Some(bytes) {
        // A running program may have the old file mapped.
        let draft = folder.join(format!("{name}.{}", std::process::id()));
        let written = fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, &path));
        written.inspect_err(|_| _ = fs::remove_file(&draft))?;
    }
    Ok(path)
}
