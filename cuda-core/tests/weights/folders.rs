//! Checkpoint folders, as downloads and saves leave them.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use cuda_core::safetensors::Loader;
use cuda_core::{Result, Stream};
use cuda_test_utils::{Fixture, stream};
use rstest::rstest;
use safetensors::Dtype;
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::{assert_says, contents, save};

/// A file's name and its words: tensors for a weights file, `tensor=shard` for an index.
type Saved<'a> = (&'a str, &'a str);

const SINGLE: Saved<'_> = ("model.safetensors", "single");
const FIRST: Saved<'_> = ("model-00001-of-00002.safetensors", "a");
const SECOND: Saved<'_> = ("model-00002-of-00002.safetensors", "b");
const INDEX: Saved<'_> = (
    "model.safetensors.index.json",
    "a=model-00001-of-00002.safetensors b=model-00002-of-00002.safetensors",
);
const HALF: Saved<'_> = ("model.fp16.safetensors", "half");
const HALF_FIRST: Saved<'_> = ("model.fp16-00001-of-00002.safetensors", "x");
const HALF_SECOND: Saved<'_> = ("model.fp16-00002-of-00002.safetensors", "y");
const HALF_INDEX: Saved<'_> = (
    "model.safetensors.index.fp16.json",
    "x=model.fp16-00001-of-00002.safetensors y=model.fp16-00002-of-00002.safetensors",
);
const ADAPTER: Saved<'_> = ("adapter_model.safetensors", "lora");
const STRAY: Saved<'_> = ("model-00001-of-00003.safetensors", "stray");

/// Each file is a minute newer than the one before.
fn folder_of(files: &[Saved<'_>]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (&(name, words), minute) in files.iter().zip(1..) {
        let path = folder.path().join(name);
        if name.ends_with(".json") {
            let places = words.split(' ').filter_map(|word| word.split_once('='));
            let places: Map<_, _> = places.map(|(name, file)| (name.into(), file.into())).collect();
            fs::write(&path, json!({ "weight_map": places }).to_string()).unwrap();
        } else {
            let tensors = words.split(' ').map(|name| (name, Dtype::U8, &[8][..]));
            save(&folder, name, &Vec::from_iter(tensors));
        }
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(60 * minute);
        File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
    }
    folder
}

/// The names of the tensors, whose bytes are checked.
fn load(stream: &Stream, path: impl AsRef<Path>) -> Result<String> {
    let tensors = Loader::new(stream).load(path)?;
    for (name, tensor) in &tensors {
        assert_eq!(stream.download(tensor.bytes())?, contents(&(name, Dtype::U8, &[8])));
    }
    Ok(Vec::from_iter(tensors.into_keys()).join(" "))
}

