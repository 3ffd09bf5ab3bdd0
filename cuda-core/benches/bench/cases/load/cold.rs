//! Loading a file that is not in the page cache, beside the disk's own rate.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::Duration;

use cuda_core::MIB;
use cuda_core::safetensors::Selection;
use rustix::fs::{Advice, fadvise};

use super::{COLUMNS, load};
use crate::measure::{Unit, time};
use crate::{Bench, Result};

const READERS: usize = 8;
const READ: usize = 4 * MIB;
const PAGE: usize = 4096;

/// One sample of each, since they are slow and need no warming up.
pub(super) fn run(bench: &Bench, path: &Path, case: &dyn Fn(&str) -> String, unit: Unit) {
    let sample = |kind, subject, work: &dyn Fn() -> Result<Duration>| {
        let case = case(kind);
        if !bench.wants(&case) {
            return;
        }
        bench.report.attempt(&case, subject, || {
            fadvise(File::open(path)?, 0, None, Advice::DontNeed)?;
            bench.report.record(&case, subject, unit.name(), &[unit.of(work()?.as_secs_f64())]);
            Ok(())
        });
    };
    sample("load_cold", "disk", &|| time(1, || read_directly(path)));
    sample("load_cold", "ferrule", &|| load(&bench.stream, path, Selection::Whole));
    sample("load_cold_columns", "ferrule", &|| load(&bench.stream, path, COLUMNS));
}

/// Reads all of the file past the page cache, and keeps none of it.
fn read_directly(path: &Path) -> Result<()> {
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?;
    let size = file.metadata()?.len();
    let read_share = |reader: usize| {
        let mut room = vec![0; READ + PAGE];
        let aligned = room.as_ptr().align_offset(PAGE);
        for offset in ((reader * READ) as u64..size).step_by(READERS * READ) {
            file.read_at(&mut room[aligned..][..READ], offset)?;
        }
        Result::Ok(())
    };
    thread::scope(|scope| {
        let readers = Vec::from_iter((0..READERS).map(|it| scope.spawn(move || read_share(it))));
        readers.into_iter().try_for_each(|reader| reader.join().map_err(|_| "a reader panicked")?)
    })
}
