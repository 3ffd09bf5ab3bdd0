//! The index of a sharded checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use encoding_rs_io::DecodeReaderBytes;
use serde_json::value::RawValue;

use super::header::{MAX_HEADER_BYTES, open_regular};
use super::host::Host;
use super::json::members;
use crate::backing::with_room_for;
use crate::base::{Error, Result};

pub(super) struct Index {
    /// The names of the tensors in each shard, by its path from the index's folder.
    pub(super) shards: BTreeMap<PathBuf, BTreeSet<String>>,
    /// The bytes of all the tensors, if it says. Some writers get this wrong.
    pub(super) total_size: Option<u64>,
}

impl Index {
    pub(super) fn read(path: &Path, host: Host<'_>) -> Result<Self> {
        Self::parse(path, host).map_err(|error| error.about(path.display()))
    }

    fn parse(path: &Path, host: Host<'_>) -> Result<Self> {
        let file = open_regular(path)?;
        let size = file.metadata()?.len();
        if size > MAX_HEADER_BYTES {
            let problem = format!("it is past the limit of {MAX_HEADER_BYTES} bytes");
            return Err(Error::invalid(problem));
        }
        host.check_room_for_json(size as usize)?;
        let mut text = with_room_for(size as usize)?;
        DecodeReaderBytes::new(file).read_to_end(&mut text)?;
        let json = serde_json::from_slice(&text)
            .map_err(|error| Error::invalid(format!("it is not JSON: {error}")))?;
        let unreadable =
            |error| Error::invalid(format!("its \"weight_map\" cannot be read: {error}"));
        let index = members(json).map_err(unreadable)?;
        let places =
            index.get("weight_map").ok_or_else(|| Error::invalid("it has no \"weight_map\""))?;

        let mut shards = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, shard) in members(places).map_err(unreadable)? {
            let file = file_inside(shard).ok_or_else(|| {
                Error::invalid(format!(
                    "the tensor {name:?} is in {shard}, which is no file of this folder"
                ))
            })?;
            shards.entry(file).or_default().insert(name);
        }
        if shards.is_empty() {
            return Err(Error::invalid("it lists no tensor"));
        }
        let metadata = index.get("metadata").and_then(|it| members(it).ok());
        let total_size = metadata.and_then(|it| it.get("total_size")?.get().parse().ok());
        Ok(Self { shards, total_size })
    }
}

/// The path in one spelling, unless it leaves the folder.
fn file_inside(json: &RawValue) -> Option<PathBuf> {
    let path: PathBuf = serde_json::from_str(json.get()).ok()?;
    let path = PathBuf::from_iter(path.components().filter(|part| *part != Component::CurDir));
    let stays_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
    (stays_inside && path.file_name().is_some()).then_some(path)
}
