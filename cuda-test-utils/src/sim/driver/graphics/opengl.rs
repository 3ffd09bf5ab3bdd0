//! The buffers and images of one OpenGL context.

use super::array::Level;
use crate::sim::driver::prelude::*;
use crate::sim::model::memory::Birth;

const NO_GL_CONTEXT: CUresult = CUresult::CUDA_ERROR_INVALID_GRAPHICS_CONTEXT;
const NOT_MAPPED: CUresult = CUresult::CUDA_ERROR_NOT_MAPPED;
const TEXTURE_2D: u32 = 0x0DE1;

#[derive(Clone)]
pub(crate) struct GlObject {
    pub(crate) block: Arc<Block>,
    pub(crate) len: u64,
    /// `None` for a buffer.
    pub(crate) image: Option<CUDA_ARRAY3D_DESCRIPTOR>,
    /// The last unmap, which OpenGL's commands follow.
    pub(crate) given_back: Option<Point>,
}

#[derive(Clone, Copy)]
pub(super) struct Registration {
    name: u32,
    is_writable: bool,
    /// Its address, which is new at each map. An image also has a level of that handle.
    mapped: Option<(u64, usize)>,
}

impl Call<'_> {
    fn check_gl_context(&mut self) -> Res {
        self.current()?;
        require(self.graphics.gl_thread == Some(self.thread), NO_GL_CONTEXT)
    }

    fn register(
        &mut self,
        out: Ptr<CUgraphicsResource>,
        name: u32,
        is_image: bool,
        flags: u32,
    ) -> Res {
        self.check_gl_context()?;
        self.outside_capture()?;
        let object = self.graphics.gl_objects.get(&name);
        require(object.is_some_and(|it| it.image.is_some() == is_image), INVALID_HANDLE)?;
        let is_writable =
            flags & CUgraphicsRegisterFlags::CU_GRAPHICS_REGISTER_FLAGS_SURFACE_LDST.0 != 0;
        let handle = self.new_handle();
        out.put_handle(handle)?;
        self.graphics.registered.insert(handle, Registration { name, is_writable, mapped: None });
        Ok(())
    }

    fn registration(&mut self, handle: usize) -> Res<(Registration, GlObject)> {
        let found = self.graphics.registered.get(&handle).copied();
        let found = found.ok_or_else(|| self.stale("graphics resource", handle))?;
        Ok((found, self.graphics.gl_objects[&found.name].clone()))
    }

    fn lane_for_gl(&mut self, stream: usize) -> Res<LaneId> {
        self.check_gl_context()?;
        let lane = self.lane(stream)?;
        self.captures.refuse_on(lane).map(|()| lane)
    }
}

pub(crate) fn register_buffer(
    c: &mut Call<'_>,
    out: Ptr<CUgraphicsResource>,
    name: u32,
    flags: u32,
) -> Res {
    c.register(out, name, false, flags)
}

pub(crate) fn register_image(
    c: &mut Call<'_>,
    out: Ptr<CUgraphicsResource>,
    name: u32,
    target: u32,
    flags: u32,
) -> Res {
    require(target == TEXTURE_2D, INVALID_VALUE)?;
    c.register(out, name, true, flags)
}

pub(crate) fn unregister(c: &mut Call<'_>, handle: usize) -> Res {
    c.check_gl_context()?;
    if let Some((start, _)) = c.registration(handle)?.0.mapped {
        c.remove_region(start, "cuGraphicsUnregisterResource");
    }
    c.graphics.registered.remove(&handle);
    Ok(())
}

/// Like a stream-ordered allocation, it may be used only by work that follows this point.
pub(crate) fn map(
    c: &mut Call<'_>,
    count: u32,
    handles: Ptr<CUgraphicsResource>,
    stream: usize,
) -> Res {
    let lane = c.lane_for_gl(stream)?;
    for handle in handles.to_vec(count as usize)? {
        let (registration, object) = c.registration(handle.addr())?;
        require(registration.mapped.is_none(), CUresult::CUDA_ERROR_ALREADY_MAPPED)?;
        let start = c.space.take_window(object.len)?;
        let level = c.new_handle();
        if let Some(mut descriptor) = object.image {
            descriptor.Flags = if registration.is_writable { CUDA_ARRAY3D_SURFACE_LDST } else { 0 };
            let placed = Level { address: Some(start), ..Level::new(descriptor, 0)? };
            c.graphics.levels.insert(level, placed);
        }
        if let Some(given_back) = &object.given_back {
            c.schedule.join(lane, given_back);
        }
        c.queue(lane, Work::Marker)?;
        c.show(object.block, start, object.len, Origin::Global)?;
        let region = c.allocation(start)?;
        let birth = Birth::Stream(c.schedule.tail(lane).stamp);
        c.memory.admit(region, birth);
        let mapped = Some((start, level));
        c.graphics.registered.insert(handle.addr(), Registration { mapped, ..registration });
    }
    Ok(())
}

/// Like a stream-ordered free, it reports the uses that it does not follow.
pub(crate) fn unmap(
    c: &mut Call<'_>,
    count: u32,
    handles: Ptr<CUgraphicsResource>,
    stream: usize,
) -> Res {
    let lane = c.lane_for_gl(stream)?;
    for handle in handles.to_vec(count as usize)? {
        let (registration, _) = c.registration(handle.addr())?;
        let (start, _) = registration.mapped.ok_or(NOT_MAPPED)?;
        let region = c.memory.regions.remove(&start).ok_or(NOT_MAPPED)?;
        c.queue(lane, Work::Free(region))?;
        let tail = c.schedule.tail(lane);
        c.graphics.gl_objects.entry(registration.name).and_modify(|it| it.given_back = Some(tail));
        c.graphics.registered.insert(handle.addr(), Registration { mapped: None, ..registration });
    }
    Ok(())
}

pub(crate) fn mapped_pointer(
    c: &mut Call<'_>,
    address: Ptr<u64>,
    bytes: Ptr<usize>,
    handle: usize,
) -> Res {
    let (registration, object) = c.registration(handle)?;
    let (start, _) = registration.mapped.ok_or(NOT_MAPPED)?;
    require(object.image.is_none(), CUresult::CUDA_ERROR_NOT_MAPPED_AS_POINTER)?;
    address.offer(start);
    bytes.offer(object.len as usize);
    Ok(())
}

pub(crate) fn mapped_array(
    c: &mut Call<'_>,
    out: Ptr<CUarray>,
    handle: usize,
    layer: u32,
    level: u32,
) -> Res {
    let (registration, object) = c.registration(handle)?;
    let (_, array) = registration.mapped.ok_or(NOT_MAPPED)?;
    require(object.image.is_some(), CUresult::CUDA_ERROR_NOT_MAPPED_AS_ARRAY)?;
    require(layer == 0 && level == 0, INVALID_VALUE)?;
    out.put_handle(array)
}
