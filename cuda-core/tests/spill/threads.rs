//! Queries on threads of their own, whose budgets add up to all of an arena.

use std::thread;

use cuda_core::{Arena, Budget, KIB, MIB, MemoryResource, Result, SpillStore, Spillable, Stream};
use cuda_test_utils::{block_on, rig};
use fastrand::Rng;
use rstest::rstest;

const CAP: usize = 8 * MIB;
const QUERIES: usize = 4;

/// Every element holds `value`.
fn filled(
    budget: &Budget<Arena>,
    stream: &Stream,
    len: usize,
    value: u32,
) -> Result<Spillable<u32>> {
    let mut buffer = budget.alloc(stream, len)?;
    stream.fill(&mut buffer, value)?;
    Ok(budget.spillable(buffer, 0)?)
}

async fn check(
    part: &Spillable<u32>,
    job: &Budget<Arena>,
    stream: &Stream,
    value: u32,
) -> Result<()> {
    let words = part.get(job, stream).await?;
    for end in [words.slice(..1)?, words.slice(words.len() - 1..)?] {
        assert_eq!(stream.download(end)?, [value]);
    }
    Ok(())
}

async fn query(
    budget: Budget<Arena>,
    stream: Stream,
    shared: &[Spillable<u32>],
    mut random: Rng,
) -> Result<()> {
    let mut parts = Vec::new();
    for value in 0..40 {
        let job = budget.reserve_async(600 * KIB).await?;
        parts.push(filled(&job, &stream, random.usize(1..150 * KIB), value)?);
        parts[random.usize(..parts.len())].prefetch(&budget);
        for list in [&parts[..], shared] {
            let index = random.usize(..list.len());
            check(&list[index], &job, &stream, index as u32).await?;
        }
    }
    Ok(())
}

#[rstest]
#[case::pinned(128 * MIB, 0.0)]
#[case::both(4 * MIB, 0.0)]
#[case::ahead_of_need(4 * MIB, 0.125)]
fn no_request_fails_and_all_the_data_is_right(
    #[case] pinned: usize,
    #[case] headroom: f64,
) -> Result<()> {
    let (rig, folder) = (rig(), tempfile::tempdir()?);
    let device = rig.device();
    let builder = SpillStore::builder(&device).pinned(pinned).headroom(headroom);
    let store = builder.directory(folder.path(), 128 * MIB).build()?;
    let root = store.budget(Arena::builder(&device).cap(CAP).build()?, CAP);
    let stream = device.new_stream()?;
    let shared = (0..8).map(|value| filled(&root, &stream, 100 * KIB, value));
    let shared = &shared.collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let start = |seed: usize| {
            let budget = root.child(CAP / QUERIES);
            let (stream, random) = (device.new_stream().unwrap(), Rng::with_seed(seed as u64));
            scope.spawn(move || block_on(query(budget, stream, shared, random)))
        };
        let threads = Vec::from_iter((0..QUERIES).map(start));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    assert!(store.stats().unspilled > CAP as u64);
    Ok(())
}
