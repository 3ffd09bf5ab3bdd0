//! Moving buffers from and to a file, through the staging chunks.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use bytemuck::Pod;

use crate::backing::{Download, Source, Target, Threads, Write};
use crate::base::{Error, Result, read_at, write_at};
use crate::memory::{Use, View, ViewMut};
use crate::ops::reach::{Engine, Route};
use crate::runtime::Stream;

impl Stream {
    /// Fills each buffer with the bytes of `file` that start at its offset. Threads read straight
    /// into pinned chunks, so the host memory that it takes does not grow with the file.
    ///
    /// The file has been read when this returns. The last copies may still be queued.
    ///
    /// # Errors
    /// If any range is outside the file, nothing is written.
    /// [`ErrorKind::Capture`](crate::ErrorKind::Capture) in a capture.
    pub fn read_file<'t, T: Pod>(
        &self,
        file: &File,
        ranges: impl IntoIterator<Item = (u64, impl Into<ViewMut<'t, T>>)>,
    ) -> Result<()> {
        self.read_file_by(Threads::Readers, file, &with_views(ranges))
    }

    pub(super) fn read_file_by<T: Pod>(
        &self,
        threads: Threads<'_>,
        file: &File,
        ranges: &[(u64, ViewMut<'_, T>)],
    ) -> Result<()> {
        let size = file.metadata()?.len();
        let mut readers = Vec::new();
        for (index, (start, target)) in ranges.iter().enumerate() {
            let bytes = target.view().byte_len();
            if start.checked_add(bytes as u64).is_none_or(|end| end > size) {
                return Err(Error::invalid(format!(
                    "range {index}, of {bytes} bytes at offset {start}, is outside a file of {size}"
                )));
            }
            readers.push(move |offset: usize, into: &mut [u8]| {
                read_at(file, start + offset as u64, into).map_err(|it| failure(index, "read", &it))
            });
        }
        let sources = readers.iter().zip(ranges).map(|(reader, (_, target))| {
            (Source::Reader(reader, target.view().byte_len()), target)
        });
        self.upload_all(threads, sources)
    }

    /// Waits for the work that writes each buffer, and writes its bytes to `file` at its offset. The
    /// file grows as it must. Call [`File::sync_data`] to know that the disk has them.
    ///
    /// ```
    /// # let stream = cuda_test_utils::stream();
    /// let file = tempfile::tempfile()?;
    /// let mut rows = stream.upload(&[1u32, 2, 3])?;
    /// stream.write_file(&file, [(0, rows.slice(1..)?), (8, rows.slice(..1)?)])?;
    /// stream.read_file(&file, [(0, &mut rows)])?;
    /// assert_eq!(stream.download(&rows)?, [2, 3, 1]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// If two ranges overlap, or the file was opened to append, nothing is written. After any other
    /// failure, part may have been. [`ErrorKind::Capture`](crate::ErrorKind::Capture) in a capture.
    pub fn write_file<'s, T: Pod>(
        &self,
        file: &File,
        ranges: impl IntoIterator<Item = (u64, impl Into<View<'s, T>>)>,
    ) -> Result<()> {
        self.write_file_by(Threads::Scoped, file, &with_views(ranges))
    }

    pub(super) fn write_file_by<T: Pod>(
        &self,
        threads: Threads<'_>,
        file: &File,
        ranges: &[(u64, View<'_, T>)],
    ) -> Result<()> {
        self.queue().check_runs()?;
        check_can_write(file, ranges)?;
        let writers = Vec::from_iter(ranges.iter().enumerate().map(|(index, &(start, _))| {
            move |offset: usize, from: &[u8]| {
                write_at(file, start + offset as u64, from)
                    .map_err(|error| failure(index, "written", &error))
            }
        }));
        let pairs =
            ranges.iter().zip(&writers).map(|((_, source), write)| (*source, write as Write));
        self.write_all(threads, &Vec::from_iter(pairs))
    }

    fn write_all<T: Pod>(
        &self,
        threads: Threads<'_>,
        pairs: &[(View<'_, T>, Write<'_>)],
    ) -> Result<()> {
        let operands = pairs.iter().map(|(source, _)| (source.allocation(), Use::Read));
        let route = self.route(Engine::Copy, operands)?;
        match (&route, pairs) {
            (Route::Direct(_), _) => {}
            (&Route::Blocked(operand), [_]) => {
                return self.detour(operand, |there| there.write_all(threads, pairs));
            }
            _ => return pairs.chunks(1).try_for_each(|pair| self.write_all(threads, pair)),
        }
        let mut downloads = Vec::from_iter(pairs.iter().map(|&(source, write)| {
            let target = Target::Writer { write, offset: 0, bytes: source.byte_len() };
            Download { from: source.start(), target }
        }));
        let entered = self.gpu().enter()?;
        let submission =
            self.submit_long(pairs.iter().filter_map(|(source, _)| source.access()))?;
        let epoch = self.timeline().now();
        let staging = self.device().staging();
        // SAFETY: the stream is not capturing, and each read is declared.
        unsafe { staging.download(&entered, self.queue(), &mut downloads, threads, submission)? };
        self.timeline().report_failure(epoch)
    }
}

/// The caller's iterator may use the buffers itself, so it ends before any use is declared.
pub(super) fn with_views<V>(
    ranges: impl IntoIterator<Item = (u64, impl Into<V>)>,
) -> Vec<(u64, V)> {
    ranges.into_iter().map(|(offset, buffer)| (offset, buffer.into())).collect()
}

fn check_can_write<T: Pod>(_file: &File, ranges: &[(u64, View<'_, T>)]) -> Result<()> {
    // Linux would write each piece at the end, whatever its offset.
    #[cfg(target_os = "linux")]
    if rustix::fs::fcntl_getfl(_file).map_err(io::Error::from)?.contains(rustix::fs::OFlags::APPEND)
    {
        return Err(Error::invalid("the file was opened to append; open it to write instead"));
    }
    let mut spans = Vec::new();
    for (index, &(start, source)) in ranges.iter().enumerate().filter(|(_, it)| !it.1.is_empty()) {
        let end = start.checked_add(source.byte_len() as u64).filter(|&end| end <= i64::MAX as u64);
        let too_far =
            || Error::invalid(format!("range {index}, at offset {start}, ends past any file"));
        spans.push((start, end.ok_or_else(too_far)?, index));
    }
    spans.sort_unstable();
    match spans.windows(2).find(|pair| pair[0].1 > pair[1].0) {
        Some([(.., first), (.., second)]) => {
            Err(Error::invalid(format!("ranges {first} and {second} overlap in the file")))
        }
        _ => Ok(()),
    }
}

fn failure(index: usize, verb: &str, error: &io::Error) -> Error {
    io::Error::new(error.kind(), format!("range {index} could not be {verb}: {error}")).into()
}
