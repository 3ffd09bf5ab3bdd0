//! The folder through which one user's programs find each other.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::SocketAddr;
use std::path::{self, Path, PathBuf};
use std::{env, io};

use crate::client::Program;
use crate::variables;

const SOCKET_ENDING: &str = ".socket";
const TURN_TAKER_ENDING: &str = ".turns.socket";

/// A folder that only this user can enter.
#[derive(Debug, Clone)]
pub struct Folder(PathBuf);

impl Folder {
    /// Makes it if need be. It is the same for all of a user's logins and services.
    pub fn open() -> io::Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let chosen = env::var_os(variables::FOLDER).filter(|path| !path.is_empty());
        let path = path::absolute(chosen.unwrap_or_else(|| format!("/tmp/ferrule-{user}").into()))?;
        let check = || {
            // Its programs would run with no socket, and so seem to obey every command.
            if SocketAddr::from_pathname(Self(path.clone()).socket(0, true)).is_err() {
                return Err(io::Error::other("its path is too long for a socket's"));
            }
            DirBuilder::new().mode(0o700).recursive(true).create(&path)?;
            let found = fs::symlink_metadata(&path)?;
            if found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 {
                return Ok(());
            }
            Err(io::Error::other("it must be a folder of yours that nobody else can enter"))
        };
        match check() {
            Ok(()) => Ok(Self(path)),
            Err(error) => {
                let (path, variable) = (path.display(), variables::FOLDER);
                let message = format!("cannot use {path}: {error}; {variable} can name another");
                Err(io::Error::new(error.kind(), message))
            }
        }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The socket of the process that has drawn the number `key`.
    pub fn socket(&self, key: u64, takes_turns: bool) -> PathBuf {
        let ending = if takes_turns { TURN_TAKER_ENDING } else { SOCKET_ENDING };
        self.0.join(format!("{key:016x}{ending}"))
    }

    /// Every process that has started CUDA under the hook, and some that were killed.
    pub fn programs(&self) -> io::Result<Vec<Program>> {
        self.sockets(SOCKET_ENDING)
    }

    /// Those of them that sleep when they are idle.
    pub fn turn_takers(&self) -> io::Result<Vec<Program>> {
        self.sockets(TURN_TAKER_ENDING)
    }

    fn sockets(&self, ending: &str) -> io::Result<Vec<Program>> {
        let mut programs = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().ends_with(ending) {
                programs.push(Program::at(entry.path()));
            }
        }
        Ok(programs)
    }
}
