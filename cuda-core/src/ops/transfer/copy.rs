//! Copies between buffers.
#![allow(unsafe_code)]

use bytemuck::Pod;
use cuda_driver::{BatchedCopy, CopyHints, DevicePtr, PitchedPtr};

use super::{Rows, check_lengths};
use crate::backing::{LEAST_IN_TURNS, Turn};
use crate::base::{Error, MemoryKind, Result};
use crate::memory::{Access, Use, View, ViewMut};
use crate::ops::reach::{Engine, Operand, Route};
use crate::runtime::Stream;

impl Stream {
    /// Queues a copy between buffers of any kinds, of equal length. The host does not wait, so a
    /// copy to or from a pinned buffer overlaps with other work. The exception is a copy from host
    /// memory to host memory, for which the driver may wait for the stream.
    ///
    /// A long copy to or from a pinned buffer takes turns with other streams' copies.
    ///
    /// The buffers may be on any devices, with or without peer access. In a capture, this stream's
    /// device must have been granted them.
    pub fn copy<'a, T: Pod>(
        &self,
        source: impl Into<View<'a, T>>,
        target: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let source = source.into();
        let target = target.into();
        check_lengths(source.len(), target.len())?;
        if source.byte_len() == 0 {
            return self.begin().map(drop);
        }
        let route = self.route(Engine::Copy, operands(&source, &target))?;
        if let Route::Blocked(operand) = route {
            return self.copy_remote(operand, source, target, Rows::new(source.len(), 1));
        }
        let bytes = source.byte_len();
        let turn = self.turn_for(bytes, [(&source, &target)])?;
        let submission = self.submit(source.access().into_iter().chain(target.access()))?;
        submission.prepare_copy(source.kind(), target.kind())?;
        // SAFETY: the borrows make the ranges valid and disjoint, and both uses are declared.
        unsafe {
            match turn {
                Some(turn) => {
                    self.queue().copy_in_turns(source.start(), target.start(), bytes, turn)
                }
                None => submission
                    .raw()
                    .copy(source.start(), target.start(), bytes)
                    .map_err(Error::from),
            }
            .inspect_err(|_| submission.keep_losses())
        }
    }

    /// `None` unless the copies, of `bytes` in all, cross PCIe, and this stream can give way to others
    /// in the middle of them.
    #[inline]
    fn turn_for<'v, 'a: 'v, T: Pod>(
        &self,
        bytes: usize,
        pairs: impl IntoIterator<Item = (&'v View<'a, T>, &'v ViewMut<'a, T>)>,
    ) -> Result<Option<Turn>> {
        use MemoryKind::{Device, Pinned};
        if bytes < LEAST_IN_TURNS || self.capture().is_some() {
            return Ok(None);
        }
        for (source, target) in pairs {
            let kinds = (source.allocation().kind(), target.allocation().kind());
            if !matches!(kinds, (Device, Pinned) | (Pinned, Device))
                || !self.reaches(Engine::Compute, (target.allocation(), Use::Write))?
            {
                return Ok(None);
            }
        }
        self.queue().plan_turns(bytes).map(Some)
    }

    /// Queues a [`Stream::copy`] for each pair of source and target, in no order among themselves.
    ///
    /// On CUDA 13 that is one driver call, or one for each 16 MiB to or from pinned buffers. Before
    /// it, in a capture and on the legacy default stream, it is one for each pair, as it is if this
    /// stream's device does not reach them all.
    ///
    /// ```
    /// # let stream = cuda_test_utils::stream();
    /// let pages = stream.upload(&[1u8, 2, 3, 4])?;
    /// let mut swapped = stream.alloc(4)?;
    /// let (front, back) = swapped.view_mut().split_at(2)?;
    /// stream.copy_batch([(pages.slice(2..)?, front), (pages.slice(..2)?, back)])?;
    /// assert_eq!(stream.download(&swapped)?, [3, 4, 1, 2]);
    /// # Ok::<(), cuda_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// The lengths of a pair differ. Nothing is copied then.
    pub fn copy_batch<'a, T: Pod>(
        &self,
        pairs: impl IntoIterator<Item = (impl Into<View<'a, T>>, impl Into<ViewMut<'a, T>>)>,
    ) -> Result<()> {
        self.copy_batch_with(pairs, CopyHints::new())
    }

    /// [`Stream::copy_batch`], with hints for the driver. They are passed over wherever the batch is
    /// not one call.
    pub fn copy_batch_with<'a, T: Pod>(
        &self,
        pairs: impl IntoIterator<Item = (impl Into<View<'a, T>>, impl Into<ViewMut<'a, T>>)>,
        hints: CopyHints,
    ) -> Result<()> {
        // The caller's iterator may use the buffers itself, so it ends before any use is declared.
        let mut views = Vec::new();
        for (index, (source, target)) in pairs.into_iter().enumerate() {
            let (source, target): (View<'a, T>, ViewMut<'a, T>) = (source.into(), target.into());
            check_lengths(source.len(), target.len())
                .map_err(|error| Error::invalid(format!("pair {index} of the batch: {error}")))?;
            if source.byte_len() > 0 {
                views.push((source, target));
            }
        }
        let sides = Vec::from_iter(views.iter().flat_map(|(from, to)| operands(from, to)));
        let route = self.route(Engine::Copy, sides.iter().copied())?;
        if let Route::Blocked(operand) = route {
            self.refuse_in_capture(operand)?;
            return views.into_iter().try_for_each(|(from, to)| self.copy(from, to));
        }
        let copy = |(from, to): &(View<'_, T>, ViewMut<'_, T>)| BatchedCopy {
            from: from.start(),
            to: to.start(),
            bytes: from.byte_len(),
        };
        let copies = Vec::from_iter(views.iter().map(copy));
        let bytes = copies.iter().map(|copy| copy.bytes).sum();
        let turn = self.turn_for(bytes, views.iter().map(|(from, to)| (from, to)))?;
        let submission = self.submit(
            views.iter().flat_map(|(from, to)| from.access().into_iter().chain(to.access())),
        )?;
        views.iter().try_for_each(|(from, to)| submission.prepare_copy(from.kind(), to.kind()))?;
        let raw = submission.raw();
        let fewest = if hints == CopyHints::new() { 2 } else { 1 };
        // SAFETY: the borrows make the ranges valid and the targets exclusive. Each use is declared.
        unsafe {
            let queue_all = |copies: &[BatchedCopy]| {
                if copies.len() >= fewest && submission.capture().is_none() && raw.takes_batches() {
                    return Ok(raw.copy_batch_with(copies, hints)?);
                }
                Ok(copies.iter().try_for_each(|copy| raw.copy(copy.from, copy.to, copy.bytes))?)
            };
            match turn {
                Some(turn) => self.queue().in_turns(&copies, turn, queue_all),
                None => queue_all(&copies),
            }
            .inspect_err(|_| submission.keep_losses())
        }
    }

    /// Queues a copy of rows between buffers of any kinds. What lies between the rows is untouched.
    ///
    /// # Errors
    /// A pitch is less than the width, or a side is too short for its rows.
    pub fn copy_2d<'a, T: Pod>(
        &self,
        source: impl Into<View<'a, T>>,
        target: impl Into<ViewMut<'a, T>>,
        rows: Rows,
    ) -> Result<()> {
        let source = source.into();
        let target = target.into();
        let size = size_of::<T>();
        let count = rows.count(source.len(), target.len())?;
        if count * size == 0
            || (rows.is_packed(rows.source_pitch) && rows.is_packed(rows.target_pitch))
        {
            return self.copy(source.slice(..count)?, target.slice(..count)?);
        }
        let route = self.route(Engine::Copy, operands(&source, &target))?;
        if let Route::Blocked(operand) = route {
            return self.copy_remote(operand, source, target, rows);
        }
        let rows = ByteRows::new(&source, &target, rows);
        let bytes = rows.width * rows.height;
        let turn = self.turn_for(bytes, [(&source, &target)])?;
        let submission = self.submit(rows.accesses(&source, &target))?;
        submission.prepare_copy(source.kind(), target.kind())?;
        let raw = submission.raw();
        for band in rows.bands(turn.map_or(bytes, |turn| turn.0)) {
            // SAFETY: the rows lie in the views, which the borrows make disjoint. Both uses are declared.
            unsafe {
                if turn.is_some_and(|turn| self.queue().begins_turn(band.width * band.height, turn))
                {
                    self.queue().give_way(band.to.address, band.width);
                }
                band.copy(
                    || raw.copy_2d(band.from, band.to, band.width, band.height),
                    |from, to| raw.copy(from, to, band.width),
                )
                .inspect_err(|_| submission.keep_losses())?;
            }
        }
        Ok(())
    }
}

