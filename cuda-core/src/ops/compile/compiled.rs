use std::collections::HashMap;
use std::fmt;

use cuda_driver::Version;

use super::Target;
use super::target::OutputFormat;
use crate::base::Result;
use crate::ops::Module;
use crate::runtime::Device;

/// What a [`Compiler`](crate::Compiler) or a [`Linker`](crate::Linker) made. Load it with
/// [`Device::load`].
#[derive(Clone)]
pub struct Compiled {
    pub(super) output: Output,
    pub(super) name: String,
    pub(super) target: Target,
    /// The version of the library that made it.
    pub(super) made_by: Version,
}

/// The part that takes time to make.
#[derive(Clone)]
pub(super) struct Output {
    pub(super) image: Vec<u8>,
    /// The symbol behind each name expression.
    pub(super) symbols: HashMap<String, String>,
    pub(super) log: String,
}

static_assertions::assert_impl_all!(Compiled: Send, Sync);

impl Compiled {
    /// The cubin or the PTX, fit to be saved and given to [`Device::load_image`] later.
    pub fn image(&self) -> &[u8] {
        &self.output.image
    }

    /// The PTX, if that was the target.
    pub fn ptx(&self) -> Option<&str> {
        str::from_utf8(&self.output.image).ok().filter(|_| self.target.format == OutputFormat::Ptx)
    }

    /// The symbol behind one of the program's name expressions.
    pub fn symbol(&self, name_expression: &str) -> Option<&str> {
        self.output.symbols.get(name_expression).map(String::as_str)
    }

    /// The compiler's warnings.
    pub fn log(&self) -> &str {
        &self.output.log
    }

    /// What it was compiled to.
    pub fn target(&self) -> Target {
        self.target
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Compiled({} bytes for {})", self.output.image.len(), self.target)
    }
}

impl Device {
    /// Loads compiled code. The module knows its name expressions.
    pub fn load(&self, compiled: &Compiled) -> Result<Module> {
        self.load_with_symbols(&compiled.output.image, compiled.output.symbols.clone())
    }
}
