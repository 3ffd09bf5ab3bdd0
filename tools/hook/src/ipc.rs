//! CUDA IPC for the memory that stands in for `cuMemAlloc`'s.
//!
//! The driver has no such handle for mappings. Ours names the exporter's socket, where the importer
//! asks for their descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cuda_core::driver::sys::{CUmemAllocationHandleType, CUresult};
use cuda_core::driver::{Context, Mapping, PhysicalMemory, Reservation};
use cuda_core::{Access, Error, ErrorKind, Location, Result};
use ferrule_control::{Program, send};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use crate::failure::{invalid_value, io_error, real, refused};
use crate::hook::Hook;
use crate::lock;
use crate::memory::{Backing, Linear, LinearInfo};

const MAGIC: u64 = u64::from_le_bytes(*b"ferrule1");
const PATIENCE: Duration = Duration::from_secs(60);

/// What the 64 bytes of a handle say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handle {
    key: u64,
    takes_turns: bool,
    address: u64,
    serial: u64,
}

/// The exporter's reply. A descriptor follows for each piece, once the importer has asked again.
#[derive(Serialize, Deserialize)]
struct Layout {
    pieces: Vec<usize>,
    offset: usize,
    bytes: usize,
}

/// Another process's allocation. Each opening of it in one context shares the mappings.
pub(crate) struct Import {
    handle: Handle,
    openings: usize,
    _mappings: Vec<Mapping>,
}

impl Handle {
    /// The memory stays awake from now on.
    pub(crate) fn export(hook: &Hook, info: LinearInfo) -> Self {
        hook.ledger().share_range(info.address, info.bytes);
        let takes_turns = hook.settings.idle_job().is_some();
        Self { key: hook.key, takes_turns, address: info.address, serial: info.serial }
    }

    pub(crate) fn to_words(self) -> [u64; 8] {
        [MAGIC, self.key, self.takes_turns.into(), self.address, self.serial, 0, 0, 0]
    }

    /// `None` if it is the driver's own.
    pub(crate) fn from_words(
        [magic, key, takes_turns, address, serial, ..]: [u64; 8],
    ) -> Option<Self> {
        (magic == MAGIC).then_some(Self { key, takes_turns: takes_turns != 0, address, serial })
    }

    pub(crate) fn open(self, hook: &'static Hook) -> Result<u64> {
        static OPENING: Mutex<()> = Mutex::new(());
        let home = hook.current_home()?;
        if self.key == hook.key {
            return Err(refused("cuIpcOpenMemHandle", CUresult::CUDA_ERROR_INVALID_CONTEXT));
        }
        let _opening = lock(&OPENING);
        for linear in hook.linears.live().values_mut().filter(|linear| linear.info.home == home) {
            if let Backing::Import(import) = &mut linear.backing
                && import.handle == self
            {
                import.openings += 1;
                return Ok(linear.info.address);
            }
        }
        let (layout, descriptors) = self.fetch(hook)?;
        // SAFETY: virtual memory belongs to no context, so the mappings never use it.
        let context = unsafe { Context::borrow_raw(&home.gpu.device, Hook::current_context()?) };
        let range = Arc::new(Reservation::reserve(&context, layout.pieces.iter().sum(), 0, None)?);
        let (mut mappings, mut mapped) = (Vec::new(), 0);
        for (&bytes, descriptor) in layout.pieces.iter().zip(&descriptors) {
            let memory = Arc::new(PhysicalMemory::import(&context, descriptor.as_fd(), bytes)?);
            mappings.push(Mapping::map(&range, mapped, &memory)?);
            mapped += bytes;
        }
        for gpu in hook.used_gpus() {
            let grant = [(Location::Device(gpu.device.id()), Access::ReadWrite)];
            match Mapping::set_access_of_run(&mappings, &grant) {
                Err(error) if gpu.is(home.gpu) => return Err(error.into()),
                _ => {}
            }
        }
        let address = range.address().byte_add(layout.offset).as_raw();
        let import = Import { handle: self, openings: 1, _mappings: mappings };
        Ok(hook.linears.insert(Linear::new(home, address, layout.bytes, Backing::Import(import))?))
    }

    fn fetch(self, hook: &Hook) -> Result<(Layout, Vec<OwnedFd>)> {
        let failed = |reason: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::InvalidArgument,
                format!("cannot open another program's memory: {reason}"),
            )
        };
        let socket =
            hook.folder.as_ref().ok_or_else(invalid_value)?.socket(self.key, self.takes_turns);
        let connection = Program::at(socket).connect(Some(PATIENCE)).map_err(|it| failed(&it))?;
        let mut connection =
            connection.ok_or_else(|| failed(&"it has ended, or is another user's"))?;
        let reply = connection.ask(&format!("export {} {}", self.address, self.serial));
        let layout: Layout =
            serde_json::from_str(&reply.map_err(|it| failed(&it))?).map_err(|it| failed(&it))?;
        send(connection.socket(), "go").map_err(|it| failed(&it))?;
        let descriptors = layout.pieces.iter().map(|_| receive(connection.socket()));
        let descriptors = descriptors.collect::<io::Result<_>>().map_err(|it| failed(&it))?;
        Ok((layout, descriptors))
    }
}

impl Import {
    /// Says whether that was the last opening.
    pub(crate) fn close(&mut self) -> bool {
        self.openings -= 1;
        self.openings == 0
    }
}

/// The reply to `export`, and the descriptors that follow it. It needs no wake.
pub(crate) fn describe(hook: &Hook, address: u64, serial: u64) -> Result<(String, Vec<OwnedFd>)> {
    let info = hook.linears.around(address).filter(|info| info.serial == serial);
    let info = info.ok_or_else(|| Error::new(ErrorKind::NotFound, "it has been freed"))?;
    let mut ledger = hook.ledger();
    let (mut pieces, mut descriptors, mut offset) = (Vec::new(), Vec::new(), None);
    for (range, handle) in ledger.share_range(info.address, info.bytes) {
        let (kind, mut raw) =
            (CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, -1);
        // SAFETY: the ledger keeps the handle, and the descriptor that it gives is ours.
        descriptors.push(unsafe {
            real!(cuMemExportToShareableHandle((&raw mut raw).cast(), handle, kind, 0))?;
            OwnedFd::from_raw_fd(raw)
        });
        offset.get_or_insert(info.address.saturating_sub(range.start) as usize);
        pieces.push((range.end - range.start) as usize);
    }
    let layout = Layout { pieces, offset: offset.unwrap_or(0), bytes: info.bytes };
    Ok((serde_json::to_string(&layout).map_err(|error| io_error(error.into()))?, descriptors))
}

pub(crate) fn pass(socket: &UnixStream, descriptor: &OwnedFd) -> io::Result<()> {
    let (mut space, descriptors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor.as_fd()]);
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn receive(socket: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)
    })?;
    let first = rights.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    first.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}
