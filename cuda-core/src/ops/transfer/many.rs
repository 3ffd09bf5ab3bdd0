//! Loading many buffers in one call, from any sources.
#![allow(unsafe_code)]

use std::iter::once;

use bytemuck::Pod;

use super::check_lengths;
use crate::backing::{Source, Threads, Upload};
use crate::base::{MemoryKind, Result};
use crate::memory::{Use, ViewMut};
use crate::ops::reach::{Engine, Route};
use crate::runtime::Stream;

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
        let submission =
            self.submit_long(pairs.clone().filter_map(|(_, target)| target.access()))?;
        for (_, target) in pairs {
            submission.prepare_copy(MemoryKind::Pinned, target.kind())?;
        }
        let staging = self.device().staging();
        let options = (threads, submission.lead());
        // SAFETY: the stream is not capturing, and each write is declared.
        unsafe { staging.upload(&entered, self.queue(), &uploads, options) }
            .inspect_err(|_| submission.keep_losses())
    }
}
