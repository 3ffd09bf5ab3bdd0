//! A program that `ferrule run` started, with all its descendants.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::Folder;

/// The options of one `ferrule run`. A process is in several jobs if they are nested.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    /// A random number, since process IDs are reused.
    pub id: u64,
    /// The process that `ferrule run` became.
    pub pid: u32,
    /// The most that its processes hold together on each device.
    pub cap: Option<usize>,
    /// How long each of them stays awake with no work.
    pub sleep_after: Option<Duration>,
    /// Whether such a sleep releases the context too.
    pub releases_context: bool,
}

/// An empty file that tells a job's processes something, those that have yet to start included.
#[derive(Debug, Clone, Copy)]
pub enum Marker {
    /// Work waits for `ferrule wake`.
    Held,
    /// One of them has taken the record's own name.
    Recording,
}

impl Marker {
    const ALL: [Self; 2] = [Self::Held, Self::Recording];

    fn extension(self) -> &'static str {
        match self {
            Self::Held => "held",
            Self::Recording => "recording",
        }
    }
}

impl Job {
    /// Reads the value of [`JOBS`](crate::variables::JOBS). The outermost comes first.
    pub fn parse_all(text: &[u8]) -> Option<Vec<Self>> {
        serde_json::from_slice(text).ok()
    }

    fn marker(&self, folder: &Folder, marker: Marker) -> PathBuf {
        folder.path().join(format!("{}-{:016x}.{}", self.pid, self.id, marker.extension()))
    }

    /// Whether the marker is set.
    pub fn has(&self, folder: &Folder, marker: Marker) -> bool {
        self.marker(folder, marker).exists()
    }

    /// Sets the marker, and says whether it was this call that did.
    pub fn set(&self, folder: &Folder, marker: Marker) -> io::Result<bool> {
        match fs::File::create_new(self.marker(folder, marker)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            created => created.map(|_| true),
        }
    }

    /// Takes the marker away, and says whether it was set.
    pub fn clear(&self, folder: &Folder, marker: Marker) -> bool {
        fs::remove_file(self.marker(folder, marker)).is_ok()
    }

    /// Removes the markers of the jobs whose first process has ended.
    pub fn remove_stale_markers(folder: &Folder) -> io::Result<()> {
        for entry in fs::read_dir(folder.path())? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if Marker::ALL.iter().any(|marker| name.ends_with(marker.extension()))
                && let Some((pid, _)) = name.split_once('-')
                && !Path::new("/proc").join(pid).exists()
            {
                _ = fs::remove_file(folder.path().join(name));
            }
        }
        Ok(())
    }
}
