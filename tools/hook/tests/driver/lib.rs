//! The simulator as a shared library, so that a program finds it where it would find the driver.
#![cfg(target_os = "linux")]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};
use std::sync::LazyLock;

use cuda_sys::*;
use cuda_test_utils::sim::Machine;

static MACHINE: LazyLock<Machine> = LazyLock::new(|| Machine::builder().devices(2).build());
static API: LazyLock<DriverApi> = LazyLock::new(|| MACHINE.api());

/// Prints the races and other faults that the simulator has found, and says how many there were.
#[unsafe(no_mangle)]
extern "C" fn simulated_findings() -> usize {
    MACHINE.take_findings().iter().inspect(|finding| eprintln!("{finding}")).count()
}

macro_rules! driver_table {
    ($($slot:literal $base:literal $since:literal
       fn $name:ident($($arg:ident: $ty:ty),*) -> CUresult;)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(non_snake_case)]
        unsafe extern "C" fn $name($($arg: $ty),*) -> CUresult {
            // SAFETY: the caller keeps the driver's rules.
            unsafe { API.$name($($arg),*) }.unwrap_or(CUresult::CUDA_ERROR_NOT_SUPPORTED)
        }
    )*};
}

include!("../../../../cuda-sys/src/generated/driver_functions.rs");
