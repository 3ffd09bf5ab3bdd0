//! What one file says that it holds.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use ::safetensors::tensor::{Metadata, TensorInfo as Entry};
use serde_json::value::RawValue;

use super::TensorInfo;
use super::host::{Host, make_room};
use super::json::members;
use crate::backing::with_room_for;
use crate::base::{Error, Result, read_at};

/// The largest header, or index of shards, that is read. It is the format's own limit.
pub(super) const MAX_HEADER_BYTES: u64 = 100_000_000;

const LENGTH_BYTES: u64 = size_of::<u64>() as u64;

/// NumPy's limit, and that of our DLPack tensors.
const MAX_DIMENSIONS: usize = 64;

pub(super) struct Header {
    /// In the order of their bytes.
    pub(super) tensors: Vec<TensorInfo>,
    pub(super) metadata: BTreeMap<String, String>,
}

/// Opening a pipe would block, and a device has no end.
pub(super) fn open_regular(path: &Path) -> Result<File> {
    if !fs::metadata(path)?.is_file() {
        return Err(Error::invalid("it is not a regular file"));
    }
    Ok(File::open(path)?)
}

pub(super) fn read(mut file: &File, host: Host<'_>) -> Result<Header> {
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
    let header = parse(file, LENGTH_BYTES..data_start, data_start..size, host)?;
    let mut end = data_start;
    for TensorInfo { name, offset, bytes, .. } in &header.tensors {
        if *offset != end {
            return Err(Error::invalid(format!(
                "the tensor {name:?} starts at byte {offset}, but what precedes it ends at {end}"
            )));
        }
        end += *bytes as u64;
    }
    if end < size {
        return Err(Error::invalid(format!(
            "it has {} bytes after its last tensor; save or download it again",
            size - end
        )));
    }
    Ok(header)
}

/// Reads the JSON at `text` in `file`. Its tensors must lie within `data`.
pub(super) fn parse(
    file: &File,
    text: Range<u64>,
    data: Range<u64>,
    host: Host<'_>,
) -> Result<Header> {
    let length = (text.end - text.start) as usize;
    host.check_room_for_json(length)?;
    let mut json = with_room_for(length)?;
    json.resize(length, 0);
    read_at(file, text.start, &mut json)?;

    let json = serde_json::from_slice(&json)
        .map_err(|error| Error::invalid(format!("its header is not a JSON object: {error}")))?;
    let mut described =
        members(json).map_err(|error| Error::invalid(format!("in its header, {error}")))?;
    let metadata = described.remove("__metadata__").map(metadata).unwrap_or_default();
    let mut tensors = Vec::new();
    make_room(&mut tensors, described.len())?;
    for (name, json) in described {
        let Entry { dtype, shape, data_offsets: (start, end) } = entry(json, &data)
            .map_err(|problem| Error::invalid(format!("the tensor {name:?} {problem}")))?;
        let offset = data.start + start as u64;
        let bytes = end - start;
        tensors.push(TensorInfo {
            name,
            dtype,
            shape,
            bytes,
            shard: 0,
            offset,
            slice: None,
            place: 0,
        });
    }
    tensors.sort_unstable_by_key(|tensor| (tensor.offset, tensor.bytes));
    Ok(Header { tensors, metadata })
}

/// Some writers put more than strings there, which is no reason to refuse the tensors.
fn metadata(json: &RawValue) -> BTreeMap<String, String> {
    let values: BTreeMap<String, &RawValue> = serde_json::from_str(json.get()).unwrap_or_default();
    let mut metadata = BTreeMap::new();
    for (key, value) in values {
        let text = serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned());
        metadata.insert(key, text);
    }
    metadata
}

/// Each tensor is checked alone, since the crate's errors seldom name it.
fn entry(json: &RawValue, data: &Range<u64>) -> Result<Entry, String> {
    let entry: Entry =
        serde_json::from_str(json.get()).map_err(|error| format!("is misdescribed: {error}"))?;
    let Entry { dtype, shape, data_offsets: (start, end) } = &entry;
    if shape.len() > MAX_DIMENSIONS {
        return Err(format!("has {} dimensions, past the limit of {MAX_DIMENSIONS}", shape.len()));
    }
    let bytes = end.checked_sub(*start).ok_or("ends before it starts")?;
    let alone = Entry { data_offsets: (0, bytes), ..entry.clone() };
    if Metadata::new(None, vec![(String::new(), alone)]).is_err() {
        return Err(format!("has {bytes} bytes, which is not the size of {shape:?} of {dtype:?}"));
    }
    let end = u128::from(data.start) + *end as u128;
    if end > u128::from(data.end) {
        return Err(format!("ends at byte {end}, but the file is truncated at {}", data.end));
    }
    Ok(entry)
}
