//! The real driver and NVRTC. Where one is absent its tests say so, or fail if it was demanded.

use std::ffi::{CStr, CString, c_void};
use std::io::Write;
use std::{env, ptr};

use cuda_sys::nvrtc::{NvrtcApi, nvrtcResult};
use cuda_sys::{CUdriverProcAddress_flags, CUresult, DriverApi, Symbol, symbols};

const SUCCESS: Result<CUresult, cuda_sys::MissingSymbol> = Ok(CUresult::CUDA_SUCCESS);

/// Unlike `eprintln!`, shows for a test that passes.
fn report(line: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("{test}: {line}\n").as_bytes()).unwrap();
}

fn available<T>(found: Result<T, String>, is_demanded: bool) -> Option<T> {
    let skip = |reason: &String| {
        assert!(!is_demanded, "{reason}");
        cuda_test_utils::skip::<()>(reason);
    };
    found.inspect_err(skip).ok()
}

/// The initialised driver and its version.
fn driver() -> Option<(DriverApi, u32)> {
    let choice = env::var("CUDA_TEST_DRIVER").unwrap_or_default();
    let open = || {
        if choice == "sim" {
            return Err("CUDA_TEST_DRIVER is sim".to_owned());
        }
        let mut version = 0;
        // SAFETY: the installed driver is trusted, and `version` is writable.
        unsafe {
            let api = DriverApi::load().map_err(|error| error.to_string())?;
            assert_eq!(api.cuDriverGetVersion(&mut version), SUCCESS);
            match api.cuInit(0) {
                Ok(CUresult::CUDA_SUCCESS) => Ok((api, version as u32)),
                other => Err(format!("cuInit gave {other:?}")),
            }
        }
    };
    available(open(), choice == "gpu")
}

/// What `cuGetProcAddress` gives for the symbol's base name at `version`, or null.
fn proc_address(api: &DriverApi, symbol: &Symbol, version: u32) -> *const c_void {
    let name = CString::new(symbol.base_name()).unwrap();
    let flags = CUdriverProcAddress_flags::CU_GET_PROC_ADDRESS_LEGACY_STREAM.0.into();
    let mut found = ptr::null_mut();
    // SAFETY: the name is terminated, `found` is writable, and the status is optional.
    let result = unsafe {
        api.cuGetProcAddress_v2(name.as_ptr(), &mut found, version as i32, flags, ptr::null_mut())
    };
    if result == SUCCESS { found } else { ptr::null() }
}

#[test]
fn each_export_is_the_variant_that_the_driver_gives_for_its_version() {
    let Some((api, version)) = driver() else { return };
    let (mut identical, mut indirect, mut unknown, mut faults) = (0, 0, Vec::new(), Vec::new());
    for &symbol in symbols::ALL.iter().filter(|symbol| symbol.since() <= version) {
        let theirs = proc_address(&api, symbol, symbol.since());
        let mut variants = symbols::ALL.iter().filter(|s| s.base_name() == symbol.base_name());
        if theirs.is_null() {
            unknown.push(symbol);
        } else if theirs == api.address(symbol) {
            identical += 1;
        } else if !api.has(symbol) {
            faults.push(format!("{symbol:?} is known to the driver but not exported"));
        } else if let Some(other) = variants.find(|variant| api.address(variant) == theirs) {
            faults.push(format!("{symbol:?} at {} is {other:?}", symbol.since()));
        } else {
            // An export may be a thunk, whose address says nothing.
            indirect += 1;
        }
    }
    report(&format!(
        "CUDA {version}: {identical} identical, {indirect} indirect, unknown {unknown:?}"
    ));
    assert!(faults.is_empty(), "{faults:#?}");
    assert!(unknown.len() * 20 < identical + indirect, "too many are unknown: {unknown:?}");
}

#[test]
fn old_and_new_variants_work_by_export_and_by_proc_address() {
    let Some((exported, version)) = driver() else { return };
    // SAFETY: each function is asked for at the version of its signature.
    let queried = unsafe { DriverApi::from_resolver(|s| proc_address(&exported, s, s.since())) };
    for api in [&exported, &queried] {
        let (mut device, mut seen, mut context) = (-1, -2, ptr::null_mut());
        // SAFETY: every output is writable, and the context is retained while it is used.
        unsafe {
            assert_eq!(api.cuDeviceGet(&mut device, 0), SUCCESS);
            assert_eq!(api.cuDevicePrimaryCtxRetain(&mut context, device), SUCCESS);
            if version >= symbols::cuCtxGetDevice_v2.since() {
                // No context is current, so only the variants that take one can succeed.
                assert_eq!(api.cuCtxSynchronize_v2(context), SUCCESS);
                assert_eq!((api.cuCtxGetDevice_v2(&mut seen, context), seen), (SUCCESS, device));
                seen = -2;
            }
            assert_eq!(api.cuCtxPushCurrent_v2(context), SUCCESS);
            assert_eq!(api.cuCtxSynchronize(), SUCCESS);
            assert_eq!((api.cuCtxGetDevice(&mut seen), seen), (SUCCESS, device));
            assert_eq!(api.cuCtxPopCurrent_v2(&mut context), SUCCESS);
            assert_eq!(api.cuDevicePrimaryCtxRelease_v2(device), SUCCESS);
        }
    }
}

#[test]
fn nvrtc_has_every_function_of_its_version_and_compiles_a_kernel() {
    let path = env::var_os("FERRULE_NVRTC_PATH");
    // SAFETY: the installed NVRTC, or the one named, is trusted.
    let found = unsafe { path.map_or_else(|| NvrtcApi::load(), |path| NvrtcApi::load_from(path)) };
    let is_demanded = env::var_os("FERRULE_REQUIRE_NVRTC").is_some();
    let Some(api) = available(found.map_err(|e| e.to_string()), is_demanded) else { return };

    let ok = Ok(nvrtcResult::NVRTC_SUCCESS);
    let source = c"extern \"C\" __global__ void answer(int *out) { *out = 42; }".as_ptr();
    let (mut major, mut minor, mut size, mut program) = (0, 0, 0, ptr::null_mut());
    let none = ptr::null();
    // SAFETY: outputs are writable, strings are terminated, and `ptx` has the size asked for.
    let ptx = unsafe {
        assert_eq!(api.nvrtcVersion(&mut major, &mut minor), ok);
        assert_eq!(api.nvrtcCreateProgram(&mut program, source, ptr::null(), 0, none, none), ok);
        assert_eq!(api.nvrtcCompileProgram(program, 0, none), ok);
        assert_eq!(api.nvrtcGetPTXSize(program, &mut size), ok);
        let mut ptx = vec![0u8; size];
        assert_eq!(api.nvrtcGetPTX(program, ptx.as_mut_ptr().cast()), ok);
        assert_eq!(api.nvrtcDestroyProgram(&mut program), ok);
        ptx
    };
    let ptx = CStr::from_bytes_until_nul(&ptx).unwrap().to_string_lossy();
    assert!(ptx.contains(".entry answer"), "{ptx}");

    let version = (1000 * major + 10 * minor) as u32;
    let due = cuda_sys::nvrtc::symbols::ALL.iter().filter(|symbol| symbol.since() <= version);
    let missing: Vec<_> = due.filter(|symbol| !api.has(symbol)).collect();
    assert!(missing.is_empty(), "NVRTC {major}.{minor} lacks {missing:?}");
}
