//! A program on `cuda-core` under `ferrule run`. Its arenas and its sleeps stand on the hook's.

use std::io::{self, Read};
use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, fs, thread};

use cuda_core::{
    Arena, Budget, Buffer, Device, ErrorKind, Graph, HandleTypes, MIB, MemoryResource, Pool,
    Result, SleepContents, SpillStore, Spillable, Stream,
};
use cuda_test_utils::block_on;
use fastrand::Rng;

use crate::{Host, eventually};

const IS_PROGRAM: &str = "FERRULE_TEST_PROGRAM";
const THREADS: usize = 16;
const SLEEPS: usize = 30;
/// Less than the threads would take.
const CAP: usize = 128 * MIB;
const WORDS: usize = 4 << 10;

struct Shared {
    device: Device,
    arena: Arena,
    spilling: Budget<Arena>,
}

struct Worker<'a> {
    shared: &'a Shared,
    stream: Stream,
    rng: Rng,
    held: Vec<(Buffer<u32>, u32)>,
    spilled: Vec<(Spillable<u32>, u32)>,
}

impl Worker<'_> {
    /// Only its start is written, since the simulator is slow at that.
    fn filled(&mut self, from: &impl MemoryResource, most: usize) -> Result<(Buffer<u32>, u32)> {
        let mut words = from.alloc(&self.stream, self.rng.usize(WORDS..=most / 4))?;
        let value = self.rng.u32(..);
        self.stream.fill(words.slice_mut(..WORDS)?, value)?;
        Ok((words, value))
    }

    fn check(&self, words: cuda_core::View<'_, u32>, value: u32) -> Result<()> {
        assert!(self.stream.download(words.slice(..WORDS)?)? == [value; WORDS], "wrong words");
        Ok(())
    }

    fn let_one_go(&mut self) -> Result<()> {
        let Some(index) = self.rng.choice(0..self.held.len()) else { return Ok(()) };
        let (words, value) = self.held.swap_remove(index);
        self.check(words.view(), value)
    }

    fn keep_from(&mut self, from: &impl MemoryResource) -> Result<()> {
        let buffer = self.filled(from, 4 * MIB)?;
        self.held.push(buffer);
        if self.held.len() > 6 { self.let_one_go() } else { Ok(()) }
    }

    fn pool(&mut self) -> Result<()> {
        let types = [HandleTypes::empty(), HandleTypes::FILE_DESCRIPTOR][self.rng.usize(..2)];
        let pool = Pool::builder(&self.shared.device).cap(32 * MIB).exportable(types).build()?;
        let (words, value) = self.filled(&pool, MIB)?;
        self.check(words.view(), value)
    }

    fn graph(&mut self) -> Result<()> {
        let (input, value) = self.filled(&self.shared.device, 4 * WORDS)?;
        let mut output = self.stream.alloc(WORDS)?;
        let mut graph = Graph::capture(&self.shared.device, |capture| {
            let mut scratch = capture.alloc(WORDS)?;
            capture.copy(&input, &mut scratch)?;
            capture.copy(&scratch, &mut output)
        })?;
        graph.replay(&self.stream)?;
        self.check(output.view(), value)
    }

    fn spill(&mut self) -> Result<()> {
        let step = block_on(self.shared.spilling.reserve_async(MIB / 2))?;
        if self.spilled.len() < 4 {
            let (words, value) = self.filled(&step, MIB / 2)?;
            self.spilled.push((step.spillable(words, 0)?, value));
            return Ok(());
        }
        let (words, value) = self.spilled.remove(0);
        self.check(block_on(words.get(&step, &self.stream))?.view(), value)
    }

    fn sleep(&mut self) -> Result<()> {
        let arena = Arena::builder(&self.shared.device).cap(4 * MIB).build()?;
        let (words, value) = self.filled(&arena, MIB / 4)?;
        arena.sleep(SleepContents::Save)?;
        arena.wake()?;
        self.check(words.view(), value)
    }
}

/// Works until its input ends, and at least until each kind of work has succeeded.
fn program() -> Result<()> {
    let device = Device::open(0)?;
    assert_eq!(device.context().memory_info()?.total, CAP);
    let store = SpillStore::builder(&device).pinned(2 * MIB).directory(".", 256 * MIB).build()?;
    let spilling = store.budget(Arena::builder(&device).cap(8 * MIB).build()?, 8 * MIB);
    let shared =
        &Shared { arena: Arena::builder(&device).cap(48 * MIB).build()?, spilling, device };
    let (is_over, has_succeeded) = (AtomicBool::new(false), [const { AtomicBool::new(false) }; 6]);
    let work = |seed| {
        let (stream, rng) = (shared.device.new_stream()?, Rng::with_seed(seed as u64));
        let mut worker = Worker { shared, stream, rng, held: Vec::new(), spilled: Vec::new() };
        while !(is_over.load(Relaxed) && has_succeeded.iter().all(|it| it.load(Relaxed))) {
            let kind = worker.rng.usize(..has_succeeded.len());
            let outcome = match kind {
                0 => worker.keep_from(&shared.device),
                1 => worker.keep_from(&shared.arena),
                2 => worker.pool(),
                3 => worker.graph(),
                4 => worker.spill(),
                _ => worker.sleep(),
            };
            match outcome {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => worker.let_one_go()?,
                outcome => outcome.map(|()| has_succeeded[kind].store(true, Relaxed))?,
            }
        }
        (0..worker.held.len()).try_for_each(|_| worker.let_one_go())
    };
    thread::scope(|scope| {
        for seed in 0..THREADS {
            scope.spawn(move || work(seed).unwrap());
        }
        fs::write("started", "").unwrap();
        io::stdin().read_to_end(&mut Vec::new()).unwrap();
        is_over.store(true, Relaxed);
    });
    Ok(())
}

#[test]
fn it_keeps_to_the_cap_and_its_results_through_sleeps_at_random_moments() {
    if env::var_os(IS_PROGRAM).is_some() {
        program().unwrap();
        return assert_eq!(crate::place::findings(), 0);
    }
    let (host, this) = (Host::new(), thread::current());
    let mut command = host.ferrule(&format!("run --cap {CAP} --"));
    command.arg(env::current_exe().unwrap()).args([this.name().unwrap(), "--exact", "--nocapture"]);
    command.env(IS_PROGRAM, "1").stdin(Stdio::piped()).stdout(Stdio::null());
    let mut process = command.spawn().unwrap();
    let (pid, mut rng, mut most) = (process.id(), Rng::with_seed(1), 0);
    eventually(|| host.0.file("started").exists());

    for sleeps in 0.. {
        if sleeps >= SLEEPS && most > CAP / 10 * 9 {
            break;
        }
        assert!(sleeps < 100 * SLEEPS, "it has held only {most} bytes");
        thread::sleep(Duration::from_millis(rng.u64(..60)));
        host.succeeds(&format!("sleep {pid}"));
        // Only the driver's own pools stay awake.
        let device = &host.row(pid)["devices"][0];
        let [awake, asleep] = ["memory", "asleep"].map(|it| device[it].as_u64().unwrap() as usize);
        assert!(awake % (32 * MIB) == 0 && awake + asleep <= CAP, "{awake} and {asleep}");
        host.succeeds(&format!("wake {pid}"));
        most = most.max(awake + asleep);
    }
    drop(process.stdin.take());
    eventually(|| process.try_wait().unwrap().is_some());
    assert!(process.wait().unwrap().success());
}
