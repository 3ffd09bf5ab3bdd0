//! The addresses of a device whose contents cannot change, so that a backup need copy them once.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use cuda_driver::{DevicePtr, Driver};

use crate::base::{MIB, Mutex, Rank};
use crate::fit::Span;

/// Neighbours are joined up to this size. When one of them is dropped, the rest are copied again.
const LONGEST_JOINED: u64 = 16 * MIB as u64;

#[derive(Debug)]
pub(crate) struct FrozenSpans {
    lists: Mutex<FrozenLists>,
    driver: Driver,
}

#[derive(Debug, Default)]
struct FrozenLists {
    /// The end of each span, by its start and its number. Two names for the same memory may be frozen.
    spans: BTreeMap<(u64, u64), u64>,
    last_number: u64,
    /// By start. They do not overlap.
    runs: BTreeMap<u64, Arc<FrozenRun>>,
}

/// Some addresses are frozen for as long as this exists.
#[derive(Debug)]
pub(crate) struct FrozenSpan {
    span: Span,
    number: u64,
    list: Arc<FrozenSpans>,
}

/// Frozen spans that lie end to end. It ends with the first of them to go, and a backup knows it again
/// by its weak references.
#[derive(Debug)]
pub(crate) struct FrozenRun {
    end: u64,
}

impl FrozenLists {
    fn end_runs_in(&mut self, span: &Span) {
        while let Some((&start, run)) = self.runs.range(..span.end).next_back()
            && run.end > span.start
        {
            self.runs.remove(&start);
        }
    }

    /// Makes runs of the spans that lie within `gap`, which has none.
    fn join_spans_in(&mut self, gap: Span) {
        let mut runs: Vec<Span> = Vec::new();
        for (&(start, _), &end) in self.spans.range((gap.start, 0)..(gap.end, 0)) {
            match runs.last_mut() {
                _ if end > gap.end => {}
                Some(last) if start < last.end => {}
                Some(last) if start == last.end && end - last.start <= LONGEST_JOINED => {
                    last.end = end;
                }
                _ => runs.push(start..end),
            }
        }
        self.runs.extend(runs.iter().map(|run| (run.start, Arc::new(FrozenRun { end: run.end }))));
    }
}

impl FrozenSpans {
    pub(super) fn new(driver: &Driver) -> Arc<Self> {
        let lists = Mutex::new(Rank::FrozenSpans, FrozenLists::default());
        Arc::new(Self { lists, driver: driver.clone() })
    }

    pub(crate) fn add(self: &Arc<Self>, start: DevicePtr, bytes: usize) -> FrozenSpan {
        let span = start.as_raw()..start.as_raw() + bytes as u64;
        let mut lists = self.lists.lock();
        lists.last_number += 1;
        let number = lists.last_number;
        if bytes > 0 {
            lists.spans.insert((span.start, number), span.end);
        }
        FrozenSpan { span, number, list: self.clone() }
    }

    /// The runs that lie within `span`, in order. It costs by their number, and by the spans that are
    /// in none yet.
    pub(crate) fn runs_within(&self, span: &Span) -> Vec<(Span, Weak<FrozenRun>)> {
        let mut lists = self.lists.lock();
        // Those that reach past either end.
        lists.end_runs_in(&(span.start..span.start));
        lists.end_runs_in(&(span.end..span.end));
        let mut gaps = Vec::new();
        let mut next = span.start;
        for (&start, run) in lists.runs.range(span.clone()) {
            gaps.push(next..start);
            next = run.end;
        }
        gaps.push(next..span.end);
        for gap in gaps.into_iter().filter(|gap| !gap.is_empty()) {
            lists.join_spans_in(gap);
        }
        let runs = lists.runs.range(span.clone());
        runs.map(|(&start, run)| (start..run.end, Arc::downgrade(run))).collect()
    }
}

impl FrozenSpan {
    /// Makes backups forget their copies of it.
    #[cfg(feature = "safetensors")]
    pub(crate) fn end_runs(&self) {
        self.list.lists.lock().end_runs_in(&self.span);
    }
}

impl Drop for FrozenSpan {
    fn drop(&mut self) {
        if let Ok(mut lists) = self.list.lists.lock_unless_forked(&self.list.driver)
            && lists.spans.remove(&(self.span.start, self.number)).is_some()
        {
            lists.end_runs_in(&self.span);
        }
    }
}
