use cuda_core::{
    CompileError, Compiler, ComputeCapability, ErrorKind, Grid, KernelAttribute, Program, Result,
    Target,
};
use cuda_test_utils::{require, stream};

use crate::images::{reaches_the_driver, refusing_rig};
use crate::{HOPPER, assert_refused};

const STORE: &str =
    r#"extern "C" __global__ void store(unsigned* out, unsigned value) { *out = value; }"#;

fn ptx_of(compiler: &Compiler, program: Program) -> Result<String> {
    Ok(compiler.compile(&program, Target::ptx(HOPPER))?.ptx().unwrap().to_owned())
}

#[test]
fn the_target_decides_the_format_and_the_architecture() -> Result<()> {
    let (compiler, program) = (compiler!(), Program::new(format!("\u{feff}{STORE}")));
    assert!(compiler.version().major() >= 12);
    let ptx = compiler.compile(&program, Target::ptx(HOPPER).architecture_specific())?;
    assert!(ptx.ptx().unwrap().contains(".target sm_90a"));
    let cubin = compiler.compile(&program, Target::cubin(HOPPER))?;
    assert!(cubin.image().starts_with(b"\x7fELF") && cubin.ptx().is_none());
    let ancient = Target::cubin(ComputeCapability { major: 2, minor: 0 });
    assert_refused(
        compiler.compile(&program, ancient),
        ErrorKind::NotSupported,
        &["9.0", "not for 2.0"],
    );
    Ok(())
}

#[test]
fn the_cubins_of_every_architecture_pass_the_image_check() -> Result<()> {
    let (compiler, rig) = (compiler!(), refusing_rig());
    let program = Program::new(
        r#"__device__ int zeroed[1 << 20];
        __constant__ int table[] = {1, 2};
        extern "C" __global__ void tile(int* out) {
            __shared__ int shared[12000];
            shared[threadIdx.x] = zeroed[*out] + table[*out];
            __syncthreads();
            *out = shared[out[1]];
        }"#,
    );
    let mut generations = compiler.architectures().to_vec();
    generations.dedup_by_key(|architecture| architecture.major);
    for architecture in generations {
        for program in [
            program.clone(),
            program.clone().option("--device-debug"),
            program.clone().option("-rdc=true"),
        ] {
            let cubin = compiler.compile(&program, Target::cubin(architecture))?;
            assert!(reaches_the_driver(&rig, cubin.image()), "{:?}", rig.device().load(&cubin));
        }
    }
    Ok(())
}

#[test]
fn headers_macros_and_options_reach_the_compiler() -> Result<()> {
    let (compiler, folder) = (compiler!(), tempfile::tempdir()?);
    let spaced = folder.path().join("my headers");
    std::fs::create_dir(&spaced)?;
    std::fs::write(spaced.join("disk.h"), "#define DISK 4000\n")?;
    let source = r#"#include "outer.h"
        #include <disk.h>
        static_assert(__cplusplus == 202002L);
        extern "C" __global__ void sum(int* out, float* x) { *out = DISK + INNER + GIVEN; *x = sinf(*x); }"#;
    let program = Program::new(source)
        .header("inner.h", "#error replaced below")
        .header("outer.h", "#include \"inner.h\"")
        .header("inner.h", "#define INNER 300")
        .include_path(&spaced)
        .define("GIVEN", "(20 + 1)")
        .standard(20)
        .fast_math()
        .line_info()
        .max_registers(32);
    let ptx = ptx_of(&compiler, program)?;
    assert!(["4321", "sin.approx", ".loc"].iter().all(|sign| ptx.contains(sign)), "{ptx}");
    Ok(())
}

#[test]
fn a_compile_error_carries_the_log_and_a_success_its_warnings() -> Result<()> {
    let compiler = compiler!();
    let broken = Program::new("\n__global__ void broken() { missing = 1; }").name("broken.cu");
    let error = ptx_of(&compiler, broken).unwrap_err();
    assert!(
        error.downcast_ref::<CompileError>().unwrap().log().contains("broken.cu(2)"),
        "{error}"
    );
    assert_refused::<()>(Err(error), ErrorKind::Compile, &["\"missing\" is undefined"]);

    let careless = Program::new("__global__ void careless() { int unused; }");
    assert!(compiler.compile(&careless, Target::ptx(HOPPER))?.log().contains("never referenced"));
    Ok(())
}

#[test]
fn the_first_compilations_of_a_process_may_run_at_once() {
    cuda_test_utils::isolated(|| {
        let race = || {
            let (compiler, start) = (compiler!(), std::sync::Barrier::new(8));
            let compile = || {
                start.wait();
                compiler.compile(&Program::new(STORE), Target::cubin(HOPPER)).map(drop)
            };
            std::thread::scope(|scope| {
                let threads = [(); 8].map(|()| scope.spawn(compile));
                threads.into_iter().try_for_each(|thread| thread.join().unwrap())
            })
        };
        race().unwrap();
    });
}

#[test]
fn the_toolkits_own_headers_are_found_beside_nvrtc() -> Result<()> {
    let compiler = compiler!();
    let mut roots = compiler.path().unwrap().ancestors().take(3);
    require!(
        roots.any(|root| root.join("include/cuda_fp16.h").is_file()),
        "the toolkit's headers are not installed"
    );
    let source =
        "#include <cuda_fp16.h>\n__global__ void twice(__half* x) { *x = __hadd(*x, *x); }";
    assert!(ptx_of(&compiler, Program::new(source))?.contains("add.f16"));
    Ok(())
}

