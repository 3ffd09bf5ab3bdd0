//! What one file says that it holds.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use ::safetensors::tensor::{Metadata, TensorInfo};
use serde_json::value::RawValue;

use super::json::members;
use crate::backing::with_room_for;
use crate::base::{Error, Result};

/// The largest header, or index of shards, that is read. It is the format's own limit.
pub(super) const MAX_HEADER_BYTES: u64 = 100_000_000;

const LENGTH_BYTES: u64 = size_of::<u64>() as u64;

/// A tensor whose bytes lie within its file.
pub(super) struct TensorEntry {
    pub(super) name: String,
    pub(super) info: TensorInfo,
    /// From the start of the file.
    pub(super) offset: u64,
}

impl TensorEntry {
    pub(super) fn bytes(&self) -> usize {
        self.info.data_offsets.1 - self.info.data_offsets.0
    }
}

/// Opening a pipe would block, and a device has no end.
pub(super) fn open_regular(path: &Path) -> Result<File> {
    if !fs::metadata(path)?.is_file() {
        return Err(Error::invalid("it is not a regular file"));
    }
    Ok(File::open(path)?)
}

/// The tensors, in the order of their bytes.
pub(super) fn read(mut file: &File) -> Result<Vec<TensorEntry>> {
    let size = file.metadata()?.len();
    let mut length = [0; LENGTH_BYTES as usize];
    if size < LENGTH_BYTES {
        return Err(Error::invalid(format!("{size} bytes are too few for a safetensors file")));
    }
    file.read_exact(&mut length)?;
    if length == *b"version " {
        return Err(Error::invalid(
            "this is a Git LFS pointer; fetch the file with `git lfs pull`",
        ));
    }
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(Error::invalid(format!(
            "its header claims {length} bytes, past the limit of {MAX_HEADER_BYTES}; it may be no \
             safetensors file"
        )));
    }
    let data_start = LENGTH_BYTES + length;
    if data_start > size {
        let problem =
            format!("it is truncated: {size} bytes, where its header ends at {data_start}");
        return Err(Error::invalid(problem));
    }
    let mut json = with_room_for(length as usize)?;
    json.resize(length as usize, 0);
    file.read_exact(&mut json)?;

    let json = serde_json::from_slice(&json)
        .map_err(|error| Error::invalid(format!("its header is not a JSON object: {error}")))?;
    let mut described =
        members(json).map_err(|error| Error::invalid(format!("in its header, {error}")))?;
    described.remove("__metadata__");
    let parse = |(name, json): (String, &RawValue)| match entry(json, data_start, size) {
        Ok((info, offset)) => Ok(TensorEntry { name, info, offset }),
        Err(problem) => Err(Error::invalid(format!("the tensor {name:?} {problem}"))),
    };
    let mut entries: Vec<_> = described.into_iter().map(parse).collect::<Result<_>>()?;
    entries.sort_by_key(|entry| entry.info.data_offsets);
    // This finds overlaps and gaps.
    let all = entries.iter().map(|entry| (entry.name.clone(), entry.info.clone()));
    Metadata::new(None, all.collect()).map_err(|error| Error::invalid(error.to_string()))?;
    let end = entries.last().map_or(data_start, |last| last.offset + last.bytes() as u64);
    if end < size {
        return Err(Error::invalid(format!(
            "it has {} bytes after its last tensor; save or download it again",
            size - end
        )));
    }
    Ok(entries)
}

/// One tensor and its offset. Each is checked alone, since the crate's errors seldom name it.
fn entry(json: &RawValue, data_start: u64, size: u64) -> Result<(TensorInfo, u64), String> {
    let info: TensorInfo =
        serde_json::from_str(json.get()).map_err(|error| format!("is misdescribed: {error}"))?;
    let TensorInfo { dtype, shape, data_offsets: (start, end) } = &info;
    let bytes = end.checked_sub(*start).ok_or("ends before it starts")?;
    let alone = TensorInfo { data_offsets: (0, bytes), ..info.clone() };
    if Metadata::new(None, vec![(String::new(), alone)]).is_err() {
        return Err(format!("has {bytes} bytes, which is not the size of {shape:?} of {dtype:?}"));
    }
    let end = u128::from(data_start) + *end as u128;
    if end > u128::from(size) {
        return Err(format!("ends at byte {end}, but the file is truncated at {size}"));
    }
    let offset = data_start + *start as u64;
    Ok((info, offset))
}
