use std::ffi::{CStr, CString};
use std::path::Path;
use std::sync::Arc;

use cuda_driver::{ComputeCapability, Version, nvrtc};

use super::compiled::Output;
use super::cuda_header;
use super::error::{c_string, refused};
use super::find::Install;
use super::target::OutputFormat;
use super::{CompileError, Compiled, Program, Target};
use crate::base::{Error, ErrorKind, Result};
use crate::ops::Module;
use crate::ops::kernel::{HOW_TO_LINK, linking_advice};
use crate::runtime::Device;

/// NVRTC, NVIDIA's run-time compiler. It needs no GPU, and clones are cheap.
///
/// ```
/// use cuda_core::{Compiler, ComputeCapability, Program, Target};
///
/// match Compiler::find() {
///     Ok(compiler) => {
///         let program = Program::new(r#"extern "C" __global__ void idle() {}"#);
///         let target = Target::ptx(ComputeCapability { major: 8, minor: 0 });
///         assert!(compiler.compile(&program, target)?.ptx().unwrap().contains(".entry idle"));
///     }
///     Err(missing) => println!("{missing}"),
/// }
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Compiler {
    pub(super) install: Arc<Install>,
    /// CUDA is initialised already, so nothing is lost if NVRTC reaches for the driver's cache.
    pub(super) may_use_driver: bool,
    #[cfg(feature = "compile-cache")]
    pub(super) cache: Option<super::CompileCache>,
}

static_assertions::assert_impl_all!(Compiler: Send, Sync);

impl Compiler {
    pub(super) fn of(install: Arc<Install>) -> Self {
        Self {
            install,
            may_use_driver: false,
            #[cfg(feature = "compile-cache")]
            cache: None,
        }
    }

    /// The library's file, if the system can tell. The toolkit's headers are taken from its install.
    pub fn path(&self) -> Option<&Path> {
        self.install.path.as_deref()
    }

    /// The CUDA version that this NVRTC belongs to.
    pub fn version(&self) -> Version {
        self.install.version
    }

    /// The architectures that it can compile for.
    pub fn architectures(&self) -> &[ComputeCapability] {
        &self.install.architectures
    }

