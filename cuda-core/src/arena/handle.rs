//! What keeps an arena open. Its memory lives on for as long as any heap does.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::state::{ArenaInner, ArenaState, Mode};
use super::{Heap, HeapSlot, StreamHeaps};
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

impl ArenaState {
    /// Returns the heap, if that was its last block and the arena is closed.
    pub(super) fn note_free(&mut self, slot: HeapSlot, heaps: &StreamHeaps) -> Option<Box<Heap>> {
        self.borrowers.note_use(heaps.timeline().id());
        if !self.is_closed {
            return None;
        }
        heaps.with(slot, |heap| heap.is_watched = true);
        self.end_heap(heaps)
    }
}

/// A heap calls these with no lock held.
impl ArenaInner {
    pub(crate) fn gate(&self) -> &Arc<Gate> {
        self.sleep.gate()
    }

    /// A block has been freed in a heap that was watched.
    pub(crate) fn note_free(self: Arc<Self>, heaps: &StreamHeaps) {
        let ended = self.lock().note_free(self.slot, heaps);
        self.shrink_after(ended);
    }

    pub(super) fn shrink_after(self: Arc<Self>, ended: Option<Box<Heap>>) {
        if ended.is_some() {
            drop(ended);
            self.gpu.clone().shared().tear_down(Shrink(self));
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
        // Whoever is looking for room under a pool's cap may keep the pool a little longer.
        if self.0.mode == Mode::GraphPool || self.0.lock().borrowers.iter().next().is_some() {
            self.0.trim_in_drop();
        }
    }
}
