//! An export on a Unix socket: the header, then the descriptors in batches by `SCM_RIGHTS`.
//!
//! The header goes alone, so that it is checked before any descriptor is accepted.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, send, sendmsg,
};

use super::Export;
use super::header::{HEADER_LEN, Header, PREFIX_LEN, malformed};
use crate::base::{Error, ErrorKind, Result};

/// Linux takes no more than 253 descriptors in a message.
const BATCH: usize = 250;
/// Credentials come too if the receiver has asked for them.
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(BATCH), ScmCredentials(1));

impl Export {
    /// Sends the export to a process that calls [`Export::receive`]. It needs no privilege.
    ///
    /// The socket is a blocking one, which no other thread writes meanwhile.
    ///
    /// # Errors
    /// [`ErrorKind::Io`]. Part of the export may have been sent, so close the socket.
    pub fn send(&self, socket: &UnixStream) -> Result<()> {
        let header = self.header.encode();
        let mut unsent = &header[..];
        while !unsent.is_empty() {
            let sent = retry_on_intr(|| send(socket, unsent, SendFlags::NOSIGNAL));
            unsent = &unsent[sent.map_err(io::Error::from)?..];
        }
        Ok(self.descriptors.chunks(BATCH).try_for_each(|batch| send_batch(socket, batch))?)
    }

    /// Waits for one export, up to the socket's read timeout. It reads no byte past the export.
    ///
    /// # Errors
    /// Those of [`Export::from_parts`], and [`ErrorKind::Io`] if the socket fails or closes. Any
    /// descriptors that came are closed, and the socket is of no further use.
    pub fn receive(mut socket: &UnixStream) -> Result<Self> {
        let mut bytes = [0; HEADER_LEN];
        socket.read_exact(&mut bytes[..PREFIX_LEN]).map_err(cut_short)?;
        Header::check_prefix(&bytes)?;
        socket.read_exact(&mut bytes[PREFIX_LEN..]).map_err(cut_short)?;
        let header = Header::decode(&bytes)?;

        let count = header.descriptors as usize;
        let mut descriptors = Vec::new();
        while descriptors.len() < count {
            descriptors.extend(receive_batch(socket, BATCH.min(count - descriptors.len()))?);
        }
        Self::new(header, descriptors)
    }
}

/// Descriptors need a byte to travel with, which is their count.
fn send_batch(socket: &UnixStream, batch: &[OwnedFd]) -> io::Result<()> {
    let borrowed: Vec<_> = batch.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&borrowed));
    let count = [batch.len() as u8];
    retry_on_intr(|| sendmsg(socket, &[IoSlice::new(&count)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

fn receive_batch(socket: &UnixStream, expected: usize) -> Result<Vec<OwnedFd>> {
    let mut count = [0];
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received =
        retry_on_intr(|| recvmsg(socket, &mut [IoSliceMut::new(&mut count)], &mut control, flags))
            .map_err(|error| cut_short(error.into()))?;
    let mut batch = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            batch.extend(descriptors);
        }
    }
    if received.bytes == 0 {
        return Err(cut_short(io::ErrorKind::UnexpectedEof.into()));
    }
    if received.flags.contains(ReturnFlags::CTRUNC) && batch.len() < expected {
        let problem = "the export's descriptors did not all arrive: this process may be at its \
                       limit of open files; raise that, or export larger chunks";
        return Err(Error::of(ErrorKind::Io, problem));
    }
    if batch.len() != expected || usize::from(count[0]) != expected {
        let found = batch.len();
        let [said] = count;
        return Err(malformed(format!(
            "{found} descriptors came as {said}, where {expected} were due"
        )));
    }
    Ok(batch)
}

fn cut_short(error: io::Error) -> Error {
    let problem = match error.kind() {
        io::ErrorKind::UnexpectedEof => "the socket closed before a whole export had arrived",
        io::ErrorKind::WouldBlock => "the socket timed out before a whole export had arrived",
        _ => return error.into(),
    };
    io::Error::new(error.kind(), problem).into()
}
