//! Seeing where memory went.
//!
//! A [`Recorder`] notes each buffer's size, the line that allocated it and an optional
//! [tag](with_tag). Its [`History`] lists the largest holders, and can be written as a trace to
//! replay or as a snapshot for PyTorch's memory viewer.
//!
//! ```
//! use cuda_core::record::{Recorder, with_tag};
//!
//! # let device = cuda_test_utils::device();
//! # let stream = device.new_stream()?;
//! let recorder = Recorder::builder(&device).start()?;
//! let weights = with_tag("weights", || stream.alloc::<f32>(1024))?;
//!
//! let history = recorder.history()?;
//! let largest = &history.holders()[0];
//! assert_eq!((largest.bytes, largest.site.tag.as_deref()), (4096, Some("weights")));
//! let mut file = Vec::new();
//! history.write_pytorch_snapshot(&mut file)?;
//! # Ok::<(), cuda_core::Error>(())
//! ```

mod csv;
mod entry;
mod history;
mod hook;
mod log;
mod pickle;
mod recorder;
mod snapshot;
mod tag;

pub use entry::{Action, Entry, Record};
pub use history::History;
pub(crate) use hook::{Request, SharedLog, observe};
pub use recorder::{Recorder, RecorderBuilder};
pub use tag::with_tag;

pub use crate::base::{Holder, Site};
