use std::time::Duration;

use super::sync::{sleep, spin_loop, yield_now};

/// Paces a loop that polls the GPU or a spin lock: it spins, then yields, then naps. To wait for
/// another thread's operation, use a [`FairLock`](super::FairLock).
#[derive(Debug, Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    const SPINS: u32 = 64;
    const YIELDS: u32 = 512;
    const NAP: Duration = Duration::from_micros(50);

    pub(crate) fn pause(&mut self) {
        self.0 = self.0.saturating_add(1);
        match self.0 {
            ..Self::SPINS => spin_loop(),
            Self::SPINS..Self::YIELDS => yield_now(),
            _ => sleep(Self::NAP),
        }
    }

    /// Polls until `is_over`.
    pub(crate) fn until(mut is_over: impl FnMut() -> bool) {
        let mut backoff = Self::default();
        while !is_over() {
            backoff.pause();
        }
    }
}
