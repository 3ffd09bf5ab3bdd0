//! Copies on one stream that feed kernels on another, against the same with no buffer ever reused.

use std::time::{Duration, Instant};

use cuda_core::{Buffer, GIB, MIB, MemoryResource, PlainPinned, Pool, Stream};
use cuda_test_utils::kernels::Kernels;

use crate::{Bench, Result};

/// Where each step's batch comes from.
#[derive(Clone, Copy)]
enum Source {
    Ring(usize),
    Arena,
    Pool,
}

struct Pipeline {
    kernels: Kernels,
    copy: Stream,
    compute: Stream,
    host: Buffer<u32>,
    sums: Buffer<u32>,
    /// One for each step.
    batches: Vec<Option<Buffer<u32>>>,
    pool: Pool,
    kernel_time: Duration,
}

const STEPS: usize = 32;
/// The last field is how many steps the copies are queued ahead of the kernels.
const CASES: [(&str, &str, Source, usize); 7] = [
    ("pipeline/kept", "arena", Source::Ring(STEPS), 0),
    ("pipeline/ring2", "arena", Source::Ring(2), 0),
    ("pipeline/ring2_ahead", "arena", Source::Ring(2), 1),
    ("pipeline/ring3", "arena", Source::Ring(3), 0),
    ("pipeline/alloc_drop", "arena", Source::Arena, 0),
    ("pipeline/alloc_drop", "pool", Source::Pool, 0),
    ("pipeline/alloc_drop_ahead", "arena", Source::Arena, 1),
];

pub(super) fn run(bench: &Bench) -> Result<()> {
    if !CASES.iter().any(|(case, ..)| bench.wants(case)) {
        return Ok(());
    }
    let mut pipeline = Pipeline::new(bench)?;
    for (case, subject, source, ahead) in CASES {
        pipeline.pass(source, ahead)?;
        let passes = (0..bench.scaled(3, 1)).map(|_| pipeline.pass(source, ahead));
        bench.report.record(case, subject, "ms", &passes.collect::<Result<Vec<_>>>()?);
    }
    Ok(())
}

impl Pipeline {
    fn new(bench: &Bench) -> Result<Self> {
        let device = &bench.device;
        let len = bench.scaled(12 * MIB, 64);
        let copy = device.new_stream()?;
        let host = PlainPinned::new().alloc(&copy, len)?;
        let mut batches =
            (0..STEPS).map(|_| copy.alloc(len)).collect::<cuda_core::Result<Vec<_>>>()?;
        let mut copy_all = || -> Result<Duration> {
            let start = Instant::now();
            batches.iter_mut().try_for_each(|batch| copy.copy(&host, batch))?;
            copy.synchronize()?;
            Ok(start.elapsed())
        };
        let kernel_time = copy_all()?.min(copy_all()?) / STEPS as u32;
        Ok(Self {
            kernels: Kernels::load_on(&bench.driver, device)?,
            compute: device.new_stream()?,
            sums: copy.zeros(4)?,
            batches: batches.into_iter().map(Some).collect(),
            pool: Pool::builder(device).cap(4 * GIB).build()?,
            copy,
            host,
            kernel_time,
        })
    }

    /// The time of all the steps, in milliseconds.
    fn pass(&mut self, source: Source, ahead: usize) -> Result<f64> {
        let mut fresh = Vec::from_iter((0..STEPS).map(|_| None));
        let (slots, ring) = match source {
            Source::Ring(ring) => (&mut self.batches, ring),
            Source::Arena | Source::Pool => (&mut fresh, STEPS),
        };
        let start = Instant::now();
        for step in 0..STEPS + ahead {
            if step < STEPS {
                let slot = &mut slots[step % ring];
                match source {
                    Source::Ring(_) => {}
                    Source::Arena => *slot = Some(self.copy.alloc(self.host.len())?),
                    Source::Pool => *slot = Some(self.pool.alloc(&self.copy, self.host.len())?),
                }
                self.copy.copy(&self.host, slot.as_mut().ok_or("no batch")?)?;
            }
            if let Some(step) = step.checked_sub(ahead) {
                let slot = &mut slots[step % ring];
                let head = slot.as_ref().ok_or("no batch")?.slice(..4)?;
                self.kernels.add_pairs(&self.compute, head, head, &mut self.sums)?;
                self.kernels.spin(&self.compute, self.kernel_time)?;
                self.kernels.add_pairs(&self.compute, head, head, &mut self.sums)?;
                slot.take_if(|_| !matches!(source, Source::Ring(_)));
            }
        }
        self.compute.synchronize()?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    }
}
