//! Loading a safetensors file into memory that has yet to be mapped. Each rate is the whole file's size
//! over the time, so loading less of it shows as a higher one.

#[cfg(target_os = "linux")]
mod attach;
#[cfg(target_os = "linux")]
mod cold;
mod file;

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cuda_core::safetensors::{Checkpoint, Loader, Selection, Weights};
use cuda_core::{Arena, GIB, MIB, SleepContents, Stream};
use file::{Matrices, check};

use super::python_peer;
use crate::measure::{Batch, Plan, Subject, Unit};
use crate::{Bench, Options, Result};

const ROWS: Selection = Selection::Rank { dimension: 0, rank: 3, ranks: 8 };
const COLUMNS: Selection = Selection::Rank { dimension: 1, rank: 3, ranks: 8 };

/// The kinds of case that the peers have too.
const SHARED_KINDS: [&str; 4] = ["load_first", "load", "load_rows", "load_columns"];
const OWN_KINDS: [&str; 4] = ["load_weights", "wake_file", "load_cold", "load_cold_columns"];

pub(super) fn run(bench: &Bench) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let bytes = bench.scaled(4 * GIB, 4 * MIB);
    let unit = Unit::GigabytesPerSecond { bytes };
    let mut for_peers = vec![OsString::from("load")];

    let (size, shape) = bench.scaled(("1MiB", [512, 1024]), ("64KiB", [32, 1024]));
    let case = format!("load/{size}");
    if bench.wants(&case) {
        let path = folder.path().join(size);
        Matrices { bytes, shape }.write(&path)?;
        let ours = Subject::batched("ferrule", |_| load(&bench.stream, &path, Selection::Whole));
        bench.compare(&case, Plan { rounds: 5, batch: Batch::Of(1), unit }, [ours]);
        for_peers.extend([case.into(), path.into()]);
    }

    let (size, shape) = bench.scaled(("32MiB", [4096, 4096]), ("1MiB", [128, 4096]));
    let case = |kind: &str| format!("{kind}/{size}");
    let path = folder.path().join(size);
    if SHARED_KINDS.into_iter().chain(OWN_KINDS).any(|kind| bench.wants(&case(kind))) {
        Matrices { bytes, shape }.write(&path)?;
        cached(bench, &path, &case, unit)?;
        for case in SHARED_KINDS.map(case).into_iter().filter(|case| bench.wants(case)) {
            for_peers.extend([case.into(), path.clone().into()]);
        }
    }
    if for_peers.len() > 1 {
        python_peer::run(bench, &Vec::from_iter(for_peers.iter().map(OsString::as_os_str)));
    }
    #[cfg(target_os = "linux")]
    {
        cold::run(bench, &path, &case, unit);
        attach::run(bench, folder.path())?;
    }
    Ok(())
}

fn cached(bench: &Bench, path: &Path, case: &dyn Fn(&str) -> String, unit: Unit) -> Result<()> {
    let stream = &bench.stream;
    let part =
        |part: Selection| Subject::batched("ferrule", move |_| load(stream, path, part.clone()));
    let as_weights = Subject::batched("ferrule", |_| load_weights(bench, path));
    let mut weights = Weights::builder(&bench.device).load(path)?;
    let wake = Subject::batched("ferrule", |_| {
        weights.sleep(SleepContents::Discard)?;
        let start = after_a_pause();
        weights.wake()?;
        let taken = start.elapsed();
        check(stream, weights.tensors()).map(|()| taken)
    });
    let cases = ["load", "load_rows", "load_columns", "load_weights", "wake_file"].map(case);
    let subjects = [part(Selection::Whole), part(ROWS), part(COLUMNS), as_weights, wake];
    let entrants = cases.iter().zip(subjects).map(|(case, subject)| (&**case, unit, subject));
    bench.compare_cases(7, Batch::Of(1), entrants);

    let arguments = ["--first-load".as_ref(), path.as_os_str()];
    let first = Subject::batched("ferrule", |_| in_new_process(&arguments, Stdio::null()));
    bench.compare(&case("load_first"), Plan { rounds: 3, batch: Batch::Of(1), unit }, [first]);
    Ok(())
}

/// A sample that comes straight after gigabytes have been freed is several milliseconds slower.
fn after_a_pause() -> Instant {
    std::thread::sleep(Duration::from_millis(20));
    Instant::now()
}

fn load(stream: &Stream, path: &Path, part: Selection) -> Result<Duration> {
    let arena = Arena::builder(stream.device()).build()?;
    let start = after_a_pause();
    let checkpoint = Checkpoint::open(path)?.select(|_| part.clone())?;
    let tensors = Loader::new(stream).resource(&arena).load(&checkpoint)?;
    stream.synchronize()?;
    let taken = start.elapsed();
    check(stream, &tensors).map(|()| taken)
}

fn load_weights(bench: &Bench, path: &Path) -> Result<Duration> {
    let start = after_a_pause();
    let weights = Weights::builder(&bench.device).load(path)?;
    let taken = start.elapsed();
    check(&bench.stream, weights.tensors()).map(|()| taken)
}

/// Runs this program again for one [`sample`].
fn in_new_process(arguments: &[&std::ffi::OsStr], input: Stdio) -> Result<Duration> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.args(arguments).stdin(input).stderr(Stdio::inherit()).output()?;
    Ok(Duration::from_secs_f64(String::from_utf8(output.stdout)?.trim().parse()?))
}

/// The time of the one sample that this process was started for, if it was.
pub(crate) fn sample(options: &Options, stream: &Stream) -> Option<Result<Duration>> {
    #[cfg(target_os = "linux")]
    if options.attach {
        return Some(attach::sample(stream));
    }
    options.first_load.as_ref().map(|path| load(stream, path, Selection::Whole))
}
