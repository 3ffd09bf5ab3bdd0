//! Telling when threads spend their time waiting for an arena's lock.
//!
//! Streams that take each other's free blocks keep the footprint small, and each block that moves costs a
//! miss. That is cheap until several threads miss so often that they queue. Then memory buys time.

use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_millis(4);
/// The waits in one window that count as contention: this many, and this long in all.
const WAITS: (u32, Duration) = (16, Duration::from_millis(1));
/// Warm heaps seldom miss, so the lack of waits shows nothing. After this long, sharing is tried again.
const LASTS: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Contention {
    window: Option<WaitWindow>,
    high_until: Option<Instant>,
}

struct WaitWindow {
    start: Instant,
    waits: u32,
    waited: Duration,
}

impl Contention {
    /// Notes a wait for the lock that has just ended.
    pub(super) fn note_wait(&mut self, began: Instant) {
        let now = Instant::now();
        self.window.take_if(|window| began > window.start + WINDOW);
        let window =
            self.window.get_or_insert(WaitWindow { start: now, waits: 0, waited: Duration::ZERO });
        window.waits += 1;
        window.waited += now - began;
        if window.waits >= WAITS.0 && window.waited >= WAITS.1 {
            self.high_until = Some(now + LASTS);
        }
    }

    #[inline]
    pub(super) fn is_high(&mut self) -> bool {
        self.high_until.take_if(|until| Instant::now() > *until);
        self.high_until.is_some()
    }
}
