//! Listing a checkpoint, and loading only some of it.

use std::fs;
use std::ops::Range;

use cuda_core::safetensors::{Checkpoint, Loader, Selection};
use cuda_core::{Arena, ErrorKind, MIB, Result, Stream};
use cuda_test_utils::{Fixture, stream};
use fastrand::Rng;
use rstest::rstest;
use safetensors::Dtype;
use safetensors::slice::TensorIndexer;
use safetensors::tensor::TensorView;

use crate::{Described, assert_says, contents, save};

fn range(dimension: usize, range: Range<usize>) -> Selection {
    Selection::Range { dimension, range }
}

fn rank(dimension: usize, rank: usize, ranks: usize) -> Selection {
    Selection::Rank { dimension, rank, ranks }
}

/// The bytes that the reference crate gives for a range of each dimension.
fn reference(tensor @ &(_, dtype, shape): &Described<'_>, ranges: &[Range<usize>]) -> Vec<u8> {
    let data = contents(tensor);
    let view = TensorView::new(dtype, shape.to_vec(), &data).unwrap();
    let indexers = Vec::from_iter(ranges.iter().cloned().map(TensorIndexer::from));
    Vec::from_iter(view.sliced_data(&indexers).unwrap()).concat()
}

#[test]
fn a_checkpoint_is_listed_with_no_gpu() -> Result<()> {
    let folder = tempfile::tempdir()?;
    save(&folder, "model.safetensors", &[("a", Dtype::F32, &[3, 2]), ("b", Dtype::F4, &[6])]);
    let checkpoint = Checkpoint::open(&folder)?;
    let listed =
        checkpoint.tensors().iter().map(|it| (it.name(), it.dtype(), it.shape(), it.size()));
    assert_eq!(
        Vec::from_iter(listed),
        [("a", Dtype::F32, &[3, 2][..], 24), ("b", Dtype::F4, &[6], 3)]
    );
    assert_eq!(checkpoint.size(), 27);
    assert_eq!(*checkpoint.metadata(), [("format".into(), "pt".into())].into());
    Ok(())
}

