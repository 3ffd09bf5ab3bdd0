//! Moving and filling data.

mod batch;
mod copy;
mod fill;
mod host_copy;
mod pinned;
mod pitched;
mod slices;
mod staging;

pub use pinned::PinnedCache;
pub use pitched::Rows;
pub(crate) use staging::Staging;

use crate::{Error, Result};

#[inline]
fn check_lengths(source: usize, target: usize) -> Result<()> {
    if source == target {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a copy needs equal lengths, but the source has {source} elements and the target {target}"
    )))
}
