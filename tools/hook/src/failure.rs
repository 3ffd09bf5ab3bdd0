//! Errors at a boundary with C.

use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};

use cuda_core::driver::ErrorCode;
use cuda_core::driver::sys::{CUresult, MissingSymbol};
use cuda_core::{Error, ErrorKind, Result};

/// Makes one call to the driver itself. It needs an `unsafe` block.
macro_rules! real {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::failure::check(stringify!($name), $crate::attach::real().$name($($argument),*))
    };
}
pub(crate) use real;

/// A code for the program, as the driver gave it or would have.
#[derive(Debug, thiserror::Error)]
#[error("{call} failed: {}", ErrorCode::from_number(code.0))]
struct Refused {
    call: &'static str,
    code: CUresult,
}

pub(crate) fn refused(call: &'static str, code: CUresult) -> Error {
    let kind = match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        _ => ErrorKind::Other,
    };
    Error::new(kind, Refused { call, code })
}

pub(crate) fn invalid_value() -> Error {
    refused("the call", CUresult::CUDA_ERROR_INVALID_VALUE)
}

pub(crate) fn check(call: &'static str, outcome: Result<CUresult, MissingSymbol>) -> Result<()> {
    match outcome {
        Ok(CUresult::CUDA_SUCCESS) => Ok(()),
        Ok(code) => Err(refused(call, code)),
        Err(missing) => Err(Error::new(ErrorKind::DriverTooOld, missing)),
    }
}

pub(crate) fn is_full<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

pub(crate) fn io_error(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, error)
}

fn drivers_code(error: &Error) -> Option<CUresult> {
    let own = error.driver().and_then(|error| error.code()).map(ErrorCode::as_raw);
    own.or(error.downcast_ref::<Refused>().map(|refused| refused.code))
}

/// The code that the driver would have given.
pub(crate) fn code_of(error: &Error) -> CUresult {
    drivers_code(error).unwrap_or(match error.kind() {
        ErrorKind::OutOfMemory => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        ErrorKind::InvalidArgument => CUresult::CUDA_ERROR_INVALID_VALUE,
        ErrorKind::Forked | ErrorKind::NoDriver => CUresult::CUDA_ERROR_NOT_INITIALIZED,
        ErrorKind::NotSupported | ErrorKind::DriverTooOld => CUresult::CUDA_ERROR_NOT_SUPPORTED,
        ErrorKind::Discarded => CUresult::CUDA_ERROR_NOT_PERMITTED,
        _ => CUresult::CUDA_ERROR_UNKNOWN,
    })
}

/// Runs `work`, and turns a panic into an error.
pub(crate) fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err(Error::new(ErrorKind::Other, "the hook panicked")))
}

/// Like [`contain`], and prints an error that its code would not explain.
pub(crate) fn contain_and_tell<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    contain(work).inspect_err(|error| {
        if drivers_code(error).is_none() && error.kind() != ErrorKind::OutOfMemory {
            tell(error);
        }
    })
}

/// Unlike `eprintln!`, it does not panic when standard error is closed.
pub(crate) fn tell(message: impl Display) {
    _ = io::stderr().write_all(format!("ferrule-hook: {message}\n").as_bytes());
}
