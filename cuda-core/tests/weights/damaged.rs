//! Safetensors files and indexes that are not sound.

use std::fs::{self, File};

use cuda_core::safetensors::{Checkpoint, Loader, Selection, Weights};
use cuda_core::{Arena, ErrorKind, MIB, Result, Stream};
use cuda_test_utils::{Fixture, stream};
use fastrand::Rng;
use rstest::rstest;
use safetensors::{Dtype, SafeTensors};

use crate::{assert_says, save};

/// As the manual states it.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const INDEX: &str = "model.safetensors.index.json";
const FIRST: &str = r#""a":{"dtype":"U8","shape":[8],"data_offsets":[0,8]}"#;

/// A file with 16 bytes of data.
fn file_with(header: &[u8]) -> Vec<u8> {
    [&header.len().to_le_bytes(), header, &Vec::from_iter(1..=16)].concat()
}

/// A sound tensor, and then `b`.
fn with_second(dtype: &str, shape: &str, offsets: &str) -> Vec<u8> {
    let second =
        format!(r#""b":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offsets}]}}"#);
    file_with(format!("{{{FIRST},{second}}}").as_bytes())
}

#[rstest]
#[case::empty(vec![], &["0 bytes are too few"])]
#[case::pointer(b"version https://git-lfs.github.com/spec/v1".into(), &["git lfs pull"])]
#[case::web_page(b"<!DOCTYPE html>".into(), &["past the limit"])]
#[case::past_the_limit((MAX_HEADER_BYTES + 1).to_le_bytes().into(), &["past the limit"])]
#[case::cut_in_the_header(MAX_HEADER_BYTES.to_le_bytes().into(), &["truncated"])]
#[case::no_json(file_with(b"{\"a\""), &["not a JSON object"])]
#[case::truncated(with_second("U8", "9", "8,17"), &["\"b\"", "truncated"])]
#[case::backwards(with_second("U8", "8", "16,8"), &["\"b\"", "ends before"])]
#[case::wrong_size(with_second("F32", "3", "8,16"), &["\"b\"", "[3] of F32"])]
#[case::vast(with_second("F32", "4294967296,4294967296", "8,8"), &["\"b\"", "not the size"])]
#[case::negative(with_second("U8", "-8", "8,16"), &["\"b\"", "misdescribed"])]
#[case::unknown_type(with_second("Q4", "8", "8,16"), &["\"b\"", "Q4"])]
#[case::overlap(with_second("U8", "8", "4,12"), &["\"b\" starts at"])]
#[case::gap(with_second("U8", "4", "12,16"), &["\"b\" starts at"])]
#[case::dimensions(with_second("U8", &format!("{}8", "1,".repeat(64)), "8,16"), &["65 dimensions"])]
#[case::bytes_after_the_last(with_second("U8", "4", "8,12"), &["4 bytes after its last tensor"])]
#[case::bytes_after_none(file_with(b"{}"), &["16 bytes after"])]
#[case::a_name_twice(
    file_with(format!("{{{FIRST},{}}}", FIRST.replace("0,8", "8,16")).as_bytes()),
    &["\"a\" is given twice"]
)]
#[case::a_name_twice_for_the_same_bytes(
    file_with(br#"{"a":{"dtype":"U8","shape":[16],"data_offsets":[0,16]},
        "\u0061":{"dtype":"F32","shape":[4],"data_offsets":[0,16]}}"#),
    &["\"a\" is given twice"]
)]
fn a_damaged_file_is_named_with_its_tensor(
    stream: Fixture<Stream>,
    #[case] bytes: Vec<u8>,
    #[case] words: &[&str],
) -> Result<()> {
    let (folder, arena) = (tempfile::tempdir()?, Arena::builder(stream.device()).build()?);
    fs::write(folder.path().join("model.safetensors"), bytes)?;
    let error = Loader::new(&stream).resource(&arena).load(&folder).unwrap_err();
    assert_eq!((error.kind(), arena.stats().peak_reserved), (ErrorKind::InvalidArgument, 0));
    assert_says(error, &[words, &["model.safetensors"]].concat());
    Ok(())
}

