//! From a checkpoint's files to device memory.
//!
//! The tensors lie end to end, and threads fill pieces of that layout. So one copy may carry many small
//! tensors, or part of a large one.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::ops::Range;

use crc32fast::Hasher;

use super::gather::{gather, reopen};
use super::{Checkpoint, TensorInfo};
use crate::backing::{Source, Threads};
use crate::base::{Error, ErrorKind, MIB, Mutex, Rank, Result, read_at};
use crate::memory::ViewMut;
use crate::runtime::Stream;

/// With a progress callback, about this many bytes are read between its calls. It cannot run during
/// a read, since a sleep or a decommit that it began would wait for that read.
const BETWEEN_CALLS: usize = 512 * MIB;
/// The most shards in one batch.
const MOST_OPEN: usize = 32;

/// Hears the bytes so far, and the bytes in all.
pub(super) type Progress<'a> = Box<dyn FnMut(usize, usize) + 'a>;

/// The CRC-32 of each tensor. A file's times miss a write through a mapping, and change with no write.
#[derive(Debug, Default)]
pub(super) struct Checksums(Vec<u32>);

/// How a read knows that the bytes are the right ones.
pub(super) enum Check<'a> {
    /// The files have not been touched since their headers were read.
    Untouched,
    /// The same, and it notes their checksums.
    Recording(&'a mut Checksums),
    Against(&'a Checksums),
}

/// Tensors that one set of threads reads, with their files open.
struct Batch<'a> {
    checkpoint: &'a Checkpoint,
    tensors: &'a [TensorInfo],
    files: BTreeMap<usize, File>,
    /// By place, if they are wanted.
    checksums: Option<Mutex<BTreeMap<usize, Hasher>>>,
}

