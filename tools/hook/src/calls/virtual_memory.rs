//! The program's own virtual memory. What it creates on the host, or imports, keeps the driver's handle.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cuda_core::Result;
use cuda_core::driver::sys::{
    CUarrayMapInfo, CUmemAccessDesc, CUmemAllocationProp, CUmemLocationType, CUmemOperationType,
};

use super::Call;
use crate::hook::Hook;
use crate::memory::{Ledger, Owner};
use crate::record::{self, Note};
use crate::sleep::turns;
use crate::{lock, tags};

static HAS_IMPORTED: AtomicBool = AtomicBool::new(false);
/// By address.
static NOTES: Mutex<BTreeMap<u64, Note>> = Mutex::new(BTreeMap::new());

/// Whether the program has ever had the driver import another's memory.
pub(crate) fn has_imported() -> bool {
    HAS_IMPORTED.load(Relaxed)
}

pub(super) fn note_import(call: &Call<'_>) -> Result<()> {
    call.forward().inspect(|()| HAS_IMPORTED.store(true, Relaxed))
}

pub(super) unsafe fn import(_: &'static Hook, call: &Call<'_>) -> Result<()> {
    note_import(call)
}

pub(super) unsafe fn create(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: here and in each handler, these are the function's arguments. A device's location has an ID.
    let (out, bytes, properties, gpu) = unsafe {
        let (out, of) =
            (call.get::<*mut u64>(0), call.get::<*const CUmemAllocationProp>(2).as_ref());
        let is_on_device = |it: &&CUmemAllocationProp| {
            it.location.type_ == CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE
        };
        let of = of.filter(is_on_device).filter(|_| !out.is_null() && call.get::<u64>(3) == 0);
        let Some((of, Ok(gpu))) = of.map(|of| (*of, hook.gpu(of.location.id()))) else {
            return call.forward();
        };
        (out, call.get::<usize>(1), of, hook.note_use(gpu))
    };
    let handle = hook.with_room((gpu, bytes), &call.site, || {
        let _turn = turns::share(hook);
        hook.ledger().create(gpu, bytes, properties, (Owner::Program, tags::current()))
    })?;
    // SAFETY: it is writable.
    unsafe { out.write(handle) };
    Ok(())
}

pub(super) unsafe fn release(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let handle = unsafe { call.get(0) };
    if Ledger::is_ours(handle) { hook.ledger().release(handle) } else { call.forward() }
}

pub(super) unsafe fn map(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let (address, bytes, offset, handle) =
        unsafe { (call.get(0), call.get(1), call.get(2), call.get(3)) };
    if !Ledger::is_ours(handle) {
        return call.forward();
    }
    let mut ledger = hook.ledger();
    ledger.map(address, bytes, offset, handle)?;
    let gpu = ledger.gpu_of(handle)?;
    drop(ledger);
    if let Some(note) = Note::new(gpu, address, bytes, &call.site) {
        lock(&NOTES).insert(address, note);
    }
    Ok(())
}

pub(super) unsafe fn unmap(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above. The program has seen the range's work finish.
    let (address, bytes) = unsafe {
        let (address, bytes) = (call.get::<u64>(0), call.get::<usize>(1));
        hook.ledger().unmap(address, bytes)?;
        (address, bytes as u64)
    };
    if record::is_kept() {
        lock(&NOTES).retain(|start, _| !(address..address + bytes).contains(start));
    }
    Ok(())
}

pub(super) unsafe fn set_access(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above. The list has that length.
    unsafe {
        let grants = call.get::<*const CUmemAccessDesc>(2);
        if grants.is_null() {
            return call.forward();
        }
        hook.ledger().set_access(
            call.get(0),
            call.get(1),
            std::slice::from_raw_parts(grants, call.get(3)),
        )
    }
}

pub(super) unsafe fn retain(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above. The result is writable.
    unsafe {
        let out = call.get::<*mut u64>(0);
        let retained = (!out.is_null()).then(|| hook.ledger().retain(call.get(1))).flatten();
        retained.map_or_else(|| call.forward(), |handle| handle.map(|handle| out.write(handle)))
    }
}

pub(super) unsafe fn properties(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    match unsafe { call.get(1) } {
        ours if Ledger::is_ours(ours) => {
            hook.ledger().lend(ours, |it| call.forward_with(1, it as usize))
        }
        _ => call.forward(),
    }
}

/// For a function that gives the handle at `POSITION` to another process or device.
pub(super) unsafe fn share_handle<const POSITION: usize>(
    hook: &'static Hook,
    call: &Call<'_>,
) -> Result<()> {
    // SAFETY: as above.
    match unsafe { call.get(POSITION) } {
        ours if Ledger::is_ours(ours) => {
            hook.ledger().share(ours, |it| call.forward_with(POSITION, it as usize))
        }
        _ => call.forward(),
    }
}

/// For one that does so with the address at `POSITION`, and the size after it.
pub(super) unsafe fn share_range<const POSITION: usize>(
    hook: &'static Hook,
    call: &Call<'_>,
) -> Result<()> {
    call.forward()?;
    // SAFETY: as above.
    unsafe { hook.ledger().share_range(call.get(POSITION), call.get(POSITION + 1)) };
    Ok(())
}

/// Memory behind an array has no address to be saved from.
pub(super) unsafe fn map_arrays(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above. The list has that length, and each mapping in it names a handle.
    unsafe {
        let list = call.get::<*const CUarrayMapInfo>(0);
        if list.is_null() {
            return call.forward();
        }
        let mut list = std::slice::from_raw_parts(list, call.get::<u32>(1) as usize).to_vec();
        for entry in &mut list {
            let handle = &mut entry.memHandle.memHandle;
            if entry.memOperationType == CUmemOperationType::CU_MEM_OPERATION_TYPE_MAP
                && Ledger::is_ours(*handle)
            {
                hook.ledger().share(*handle, |drivers| {
                    *handle = drivers;
                    Ok(())
                })?;
            }
        }
        call.forward_with(0, list.as_mut_ptr() as usize)
    }
}
