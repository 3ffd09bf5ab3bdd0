//! Giving a buffer's tail back.

use bytemuck::Pod;

use super::Buffer;
use crate::base::Result;

impl<T: Pod> Buffer<T> {
    /// Keeps the first `len` elements where they are, and frees the rest after the work that uses
    /// the buffer. So a kernel's output can be allocated for the worst case. If there are no more
    /// than `len`, this does nothing.
    ///
    /// An arena takes the tail back, and budgets and meters stop counting it. With any other resource,
    /// for a part of a split buffer, and in a capture that has made or used the buffer, the memory stays
    /// taken until the drop.
    ///
    /// ```
    /// # let stream = cuda_test_utils::stream();
    /// let mut rows = stream.upload(&[1u32, 2, 3, 4])?;
    /// rows.truncate(2)?;
    /// assert_eq!(stream.download(&rows)?, [1, 2]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::InUse`](crate::ErrorKind::InUse) while a graph holds the buffer, other than the one
    /// being captured.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        if len < self.len {
            self.allocation.truncate(len * size_of::<T>())?;
            self.len = len;
        }
        Ok(())
    }
}