#[inline(always)]
pub(super) fn operands<'a, T: Pod>(
    source: &View<'a, T>,
    target: &ViewMut<'a, T>,
) -> [Operand<'a>; 2] {
    [(source.allocation(), Use::Read), (target.allocation(), Use::Write)]
}

/// [`Rows`] in bytes, with their addresses.
pub(super) struct ByteRows {
    pub(super) from: PitchedPtr,
    pub(super) to: PitchedPtr,
    pub(super) width: usize,
    pub(super) height: usize,
}

impl ByteRows {
    pub(super) fn new<T: Pod>(source: &View<'_, T>, target: &ViewMut<'_, T>, rows: Rows) -> Self {
        let size = size_of::<T>();
        let from = PitchedPtr { address: source.start(), pitch: rows.source_pitch * size };
        let to = PitchedPtr { address: target.start(), pitch: rows.target_pitch * size };
        Self { from, to, width: rows.width * size, height: rows.height }
    }

    /// Consecutive rows of at most `bytes` each, or single ones if those are wider.
    fn bands(&self, bytes: usize) -> impl Iterator<Item = Self> {
        let most = (bytes / self.width).max(1);
        (0..self.height).step_by(most).map(move |row| {
            let [from, to] = [self.from, self.to].map(|side| PitchedPtr {
                address: side.address.byte_add(row * side.pitch),
                ..side
            });
            Self { from, to, width: self.width, height: most.min(self.height - row) }
        })
    }

