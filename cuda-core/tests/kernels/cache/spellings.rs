//! However a program reaches a header or the clock, it never gets old code.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use cuda_core::{Program, Result, Target};
use cuda_test_utils::require;
use rstest::rstest;

use super::Outcome::{Bypass, Hit, Miss};
use super::{Cached, storing};
use crate::HOPPER;

const CAT: &str = "#define CAT(a, b) PASTE(a, b)\n#define PASTE(a, b) a##b\n";

fn define_value(header: &Path, value: u32) {
    fs::write(header, format!("#define VALUE {value}\n")).unwrap();
}

fn with_options(prelude: &str, options: &[&str], root: &Path) -> Program {
    let options = options.iter().map(|option| option.replace('@', root.to_str().unwrap()));
    options.fold(storing(prelude).include_path(root), Program::option)
}

/// `@` in an option stands for the folder of headers.
#[rstest]
#[case::digraph("%:include <value.h>", &[])]
#[case::trigraph("??=include <value.h>", &["--std=c++14"])]
#[case::trigraph_splice("#inc??/\nlude <value.h>", &["--std=c++14"])]
#[case::splice("#inc\\\nlude <val\\\r\nue.h>", &[])]
#[case::comments("/*\n*/ #/*\n*/include/*\n*/<value.h>", &[])]
#[case::carriage_return("#include\r<value.h>", &[])]
#[case::next("#include_next <value.h>", &[])]
#[case::macro_after_an_empty_one("#define E\n#define M <value.h>\n#include E M", &[])]
#[case::macro_and_more("#include M and more", &["-DM=<value.h>"])]
#[case::pasted("#define M(a, b) <a##b.h>\n#include M(val, ue)", &[])]
#[case::pre_include("", &["-include", "value.h"])]
#[case::front_end_option("", &["-Xcudafe=--preinclude=@/value.h"])]
fn an_edited_header_is_seen(#[case] prelude: &str, #[case] options: &[&str]) -> Result<()> {
    let cached = Cached::new(compiler!())?;
    let root = cached.scratch.path();
    let program = with_options(prelude, options, root);
    for value in [771_001, 771_002] {
        define_value(&root.join("value.h"), value);
        assert_ne!(cached.compile(&program, value), Hit);
    }
    Ok(())
}

/// Stores 771002 if the `#if` that ends `prelude` holds, and else 771001.
fn branching(prelude: &str) -> String {
    format!("{CAT}{prelude}\n#define VALUE 771002\n#else\n#define VALUE 771001\n#endif")
}

#[rstest]
#[case::by_a_macro("#define M <flag.h>\n#if __has_include(M)", &[])]
#[case::by_a_quoted_macro("#define M \"flag.h\"\n#if __has_include(M)", &[])]
#[case::by_an_option("#if __has_include(M)", &["-DM=<flag.h>"])]
#[case::in_an_option("#if HAS", &["-D", "HAS=__has_include(<flag.h>)"])]
#[case::comment("#if __has_include(/**/<flag.h>)", &[])]
#[case::after_a_long_comment("#if /*\n*/ __has_include(<flag.h>)", &[])]
#[case::after_slashes("#if __has_include(<a//b.h>) || __has_include(M)", &["-DM=<flag.h>"])]
#[case::digraph("%:if __has_include(<flag.h>)", &[])]
#[case::renamed("#define HAS __has_include\n#if HAS(M)", &["-DM=<flag.h>"])]
#[case::wrapped("#define HAS(x) __has_include(x)\n#if HAS(M)", &["-DM=<flag.h>"])]
#[case::wrapped_twice(
    "#define A(x) B(x)\n#define B(x) __has_include(x)\n#if A(M)",
    &["-DM=<flag.h>"]
)]
#[case::parameter("#define HAS(x) __has_include(<x.h>)\n#if HAS(flag)", &[])]
#[case::stringified("#define HAS(x) __has_include(#x)\n#if HAS(flag.h)", &[])]
#[case::macro_in_the_name("#define HAS __has_include(<other.h>)\n#if HAS", &["-Dother=flag"])]
#[case::pasted("#if CAT(__has_, include)(M)", &["-DM=<flag.h>"])]
#[case::pasted_from_options("#if CAT(A, B)(M)", &["-DM=<flag.h>", "-DA=__h", "-DB=as_include"])]
#[case::pasted_in_an_open_list("#if OPEN __has_, include)(M)", &["-DM=<flag.h>", "-DOPEN=CAT("])]
#[case::pasted_after_a_bracket(
    "#define SECOND(a, b, c) b##c\n#if SECOND(\")\" /* ) */, __has_inc, lude)(M)",
    &["-DM=<flag.h>"]
)]
fn a_header_that_appears_or_goes_is_seen(
    #[case] prelude: &str,
    #[case] options: &[&str],
) -> Result<()> {
    let cached = Cached::new(compiler!())?;
    let root = cached.scratch.path();
    let program = with_options(&branching(prelude), options, root);
    cached.compile(&program, 771_001);
    fs::write(root.join("flag.h"), "")?;
    cached.compile(&program, 771_002);
    fs::remove_file(root.join("flag.h"))?;
    cached.compile(&program, 771_001);
    Ok(())
}

