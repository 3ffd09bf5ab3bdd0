//! What stands behind buffers: addresses, mappings and pinned slabs, and moving their contents to
//! and from the host.

mod addresses;
mod copies;
mod frozen;
mod grant;
mod host_copy;
mod kept;
mod lease;
mod link;
#[cfg(target_os = "linux")]
mod pages;
mod pinned;
mod slab;
mod slab_books;
mod staging;
mod threads;

pub(crate) use addresses::{Addresses, Grant, MappedRun, ReplaceError, span_of};
pub(crate) use copies::{Download, Source, Target, Upload, Write};
pub(crate) use frozen::{FrozenRun, FrozenSpan};
pub(crate) use grant::grant;
pub(crate) use host_copy::with_room_for;
pub(crate) use kept::KeptBytes;
pub(crate) use lease::Lease;
pub(crate) use link::{LEAST_IN_TURNS, Turn, Turns};
pub(crate) use pinned::PinnedSlabs;
pub(crate) use slab_books::GRAIN;
pub(crate) use staging::{Lead, Staging};
pub(crate) use threads::{MOST_THREADS, Threads};
