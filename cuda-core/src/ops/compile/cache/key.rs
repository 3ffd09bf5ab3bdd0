//! A digest of everything that decides what a compilation or a link gives.

use std::path::Path;
use std::time::UNIX_EPOCH;
use std::{env, fmt, fs};

use sha2::{Digest, Sha256};

use super::includes;
use crate::ops::compile::find::FoundLinker;
use crate::ops::compile::units::Units;
use crate::ops::compile::{Compiler, Program};

/// Parts of the options that write files, or that read files which the key does not cover.
const UNCACHEABLE: [&str; 12] = [
    "-Xcudafe",
    "-Xllc",
    "-Xlnk",
    "-Xopt",
    "-pch",
    "-time",
    "-use-bundled-headers",
    "-options-file",
    "-optf",
    "-apply-controls",
    "-keep",
    "-dump",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::ops::compile) struct Key(pub(super) [u8; 32]);

/// What a job reads, at one moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::ops::compile) struct Inputs {
    pub(super) key: Key,
    /// A digest of when its headers were written. It shows an edit that has been undone.
    stamps: [u8; 32],
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// Each field goes in with its length, so that no two sequences of them give the same bytes.
#[derive(Default)]
pub(super) struct Hasher(Sha256);

impl Hasher {
    pub(super) fn field(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.update((bytes.as_ref().len() as u64).to_le_bytes());
        self.0.update(bytes);
        self
    }

    pub(super) fn path(&mut self, path: &Path) -> &mut Self {
        self.field(path.as_os_str().as_encoded_bytes())
    }

    fn list(&mut self, items: &[String]) -> &mut Self {
        self.field(items.len().to_le_bytes());
        items.iter().fold(self, Self::field)
    }

    /// What changes with each write of a file, even one that sets its time back.
    pub(super) fn stamp(&mut self, metadata: &fs::Metadata) {
        self.field(format!("{:?}", metadata.modified().ok()));
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            self.field(metadata.ino().to_le_bytes());
            self.field(metadata.ctime().to_le_bytes()).field(metadata.ctime_nsec().to_le_bytes());
        }
    }

    fn finish(self) -> [u8; 32] {
        self.0.finalize().into()
    }
}

/// Tells builds of a library apart. Its version has no patch level, and it is too large to hash.
#[derive(Debug)]
pub(in crate::ops::compile) struct Build([u8; 32]);

impl Build {
    pub(in crate::ops::compile) fn of(library: &Path) -> Option<Self> {
        let library = library.canonicalize().ok()?;
        let metadata = fs::metadata(&library).ok()?;
        let time = metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos();
        let mut hasher = Hasher::default();
        hasher.path(&library).field(metadata.len().to_le_bytes()).field(time.to_le_bytes());
        Some(Self(hasher.finish()))
    }
}

/// `None` if what this build does with these options cannot be cached.
fn begin(job: &str, build: Option<&Build>, options: &[String]) -> Option<Hasher> {
    // The values of these are the user's own text, which may hold anything.
    let is_text = |option: &str| {
        ["-D", "--define-macro", "-I", "--include-path", "-include", "--pre-include"]
            .iter()
            .any(|name| option.starts_with(name))
    };
    let flags = options.iter().map(|it| it.trim_start()).filter(|it| it.starts_with('-'));
    // `--dlink-time-opt` has nothing to do with `-time`.
    let mut flags = flags.filter(|it| !is_text(it) && !it.ends_with("-dlink-time-opt"));
    if flags.any(|it| UNCACHEABLE.iter().any(|part| it.contains(part))) {
        return None;
    }
    let mut hasher = Hasher::default();
    hasher.field(job).field(build?.0).list(options);
    Some(hasher)
}

impl Compiler {
    /// The target is among the `options`.
    pub(in crate::ops::compile) fn inputs_of_compilation(
        &self,
        program: &Program,
        options: &[String],
    ) -> Option<Inputs> {
        if env::var_os("NVRTC_APPEND_FLAGS").is_some_and(|flags| !flags.is_empty()) {
            return None;
        }
        let mut hasher = begin("compile", self.install.build.as_ref(), options)?;
        hasher.field(&program.name).field(&program.source).list(&program.name_expressions);
        hasher.field(program.headers.len().to_le_bytes());
        for (name, text) in &program.headers {
            hasher.field(name).field(text);
        }
        let stamps = includes::hash(&mut hasher, program, options)?;
        Some(Inputs { key: Key(hasher.finish()), stamps: stamps.finish() })
    }
}

pub(in crate::ops::compile) fn inputs_of_link(
    linker: &FoundLinker,
    units: &Units,
    options: &[String],
) -> Option<Inputs> {
    let mut hasher = begin("link", linker.build.as_ref(), options)?;
    for unit in units.iter() {
        hasher.field(unit.c_name.as_bytes()).field(unit.image.bytes());
    }
    Some(Inputs { key: Key(hasher.finish()), stamps: Default::default() })
}
