//! One file of a checkpoint. It is open only while it is read, since a model may have thousands.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

use super::header::{self, Header};
use super::host::Host;
use crate::base::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(super) struct Shard {
    /// As the user gave it, for messages.
    pub(super) path: PathBuf,
    /// The working folder may change.
    absolute: PathBuf,
    /// From before its header was read.
    stamp: Stamp,
}

/// What changes when a file is written or replaced.
#[derive(Debug, PartialEq)]
struct Stamp {
    size: u64,
    modified: Option<SystemTime>,
    /// A copy can keep the time of modification, but neither of these.
    #[cfg(unix)]
    inode_and_change: (u64, i64, i64),
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Self {
            size: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            inode_and_change: (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

impl Shard {
    /// Reads its header, which must have the tensors that are `listed`.
    pub(super) fn read(
        path: &Path,
        listed: &BTreeSet<String>,
        host: Host<'_>,
    ) -> Result<(Self, Header)> {
        Self::read_header(path, listed, host).map_err(|error| error.about(path.display()))
    }

    fn read_header(
        path: &Path,
        listed: &BTreeSet<String>,
        host: Host<'_>,
    ) -> Result<(Self, Header)> {
        let file = header::open_regular(path).map_err(|error| match listed.first() {
            Some(name) => error.about(format_args!("the shard of the tensor {name:?}")),
            None => error,
        })?;
        let stamp = Stamp::of(&file.metadata()?);
        let header = header::read(&file, host)?;
        let mut missing = BTreeSet::from_iter(listed);
        for tensor in &header.tensors {
            missing.remove(&tensor.name);
        }
        if let Some(name) = missing.first() {
            return Err(Error::invalid(format!(
                "it lacks the tensor {name:?}, which the index lists"
            )));
        }
        Ok((Self { path: path.to_owned(), absolute: path::absolute(path)?, stamp }, header))
    }

    pub(super) fn open(&self) -> Result<File> {
        header::open_regular(&self.absolute).map_err(|error| error.about(self.path.display()))
    }

    /// Call after reading `file`. A save over it would leave parts of two models in memory.
    pub(super) fn check_unchanged(&self, file: &File) -> Result<()> {
        let now = [file.metadata(), fs::metadata(&self.absolute)];
        if now.iter().all(|it| it.as_ref().is_ok_and(|it| Stamp::of(it) == self.stamp)) {
            return Ok(());
        }
        let problem = format!(
            "{}: it changed during the load, or since the checkpoint was opened; open and load it \
             again",
            self.path.display()
        );
        Err(Error::of(ErrorKind::Io, problem))
    }
}
