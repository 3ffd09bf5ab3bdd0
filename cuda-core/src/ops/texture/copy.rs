//! Copies between a level of an array and packed texels.
#![allow(unsafe_code)]

use super::{ArrayView, ArrayViewMut, Texel};
use crate::base::Result;
use crate::memory::{Use, View, ViewMut};
use crate::ops::reach::{Engine, Route};
use crate::ops::transfer::check_lengths;
use crate::runtime::Stream;

impl Stream {
    /// Fills a level from a buffer of as many texels: row after row, then slice or layer after the last.
    pub fn copy_to_array<'s, 't, T: Texel>(
        &self,
        source: impl Into<View<'s, T>>,
        target: impl Into<ArrayViewMut<'t, T>>,
    ) -> Result<()> {
        let source = source.into();
        let target = target.into();
        target.texels.view().allocation().check_binding(self)?;
        let level = target.level.whole()?;
        // SAFETY: the source is as long as the level, and both uses are declared.
        self.copy_texels(source, &target.texels, |stream| unsafe {
            stream.copy_to_array(source.start(), level)
        })
    }

    /// The reverse of [`Stream::copy_to_array`].
    pub fn copy_from_array<'s, 't, T: Texel>(
        &self,
        source: impl Into<ArrayView<'s, T>>,
        target: impl Into<ViewMut<'t, T>>,
    ) -> Result<()> {
        let source = source.into();
        let target = target.into();
        source.texels.allocation().check_binding(self)?;
        let level = source.level.whole()?;
        // SAFETY: the target is as long as the level, and both uses are declared.
        self.copy_texels(source.texels, &target, |stream| unsafe {
            stream.copy_from_array(level, target.start())
        })
    }

    /// Like [`Stream::copy_to_array`], from a slice, which may be changed as soon as this returns. The
    /// texels travel through a temporary from [`Stream::alloc`].
    #[track_caller]
    pub fn upload_array<'a, T: Texel>(
        &self,
        source: &[T],
        target: impl Into<ArrayViewMut<'a, T>>,
    ) -> Result<()> {
        let target = target.into();
        check_lengths(source.len(), target.texels.len())?;
        self.copy_to_array(&self.upload(source)?, target)
    }

    /// Waits for the work that writes a level, and returns its texels. They travel through a
    /// temporary from [`Stream::alloc`].
    #[track_caller]
    pub fn download_array<'a, T: Texel>(
        &self,
        source: impl Into<ArrayView<'a, T>>,
    ) -> Result<Vec<T>> {
        let source = source.into();
        self.queue().check_runs()?;
        let mut packed = self.alloc(source.texels.len())?;
        self.copy_from_array(source, &mut packed)?;
        self.download(&packed)
    }

    fn copy_texels<T: Texel>(
        &self,
        source: View<'_, T>,
        target: &ViewMut<'_, T>,
        copy: impl FnOnce(&cuda_driver::Stream) -> cuda_driver::Result<()>,
    ) -> Result<()> {
        check_lengths(source.len(), target.len())?;
        let operands = [(source.allocation(), Use::Read), (target.allocation(), Use::Write)];
        let route = self.route(Engine::Copy, operands)?;
        if let Route::Blocked(operand) = route {
            return Err(self.missing_grant(operand));
        }
        let submission = self.submit([source.access(), target.access()].into_iter().flatten())?;
        Ok(copy(submission.raw()).inspect_err(|_| submission.keep_losses())?)
    }
}