/// Fills `targets`, which end to end are as long as the checkpoint's layout. The last copies may still
/// be queued, and the last call of `progress` is left to the caller.
pub(super) fn read(
    stream: &Stream,
    checkpoint: &Checkpoint,
    targets: &mut [ViewMut<'_, u8>],
    mut progress: Option<&mut Progress<'_>>,
    mut check: Check<'_>,
) -> Result<()> {
    let most_bytes = if progress.is_some() { BETWEEN_CALLS } else { usize::MAX };
    let total = checkpoint.size();
    let mut done = 0;
    let mut first = 0;
    while first < checkpoint.tensors.len() {
        if let Some(progress) = &mut progress {
            progress(done, total);
        }
        let mut batch = Batch::open(checkpoint, first, most_bytes)?;
        if !matches!(check, Check::Untouched) {
            batch.checksums = Some(Mutex::new(Rank::Transfer, BTreeMap::new()));
        }
        batch.upload(stream, targets)?;
        match &mut check {
            Check::Untouched => batch.check_untouched()?,
            Check::Recording(Checksums(all)) => {
                batch.check_untouched()?;
                all.extend(batch.take_checksums());
            }
            Check::Against(Checksums(all)) => batch.check_against(&all[first..])?,
        }
        first += batch.tensors.len();
        done += batch.tensors.iter().map(TensorInfo::size).sum::<usize>();
    }
    Ok(())
}

impl<'a> Batch<'a> {
    /// It has at least the tensor at `first`.
    fn open(checkpoint: &'a Checkpoint, first: usize, most_bytes: usize) -> Result<Self> {
        let rest = &checkpoint.tensors[first..];
        let mut files = BTreeMap::new();
        let mut count = 0;
        for tensor in rest.iter().take_while(|it| it.place - rest[0].place < most_bytes) {
            let is_full = files.len() == MOST_OPEN;
            match files.entry(tensor.shard) {
                Entry::Vacant(_) if is_full => break,
                Entry::Vacant(entry) => _ = entry.insert(checkpoint.shards[tensor.shard].open()?),
                Entry::Occupied(_) => {}
            }
            count += 1;
        }
        Ok(Self { checkpoint, tensors: &rest[..count], files, checksums: None })
    }

    fn places(&self) -> Range<usize> {
        self.tensors[0].place..self.tensors[self.tensors.len() - 1].end()
    }

    fn upload(&self, stream: &Stream, targets: &mut [ViewMut<'_, u8>]) -> Result<()> {
        let places = self.places();
        let mut parts = Vec::new();
        let mut next = 0;
        for target in targets {
            let base = next;
            next += target.len();
            let start = places.start.max(base);
            let end = places.end.min(next);
            if start < end {
                let reader = move |offset, into: &mut [u8]| self.fill(start + offset, into);
                parts.push((reader, target.view_mut().slice(start - base..end - base)?));
            }
        }
        let sources = parts.iter().map(|(reader, part)| (Source::Reader(reader, part.len()), part));
        let mut slices = self.tensors.iter().filter_map(|tensor| tensor.slice.as_ref());
        let is_scattered = slices.any(|slice| slice.runs.are_scattered());
        stream.upload_all(if is_scattered { Threads::Gatherers } else { Threads::Readers }, sources)
    }

    /// Gives `into` the bytes from `place` on, with zeros between the tensors.
    fn fill(&self, mut place: usize, mut into: &mut [u8]) -> Result<()> {
        let first = self.tensors.partition_point(|tensor| tensor.end() <= place);
        for tensor in &self.tensors[first..] {
            if into.is_empty() {
                break;
            }
            let offset = place - tensor.place;
            let part;
            (part, into) = into.split_at_mut(into.len().min(tensor.end() - place));
            let count = part.len();
            let (elements, padding) =
                part.split_at_mut(count.min(tensor.bytes.saturating_sub(offset)));
            padding.fill(0);
            if !elements.is_empty() {
                self.read_elements(tensor, offset, elements)?;
                self.add_checksum(place, elements);
            }
            place += count;
        }
        Ok(())
    }

    fn read_elements(&self, tensor: &TensorInfo, offset: usize, into: &mut [u8]) -> Result<()> {
        let file = &self.files[&tensor.shard];
        let outcome = match &tensor.slice {
            None => read_at(file, tensor.offset + offset as u64, into),
            Some(slice) => {
                let stretches = slice.runs.holding(offset..offset + into.len());
                let shard = &self.checkpoint.shards[tensor.shard];
                let own = slice.runs.are_scattered().then(|| reopen(shard)).flatten();
                gather(own.as_ref().unwrap_or(file), stretches, into)
            }
        };
        outcome.map_err(|error| {
            let subject = self.checkpoint.describe(tensor);
            io::Error::new(error.kind(), format!("{subject} could not be read: {error}")).into()
        })
    }

    fn add_checksum(&self, place: usize, elements: &[u8]) {
        if let Some(checksums) = &self.checksums {
            let mut hasher = Hasher::new();
            hasher.update(elements);
            checksums.lock().insert(place, hasher);
        }
    }

    /// One for each tensor, however the pieces were cut.
    fn take_checksums(&mut self) -> impl Iterator<Item = u32> + use<'a> {
        let pieces = self.checksums.take().map(Mutex::into_inner).unwrap_or_default();
        self.tensors.iter().map(move |tensor| {
            let mut whole = Hasher::new();
            for (_, piece) in pieces.range(tensor.place..tensor.end()) {
                whole.combine(piece);
            }
            whole.finalize()
        })
    }

    fn check_untouched(&self) -> Result<()> {
        let shards = &self.checkpoint.shards;
        self.files.iter().try_for_each(|(&shard, file)| shards[shard].check_unchanged(file))
    }

    fn check_against(&mut self, expected: &[u32]) -> Result<()> {
        let Some(index) = self.take_checksums().zip(expected).position(|(now, then)| now != *then)
        else {
            return Ok(());
        };
        let subject = self.checkpoint.describe(&self.tensors[index]);
        Err(Error::of(ErrorKind::Io, format!("{subject} has changed since it was loaded")))
    }
}
