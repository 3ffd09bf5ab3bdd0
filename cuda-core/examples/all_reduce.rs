//! Sums a vector across every GPU with NCCL, through cudarc, and checks each GPU's result.

use std::error::Error;
use std::process::ExitCode;

use cuda_core::interop::cudarc::Nccl;
use cuda_test_utils::TestDriver;
use cudarc::nccl::ReduceOp;

const LEN: usize = 1 << 20;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("all_reduce: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Small integers, whose sums are exact in any order.
fn value(rank: usize, index: usize) -> f32 {
    ((rank + 1) * (index % 100)) as f32
}

fn run() -> Outcome {
    let driver = TestDriver::from_env()?;
    println!("{}", driver.describe()?);
    if driver.machine().is_some() {
        println!("skipped: NCCL needs real GPUs");
        return Ok(());
    }
    let count = driver.driver().device_count()?;
    let devices = (0..count).map(|ordinal| driver.open(ordinal)).collect::<Result<Vec<_>, _>>()?;
    let nccl = Nccl::new(&devices)?;

    let mut buffers = Vec::new();
    for (rank, stream) in nccl.streams().enumerate() {
        buffers.push(stream.upload(&Vec::from_iter((0..LEN).map(|index| value(rank, index))))?);
    }
    nccl.group(
        &mut buffers,
        |rank, values| rank.lend_mut(values),
        |comm, values| comm.all_reduce_in_place(values, &ReduceOp::Sum),
    )?;

    for (ordinal, (stream, values)) in nccl.streams().zip(&buffers).enumerate() {
        for (index, found) in stream.download(values)?.into_iter().enumerate() {
            let expected: f32 = (0..count).map(|rank| value(rank, index)).sum();
            if found != expected {
                return Err(format!("GPU {ordinal} has {found} at {index}, not {expected}").into());
            }
        }
    }
    println!("all {LEN} sums are right on each of {count} GPUs");
    Ok(())
}
