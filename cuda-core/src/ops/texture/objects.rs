//! Textures and surfaces. Each is made once, and lasts as long as its texels, since the driver does
//! not wait for the kernels that use one to destroy it.
#![allow(unsafe_code)]

use std::collections::hash_map::Entry;
use std::fmt;
use std::hash::Hash;

use cuda_driver::{ArrayLevel, Context, Sampler, SurfaceObject, TextureObject, TextureSource};
use rustc_hash::FxHashMap;

use super::Texel;
use crate::base::{Mutex, Rank, Result};
use crate::context::{DeviceState, Need};
use crate::memory::{Use, View, ViewMut};
use crate::ops::kernel::{PassToKernel, Passed};

/// A kernel's `cudaTextureObject_t`. The launch is ordered as a read of the array or buffer, and a
/// graph keeps that.
#[derive(Clone, Copy)]
pub struct Texture<'a> {
    handle: u64,
    texels: View<'a, u8>,
}

/// A kernel's `cudaSurfaceObject_t`, whose x counts bytes. The launch is ordered as a write of the
/// array, and a graph keeps that. Pass `&mut surface` to use it again.
pub struct Surface<'a> {
    handle: u64,
    texels: View<'a, u8>,
}

/// Those that have been made over one array or buffer.
pub(crate) struct Objects {
    textures: Mutex<FxHashMap<(TextureSource, Sampler), TextureObject>>,
    surfaces: Mutex<FxHashMap<ArrayLevel, SurfaceObject>>,
}

impl Default for Objects {
    fn default() -> Self {
        Self {
            textures: Mutex::new(Rank::Owner, FxHashMap::default()),
            surfaces: Mutex::new(Rank::Owner, FxHashMap::default()),
        }
    }
}

fn find_or_create<K: Hash + Eq, O>(
    gpu: &DeviceState,
    made: &Mutex<FxHashMap<K, O>>,
    key: K,
    handle: fn(&O) -> u64,
    create: impl FnMut(&Context) -> cuda_driver::Result<O>,
) -> Result<u64> {
    if let Some(object) = made.lock_unless_forked(gpu.driver())?.get(&key) {
        return Ok(handle(object));
    }
    let new = gpu.with_recovery(Need::unknown("a texture or a surface"), create)?;
    let mut made = made.lock();
    Ok(match made.entry(key) {
        Entry::Occupied(first) => handle(first.get()),
        Entry::Vacant(place) => handle(place.insert(new)),
    })
}

impl Objects {
    pub(super) fn texture_count(&self, gpu: &DeviceState) -> usize {
        self.textures.lock_unless_forked(gpu.driver()).map_or(0, |textures| textures.len())
    }

    /// Forgets them all. The caller has borrowed their texels mutably, and no graph holds those.
    pub(super) fn take(&self) -> impl Send + Sync + use<> {
        let textures = std::mem::take(&mut *self.textures.lock());
        (textures, std::mem::take(&mut *self.surfaces.lock()))
    }

    /// # Safety
    /// `texels` stand for `source`, and their allocation keeps both it and `self`.
    pub(super) unsafe fn texture<'a, T: Texel>(
        &self,
        texels: View<'a, T>,
        source: TextureSource,
        sampler: Sampler,
    ) -> Result<Texture<'a>> {
        let gpu = texels.allocation().origin().gpu();
        // SAFETY: the borrow keeps the source, which is of the origin's device.
        let create = |it: &_| unsafe { TextureObject::create(it, source, T::FORMAT, sampler) };
        let key = (source, sampler);
        let handle = find_or_create(gpu, &self.textures, key, TextureObject::as_raw, create)?;
        Ok(Texture { handle, texels: texels.cast()? })
    }

    /// # Safety
    /// As [`Objects::texture`].
    pub(super) unsafe fn surface<'a, T: Texel>(
        &self,
        texels: ViewMut<'a, T>,
        level: ArrayLevel,
    ) -> Result<Surface<'a>> {
        let gpu = texels.allocation().origin().gpu();
        // SAFETY: the borrow keeps the level, which is of the origin's device.
        let create = |context: &_| unsafe { SurfaceObject::create(context, level) };
        let handle = find_or_create(gpu, &self.surfaces, level, SurfaceObject::as_raw, create)?;
        Ok(Surface { handle, texels: texels.into_view().cast()? })
    }
}

impl PassToKernel for Texture<'_> {
    #[inline]
    fn passed(&self) -> Passed<'_> {
        Passed::memory(self.texels, Use::Read).through_object(&self.handle, "a texture")
    }
}

impl PassToKernel for Surface<'_> {
    #[inline]
    fn passed(&self) -> Passed<'_> {
        Passed::memory(self.texels, Use::Write).through_object(&self.handle, "a surface")
    }
}

impl PassToKernel for &mut Surface<'_> {
    #[inline]
    fn passed(&self) -> Passed<'_> {
        (**self).passed()
    }
}

impl fmt::Debug for Texture<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Texture({:#x})", self.handle)
    }
}

impl fmt::Debug for Surface<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Surface({:#x})", self.handle)
    }
}
