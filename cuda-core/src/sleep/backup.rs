//! Keeping the contents of mapped memory on the host while that sleeps.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Weak};

use cuda_driver::{Mapping, StreamPriority};

use super::BackupStore;
use super::saved::{self, Saved, Storage, WORTH_A_COPY, covered, extent, total};
use crate::backing::{FrozenRun, GRAIN, MappedRun, Staging, Threads, span_of, with_room_for};
use crate::base::{Error, MIB, Result};
use crate::context::{Entered, Queue};
use crate::fit::{Span, length};

/// What becomes of the data in memory that goes to sleep.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SleepContents {
    /// It is copied to the host, and comes back on waking.
    Save,
    /// It is lost. Reading an element then fails with
    /// [`ErrorKind::Discarded`](crate::ErrorKind::Discarded) until it has been written again, which
    /// for a frozen buffer is never. Only `safetensors::Weights` lose nothing, since they wake from files.
    Discard,
}

/// Where a sleep leaves the contents.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Keep<'a> {
    Nothing,
    Pageable,
    In(&'a BackupStore),
}

impl Keep<'_> {
    pub(crate) fn discards(self) -> bool {
        matches!(self, Self::Nothing)
    }
}

impl From<SleepContents> for Keep<'_> {
    fn from(contents: SleepContents) -> Self {
        match contents {
            SleepContents::Save => Self::Pageable,
            SleepContents::Discard => Self::Nothing,
        }
    }
}

/// The most that one host allocation holds, so that threads can share the work of freeing them.
pub(super) const PIECE: usize = 64 * MIB;
/// Each frozen run that a store holds costs every wake a copy. If more than this many are too short to
/// be worth one, they are saved with their neighbours each time.
const MOST_SHORT_RUNS: usize = 64;

/// What some addresses are to hold on waking.
#[derive(Default)]
pub(crate) struct Backup {
    saved: Vec<Arc<Saved>>,
    zeros: Vec<Span>,
}

/// Parts that are stored end to end, in address order.
struct Unsaved {
    parts: VecDeque<Span>,
    bytes: usize,
    /// The run that they are, if the store is to go on holding them.
    frozen: Option<Weak<FrozenRun>>,
}

impl Unsaved {
    fn new(parts: Vec<Span>, frozen: Option<Weak<FrozenRun>>) -> Self {
        Self { bytes: total(&parts), parts: parts.into(), frozen }
    }

    /// Takes up to `most` bytes off the front.
    fn take(&mut self, most: usize) -> Vec<Span> {
        let mut left = most.min(self.bytes) as u64;
        self.bytes -= left as usize;
        let mut taken = Vec::new();
        while left > 0
            && let Some(part) = self.parts.pop_front()
        {
            let end = part.end.min(part.start + left);
            if end < part.end {
                self.parts.push_front(end..part.end);
            }
            left -= end - part.start;
            taken.push(part.start..end);
        }
        taken
    }

    /// What it still needs of a store.
    fn pinned_bytes(&self) -> usize {
        self.bytes.next_multiple_of(GRAIN)
    }
}

/// The spans, which are in address order, joined where they touch.
fn joined(spans: impl IntoIterator<Item = Span>) -> Vec<Span> {
    let mut joined: Vec<Span> = Vec::new();
    for span in spans.into_iter().filter(|span| !span.is_empty()) {
        match joined.last_mut() {
            Some(last) if last.end == span.start => last.end = span.end,
            _ => joined.push(span),
        }
    }
    joined
}

/// Sorts `parts` into what `store` holds already, and what is to be copied.
fn sort_out(
    store: &BackupStore,
    staging: &Staging,
    parts: Vec<Span>,
) -> (Vec<Arc<Saved>>, Vec<Unsaved>) {
    let runs = Vec::from_iter(parts.iter().map(|part| staging.frozen().runs_within(part)));
    let is_short = |span: &Span| length(span) < WORTH_A_COPY;
    let keeps_short = runs.iter().flatten().filter(|it| is_short(&it.0)).count() <= MOST_SHORT_RUNS;
    let mut held = Vec::new();
    let mut unsaved = Vec::new();
    let mut changing = Vec::new();
    for (mut rest, runs) in parts.into_iter().zip(runs) {
        for (span, run) in runs {
            match store.copies_of(&run) {
                Some(copies) => held.extend(copies),
                None if is_short(&span) && !keeps_short => continue,
                None => unsaved.push(Unsaved::new(vec![span.clone()], Some(run))),
            }
            changing.push(rest.start..span.start);
            rest.start = span.end;
        }
        changing.push(rest);
    }
    unsaved.push(Unsaved::new(joined(changing), None));
    unsaved.retain(|it| it.bytes > 0);
    (held, unsaved)
}

/// Runs `copies` on a stream of their own, so that they wait for nobody's later work, and then waits
/// for them. The outer error says that they may still be running.
pub(super) fn on_own_stream<R>(
    entered: &Entered,
    staging: &Staging,
    copies: impl FnOnce(&Queue) -> Result<R>,
) -> Result<Result<R>> {
    let queue = match Queue::create(staging.gpu(), StreamPriority::DEFAULT) {
        Ok(queue) => queue,
        Err(error) => return Ok(Err(error)),
    };
    let outcome = copies(&queue);
    match queue.synchronize(entered) {
        Ok(()) => Ok(outcome),
        Err(error) => queue.synchronize(entered).map(|()| Err(error)),
    }
}

