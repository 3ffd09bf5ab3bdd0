//! Queued work that can fail without the driver knowing: host work that panics, and a wait on a flag
//! that is dropped.
//!
//! Each stream lists the work of this kind that it depends on: its own, and what it inherits when it
//! waits for another stream's results. Its next wait reports a failure, once. From the first report
//! on, no more streams inherit that failure, or a stream that nobody waits for would spread it forever.
//!
//! The lists also have [flag holds](super::flag_holds). Those never fail, and pass through every wait.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::{Progress, Ticket, Timeline};
use crate::base::{Epoch, Error, ErrorKind, Guard, Mutex, Rank, Result};

/// How many failures in the process no stream has reported. While that is none, nothing looks for one.
static UNREPORTED: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
pub(crate) struct Fallible {
    id: u64,
    outcome: OnceLock<Result<(), String>>,
    /// If this work has finished with no failure noted, it has succeeded.
    end: OnceLock<(Weak<Timeline>, Epoch)>,
    is_reported: AtomicBool,
    /// A wait for the whole device reports it apart, since that may be another thread's.
    is_reported_by_device: AtomicBool,
    /// For a flag hold, when a thread first had to wait for it.
    awaited_since: Option<OnceLock<Instant>>,
}

impl Fallible {
    pub(crate) fn new() -> Arc<Self> {
        Self::with(None)
    }

    pub(super) fn flag_hold() -> Arc<Self> {
        Self::with(Some(OnceLock::new()))
    }

    fn with(awaited_since: Option<OnceLock<Instant>>) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (outcome, end, is_reported, is_reported_by_device) = Default::default();
        let id = NEXT.fetch_add(1, Relaxed);
        Arc::new(Self { id, outcome, end, is_reported, is_reported_by_device, awaited_since })
    }

    pub(super) fn is_flag_hold(&self) -> bool {
        self.awaited_since.is_some()
    }

    /// The time since the first of these calls, for a flag hold.
    pub(super) fn awaited_for(&self) -> Duration {
        let since = self.awaited_since.as_ref();
        since.map_or(Duration::ZERO, |since| since.get_or_init(Instant::now).elapsed())
    }

    pub(super) fn end(&self) -> Option<Ticket> {
        let (timeline, epoch) = self.end.get()?;
        Some(Ticket { timeline: timeline.upgrade()?, epoch: *epoch })
    }

    pub(crate) fn succeed(&self) {
        self.outcome.get_or_init(|| Ok(()));
    }

    /// Call before the stream goes on.
    pub(crate) fn fail(&self, reason: impl FnOnce() -> String) {
        self.outcome.get_or_init(|| {
            UNREPORTED.fetch_add(1, SeqCst);
            Err(reason())
        });
    }

    pub(crate) fn ends_with(&self, work: &Ticket) {
        self.end.get_or_init(|| (Arc::downgrade(&work.timeline), work.epoch));
    }

    fn failure(&self) -> Option<&str> {
        self.outcome.get()?.as_ref().err().map(String::as_str)
    }

    pub(crate) fn has_succeeded(&self) -> bool {
        (self.outcome.get().is_some() || self.end().is_some_and(|end| end.is_known_finished()))
            && self.failure().is_none()
    }

    fn note_reported(&self) {
        if self.failure().is_some() && !self.is_reported.swap(true, Relaxed) {
            UNREPORTED.fetch_sub(1, Relaxed);
        }
    }

    /// Fails if this has.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |why| Err(Error::of(ErrorKind::Aborted, why.to_owned())))
    }
}

impl Drop for Fallible {
    fn drop(&mut self) {
        self.note_reported();
    }
}

/// By id, each with the epoch from which the stream's work depends on it.
type List = BTreeMap<u64, (Epoch, Arc<Fallible>)>;

pub(super) struct Dependencies {
    has_any: AtomicBool,
    list: Mutex<List>,
    inherits_none: AtomicBool,
}

impl Default for Dependencies {
    fn default() -> Self {
        let list = Mutex::new(Rank::Fallible, List::new());
        Self { has_any: AtomicBool::new(false), list, inherits_none: AtomicBool::new(false) }
    }
}

impl Dependencies {
    /// The list without the work that has succeeded, unless it is known to be empty.
    #[inline]
    fn lock(&self) -> Option<Guard<'_, List>> {
        self.has_any.load(Acquire).then(|| self.lock_pruned())
    }

    #[cold]
    fn lock_pruned(&self) -> Guard<'_, List> {
        let mut list = self.list.lock();
        list.retain(|_, (_, work)| !work.has_succeeded());
        self.has_any.store(!list.is_empty(), Release);
        list
    }

    #[inline]
    pub(super) fn has_unreported_failure(&self) -> bool {
        let is_unreported = |(_, work): &(Epoch, Arc<Fallible>)| {
            work.failure().is_some() && !work.is_reported.load(Relaxed)
        };
        UNREPORTED.load(Relaxed) > 0 && self.lock().is_some_and(|it| it.values().any(is_unreported))
    }
}

