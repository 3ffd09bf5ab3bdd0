//! Copies to and from borrowed host slices, which are no longer in use when the call returns.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::Arc;

use bytemuck::Pod;

use super::check_lengths;
use crate::backing::{Download, Source, Target, Threads, Upload, with_room_for};
use crate::base::{MemoryKind, Result};
use crate::memory::{Buffer, MemoryResource, Use, View, ViewMut};
use crate::ops::reach::{Engine, Route};
use crate::runtime::Stream;

impl Stream {
    /// A new buffer, from [`Stream::alloc`], that holds a copy of `source`.
    #[track_caller]
    pub fn upload<T: Pod>(&self, source: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(source.len())?;
        self.upload_into(source, &mut buffer)?;
        Ok(buffer)
    }

    /// Like [`Stream::upload`], from any resource.
    #[track_caller]
    pub fn upload_in<T: Pod>(
        &self,
        resource: &(impl MemoryResource + ?Sized),
        source: &[T],
    ) -> Result<Buffer<T>> {
        let mut buffer = MemoryResource::alloc(&resource, self, source.len())?;
        self.upload_into(source, &mut buffer)?;
        Ok(buffer)
    }

    /// Copies `source` to a buffer of equal length. The slice may be changed as soon as this returns.
    ///
    /// The bytes pass through pinned chunks of the device's, so the call does not wait for queued
    /// work until the stream is 32 MiB behind, or other streams hold every chunk. From 4 MiB on,
    /// several threads share the copying, and end with the call.
    ///
    /// In a capture, the graph keeps a copy of the slice as it is now.
    pub fn upload_into<'a, T: Pod>(
        &self,
        source: &[T],
        target: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.upload_by(Threads::Scoped, source, target.into())
    }

    pub(super) fn upload_by<T: Pod>(
        &self,
        threads: Threads<'_>,
        source: &[T],
        target: ViewMut<'_, T>,
    ) -> Result<()> {
        check_lengths(source.len(), target.len())?;
        if size_of_val(source) == 0 {
            return self.begin().map(drop);
        }
        let route = self.route(Engine::Copy, [(target.allocation(), Use::Write)])?;
        if let Route::Blocked(operand) = route {
            return self.detour(operand, |there| there.upload_by(threads, source, target));
        }
        let (source, to): (&[u8], _) = (bytemuck::cast_slice(source), target.start());
        let staging = self.device().staging();
        if let Some(capture) = self.capture() {
            let submission = self.submit(target.access())?;
            let kept = Arc::new(staging.keep(source)?);
            capture.keep(&kept);
            // SAFETY: the graph keeps the source, and the write is declared.
            return Ok(unsafe { submission.raw().copy(kept.address(), to, source.len()) }?);
        }
        if !target.kind().is_host_visible() && staging.is_short(source.len()) {
            let _submission = self.submit(target.access())?;
            // SAFETY: the stream is not capturing, and the write of device memory is declared.
            return unsafe { staging.upload_short(self.queue(), source, to) };
        }
        let entered = self.gpu().enter()?;
        let submission = self.submit_long(target.access())?;
        submission.prepare_copy(MemoryKind::Pinned, target.kind())?;
        let upload = Upload { source: Source::Slice(source), to };
        // SAFETY: the stream is not capturing, and the write is declared.
        unsafe { staging.upload(&entered, self.queue(), &[upload], (threads, submission.lead())) }
            .inspect_err(|_| submission.keep_losses())
    }

    /// Waits for the work that writes `source`, and returns its elements.
    ///
    /// From 4 MiB on, several threads share the copying, and end with the call.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfMemory`](crate::ErrorKind::OutOfMemory) if the host has no room for them.
    pub fn download<'a, T: Pod>(&self, source: impl Into<View<'a, T>>) -> Result<Vec<T>> {
        let source = source.into();
        let _claim = self.gpu().claim_vector(source.byte_len())?;
        let mut target = with_room_for(source.len())?;
        self.download_to(
            Threads::Scoped,
            source,
            &mut target.spare_capacity_mut()[..source.len()],
        )?;
        // SAFETY: these elements have just been written, and any bits are a `T`.
        unsafe { target.set_len(source.len()) };
        Ok(target)
    }

    /// Like [`Stream::download`], into a slice of equal length. Reusing one spares the page faults
    /// of a new vector.
    pub fn download_into<'a, T: Pod>(
        &self,
        source: impl Into<View<'a, T>>,
        target: &mut [T],
    ) -> Result<()> {
        self.download_by(Threads::Scoped, source.into(), target)
    }

    pub(super) fn download_by<T: Pod>(
        &self,
        threads: Threads<'_>,
        source: View<'_, T>,
        target: &mut [T],
    ) -> Result<()> {
        // SAFETY: the layouts are the same, and only initialised bytes are written.
        let target = unsafe { &mut *(std::ptr::from_mut(target) as *mut [MaybeUninit<T>]) };
        self.download_to(threads, source, target)
    }

    fn download_to<T: Pod>(
        &self,
        threads: Threads<'_>,
        source: View<'_, T>,
        target: &mut [MaybeUninit<T>],
    ) -> Result<()> {
        check_lengths(source.len(), target.len())?;
        let bytes = source.byte_len();
        self.queue().check_runs()?;
        if bytes == 0 {
            return self.begin().map(drop);
        }
        let route = self.route(Engine::Copy, [(source.allocation(), Use::Read)])?;
        if let Route::Blocked(operand) = route {
            return self.detour(operand, |there| there.download_to(threads, source, target));
        }
        let entered = self.gpu().enter()?;
        let submission = self.submit_long(source.access())?;
        let epoch = self.timeline().now();
        // SAFETY: the slice is `bytes` long, the stream is not capturing, and the read is declared.
        unsafe {
            let target = std::slice::from_raw_parts_mut(target.as_mut_ptr().cast(), bytes);
            let download = Download { from: source.start(), target: Target::Slice(target) };
            self.device().staging().download(
                &entered,
                self.queue(),
                &mut [download],
                threads,
                submission,
            )?;
        }
        self.timeline().report_failure(epoch)
    }
}
