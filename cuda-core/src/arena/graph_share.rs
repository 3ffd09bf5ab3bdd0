//! A graph's part of the arena that its temporaries come from.

use std::sync::Arc;

use super::state::Mode;
use super::{ArenaHandle, Region};
use crate::base::{MemoryHolder, Result};
use crate::context::{Cache, Entered, Guarded, Label, Teardown};
use crate::fit::{Span, length};
use crate::runtime::Stream;

/// Made before the capture, and dropped after the last replay has finished.
pub(crate) struct GraphShare {
    arena: ArenaHandle,
    /// What the temporaries that were dropped in the capture used. Each replay uses it again.
    kept: Vec<(Region, Span)>,
    label: Label,
    listed: Option<Arc<Listed>>,
}

/// The graph's line in the device's report.
struct Listed {
    arena: ArenaHandle,
    bytes: usize,
}

impl Cache for Listed {
    fn holding(&self, _: &Entered) -> MemoryHolder {
        let bytes = if self.arena.sleep.is_asleep() { 0 } else { self.bytes };
        MemoryHolder { is_nested: true, ..MemoryHolder::of_bytes("a graph", bytes) }
    }
}

impl Teardown for GraphShare {}

impl GraphShare {
    pub(crate) fn new(arena: &ArenaHandle, label: Label) -> Result<Guarded<Self>> {
        let gpu = &arena.gpu;
        arena.lock_unless_forked()?.graphs += 1;
        Ok(gpu.guard(Self { arena: arena.clone(), kept: Vec::new(), label, listed: None }))
    }

    /// Takes over from the heaps of a capture that has ended, so that its streams can go.
    pub(crate) fn take_over<'a>(&mut self, streams: impl IntoIterator<Item = &'a Stream>) {
        let core = &self.arena;
        let (mut state, mut bytes) = (core.lock(), 0);
        for heaps in streams.into_iter().map(Stream::heaps) {
            let borrowed = heaps.with(core.slot, |heap| Region::ALL.map(|it| heap.borrowed(it)));
            bytes += borrowed.into_iter().flatten().sum::<u64>();
            self.kept.extend(state.strip(core.slot, heaps));
        }
        if core.mode == Mode::GraphPool {
            self.kept.drain(..).for_each(|(region, span)| state.space(region).add_idle(span));
        }
        state.kept_by_graphs += self.kept_bytes();
        drop(state);
        let listed = Arc::new(Listed { arena: self.arena.clone(), bytes: bytes as usize });
        core.gpu.add_cache(self.listed.insert(listed), self.label.clone());
    }

    fn kept_bytes(&self) -> usize {
        self.kept.iter().map(|(_, span)| length(span) as usize).sum()
    }
}

impl Drop for GraphShare {
    fn drop(&mut self) {
        let core = &self.arena;
        let mut state = core.lock();
        state.graphs -= 1;
        state.kept_by_graphs -= self.kept_bytes();
        self.kept.drain(..).for_each(|(region, span)| state.space(region).add_idle(span));
        drop(state);
        if core.mode == Mode::Graphs {
            core.trim_in_drop();
        }
    }
}
