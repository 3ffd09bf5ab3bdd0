use std::cell::Cell;
use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use cuda_core::{
    Arena, Budget, KIB, OutOfMemoryCause, Result, SpillStore, Spillable, Stream, Tier,
};
use cuda_test_utils::kernels::pattern;
use cuda_test_utils::{Rig, block_on};
use tempfile::TempDir;

/// The size of most tests' buffers.
pub(crate) const PIECE: usize = 64 * KIB;

/// A store that moves nothing ahead of need, and a budget of it.
pub(crate) struct Engine {
    pub(crate) budget: Budget<Arena>,
    pub(crate) store: SpillStore,
    pub(crate) stream: Stream,
    pub(crate) folder: TempDir,
    pub(crate) rig: Rig,
}

impl Engine {
    /// Each tier holds that many pieces.
    pub(crate) fn new(device: usize, pinned: usize, disk: usize) -> Result<Self> {
        Self::on(cuda_test_utils::rig(), [device, pinned, disk], 0.0)
    }

    pub(crate) fn on(rig: Rig, pieces: [usize; 3], headroom: f64) -> Result<Self> {
        let [on_device, pinned, disk] = pieces.map(|count| count * PIECE);
        let device = rig.device();
        let folder = tempfile::tempdir()?;
        let mut builder = SpillStore::builder(&device).pinned(pinned).headroom(headroom);
        if disk > 0 {
            builder = builder.directory(folder.path(), disk);
        }
        let store = builder.build()?;
        let budget = patient(store.budget(Arena::builder(&device).build()?, on_device));
        Ok(Self { budget, store, stream: device.new_stream()?, folder, rig })
    }

    pub(crate) fn piece(&self, seed: u32, priority: i32) -> Result<Spillable<u32>> {
        piece_in(&self.budget, &self.stream, seed, priority)
    }

    /// Each has its index for a seed.
    pub(crate) fn pieces(&self, count: u32) -> Result<Vec<Spillable<u32>>> {
        (0..count).map(|seed| self.piece(seed, 0)).collect()
    }

    pub(crate) fn read(&self, part: &Spillable<u32>) -> Result<Vec<u32>> {
        self.stream.download(&block_on(part.get(&self.budget, &self.stream))?)
    }

    #[track_caller]
    pub(crate) fn assert_intact(&self, parts: &[Spillable<u32>]) {
        for (part, seed) in parts.iter().zip(0..) {
            assert!(self.read(part).unwrap() == words(seed, part.len()), "piece {seed} is wrong");
        }
    }

    pub(crate) fn spill_all(&self) -> Result<()> {
        block_on(self.store.spill(usize::MAX))
    }
}

/// With no timeouts, so that only what a test does wakes its tasks.
pub(crate) fn patient<R>(budget: Budget<R>) -> Budget<R> {
    budget.deadlock_timeout(Duration::MAX).stall_timeout(Duration::MAX)
}

pub(crate) fn words(seed: u32, len: usize) -> Vec<u32> {
    Vec::from_iter((0..len).map(|index| pattern(seed, index)))
}

pub(crate) fn piece_in(
    budget: &Budget<Arena>,
    stream: &Stream,
    seed: u32,
    priority: i32,
) -> Result<Spillable<u32>> {
    Ok(budget.spillable(stream.upload_in(budget, &words(seed, PIECE / 4))?, priority)?)
}

pub(crate) fn tiers(parts: &[Spillable<u32>]) -> Vec<Tier> {
    parts.iter().map(Spillable::tier).collect()
}

#[track_caller]
pub(crate) fn cause<T: Debug>(outcome: Result<T>) -> OutOfMemoryCause {
    let error = outcome.unwrap_err();
    error.out_of_memory().unwrap_or_else(|| panic!("not a diagnosis: {error}")).cause
}

struct Alarm(AtomicBool);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// A future that is polled only when it has been woken, so that a lost wake-up shows.
pub(crate) struct Task<'a, T> {
    future: Pin<Box<dyn Future<Output = T> + 'a>>,
    alarm: Arc<Alarm>,
}

impl<'a, T> Task<'a, T> {
    pub(crate) fn new(future: impl Future<Output = T> + 'a) -> Self {
        Self { future: Box::pin(future), alarm: Arc::new(Alarm(true.into())) }
    }

    #[track_caller]
    pub(crate) fn waiting(future: impl Future<Output = T> + 'a) -> Self {
        let mut task = Self::new(future);
        task.assert_waits();
        task
    }

    pub(crate) fn is_woken(&self) -> bool {
        self.alarm.0.load(SeqCst)
    }

    /// Makes its next run poll it for no reason, as an executor may.
    pub(crate) fn nudge(&self) {
        self.alarm.0.store(true, SeqCst);
    }

    pub(crate) fn run(&mut self) -> Option<T> {
        let waker = Waker::from(self.alarm.clone());
        while self.alarm.0.swap(false, SeqCst) {
            if let Poll::Ready(outcome) =
                self.future.as_mut().poll(&mut Context::from_waker(&waker))
            {
                return Some(outcome);
            }
        }
        None
    }

    #[track_caller]
    pub(crate) fn assert_waits(&mut self) {
        assert!(self.run().is_none(), "the task did not wait");
    }

    #[track_caller]
    pub(crate) fn finish(mut self) -> T {
        self.run().expect("the task is still waiting")
    }

    /// For a task that an alarm or another thread wakes.
    #[track_caller]
    pub(crate) fn finish_later(mut self) -> T {
        run_for(FOREVER, &mut [&mut self]).expect("the task hangs").1
    }
}

/// Lets other tasks run, until the flag is set and its own is [nudged](Task::nudge).
pub(crate) async fn until(flag: &Cell<bool>) {
    std::future::poll_fn(|_| if flag.get() { Poll::Ready(()) } else { Poll::Pending }).await
}

pub(crate) const FOREVER: Duration = Duration::from_secs(60);

/// Runs the tasks as they are woken, until one of them ends. Returns its index too.
pub(crate) fn run_for<T>(time: Duration, tasks: &mut [&mut Task<'_, T>]) -> Option<(usize, T)> {
    let start = Instant::now();
    while start.elapsed() < time {
        let ended = tasks.iter_mut().enumerate().find_map(|(at, task)| Some((at, task.run()?)));
        if ended.is_some() {
            return ended;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    None
}

/// The outcome of a future that must not wait.
#[track_caller]
pub(crate) fn at_once<T>(future: impl Future<Output = T>) -> T {
    Task::new(future).finish()
}
