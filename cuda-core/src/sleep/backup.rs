//! Keeping the contents of mapped memory on the host while that sleeps.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use cuda_driver::{DevicePtr, Mapping, StreamPriority};

use super::BackupStore;
use super::backup_store::Copies;
use crate::backing::{
    Download, Lease, MappedRun, Source, Staging, Threads, Upload, span_of, with_room_for,
};
use crate::base::{Error, MIB, Result};
use crate::context::{Entered, Queue};
use crate::fit::{Span, length, overlap};

/// What becomes of the data in memory that goes to sleep.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SleepContents {
    /// It is copied to the host, and comes back on waking.
    Save,
    /// It is lost. Reading an element then fails with
    /// [`ErrorKind::Discarded`](crate::ErrorKind::Discarded) until it has been written again, which
    /// for a frozen buffer is never.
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

/// The most that one host allocation holds, so that threads can share the work of freeing them, and
/// a store's slabs fit other contents later.
const PIECE: u64 = 64 * MIB as u64;

/// What some addresses are to hold on waking, in address order.
#[derive(Default)]
pub(crate) struct Backup(Vec<(Span, SavedContents)>);

enum SavedContents {
    Pageable(Vec<u8>),
    Pinned(Arc<Lease>),
    Zeros,
}

/// The parts of `spans` that `mappings` cover, joined where they touch. Both are in address order.
fn mapped_parts<'a>(spans: &[Span], mappings: impl IntoIterator<Item = &'a Mapping>) -> Vec<Span> {
    let mut parts: Vec<Span> = Vec::new();
    for mapped in mappings.into_iter().map(span_of) {
        let touching = &spans[spans.partition_point(|span| span.end <= mapped.start)..];
        for part in touching.iter().map(|it| overlap(it, &mapped)).take_while(|it| !it.is_empty()) {
            match parts.last_mut() {
                Some(last) if last.end == part.start => last.end = part.end,
                _ => parts.push(part),
            }
        }
    }
    parts
}

/// Runs `copies` on a stream of their own, so that they wait for nobody's later work, and then waits
/// for them. The outer error says that they may still be running.
fn on_own_stream<R>(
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

fn pieces(span: Span) -> impl Iterator<Item = Span> {
    span.clone().step_by(PIECE as usize).map(move |start| start..span.end.min(start + PIECE))
}

fn total<'a>(spans: impl IntoIterator<Item = &'a Span>) -> usize {
    spans.into_iter().map(length).sum::<u64>() as usize
}

