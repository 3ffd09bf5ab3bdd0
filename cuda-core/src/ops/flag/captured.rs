//! The uses that graphs make of flags.

use std::fmt;
use std::sync::Arc;

use super::schedule::OfferedSignal;
use super::{FlagOperation, FlagState};
use crate::base::{Mutex, Rank, Result};
use crate::runtime::Stream;

/// One wait or signal in a graph.
#[derive(Clone)]
pub(crate) struct FlagUse {
    flag: Arc<FlagState>,
    operation: FlagOperation,
}

/// While it exists, a graph may yet give this signal, so the waits for it are not stuck.
pub(crate) struct Offer {
    flag: Arc<FlagState>,
    signal: OfferedSignal,
}

/// Those of an open capture, in the order in which they were recorded.
pub(crate) struct CapturedFlags(Mutex<(Vec<FlagUse>, Vec<Offer>)>);

impl FlagUse {
    pub(super) fn new(flag: &Arc<FlagState>, operation: FlagOperation) -> Self {
        Self { flag: flag.clone(), operation }
    }

    /// Call just before a graph with these uses is launched on `stream`.
    #[inline]
    pub(crate) fn prepare_replay(uses: &[Self], stream: &Stream) -> Result<()> {
        uses.iter().try_for_each(|it| it.flag.prepare(it.operation, stream))
    }

    /// Notes that a graph with these uses has just been launched on `stream`.
    #[cold]
    pub(crate) fn note_replay(uses: &[Self], stream: &Stream) {
        let replay = stream.timeline().ticket();
        for Self { flag, operation } in uses {
            flag.schedule.lock().note_queued(*operation, replay.clone(), stream.gpu().shared());
        }
        // The event lets the flags forget the replay once it has finished.
        _ = replay.mark();
        for Self { flag, .. } in uses {
            flag.change_and_release(|_| ());
        }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.flag.change_and_release(|schedule| {
            if let Some(place) = schedule.offers.iter().position(|offer| *offer == self.signal) {
                schedule.offers.swap_remove(place);
            }
        });
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.signal.fmt(f)
    }
}

impl Default for CapturedFlags {
    fn default() -> Self {
        Self(Mutex::new(Rank::Capture, Default::default()))
    }
}

impl CapturedFlags {
    pub(crate) fn add(&self, new: FlagUse) {
        let (uses, offers) = &mut *self.0.lock();
        if let FlagOperation::Signal(value) = new.operation {
            let after = uses.iter().find_map(|earlier| match earlier.operation {
                FlagOperation::Wait(wanted) if Arc::ptr_eq(&earlier.flag, &new.flag) => {
                    Some(wanted)
                }
                _ => None,
            });
            let signal = OfferedSignal { value, after };
            new.flag.schedule.lock().offers.push(signal);
            offers.push(Offer { flag: new.flag.clone(), signal });
        }
        uses.push(new);
    }

    pub(crate) fn take(&self) -> (Vec<FlagUse>, Vec<Offer>) {
        std::mem::take(&mut self.0.lock())
    }
}
