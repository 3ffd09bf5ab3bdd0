//! Python's lines in the record, and `ferrule_torch` without PyTorch. ci/pytorch has it with.

use std::fs;
use std::process::Output;

use crate::{Host, ferrule_path};

const MODULE: &str = include_str!("../../../hook/python/ferrule_torch.py");
const LIBRARY: &str = "
import ctypes
driver, context = ctypes.CDLL('libcuda.so.1'), ctypes.c_void_p()
def allocate(mebibytes):
    driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), driver.cuCtxSetCurrent(context)
    return driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(mebibytes << 20))
";

/// `gpu` is a library that loads the driver as it is imported, as `torch` does.
fn run_python(host: &Host, run_options: Option<&str>, program: &str) -> (String, String) {
    fs::create_dir_all(host.0.file("site-packages/bin")).unwrap();
    fs::write(host.0.file("site-packages/gpu.py"), LIBRARY).unwrap();
    fs::create_dir_all(host.0.file("site-packages/ferrule_torch")).unwrap();
    fs::write(host.0.file("site-packages/ferrule_torch/__init__.py"), MODULE).unwrap();
    _ = std::os::unix::fs::symlink(ferrule_path(), host.0.file("site-packages/bin/ferrule"));
    fs::write(host.0.file("jöb.py"), program).unwrap();
    let mut command = match run_options {
        Some(options) => host.ferrule(&format!("run {options} python3")),
        None => host.command("python3"),
    };
    let Output { stdout, stderr, .. } =
        command.arg("jöb.py").env("PYTHONPATH", "site-packages").output().unwrap();
    (String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn the_record_names_pythons_lines() {
    let host = Host::new();
    let program = "import gpu\ndef load():\n    pass\n    gpu.allocate(8)\nload()\n";
    assert_eq!(run_python(&host, Some("--record run.pickle"), program).1, "");
    let report = host.succeeds("replay run.pickle");
    assert!(report.contains("allocate from load at ") && report.contains("jöb.py:4"), "{report}");
}

#[test]
fn install_needs_the_module_before_the_driver_or_else_run() {
    let host = Host::new();
    let program = |imports| {
        format!(
            "import {imports}\nferrule_torch.install(cap='16MiB')\nprint(gpu.allocate(8), gpu.allocate(32))"
        )
    };
    let (early, late) = (program("ferrule_torch, gpu"), program("gpu, ferrule_torch"));
    assert_eq!(run_python(&host, None, &early).0, "0 2\n");
    assert_eq!(run_python(&host, Some(""), &late).0, "0 2\n");
    let (printed, said) = run_python(&host, None, &late);
    assert!(printed.is_empty() && said.contains("import ferrule_torch before torch"), "{said}");
}

#[test]
fn a_hook_that_is_loaded_too_late_refuses_a_sleep_and_a_cap() {
    let host = Host::new();
    let library = host.succeeds("hook-path");
    let program = format!(
        "import ctypes, gpu, os\nos.environ['FERRULE_CAP'] = '1GiB'\nreply = ctypes.create_string_buffer(200)\n\
         ctypes.CDLL({:?}).ferrule_hook_command(b'sleep', reply, ctypes.c_size_t(200))\n\
         print(gpu.allocate(8), reply.value.decode())",
        library.trim_end()
    );
    let printed = run_python(&host, None, &program).0;
    assert!(printed.starts_with("801 error: the hook cannot see every call"), "{printed}");
}
