//! A model's weights: loading them, sleeping with them, and serving from them.

mod backup_sizes;
mod backups;
mod capped;
mod damaged;
mod elsewhere;
mod folders;
mod heap;
mod host_memory;
mod loading;
mod scale;
mod serve;
mod sleepers;
mod slices;
mod waking;

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;

#[global_allocator]
static HEAP: heap::Watched = heap::Watched;

/// Bytes whose period is a prime, so that a misplaced piece shows. Quick in a debug build.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut period = vec![0; len.min(65_521)];
    fastrand::Rng::with_seed(seed as u64).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(65_521));
    bytes.truncate(len);
    bytes
}

/// A tensor's name, type and shape.
type Described<'a> = (&'a str, Dtype, &'a [usize]);

/// The bytes that `save` gives a tensor.
fn contents(&(name, dtype, shape): &Described<'_>) -> Vec<u8> {
    let seed = name.bytes().fold(0, |seed: usize, byte| seed.wrapping_mul(31) ^ usize::from(byte));
    pattern(seed, shape.iter().product::<usize>() * dtype.bitsize() / 8)
}

fn save(folder: impl AsRef<Path>, file: &str, tensors: &[Described<'_>]) -> PathBuf {
    let (path, data) = (folder.as_ref().join(file), Vec::from_iter(tensors.iter().map(contents)));
    let views = tensors.iter().zip(&data).map(|(&(name, dtype, shape), data)| {
        (name, TensorView::new(dtype, shape.to_vec(), data).unwrap())
    });
    let metadata = [("format".into(), "pt".into())].into();
    fs::write(&path, safetensors::serialize(views, Some(metadata)).unwrap()).unwrap();
    path
}

#[track_caller]
fn assert_says(error: impl ToString, words: &[&str]) {
    let error = error.to_string();
    assert!(words.iter().all(|it| error.contains(it)), "{words:?} are not all in: {error}");
}
