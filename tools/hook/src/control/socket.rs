//! The sockets: one in the user's folder, and one more if `FERRULE_CONTROL` names it.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use cuda_core::Result;
use ferrule_control::{Failure, Folder, Peer, SleepOptions, send};
use rustix::fs::{FlockOperation, flock};

use super::{execute, json, reply_to, status};
use crate::failure::{contain, invalid_value, tell};
use crate::hook::Hook;
use crate::process::{self, Private};
use crate::sleep::{self, Cause};
use crate::{ipc, lock};

const LONGEST_COMMAND: usize = 4096;
/// Their threads and descriptors are the program's, so any more wait in the socket's queue.
const MOST_CLIENTS: usize = 32;
/// For a client to send its first line, and to take a reply.
const PATIENCE: Duration = Duration::from_secs(5);
/// How much longer than its own attempt a process waits for the others of its job to be ready.
const CONFIRMATION_PATIENCE: Duration = Duration::from_secs(60);
/// No attempt of `ferrule sleep` holds the program's calls back for longer.
const LONGEST_HOLD: Duration = Duration::from_secs(120);

static SOCKETS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// If one cannot be made, the program runs without.
pub(crate) fn bind(hook: &Hook) -> Vec<Private<UnixListener>> {
    let mut listeners = Vec::new();
    let mut keep = |path: &Path, bound: io::Result<UnixListener>| match bound {
        Ok(listener) => {
            lock(&SOCKETS).push(path.to_owned());
            listeners.push(Private::new(listener));
        }
        Err(error) => tell(format_args!("cannot listen on {}: {error}", path.display())),
    };
    if let Some(folder) = &hook.folder {
        let path = folder.socket(hook.key, hook.settings.idle_job().is_some());
        keep(&path, bind_in_folder(folder, &path));
    }
    if let Some(path) = &hook.settings.control {
        keep(path, bind_at(path));
    }
    listeners
}

fn bind_in_folder(folder: &Folder, path: &Path) -> io::Result<UnixListener> {
    // systemd's cleaning of /tmp passes over a folder that is locked.
    let directory = File::open(folder.path())?;
    _ = flock(&directory, FlockOperation::NonBlockingLockShared);
    std::mem::forget(directory);
    // Until it listens, others would take it for a killed program's and remove it.
    let hidden = path.with_extension("new");
    let listener = bind_at(&hidden)?;
    fs::rename(hidden, path)?;
    Ok(listener)
}

fn bind_at(path: &Path) -> io::Result<UnixListener> {
    // A process that was killed leaves its socket behind. Anything else there is someone's.
    let is_socket = fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).is_err_and(is_refused) {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Each client has a thread, so that a long sleep keeps nobody from asking after the program.
pub(crate) fn serve(listeners: Vec<Private<UnixListener>>) {
    for listener in listeners {
        if let Err(error) = process::spawn(move || accept_all(&listener)) {
            tell(format_args!("cannot take commands: {error}"));
        }
    }
}

/// One of a socket's places for clients, until it is dropped.
struct Place(Sender<()>);

impl Drop for Place {
    fn drop(&mut self) {
        _ = self.0.send(());
    }
}

fn accept_all(listener: &UnixListener) {
    let (vacate, vacancies) = mpsc::channel();
    (0..MOST_CLIENTS).for_each(|_| _ = vacate.send(()));
    for () in vacancies {
        let place = Place(vacate.clone());
        let accepted = listener.accept().map(|(client, _)| Private::new(client));
        let start = |client: Private<UnixStream>| {
            process::spawn(move || {
                _ = answer(&client);
                drop((client, place));
            })
        };
        if accepted.and_then(start).is_err() {
            // Perhaps the process is out of descriptors.
            thread::sleep(Duration::from_millis(100));
        }
    }
}

pub(crate) fn stop_listening() {
    for path in lock(&SOCKETS).drain(..) {
        _ = fs::remove_file(path);
    }
}

/// A socket whose reads end at a deadline, however slowly the bytes come.
struct Timed<'a> {
    socket: &'a UnixStream,
    deadline: Instant,
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        // A timeout of zero is an error.
        self.socket
            .set_read_timeout(Some(self.deadline.saturating_duration_since(Instant::now())))?;
        self.socket.read(bytes)
    }
}

struct Client<'a>(BufReader<Timed<'a>>);

impl Client<'_> {
    fn socket(&self) -> &UnixStream {
        self.0.get_ref().socket
    }

    /// With its ending, unless it has none or is too long.
    fn line(&mut self, patience: Duration) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        self.0.get_mut().deadline = Instant::now() + patience;
        if (&mut self.0).take(LONGEST_COMMAND as u64 + 1).read_until(b'\n', &mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(line)
    }

    /// Sends a first reply, and says whether the client then wants the rest.
    fn confirms(&mut self, reply: &str, patience: Duration) -> bool {
        send(self.socket(), reply).is_ok() && self.line(patience).is_ok_and(|it| it == b"go\n")
    }
}

/// One command for each connection.
fn answer(socket: &UnixStream) -> io::Result<()> {
    socket.set_write_timeout(Some(PATIENCE))?;
    let mut client = Client(BufReader::new(Timed { socket, deadline: Instant::now() }));
    let line = client.line(PATIENCE)?;
    if ![0, rustix::process::geteuid().as_raw()].contains(&Peer::of(socket)?.user) {
        return send(socket, "error: only the program's owner may give it commands");
    }
    if line.len() > LONGEST_COMMAND {
        return send(socket, &format!("error: a command has at most {LONGEST_COMMAND} bytes"));
    }
    let line = String::from_utf8_lossy(&line);
    // Cut short, `discard=cache` would lose every tag.
    if line.contains("discard") && !line.ends_with('\n') {
        return send(socket, "error: a discard must end with a newline");
    }
    match contain(|| reply(&mut client, &line)) {
        Ok(Some(reply)) => send(socket, &reply_to(&Ok(reply))),
        Ok(None) => send(socket, "busy"),
        Err(error) => send(socket, &reply_to(&Err(error))),
    }
}

/// It adds the commands that `ferrule` and other hooks give. `None` means that the program is busy.
fn reply(client: &mut Client<'_>, line: &str) -> Result<Option<String>> {
    let hook = Hook::get()?;
    let number = |word: &str| word.parse::<u64>().map_err(|_| invalid_value());
    Ok(match Vec::from_iter(line.split_whitespace())[..] {
        ["status"] => Some(json(&status(hook, false))?),
        ["status", "driver"] => Some(json(&status(hook, true))?),
        ["yield"] => sleep::give_way(hook)?.then(String::new),
        // The processes of a job may wait for each other's kernels, so none sleeps until all can.
        ["hold", milliseconds, ref options @ ..] => {
            let options = SleepOptions::parse(options).ok_or_else(invalid_value)?;
            let patience = Duration::from_millis(number(milliseconds)?).min(LONGEST_HOLD);
            let confirm = || client.confirms("ok", patience + CONFIRMATION_PATIENCE);
            match sleep::attempt(hook, &options, Cause::Hold, patience, confirm) {
                Ok(()) => Some(String::new()),
                Err(Failure::Busy) => None,
                Err(Failure::Error(error)) => return Err(error),
            }
        }
        ["export", address, serial] => {
            let (layout, descriptors) = ipc::describe(hook, number(address)?, number(serial)?)?;
            if client.confirms(&reply_to(&Ok(layout)), PATIENCE) {
                _ = descriptors.iter().try_for_each(|it| ipc::pass(client.socket(), it));
            }
            Some(String::new())
        }
        _ => Some(execute(line, Cause::Socket)?),
    })
}
