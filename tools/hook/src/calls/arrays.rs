//! Arrays. The driver does not tell their sizes, so those are worked out.

use cuda_core::Result;
use cuda_core::driver::sys::{
    CUDA_ARRAY_DESCRIPTOR, CUDA_ARRAY3D_CUBEMAP, CUDA_ARRAY3D_DEFERRED_MAPPING,
    CUDA_ARRAY3D_DESCRIPTOR, CUDA_ARRAY3D_LAYERED, CUDA_ARRAY3D_SPARSE, CUarray_format as Format,
};

use super::Call;
use crate::hook::Hook;
use crate::memory::Charged;
use crate::sleep::turns;

/// An array is stored in tiles of this many bytes across and rows down.
const TILE: (usize, usize) = (64, 8);

fn size(of: &CUDA_ARRAY3D_DESCRIPTOR, levels: u32) -> usize {
    // The program maps these itself, with memory that has been counted.
    if of.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) != 0 {
        return 0;
    }
    let channel = match of.Format {
        Format::CU_AD_FORMAT_UNSIGNED_INT32
        | Format::CU_AD_FORMAT_SIGNED_INT32
        | Format::CU_AD_FORMAT_FLOAT => 4,
        Format::CU_AD_FORMAT_UNSIGNED_INT8 | Format::CU_AD_FORMAT_SIGNED_INT8 => 1,
        // No packed, planar or compressed format takes more.
        _ => 2,
    };
    let has_layers = of.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP) != 0;
    let tiled = |count: usize, tile| count.checked_next_multiple_of(tile).unwrap_or(usize::MAX);
    let level = |level: u32| {
        let extent = |whole: usize| (whole >> level).max(1);
        let row = tiled(extent(of.Width).saturating_mul(channel * of.NumChannels as usize), TILE.0);
        let depth = if has_layers { of.Depth } else { extent(of.Depth) };
        row.saturating_mul(tiled(extent(of.Height), TILE.1)).saturating_mul(depth)
    };
    (0..levels.clamp(1, usize::BITS)).map(level).fold(0, usize::saturating_add)
}

unsafe fn serve(hook: &'static Hook, call: &Call<'_>, bytes: Option<usize>) -> Result<()> {
    let Some((home, bytes)) = hook.current_home().ok().zip(bytes) else { return call.forward() };
    hook.with_room((home.gpu, bytes), &call.site, || {
        let _turn = turns::share(hook);
        // SAFETY: the driver has just written the handle, through the first argument.
        let create =
            || call.forward().map(|()| Charged::Array(unsafe { *call.get::<*const usize>(0) }));
        hook.charges.add(home, bytes, create)
    })
}

pub(super) unsafe fn create_flat(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    let whole = |flat: &CUDA_ARRAY_DESCRIPTOR| {
        let whole = CUDA_ARRAY3D_DESCRIPTOR {
            Width: flat.Width,
            Height: flat.Height,
            Depth: 0,
            Format: flat.Format,
            NumChannels: flat.NumChannels,
            Flags: 0,
        };
        size(&whole, 1)
    };
    // SAFETY: here and in each handler, these are the function's arguments.
    unsafe { serve(hook, call, call.get::<*const CUDA_ARRAY_DESCRIPTOR>(1).as_ref().map(whole)) }
}

pub(super) unsafe fn create(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    unsafe {
        serve(
            hook,
            call,
            call.get::<*const CUDA_ARRAY3D_DESCRIPTOR>(1).as_ref().map(|of| size(of, 1)),
        )
    }
}

pub(super) unsafe fn create_mipmapped(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    unsafe {
        let of = call.get::<*const CUDA_ARRAY3D_DESCRIPTOR>(1).as_ref();
        serve(hook, call, of.map(|of| size(of, call.get(2))))
    }
}

pub(super) unsafe fn destroy(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    hook.charges.remove(Charged::Array(unsafe { call.get(0) }), || call.forward())
}
