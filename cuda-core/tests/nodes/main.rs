//! Tensor maps, partitions, and the nodes of a graph that are more than captured work.

mod change_costs;
mod changing_holders;
mod children;
mod conditionals;
mod device_waits;
mod failures;
mod former_buffers;
mod host_work;
mod launch_nodes;
mod listing;
mod loops;
mod model;
mod panics;
mod partitions;
mod reuse;
mod reuse_model;
mod scheduling;
mod single_changes;
mod splitting;
mod tensor_maps;
mod transfer_nodes;
mod updates;

use std::fmt::Debug;

use cuda_core::{ErrorKind, Result, Stream, Version};
use cuda_test_utils::Rig;
use cuda_test_utils::kernels::Kernels;

#[global_allocator]
static HEAP: cuda_test_utils::CountingAllocator = cuda_test_utils::CountingAllocator;

const LEN: usize = 256;

/// A stream, and kernels that have run once, since a kernel's first launch may wait for the device.
fn set_up(rig: &Rig) -> Result<(Stream, Kernels)> {
    let (stream, kernels) = (rig.device().new_stream()?, Kernels::load(rig)?);
    let (zero, mut sum) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    kernels.add_constant(&stream, &mut sum, 1)?;
    kernels.add_pairs(&stream, &zero, &zero, &mut sum)?;
    stream.synchronize()?;
    Ok((stream, kernels))
}

fn has_cuda(rig: &Rig, minor: u8) -> bool {
    rig.driver().version() >= Version::new(12, minor)
}

#[track_caller]
fn assert_refused<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{:?}: {error}",
        error.kind()
    );
}
