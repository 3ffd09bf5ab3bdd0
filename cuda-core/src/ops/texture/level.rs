//! One level of an array, borrowed.
#![allow(unsafe_code)]

use std::fmt;

use cuda_driver::{Sampler, TextureSource};

use super::{Objects, Surface, Texel, Texture};
use crate::base::{Error, Result};
use crate::memory::{View, ViewMut};
use crate::sleep::Level;

/// One level of an array, with all its layers, borrowed for reading. Operations take `&array` for
/// its first level.
#[derive(Clone, Copy)]
pub struct ArrayView<'a, T> {
    /// It has no address, and only orders the uses.
    pub(super) texels: View<'a, T>,
    pub(super) level: Level,
    pub(super) objects: &'a Objects,
}

/// One level of an array, borrowed for writing. Operations take `&mut array` for its first level.
pub struct ArrayViewMut<'a, T> {
    pub(super) texels: ViewMut<'a, T>,
    pub(super) level: Level,
    objects: &'a Objects,
}

impl<'a, T: Texel> ArrayView<'a, T> {
    /// Its layers if it has any, then its dimensions, outermost first.
    pub fn shape(&self) -> Vec<usize> {
        self.level.layout.extent.into_iter().rev().filter(|&len| len > 0).collect()
    }

    /// The argument for a kernel that samples this level alone.
    ///
    /// # Errors
    /// As [`Array::texture`](crate::Array::texture).
    pub fn texture(self, sampler: Sampler) -> Result<Texture<'a>> {
        let source = TextureSource::level(self.level.handle()?);
        // SAFETY: the view's maker has vouched for its parts.
        unsafe { self.objects.texture(self.texels, source, sampler) }
    }
}

impl<'a, T: Texel> ArrayViewMut<'a, T> {
    /// # Safety
    /// `texels` stand for all of `level`, which holds `T`. Their allocation keeps `objects`, and the
    /// level outlives the work that they are declared for.
    pub(crate) unsafe fn new(texels: ViewMut<'a, T>, level: Level, objects: &'a Objects) -> Self {
        Self { texels, level, objects }
    }

    /// The level, to read.
    pub fn view(&self) -> ArrayView<'_, T> {
        ArrayView { texels: self.texels.view(), level: self.level, objects: self.objects }
    }

    /// The level, to write, for less long.
    pub fn view_mut(&mut self) -> ArrayViewMut<'_, T> {
        ArrayViewMut { texels: self.texels.view_mut(), level: self.level, objects: self.objects }
    }

    /// The argument for a kernel that stores texels, or loads them unfiltered.
    ///
    /// # Errors
    /// The array was not built [`writable`](crate::ArrayBuilder::writable).
    pub fn surface(self) -> Result<Surface<'a>> {
        if !self.level.layout.is_writable {
            return Err(Error::invalid("a surface needs an array that was built with `writable`"));
        }
        // SAFETY: the view's maker has vouched for its parts.
        unsafe { self.objects.surface(self.texels, self.level.handle()?) }
    }
}

impl<T: Texel> fmt::Debug for ArrayView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArrayView({:?} of {})", self.shape(), std::any::type_name::<T>())
    }
}

impl<T: Texel> fmt::Debug for ArrayViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ArrayViewMut").field(&self.view()).finish()
    }
}
