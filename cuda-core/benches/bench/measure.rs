//! Taking samples from several subjects in turn.

use std::time::{Duration, Instant};

use crate::{Bench, Result};

/// One way to do a case's operation.
pub(crate) struct Subject<'a> {
    name: &'static str,
    /// Does the operation so many times, and says how long that took.
    run: Box<dyn FnMut(usize) -> Result<Duration> + 'a>,
}

impl<'a> Subject<'a> {
    pub(crate) fn batched(
        name: &'static str,
        run: impl FnMut(usize) -> Result<Duration> + 'a,
    ) -> Self {
        Self { name, run: Box::new(run) }
    }

    pub(crate) fn each(name: &'static str, mut operation: impl FnMut() -> Result<()> + 'a) -> Self {
        Self::batched(name, move |count| time(count, &mut operation))
    }

    /// Runs `settle` after each sample, off the clock.
    pub(crate) fn then(mut self, settle: impl Fn() -> Result<()> + 'a) -> Self {
        Self::batched(self.name, move |count| {
            let taken = (self.run)(count)?;
            settle().map(|()| taken)
        })
    }
}

#[inline]
pub(crate) fn time(count: usize, mut operation: impl FnMut() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    for _ in 0..count {
        operation()?;
    }
    Ok(start.elapsed())
}

/// How many operations make a sample.
#[derive(Clone, Copy)]
pub(crate) enum Batch {
    Of(usize),
    Lasting(Duration),
}

#[derive(Clone, Copy)]
pub(crate) enum Unit {
    Nanoseconds,
    PairsPerSecond { threads: usize },
    GigabytesPerSecond { bytes: usize },
}

impl Unit {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Nanoseconds => "ns",
            Self::PairsPerSecond { .. } => "pairs/s",
            Self::GigabytesPerSecond { .. } => "GB/s",
        }
    }

    /// The figure for an operation that took this long.
    pub(crate) fn of(self, seconds: f64) -> f64 {
        match self {
            Self::Nanoseconds => seconds * 1e9,
            Self::PairsPerSecond { threads } => threads as f64 / seconds,
            Self::GigabytesPerSecond { bytes } => bytes as f64 / seconds / 1e9,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) rounds: usize,
    pub(crate) batch: Batch,
    pub(crate) unit: Unit,
}

impl Plan {
    /// For operations that leave nothing queued.
    pub(crate) const SHORT_CALLS: Self = Self {
        rounds: 101,
        batch: Batch::Lasting(Duration::from_millis(1)),
        unit: Unit::Nanoseconds,
    };

    pub(crate) fn batches(rounds: usize, count: usize) -> Self {
        Self { rounds, batch: Batch::Of(count), unit: Unit::Nanoseconds }
    }
}

/// Warms the subject up, and sizes its samples.
fn calibrate(subject: &mut Subject<'_>, batch: Batch) -> Result<usize> {
    let wanted = match batch {
        Batch::Of(count) => return (subject.run)(count).map(|_| count),
        Batch::Lasting(wanted) => wanted,
    };
    (subject.run)(1)?;
    let mut count = 1;
    loop {
        // The better of two, so that one stall cannot make every sample too short.
        let taken = (subject.run)(count)?.min((subject.run)(count)?);
        if taken >= wanted / 4 {
            return Ok((count as f64 * wanted.div_duration_f64(taken)).ceil() as usize);
        }
        count *= 4;
    }
}

/// A subject while it is being measured.
struct Entry<'a, 'case> {
    case: &'case str,
    unit: Unit,
    subject: Subject<'a>,
    /// The operations in a sample, until one fails.
    count: Option<usize>,
    samples: Vec<f64>,
}

impl Bench {
    /// Each round takes one sample from each subject.
    pub(crate) fn compare<'a>(
        &self,
        case: &str,
        plan: Plan,
        subjects: impl IntoIterator<Item = Subject<'a>>,
    ) {
        let entrants = subjects.into_iter().map(|subject| (case, plan.unit, subject));
        self.compare_cases(plan.rounds, plan.batch, entrants);
    }

    /// The same across cases. A target that sets one case against another needs both in the same
    /// rounds, or their ratio would be mostly the host's drift.
    pub(crate) fn compare_cases<'a, 'case>(
        &self,
        rounds: usize,
        batch: Batch,
        entrants: impl IntoIterator<Item = (&'case str, Unit, Subject<'a>)>,
    ) {
        let mut entries: Vec<_> = entrants
            .into_iter()
            .filter(|(case, ..)| self.wants(case))
            .map(|(case, unit, mut subject)| {
                let count =
                    self.report.attempt(case, subject.name, || calibrate(&mut subject, batch));
                Entry { case, unit, subject, count, samples: Vec::new() }
            })
            .collect();
        for index in turns(self.scaled(rounds, 2), entries.len()) {
            let Entry { case, unit, subject, count: healthy, samples } = &mut entries[index];
            let Some(count) = *healthy else { continue };
            match self.report.attempt(case, subject.name, || (subject.run)(count)) {
                Some(taken) => samples.push(unit.of(taken.as_secs_f64() / count as f64)),
                None => *healthy = None,
            }
        }
        for entry in entries.iter().filter(|entry| entry.count.is_some()) {
            self.report.record(entry.case, entry.subject.name, entry.unit.name(), &entry.samples);
        }
    }
}

/// Whose turn it is, for every turn of every round.
///
/// Shuffled, because a subject that follows another user of the same driver calls finds their code
/// in the processor's caches. In a fixed order that gain would always go to the same one.
pub(crate) fn turns(rounds: usize, subjects: usize) -> impl Iterator<Item = usize> {
    let mut random = fastrand::Rng::with_seed(0);
    (0..rounds).flat_map(move |_| {
        let mut order: Vec<_> = (0..subjects).collect();
        random.shuffle(&mut order);
        order
    })
}
