//! Textures over ordinary memory.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use cuda_driver::{DeviceAttribute, ErrorCode, Sampler, TextureSource};

use super::{Objects, Texel, Texture};
use crate::base::{Error, ErrorKind, MemoryKind, Rejected, Result};
use crate::memory::{Buffer, MemoryResource, View, ViewMut, element_methods};
use crate::runtime::Stream;

/// Each shape has its own, so a buffer for images of many sizes would collect them without end.
const MOST_TEXTURES: usize = 256;

/// A buffer that kernels can also read through textures. Its views work in any copy or launch, and it
/// stays under its resource's cap, and sleeps with it.
///
/// ```
/// use cuda_core::{Sampler, TextureBuffer};
/// # let stream = cuda_test_utils::stream();
/// let table = stream.upload(&[0.5f32; 64])?;
/// let mut table = TextureBuffer::new(&stream, stream.device(), table)?;
/// stream.fill(table.slice_mut(..8)?, 1.0)?;
/// let by_index = table.texture(Sampler::nearest())?;
/// let as_image = table.texture_2d(Sampler::linear(), [8, 6], 8)?;
/// # Ok::<(), cuda_core::Error>(())
/// ```
pub struct TextureBuffer<T> {
    /// It comes before `buffer`, so that the owner of that has the last share.
    objects: Arc<Objects>,
    buffer: Buffer<T>,
    /// In bytes.
    pitch_alignment: usize,
}

static_assertions::assert_impl_all!(TextureBuffer<f32>: Send, Sync);

/// What a device's textures need, in bytes.
#[derive(Clone, Copy)]
struct Alignment {
    start: usize,
    pitch: usize,
}

impl Alignment {
    fn of(stream: &Stream) -> Result<Self> {
        let device = stream.device();
        Ok(Self {
            start: device.attribute(DeviceAttribute::TextureAlignment)? as usize,
            pitch: device.attribute(DeviceAttribute::TexturePitchAlignment)? as usize,
        })
    }
}

fn is_on_device<T: Texel>(buffer: &Buffer<T>, stream: &Stream) -> bool {
    buffer.kind() == MemoryKind::Device
        && buffer.allocation().is_local_to(stream)
        && buffer.home().device() == stream.device()
}

impl<T: Texel> TextureBuffer<T> {
    /// `len` elements from `resource`, whose values are unspecified. It takes 512 bytes more, to align them.
    ///
    /// # Errors
    /// The resource's; or `len` is zero, or the memory is not that of `stream`'s device.
    #[track_caller]
    pub fn alloc(
        stream: &Stream,
        resource: &(impl MemoryResource + ?Sized),
        len: usize,
    ) -> Result<Self> {
        if len == 0 {
            return Err(Error::invalid("a texture needs a buffer that is not empty"));
        }
        let alignment = Alignment::of(stream)?;
        let padded = len.saturating_add(alignment.start / size_of::<T>());
        let roomy = MemoryResource::alloc::<T>(&resource, stream, padded)?;
        if !is_on_device(&roomy, stream) {
            return Err(Error::invalid("a texture needs a resource of its own device's memory"));
        }
        roomy.prepare_binding()?;
        let address = roomy.view().start().as_raw() as usize;
        let start = (address.next_multiple_of(alignment.start) - address) / size_of::<T>();
        Ok(Self::bind(roomy, start..start + len, alignment))
    }

    /// Takes a buffer that is not empty, for textures on `stream`'s device.
    ///
    /// A texture needs that device's own memory, at a multiple of 512 bytes. A buffer that lies
    /// elsewhere is moved, on `stream`, into memory from `resource`: name the one that it came from.
    /// That takes room for both, which [`TextureBuffer::alloc`] does not.
    ///
    /// # Errors
    /// [`ErrorKind::InUse`] while a graph holds the buffer, or if it would have to move and is shared,
    /// as an import or a module's global is; or the error of the move. The buffer comes back with the error.
    #[track_caller]
    pub fn new(
        stream: &Stream,
        resource: &(impl MemoryResource + ?Sized),
        buffer: Buffer<T>,
    ) -> Result<Self, Rejected<Box<Buffer<T>>>> {
        let len = buffer.len();
        let outcome = match Self::alignment_if_in_place(stream, &buffer) {
            Ok(Some(alignment)) => return Ok(Self::bind(buffer, 0..len, alignment)),
            Ok(None) => Self::alloc(stream, resource, len)
                .and_then(|mut moved| stream.copy(&buffer, moved.view_mut()).map(|()| moved)),
            Err(error) => Err(error),
        };
        outcome.map_err(|error| Rejected { error, value: Box::new(buffer) })
    }

