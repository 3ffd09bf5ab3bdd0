//! One thread of the load: its streams, its buffers, and how it checks them.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cuda_core::{
    Arena, Buffer, Device, ErrorKind, MIB, MemoryResource, PagePool, PinnedCache, Stream, View,
    ViewMut,
};
use cuda_test_utils::TestDriver;
use cuda_test_utils::kernels::Kernels;

use crate::jobs::{Growing, JOBS};
use crate::serving::{Engine, OtherApi, Tenant};
use crate::spilling::Spilling;
use crate::{Outcome, full};

// Each of these is multiplied by the scale.
const LANES: usize = 2;
const MOST_HELD: usize = 8;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the threads of one round share.
pub(crate) struct Common {
    pub(crate) device: Device,
    pub(crate) kernels: Kernels,
    /// Too small for all that the threads want, so that memory keeps moving between their streams.
    pub(crate) tight: Arena,
    pub(crate) full: Arena,
    pub(crate) pinned: PinnedCache,
    pub(crate) pages: PagePool,
    pub(crate) engine: Engine,
    pub(crate) spilling: Spilling,
    scale: usize,
    pub(crate) mailbox: Mutex<Vec<Patterned>>,
    /// The streams that the threads have, once they have done every job.
    pub(crate) streams: Mutex<Vec<Stream>>,
}

/// A buffer that holds the pattern for `seed`.
pub(crate) struct Patterned {
    pub(crate) words: Buffer<u32>,
    pub(crate) seed: u32,
}

/// A stream, and the wrong words that each job has found on it. Counting on the device lets the
/// host run ahead, which is when a missing wait shows.
pub(crate) struct Lane {
    stream: Stream,
    wrong: Buffer<u64>,
}

pub(crate) struct Worker<'c> {
    pub(crate) common: &'c Common,
    pub(crate) random: fastrand::Rng,
    pub(crate) held: Vec<Patterned>,
    /// Its part of [`Common::full`].
    pub(crate) share: Vec<full::Part>,
    pub(crate) growing: Option<Growing>,
    pub(crate) tenant: Option<Tenant<'c>>,
    /// The index in `JOBS` of the one in hand.
    pub(crate) job: usize,
    pub(crate) refusals: u64,
    lanes: Vec<Lane>,
}

impl Common {
    pub(crate) fn new(
        driver: &TestDriver,
        other_api: Option<OtherApi>,
        threads: usize,
        scale: usize,
    ) -> Outcome<Self> {
        let device = driver.open(0)?;
        let kernels = Kernels::load_on(driver, &device)?;
        Ok(Self {
            engine: Engine::new(driver, &device, &kernels, other_api, threads, scale)?,
            spilling: Spilling::new(&device, threads, scale)?,
            kernels,
            scale,
            tight: Arena::builder(&device).cap((4 + 6 * threads) * MIB).build()?,
            full: full::arena(&device, threads)?,
            pinned: PinnedCache::new(&device, (4 + 2 * threads) * MIB),
            pages: PagePool::builder(&device).cap((4 + 4 * threads) * MIB).build()?,
            mailbox: Mutex::default(),
            streams: Mutex::default(),
            device,
        })
    }

    /// With the threads gone, trimming must leave nothing.
    pub(crate) fn finish(self) -> Outcome {
        lock(&self.mailbox).clear();
        lock(&self.streams).clear();
        self.engine.check_empty()?;
        self.spilling.finish()?;
        for (name, arena) in
            [("default", self.device.arena()?), ("capped", &self.tight), ("full", &self.full)]
        {
            arena.trim()?;
            let stats = arena.stats();
            let over_cap = stats.cap.is_some_and(|cap| stats.peak_reserved > cap);
            if over_cap || stats.live + stats.reserved + stats.address_space > 0 {
                return Err(format!("after a trim, the {name} arena has {stats:?}").into());
            }
        }
        self.pinned.trim()?;
        self.pages.trim()?;
        for (name, usage) in
            [("pinned cache", self.pinned.usage()?), ("page pool", self.pages.usage()?)]
        {
            if usage.live + usage.awaiting_free + usage.cached > 0 {
                return Err(format!("after a trim, the {name} has {usage:?}").into());
            }
        }
        Ok(())
    }
}

impl Lane {
    fn new(device: &Device) -> Outcome<Self> {
        let stream = device.new_stream()?;
        Ok(Self { wrong: stream.zeros(JOBS.len())?, stream })
    }