#[rstest]
#[case("null", &[])]
#[case(r#"{"step": 7, "note": "a\nb"}"#, &[("note", "a\nb"), ("step", "7")])]
fn metadata_that_is_not_all_strings_is_read(#[case] json: &str, #[case] expected: &[(&str, &str)]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let header = format!(r#"{{"__metadata__": {json}}}"#);
    fs::write(&file, [&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
    let checkpoint = Checkpoint::open(&file).unwrap();
    let found = checkpoint.metadata().iter().map(|(key, value)| (&**key, &**value));
    assert_eq!(Vec::from_iter(found), expected);
}

#[rstest]
fn skipped_tensors_take_no_memory(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let arena = Arena::builder(stream.device()).build()?;
    let tensors: [Described<'_>; 3] =
        [("a", Dtype::U8, &[5]), ("b", Dtype::U8, &[MIB]), ("c", Dtype::U8, &[4, 3])];
    let checkpoint = Checkpoint::open(save(&folder, "a", &tensors))?;
    let chosen = checkpoint.select(|tensor| match tensor.name() {
        "a" => Selection::Whole,
        "b" => Selection::Skip,
        _ => range(1, 2..2),
    })?;
    let loaded = Loader::new(&stream).resource(&arena).load(&chosen)?;
    assert!(loaded.keys().eq(["a", "c"]));
    assert_eq!(stream.download(loaded["a"].bytes())?, contents(&tensors[0]));
    assert_eq!((loaded["c"].shape(), arena.stats().live), (&[4, 0][..], 256));
    let none = checkpoint.select(|_| Selection::Skip)?;
    assert!(Loader::new(&stream).load(&none)?.is_empty());
    Ok(())
}

#[rstest]
fn random_slices_equal_those_of_the_reference(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut random = Rng::with_seed(3);
    for _ in 0..150 {
        let mut shape = Vec::from_iter((0..random.usize(1..=4)).map(|_| random.usize(1..6)));
        // So that some gaps are read through, and some are not.
        *shape.last_mut().unwrap() *= random.choice([1, 1, 400]).unwrap();
        let dtype = random.choice([Dtype::U8, Dtype::BF16, Dtype::F32]).unwrap();
        let tensors =
            [("before", Dtype::F64, &[3][..]), ("cut", dtype, &shape), ("z", Dtype::U8, &[9])];
        let mut checkpoint = Checkpoint::open(save(&folder, "a", &tensors))?;
        let mut ranges = Vec::from_iter(shape.iter().map(|&extent| 0..extent));
        for _ in 0..random.usize(1..=3) {
            let dimension = random.usize(..shape.len());
            let so_far = ranges[dimension].clone();
            let start = random.usize(..so_far.len());
            let end = random.usize(start + 1..=so_far.len());
            ranges[dimension] = so_far.start + start..so_far.start + end;
            checkpoint = checkpoint.select(|tensor| match tensor.name() {
                "cut" => range(dimension, start..end),
                _ => Selection::Whole,
            })?;
        }
        let loaded = Loader::new(&stream).load(&checkpoint)?;
        assert_eq!(loaded["cut"].shape(), Vec::from_iter(ranges.iter().map(Range::len)));
        let found = stream.download(loaded["cut"].bytes())?;
        assert!(found == reference(&tensors[1], &ranges), "{ranges:?} of {shape:?} of {dtype:?}");
        assert_eq!(stream.download(loaded["z"].bytes())?, contents(&tensors[2]));
    }
    Ok(())
}

/// Each is several pieces long, and its rows straddle them.
#[rstest]
#[case::rows(&[3000, 4101], 0)]
#[case::wide_gaps(&[3000, 4101], 1)]
#[case::narrow_gaps(&[30_000, 303], 1)]
#[case::long_runs(&[2, 3, 1_500_001], 1)]
fn each_ranks_part_of_a_large_tensor_is_right(
    stream: Fixture<Stream>,
    #[case] shape: &[usize],
    #[case] dimension: usize,
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let tensor = ("a", Dtype::U8, shape);
    let checkpoint = Checkpoint::open(save(&folder, "a", &[tensor]))?;
    for index in 0..3 {
        let part = checkpoint.select(|_| rank(dimension, index, 3))?;
        let loaded = Loader::new(&stream).load(&part)?;
        let mut ranges = Vec::from_iter(shape.iter().map(|&extent| 0..extent));
        ranges[dimension] = index * shape[dimension] / 3..(index + 1) * shape[dimension] / 3;
        assert!(stream.download(loaded["a"].bytes())? == reference(&tensor, &ranges));
    }
    Ok(())
}

#[rstest]
fn a_packed_type_is_cut_between_bytes(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let tensor = ("a", Dtype::F6_E2M3, &[2, 8][..]);
    let half = Checkpoint::open(save(&folder, "a", &[tensor]))?.select(|_| rank(1, 1, 2))?;
    let loaded = Loader::new(&stream).load(&half)?;
    let whole = contents(&tensor);
    assert_eq!(stream.download(loaded["a"].bytes())?, [&whole[3..6], &whole[9..]].concat());
    Ok(())
}

#[rstest]
#[case(Dtype::F32, &[6, 4], rank(0, 0, 4), "does not divide among 4")]
#[case(Dtype::F32, &[6, 4], rank(1, 2, 2), "rank 2 of 2")]
#[case(Dtype::F32, &[6, 4], rank(1, 0, 0), "rank 0 of 0")]
#[case(Dtype::F32, &[6, 4], rank(2, 0, 1), "no dimension 2")]
#[case(Dtype::F32, &[], rank(0, 0, 1), "no dimension 0")]
#[case(Dtype::F32, &[6, 4], range(1, 2..5), "no indices 2..5")]
#[case(Dtype::F32, &[6, 4], range(1, Range { start: 3, end: 2 }), "no indices 3..2")]
#[case(Dtype::F4, &[2, 6], rank(1, 0, 2), "split a byte")]
#[case(Dtype::F4, &[2, 6], range(1, 1..3), "split a byte")]
#[case(Dtype::F4, &[2, 3], range(1, 0..2), "split a byte")]
#[case(Dtype::F4, &[2, 3], rank(0, 0, 2), "split a byte")]
fn a_slice_that_cannot_be_cut_names_the_tensor(
    #[case] dtype: Dtype,
    #[case] shape: &[usize],
    #[case] selection: Selection,
    #[case] cause: &str,
) {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = Checkpoint::open(save(&folder, "file", &[("q", dtype, shape)])).unwrap();
    let error = checkpoint.select(|_| selection.clone()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_says(error, &["file", "\"q\"", cause]);
}

#[cfg(target_os = "linux")]
#[rstest]
fn a_slice_reads_only_its_own_bytes(#[values(0, 1)] dimension: usize) {
    cuda_test_utils::isolated(|| {
        let bytes_read = || -> Option<usize> {
            let text = fs::read_to_string("/proc/self/io").ok()?;
            text.lines().next()?.strip_prefix("rchar: ")?.parse().ok()
        };
        cuda_test_utils::require!(bytes_read().is_some(), "needs the kernel's I/O accounting");
        let stream = stream();
        let folder = tempfile::tempdir().unwrap();
        let path = save(&folder, "a", &[("a", Dtype::BF16, &[2048, 4096])]);
        // The driver reads files of its own at first.
        Loader::new(&stream).load(&path).unwrap();
        let before = bytes_read().unwrap();
        let part = Checkpoint::open(path).unwrap().select(|_| rank(dimension, 5, 8)).unwrap();
        Loader::new(&stream).load(&part).unwrap();
        let read = bytes_read().unwrap() - before;
        assert!((2 * MIB..2 * MIB + MIB / 8).contains(&read), "{read}");
    });
}

#[rstest]
fn a_file_that_is_replaced_after_it_was_listed_is_refused(stream: Fixture<Stream>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = save(&folder, "a", &[("a", Dtype::U8, &[8])]);
    let checkpoint = Checkpoint::open(&path)?;
    let other = save(&folder, "b", &[("b", Dtype::U8, &[8])]);
    fs::File::options().write(true).open(&other)?.set_modified(path.metadata()?.modified()?)?;
    fs::rename(other, &path)?;
    let error = Loader::new(&stream).load(&checkpoint).unwrap_err();
    assert_says(error, &["since the checkpoint was opened"]);
    Ok(())
}
