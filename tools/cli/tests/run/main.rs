//! `ferrule run`, `ps`, `sleep` and `wake`, over a C program that knows nothing of Ferrule.
#![cfg(target_os = "linux")]

mod commands;
mod own;
#[path = "../../../hook/tests/support/place.rs"]
mod place;
mod python;
mod routes;
mod socket;
mod starting;
mod turns;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use place::Place;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use serde_json::Value;

const MIB: u64 = 1 << 20;
const OUT_OF_MEMORY: i64 = 2;
const PATIENCE: Duration = Duration::from_secs(60);

/// Where one test's programs run.
struct Host(Place);

impl Host {
    /// With the program built as `./puppet`.
    fn new() -> Self {
        let host = Self(Place::new());
        fs::write(host.0.file("puppet.c"), include_str!("puppet.c")).unwrap();
        host.compile(&["-o", "puppet"]);
        host
    }

    /// Its programs share one simulated device of 256 MiB.
    fn with_small_gpu() -> Self {
        let host = Self::new();
        fs::create_dir(host.0.file("gpu")).unwrap();
        host
    }

    fn compile(&self, arguments: &[&str]) {
        let mut compiler = self.0.command("cc");
        assert!(
            compiler
                .arg("puppet.c")
                .args(arguments)
                .args(["-ldl", "-pthread"])
                .status()
                .unwrap()
                .success()
        );
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.0.command(program);
        command.env("XDG_CACHE_HOME", env::current_exe().unwrap().with_file_name("cache"));
        command.envs(
            Some(self.0.file("gpu")).filter(|it| it.exists()).map(|it| ("SIMULATED_GPU", it)),
        );
        command
    }

    /// The command, with arguments that are separated by spaces.
    fn ferrule(&self, arguments: &str) -> Command {
        let mut command = self.command(ferrule_path());
        command.args(arguments.split_whitespace());
        command
    }

    #[track_caller]
    fn succeeds(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.ferrule(arguments).output().unwrap();
        assert!(status.success(), "{arguments}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, arguments: &str, code: i32, words: &str) {
        let Output { status, stderr, .. } = self.ferrule(arguments).output().unwrap();
        let said = String::from_utf8_lossy(&stderr);
        assert!(
            status.code() == Some(code) && said.contains(words),
            "{arguments}: {status}: {said}"
        );
    }

    /// Runs the program with these options, until it has a context.
    fn start(&self, options: &str) -> Puppet {
        let mut puppet = Puppet::new(self.ferrule(&format!("run {options} -- ./puppet dlsym")));
        assert_eq!(puppet.ask("start"), 0);
        puppet
    }

    fn ps(&self) -> Vec<Value> {
        self.succeeds("ps --json").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn row(&self, pid: u32) -> Value {
        self.ps().into_iter().find(|row| row["pid"] == pid).unwrap_or_default()
    }

    fn state(&self, puppet: &Puppet) -> String {
        self.row(puppet.pid())["state"].as_str().unwrap().to_owned()
    }
}

/// A bundle for a GPU host has it beside the tests.
fn ferrule_path() -> std::path::PathBuf {
    let beside = env::current_exe().unwrap().with_file_name("ferrule");
    if beside.exists() { beside } else { env!("CARGO_BIN_EXE_ferrule").into() }
}

struct Puppet {
    process: Child,
    answers: Receiver<i64>,
}

impl Puppet {
    fn new(mut command: Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (lines, (sender, answers)) =
            (BufReader::new(process.stdout.take().unwrap()).lines(), mpsc::channel());
        thread::spawn(move || {
            lines.map_while(Result::ok).try_for_each(|it| sender.send(it.parse().unwrap()))
        });
        Self { process, answers }
    }

    fn pid(&self) -> u32 {
        self.process.id()
    }

    fn tell(&mut self, line: &str) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    fn answer(&self) -> i64 {
        self.answers.recv_timeout(PATIENCE).unwrap()
    }

    #[track_caller]
    fn ask(&mut self, line: &str) -> i64 {
        self.tell(line);
        self.answer()
    }

    /// Allocates, and writes `value` there.
    #[track_caller]
    fn hold(&mut self, size: &str, value: i64) {
        assert_eq!([self.ask(size), self.ask(&format!("write {value}"))], [0; 2]);
    }

    #[track_caller]
    fn assert_waits_on(&mut self, line: &str) {
        self.tell(line);
        assert!(
            self.answers.recv_timeout(Duration::from_millis(200)).is_err(),
            "{line} has not waited"
        );
    }

    /// Without reaping it, which would close its input.
    fn kill(&mut self) {
        self.process.kill().unwrap();
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.process)), options).unwrap();
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        if self.answers.recv_timeout(Duration::from_secs(5)) == Err(mpsc::RecvTimeoutError::Timeout)
        {
            _ = self.process.kill();
        }
        _ = self.process.wait();
    }
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let since = Instant::now();
    while !holds() {
        assert!(since.elapsed() < PATIENCE, "it never came to be");
        thread::sleep(Duration::from_millis(10));
    }
}
