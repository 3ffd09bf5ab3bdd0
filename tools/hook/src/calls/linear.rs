//! `cuMemAlloc` and its like, and their sharing between processes.

use cuda_core::driver::sys::CUdeviceptr;
use cuda_core::{DeviceAttribute, Result};

use super::{Call, ordered};
use crate::contexts::Home;
use crate::failure::invalid_value;
use crate::hook::Hook;
use crate::ipc::Handle;
use crate::memory::{Backing, Linear};
use crate::sleep::turns;

/// The device's context and where the address goes. `None` leaves a bad request to the driver.
unsafe fn request(
    hook: &'static Hook,
    call: &Call<'_>,
    bytes: usize,
) -> Option<(Home, *mut CUdeviceptr)> {
    // SAFETY: here and in each handler, these are the function's arguments.
    let out: *mut CUdeviceptr = unsafe { call.get(0) };
    hook.current_home().ok().filter(|_| bytes > 0 && !out.is_null()).map(|home| (home, out))
}

unsafe fn serve(
    hook: &'static Hook,
    call: &Call<'_>,
    bytes: usize,
    is_managed: bool,
) -> Result<bool> {
    // SAFETY: as above.
    let Some((home, out)) = (unsafe { request(hook, call, bytes) }) else {
        return call.forward().map(|()| false);
    };
    let is_ours = !is_managed && Linear::can_sleep(home, bytes);
    let linear = hook.with_room((home.gpu, bytes), &call.site, || {
        if is_ours {
            return hook
                .driver
                .with_relaxed_capture(|| Linear::allocate(hook, home, bytes, &call.site))?;
        }
        let _turn = turns::share(hook);
        // SAFETY: the driver has just written the address.
        let allocate = || call.forward().map(|()| unsafe { out.read() });
        Linear::of_driver(home, (bytes, is_managed), &call.site, allocate)
    })?;
    // SAFETY: it is writable.
    unsafe { out.write(hook.linears.insert(linear)) };
    Ok(is_ours)
}

pub(super) unsafe fn allocate(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    unsafe { serve(hook, call, call.get(1), false) }.map(drop)
}

pub(super) unsafe fn allocate_managed(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    unsafe { serve(hook, call, call.get(1), true) }.map(drop)
}

pub(super) unsafe fn allocate_pitched(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let (out, width, height, element) = unsafe {
        (call.get::<*mut usize>(1), call.get::<usize>(2), call.get::<usize>(3), call.get::<u32>(4))
    };
    let home = hook.current_home().ok().filter(|_| !out.is_null() && matches!(element, 4 | 8 | 16));
    let Some(Home { gpu, .. }) = home else { return call.forward() };
    let alignment = gpu.device.attribute(DeviceAttribute::TextureAlignment)?.max(1) as usize;
    let pitch = width.checked_next_multiple_of(alignment).unwrap_or(usize::MAX);
    // SAFETY: as above. The pitch is writable.
    unsafe {
        if serve(hook, call, pitch.saturating_mul(height), false)? {
            out.write(pitch);
        }
    }
    Ok(())
}

/// It may free stream-ordered memory too. The caller has then seen all its uses finish.
pub(super) unsafe fn free(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let address = unsafe { call.get(0) };
    match hook.blocks.remove(address) {
        Some(block) => ordered::free_block(hook, block, None),
        None => free_if_linear(hook, call, address),
    }
}

/// Any other address is the driver's to free.
pub(super) fn free_if_linear(hook: &'static Hook, call: &Call<'_>, address: u64) -> Result<()> {
    let mut live = hook.linears.live();
    if live.get(&address).is_some_and(|linear| matches!(linear.backing, Backing::Import(_))) {
        return Err(invalid_value());
    }
    let linear = live.remove(&address);
    drop(live);
    match linear {
        None => {
            hook.charges.note_free(address);
            call.forward()
        }
        Some(linear @ Linear { backing: Backing::Driver { .. }, .. }) => {
            call.forward().inspect_err(|_| _ = hook.linears.insert(linear))
        }
        Some(linear) => hook.linears.free(hook, linear),
    }
}

pub(super) unsafe fn export(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let (out, address) = unsafe { (call.get::<*mut [u64; 8]>(0), call.get(1)) };
    let Some(info) = hook.linears.around(address).filter(|_| !out.is_null()) else {
        return call.forward();
    };
    // SAFETY: the handle is writable, and has that size.
    unsafe { out.write_unaligned(Handle::export(hook, info).to_words()) };
    Ok(())
}

pub(super) unsafe fn open(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let (out, words) = unsafe { (call.get::<*mut CUdeviceptr>(0), call.arguments.ipc_handle()) };
    let Some(handle) = Handle::from_words(words).filter(|_| !out.is_null()) else {
        return super::virtual_memory::note_import(call);
    };
    // SAFETY: it is writable.
    unsafe { out.write(handle.open(hook)?) };
    Ok(())
}

pub(super) unsafe fn close(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let (address, mut live) = (unsafe { call.get(0) }, hook.linears.live());
    let closed = match live.get_mut(&address).map(|linear| &mut linear.backing) {
        Some(Backing::Import(import)) => {
            Some(import.close().then(|| live.remove(&address)).flatten())
        }
        _ => None,
    };
    drop(live);
    match closed {
        None => call.forward(),
        Some(None) => Ok(()),
        Some(Some(linear)) => hook.linears.free(hook, linear),
    }
}
