//! Attaching before anything can look the driver up.
//!
//! The initialisers of a program's libraries run before that of a preloaded one, and some of them
//! load the driver. So `dlsym` attaches too. It ends in a jump, since the real one goes by its caller.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        crate::process::watch_exit_on_main_thread();
        crate::children::prepare();
        super::attach_unless_off();
    }
    at_load
};

/// Returns the real `dlsym`.
unsafe extern "C" fn before_lookup(_: *mut c_void, name: *const c_char) -> *mut c_void {
    const FIRST_VERSION: &CStr =
        if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    // SAFETY: `dlsym` takes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    if super::is_driver_function(name) {
        super::attach_unless_off();
        super::notice_second_driver();
    } else if super::is_nvml_function(name) {
        super::attach_unless_off();
    }
    if REAL.load(Relaxed).is_null() {
        // SAFETY: both are C strings.
        let real =
            unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), FIRST_VERSION.as_ptr()) };
        REAL.store(real, Relaxed);
    }
    REAL.load(Relaxed)
}

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        "endbr64",
        "push rdi",
        "push rsi",
        "push rax",
        "call {before}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        before = sym before_lookup,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        "bti c",
        "stp x29, x30, [sp, #-32]!",
        "stp x0, x1, [sp, #16]",
        "bl {before}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "br x16",
        before = sym before_lookup,
    )
}
