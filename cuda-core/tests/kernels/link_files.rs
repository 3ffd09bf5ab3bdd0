//! Linking what other tools have made. `objects/build` says how the objects were.

use cuda_core::{Compiled, Compiler, ComputeCapability, ErrorKind, Grid, Program, Result, Target};
use cuda_test_utils::{require, stream};
use rstest::rstest;

use crate::linking::{CALLEE, CALLER, Form, KERNEL, apply_on_device, pair, unit};
use crate::{HOPPER, assert_refused};

/// Two objects in one, compressed with Zstandard. The second defines `triple`.
const MERGED: &[u8] = include_bytes!("objects/merged.o");
const LZ4: &[u8] = include_bytes!("objects/lz4.o");
const LTO: &[u8] = include_bytes!("objects/lto.o");

fn position(bytes: &[u8], wanted: &[u8]) -> usize {
    bytes.windows(wanted.len()).position(|it| it == wanted).unwrap()
}

/// An object whose section of device code has another name.
fn renamed(name: &[u8; 14]) -> Vec<u8> {
    let mut object = LZ4.to_vec();
    while let Some(at) = object.windows(14).position(|it| it == b"__nv_relfatbin") {
        object[at..at + 14].copy_from_slice(name);
    }
    object
}

fn archive(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut bytes = b"!<arch>\n".to_vec();
    for (name, member) in members {
        let (name, size) = (format!("{name}/"), member.len());
        bytes.extend(format!("{name:<16}{0:<12}{0:<6}{0:<6}{1:<8}{size:<10}`\n", 0, 644).bytes());
        bytes.extend(*member);
        bytes.resize(bytes.len().next_multiple_of(2), b'\n');
    }
    bytes
}

fn library() -> Vec<u8> {
    archive(&[("notes.txt", b"odd"), ("host.o", &renamed(b".only_for_host")), ("merged.o", MERGED)])
}

fn fatbin() -> Vec<u8> {
    let start = position(LZ4, &0xba55_ed50u32.to_le_bytes());
    let size = u64::from_le_bytes(LZ4[start + 8..start + 16].try_into().unwrap());
    LZ4[start..start + 16 + size as usize].to_vec()
}

fn link(compiler: &Compiler, caller: &Compiled, name: &str, file: &[u8]) -> Result<Compiled> {
    compiler.linker(Target::cubin(HOPPER)).unit(caller).file(name, file).link()
}

#[rstest]
fn a_kernel_calls_a_function_from_a_saved_unit_of_any_form(
    #[values(Target::lto, Target::cubin, Target::ptx)] ours: Form,
    #[values(Target::lto, Target::cubin, Target::ptx)] theirs: Form,
) -> Result<()> {
    let stream = stream();
    let device = stream.device();
    let (compiler, own) = (linking_compiler!(for device), device.compute_capability()?);
    require!(compiler.architectures().contains(&own), "the device is newer than NVRTC");
    let caller = unit(&compiler, ours(own), "caller.cu", CALLER)?;
    let saved = unit(&compiler, theirs(own), "callee.cu", CALLEE)?.image().to_vec();
    let linked = compiler.linker(Target::cubin(own)).file("saved", &saved).unit(&caller).link()?;
    apply_on_device(&stream, &linked)
}

#[rstest]
#[case::merged(MERGED.to_vec())]
#[case::lz4(LZ4.to_vec())]
#[case::fatbin(fatbin())]
#[case::archive(library())]
#[case::lto(archive(&[("lto.o", LTO)]))]
fn a_kernel_calls_a_function_that_nvcc_packed(
    #[case] file: Vec<u8>,
    #[values(Target::lto, Target::cubin)] form: Form,
) -> Result<()> {
    let stream = stream();
    let compiler = linking_compiler!(for stream.device());
    require!(stream.device().compute_capability()? == HOPPER, "the objects are for Hopper");
    require!(compiler.version().major() >= 13, "the objects are CUDA 13's");
    let caller = unit(&compiler, form(HOPPER), "caller.cu", CALLER)?;
    apply_on_device(&stream, &link(&compiler, &caller, "theirs", &file)?)
}

