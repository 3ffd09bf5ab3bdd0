//! Random programs, against a model of what each buffer holds.

use cuda_core::{Arena, Budget, Result, Spillable, Stream};
use cuda_test_utils::kernels::Kernels;
use cuda_test_utils::{block_on, rig};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use crate::support::*;

#[derive(Debug, Clone)]
enum Action {
    Make {
        len: usize,
        spare: usize,
        priority: i32,
    },
    Read(Index),
    Rewrite(Index),
    Prefetch(Index),
    Drop(Index),
    Spill(usize),
    Allocate(usize),
    /// Each of these is dropped at its first wait.
    CancelGet(Index),
    CancelGetMut(Index),
    CancelReservation,
    CancelSpill,
}

#[derive(Debug, Clone)]
struct Step {
    action: Action,
    query: usize,
    stream: usize,
    is_reserved: bool,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let part = any::<Index>;
    let action = prop_oneof![
        6 => (0..PIECE / 8, 0..PIECE / 8, -1..2)
            .prop_map(|(len, spare, priority)| Action::Make { len, spare, priority }),
        3 => part().prop_map(Action::Read),
        2 => part().prop_map(Action::Rewrite),
        2 => part().prop_map(Action::Prefetch),
        1 => part().prop_map(Action::Drop),
        1 => (0..2 * PIECE).prop_map(Action::Spill),
        1 => (1..PIECE).prop_map(Action::Allocate),
        2 => part().prop_map(Action::CancelGet),
        1 => part().prop_map(Action::CancelGetMut),
        1 => Just(Action::CancelReservation),
        1 => Just(Action::CancelSpill),
    ];
    let step = (action, 0..2usize, 0..2usize, any::<bool>());
    let step = step.prop_map(|(action, query, stream, is_reserved)| Step {
        action,
        query,
        stream,
        is_reserved,
    });
    proptest::collection::vec(step, 40..80)
}

struct Program<'a> {
    engine: &'a Engine,
    kernels: &'a Kernels,
    /// Each with the seed of its pattern.
    parts: Vec<(Spillable<u32>, u32)>,
    seed: u32,
    cancelled: usize,
}

impl Program<'_> {
    fn cancel<T>(cancelled: &mut usize, future: impl Future<Output = Result<T>>) -> Result<()> {
        let outcome = Task::new(future).run();
        *cancelled += usize::from(outcome.is_none());
        outcome.transpose().map(drop)
    }

    fn act(&mut self, action: Action, budget: &Budget<Arena>, stream: &Stream) -> Result<()> {
        let Self { engine, kernels, parts, seed, cancelled } = self;
        *seed += 1;
        let count = parts.len();
        match action {
            Action::Make { len, spare, priority } => {
                let mut buffer = block_on(budget.alloc_async(stream, len + spare))?;
                kernels.fill_pattern(stream, &mut buffer, *seed)?;
                buffer.truncate(len)?;
                parts.push((budget.spillable(buffer, priority)?, *seed));
            }
            Action::Spill(bytes) => block_on(engine.store.spill(bytes))?,
            Action::Allocate(bytes) => drop(stream.zeros_in::<u8>(budget, bytes)?),
            Action::CancelReservation => {
                Self::cancel(cancelled, budget.reserve_async(budget.cap()))?
            }
            Action::CancelSpill => Self::cancel(cancelled, engine.store.spill(usize::MAX))?,
            _ if count == 0 => {}
            Action::Read(at) => {
                let (part, seed) = at.get(parts);
                let found = stream.download(&block_on(part.get(budget, stream))?)?;
                assert!(found == words(*seed, part.len()));
            }
            Action::Rewrite(at) => {
                let (part, old) = at.get_mut(parts);
                let mut words = block_on(part.get_mut(budget, stream))?;
                assert_eq!(kernels.mismatches(stream, &words, *old)?, 0);
                kernels.fill_pattern(stream, &mut words, *seed)?;
                *old = *seed;
            }
            Action::Prefetch(at) => at.get(parts).0.prefetch(budget),
            Action::Drop(at) => drop(parts.swap_remove(at.index(count))),
            Action::CancelGet(at) => Self::cancel(cancelled, at.get(parts).0.get(budget, stream))?,
            Action::CancelGetMut(at) => {
                Self::cancel(cancelled, at.get_mut(parts).0.get_mut(budget, stream))?
            }
        }
        Ok(())
    }
}

/// Returns how many waits it cancelled, and how much it read from the disk.
fn run(pinned: usize, headroom: f64, steps: Vec<Step>) -> Result<(usize, u64)> {
    let engine = &Engine::on(rig(), [2, pinned, 64], headroom)?;
    let kernels = &Kernels::load(&engine.rig)?;
    let queries = [PIECE, 2 * PIECE].map(|cap| engine.budget.child(cap));
    let streams = [engine.stream.clone(), engine.stream.device().new_stream()?];
    let mut program = Program { engine, kernels, parts: Vec::new(), seed: 0, cancelled: 0 };
    for Step { action, query, stream, is_reserved } in steps {
        let query = &queries[query];
        let budget =
            if is_reserved { block_on(query.reserve_async(PIECE))? } else { query.clone() };
        program.act(action, &budget, &streams[stream])?;
        let stats = engine.store.stats();
        assert!(stats.device <= 2 * PIECE && stats.pinned <= pinned * PIECE, "{stats:?}");
    }
    for (part, seed) in program.parts.drain(..) {
        assert!(engine.read(&part)? == words(seed, part.len()));
    }
    // It waits for the workers to let go of what they were moving.
    drop(block_on(engine.budget.reserve_async(2 * PIECE))?);
    let stats = engine.store.stats();
    assert_eq!((stats.device, stats.pinned, stats.disk), (0, 0, 0));
    Ok((program.cancelled, stats.read))
}

#[test]
fn the_data_survives_every_tier_and_every_cancellation() {
    let config = Config { cases: 24, failure_persistence: None, ..Config::default() };
    let random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let totals = std::cell::Cell::new((0, 0));
    let cases = (0..3usize, prop_oneof![Just(0.0), Just(0.25)], steps());
    let outcome =
        TestRunner::new_with_rng(config, random).run(&cases, |(pinned, headroom, steps)| {
            let (cancelled, read) = run(pinned, headroom, steps)?;
            totals.set((totals.get().0 + cancelled, totals.get().1 + read));
            Ok(())
        });
    outcome.unwrap();
    assert!(totals.get().0 > 0 && totals.get().1 > 0, "nothing was cancelled, or read from disk");
}
