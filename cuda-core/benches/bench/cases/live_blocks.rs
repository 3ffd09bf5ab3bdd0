//! Whether the arena slows down as it fills with blocks.

use cuda_core::{Arena, Buffer, MemoryResource, Stream};

use crate::measure::{Plan, Subject};
use crate::{Bench, Result};

const WORKING_SET: usize = 1000;

/// An arena that holds blocks of random sizes.
struct Filled<'a> {
    blocks: Vec<Option<Buffer<u8>>>,
    arena: Arena,
    stream: &'a Stream,
    random: fastrand::Rng,
}

impl<'a> Filled<'a> {
    fn new(bench: &'a Bench, live: usize) -> Result<Self> {
        let mut filled = Self {
            blocks: Vec::new(),
            arena: Arena::builder(&bench.device).build()?,
            stream: &bench.stream,
            random: fastrand::Rng::with_seed(1),
        };
        // Freeing one in five at the start leaves holes to choose among.
        let blocks = (0..live / 4 * 5).map(|_| filled.allocate()).collect::<Result<Vec<_>>>()?;
        let kept = blocks.into_iter().enumerate().filter(|(index, _)| index % 5 != 0);
        filled.blocks = kept.map(|(_, block)| Some(block)).collect();
        Ok(filled)
    }

    fn allocate(&mut self) -> Result<Buffer<u8>> {
        Ok(self.arena.alloc(self.stream, self.random.usize(1..=4096))?)
    }

    /// Replaces blocks, choosing among at most `working_set` that are evenly spread.
    fn replacing(&mut self, working_set: usize) -> Subject<'_> {
        let choices = working_set.min(self.blocks.len());
        let stride = self.blocks.len() / choices;
        Subject::each("arena", move || {
            let slot = self.random.usize(..choices) * stride;
            self.blocks[slot] = None;
            self.blocks[slot] = Some(self.allocate()?);
            Ok(())
        })
    }
}

/// One operation frees a block and allocates another of a random size. In `live_blocks` the block
/// is one of a thousand, spread among the rest; in `live_blocks_uncached` it is any, so that the
/// processor's cache misses on the handles and on the arena's own records alike.
pub(super) fn run(bench: &Bench) -> Result<()> {
    let kinds = [("live_blocks", WORKING_SET), ("live_blocks_uncached", usize::MAX)];
    let mut arenas = Vec::new();
    for live in [WORKING_SET, bench.scaled(1_000_000, 5000)] {
        let cases = kinds.map(|(kind, _)| format!("{kind}/{live}"));
        if cases.iter().any(|case| bench.wants(case)) {
            arenas.push((cases, Filled::new(bench, live)?));
        }
    }
    let Plan { rounds, batch, unit } = Plan::SHORT_CALLS;
    for (kind, (_, working_set)) in kinds.into_iter().enumerate() {
        let entrants = arenas
            .iter_mut()
            .map(|(cases, filled)| (cases[kind].as_str(), unit, filled.replacing(working_set)));
        bench.compare_cases(rounds, batch, entrants);
    }
    Ok(())
}