#[rstest]
#[case("{", &[INDEX, "not JSON"])]
#[case("[]", &[INDEX, "weight_map"])]
#[case(r#"{"weight_map":{"a":7}}"#, &[INDEX, "\"a\""])]
#[case(r#"{"weight_map":{"a":"../1"}}"#, &[INDEX, "\"a\"", "no file of this folder"])]
#[case(r#"{"weight_map":{"a":"/1"}}"#, &[INDEX, "\"a\"", "no file of this folder"])]
#[case(r#"{"weight_map":{"a":""}}"#, &[INDEX, "\"a\"", "no file of this folder"])]
#[case(r#"{"weight_map":{"a":"1","b":"gone"}}"#, &["gone", "\"b\""])]
#[case(r#"{"weight_map":{"a":"1","b":"1"}}"#, &["lacks the tensor \"b\""])]
#[case(r#"{"weight_map":{"a":"gone","a":"1"}}"#, &[INDEX, "\"a\" is given twice"])]
#[case(r#"{"weight_map":{"b":"2"},"weight_map":{"a":"1"}}"#, &["\"weight_map\" is given twice"])]
fn a_damaged_index_is_named_with_its_tensor(
    stream: Fixture<Stream>,
    #[case] index: &str,
    #[case] words: &[&str],
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    save(&folder, "1", &[("a", Dtype::U8, &[8])]);
    fs::write(folder.path().join(INDEX), index)?;
    assert_says(Loader::new(&stream).load(&folder).unwrap_err(), words);
    Ok(())
}

#[rstest]
fn a_vast_index_is_refused_unread(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    File::create(folder.path().join(INDEX))?.set_len(MAX_HEADER_BYTES + 1)?;
    assert_says(Loader::new(&stream).load(&folder).unwrap_err(), &["past the limit"]);
    Ok(())
}

#[rstest]
fn a_file_that_shrinks_during_the_load_leaves_nothing(stream: Fixture<Stream>) -> Result<()> {
    let (folder, arena) = (tempfile::tempdir()?, Arena::builder(stream.device()).build()?);
    // The callback first runs before any tensor is read.
    let path = save(&folder, "a", &[("a", Dtype::U8, &[8]), ("b", Dtype::U8, &[MIB / 2])]);
    let file = File::options().write(true).open(&path)?;
    let loader = Loader::new(&stream).on_progress(|_, _| file.set_len(1000).unwrap());
    let error = loader.resource(&arena).load(&path).unwrap_err();
    assert_eq!((error.kind(), arena.stats().reserved), (ErrorKind::Io, 0));
    assert_says(error, &["\"b\" could not be read"]);
    Ok(())
}

#[rstest]
fn a_file_that_is_saved_over_during_the_load_is_refused(stream: Fixture<Stream>) -> Result<()> {
    let (folder, arena) = (tempfile::tempdir()?, Arena::builder(stream.device()).build()?);
    let path = save(&folder, "a", &[("a", Dtype::U8, &[8]), ("b", Dtype::U8, &[MIB / 2])]);
    File::options().write(true).open(&path)?.set_modified(std::time::UNIX_EPOCH)?;
    let save_over = |_, _| drop(save(&folder, "a", &[("c", Dtype::U8, &[MIB])]));
    let error = Loader::new(&stream).on_progress(save_over).resource(&arena).load(&path);
    assert_says(error.unwrap_err(), &["changed during the load"]);
    assert_eq!(arena.stats().reserved, 0);
    Ok(())
}

fn mutate(random: &mut Rng, sound: &[u8]) -> Vec<u8> {
    const WORDS: &str = r#"0 8 16 - 1e9 , ] [ { } " \ null 18446744073709551615 F4 F64 . /"#;
    let mut bytes = sound.to_vec();
    for _ in 0..random.usize(1..=2) {
        let start = random.usize(..bytes.len());
        let end = bytes.len().min(start + random.usize(..3));
        let word = random.choice(Vec::from_iter(WORDS.split(' '))).unwrap().into();
        let choices = [vec![], vec![random.u8(..)], word];
        bytes.splice(start..end, random.choice(choices).unwrap());
    }
    bytes
}

#[rstest]
fn a_mutated_header_is_refused_or_read_as_the_reference_reads_it(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (file, mut random, mut read) = (tempfile::NamedTempFile::new()?, Rng::with_seed(1), 0);
    let sound = with_second("F16", "2, 2", "8, 16");
    for _ in 0..2000 {
        let bytes = file_with(&mutate(&mut random, &sound[8..sound.len() - 16]));
        fs::write(&file, &bytes)?;
        match (Loader::new(&stream).load(&file), SafeTensors::deserialize(&bytes)) {
            (Ok(ours), Ok(theirs)) => {
                read += 1;
                assert_eq!(ours.len(), theirs.len());
                for (name, view) in theirs.iter() {
                    assert_eq!(ours[name].shape(), view.shape());
                    assert_eq!(stream.download(ours[name].bytes())?, view.data());
                }
            }
            (Err(error), Err(_)) => assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}"),
            (ours, theirs) => panic!("{}: {ours:?}, but {theirs:?}", bytes.escape_ascii()),
        }
    }
    assert!(read > 20, "{read}");
    Ok(())
}