fn extent(span: &Span) -> (DevicePtr, usize) {
    (DevicePtr::from_raw(span.start), length(span) as usize)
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
        let parts = mapped_parts(spans, mappings);
        // SAFETY: the borrowed mappings cover the parts.
        unsafe {
            match keep {
                Keep::Pageable if !parts.is_empty() => Self::save_pageable(entered, staging, parts),
                Keep::In(store) if !parts.is_empty() => {
                    let bytes = total(&parts).saturating_sub(Self::kept_in(store, staging, &parts));
                    store.with_room_for(entered, bytes, || {
                        Self::save_in(entered, staging, store, parts)
                    })
                }
                _ => Ok(Self(parts.into_iter().map(|part| (part, SavedContents::Zeros)).collect())),
            }
        }
    }

    /// # Safety
    /// The parts stay mapped during the call.
    unsafe fn save_pageable(
        entered: &Entered,
        staging: &Staging,
        parts: Vec<Span>,
    ) -> Result<Self> {
        let _claim =
            staging.gpu().claim_host_memory_for(entered, "a sleep's backup", total(&parts))?;
        let room = |span: Span| Ok((with_room_for(extent(&span).1)?, span));
        let mut saved: Vec<(Vec<u8>, Span)> =
            parts.into_iter().flat_map(pieces).map(room).collect::<Result<_>>()?;
        let mut downloads = Vec::from_iter(saved.iter_mut().map(|(room, span)| {
            let (from, bytes) = extent(span);
            Download { from, target: &mut room.spare_capacity_mut()[..bytes] }
        }));
        // SAFETY: the caller vouches for the sources.
        on_own_stream(entered, staging, |queue| unsafe {
            staging.download(entered, queue, &mut downloads, Threads::Scoped, ())
        })??;
        let filled = |(mut room, span): (Vec<u8>, Span)| {
            // SAFETY: the download has written every byte.
            unsafe { room.set_len(extent(&span).1) };
            (span, SavedContents::Pageable(room))
        };
        Ok(Self(saved.into_iter().map(filled).collect()))
    }

    /// The bytes of `parts` that `store` holds already.
    fn kept_in(store: &BackupStore, staging: &Staging, parts: &[Span]) -> usize {
        let frozen = parts.iter().flat_map(|part| staging.frozen().within(part));
        let kept = frozen.filter(|(_, frozen)| store.copies_of(frozen).is_some());
        kept.map(|(span, _)| length(&span) as usize).sum()
    }

    /// # Safety
    /// The parts stay mapped during the call.
    unsafe fn save_in(
        entered: &Entered,
        staging: &Staging,
        store: &BackupStore,
        parts: Vec<Span>,
    ) -> Result<Self> {
        if store.gpu().driver() != staging.gpu().driver() {
            return Err(Error::invalid("the backup and the memory belong to different drivers"));
        }
        let slabs = store.slabs()?;
        let lease = |span: Span| Ok((span.clone(), Arc::new(slabs.obtain(extent(&span).1)?)));
        let room_for = |span: Span| pieces(span).map(lease).collect::<Result<Copies>>();
        let mut to_copy = Copies::new();
        let mut held = Copies::new();
        let mut newly_frozen = Vec::new();
        for mut rest in parts {
            for (span, frozen) in staging.frozen().within(&rest) {
                // Another name for the same memory may have been frozen too.
                if span.start < rest.start {
                    continue;
                }
                to_copy.extend(room_for(rest.start..span.start)?);
                rest.start = span.end;
                if let Some(copies) = store.copies_of(&frozen) {
                    held.extend(copies);
                } else {
                    let copies = room_for(span)?;
                    to_copy.extend(copies.iter().cloned());
                    newly_frozen.push((frozen, copies));
                }
            }
            to_copy.extend(room_for(rest)?);
        }
        let copy = |queue: &Queue, (span, lease): &(Span, Arc<Lease>)| {
            let (from, bytes) = extent(span);
            // SAFETY: the caller vouches for the source. The lease is idle, ours, long enough, and
            // kept until the stream has finished.
            Ok(unsafe { queue.raw().copy(from, lease.address(), bytes) }?)
        };
        if !to_copy.is_empty() {
            on_own_stream(entered, staging, |queue| {
                to_copy.iter().try_for_each(|it| copy(queue, it))
            })
            .inspect_err(|_| std::mem::forget(to_copy.clone()))??;
        }
        for (frozen, copies) in newly_frozen {
            store.remember(frozen, copies);
        }
        held.extend(to_copy);
        held.sort_unstable_by_key(|(span, _)| span.start);
        Ok(Self(
            held.into_iter().map(|(span, lease)| (span, SavedContents::Pinned(lease))).collect(),
        ))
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
        let covered = Vec::from_iter(runs.iter().map(MappedRun::span));
        let parts = self.0.iter().flat_map(|(whole, contents)| {
            let touching = &covered[covered.partition_point(|run| run.end <= whole.start)..];
            let parts = touching.iter().map(|run| overlap(run, whole));
            let with_offset = move |part: Span| (extent(&part), part.start - whole.start, contents);
            parts.take_while(|part| !part.is_empty()).map(with_offset)
        });
        let parts = Vec::from_iter(parts);
        let copies = |queue: &Queue| {
            let mut uploads = Vec::new();
            // SAFETY: the runs cover the parts, and are kept until the stream has finished. So is a
            // lease, which holds its whole span.
            unsafe {
                for &((to, bytes), offset, contents) in &parts {
                    match contents {
                        SavedContents::Zeros => queue.raw().fill_u8(to, 0, bytes)?,
                        SavedContents::Pinned(lease) => queue.raw().copy(
                            lease.address().byte_add(offset as usize),
                            to,
                            bytes,
                        )?,
                        SavedContents::Pageable(saved) => {
                            let source = Source::Slice(&saved[offset as usize..][..bytes]);
                            uploads.push(Upload { source, to });
                        }
                    }
                }
                staging.upload(entered, queue, &uploads, Default::default())
            }
        };
        let kept = (runs, also_kept);
        match if parts.is_empty() { Ok(Ok(())) } else { on_own_stream(entered, staging, copies) } {
            Ok(outcome) => outcome.map(|()| kept),
            Err(error) => {
                let leases = self.0.iter().filter_map(|(_, contents)| match contents {
                    SavedContents::Pinned(lease) => Some(lease.clone()),
                    _ => None,
                });
                std::mem::forget((kept, Vec::from_iter(leases)));
                Err(error)
            }
        }
    }

    /// Drops it on several threads. Giving pages back takes one about as long as the wake did.
    pub(crate) fn release(self) {
        let is_pageable = |(_, contents): &&(_, _)| matches!(contents, SavedContents::Pageable(_));
        let bytes: u64 = self.0.iter().filter(is_pageable).map(|(span, _)| length(span)).sum();
        let pace = Threads::Scoped.pace((bytes / PIECE) as usize * MIB);
        _ = pace.share_out(self.0.into_iter(), |pieces| {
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
