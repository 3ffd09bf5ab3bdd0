use std::fmt;
use std::sync::Arc;

use cuda_sys::{CUresult, LoadError, MissingSymbol, Symbol};

use crate::{Version, log};

/// The result of a driver call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It prints without the driver's help.
///
/// ```
/// # let device = cuda_test_utils::device();
/// # let context = device.context();
/// let error = cuda_driver::DeviceMemory::allocate(context, 0).unwrap_err();
/// assert_eq!(error.kind(), cuda_driver::ErrorKind::InvalidValue);
/// assert_eq!(error.call(), Some("cuMemAlloc"));
/// # Ok::<(), cuda_driver::Error>(())
/// ```
#[derive(Debug, Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Cause>);

static_assertions::assert_eq_size!(Result<()>, usize);
static_assertions::assert_impl_all!(Error: Send, Sync);

const INSTALL: &str = "install NVIDIA's driver, or give the container access to it";

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("{call} failed: {code}{}{}", code.advice(call), Log(log))]
    Failed { call: &'static str, code: ErrorCode, log: String },
    #[error("no CUDA driver could be loaded ({0}); {INSTALL}")]
    NoLibrary(#[source] LoadError),
    #[error("no CUDA driver could be loaded (the library has no {}); {INSTALL}", .0.symbol().name())]
    NotADriver(#[source] MissingSymbol),
    #[error("{what} needs CUDA {needed}, but the driver supports {found}; update NVIDIA's driver")]
    TooOld { what: &'static str, needed: Version, found: Version },
    #[error(
        "the driver has no {call}, which needs CUDA {needed} (the driver supports {found}); \
         update NVIDIA's driver"
    )]
    Missing { call: &'static str, needed: Version, found: Version, source: MissingSymbol },
    #[error(
        "CUDA cannot be used in a forked child; spawn a new process instead, or fork before the \
         driver is loaded"
    )]
    Forked,
    #[error("{call} was refused: a host callback must not call CUDA, or drop what would")]
    InCallback { call: &'static str },
    #[error("{0}")]
    Invalid(String),
}

struct Log<'a>(&'a str);

impl fmt::Display for Log<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut reasons = self.0.lines().filter(|line| !log::is_summary(line));
        reasons.try_for_each(|line| write!(f, "\n{line}"))
    }
}

/// The classes of failure that a program may want to tell apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The driver's library is absent, or is the toolkit's stub.
    NoDriver,
    /// The driver sees no GPU, or none with that ordinal.
    NoDevice,
    /// The driver is older than this crate, or the request, needs.
    DriverTooOld,
    /// The driver lacks this one function.
    MissingSymbol,
    /// Memory or address space ran out.
    OutOfMemory,
    /// An argument was refused.
    InvalidValue,
    /// The call needs a current context, or a valid one.
    InvalidContext,
    /// The device or the system cannot do this.
    NotSupported,
    /// The call is not allowed here.
    NotPermitted,
    /// No kernel, global or file has that name.
    NotFound,
    /// A module's image could not be compiled or loaded.
    InvalidImage,
    /// The call conflicts with a stream capture.
    Capture,
    /// A kernel faulted or the hardware failed. Every later call in the context fails too.
    ContextLost,
    /// The driver has shut down, as it does when the process exits.
    ShutDown,
    /// The process is a forked child of the one that loaded the driver.
    Forked,
    /// Any other code, those newer than this crate included. See [`Error::code`].
    Other,
}

/// An error, with the value that the failed call would have consumed. `?` turns it into an [`Error`].
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Rejected<V> {
    /// Why the call failed.
    #[source]
    pub error: Error,
    /// What it was given, unchanged.
    pub value: V,
}

impl<V> From<Rejected<V>> for Error {
    fn from(rejected: Rejected<V>) -> Self {
        rejected.error
    }
}

/// A code that the driver returned. It may be one that this crate does not know.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ErrorCode(CUresult);

impl From<CUresult> for ErrorCode {
    fn from(raw: CUresult) -> Self {
        Self(raw)
    }
}