    /// Prepares the buffer, and gives `None` if it is to move.
    fn alignment_if_in_place(stream: &Stream, buffer: &Buffer<T>) -> Result<Option<Alignment>> {
        buffer.prepare_binding()?;
        stream.queue().check_runs()?;
        let alignment = Alignment::of(stream)?;
        let is_aligned = buffer.view().start().is_aligned_to(alignment.start);
        if is_aligned && is_on_device(buffer, stream) && !buffer.is_empty() {
            return Ok(Some(alignment));
        }
        if buffer.allocation().owner().is_some_and(|owner| owner.is_shared()) {
            let problem = format!(
                "a texture needs this device's memory at a multiple of {} bytes, and moving the \
                 buffer would part it from its other users; align it, or copy it into a \
                 TextureBuffer::alloc",
                alignment.start
            );
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        Ok(None)
    }

    /// `buffer` has been prepared, and `range` starts at a texture's alignment.
    fn bind(buffer: Buffer<T>, range: Range<usize>, alignment: Alignment) -> Self {
        let objects = Arc::new(Objects::default());
        let buffer = buffer.bind(range, objects.clone());
        Self { objects, buffer, pitch_alignment: alignment.pitch }
    }

    fn limit_textures(&mut self) {
        if self.objects.texture_count(self.buffer.allocation().origin().gpu()) > MOST_TEXTURES {
            self.buffer.retire_objects(|| self.objects.take());
        }
    }

    element_methods!(.buffer, limit_textures);

    /// The argument for a kernel that fetches elements by index, with `tex1Dfetch`.
    ///
    /// # Errors
    /// The sampler blends or has coordinates, or the buffer is past the device's limit: 2²⁸ elements
    /// on an H100.
    pub fn texture(&self, sampler: Sampler) -> Result<Texture<'_>> {
        self.texture_over(TextureSource::linear(self.view().start(), self.len()), sampler)
    }

    /// The argument for a kernel that samples it as an image of `[height, width]`, whose rows start
    /// `pitch` elements apart.
    ///
    /// # Errors
    /// As [`Array::texture`](crate::Array::texture), or the buffer is shorter than `height` pitches, or
    /// the pitch is less than the width or is not a multiple of 32 bytes.
    pub fn texture_2d(
        &self,
        sampler: Sampler,
        [height, width]: [usize; 2],
        pitch: usize,
    ) -> Result<Texture<'_>> {
        let len = self.len();
        if !(1..=pitch).contains(&width) || !(1..=len / pitch).contains(&height) {
            return Err(Error::invalid(format!(
                "{len} elements do not hold {height} rows of {width} at a pitch of {pitch}"
            )));
        }
        let unit = self.pitch_alignment;
        if !(pitch * size_of::<T>()).is_multiple_of(unit) {
            return Err(Error::invalid(format!(
                "a texture's pitch is a multiple of {unit} bytes, which {pitch} elements are not; \
                 pad the rows, or use an array"
            )));
        }
        self.texture_over(
            TextureSource::pitched(self.view().start(), width, height, pitch),
            sampler,
        )
    }

    fn texture_over(&self, source: TextureSource, sampler: Sampler) -> Result<Texture<'_>> {
        // SAFETY: the source lies in the buffer, whose owner has a share in the objects.
        let texture = unsafe { self.objects.texture(self.view(), source, sampler) };
        // All else has been checked, so the driver's bare refusal is of the size.
        texture.map_err(|error| match error.driver().and_then(cuda_driver::Error::code) {
            Some(ErrorCode::INVALID_VALUE) => error.about(
                "the texture is past the device's limits, which are its MaximumTexture attributes",
            ),
            _ => error,
        })
    }
}

impl<T> fmt::Debug for TextureBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TextureBuffer").field(&self.buffer).finish()
    }
}
