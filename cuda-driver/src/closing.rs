//! Turns the first error of a drop on this thread into a result.

use std::cell::Cell;

use crate::{Error, Result};

thread_local! {
    /// Where the innermost `first_error` wants its error, until it has one.
    static WANTED: Cell<*const Cell<Option<Error>>> = const { Cell::new(std::ptr::null()) };
}

struct Restore(*const Cell<Option<Error>>);

impl Drop for Restore {
    fn drop(&mut self) {
        WANTED.set(self.0);
    }
}

pub(crate) fn first_error(work: impl FnOnce()) -> Result<()> {
    let first = Cell::new(None);
    let _restore = Restore(WANTED.replace(&raw const first));
    work();
    first.take().map_or(Ok(()), Err)
}

/// Runs drops that are no part of what an enclosing `first_error` is closing.
pub(crate) fn apart(work: impl FnOnce()) {
    let _restore = Restore(WANTED.replace(std::ptr::null()));
    work();
}

/// Whether a `first_error` took the error.
pub(crate) fn divert(error: &Error) -> bool {
    // SAFETY: the pointer is null, or to a local of a `first_error` that is still running on this
    // thread.
    let first = unsafe { WANTED.replace(std::ptr::null()).as_ref() };
    first.inspect(|first| first.set(Some(error.clone()))).is_some()
}
