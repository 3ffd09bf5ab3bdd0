//! Freed blocks that wait for streams other than their own.
//!
//! Making the block's own stream wait instead would hold up all its later work.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::Duration;

use cuda_core::driver::Event;
use cuda_core::{Buffer, Driver, Result};

use crate::lock;

const PAUSE: Duration = Duration::from_micros(50);

struct PendingFree {
    /// Counts from 0.
    number: u64,
    events: Vec<Event>,
    _buffer: Buffer<u8>,
}

#[derive(Default)]
pub(crate) struct PendingFrees {
    queue: Mutex<VecDeque<PendingFree>>,
    added: AtomicU64,
    freed: AtomicU64,
}

impl PendingFrees {
    /// Frees `buffer` once all of `events` have happened.
    pub(crate) fn add(&self, buffer: Buffer<u8>, events: Vec<Event>) {
        let mut queue = lock(&self.queue);
        let number = self.added.fetch_add(1, Release);
        queue.push_back(PendingFree { number, events, _buffer: buffer });
    }

    /// How many there have been.
    pub(crate) fn added(&self) -> u64 {
        self.added.load(Acquire)
    }

    /// How many of those have been freed.
    pub(crate) fn freed(&self) -> u64 {
        self.freed.load(Acquire)
    }

    /// Looks at up to `most` of them, in turn, and frees those whose time has come.
    pub(crate) fn poll(&self, driver: &Driver, most: usize) -> Result<()> {
        if self.freed() == self.added() {
            return Ok(());
        }
        let mut queue = lock(&self.queue);
        driver.with_relaxed_capture(|| {
            for _ in 0..most.min(queue.len()) {
                let events = &mut queue[0].events;
                while events.last().map(Event::query).transpose()? == Some(true) {
                    events.pop();
                }
                if events.is_empty() {
                    queue.pop_front();
                    self.freed.fetch_add(1, Release);
                } else {
                    queue.rotate_left(1);
                }
            }
            Ok(())
        })?
    }

    /// Says whether an allocation that failed when `freed` had been freed is worth another try, and
    /// blocks until it is. It waits only for the first `added`, so other threads cannot keep it forever.
    pub(crate) fn wait(&self, driver: &Driver, freed: u64, added: u64) -> Result<bool> {
        while lock(&self.queue).iter().any(|free| free.number < added) {
            self.poll(driver, usize::MAX)?;
            if self.freed() > freed {
                return Ok(true);
            }
            thread::sleep(PAUSE);
        }
        // Another thread may have freed the last of them since the failure.
        Ok(freed < added.min(self.freed()))
    }
}
