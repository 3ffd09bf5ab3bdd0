//! Which files opt in to `unsafe`, which the crate root denies.

use proc_macro2::TokenTree::{self, Group, Ident};
use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod};

use super::source::{Source, tokens};
use super::{STANDALONE, Violation};

const PERMISSIVE_LEVELS: [&str; 3] = ["allow", "expect", "warn"];

pub(super) fn check(sources: &[Source]) -> Vec<Violation> {
    let mut found = Vec::new();
    if !sources.iter().any(|it| it.path == "lib.rs" && it.syntax.attrs.iter().any(denies)) {
        let message = "the crate root lacks `#![deny(unsafe_code)]`".into();
        found.push(Violation { path: "lib.rs".into(), line: 1, rule: "deny-unsafe", message });
    }
    for source in sources {
        let Some(&line) = opt_ins(&source.syntax).first() else { continue };
        if let Some(folder) = source.folder().filter(|folder| STANDALONE.contains(folder)) {
            let message = format!("{folder}/ may not opt in to unsafe code");
            found.push(source.violation(line, "safe-folder", message));
        }
        for line in inherited_opt_ins(&source.syntax) {
            let message = "this opt-in covers the files of child modules too".into();
            found.push(source.violation(line, "unsafe-scope", message));
        }
    }
    found
}

pub(super) fn files_opted_in(sources: &[Source]) -> usize {
    sources.iter().filter(|source| !opt_ins(&source.syntax).is_empty()).count()
}

fn denies(attribute: &Attribute) -> bool {
    attribute.meta.require_list().is_ok_and(|it| it.path.is_ident("deny") && has_lint(&it.tokens))
}

fn has_lint(lints: impl ToTokens) -> bool {
    tokens(lints).iter().any(|token| matches!(token, Ident(lint) if lint == "unsafe_code"))
}

/// The line of each opt-in. Reading tokens finds those in `cfg_attr` and in macro bodies too.
fn opt_ins(syntax: impl ToTokens) -> Vec<usize> {
    let (mut lines, mut before) = (Vec::new(), None::<TokenTree>);
    for token in tokens(syntax) {
        match (&before, &token) {
            (Some(Ident(level)), Group(lints))
                if PERMISSIVE_LEVELS.iter().any(|it| level == it) && has_lint(lints.stream()) =>
            {
                lines.push(level.span().start().line);
            }
            (_, Group(group)) => lines.extend(opt_ins(group.stream())),
            _ => {}
        }
        before = Some(token);
    }
    lines
}

/// The line of each opt-in that is in force at a `mod x;`.
fn inherited_opt_ins(file: &syn::File) -> Vec<usize> {
    let in_force = file.attrs.iter().flat_map(opt_ins).collect();
    let mut modules = Modules { in_force, inherited: Vec::new() };
    modules.visit_file(file);
    modules.inherited
}

struct Modules {
    in_force: Vec<usize>,
    inherited: Vec<usize>,
}

impl Visit<'_> for Modules {
    fn visit_item_mod(&mut self, module: &ItemMod) {
        let outer = self.in_force.len();
        self.in_force.extend(module.attrs.iter().flat_map(opt_ins));
        if module.content.is_none() {
            self.inherited.extend(&self.in_force);
        }
        visit::visit_item_mod(self, module);
        self.in_force.truncate(outer);
    }
}
