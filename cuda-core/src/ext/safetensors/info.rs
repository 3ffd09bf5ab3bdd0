//! A tensor as its file describes it.

use super::Dtype;
use super::slice::Slice;
use crate::fit::ALIGNMENT;

/// A tensor of a [`Checkpoint`](super::Checkpoint), as it would be loaded.
#[derive(Debug, Clone)]
pub struct TensorInfo {
    pub(super) name: String,
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    pub(super) bytes: usize,
    /// The index of its file.
    pub(super) shard: usize,
    /// Where the whole tensor starts in that file.
    pub(super) offset: u64,
    pub(super) slice: Option<Box<Slice>>,
    /// Where it starts in memory, if the checkpoint's tensors are laid end to end.
    pub(super) place: usize,
}

impl TensorInfo {
    /// Its name in the checkpoint.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its dimensions, or those of its slice. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The size of its elements in bytes.
    pub fn size(&self) -> usize {
        self.bytes
    }

    /// Its size with the padding that aligns the next tensor.
    pub(super) fn padded_size(&self) -> usize {
        self.bytes.next_multiple_of(ALIGNMENT as usize)
    }

    /// The next tensor's `place`.
    pub(super) fn end(&self) -> usize {
        self.place + self.padded_size()
    }
}
