//! Reading a small text file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;

use super::Result;

/// The text of a file or a pipe of at most `limit` bytes.
pub(crate) fn read(path: &Path, limit: u64) -> Result<String> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    // A pipe has no size to check first.
    if file.metadata()?.len() > limit
        || file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit
    {
        return Err(format!("it is past the limit of {limit} bytes").into());
    }
    Ok(std::io::read_to_string(DecodeReaderBytes::new(&bytes[..]))?)
}
