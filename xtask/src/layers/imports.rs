//! The paths that leave a folder. They are found in tokens, so that macro bodies and attributes are
//! read like any other code.

use proc_macro2::TokenTree::{self, Group, Ident, Punct};
use proc_macro2::{Delimiter, Span};

use super::source::{Source, tokens};
use super::{FOLDERS, STANDALONE, Violation};

pub(super) fn check(source: &Source) -> Vec<Violation> {
    let mut scan = Scan { source, folder: source.folder().unwrap_or_default(), found: Vec::new() };
    scan.code(&tokens(&source.syntax), source.depth());
    scan.found
}

struct Scan<'a> {
    source: &'a Source,
    folder: &'a str,
    found: Vec<Violation>,
}

impl Scan<'_> {
    /// Scans code that is `depth` modules below the crate root.
    fn code(&mut self, mut rest: &[TokenTree], depth: usize) {
        loop {
            rest = match rest {
                [] => return,
                [Ident(word), Group(scope), rest @ ..] if word == "pub" && is_scope(scope) => rest,
                [Ident(word), Ident(_), Group(body), rest @ ..] if word == "mod" => {
                    self.code(&tokens(body.stream()), depth + 1);
                    rest
                }
                [Ident(word), Ident(_), rest @ ..]
                    if word == "extern" && matches!(rest, [Ident(name), ..] if name != "self") =>
                {
                    rest
                }
                [Ident(word), ..] if word == "crate" || word == "super" => self.path(rest, depth),
                [Ident(word), rest @ ..] if word == "cuda_driver" && self.folder == "fit" => {
                    self.flag(word.span(), "fit-without-cuda", "fit/ names `cuda_driver`".into());
                    rest
                }
                [Punct(hash), Group(attribute), rest @ ..]
                    if hash.as_char() == '#'
                        && matches!(&tokens(attribute.stream())[..], [Ident(it), ..] if it == "path") =>
                {
                    let message = "`#[path]` hides which folder a module belongs to";
                    self.flag(hash.span(), "module-path", message.into());
                    rest
                }
                [Group(group), rest @ ..] => {
                    self.code(&tokens(group.stream()), depth);
                    rest
                }
                [_, rest @ ..] => rest,
            };
        }
    }

    /// Follows a path or a use tree up to its first name, and returns the tokens after that.
    fn path<'t>(&mut self, path: &'t [TokenTree], depth: usize) -> &'t [TokenTree] {
        let [first, rest @ ..] = path else { return path };
        let depth = match first {
            Ident(word) if word == "crate" => 0,
            Ident(word) if word == "super" => depth.saturating_sub(1),
            Ident(word) if word == "self" => depth,
            Group(trees) if trees.delimiter() == Delimiter::Brace => {
                let is_comma = |token: &_| matches!(token, Punct(it) if it.as_char() == ',');
                for tree in tokens(trees.stream()).split(is_comma) {
                    self.path(tree, depth);
                }
                return rest;
            }
            name => {
                if depth == 0 {
                    self.name_at_root(name);
                }
                return rest;
            }
        };
        match rest {
            [Punct(a), Punct(b), rest @ ..] if [a.as_char(), b.as_char()] == [':'; 2] => {
                self.path(rest, depth)
            }
            _ if depth == 0 => {
                let message = "an alias of the crate root hides which folders are used";
                self.flag(first.span(), "root-path", message.into());
                rest
            }
            _ => rest,
        }
    }

    fn name_at_root(&mut self, name: &TokenTree) {
        let rank = |name: &str| FOLDERS.iter().position(|&folder| folder == name);
        match rank(&name.to_string()) {
            None => {
                let message = format!("`crate::{name}` hides a dependency; name the folder");
                self.flag(name.span(), "root-path", message);
            }
            used if STANDALONE.contains(&self.folder) && used > rank(self.folder) => {
                let message = format!("{}/ must stand alone, but imports {name}/", self.folder);
                self.flag(name.span(), "standalone", message);
            }
            Some(_) => {}
        }
    }

    fn flag(&mut self, at: Span, rule: &'static str, message: String) {
        self.found.push(self.source.violation(at.start().line, rule, message));
    }
}

/// Whether the group after `pub` limits visibility, and is not a field's tuple type.
fn is_scope(group: &proc_macro2::Group) -> bool {
    match &tokens(group.stream())[..] {
        [Ident(_)] => true,
        [Ident(word), ..] => word == "in",
        _ => false,
    }
}