    /// A cubin for the device's architecture, or PTX for the nearest older one if the device is
    /// newer than this NVRTC.
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] if the device is too old for it.
    pub fn target_for(&self, device: &Device) -> Result<Target> {
        let own = device.compute_capability()?;
        match self.architectures().iter().copied().filter(|&known| known <= own).max() {
            Some(known) if known == own => Ok(Target::cubin(own)),
            Some(older) => Ok(Target::ptx(older)),
            None => Err(self.unsupported(own)),
        }
    }

    fn unsupported(&self, architecture: ComputeCapability) -> Error {
        let known: Vec<_> = self.architectures().iter().map(ToString::to_string).collect();
        let version = self.version();
        let known = known.join(", ");
        let message = format!("NVRTC {version} compiles for {known}, and not for {architecture}");
        Error::of(ErrorKind::NotSupported, message)
    }

    /// Compiles a program.
    ///
    /// # Errors
    /// [`ErrorKind::Compile`], whose message has the log and whose cause is a [`CompileError`].
    pub fn compile(&self, program: &Program, target: Target) -> Result<Compiled> {
        if !self.architectures().contains(&target.architecture) {
            return Err(self.unsupported(target.architecture));
        }
        target.check_variant(self.version())?;
        let options = self.options(program, target)?;
        let run = || {
            self.run(program, target, &options).or_else(|error| {
                let amended =
                    cuda_header::added_to(program, &error, self.version()).ok_or(error)?;
                self.run(&amended, target, &options)
            })
        };
        #[cfg(feature = "compile-cache")]
        let run = || self.through_cache(|| self.inputs_of_compilation(program, &options), run);
        Ok(Compiled { output: run()?, name: program.name.clone(), target, made_by: self.version() })
    }

    fn run(&self, program: &Program, target: Target, options: &[String]) -> Result<Output> {
        let mut unit = self.create(program)?;
        let expressions =
            program.name_expressions.iter().map(|text| c_string("a name expression", text));
        let expressions = expressions.collect::<Result<Vec<_>>>()?;
        expressions.iter().try_for_each(|text| unit.add_name_expression(text)).map_err(refused)?;

        let options = options.iter().map(|option| c_string("an option", option));
        let options = options.collect::<Result<Vec<_>>>()?;
        let mut options: Vec<_> = options.iter().map(CString::as_c_str).collect();
        if !self.may_use_driver {
            options.extend(self.install.nvrtc.driverless_options().map_err(refused)?);
        }
        let outcome = unit.compile(&options);
        let log = unit.log().map(|log| log.trim_end().to_owned());
        if let Err(cause) = outcome {
            let failure = format!("{} did not compile for {target}", program.name);
            let log = log.unwrap_or_default();
            let advice = self.install.headers.advice(&log).or_else(|| linking_advice(&log));
            let advice = advice.or_else(|| cuda_header::advice(&log));
            return Err(refused(CompileError { failure, cause, log, advice }));
        }
        let image = match target.format {
            OutputFormat::Ptx => unit.ptx().map(String::into_bytes),
            OutputFormat::Cubin => unit.cubin(),
            OutputFormat::LtoIr => unit.lto_ir(),
        };
        let image = image.map_err(refused)?;
        if image.is_empty() && !unit.lto_ir().map_err(refused)?.is_empty() {
            let message = format!(
                "{} gave no code for {target}: with `-dlto` it still needs linking; {HOW_TO_LINK}",
                program.name
            );
            return Err(Error::of(ErrorKind::Compile, message));
        }
        let lower = |(text, expression): (&String, &CString)| {
            Ok((text.clone(), unit.lowered_name(expression).map_err(refused)?))
        };
        let symbols = program.name_expressions.iter().zip(&expressions).map(lower);
        Ok(Output { image, symbols: symbols.collect::<Result<_>>()?, log: log.map_err(refused)? })
    }

    fn create(&self, program: &Program) -> Result<nvrtc::Program> {
        let header = |(name, text): &(String, String)| {
            Ok((c_string("a header's name", name)?, c_string(name, text)?))
        };
        let headers = program.headers.iter().map(header).collect::<Result<Vec<_>>>()?;
        let headers: Vec<(&CStr, &CStr)> =
            headers.iter().map(|(name, text)| (&**name, &**text)).collect();
        let name = c_string("the program's name", &program.name)?;
        let source = c_string(&program.name, &program.source)?;
        nvrtc::Program::create(&self.install.nvrtc, &source, &name, &headers).map_err(refused)
    }

    fn options(&self, program: &Program, target: Target) -> Result<Vec<String>> {
        let picks_target = |option: &&String| {
            option.starts_with("-arch") || option.starts_with("--gpu-architecture")
        };
        if let Some(option) = program.options.iter().find(picks_target) {
            return Err(Error::invalid(format!(
                "the option {option} conflicts with the target, {target}; pass a `Target` to \
                 `Compiler::compile` instead"
            )));
        }
        // NVRTC would pass over the folder, and might take a header of that name from another.
        let is_garbled = |it: &&String| it.starts_with("--include-path") && it.contains('\u{fffd}');
        if let Some(option) = program.options.iter().find(is_garbled) {
            return Err(Error::invalid(format!("the folder of {option} is not UTF-8; rename it")));
        }
        let folders = self.install.headers.folders.iter();
        let toolkit = folders.map(|folder| format!("--include-path={}", folder.display()));
        let architecture = format!("--gpu-architecture={}", target.for_nvrtc());
        let lto = (target.format == OutputFormat::LtoIr).then(|| "--dlink-time-opt".to_owned());
        Ok(program
            .options
            .iter()
            .cloned()
            .chain(toolkit)
            .chain([architecture])
            .chain(lto)
            .collect())
    }
}

impl Device {
    /// Compiles a program for this device's architecture, and loads it.
    ///
    /// # Errors
    /// Those of [`Compiler::find`] and [`Compiler::compile`].
    pub fn compile(&self, program: &Program) -> Result<Module> {
        let compiler = Compiler::find_for(self)?;
        self.load(&compiler.compile(program, compiler.target_for(self)?)?)
    }
}
