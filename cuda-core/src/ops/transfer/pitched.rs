//! Copies of rows that lie at even distances.

use bytemuck::Pod;

use crate::backing::with_room_for;
use crate::base::{Error, Result};
use crate::memory::{View, ViewMut};
use crate::runtime::Stream;

/// The shape of a 2-D copy, in elements. A pitch is the distance from the start of one row to the
/// start of the next; unless it is set, the rows are packed.
///
/// Each side begins with the first row, and needs to reach only the end of the last.
///
/// ```
/// use cuda_core::Rows;
///
/// # let stream = cuda_test_utils::stream();
/// let image = stream.upload(&[1u8, 2, 3, 4, 5, 6, 7, 8, 9])?;
/// let mut corner = stream.alloc(4)?;
/// stream.copy_2d(image.slice(4..)?, &mut corner, Rows::new(2, 2).source_pitch(3))?;
/// assert_eq!(stream.download(&corner)?, [5, 6, 8, 9]);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Rows {
    pub(super) width: usize,
    pub(super) height: usize,
    pub(super) source_pitch: usize,
    pub(super) target_pitch: usize,
}

impl Rows {
    /// `height` rows of `width` elements.
    pub fn new(width: usize, height: usize) -> Self {
        Self { width, height, source_pitch: width, target_pitch: width }
    }

    /// Sets the pitch of the rows that are read.
    pub fn source_pitch(self, elements: usize) -> Self {
        Self { source_pitch: elements, ..self }
    }

    /// Sets the pitch of the rows that are written.
    pub fn target_pitch(self, elements: usize) -> Self {
        Self { target_pitch: elements, ..self }
    }

    /// The number of elements to copy, if both sides hold their rows.
    pub(super) fn count(self, source_len: usize, target_len: usize) -> Result<usize> {
        self.check_side("source", self.source_pitch, source_len)?;
        self.check_side("target", self.target_pitch, target_len)?;
        Ok(self.width * self.height)
    }

    fn check_side(self, side: &str, pitch: usize, len: usize) -> Result<()> {
        let Self { width, height, .. } = self;
        if pitch < width {
            return Err(Error::invalid(format!(
                "the {side}'s pitch of {pitch} is less than the width of {width}"
            )));
        }
        let span = match (width, height) {
            (0, _) | (_, 0) => 0,
            _ => (height as u128 - 1) * pitch as u128 + width as u128,
        };
        if span > len as u128 {
            return Err(Error::invalid(format!(
                "{height} rows of {width} at a pitch of {pitch} span {span} elements, but the \
                 {side} has {len}"
            )));
        }
        Ok(())
    }

    pub(super) fn is_packed(self, pitch: usize) -> bool {
        pitch == self.width || self.height == 1
    }
}

impl Stream {
    /// Like [`Stream::copy_2d`], from a slice, which may be changed as soon as this returns.
    /// The rows travel packed, through a temporary from [`Stream::alloc`].
    #[track_caller]
    pub fn upload_2d<'a, T: Pod>(
        &self,
        source: &[T],
        target: impl Into<ViewMut<'a, T>>,
        rows: Rows,
    ) -> Result<()> {
        let target = target.into();
        let count = rows.count(source.len(), target.len())?;
        let packed = if count == 0 || rows.is_packed(rows.source_pitch) {
            self.upload(&source[..count])?
        } else {
            let claim = self.gpu().claim_vector(count * size_of::<T>())?;
            let mut packed = with_room_for(count)?;
            for row in source.chunks(rows.source_pitch).take(rows.height) {
                packed.extend_from_slice(&row[..rows.width]);
            }
            drop(claim);
            self.upload(&packed)?
        };
        self.copy_2d(&packed, target.slice(..)?, rows.source_pitch(rows.width))
    }

    /// Like [`Stream::copy_2d`], into a slice, and waits for it.
    /// The rows travel packed, through a temporary from [`Stream::alloc`].
    #[track_caller]
    pub fn download_2d<'a, T: Pod>(
        &self,
        source: impl Into<View<'a, T>>,
        target: &mut [T],
        rows: Rows,
    ) -> Result<()> {
        let source = source.into();
        let count = rows.count(source.len(), target.len())?;
        self.queue().check_runs()?;
        let mut packed = self.alloc(count)?;
        self.copy_2d(source, &mut packed, rows.target_pitch(rows.width))?;
        if count == 0 || rows.is_packed(rows.target_pitch) {
            return self.download_into(&packed, &mut target[..count]);
        }
        let packed = self.download(&packed)?;
        for (from, to) in packed.chunks(rows.width).zip(target.chunks_mut(rows.target_pitch)) {
            to[..rows.width].copy_from_slice(from);
        }
        Ok(())
    }
}