impl Backup {
    /// Keeps the parts of `spans` that `mappings` cover, as `keep` says, or else zeros for them. Both
    /// are in address order. It may call the user's hook.
    pub(crate) fn save<'a>(
        entered: &Entered,
        staging: &Staging,
        keep: Keep<'_>,
        spans: &[Span],
        mappings: impl IntoIterator<Item = &'a Mapping>,
    ) -> Result<Self> {
        let mapped = joined(mappings.into_iter().map(span_of));
        let parts = joined(spans.iter().flat_map(|span| covered(span, &mapped)));
        // SAFETY: the mappings are borrowed.
        let saved = unsafe {
            match keep {
                _ if parts.is_empty() => Vec::new(),
                Keep::Nothing => return Ok(Self { saved: Vec::new(), zeros: parts }),
                Keep::Pageable => Self::save_pageable(entered, staging, parts, &mapped)?,
                Keep::In(store) => Self::save_in(entered, staging, store, parts, &mapped)?,
            }
        };
        Ok(Self { saved, zeros: Vec::new() })
    }

    /// # Safety
    /// `mapped` covers the parts, and stays mapped during the call.
    unsafe fn save_pageable(
        entered: &Entered,
        staging: &Staging,
        parts: Vec<Span>,
        mapped: &[Span],
    ) -> Result<Vec<Arc<Saved>>> {
        let mut unsaved = Unsaved::new(parts, None);
        let _claim =
            staging.gpu().claim_host_memory_for(entered, "a sleep's backup", unsaved.bytes)?;
        let mut all = Vec::new();
        while unsaved.bytes > 0 {
            let storage = Storage::Pageable(with_room_for(unsaved.bytes.min(PIECE))?);
            all.push(Arc::new(Saved::new(unsaved.take(PIECE), mapped, storage)));
        }
        // SAFETY: the caller vouches for the sources, and the storage is new.
        on_own_stream(entered, staging, |queue| unsafe {
            saved::download_staged(entered, staging, queue, &all)
        })??;
        Ok(all)
    }

    /// # Safety
    /// As [`Backup::save_pageable`].
    unsafe fn save_in(
        entered: &Entered,
        staging: &Staging,
        store: &BackupStore,
        parts: Vec<Span>,
        mapped: &[Span],
    ) -> Result<Vec<Arc<Saved>>> {
        if store.gpu().driver() != staging.gpu().driver() {
            return Err(Error::invalid("the backup and the memory belong to different drivers"));
        }
        let (mut held, unsaved) = sort_out(store, staging, parts);
        let slabs = store.slabs()?;
        let mut to_come = unsaved.iter().map(Unsaved::pinned_bytes).sum();
        if to_come == 0 {
            return Ok(held);
        }
        let (copied, newly_frozen) = store.with_room_for(entered, to_come, || {
            let mut copied = Vec::new();
            let mut newly_frozen = Vec::new();
            // The device fills each slab while the next is being pinned.
            let copies = |queue: &Queue| {
                for mut unsaved in unsaved {
                    let first = copied.len();
                    while unsaved.bytes > 0 {
                        let lease =
                            slabs.obtain_part(entered, unsaved.bytes.min(PIECE), to_come)?;
                        to_come -= lease.bytes();
                        let parts = unsaved.take(lease.bytes());
                        let saved = Arc::new(Saved::new(parts, mapped, Storage::Pinned(lease)));
                        copied.push(saved.clone());
                        // SAFETY: the caller vouches for the sources. The new storage is kept until
                        // the stream has finished.
                        unsafe { saved.download_direct(queue)? };
                    }
                    newly_frozen.extend(unsaved.frozen.map(|run| (run, copied[first..].to_vec())));
                }
                // SAFETY: as above.
                unsafe { saved::download_staged(entered, staging, queue, &copied) }
            };
            on_own_stream(entered, staging, copies)
                .inspect_err(|_| std::mem::forget(copied.clone()))??;
            Ok((copied, newly_frozen))
        })?;
        for (run, copies) in newly_frozen {
            store.remember(run, copies);
        }
        held.extend(copied);
        Ok(held)
    }

    /// Writes the contents to as much of their addresses as `runs` cover, which are in address order
    /// and which nothing else uses yet. If a copy may still be running, the runs are leaked.
    pub(crate) fn restore<K>(
        &self,
        entered: &Entered,
        staging: &Staging,
        runs: Vec<MappedRun>,
        also_kept: K,
    ) -> Result<(Vec<MappedRun>, K)> {
        let mapped = Vec::from_iter(runs.iter().map(MappedRun::span).filter(|it| !it.is_empty()));
        let kept = (runs, also_kept);
        if mapped.is_empty() || (self.saved.is_empty() && self.zeros.is_empty()) {
            return Ok(kept);
        }
        // SAFETY: the runs and the backup are kept until the stream has finished.
        let copies = |queue: &Queue| unsafe {
            for part in self.zeros.iter().flat_map(|span| covered(span, &mapped)) {
                let (to, bytes) = extent(&part);
                queue.raw().fill_u8(to, 0, bytes)?;
            }
            saved::upload(entered, staging, queue, &self.saved, &mapped)
        };
        match on_own_stream(entered, staging, copies) {
            Ok(outcome) => outcome.map(|()| kept),
            Err(error) => {
                let pinned = self.saved.iter().filter(|saved| saved.pageable_bytes() == 0);
                std::mem::forget((kept, Vec::from_iter(pinned.cloned())));
                Err(error)
            }
        }
    }

    /// Drops it on several threads. Giving pages back takes one about as long as the wake did.
    pub(crate) fn release(self) {
        let bytes: usize = self.saved.iter().map(|saved| saved.pageable_bytes()).sum();
        let pace = Threads::Scoped.pace(bytes / PIECE * MIB);
        _ = pace.share_out(self.saved.into_iter(), |pieces| {
            pieces.for_each(drop);
            Ok(())
        });
    }
}

impl fmt::Debug for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backup").finish_non_exhaustive()
    }
}
