//! Runs one operation in the middle of another, at each of the other's driver calls in turn.

use std::panic::resume_unwind;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, ThreadId};
use std::time::Duration;

use cuda_core::Result;
use cuda_sys::{CUresult, Interceptor, Symbol};

use crate::support::Server;

/// The second operation may rightly wait for the paused one, which nothing outside can see. So the
/// pause ends after this long. On a slow host a test then proves less, but it does not fail.
const LONGEST_PAUSE: Duration = Duration::from_millis(25);

/// Pauses one thread before one of its driver calls.
#[derive(Default)]
pub(crate) struct Breakpoint(Mutex<Option<Armed>>);

struct Armed {
    thread: ThreadId,
    /// The only call that counts, if it is not every one.
    only: Option<&'static str>,
    calls_to_pass: usize,
    reached: Sender<()>,
    rival_ended: Receiver<()>,
    longest_pause: Duration,
}

impl Breakpoint {
    fn pause_if_due(&self, call: &str) {
        let due = self.0.lock().unwrap().take_if(|armed| {
            if armed.thread != thread::current().id() || armed.only.is_some_and(|it| it != call) {
                return false;
            }
            armed.calls_to_pass.checked_sub(1).map(|left| armed.calls_to_pass = left).is_none()
        });
        if let Some(Armed { reached, rival_ended, longest_pause, .. }) = due {
            drop(reached);
            _ = rival_ended.recv_timeout(longest_pause);
        }
    }
}

// SAFETY: it makes each call once, and returns its result unchanged.
unsafe impl Interceptor for Breakpoint {
    fn call(&self, symbol: &'static Symbol, next: &mut dyn FnMut() -> CUresult) -> CUresult {
        // These only set the thread up for the call that follows.
        let name = symbol.base_name();
        if !name.ends_with("Current") && name != "cuThreadExchangeStreamCaptureMode" {
            self.pause_if_due(name);
        }
        next()
    }
}

/// One way for two operations to overlap.
pub(crate) struct Overlap<'a> {
    breakpoint: &'a Breakpoint,
    pauses_first: bool,
    only: Option<&'static str>,
    call: usize,
    longest_pause: Duration,
    was_reached: bool,
}

impl Overlap<'_> {
    /// Runs both operations, on two threads.
    pub(crate) fn run<A: Send, B: Send>(
        &mut self,
        first: impl FnOnce() -> A + Send,
        second: impl FnOnce() -> B + Send,
    ) -> (A, B) {
        if self.pauses_first {
            return self.interrupt(first, second);
        }
        let (second, first) = self.interrupt(second, first);
        (first, second)
    }

    fn interrupt<A, B: Send>(
        &mut self,
        paused: impl FnOnce() -> A,
        rival: impl FnOnce() -> B + Send,
    ) -> (A, B) {
        let ((reached, start), (running, rival_ended)) = (mpsc::channel(), mpsc::channel());
        let (thread, calls_to_pass) = (thread::current().id(), self.call);
        *self.breakpoint.0.lock().unwrap() = Some(Armed {
            thread,
            only: self.only,
            calls_to_pass,
            reached,
            rival_ended,
            longest_pause: self.longest_pause,
        });
        thread::scope(|scope| {
            let rival = scope.spawn(move || {
                let _running = running;
                _ = start.recv();
                rival()
            });
            let outcome = paused();
            // If the call never came, this starts the rival.
            self.was_reached = self.breakpoint.0.lock().unwrap().take().is_none();
            (outcome, rival.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }
}

/// Runs `rival` while `paused` is in a call of `name`, having made `call` of those before.
pub(crate) fn during<A, B: Send>(
    server: &Server,
    call: (&'static str, usize),
    paused: impl FnOnce() -> A,
    rival: impl FnOnce() -> B + Send,
) -> (A, B) {
    during_at_most(LONGEST_PAUSE, server, call, paused, rival)
}

/// Like [`during`]. If `rival` waits for the paused operation, the server's watchdog ends the test.
pub(crate) fn wholly_during<A, B: Send>(
    server: &Server,
    call: (&'static str, usize),
    paused: impl FnOnce() -> A,
    rival: impl FnOnce() -> B + Send,
) -> (A, B) {
    during_at_most(Duration::MAX, server, call, paused, rival)
}

fn during_at_most<A, B: Send>(
    longest_pause: Duration,
    server: &Server,
    (name, call): (&'static str, usize),
    paused: impl FnOnce() -> A,
    rival: impl FnOnce() -> B + Send,
) -> (A, B) {
    let (breakpoint, only) = (&server.breakpoint, Some(name));
    let mut overlap =
        Overlap { breakpoint, pauses_first: true, only, call, longest_pause, was_reached: false };
    let outcomes = overlap.interrupt(paused, rival);
    assert!(overlap.was_reached, "there was no call {call} of {name}");
    outcomes
}

/// Runs `scenario` once for each driver call of each of the two operations that it overlaps, and
/// once for each order with no overlap.
pub(crate) fn for_each_overlap(
    server: &Server,
    mut scenario: impl FnMut(&mut Overlap<'_>) -> Result<()>,
) -> Result<()> {
    let mut overlaps = 0;
    for pauses_first in [true, false] {
        for call in 0.. {
            println!("pausing operation {} at its call {call}", if pauses_first { 1 } else { 2 });
            let breakpoint = &server.breakpoint;
            let mut overlap = Overlap {
                breakpoint,
                pauses_first,
                only: None,
                call,
                longest_pause: LONGEST_PAUSE,
                was_reached: false,
            };
            scenario(&mut overlap)?;
            if !overlap.was_reached {
                break;
            }
            overlaps += 1;
        }
    }
    assert!(overlaps > 0, "neither operation called the driver");
    Ok(())
}
