//! PTX, which is text.

use cuda_driver::Dim3;

use super::outline::is_the_drivers;
use super::{Declared, Outline, refusal};
use crate::base::Result;

/// The text, without the byte-order mark that editors add and the NUL that compilers add.
/// Lines end in a line feed.
pub(super) fn text(image: &[u8]) -> Result<Vec<u8>> {
    let text = image.strip_prefix("\u{feff}".as_bytes()).unwrap_or(image);
    let text = &text[..text.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    if text.trim_ascii().is_empty() {
        return Err(refusal("it is empty"));
    }
    if text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
        return Err(refusal("it is UTF-16 text; save PTX as UTF-8"));
    }
    // The driver tells formats apart by their first bytes, and some of those formats hold pointers.
    let begins_as_text = matches!(text.trim_ascii_start(), [b'.' | b'/' | b'#', ..]);
    if !begins_as_text || !text.iter().take(4).all(u8::is_ascii) {
        let start = text[..text.len().min(16)].escape_ascii();
        return Err(refusal(format_args!(
            "it is not PTX, a cubin or a fatbin, since it begins \"{start}\"; CUDA C++ must be \
             compiled first"
        )));
    }
    match text.iter().position(|&byte| byte == 0) {
        Some(offset) => Err(refusal(format_args!("its text has a NUL at offset {offset}"))),
        None if text.contains(&b'\n') => Ok(text.to_vec()),
        None => Ok(text.iter().map(|&byte| if byte == b'\r' { b'\n' } else { byte }).collect()),
    }
}

pub(super) fn outline(ptx: &str) -> Outline {
    let code = without_comments(ptx);
    let kernels = after_each(&code, ".entry").filter_map(entry).collect();
    let symbols = |linkage| after_each(&code, linkage).filter_map(symbol).collect::<Vec<_>>();
    let mut undefined = symbols(".extern");
    undefined.retain(|symbol| !is_the_drivers(symbol));
    Outline {
        kernels,
        is_relocatable: !undefined.is_empty(),
        architecture: None,
        undefined,
        exported: symbols(".visible"),
        weak: [symbols(".weak"), symbols(".common")].concat(),
    }
}

/// The name in a declaration such as `.func (.param .b32 result) name(` or `.global .u32 name;`.
/// Shared memory is left out, since the dynamic kind is `extern` and nothing defines it.
fn symbol(declaration: &str) -> Option<String> {
    let mut depth = 0usize;
    let ends_word = |c: char| c.is_whitespace() || "()[;={".contains(c);
    for piece in declaration.split_inclusive(ends_word) {
        let word = piece.trim_end_matches(ends_word);
        if word == ".shared" {
            return None;
        }
        if depth == 0 && word.starts_with(|c: char| c != '.' && !c.is_ascii_digit()) {
            return Some(word.to_owned());
        }
        depth += usize::from(piece.ends_with('('));
        depth = depth.saturating_sub(piece.ends_with(')').into());
    }
    None
}

/// The text after each use of `directive`, up to the next.
fn after_each<'a>(code: &'a str, directive: &'a str) -> impl Iterator<Item = &'a str> {
    code.split(directive).skip(1).filter(|after| after.starts_with(char::is_whitespace))
}

fn entry(text: &str) -> Option<(String, Declared)> {
    let (name, rest) = text.split_at(text.find(['(', '{', '.', ';'])?);
    let (list, rest) = match rest.strip_prefix('(') {
        Some(list) => list.split_once(')')?,
        None => ("", rest),
    };
    // Without a body, it only announces the kernel.
    let directives = rest.split_once('{')?.0;
    let stated = |directive| after_each(directives, directive).last().and_then(extents);
    let declared = Declared {
        parameters: Some(list.matches(".param").count()),
        block: stated(".reqntid"),
        needs_cluster: directives.contains(".explicitcluster"),
        largest_cluster: stated(".maxclusterrank").map(|blocks| blocks.x),
    };
    Some((name.trim().to_owned(), declared))
}

/// The one to three numbers before the next directive.
fn extents(text: &str) -> Option<Dim3> {
    let mut extents = [1; 3];
    for (extent, number) in extents.iter_mut().zip(text.split('.').next()?.split(',')) {
        *extent = integer(number.trim()).filter(|&extent| extent > 0)?;
    }
    Some(<(u32, u32, u32)>::from(extents).into())
}

fn integer(literal: &str) -> Option<u32> {
    let literal = literal.trim_end_matches('U');
    let (digits, radix) = match literal.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&literal[2..], 16),
        [b'0', b'b' | b'B', ..] => (&literal[2..], 2),
        [b'0', ..] => (literal, 8),
        _ => (literal, 10),
    };
    u32::from_str_radix(digits, radix).ok()
}

/// Quoted strings go too, since a file's name may hold anything.
fn without_comments(mut ptx: &str) -> String {
    let mut code = String::with_capacity(ptx.len());
    while let Some(start) = ptx.find(['/', '"']) {
        code.push_str(&ptx[..start]);
        code.push(' ');
        let after = |opening: usize, closing| {
            ptx[start + opening..].split_once(closing).map_or("", |(_, rest)| rest)
        };
        ptx = match ptx.as_bytes()[start..] {
            [b'/', b'/', ..] => after(2, "\n"),
            [b'/', b'*', ..] => after(2, "*/"),
            [b'"', ..] => after(1, "\""),
            _ => &ptx[start + 1..],
        };
    }
    code + ptx
}
