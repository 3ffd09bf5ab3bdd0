//! What all that can sleep has in common.

use super::{DeferredCalls, Gate};
use crate::base::{Backoff, Error, ErrorKind, Guard, Result, ThreadKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Awake,
    /// This thread is putting it to sleep or waking it, with the lock open.
    Changing(ThreadKey),
    Asleep,
}

impl Phase {
    pub(crate) fn changing() -> Self {
        Self::Changing(ThreadKey::current())
    }

    /// Takes `lock` once no other thread is changing the phase that it guards.
    pub(crate) fn lock_settled<'a, S>(
        lock: impl Fn() -> Guard<'a, S>,
        phase: impl Fn(&S) -> Self,
    ) -> Result<Guard<'a, S>> {
        DeferredCalls::refuse("a sleep or a wake")?;
        let mut backoff = Backoff::default();
        loop {
            let state = lock();
            match phase(&state) {
                Self::Awake | Self::Asleep => return Ok(state),
                changing if changing == Self::changing() => {
                    let problem =
                        "a hook cannot sleep or wake the memory whose change has called it";
                    return Err(Error::of(ErrorKind::InUse, problem));
                }
                Self::Changing(_) => drop(state),
            }
            backoff.pause();
        }
    }
}

impl Gate {
    /// Closes the gate, and waits for all the work that may use the memory behind it.
    pub(crate) fn close_and_wait(&self) -> Result<()> {
        let work = Vec::from_iter(self.close().iter().map(|stream| stream.ticket()));
        // Each is marked before any is waited for, so that none is waited for past this point.
        work.iter().for_each(|work| _ = work.is_pending());
        work.iter().try_for_each(|work| work.wait())
    }
}
