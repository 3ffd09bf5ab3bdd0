//! Running a trace through an allocator.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::ValueEnum;
use cuda_core::record::{History, Recorder};
use cuda_core::{Arena, Device, Driver, ErrorKind, GIB, MIB, Pool, Result};
use cuda_test_utils::TestDriver;
use cuda_test_utils::sim::Machine;
use cuda_test_utils::trace::Replay;
use indicatif::ProgressBar;

use super::job::Job;

/// What the driver maps at the least, so caps between its multiples gain nothing.
const GRANULE: usize = 2 * MIB;
/// Room for any job and for most requests that fail. Memory that is never written costs nothing.
const SIMULATED_MEMORY: usize = 4096 * GIB;
/// A step is far quicker than telling a progress bar of it.
const STEPS_BETWEEN_UPDATES: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Allocator {
    Arena,
    Pool,
}

impl Allocator {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Arena => "arena",
            Self::Pool => "pool",
        }
    }
}

/// The GPU that `--on gpu` replays on.
pub(super) struct Gpu {
    device: Device,
    pub(super) description: String,
}

impl Gpu {
    pub(super) fn open(driver: &Driver) -> Result<Self> {
        let description = format!("{} (CUDA {})", driver.device(0)?.name()?, driver.version());
        Ok(Self { device: Device::open_with(driver, 0)?, description })
    }
}

/// Whether a pass makes the requests that the job was refused.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Failures {
    Included,
    LeftOut,
}

impl Failures {
    /// A cap is asked whether the job would have got through. Without one, a pass does what it did.
    fn under(cap: Option<usize>) -> Self {
        cap.map_or(Self::LeftOut, |_| Self::Included)
    }
}

pub(super) struct Figures {
    pub(super) cold: Duration,
    pub(super) warm: Duration,
    pub(super) peak_reserved: usize,
}

/// The first pass of a new allocator.
pub(super) struct FirstPass {
    pub(super) cap: Option<usize>,
    /// The most that it reserved in each run of steps.
    pub(super) reserved: Vec<usize>,
    /// How many steps it made.
    pub(super) steps: usize,
    pub(super) ran_out: bool,
}

enum Resource {
    Arena(Arena),
    Pool(Pool),
}

impl Resource {
    /// Not through `dyn`, so that each is timed on its own fast path.
    fn run(&self, replay: &mut Replay<'_>, after_step: impl FnMut()) -> Result<Duration> {
        match self {
            Self::Arena(arena) => replay.run_with(arena, after_step),
            Self::Pool(pool) => replay.run_with(pool, after_step),
        }
    }

    /// Now, and at the most.
    fn reserved(&self) -> Result<(usize, usize)> {
        match self {
            Self::Arena(arena) => Ok(arena.stats()).map(|it| (it.reserved, it.peak_reserved)),
            Self::Pool(pool) => pool.stats().map(|it| (it.reserved, it.peak_reserved)),
        }
    }
}

fn simulated_device() -> Result<Device> {
    TestDriver::simulated(Machine::builder().memory(SIMULATED_MEMORY).build())?.open(0)
}

pub(super) struct Bench<'t> {
    job: &'t Job,
    allocator: Allocator,
    device: Device,
    progress: ProgressBar,
}

impl<'t> Bench<'t> {
    pub(super) fn new(
        job: &'t Job,
        allocator: Allocator,
        gpu: Option<&Gpu>,
        progress: ProgressBar,
    ) -> Result<Self> {
        let device = gpu.map_or_else(simulated_device, |gpu| Ok(gpu.device.clone()))?;
        Ok(Self { job, allocator, device, progress })
    }

    fn start(&self, cap: Option<usize>, failures: Failures) -> Result<(Resource, Replay<'t>)> {
        let resource = match self.allocator {
            Allocator::Arena => {
                let builder = Arena::builder(&self.device);
                Resource::Arena(cap.into_iter().fold(builder, |it, cap| it.cap(cap)).build()?)
            }
            Allocator::Pool => {
                let cap = cap.unwrap_or(self.device.memory_info()?.total);
                Resource::Pool(Pool::builder(&self.device).cap(cap).build()?)
            }
        };
        let replay = Replay::new(&self.job.trace, &self.device)?;
        Ok(match failures {
            Failures::Included => (resource, replay.with_failed_allocations()),
            Failures::LeftOut => (resource, replay),
        })
    }

