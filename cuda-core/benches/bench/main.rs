//! Ferrule beside the bare driver calls, cudarc, PyTorch and RMM, in one run.

mod allocators;
mod cases;
mod measure;
mod report;
mod targets;
mod workloads;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use cuda_core::{Device, Stream};
use cuda_test_utils::sim::Machine;
use cuda_test_utils::{CountingAllocator, TestDriver};
use cudarc::driver::CudaContext;

use crate::report::{Format, Report};

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T> = std::result::Result<T, Error>;

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator;

/// Measures Ferrule and its peers. On the simulator it only checks that every case runs.
#[derive(Parser)]
struct Options {
    /// Print one JSON object a line, and the tables on stderr.
    #[arg(long)]
    json: bool,
    /// Leave out PyTorch, RMM and the Python peers, which take a while to start.
    #[arg(long)]
    no_peers: bool,
    /// Run only the cases that measure the arena.
    #[arg(long)]
    arena: bool,
    /// Replay these trace files too. Put any filters before this option.
    #[arg(long, value_name = "FILE", num_args = 1..)]
    traces: Vec<PathBuf>,
    /// Run only the cases whose names contain one of these, such as `launch` or `replay_warm`.
    filters: Vec<String>,
    /// Print the seconds that this process's first load takes, for the one that started it.
    #[arg(long, hide = true)]
    first_load: Option<PathBuf>,
    /// The same for attaching to the weights that come on standard input.
    #[arg(long, hide = true)]
    attach: bool,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// What every case works with.
struct Bench {
    options: Options,
    driver: TestDriver,
    device: Device,
    stream: Stream,
    /// cudarc finds the real driver by itself, so it sits out on the simulator.
    cudarc: Option<Arc<CudaContext>>,
    report: Report,
}

impl Bench {
    fn wants(&self, case: &str) -> bool {
        let filters = &self.options.filters;
        filters.is_empty() || filters.iter().any(|filter| case.contains(filter))
    }

    fn is_smoke_run(&self) -> bool {
        self.driver.machine().is_some()
    }

    /// `full` on a GPU, and `small` on the simulator.
    fn scaled<T>(&self, full: T, small: T) -> T {
        if self.is_smoke_run() { small } else { full }
    }
}

/// Makes one call straight through the function table, and checks its code. Needs `unsafe`.
macro_rules! bare {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        match $api.$name($($argument),*) {
            Ok(cuda_sys::CUresult::CUDA_SUCCESS) => Ok(()),
            failure => Err($crate::Error::from(format!("{}: {failure:?}", stringify!($name)))),
        }
    };
}
pub(crate) use bare;

/// The bundle or the checkout, either of which has `traces` and `ci/peers`.
fn data_folder() -> PathBuf {
    let checkout = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    std::env::var_os("FERRULE_BUNDLE").unwrap_or(checkout.into()).into()
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<()> {
    let driver = TestDriver::from_env()?;
    let device = driver.open(0)?;
    let stream = device.new_stream()?;
    if let Some(taken) = cases::load::sample(&options, &stream) {
        println!("{}", taken?.as_secs_f64());
        return Ok(());
    }
    let format = if options.json { Format::Json } else { Format::Text };
    let mut bench = Bench {
        report: Report::begin(format, &driver)?,
        stream,
        cudarc: None,
        device: device.clone(),
        options,
        driver,
    };
    if !bench.is_smoke_run() {
        bench.cudarc = bench.report.attempt("set-up", "cudarc", || Ok(CudaContext::new(0)?));
    }
    let workloads = cases::wanted_workloads(&bench)?;
    // As in a C program, the context stays current: the bare calls need that.
    device.context().with_current(|| cases::run_all(&bench, &workloads))?;
    for finding in bench.driver.machine().map(Machine::take_findings).unwrap_or_default() {
        bench.report.attempt::<()>("any", "simulator", || Err(finding.to_string().into()));
    }
    bench.report.finish(&workloads)
}
