//! Seeded graphs that come, change and go over a few buffers, beside direct uses on several streams.
//! The simulator reports a missing wait, and the data is checked against the CPU.

use cuda_core::{Buffer, Graph, LaunchNode, Result, Stream};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{Latch, Rig, rig};
use fastrand::Rng;
use rstest::rstest;

use crate::launch_nodes::{record_double, set_double};
use crate::{LEN, set_up};

const CELLS: usize = 6;

/// The cell that a launch doubles, and the one that it writes.
type Operands = [usize; 2];

fn any_operands(random: &mut Rng) -> Operands {
    let from = random.usize(..CELLS);
    [from, (from + random.usize(1..CELLS)) % CELLS]
}

struct Held {
    graph: Graph,
    nodes: Vec<(LaunchNode, Operands)>,
    /// Dropping it would wait for its replay.
    is_running: bool,
}

struct World<'a> {
    random: Rng,
    kernels: &'a Kernels,
    cells: Vec<Buffer<u32>>,
    model: [u32; CELLS],
    graphs: Vec<Held>,
    /// A copy of a cell's first word, and what that must hold.
    reads: Vec<(Buffer<u32>, u32)>,
}

impl World<'_> {
    fn step(&mut self, on: &Stream) -> Result<()> {
        let Self { random, kernels, cells, model, graphs, reads } = self;
        let cell = random.usize(..CELLS);
        let count = graphs.len();
        match (random.u8(..20), random.choice(&mut *graphs)) {
            (0..3, _) if count < 4 => {
                let (graph, nodes) = Graph::builder(on.device()).capture_with(|capture| {
                    let record = |_| {
                        let operands = any_operands(random);
                        let [from, to] = cells.get_disjoint_mut(operands).unwrap();
                        Ok((record_double(capture, kernels, from, to)?, operands))
                    };
                    (0..=cell % 2).map(record).collect::<Result<_>>()
                })?;
                graphs.push(Held { graph, nodes, is_running: false });
            }
            (0..3, _) => {
                if let Some(index) = graphs.iter().rposition(|held| !held.is_running) {
                    graphs.remove(index);
                }
            }
            (3..9, Some(Held { graph, nodes, .. })) => {
                let (node, operands) = random.choice(nodes).unwrap();
                *operands = any_operands(random);
                let [from, to] = cells.get_disjoint_mut(*operands).unwrap();
                set_double(graph, *node, kernels, from, to)?;
            }
            (9..16, Some(held)) => {
                held.graph.replay(on)?;
                held.is_running = true;
                for &(_, [from, to]) in &held.nodes {
                    model[to] = model[from].wrapping_mul(2);
                }
            }
            (16..18, _) => {
                let mut word = on.alloc(1)?;
                on.copy(cells[cell].slice(..1)?, &mut word)?;
                reads.push((word, model[cell]));
            }
            _ => {
                model[cell] = random.u32(..);
                on.fill(&mut cells[cell], model[cell])?;
            }
        }
        Ok(())
    }
}

#[rstest]
fn every_use_follows_the_replays_that_held_its_buffer(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let streams = (0..8).map(|_| stream.fork()).collect::<Result<Vec<_>>>()?;
    let mut world = World {
        random: Rng::with_seed(1),
        kernels: &kernels,
        cells: (0..CELLS).map(|_| stream.zeros(LEN)).collect::<Result<_>>()?,
        model: [0; CELLS],
        graphs: Vec::new(),
        reads: Vec::new(),
    };
    for round in 0..400 {
        // The simulator finishes whatever work it is asked about, unless that is held.
        let latch = rig.machine().map(|_| Latch::hold(&stream));
        streams.iter().try_for_each(|it| it.wait(&stream))?;
        for _ in 0..20 {
            let on = world.random.choice(&streams).unwrap();
            world.step(on)?;
        }
        drop(latch);
        stream.device().synchronize()?;
        for (word, expected) in world.reads.drain(..) {
            assert_eq!(stream.download(&word)?, [expected], "round {round}");
        }
        for held in &mut world.graphs {
            held.is_running = false;
        }
    }
    Ok(())
}

#[rstest]
fn a_reader_is_still_waited_for_once_the_writer_after_it_has_changed(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let (device, player) = (stream.device(), stream.fork()?);
    let [ones, mut left, mut right, mut sum, mut spare] =
        [1; 5].map(|value| stream.upload(&[value; LEN]).unwrap());
    let mut reader = Graph::capture(device, |it| kernels.add_pairs(it, &left, &right, &mut sum))?;
    let other_reader = Graph::capture(device, |it| it.copy(&right, &mut it.alloc(LEN)?))?;
    let (mut writer, node) =
        Graph::builder(device).capture_with(|it| record_double(it, &kernels, &ones, &mut left))?;
    reader.upload(&player)?;
    writer.upload(&player)?;
    let latch = Latch::hold(&player);
    reader.replay(&player)?;
    writer.replay(&player)?;
    // After these, the reader alone holds both of its inputs, and they are ordered as one.
    set_double(&mut writer, node, &kernels, &ones, &mut spare)?;
    drop(other_reader);
    stream.fill(&mut right, 9)?;
    latch.assert_blocks(|| stream.synchronize())?;
    assert_eq!(stream.download(&sum)?, [2; LEN]);
    Ok(())
}
