//! A word that streams wait on and write, and that the host reads and writes.

mod captured;
mod release;
mod schedule;
mod word;

use std::fmt;
use std::sync::Arc;

pub(crate) use captured::{CapturedFlags, FlagUse, Offer};
use schedule::{FlagOperation, Schedule};
use word::Word;

use crate::base::{Mutex, Rank, Result};
use crate::runtime::{Device, Stream};

/// A counter that the host and streams share, with no driver call to read it. Clones are the same
/// flag. Queued work and graphs keep it alive, and dropping it does not wait for them.
///
/// If its last handle is dropped while a stream waits for a value that no queued signal and no graph
/// can give it, the stream is released, and its next wait fails with
/// [`ErrorKind::Aborted`](crate::ErrorKind::Aborted).
///
/// Unlike a buffer's, its uses are not ordered with each other, or a signal would queue behind the
/// wait that needs it.
///
/// ```
/// # let stream = cuda_test_utils::stream();
/// let flag = cuda_core::Flag::new(stream.device())?;
/// stream.wait_until(&flag, 1)?;
/// stream.signal(&flag, 2)?;
/// assert_eq!(flag.load(), 0);
/// flag.store(1);
/// stream.synchronize()?;
/// assert_eq!(flag.load(), 2);
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Flag(Arc<FlagHandles>);

/// Shared by the user's handles, which alone can store a value from the host.
struct FlagHandles(Arc<FlagState>);

/// Shared by the handles, and by the graphs that use the flag.
struct FlagState {
    word: Word,
    schedule: Mutex<Schedule>,
}

impl Drop for FlagHandles {
    fn drop(&mut self) {
        self.0.change_and_release(Schedule::note_last_handle_dropped);
    }
}

static_assertions::assert_impl_all!(Flag: Send, Sync);

impl Flag {
    /// A flag at 0, in pinned memory that every device reaches.
    pub fn new(device: &Device) -> Result<Self> {
        let schedule = Mutex::new(Rank::Flag, Schedule::default());
        Ok(Self(Arc::new(FlagHandles(Arc::new(FlagState { word: Word::new(device)?, schedule })))))
    }

    /// The value now. After a [`Stream::signal`]'s value, that stream's earlier work has finished.
    /// In a forked child it is 0.
    pub fn load(&self) -> u32 {
        self.state().word.load()
    }

    /// Sets the value, which releases the streams that wait for it. In a forked child it does
    /// nothing.
    pub fn store(&self, value: u32) {
        let FlagState { word, schedule } = &**self.state();
        if let Ok(mut schedule) = schedule.lock_unless_forked(word.gpu().driver()) {
            let old = word.load();
            word.store(value);
            schedule.note_store(old, value);
        }
    }

    fn state(&self) -> &Arc<FlagState> {
        &self.0.0
    }
}

impl fmt::Debug for Flag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Flag({})", self.load())
    }
}

impl Stream {
    /// Queues a write of `value` to `flag`. In a capture, each replay writes it.
    pub fn signal(&self, flag: &Flag, value: u32) -> Result<()> {
        self.use_flag(flag, FlagOperation::Signal(value))
    }

    /// Holds later work back until `flag` has reached `value`. The comparison wraps, so a counter
    /// may run past `u32::MAX`, and must stay within 2³¹ of the value.
    ///
    /// Nothing else knows what will release the wait, so it can deadlock:
    /// - The GPU may run another stream's signal after it. Between streams, prefer an
    ///   [`Event`](crate::Event), or queue the signal first.
    /// - The thread that is to store the value must not wait for this stream first. Loading a
    ///   module, a kernel's first launch and some drops wait for the whole device.
    pub fn wait_until(&self, flag: &Flag, value: u32) -> Result<()> {
        self.use_flag(flag, FlagOperation::Wait(value))
    }

    fn use_flag(&self, flag: &Flag, operation: FlagOperation) -> Result<()> {
        let state = flag.state();
        if let Some(capture) = self.capture() {
            capture.admit_outer_node("a use of a flag")?;
        }
        state.word.queue(self, operation, || match self.capture() {
            Some(capture) => capture.flags.add(FlagUse::new(state, operation)),
            None => state.schedule.lock().note_queued(operation, self.timeline().ticket()),
        })
    }
}
