use std::borrow::Cow;
use std::error::Error as StdError;
use std::fmt;

use super::OutOfMemory;

/// The result of an operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. Match on [`Error::kind`]; the message names the cause.
///
/// Its `source` is the driver's error, the out-of-memory diagnosis, or what [`Error::new`] was given.
///
/// ```
/// use cuda_core::ErrorKind;
///
/// # let stream = cuda_test_utils::stream();
/// let buffer = stream.zeros::<u8>(4)?;
/// assert_eq!(buffer.slice(..5).unwrap_err().kind(), ErrorKind::InvalidArgument);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Cause>);

static_assertions::assert_eq_size!(Result<()>, usize);
static_assertions::assert_impl_all!(Error: Send, Sync);

/// The kind and the message, since this is what `unwrap` prints, and a `main` that returns the error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

#[derive(Debug, thiserror::Error)]
#[expect(clippy::large_enum_variant, reason = "`Error` boxes it")]
enum Cause {
    #[error("{0}")]
    Driver(#[source] cuda_driver::Error),
    #[error("{0}")]
    OutOfMemory(#[source] OutOfMemory),
    #[error("{1}")]
    Message(ErrorKind, Cow<'static, str>),
    #[error("{1}")]
    Other(ErrorKind, #[source] Box<dyn StdError + Send + Sync>),
    /// What was being done, and why that failed.
    #[error("{0}: {1}")]
    During(String, #[source] Error),
}

/// The classes of failure that a program may want to tell apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The driver's library is absent.
    NoDriver,
    /// The driver sees no GPU, or not the one asked for.
    NoDevice,
    /// The driver is too old for the request. The message names both versions.
    DriverTooOld,
    /// Memory, a cap or address space ran out. See [`Error::out_of_memory`].
    OutOfMemory,
    /// An argument is out of range, or does not fit the others.
    InvalidArgument,
    /// The device, the system or this kind of memory cannot do this.
    NotSupported,
    /// No kernel, global or library has that name.
    NotFound,
    /// Source code or a module's image was refused.
    Compile,
    /// The operation conflicts with a stream capture.
    Capture,
    /// The memory is asleep.
    Asleep,
    /// A sleep discarded the contents that were to be read, and nothing has written them since.
    Discarded,
    /// Queued work did not do its job: host work panicked, or a flag was dropped under a wait.
    /// The stream goes on, and what it computed from there on is not to be trusted.
    Aborted,
    /// A graph or another holder is using the memory in a way that rules this out.
    InUse,
    /// A kernel faulted or the hardware failed. Every later call on the device fails too.
    ContextLost,
    /// The process is a forked child of the one that opened the device.
    Forked,
    /// A file or a socket failed.
    Io,
    /// Anything else. [`Error::driver`] has the code, if the driver gave one.
    Other,
}

impl Error {
    /// An error of your own, for a [`MemoryResource`](crate::MemoryResource) or a capture.
    #[cold]
    pub fn new(kind: ErrorKind, cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self(Box::new(Cause::Other(kind, cause.into())))
    }

    #[cold]
    pub(crate) fn of(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Cause::Message(kind, message.into())))
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::of(ErrorKind::InvalidArgument, message)
    }

    /// The same failure, with a message that starts by saying what it is about.
    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        Self(Box::new(Cause::During(subject.to_string(), self)))
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        use cuda_driver::ErrorKind as Driver;
        match &*self.0 {
            Cause::During(_, cause) => cause.kind(),
            Cause::OutOfMemory(_) => ErrorKind::OutOfMemory,
            Cause::Message(kind, _) | Cause::Other(kind, _) => *kind,
            Cause::Driver(error) => match error.kind() {
                Driver::NoDriver => ErrorKind::NoDriver,
                Driver::NoDevice => ErrorKind::NoDevice,
                Driver::DriverTooOld | Driver::MissingSymbol => ErrorKind::DriverTooOld,
                Driver::OutOfMemory => ErrorKind::OutOfMemory,
                Driver::InvalidValue => ErrorKind::InvalidArgument,
                Driver::NotSupported => ErrorKind::NotSupported,
                Driver::NotFound => ErrorKind::NotFound,
                Driver::InvalidImage => ErrorKind::Compile,
                Driver::Capture => ErrorKind::Capture,
                Driver::ContextLost => ErrorKind::ContextLost,
                Driver::Forked => ErrorKind::Forked,
                _ => ErrorKind::Other,
            },
        }
    }

    /// Whether memory ran out, and the error has no diagnosis yet.
    pub(crate) fn is_unexplained_shortage(&self) -> bool {
        self.kind() == ErrorKind::OutOfMemory && self.out_of_memory().is_none()
    }

    /// Whether every later call on the device will fail too.
    pub fn is_context_lost(&self) -> bool {
        self.kind() == ErrorKind::ContextLost
    }

    /// The driver's own error, with the call and the code, if that is the cause.
    pub fn driver(&self) -> Option<&cuda_driver::Error> {
        match &*self.0 {
            Cause::Driver(error) => Some(error),
            Cause::During(_, cause) => cause.driver(),
            _ => None,
        }
    }

    /// What the driver logged about the failure, from CUDA 12.9. The message has its reasons too.
    pub fn log(&self) -> Option<&str> {
        self.driver()?.log()
    }

    /// The diagnosis, if a request for memory failed.
    pub fn out_of_memory(&self) -> Option<&OutOfMemory> {
        match &*self.0 {
            Cause::OutOfMemory(report) => Some(report),
            Cause::During(_, cause) => cause.out_of_memory(),
            _ => None,
        }
    }

    /// The cause given to [`Error::new`], if it is an `E`.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        match &*self.0 {
            Cause::Other(_, cause) => cause.downcast_ref(),
            Cause::During(_, cause) => cause.downcast_ref(),
            _ => None,
        }
    }
}

impl From<cuda_driver::Error> for Error {
    #[cold]
    fn from(error: cuda_driver::Error) -> Self {
        Self(Box::new(Cause::Driver(error)))
    }
}

impl From<OutOfMemory> for Error {
    #[cold]
    fn from(report: OutOfMemory) -> Self {
        Self(Box::new(Cause::OutOfMemory(report)))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

/// An error, with the value that the failed call would have consumed. `?` turns it into an [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Rejected<V> {
    /// Why the call failed.
    #[source]
    pub error: Error,
    /// What it was given, unchanged.
    pub value: V,
}

impl<V> fmt::Debug for Rejected<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejected").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<V> From<cuda_driver::Rejected<V>> for Error {
    fn from(rejected: cuda_driver::Rejected<V>) -> Self {
        rejected.error.into()
    }
}

impl<V> From<Rejected<V>> for Error {
    fn from(rejected: Rejected<V>) -> Self {
        rejected.error
    }
}