#[rstest]
#[case::shards(&[FIRST, SECOND, INDEX], "a b")]
#[case::only_a_variant(&[HALF], "half")]
#[case::a_sharded_variant(&[HALF_FIRST, HALF_SECOND, HALF_INDEX], "x y")]
#[case::its_other_spelling(
    &[HALF_FIRST, HALF_SECOND, ("model.safetensors.fp16.index.json", HALF_INDEX.1)],
    "x y"
)]
#[case::plain_and_a_variant(&[SINGLE, HALF], "single")]
#[case::plain_and_a_sharded_variant(&[SINGLE, HALF_FIRST, HALF_SECOND, HALF_INDEX], "single")]
#[case::both_sharded(&[FIRST, SECOND, INDEX, HALF_FIRST, HALF_SECOND, HALF_INDEX], "a b")]
#[case::diffusers(
    &[
        ("diffusion_pytorch_model.safetensors", "plain"),
        ("diffusion_pytorch_model.fp16.safetensors", "half"),
        ("diffusion_pytorch_model.non_ema.safetensors", "other"),
    ],
    "plain"
)]
#[case::diffusers_with_the_variant_last(
    &[
        ("diffusion_pytorch_model-00001-of-00001.fp16.safetensors", "x"),
        (
            "diffusion_pytorch_model.safetensors.index.fp16.json",
            "x=diffusion_pytorch_model-00001-of-00001.fp16.safetensors",
        ),
    ],
    "x"
)]
#[case::beside_an_adapter(&[SINGLE, ADAPTER], "single")]
#[case::a_variant_beside_an_adapter(&[HALF, ADAPTER], "half")]
#[case::another_name_beside_an_adapter(&[("llama.safetensors", "a"), ADAPTER], "a")]
#[case::beside_another_layout(&[FIRST, SECOND, INDEX, ("consolidated.safetensors", "c")], "a b")]
#[case::an_unlisted_tensor(&[(FIRST.0, "a extra"), SECOND, INDEX], "a b extra")]
#[case::an_index_of_the_single_file(&[SINGLE, (INDEX.0, "single=model.safetensors")], "single")]
#[case::one_file_spelled_twice(&[("1", "a b"), (INDEX.0, "a=1 b=./1")], "a b")]
#[case::the_only_shard(&[("model-00001-of-00001.safetensors", "a")], "a")]
#[case::shards_of_an_earlier_save(&[STRAY, FIRST, SECOND, INDEX], "a b")]
#[case::numbered_from_zero(
    &[
        ("model-00000-of-00001.safetensors", "a"),
        ("model-00001-of-00001.safetensors", "b"),
        (INDEX.0, "a=model-00000-of-00001.safetensors b=model-00001-of-00001.safetensors"),
    ],
    "a b"
)]
fn a_folder_gives_its_whole_model(
    stream: Fixture<Stream>,
    #[case] files: &[Saved<'_>],
    #[case] tensors: &str,
) -> Result<()> {
    assert_eq!(load(&stream, folder_of(files))?, tensors);
    Ok(())
}

#[rstest]
#[case::one_shard(&[FIRST], &[SECOND.0, "no index"])]
#[case::the_last_shard(&[SECOND], &[FIRST.0, "no index"])]
#[case::one_shard_of_a_variant(&[HALF_FIRST], &[HALF_SECOND.0, "no index"])]
#[case::no_index(&[FIRST, SECOND], &[FIRST.0, "no index"])]
#[case::a_listed_shard(&[FIRST, INDEX], &[SECOND.0])]
#[case::one_shard_beside_a_variant(&[FIRST, HALF], &[SECOND.0, HALF.0])]
#[case::a_bare_index_beside_a_variant(&[INDEX, HALF], &[FIRST.0, HALF.0])]
#[case::an_unlisted_shard(
    &[FIRST, SECOND, (INDEX.0, "a=model-00001-of-00002.safetensors")],
    &[INDEX.0, SECOND.0]
)]
#[case::half_an_index(&[FIRST, (INDEX.0, "a=model-00001-of-00002.safetensors")], &[SECOND.0])]
#[case::an_empty_index(&[(INDEX.0, "")], &[INDEX.0, "no tensor"])]
#[case::an_adapter(&[ADAPTER], &[ADAPTER.0, "an adapter"])]
#[case::a_diffusers_adapter(&[("pytorch_lora_weights.safetensors", "a")], &["an adapter"])]
#[case::a_part_beside_a_pickle(
    &[("value_head.safetensors", "a"), ("pytorch_model.bin", "b")],
    &["value_head.safetensors", "pytorch_model.bin"]
)]
#[case::a_part_of_a_pipeline(&[("ae.safetensors", "a"), ("model_index.json", "")], &["model_index"])]
#[case::an_old_single_file(&[SINGLE, FIRST, SECOND, INDEX], &["\"model.safetensors\"", INDEX.0])]
#[case::old_shards(&[FIRST, SECOND, INDEX, SINGLE], &["\"model.safetensors\"", INDEX.0])]
#[case::an_old_file_and_a_new_shard(&[SINGLE, FIRST], &["\"model.safetensors\"", FIRST.0])]
#[case::an_old_variant(&[HALF, HALF_FIRST, HALF_SECOND, HALF_INDEX], &[HALF.0, HALF_INDEX.0])]
#[case::a_later_save_that_stopped(&[FIRST, SECOND, INDEX, STRAY], &[INDEX.0, STRAY.0])]
#[case::two_variants(&[HALF, ("model.bf16.safetensors", "a")], &[HALF.0, "model.bf16", "name one"])]
#[case::two_models(&[SINGLE, ("diffusion_pytorch_model.safetensors", "a")], &["name one"])]
#[case::an_old_copy(&[(FIRST.0, "a b"), SECOND, INDEX], &["\"b\"", FIRST.0, SECOND.0])]
#[case::unlisted_twice(&[(FIRST.0, "a c"), (SECOND.0, "b c"), INDEX], &["\"c\"", FIRST.0, SECOND.0])]
fn what_is_missing_or_ambiguous_is_named(
    stream: Fixture<Stream>,
    #[case] files: &[Saved<'_>],
    #[case] words: &[&str],
) {
    assert_says(load(&stream, folder_of(files)).unwrap_err(), words);
}

