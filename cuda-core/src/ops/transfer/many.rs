//! Loading many buffers in one call, from slices or from a file.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::iter::once;

use bytemuck::Pod;

use super::check_lengths;
use crate::backing::{Source, Threads, Upload};
use crate::base::{Error, ErrorKind, Result};
use crate::memory::{Use, ViewMut};
use crate::ops::reach::{Engine, Route};
use crate::runtime::Stream;

/// Part of a file, and where it goes.
pub(crate) struct FileRead<'a, T> {
    pub(crate) file: &'a File,
    pub(crate) offset: u64,
    pub(crate) target: ViewMut<'a, T>,
}

impl Stream {
    /// Like [`Stream::upload_into`] for each pair, with one set of threads for them all. That is
    /// several times faster where the slices are small.
    ///
    /// ```
    /// # let stream = cuda_test_utils::stream();
    /// let tensors = [vec![1u32, 2], vec![3, 4, 5]];
    /// let mut buffers = [stream.alloc::<u32>(2)?, stream.alloc(3)?];
    /// stream.upload_many(tensors.iter().map(Vec::as_slice).zip(&mut buffers))?;
    /// assert_eq!(stream.download(&buffers[1])?, [3, 4, 5]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the lengths of any pair differ, nothing is written.
    pub fn upload_many<'s, 't, T: Pod>(
        &self,
        pairs: impl IntoIterator<Item = (&'s [T], impl Into<ViewMut<'t, T>>)>,
    ) -> Result<()> {
        let pairs = Vec::from_iter(pairs.into_iter().map(|(from, to)| (from, to.into())));
        pairs.iter().try_for_each(|(from, to)| check_lengths(from.len(), to.len()))?;
        if self.capture().is_some() {
            return pairs.into_iter().try_for_each(|(from, to)| self.upload_into(from, to));
        }
        let sources =
            pairs.iter().map(|(from, to)| (Source::Slice(bytemuck::cast_slice(from)), to));
        self.upload_all(Threads::Scoped, sources)
    }

    /// Fills each buffer with the bytes of `file` that start at its offset. Threads read straight
    /// into pinned chunks, so the host memory that it takes does not grow with the file.
    ///
    /// The file has been read when this returns. The last copies may still be queued.
    ///
    /// # Errors
    /// If any range is outside the file, nothing is written. [`ErrorKind::Capture`] in a capture.
    pub fn read_file<'t, T: Pod>(
        &self,
        file: &File,
        ranges: impl IntoIterator<Item = (u64, impl Into<ViewMut<'t, T>>)>,
    ) -> Result<()> {
        let reads =
            ranges.into_iter().map(|(offset, to)| FileRead { file, offset, target: to.into() });
        let reads = Vec::from_iter(reads);
        let size = file.metadata()?.len();
        for (index, FileRead { offset, target, .. }) in reads.iter().enumerate() {
            let bytes = target.view().byte_len();
            if offset.checked_add(bytes as u64).is_none_or(|end| end > size) {
                return Err(Error::invalid(format!(
                    "range {index}, of {bytes} bytes at offset {offset}, is outside a file of {size}"
                )));
            }
        }
        self.read_files(&reads, |index| format!("range {index}"))
    }

    /// `name` says which read has failed.
    pub(crate) fn read_files<T: Pod>(
        &self,
        reads: &[FileRead<'_, T>],
        name: impl Fn(usize) -> String + Sync,
    ) -> Result<()> {
        let readers = Vec::from_iter(reads.iter().enumerate().map(|(index, read)| {
            let file = read.file;
            let start = read.offset;
            let name = &name;
            move |offset: usize, into: &mut [u8]| {
                read_at(file, start + offset as u64, into).map_err(|error| {
                    let problem = format!("{} could not be read: {error}", name(index));
                    Error::new(ErrorKind::Io, io::Error::new(error.kind(), problem))
                })
            }
        }));
        let sources = readers.iter().zip(reads).map(|(reader, FileRead { target, .. })| {
            (Source::Reader(reader, target.view().byte_len()), target)
        });
        self.upload_all(Threads::Readers, sources)
    }

    /// Each source is as long as its target.
    pub(crate) fn upload_all<'s, 't: 's, T: Pod>(
        &self,
        threads: Threads<'_>,
        pairs: impl Iterator<Item = (Source<'s>, &'s ViewMut<'t, T>)> + Clone,
    ) -> Result<()> {
        self.queue().check_runs()?;
        let operand = |target: &ViewMut<'t, T>| (target.allocation(), Use::Write);
        let route = self.route(Engine::Copy, pairs.clone().map(|(_, target)| operand(target)))?;
        if let Route::Direct(_) = route {
            return self.upload_reached(threads, pairs);
        }
        for pair @ (_, target) in pairs {
            let upload = |stream: &Stream| stream.upload_reached(threads, once(pair));
            match self.route(Engine::Copy, [operand(target)])? {
                Route::Direct(_held) => upload(self)?,
                Route::Blocked(operand) => self.detour(operand, upload)?,
            }
        }
        Ok(())
    }

    /// The stream is not capturing, and its device reaches every target.
    fn upload_reached<'s, 't: 's, T: Pod>(
        &self,
        threads: Threads<'_>,
        pairs: impl Iterator<Item = (Source<'s>, &'s ViewMut<'t, T>)> + Clone,
    ) -> Result<()> {
        let uploads = pairs.clone().map(|(source, target)| Upload { source, to: target.start() });
        let uploads = Vec::from_iter(uploads);
        let entered = self.gpu().enter()?;
        let submission = self.submit_long(pairs.filter_map(|(_, target)| target.access()))?;
        let staging = self.device().staging();
        let options = (threads, submission.lead());
        // SAFETY: the stream is not capturing, and each write is declared.
        unsafe { staging.upload(&entered, self.queue(), &uploads, options) }
            .inspect_err(|_| submission.keep_losses())
    }
}

#[cfg(unix)]
pub(crate) fn read_at(file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, into, offset)
}

#[cfg(windows)]
pub(crate) fn read_at(file: &File, mut offset: u64, mut into: &mut [u8]) -> io::Result<()> {
    while !into.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, into, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => (offset, into) = (offset + read as u64, &mut into[read..]),
        }
    }
    Ok(())
}
