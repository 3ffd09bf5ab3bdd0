//! From a path to the files and tensors of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use super::host::{Host, make_room};
use super::index::Index;
use super::names::{FileRole, Name, Numbering};
use super::shard::Shard;
use super::{Selection, TensorInfo, folder};
use crate::base::{Error, Result};

/// What a checkpoint holds, or the part of that which is to be loaded. It needs no GPU, reads only
/// the headers, and keeps no file open.
///
/// ```no_run
/// use cuda_core::safetensors::{Checkpoint, Loader, Selection};
///
/// # let stream = cuda_core::Device::open(0)?.new_stream()?;
/// let checkpoint = Checkpoint::open("models/gpt2")?.select(|tensor| match tensor.name() {
///     name if name.ends_with("c_fc.weight") => Selection::Rank { dimension: 1, rank: 3, ranks: 8 },
///     name if name.starts_with("h.") => Selection::Whole,
///     _ => Selection::Skip,
/// })?;
/// println!("{} tensors, {} bytes", checkpoint.tensors().len(), checkpoint.size());
/// let tensors = Loader::new(&stream).load(&checkpoint)?;
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Checkpoint {
    pub(super) shards: Arc<[Shard]>,
    /// In the order of their places.
    pub(super) tensors: Arc<Vec<TensorInfo>>,
    metadata: Arc<BTreeMap<String, String>>,
}

static_assertions::assert_impl_all!(Checkpoint: Send, Sync);

