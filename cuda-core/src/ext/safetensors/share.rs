//! Sharing weights by name. The list of tensors travels as a sealed file, in the JSON of a header.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter};
use std::os::fd::OwnedFd;

use ::safetensors::tensor::TensorInfo as Entry;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use serde::Serializer;

use super::header::{self, MAX_HEADER_BYTES};
use super::host::Host;
use super::{Tensor, TensorInfo, Weights};
use crate::base::{Error, ErrorKind, Result};
use crate::ext::share::Export;
use crate::fit::ALIGNMENT;
use crate::memory::Frozen;
use crate::runtime::Stream;

impl Weights {
    /// Exports the tensors as they are now, for [`Export::import_weights`].
    ///
    /// The export and each import keep this memory, whatever becomes of these weights or this process.
    /// So a sleep frees it only once they are gone, and they do not follow a [`Weights::wake_from`].
    ///
    /// # Errors
    /// [`ErrorKind::NotSupported`] unless they were built with
    /// [`HandleTypes::FILE_DESCRIPTOR`](crate::HandleTypes::FILE_DESCRIPTOR), and [`ErrorKind::Asleep`].
    pub fn export(&mut self) -> Result<Export> {
        if self.is_asleep() {
            return Err(Error::of(ErrorKind::Asleep, "the weights are asleep; wake them first"));
        }
        let memory = self.store.memory().buffer.export()?;
        memory.into_weights(write_list(self.checkpoint.tensors())?)
    }
}

impl Export {
    /// Maps exported weights on `stream`'s device, and gives their tensors by name. Nothing is copied,
    /// and the GPU refuses a kernel's write to them. They stay valid if the exporter ends.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if the export is of another kind or device, or is malformed.
    pub fn import_weights(&self, stream: &Stream) -> Result<BTreeMap<String, Tensor>> {
        let (memory, list) = self.map_weights(stream)?;
        read_list(list, &memory.freeze()?, Host::Of(stream.driver()))
            .map_err(|error| error.about("the export's list of tensors"))
    }
}

fn write_list(tensors: &[TensorInfo]) -> io::Result<OwnedFd> {
    let file =
        File::from(memfd_create("tensors", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    let entries = tensors.iter().map(|TensorInfo { name, dtype, shape, bytes, place, .. }| {
        (name, Entry { dtype: *dtype, shape: shape.clone(), data_offsets: (*place, place + bytes) })
    });
    let mut writer = BufWriter::new(file);
    serde_json::Serializer::new(&mut writer).collect_map(entries)?;
    let file = writer.into_inner()?;
    // One importer cannot then mislead the next.
    fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file.into())
}

fn read_list(
    list: &OwnedFd,
    memory: &Frozen<u8>,
    host: Host<'_>,
) -> Result<BTreeMap<String, Tensor>> {
    let file = File::from(list.try_clone()?);
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_HEADER_BYTES {
        return Err(Error::invalid(format!("it is no file of up to {MAX_HEADER_BYTES} bytes")));
    }
    let mut tensors = BTreeMap::new();
    for info in header::parse(&file, 0..metadata.len(), 0..memory.len() as u64, host)?.tensors {
        if !info.offset.is_multiple_of(ALIGNMENT) {
            return Err(Error::invalid(format!("the tensor {:?} is not aligned", info.name)));
        }
        tensors.insert(info.name.clone(), Tensor::at(memory, info.offset as usize, &info)?);
    }
    Ok(tensors)
}
