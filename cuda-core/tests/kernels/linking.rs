//! Joining units with the real nvJitLink.

use cuda_core::{
    CompileError, Compiled, Compiler, ComputeCapability, ErrorKind, Grid, Program, Result, Stream,
    Target,
};
use cuda_test_utils::{Fixture, require, stream};
use rstest::rstest;

use crate::tools::{child, output_of};
use crate::{HOPPER, assert_refused};

pub(crate) const CALLER: &str = r#"extern "C" __device__ int triple(int);
    template <class T> __global__ void apply(T* x) { x[threadIdx.x] = triple(x[threadIdx.x]); }"#;
pub(crate) const CALLEE: &str = r#"extern "C" __device__ int triple(int x) { return 3 * x; }"#;
pub(crate) const KERNEL: &str = "apply<int>";
const SYMBOL: &str = "_Z5applyIiEvPT_";

pub(crate) type Form = fn(ComputeCapability) -> Target;

pub(crate) fn unit(
    compiler: &Compiler,
    target: Target,
    name: &str,
    source: &str,
) -> Result<Compiled> {
    let program = Program::new(source).name(name).relocatable();
    let program = if source == CALLER { program.name_expression(KERNEL) } else { program };
    compiler.compile(&program, target)
}

pub(crate) fn pair(compiler: &Compiler, target: Target) -> Result<[Compiled; 2]> {
    Ok([unit(compiler, target, "caller.cu", CALLER)?, unit(compiler, target, "callee.cu", CALLEE)?])
}

fn link(compiler: &Compiler, units: &[&Compiled]) -> Result<Compiled> {
    units.iter().fold(compiler.linker(Target::cubin(HOPPER)), |all, unit| all.unit(unit)).link()
}

#[rstest]
fn a_kernel_calls_a_function_of_another_unit(
    #[values(Target::lto, Target::cubin, Target::ptx)] form: Form,
) -> Result<()> {
    let stream = stream();
    let device = stream.device();
    let (compiler, own) = (linking_compiler!(for device), device.compute_capability()?);
    require!(compiler.architectures().contains(&own), "the device is newer than NVRTC");
    let [caller, callee] = pair(&compiler, form(own))?;
    let linked = compiler.linker(Target::cubin(own)).unit(&callee).unit(&caller).link()?;
    assert_eq!((linked.target(), linked.symbol(KERNEL)), (Target::cubin(own), Some(SYMBOL)));
    apply_on_device(&stream, &linked)
}

/// Runs the kernel of [`CALLER`], and checks that it triples.
pub(crate) fn apply_on_device(stream: &Fixture<Stream>, linked: &Compiled) -> Result<()> {
    let device = stream.device();
    stream.rig().register_kernel(SYMBOL, |launch| {
        let values = launch.read::<i32>(launch.param(0), launch.block()[0] as usize);
        launch.write(launch.param(0), &values.iter().map(|x| 3 * x).collect::<Vec<_>>());
    });
    let (apply, mut values) = (device.load(linked)?.kernel(KERNEL)?, stream.upload(&[1, -2, 5])?);
    // SAFETY: each thread changes one value.
    unsafe { stream.launch(&apply, Grid::new(1, 3), (&mut values,))? };
    assert_eq!(stream.download(&values)?, [3, -6, 15]);
    Ok(())
}

#[test]
fn only_link_time_optimisation_inlines_across_units() -> Result<()> {
    let compiler = linking_compiler!();
    let keeps_callee = |target| -> Result<bool> {
        let linked = link(&compiler, &pair(&compiler, target)?.each_ref())?;
        Ok(linked.image().windows(12).any(|bytes| bytes == b".text.triple"))
    };
    assert!(keeps_callee(Target::cubin(HOPPER))? && !keeps_callee(Target::lto(HOPPER))?);
    Ok(())
}

#[rstest]
fn a_missing_symbol_is_named(
    #[values(Target::lto, Target::cubin, Target::ptx)] form: Form,
) -> Result<()> {
    let compiler = linking_compiler!();
    let [caller, callee] = pair(&compiler, form(HOPPER))?;
    let error = link(&compiler, &[&caller]).unwrap_err();
    let log = error.downcast_ref::<CompileError>().unwrap().log();
    assert!(log.contains("triple") || compiler.version().major() == 12, "{error}");
    assert_refused::<()>(Err(error), ErrorKind::Compile, &["triple", "caller.cu"]);
    link(&compiler, &[&caller, &callee]).map(drop)
}

#[rstest]
fn a_symbol_defined_twice_is_named(
    #[values(Target::lto, Target::cubin, Target::ptx)] form: Form,
    #[values(("triple", CALLEE), ("total", "__device__ int total = 1;"))] twice: (&str, &str),
) -> Result<()> {
    let (compiler, target) = (linking_compiler!(), form(HOPPER));
    let [first, second] = ["a.cu", "b.cu"].map(|name| unit(&compiler, target, name, twice.1));
    let (first, second) = (first?, second?);
    let outcome = link(&compiler, &[&first, &second]);
    assert_refused(outcome, ErrorKind::Compile, &[twice.0, "a.cu", "b.cu"]);
    link(&compiler, &pair(&compiler, target)?.each_ref()).map(drop)
}

