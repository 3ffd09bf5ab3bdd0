//! The headers and the macros that one text of C++ names.
//!
//! Every `#` counts as a directive, even in a comment or a string. Naming one too many does no harm,
//! and so nothing rests on reading the text as the compiler does.

use std::ops::Range;

pub(super) enum Mention<'a> {
    Quoted(&'a str),
    Angled(&'a str),
    /// What follows `#include`, if it is no name.
    Macro(&'a str),
}

/// A `#define`.
pub(super) struct Definition<'a> {
    pub(super) name: &'a str,
    pub(super) parameters: Vec<&'a str>,
    pub(super) body: &'a str,
    /// Of the body, in the text.
    pub(super) range: Range<usize>,
}

/// The text with its continued lines joined. The other functions take this.
pub(super) fn spliced(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    let lines = text.split_inclusive('\n');
    lines
        .map(|line| line.trim_end_matches(['\r', '\n']).strip_suffix('\\').unwrap_or(line))
        .collect()
}

/// The offset of each `#`, the word after it, and the rest of the text.
fn directives(text: &str) -> impl Iterator<Item = (usize, &str, &str)> {
    text.match_indices('#').map(|(at, _)| {
        let (directive, rest) = word(after_blanks(&text[at + 1..]));
        (at, directive, rest)
    })
}

pub(super) fn mentions(text: &str) -> Vec<Mention<'_>> {
    let mut found = Vec::new();
    for (at, directive, rest) in directives(text) {
        if ["include", "include_next", "import", "embed"].contains(&directive) {
            let rest = after_blanks(rest);
            let is_macro = || begins_line(&text[..at]) && !word(rest).0.is_empty();
            let by_macro = || is_macro().then(|| Mention::Macro(logical_line(rest)));
            found.extend(name(rest).or_else(by_macro));
        }
        found.extend(arguments(directive, rest).filter_map(name));
    }
    found
}

/// The offsets at which `mentions` looks for the name in `__has_include(<name>)`.
pub(super) fn argument_offsets(text: &str) -> impl Iterator<Item = usize> {
    let all = directives(text).flat_map(|(_, directive, rest)| arguments(directive, rest));
    all.map(|argument| offset(argument, text))
}

/// Where `part`, which is a slice of `text`, starts in it.
pub(super) fn offset(part: &str, text: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}

/// What follows each `(` in the line. `__has_include` is often behind a macro.
fn arguments<'a>(directive: &str, rest: &'a str) -> impl Iterator<Item = &'a str> + use<'a> {
    let may_ask = ["if", "elif", "define"].contains(&directive);
    let line = rest.split('\n').next().filter(|_| may_ask).unwrap_or_default();
    line.match_indices('(').map(|(at, _)| line[at + 1..].trim_start())
}

pub(super) fn definitions(text: &str) -> impl Iterator<Item = Definition<'_>> {
    directives(text).filter(|(_, directive, _)| *directive == "define").map(|(_, _, rest)| {
        let (name, rest) = word(after_blanks(rest));
        let line = logical_line(rest);
        let list = line.strip_prefix('(').and_then(|it| Some(it.split_at(it.find([')', '/'])?)));
        // After a comment in the list, the parameters count as part of the body.
        let (list, body) =
            list.map_or(("", line), |(list, body)| (list, body.trim_start_matches(')')));
        let mut parameters = Vec::from_iter(words(list));
        parameters.extend(list.contains("...").then_some("__VA_ARGS__"));
        let end = text.len() - rest.len() + line.len();
        Definition { name, parameters, body, range: end - body.len()..end }
    })
}

/// Up to the first line's end that is surely outside a comment.
pub(super) fn logical_line(text: &str) -> &str {
    let mut end = 0;
    loop {
        let line = text[end..].split('\n').next().unwrap_or_default();
        let close = |open| Some(open + 2 + text[end + open + 2..].find("*/")?);
        match line.rfind("/*").and_then(close) {
            Some(close) if close > line.len() => end += close,
            _ => return &text[..end + line.len()],
        }
    }
}

pub(super) fn name(text: &str) -> Option<Mention<'_>> {
    let until = |end: char| text[1..].split([end, '\n']).next();
    match text.as_bytes().first()? {
        b'"' => until('"').map(Mention::Quoted),
        b'<' => until('>').map(Mention::Angled),
        _ => None,
    }
}

pub(super) fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '\\') || !c.is_ascii() && c != '\u{feff}'
}

/// The word that `text` starts with, and the rest.
pub(super) fn word(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()))
}

pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c| !is_in_word(c)).filter(|word| !word.is_empty())
}

/// The offset of each place where `word` stands by itself.
pub(super) fn places_of<'a>(word: &'a str, text: &'a str) -> impl Iterator<Item = usize> {
    let is_alone = move |&at: &usize| {
        !text[..at].ends_with(is_in_word) && !text[at + word.len()..].starts_with(is_in_word)
    };
    // `contains` is the faster search, and most texts lack the word.
    let text = if text.contains(word) { text } else { "" };
    text.match_indices(word).map(|(at, _)| at).filter(is_alone)
}

fn is_blank(c: char) -> bool {
    c.is_whitespace() && c != '\n'
}

pub(super) fn after_blanks(mut text: &str) -> &str {
    loop {
        text = text.trim_start_matches(is_blank);
        match text.strip_prefix("/*").and_then(|comment| comment.split_once("*/")) {
            Some((_, rest)) => text = rest,
            None => return text,
        }
    }
}

/// Tells a directive from a comment that speaks of `#include`.
pub(super) fn begins_line(before: &str) -> bool {
    let before = before.trim_end_matches(|c| is_blank(c) && c != '\r');
    before.is_empty() || before.ends_with(['\n', '\r', '\u{feff}']) || before.ends_with("*/")
}

/// The text without those `//` comments that are comments whatever the lines before them hold.
pub(super) fn without_sure_comments(text: &str) -> String {
    let mut code = String::with_capacity(text.len());
    for line in text.split('\n') {
        let is_sure = |(before, after): &(&str, &str)| {
            !before.contains(['"', '\'', '<', '*']) && !after.contains('"') && !after.contains("*/")
        };
        code += line.split_once("//").filter(is_sure).map_or(line, |(before, _)| before);
        code.push('\n');
    }
    code
}

/// Whether a directive may be hidden by a trigraph, a digraph, or a splice that only C++23 makes.
pub(super) fn has_rare_spelling(text: &str) -> bool {
    let is_digraph = |(at, _): (usize, _)| begins_line(&text[..at]);
    let is_loose_splice = |line: &str| line.trim_end().ends_with('\\');
    ["??=", "??/"].iter().any(|trigraph| text.contains(trigraph))
        || text.contains("%:") && text.match_indices("%:").any(is_digraph)
        || text.lines().any(is_loose_splice)
}
