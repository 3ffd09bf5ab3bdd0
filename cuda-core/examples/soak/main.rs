//! A seeded, mixed load from many threads, which checks its data and that it gives everything back.
//!
//! It runs in rounds. Each loads the device, and drops all that it made. The figures after the
//! first, a warm-up, must be those after the last. The seed fixes each thread's choices, but not
//! how the threads interleave.

mod crash;
mod figures;
mod full;
mod jobs;
mod serving;
mod spilling;
mod worker;

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Display;
use std::num::{NonZeroU8, NonZeroU32};
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use cuda_test_utils::TestDriver;
use figures::Figures;
use jobs::{JOBS, Mix};
use serving::OtherApi;
use worker::{Common, Worker, lock};

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

const LONGEST_ROUND: Duration = Duration::from_secs(10);
/// A round that overruns by this much is taken for a deadlock.
const PATIENCE: Duration = Duration::from_secs(20);
/// How many faults of each job are printed. All are counted.
const FAULTS_SHOWN: u64 = 3;

/// Runs a mixed load, and fails on wrong data, an error, or anything that is not given back.
#[derive(Parser)]
struct Options {
    /// How long to run, after the warm-up.
    #[arg(long, value_name = "N", default_value = "4")]
    seconds: NonZeroU32,
    /// How many threads share the device.
    #[arg(long, value_name = "N", default_value = "8", default_value_if("mix", "full", "16"))]
    threads: NonZeroU8,
    /// Multiplies each thread's streams, graphs and buffers.
    #[arg(long, value_name = "N", default_value = "1")]
    scale: NonZeroU8,
    /// Decides each thread's jobs and sizes.
    #[arg(long, value_name = "N", default_value = "1")]
    seed: u64,
    /// Which jobs are drawn most.
    #[arg(long, value_enum, default_value = "all")]
    mix: Mix,
}

/// What the threads have done, and are doing.
struct Tally {
    runs: [u64; JOBS.len()],
    refusals: u64,
    faults: BTreeMap<&'static str, u64>,
    doing: BTreeMap<usize, &'static str>,
    round_ends: Option<Instant>,
}

static TALLY: Mutex<Tally> = Mutex::new(Tally {
    runs: [0; JOBS.len()],
    refusals: 0,
    faults: BTreeMap::new(),
    doing: BTreeMap::new(),
    round_ends: None,
});
static CONTEXT_LOST: AtomicBool = AtomicBool::new(false);

