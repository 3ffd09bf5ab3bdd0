//! Seeded programs that mix partitions, waits for the device, forks, conditions, loops, children, sleep
//! and callbacks. Their data is checked against the CPU.

mod program;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use cuda_core::{
    Arena, Buffer, Device, ErrorKind, Graph, GraphBuilder, MIB, Partition, PinnedCache, Result,
    SleepContents, Stream,
};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Rig, rig};
use fastrand::Rng;
use rstest::rstest;

use self::program::{CELLS, Model, Op, Place, SWITCHES, generate};
use crate::{LEN, assert_refused, has_cuda, set_up};

/// What the threads share.
struct Machine {
    device: Device,
    kernels: Kernels,
    partitions: Vec<Partition>,
    has_conditionals: bool,
}

/// What a program works on. Every word of a cell has the same value.
struct Memory<'a> {
    kernels: &'a Kernels,
    cells: Vec<Buffer<u32>>,
    switches: Vec<Buffer<u32>>,
    staged: Buffer<u32>,
}

impl Memory<'_> {
    fn queue(&mut self, stream: &Stream, options: &GraphBuilder, ops: &[Op]) -> Result<()> {
        ops.iter().try_for_each(|op| self.queue_one(stream, options, op))
    }

    fn queue_one(&mut self, stream: &Stream, options: &GraphBuilder, op: &Op) -> Result<()> {
        let Self { kernels, cells, staged, .. } = self;
        match *op {
            Op::Add { cell, amount } => kernels.add_constant(stream, &mut cells[cell], amount),
            Op::Fill { cell, value } => stream.fill(&mut cells[cell], value),
            Op::Copy { from, to } => {
                let mut temporary = stream.alloc(LEN)?;
                stream.copy(&cells[from], &mut temporary)?;
                stream.copy(&temporary, &mut cells[to])
            }
            Op::Accumulate { from, to } => {
                let mut sum = stream.alloc(LEN)?;
                kernels.add_pairs(stream, &cells[from], &cells[to], &mut sum)?;
                stream.copy(&sum, &mut cells[to])
            }
            Op::OnHost { cell, amount } => {
                stream.copy(&cells[cell], &mut *staged)?;
                stream.run_on_host(&mut *staged, move |words| {
                    words.fill(words[0].wrapping_add(amount))
                })?;
                stream.copy(&*staged, &mut cells[cell])
            }
            Op::Delay => kernels.spin(stream, Duration::from_micros(300)),
            Op::Fork(ref programs) => {
                let branches =
                    programs.iter().map(|_| stream.fork()).collect::<Result<Vec<_>>>()?;
                for (branch, ops) in branches.iter().zip(programs) {
                    self.queue(branch, options, ops)?;
                }
                // The others are left to their buffers, or to the end of the capture.
                stream.wait(&branches[0])
            }
            Op::When { switch, ref body } => {
                let mut word = stream.alloc(1)?;
                stream.copy(&self.switches[switch], &mut word)?;
                stream.when(&word, |it| self.queue(it, options, body))
            }
            Op::Loop { turns, ref body } => {
                let mut again = stream.alloc(1)?;
                stream.fill(&mut again, 1)?;
                stream.repeat_while(&mut again, turns, |it, _| self.queue(it, options, body))
            }
            Op::Child(ref ops) => {
                stream.embed(&mut options.clone().capture(|it| self.queue(it, options, ops))?)
            }
        }
    }
}

struct Worker<'a> {
    machine: &'a Machine,
    random: Rng,
    model: Model,
    arena: Arena,
    memory: Memory<'a>,
    streams: Vec<Stream>,
    graphs: Vec<(Graph, Vec<Op>)>,
    callbacks_left: Arc<AtomicUsize>,
}

impl<'a> Worker<'a> {
    fn new(machine: &'a Machine, seed: u64) -> Result<Self> {
        let Machine { device, kernels, partitions, .. } = machine;
        let mut streams =
            partitions.iter().map(Partition::new_stream).collect::<Result<Vec<_>>>()?;
        let (arena, stream) = (Arena::builder(device).build()?, device.new_stream()?);
        let zeros =
            |count, len| (0..count).map(|_| stream.zeros_in(&arena, len)).collect::<Result<_>>();
        let (cells, switches) = (zeros(CELLS, LEN)?, zeros(SWITCHES, 1)?);
        let staged = stream.zeros_in(&PinnedCache::new(device, 2 * MIB), LEN)?;
        streams.push(stream);
        Ok(Self {
            machine,
            random: Rng::with_seed(seed),
            model: Model::default(),
            arena,
            memory: Memory { kernels, cells, switches, staged },
            streams,
            graphs: Vec::new(),
            callbacks_left: Arc::default(),
        })
    }

    fn any_stream(&mut self) -> Stream {
        self.random.choice(&self.streams).unwrap().clone()
    }

