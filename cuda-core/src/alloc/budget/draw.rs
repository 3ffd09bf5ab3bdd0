//! Getting memory that has been charged from the resource.
//!
//! A resource may refuse what the budgets allow, as its memory is fragmented or has other users. Any
//! spillable buffer may then help.

use std::future::poll_fn;
use std::num::NonZeroUsize;
use std::task::{Context, Poll, ready};

use crate::base::{Error, ErrorKind, KIB, Result};
use crate::context::TimeSlice;
use crate::memory::{Allocation, MemoryResource};
use crate::runtime::Stream;
use crate::spill::{Evictor, Scope};

/// The least that is spilled for a request that the resource refuses. Each refusal doubles the total.
const FIRST_EVICTION: usize = 256 * KIB;

pub(super) struct Draw<'a, R> {
    pub(super) resource: &'a R,
    pub(super) stream: &'a Stream,
    pub(super) bytes: NonZeroUsize,
    pub(super) evictor: Evictor<'a>,
    /// The resource's last answer, until room has been made.
    pub(super) refusal: Option<Error>,
}

impl<R: MemoryResource> Draw<'_, R> {
    pub(super) fn wait(mut self) -> Result<Allocation> {
        pollster::block_on(poll_fn(|context| self.poll(context)))
    }

    /// After an error, another call starts again.
    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Allocation>> {
        loop {
            let may_mend = |error| spilling_could_mend(error, self.bytes);
            if self.refusal.as_ref().is_some_and(may_mend) {
                let bytes = self.bytes.get().max(FIRST_EVICTION).max(self.evictor.freed);
                let has_room = ready!(self.evictor.poll_make_room(Scope::Device, bytes, context));
                if has_room.inspect_err(|_| self.refusal = None)? {
                    self.refusal = None;
                }
            }
            if let Some(error) = self.refusal.take() {
                return Poll::Ready(Err(error));
            }
            match self.resource.allocate(self.stream, self.bytes) {
                Ok(allocation) => return Poll::Ready(Ok(allocation)),
                Err(error) => self.refusal = Some(error),
            }
        }
    }
}

fn spilling_could_mend(error: &Error, bytes: NonZeroUsize) -> bool {
    let limit = error.out_of_memory().and_then(|report| {
        report.usage.cap.into_iter().chain(report.device.map(|device| device.total)).min()
    });
    error.kind() == ErrorKind::OutOfMemory
        && limit.is_none_or(|limit| bytes.get() <= limit)
        && TimeSlice::check_not_cut_short().is_ok()
}
