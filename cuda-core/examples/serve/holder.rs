//! One process holds the weights, so that servers start and restart without loading them.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use cuda_core::safetensors::{Tensor, Weights};
use cuda_core::share::Export;
use cuda_core::{Device, HandleTypes, Stream};

use super::Result;

/// Loads the model, and gives it to the first `clients` that connect to `socket`.
pub(super) fn hold(
    device: &Device,
    folder: &Path,
    socket: &Path,
    clients: usize,
    out: &mut impl Write,
) -> Result<()> {
    let builder = Weights::builder(device).exportable(HandleTypes::FILE_DESCRIPTOR);
    let mut weights = builder.load(folder)?;
    let export = weights.export()?;
    let listener = UnixListener::bind(socket).map_err(|error| {
        format!("{}: {error}; if an earlier holder has left it, remove it", socket.display())
    })?;
    writeln!(out, "holding {} tensors at {}", weights.tensors().len(), socket.display())?;
    for client in listener.incoming().take(clients) {
        // A server that dies while it starts must not end the holder.
        if let Err(error) = export.send(&client?) {
            writeln!(out, "a server did not get the weights: {error}")?;
        }
    }
    Ok(fs::remove_file(socket)?)
}

pub(super) fn attach(stream: &Stream, socket: &Path) -> Result<BTreeMap<String, Tensor>> {
    let holder = UnixStream::connect(socket)
        .map_err(|error| format!("{}: {error}; start a holder with --hold", socket.display()))?;
    Ok(Export::receive(&holder)?.import_weights(stream)?)
}
