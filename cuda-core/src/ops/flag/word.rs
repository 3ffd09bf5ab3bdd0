//! A flag's word of pinned memory.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::FlagOperation;
use crate::backing::KeptBytes;
use crate::base::{MemoryKind, Result};
use crate::context::DeviceState;
use crate::memory::{Allocation, Buffer, Extent, Readiness};
use crate::runtime::{Device, Stream};

/// Every use is declared as a read, which keeps the word and orders nothing.
pub(super) struct Word(Buffer<u32>);

impl Word {
    pub(super) fn new(device: &Device) -> Result<Self> {
        const BYTES: usize = size_of::<u32>();
        // The stream that frees the word waits for its users, so it must hold nothing else.
        let stream = device.new_stream()?;
        let memory = match device.staging().keep(&[0; BYTES])? {
            KeptBytes::Leased(lease) => {
                Allocation::of_lease(&stream, lease, BYTES, &Arc::default())
            }
            alone => {
                let address = alone.address();
                let extent = Extent { address, bytes: BYTES, kind: MemoryKind::Pinned };
                // SAFETY: the pinned memory is idle, and lasts as long as `alone`.
                unsafe { Allocation::holding(&stream, extent, address, Readiness::Idle, alone) }
            }
        };
        Buffer::from_allocation(memory, 1).map(Self)
    }

    pub(super) fn gpu(&self) -> &DeviceState {
        self.0.allocation().origin().gpu()
    }

    pub(super) fn load(&self) -> u32 {
        self.atomic().map_or(0, |word| word.load(Ordering::Acquire))
    }

    pub(super) fn store(&self, value: u32) {
        if let Some(word) = self.atomic() {
            word.store(value, Ordering::Release);
        }
    }

    /// `None` in a forked child, which may not have the word.
    fn atomic(&self) -> Option<&AtomicU32> {
        let address = self.0.allocation().host_address().as_host();
        // SAFETY: the word is aligned, lives as long as `self`, and is only ever used atomically.
        (!self.gpu().driver().is_forked()).then(|| unsafe { AtomicU32::from_ptr(address) })
    }

    /// Queues `operation` if `prepare` agrees, and calls `note` before the event that follows it ends
    /// the stream's epoch.
    pub(super) fn queue(
        &self,
        stream: &Stream,
        operation: FlagOperation,
        prepare: impl FnOnce() -> Result<()>,
        note: impl FnOnce(),
    ) -> Result<()> {
        let word = self.0.view();
        let submission = stream.submit(word.access())?;
        prepare()?;
        // SAFETY: the word is aligned and pinned, and is freed only after this declared use.
        unsafe {
            match operation {
                FlagOperation::Signal(value) => submission.raw().write_u32(word.start(), value)?,
                FlagOperation::Wait(value) => submission.raw().wait_for_u32(word.start(), value)?,
            }
        }
        note();
        Ok(())
    }
}
