//! Where the errors of drops go: to a `close` that is running on this thread, or else to the hook.

use cuda_driver::Driver;

use super::{Error, ErrorKind, Result};

/// Drops `owner`, and returns the first error that this would have sent to the hook.
pub(crate) fn close<T>(driver: Driver, owner: T) -> Result<()> {
    driver.check_process()?;
    Driver::close_any(owner).map_err(|error| match error.downcast::<Error>() {
        Ok(ours) => *ours,
        Err(other) => match other.downcast::<cuda_driver::Error>() {
            Ok(theirs) => Error::from(*theirs),
            Err(other) => Error::new(ErrorKind::Other, other),
        },
    })
}

/// Drops what an earlier call let go of. Its error is not that of any `close` now running.
pub(crate) fn close_late<T>(driver: &Driver, owner: T) {
    if let Err(error) = close(driver.clone(), owner) {
        driver.report_drop_error(&error);
    }
}

/// Sends on an error that a `Drop` cannot return.
#[cold]
pub(crate) fn report_drop_error(driver: &Driver, error: Error) {
    match error.driver() {
        Some(error) => driver.report_drop_error(error),
        None => driver.raise_drop_error(error.into()),
    }
}
