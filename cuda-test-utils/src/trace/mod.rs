//! Allocation traces and request traces, and [`Replay`] to run the first against a resource.
//!
//! An allocation trace is a table or a PyTorch memory snapshot, and a request trace is a table or JSON
//! Lines. All may be gzipped. Tables read the same however they were saved: any line ending, UTF-8 or
//! UTF-16, commas, semicolons or tabs, any letter case, blank rows and extra columns.
//!
//! ```
//! use cuda_test_utils::trace::Trace;
//!
//! let text = "action,id,bytes,stream\nalloc,0,4096,0\nalloc,1,512,0\nfree,0,4096,0\n";
//! let trace = Trace::from_reader(text.as_bytes())?;
//! assert_eq!((trace.ops().len(), trace.peak_live()), (3, 4608));
//! # Ok::<(), cuda_test_utils::trace::ReadError>(())
//! ```

mod allocations;
mod builder;
mod error;
mod failure;
mod logs;
mod number;
mod replay;
mod requests;
mod snapshot;
mod source;
mod table;
mod usage;

pub use allocations::{Op, OtherDevice, PrivatePool, Trace};
pub use error::{ReadError, ReadErrorKind};
pub use failure::{Failure, FailureCause};
pub use replay::Replay;
pub use requests::{Request, RequestTrace};
pub use source::Reader;
pub use usage::{Holder, Usage};

static_assertions::assert_impl_all!(Trace: Send, Sync);
static_assertions::assert_impl_all!(RequestTrace: Send, Sync);
static_assertions::assert_impl_all!(ReadError: Send, Sync);
