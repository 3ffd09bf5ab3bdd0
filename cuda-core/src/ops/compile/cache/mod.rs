//! Compiled and linked code, kept on disk between runs.

mod entry;
mod folder;
mod includes;
mod key;
mod macros;
mod pasting;
mod scan;
mod tally;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::folder::Folder;
use self::key::Inputs;
pub(super) use self::key::{Build, inputs_of_link};
use super::Compiler;
use super::compiled::Output;
use crate::base::{Error, ErrorKind, GIB, Result};

/// A folder of compiled and linked code, for [`Compiler::with_cache`]. Needs the feature
/// `compile-cache`.
///
/// Any number of threads and processes may share the folder. An entry that is damaged is a miss,
/// and a folder that is full or read-only fails no compilation. Clones share their statistics.
///
/// ```no_run
/// use cuda_core::{CompileCache, Compiler, MIB};
///
/// let cache = CompileCache::open("/var/cache/my-server/kernels")?.cap(256 * MIB);
/// let compiler = Compiler::find()?.with_cache(cache);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct CompileCache {
    shared: Arc<Shared>,
    cap: u64,
}

#[derive(Debug)]
struct Shared {
    folder: Folder,
    hits: AtomicU64,
    misses: AtomicU64,
    bypasses: AtomicU64,
    failed_writes: AtomicU64,
}

static_assertions::assert_impl_all!(CompileCache: Send, Sync);

/// What a [`CompileCache`] and its clones have done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompileCacheStats {
    /// Compilations and links that came from the folder.
    pub hits: u64,
    /// Those that were looked for, and had to be run.
    pub misses: u64,
    /// Those that cannot be cached, since they write files, read the clock, or may read a header
    /// that cannot be listed.
    pub bypasses: u64,
    /// Results that were not kept, since they were over the cap or the folder refused them.
    pub failed_writes: u64,
}

impl CompileCache {
    /// The cache in `folder`, with a cap of 1 GiB. A new folder is made for its owner alone.
    ///
    /// # Errors
    /// [`ErrorKind::Io`] if it does not exist and cannot be made.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref();
        let folder = Folder::open(path).map_err(|error| {
            Error::of(ErrorKind::Io, format!("cannot keep a compile cache in {path:?}: {error}"))
        })?;
        let [hits, misses, bypasses, failed_writes] = Default::default();
        let shared = Arc::new(Shared { folder, hits, misses, bypasses, failed_writes });
        Ok(Self { shared, cap: GIB as u64 })
    }

    /// Limits the entries to `bytes` in all. A write makes room by removing the least recently
    /// used ones.
    #[must_use]
    pub fn cap(self, bytes: usize) -> Self {
        Self { cap: bytes as u64, ..self }
    }

    /// The counts so far, in this process.
    pub fn stats(&self) -> CompileCacheStats {
        let Shared { hits, misses, bypasses, failed_writes, .. } = &*self.shared;
        CompileCacheStats {
            hits: hits.load(Relaxed),
            misses: misses.load(Relaxed),
            bypasses: bypasses.load(Relaxed),
            failed_writes: failed_writes.load(Relaxed),
        }
    }
}

impl Compiler {
    /// The same compiler, keeping what it compiles and links in `cache`.
    #[must_use]
    pub fn with_cache(self, cache: CompileCache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// What `run` gives, or gave earlier for the same key.
    pub(super) fn through_cache(
        &self,
        inputs_now: impl Fn() -> Option<Inputs>,
        run: impl FnOnce() -> Result<Output>,
    ) -> Result<Output> {
        let Some(CompileCache { shared, cap }) = &self.cache else { return run() };
        let count = |counter: &AtomicU64| _ = counter.fetch_add(1, Relaxed);
        let Some(inputs @ Inputs { key, .. }) = inputs_now() else {
            count(&shared.bypasses);
            return run();
        };
        if let Some(output) = shared.folder.read(&key).and_then(|it| entry::decode(&key, &it)) {
            count(&shared.hits);
            return Ok(output);
        }
        count(&shared.misses);
        let output = run()?;
        // If a header was edited meanwhile, it is unknown which text the compiler read.
        if inputs_now() == Some(inputs)
            && shared.folder.write(&key, &entry::encode(&key, &output), *cap).is_err()
        {
            count(&shared.failed_writes);
        }
        Ok(output)
    }
}
