#![allow(unsafe_code)]

use bytemuck::Pod;
use cuda_driver::{DevicePtr, FillWord};

use crate::base::Result;
use crate::memory::{Buffer, MemoryResource, Use, ViewMut};
use crate::ops::reach::{Engine, Route};
use crate::runtime::Stream;

impl Stream {
    /// Queues a write of `value` to every element.
    pub fn fill<'a, T: Pod>(&self, target: impl Into<ViewMut<'a, T>>, value: T) -> Result<()> {
        let target = target.into();
        let bytes = target.view().byte_len();
        if bytes == 0 {
            return self.begin().map(drop);
        }
        let route = self.route(Engine::Compute, [(target.allocation(), Use::Write)])?;
        if let Route::Blocked(operand) = route {
            return self.detour(operand, |there| there.fill(target, value));
        }
        let submission = self.submit(target.access())?;
        // SAFETY: the range is the view's, a whole number of values long, and the write is declared.
        unsafe { fill_pattern(submission.raw(), target.start(), bytes, bytemuck::bytes_of(&value)) }
            .inspect_err(|_| submission.keep_losses())
    }

    /// Like [`Stream::alloc`], filled with zeros.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(len)?;
        self.fill(&mut buffer, T::zeroed())?;
        Ok(buffer)
    }

    /// Like [`Stream::zeros`], from any resource.
    #[track_caller]
    pub fn zeros_in<T: Pod>(
        &self,
        resource: &(impl MemoryResource + ?Sized),
        len: usize,
    ) -> Result<Buffer<T>> {
        let mut buffer = MemoryResource::alloc(&resource, self, len)?;
        self.fill(&mut buffer, T::zeroed())?;
        Ok(buffer)
    }
}

/// # Safety
/// `stream` may write `bytes` at `to`, which is a non-zero multiple of the pattern's length.
unsafe fn fill_pattern(
    stream: &cuda_driver::Stream,
    to: DevicePtr,
    bytes: usize,
    pattern: &[u8],
) -> Result<()> {
    let fits = |width: usize| to.is_aligned_to(width) && pattern.len().is_multiple_of(width);
    let repeats = |width: usize| pattern.chunks(width).all(|word| word == &pattern[..width]);
    if let Some(width) = [1, 2, 4].into_iter().find(|&width| fits(width) && repeats(width)) {
        // SAFETY: the caller vouches for the range, which `fits` the word.
        return unsafe { fill_word(stream, to, bytes, &pattern[..width]) };
    }
    // The driver fills words of at most four bytes, so write one value and keep doubling it.
    let width = [4, 2].into_iter().find(|&width| fits(width)).unwrap_or(1);
    for (index, word) in pattern.chunks(width).enumerate() {
        // SAFETY: the word lies in the first value, which `fits` it.
        unsafe { fill_word(stream, to.byte_add(index * width), width, word)? };
    }
    let mut filled = pattern.len();
    while filled < bytes {
        let more = filled.min(bytes - filled);
        // SAFETY: both halves lie in the range, and do not overlap.
        unsafe { stream.copy(to, to.byte_add(filled), more)? };
        filled += more;
    }
    Ok(())
}

/// # Safety
/// `stream` may write `bytes` at `to`, and both are multiples of the word's 1, 2 or 4 bytes.
unsafe fn fill_word(
    stream: &cuda_driver::Stream,
    to: DevicePtr,
    bytes: usize,
    word: &[u8],
) -> Result<()> {
    let word = FillWord::from_bytes(word).expect("a word has 1, 2 or 4 bytes");
    // SAFETY: the caller vouches for the range.
    Ok(unsafe { stream.fill(to, word, bytes / word.width()) }?)
}