fn main() -> ExitCode {
    figures::confine_malloc_to_the_heap();
    crash::print_a_backtrace();
    let Err(error) = soak(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("soak: {error}");
    ExitCode::FAILURE
}

fn soak(options: &Options) -> Outcome {
    let driver = TestDriver::from_env()?;
    println!("{}", driver.describe()?);
    driver.driver().set_drop_hook(|error| note_fault("a drop", error));
    // The context outlasts the rounds, since its end would hide what they leak.
    let context = driver.driver().device(0)?.primary_context()?;
    // A GPU stays open, as in a server: closing it would lose all that its partitions took. The
    // simulator closes after each round, so that its objects can be counted with no spare ones.
    let _kept_open = driver.machine().is_none().then(|| driver.open(0)).transpose()?;
    thread::Builder::new().spawn(watch_for_deadlock)?;

    let other_api = OtherApi::new(&driver, options.threads.get().into());
    if other_api.is_none() {
        println!("Vulkan did not open, so its memory and semaphores are left out");
    }

    let total = Duration::from_secs(options.seconds.get().into());
    let rounds = total.as_secs().div_ceil(LONGEST_ROUND.as_secs()).max(2) as u32;
    let (Options { threads, seed, .. }, length) = (options, total / rounds);
    println!("{threads} threads, seed {seed}, a warm-up and {rounds} rounds of {length:.1?}");
    let mut random = fastrand::Rng::with_seed(*seed);
    let mut measured_round = |name: &str| -> Outcome<Figures> {
        run_round(&driver, other_api.clone(), options, length, &mut random)?;
        let figures = Figures::now(&driver, &context)?;
        let tally = lock(&TALLY);
        let (jobs, faults) = (tally.runs.iter().sum::<u64>(), tally.faults.values().sum::<u64>());
        println!("{name:>9}: {jobs:>9} jobs, {faults} faults, {figures}");
        Ok(figures)
    };
    let before = measured_round("warm-up")?;
    let mut after = before;
    for round in 1..=rounds {
        after = measured_round(&format!("round {round}"))?;
    }

    let tally = lock(&TALLY);
    println!("\n{:<26}{:>12}{:>12}", "", "runs", "faults");
    for (job, runs) in JOBS.iter().zip(tally.runs) {
        println!("{:<26}{runs:>12}{:>12}", job.name, tally.faults.get(job.name).unwrap_or(&0));
    }
    println!("Requests that a cap refused, as it should: {}", tally.refusals);
    let all_back = before.compare(after, rounds, &driver);
    if !tally.faults.is_empty() {
        return Err(format!("there were faults: {:?}", tally.faults).into());
    }
    if !all_back {
        return Err("not everything was given back".into());
    }
    println!("\nAll the data was right, and everything was given back.");
    Ok(())
}

fn run_round(
    driver: &TestDriver,
    other_api: Option<OtherApi>,
    options: &Options,
    length: Duration,
    random: &mut fastrand::Rng,
) -> Outcome {
    let (threads, mix) = (usize::from(options.threads.get()), options.mix);
    let ends = Instant::now() + length;
    lock(&TALLY).round_ends = Some(ends);
    let common = Common::new(driver, other_api, threads, options.scale.get().into())?;
    thread::scope(|scope| -> Outcome {
        let start = |index| {
            let (common, random) = (&common, random.fork());
            thread::Builder::new()
                .spawn_scoped(scope, move || work(common, mix, index, random, ends))
        };
        let workers = (0..threads).map(start).collect::<Result<Vec<_>, _>>()?;
        if mix == Mix::Pools {
            note("waiting for the streams", keep_waiting(&common, ends));
        }
        for thread in workers {
            let outcome = thread.join().unwrap_or_else(|_| Err("it panicked".into()));
            note("a thread's start or end", outcome);
        }
        Ok(())
    })?;
    lock(&TALLY).refusals += common.engine.refusals();
    note("the end of a round", common.finish());
    let findings = driver.machine().into_iter().flat_map(|machine| machine.take_findings());
    findings.for_each(|finding| note_fault("the simulator", finding));
    if CONTEXT_LOST.load(Ordering::Relaxed) { Err("the context was lost".into()) } else { Ok(()) }
}

/// Does every job once, so that even a short round covers them all, then draws them by weight.
fn work(
    common: &Common,
    mix: Mix,
    index: usize,
    mut random: fastrand::Rng,
    ends: Instant,
) -> Outcome {
    let (mut worker, deck) = (Worker::new(common, random.fork())?, mix.deck());
    let drawn = std::iter::from_fn(|| random.choice(&deck).copied());
    // Its threads must fill their shares together, and the other jobs would take all of a short round.
    let each_once = if mix == Mix::Full { 0..0 } else { 0..JOBS.len() };
    let jobs = each_once.chain(drawn.take_while(|_| Instant::now() < ends));
    for (done, job) in jobs.enumerate() {
        if CONTEXT_LOST.load(Ordering::Relaxed) {
            break;
        }
        if mix == Mix::Pools && done == JOBS.len() {
            worker.publish_streams();
        }
        let mut tally = lock(&TALLY);
        tally.runs[job] += 1;
        tally.doing.insert(index, JOBS[job].name);
        drop(tally);
        worker.job = job;
        note(JOBS[job].name, (JOBS[job].run)(&mut worker));
    }
    let mut tally = lock(&TALLY);
    tally.refusals += worker.refusals;
    tally.doing.insert(index, "finishing");
    drop(tally);
    worker.finish()
}

/// The driver takes in a pool's frees during any thread's wait for their stream.
fn keep_waiting(common: &Common, ends: Instant) -> Outcome {
    while Instant::now() < ends {
        let streams = lock(&common.streams).clone();
        streams.iter().try_for_each(cuda_core::Stream::synchronize)?;
        thread::yield_now();
    }
    Ok(())
}

/// The load goes on after a fault, so that one run shows them all.
fn note(place: &'static str, outcome: Outcome) {
    let Err(error) = outcome else { return };
    if error.downcast_ref().is_some_and(cuda_core::Error::is_context_lost) {
        CONTEXT_LOST.store(true, Ordering::Relaxed);
    }
    note_fault(place, error);
}

fn note_fault(place: &'static str, fault: impl Display) {
    let mut tally = lock(&TALLY);
    let count = tally.faults.entry(place).or_default();
    *count += 1;
    if *count <= FAULTS_SHOWN {
        eprintln!("fault in {place}: {fault}");
    }
}

fn watch_for_deadlock() {
    loop {
        thread::sleep(Duration::from_secs(1));
        let tally = lock(&TALLY);
        if tally.round_ends.is_some_and(|ends| ends.elapsed() > PATIENCE) {
            eprintln!("soak: a round is stuck, with its threads in {:?}", tally.doing);
            // SAFETY: it takes no pointer. `exit` would run the driver's handlers, and may hang too.
            unsafe { libc::_exit(1) };
        }
    }
}
