//! What is tried before a request is refused.

use std::fmt::Display;
use std::sync::Once;
use std::time::{Duration, Instant};

use cuda_core::{Error, ErrorKind, MIB, Result};

use super::account::CapReached;
use crate::failure::{contain_and_tell, is_full, tell};
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::record;
use crate::sleep::turns::{self, Need};

/// A capture that takes longer may be waiting for the thread that needs the memory.
const CAPTURE_PATIENCE: Duration = Duration::from_secs(5);

impl Hook {
    /// Runs `allocate`. If that runs out of memory, it makes room and tries again.
    #[inline]
    pub(crate) fn with_room<T>(
        &'static self,
        (gpu, bytes): (&'static Gpu, usize),
        site: &dyn Display,
        mut allocate: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let outcome = allocate();
        if !is_full(&outcome) {
            return outcome;
        }
        let outcome = self.driver.with_relaxed_capture(|| self.try_again(gpu, bytes, allocate))?;
        match &outcome {
            Err(error) if is_full(&outcome) => Err(self.refuse((gpu, bytes), site, error)),
            _ => outcome,
        }
    }

    /// For a call in which the driver has run out of memory of its own, which no cap counts.
    pub(crate) fn with_room_for_driver(
        &'static self,
        gpu: &'static Gpu,
        bytes: usize,
        call: impl Fn() -> Result<()>,
    ) -> Result<()> {
        self.trim(gpu)?;
        turns::make_room(self, &[Need { gpu, on_device: bytes, under_cap: 0 }], |room| {
            room.wait();
            call()
        })
    }

    fn try_again<T>(
        &'static self,
        gpu: &'static Gpu,
        bytes: usize,
        mut allocate: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let retirements = self.linears.retirements();
        self.trim(gpu)?;
        let mut outcome = allocate();
        let could_fit = bytes <= gpu.account.cap().unwrap_or(usize::MAX);
        // Stream-ordered memory is idle only once the work before its free has run.
        if is_full(&outcome)
            && could_fit
            && let Some(heap) = gpu.existing_heap().filter(|heap| heap.has_idle_memory())
        {
            heap.wait_for_frees()?;
            self.trim(gpu)?;
            outcome = allocate();
        }
        // What was freed during a capture is given back only between captures.
        if is_full(&outcome)
            && could_fit
            && self.linears.retirements().added > retirements.freed
            && let Some(_between_captures) = self.begin_wait_by(Instant::now() + CAPTURE_PATIENCE)
        {
            self.trim(gpu)?;
            outcome = allocate();
        }
        if !is_full(&outcome) || bytes > gpu.account.room_alone() {
            return outcome;
        }
        turns::make_room(self, &[Need::of_allocation(gpu, bytes)], |room| {
            room.wait();
            allocate()
        })
    }

    /// Releases the device's idle memory, and says how many bytes that was.
    pub(crate) fn trim(&'static self, gpu: &'static Gpu) -> Result<usize> {
        let held = || gpu.account.reserved.now();
        let before = held();
        self.linears.free_retired(self)?;
        gpu.existing_heap().map(|heap| heap.trim(|_| true)).transpose()?;
        for cache in self.charges.caches_on(gpu) {
            self.driver.with_relaxed_capture(|| self.charges.trim(cache, gpu))??;
        }
        Ok(before.saturating_sub(held()))
    }

    /// Many programs free their caches and go on, so only the first refusal is told.
    #[cold]
    fn refuse(
        &'static self,
        (gpu, bytes): (&'static Gpu, usize),
        site: &dyn Display,
        error: &Error,
    ) -> Error {
        static FIRST: Once = Once::new();
        let account = &gpu.account;
        // An arena gives an error of its own, and a pool grows by more than it is asked for.
        let is_at_cap = error.downcast_ref::<CapReached>().is_some()
            || account.room() < bytes.saturating_add(2 * MIB);
        let cause = match account.cap() {
            Some(cap) if is_at_cap => {
                let shared = if account.room() < account.room_alone() {
                    ", with its other processes"
                } else {
                    ""
                };
                format!("its cap is reached ({} MiB{shared})", cap / MIB)
            }
            _ => "the device, or the pool, is full".to_owned(),
        };
        let message = format!(
            "out of memory: {} MiB more on device {}, where the program holds {} MiB; {cause}{}",
            bytes.div_ceil(MIB),
            gpu.ordinal(),
            account.reserved.now() / MIB,
            record::note_refusal(self, gpu, bytes, site),
        );
        FIRST.call_once(|| {
            tell(&message);
            _ = contain_and_tell(|| record::write_if_kept(self));
        });
        Error::new(ErrorKind::OutOfMemory, message)
    }
}