impl ErrorCode {
    /// `CUDA_ERROR_INVALID_VALUE`
    pub const INVALID_VALUE: Self = Self(CUresult::CUDA_ERROR_INVALID_VALUE);
    /// `CUDA_ERROR_OUT_OF_MEMORY`
    pub const OUT_OF_MEMORY: Self = Self(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    /// `CUDA_ERROR_ILLEGAL_ADDRESS`, after which the context is lost.
    pub const ILLEGAL_ADDRESS: Self = Self(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    /// `CUDA_ERROR_NOT_READY`
    pub const NOT_READY: Self = Self(CUresult::CUDA_ERROR_NOT_READY);
    /// `CUDA_ERROR_NOT_SUPPORTED`
    pub const NOT_SUPPORTED: Self = Self(CUresult::CUDA_ERROR_NOT_SUPPORTED);
    /// `CUDA_ERROR_UNKNOWN`
    pub const UNKNOWN: Self = Self(CUresult::CUDA_ERROR_UNKNOWN);

    /// The code with this number, known or not.
    ///
    /// ```
    /// use cuda_driver::ErrorCode;
    ///
    /// assert_eq!(ErrorCode::from_number(2), ErrorCode::OUT_OF_MEMORY);
    /// assert_eq!(ErrorCode::from_number(4321).name(), None);
    /// ```
    pub const fn from_number(number: u32) -> Self {
        Self(CUresult(number as _))
    }

    /// The code's number.
    pub fn number(self) -> u32 {
        self.0.0 as _
    }

    /// The code's name in `cuda.h`, if this crate knows it.
    pub fn name(self) -> Option<&'static str> {
        self.0.name()
    }

    /// The raw code.
    pub fn as_raw(self) -> CUresult {
        self.0
    }

    /// Windows and WSL refuse a grant in this way when the device is nearly full.
    fn is_refused_grant(self, call: &str) -> bool {
        self.0 == CUresult::CUDA_ERROR_NOT_READY && call == "cuMemSetAccess"
    }

    fn kind(self, call: &str) -> ErrorKind {
        use CUresult as R;
        match self.0 {
            _ if self.is_refused_grant(call) => ErrorKind::OutOfMemory,
            R::CUDA_ERROR_STUB_LIBRARY => ErrorKind::NoDriver,
            R::CUDA_ERROR_NO_DEVICE | R::CUDA_ERROR_INVALID_DEVICE => ErrorKind::NoDevice,
            R::CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER | R::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
                ErrorKind::DriverTooOld
            }
            R::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            R::CUDA_ERROR_INVALID_VALUE | R::CUDA_ERROR_INVALID_HANDLE => ErrorKind::InvalidValue,
            R::CUDA_ERROR_INVALID_CONTEXT => ErrorKind::InvalidContext,
            R::CUDA_ERROR_NOT_SUPPORTED | R::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => {
                ErrorKind::NotSupported
            }
            R::CUDA_ERROR_NOT_PERMITTED => ErrorKind::NotPermitted,
            R::CUDA_ERROR_NOT_FOUND | R::CUDA_ERROR_FILE_NOT_FOUND => ErrorKind::NotFound,
            R::CUDA_ERROR_INVALID_IMAGE
            | R::CUDA_ERROR_INVALID_PTX
            | R::CUDA_ERROR_INVALID_SOURCE
            | R::CUDA_ERROR_NO_BINARY_FOR_GPU => ErrorKind::InvalidImage,
            R::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
            | R::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
            | R::CUDA_ERROR_STREAM_CAPTURE_MERGE
            | R::CUDA_ERROR_STREAM_CAPTURE_UNMATCHED
            | R::CUDA_ERROR_STREAM_CAPTURE_UNJOINED
            | R::CUDA_ERROR_STREAM_CAPTURE_ISOLATION
            | R::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
            | R::CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD
            | R::CUDA_ERROR_CAPTURED_EVENT => ErrorKind::Capture,
            R::CUDA_ERROR_ILLEGAL_ADDRESS
            | R::CUDA_ERROR_LAUNCH_TIMEOUT
            | R::CUDA_ERROR_CONTEXT_IS_DESTROYED
            | R::CUDA_ERROR_ASSERT
            | R::CUDA_ERROR_HARDWARE_STACK_ERROR
            | R::CUDA_ERROR_ILLEGAL_INSTRUCTION
            | R::CUDA_ERROR_MISALIGNED_ADDRESS
            | R::CUDA_ERROR_INVALID_ADDRESS_SPACE
            | R::CUDA_ERROR_INVALID_PC
            | R::CUDA_ERROR_LAUNCH_FAILED
            | R::CUDA_ERROR_TENSOR_MEMORY_LEAK
            | R::CUDA_ERROR_ECC_UNCORRECTABLE
            | R::CUDA_ERROR_NVLINK_UNCORRECTABLE
            | R::CUDA_ERROR_CONTAINED
            | R::CUDA_ERROR_MPS_CLIENT_TERMINATED
            | R::CUDA_ERROR_EXTERNAL_DEVICE => ErrorKind::ContextLost,
            R::CUDA_ERROR_DEINITIALIZED => ErrorKind::ShutDown,
            _ => ErrorKind::Other,
        }
    }

