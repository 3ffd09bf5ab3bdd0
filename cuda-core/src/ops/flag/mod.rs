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

use crate::base::{Error, ErrorKind, Mutex, Rank, Result};
use crate::runtime::{Device, Stream};

/// A counter that the host and streams share, with no driver call to read it. Clones are the same
/// flag. Queued work and graphs keep it alive, and dropping it does not wait for them.
///
/// If its last handle is dropped while a stream waits for a value that no queued signal and no graph
/// can give it, the stream is released, and its next wait fails with
/// [`ErrorKind::Aborted`].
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
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if the stream comes after a wait for this very value, which would
    /// hold the signal forever.
    pub fn signal(&self, flag: &Flag, value: u32) -> Result<()> {
        self.use_flag(flag, FlagOperation::Signal(value))
    }

    /// Holds later work back until `flag` has reached `value`. The comparison wraps, so a counter
    /// may run past `u32::MAX`, and must stay within 2³¹ of the value.
    ///
    /// Until then, whatever waits for this stream waits for the flag too. The driver may run another
    /// stream's later signal behind the wait, so between streams queue the signal first, or use an
    /// [`Event`](crate::Event).
    pub fn wait_until(&self, flag: &Flag, value: u32) -> Result<()> {
        self.use_flag(flag, FlagOperation::Wait(value))
    }

    fn use_flag(&self, flag: &Flag, operation: FlagOperation) -> Result<()> {
        let state = flag.state();
        if let Some(capture) = self.capture() {
            capture.admit_outer_node("a use of a flag")?;
        }
        let prepare = || self.capture().map_or_else(|| state.prepare(operation, self), |_| Ok(()));
        state.word.queue(self, operation, prepare, || match self.capture() {
            Some(capture) => capture.flags.add(FlagUse::new(state, operation)),
            None => {
                let work = self.timeline().ticket();
                state.schedule.lock().note_queued(operation, work, self.gpu().shared());
            }
        })
    }
}

impl FlagState {
    /// Call just before `operation` is queued on `stream` to run.
    fn prepare(&self, operation: FlagOperation, stream: &Stream) -> Result<()> {
        let earlier = stream.timeline().ticket();
        let schedule = self.schedule.lock();
        match operation {
            FlagOperation::Wait(_) if schedule.is_released => Err(Error::of(
                ErrorKind::Aborted,
                "the graph waits on a flag that has been dropped, and that nothing can signal; keep \
                 a handle to the flag for as long as the graph is replayed",
            )),
            FlagOperation::Wait(wanted) if !schedule.will_reach(wanted) => {
                drop(schedule);
                // Without this event, whatever needs the stream's earlier work would wait for the flag.
                earlier.mark()
            }
            FlagOperation::Signal(value) if schedule.is_behind_its_wait(value, &earlier) => {
                Err(Error::invalid(format!(
                    "the signal of {value} could never run, since its stream comes after the wait for \
                     that value, through a buffer, an event or memory that is reused at a cap; queue \
                     the signal before the wait, or use an Event"
                )))
            }
            _ => Ok(()),
        }
    }
}
