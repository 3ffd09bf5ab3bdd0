//! Which checkpoint a folder stands for. Where its files leave a doubt, the user must name one.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::host::Host;
use super::index::Index;
use super::names::{FileRole, Name};
use crate::base::{Error, ErrorKind, Result};

/// The stems under which transformers and diffusers save a model.
const MODELS: [&str; 2] = ["model", "diffusion_pytorch_model"];
const ADAPTERS: [&str; 2] = ["adapter_model", "pytorch_lora_weights"];
/// Beside one of these, a safetensors file with another stem is likely to be only a part.
const MODEL_IS_ELSEWHERE: [&str; 5] = [
    "adapter_config.json",
    "diffusion_pytorch_model.bin",
    "model_index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

/// The file or the index to load.
pub(super) fn find_in(folder: &Path, host: Host<'_>) -> Result<PathBuf> {
    let names = Name::all_in(folder)?;
    let candidates = candidates(folder, &names)?;
    let chosen = only_checkpoint(folder, &candidates, host).map_err(|error| {
        let is_other = |name: &&Name| !candidates.iter().any(|it| it.file == name.file);
        let others =
            names.iter().filter(is_other).filter(|it| !matches!(it.role, FileRole::Shard(_)));
        match Vec::from_iter(others.map(|name| &name.file))[..] {
            [] => error,
            ref others => error.about(format_args!("passing over {others:?}")),
        }
    })?;
    Ok(folder.join(chosen))
}

/// The model's files come before any others, and the plain weights before a variant.
fn candidates<'a>(folder: &Path, names: &'a [Name]) -> Result<Vec<&'a Name>> {
    let mut models = Vec::from_iter(names.iter().filter(|name| MODELS.contains(&&*name.stem)));
    if models.iter().any(|name| name.variant.is_empty()) {
        models.retain(|name| name.variant.is_empty());
    }
    if !models.is_empty() {
        return Ok(models);
    }
    let (adapters, others): (Vec<_>, Vec<_>) =
        names.iter().partition(|name| ADAPTERS.contains(&&*name.stem));
    let Some(Name { file, .. }) = others.first() else {
        let problem = match adapters.first() {
            Some(Name { file, .. }) => format!(
                "it holds an adapter and no model; name the base model's folder, or {file:?} to \
                 load the adapter"
            ),
            None => "it holds no *.safetensors and no *.safetensors.index.json".to_owned(),
        };
        return Err(Error::of(ErrorKind::NotFound, problem));
    };
    match MODEL_IS_ELSEWHERE.iter().find(|sign| folder.join(sign).exists()) {
        Some(sign) => Err(Error::invalid(format!(
            "beside {sign:?}, {file:?} may not be the model; name the file to load"
        ))),
        None => Ok(others),
    }
}

fn only_checkpoint<'a>(folder: &Path, names: &[&'a Name], host: Host<'_>) -> Result<&'a Path> {
    let indexes = Vec::from_iter(names.iter().filter(|name| matches!(name.role, FileRole::Index)));
    let mut listed = BTreeMap::new();
    for index in &indexes {
        listed.extend(Index::read(&folder.join(&index.file), host)?.shards);
    }
    // Saving again can leave the old shards, and the index is written last.
    let time =
        |name: &Name| fs::metadata(folder.join(&name.file)).and_then(|it| it.modified()).ok();
    let is_left_over = |shard: &Name| {
        let mut own =
            indexes.iter().filter(|it| it.stem == shard.stem && it.variant == shard.variant);
        own.any(|index| time(shard) <= time(index))
    };
    let mut checkpoints = Vec::from_iter(names.iter().filter(|name| match name.role {
        FileRole::Index => true,
        FileRole::Whole => !listed.contains_key(&name.file),
        FileRole::Shard(_) => !listed.contains_key(&name.file) && !is_left_over(name),
    }));
    checkpoints.dedup_by(|a, b| match (&a.role, &b.role) {
        (FileRole::Shard(a), FileRole::Shard(b)) => a.series == b.series,
        _ => false,
    });

    let [Name { file, role, .. }] = checkpoints[..] else {
        let files = Vec::from_iter(checkpoints.iter().map(|name| &name.file));
        return Err(Error::invalid(format!(
            "it holds {files:?}, which belong to different checkpoints; name one, or remove the rest"
        )));
    };
    match role {
        FileRole::Shard(shard) if !shard.is_the_only_one() => {
            let missing = shard.series.first_missing(names.iter().map(|name| &name.file));
            let missing = missing.map(|name| format!(", nor {name:?}")).unwrap_or_default();
            let problem =
                format!("it holds the shard {file:?}, but no index{missing}; finish the download");
            Err(Error::of(ErrorKind::NotFound, problem))
        }
        _ => {
            let mut tensors = listed.iter().flat_map(|(shard, all)| all.first().zip(Some(shard)));
            let Some((name, shard)) = tensors.find(|(_, shard)| !folder.join(shard).exists())
            else {
                return Ok(file);
            };
            let problem =
                format!("it lacks {shard:?}, where {file:?} puts {name:?}; finish the download");
            Err(Error::of(ErrorKind::NotFound, problem))
        }
    }
}