    fn advice(self, call: &str) -> &'static str {
        match self.kind(call) {
            _ if self.is_refused_grant(call) => "; the device is short of memory",
            ErrorKind::NoDriver => {
                "; the toolkit's stub was loaded, so take its folder off the library path"
            }
            ErrorKind::NoDevice => {
                "; no such GPU is visible, so check nvidia-smi and CUDA_VISIBLE_DEVICES"
            }
            ErrorKind::DriverTooOld => "; update NVIDIA's driver",
            ErrorKind::ContextLost => "; the context is lost, and the process must be restarted",
            _ if self.0 == CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
                "; the driver's library and kernel module differ, so reboot or reinstall it"
            }
            _ if self.0 == CUresult::CUDA_ERROR_INVALID_GRAPHICS_CONTEXT => {
                "; make the OpenGL context current on this thread, on the same GPU"
            }
            _ => "",
        }
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name().unwrap_or("unknown error"), self.number())
    }
}

impl Error {
    #[cold]
    pub(crate) fn new(cause: Cause) -> Self {
        Self(Arc::new(cause))
    }

    #[cold]
    pub(crate) fn failed(symbol: &'static Symbol, code: CUresult) -> Self {
        let call = symbol.base_name();
        Self::new(Cause::Failed { call, code: ErrorCode(code), log: String::new() })
    }

    #[cold]
    pub(crate) fn forked() -> Self {
        Self::new(Cause::Forked)
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Cause::Invalid(message.into()))
    }

    /// Attaches the call's own report, if it made one, in place of the driver's general log.
    pub(crate) fn with_log(self, log: String) -> Self {
        match *self.0 {
            Cause::Failed { call, code, .. } if !log.is_empty() => {
                Self::new(Cause::Failed { call, code, log })
            }
            _ => self,
        }
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        match *self.0 {
            Cause::Failed { call, code, .. } => code.kind(call),
            Cause::NoLibrary(_) | Cause::NotADriver(_) => ErrorKind::NoDriver,
            Cause::TooOld { .. } => ErrorKind::DriverTooOld,
            Cause::Missing { .. } => ErrorKind::MissingSymbol,
            Cause::Forked => ErrorKind::Forked,
            Cause::InCallback { .. } => ErrorKind::NotPermitted,
            Cause::Invalid(_) => ErrorKind::InvalidValue,
        }
    }

    /// The driver function that failed or is missing, without its version suffix.
    pub fn call(&self) -> Option<&'static str> {
        match *self.0 {
            Cause::Failed { call, .. }
            | Cause::Missing { call, .. }
            | Cause::InCallback { call } => Some(call),
            _ => None,
        }
    }

    /// The code, if the driver returned one.
    pub fn code(&self) -> Option<ErrorCode> {
        match *self.0 {
            Cause::Failed { code, .. } => Some(code),
            _ => None,
        }
    }

    /// What the driver said beyond the code, such as the JIT compiler's log. From CUDA 12.9 any
    /// failed call has the lines that the driver logged for it. The reasons among them are printed.
    pub fn log(&self) -> Option<&str> {
        match &*self.0 {
            Cause::Failed { log, .. } if !log.is_empty() => Some(log),
            _ => None,
        }
    }

    /// Whether every later call in the context will fail too.
    pub fn is_context_lost(&self) -> bool {
        self.kind() == ErrorKind::ContextLost
    }
}
