//! Textures over ordinary memory.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use cuda_driver::{DeviceAttribute, Sampler, TextureSource};

use super::{Objects, Texel, Texture};
use crate::base::{Error, MemoryKind, Rejected, Result};
use crate::memory::{Buffer, MemoryResource, View, ViewMut, element_methods};
use crate::runtime::Stream;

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

impl<T: Texel> TextureBuffer<T> {
    /// Takes any buffer that is not empty, for textures on `stream`'s device.
    ///
    /// A texture needs that device's own memory, at a multiple of 512 bytes. A buffer that lies
    /// elsewhere is moved, on `stream`, into memory from `resource`: name the one that it came from.
    ///
    /// # Errors
    /// [`ErrorKind::InUse`](crate::ErrorKind::InUse) while a graph holds the buffer, or the error of
    /// the move. The buffer comes back with the error.
    #[track_caller]
    pub fn new(
        stream: &Stream,
        resource: &(impl MemoryResource + ?Sized),
        buffer: Buffer<T>,
    ) -> Result<Self, Rejected<Box<Buffer<T>>>> {
        let len = buffer.len();
        let attribute = |it| Ok(stream.device().attribute(it)? as usize);
        let placed = attribute(DeviceAttribute::TexturePitchAlignment).and_then(|pitch| {
            let alignment = attribute(DeviceAttribute::TextureAlignment)?;
            Ok((pitch, Self::move_if_needed(stream, resource, &buffer, alignment)?))
        });
        let (pitch_alignment, moved) = match placed {
            Ok(placed) => placed,
            Err(error) => return Err(Rejected { error, value: Box::new(buffer) }),
        };
        let (buffer, start) = moved.unwrap_or((buffer, 0));
        let objects = Arc::new(Objects::default());
        let buffer = buffer.bind(start..start + len, objects.clone());
        Ok(Self { objects, buffer, pitch_alignment })
    }

    /// A new buffer, and where the copy starts in it.
    #[track_caller]
    fn move_if_needed(
        stream: &Stream,
        resource: &(impl MemoryResource + ?Sized),
        buffer: &Buffer<T>,
        alignment: usize,
    ) -> Result<Option<(Buffer<T>, usize)>> {
        let is_on_device = |buffer: &Buffer<T>| {
            buffer.kind() == MemoryKind::Device
                && buffer.allocation().is_local_to(stream)
                && buffer.home().device() == stream.device()
        };
        buffer.prepare_binding()?;
        stream.queue().check_runs()?;
        if buffer.is_empty() {
            return Err(Error::invalid("a texture needs a buffer that is not empty"));
        }
        if is_on_device(buffer) && buffer.view().start().is_aligned_to(alignment) {
            return Ok(None);
        }
        let len = buffer.len();
        let mut roomy = MemoryResource::alloc(&resource, stream, len + alignment / size_of::<T>())?;
        if !is_on_device(&roomy) {
            return Err(Error::invalid("a texture needs a resource of its own device's memory"));
        }
        let address = roomy.view().start().as_raw() as usize;
        let start = (address.next_multiple_of(alignment) - address) / size_of::<T>();
        stream.copy(buffer, roomy.slice_mut(start..start + len)?)?;
        roomy.prepare_binding()?;
        Ok(Some((roomy, start)))
    }

    element_methods!(.buffer);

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
        unsafe { self.objects.texture(self.view(), source, sampler) }
    }
}

impl<T> fmt::Debug for TextureBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TextureBuffer").field(&self.buffer).finish()
    }
}
