//! The memory and addresses behind one heap. Only a miss comes here, under the arena's lock.

use std::sync::Arc;

use cuda_driver::{Event, Mapping};

use super::addresses::Addresses;
use super::heap::{ArenaId, Heap, Heaps};
use super::layout::{Chunks, Fit, Gap, SizeClass, Span, length};
use super::sleep::Saved;
use super::tenant::{Progress, Tenant};
use crate::Result;
use crate::sort::sorted_by;

#[derive(Debug)]
pub(super) enum Chunk {
    Mapped {
        mapping: Mapping,
        /// Set while the chunk is idle and out of a hit's reach. Once this has finished, nothing
        /// uses the chunk any more.
        retired_at: Option<Arc<Event>>,
    },
    Asleep(Option<Saved>),
}

impl Chunk {
    pub(super) fn new(mapping: Mapping) -> Self {
        Self::Mapped { mapping, retired_at: None }
    }

    pub(super) fn mapping(&self) -> Option<&Mapping> {
        match self {
            Self::Mapped { mapping, .. } => Some(mapping),
            Self::Asleep(_) => None,
        }
    }

    pub(super) fn retired_at(&self) -> Option<&Arc<Event>> {
        match self {
            Self::Mapped { retired_at, .. } => retired_at.as_ref(),
            Self::Asleep(_) => None,
        }
    }

    pub(super) fn set_retired(&mut self, event: Option<Arc<Event>>) {
        if let Self::Mapped { retired_at, .. } = self {
            *retired_at = event;
        }
    }
}

/// One size class of a heap.
#[derive(Debug, Default)]
pub(super) struct Region {
    pub(super) chunks: Chunks<Chunk>,
    pub(super) addresses: Addresses,
    /// The most that has been mapped here since the last trim.
    pub(super) most_mapped: u64,
}

impl Region {
    /// How much of the front of `span` a hit may hand out.
    pub(super) fn backed(&self, span: &Span) -> u64 {
        self.chunks.prefix(span, |chunk| chunk.retired_at().is_none())
    }

    pub(super) fn refresh(&self, fit: &mut Fit, gap: &Gap) {
        fit.set_backed(gap, self.backed(&gap.span));
    }

    /// Unmaps and releases a chunk that nothing uses. If that fails, the chunk stays.
    pub(super) fn unmap(&mut self, span: &Span) -> Result<()> {
        let Some(Chunk::Mapped { mapping, .. }) = self.chunks.remove(span.start) else {
            return Ok(());
        };
        mapping.unmap().map_err(|rejected| {
            self.chunks.insert(span.clone(), Chunk::new(rejected.value));
            rejected.error.into()
        })
    }
}

#[derive(Debug)]
pub(super) struct Store {
    arena: ArenaId,
    granularity: u64,
    pub(super) heaps: Arc<Heaps>,
    pub(super) tenant: Tenant,
    pub(super) regions: [Region; 2],
}

impl Store {
    pub(super) fn new(arena: ArenaId, granularity: u64, heaps: Arc<Heaps>, tenant: Tenant) -> Self {
        Self { arena, granularity, heaps, tenant, regions: Default::default() }
    }

    /// Runs `work` under the stream's spin lock. The heap exists for as long as its store does.
    pub(super) fn with_heap<R: Default>(&self, work: impl FnOnce(&mut Heap) -> R) -> R {
        self.heaps.with(self.arena, work).unwrap_or_default()
    }

    pub(super) fn region(&self, class: SizeClass) -> &Region {
        &self.regions[class as usize]
    }

