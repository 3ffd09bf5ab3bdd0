//! The bytes of an entry. docs/compiling.md has the layout.

use sha2::{Digest, Sha256};

use super::key::Key;
use crate::ops::compile::compiled::Output;

const MAGIC: &[u8] = b"FERRULEC";
/// Part of each file's name too, so that releases with different formats can share a folder.
pub(super) const VERSION: u32 = 1;

fn header(key: &Key) -> Vec<u8> {
    [MAGIC, &VERSION.to_le_bytes(), &key.0].concat()
}

pub(super) fn encode(key: &Key, output: &Output) -> Vec<u8> {
    let mut symbols: Vec<_> = output.symbols.iter().collect();
    symbols.sort_unstable();
    let texts = [&output.log].into_iter().chain(symbols.into_iter().flat_map(<[_; 2]>::from));
    let mut bytes = header(key);
    for field in [&output.image[..]].into_iter().chain(texts.map(String::as_bytes)) {
        bytes.extend((field.len() as u64).to_le_bytes());
        bytes.extend(field);
    }
    bytes.extend(Sha256::digest(&bytes));
    bytes
}

pub(super) fn decode(key: &Key, bytes: &[u8]) -> Option<Output> {
    let (covered, checksum) = bytes.split_last_chunk::<32>()?;
    let mut rest = covered.strip_prefix(&*header(key))?;
    if Sha256::digest(covered)[..] != checksum[..] {
        return None;
    }
    let image = field(&mut rest)?.to_vec();
    let log = text(&mut rest)?;
    let mut output = Output { image, log, symbols: Default::default() };
    while !rest.is_empty() {
        output.symbols.insert(text(&mut rest)?, text(&mut rest)?);
    }
    Some(output)
}

fn field<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, after) = rest.split_first_chunk()?;
    let field;
    (field, *rest) = after.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
    Some(field)
}

fn text(rest: &mut &[u8]) -> Option<String> {
    String::from_utf8(field(rest)?.to_vec()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damage_is_refused_and_none_panics_even_under_a_right_checksum() {
        let symbols = [("a<1>", "_Z1a"), ("b", "é")].map(|(a, b)| (a.into(), b.into())).into();
        let key = Key([7; 32]);
        let output = Output { image: vec![1; 9], log: "log".into(), symbols };
        let whole = encode(&key, &output);
        assert_eq!(decode(&key, &whole).unwrap().symbols, output.symbols);
        assert!((0..whole.len()).all(|len| decode(&key, &whole[..len]).is_none()));

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = whole.clone();
            bytes[random.usize(..whole.len())] ^= random.u8(1..);
            assert!(decode(&key, &bytes).is_none());
            bytes.truncate(whole.len() - 32 - random.usize(..3) * random.usize(..30));
            bytes.extend(Sha256::digest(&bytes));
            if let Some(read) = decode(&key, &bytes) {
                assert!(encode(&key, &read).len() <= bytes.len());
            }
        }
    }
}
