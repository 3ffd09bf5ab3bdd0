//! From a path to the files and tensors of a checkpoint.

use std::collections::{BTreeSet, HashMap};
use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};

use super::folder;
use super::header::{self, TensorEntry};
use super::index::Index;
use super::names::{FileRole, Name, Numbering};
use crate::base::{Error, ErrorKind, Result};

pub(super) struct Shard {
    pub(super) path: PathBuf,
    pub(super) file: File,
    pub(super) entries: Vec<TensorEntry>,
    /// From before its header was read.
    metadata: Metadata,
}

/// Every error starts with the path that it is about.
pub(super) fn open(path: &Path) -> Result<Vec<Shard>> {
    if !path.is_dir() {
        return open_file(path);
    }
    open_file(&folder::find_in(path).map_err(|error| error.about(path.display()))?)
}

fn open_file(path: &Path) -> Result<Vec<Shard>> {
    if path.extension().is_none_or(|extension| extension != "json") {
        return Ok(vec![Shard::open(path.to_owned(), &BTreeSet::new())?]);
    }
    let index = Index::read(path)?;
    let open = |(file, listed)| Shard::open(path.with_file_name(file), listed);
    let shards: Vec<_> = index.shards.iter().map(open).collect::<Result<_>>()?;
    let whole = check_unique(&shards).and_then(|()| check_series(path, &index, &shards));
    whole.map_err(|error| error.about(path.display()))?;
    Ok(shards)
}

fn check_unique(shards: &[Shard]) -> Result<()> {
    let mut holders = HashMap::new();
    for Shard { path, entries, .. } in shards {
        for TensorEntry { name, .. } in entries {
            if let Some(first) = holders.insert(name, path) {
                return Err(Error::invalid(format!(
                    "the tensor {name:?} is given twice, in {first:?} and in {path:?}; the shards \
                     may be of different saves, so save or download them again"
                )));
            }
        }
    }
    Ok(())
}

/// Refuses an index that leaves out one of its numbered shards.
fn check_series(path: &Path, index: &Index, shards: &[Shard]) -> Result<()> {
    let mut all = Vec::from_iter(index.shards.keys().filter_map(|it| Numbering::of(it)));
    all.dedup_by(|a, b| a.series == b.series);
    let bytes: usize = shards.iter().flat_map(|shard| &shard.entries).map(TensorEntry::bytes).sum();
    // Some published models skip numbers.
    let has_every_byte = index.total_size.is_some_and(|total| total <= bytes as u64);
    for Numbering { series, .. } in all {
        let is_left_out = |name: &Name| {
            matches!(&name.role, FileRole::Shard(shard) if shard.series == series)
                && !index.shards.contains_key(&name.file)
        };
        let present = Name::all_in(&path.with_file_name("."))?.into_iter().find(is_left_out);
        let present = present.map(|name| name.file.display().to_string());
        let absent = series.first_missing(index.shards.keys()).filter(|_| !has_every_byte);
        if let Some(shard) = present.or(absent) {
            return Err(Error::invalid(format!(
                "it leaves out the shard {shard:?}; save or download the checkpoint again"
            )));
        }
    }
    Ok(())
}

impl Shard {
    /// Takes all of its tensors, which must include those that are `listed`.
    fn open(path: PathBuf, listed: &BTreeSet<String>) -> Result<Self> {
        let subject = path.display().to_string();
        Self::read(path, listed).map_err(|error| error.about(subject))
    }

    fn read(path: PathBuf, listed: &BTreeSet<String>) -> Result<Self> {
        let file = header::open_regular(&path).map_err(|error| match listed.first() {
            Some(name) => error.about(format_args!("the shard of the tensor {name:?}")),
            None => error,
        })?;
        let metadata = file.metadata()?;
        let entries = header::read(&file)?;
        let held = BTreeSet::from_iter(entries.iter().map(|entry| &entry.name));
        if let Some(name) = listed.iter().find(|name| !held.contains(name)) {
            return Err(Error::invalid(format!(
                "it lacks the tensor {name:?}, which the index lists"
            )));
        }
        Ok(Self { path, file, entries, metadata })
    }

    /// A save over the file would leave parts of two models in memory.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        let stamp = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
        if stamp(&self.file.metadata()?) == stamp(&self.metadata) {
            return Ok(());
        }
        let path = self.path.display();
        Err(Error::of(ErrorKind::Io, format!("{path}: it changed during the load; load it again")))
    }
}
