//! The memory behind [`Weights`](super::Weights), and its part in a sleep.
//!
//! A virtual buffer holds the memory, and only loads write it. Readers reach it through a frozen alias
//! behind another gate, which stays closed until a wake has read and checked every byte.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cuda_driver::Driver;

use super::Checkpoint;
use super::read::{Check, Progress, read};
use crate::alloc::VirtualBuffer;
use crate::arena::{ArenaCap, Claim};
use crate::base::{MemoryKind, Result};
use crate::context::Entered;
use crate::memory::{Allocation, Buffer, Extent, Frozen, Readiness};
use crate::sleep::{Backup, Keep, SleepState, SleepingMemory};

/// How an error names what has refused a load or a wake.
const REFUSER: &str = "the weights' arena";

/// The alias keeps it, so the gate stays closed for as long as anything could use sleeping memory.
pub(super) struct Store {
    sleep: SleepState,
    /// Only the one `Weights` takes it, so no hook that runs under it can wait for it.
    memory: Mutex<Memory>,
    driver: Driver,
}

pub(super) struct Memory {
    pub(super) buffer: VirtualBuffer<u8>,
    /// Held while the buffer is mapped. The order of the fields drops it after that.
    claim: Option<Claim>,
    cap: ArenaCap,
    /// Whether the buffer is mapped, and has all of one checkpoint.
    is_whole: bool,
    /// Whether the last sleep made a backup.
    is_saved: bool,
}

/// Writes all of the buffer.
pub(super) type Fill<'a> = &'a dyn Fn(&mut VirtualBuffer<u8>) -> Result<()>;

/// One sleep or wake.
struct Change<'a> {
    store: &'a Store,
    /// It takes the place of the backup.
    fill: Option<Fill<'a>>,
}

/// Reads `checkpoint` into `buffer`, which is as long as its layout, and waits for the copies.
pub(super) fn fill(
    buffer: &mut VirtualBuffer<u8>,
    checkpoint: &Checkpoint,
    progress: Option<&mut Progress<'_>>,
    check: Check<'_>,
) -> Result<()> {
    let stream = buffer.home();
    read(&stream, checkpoint, &mut [buffer.view_mut()], progress, check)?;
    stream.synchronize()
}

impl Store {
    /// Takes memory that has been filled, and gives its alias.
    pub(super) fn new(memory: Memory) -> Result<(Arc<Self>, Frozen<u8>)> {
        let stream = memory.buffer.home();
        let address = memory.buffer.view().start();
        let bytes = memory.buffer.len();
        let memory = Mutex::new(Memory { is_whole: true, ..memory });
        let driver = stream.driver().clone();
        let store = Arc::new(Self { sleep: SleepState::new(stream.gpu()), memory, driver });
        let extent = Extent { address, bytes, kind: MemoryKind::Device };
        // SAFETY: the store keeps the buffer, which never moves or shrinks. It is unmapped and written
        // only while the gate keeps every use of the alias away.
        let alias = unsafe {
            Allocation::holding(&stream, extent, address, Readiness::Idle, store.clone())
        };
        alias.resource().put_behind(store.sleep.gate().clone())?;
        Ok((store, Buffer::from_allocation(alias, bytes)?.freeze()?))
    }

    pub(super) fn driver(&self) -> &Driver {
        &self.driver
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.sleep.is_asleep()
    }

    pub(super) fn is_saved(&self) -> bool {
        self.memory().is_saved
    }

    pub(super) fn sleep(&self, keep: Keep<'_>) -> Result<()> {
        self.sleep.sleep(&Change { store: self, fill: None }, keep)
    }

    /// With no `fill`, the contents must have been saved.
    pub(super) fn wake(&self, fill: Option<Fill<'_>>) -> Result<()> {
        self.sleep.wake(&Change { store: self, fill })
    }

    pub(super) fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Memory {
    /// Grows an empty `buffer` to `bytes`, under `cap`.
    pub(super) fn map(buffer: VirtualBuffer<u8>, bytes: usize, cap: ArenaCap) -> Result<Self> {
        let entered = buffer.home().gpu().enter()?;
        let mut memory = Self { buffer, claim: None, cap, is_whole: false, is_saved: false };
        memory.claim = Some(memory.claim_for(&entered, bytes)?);
        memory.buffer.grow(bytes)?;
        Ok(memory)
    }

    fn claim_for(&self, entered: &Entered, bytes: usize) -> Result<Claim> {
        self.cap.claim(entered, REFUSER, bytes.next_multiple_of(self.buffer.chunk_size()))
    }

    fn remap(&mut self, entered: &Entered, backup: &Backup) -> Result<()> {
        let claim = self.claim_for(entered, self.buffer.len())?;
        self.buffer.remap(entered, backup)?;
        self.claim = Some(claim);
        Ok(())
    }

    fn unmap(&mut self, entered: &Entered) -> Result<()> {
        if self.buffer.mapped_bytes() > 0 {
            self.buffer.wait_until_unused(entered)?;
            // The gate answers for the contents, so the buffer is not told of a discard.
            self.buffer.unmap(entered, Keep::Pageable)?;
        }
        self.claim = None;
        self.is_whole = false;
        Ok(())
    }
}

impl SleepingMemory for Change<'_> {
    fn name(&self) -> &'static str {
        "a set of weights"
    }

    fn save(&self, entered: &Entered, keep: Keep<'_>) -> Result<Backup> {
        let mut memory = self.store.memory();
        memory.is_saved = !keep.discards();
        if memory.is_saved { memory.buffer.save(entered, keep) } else { Ok(Backup::default()) }
    }

    fn unmap(&self, entered: &Entered, _: Keep<'_>) -> Result<()> {
        self.store.memory().unmap(entered)
    }

    fn remap(&self, entered: &Entered, backup: &Backup) -> Result<()> {
        let mut memory = self.store.memory();
        // A sleep has failed, and changed nothing.
        if memory.is_whole {
            return Ok(());
        }
        // An earlier wake may have failed to give its memory back.
        memory.unmap(entered)?;
        match self.fill {
            None => memory.remap(entered, backup)?,
            Some(fill) => {
                memory.remap(entered, &Backup::default())?;
                // The first error is the one to report.
                fill(&mut memory.buffer).inspect_err(|_| _ = memory.unmap(entered))?;
            }
        }
        memory.is_whole = true;
        Ok(())
    }
}
