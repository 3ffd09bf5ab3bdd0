//! Seeded graphs that come, change and go over a few buffers, beside direct uses on several streams.
//! The simulator reports a missing wait, and the data is checked against the CPU.

use cuda_core::{Buffer, Graph, LaunchNode, Result};
use cuda_test_utils::{Rig, rig};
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

#[rstest]
fn every_use_follows_the_replays_that_held_its_buffer(rig: Rig) -> Result<()> {
    let (stream, kernels) = set_up(&rig)?;
    let streams = (0..4).map(|_| stream.fork()).collect::<Result<Vec<_>>>()?;
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let mut cells =
            (0..CELLS).map(|_| stream.zeros(LEN)).collect::<Result<Vec<Buffer<u32>>>>()?;
        let mut model = [0u32; CELLS];
        let mut graphs: Vec<(Graph, Vec<(LaunchNode, Operands)>)> = Vec::new();
        for step in 0..120 {
            let on = random.choice(&streams).unwrap();
            let cell = random.usize(..CELLS);
            let count = graphs.len();
            match (random.u8(..20), random.choice(&mut graphs)) {
                (0..3, _) if count < 4 => {
                    graphs.push(Graph::builder(stream.device()).capture_with(|capture| {
                        let record = |_| {
                            let operands = any_operands(&mut random);
                            let [from, to] = cells.get_disjoint_mut(operands).unwrap();
                            Ok((record_double(capture, &kernels, from, to)?, operands))
                        };
                        (0..=step % 2).map(record).collect::<Result<_>>()
                    })?);
                }
                (0, _) => drop(graphs.swap_remove(cell % count)),
                (1..9, Some((graph, nodes))) => {
                    let (node, operands) = random.choice(nodes).unwrap();
                    *operands = any_operands(&mut random);
                    let [from, to] = cells.get_disjoint_mut(*operands).unwrap();
                    set_double(graph, *node, &kernels, from, to)?;
                }
                (9..16, Some((graph, nodes))) => {
                    graph.replay(on)?;
                    for &(_, [from, to]) in nodes.iter() {
                        model[to] = model[from].wrapping_mul(2);
                    }
                }
                (16, _) => {
                    assert_eq!(on.download(&cells[cell])?, [model[cell]; LEN], "seed {seed}")
                }
                _ => {
                    model[cell] = step;
                    on.fill(&mut cells[cell], step)?;
                }
            }
        }
        for (cell, value) in cells.iter().zip(model) {
            assert_eq!(stream.download(cell)?, [value; LEN], "seed {seed}");
        }
    }
    Ok(())
}