#[rstest]
#[case::outside_a_directive("constexpr int VALUE = 771001 + __has_include(<flag.h>);")]
#[case::in_an_argument(
    "#define ADD(x) 771001 + x\nconstexpr int VALUE = ADD(__has_include(<flag.h>));"
)]
fn a_question_in_the_code_is_seen(#[case] prelude: &str) -> Result<()> {
    let cached = Cached::new(compiler!())?;
    let program = storing(prelude).include_path(cached.scratch.path());
    cached.compile(&program, 771_001);
    fs::write(cached.scratch.path().join("flag.h"), "")?;
    cached.compile(&program, 771_002);
    Ok(())
}

#[test]
fn a_folder_that_a_name_passes_through_is_seen() -> Result<()> {
    let cached = Cached::new(compiler!())?;
    let root = cached.scratch.path();
    fs::write(root.join("flag.h"), "")?;
    let prelude = branching("#include <flag.h>\n#if __has_include(<way/../flag.h>)");
    let program = storing(&prelude).include_path(root);
    cached.compile(&program, 771_001);
    fs::create_dir(root.join("way"))?;
    cached.compile(&program, 771_002);
    Ok(())
}

#[rstest]
#[case(storing("__device__ char when[] = __TIME__;"))]
#[case(storing("__device__ char when[] = __DA\\\nTE__;"))]
#[case(storing("__device__ char when[] = /* // */ __TIME__;"))]
#[case(storing("__device__ char when[] = WHEN;").define("WHEN", "__DATE__"))]
#[case(storing(&format!("{CAT}__device__ char when[] = CAT(__TI, ME__);")))]
#[case(storing(&format!("{CAT}__device__ char when[] = CAT(CAT(_, _), CAT(DATE, __));")))]
#[case(storing("#include \"when.h\"").header("when.h", "__device__ char when[] = __TIME__;"))]
#[case(storing("template <int> __global__ void at() {}").name_expression("at<__TIME__[7]>"))]
fn a_program_that_reads_the_clock_is_not_cached(#[case] program: Program) -> Result<()> {
    let cached = Cached::new(compiler!())?;
    assert_eq!(cached.compile(&program.define("VALUE", 771_001), 771_001), Bypass);
    Ok(())
}

#[rstest]
#[case::guarded(
    "#ifndef __has_include\n#define __has_include(x) 0\n#endif // __has_include\n\
     #if defined(__has_include) && __has_include ( \"flag.h\" )"
)]
#[case::wrapped("#define HAS(x) __has_include(x)\n#if HAS(<flag.h>)")]
#[case::in_a_macro("#define HAS __has_include(<flag.h>)\n#if HAS")]
#[case::beside_comments("// Not __TIME__, nor #include NAME.\n#if __has_include(<flag.h>)")]
#[case::beside_pasting(
    "template <class D, class A, class T, class E> __device__ void f(D, A, T, E);\n\
     __device__ int CAT(x, _);\n\
     #if __has_include(<flag.h>)"
)]
fn ordinary_spellings_are_cached(#[case] prelude: &str) -> Result<()> {
    let cached = Cached::new(compiler!())?;
    let program = storing(&branching(prelude)).include_path(cached.scratch.path());
    assert_eq!([(); 2].map(|()| cached.compile(&program, 771_001)), [Miss, Hit]);
    fs::write(cached.scratch.path().join("flag.h"), "")?;
    assert_eq!([(); 2].map(|()| cached.compile(&program, 771_002)), [Miss, Hit]);
    Ok(())
}

