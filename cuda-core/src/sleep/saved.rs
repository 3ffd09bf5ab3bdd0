//! Device memory's live parts, packed end to end in host memory, and the copies each way.
//!
//! A copy costs as much as some 100 KiB of PCIe's time. So small parts that lie close together cross it
//! as one cluster, holes included, through the staging chunks, and the host packs and unpacks them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use cuda_driver::DevicePtr;

use crate::backing::{Download, Lease, Source, Staging, Target, Threads, Turn, Upload};
use crate::base::{KIB, MIB, Result};
use crate::context::{Entered, Queue};
use crate::fit::{Span, length, overlap};

/// A part joins a cluster if it is shorter than this, together with the hole before it.
pub(super) const WORTH_A_COPY: u64 = 128 * KIB as u64;
/// One staging chunk.
const LONGEST_CLUSTER: u64 = 2 * MIB as u64;

pub(super) struct Saved {
    /// In address order.
    parts: Vec<Span>,
    clusters: Vec<Cluster>,
    /// The start of the storage.
    host: DevicePtr,
    storage: Storage,
}

pub(super) enum Storage {
    /// Only its capacity is used.
    Pageable(Vec<u8>),
    Pinned(Lease),
}

/// What one copy carries. Most have a single part.
struct Cluster {
    parts: Range<usize>,
    /// With the holes.
    span: Span,
    /// Of its first part, in the storage.
    offset: usize,
}

pub(super) fn total<'a>(spans: impl IntoIterator<Item = &'a Span>) -> usize {
    spans.into_iter().map(length).sum::<u64>() as usize
}

pub(super) fn extent(span: &Span) -> (DevicePtr, usize) {
    (DevicePtr::from_raw(span.start), length(span) as usize)
}

/// The parts of `span` that `spans` cover, which are in address order.
pub(super) fn covered<'a>(span: &'a Span, spans: &'a [Span]) -> impl Iterator<Item = Span> + 'a {
    let touching = &spans[spans.partition_point(|it| it.end <= span.start)..];
    touching.iter().take_while(|it| it.start < span.end).map(|it| overlap(it, span))
}

impl Saved {
    /// Room for `parts`, with no contents yet. `mapped` has the runs of addresses that may be read.
    pub(super) fn new(parts: Vec<Span>, mapped: &[Span], mut storage: Storage) -> Self {
        let mut clusters: Vec<Cluster> = Vec::new();
        let mut offset = 0;
        for (index, part) in parts.iter().enumerate() {
            let is_close = |last: &&mut Cluster| {
                let hole = last.span.end..part.start;
                part.end - hole.start < WORTH_A_COPY
                    && length(&parts[index - 1]) < WORTH_A_COPY
                    && part.end - last.span.start <= LONGEST_CLUSTER
                    && covered(&hole, mapped).next().as_ref() == Some(&hole)
            };
            if let Some(last) = clusters.last_mut().filter(is_close) {
                last.parts.end += 1;
                last.span.end = part.end;
            } else {
                clusters.push(Cluster { parts: index..index + 1, span: part.clone(), offset });
            }
            offset += length(part) as usize;
        }
        let (host, room) = match &mut storage {
            Storage::Pageable(vector) => {
                (DevicePtr::from_host(vector.as_mut_ptr()), vector.capacity())
            }
            Storage::Pinned(lease) => (lease.address(), lease.bytes()),
        };
        assert!(offset <= room, "the storage holds the parts");
        Self { parts, clusters, host, storage }
    }

    pub(super) fn pageable_bytes(&self) -> usize {
        match &self.storage {
            Storage::Pageable(vector) => vector.capacity(),
            Storage::Pinned(_) => 0,
        }
    }

    /// Whether the device copies it straight to and from the storage.
    fn is_direct(&self, cluster: &Cluster) -> bool {
        cluster.parts.len() == 1 && matches!(self.storage, Storage::Pinned(_))
    }

    /// Where the storage has `address`, which is in the cluster's first part.
    fn host_address(&self, cluster: &Cluster, address: u64) -> DevicePtr {
        self.host.byte_add(cluster.offset + (address - cluster.span.start) as usize)
    }

    /// What the cluster's parts have of `bytes` at `start`: each range of those bytes, and its place in
    /// the storage.
    fn pieces(
        &self,
        cluster: &Cluster,
        start: u64,
        bytes: usize,
    ) -> impl Iterator<Item = (Range<usize>, *mut u8)> {
        let window = start..start + bytes as u64;
        let mut next = self.host.byte_add(cluster.offset);
        self.parts[cluster.parts.clone()].iter().filter_map(move |part| {
            let stored = next;
            next = next.byte_add(length(part) as usize);
            let piece = Some(overlap(part, &window)).filter(|it| !it.is_empty())?;
            let range = (piece.start - start) as usize..(piece.end - start) as usize;
            Some((range, stored.byte_add((piece.start - part.start) as usize).as_host()))
        })
    }

