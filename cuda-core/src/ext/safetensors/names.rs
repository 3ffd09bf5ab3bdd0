//! What the name of a checkpoint's file says about it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::base::Result;

/// A name such as `model.fp16-00001-of-00002.safetensors` or `model.safetensors.index.fp16.json`.
pub(super) struct Name {
    pub(super) file: PathBuf,
    pub(super) stem: String,
    /// Such as `fp16`, or empty.
    pub(super) variant: String,
    pub(super) role: FileRole,
}

pub(super) enum FileRole {
    Whole,
    Index,
    Shard(Numbering),
}

pub(super) struct Numbering {
    number: u32,
    pub(super) series: Series,
}

/// The shards of one save, whose names differ only in their number.
#[derive(PartialEq)]
pub(super) struct Series {
    before: String,
    digits: usize,
    after: String,
    count: u32,
}

impl Name {
    /// The names in `folder` that are those of safetensors files and indexes, sorted.
    pub(super) fn all_in(folder: &Path) -> Result<Vec<Self>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(folder)? {
            names.extend(Self::parse(entry?.file_name().into()));
        }
        names.sort_by(|a, b| a.file.cmp(&b.file));
        Ok(names)
    }

    fn parse(file: PathBuf) -> Option<Self> {
        let text = file.to_string_lossy();
        let (unnumbered, role) = match (text.rsplit_once('.')?.1, Numbering::of(&file)) {
            ("json", _) if text.contains(".safetensors.") && text.contains(".index.") => {
                (text.to_string(), FileRole::Index)
            }
            ("safetensors", None) => (text.to_string(), FileRole::Whole),
            ("safetensors", Some(numbering)) => {
                let Series { before, after, .. } = &numbering.series;
                let extension = after.find('.').map_or("", |dot| &after[dot..]);
                (format!("{before}{extension}"), FileRole::Shard(numbering))
            }
            _ => return None,
        };
        // A hidden file has no stem. Libraries differ on where the variant goes.
        let (stem, rest) = unnumbered.split_once('.').filter(|(stem, _)| !stem.is_empty())?;
        let parts = rest.split('.').filter(|part| !["safetensors", "index", "json"].contains(part));
        Some(Self { stem: stem.to_owned(), variant: Vec::from_iter(parts).join("."), role, file })
    }
}

impl Numbering {
    /// Finds `-00001-of-00002` in a name.
    pub(super) fn of(file: &Path) -> Option<Self> {
        let text = file.to_string_lossy();
        let (start, end) = text.rsplit_once("-of-")?;
        let (before, number) = start.rsplit_once('-')?;
        let count = end.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        let before = before.to_owned();
        let after = end.to_owned();
        let series = Series { before, digits: number.len(), after, count };
        Some(Self { number: number.parse().ok()?, series })
    }

    pub(super) fn is_the_only_one(&self) -> bool {
        self.number == 1 && self.series.count == 1
    }
}

impl Series {
    /// The first shard that `files` lack, if they have too few. Some series count from 0.
    pub(super) fn first_missing<'a>(
        &self,
        files: impl Iterator<Item = &'a PathBuf>,
    ) -> Option<String> {
        let Self { before, digits, after, count } = self;
        let ours = files.filter_map(|file| Numbering::of(file)).filter(|it| it.series == *self);
        let numbers = Vec::from_iter(ours.map(|it| it.number));
        if numbers.len() >= *count as usize {
            return None;
        }
        let number = (1..=*count).find(|number| !numbers.contains(number))?;
        Some(format!("{before}-{number:0digits$}-of-{after}"))
    }
}
