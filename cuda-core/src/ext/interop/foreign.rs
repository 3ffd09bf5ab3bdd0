//! Another library's memory, borrowed for the length of a closure.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::DevicePtr;

use crate::base::{ErrorKind, MemoryKind, Result};
use crate::memory::{
    Allocation, Blocked, Buffer, Extent, FreeWhen, Freed, Owner, Readiness, ViewMut, byte_size,
};
use crate::runtime::Stream;

/// Runs `work` on a view of `len` elements of another library's device memory.
///
/// The view may be used on any stream. When this returns or unwinds, `stream` is ordered after all
/// those uses. A graph that captured the view refuses replays from then on.
///
/// ```
/// # let stream = cuda_test_utils::stream();
/// # let mut theirs = stream.zeros::<u32>(4)?;
/// # let address = stream.acquire_mut(&mut theirs)?;
/// // SAFETY: the other library keeps four words there, and uses them on this stream only.
/// unsafe { cuda_core::interop::with_foreign(&stream, address, 4, |view| stream.fill(view, 7u32))? };
/// # assert_eq!(stream.download(&theirs)?, [7; 4]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
///
/// # Errors
/// The error of `work`; `address` is not aligned for `T`; or `stream` is capturing.
///
/// # Safety
/// The memory is valid, and free of conflicting use, from this point in `stream` until the point
/// that `stream` has reached when the call ends.
pub unsafe fn with_foreign<T: Pod, R>(
    stream: &Stream,
    address: DevicePtr,
    len: usize,
    work: impl FnOnce(ViewMut<'_, T>) -> Result<R>,
) -> Result<R> {
    stream.driver().check_process()?;
    stream.queue().check_runs()?;
    let extent = Extent { address, bytes: byte_size::<T>(len)?, kind: MemoryKind::Device };
    // SAFETY: the caller vouches for the memory, and `ForeignBorrow` ends every use before the call does.
    let memory =
        unsafe { Allocation::owned(stream, extent, Readiness::StreamOrdered, Arc::new(Lender)) };
    memory.resource().expose();
    lend(stream, Buffer::from_allocation(memory, len)?, work)
}

/// Runs `work` on the buffer, orders `stream` after its uses, and refuses any more.
pub(super) fn lend<T: Pod, R>(
    stream: &Stream,
    buffer: Buffer<T>,
    work: impl FnOnce(ViewMut<'_, T>) -> Result<R>,
) -> Result<R> {
    let mut loan = ForeignBorrow { buffer: None, stream };
    let outcome = work(loan.buffer.insert(buffer).view_mut());
    let ended = loan.end();
    outcome.and_then(|value| ended.map(|()| value))
}

/// Frees the memory itself, in its own time.
struct Lender;

impl Owner for Lender {
    fn free_when(&self) -> FreeWhen {
        FreeWhen::StreamOrdered
    }

    fn free(self: Arc<Self>, _: Freed<'_>) -> Result<()> {
        Ok(())
    }
}

struct ForeignBorrow<'s, T: Pod> {
    buffer: Option<Buffer<T>>,
    stream: &'s Stream,
}

impl<T: Pod> ForeignBorrow<'_, T> {
    fn end(&mut self) -> Result<()> {
        let Some(mut buffer) = self.buffer.take() else { return Ok(()) };
        let in_graph = buffer.allocation().resource().use_by_graphs()?.is_some();
        buffer.allocation().resource().forget_open_captures();
        let ordered =
            self.stream.outside_capture(|_| self.stream.acquire_access(buffer.view_mut().access()));
        let resource = buffer.allocation().resource();
        resource.set_blocked(Some(Blocked(
            ErrorKind::InUse,
            "the graph uses borrowed memory that has been given back",
        )));
        // The memory cannot be leaked, since it is not ours. So when in doubt, the host waits.
        if in_graph || ordered.is_err() {
            resource.wait_to_give_back(&self.stream.gpu().enter()?)?;
        }
        ordered
    }
}

impl<T: Pod> Drop for ForeignBorrow<'_, T> {
    fn drop(&mut self) {
        self.stream.gpu().report(self.end());
    }
}
