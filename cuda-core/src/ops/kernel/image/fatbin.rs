//! Fatbins: a header, then cubins and PTX for several architectures, each with a header of its own.

use super::{Bytes, Declared, Outline, cubin, ptx, refusal};
use crate::base::Result;

pub(super) const MAGIC: &[u8] = &0xBA55_ED50u32.to_le_bytes();

const HEADER_SIZE: u64 = 16;
const ENTRY_HEADER_SIZE: u64 = 64;

const PTX_ENTRY: u64 = 1;

pub(super) fn check(image: Bytes<'_>) -> Result<Outline> {
    let header = image.part("the fatbin header", 0, HEADER_SIZE)?;
    let start = header.number(6, 2)?;
    let size = header.number(8, 8)?;
    if start < HEADER_SIZE || size == 0 {
        return Err(refusal("its fatbin header is damaged, or it holds no code"));
    }
    let entries = image.part("the fatbin's code", start, size)?;
    let mut offset = 0;
    let mut outlines = Vec::new();
    while offset < entries.len() {
        let header_size = entries.number(offset + 4, 4)?.max(ENTRY_HEADER_SIZE);
        let header = entries.part("an entry's header", offset, header_size)?;
        if header.number(4, 4)? != header_size {
            return Err(refusal("the header of one of its entries is damaged"));
        }
        header.part("an entry's name", header.number(32, 4)?, header.number(36, 4)?)?;
        let code = entries.part("an entry", offset + header_size, header.number(8, 8)?)?;
        let compressed_size = header.number(16, 4)?;
        code.part("an entry's compressed code", 0, compressed_size)?;
        if compressed_size == 0 && code.0.starts_with(cubin::MAGIC) {
            outlines.push(cubin::check(code)?);
        } else if compressed_size == 0 && header.number(0, 2)? == PTX_ENTRY {
            outlines.push(ptx::outline(&String::from_utf8_lossy(code.0)));
        } else {
            outlines.push(Outline::default());
        }
        offset += header_size + code.len();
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
