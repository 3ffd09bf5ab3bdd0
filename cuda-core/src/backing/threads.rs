//! Sharing a transfer's host work among threads. One core copies far more slowly than PCIe does.

use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::thread;

use rayon_core::ThreadPool;

use crate::base::{KIB, MIB, Mutex, Rank, Result};

/// Enough to fill a PCIe 5 link from memory.
pub(crate) const MOST_THREADS: usize = 8;
/// Reading a cached file costs more than a copy, so more threads pay.
const MOST_READERS: usize = 14;
/// Reading a KiB at a time, these do not fill the link either.
#[cfg(feature = "safetensors")]
const MOST_GATHERERS: usize = 16;
/// Each thread zeroes new pages at a tenth of the rate at which the driver pins them.
const MOST_FOR_FAULTS: usize = 16;
/// Less than this for each thread does not pay for waking it.
const LEAST_SHARE: usize = MIB;
/// The same for a kept thread that reads a file, which is slower than a copy.
const LEAST_READ: usize = 384 * KIB;
/// Below this, starting threads takes longer than they save.
const LEAST_FOR_NEW_THREADS: usize = 4 * MIB;
/// Each piece costs a driver call.
const SMALLEST_PIECE: usize = 256 * KIB;
/// The largest piece is one slab, so that a freed chunk always fits the next.
pub(super) const LARGEST_PIECE: usize = super::slab_books::SMALL_SLAB;

/// Where the threads come from.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) enum Threads<'a> {
    /// They are started for the call, and end with it.
    #[default]
    Scoped,
    /// Like `Scoped`, for reading files.
    Readers,
    /// Like `Readers`, for many short reads.
    #[cfg(feature = "safetensors")]
    Gatherers,
    /// Like `Scoped`, for touching new huge pages.
    #[cfg(target_os = "linux")]
    PageFaults,
    Pool(&'a ThreadPool),
    /// Like `Pool`, for reading files.
    PoolReaders(&'a ThreadPool),
}

/// How a transfer of some size is cut up.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pace<'a> {
    source: Threads<'a>,
    /// With the caller's.
    pub(super) threads: usize,
    pub(super) piece: usize,
}

impl<'a> Threads<'a> {
    pub(crate) fn for_reading(self) -> Self {
        if let Self::Pool(pool) = self { Self::PoolReaders(pool) } else { Self::Readers }
    }

    pub(crate) fn pace(self, bytes: usize) -> Pace<'a> {
        let most = match self {
            Self::Scoped if bytes < LEAST_FOR_NEW_THREADS => 1,
            // Each thread costs the same to start, and saves less than the one before.
            Self::Scoped => (2 * (bytes / MIB)).isqrt().clamp(4, MOST_THREADS),
            Self::Readers => MOST_READERS,
            #[cfg(feature = "safetensors")]
            Self::Gatherers => MOST_GATHERERS,
            #[cfg(target_os = "linux")]
            Self::PageFaults => MOST_FOR_FAULTS.min(bytes / super::host_copy::HUGE_PAGE),
            Self::Pool(pool) | Self::PoolReaders(pool) => pool.current_num_threads() + 1,
        };
        let share = if let Self::PoolReaders(_) = self { LEAST_READ } else { LEAST_SHARE };
        let threads = match (self, most.min(bytes / share)) {
            (_, 0 | 1) => 1,
            (Self::Pool(_) | Self::PoolReaders(_), wanted) => wanted,
            (_, wanted) => wanted.min(cores()),
        };
        // PCIe carries one piece while the thread copies its next.
        let piece = (bytes / threads / 2).next_power_of_two().clamp(SMALLEST_PIECE, LARGEST_PIECE);
        Pace { source: self, threads, piece }
    }
}

/// How many cores the threads that this one starts can use. They inherit its affinity.
fn cores() -> usize {
    /// By the number of cores in the affinity. Asking reads the control group's files, which takes
    /// longer than a middling transfer.
    static CORES: [OnceLock<usize>; MOST_FOR_FAULTS + 1] =
        [const { OnceLock::new() }; MOST_FOR_FAULTS + 1];
    #[cfg(target_os = "linux")]
    let allowed = rustix::thread::sched_getaffinity(None).map_or(0, |set| set.count() as usize);
    #[cfg(not(target_os = "linux"))]
    let allowed = 0;
    *CORES[allowed.min(CORES.len() - 1)]
        .get_or_init(|| thread::available_parallelism().map_or(1, NonZeroUsize::get))
}

impl Pace<'_> {
    /// Each piece of a download costs a wait as well as a copy, and those contend in the driver. A small
    /// download's chunks share the cache with the target, so there small ones are faster.
    pub(super) fn for_download(self, bytes: usize) -> Self {
        let piece = match self.threads {
            1 if bytes < LEAST_FOR_NEW_THREADS => SMALLEST_PIECE,
            1 => MIB,
            _ if bytes < LEAST_FOR_NEW_THREADS => self.piece,
            _ => self.piece.max(MIB),
        };
        Self { piece, ..self }
    }

    /// Runs `work` on each thread, this one included. Each draws items until none is left or one of
    /// them fails.
    pub(crate) fn share_out<I>(
        self,
        mut items: impl Iterator<Item = I> + Send,
        work: impl Fn(&mut dyn Iterator<Item = I>) -> Result<()> + Sync,
    ) -> Result<()> {
        if self.threads == 1 {
            return work(&mut items);
        }
        // Borrowed, so that the items that a failure leaves are not dropped under the lock.
        let left = Mutex::new(Rank::Transfer, Ok(&mut items));
        let take_part = || {
            let mut drawn = std::iter::from_fn(|| left.lock().as_mut().ok()?.next());
            if let Err(error) = work(&mut drawn)
                && let left @ Ok(_) = &mut *left.lock()
            {
                *left = Err(error);
            }
        };
        match self.source {
            Threads::Pool(pool) | Threads::PoolReaders(pool) => pool.in_place_scope(|scope| {
                for _ in 1..self.threads {
                    scope.spawn(|_| take_part());
                }
                take_part();
            }),
            _ => thread::scope(|scope| {
                // If the system refuses a thread, the others do its share.
                let spawn = |_| thread::Builder::new().spawn_scoped(scope, take_part).ok();
                let helpers = Vec::from_iter((1..self.threads).map_while(spawn));
                take_part();
                for helper in helpers {
                    helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                }
            }),
        }
        left.into_inner().map(drop)
    }
}