    /// Queues the downloads that need no staging.
    ///
    /// # Safety
    /// The parts stay mapped and `self` is kept until `queue` has finished. Nothing else uses `self`.
    pub(super) unsafe fn download_direct(&self, queue: &Queue) -> Result<()> {
        for cluster in self.clusters.iter().filter(|it| self.is_direct(it)) {
            let (from, bytes) = extent(&cluster.span);
            // SAFETY: the lease is idle and holds the part. The caller vouches for the rest.
            unsafe {
                queue.copy_in_turns(
                    from,
                    self.host.byte_add(cluster.offset),
                    bytes,
                    Turn::SHORTEST,
                )?
            };
        }
        Ok(())
    }
}

fn clusters_of(all: &[Arc<Saved>]) -> impl Iterator<Item = (&Saved, &Cluster)> {
    all.iter().flat_map(|saved| saved.clusters.iter().map(move |cluster| (&**saved, cluster)))
}

/// Downloads what [`Saved::download_direct`] leaves.
///
/// # Safety
/// As that.
pub(super) unsafe fn download_staged(
    entered: &Entered,
    staging: &Staging,
    queue: &Queue,
    all: &[Arc<Saved>],
) -> Result<()> {
    let staged = Vec::from_iter(clusters_of(all).filter(|(saved, it)| !saved.is_direct(it)));
    let packers = Vec::from_iter(staged.iter().map(|&(saved, cluster)| {
        move |offset: usize, chunk: &[u8]| {
            let start = cluster.span.start + offset as u64;
            for (range, stored) in saved.pieces(cluster, start, chunk.len()) {
                // SAFETY: the storage holds the piece, which no other chunk has.
                unsafe {
                    chunk[range.clone()].as_ptr().copy_to_nonoverlapping(stored, range.len())
                };
            }
            Ok(())
        }
    }));
    let downloads = staged.iter().zip(&packers).map(|(&(saved, cluster), write)| {
        let (from, bytes) = extent(&cluster.span);
        let target = if cluster.parts.len() == 1 {
            let stored = saved.host.byte_add(cluster.offset).as_host();
            // SAFETY: the storage holds the part, and only this download uses that much of it.
            Target::Slice(unsafe { std::slice::from_raw_parts_mut(stored, bytes) })
        } else {
            Target::Writer { write, offset: 0, bytes }
        };
        Download { from, target }
    });
    // SAFETY: the clusters are mapped, holes included.
    unsafe { staging.download(entered, queue, &mut Vec::from_iter(downloads), Threads::Scoped, ()) }
}

/// Queues the uploads to as much of the parts as `mapped` covers. It may zero the holes between them.
///
/// # Safety
/// All have been downloaded. They are kept, and `mapped` stays mapped and otherwise unused, until `queue`
/// has finished.
pub(super) unsafe fn upload(
    entered: &Entered,
    staging: &Staging,
    queue: &Queue,
    all: &[Arc<Saved>],
    mapped: &[Span],
) -> Result<()> {
    let wanted = clusters_of(all).flat_map(|(saved, cluster)| {
        covered(&cluster.span, mapped).map(move |span| (saved, cluster, span))
    });
    let (direct, staged): (Vec<_>, Vec<_>) = wanted.partition(|(saved, it, _)| saved.is_direct(it));
    let unpackers = Vec::from_iter(staged.iter().map(|(saved, cluster, span)| {
        move |offset: usize, chunk: &mut [u8]| {
            chunk.fill(0);
            for (range, stored) in saved.pieces(cluster, span.start + offset as u64, chunk.len()) {
                let piece = &mut chunk[range];
                // SAFETY: the storage holds the piece, which has been downloaded.
                unsafe { stored.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
            }
            Ok(())
        }
    }));
    let uploads = staged.iter().zip(&unpackers).map(|((saved, cluster, span), read)| {
        let (to, bytes) = extent(span);
        let source = if cluster.parts.len() == 1 {
            let stored = saved.host_address(cluster, span.start).as_host();
            // SAFETY: the storage holds the part, which has been downloaded.
            Source::Slice(unsafe { std::slice::from_raw_parts(stored, bytes) })
        } else {
            Source::Reader(read, bytes)
        };
        Upload { source, to }
    });
    // A cluster's hole may be a frozen part, so the direct copies come last.
    // SAFETY: the caller vouches for the targets and the storage.
    unsafe {
        staging.upload(entered, queue, &Vec::from_iter(uploads), Default::default())?;
        direct.iter().try_for_each(|(saved, cluster, span)| {
            let (to, bytes) = extent(span);
            queue.copy_in_turns(saved.host_address(cluster, span.start), to, bytes, Turn::SHORTEST)
        })
    }
}
