//! Whether macros let a program read something that the scan of its headers misses.
//!
//! Nothing is expanded. Each use is either of a form that is known to be covered, or a doubt.

use std::collections::{HashMap, HashSet};

use super::pasting;
use super::scan::{self, Definition, Mention};

/// These ask whether a file exists.
const PROBES: [&str; 3] = ["__has_include", "__has_include_next", "__has_embed"];
const CLOCKS: [&str; 3] = ["__DATE__", "__TIME__", "__TIMESTAMP__"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Toolkit,
    User,
}

/// A source, a header or the macros of the options, with its lines spliced.
pub(super) struct Text {
    pub(super) code: String,
    pub(super) origin: Origin,
}

struct Macros<'a> {
    definitions: HashMap<&'a str, Vec<(Origin, &'a Definition<'a>)>>,
    /// `PROBES`, and each macro that only passes its argument to one.
    probes: Vec<&'a str>,
}

/// The words from which the toolkit's macros can make a header's name, or `None` in case of doubt.
pub(super) fn words_of_computed_names(texts: &[Text]) -> Option<HashSet<String>> {
    let defined =
        Vec::from_iter(texts.iter().map(|it| Vec::from_iter(scan::definitions(&it.code))));
    let macros = Macros::new(texts, &defined);
    let mut computed = Vec::new();
    let mut pieces = HashSet::new();
    let mut all = macros.definitions.values().flatten();
    let may_paste_any = all.any(|(by, it)| *by == Origin::User && pasting::leaves_bracket_open(it));
    for (text @ Text { code, origin }, definitions) in texts.iter().zip(&defined) {
        let reads_clock = CLOCKS.iter().any(|clock| scan::places_of(clock, code).next().is_some());
        if reads_clock || scan::has_rare_spelling(code) {
            return None;
        }
        let names = macros.computed_names(text, definitions)?;
        if *origin == Origin::User {
            names.is_empty().then_some(())?;
            let is_macro = |word: &str| macros.definitions.contains_key(word);
            pieces.extend(pasting::operands(code, definitions, is_macro));
            if may_paste_any {
                pieces.extend(scan::words(code));
            }
        }
        computed.extend(names);
    }
    if macros.probes.iter().chain(&CLOCKS).any(|word| pasting::can_spell(word, &pieces)) {
        return None;
    }
    macros.words_behind(computed)
}

impl<'a> Macros<'a> {
    fn new(texts: &[Text], defined: &'a [Vec<Definition<'a>>]) -> Self {
        let mut macros = Self { definitions: HashMap::new(), probes: PROBES.into() };
        for (text, definitions) in texts.iter().zip(defined) {
            for definition in definitions {
                let same_name = macros.definitions.entry(definition.name).or_default();
                same_name.push((text.origin, definition));
            }
        }
        while let Some(wrapper) = (defined.iter().flatten())
            .find(|it| macros.only_passes_on(it) && !macros.probes.contains(&it.name))
        {
            macros.probes.push(wrapper.name);
        }
        macros
    }

    /// Whether it is of the form `#define HAS(name) __has_include(name)`.
    fn only_passes_on(&self, definition: &Definition<'_>) -> bool {
        let (callee, rest) = scan::word(definition.body.trim());
        let argument = rest.trim_start().strip_prefix('(').and_then(|it| it.strip_suffix(')'));
        self.probes.contains(&callee)
            && argument.is_some_and(|it| definition.parameters == [it.trim()])
    }

    fn is_users(&self, word: &str) -> bool {
        self.definitions.get(word).is_some_and(|all| all.iter().any(|(by, _)| *by == Origin::User))
    }

    /// The code behind each name that the scan may not have seen as the compiler will.
    fn computed_names<'t>(
        &self,
        text: &'t Text,
        definitions: &[Definition<'_>],
    ) -> Option<Vec<&'t str>> {
        let code = &*text.code;
        let mut computed = Vec::new();
        for mention in scan::mentions(code) {
            match mention {
                Mention::Macro(line) => computed.push(line),
                // The file has other bytes in its name.
                Mention::Quoted(name) | Mention::Angled(name) if name.contains('\u{fffd}') => {
                    return None;
                }
                _ => {}
            }
        }
        let mut scanned = None;
        for probe in &self.probes {
            for at in scan::places_of(probe, code) {
                let before = &code[..at];
                let after = &code[at + probe.len()..];
                let around = Vec::from_iter(definitions.iter().filter(|it| it.range.contains(&at)));
                let is_wrapped =
                    !around.is_empty() && around.iter().all(|it| self.only_passes_on(it));
                if is_wrapped || is_only_named(before, after) {
                    continue;
                }
                let argument = after.trim_start().strip_prefix('(')?.trim_start();
                let scanned: &HashSet<_> =
                    scanned.get_or_insert_with(|| scan::argument_offsets(code).collect());
                let is_covered = scanned.contains(&(code.len() - argument.len()))
                    && self.is_literal(argument, text.origin, &around);
                if !is_covered {
                    computed.push(scan::logical_line(argument));
                }
            }
        }
        Some(computed)
    }

    /// Whether a probe's argument names the same file wherever the macros `around` it are used.
    fn is_literal(&self, argument: &str, origin: Origin, around: &[&Definition<'_>]) -> bool {
        let may_expand = |word: &str| {
            let is_in_capitals =
                word.len() > 1 && word != word.to_lowercase() && word == word.to_uppercase();
            let may_be_built_in = word.starts_with('_') || is_in_capitals;
            self.definitions.contains_key(word)
                || around.iter().any(|definition| definition.parameters.contains(&word))
                || origin == Origin::User && may_be_built_in
        };
        match scan::name(argument) {
            // It is looked for beside the file that uses the macro.
            Some(Mention::Quoted(name)) => around.is_empty() && !name.contains("??"),
            Some(Mention::Angled(name)) => {
                name.chars().all(|c| scan::is_in_word(c) || "./-+".contains(c))
                    && !scan::words(name).any(may_expand)
            }
            _ => false,
        }
    }

    /// The words in `code` and in the macros that it uses, if the toolkit alone spells them out.
    fn words_behind(&self, mut code: Vec<&'a str>) -> Option<HashSet<String>> {
        let mut words = HashSet::new();
        while let Some(line) = code.pop() {
            // Such a name is not made of these words, or is not under a search folder.
            if line.contains(['#', '"']) || line.contains("..") || line.contains("</") {
                return None;
            }
            for word in scan::words(line).filter(|word| words.insert(word.to_string())) {
                if self.is_users(word) {
                    return None;
                }
                code.extend(
                    self.definitions.get(word).into_iter().flatten().map(|(_, it)| it.body),
                );
            }
        }
        Some(words)
    }
}

/// Whether the word between these is tested, defined, or the end of a comment.
fn is_only_named(before: &str, after: &str) -> bool {
    let before = before.trim_end_matches([' ', '\t']);
    let follows_directive = |directive: &&str| {
        before
            .strip_suffix(directive)
            .is_some_and(|it| it.trim_end_matches([' ', '\t']).ends_with('#'))
    };
    let operator = before.strip_suffix('(').unwrap_or(before).trim_end().strip_suffix("defined");
    ["ifdef", "ifndef", "define", "undef"].iter().any(follows_directive)
        || operator.is_some_and(|before| !before.ends_with(scan::is_in_word))
        || after.trim_start().starts_with("*/")
}
