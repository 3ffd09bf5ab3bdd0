//! The store's file: its space, and reads and writes that are checked.
//!
//! A write returns only once the disk has the bytes. The page cache would report a failure after the
//! source had been freed.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use rangemap::RangeSet;

use crate::backing::with_room_for;
use crate::base::{Error, ErrorKind, KIB, MIB, Mutex, Rank, Result, read_at, write_at};

/// Direct I/O takes addresses, offsets and lengths that are multiples of this.
const BLOCK: usize = 4 * KIB;
/// The most that one call reads or writes.
const SEGMENT: usize = 8 * MIB;
/// How many holes are tried before an extent is made of several.
const HOLES_TRIED: usize = 16;

pub(super) struct SpillFile {
    file: File,
    /// Whether it bypasses the page cache.
    is_direct: bool,
    directory: PathBuf,
    cap: usize,
    free: Arc<Mutex<RangeSet<usize>>>,
}

/// Room in the file for `bytes`, in whole blocks. Dropping it frees that.
pub(super) struct Extent {
    ranges: Vec<Range<usize>>,
    bytes: usize,
    free: Arc<Mutex<RangeSet<usize>>>,
}

/// An extent that has been written.
pub(super) struct Record {
    extent: Extent,
    checksum: u32,
}

/// Part of an extent that one call can move.
struct Segment {
    in_file: Range<usize>,
    /// The last is short of its blocks.
    in_buffer: Range<usize>,
}

/// A thread's memory, through which the bytes pass. It is in huge pages where the system has them,
/// which can treble the rate of direct I/O.
#[derive(Default)]
pub(super) struct Scratch(Vec<u8>);

impl Scratch {
    const ALIGNMENT: usize = 2 * MIB;

    fn aligned(&mut self) -> Result<&mut [u8]> {
        if self.0.is_empty() {
            self.0 = with_room_for(SEGMENT + Self::ALIGNMENT)?;
            // `resize` takes a tenth of a second in a debug build.
            for _ in 0..(SEGMENT + Self::ALIGNMENT) / BLOCK {
                self.0.extend_from_slice(&[0; BLOCK]);
            }
        }
        let address = self.0.as_ptr().addr();
        Ok(&mut self.0[address.next_multiple_of(Self::ALIGNMENT) - address..][..SEGMENT])
    }
}

impl SpillFile {
    pub(super) fn create(directory: PathBuf, cap: usize) -> Result<Self> {
        let file = tempfile::tempfile_in(&directory).and_then(make_private).map_err(|error| {
            let problem =
                format!("no spill file could be made in {}: {error}", directory.display());
            io::Error::new(error.kind(), problem)
        })?;
        let is_direct = bypass_page_cache(&file);
        let whole = Some(0..cap - cap % BLOCK).filter(|whole| !whole.is_empty());
        let free = Arc::new(Mutex::new(Rank::SpillFile, RangeSet::from_iter(whole)));
        Ok(Self { file, is_direct, directory, cap, free })
    }

    /// It takes the lowest offsets, so that the file grows only as it must.
    pub(super) fn allocate(&self, bytes: usize) -> Result<Extent> {
        let mut lacking = bytes.next_multiple_of(BLOCK);
        let mut free = self.free.lock();
        let first = free.iter().take(HOLES_TRIED).position(|hole| hole.len() >= lacking);
        let mut ranges = Vec::new();
        for hole in free.iter().skip(first.unwrap_or(0)) {
            let taken = hole.len().min(lacking);
            ranges.push(hole.start..hole.start + taken);
            lacking -= taken;
            if lacking == 0 {
                break;
            }
        }
        if lacking > 0 {
            let problem = format!(
                "out of memory: a buffer of {bytes} bytes cannot be spilled, as the file in {} has \
                 reached its cap of {}; raise that, or drop some spillable buffers",
                self.directory.display(),
                self.cap
            );
            return Err(Error::of(ErrorKind::OutOfMemory, problem));
        }
        for range in &ranges {
            free.remove(range.clone());
        }
        Ok(Extent { ranges, bytes, free: self.free.clone() })
    }

