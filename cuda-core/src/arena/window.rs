//! Choosing where to map memory for a block that fits nowhere as things are.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::lending::LentSpan;
use super::space::Space;
use crate::base::Epoch;
use crate::fit::{Fit, Span, length, overlap};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PieceKind {
    /// A free block of the heap that asks.
    Own,
    Idle,
    Vacant,
}

/// Free addresses side by side.
type FreeRun = VecDeque<(Span, PieceKind)>;

/// A place for a block.
#[derive(Clone, Debug)]
pub(super) struct Window {
    pub(super) span: Span,
    /// How much would have to be mapped.
    pub(super) missing: u64,
    run: usize,
}

/// The places for a block of some size, those that lack the least memory first. They are valid
/// until the heap or the space changes.
pub(super) struct Windows {
    runs: Vec<FreeRun>,
    pub(super) all: Vec<Window>,
    granularity: u64,
}

/// A window's addresses, taken out of where they were.
#[derive(Default)]
pub(super) struct ClaimedWindow {
    pub(super) own: Vec<LentSpan>,
    pub(super) idle: Vec<Span>,
    pub(super) vacant: Vec<Span>,
}

fn run_around(seed: (Span, PieceKind), own: &Fit, space: &Space) -> FreeRun {
    let mut run = FreeRun::from([seed]);
    loop {
        let start = run[0].0.start;
        let below = (own.gap_until(start).map(|gap| (gap.span, PieceKind::Own)))
            .or_else(|| space.idle.gap_until(start).map(|gap| (gap.span, PieceKind::Idle)))
            .or_else(|| space.vacant_at(start - 1).map(|span| (span, PieceKind::Vacant)));
        let Some(below) = below else { break };
        run.push_front(below);
    }
    loop {
        let end = run[run.len() - 1].0.end;
        let above = (own.gap_from(end).map(|gap| (gap.span, PieceKind::Own)))
            .or_else(|| space.idle.gap_from(end).map(|gap| (gap.span, PieceKind::Idle)))
            .or_else(|| space.vacant_at(end).map(|span| (span, PieceKind::Vacant)));
        let Some(above) = above else { return run };
        run.push_back(above);
    }
}

impl Windows {
    /// Looks around about `most_seeds` vacant spans, and as many of the heap's tails.
    pub(super) fn find(
        own: &Fit,
        space: &Space,
        size: u64,
        granularity: u64,
        most_seeds: usize,
    ) -> Self {
        let vacant = || space.vacant.iter().map(|(span, ())| span);
        let roomy = vacant().skip(most_seeds).find(|span| length(span) >= size);
        let vacant = vacant().take(most_seeds).chain(roomy).map(|span| (span, PieceKind::Vacant));
        let tails = own.tails().take(most_seeds).map(|gap| (gap.span, PieceKind::Own));
        let mut windows = Self { runs: Vec::new(), all: Vec::new(), granularity };
        let mut seen = FxHashSet::default();
        for seed in vacant.chain(tails) {
            if !seen.contains(&seed.0.start) {
                let run = run_around(seed, own, space);
                seen.extend(run.iter().map(|(span, _)| span.start));
                windows.add(run, size);
            }
        }
        windows.all.sort_unstable_by_key(|window| (window.missing, window.span.start));
        windows
    }

    /// A window may start where any piece of the run does.
    fn add(&mut self, run: FreeRun, size: u64) {
        let vacant_in = |(span, source): &(Span, PieceKind)| {
            length(span) * u64::from(*source == PieceKind::Vacant)
        };
        let mut last = 0;
        let mut vacant_before_last = 0;
        for piece in &run {
            let span = piece.0.start..piece.0.start + size;
            while run.get(last).is_some_and(|(piece, _)| piece.end < span.end) {
                (last, vacant_before_last) = (last + 1, vacant_before_last + vacant_in(&run[last]));
            }
            let Some((top, source)) = run.get(last) else { break };
            let in_top = span.end.next_multiple_of(self.granularity) - top.start;
            let missing =
                vacant_before_last + if *source == PieceKind::Vacant { in_top } else { 0 };
            let was_counted = top.start > piece.0.start;
            self.all.push(Window { span, missing, run: self.runs.len() });
            if was_counted {
                vacant_before_last -= vacant_in(piece);
            } else {
                last += 1;
            }
        }
        self.runs.push(run);
    }

    /// Takes a window's addresses. If it ends in vacant ones, it takes up to `step` of those at once,
    /// though no more than `spare` beyond what it needs.
    pub(super) fn claim(
        &self,
        window: &Window,
        own: &mut Fit,
        space: &mut Space,
        step: u64,
        spare: u64,
    ) -> ClaimedWindow {
        let mut claim = ClaimedWindow::default();
        for (piece, source) in &self.runs[window.run] {
            let mut part = overlap(piece, &window.span);
            match source {
                _ if part.is_empty() => {}
                PieceKind::Own => {
                    let gap = own.gap_until(piece.end).or_else(|| own.gap_from(piece.start));
                    let gap = gap.expect("a piece is at an end of its range");
                    own.remove(&gap, piece.clone());
                    claim.own.push((piece.clone(), gap.busy.until));
                }
                PieceKind::Idle => {
                    let gap =
                        space.idle.gap_from(piece.start).expect("an idle block starts its range");
                    space.idle.remove(&gap, part.clone());
                    claim.idle.push(part);
                }
                PieceKind::Vacant => {
                    part.end = part.end.next_multiple_of(self.granularity);
                    part.end =
                        piece.end.min(part.end + step.saturating_sub(length(&part)).min(spare));
                    space.remove_vacant(&part);
                    claim.vacant.push(part);
                }
            }
        }
        claim
    }
}

impl ClaimedWindow {
    /// What the heap gets once the vacant addresses are mapped: all up to `end`. The rest is idle.
    pub(super) fn into_loans(self, end: u64, space: &mut Space) -> Vec<LentSpan> {
        let mut loans = self.own;
        for span in self.idle.into_iter().chain(self.vacant) {
            let cut = span.end.min(end);
            loans.push((span.start..cut, Epoch::START));
            space.add_idle(cut..span.end);
        }
        loans
    }
}