#[rstest]
#[case(SINGLE.0, "single")]
#[case(INDEX.0, "a b")]
#[case(HALF_INDEX.0, "x y")]
#[case(ADAPTER.0, "lora")]
#[case(FIRST.0, "a")]
fn naming_a_file_settles_the_choice(
    stream: Fixture<Stream>,
    #[case] name: &str,
    #[case] tensors: &str,
) -> Result<()> {
    let files = [SINGLE, FIRST, SECOND, INDEX, HALF_FIRST, HALF_SECOND, HALF_INDEX, ADAPTER, STRAY];
    assert_eq!(load(&stream, folder_of(&files).path().join(name))?, tensors);
    Ok(())
}

#[rstest]
fn a_gap_in_the_numbers_is_accepted_if_the_index_has_its_total_size(
    stream: Fixture<Stream>,
) -> Result<()> {
    let folder = folder_of(&[FIRST]);
    for (bytes, is_whole) in [(8, true), (16, false)] {
        let index = json!({ "metadata": { "total_size": bytes }, "weight_map": { "a": FIRST.0 } });
        fs::write(folder.path().join(INDEX.0), index.to_string())?;
        assert_eq!(load(&stream, &folder).is_ok(), is_whole);
    }
    Ok(())
}

#[cfg(unix)]
#[rstest]
fn a_snapshot_of_links_loads_and_a_broken_link_is_named(stream: Fixture<Stream>) -> Result<()> {
    let files = [FIRST, SECOND, INDEX, HALF];
    let cache = folder_of(&files);
    let (snapshot, latest) = (cache.path().join("snapshot"), cache.path().join("latest"));
    fs::create_dir(&snapshot)?;
    std::os::unix::fs::symlink("snapshot", &latest)?;
    for (blob, (name, _)) in files.into_iter().enumerate() {
        fs::rename(cache.path().join(name), cache.path().join(blob.to_string()))?;
        std::os::unix::fs::symlink(format!("../{blob}"), snapshot.join(name))?;
    }
    assert_eq!(load(&stream, &latest)?, "a b");
    for (blob, name) in [("1", SECOND.0), ("2", INDEX.0)] {
        fs::remove_file(cache.path().join(blob))?;
        assert_says(load(&stream, &latest).unwrap_err(), &[name]);
    }
    Ok(())
}

#[cfg(unix)]
#[rstest]
fn a_device_is_refused_unread(
    stream: Fixture<Stream>,
    #[values(SINGLE.0, INDEX.0)] name: &str,
) -> Result<()> {
    let folder = folder_of(&[]);
    std::os::unix::fs::symlink("/dev/zero", folder.path().join(name))?;
    assert_says(load(&stream, &folder).unwrap_err(), &[name, "not a regular file"]);
    Ok(())
}