    /// `fill` is given an extent's index, and a range of its bytes to put in the slice. Neighbours in
    /// the file are written in one call.
    pub(super) fn write(
        &self,
        scratch: &mut Scratch,
        extents: Vec<Extent>,
        mut fill: impl FnMut(usize, Range<usize>, &mut [u8]) -> Result<()>,
    ) -> Result<Vec<Record>> {
        let scratch = scratch.aligned()?;
        let flush = |run: &Range<usize>, scratch: &[u8]| {
            write_at(&self.file, run.start as u64, &scratch[..run.len()])
                .map_err(|error| self.failure("written", error.kind(), error))
        };
        let mut run = 0..0;
        let mut records = Vec::new();
        for (index, extent) in extents.into_iter().enumerate() {
            let mut checksum = crc32fast::Hasher::new();
            for Segment { in_file, in_buffer } in extent.segments() {
                if in_file.start != run.end || run.len() + in_file.len() > SEGMENT {
                    flush(&run, scratch)?;
                    run = in_file.start..in_file.start;
                }
                let blocks = &mut scratch[run.len()..][..in_file.len()];
                let (data, padding) = blocks.split_at_mut(in_buffer.len());
                fill(index, in_buffer, data)?;
                padding.fill(0);
                checksum.update(data);
                run.end = in_file.end;
            }
            records.push(Record { extent, checksum: checksum.finalize() });
        }
        flush(&run, scratch)?;
        if !self.is_direct {
            self.file.sync_data().map_err(|error| self.failure("written", error.kind(), error))?;
        }
        Ok(records)
    }

    /// Passes on each range of the record's bytes. Trust none of them unless this succeeds.
    pub(super) fn read(
        &self,
        scratch: &mut Scratch,
        record: &Record,
        mut take: impl FnMut(Range<usize>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut checksum = crc32fast::Hasher::new();
        for Segment { in_file, in_buffer } in record.extent.segments() {
            let blocks = &mut scratch.aligned()?[..in_file.len()];
            read_at(&self.file, in_file.start as u64, blocks)
                .map_err(|error| self.failure("read", error.kind(), error))?;
            let data = &blocks[..in_buffer.len()];
            checksum.update(data);
            take(in_buffer, data)?;
        }
        if checksum.finalize() != record.checksum {
            let cause = "it is damaged: the bytes are not those that were written";
            return Err(self.failure("read", io::ErrorKind::InvalidData, cause));
        }
        Ok(())
    }

    fn failure(&self, verb: &str, kind: io::ErrorKind, cause: impl Display) -> Error {
        let directory = self.directory.display();
        io::Error::new(kind, format!("the spill file in {directory} could not be {verb}: {cause}"))
            .into()
    }
}

impl Extent {
    fn segments(&self) -> impl Iterator<Item = Segment> {
        let cut = |range: &Range<usize>| {
            let end = range.end;
            range.clone().step_by(SEGMENT).map(move |start| start..end.min(start + SEGMENT))
        };
        self.ranges.iter().flat_map(cut).scan(0, |done: &mut usize, in_file| {
            let in_buffer = *done..self.bytes.min(*done + in_file.len());
            *done = in_buffer.end;
            Some(Segment { in_file, in_buffer })
        })
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.free.lock().extend(self.ranges.drain(..));
    }
}

fn make_private(file: File) -> io::Result<File> {
    #[cfg(unix)]
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    Ok(file)
}

/// Says whether the file system can.
fn bypass_page_cache(_file: &File) -> bool {
    #[cfg(target_os = "linux")]
    return rustix::fs::fcntl_setfl(_file, rustix::fs::OFlags::DIRECT).is_ok();
    #[cfg(not(target_os = "linux"))]
    false
}