    /// The uses to declare, which leave out what lies between the rows.
    pub(super) fn accesses<'a, T: Pod>(
        &self,
        source: &View<'a, T>,
        target: &ViewMut<'a, T>,
    ) -> impl Iterator<Item = Access<'a>> + Clone + use<'a, T> {
        let read = source.access().map(|it| it.in_rows(self.width, self.from.pitch, self.height));
        let write = target.access().map(|it| it.in_rows(self.width, self.to.pitch, self.height));
        read.into_iter().chain(write)
    }

    /// Copies them all at once, or else row by row: the driver limits pitches, and on one device
    /// may refuse those that it did not choose.
    pub(super) fn copy(
        &self,
        all: impl FnOnce() -> cuda_driver::Result<()>,
        one: impl Fn(DevicePtr, DevicePtr) -> cuda_driver::Result<()>,
    ) -> Result<()> {
        match (self.height > 1).then(all) {
            Some(Err(error)) if error.kind() == cuda_driver::ErrorKind::InvalidValue => {}
            Some(outcome) => return Ok(outcome?),
            None => {}
        }
        let row_of = |side: PitchedPtr, row: usize| side.address.byte_add(row * side.pitch);
        Ok((0..self.height)
            .try_for_each(|row| one(row_of(self.from, row), row_of(self.to, row)))?)
    }
}
