//! Reading scattered stretches of a file, such as a slice's columns, end to end.
//!
//! Mapping the file would save the system calls, but a truncation would then kill the process.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::shard::Shard;
use crate::base::{KIB, read_at};

/// A gap up to this size is copied faster than another call is made, and holds no whole page.
const SMALL_GAP: u64 = 2 * KIB as u64;
/// The most that is read at once with its gaps, so that it stays in the processor's cache.
const WINDOW: u64 = 128 * KIB as u64;
/// If this many reads take longer than that, the file is taken not to be cached. Many file systems
/// cannot be asked, and a wrong guess costs only a call for each read.
const TRIAL_READS: usize = 4;
const CACHED_TRIAL: Duration = Duration::from_micros(100);

fn length(stretch: &Range<u64>) -> usize {
    (stretch.end - stretch.start) as usize
}

/// The stretches ascend, and are as long in all as `into`.
pub(super) fn gather(
    file: &File,
    stretches: impl Iterator<Item = Range<u64>> + Clone,
    mut into: &mut [u8],
) -> io::Result<()> {
    let mut reads = joined(stretches.clone(), SMALL_GAP).enumerate();
    let mut stretches = stretches.peekable();
    let mut window = Vec::new();
    let began = Instant::now();
    while let Some((index, read)) = reads.next() {
        if index == TRIAL_READS && began.elapsed() > CACHED_TRIAL {
            request(file, reads.clone().map(|(_, read)| read));
        }
        let mut next_part = |bytes| into.split_off_mut(..bytes).expect("the lengths are equal");
        if stretches.next_if_eq(&read).is_some() {
            read_at(file, read.start, next_part(length(&read)))?;
            continue;
        }
        window.resize(length(&read), 0);
        read_at(file, read.start, &mut window)?;
        while let Some(stretch) = stretches.next_if(|it| it.end <= read.end) {
            let wanted = &window[(stretch.start - read.start) as usize..][..length(&stretch)];
            next_part(wanted.len()).copy_from_slice(wanted);
        }
    }
    Ok(())
}

/// Another handle for one thread's short reads. Threads that share one contend for its reference count,
/// which makes them three times slower.
pub(super) fn reopen(shard: &Shard) -> Option<File> {
    let file = shard.open().ok()?;
    // It saves a look at the clock in each read. Only the file's owner may ask.
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::NOATIME);
    Some(file)
}

/// Joins the stretches that are no more than `gap` apart.
fn joined(
    stretches: impl Iterator<Item = Range<u64>> + Clone,
    gap: u64,
) -> impl Iterator<Item = Range<u64>> + Clone {
    let mut stretches = stretches.peekable();
    std::iter::from_fn(move || {
        let mut read = stretches.next()?;
        while let Some(next) =
            stretches.next_if(|it| it.start - read.end <= gap && it.end - read.start <= WINDOW)
        {
            read.end = next.end;
        }
        Some(read)
    })
}

/// The kernel does not read ahead across gaps, so each read would wait for the disk alone.
#[cfg(target_os = "linux")]
fn request(file: &File, reads: impl Iterator<Item = Range<u64>> + Clone) {
    use rustix::fs::{Advice, fadvise};

    /// A disk carries this much faster than it serves another request.
    const SMALL_GAP_ON_DISK: u64 = 8 * KIB as u64;

    for read in joined(reads, SMALL_GAP_ON_DISK) {
        _ = fadvise(file, read.start, (read.end - read.start).try_into().ok(), Advice::WillNeed);
    }
}

#[cfg(not(target_os = "linux"))]
fn request(_: &File, _: impl Iterator<Item = Range<u64>>) {}