    /// `None` is the whole device.
    fn any_partition(&mut self) -> Option<&'a Partition> {
        self.machine.partitions.get(self.random.usize(..=self.machine.partitions.len()))
    }

    fn step(&mut self) -> Result<()> {
        let stream = self.any_stream();
        match self.random.u8(..20) {
            0..3 => self.capture(),
            3..10 => self.replay(&stream),
            10 => self.run_directly(&stream),
            11 => {
                let (switch, is_on) = (self.random.usize(..SWITCHES), self.random.bool());
                self.model.switches[switch] = is_on;
                stream.fill(&mut self.memory.switches[switch], is_on.into())
            }
            12 => self.drop_in_callback(&stream),
            13 => self.sleep(),
            14 => self.replace_stream(),
            15 => self.check(),
            _ => self.replay(&stream).and_then(|()| self.wait_for_device()),
        }
    }

    fn capture(&mut self) -> Result<()> {
        let mut options = Graph::builder(&self.machine.device);
        if let Some(partition) = self.any_partition() {
            options = options.partition(partition);
        }
        let takes_conditionals = self.machine.has_conditionals;
        let mut ops = vec![Op::Delay];
        ops.extend(generate(
            &mut self.random,
            Place { depth: 3, takes_conditionals, is_in_body: false },
        ));
        let graph = options.clone().capture(|it| self.memory.queue(it, &options, &ops))?;
        if self.graphs.len() == 4 {
            self.graphs.swap_remove(self.random.usize(..4));
        }
        self.graphs.push((graph, ops));
        Ok(())
    }

    fn replay(&mut self, stream: &Stream) -> Result<()> {
        let Some((graph, ops)) = self.random.choice(&mut self.graphs) else { return Ok(()) };
        self.model.run(ops);
        graph.replay(stream)
    }

    fn run_directly(&mut self, stream: &Stream) -> Result<()> {
        let place = Place { depth: 0, takes_conditionals: false, is_in_body: false };
        let ops =
            [Op::Fork(vec![generate(&mut self.random, place), generate(&mut self.random, place)])];
        self.model.run(&ops);
        self.memory.queue(stream, &Graph::builder(stream.device()), &ops)
    }

    fn drop_in_callback(&mut self, stream: &Stream) -> Result<()> {
        let mut copy = stream.zeros_in::<u32>(&self.arena, LEN)?;
        stream.copy(&self.memory.cells[0], &mut copy)?;
        let left = self.callbacks_left.clone();
        left.fetch_add(1, SeqCst);
        stream.add_callback(move |outcome| {
            drop(copy);
            left.fetch_sub(usize::from(outcome.is_ok()), SeqCst);
        })
    }

    fn sleep(&mut self) -> Result<()> {
        let saves = self.random.bool();
        self.arena.sleep(if saves { SleepContents::Save } else { SleepContents::Discard })?;
        self.arena.wake()?;
        if saves {
            return Ok(());
        }
        let (reader, writer) = (self.any_stream(), self.any_stream());
        let Memory { cells, switches, .. } = &mut self.memory;
        let values = self.model.cells.into_iter().chain(self.model.switches.map(u32::from));
        for (buffer, value) in cells.iter_mut().chain(switches).zip(values) {
            assert_refused(reader.download(&*buffer), ErrorKind::Discarded, "lost");
            writer.fill(buffer, value)?;
        }
        Ok(())
    }

    /// The old one may still have work.
    fn replace_stream(&mut self) -> Result<()> {
        let device = &self.machine.device;
        let new =
            self.any_partition().map_or_else(|| device.new_stream(), Partition::new_stream)?;
        *self.random.choice(&mut self.streams).unwrap() = new;
        Ok(())
    }

    fn wait_for_device(&mut self) -> Result<()> {
        let device = &self.machine.device;
        let waited = if self.random.bool() {
            device.synchronize()
        } else {
            device.context().synchronize().map_err(Into::into)
        };
        match waited {
            // Another thread is capturing.
            Err(error) if error.kind() == ErrorKind::Capture => return Ok(()),
            waited => waited?,
        }
        assert_eq!(self.callbacks_left.load(SeqCst), 0);
        self.check()
    }

    fn check(&mut self) -> Result<()> {
        for cell in 0..CELLS {
            let words = self.any_stream().download(&self.memory.cells[cell])?;
            assert_eq!(words, [self.model.cells[cell]; LEN], "cell {cell}");
        }
        Ok(())
    }
}

#[rstest]
fn every_cell_holds_what_the_cpu_computes(
    rig: Rig,
    #[values(1, 2, 3, 4, 5, 6)] seed: u64,
    #[values(1, 4)] threads: u64,
) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let device = stream.device().clone();
    let partitions = if has_cuda(&rig, 5) { device.partition(&[16, 32])? } else { Vec::new() };
    let machine = Machine { device, kernels, partitions, has_conditionals: has_cuda(&rig, 3) };
    let steps = if rig.machine().is_some() { 200 / threads } else { 400 };
    let work = |index| {
        let mut worker = Worker::new(&machine, seed * 100 + index)?;
        (0..steps).try_for_each(|_| worker.step())?;
        worker.check()
    };
    thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|index| scope.spawn(move || work(index))));
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })?;
    machine.device.synchronize()
}
