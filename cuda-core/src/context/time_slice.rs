//! Keeping a future from blocking its executor where a resource waits for queued work.
//!
//! A resource's `allocate` blocks. Called in a time slice, its wait is cut short by an error, and the
//! future tries again later. The work may be waiting for another task of the same thread.

use std::cell::RefCell;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::Ticket;
use crate::base::{Error, ErrorKind, Result, is_in_hook, wake_at};

/// Most waits are for a copy that is about to end, and cost less than a second try.
const FIRST_SLICE: Duration = Duration::from_millis(1);
const LONGEST_SLICE: Duration = Duration::from_secs(1);
/// The least and the most time between tries.
const PAUSES: (Duration, Duration) = (Duration::from_micros(100), Duration::from_millis(10));

thread_local! {
    static CURRENT: RefCell<Option<TimeSlice>> = const { RefCell::new(None) };
}

/// One request's waits, over all its tries.
#[derive(Default)]
pub(crate) struct TimeSlice {
    first_wait: Option<Instant>,
    /// Set by a try's first wait.
    end: Option<Instant>,
    is_cut_short: bool,
    /// What an earlier try gave up waiting for.
    work: Vec<Ticket>,
}

/// Has a slice be the thread's, until this is dropped.
struct Running<'a> {
    slice: &'a mut TimeSlice,
    outer: Option<TimeSlice>,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let ended = CURRENT.try_with(|current| current.replace(self.outer.take()));
        *self.slice = ended.ok().flatten().unwrap_or_default();
    }
}

/// A hook is the user's code, whose own requests block as usual.
fn with_current<R>(look: impl FnOnce(&mut TimeSlice) -> R) -> Option<R> {
    let look = |current: &RefCell<Option<_>>| {
        current.borrow_mut().as_mut().filter(|_| !is_in_hook()).map(look)
    };
    CURRENT.try_with(look).ok().flatten()
}

impl TimeSlice {
    /// Makes one try.
    pub(crate) fn run<R>(&mut self, attempt: impl FnOnce() -> R) -> R {
        (self.end, self.is_cut_short) = (None, false);
        let outer = CURRENT.try_with(|current| current.replace(Some(std::mem::take(self))));
        let _running = Running { slice: self, outer: outer.ok().flatten() };
        attempt()
    }

    /// Makes one try, and has the task woken for another if that was cut short.
    pub(crate) fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        attempt: impl FnOnce(&mut Context<'_>) -> Poll<Result<T>>,
    ) -> Poll<Result<T>> {
        let outcome = self.run(|| attempt(context));
        let must_retry = self.is_cut_short && !matches!(outcome, Poll::Ready(Ok(_)));
        let Some(since) = self.first_wait.filter(|_| must_retry) else {
            *self = Self::default();
            return outcome;
        };
        let pause = (since.elapsed() / 8).clamp(PAUSES.0, PAUSES.1);
        wake_at(Instant::now() + pause, context.waker().clone())?;
        Poll::Pending
    }

    /// The time from which a wait's patience counts: now, unless an earlier try began the wait.
    pub(crate) fn start_of_wait() -> Instant {
        with_current(|slice| slice.first_wait).flatten().unwrap_or_else(Instant::now)
    }

    /// Call before each pause in a wait for `work`, which is empty if the wait is for a thread.
    pub(crate) fn check(work: &[Ticket]) -> Result<()> {
        let mut finished = Vec::new();
        with_current(|slice| {
            let now = Instant::now();
            if slice.end.is_none() {
                if slice.work.iter().all(Ticket::is_known_finished) {
                    finished = std::mem::take(&mut slice.work);
                }
                slice.end = Some(now + slice.length(!finished.is_empty()));
                slice.first_wait.get_or_insert(now);
            }
            slice.is_cut_short |= slice.end <= Some(now);
            if slice.is_cut_short && slice.work.is_empty() {
                slice.work = work.to_vec();
            }
        });
        Self::check_not_cut_short()
    }

    /// Call before refusing a request, since the rest of a wait might have served it.
    pub(crate) fn check_not_cut_short() -> Result<()> {
        if with_current(|slice| slice.is_cut_short) == Some(true) {
            let problem = "an awaited request may not block, and will be made again";
            return Err(Error::of(ErrorKind::Other, problem));
        }
        Ok(())
    }

    /// A request `is_passed_over` if the work has ended and others have had the memory. It then stays
    /// longer, since an arena holds others back only for a request that is inside it.
    fn length(&self, is_passed_over: bool) -> Duration {
        match self.first_wait {
            None => FIRST_SLICE,
            Some(since) if is_passed_over => since.elapsed().min(LONGEST_SLICE),
            Some(_) => Duration::ZERO,
        }
    }
}