#[rstest]
fn a_mutated_index_is_refused_or_gives_what_it_lists(stream: Fixture<Stream>) -> Result<()> {
    let (folder, mut random, mut read) = (tempfile::tempdir()?, Rng::with_seed(2), 0);
    save(&folder, "0", &[("a", Dtype::U8, &[8])]);
    save(&folder, "8", &[("b", Dtype::U8, &[3])]);
    for _ in 0..2000 {
        let index = mutate(&mut random, br#"{"metadata": 1, "weight_map": {"a": "0", "b": "8"}}"#);
        fs::write(folder.path().join(INDEX), &index)?;
        match Loader::new(&stream).load(&folder) {
            Ok(loaded) => {
                read += 1;
                let listed: serde_json::Value =
                    serde_json::from_str(&String::from_utf8_lossy(&index)).unwrap();
                assert!(loaded.keys().eq(listed["weight_map"].as_object().unwrap().keys()));
            }
            Err(error) => assert_says(error, &[folder.path().to_str().unwrap()]),
        }
    }
    assert!(read > 20, "{read}");
    Ok(())
}

/// Numbers at the edges of a shape, and of what fits in a word.
fn any_index(random: &mut Rng) -> usize {
    let huge = [1 << 32, 1 << 61, 1 << 63, usize::MAX];
    if random.u32(..8) == 0 { random.choice(huge).unwrap() } else { random.usize(..7) }
}

fn any_selection(random: &mut Rng) -> Selection {
    let [dimension, first, second] = [random.usize(..4), any_index(random), any_index(random)];
    match random.bool() {
        true => Selection::Rank { dimension, rank: first % 4, ranks: second },
        false => Selection::Range { dimension, range: first..second },
    }
}

/// The stored index of each element that is left, in order.
fn narrowed(indices: &[usize], shape: &[usize], selection: &Selection) -> Vec<usize> {
    let (dimension, range) = match *selection {
        Selection::Rank { dimension, rank, ranks } => {
            (dimension, rank * (shape[dimension] / ranks)..(rank + 1) * (shape[dimension] / ranks))
        }
        Selection::Range { dimension, ref range } => (dimension, range.clone()),
        _ => unreachable!(),
    };
    let index_in_dimension =
        |at: usize| at / shape[dimension + 1..].iter().product::<usize>() % shape[dimension];
    let kept =
        indices.iter().enumerate().filter(|&(at, _)| range.contains(&index_in_dimension(at)));
    kept.map(|(_, &index)| index).collect()
}

#[rstest]
fn any_selection_of_any_shape_and_type_is_refused_or_gives_those_bits(
    stream: Fixture<Stream>,
) -> Result<()> {
    let (file, mut random, mut cut) = (tempfile::NamedTempFile::new()?, Rng::with_seed(3), 0);
    for _ in 0..3000 {
        let types = [("F4", 4), ("F6_E2M3", 6), ("U8", 8), ("C64", 64)];
        let (dtype, width) = random.choice(types).unwrap();
        let shape = Vec::from_iter((0..random.usize(..4)).map(|_| any_index(&mut random)));
        // Where it is too large to write, the header does not agree with the data.
        let count = shape.iter().fold(1, |count: usize, &it| count.saturating_mul(it)).min(216);
        let data = crate::pattern(count, count * width / 8);
        let (offsets, header) =
            ([0, data.len()], format!(r#""dtype":"{dtype}","shape":{shape:?}"#));
        let header = format!(r#"{{"a":{{{header},"data_offsets":{offsets:?}}}}}"#);
        fs::write(&file, [&header.len().to_le_bytes(), header.as_bytes(), &data].concat())?;
        let Ok(mut checkpoint) = Checkpoint::open(&file) else { continue };
        let mut indices = Vec::from_iter(0..count);
        for _ in 0..6 {
            let selection = any_selection(&mut random);
            match checkpoint.select(|_| selection.clone()) {
                Ok(selected) => {
                    indices = narrowed(&indices, checkpoint.tensors()[0].shape(), &selection);
                    checkpoint = selected;
                }
                Err(error) => assert_says(error, &["the tensor \"a\""]),
            }
        }
        let is_cut = (1..count).contains(&indices.len());
        cut += usize::from(is_cut);
        let tensors = match is_cut && cut % 8 == 0 {
            true => Weights::builder(stream.device()).load(&checkpoint)?.tensors().clone(),
            false => Loader::new(&stream).load(&checkpoint)?,
        };
        let bit = |bytes: &[u8], at: usize| bytes[at / 8] >> (at % 8) & 1;
        let found = stream.download(tensors["a"].bytes())?;
        let wanted = indices.iter().flat_map(|index| index * width..(index + 1) * width);
        let found = (0..8 * found.len()).map(|at| bit(&found, at));
        assert!(found.eq(wanted.map(|at| bit(&data, at))), "{checkpoint:?}");
    }
    assert!(cut > 100, "{cut}");
    Ok(())
}
