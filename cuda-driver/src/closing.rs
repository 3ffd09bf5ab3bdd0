//! Turns the first error of a drop on this thread into a result.

use std::cell::Cell;
use std::error::Error as StdError;

use crate::{Error, Result};

/// An error of this crate's, or of a layer above it.
pub(crate) type AnyError = Box<dyn StdError + Send + Sync>;

/// Which errors a close takes. The others go to the hook.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Takes {
    DriverErrors,
    AllErrors,
}

struct Closing {
    takes: Takes,
    first: Cell<Option<AnyError>>,
}

thread_local! {
    /// The innermost close, until it has an error.
    static WANTED: Cell<*const Closing> = const { Cell::new(std::ptr::null()) };
}

struct Restore(*const Closing);

impl Drop for Restore {
    fn drop(&mut self) {
        WANTED.set(self.0);
    }
}

pub(crate) fn catch(takes: Takes, work: impl FnOnce()) -> Option<AnyError> {
    let closing = Closing { takes, first: Cell::new(None) };
    let _restore = Restore(WANTED.replace(&raw const closing));
    work();
    closing.first.take()
}

pub(crate) fn first_error(work: impl FnOnce()) -> Result<()> {
    let first = catch(Takes::DriverErrors, work).and_then(|error| error.downcast::<Error>().ok());
    first.map_or(Ok(()), |error| Err(*error))
}

/// Runs drops that are no part of what an enclosing close is closing.
pub(crate) fn apart(work: impl FnOnce()) {
    let _restore = Restore(WANTED.replace(std::ptr::null()));
    work();
}

/// Gives `error` to the close that is running, or gives it back if none wants it.
pub(crate) fn divert(error: AnyError) -> Option<AnyError> {
    // SAFETY: the pointer is null, or to a local of a `catch` that is still running on this thread.
    let Some(closing) = (unsafe { WANTED.get().as_ref() }) else { return Some(error) };
    if closing.takes == Takes::DriverErrors && !error.is::<Error>() {
        return Some(error);
    }
    WANTED.set(std::ptr::null());
    closing.first.set(Some(error));
    None
}
