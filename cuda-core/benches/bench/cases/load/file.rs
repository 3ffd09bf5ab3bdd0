//! The files that are loaded.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;

use cuda_core::Stream;
use cuda_core::safetensors::Tensor;
use serde_json::{Map, Value, json};

use crate::Result;

/// Equal `BF16` matrices, each named by its index.
pub(super) struct Matrices {
    pub(super) bytes: usize,
    pub(super) shape: [usize; 2],
}

impl Matrices {
    /// Each byte of a matrix is the lowest of its index.
    pub(super) fn write(&self, path: &Path) -> Result<()> {
        self.write_ends(path, self.each())
    }

    /// Writes only the last `count` bytes of each matrix, and leaves holes for the rest.
    pub(super) fn write_ends(&self, path: &Path, count: usize) -> Result<()> {
        let each = self.each();
        let describe = |index: usize| {
            let offsets = [index * each, (index + 1) * each];
            let entry = json!({"dtype": "BF16", "shape": self.shape, "data_offsets": offsets});
            (format!("{index:05}"), entry)
        };
        let indices = 0..self.bytes / each;
        let mut header = Value::from(Map::from_iter(indices.clone().map(describe))).to_string();
        header += &" ".repeat(header.len().next_multiple_of(8) - header.len());
        let mut file = File::create(path)?;
        file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
        let mut end = vec![0; count];
        for index in indices {
            end.fill(index as u8);
            file.seek_relative((each - count) as i64)?;
            file.write_all(&end)?;
        }
        // Otherwise the kernel would be writing it during the samples.
        Ok(file.sync_all()?)
    }

    fn each(&self) -> usize {
        2 * self.shape[0] * self.shape[1]
    }
}

pub(super) fn check(stream: &Stream, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    for (index, tensor) in tensors.values().enumerate() {
        let bytes = tensor.bytes().view();
        if stream.download(bytes.slice(bytes.len() - 1..)?)? != [index as u8] {
            return Err("a tensor is wrong".into());
        }
    }
    Ok(())
}
