//! The driver as the hook's arenas see it. Their chunks are in the ledger, so they are capped and
//! sleep with everything else.

use std::cell::Cell;
use std::ffi::c_void;

use cuda_core::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUmemAccessDesc, CUmemAllocationProp, CUresult,
};
use cuda_core::{Driver, Result};

use super::Owner;
use crate::failure::{code_of, contain, real};
use crate::hook::{Hook, driver_with};
use crate::sleep::turns;
use crate::tags::Tag;

thread_local! {
    static CREATOR: Cell<(Owner, Option<Tag>)> = const { Cell::new((Owner::OrderedArena, None)) };
}

/// Runs `allocate`, and says whose the chunks are that it maps.
pub(super) fn creating_for<T>(creator: (Owner, Option<Tag>), allocate: impl FnOnce() -> T) -> T {
    let outer = CREATOR.replace(creator);
    let allocated = allocate();
    CREATOR.set(outer);
    allocated
}

/// Each call gives another, which shares no device with the last.
pub(super) fn new() -> Result<Driver> {
    let driver = driver_with(|name| {
        let function = match name {
            "cuMemCreate" => create as *const c_void,
            "cuMemRelease" => release as _,
            "cuMemMap" => map as _,
            "cuMemUnmap" => unmap as _,
            "cuMemSetAccess" => set_access as _,
            "cuMemGetInfo_v2" => memory_info as _,
            "cuDevicePrimaryCtxRetain" => borrow_primary as _,
            "cuDevicePrimaryCtxRelease_v2" => return_primary as _,
            _ => return None,
        };
        Some(function as usize)
    })?;
    // To an arena each cap is a full device, whose processes it would take its time to list.
    driver.set_process_probe(|_| Ok(Vec::new()));
    Ok(driver)
}

fn answer(work: impl FnOnce(&'static Hook) -> Result<()>) -> CUresult {
    contain(|| work(Hook::get()?)).map_or_else(|error| code_of(&error), |()| CUresult::CUDA_SUCCESS)
}

unsafe extern "C" fn create(
    out: &mut u64,
    bytes: usize,
    of: &CUmemAllocationProp,
    _: u64,
) -> CUresult {
    answer(|hook| {
        // SAFETY: an arena's memory is on a device.
        let gpu = hook.gpu(unsafe { of.location.id() })?;
        let creator = CREATOR.get();
        let properties =
            if creator.0 == Owner::LinearArena { gpu.linear_properties() } else { *of };
        let _turn = turns::share(hook);
        *out = hook.ledger().create(gpu, bytes, properties, creator)?;
        Ok(())
    })
}

extern "C" fn release(handle: u64) -> CUresult {
    answer(|hook| hook.ledger().release(handle))
}

extern "C" fn map(
    address: CUdeviceptr,
    bytes: usize,
    offset: usize,
    handle: u64,
    _: u64,
) -> CUresult {
    answer(|hook| hook.ledger().map(address, bytes, offset, handle))
}

unsafe extern "C" fn unmap(address: CUdeviceptr, bytes: usize) -> CUresult {
    // SAFETY: the arena has seen the range's work finish.
    answer(|hook| unsafe { hook.ledger().unmap(address, bytes) })
}

unsafe extern "C" fn set_access(
    address: CUdeviceptr,
    bytes: usize,
    grants: *const CUmemAccessDesc,
    count: usize,
) -> CUresult {
    // SAFETY: the list has that length.
    let grants = unsafe { std::slice::from_raw_parts(grants, count) };
    answer(|hook| hook.ledger().set_access(address, bytes, grants))
}

extern "C" fn memory_info(free: &mut usize, total: &mut usize) -> CUresult {
    answer(|hook| {
        // SAFETY: both are writable.
        unsafe { real!(cuMemGetInfo_v2(free, total))? };
        *free = hook.current_home()?.gpu.account.room().min(*free);
        Ok(())
    })
}

/// The program alone decides how long the context lasts.
extern "C" fn borrow_primary(out: &mut CUcontext, device: CUdevice) -> CUresult {
    answer(|hook| {
        *out = hook.gpu(device)?.device.primary_context()?.as_raw();
        Ok(())
    })
}

extern "C" fn return_primary(_: CUdevice) -> CUresult {
    CUresult::CUDA_SUCCESS
}
