//! Giving commands.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::{Failure, Status};

/// A process that is stopped must not hold up those who only ask after it.
const STATUS_PATIENCE: Duration = Duration::from_secs(2);

/// Writes a line, with no `SIGPIPE` if nobody reads it.
pub fn send(socket: &UnixStream, line: &str) -> io::Result<()> {
    let line = format!("{line}\n");
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        rest = &rest[rustix::io::retry_on_intr(|| net::send(socket, rest, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

/// Who is at the other end of a socket.
#[derive(Debug, Clone, Copy)]
pub struct Peer {
    /// `None` if this process cannot see it, as when it is in another container.
    pub pid: Option<u32>,
    /// The effective user's ID.
    pub user: u32,
}

impl Peer {
    /// rustix cannot represent a peer with no process ID.
    pub fn of(socket: &UnixStream) -> io::Result<Self> {
        let mut found = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (out, mut size) = ((&raw mut found).cast(), size_of::<libc::ucred>() as _);
        // SAFETY: `out` has room for `size` bytes.
        let failed = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                out,
                &mut size,
            )
        };
        if failed != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { pid: (found.pid > 0).then_some(found.pid as u32), user: found.uid })
    }
}

/// A process's socket.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Program(PathBuf);

/// The connection for one command.
#[derive(Debug)]
pub struct Connection(BufReader<UnixStream>);

impl Program {
    /// The process that listens there.
    pub fn at(socket: PathBuf) -> Self {
        Self(socket)
    }

    /// Where it listens.
    pub fn socket(&self) -> &Path {
        &self.0
    }

    /// `None` if the process has ended. Each reply may take up to `patience`.
    pub fn connect(&self, patience: Option<Duration>) -> io::Result<Option<Connection>> {
        // A blocking connect would wait for a stopped process, once its queue is full.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        match net::connect(&socket, &SocketAddrUnix::new(&self.0)?) {
            Err(rustix::io::Errno::NOENT) => return Ok(None),
            Err(rustix::io::Errno::CONNREFUSED) => {
                // It was killed. No other process ever gets that name.
                _ = fs::remove_file(&self.0);
                return Ok(None);
            }
            connected => connected?,
        }
        let socket = UnixStream::from(socket);
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(patience)?;
        Ok(Some(Connection(BufReader::new(socket))))
    }

    /// It needs no answer from the process.
    pub fn pid(&self) -> Option<u32> {
        Peer::of(self.connect(None).ok()??.socket()).ok()?.pid
    }

    /// `None` if the process has ended.
    pub fn status(&self) -> io::Result<Option<Status>> {
        self.ask_status("status", STATUS_PATIENCE)
    }

    /// Like [`Program::status`], and slower, with what the driver holds.
    pub fn full_status(&self) -> io::Result<Option<Status>> {
        self.ask_status("status driver", 5 * STATUS_PATIENCE)
    }

    fn ask_status(&self, command: &str, patience: Duration) -> io::Result<Option<Status>> {
        let Some(mut connection) = self.connect(Some(patience))? else { return Ok(None) };
        match connection.exchange(command) {
            Ok(reply) => Ok(Some(serde_json::from_str(reply.trim_start_matches("ok "))?)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(explained(&error)),
            Err(_) => Ok(None),
        }
    }
}

fn explained(error: &io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::other("it does not answer; is it stopped?"),
        _ => io::Error::other("it has ended"),
    }
}

impl Connection {
    /// Sends a line, and gives what follows `ok` in the reply.
    pub fn ask(&mut self, line: &str) -> Result<String, Failure> {
        let reply = self.exchange(line).map_err(|error| explained(&error).to_string())?;
        match reply.split_once(' ').unwrap_or((&reply, "")) {
            ("ok", rest) => Ok(rest.to_owned()),
            ("busy", _) => Err(Failure::Busy),
            (_, reason) => Err(Failure::Error(reason.to_owned())),
        }
    }

    /// For what follows a reply, such as descriptors. It must be asked for, so that it is not read ahead.
    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    fn exchange(&mut self, line: &str) -> io::Result<String> {
        send(self.socket(), line)?;
        let mut reply = String::new();
        if self.0.read_line(&mut reply)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(reply.trim_end().to_owned())
    }
}
