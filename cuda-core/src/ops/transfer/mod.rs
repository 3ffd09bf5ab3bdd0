//! Moving and filling data.

mod awaited;
mod copy;
mod files;
mod fill;
mod many;
mod pitched;
mod remote;
mod slices;
mod threads;

pub use awaited::DownloadFuture;
pub use pitched::Rows;
pub use threads::CopyThreads;

use crate::base::{Error, Result};

#[inline]
pub(super) fn check_lengths(source: usize, target: usize) -> Result<()> {
    if source == target {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a copy needs equal lengths, but the source has {source} elements and the target {target}"
    )))
}
