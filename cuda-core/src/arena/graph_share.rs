//! A graph's part of the arena that its temporaries come from.

use std::sync::Arc;

use super::state::Mode;
use super::{ArenaHandle, CaptureHeap, Region};
use crate::base::{MemoryHolder, Result};
use crate::context::{Cache, DeferredDrop, Entered, Label, Teardown};
use crate::fit::{Span, length};
use crate::runtime::Stream;

/// Made before the capture, and dropped after the last replay has finished.
pub(crate) struct GraphShare {
    arena: ArenaHandle,
    /// What the temporaries that were dropped in the capture used. Each replay uses it again.
    kept: Vec<(Region, Span)>,
    label: Label,
    listed: Option<Arc<GraphReportLine>>,
}

/// The graph's line in the device's report.
struct GraphReportLine {
    arena: ArenaHandle,
    bytes: usize,
}

impl Cache for GraphReportLine {
    fn holding(&self, _: &Entered) -> MemoryHolder {
        let bytes = if self.arena.sleep.is_asleep() { 0 } else { self.bytes };
        MemoryHolder { is_nested: true, ..MemoryHolder::of_bytes("a graph", bytes) }
    }
}

impl Teardown for GraphShare {
    fn is_slow(&self) -> bool {
        false
    }
}

impl GraphShare {
    pub(crate) fn new(arena: &ArenaHandle, label: Label) -> Result<DeferredDrop<Self>> {
        let gpu = &arena.gpu;
        arena.lock_unless_forked()?.graphs += 1;
        Ok(gpu.deferred_drop(Self { arena: arena.clone(), kept: Vec::new(), label, listed: None }))
    }

    /// Takes over from the heaps of a capture that has ended, so that its streams can go.
    pub(crate) fn take_over(&mut self, streams: &[Stream], heap: &CaptureHeap) {
        self.kept = heap.finish();
        let arena = &self.arena;
        let mut state = arena.lock();
        let mut bytes = self.kept_bytes() as u64;
        for heaps in streams.iter().map(Stream::heaps) {
            let borrowed = heaps.with(arena.slot, |heap| Region::ALL.map(|it| heap.borrowed(it)));
            bytes += borrowed.into_iter().flatten().sum::<u64>();
            self.kept.extend(state.strip(arena.slot, heaps));
        }
        if arena.mode == Mode::GraphPool {
            for (region, span) in self.kept.drain(..) {
                state.space(region).add_idle(span);
            }
        }
        state.kept_by_graphs.extend(self.kept.iter().map(|(_, span)| span.clone()));
        drop(state);
        let listed = Arc::new(GraphReportLine { arena: self.arena.clone(), bytes: bytes as usize });
        arena.gpu.add_cache(self.listed.insert(listed), self.label.clone());
    }

    fn kept_bytes(&self) -> usize {
        self.kept.iter().map(|(_, span)| length(span) as usize).sum()
    }
}

impl Drop for GraphShare {
    fn drop(&mut self) {
        let arena = &self.arena;
        let mut state = arena.lock();
        state.graphs -= 1;
        for (region, span) in self.kept.drain(..) {
            state.kept_by_graphs.remove(span.clone());
            state.space(region).add_idle(span);
        }
        drop(state);
        if arena.mode == Mode::Graphs {
            arena.trim_in_drop();
        }
    }
}
