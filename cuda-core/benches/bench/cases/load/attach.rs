//! Attaching to weights that another process holds, beside loading them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use cuda_core::safetensors::Weights;
use cuda_core::share::Export;
use cuda_core::{GIB, HandleTypes, MIB, Stream};

use super::file::{Matrices, check};
use super::{in_new_process, load_weights};
use crate::measure::{Batch, Plan, Subject, Unit};
use crate::{Bench, Result};

pub(super) fn run(bench: &Bench, folder: &Path) -> Result<()> {
    let (size, bytes, shape) =
        bench.scaled(("16GiB", 16 * GIB, [4096, 4096]), ("4MiB", 4 * MIB, [128, 4096]));
    let case = format!("attach/{size}");
    if !bench.wants(&case) {
        return Ok(());
    }
    // The holder's load brings the holes into the page cache, where they are pages like any others.
    let path = folder.join("held");
    Matrices { bytes, shape }.write_ends(&path, 1)?;
    let builder = Weights::builder(&bench.device).exportable(HandleTypes::FILE_DESCRIPTOR);
    let export = builder.load(&path)?.export()?;
    let attach = Subject::batched("ferrule", |_| {
        let (here, there) = UnixStream::pair()?;
        export.send(&here)?;
        in_new_process(&["--attach".as_ref()], OwnedFd::from(there).into())
    });
    let load = Subject::batched("loading", |_| load_weights(bench, &path));
    let plan = Plan { rounds: 3, batch: Batch::Of(1), unit: Unit::GigabytesPerSecond { bytes } };
    bench.compare(&case, plan, [attach, load]);
    Ok(())
}

/// The export waits on standard input.
pub(super) fn sample(stream: &Stream) -> Result<Duration> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let start = Instant::now();
    let tensors = Export::receive(&socket)?.import_weights(stream)?;
    let taken = start.elapsed();
    check(stream, &tensors).map(|()| taken)
}
