//! Joining units of device code, with nvJitLink.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::{fmt, panic, thread};

use cuda_driver::nvjitlink::{self, Link};

use super::compiled::Output;
use super::error::{c_string, refused};
use super::find::FoundLinker;
use super::target::OutputFormat;
use super::units::{Unit, UnitSource, Units};
use super::{CompileError, Compiled, Compiler, Target};
use crate::base::{Error, MIB, Result};

/// The linker's optimiser recurses deeply. This is twice what a main thread usually has.
const STACK: usize = 16 * MIB;

/// Units of device code to link into one cubin. It needs no GPU.
///
/// ```no_run
/// use cuda_core::{Compiler, ComputeCapability, Program, Target};
///
/// let (compiler, hopper) = (Compiler::find()?, ComputeCapability { major: 9, minor: 0 });
/// let compile = |source| compiler.compile(&Program::new(source), Target::lto(hopper));
/// let kernel = compile("__device__ int f(int); __global__ void apply(int* x) { *x = f(*x); }")?;
/// let function = compile("__device__ int f(int x) { return 2 * x; }")?;
/// let linked = compiler.linker(Target::cubin(hopper)).unit(&kernel).unit(&function).link()?;
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Linker<'a> {
    compiler: &'a Compiler,
    target: Target,
    sources: Vec<UnitSource<'a>>,
    options: Vec<String>,
}

static_assertions::assert_impl_all!(Linker<'static>: Send, Sync);

impl Compiler {
    /// Begins a link whose result is a cubin for `target`. It uses this compiler's cache, if any.
    pub fn linker(&self, target: Target) -> Linker<'_> {
        Linker { compiler: self, target, sources: Vec::new(), options: Vec::new() }
    }
}

impl<'a> Linker<'a> {
    /// Adds code compiled for [`Target::lto`], or from a [relocatable](crate::Program::relocatable)
    /// program. The result knows its name expressions.
    pub fn unit(mut self, compiled: &'a Compiled) -> Self {
        self.sources.push(UnitSource::Compiled(compiled));
        self
    }

    /// Adds PTX from elsewhere, which may be newer than the driver. Messages call it `name`.
    pub fn ptx(mut self, name: &'a str, text: &'a str) -> Self {
        self.sources.push(UnitSource::Ptx { name, text });
        self
    }

    /// Adds the contents of a file from elsewhere, told apart by its first bytes: a relocatable cubin,
    /// LTO code or PTX. Messages call it `name`.
    ///
    /// With the feature `link-objects` it may also be a fatbin, an ELF object from `nvcc -dc`, or an
    /// archive of those, of which every member with device code is linked.
    pub fn file(mut self, name: &'a str, bytes: &'a [u8]) -> Self {
        self.sources.push(UnitSource::File { name, bytes });
        self
    }

    /// Any option in nvJitLink's manual, as one word. `-arch` and `-lto` are added for you.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Links the units.
    ///
    /// nvJitLink is opened on first use: from `FERRULE_NVJITLINK_PATH` alone if that is set, else
    /// from NVRTC's install, else from the places in [`Compiler::find`].
    ///
    /// # Errors
    /// - [`ErrorKind::Compile`](crate::ErrorKind::Compile), naming a symbol that is missing or
    ///   defined twice, or a unit that is damaged. If the linker found the fault, the cause is a [`CompileError`].
    /// - [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument) if a unit is not
    ///   relocatable, or is for another target.
    /// - [`ErrorKind::NotFound`](crate::ErrorKind::NotFound) without an nvJitLink of NVRTC's major
    ///   version that is no older than it.
    pub fn link(&self) -> Result<Compiled> {
        let target = self.target;
        if target.format != OutputFormat::Cubin {
            return Err(Error::invalid(format!("a link makes a cubin, and {target} is not one")));
        }
        let linker = self.compiler.install.linker()?;
        let units = Units::check(&self.sources, target, linker)?;
        let options = self.options(&units)?;
        let run = || self.run(linker, &units, &options);
        #[cfg(feature = "compile-cache")]
        let run = || {
            self.compiler
                .through_cache(|| super::cache::inputs_of_link(linker, &units, &options), run)
        };
        let symbols = self.sources.iter().flat_map(UnitSource::name_expressions).collect();
        let output = Output { symbols, ..run()? };
        Ok(Compiled { output, name: units.names(), target, made_by: linker.version })
    }

    fn options(&self, units: &Units) -> Result<Vec<String>> {
        let changes_output =
            |option: &&String| option.starts_with("-arch") || ["-ptx", "-r"].contains(&&***option);
        if let Some(option) = self.options.iter().find(changes_output) {
            let target = self.target;
            return Err(Error::invalid(format!(
                "the option {option} conflicts with the target, {target}"
            )));
        }
        let mut options = self.options.clone();
        options.push(format!("-arch={}", self.target));
        options.extend(units.has_lto().then(|| "-lto".to_owned()));
        Ok(options)
    }

    fn run(&self, linker: &FoundLinker, units: &Units, options: &[String]) -> Result<Output> {
        self.compiler.check_clashes(linker, units, self.target)?;
        let all = Vec::from_iter(units.iter());
        link_on_new_thread(self.compiler, linker, &all, options)?.map_err(|(cause, log)| {
            let failure = format!("{} did not link for {}", units.names(), self.target);
            let log = log.trim_end().to_owned();
            refused(CompileError { failure, cause, log, advice: units.missing() })
        })
    }
}

/// nvJitLink leaves state in the thread that can crash its next link there. The inner error is the
/// linker's, with its log.
pub(super) fn link_on_new_thread(
    compiler: &Compiler,
    linker: &FoundLinker,
    units: &[&Unit],
    options: &[String],
) -> Result<Result<Output, (nvjitlink::Error, String)>> {
    let options = options.iter().map(|option| c_string("an option", option));
    let options = options.collect::<Result<Vec<_>>>()?;
    let mut options: Vec<&CStr> = options.iter().map(CString::as_c_str).collect();
    if !compiler.may_use_driver {
        options.extend(linker.library.driverless_options());
    }
    let run = || {
        let mut link = Link::create(&linker.library, &options)?;
        let added = units.iter().try_for_each(|unit| {
            // SAFETY: the image's sizes have been checked, and text has a NUL. The thread is new.
            unsafe { link.add(unit.format, unit.image.bytes(), &unit.c_name) }
        });
        let image = added.and_then(|()| link.complete());
        let image = image.map_err(|error| (error, link.error_log().unwrap_or_default()))?;
        let log = link.info_log().unwrap_or_default().trim_end().to_owned();
        Ok(Output { image, symbols: HashMap::new(), log })
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(STACK).spawn_scoped(scope, run)?;
        Ok(thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
    })
}

impl fmt::Debug for Linker<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Linker({} units for {})", self.sources.len(), self.target)
    }
}
