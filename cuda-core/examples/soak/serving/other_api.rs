//! Another API's memory, imported twice. The two imports take turns under a semaphore.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cuda_core::interop::external::{Dedication, ExternalMemory, Semaphore, SemaphoreKind};
use cuda_core::{Buffer, MIB, Result, Stream};
use cuda_test_utils::TestDriver;

use super::exporter::{Exporter, copy_of};

/// A fixed number of exports, which are imported again and again. Clones share them.
#[derive(Clone)]
pub(crate) struct OtherApi(Arc<Mutex<Vec<Arc<Export>>>>);

struct Export {
    memory: ExternalMemory,
    timeline: OwnedFd,
    /// The value of the last signal.
    value: AtomicU64,
}

/// Gives an export back once both of its imports have been freed.
struct Loan(Arc<Export>, OtherApi);

pub(crate) struct Turns {
    /// Between turns, it has the memory.
    pub(crate) ours: Buffer<u32>,
    theirs: Buffer<u32>,
    timeline: Semaphore,
    export: Arc<Export>,
}

impl OtherApi {
    /// `None` if there is no [`Exporter`].
    pub(crate) fn new(driver: &TestDriver, threads: usize) -> Option<Self> {
        let exporter = Exporter::of(driver)?;
        let export = |index: usize| {
            let dedication = [Dedication::General, Dedication::Dedicated][index % 2];
            Arc::new(Export {
                memory: exporter.memory(2 * MIB, dedication),
                timeline: exporter.semaphore(SemaphoreKind::Timeline),
                value: AtomicU64::new(0),
            })
        };
        Some(Self(Arc::new(Mutex::new((0..2 * threads).map(export).collect()))))
    }

    /// `None` while graphs and callbacks keep every export.
    pub(crate) fn import(&self, stream: &Stream, len: usize) -> Result<Option<Turns>> {
        let Some(export) = self.0.lock().unwrap().pop() else { return Ok(None) };
        let loan = Arc::new(Loan(export.clone(), self.clone()));
        let import = || {
            // SAFETY: it is an export, and says how it was allocated.
            let memory = unsafe { copy_of(&export.memory).import::<u32>(stream)? };
            Buffer::from_allocation(memory.into_allocation().with_guard(loan.clone()), len)
        };
        let timeline = export.timeline.try_clone()?;
        // SAFETY: it is a timeline. Each signal follows the last, and has a higher value.
        let timeline =
            unsafe { Semaphore::import(stream.device(), timeline, SemaphoreKind::Timeline)? };
        Ok(Some(Turns { ours: import()?, theirs: import()?, timeline, export }))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.1.0.lock().unwrap().push(self.0.clone());
    }
}

impl Turns {
    /// Hands the memory over for `work`, and takes it back. Each signal and wait has one of the streams.
    pub(crate) fn take(
        &mut self,
        streams: &[Stream; 4],
        work: impl FnOnce(&mut Buffer<u32>) -> Result<()>,
    ) -> Result<()> {
        let last = self.export.value.fetch_add(2, Relaxed);
        streams[0].signal_semaphore(&self.timeline, last + 1, (&mut self.ours,))?;
        streams[1].wait_semaphore(&self.timeline, last + 1, (&mut self.theirs,))?;
        work(&mut self.theirs)?;
        streams[2].signal_semaphore(&self.timeline, last + 2, (&mut self.theirs,))?;
        streams[3].wait_semaphore(&self.timeline, last + 2, (&mut self.ours,))
    }
}
