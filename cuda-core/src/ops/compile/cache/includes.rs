//! The headers on disk that a program may read. NVRTC does not list them.
//!
//! Every `#include` is followed whatever its conditions, into every folder that has the name. So
//! the files found are at least those that NVRTC opens, unless [`macros`] finds a doubt.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use super::key::Hasher;
use super::macros::{self, Origin, Text};
use super::scan::{self, Mention};
use crate::ops::compile::Program;
use crate::ops::compile::headers::holds_toolkit_headers;

struct Search<'a> {
    hasher: &'a mut Hasher,
    stamps: Hasher,
    /// Those of `--include-path`, the toolkit's among them.
    folders: Vec<&'a Path>,
    /// NVRTC looks here too for a name in quotes: the folder in the program's name.
    source_folder: &'a Path,
    /// The folders that hold a toolkit's headers, by each of their paths.
    toolkits: Vec<PathBuf>,
    names_tried: HashSet<PathBuf>,
    paths_tried: HashSet<PathBuf>,
    unread: Vec<PathBuf>,
    texts: Vec<Text>,
}

/// Adds the path and the text of each such header, and gives the stamps of their files. `None` if
/// they cannot be listed.
pub(super) fn hash(hasher: &mut Hasher, program: &Program, options: &[String]) -> Option<Hasher> {
    let folders = Vec::from_iter(values_of(options, ["--include-path", "-I"]).map(Path::new));
    let toolkits = folders.iter().filter(|folder| holds_toolkit_headers(folder));
    let toolkits = toolkits.flat_map(|it| it.canonicalize().into_iter().chain([it.to_path_buf()]));
    let mut search = Search {
        hasher,
        stamps: Hasher::default(),
        toolkits: toolkits.collect(),
        folders,
        source_folder: folder_of(program.name.as_ref()),
        names_tried: HashSet::new(),
        paths_tried: HashSet::new(),
        unread: Vec::new(),
        texts: Vec::new(),
    };
    for name in values_of(options, ["--pre-include", "-include"]) {
        search.look_for(name.as_ref(), Some(Path::new("")), Origin::User);
    }
    let in_memory = program.headers.iter().map(|(name, text)| (name, text));
    for (name, text) in in_memory.chain([(&program.name, &program.source)]) {
        search.follow(text.as_bytes(), name.as_ref(), Origin::User);
    }
    // The preprocessor reads these too.
    let defines = values_of(options, ["--define-macro", "-D"]);
    let defines = defines.map(|define| format!("#define {}", define.replacen('=', " ", 1)));
    for text in defines.chain(program.name_expressions.iter().cloned()) {
        search.follow(text.as_bytes(), program.name.as_ref(), Origin::User);
    }

    loop {
        search.read_all()?;
        let words = macros::words_of_computed_names(&search.texts)?;
        if !words.is_empty() {
            for folder in search.folders.clone() {
                search.look_for_names_of(&words, folder, Path::new(""))?;
            }
        }
        if search.unread.is_empty() {
            return Some(search.stamps);
        }
    }
}

impl Search<'_> {
    fn read_all(&mut self) -> Option<()> {
        while let Some(path) = self.unread.pop() {
            let Some(metadata) = fs::metadata(&path).ok().filter(|it| !it.is_dir()) else {
                continue;
            };
            let text = metadata.is_file().then(|| fs::read(&path).ok())??;
            self.hasher.path(&path).field(&text);
            self.stamps.stamp(&metadata);
            let is_toolkits = self.toolkits.iter().any(|folder| path.starts_with(folder));
            self.follow(&text, &path, if is_toolkits { Origin::Toolkit } else { Origin::User });
        }
        Some(())
    }

    /// Notes the headers that `text` names.
    fn follow(&mut self, text: &[u8], path: &Path, origin: Origin) {
        let text = scan::spliced(text);
        for mention in scan::mentions(&text) {
            match mention {
                Mention::Quoted(name) => {
                    self.look_for(name.as_ref(), Some(folder_of(path)), origin)
                }
                Mention::Angled(name) => self.look_for(name.as_ref(), None, origin),
                Mention::Macro(_) => {}
            }
        }
        self.texts.push(Text { code: scan::without_sure_comments(&text), origin });
    }

    fn look_for(&mut self, name: &Path, quoted_in: Option<&Path>, named_by: Origin) {
        let mut paths = Vec::new();
        if let Some(folder) = quoted_in {
            paths.extend([folder, self.source_folder].map(|folder| folder.join(name)));
        }
        if self.names_tried.insert(name.to_owned()) {
            paths.extend(self.folders.iter().map(|folder| folder.join(name)));
            paths.extend(name.is_absolute().then(|| name.to_owned()));
        }
        let may_lead_elsewhere = named_by == Origin::User && has_detour(name);
        for spelled in paths {
            let Some(path) = without_detours(&spelled) else { continue };
            if may_lead_elsewhere && path.is_file() {
                self.hasher.path(&spelled).path(&path);
            }
            if self.paths_tried.insert(path.clone()) {
                self.unread.push(path);
            }
        }
    }

    /// Notes each header under `folder` whose name is `start`, and then only `words`.
    fn look_for_names_of(
        &mut self,
        words: &HashSet<String>,
        folder: &Path,
        start: &Path,
    ) -> Option<()> {
        if !folder.join(start).is_dir() {
            self.look_for(start, None, Origin::Toolkit);
            return Some(());
        }
        let names = fs::read_dir(folder.join(start)).ok()?.map(|it| Some(it.ok()?.file_name()));
        for name in names.collect::<Option<BTreeSet<_>>>()? {
            if scan::words(&name.to_string_lossy()).all(|word| words.contains(word)) {
                self.look_for_names_of(words, folder, &start.join(name))?;
            }
        }
        Some(())
    }
}

fn has_detour(path: &Path) -> bool {
    path.components().any(|part| part == Component::ParentDir)
}

/// Headers that include each other through `..` would have ever longer paths.
fn without_detours(path: &Path) -> Option<PathBuf> {
    if !has_detour(path) {
        return Some(path.to_owned());
    }
    Some(folder_of(path).canonicalize().ok()?.join(path.file_name()?))
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(Path::new(""))
}

/// NVRTC takes a value after a space or `=`, straight after the name, or as the next option.
fn values_of<'a>(options: &'a [String], names: [&'a str; 2]) -> impl Iterator<Item = &'a str> {
    options.iter().enumerate().filter_map(move |(index, option)| {
        let rest =
            names.iter().find_map(|name| option.trim_start().strip_prefix(name))?.trim_start();
        match rest.strip_prefix('=').unwrap_or(rest).trim() {
            "" => options.get(index + 1).map(|next| next.trim()),
            value => Some(value),
        }
    })
}