    fn begin(&self, activity: String, length: usize) {
        self.progress.set_message(activity);
        self.progress.set_length(length as u64);
        self.progress.set_position(0);
    }

    pub(super) fn time(&self, cap: Option<usize>, passes: u16) -> Result<Figures> {
        self.begin("replaying".to_owned(), usize::from(passes) + 1);
        let (resource, mut replay) = self.start(cap, Failures::under(cap))?;
        let mut pass = || resource.run(&mut replay, || ()).inspect(|_| self.progress.inc(1));
        let cold = pass()?;
        let mut warm = (0..passes).map(|_| pass()).collect::<Result<Vec<_>>>()?;
        warm.sort();
        Ok(Figures { cold, warm: warm[warm.len() / 2], peak_reserved: resource.reserved()?.1 })
    }

    /// Untimed passes of a new allocator. Says whether they completed.
    fn fits(
        &self,
        activity: String,
        cap: Option<usize>,
        failures: Failures,
        passes: usize,
        mut after_step: impl FnMut(&Resource),
    ) -> Result<bool> {
        self.begin(activity, passes * self.job.trace.ops().len());
        let (resource, mut replay) = self.start(cap, failures)?;
        let mut steps = 0;
        let mut step = || {
            after_step(&resource);
            steps += 1;
            if steps % STEPS_BETWEEN_UPDATES == 0 {
                self.progress.set_position(steps);
            }
        };
        match (0..passes).try_for_each(|_| resource.run(&mut replay, &mut step).map(drop)) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    pub(super) fn record(&self, cap: Option<usize>) -> Result<History> {
        let recorder = Recorder::builder(&self.device).max_entries(usize::MAX).start()?;
        self.fits("recording".to_owned(), cap, Failures::under(cap), 1, |_| ())?;
        recorder.history()
    }

    pub(super) fn first_pass(&self, cap: Option<usize>, stride: NonZeroUsize) -> Result<FirstPass> {
        let (mut reserved, mut steps, mut figures) = (Vec::new(), 0, Ok(()));
        let completed =
            self.fits("drawing".to_owned(), cap, Failures::under(cap), 1, |resource| {
                let earlier = if steps % stride == 0 { None } else { reserved.pop() };
                let (now, _) =
                    resource.reserved().map_err(|it| figures = Err(it)).unwrap_or_default();
                reserved.push(earlier.unwrap_or(0).max(now));
                steps += 1;
            })?;
        figures.map(|()| FirstPass { cap, reserved, steps, ran_out: !completed })
    }

    /// A cap that as many passes as [`Bench::time`] makes have completed under, where one granule less
    /// has failed or is below the peak. A later pass may place its blocks worse than the first.
    pub(super) fn smallest_cap(&self, warm_passes: u16, failures: Failures) -> Result<usize> {
        let fits = |granules: usize| {
            let cap = granules * GRANULE;
            let activity = format!("trying a cap of {} MiB", cap / MIB);
            self.fits(activity, Some(cap), failures, usize::from(warm_passes) + 1, |_| ())
        };
        let whole = self.device.memory_info()?.total / GRANULE;
        let needed = match failures {
            Failures::Included => self.job.needed_with_failure(),
            Failures::LeftOut => self.job.peak.needed(),
        };
        let mut fails = needed.div_ceil(GRANULE).clamp(1, whole) - 1;
        // The answer is usually just above the peak, so look there first.
        let mut stride = 2;
        let mut enough = loop {
            let next = (fails + stride).min(whole);
            if fits(next)? {
                break next;
            }
            if next == whole {
                let message = "the trace does not fit in the device under any cap";
                return Err(cuda_core::Error::new(ErrorKind::OutOfMemory, message));
            }
            (fails, stride) = (next, stride * 8);
        };
        while enough - fails > 1 {
            let middle = fails.midpoint(enough);
            *(if fits(middle)? { &mut enough } else { &mut fails }) = middle;
        }
        Ok(enough * GRANULE)
    }
}
