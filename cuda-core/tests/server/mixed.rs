//! The soak's model server, in which every feature meets the others, for a fixed number of steps.
//!
//! A seed fixes each thread's choices, but not how the threads interleave.

use std::panic::resume_unwind;
use std::thread;

use cuda_core::{Device, MIB, MemoryResource, PagePool, Result, VirtualBuffer};
use cuda_test_utils::sim::{LeakKind, Machine};
use fastrand::Rng;
use rstest::rstest;

use crate::serving::{Engine, Tenant};
use crate::support::Server;

const STEPS: usize = 120;
const SPARE_EVENTS_OF_A_STREAM: usize = 32;

/// Device memory and the driver's objects. Staging chunks and a live stream's spare events are left
/// out: as many are kept as were ever needed at once, which depends on how the threads met.
fn held(machine: &Machine) -> (usize, Vec<LeakKind>) {
    let mut objects = Vec::from_iter(machine.leaks().iter().map(|object| object.kind));
    let count = |kind| machine.usage().live(kind);
    assert!(count(LeakKind::Event) <= count(LeakKind::Stream) * SPARE_EVENTS_OF_A_STREAM);
    objects.retain(|kind| {
        !matches!(kind, LeakKind::RegisteredMemory | LeakKind::PinnedMemory | LeakKind::Event)
    });
    objects.sort_unstable();
    (machine.usage().device_memory, objects)
}

/// A device makes a stream when it first zeroes a used page, which one round may never need.
fn reuse_a_page(device: &Device) -> Result<()> {
    let (stream, pages) = (device.new_stream()?, PagePool::builder(device).cap(2 * MIB).build()?);
    for _ in 0..2 {
        VirtualBuffer::<u8>::builder(&stream).page_pool(&pages).build()?.grow(1)?;
    }
    Ok(())
}

fn run_round(engine: &Engine, threads: usize, seeds: &mut Rng) -> Result<()> {
    let work = |random| {
        let mut tenant = Tenant::new(engine, random)?;
        (0..STEPS).try_for_each(|_| tenant.step())?;
        tenant.finish()
    };
    thread::scope(|scope| {
        let randoms = (0..threads).map(|_| seeds.fork());
        let threads = Vec::from_iter(randoms.map(|it| scope.spawn(move || work(it))));
        threads.into_iter().try_for_each(|it| it.join().unwrap_or_else(|it| resume_unwind(it)))
    })?;
    engine.check_empty()
}

#[rstest]
#[case::usual(1, 4, 1)]
#[case::usual(2, 4, 1)]
#[case::sixteen_threads(3, 16, 1)]
#[case::ten_times_the_streams_graphs_and_buffers(4, 4, 10)]
fn all_features_together_keep_the_data_right_and_give_everything_back(
    #[case] seed: u64,
    #[case] threads: usize,
    #[case] scale: usize,
) -> Result<()> {
    let (server, mut seeds) = (Server::start()?, Rng::with_seed(seed));
    let Server { rig, device, kernels, .. } = &server;
    let engine = Engine::new(rig, device, kernels, server.other_api(threads), threads, scale)?;
    reuse_a_page(device)?;
    let mut held_after_a_round = || {
        run_round(&engine, threads, &mut seeds)?;
        server.device.trim()?;
        Result::<_>::Ok(server.rig.machine().map(held))
    };
    assert_eq!(held_after_a_round()?, held_after_a_round()?);
    println!("the caps refused {} requests", engine.refusals());
    Ok(())
}
