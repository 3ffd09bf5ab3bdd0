//! Random programs over a few cells, and what they compute on the CPU.

use fastrand::Rng;

pub(super) const CELLS: usize = 6;
pub(super) const SWITCHES: usize = 2;

/// Buffers order a graph's branches, so a program means what it would in the order written.
#[derive(Debug, Clone)]
pub(super) enum Op {
    Add {
        cell: usize,
        amount: u32,
    },
    Fill {
        cell: usize,
        value: u32,
    },
    /// Through a temporary.
    Copy {
        from: usize,
        to: usize,
    },
    Accumulate {
        from: usize,
        to: usize,
    },
    OnHost {
        cell: usize,
        amount: u32,
    },
    /// Long enough on a GPU that a wait which ends early reads stale data.
    Delay,
    Fork(Vec<Vec<Op>>),
    When {
        switch: usize,
        body: Vec<Op>,
    },
    Loop {
        turns: u32,
        body: Vec<Op>,
    },
    Child(Vec<Op>),
}

/// What may be recorded at some point.
#[derive(Debug, Clone, Copy)]
pub(super) struct Place {
    pub(super) depth: usize,
    pub(super) takes_conditionals: bool,
    pub(super) is_in_body: bool,
}

pub(super) fn generate(random: &mut Rng, place: Place) -> Vec<Op> {
    let mut ops = Vec::new();
    // Some bodies are empty.
    for _ in 0..random.usize(..=place.depth + 2) {
        let (cell, amount) = (random.usize(..CELLS), random.u32(..));
        let from = (cell + random.usize(1..CELLS)) % CELLS;
        let inner = Place { depth: place.depth.saturating_sub(1), ..place };
        let (nests, body) = (place.depth > 0, Place { is_in_body: true, ..inner });
        ops.push(match random.u8(..14) {
            0 => Op::Fill { cell, value: amount },
            1 => Op::Copy { from, to: cell },
            2 | 3 => Op::Accumulate { from, to: cell },
            4 => Op::Delay,
            5 if !place.is_in_body => Op::OnHost { cell, amount },
            6 | 7 if nests => {
                Op::Fork((0..random.usize(2..4)).map(|_| generate(random, inner)).collect())
            }
            8 | 9 if nests && place.takes_conditionals => {
                Op::When { switch: random.usize(..SWITCHES), body: generate(random, body) }
            }
            10 | 11 if nests && place.takes_conditionals => {
                Op::Loop { turns: random.u32(..4), body: generate(random, body) }
            }
            12 if nests => {
                Op::Child(generate(random, Place { takes_conditionals: false, ..inner }))
            }
            _ => Op::Add { cell, amount },
        });
    }
    ops
}

#[derive(Debug, Clone, Default)]
pub(super) struct Model {
    pub(super) cells: [u32; CELLS],
    pub(super) switches: [bool; SWITCHES],
}

impl Model {
    pub(super) fn run(&mut self, ops: &[Op]) {
        for op in ops {
            let cells = &mut self.cells;
            match *op {
                Op::Add { cell, amount } | Op::OnHost { cell, amount } => {
                    cells[cell] = cells[cell].wrapping_add(amount);
                }
                Op::Fill { cell, value } => cells[cell] = value,
                Op::Copy { from, to } => cells[to] = cells[from],
                Op::Accumulate { from, to } => cells[to] = cells[to].wrapping_add(cells[from]),
                Op::Delay => {}
                Op::Fork(ref branches) => self.run(&branches.concat()),
                Op::When { switch, .. } if !self.switches[switch] => {}
                Op::When { ref body, .. } | Op::Child(ref body) => self.run(body),
                Op::Loop { turns, ref body } => {
                    for _ in 0..turns {
                        self.run(body);
                    }
                }
            }
        }
    }
}