#[test]
fn a_header_of_the_c_library_is_said_to_be_absent() -> Result<()> {
    let outcome = ptx_of(&compiler!(), Program::new("#include <stdint.h>"));
    assert_refused(outcome, ErrorKind::Compile, &["no stdint.h", "<cuda/std/cstdint>"]);
    Ok(())
}

#[test]
fn blackwell_has_family_targets() -> Result<()> {
    let (compiler, program) = (compiler!(), Program::new(STORE));
    let outcome = compiler.compile(&program, Target::cubin(HOPPER).family_specific());
    assert_refused(outcome, ErrorKind::Compile, &["sm_90f", "compute capability 10.0"]);

    let blackwell = ComputeCapability { major: 10, minor: 0 };
    require!(compiler.architectures().contains(&blackwell), "NVRTC is older than Blackwell");
    let outcome = compiler.compile(&program, Target::ptx(blackwell).family_specific());
    if compiler.version() >= cuda_core::Version::new(12, 9) {
        assert!(outcome?.ptx().unwrap().contains(".target sm_100f"));
    } else {
        assert_refused(outcome, ErrorKind::Compile, &["need NVRTC 12.9"]);
    }
    Ok(())
}

#[test]
fn bad_input_to_the_compiler_is_named() -> Result<()> {
    let compiler = compiler!();
    let store = || Program::new(STORE);
    for (program, kind, phrase) in [
        (store().option("--no-such-option"), ErrorKind::Compile, "--no-such-option"),
        (store().name_expression("absent<int>"), ErrorKind::Compile, "absent"),
        (store().option("-arch=sm_80"), ErrorKind::InvalidArgument, "compute_90"),
        (store().header("a.h", "//\0"), ErrorKind::InvalidArgument, "a.h has a NUL at offset 2"),
        (Program::new("\0"), ErrorKind::InvalidArgument, "program.cu has a NUL"),
    ] {
        assert_refused(ptx_of(&compiler, program), kind, &[phrase]);
    }
    Ok(())
}

#[test]
fn templates_and_namespaced_globals_are_found_by_their_name_expressions() -> Result<()> {
    let stream = stream();
    let device = stream.device();
    let compiler = compiler!(for device);
    let source = "namespace tables { __device__ unsigned base = 40; }
        template <class T, int N> __global__ void offset(T* out) { *out = tables::base + N; }";
    let (kernel, global) = ("offset<unsigned, 2>", "&tables::base");
    let program = Program::new(source).name_expression(kernel).name_expression(global);
    let compiled = compiler.compile(&program, compiler.target_for(device)?)?;
    assert_eq!(compiled.symbol(kernel), Some("_Z6offsetIjLi2EEvPT_"));
    stream.rig().register_kernel("_Z6offsetIjLi2EEvPT_", |launch| {
        let base = launch.read::<u32>(launch.global("_ZN6tables4baseE").unwrap(), 1)[0];
        launch.write(launch.param(0), &[base + 2]);
    });

    let module = device.load(&compiled)?;
    let (mut base, mut out) = (module.global::<u32>(&stream, global)?, stream.zeros::<u32>(1)?);
    stream.fill(&mut base, 100)?;
    let arguments = (&mut out, cuda_core::Indirect(&base));
    // SAFETY: the kernel reads the global, and writes one word.
    unsafe { stream.launch(&module.kernel(kernel)?, Grid::new(1, 1), arguments)? };
    assert_eq!(stream.download(&out)?, [102]);
    Ok(())
}

#[test]
fn a_cubin_keeps_its_launch_bounds_and_shared_memory() -> Result<()> {
    let stream = stream();
    let compiler = compiler!(for stream.device());
    let source = r#"extern "C" __global__ void __launch_bounds__(96) tile(int* out, short, double) {
        __shared__ int shared[1000];
        shared[threadIdx.x] = *out;
        __syncthreads();
        *out = shared[out[1]];
    }"#;
    let target = compiler.target_for(stream.device())?;
    let tile =
        stream.device().load(&compiler.compile(&Program::new(source), target)?)?.kernel("tile")?;
    assert_eq!(tile.attribute(KernelAttribute::MaxThreadsPerBlock)?, 96);
    assert_eq!(tile.attribute(KernelAttribute::StaticSharedBytes)?, 4000);
    assert!(tile.parameter_sizes().is_none_or(|sizes| sizes == [8, 2, 8]));
    Ok(())
}

#[test]
fn a_device_compiles_for_its_own_architecture() -> Result<()> {
    let stream = stream();
    let device = stream.device();
    let compiler = compiler!(for device);
    let own = device.compute_capability()?;
    require!(compiler.architectures().contains(&own), "the device is newer than NVRTC");
    assert_eq!(compiler.target_for(device)?, Target::cubin(own));
    let store = device.compile(&Program::new(STORE))?.kernel("store")?;
    let built_for = store.attribute(KernelAttribute::BinaryArchitecture)?;
    assert_eq!(built_for as u32, own.major * 10 + own.minor);
    let asked = stream.rig().calls().count_of("cuFuncGetParamInfo");
    assert_eq!(asked, store.parameter_sizes().map_or(0, |_| 2), "none should be past the last");
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_folder_whose_name_nvrtc_cannot_be_given_is_refused() -> Result<()> {
    use std::os::unix::ffi::OsStrExt;
    let program = Program::new("").include_path(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    let outcome = compiler!().compile(&program, Target::ptx(HOPPER));
    assert_refused(outcome, ErrorKind::InvalidArgument, &["not UTF-8"]);
    Ok(())
}
