use std::path::PathBuf;
use std::sync::Arc;

use super::file::SpillFile;
use super::workers::Workers;
use super::{SpillStore, Store, Table};
use crate::alloc::PinnedCache;
use crate::base::{Error, Result};
use crate::runtime::{Device, Stream};

/// While one waits for the disk, the others copy and check.
const FILE_THREADS: usize = 4;

/// The options of a [`SpillStore`], from [`SpillStore::builder`]. Give it one tier or both.
#[derive(Debug, Clone)]
#[must_use]
pub struct SpillStoreBuilder {
    device: Device,
    pinned_cap: usize,
    directory: Option<(PathBuf, usize)>,
    headroom: f64,
}

impl SpillStoreBuilder {
    pub(super) fn new(device: &Device) -> Self {
        Self { device: device.clone(), pinned_cap: 0, directory: None, headroom: 1.0 / 16.0 }
    }

    /// The most pinned memory that it takes. That is pinned a little ahead of need, and kept.
    pub fn pinned(self, cap: usize) -> Self {
        Self { pinned_cap: cap, ..self }
    }

    /// Where what the pinned memory cannot hold goes: into one file of at most `cap` bytes, in which
    /// each buffer takes a multiple of 4 KiB.
    ///
    /// The file has no name, only its owner may read it, and it is gone however the process ends.
    pub fn directory(self, path: impl Into<PathBuf>, cap: usize) -> Self {
        Self { directory: Some((path.into(), cap)), ..self }
    }

    /// The share of each budget, and of the pinned memory, that is freed ahead of need, so that a
    /// request seldom waits for a copy. The default is 1/16. With 0, nothing moves until it must.
    pub fn headroom(self, share: f64) -> Self {
        Self { headroom: share, ..self }
    }

    /// Makes the store.
    ///
    /// # Errors
    /// - [`ErrorKind::InvalidArgument`](crate::ErrorKind): it has no tier, or the headroom is not
    ///   from 0 to under 1.
    /// - [`ErrorKind::Io`](crate::ErrorKind): no file can be made in the directory.
    pub fn build(self) -> Result<SpillStore> {
        let Self { device, pinned_cap, directory, headroom } = self;
        if pinned_cap == 0 && directory.as_ref().is_none_or(|(_, cap)| *cap == 0) {
            return Err(Error::invalid("a spill store needs room: call `pinned` or `directory`"));
        }
        if !(0.0..1.0).contains(&headroom) {
            let problem = format!("the headroom is a share from 0 to under 1, not {headroom}");
            return Err(Error::invalid(problem));
        }
        let file = directory.map(|(path, cap)| SpillFile::create(path, cap)).transpose()?;
        let workers = Workers::start(&device, if file.is_some() { FILE_THREADS } else { 1 })?;
        Ok(SpillStore(Arc::new(Store {
            workers: device.gpu().deferred_drop(workers),
            file: file.map(Arc::new),
            is_pinning: Arc::default(),
            table: Arc::new(Table::new(device.driver())),
            pinned: PinnedCache::new(&device, pinned_cap),
            pinned_cap,
            headroom,
            to_host: copy_stream(&device)?,
            to_device: copy_stream(&device)?,
            late: copy_stream(&device)?,
        })))
    }
}

/// It carries every user's buffers, so it must not pass one's aborted work on to another. Each entry
/// keeps what it depends on instead.
pub(super) fn copy_stream(device: &Device) -> Result<Stream> {
    let stream = device.new_stream()?;
    stream.timeline().inherit_no_failures();
    Ok(stream)
}
