//! Cubins, which are 64-bit ELF files.

use std::ffi::CStr;

use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64, SectionType, Sym64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, Pod, pod};

use super::outline::is_the_drivers;
use super::{Bytes, Declared, Outline, refusal};
use crate::base::Result;

pub(super) const MAGIC: &[u8] = &elf::ELFMAG;

/// Sections with a size and no contents: ELF's null and zeroed kinds, and CUDA's global, local,
/// shared and reserved shared memory.
const HOLLOW: [SectionType; 6] = [
    elf::SHT_NULL,
    elf::SHT_NOBITS,
    SectionType(0x7000_0007),
    SectionType(0x7000_0009),
    SectionType(0x7000_000a),
    SectionType(0x7000_0015),
];

struct Section<'a> {
    header: &'a SectionHeader64<LE>,
    contents: Bytes<'a>,
}

pub(super) fn check(image: Bytes<'_>) -> Result<Outline> {
    let header = &table::<FileHeader64<LE>>(image, "the ELF header", 0, 1)?[0];
    if !header.is_class_64() || !header.is_little_endian() || header.e_machine(LE) != elf::EM_CUDA {
        return Err(refusal("it is an ELF file, but not a 64-bit cubin"));
    }
    let count = header.e_phnum(LE).into();
    if (count > 0 && usize::from(header.e_phentsize(LE)) != size_of::<ProgramHeader64<LE>>())
        || usize::from(header.e_shentsize(LE)) != size_of::<SectionHeader64<LE>>()
    {
        return Err(refusal("its ELF header is damaged"));
    }
    let start = header.e_phoff(LE);
    for segment in table::<ProgramHeader64<LE>>(image, "the segment table", start, count)? {
        image.part("a segment", segment.p_offset(LE), segment.p_filesz(LE))?;
    }
    let sections = sections(image, header)?;
    let names = strings(&sections, header.shstrndx(LE, image.0).ok())?;
    let is_relocatable = header.e_type(LE) == elf::ET_REL;
    let mut outline =
        Outline { is_relocatable, architecture: Some(architecture(image)?), ..Outline::default() };
    for Section { header, contents } in &sections {
        let name = name_at(names, header.sh_name(LE))?;
        if header.sh_type(LE) == elf::SHT_SYMTAB {
            let names = strings(&sections, Some(header.sh_link(LE)))?;
            let count = contents.len() / size_of::<Sym64<LE>>() as u64;
            for symbol in table::<Sym64<LE>>(*contents, "the symbol table", 0, count)? {
                let name = name_at(names, symbol.st_name(LE))?;
                let list = match (symbol.st_bind(), symbol.is_undefined(LE)) {
                    // Dynamic shared memory is `extern` too.
                    (elf::STB_GLOBAL, true) if !is_shared(symbol) => &mut outline.undefined,
                    (elf::STB_GLOBAL, false) if !symbol.is_common(LE) => &mut outline.exported,
                    (elf::STB_GLOBAL | elf::STB_WEAK, false) => &mut outline.weak,
                    _ => continue,
                };
                list.extend(text(name));
            }
        }
        if let Some(kernel) = name.strip_prefix(b".nv.info.")
            && let Some(kernel) = text(kernel)
            && let Some(declared) = declared(*contents)
        {
            outline.kernels.insert(kernel, declared);
        }
    }
    outline.undefined.retain(|symbol| !is_the_drivers(symbol));
    Ok(outline)
}

/// It is one byte of the ELF header's flags. Version 8 of NVIDIA's format moved it from the first to
/// the second.
fn architecture(image: Bytes<'_>) -> Result<u32> {
    const ABI_VERSION: u64 = 8;
    const FLAGS: u64 = 48;
    let place = FLAGS + u64::from(image.number(ABI_VERSION, 1)? >= 8);
    Ok(image.number(place, 1)? as u32)
}

fn text(name: &[u8]) -> Option<String> {
    Some(CStr::from_bytes_until_nul(name).ok()?.to_string_lossy().into())
}

