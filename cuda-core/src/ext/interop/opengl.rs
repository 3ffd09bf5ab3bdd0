//! OpenGL's buffers and images, mapped for the length of a closure.
//!
//! Each call, and each drop, needs the OpenGL context current, so these types stay on their thread.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use cuda_driver::GlResource;
pub use cuda_driver::GlTarget;

use super::foreign::{lend, with_foreign};
use crate::base::{Error, Result};
use crate::context::Need;
use crate::memory::{Buffer, Readiness, Release, ViewMut};
use crate::ops::{ArrayViewMut, Objects, Texel};
use crate::runtime::{Device, Stream};
use crate::sleep::Level;

/// An OpenGL buffer that kernels and copies can use.
#[derive(Debug)]
pub struct GlBuffer(Registration);

/// An OpenGL texture or renderbuffer that kernels and copies can use.
#[derive(Debug)]
pub struct GlImage(Registration);

static_assertions::assert_not_impl_any!(GlBuffer: Send, Sync);
static_assertions::assert_not_impl_any!(GlImage: Send, Sync);

#[derive(Debug)]
struct Registration {
    /// Taken by the drop.
    raw: Option<GlResource>,
    /// Outside a closure, only after an unmap has failed.
    is_mapped: bool,
    device: Device,
}

impl GlBuffer {
    /// Registers the buffer `name` of this thread's OpenGL context. That is slow, so keep the result.
    ///
    /// # Safety
    /// The buffer keeps its storage, and the OpenGL context lives, until the result is dropped. OpenGL
    /// does not use the buffer during [`GlBuffer::map`].
    pub unsafe fn register(device: &Device, name: u32) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        Registration::new(device, name, |it| unsafe { GlResource::register_buffer(it, name) })
            .map(Self)
    }

    /// Runs `work` on as many elements as the buffer holds. What it queues, on any stream, follows
    /// OpenGL's earlier commands and comes before its later ones, even if it fails or panics.
    ///
    /// # Errors
    /// The error of `work`; the OpenGL context is not current; or `stream` is capturing. A graph that
    /// captured the view refuses replays afterwards.
    pub fn map<T: Pod, R>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(ViewMut<'_, T>) -> Result<R>,
    ) -> Result<R> {
        self.0.while_mapped(stream, |raw| {
            let (address, bytes) = raw.mapped_bytes()?;
            let len = bytes.checked_div(size_of::<T>()).unwrap_or(0);
            // SAFETY: the memory is ours from the map until the unmap, which are both on `stream`.
            unsafe { with_foreign(stream, address, len, work) }
        })
    }
}

impl GlImage {
    /// Like [`GlBuffer::register`], for an image.
    ///
    /// # Safety
    /// As [`GlBuffer::register`].
    pub unsafe fn register(device: &Device, name: u32, target: GlTarget) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        let register = |context: &_| unsafe { GlResource::register_image(context, name, target) };
        Registration::new(device, name, register).map(Self)
    }

    /// Like [`GlBuffer::map`], for one mipmap level. `GL_RGBA8` has texels of `[u8; 4]`, `GL_R32F` of
    /// `f32`, and so on.
    ///
    /// # Errors
    /// As [`GlBuffer::map`], or the image has other texels, or no such level.
    pub fn map<T: Texel, R>(
        &mut self,
        stream: &Stream,
        level: u32,
        work: impl FnOnce(ArrayViewMut<'_, T>) -> Result<R>,
    ) -> Result<R> {
        self.0.while_mapped(stream, |raw| {
            let (raw, layout) = raw.mapped_level(level).map_err(|error| {
                Error::from(error).about(format_args!("level {level} of the image"))
            })?;
            if layout.format != T::FORMAT {
                return Err(Error::invalid(format!(
                    "the image's texels have {} channels of {:?}, and are not {}",
                    layout.format.channels,
                    layout.format.channel,
                    std::any::type_name::<T>()
                )));
            }
            let level = Level { raw: Some(raw), layout };
            let len = level.bytes() / size_of::<T>();
            let objects = Arc::new(Objects::default());
            let release = Release::Later;
            // SAFETY: only the array's view sees the texels. They keep the objects, and `lend` puts all
            // their uses before the unmap.
            unsafe {
                let ready = Readiness::StreamOrdered;
                let texels = Buffer::standing_for(stream, len, ready, release, objects.clone())?;
                lend(stream, texels, move |texels| work(ArrayViewMut::new(texels, level, &objects)))
            }
        })
    }
}

impl Registration {
    fn new(
        device: &Device,
        name: u32,
        register: impl FnMut(&cuda_driver::Context) -> cuda_driver::Result<GlResource>,
    ) -> Result<Self> {
        let raw = device.gpu().with_recovery(Need::unknown("an OpenGL resource"), register);
        // The driver's codes for these causes differ from call to call.
        let raw = raw.map_err(|error| {
            error.about(format_args!(
                "registering {name} needs an object with storage, and its OpenGL context current"
            ))
        })?;
        Ok(Self { raw: Some(raw), is_mapped: false, device: device.clone() })
    }

    fn raw(&self) -> &GlResource {
        self.raw.as_ref().expect("only the drop takes it")
    }

    fn while_mapped<R>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(&GlResource) -> Result<R>,
    ) -> Result<R> {
        stream.driver().check_process()?;
        stream.queue().check_runs()?;
        if stream.device() != &self.device {
            return Err(Error::invalid("map it on a stream of the device that registered it"));
        }
        self.set_mapped(stream, false)?;
        self.set_mapped(stream, true)?;
        let mut mapping = Mapping(Some(self), stream);
        let outcome = work(mapping.0.as_deref().expect("it has not ended").raw());
        let ended = mapping.end();
        outcome.and_then(|value| ended.map(|()| value))
    }

    fn set_mapped(&mut self, stream: &Stream, is_mapped: bool) -> Result<()> {
        if self.is_mapped != is_mapped {
            let change = if is_mapped { GlResource::map } else { GlResource::unmap };
            let entered = stream.gpu().enter()?;
            let submission = stream.submit_long(None)?;
            stream.gpu().call(&entered, |_| change(self.raw(), submission.raw()))?;
            self.is_mapped = is_mapped;
        }
        Ok(())
    }
}

/// Unmaps after a panic too.
struct Mapping<'a>(Option<&'a mut Registration>, &'a Stream);

impl Mapping<'_> {
    fn end(&mut self) -> Result<()> {
        self.0.take().map_or(Ok(()), |registration| registration.set_mapped(self.1, false))
    }
}

impl Drop for Mapping<'_> {
    fn drop(&mut self) {
        self.1.gpu().report(self.end());
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let gpu = self.device.gpu();
        if self.is_mapped {
            // No unmap has told OpenGL of the work that is queued.
            gpu.report(self.device.synchronize());
        }
        if let Some(raw) = self.raw.take() {
            gpu.report(gpu.enter_and_call(|_| raw.close()));
        }
    }
}