    fn finish(self) -> Outcome {
        let counts = self.stream.download(&self.wrong)?;
        let found = JOBS.iter().zip(counts).filter(|&(_, count)| count > 0);
        let found: Vec<_> =
            found.map(|(job, count)| format!("{count} in '{}'", job.name)).collect();
        if found.is_empty() {
            Ok(())
        } else {
            Err(format!("WRONG WORDS: {}", found.join(", ")).into())
        }
    }
}

impl<'c> Worker<'c> {
    pub(crate) fn new(common: &'c Common, random: fastrand::Rng) -> Outcome<Self> {
        let lanes =
            (0..LANES * common.scale).map(|_| Lane::new(&common.device)).collect::<Outcome<_>>()?;
        let (held, share, growing, tenant) = Default::default();
        Ok(Self { common, random, held, share, growing, tenant, job: 0, refusals: 0, lanes })
    }

    fn any_lane(&mut self) -> usize {
        self.random.usize(..self.lanes.len())
    }

    /// Any of its streams, now and then with a delay queued.
    pub(crate) fn stream(&mut self) -> Outcome<Stream> {
        let lane = self.any_lane();
        let stream = self.lanes[lane].stream.clone();
        if self.random.u8(..8) == 0 {
            self.common.kernels.spin(&stream, Duration::from_micros(self.random.u64(..300)))?;
        }
        Ok(stream)
    }

    pub(crate) fn publish_streams(&self) {
        lock(&self.common.streams).extend(self.lanes.iter().map(|lane| lane.stream.clone()));
    }

    /// A count of words up to `most_bytes`, with each power of two as likely as the next.
    pub(crate) fn len(&mut self, most_bytes: usize) -> usize {
        let most = (most_bytes / size_of::<u32>()) >> self.random.u32(..12);
        self.random.usize(most / 2..=most).max(1)
    }

    /// Writes a new pattern on any stream, and returns its seed.
    pub(crate) fn write(&mut self, words: ViewMut<'_, u32>) -> Outcome<u32> {
        let (stream, seed) = (self.stream()?, self.random.u32(..));
        self.common.kernels.fill_pattern(&stream, words, seed)?;
        Ok(seed)
    }

    /// Queues a check on any stream.
    pub(crate) fn check(&mut self, words: View<'_, u32>, seed: u32) -> Outcome {
        let lane = self.any_lane();
        let Lane { stream, wrong } = &mut self.lanes[lane];
        let total = wrong.slice_mut(self.job..=self.job)?;
        Ok(self.common.kernels.count_mismatches(stream, words, seed, total)?)
    }

    pub(crate) fn patterned(&mut self, mut words: Buffer<u32>) -> Outcome<Patterned> {
        Ok(Patterned { seed: self.write(words.view_mut())?, words })
    }

    /// Keeps the buffer for a while. What makes way for it is dropped with its check still queued.
    pub(crate) fn hold(&mut self, buffer: Patterned) -> Outcome {
        self.held.push(buffer);
        if self.held.len() > MOST_HELD * self.common.scale { self.let_one_go() } else { Ok(()) }
    }

    pub(crate) fn take_one(&mut self) -> Option<Patterned> {
        self.random.choice(0..self.held.len()).map(|index| self.held.swap_remove(index))
    }

    fn let_one_go(&mut self) -> Outcome {
        self.take_one().map_or(Ok(()), |old| self.check(old.words.view(), old.seed))
    }

    /// For a capped resource that the threads share, where running out is no fault.
    pub(crate) fn unless_full<T>(&mut self, outcome: cuda_core::Result<T>) -> Outcome<Option<T>> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.refusals += 1;
                self.let_one_go().map(|()| None)
            }
            outcome => Ok(Some(outcome?)),
        }
    }

    /// Reads one stream's counts, and takes a new stream in its place.
    pub(crate) fn replace_stream(&mut self) -> Outcome {
        let (index, new) = (self.any_lane(), Lane::new(&self.common.device)?);
        std::mem::replace(&mut self.lanes[index], new).finish()
    }

    pub(crate) fn finish(mut self) -> Outcome {
        while !self.held.is_empty() {
            self.let_one_go()?;
        }
        while !self.share.is_empty() {
            full::let_one_go(&mut self)?;
        }
        self.tenant.map_or(Ok(()), Tenant::finish)?;
        self.lanes.into_iter().try_for_each(Lane::finish)
    }
}
