//! What doctests cannot see: a page that is not among them, and a link that leads nowhere.

use std::fs;
use std::path::{Path, PathBuf};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Each page's path from the root, and its text.
fn pages() -> impl Iterator<Item = (String, String)> {
    let files = fs::read_dir(root().join("docs")).unwrap();
    let paths = files.map(|file| format!("docs/{}", file.unwrap().file_name().display()));
    paths
        .filter(|path| path.ends_with(".md"))
        .chain(["README.md".into(), "CHANGELOG.md".into()])
        .map(|path| {
            let text = fs::read_to_string(root().join(&path)).unwrap();
            (path, text)
        })
}

/// The lines outside code blocks.
fn prose(text: &str) -> impl Iterator<Item = &str> {
    text.split("```").step_by(2).flat_map(str::lines)
}

/// As GitHub makes it from a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&it| it.is_alphanumeric() || "-_".contains(it)).collect()
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, section) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if section.is_empty() {
        return target.exists();
    }
    let text = fs::read_to_string(target).unwrap_or_default();
    prose(&text).any(|line| line.starts_with('#') && anchor(line) == section)
}

#[test]
fn all_rust_code_is_compiled() {
    for (path, text) in pages().filter(|(_, text)| text.contains("```rust")) {
        let is_listed = include_str!("../src/lib.rs").contains(&format!("{path:?}"));
        assert!(is_listed, "list {path} in ci/manual/src/lib.rs");
        let is_ignored = |line: &str| line.starts_with("```") && line.contains("ignore");
        assert!(!text.lines().any(is_ignored), "{path} has a block that is not compiled");
    }
}

#[test]
fn every_link_leads_somewhere() {
    let mut broken = Vec::new();
    for (path, text) in pages() {
        let links = prose(&text).flat_map(|line| line.split("](").skip(1));
        let links = links.filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            if !leads_somewhere(&root().join(&path), link) {
                broken.push(format!("{path}: {link}"));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
