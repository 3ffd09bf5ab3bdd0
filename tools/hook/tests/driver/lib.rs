//! The simulator as a shared library, so that a program finds it where it would find the driver and NVML.
//!
//! `SIMULATED_WITHOUT` is `vmm` or `pools`. With `SIMULATED_GPU`, a folder, the processes that name it
//! share one device of 256 MiB.
#![cfg(target_os = "linux")]

mod neighbours;

use std::env;
use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};
use std::sync::LazyLock;

use cuda_sys::*;
use cuda_test_utils::sim::{Capability, Machine};

const SUCCESS: CUresult = CUresult::CUDA_SUCCESS;
const PER_THREAD: CUstream = std::ptr::without_provenance_mut(2);

static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let builder = Machine::builder().memory(neighbours::memory());
    let builder = builder.devices(if neighbours::folder().is_some() { 1 } else { 2 });
    match env::var("SIMULATED_WITHOUT").as_deref() {
        Ok("vmm") => builder.without(Capability::Vmm).build(),
        Ok("pools") => builder.without(Capability::Pools).build(),
        _ => builder.build(),
    }
});
static API: LazyLock<DriverApi> = LazyLock::new(|| MACHINE.api());

/// Prints the races and other faults that the simulator has found, and says how many there were.
#[unsafe(no_mangle)]
extern "C" fn simulated_findings() -> usize {
    MACHINE.take_findings().iter().inspect(|finding| eprintln!("{finding}")).count()
}

/// What the process holds on all devices.
#[unsafe(no_mangle)]
extern "C" fn simulated_memory() -> usize {
    MACHINE.usage().device_memory
}

/// Fails the call to that function that comes after `skipped` more.
#[unsafe(no_mangle)]
unsafe extern "C" fn simulated_failure(name: *const c_char, skipped: usize, code: CUresult) {
    // SAFETY: it is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    MACHINE.calls().fail_nth_of(&name, skipped, code);
}

/// A function that no table of ours has, with arguments in every place that they can be.
#[unsafe(no_mangle)]
#[allow(non_snake_case, clippy::too_many_arguments)]
unsafe extern "C" fn cuFillWithSum(
    to: u64,
    a: u32,
    b: u32,
    c: u32,
    d: u32,
    e: u32,
    f: u32,
    g: u32,
    h: u32,
    i: u32,
    scale: f32,
) -> CUresult {
    let sum = [a, b, c, d, e, f, g, h, i]
        .iter()
        .zip(1..)
        .map(|(value, weight)| value * weight)
        .sum::<u32>();
    // SAFETY: the simulator checks the address.
    unsafe { cuMemsetD32_v2(to, (sum as f32 * scale) as u32, 1) }
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
unsafe extern "C" fn cuMemAllocAsync_ptsz(
    out: *mut u64,
    bytes: usize,
    stream: CUstream,
) -> CUresult {
    // SAFETY: the caller keeps the driver's rules.
    // uncapped-pool-ok: this is the driver
    unsafe { cuMemAllocAsync(out, bytes, if stream.is_null() { PER_THREAD } else { stream }) }
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
unsafe extern "C" fn cuMemFreeAsync_ptsz(address: u64, stream: CUstream) -> CUresult {
    // SAFETY: the caller keeps the driver's rules.
    unsafe { cuMemFreeAsync(address, if stream.is_null() { PER_THREAD } else { stream }) }
}

/// Answers what the simulator does not: lookups, which must give this library's functions, and arrays.
///
/// # Safety
/// `arguments` points to each of that function's.
unsafe fn instead_of(name: &str, arguments: &[*const c_void]) -> Option<CUresult> {
    // SAFETY: each argument is read as its own type.
    unsafe {
        let word = |position: usize| arguments[position].cast::<usize>().read();
        match name {
            "cuGetProcAddress" | "cuGetProcAddress_v2" => {
                let (name, version) =
                    (CStr::from_ptr(word(0) as _).to_str().ok()?, *arguments[2].cast::<u32>());
                let known = symbols::ALL
                    .iter()
                    .filter(|it| it.base_name() == name && it.since() <= version);
                let address = match name {
                    "cuMemAllocAsync" if word(3) == 2 => cuMemAllocAsync_ptsz as *const c_void,
                    "cuFillWithSum" => cuFillWithSum as _,
                    _ => own_address(known.max_by_key(|it| it.since())?.name()),
                };
                (word(1) as *mut *const c_void).write(address);
                Some(SUCCESS)
            }
            "cuArrayCreate_v2" => {
                let of = &*(word(1) as *const CUDA_ARRAY_DESCRIPTOR);
                Some(cuMemAlloc_v2(
                    word(0) as _,
                    4 * of.NumChannels as usize * of.Width * of.Height,
                ))
            }
            "cuArrayDestroy" => Some(cuMemFree_v2(word(0) as u64)),
            _ => None,
        }
    }
}

macro_rules! driver_table {
    ($($slot:literal $base:literal $since:literal
       fn $name:ident($($arg:ident: $ty:ty),*) -> CUresult;)*) => {
        $(
            #[unsafe(no_mangle)]
            #[allow(non_snake_case)]
            unsafe extern "C" fn $name($($arg: $ty),*) -> CUresult {
                // SAFETY: the caller keeps the driver's rules.
                unsafe {
                    instead_of(stringify!($name), &[$((&raw const $arg).cast()),*]).unwrap_or_else(|| {
                        let _visit = neighbours::Visit::begin($base);
                        API.$name($($arg),*).unwrap_or(CUresult::CUDA_ERROR_NOT_SUPPORTED)
                    })
                }
            }
        )*

        fn own_address(name: &str) -> *const c_void {
            match name {
                $(stringify!($name) => $name as _,)*
                _ => std::ptr::null(),
            }
        }
    };
}

include!("../../../../cuda-sys/src/generated/driver_functions.rs");
