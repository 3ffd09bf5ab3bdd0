//! Checking an image before the driver, which takes no length, reads it.

#![forbid(unsafe_code)]

mod cubin;
mod fatbin;
mod outline;
#[cfg(feature = "link-objects")]
pub(in crate::ops) mod packed;
mod ptx;

pub(in crate::ops) use outline::{Declared, HOW_TO_LINK, Outline, linking_advice};

use crate::base::{Error, ErrorKind, Result};

const LTO_MAGIC: &[u8] = &0x7f4e_43edu32.to_le_bytes();

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::ops) enum Format {
    Cubin,
    Fatbin,
    Ptx,
    LtoIr,
}

/// An aligned copy of a checked image, followed by zeros.
pub(in crate::ops) struct Image {
    words: Vec<u128>,
    len: usize,
    pub(in crate::ops) format: Format,
    pub(in crate::ops) outline: Outline,
}

impl Image {
    pub(in crate::ops) fn check(image: &[u8]) -> Result<Self> {
        let text;
        let (image, format, outline) = if image.starts_with(cubin::MAGIC) {
            (image, Format::Cubin, cubin::check(Bytes(image))?)
        } else if image.starts_with(fatbin::MAGIC) {
            (image, Format::Fatbin, fatbin::check(Bytes(image))?)
        } else if image.starts_with(LTO_MAGIC) {
            (image, Format::LtoIr, Outline::default())
        } else {
            text = ptx::text(image)?;
            (&text[..], Format::Ptx, ptx::outline(&String::from_utf8_lossy(&text)))
        };
        let mut words = vec![0u128; image.len() / size_of::<u128>() + 2];
        bytemuck::cast_slice_mut(&mut words)[..image.len()].copy_from_slice(image);
        Ok(Self { words, len: image.len() + usize::from(format == Format::Ptx), format, outline })
    }

    /// The driver says what PTX lacks. A cubin it loads, and leaves the kernels out.
    pub(super) fn check_linked(&self) -> Result<()> {
        let Outline { is_relocatable, undefined, .. } = &self.outline;
        match self.format {
            Format::LtoIr => Err(needs_linking("it is the input of link-time optimisation")),
            Format::Cubin if *is_relocatable && !undefined.is_empty() => {
                Err(needs_linking(&format!("it does not define {}", undefined.join(", "))))
            }
            _ => Ok(()),
        }
    }

    /// The image, with the NUL that ends text.
    pub(in crate::ops) fn bytes(&self) -> &[u8] {
        &self.terminated()[..self.len]
    }

    pub(super) fn terminated(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }
}

/// Whether it is a fatbin, an object file for the host, or an archive.
pub(in crate::ops) fn is_packed(file: &[u8]) -> bool {
    let magics = [fatbin::MAGIC, b"!<arch>\n", b"!<thin>\n"];
    is_host_object(file) || magics.iter().any(|magic| file.starts_with(magic))
}

fn is_host_object(file: &[u8]) -> bool {
    const MACHINE: u64 = 18;
    let is_cuda = |machine| machine == u64::from(object::elf::EM_CUDA.0);
    file.starts_with(cubin::MAGIC) && Bytes(file).number(MACHINE, 2).is_ok_and(|it| !is_cuda(it))
}

pub(super) fn needs_linking(reason: &str) -> Error {
    let message = format!("the code still needs linking, since {reason}; {HOW_TO_LINK}");
    Error::of(ErrorKind::Compile, message)
}

fn refusal(reason: impl std::fmt::Display) -> Error {
    Error::of(ErrorKind::Compile, format!("the image cannot be loaded: {reason}"))
}

/// Little-endian data whose every read is checked.
#[derive(Clone, Copy)]
struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn len(self) -> u64 {
        self.0.len() as u64
    }

    fn part(self, what: &str, start: u64, len: u64) -> Result<Self> {
        match start.checked_add(len).filter(|&end| end <= self.len()) {
            Some(end) => Ok(Self(&self.0[start as usize..end as usize])),
            None => Err(refusal(format_args!(
                "it is truncated or damaged, since {what} takes {len} bytes from offset {start} of {}",
                self.len()
            ))),
        }
    }

    /// The number of `width` bytes at `start`.
    fn number(self, start: u64, width: u64) -> Result<u64> {
        let digits = self.part("a field", start, width)?.0;
        Ok(digits.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
}
