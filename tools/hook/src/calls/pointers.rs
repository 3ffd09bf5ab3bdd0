//! Questions about an address. What stands in for `cuMemAlloc`'s memory must look like it.

use std::ffi::c_void;

use cuda_core::Result;
use cuda_core::driver::sys::CUpointer_attribute as Attribute;

use super::Call;
use crate::hook::Hook;
use crate::memory::LinearInfo;

pub(super) unsafe fn address_range(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: here and in each handler, these are the function's arguments. Each result may be null.
    unsafe {
        let Some(info) = hook.linears.around(call.get(2)) else { return call.forward() };
        for (position, value) in [info.address, info.bytes as u64].into_iter().enumerate() {
            if let Some(out) = call.get::<*mut u64>(position).as_mut() {
                *out = value;
            }
        }
    }
    Ok(())
}

/// Corrects what the driver has written at `out` for the mapping.
unsafe fn correct(info: &LinearInfo, attribute: Attribute, out: *mut c_void) {
    let wide = match attribute {
        Attribute::CU_POINTER_ATTRIBUTE_CONTEXT => info.context as u64,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => info.address,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE => info.bytes as u64,
        // Caches of registrations go by it, so no two allocations may share one.
        Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID => info.serial | 1 << 62,
        Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => {
            // SAFETY: the driver has written a false there, of at least one byte.
            return unsafe { out.cast::<u8>().write(1) };
        }
        _ => return,
    };
    // SAFETY: each of those is 64 bits wide.
    unsafe { out.cast::<u64>().write_unaligned(wide) };
}

pub(super) unsafe fn attribute(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above.
    unsafe {
        if let Some(info) = hook.linears.around(call.get(2)) {
            correct(&info, call.get(1), call.get(0));
        }
    }
    Ok(())
}

pub(super) unsafe fn attributes(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    call.forward()?;
    // SAFETY: as above. The driver has just read both lists.
    unsafe {
        if let Some(info) = hook.linears.around(call.get(3)) {
            let (attributes, outs) =
                (call.get::<*const Attribute>(1), call.get::<*const *mut c_void>(2));
            for index in 0..call.get::<u32>(0) as usize {
                correct(&info, attributes.add(index).read(), outs.add(index).read());
            }
        }
    }
    Ok(())
}

/// Its one attribute is set before a network card is given the memory. A mapping needs no such setting.
pub(super) unsafe fn set_attribute(hook: &'static Hook, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    let (attribute, address) = unsafe { (call.get::<Attribute>(1), call.get(2)) };
    match hook.linears.around(address) {
        Some(info) if attribute == Attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS => {
            hook.ledger().share_range(info.address, info.bytes);
            Ok(())
        }
        _ => call.forward(),
    }
}
