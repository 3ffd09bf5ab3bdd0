//! Device code inside fatbins, the host's object files and archives of those.
//!
//! nvJitLink takes all three, but it crashes on a truncated object, stops without a word at the end of
//! a truncated archive, and reads only the first fatbin of a merged object.

use std::borrow::Cow;
use std::io::Read;

use object::elf::FileHeader64;
use object::read::archive::ArchiveFile;
use object::read::elf::{FileHeader, SectionHeader};
use object::{Endianness, archive};

use super::fatbin::{self, Entry, PTX_ENTRY};
use super::{Bytes, Format, Image, Outline, cubin, is_host_object, ptx, refusal};
use crate::base::{Error, GIB, Result};

/// Where `nvcc -dc` puts device code, and where it puts the code that it has linked already.
const RELOCATABLE_SECTION: &[u8] = b"__nv_relfatbin";
const FINISHED_SECTION: &[u8] = b".nv_fatbin";

const CUBIN_ENTRY: u64 = 2;
const LTO_ENTRY: u64 = 8;
const LZ4_FLAG: u64 = 0x2000;
const ZSTD_FLAG: u64 = 0x8000;
const LARGEST_ENTRY: u64 = 2 * GIB as u64;

/// One fatbin of a file.
pub(in crate::ops) struct Packed<'a> {
    /// Its object's name, if the file is an archive.
    pub(in crate::ops) member: Option<String>,
    pub(in crate::ops) fatbin: &'a [u8],
}

/// A fatbin, as a link for one architecture sees it.
pub(in crate::ops) struct Unpacked {
    /// Its outline is that of the code that the linker picks, unless that is for optimisation.
    pub(in crate::ops) image: Image,
    /// The format of that code.
    pub(in crate::ops) picked: Format,
}

fn damaged(error: impl std::fmt::Display) -> Error {
    refusal(format_args!("it is truncated or damaged ({error})"))
}

/// The relocatable fatbins of a fatbin, an object or an archive. There is at least one.
pub(in crate::ops) fn fatbins(file: &[u8]) -> Result<Vec<Packed<'_>>> {
    if file.starts_with(fatbin::MAGIC) {
        return Ok(vec![Packed { member: None, fatbin: file }]);
    }
    let mut found = Vec::new();
    let mut has_finished_code = false;
    for (member, object) in objects(file)? {
        let about = |error: Error| match &member {
            Some(member) => Error::of(error.kind(), format!("in {member}, {error}")),
            None => error,
        };
        has_finished_code |= section(object, FINISHED_SECTION).map_err(about)?.is_some();
        let mut rest = section(object, RELOCATABLE_SECTION).map_err(about)?.unwrap_or_default();
        // Merging objects puts their fatbins end to end, with zeros to align them.
        while let Some(start) = rest.iter().position(|&byte| byte != 0) {
            let len = fatbin::len(Bytes(&rest[start..])).map_err(about)?;
            let fatbin;
            (fatbin, rest) = rest[start..].split_at(len);
            found.push(Packed { member: member.clone(), fatbin });
        }
    }
    match (found.is_empty(), has_finished_code) {
        (false, _) => Ok(found),
        (true, true) => Err(Error::invalid(
            "its device code is linked already; compile it with `nvcc -dc` or `-rdc=true`",
        )),
        (true, false) => Err(Error::invalid("it holds no device code")),
    }
}

/// The file itself, or the objects in it with their names.
fn objects(file: &[u8]) -> Result<Vec<(Option<String>, &[u8])>> {
    if file.starts_with(&archive::THIN_MAGIC) {
        return Err(Error::invalid(
            "it is a thin archive, which only names its objects; pass those",
        ));
    }
    if !file.starts_with(&archive::MAGIC) {
        return Ok(vec![(None, file)]);
    }
    let mut objects = Vec::new();
    for member in ArchiveFile::parse(file).map_err(damaged)?.members() {
        let member = member.map_err(damaged)?;
        let object = member.data(file).map_err(damaged)?;
        if is_host_object(object) {
            objects.push((Some(String::from_utf8_lossy(member.name()).into()), object));
        }
    }
    Ok(objects)
}

fn section<'a>(object: &'a [u8], name: &[u8]) -> Result<Option<&'a [u8]>> {
    let read = || {
        let header = FileHeader64::<Endianness>::parse(object)?;
        let endian = header.endian()?;
        let found = header.sections(endian, object)?.section_by_name(endian, name);
        found.map(|(_, section)| section.data(endian, object)).transpose()
    };
    read().map_err(damaged)
}

/// Checks a fatbin for a link for `sm_{architecture}`.
pub(in crate::ops) fn unpack(fatbin: &[u8], architecture: u32) -> Result<Unpacked> {
    let wanted = u64::from(architecture);
    let mut image = Image::check(fatbin)?;
    let mut offered = Vec::new();
    let mut usable = Vec::new();
    for entry in fatbin::entries(Bytes(fatbin))? {
        let theirs = entry.header.number(28, 4)?;
        // The linker prefers the later of these.
        let (rank, format, prefix) = match entry.header.number(0, 2)? {
            PTX_ENTRY => (0, Format::Ptx, "compute"),
            CUBIN_ENTRY => (1, Format::Cubin, "sm"),
            LTO_ENTRY => (2, Format::LtoIr, "lto"),
            _ => continue,
        };
        offered.push(format!("{prefix}_{theirs}"));
        if theirs <= wanted && (format != Format::Cubin || theirs / 10 == wanted / 10) {
            usable.push(((rank, theirs), format, entry));
        }
    }
    let Some((_, picked, entry)) = usable.into_iter().max_by_key(|&(order, ..)| order) else {
        let offered = offered.join(", ");
        return Err(Error::invalid(format!("it has code for {offered}, and none for sm_{wanted}")));
    };
    image.outline = match picked {
        Format::Cubin => cubin::check(Bytes(&code_of(&entry)?))?,
        Format::Ptx => ptx::outline(&String::from_utf8_lossy(&code_of(&entry)?)),
        _ => Outline::default(),
    };
    Ok(Unpacked { image, picked })
}

fn code_of<'a>(entry: &Entry<'a>) -> Result<Cow<'a, [u8]>> {
    let Some(compressed) = entry.compressed else { return Ok(entry.code.0.into()) };
    let flags = entry.header.number(40, 8)?;
    let size = entry.header.number(56, 8)?;
    if size > LARGEST_ENTRY {
        return Err(refusal(format_args!("an entry claims {size} bytes, and the limit is 2 GiB")));
    }
    let code = if flags & LZ4_FLAG != 0 {
        lz4_flex::block::decompress(compressed.0, size as usize).map_err(damaged)?
    } else if flags & ZSTD_FLAG != 0 {
        let decoder = ruzstd::decoding::StreamingDecoder::new(compressed.0).map_err(damaged)?;
        let mut code = Vec::new();
        decoder.take(size + 1).read_to_end(&mut code).map_err(damaged)?;
        code
    } else {
        return Err(refusal("its compression is unknown; compile it with `nvcc --no-compress`"));
    };
    if code.len() as u64 != size {
        return Err(damaged("an entry does not have the size that it claims"));
    }
    Ok(code.into())
}
