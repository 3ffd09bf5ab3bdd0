//! `cuGetProcAddress`, which gives another function for one name by the version and the flags.

use std::ffi::{CStr, c_char, c_int, c_void};

use cuda_core::Result;
use cuda_core::driver::sys::{CUDA_VERSION, CUdriverProcAddress_flags, symbols};

use super::{Call, thunk_for};
use crate::attach::thunks;
use crate::control::{COMMAND_SYMBOL, command_in_c};

pub(super) unsafe fn wrap(call: &Call<'_>) -> Result<()> {
    // SAFETY: both versions begin with these arguments.
    let (name, out, version, flags) = unsafe {
        (
            call.get::<*const c_char>(0),
            call.get::<*mut usize>(1),
            call.get::<c_int>(2),
            call.get::<u64>(3),
        )
    };
    if name.is_null() || out.is_null() {
        return call.forward();
    }
    // SAFETY: the name is a C string, and the result is writable.
    let (name, out) = unsafe { (CStr::from_ptr(name), || &mut *out) };
    if name == COMMAND_SYMBOL {
        *out() = command_in_c as *const c_void as usize;
        return Ok(());
    }
    call.forward()?;
    let (address, name) = (*out(), name.to_string_lossy());
    if address == 0 || (thunks::address(0)..thunks::address(thunks::COUNT)).contains(&address) {
        return Ok(());
    }
    let versions =
        symbols::ALL.iter().filter(|it| it.base_name() == name && it.since() <= version as u32);
    let mut exported =
        versions.max_by_key(|it| it.since()).map_or(&*name, |it| it.name()).to_owned();
    // A driver that is newer than the hook may have a newer version of the function.
    if version as u32 > CUDA_VERSION {
        _ = call.forward_with(2, CUDA_VERSION as usize);
        if *out() != address {
            exported = format!("{name}_newer");
        }
        call.forward()?;
    }
    let per_thread = CUdriverProcAddress_flags::CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    if flags & u64::from(per_thread.0) != 0 {
        exported.push_str("_ptsz");
    }
    *out() = thunk_for(&exported, address);
    Ok(())
}
