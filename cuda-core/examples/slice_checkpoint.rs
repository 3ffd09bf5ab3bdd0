//! Lists a checkpoint, or loads one rank's part of it and saves that.

use std::error::Error;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use cuda_core::safetensors::{Checkpoint, Loader, Selection};
use cuda_test_utils::TestDriver;
use safetensors::tensor::TensorView;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Lists the tensors of a checkpoint, as one rank would load them.
#[derive(Parser)]
struct Options {
    /// A safetensors file, an index of shards, or a folder.
    path: PathBuf,
    /// The dimension to cut. A tensor that lacks it stays whole.
    #[arg(long, default_value = "0")]
    dimension: usize,
    #[arg(long, default_value = "0")]
    rank: usize,
    #[arg(long, default_value = "1")]
    ranks: usize,
    /// Load the tensors, and save what the device then has as this new safetensors file.
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

fn main() -> ExitCode {
    if let Err(error) = run(Options::parse()) {
        eprintln!("slice_checkpoint: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(Options { path, dimension, rank, ranks, save }: Options) -> Result<()> {
    let checkpoint =
        Checkpoint::open(path)?.select(|tensor| match tensor.shape().get(dimension) {
            Some(_) => Selection::Rank { dimension, rank, ranks },
            None => Selection::Whole,
        })?;
    let mut out = io::stdout().lock();
    for tensor in checkpoint.tensors() {
        writeln!(out, "{:?}: {:?} of {:?}", tensor.name(), tensor.shape(), tensor.dtype())?;
    }
    writeln!(out, "{} bytes; {:?}", checkpoint.size(), checkpoint.metadata())?;
    save.map_or(Ok(()), |path| load_and_save(&checkpoint, &path))
}

fn load_and_save(checkpoint: &Checkpoint, path: &Path) -> Result<()> {
    if path.exists() {
        return Err(format!("{} exists; name a new file", path.display()).into());
    }
    let driver = TestDriver::from_env()?;
    let stream = driver.open(0)?.new_stream()?;
    let tensors = Loader::new(&stream).load(checkpoint)?;
    let contents = tensors.values().map(|tensor| stream.download(tensor.bytes()));
    let contents = contents.collect::<cuda_core::Result<Vec<_>>>()?;
    let mut views = Vec::new();
    for ((name, tensor), bytes) in tensors.iter().zip(&contents) {
        views.push((name, TensorView::new(tensor.dtype(), tensor.shape().to_vec(), bytes)?));
    }
    let metadata = checkpoint.metadata().clone().into_iter().collect();
    Ok(safetensors::serialize_to_file(views, Some(metadata), path)?)
}
