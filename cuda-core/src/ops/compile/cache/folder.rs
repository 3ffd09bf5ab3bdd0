//! The files of a cache. An entry appears whole, by a rename, and is never changed.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::NamedTempFile;

use super::entry::VERSION;
use super::key::Key;
use super::tally::{self, FolderTime, LockedTally, Tally};

/// Ends the name of every file of ours. Those that a killed writer left age out like entries.
const SUFFIX: &str = ".ferrule-cache";

/// A folder with more files than this has a tally. A smaller one is listed at each write.
const FEW_FILES: usize = 128;
/// A large folder that is full gives up this share of its cap, so that listings are rare.
const SPARE_SHARE: u64 = 16;

#[derive(Debug)]
pub(super) struct Folder(PathBuf);

/// A file, as it was when the folder was listed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Listed {
    used: SystemTime,
    len: u64,
    path: PathBuf,
}

/// What a listing found, less what was evicted.
struct Listing {
    files: usize,
    bytes: u64,
}

impl Folder {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&path)?;
        Ok(Self(path))
    }

    fn path_of(&self, key: &Key) -> PathBuf {
        self.0.join(format!("v{VERSION}-{key}{SUFFIX}"))
    }

    pub(super) fn read(&self, key: &Key) -> Option<Vec<u8>> {
        let path = self.path_of(key);
        // Opening a pipe would block.
        fs::metadata(&path).ok().filter(Metadata::is_file)?;
        // Windows sets a file's time only through a handle that may write.
        let writable =
            cfg!(windows).then(|| File::options().read(true).write(true).open(&path).ok());
        let mut file = writable.flatten().or_else(|| File::open(&path).ok())?;
        file.metadata().ok().filter(is_trusted)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        // In a read-only folder nothing is evicted, so the time does not matter.
        _ = file.set_modified(SystemTime::now());
        Some(bytes)
    }

    pub(super) fn write(&self, key: &Key, bytes: &[u8], cap: u64) -> io::Result<()> {
        let room = cap.checked_sub(bytes.len() as u64);
        // A cleaner of temporary files may have taken the folder.
        Self::open(&self.0)?;
        let mut locked = LockedTally::open(&self.0);
        let tally = locked.as_ref().and_then(|locked| locked.read(&self.0));
        let tally = match tally.filter(|tally| Some(tally.bytes) <= room) {
            Some(tally) => {
                self.put(key, bytes)?;
                Tally {
                    folder_time: FolderTime::renew(&self.0)?,
                    bytes: tally.bytes + bytes.len() as u64,
                    writes_left: tally.writes_left - 1,
                }
            }
            None => {
                // First, so that a full disk has room again, and last, for what others wrote meanwhile.
                let before = self.shrink_to(room.unwrap_or(cap))?;
                room.ok_or(io::ErrorKind::FileTooLarge)?;
                self.put(key, bytes)?;
                if locked.is_none() && before.files > FEW_FILES {
                    _ = self.create_tally();
                    locked = LockedTally::open(&self.0);
                }
                let folder_time = FolderTime::renew(&self.0)?;
                let Listing { files, bytes } = self.shrink_to(cap)?;
                Tally { folder_time, bytes, writes_left: files as u64 }
            }
        };
        if let Some(locked) = locked {
            // The entry is kept either way, and the old tally no longer matches the folder.
            _ = locked.write(tally);
        }
        Ok(())
    }

    fn create_tally(&self) -> io::Result<()> {
        let file = self.temporary()?;
        file.as_file().set_len(size_of::<Tally>() as u64)?;
        file.persist_noclobber(self.0.join(tally::NAME))?;
        Ok(())
    }

    /// There is no `fsync`: what a power cut tears fails its checksum.
    fn put(&self, key: &Key, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.temporary()?;
        file.write_all(bytes)?;
        // The kernel's own stamp is coarser than the one that a hit sets.
        file.as_file().set_modified(SystemTime::now())?;
        file.persist(self.path_of(key))?;
        Ok(())
    }

    /// For its owner alone.
    fn temporary(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().prefix("partial-").suffix(SUFFIX).tempfile_in(&self.0)
    }

    /// The least recently used come first.
    fn list(&self) -> io::Result<Vec<Listed>> {
        let paths = fs::read_dir(&self.0)?.flatten().map(|entry| entry.path());
        let ours = paths.filter(|path| path.to_string_lossy().ends_with(SUFFIX));
        let mut files: Vec<_> = ours.filter_map(Listed::of).collect();
        files.sort_unstable();
        Ok(files)
    }

    fn shrink_to(&self, mut most: u64) -> io::Result<Listing> {
        let files = self.list()?;
        let mut left = Listing { files: files.len(), bytes: files.iter().map(|it| it.len).sum() };
        if left.bytes > most && left.files > FEW_FILES {
            most -= most / SPARE_SHARE;
        }
        for file in files {
            if left.bytes <= most {
                break;
            }
            match self.evict(&file) {
                Ok(false) => {}
                Err(error) if error.kind() != io::ErrorKind::NotFound => {}
                _ => left = Listing { files: left.files - 1, bytes: left.bytes - file.len },
            }
        }
        Ok(left)
    }

    /// Removes the file, unless it has been replaced or used since it was listed. It is moved aside
    /// for the check, so that what is checked is what is removed.
    fn evict(&self, file: &Listed) -> io::Result<bool> {
        let aside = self.temporary()?.into_temp_path();
        fs::rename(&file.path, &aside)?;
        let now = Listed::of(aside.to_path_buf());
        let has_changed = now.is_some_and(|now| (now.used, now.len) != (file.used, file.len));
        if has_changed {
            aside.persist(&file.path)?;
        }
        Ok(!has_changed)
    }
}

impl Listed {
    fn of(path: PathBuf) -> Option<Self> {
        let metadata = fs::symlink_metadata(&path).ok().filter(Metadata::is_file)?;
        Some(Self { used: metadata.modified().ok()?, len: metadata.len(), path })
    }
}

/// An entry is code, so one that another user could have written is not read.
#[cfg(target_os = "linux")]
pub(super) fn is_trusted(file: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    [0, rustix::process::geteuid().as_raw()].contains(&file.uid()) && file.mode() & 0o022 == 0
}

#[cfg(not(target_os = "linux"))]
fn is_trusted(_: &Metadata) -> bool {
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_replaced_after_the_listing_is_not_evicted() -> io::Result<()> {
        let scratch = tempfile::tempdir()?;
        let folder = Folder::open(scratch.path())?;
        let key = Key([7; 32]);
        folder.write(&key, b"old", 100)?;
        let listed = folder.list()?;
        folder.write(&key, b"new", 100)?;
        assert!(!folder.evict(&listed[0])?);
        assert_eq!(folder.read(&key).unwrap(), b"new");

        assert!(folder.evict(&folder.list()?[0])?);
        assert_eq!(fs::read_dir(scratch.path())?.count(), 0);
        Ok(())
    }
}
