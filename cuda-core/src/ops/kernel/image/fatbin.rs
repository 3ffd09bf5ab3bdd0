//! Fatbins: a header, then cubins and PTX for several architectures, each with a header of its own.

use super::{Bytes, Declared, Outline, cubin, ptx, refusal};
use crate::base::Result;

pub(super) const MAGIC: &[u8] = &0xBA55_ED50u32.to_le_bytes();

const HEADER_SIZE: u64 = 16;
const ENTRY_HEADER_SIZE: u64 = 64;

pub(super) const PTX_ENTRY: u64 = 1;

pub(super) struct Entry<'a> {
    pub(super) header: Bytes<'a>,
    pub(super) code: Bytes<'a>,
    /// The start of `code`, if that is compressed.
    pub(super) compressed: Option<Bytes<'a>>,
}

/// Where the entries start, and their bytes.
fn body(image: Bytes<'_>) -> Result<(u64, Bytes<'_>)> {
    let header = image.part("the fatbin header", 0, HEADER_SIZE)?;
    let start = header.number(6, 2)?;
    let size = header.number(8, 8)?;
    if !header.0.starts_with(MAGIC) || start < HEADER_SIZE || size == 0 {
        return Err(refusal("its fatbin header is damaged, or it holds no code"));
    }
    Ok((start, image.part("the fatbin's code", start, size)?))
}

/// The size of the fatbin with which `bytes` begin.
#[cfg(feature = "link-objects")]
pub(super) fn len(bytes: Bytes<'_>) -> Result<usize> {
    body(bytes).map(|(start, entries)| start as usize + entries.0.len())
}

pub(super) fn entries(image: Bytes<'_>) -> Result<Vec<Entry<'_>>> {
    let (_, body) = body(image)?;
    let mut offset = 0;
    let mut entries = Vec::new();
    while offset < body.len() {
        let header_size = body.number(offset + 4, 4)?.max(ENTRY_HEADER_SIZE);
        let header = body.part("an entry's header", offset, header_size)?;
        if header.number(4, 4)? != header_size {
            return Err(refusal("the header of one of its entries is damaged"));
        }
        header.part("an entry's name", header.number(32, 4)?, header.number(36, 4)?)?;
        let code = body.part("an entry", offset + header_size, header.number(8, 8)?)?;
        let compressed = code.part("an entry's compressed code", 0, header.number(16, 4)?)?;
        entries.push(Entry {
            header,
            code,
            compressed: Some(compressed).filter(|it| it.len() > 0),
        });
        offset += header_size + code.len();
    }
    Ok(entries)
}

pub(super) fn check(image: Bytes<'_>) -> Result<Outline> {
    let mut outlines = Vec::new();
    for Entry { header, code, compressed } in entries(image)? {
        outlines.push(match compressed {
            None if code.0.starts_with(cubin::MAGIC) => cubin::check(code)?,
            None if header.number(0, 2)? == PTX_ENTRY => {
                ptx::outline(&String::from_utf8_lossy(code.0))
            }
            _ => Outline::default(),
        });
    }
    Ok(outlines.into_iter().reduce(common).unwrap_or_default())
}

/// Which entry the driver picks is unknown, so only what all of them say holds. A compressed one
/// says nothing.
fn common(mut first: Outline, second: Outline) -> Outline {
    let launch_rules = |declared: &Declared| Declared { parameters: None, ..*declared };
    first.kernels.retain(|name, declared| {
        let Some(other) = second.kernels.get(name) else { return false };
        declared.parameters = declared.parameters.filter(|_| declared == other);
        launch_rules(declared) == launch_rules(other)
    });
    first.is_relocatable &= second.is_relocatable;
    first
}
