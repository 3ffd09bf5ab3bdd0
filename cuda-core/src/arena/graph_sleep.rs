//! The heaps of graphs that have no pool sleep with their device's default arena.

use std::sync::{Arc, Weak};

use super::ArenaHandle;
use super::state::ArenaInner;
use crate::base::{ErrorKind, Mutex, Rank, Result};
use crate::context::push_weak;
use crate::runtime::Device;
use crate::sleep::Keep;

/// The heap that a device's next capture uses, unless it has a cap or a pool.
pub(crate) struct SharedGraphHeap(Mutex<Option<ArenaHandle>>);

impl Default for SharedGraphHeap {
    fn default() -> Self {
        Self(Mutex::new(Rank::Ledger, None))
    }
}

impl SharedGraphHeap {
    /// One that is asleep is left to the graphs that it has, so that captures work during a sleep.
    pub(crate) fn get(&self, device: &Device) -> Result<ArenaHandle> {
        let awake = |heap: &Option<ArenaHandle>| heap.clone().filter(|it| !it.sleep.is_asleep());
        if let Some(heap) = awake(&self.0.lock()) {
            return Ok(heap);
        }
        let new = ArenaHandle::for_graphs(device, None)?;
        let mut current = self.0.lock();
        let heap = awake(&current).unwrap_or_else(|| new.clone());
        let old = current.replace(heap.clone());
        drop((current, old));
        Ok(heap)
    }
}

/// Only a default arena has any. It calls these inside its own sleep or wake, so they take turns.
pub(super) struct GraphHeaps(Mutex<Vec<Weak<ArenaInner>>>);

impl Default for GraphHeaps {
    fn default() -> Self {
        Self(Mutex::new(Rank::Ledger, Vec::new()))
    }
}

impl GraphHeaps {
    pub(super) fn add(&self, heap: &Arc<ArenaInner>) {
        push_weak(&mut self.0.lock(), Arc::downgrade(heap));
    }

    fn all(&self) -> Vec<Arc<ArenaInner>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Graphs' outputs are always saved, and to no backup of the user's, whose cap need not allow for them.
    pub(super) fn sleep(&self) -> Result<()> {
        for heap in self.all() {
            match heap.sleep(Keep::Pageable) {
                // An open capture has temporaries there, and its thread need not stop for a sleep.
                Err(error) if error.kind() == ErrorKind::Capture => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    pub(super) fn asleep(&self) -> Vec<Arc<ArenaInner>> {
        let mut heaps = self.all();
        heaps.retain(|heap| heap.sleep.is_asleep());
        heaps
    }

    /// Wakes them and then the `rest`: all of that, or none. The caller explains a failure.
    pub(super) fn wake_with(&self, rest: impl FnOnce() -> Result<()>) -> Result<()> {
        let heaps = self.asleep();
        let outcome =
            heaps.iter().try_for_each(|heap| heap.sleep.wake(&**heap)).and_then(|()| rest());
        for heap in heaps.iter().filter(|_| outcome.is_err()) {
            // One that cannot sleep again only keeps its memory.
            _ = heap.sleep(Keep::Pageable);
        }
        outcome
    }
}
