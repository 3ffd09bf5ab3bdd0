//! Clients that get the control socket's protocol wrong.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::thread;

use cuda_test_utils::require;
use fastrand::Rng;
use rustix::process::{Uid, geteuid};
use rustix::thread::set_thread_uid;

use crate::{Host, PATIENCE, Puppet, eventually};

/// The limits that docs/hook.md states.
const LONGEST_COMMAND: usize = 4096;
const MOST_CLIENTS: usize = 32;

/// A program that holds 7, in memory with a tag.
fn start(host: &Host, arguments: &[&str]) -> Puppet {
    let mut command = host.ferrule("run ./puppet dlsym");
    command.args(arguments).env("FERRULE_CONTROL", "control");
    let mut puppet = Puppet::new(command);
    assert_eq!(["start", "command tag weights"].map(|line| puppet.ask(line)), [0; 2]);
    puppet.hold("mib 2", 7);
    puppet
}

fn connect(host: &Host) -> UnixStream {
    let socket = UnixStream::connect(host.0.file("control")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// The program may hang up on a request before all of it is sent.
fn exchange(host: &Host, request: &[u8]) -> String {
    let (mut socket, mut reply) = (connect(host), Vec::new());
    _ = socket.write_all(request).and_then(|()| socket.shutdown(Shutdown::Write));
    _ = socket.read_to_end(&mut reply);
    String::from_utf8(reply).unwrap()
}

fn threads(puppet: &Puppet) -> usize {
    fs::read_dir(format!("/proc/{}/task", puppet.pid())).unwrap().count()
}

fn garbled(rng: &mut Rng) -> Vec<u8> {
    const COMMANDS: [&str; 12] = [
        "sleep",
        "sleep discard=absent",
        "wake",
        "trim",
        "stats",
        "record",
        "reset-peaks",
        "status",
        "yield",
        "tag weights",
        "hold 18446744073709551615",
        "export 18446744073709551615 0",
    ];
    const PIECES: [&[u8]; 9] =
        [b"\0", b"\xff\xfe", b"\r", b"\x1b[2J", b"-1", b"9", b",", b"=", "\u{2028}é".as_bytes()];
    let mut request = format!("{}\n", rng.choice(COMMANDS).unwrap()).into_bytes();
    let place = rng.usize(..request.len());
    let piece = match rng.u8(..6) {
        0 => return request,
        1 => return request[..=place].to_vec(),
        2 => Vec::from_iter((0..rng.usize(..200)).map(|_| rng.u8(..))),
        3 => vec![rng.choice([b' ', b'x']).unwrap(); rng.usize(LONGEST_COMMAND..1 << 20)],
        _ => rng.choice(PIECES).unwrap().to_vec(),
    };
    // A space or a line's end after `discard` would make it a command to lose the contents.
    let place = if request.starts_with(b"sleep d") { request.len() - 1 } else { place };
    request.splice(place..place, piece);
    request
}

#[test]
fn garbage_from_many_clients_at_once_gets_answers_and_does_no_harm() {
    let host = &Host::new();
    let mut puppet = start(host, &[]);
    let client = |seed| {
        let mut rng = Rng::with_seed(seed);
        for _ in 0..20 {
            let request = garbled(&mut rng);
            if rng.u8(..8) == 0 {
                _ = connect(host).write_all(&request);
                continue;
            }
            let reply = exchange(host, &request);
            let is_answer = ["ok", "busy", "error: "].iter().any(|start| reply.starts_with(start));
            let is_text = !reply.contains(|c: char| c.is_control() && c != '\n');
            let is_cut_off = request.len() > LONGEST_COMMAND && reply.is_empty();
            assert!((is_answer || is_cut_off) && is_text, "seed {seed}: {reply:?}");
            assert!(!reply.contains("panicked"), "seed {seed}");
        }
    };
    thread::scope(|scope| {
        (0..40).for_each(|seed| drop(scope.spawn(move || client(seed))));
        (0..20).for_each(|_| assert_eq!(puppet.ask("read"), 7));
    });
    assert_eq!(puppet.ask("read"), 7);
}

#[test]
fn the_start_of_a_command_is_not_taken_for_another() {
    let host = Host::new();
    let mut puppet = start(&host, &[]);
    assert_eq!(exchange(&host, b"sleep discard"), "error: a discard must end with a newline\n");
    let padded = format!("{:>LONGEST_COMMAND$}=absent\n", "sleep discard");
    assert_eq!(exchange(&host, padded.as_bytes()), "error: a command has at most 4096 bytes\n");
    assert_eq!(exchange(&host, b"hold 1000\ng"), "ok\nbusy\n");
    assert_eq!(host.state(&puppet), "awake");
    assert_eq!(exchange(&host, b"sleep"), "ok\n");
    assert!(exchange(&host, b"sleep discard=weigh\n").starts_with("error: there is no tag"));
    assert_eq!(puppet.ask("read"), 7);
}

#[test]
fn clients_that_stall_take_few_threads_and_not_for_long() {
    let host = Host::new();
    // Its status is then more than a socket holds.
    let puppet = start(&host, &[&*"x".repeat(100_000); 6]);
    let before = threads(&puppet);
    let stalled = Vec::from_iter((0..MOST_CLIENTS + 16).map(|index| {
        let mut socket = connect(&host);
        socket.write_all([&b""[..], b"sta", b"status\n"][index % 3]).unwrap();
        socket
    }));
    eventually(|| threads(&puppet) >= before + MOST_CLIENTS / 2);
    eventually(|| {
        _ = (&stalled[0]).write_all(b" ");
        // One that has given up its place takes a moment to end.
        assert!(threads(&puppet) < before + MOST_CLIENTS + 16);
        threads(&puppet) <= before
    });
    assert_eq!(exchange(&host, b"wake\n"), "ok\n");
}

#[test]
fn a_program_that_is_slow_to_answer_is_still_put_to_sleep() {
    let host = Host::new();
    let puppet = start(&host, &[]);
    let mut files = fs::read_dir(host.0.file("programs")).unwrap().map(|it| it.unwrap().path());
    let socket = files.find(|path| path.extension().is_some_and(|it| it == "socket")).unwrap();
    let silent = [(); MOST_CLIENTS].map(|()| UnixStream::connect(&socket).unwrap());
    host.succeeds(&format!("sleep {}", puppet.pid()));
    drop(silent);
    assert_eq!(host.state(&puppet), "held");
}

#[test]
fn another_user_is_refused_even_if_the_socket_is_opened_to_all() {
    require!(geteuid().is_root(), "needs root");
    let host = Host::new();
    let puppet = start(&host, &[]);
    for file in ["", "control"] {
        fs::set_permissions(host.0.file(file), Permissions::from_mode(0o777)).unwrap();
    }
    let as_nobody = || {
        set_thread_uid(Uid::from_raw(65534)).unwrap();
        exchange(&host, b"sleep\n")
    };
    let reply = thread::scope(|scope| scope.spawn(as_nobody).join().unwrap());
    assert_eq!(reply, "error: only the program's owner may give it commands\n");
    assert_eq!(host.state(&puppet), "awake");
}
