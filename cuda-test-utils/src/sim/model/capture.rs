//! Open stream captures, and the calls that ruin them.

use std::collections::BTreeMap;

use cuda_sys::{CUresult, CUstreamCaptureMode};

use super::order::LaneId;
use super::schedule::Coupling;
use super::state::State;
use super::work::Work;
use crate::sim::code::{CAPTURE_IMPLICIT, CAPTURE_INVALIDATED, CAPTURE_UNSUPPORTED, Res};

pub(crate) const GLOBAL: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
pub(crate) const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) label: &'static str,
    pub(crate) work: Work,
    /// Earlier nodes, by index.
    pub(crate) after: Vec<usize>,
    /// Which of the captured streams it came from. The origin is 0.
    pub(crate) branch: usize,
    /// Only an instantiated graph has nodes that launches pass over.
    pub(crate) is_enabled: bool,
}

pub(crate) struct Capture {
    pub(crate) mode: CUstreamCaptureMode,
    pub(crate) thread: u64,
    pub(crate) is_invalid: bool,
    pub(crate) nodes: Vec<Node>,
    /// The origin first.
    pub(crate) lanes: Vec<LaneId>,
    /// The list of nodes that the program was last pointed at.
    pub(crate) lent: Vec<usize>,
}

/// A stream's or an event's place in a capture.
#[derive(Clone)]
pub(crate) struct Frontier {
    pub(crate) capture: usize,
    pub(crate) nodes: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Captures {
    pub(crate) open: BTreeMap<usize, Capture>,
    pub(crate) frontiers: BTreeMap<LaneId, Frontier>,
}

impl Captures {
    pub(crate) fn is_capturing(&self, lane: LaneId) -> bool {
        !self.open.is_empty() && self.frontiers.contains_key(&lane)
    }

    pub(crate) fn of(&mut self, lane: LaneId) -> Option<&mut Capture> {
        self.open.get_mut(&self.frontiers.get(&lane)?.capture)
    }

    /// Fails if `lane` is in a capture that has been ruined.
    pub(crate) fn check_valid(&mut self, lane: LaneId) -> Res {
        match self.of(lane) {
            Some(capture) if capture.is_invalid => Err(CAPTURE_INVALIDATED),
            _ => Ok(()),
        }
    }

    pub(crate) fn add_node(&mut self, lane: LaneId, label: &'static str, work: Work) -> Res {
        self.check_valid(lane)?;
        let frontier = self.frontiers.get_mut(&lane).ok_or(CAPTURE_INVALIDATED)?;
        let capture = self.open.get_mut(&frontier.capture).ok_or(CAPTURE_INVALIDATED)?;
        let after = std::mem::replace(&mut frontier.nodes, vec![capture.nodes.len()]);
        let branch = capture.lanes.iter().position(|&it| it == lane).unwrap_or(0);
        capture.nodes.push(Node { label, work, after, branch, is_enabled: true });
        Ok(())
    }

    /// Ruins the captures that `is_hit` picks, and fails with `code` if there were any.
    pub(crate) fn ruin(&mut self, code: CUresult, is_hit: impl Fn(&Capture) -> bool) -> Res {
        let mut result = Ok(());
        for capture in self.open.values_mut().filter(|capture| is_hit(capture)) {
            capture.is_invalid = true;
            result = Err(code);
        }
        result
    }

    /// Refuses a call that cannot be captured, if `lane` is being captured.
    pub(crate) fn refuse_on(&mut self, lane: LaneId) -> Res {
        self.ruin(CAPTURE_UNSUPPORTED, |capture| capture.lanes.contains(&lane))
    }
}

impl State {
    /// Refuses a call that might synchronise, as the capture modes of `thread` and of the open
    /// captures demand.
    pub(crate) fn check_capture_modes(&mut self, thread: u64) -> Res {
        if self.captures.open.is_empty() {
            return Ok(());
        }
        let mode = self.threads.get(&thread).map_or(GLOBAL, |thread| thread.capture_mode);
        self.captures.ruin(CAPTURE_UNSUPPORTED, |capture| {
            let is_own = capture.thread == thread && capture.mode != RELAXED;
            mode != RELAXED && (is_own || (mode == GLOBAL && capture.mode == GLOBAL))
        })
    }

    /// The legacy stream would have to wait for a blocking stream that is being captured.
    pub(crate) fn check_legacy_use(&mut self, context: usize) -> Res {
        self.captures.ruin(CAPTURE_IMPLICIT, |capture| {
            let mut lanes = capture.lanes.iter().map(|&lane| &self.schedule.lanes[lane]);
            lanes.any(|lane| lane.context == context && lane.coupling == Coupling::Blocking)
        })
    }
}