#[rstest]
fn a_symbol_that_a_file_defines_too_is_named_with_both_units(
    #[values(Target::lto, Target::cubin, Target::ptx)] form: Form,
) -> Result<()> {
    let compiler = linking_compiler!();
    let [caller, callee] = pair(&compiler, form(HOPPER))?;
    let ptx = unit(&compiler, Target::ptx(HOPPER), "x.cu", CALLEE)?;
    for (file, owner) in
        [(&library()[..], "theirs(merged.o)"), (LZ4, "theirs"), (ptx.image(), "theirs")]
    {
        let linker = compiler.linker(Target::cubin(HOPPER)).unit(&caller).unit(&callee);
        let phrase = format!("triple is defined twice, in callee.cu and in {owner}");
        assert_refused(linker.file("theirs", file).link(), ErrorKind::Compile, &[&phrase]);
    }
    Ok(())
}

#[test]
fn lto_code_links_with_a_library_whose_names_cuda_has_too() -> Result<()> {
    let compiler = linking_compiler!();
    let [caller, callee] = pair(&compiler, Target::lto(HOPPER))?;
    let library = |names: &[&str]| {
        let define = |name| format!(".visible .func {name}() {{ ret; }}\n");
        let functions = String::from_iter(names.iter().map(define));
        format!(".version 8.0\n.target sm_90\n.address_size 64\n{functions}")
    };
    let linker = compiler.linker(Target::cubin(HOPPER)).unit(&caller).unit(&callee);
    let odd = library(&["class", "sinf", "a$b", "plain"]);
    assert!(linker.clone().ptx("odd.ptx", &odd).link()?.symbol(KERNEL).is_some());
    let clashing = library(&["class", "sinf", "triple"]);
    assert_refused(linker.ptx("odd.ptx", &clashing).link(), ErrorKind::Compile, &["twice"]);
    Ok(())
}

#[rstest]
fn units_of_one_name_are_told_apart(
    #[values(Target::lto, Target::cubin)] form: Form,
) -> Result<()> {
    let compiler = linking_compiler!();
    let callee = compiler.compile(&Program::new(CALLEE).relocatable(), form(HOPPER))?;
    let outcome = compiler.linker(Target::cubin(HOPPER)).unit(&callee).unit(&callee).link();
    assert_refused(outcome, ErrorKind::Compile, &["program.cu (unit 1)", "program.cu (unit 2)"]);
    Ok(())
}

#[test]
fn a_file_that_cannot_be_linked_is_refused_with_the_reason() -> Result<()> {
    let compiler = linking_compiler!();
    let [caller, callee] = pair(&compiler, Target::cubin(HOPPER))?;
    let ampere = Target::cubin(ComputeCapability { major: 8, minor: 0 });
    let older = unit(&compiler, ampere, "older.cu", CALLEE)?;
    let finished =
        compiler.compile(&Program::new("__global__ void idle() {}"), Target::cubin(HOPPER))?;
    for (file, phrase) in [
        (older.image(), "it is for sm_80"),
        (finished.image(), "a finished cubin"),
        (&renamed(b".nv_fatbin\0\0\0\0"), "nvcc -dc"),
        (&renamed(b".only_for_host"), "no device code"),
        (&archive(&[]), "no device code"),
        (b"!<thin>\n", "thin archive"),
    ] {
        let outcome = link(&compiler, &caller, "theirs", file);
        assert_refused(outcome, ErrorKind::InvalidArgument, &["theirs", phrase]);
    }
    let outcome = compiler.linker(ampere).file("theirs", LZ4).link();
    assert_refused(outcome, ErrorKind::InvalidArgument, &["sm_90, compute_90, and none for sm_80"]);
    let source = link(&compiler, &caller, "callee.cu", CALLEE.as_bytes());
    assert_refused(source, ErrorKind::Compile, &["callee.cu", "must be compiled first"]);
    link(&compiler, &caller, "callee.cubin", callee.image()).map(drop)
}

