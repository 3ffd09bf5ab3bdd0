//! Which words a program's macros could paste together with `##`.

use std::collections::HashSet;

use super::scan::{self, Definition};

/// After such a macro, any word can be in the arguments of another.
pub(super) fn leaves_bracket_open(definition: &Definition<'_>) -> bool {
    let step = |depth: usize, c| match c {
        '(' => depth + 1,
        ')' => depth.saturating_sub(1),
        _ => depth,
    };
    definition.body.chars().fold(0, step) > 0
}

/// The words of `code` that can reach a `##`: those in a macro's body, or in its arguments.
pub(super) fn operands<'a>(
    code: &'a str,
    definitions: &[Definition<'a>],
    is_defined: impl Fn(&str) -> bool,
) -> Vec<&'a str> {
    let mut operands = Vec::new();
    for Definition { parameters, body, .. } in definitions {
        operands.extend(scan::words(body).filter(|word| !parameters.contains(word)));
    }
    // NVRTC has the macros of <nv/target> built in.
    let is_macro = |word: &str| is_defined(word) || word.trim_start_matches('_').starts_with("NV_");
    let mut taken = 0;
    for word in scan::words(code).filter(|word| is_macro(word)) {
        let start = scan::offset(word, code) + word.len();
        let end = start + arguments_len(&code[start..]);
        if end > taken {
            operands.extend(scan::words(&code[start.max(taken)..end]));
            taken = end;
        }
        if taken == code.len() {
            break;
        }
    }
    operands
}

/// The length of the lists in brackets that `code` starts with. A macro may give another's name.
fn arguments_len(code: &str) -> usize {
    let mut rest = code;
    let mut depth = 0_usize;
    loop {
        rest = scan::after_blanks(rest);
        let (word, after_word) = scan::word(rest);
        let mut chars = rest.chars();
        rest = match chars.next() {
            Some('\n') => chars.as_str(),
            Some('/') if rest.starts_with("//") => rest.trim_start_matches(|c| c != '\n'),
            Some('(') => {
                depth += 1;
                chars.as_str()
            }
            _ if depth == 0 => return code.len() - rest.len(),
            Some(')') => {
                depth -= 1;
                chars.as_str()
            }
            // A directive, a raw string or a digit separator could hide a bracket.
            Some('#') if scan::begins_line(&code[..scan::offset(rest, code)]) => return code.len(),
            _ if word.ends_with('R') && after_word.starts_with('"') => return code.len(),
            Some('0'..='9') if after_word.starts_with('\'') => return code.len(),
            _ if !word.is_empty() => after_word,
            Some(quote @ ('"' | '\'')) => {
                while let Some(c) = chars.next().filter(|&c| c != quote) {
                    if c == '\\' {
                        chars.next();
                    }
                }
                chars.as_str()
            }
            Some(_) => chars.as_str(),
            None => return code.len(),
        };
    }
}

/// Whether two or more of `pieces`, each used any number of times, make `word`.
pub(super) fn can_spell(word: &str, pieces: &HashSet<&str>) -> bool {
    let mut ends = vec![0];
    for end in 1..=word.len() {
        let piece_from = |&start: &usize| word.get(start..end).filter(|piece| *piece != word);
        if ends.iter().filter_map(piece_from).any(|piece| pieces.contains(piece)) {
            ends.push(end);
        }
    }
    ends.last() == Some(&word.len())
}
