//! The size of a large folder, kept in a file so that a write need not list the folder.
//!
//! A tally is trusted only while the folder has the time that it notes. So a file that anything else
//! adds or removes, or a writer that is killed part way, costs one listing and no more.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use bytemuck::{Pod, Zeroable};

pub(super) const NAME: &str = "tally.ferrule-cache";

/// A holder that has been stopped must not hang the others.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tally {
    pub(super) folder_time: FolderTime,
    /// Of all our files, this one among them.
    pub(super) bytes: u64,
    /// Until the next listing, which finds what another writer added during one of ours.
    pub(super) writes_left: u64,
}

/// When a file last came into the folder or left it, in nanoseconds.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct FolderTime(u64);

impl FolderTime {
    fn of(folder: &Path) -> io::Result<Self> {
        let time = fs::metadata(folder)?.modified()?.duration_since(UNIX_EPOCH);
        Ok(Self(time.map_err(io::Error::other)?.as_nanos() as u64))
    }

    /// Gives the folder a finer time than the kernel's, so that a change in the same tick shows.
    pub(super) fn renew(folder: &Path) -> io::Result<Self> {
        _ = File::open(folder).and_then(|folder| folder.set_modified(SystemTime::now()));
        Self::of(folder)
    }
}

/// The tally's file, which one writer has at a time.
pub(super) struct LockedTally(File);

impl LockedTally {
    /// `None` if there is no such file, or it cannot be locked in time.
    pub(super) fn open(folder: &Path) -> Option<Self> {
        let deadline = Instant::now() + LONGEST_WAIT;
        loop {
            match open_exclusively(&folder.join(NAME)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome.ok().map(Self),
            }
            if Instant::now() > deadline {
                return None;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// `None` if it is damaged or out of date.
    pub(super) fn read(&self, folder: &Path) -> Option<Tally> {
        let mut tally = Tally::zeroed();
        (&self.0).read_exact(bytemuck::bytes_of_mut(&mut tally)).ok()?;
        (tally.folder_time == FolderTime::of(folder).ok()? && tally.writes_left > 0)
            .then_some(tally)
    }

    pub(super) fn write(mut self, tally: Tally) -> io::Result<()> {
        self.0.rewind()?;
        self.0.write_all(bytemuck::bytes_of(&tally))
    }
}

#[cfg(target_os = "linux")]
fn open_exclusively(path: &Path) -> io::Result<File> {
    use rustix::fs::{FlockOperation, Mode, OFlags};
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    if !metadata.is_file() || !super::folder::is_trusted(&metadata) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
    Ok(file)
}

/// Closing the file is not enough while a forked child has it too.
#[cfg(target_os = "linux")]
impl Drop for LockedTally {
    fn drop(&mut self) {
        _ = rustix::fs::flock(&self.0, rustix::fs::FlockOperation::Unlock);
    }
}

#[cfg(windows)]
fn open_exclusively(path: &Path) -> io::Result<File> {
    use std::os::windows::fs::OpenOptionsExt;
    const SHARING_VIOLATION: i32 = 32;
    match File::options().read(true).write(true).share_mode(0).open(path) {
        Err(error) if error.raw_os_error() == Some(SHARING_VIOLATION) => {
            Err(io::ErrorKind::WouldBlock.into())
        }
        outcome => outcome,
    }
}

#[cfg(not(any(target_os = "linux", windows)))]
fn open_exclusively(_: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}
