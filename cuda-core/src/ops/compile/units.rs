//! The inputs of a link, and the faults in them that nvJitLink passes over or does not survive.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;

use cuda_driver::nvjitlink::Input;

use super::error::c_string;
use super::find::FoundLinker;
use super::{Compiled, Target};
use crate::base::{Error, ErrorKind, Result};
use crate::ops::kernel::{Image, ImageFormat};

#[derive(Clone, Copy)]
pub(super) enum UnitSource<'a> {
    Compiled(&'a Compiled),
    Ptx { name: &'a str, text: &'a str },
}

pub(super) struct Unit<'a> {
    name: &'a str,
    pub(super) c_name: CString,
    pub(super) format: Input,
    pub(super) image: Image,
}

pub(super) struct Units<'a>(Vec<Unit<'a>>);

impl<'a> UnitSource<'a> {
    pub(super) fn name_expressions(&self) -> HashMap<String, String> {
        match self {
            Self::Compiled(compiled) => compiled.output.symbols.clone(),
            Self::Ptx { .. } => HashMap::new(),
        }
    }

    fn check(self, target: Target, linker: &FoundLinker) -> Result<Unit<'a>> {
        let (name, bytes) = match self {
            Self::Compiled(compiled) => (&*compiled.name, compiled.image()),
            Self::Ptx { name, text } => (name, text.as_bytes()),
        };
        let unfit = |reason: &str| Error::invalid(format!("{name} cannot be linked: {reason}"));
        let image =
            Image::check(bytes).map_err(|it| Error::of(it.kind(), format!("{name}: {it}")))?;
        let format = match (self, image.format) {
            (_, ImageFormat::Ptx) => Input::Ptx,
            (Self::Ptx { .. }, _) => return Err(unfit("it is not PTX")),
            (Self::Compiled(code), _) if !linker.suits(code.made_by) => {
                let theirs = code.made_by;
                let ours = linker.version;
                return Err(unfit(&format!("CUDA {theirs} made it, and nvJitLink is {ours}")));
            }
            (_, ImageFormat::LtoIr) => Input::LtoIr,
            _ if !image.outline.is_relocatable => {
                return Err(unfit(
                    "it is a finished cubin; compile it with `Program::relocatable`",
                ));
            }
            (Self::Compiled(code), _) if !code.target.links_into(target) => {
                return Err(unfit(&format!(
                    "it is for {}, and the link for {target}",
                    code.target
                )));
            }
            _ => Input::Cubin,
        };
        Ok(Unit { name, c_name: c_string("a unit's name", name)?, format, image })
    }
}

impl<'a> Units<'a> {
    pub(super) fn check(
        sources: &[UnitSource<'a>],
        target: Target,
        linker: &FoundLinker,
    ) -> Result<Self> {
        let units = sources.iter().map(|source| source.check(target, linker));
        let units = Self(units.collect::<Result<_>>()?);
        let first = |is_lto| units.iter().find(|unit| (unit.format == Input::LtoIr) == is_lto);
        match (first(true), first(false)) {
            (None, None) => Err(Error::invalid("a link needs at least one unit")),
            // Of a symbol that both kinds define, nvJitLink picks one without a word.
            (Some(lto), Some(other)) => Err(Error::invalid(format!(
                "{} is for link-time optimisation and {} is not; compile all the units with \
                 `Target::lto`, or none",
                lto.name, other.name
            ))),
            _ => units.check_duplicates().map(|()| units),
        }
    }

    /// Outside link-time optimisation, nvJitLink prints these and reports success.
    fn check_duplicates(&self) -> Result<()> {
        let mut owners = HashMap::new();
        for (index, unit) in self.iter().enumerate() {
            for symbol in &unit.image.outline.exported {
                let owner = *owners.entry(symbol).or_insert(index);
                if owner != index {
                    let first = self.0[owner].name;
                    let second = unit.name;
                    let message = format!("{symbol} is defined twice, in {first} and in {second}");
                    return Err(Error::of(ErrorKind::Compile, message));
                }
            }
        }
        Ok(())
    }

    /// Names a symbol that no unit defines. CUDA 12 prints that, and leaves it out of the log.
    pub(super) fn missing(&self) -> Option<String> {
        let outlines = self.iter().map(|unit| &unit.image.outline);
        let defined: HashSet<_> =
            outlines.flat_map(|it| it.exported.iter().chain(&it.weak)).collect();
        self.iter().find_map(|unit| {
            let symbol = unit.image.outline.undefined.iter().find(|it| !defined.contains(it))?;
            Some(format!("{} uses {symbol}, which no unit defines", unit.name))
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Unit<'a>> {
        self.0.iter()
    }

    pub(super) fn are_lto(&self) -> bool {
        self.iter().any(|unit| unit.format == Input::LtoIr)
    }

    pub(super) fn names(&self) -> String {
        self.iter().map(|unit| unit.name).collect::<Vec<_>>().join(" + ")
    }
}