impl Timeline {
    /// Notes that the work queued from now on depends on `work`.
    pub(crate) fn depend_on(&self, work: impl IntoIterator<Item = Arc<Fallible>>) {
        self.depend_from(self.now(), work);
    }

    /// Like [`Timeline::depend_on`], for work that is about to be queued. What is queued so far is
    /// given an epoch of its own, so that its results are not taken for failed.
    pub(crate) fn begin_fallible(&self) -> Arc<Fallible> {
        let work = Fallible::new();
        self.end_epoch();
        self.depend_on([work.clone()]);
        work
    }

    /// For a stream of ours whose owner keeps track of what each buffer depends on.
    pub(crate) fn inherit_no_failures(&self) {
        self.dependencies.inherits_none.store(true, Relaxed);
    }

    /// Whether it is a spill store's, whose work says nothing of any one user.
    pub(crate) fn serves_all_users(&self) -> bool {
        self.dependencies.inherits_none.load(Relaxed)
    }

    fn depend_from(&self, epoch: Epoch, work: impl IntoIterator<Item = Arc<Fallible>>) {
        let inherits_none = self.dependencies.inherits_none.load(Relaxed);
        let work = work.into_iter().filter(|work| !inherits_none || work.is_flag_hold());
        let mut list = self.dependencies.list.lock();
        // Work ends roughly in order, so this keeps the list short at little cost.
        while let Some(first) = list.first_entry().filter(|it| it.get().1.has_succeeded()) {
            first.remove();
        }
        for work in work.filter(|work| !work.is_reported.load(Relaxed)) {
            list.entry(work.id).or_insert((epoch, work));
        }
        self.dependencies.has_any.store(!list.is_empty(), Release);
    }

    #[inline]
    pub(crate) fn inherit_from(&self, earlier: &Ticket) {
        if earlier.stream() != self.id() && earlier.timeline.dependencies.has_any.load(Acquire) {
            self.depend_on(earlier.dependencies());
        }
    }

    /// For a wait whose results are not used.
    #[inline]
    pub(super) fn inherit_flag_holds_from(&self, earlier: &Ticket) {
        if earlier.timeline.dependencies.has_any.load(Acquire) {
            self.depend_on(earlier.flag_holds());
        }
    }

    /// For a wait for the whole device.
    pub(super) fn report_failure_to_device(&self) -> Result<()> {
        let mut outcome = Ok(());
        for (_, work) in self.dependencies.lock().iter().flat_map(|list| list.values()) {
            let is_news = work.failure().is_some() && !work.is_reported.load(Relaxed);
            if is_news && !work.is_reported_by_device.swap(true, Relaxed) {
                outcome = outcome.and(work.check());
            }
        }
        outcome
    }

    /// For a wait that has shown the work up to `epoch` to have finished.
    #[inline]
    pub(crate) fn report_failure(&self, epoch: Epoch) -> Result<()> {
        self.dependencies.lock().map_or(Ok(()), |mut list| take_failures(&mut list, epoch))
    }
}

#[cold]
fn take_failures(list: &mut List, until: Epoch) -> Result<()> {
    let mut first = None;
    list.retain(|_, (epoch, work)| {
        let is_due = *epoch <= until && work.failure().is_some();
        if is_due {
            work.note_reported();
            first.get_or_insert_with(|| work.clone());
        }
        !is_due
    });
    first.map_or(Ok(()), |work| work.check())
}

impl Ticket {
    /// What the work depends on that has failed, or still may.
    #[inline]
    pub(crate) fn dependencies(&self) -> Vec<Arc<Fallible>> {
        let Some(list) = self.timeline.dependencies.lock() else { return Vec::new() };
        let earlier = list.values().filter(|(epoch, _)| *epoch <= self.epoch);
        earlier.map(|(_, work)| work.clone()).collect()
    }

    /// Notes that this work, which is queued already, waits for `other`.
    pub(crate) fn inherit_from(&self, other: &Ticket) {
        if other.stream() != self.stream() {
            self.timeline.depend_from(self.epoch, other.dependencies());
        }
    }

    pub(crate) fn depends_on(&self, work: &Fallible) -> bool {
        let list = self.timeline.dependencies.list.lock();
        list.get(&work.id).is_some_and(|(epoch, _)| *epoch <= self.epoch)
    }

    /// Call once the work has finished.
    pub(crate) fn report_failure(&self) -> Result<()> {
        self.timeline.report_failure(self.epoch)
    }
}