fn is_shared(symbol: &Sym64<LE>) -> bool {
    const SPACE: u8 = 0xe0;
    const SHARED: u8 = 0x40;
    symbol.st_other().0 & SPACE == SHARED
}

/// `count` records at `start`. The readers of `object` pass over a table at offset zero and an empty
/// range outside the file. The driver may not, so every range is checked here.
fn table<'a, T: Pod>(image: Bytes<'a>, what: &str, start: u64, count: u64) -> Result<&'a [T]> {
    let bytes = image.part(what, start, count.saturating_mul(size_of::<T>() as u64))?;
    pod::slice_from_all_bytes(bytes.0).map_err(|()| refusal(format_args!("{what} is damaged")))
}

fn sections<'a>(image: Bytes<'a>, header: &FileHeader64<LE>) -> Result<Vec<Section<'a>>> {
    let headers =
        |count| table::<SectionHeader64<LE>>(image, "the section table", header.e_shoff(LE), count);
    // A count too large for the ELF header is in the first section's.
    let count = match header.e_shnum(LE) {
        0 => headers(1)?[0].sh_size(LE),
        count => count.into(),
    };
    let section = |header: &'a SectionHeader64<LE>| {
        let size = if HOLLOW.contains(&header.sh_type(LE)) { 0 } else { header.sh_size(LE) };
        Ok(Section { header, contents: image.part("a section", header.sh_offset(LE), size)? })
    };
    let sections = headers(count)?.iter().map(section).collect::<Result<Vec<_>>>()?;
    if sections.iter().any(|section| u64::from(section.header.sh_link(LE)) >= count) {
        return Err(refusal("it is damaged, since a section links to one that does not exist"));
    }
    Ok(sections)
}

fn strings<'a>(sections: &[Section<'a>], index: Option<u32>) -> Result<Bytes<'a>> {
    let table = index.and_then(|index| sections.get(index as usize));
    let table = table.filter(|table| table.header.sh_type(LE) == elf::SHT_STRTAB);
    let table = table.map(|table| table.contents).filter(|table| table.0.ends_with(&[0]));
    table.ok_or_else(|| refusal("it is damaged, since a table of names is missing or has no end"))
}

/// The table from the name at `offset` to its end.
fn name_at(names: Bytes<'_>, offset: u32) -> Result<&[u8]> {
    names.part("a name", offset.into(), 1).map(|_| &names.0[offset as usize..])
}

/// A kernel's `.nv.info` is a run of records: a format, an attribute, and two bytes that are a
/// value or the length of what follows. NVIDIA does not document it, so any surprise is `None`.
fn declared(info: Bytes<'_>) -> Option<Declared> {
    const SIZED: u8 = 4;
    const REQUIRED_BLOCK: u8 = 0x10;
    const PARAMETER: u8 = 0x17;
    const NEEDS_CLUSTER: u8 = 0x3e;
    const LARGEST_CLUSTER: u8 = 0x3f;
    const LARGE_PARAMETER: u8 = 0x45;
    let mut rest = info.0;
    let mut declared = Declared::default();
    while let Some((&[format, attribute, low, high], after)) = rest.split_first_chunk() {
        let body;
        (body, rest) = match format {
            1..SIZED => (&[][..], after),
            SIZED => after.split_at_checked(u16::from_le_bytes([low, high]).into())?,
            _ => return None,
        };
        let word = |index: u64| Some(Bytes(body).number(index * 4, 4).ok()? as u32);
        let extent = |index| word(index).filter(|&extent| extent > 0);
        match attribute {
            PARAMETER | LARGE_PARAMETER => *declared.parameters.get_or_insert(0) += 1,
            REQUIRED_BLOCK => declared.block = Some((extent(0)?, extent(1)?, extent(2)?).into()),
            NEEDS_CLUSTER => declared.needs_cluster = true,
            LARGEST_CLUSTER => declared.largest_cluster = extent(0),
            _ => {}
        }
    }
    (rest.is_empty() && declared != Declared::default()).then_some(declared)
}