#[test]
fn a_truncated_file_is_an_error_and_later_links_work() -> Result<()> {
    let compiler = linking_compiler!();
    let [caller, callee] = pair(&compiler, Target::cubin(HOPPER))?;
    for file in [MERGED.to_vec(), archive(&[("lz4.o", LZ4)]), fatbin(), callee.image().to_vec()] {
        for len in (0..file.len()).step_by(7) {
            let error = link(&compiler, &caller, "theirs", &file[..len]).unwrap_err();
            assert!(error.to_string().contains("theirs"), "{len} bytes: {error}");
        }
    }
    link(&compiler, &caller, "whole", callee.image()).map(drop)
}

#[test]
fn random_damage_never_panics_a_reader() -> Result<()> {
    let compiler = linking_compiler!();
    let (mut random, mut read) = (fastrand::Rng::with_seed(9), 0);
    let files = [MERGED.to_vec(), LZ4.to_vec(), LTO.to_vec(), library(), fatbin()];
    for file in files.iter().cycle().take(3000) {
        let mut damaged = file.clone();
        // Most of the sizes and offsets are in the first header, the fatbin's, and the last table.
        let packed = position(file, &0xba55_ed50u32.to_le_bytes());
        let parts = [0..file.len(), 0..200, packed..packed + 200, file.len() * 7 / 8..file.len()];
        for _ in 0..random.usize(1..4) {
            let part = random.choice(&parts).unwrap().clone();
            let values = [0, 1, b'9', 0x7f, 0xff, random.u8(..)];
            let value = random.choice(values).unwrap();
            let run = damaged[random.usize(part)..].iter_mut().take(1 << random.u32(..4));
            run.for_each(|byte| *byte = value);
        }
        // The second unit ends the link once the first has been read.
        let linker = compiler.linker(Target::cubin(HOPPER)).file("theirs", &damaged);
        let error = linker.file("empty.a", b"!<arch>\n").link().unwrap_err().to_string();
        assert!(error.contains("theirs") || error.contains("empty.a"), "{error}");
        read += usize::from(error.contains("empty.a"));
    }
    assert!((300..2700).contains(&read), "{read} were read");
    Ok(())
}

#[rstest]
fn a_kernel_names_cu_tensor_map(#[values("<cuda.h>", "\"cuda.h\"")] header: &str) -> Result<()> {
    const KERNEL: &str = r#"extern "C" __global__ void first(
        char pad, const __grid_constant__ CUtensorMap map, unsigned long long* out)
        { *out = map.opaque[0] + sizeof(map); }"#;
    let stream = stream();
    let compiler = compiler!(for stream.device());
    let target = compiler.target_for(stream.device())?;
    let bare = compiler.compile(&Program::new(KERNEL), target);
    assert_refused(bare, ErrorKind::Compile, &["#include <cuda.h>"]);
    let own = Program::new(format!("#include {header}\nstatic_assert(OWN, \"\");"));
    compiler.compile(&own.header("cuda.h", "#define OWN 1"), target)?;

    let program = Program::new(format!("#include {header}\n#include {header}\n{KERNEL}"));
    stream.rig().register_kernel("first", |launch| {
        launch.write(launch.param(2), &[launch.param::<[u64; 16]>(1)[0] + 128]);
    });
    let first = stream.device().load(&compiler.compile(&program, target)?)?.kernel("first")?;
    let mut out = stream.zeros::<u64>(1)?;
    // SAFETY: the kernel reads the map's first word as a number, and writes one.
    unsafe { stream.launch(&first, Grid::new(1, 1), (0u8, [5u64; 16], &mut out))? };
    assert_eq!(stream.download(&out)?, [133]);
    Ok(())
}
