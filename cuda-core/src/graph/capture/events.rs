//! The user's events that a capture has recorded.
//!
//! The driver links each to its capture, and unlinks them without a lock as that ends or is ruined. It
//! crashes if another thread records or destroys one meanwhile. Any library's wait for the device
//! ruins a capture, so a lock of ours is only the last resort.

use std::sync::Arc;

use cuda_driver::{Event, Graph, Stream};
use rustc_hash::FxHashMap;

use crate::base::{Mutex, Rank, Result};
use crate::context::DeferredDrop;

pub(crate) type SharedEvent = Arc<DeferredDrop<Event>>;

/// By address. It is locked while the driver ends the capture.
pub(crate) struct CapturedEvents(Mutex<FxHashMap<usize, SharedEvent>>);

impl Default for CapturedEvents {
    fn default() -> Self {
        Self(Mutex::new(Rank::Capture, FxHashMap::default()))
    }
}

impl CapturedEvents {
    /// Call before recording `event` in the capture, which then keeps it until it has ended.
    pub(crate) fn add(&self, event: &SharedEvent) {
        self.0.lock().insert(Arc::as_ptr(event).addr(), event.clone());
    }

    /// False once the driver's capture has ended, as a body's does at each conditional node in it.
    pub(crate) fn has(&self, event: &SharedEvent) -> bool {
        self.0.lock().contains_key(&Arc::as_ptr(event).addr())
    }

    /// Runs a call that records one of them again, wholly before or after the end.
    pub(crate) fn apart_from_end<R>(&self, call: impl FnOnce() -> R) -> R {
        let _events = self.0.lock();
        call()
    }

    /// Ends the driver's capture, whose first stream is `root`.
    pub(crate) fn end_capture(&self, root: &Stream) -> Result<Graph> {
        let mut events = self.0.lock();
        // A stream that is left capturing would block every later wait on the device.
        let graph = root.end_capture().inspect_err(|_| _ = root.end_capture());
        let unlinked = std::mem::take(&mut *events);
        drop((events, unlinked));
        Ok(graph?)
    }
}
