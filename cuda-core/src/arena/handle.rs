//! What keeps an arena open. Its memory lives on for as long as any heap does.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::StreamHeaps;
use super::state::ArenaInner;
use crate::context::{Gate, Progress, Teardown};

#[derive(Clone)]
pub(crate) struct ArenaHandle(Arc<OpenArena>);

/// Taken by the drop.
struct OpenArena(Option<Arc<ArenaInner>>);

impl ArenaHandle {
    pub(super) fn new(arena: Arc<ArenaInner>) -> Self {
        Self(Arc::new(OpenArena(Some(arena))))
    }
}

impl Deref for ArenaHandle {
    type Target = Arc<ArenaInner>;

    #[inline]
    fn deref(&self) -> &Arc<ArenaInner> {
        self.0.0.as_ref().expect("only the drop takes the arena")
    }
}

impl Drop for OpenArena {
    fn drop(&mut self) {
        if let Some(arena) = self.0.take() {
            arena.close();
        }
    }
}

impl fmt::Debug for ArenaHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArenaHandle").finish_non_exhaustive()
    }
}

/// A heap calls these with no lock held.
impl ArenaInner {
    pub(crate) fn gate(&self) -> &Arc<Gate> {
        self.sleep.gate()
    }

    /// A block has been freed in a heap that was watched.
    pub(crate) fn note_free(self: Arc<Self>, heaps: &StreamHeaps) {
        let mut state = self.lock();
        state.borrowers.note_use(heaps.timeline().id());
        if state.is_closed {
            heaps.with(self.slot, |heap| heap.is_watched = true);
            let ended = state.end_heap(heaps);
            drop(state);
            if ended.is_some() {
                drop(ended);
                self.gpu.clone().shared().tear_down(Shrink(self));
            }
        }
    }

    /// The stream is being dropped, and so has no live blocks.
    pub(crate) fn vacate(self: Arc<Self>, heaps: &StreamHeaps) {
        let ended = self.lock().end_heap(heaps);
        drop(ended);
    }

    /// The arena's last handle is gone.
    fn close(self: Arc<Self>) {
        let Ok(mut state) = self.lock_unless_forked() else { return };
        state.is_closed = true;
        let borrowers = Vec::from_iter(state.borrowers.iter().cloned());
        for heaps in &borrowers {
            heaps.with(self.slot, |heap| heap.is_watched = true);
        }
        let ended = Vec::from_iter(borrowers.iter().filter_map(|heaps| state.end_heap(heaps)));
        drop((state, ended, borrowers));
        self.gpu.clone().shared().tear_down(Shrink(self));
    }
}

/// Gives back what a closed arena can spare, which is everything once its last heap has ended.
struct Shrink(Arc<ArenaInner>);

impl Teardown for Shrink {}

impl Drop for Shrink {
    fn drop(&mut self) {
        if self.0.lock().borrowers.iter().next().is_some() {
            self.0.trim_in_drop();
        }
    }
}
