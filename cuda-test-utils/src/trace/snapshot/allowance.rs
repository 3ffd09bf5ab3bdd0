//! Keeps the memory that a pickle takes in proportion to its size.

use cuda_core::MIB;

use crate::trace::{ReadError, ReadErrorKind};

/// PyTorch's take about their own size.
const MAX_GROWTH: usize = 8;

/// The bytes that reading may still take.
pub(super) struct Allowance(usize);

impl Allowance {
    pub(super) fn for_input(bytes: usize) -> Self {
        Self(bytes.saturating_mul(MAX_GROWTH).saturating_add(MIB))
    }

    pub(super) fn spend(&mut self, bytes: usize) -> Result<(), ReadError> {
        self.0 = self.0.checked_sub(bytes).ok_or_else(|| {
            let cause = format!(
                "the pickle would expand to over {MAX_GROWTH} times its size, as no snapshot does"
            );
            ReadError::new(ReadErrorKind::TooLarge, cause)
        })?;
        Ok(())
    }
}
