//! Waiting on the host for the work that uses a resource.

use smallvec::smallvec;

use super::replay_lock::{ReplayGuard, ReplayLock, Work};
use super::{Blocked, Resource, Use};
use crate::base::{Error, ErrorKind, Result};
use crate::context::{Entered, Ticket, Tickets};

const LENT_TO_HOST: Blocked =
    Blocked(ErrorKind::InUse, "the host is using one of the graph's buffers");

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// The host will see the elements, so it must hear if the work on them failed.
    HostUse,
    /// The memory will be taken away, so work that was queued through its address counts too.
    Remapping,
    /// Likewise, by its lender. That cannot be refused, so it waits for a flag too.
    GivingBack,
}

impl Resource {
    /// Blocks until the host may use all the elements.
    fn wait_for_host_use(&self, usage: Use) -> Result<()> {
        // A mutable slice can be read too.
        self.lock().contents().check_none_lost()?;
        if !self.is_known_free_for(usage) {
            self.wait_and_then(&self.origin().gpu().enter()?, usage, Purpose::HostUse, drop)?;
        }
        Ok(())
    }

    /// Whether the host has nothing to wait for, in which case even a callback may use the memory.
    fn is_known_free_for(&self, usage: Use) -> bool {
        let tracked = self.lock();
        !tracked.conflicts_with_replays(usage)
            && tracked.accesses.conflicting(usage).all(Ticket::is_settled)
    }

    /// Blocks until the work that conflicts with `usage` has finished, replays included. It holds
    /// no lock meanwhile: the caller's borrow keeps conflicting uses away.
    ///
    /// `keep` gets the guard that holds replays off, if there is one, before the wait.
    fn wait_and_then<'a, K>(
        &'a self,
        entered: &Entered,
        usage: Use,
        purpose: Purpose,
        keep: impl FnOnce(ReplayGuard<'a>) -> K,
    ) -> Result<Option<K>> {
        let mut kept = None;
        let tracked = self.lock();
        let mut earlier: Tickets = tracked.accesses.conflicting(usage).cloned().collect();
        if purpose != Purpose::HostUse && self.is_exposed() {
            earlier.push(tracked.home.timeline().ticket());
        }
        let conflicts_with_replays = tracked.conflicts_with_replays(usage);
        drop(tracked);
        if conflicts_with_replays {
            let uses = smallvec![(self.tracker().id(), usage)];
            let (guard, replays) =
                ReplayLock::of(self.origin()).begin(Work::Direct(uses, None), || Ok(()))?;
            kept = Some(keep(guard));
            earlier.extend(replays);
        }
        if purpose == Purpose::Remapping {
            let what = "a change of the memory's mapping";
            earlier.iter().try_for_each(|work| work.await_flag_holds(entered, what))?;
        }
        if !earlier.is_empty() {
            earlier.iter().try_for_each(|work| work.wait(entered))?;
            if purpose == Purpose::HostUse {
                earlier.iter().try_for_each(Ticket::report_failure)?;
            }
            if earlier.iter().all(Ticket::is_settled) {
                self.lock().accesses.settle(usage);
            }
        }
        Ok(kept)
    }

    /// Blocks until no queued work uses the memory, which the caller has borrowed mutably. To keep
    /// replays off it too, block it first.
    pub(crate) fn wait_until_unused(&self, entered: &Entered) -> Result<()> {
        self.wait_and_then(entered, Use::Write, Purpose::Remapping, drop).map(drop)
    }

    /// Like [`Resource::wait_until_unused`], however long a flag holds the work.
    pub(crate) fn wait_to_give_back(&self, entered: &Entered) -> Result<()> {
        self.wait_and_then(entered, Use::Write, Purpose::GivingBack, drop).map(drop)
    }

    /// Runs `work` while no queued work uses the memory, which the caller has borrowed mutably. Other
    /// threads' replays wait for it.
    pub(crate) fn while_unused<R>(
        &self,
        entered: &Entered,
        work: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        // Most of the waiting is done before replays are held up.
        self.wait_until_unused(entered)?;
        let _guard = self.wait_and_then(entered, Use::Write, Purpose::Remapping, |guard| guard)?;
        work()
    }

    /// Blocks until the host may use the memory for as long as its borrow lasts.
    /// A write needs the allocation borrowed mutably.
    pub(crate) fn admit_host(&self, usage: Use) -> Result<()> {
        let by_graphs = self.use_by_graphs()?;
        self.lock().check_usable_now(usage)?;
        if let Some(theirs) = by_graphs.filter(|theirs| theirs.conflicts_with(usage)) {
            let verb = if theirs == Use::Write { "writes" } else { "reads" };
            let problem = format!(
                "a graph {verb} this buffer and could be replayed under the slice; use \
                 with_host_slice"
            );
            return Err(Error::of(ErrorKind::InUse, problem));
        }
        self.wait_for_host_use(usage)
    }

    /// Runs `work` once the host may write the memory, and refuses replays meanwhile.
    pub(in crate::memory) fn lend_to_host<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        struct HostLoan<'a>(&'a Resource);
        impl Drop for HostLoan<'_> {
            fn drop(&mut self) {
                self.0.set_blocked(None);
            }
        }
        self.origin().driver().check_process()?;
        self.lock().check_usable_now(Use::Write)?;
        self.set_blocked(Some(LENT_TO_HOST));
        let _loan = HostLoan(self);
        self.wait_for_host_use(Use::Write).map(|()| work())
    }
}