    pub(super) fn region_mut(&mut self, class: SizeClass) -> &mut Region {
        &mut self.regions[class as usize]
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = (Span, &Chunk)> {
        self.regions.iter().flat_map(|region| region.chunks.iter())
    }

    pub(super) fn chunk_bytes(&self) -> u64 {
        self.regions.iter().map(|region| region.chunks.bytes()).sum()
    }

    pub(super) fn retiring_bytes(&self) -> u64 {
        let retiring = self.chunks().filter(|(_, chunk)| chunk.retired_at().is_some());
        retiring.map(|(span, _)| length(&span)).sum()
    }

    /// The bytes in chunks that no live block touches.
    pub(super) fn idle_bytes(&self) -> u64 {
        self.with_heap(|heap| {
            let mut idle = 0;
            for class in SizeClass::ALL {
                for gap in heap.fit(class).gaps(self.granularity) {
                    let chunks = self.region(class).chunks.inside(gap.span);
                    idle += chunks.map(|(span, _)| length(&span)).sum::<u64>();
                }
            }
            idle
        })
    }

    /// Puts about `wanted` bytes of idle chunks out of a hit's reach, those last in line for reuse
    /// first. They stay mapped, and a miss may take them back.
    pub(super) fn withdraw(&self, wanted: u64) -> Vec<(SizeClass, Span)> {
        self.with_heap(|heap| {
            let (mut withdrawn, mut bytes) = (Vec::new(), 0);
            for class in SizeClass::ALL {
                let (fit, region) = (heap.fit(class), self.region(class));
                for gap in fit.gaps(self.granularity).collect::<Vec<_>>().iter().rev() {
                    for (span, chunk) in region.chunks.inside(gap.span.clone()) {
                        if bytes >= wanted {
                            return withdrawn;
                        }
                        if chunk.retired_at().is_none() {
                            fit.limit_backed(gap, span.start - gap.span.start);
                            bytes += length(&span);
                            withdrawn.push((class, span));
                        }
                    }
                }
            }
            withdrawn
        })
    }

    /// Releases about `wanted` bytes of idle chunks if the stream has finished with them, and
    /// otherwise retires them for a later call. Never waits. Returns the bytes released.
    pub(super) fn release_idle(&mut self, wanted: u64) -> Result<u64> {
        let before = self.chunk_bytes();
        self.release_retired(wanted)?;
        let covered = before - self.chunk_bytes() + self.retiring_bytes();
        let withdrawn = self.withdraw(wanted.saturating_sub(covered));
        if !withdrawn.is_empty() {
            // Asked after withdrawing, so that the answer covers every use of these chunks.
            let progress = self.tenant.progress()?;
            for (class, span) in withdrawn {
                let region = self.region_mut(class);
                match &progress {
                    Progress::Finished => region.unmap(&span)?,
                    Progress::At(event) => (region.chunks.touching_mut(&span))
                        .for_each(|chunk| chunk.set_retired(Some(event.clone()))),
                    Progress::Unknown => {}
                }
            }
        }
        Ok(before - self.chunk_bytes())
    }

    fn release_retired(&mut self, wanted: u64) -> Result<()> {
        let mut released = 0;
        for event in self.pending_events() {
            if released >= wanted || !event.query()? {
                continue;
            }
            for region in &mut self.regions {
                let is_due =
                    |chunk: &Chunk| chunk.retired_at().is_some_and(|at| Arc::ptr_eq(at, &event));
                let due = region.chunks.iter().rev().filter(|(_, chunk)| is_due(chunk));
                for span in due.map(|(span, _)| span).collect::<Vec<_>>() {
                    if released < wanted {
                        region.unmap(&span)?;
                        released += length(&span);
                    }
                }
            }
        }
        Ok(())
    }

    /// Releases the idle chunks that the stream has finished with, then the addresses to spare.
    pub(super) fn trim(&mut self) -> Result<u64> {
        let released = self.release_idle(u64::MAX)?;
        for class in SizeClass::ALL {
            self.release_addresses(class, 0);
            let region = self.region_mut(class);
            region.most_mapped = region.chunks.bytes();
        }
        Ok(released)
    }

    /// The events that retired chunks wait for, each once.
    pub(super) fn pending_events(&self) -> Vec<Arc<Event>> {
        let events = self.chunks().filter_map(|(_, chunk)| chunk.retired_at()).collect();
        let mut events = sorted_by(events, |event: &&Arc<Event>| Arc::as_ptr(event).addr() as u64);
        events.dedup_by_key(|event| Arc::as_ptr(event));
        events.into_iter().cloned().collect()
    }

    /// Frees the empty reservations at the ends of ranges, other than the first `kept`.
    pub(super) fn release_addresses(&mut self, class: SizeClass, kept: usize) {
        let Region { chunks, addresses, .. } = &mut self.regions[class as usize];
        addresses.release(kept, |span| {
            let give_up = |heap: &mut Heap| heap.fit(class).remove_addresses(span);
            chunks.touching(span).next().is_none()
                && self.heaps.with(self.arena, give_up) == Some(true)
        });
    }
}
