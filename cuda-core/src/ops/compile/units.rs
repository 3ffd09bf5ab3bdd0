//! The inputs of a link, and the faults in them that nvJitLink passes over or does not survive.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;

use cuda_driver::nvjitlink::Input;

use super::error::c_string;
use super::find::FoundLinker;
use super::{Compiled, Target};
use crate::base::{Error, ErrorKind, Result};
use crate::ops::kernel::{Image, ImageFormat, is_packed};

#[derive(Clone, Copy)]
pub(super) enum UnitSource<'a> {
    Compiled(&'a Compiled),
    Ptx { name: &'a str, text: &'a str },
    File { name: &'a str, bytes: &'a [u8] },
}

pub(super) struct Unit {
    pub(super) name: String,
    pub(super) c_name: CString,
    pub(super) format: Input,
    pub(super) image: Image,
    /// Whether it is optimised with the others. Its symbols are then unknown.
    pub(super) is_lto: bool,
}

pub(super) struct Units(Vec<Unit>);

fn unfit(name: &str, reason: &str) -> Error {
    Error::invalid(format!("{name} cannot be linked: {reason}"))
}

fn about(name: &str) -> impl Fn(Error) -> Error {
    move |error| Error::of(error.kind(), format!("{name}: {error}"))
}

impl Unit {
    pub(super) fn new(name: String, image: Image, code: ImageFormat) -> Result<Self> {
        if code == ImageFormat::Cubin && !image.outline.is_relocatable {
            let reason = "it is a finished cubin; compile it with `Program::relocatable` or `nvcc -rdc=true`";
            return Err(unfit(&name, reason));
        }
        let format = match image.format {
            ImageFormat::Cubin => Input::Cubin,
            ImageFormat::Fatbin => Input::Fatbin,
            ImageFormat::Ptx => Input::Ptx,
            ImageFormat::LtoIr => Input::LtoIr,
        };
        let c_name = c_string("a unit's name", &name)?;
        Ok(Self { name, c_name, format, image, is_lto: code == ImageFormat::LtoIr })
    }

    /// For an image that holds its code directly.
    pub(super) fn plain(name: String, bytes: &[u8], target: Target) -> Result<Self> {
        let image = Image::check(bytes).map_err(about(&name))?;
        let code = image.format;
        let unit = Self::new(name, image, code)?;
        // After a cubin of another architecture, no later link ends.
        match unit.image.outline.architecture {
            Some(theirs) if theirs != target.number() => {
                Err(unfit(&unit.name, &format!("it is for sm_{theirs}, and the link for {target}")))
            }
            _ => Ok(unit),
        }
    }
}

impl UnitSource<'_> {
    pub(super) fn name_expressions(&self) -> HashMap<String, String> {
        match self {
            Self::Compiled(compiled) => compiled.output.symbols.clone(),
            Self::Ptx { .. } | Self::File { .. } => HashMap::new(),
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Compiled(compiled) => &compiled.name,
            Self::Ptx { name, .. } | Self::File { name, .. } => name,
        }
    }

    fn check(self, name: String, target: Target, linker: &FoundLinker) -> Result<Vec<Unit>> {
        let unit = match self {
            Self::File { bytes, .. } if is_packed(bytes) => return unpack(&name, bytes, target),
            Self::File { bytes, .. } => Unit::plain(name, bytes, target)?,
            Self::Ptx { text, .. } => match Unit::plain(name, text.as_bytes(), target)? {
                unit if unit.format == Input::Ptx => unit,
                unit => return Err(unfit(&unit.name, "it is not PTX")),
            },
            Self::Compiled(code) => {
                let unit = Unit::plain(name, code.image(), target)?;
                let theirs = code.made_by;
                if unit.format != Input::Ptx && !linker.suits(theirs) {
                    let reason =
                        format!("CUDA {theirs} made it, and nvJitLink is {}", linker.version);
                    return Err(unfit(&unit.name, &reason));
                }
                if unit.format == Input::Cubin && !code.target.links_into(target) {
                    let reason = format!("it is for {}, and the link for {target}", code.target);
                    return Err(unfit(&unit.name, &reason));
                }
                unit
            }
        };
        Ok(vec![unit])
    }
}

#[cfg(feature = "link-objects")]
fn unpack(name: &str, file: &[u8], target: Target) -> Result<Vec<Unit>> {
    use crate::ops::kernel::packed::{Packed, Unpacked, fatbins, unpack};
    let unit = |Packed { member, fatbin }| {
        let name = member.map_or_else(|| name.to_owned(), |member| format!("{name}({member})"));
        let Unpacked { image, picked } = unpack(fatbin, target.number()).map_err(about(&name))?;
        Unit::new(name, image, picked)
    };
    fatbins(file).map_err(about(name))?.into_iter().map(unit).collect()
}

#[cfg(not(feature = "link-objects"))]
fn unpack(name: &str, _: &[u8], _: Target) -> Result<Vec<Unit>> {
    let problem = format!(
        "{name} is a fatbin, an object or an archive, which needs the feature `link-objects`"
    );
    Err(Error::of(ErrorKind::NotSupported, problem))
}

pub(super) fn defined_twice(symbol: &str, first: &str, second: &str) -> Error {
    Error::of(ErrorKind::Compile, format!("{symbol} is defined twice, in {first} and in {second}"))
}

impl Units {
    pub(super) fn check(
        sources: &[UnitSource<'_>],
        target: Target,
        linker: &FoundLinker,
    ) -> Result<Self> {
        if sources.is_empty() {
            return Err(Error::invalid("a link needs at least one unit"));
        }
        let mut namesakes = HashMap::<_, usize>::new();
        for source in sources {
            *namesakes.entry(source.name()).or_default() += 1;
        }
        let mut units = Self(Vec::new());
        for (source, number) in sources.iter().zip(1..) {
            let name = match source.name() {
                name if namesakes[name] > 1 => format!("{name} (unit {number})"),
                name => name.to_owned(),
            };
            units.0.extend(source.check(name, target, linker)?);
        }
        units.check_duplicates().map(|()| units)
    }

    /// Outside link-time optimisation, nvJitLink prints these and reports success.
    fn check_duplicates(&self) -> Result<()> {
        let mut owners = HashMap::new();
        for (index, unit) in self.iter().enumerate() {
            for symbol in &unit.image.outline.exported {
                let owner = *owners.entry(symbol).or_insert(index);
                if owner != index {
                    return Err(defined_twice(symbol, &self.0[owner].name, &unit.name));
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
        let unless = if self.has_lto() { ", unless the LTO code does" } else { "" };
        self.iter().find_map(|unit| {
            let symbol = unit.image.outline.undefined.iter().find(|it| !defined.contains(it))?;
            Some(format!("{} uses {symbol}, which no unit defines{unless}", unit.name))
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Unit> + Clone {
        self.0.iter()
    }

    pub(super) fn has_lto(&self) -> bool {
        self.iter().any(|unit| unit.is_lto)
    }

    pub(super) fn names(&self) -> String {
        let mut names = Vec::from_iter(self.iter().map(|unit| &*unit.name));
        names.dedup();
        names.join(" + ")
    }
}
