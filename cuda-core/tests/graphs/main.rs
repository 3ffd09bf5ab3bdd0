//! Capture and replay.

mod capture;
mod holding;
mod host_slices;
mod ordering;
mod outside;
mod pool;
mod sleep;
mod stand_ins;
mod temporaries;
mod waiting;
mod wrong_stream;

use cuda_core::{Result, Stream};
use cuda_test_utils::Rig;
use cuda_test_utils::kernels::Kernels;

const LEN: usize = 1024;

/// A stream, and kernels that have run once, since a kernel's first launch may wait for the device.
fn set_up(rig: &Rig) -> Result<(Stream, Kernels)> {
    let (stream, kernels) = (rig.device().new_stream()?, Kernels::load(rig)?);
    let (zero, mut sum) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    kernels.add_constant(&stream, &mut sum, 1)?;
    kernels.add_pairs(&stream, &zero, &zero, &mut sum)?;
    stream.synchronize()?;
    Ok((stream, kernels))
}
