//! The bytes that a graph reads and writes, in order, so that a replay can be refused as the same
//! operations would be on a stream.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::access::{Coverage, Footprint};
use super::contents::Contents;
use super::groups::MemberId;
use super::{Access, Holdings, Use};
use crate::base::Result;

/// It has only the uses of memory that can sleep or be decommitted.
#[derive(Debug, Clone, Default)]
pub(crate) struct UseLog {
    steps: Vec<LogStep>,
    /// Where each launch that can be changed is among the steps.
    launches: Vec<usize>,
    /// Whether it copies or fills part of a virtual buffer, which must then be committed.
    needs_commits: bool,
}

#[derive(Debug, Clone)]
enum LogStep {
    Use(LoggedUse),
    Launch { uses: Vec<LoggedUse>, is_enabled: bool },
    Choice { arms: Vec<UseLog>, runs: Runs },
}

/// How many of a node's bodies run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Runs {
    AlwaysOne,
    MaybeNone,
}

#[derive(Debug, Clone, Copy)]
struct LoggedUse {
    member: MemberId,
    usage: Use,
    footprint: Footprint,
    is_frozen: bool,
    is_virtual: bool,
}

/// The held resources that are not whole, as a replay will have left them at some point.
#[derive(Clone)]
pub(super) struct Outcome(FxHashMap<MemberId, Contents>);

/// Counts what can make a graph's last check out of date, on all the devices of a driver. The replay lock's
/// lock, or a gate's, orders a change before the replays that it concerns.
#[derive(Default)]
pub(super) struct Changes {
    discards: AtomicU64,
    decommits: AtomicU64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct ChangeCount(u64);

impl Changes {
    pub(super) fn note_discard(&self) {
        self.discards.fetch_add(1, Relaxed);
    }

    pub(super) fn note_decommit(&self) {
        self.decommits.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(super) fn count_for(&self, log: &UseLog) -> ChangeCount {
        let decommits = if log.needs_commits { self.decommits.load(Relaxed) } else { 0 };
        ChangeCount(self.discards.load(Relaxed) + decommits)
    }
}

impl LoggedUse {
    fn of(access: &Access<'_>) -> Option<Self> {
        let tracked = access.resource().lock();
        let member = access.resource().tracker().id();
        let is_frozen = tracked.is_frozen;
        let is_virtual = tracked.own_gate.is_some();
        let Access { usage, footprint, .. } = *access;
        (is_virtual || tracked.gate.is_some()).then_some(Self {
            member,
            usage,
            footprint,
            is_frozen,
            is_virtual,
        })
    }

    fn apply(&self, outcome: &mut Outcome) -> Result<()> {
        let Some(contents) = outcome.0.get_mut(&self.member) else { return Ok(()) };
        contents.check(self.usage, self.footprint, self.is_frozen)?;
        if self.usage == Use::Write {
            contents.note_write(self.footprint);
        }
        Ok(())
    }
}

impl UseLog {
    pub(super) fn add_use(&mut self, access: &Access<'_>) {
        if let Some(logged) = LoggedUse::of(access) {
            self.needs_commits |= logged.is_virtual && logged.footprint.coverage == Coverage::All;
            self.steps.push(LogStep::Use(logged));
        }
    }

    /// Begins a launch that can be changed. Its number is the count of those before it.
    pub(super) fn add_launch(&mut self) {
        self.launches.push(self.steps.len());
        self.steps.push(LogStep::Launch { uses: Vec::new(), is_enabled: true });
    }

    pub(super) fn add_to_last_launch(&mut self, access: &Access<'_>) {
        if let Some(LogStep::Launch { uses, .. }) = self.steps.last_mut() {
            uses.extend(LoggedUse::of(access));
        }
    }

    /// Adds a conditional node, or a child graph as the one arm of a choice.
    pub(super) fn add_choice(&mut self, arms: Vec<Self>, runs: Runs) {
        self.needs_commits |= arms.iter().any(|arm| arm.needs_commits);
        self.steps.push(LogStep::Choice { arms, runs });
    }

    pub(super) fn set_launch(&mut self, number: usize, accesses: &[Access<'_>]) {
        if let LogStep::Launch { uses, .. } = &mut self.steps[self.launches[number]] {
            uses.clear();
            uses.extend(accesses.iter().filter_map(LoggedUse::of));
        }
    }

    pub(super) fn set_enabled(&mut self, number: usize, enables: bool) {
        if let LogStep::Launch { is_enabled, .. } = &mut self.steps[self.launches[number]] {
            *is_enabled = enables;
        }
    }

    /// Fails if a replay now would read lost bytes, or copy or fill uncommitted ones.
    #[cold]
    pub(super) fn check(&self, holdings: &Holdings) -> Result<Outcome> {
        let mut outcome = Outcome(FxHashMap::default());
        for hold in &holdings.holds {
            let mut tracked = hold.tracker.state.lock();
            let contents = tracked.contents();
            if !contents.is_whole() {
                outcome.0.insert(hold.tracker.id(), contents.clone());
            }
        }
        if !outcome.0.is_empty() {
            self.apply(&mut outcome)
                .map_err(|error| error.about("the graph cannot be replayed"))?;
        }
        Ok(outcome)
    }

    fn apply(&self, outcome: &mut Outcome) -> Result<()> {
        for step in &self.steps {
            match step {
                LogStep::Use(logged) => logged.apply(outcome)?,
                LogStep::Launch { is_enabled: false, .. } => {}
                LogStep::Launch { uses, .. } => uses.iter().try_for_each(|it| it.apply(outcome))?,
                LogStep::Choice { arms, runs } => apply_choice(arms, *runs, outcome)?,
            }
        }
        Ok(())
    }
}

/// Afterwards, only what is sure to have been written counts as written.
fn apply_choice(arms: &[UseLog], runs: Runs, outcome: &mut Outcome) -> Result<()> {
    let mut worst = (runs == Runs::MaybeNone).then(|| outcome.clone());
    for arm in arms {
        let mut after = outcome.clone();
        arm.apply(&mut after)?;
        for (member, contents) in worst.iter().flat_map(|worst| &worst.0) {
            after.0.entry(*member).and_modify(|after| after.add_losses_of(contents));
        }
        worst = Some(after);
    }
    if let Some(worst) = worst {
        *outcome = worst;
    }
    Ok(())
}

impl Outcome {
    /// Notes the writes of a replay that has been queued, and says whether any bytes are still lost.
    #[cold]
    pub(super) fn commit(self, holdings: &Holdings) -> bool {
        let mut has_lost = false;
        for hold in holdings.holds.iter().filter(|_| !self.0.is_empty()) {
            if let Some(after) = self.0.get(&hold.tracker.id()) {
                hold.tracker.state.lock().contents().take_writes_of(after);
                has_lost |= after.has_lost();
            }
        }
        has_lost
    }
}