#[rstest]
fn units_may_share_templates_and_private_names(
    #[values(Target::lto, Target::cubin, Target::ptx)] form: Form,
) -> Result<()> {
    let compiler = linking_compiler!();
    let [first, second] = ["one", "two"].map(|name| {
        let source = format!(
            r#"template <class T> __device__ __noinline__ T half(T x) {{ return x / 2; }}
            static __device__ __noinline__ int own(int x) {{ return x + 1; }}
            extern "C" __global__ void {name}(int* x) {{ printf("%d", half(own(*x))); }}"#
        );
        unit(&compiler, form(HOPPER), "program.cu", &source)
    });
    assert!(link(&compiler, &[&first?, &second?])?.image().starts_with(b"\x7fELF"));
    Ok(())
}

#[test]
fn units_that_cannot_be_linked_are_refused_with_the_reason() -> Result<()> {
    let (compiler, cubin) = (linking_compiler!(), Target::cubin(HOPPER));
    let [caller, callee] = pair(&compiler, cubin)?;
    let ampere = Target::cubin(ComputeCapability { major: 8, minor: 0 });
    let finished = compiler.compile(&Program::new("__global__ void idle() {}"), cubin)?;
    let older = unit(&compiler, ampere, "older.cu", CALLEE)?;
    let linker = || compiler.linker(cubin).unit(&caller);
    for (linker, phrase) in [
        (compiler.linker(cubin), "at least one unit"),
        (compiler.linker(Target::ptx(HOPPER)).unit(&caller), "compute_90 is not one"),
        (linker().unit(&finished), "Program::relocatable"),
        (linker().unit(&older), "it is for sm_80"),
        (linker().unit(&callee).option("-arch=sm_80"), "conflicts with the target"),
        (linker().unit(&callee).option("-O\0"), "NUL"),
    ] {
        assert_refused(linker.link(), ErrorKind::InvalidArgument, &[phrase]);
    }
    let outcome = linker().unit(&callee).option("-no-such-option").link();
    assert_refused(outcome, ErrorKind::Compile, &["-no-such-option"]);
    linker().unit(&callee).link().map(drop)
}

#[rstest]
fn code_for_a_newer_architecture_fails_alone(
    #[values(Target::lto, Target::ptx)] form: Form,
) -> Result<()> {
    let compiler = linking_compiler!();
    let [caller, callee] = pair(&compiler, form(HOPPER))?;
    let ampere = Target::cubin(ComputeCapability { major: 8, minor: 0 });
    let error = compiler.linker(ampere).unit(&caller).unit(&callee).link().unwrap_err();
    assert!(error.to_string().contains("sm_80"), "{error}");
    link(&compiler, &[&caller, &callee]).map(drop)
}

#[test]
fn foreign_ptx_is_linked_and_its_faults_reported_even_after_an_optimised_link() -> Result<()> {
    let compiler = linking_compiler!();
    link(&compiler, &pair(&compiler, Target::lto(HOPPER))?.each_ref())?;
    let [caller, callee] = pair(&compiler, Target::ptx(HOPPER))?;
    let with = |text: &str| {
        compiler.linker(Target::cubin(HOPPER)).unit(&caller).ptx("theirs.ptx", text).link()
    };
    let text = callee.ptx().unwrap();
    assert_refused(with(&text.replace("ret;", "nonsense;")), ErrorKind::Compile, &["nonsense"]);
    assert_eq!(with(text)?.symbol(KERNEL), Some(SYMBOL));
    Ok(())
}

#[test]
fn threads_link_at_once() -> Result<()> {
    let compiler = linking_compiler!();
    let pairs = [pair(&compiler, Target::lto(HOPPER))?, pair(&compiler, Target::cubin(HOPPER))?];
    let image = |index: usize| link(&compiler, &pairs[index % 2].each_ref()).unwrap();
    let linked = std::thread::scope(|scope| {
        [0, 1, 2, 3, 4, 5].map(|index| scope.spawn(move || image(index))).map(|it| it.join())
    });
    for (index, linked) in linked.into_iter().enumerate() {
        assert_eq!(linked.unwrap().image().len(), image(index).image().len());
    }
    Ok(())
}

#[test]
#[ignore = "other tests run it"]
fn link_with_no_device() -> Result<()> {
    let compiler = Compiler::find()?;
    match link(&compiler, &pair(&compiler, Target::lto(HOPPER))?.each_ref()) {
        Ok(linked) => println!("linked {linked:?}"),
        Err(error) => println!("{:?}: {error}", error.kind()),
    }
    Ok(())
}

#[test]
fn linking_never_reaches_for_the_driver() -> Result<()> {
    linking_compiler!();
    let searches = output_of(child("linking::link_with_no_device").env("LD_DEBUG", "libs"));
    require!(searches.contains("libnvJitLink"), "the loader does not report its work");
    assert!(searches.contains("linked ") && !searches.contains("libcuda.so"), "{searches}");
    Ok(())
}

#[test]
fn without_the_linker_the_error_says_how_to_get_it() -> Result<()> {
    compiler!();
    let (mut child, empty) = (child("linking::link_with_no_device"), tempfile::tempdir()?);
    let printed = output_of(child.env("FERRULE_NVJITLINK_PATH", empty.path()));
    assert!(printed.contains("NotFound") && printed.contains("pip install nvidia-nvjitlink"));
    Ok(())
}
