//! `ferrule replay`.

mod chart;
mod job;
mod measure;
mod outputs;
mod page;
mod report;
mod svg;

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use chart::Chart;
use clap::{Parser, ValueEnum};
use cuda_core::{Driver, ErrorKind, MIB};
use cuda_test_utils::trace::Reader;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use job::Job;
use measure::{Allocator, Bench, Failures, Gpu};
use report::{Caps, Report};

use crate::Status;
use crate::text::printable;

type Fallible<T> = Result<T, Box<dyn Error>>;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Place {
    /// The simulator, which gives the arena's footprint and touches no GPU
    Sim,
    /// The first visible GPU, of which it takes as much memory as the job did
    Gpu,
}

/// Shows how much GPU memory a recorded job needs, and where it goes. It needs no GPU
#[derive(Debug, Parser)]
#[command(name = "replay", after_help = "Sizes are bytes, alone or with a unit: 8GiB, 1.5GB.")]
pub struct Replay {
    /// PyTorch memory snapshots, traces with the columns action,id,bytes,stream, or RMM logs; plain
    /// or gzipped
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where to replay. Times, and the driver's pool, need `gpu`
    #[arg(long, value_enum, value_name = "PLACE", default_value = "sim")]
    on: Place,
    /// What to allocate from; `arena,pool` runs both
    #[arg(long, value_enum, value_delimiter = ',', default_value = "arena")]
    allocator: Vec<Allocator>,
    /// The most that the allocator may hold [default: the device]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    cap: Option<usize>,
    /// Search for the smallest cap under which the trace completes
    #[arg(long)]
    find_cap: bool,
    /// How many of the largest holders to list
    #[arg(long, value_name = "N", default_value_t = 5)]
    holders: usize,
    /// Draw memory over time, by holder, as a FILE.svg or a self-contained FILE.html
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Write a PyTorch memory snapshot of one more, untimed, pass
    #[arg(long, value_name = "FILE")]
    snapshot: Option<PathBuf>,
    /// Which device of a snapshot to read [default: one that ran out of memory, or else the one with
    /// the longest history]
    #[arg(long, value_name = "N")]
    device: Option<usize>,
    /// How many warm passes follow the first
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    passes: u16,
    /// The largest input to read, before and after gzip is undone
    #[arg(long, value_name = "BYTES", default_value = "8GiB", value_parser = parse_bytes)]
    max_input: usize,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl Replay {
    /// Replays each file. One that fails is told to `errors`, and does not stop the others. The
    /// driver is loaded only for `--on gpu`.
    pub fn run(
        &self,
        load_driver: impl FnOnce() -> cuda_core::Result<Driver>,
        out: &mut impl Write,
        errors: &mut impl Write,
    ) -> io::Result<Status> {
        let gpu = match self.check_outputs().and_then(|()| self.open_gpu(load_driver)) {
            Ok(gpu) => gpu,
            Err(error) => return complain(errors, error, Status::Failed),
        };
        let mut status = Status::Clean;
        for path in &self.files {
            status = status.max(self.replay_file(path, gpu.as_ref(), out, errors)?);
        }
        Ok(status)
    }

    fn open_gpu(
        &self,
        load_driver: impl FnOnce() -> cuda_core::Result<Driver>,
    ) -> Fallible<Option<Gpu>> {
        match self.on {
            Place::Sim if self.allocator.contains(&Allocator::Pool) => Err(
                "--allocator pool needs --on gpu: only the driver knows where its pool puts blocks"
                    .into(),
            ),
            Place::Sim => Ok(None),
            Place::Gpu => {
                let gpu = load_driver().and_then(|driver| Gpu::open(&driver));
                Ok(Some(gpu.map_err(|error| format!("--on gpu found no usable GPU: {error}"))?))
            }
        }
    }

    fn replay_file(
        &self,
        path: &Path,
        gpu: Option<&Gpu>,
        out: &mut impl Write,
        errors: &mut impl Write,
    ) -> io::Result<Status> {
        let job = match self.read(path) {
            Ok(job) => job,
            Err(error) => return complain(errors, printable(&error.to_string()), Status::Failed),
        };
        if !self.json {
            report::print_failure(&job, self.holders, out)?;
        }
        let mut status = Status::Clean;
        for &allocator in &self.allocator {
            match self.replay(&job, allocator, gpu) {
                Ok(report) if self.json => writeln!(out, "{}", report.json())?,
                Ok(report) => report.print(out)?,
                Err(error) => {
                    let kind = error.downcast_ref().map(cuda_core::Error::kind);
                    let is_full = kind == Some(ErrorKind::OutOfMemory);
                    let outcome = if is_full { Status::Findings } else { Status::Failed };
                    let path = printable(&path.to_string_lossy());
                    status = status.max(complain(errors, format!("{path}: {error}"), outcome)?);
                }
            }
        }
        Ok(status)
    }

    fn read(&self, path: &Path) -> Fallible<Job> {
        let _progress = progress("{spinner} {prefix}: reading", &path.to_string_lossy());
        let reader = Reader::new().max_bytes(self.max_input as u64);
        match self.device.into_iter().fold(reader, Reader::device).trace_file(path) {
            Ok(trace) => Ok(Job::new(trace)),
            Err(error) if error.is_over_max_bytes() => {
                Err(format!("{error}; --max-input raises it").into())
            }
            Err(error) => Err(error.into()),
        }
    }

    fn replay<'a>(
        &self,
        job: &'a Job,
        allocator: Allocator,
        gpu: Option<&'a Gpu>,
    ) -> Fallible<Report<'a>> {
        let template = "{spinner} {prefix}: {msg} {wide_bar} {percent}%";
        let bench = Bench::new(job, allocator, gpu, progress(template, job.trace.name()))?;
        let figures = bench.time(self.cap, self.passes);
        let caps = self.find_cap.then(|| self.find_caps(job, &bench)).transpose();
        // Also after a failure, when these show what led to it.
        if let Some(path) = &self.snapshot {
            let history = bench.record(self.cap)?;
            outputs::write(path, |file| history.write_pytorch_snapshot(file))?;
        }
        if let Some(path) = &self.chart {
            let first_pass = bench.first_pass(self.cap, chart::stride(job))?;
            let caps = caps.as_ref().ok().copied().flatten();
            let drawing = Chart::new(job, allocator, first_pass, caps).draw(path, self.holders);
            outputs::write(path, |mut file| file.write_all(drawing.as_bytes()))?;
        }
        let caps = caps?;
        let figures = figures.map_err(|error| match caps {
            Some(Caps { smallest, .. }) => {
                let advice = format!("The smallest cap that fits is {}MiB.", smallest / MIB);
                cuda_core::Error::new(error.kind(), format!("{error}\n{advice}"))
            }
            None => error,
        })?;
        Ok(Report { job, allocator, gpu, figures, caps, holders: self.holders })
    }

    fn find_caps(&self, job: &Job, bench: &Bench<'_>) -> cuda_core::Result<Caps> {
        let find = |failures| bench.smallest_cap(self.passes, failures);
        let went_on = job.trace.failure().is_some_and(|failure| failure.later_allocations > 0);
        Ok(Caps {
            smallest: find(Failures::Included)?,
            without_failures: went_on.then(|| find(Failures::LeftOut)).transpose()?,
        })
    }
}

fn complain(errors: &mut impl Write, error: impl Display, status: Status) -> io::Result<Status> {
    writeln!(errors, "error: {error}").map(|()| status)
}

/// It shows on standard error, if that is a terminal, until it is dropped.
fn progress(template: &str, name: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is well formed");
    let bar = ProgressBar::no_length().with_style(style).with_prefix(printable(name));
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar.with_finish(ProgressFinish::AndClear)
}

fn parse_bytes(text: &str) -> Result<usize, String> {
    let bytes = parse_size::parse_size(text).ok().and_then(|bytes| usize::try_from(bytes).ok());
    bytes.ok_or_else(|| "expected a number of bytes, alone or with a unit such as GiB".to_owned())
}
