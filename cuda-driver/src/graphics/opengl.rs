//! OpenGL's buffers and images.

use std::marker::PhantomData;
use std::ptr::null_mut;

use cuda_sys::{CUgraphicsRegisterFlags, CUgraphicsResource};

use super::{ArrayLayout, ArrayLevel};
use crate::handle::Handle;
use crate::{Context, DevicePtr, Result, Stream};

/// What kind of image an OpenGL name is. Each has the number of its `GL_` constant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GlTarget {
    /// `GL_TEXTURE_2D`
    Texture2d = 0x0DE1,
    /// `GL_TEXTURE_3D`
    Texture3d = 0x806F,
    /// `GL_TEXTURE_RECTANGLE`
    TextureRectangle = 0x84F5,
    /// `GL_RENDERBUFFER`
    Renderbuffer = 0x8D41,
}

/// An OpenGL buffer or image that CUDA may map. Each call, and its drop, needs that OpenGL context
/// current, so it stays on its thread.
#[derive(Debug)]
pub struct GlResource {
    handle: Handle<CUgraphicsResource>,
    _not_send: PhantomData<*const ()>,
}

destroyed_by!(CUgraphicsResource, cuGraphicsUnregisterResource);
static_assertions::assert_not_impl_any!(GlResource: Send, Sync);

impl GlResource {
    handle_methods!(CUgraphicsResource, _not_send: PhantomData);

    /// Registers the buffer `name` of this thread's OpenGL context.
    ///
    /// # Safety
    /// The buffer keeps its storage, and the OpenGL context lives, until the result is dropped.
    pub unsafe fn register_buffer(context: &Context, name: u32) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: `raw` is writable, and the resource that it receives is ours alone.
        unsafe {
            call_in!(context, cuGraphicsGLRegisterBuffer(&mut raw, name, 0))?;
            Ok(Self::from_raw(context, raw))
        }
    }

    /// Registers an image, which may then have surfaces.
    ///
    /// # Safety
    /// As [`GlResource::register_buffer`].
    pub unsafe fn register_image(context: &Context, name: u32, target: GlTarget) -> Result<Self> {
        let flags = CUgraphicsRegisterFlags::CU_GRAPHICS_REGISTER_FLAGS_SURFACE_LDST.0 as _;
        let mut raw = null_mut();
        // SAFETY: `raw` is writable, and the resource that it receives is ours alone.
        unsafe {
            call_in!(context, cuGraphicsGLRegisterImage(&mut raw, name, target as u32, flags))?;
            Ok(Self::from_raw(context, raw))
        }
    }

    /// Gives it to the work that `stream` gets from now on, which follows OpenGL's so far.
    pub fn map(&self, stream: &Stream) -> Result<()> {
        stream.context().check_driver_of(self.context())?;
        // SAFETY: both handles are live, in one driver.
        unsafe {
            call_in!(self.context(), cuGraphicsMapResources(1, &mut self.as_raw(), stream.as_raw()))
        }
    }

    /// Gives it back to OpenGL, whose later work follows what `stream` has now.
    pub fn unmap(&self, stream: &Stream) -> Result<()> {
        stream.context().check_driver_of(self.context())?;
        let mut raw = self.as_raw();
        // SAFETY: both handles are live, in one driver.
        unsafe { call_in!(self.context(), cuGraphicsUnmapResources(1, &mut raw, stream.as_raw())) }
    }

    /// The address and size of a mapped buffer. They may differ after each map.
    pub fn mapped_bytes(&self) -> Result<(DevicePtr, usize)> {
        let mut address = 0;
        let mut bytes = 0;
        // SAFETY: the resource is live, and both outputs are writable.
        unsafe {
            call_in!(
                self.context(),
                cuGraphicsResourceGetMappedPointer_v2(&mut address, &mut bytes, self.as_raw())
            )?;
        }
        Ok((DevicePtr::from_raw(address), bytes))
    }

    /// A level of a mapped image, with its layout. It may differ after each map.
    pub fn mapped_level(&self, level: u32) -> Result<(ArrayLevel, ArrayLayout)> {
        let context = self.context();
        let mut raw = null_mut();
        let mut layout = Default::default();
        // SAFETY: the resource is live, and so is its array while it is mapped.
        unsafe {
            call_in!(
                context,
                cuGraphicsSubResourceGetMappedArray(&mut raw, self.as_raw(), 0, level)
            )?;
            call_in!(context, cuArray3DGetDescriptor_v2(&mut layout, raw))?;
        }
        Ok((ArrayLevel::from_raw(raw), ArrayLayout::from_raw(layout)?))
    }
}
