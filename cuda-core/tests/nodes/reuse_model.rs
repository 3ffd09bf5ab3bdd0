//! Seeded graphs whose branches and bodies make, split, read and drop temporaries at random. The
//! simulator reports any two that share memory and may run at once, and each read is checked.

use cuda_core::{Buffer, Event, Graph, GraphPool, KIB, MIB, Result, Stream};
use cuda_test_utils::{Rig, rig};
use fastrand::Rng;
use rstest::rstest;

use crate::{has_cuda, set_up};

struct Temporary {
    words: Buffer<u32>,
    value: u32,
    /// How many bodies were open when it was made.
    depth: usize,
    /// The depth of the deepest open body that has used it.
    used_at: usize,
}

struct Program<'a> {
    random: Rng,
    /// Holds 1. It is `None` if the driver lacks some kind of conditional node.
    one: Option<&'a Buffer<u32>>,
    temporaries: Vec<Temporary>,
    /// The word that each read went to, and what that must hold.
    reads: Vec<(Buffer<u32>, u32)>,
    stream: &'a Stream,
    allocated: usize,
}

impl Program<'_> {
    /// `runs` says whether a replay gets to this body.
    fn record(&mut self, root: &Stream, depth: usize, runs: bool) -> Result<()> {
        let mut branches = vec![root.clone()];
        let mut events: Vec<Event> = Vec::new();
        for _ in 0..if depth == 0 { 120 } else { 10 } {
            let branch = self.random.choice(&branches).unwrap().clone();
            match self.random.u8(..24) {
                0..2 if branches.len() < 5 => branches.push(branch.fork()?),
                0..2 => branches[self.random.usize(1..5)] = branch.fork()?,
                2..4 => branch.wait(self.random.choice(&branches).unwrap())?,
                4 => events.push(branch.record_event()?),
                5 => self.random.choice(&events).map_or(Ok(()), |it| branch.wait_event(it))?,
                6..12 => self.allocate(&branch, depth)?,
                12..15 => self.read(&branch, depth, runs)?,
                15 => self.split(depth)?,
                16..18 if depth < 2 && (depth == 0 || self.random.bool()) => {
                    self.conditional(&branch, depth, runs)?;
                }
                _ => {
                    self.read(&branch, depth, runs)?;
                    self.temporaries.pop();
                }
            }
        }
        self.temporaries.retain(|it| it.depth < depth);
        Ok(())
    }

    fn allocate(&mut self, branch: &Stream, depth: usize) -> Result<()> {
        let bytes = match self.random.u8(..16) {
            0 => MIB + self.random.usize(1..4) * 256 * KIB,
            _ => self.random.usize(1..8) * 16 * KIB,
        };
        let mut words = branch.alloc(bytes / 4)?;
        // A value of equal bytes is the quickest to simulate.
        let value = self.random.u32(1..256) * 0x0101_0101;
        branch.fill(&mut words, value)?;
        if self.random.u8(..4) == 0 {
            branch.acquire(&words)?;
        }
        self.allocated += bytes;
        self.temporaries.push(Temporary { words, value, depth, used_at: depth });
        Ok(())
    }

    /// Moves any temporary to the end of the list.
    fn pick(&mut self) -> Option<&mut Temporary> {
        self.random.shuffle(&mut self.temporaries);
        self.temporaries.last_mut()
    }

    fn read(&mut self, branch: &Stream, depth: usize, runs: bool) -> Result<()> {
        let mut word = branch.outside_capture(|_| self.stream.zeros(1))?;
        let place = self.random.usize(..);
        let Some(temporary) = self.pick() else { return Ok(()) };
        let place = place % temporary.words.len();
        branch.copy(temporary.words.slice(place..place + 1)?, &mut word)?;
        temporary.used_at = depth;
        let expected = if runs { temporary.value } else { 0 };
        self.reads.push((word, expected));
        Ok(())
    }

    fn split(&mut self, depth: usize) -> Result<()> {
        let may_split = |it: &mut Temporary| {
            it.words.len() > 1 && (it.depth == depth || it.used_at == it.depth)
        };
        if self.pick().is_some_and(may_split) {
            let Temporary { words, value, depth, .. } = self.temporaries.pop().unwrap();
            let middle = self.random.usize(1..words.len());
            let parts = <[_; 2]>::from(words.split_at(middle)?);
            self.temporaries.extend(parts.map(|words| Temporary {
                words,
                value,
                depth,
                used_at: depth,
            }));
        }
        Ok(())
    }

    fn conditional(&mut self, branch: &Stream, depth: usize, runs: bool) -> Result<()> {
        let Some(one) = self.one else { return Ok(()) };
        match self.random.u8(..3) {
            0 => branch.when(one, |body| self.record(body, depth + 1, runs))?,
            1 => {
                branch.switch(one, 3, |body, arm| self.record(body, depth + 1, runs && arm == 1))?
            }
            _ => {
                let mut again = branch.alloc(1)?;
                branch.fill(&mut again, 1)?;
                branch.repeat_while(&mut again, 2, |body, _| self.record(body, depth + 1, runs))?;
            }
        }
        for temporary in &mut self.temporaries {
            temporary.used_at = temporary.used_at.min(depth);
        }
        Ok(())
    }
}

#[rstest]
fn no_two_temporaries_that_may_be_in_use_at_once_share_memory(rig: Rig) -> Result<()> {
    let (stream, _) = set_up(&rig)?;
    let one = stream.upload(&[1u32])?;
    let mut allocated = 0;
    let mut held = 0;
    for seed in 0..40 {
        let mut program = Program {
            random: Rng::with_seed(seed),
            one: Some(&one).filter(|_| seed % 2 == 0 && has_cuda(&rig, 8)),
            temporaries: Vec::new(),
            reads: Vec::new(),
            stream: &stream,
            allocated: 0,
        };
        let pool = GraphPool::builder(stream.device()).build()?;
        let options = Graph::builder(stream.device()).pool(&pool).label("random");
        let mut graph = options.capture(|root| program.record(root, 0, true))?;
        let holders = stream.device().memory_report()?.holders;
        held += holders.iter().filter(|it| it.is_nested).map(|it| it.bytes()).sum::<usize>();
        allocated += program.allocated;
        graph.replay(&stream)?;
        graph.replay(&stream)?;
        for (word, expected) in &program.reads {
            assert_eq!(stream.download(word)?, [*expected], "seed {seed}");
        }
    }
    assert!((1..allocated * 2 / 3).contains(&held), "{held} bytes held for {allocated}");
    Ok(())
}