impl Checkpoint {
    /// Opens a `.safetensors` file, the shards that a `.safetensors.index.json` lists, or a folder that
    /// holds either.
    ///
    /// A folder gives its model rather than an adapter, and the plain weights rather than a variant
    /// such as `fp16`. Name a file or an index to open another.
    ///
    /// # Errors
    /// A checkpoint that is incomplete or ambiguous, a damaged file, or too little host memory for a
    /// header. The message names the file and the tensor.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_on(path.as_ref(), Host::System)
    }

    /// Its tensors, in the order of the files.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The size of all their elements in bytes.
    pub fn size(&self) -> usize {
        self.tensors.iter().map(TensorInfo::size).sum()
    }

    /// The headers' `__metadata__`. A value that is no string is given as JSON. Where shards differ, the
    /// first has its way: open another by name for its own.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The same with only what `choose` keeps of each tensor. Loading that reads only those bytes,
    /// and small gaps between them. Select again to cut another dimension.
    ///
    /// # Errors
    /// A slice is out of range, does not divide evenly, or would split a byte of a packed type such as
    /// `F4`. The message names the tensor.
    pub fn select(&self, mut choose: impl FnMut(&TensorInfo) -> Selection) -> Result<Self> {
        let mut tensors = Vec::new();
        make_room(&mut tensors, self.tensors.len())?;
        for tensor in self.tensors() {
            let refuse = |problem| Error::invalid(format!("{} {problem}", self.describe(tensor)));
            tensors.extend(tensor.select(choose(tensor)).map_err(refuse)?);
        }
        Ok(Self { tensors: lay_out(tensors)?, ..self.clone() })
    }

    /// Every error starts with the path that it is about.
    pub(super) fn open_on(path: &Path, host: Host<'_>) -> Result<Self> {
        if !path.is_dir() {
            return Self::open_file(path, host);
        }
        let file = folder::find_in(path, host).map_err(|error| error.about(path.display()))?;
        Self::open_file(&file, host)
    }

    fn open_file(path: &Path, host: Host<'_>) -> Result<Self> {
        if path.extension().is_none_or(|extension| extension != "json") {
            return Self::of_shards([(path, &BTreeSet::new())], host);
        }
        let index = Index::read(path, host)?;
        let shards = index.shards.iter().map(|(file, listed)| (path.with_file_name(file), listed));
        let checkpoint = Self::of_shards(shards, host)?;
        let whole =
            checkpoint.check_unique().and_then(|()| check_series(path, &index, checkpoint.size()));
        whole.map_err(|error| error.about(path.display()))?;
        Ok(checkpoint)
    }

    fn of_shards<'a>(
        files: impl IntoIterator<Item = (impl AsRef<Path>, &'a BTreeSet<String>)>,
        host: Host<'_>,
    ) -> Result<Self> {
        let mut shards = Vec::new();
        let mut tensors = Vec::new();
        let mut metadata = BTreeMap::new();
        for (path, listed) in files {
            let (shard, header) = Shard::read(path.as_ref(), listed, host)?;
            make_room(&mut tensors, header.tensors.len())?;
            let in_shard = |tensor| TensorInfo { shard: shards.len(), ..tensor };
            tensors.extend(header.tensors.into_iter().map(in_shard));
            for (key, value) in header.metadata {
                metadata.entry(key).or_insert(value);
            }
            shards.push(shard);
        }
        Ok(Self { shards: shards.into(), tensors: lay_out(tensors)?, metadata: metadata.into() })
    }

    fn check_unique(&self) -> Result<()> {
        let mut holders = BTreeMap::new();
        for TensorInfo { name, shard, .. } in self.tensors() {
            let path = &self.shards[*shard].path;
            if let Some(first) = holders.insert(name, path) {
                return Err(Error::invalid(format!(
                    "the tensor {name:?} is given twice, in {first:?} and in {path:?}; the shards \
                     may be of different saves, so save or download them again"
                )));
            }
        }
        Ok(())
    }

    /// The same tensors, each in the place that it has in `model`.
    pub(super) fn laid_out_like(&self, model: &Self) -> Result<Self> {
        let mut by_name = BTreeMap::from_iter(self.tensors().iter().map(|it| (&it.name, it)));
        let mut tensors = Vec::new();
        make_room(&mut tensors, model.tensors.len())?;
        for TensorInfo { name, dtype, shape, .. } in model.tensors() {
            let tensor = by_name.remove(name).ok_or_else(|| {
                Error::invalid(format!("the new checkpoint lacks the tensor {name:?}"))
            })?;
            if tensor.dtype != *dtype || tensor.shape != *shape {
                return Err(Error::invalid(format!(
                    "{} is {:?} of {:?}, but was loaded as {shape:?} of {dtype:?}",
                    self.describe(tensor),
                    tensor.shape,
                    tensor.dtype
                )));
            }
            tensors.push(tensor.clone());
        }
        if let Some(extra) = by_name.into_values().next() {
            let subject = self.describe(extra);
            let problem =
                format!("{subject} has no place among the weights; skip it with `select`");
            return Err(Error::invalid(problem));
        }
        Ok(Self { tensors: lay_out(tensors)?, ..self.clone() })
    }

    /// The bytes that its tensors take when they are laid end to end.
    pub(super) fn padded_size(&self) -> usize {
        self.tensors.last().map_or(0, TensorInfo::end)
    }

    pub(super) fn describe(&self, tensor: &TensorInfo) -> String {
        format!("{}: the tensor {:?}", self.shards[tensor.shard].path.display(), tensor.name)
    }
}

/// Gives each tensor its place.
fn lay_out(mut tensors: Vec<TensorInfo>) -> Result<Arc<Vec<TensorInfo>>> {
    let mut next = 0usize;
    for tensor in &mut tensors {
        tensor.place = next;
        next = next
            .checked_add(tensor.padded_size())
            .ok_or_else(|| Error::invalid("the checkpoint's size overflows"))?;
    }
    Ok(tensors.into())
}

/// Refuses an index that leaves out one of its numbered shards.
fn check_series(path: &Path, index: &Index, bytes: usize) -> Result<()> {
    let mut all = Vec::from_iter(index.shards.keys().filter_map(|it| Numbering::of(it)));
    all.dedup_by(|a, b| a.series == b.series);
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
