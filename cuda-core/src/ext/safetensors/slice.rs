//! Slices of a tensor, and where their bytes lie in the file.

use std::ops::Range;

use super::TensorInfo;
use crate::base::KIB;

/// What [`Checkpoint::select`](super::Checkpoint::select) keeps of one tensor.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Selection {
    /// None of it.
    Skip,
    /// All of it.
    Whole,
    /// One of several equal parts, as tensor parallelism cuts them.
    Rank {
        /// The dimension that is cut. The rows of a matrix are dimension 0.
        dimension: usize,
        /// Which part, from 0.
        rank: usize,
        /// How many parts there are.
        ranks: usize,
    },
    /// Some indices of one dimension.
    Range {
        /// The dimension that is cut.
        dimension: usize,
        /// The indices to keep.
        range: Range<usize>,
    },
}

/// A box within a stored tensor. It is neither empty nor the whole.
#[derive(Debug, Clone)]
pub(super) struct Slice {
    stored_shape: Vec<usize>,
    /// The index of its first element.
    corner: Vec<usize>,
    pub(super) runs: Runs,
}

/// The equal stretches of a file that hold a slice, in order.
#[derive(Debug, Clone)]
pub(super) struct Runs {
    first: u64,
    bytes: usize,
    /// The dimensions that repeat the run, innermost first.
    steps: Vec<Step>,
}

#[derive(Debug, Clone, Copy)]
struct Step {
    count: usize,
    stride: u64,
}

impl TensorInfo {
    /// `None` if it is skipped. An error's words follow the tensor's name.
    pub(super) fn select(&self, selection: Selection) -> Result<Option<Self>, String> {
        let shape = &self.shape;
        let extent_of = |dimension: usize| {
            let extent = shape.get(dimension).copied();
            extent.ok_or_else(|| format!("is {shape:?}, so it has no dimension {dimension}"))
        };
        let (dimension, range) = match selection {
            Selection::Skip => return Ok(None),
            Selection::Whole => return Ok(Some(self.clone())),
            Selection::Rank { dimension, rank, ranks } => {
                let extent = extent_of(dimension)?;
                if rank >= ranks {
                    return Err(format!("has no part for rank {rank} of {ranks}; count from 0"));
                }
                if extent % ranks != 0 {
                    return Err(format!(
                        "is {shape:?}, whose dimension {dimension} does not divide among {ranks} \
                         ranks; select a range of it instead"
                    ));
                }
                let each = extent / ranks;
                (dimension, rank * each..(rank + 1) * each)
            }
            Selection::Range { dimension, range } => {
                if range.start > range.end || range.end > extent_of(dimension)? {
                    return Err(format!(
                        "is {shape:?}, whose dimension {dimension} has no indices {range:?}"
                    ));
                }
                (dimension, range)
            }
        };
        self.narrow(dimension, range).map(Some)
    }

    fn narrow(&self, dimension: usize, range: Range<usize>) -> Result<Self, String> {
        let mut shape = self.shape.clone();
        shape[dimension] = range.len();
        if shape.contains(&0) {
            return Ok(Self { shape, bytes: 0, slice: None, ..self.clone() });
        }
        if shape == self.shape {
            return Ok(self.clone());
        }
        let (stored_shape, mut corner) = match &self.slice {
            Some(slice) => (slice.stored_shape.clone(), slice.corner.clone()),
            None => (self.shape.clone(), vec![0; shape.len()]),
        };
        corner[dimension] += range.start;
        let bits = self.dtype.bitsize();
        let runs =
            Runs::of(self.offset, bits, &stored_shape, &corner, &shape).ok_or_else(|| {
                format!(
                    "is {:?} of {:?}, packed at {bits} bits each, and the indices {range:?} of \
                 dimension {dimension} would split a byte",
                    self.shape, self.dtype
                )
            })?;
        let bytes = runs.bytes * runs.count();
        let slice = Some(Box::new(Slice { stored_shape, corner, runs }));
        Ok(Self { shape, bytes, slice, ..self.clone() })
    }
}

impl Runs {
    /// `None` if a run would start or end within a byte. The stored tensor's size in bits is known
    /// not to overflow.
    fn of(
        offset: u64,
        element_bits: usize,
        stored: &[usize],
        corner: &[usize],
        shape: &[usize],
    ) -> Option<Self> {
        let in_bytes = |bits: usize| bits.is_multiple_of(8).then_some(bits / 8);
        let mut run_bits = element_bits;
        let mut stride_bits = element_bits;
        let mut first_bit = 0;
        let mut steps = Vec::new();
        for dimension in (0..stored.len()).rev() {
            let count = shape[dimension];
            if steps.is_empty() && run_bits == stride_bits {
                run_bits *= count;
            } else if count > 1 {
                steps.push(Step { count, stride: in_bytes(stride_bits)? as u64 });
            }
            first_bit += corner[dimension] * stride_bits;
            stride_bits *= stored[dimension];
        }
        Some(Self {
            first: offset + in_bytes(first_bit)? as u64,
            bytes: in_bytes(run_bits)?,
            steps,
        })
    }

    /// Whether they are so many and so short that the calls cost more than the bytes.
    pub(super) fn are_scattered(&self) -> bool {
        self.bytes < 64 * KIB && self.count() > 16
    }

    fn count(&self) -> usize {
        self.steps.iter().map(|step| step.count).product()
    }

    /// The stretches of the file that hold these bytes of the slice.
    pub(super) fn holding(&self, bytes: Range<usize>) -> impl Iterator<Item = Range<u64>> + Clone {
        (bytes.start / self.bytes..bytes.end.div_ceil(self.bytes)).map(move |index| {
            let before = index * self.bytes;
            let start = self.start_of(index);
            let skipped = bytes.start.saturating_sub(before);
            let end = self.bytes.min(bytes.end - before);
            start + skipped as u64..start + end as u64
        })
    }

    fn start_of(&self, mut index: usize) -> u64 {
        let mut start = self.first;
        for Step { count, stride } in &self.steps {
            start += (index % count) as u64 * stride;
            index /= count;
        }
        start
    }
}