#[rstest]
fn the_toolkits_headers_are_cached_beside_a_folder_of_the_users(
    #[values("mma.h", "cuda/std/cstdint", "cub/warp/warp_reduce.cuh")] header: &str,
) -> Result<()> {
    let cached = Cached::new(compiler!())?;
    define_value(&cached.scratch.path().join("value.h"), 771_001);
    let program = storing(&format!("#include <{header}>\n#include <value.h>"));
    let program = program.include_path(cached.scratch.path());
    let first = cached.compiler.compile(&program, Target::ptx(HOPPER));
    require!(first.is_ok(), "the toolkit's headers are not installed");
    assert_eq!(cached.compile(&program, 771_001), Hit);
    Ok(())
}

#[test]
fn another_toolkits_headers_are_cached() -> Result<()> {
    let cached = Cached::new(compiler!())?;
    let root = cached.scratch.path();
    let text = "#define NAME <detail/value.h>\n#include NAME\n#define PIECES __ TIME";
    fs::write(root.join("cuda_fp16.h"), text)?;
    // The name in the macro is found in a folder of the user's.
    let header = root.join("own/detail/value.h");
    fs::create_dir_all(header.parent().unwrap())?;
    let program =
        storing("#include <cuda_fp16.h>").include_path(root).include_path(root.join("own"));
    for value in [771_001, 771_002] {
        define_value(&header, value);
        assert_eq!([(); 2].map(|()| cached.compile(&program, value)), [Miss, Hit]);
    }
    Ok(())
}

/// Thrust names the headers of its back ends by macros.
#[test]
fn a_header_that_the_toolkit_names_by_a_macro_is_seen() -> Result<()> {
    let cached = Cached::new(compiler!())?;
    let root = cached.scratch.path();
    let header = root.join("own/detail/iter_swap.h");
    fs::create_dir_all(header.parent().unwrap())?;
    define_value(&header, 771_001);
    let prelude = "#include <thrust/detail/config.h>\n\
        #undef __THRUST_HOST_SYSTEM_ROOT\n#define __THRUST_HOST_SYSTEM_ROOT own\n\
        #undef __THRUST_DEVICE_SYSTEM_ROOT\n#define __THRUST_DEVICE_SYSTEM_ROOT own\n\
        #include <thrust/system/detail/adl/iter_swap.h>";
    // What this one includes needs a host compiler.
    let program = storing(prelude).header("thrust/system/detail/sequential/iter_swap.h", "");
    let program = program.include_path(root);
    let first = cached.compiler.compile(&program, Target::ptx(HOPPER));
    require!(first.is_ok(), "Thrust is not installed");
    define_value(&header, 771_002);
    cached.compile(&program, 771_002);
    Ok(())
}

#[test]
fn a_header_that_changes_and_changes_back_during_a_compilation_is_seen() -> Result<()> {
    let cached = Cached::new(compiler!())?;
    let root = cached.scratch.path();
    let replace = |value| {
        define_value(&root.join("next"), value);
        fs::rename(root.join("next"), root.join("value.h")).unwrap();
    };
    replace(771_001);
    let program = |number| storing("#include <value.h>").include_path(root).define("N", number);
    let programs = Vec::from_iter((0..24).map(program));
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                replace(771_002);
                replace(771_001);
            }
        });
        let compile = |program| cached.compiler.compile(program, Target::ptx(HOPPER)).map(drop);
        let outcome = programs.iter().try_for_each(compile);
        is_over.store(true, Relaxed);
        outcome
    })?;
    for value in [771_001, 771_002] {
        replace(value);
        for program in &programs {
            cached.compile(program, value);
        }
    }
    Ok(())
}
