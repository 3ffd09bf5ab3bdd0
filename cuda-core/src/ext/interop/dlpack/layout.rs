use crate::base::{Error, Result};

/// Where a tensor's elements lie in a buffer. Everything counts elements, not bytes.
///
/// ```
/// use cuda_core::interop::dlpack::Layout;
///
/// let transposed = Layout::strided(&[3, 2], &[1, 3])?.with_offset(10);
/// assert_eq!(transposed.position(&[2, 1]), Some(15));
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    shape: Vec<usize>,
    strides: Vec<isize>,
    offset: usize,
    /// How far the elements lie before and after the first, unless there are none.
    reach: Option<(usize, usize)>,
}

impl Layout {
    /// The most dimensions that a tensor may have.
    const MAX_RANK: usize = 64;

    /// Rows without gaps, the last index varying fastest. An empty shape is a scalar.
    ///
    /// # Errors
    /// As [`Layout::strided`].
    pub fn packed(shape: &[usize]) -> Result<Self> {
        check_rank(shape.len())?;
        let mut strides = vec![0; shape.len()];
        let mut step = 1isize;
        for (stride, &extent) in strides.iter_mut().zip(shape).rev() {
            *stride = step;
            let next =
                isize::try_from(extent.max(1)).ok().and_then(|extent| step.checked_mul(extent));
            step = next.ok_or_else(|| too_large(shape))?;
        }
        Self::strided(shape, &strides)
    }

    /// Any strides, zero and negative ones included.
    ///
    /// # Errors
    /// The lengths differ or exceed 64, or the size overflows.
    pub fn strided(shape: &[usize], strides: &[isize]) -> Result<Self> {
        check_rank(shape.len())?;
        if shape.len() != strides.len() {
            return Err(Error::invalid(format!(
                "a shape of {} dimensions needs as many strides, not {}",
                shape.len(),
                strides.len()
            )));
        }
        if shape.iter().any(|&extent| isize::try_from(extent).is_err()) {
            return Err(too_large(shape));
        }
        let reach = if shape.contains(&0) {
            None
        } else {
            Some(reach(shape, strides).ok_or_else(|| too_large(shape))?)
        };
        Ok(Self { shape: shape.to_vec(), strides: strides.to_vec(), offset: 0, reach })
    }

    /// Puts the element whose indices are all zero at `offset`.
    #[must_use]
    pub fn with_offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The step of each dimension.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// Where the element whose indices are all zero lies.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Where the element at `index` lies, if the tensor has one.
    pub fn position(&self, index: &[usize]) -> Option<usize> {
        if index.len() != self.shape.len()
            || index.iter().zip(&self.shape).any(|(at, end)| at >= end)
        {
            return None;
        }
        let steps = index.iter().zip(&self.strides).map(|(&at, stride)| at as isize * stride);
        self.offset.checked_add_signed(steps.sum())
    }

    /// Fails unless every element lies in a buffer of `len`.
    pub fn check_fits(&self, len: usize) -> Result<()> {
        let Some((before, after)) = self.reach else { return Ok(()) };
        let offset = self.offset as i128;
        let first = offset - before as i128;
        let last = offset + after as i128;
        if first >= 0 && last < len as i128 {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the layout reaches elements {first} to {last}, but the buffer has {len}"
        )))
    }

    pub(super) fn reach(&self) -> Option<(usize, usize)> {
        self.reach
    }
}

fn reach(shape: &[usize], strides: &[isize]) -> Option<(usize, usize)> {
    let mut before = 0usize;
    let mut after = 0usize;
    for (extent, stride) in shape.iter().zip(strides) {
        let side = if *stride < 0 { &mut before } else { &mut after };
        *side = side.checked_add((extent - 1).checked_mul(stride.unsigned_abs())?)?;
    }
    isize::try_from(before.checked_add(after)?).ok().map(|_| (before, after))
}

pub(super) fn check_rank(rank: usize) -> Result<()> {
    let most = Layout::MAX_RANK;
    if rank <= most {
        return Ok(());
    }
    Err(Error::invalid(format!("a tensor may have {most} dimensions, not {rank}")))
}

fn too_large(shape: &[usize]) -> Error {
    Error::invalid(format!("the size of a tensor of shape {shape:?} overflows"))
}
