//! The bytes that a graph reads and writes, in order, so that a replay can be refused as the same
//! operations would be on a stream.

use std::ops::{Range, RangeBounds};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::access::{Coverage, Footprint};
use super::contents::Contents;
use super::groups::MemberId;
use super::{Access, Holdings, NodeNumber, Use};
use crate::base::Result;

/// It has only the uses of memory that can sleep or be decommitted.
#[derive(Debug, Default)]
pub(crate) struct UseLog {
    steps: Vec<LogStep>,
    /// The nodes that can be changed. Those of a body move to the log that its node is in.
    nodes: NodeLogs,
    /// Whether it copies or fills part of a virtual buffer, which must then be committed.
    needs_commits: bool,
}

#[derive(Debug, Clone)]
enum LogStep {
    Use(LoggedUse),
    Node(NodeNumber),
    Choice { arms: Vec<Vec<LogStep>>, runs: Runs },
}

type NodeLogs = FxHashMap<NodeNumber, NodeLog>;

#[derive(Debug, Clone)]
struct NodeLog {
    /// The uses of each operand, which are several if its buffer has been split.
    slots: Vec<SmallVec<[LoggedUse; 1]>>,
    is_enabled: bool,
}

impl NodeLog {
    fn uses(&self) -> impl Iterator<Item = &LoggedUse> {
        self.slots.iter().flatten().filter(|_| self.is_enabled)
    }
}

/// Each part of a split buffer, with its bytes in that.
type Parts = [(MemberId, Range<usize>)];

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

    fn needs_commits(&self) -> bool {
        self.is_virtual && self.footprint.coverage == Coverage::All
    }

    /// Itself, unless it is of `whole`, which now is these parts.
    fn after_split(self, whole: MemberId, parts: &Parts) -> SmallVec<[Self; 1]> {
        if self.member != whole {
            return SmallVec::from_buf([self]);
        }
        let in_part = |(member, bytes): &(MemberId, Range<usize>)| {
            let member = *member;
            let footprints = self.footprint.in_part_at(bytes.clone());
            footprints.map(move |footprint| Self { member, footprint, ..self })
        };
        parts.iter().flat_map(in_part).collect()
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
    pub(super) fn needs_commits(&self) -> bool {
        self.needs_commits
    }

    pub(super) fn add_use(&mut self, access: &Access<'_>) {
        if let Some(logged) = LoggedUse::of(access) {
            self.needs_commits |= logged.needs_commits();
            self.steps.push(LogStep::Use(logged));
        }
    }

    pub(super) fn add_node(&mut self, number: NodeNumber, slots: &[Option<Access<'_>>]) {
        self.steps.push(LogStep::Node(number));
        self.nodes.insert(number, NodeLog { slots: Vec::new(), is_enabled: true });
        self.set_slots(number, .., slots);
    }

    /// Adds a conditional node.
    pub(super) fn add_choice(&mut self, bodies: Vec<Self>, runs: Runs) {
        let mut arms = Vec::new();
        for Self { steps, nodes, needs_commits } in bodies {
            self.needs_commits |= needs_commits;
            self.nodes.extend(nodes);
            arms.push(steps);
        }
        self.steps.push(LogStep::Choice { arms, runs });
    }

    /// Adds a copy of another graph, with its nodes as they are now. It has no conditional node.
    pub(super) fn add_child(&mut self, child: &Self) {
        self.needs_commits |= child.needs_commits;
        for step in &child.steps {
            match step {
                LogStep::Node(number) => {
                    self.steps.extend(child.nodes[number].uses().copied().map(LogStep::Use));
                }
                other => self.steps.push(other.clone()),
            }
        }
    }

    /// Puts `new` in place of a range of the node's slots.
    pub(super) fn set_slots(
        &mut self,
        number: NodeNumber,
        slots: impl RangeBounds<usize>,
        new: &[Option<Access<'_>>],
    ) {
        let logged = |slot: &Option<Access<'_>>| slot.iter().filter_map(LoggedUse::of).collect();
        if let Some(node) = self.nodes.get_mut(&number) {
            node.slots.splice(slots, new.iter().map(logged));
            self.needs_commits |= node.slots.iter().flatten().any(LoggedUse::needs_commits);
        }
    }

    pub(super) fn set_enabled(&mut self, number: NodeNumber, is_enabled: bool) {
        self.nodes.entry(number).and_modify(|node| node.is_enabled = is_enabled);
    }

    /// Puts the uses so far of a buffer that has been split down to its parts.
    pub(super) fn split(&mut self, whole: MemberId, parts: &Parts) {
        split_steps(&mut self.steps, whole, parts);
        for uses in self.nodes.values_mut().flat_map(|node| &mut node.slots) {
            *uses = uses.iter().flat_map(|it| it.after_split(whole, parts)).collect();
        }
    }

    /// Fails if a replay now would read lost bytes, or copy or fill uncommitted ones.
    #[cold]
    pub(super) fn check(&self, holdings: &Holdings) -> Result<Outcome> {
        let mut outcome = Outcome(FxHashMap::default());
        for hold in holdings.iter() {
            let mut tracked = hold.tracker.state.lock();
            let contents = tracked.contents();
            if !contents.is_whole() {
                outcome.0.insert(hold.tracker.id(), contents.clone());
            }
        }
        if !outcome.0.is_empty() {
            apply(&self.steps, &self.nodes, &mut outcome)
                .map_err(|error| error.about("the graph cannot be replayed"))?;
        }
        Ok(outcome)
    }
}

fn split_steps(steps: &mut Vec<LogStep>, whole: MemberId, parts: &Parts) {
    for mut step in std::mem::take(steps) {
        match &mut step {
            LogStep::Use(logged) => {
                steps.extend(logged.after_split(whole, parts).into_iter().map(LogStep::Use));
                continue;
            }
            LogStep::Choice { arms, .. } => {
                for arm in arms {
                    split_steps(arm, whole, parts);
                }
            }
            LogStep::Node(_) => {}
        }
        steps.push(step);
    }
}

fn apply(steps: &[LogStep], nodes: &NodeLogs, outcome: &mut Outcome) -> Result<()> {
    steps.iter().try_for_each(|step| match step {
        LogStep::Use(logged) => logged.apply(outcome),
        LogStep::Node(number) => nodes[number].uses().try_for_each(|it| it.apply(outcome)),
        LogStep::Choice { arms, runs } => apply_choice(arms, *runs, nodes, outcome),
    })
}

/// Afterwards, only what is sure to have been written counts as written.
fn apply_choice(
    arms: &[Vec<LogStep>],
    runs: Runs,
    nodes: &NodeLogs,
    outcome: &mut Outcome,
) -> Result<()> {
    let mut worst = (runs == Runs::MaybeNone).then(|| outcome.clone());
    for arm in arms {
        let mut after = outcome.clone();
        apply(arm, nodes, &mut after)?;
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
        for hold in holdings.iter().filter(|_| !self.0.is_empty()) {
            if let Some(after) = self.0.get(&hold.tracker.id()) {
                hold.tracker.state.lock().contents().take_writes_of(after);
                has_lost |= after.has_lost();
            }
        }
        has_lost
    }
}
