//! Runs a trace against a memory resource.

use std::ops::Range;
use std::time::{Duration, Instant};

use cuda_core::{Buffer, Device, MemoryResource, Result, Stream};

use super::allocations::FailedRequest;
use super::{Op, Trace};

/// Makes a trace's allocations and frees through the safe API, with a stream for each of its own.
///
/// A buffer is freed on the stream that allocated it, whichever stream the trace names for that. The
/// buffers of a [private pool](Trace::private_pools) are not made: the pool's memory is held in their
/// place, for as long as the pool lasted.
///
/// ```
/// use cuda_test_utils::trace::{Replay, Trace};
///
/// # let device = cuda_test_utils::device();
/// let trace = Trace::from_reader("action,id,bytes,stream\nalloc,0,4096,0\n".as_bytes())?;
/// let arena = cuda_core::Arena::builder(&device).build()?;
/// let mut replay = Replay::new(&trace, &device)?;
/// let (cold, warm) = (replay.run(&arena)?, replay.run(&arena)?);
/// assert_eq!(arena.stats().peak_live, 4096);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Replay<'a> {
    trace: &'a Trace,
    streams: Vec<Stream>,
    /// Those of the trace, and then one for each piece of a private pool.
    slots: Vec<Option<Buffer<u8>>>,
    /// Each with the step that it comes before, in order.
    extras: Vec<(usize, Extra)>,
}

/// What a pass does beside the trace's steps.
#[derive(Clone, Copy, Debug)]
enum Extra {
    Hold { slot: usize, bytes: usize },
    Release { slot: usize },
    Request { stream: u16, bytes: usize },
}

static_assertions::assert_impl_all!(Replay<'static>: Send, Sync);

impl<'a> Replay<'a> {
    /// Creates the streams, which every pass then shares.
    pub fn new(trace: &'a Trace, device: &Device) -> Result<Self> {
        let mut extras = Vec::new();
        for (held, slot) in trace.held.iter().zip(trace.slots()..) {
            extras.push((held.from, Extra::Hold { slot, bytes: held.bytes }));
            extras.extend(held.until.map(|step| (step, Extra::Release { slot })));
        }
        extras.sort_by_key(|&(step, _)| step);
        // The last is the private pools'.
        let streams = trace.streams() + usize::from(!trace.held.is_empty());
        let streams = (0..streams).map(|_| device.new_stream()).collect::<Result<_>>()?;
        let slots = (0..trace.slots() + trace.held.len()).map(|_| None).collect();
        Ok(Self { trace, streams, slots, extras })
    }

    /// Also makes the [allocations that failed](Trace::failed_allocations), and frees each at once.
    #[must_use]
    pub fn with_failed_allocations(mut self) -> Self {
        for &FailedRequest { step, stream, bytes } in &self.trace.failed {
            self.extras.push((step, Extra::Request { stream, bytes }));
        }
        self.extras.sort_by_key(|&(step, _)| step);
        self
    }

    /// Makes one pass, and returns the host's time for the trace's steps. Outside that time, it
    /// frees what the trace left and waits for the streams.
    ///
    /// # Errors
    /// The first allocation that fails ends the pass. Everything is freed then too.
    pub fn run(&mut self, resource: &impl MemoryResource) -> Result<Duration> {
        self.run_with(resource, || ())
    }

    /// Like [`Replay::run`], and calls `after_step` after each step. The time includes those calls.
    pub fn run_with(
        &mut self,
        resource: &impl MemoryResource,
        after_step: impl FnMut(),
    ) -> Result<Duration> {
        let start = Instant::now();
        let outcome = self.steps(resource, after_step).map(|()| start.elapsed());
        self.slots.fill_with(|| None);
        let drained = self.streams.iter().try_for_each(Stream::synchronize);
        outcome.and_then(|elapsed| drained.map(|()| elapsed))
    }

    fn steps(
        &mut self,
        resource: &impl MemoryResource,
        mut after_step: impl FnMut(),
    ) -> Result<()> {
        let mut done = 0;
        for index in 0..self.extras.len() {
            let (step, extra) = self.extras[index];
            self.trace_steps(done..step, resource, &mut after_step)?;
            done = step;
            match extra {
                Extra::Hold { slot, bytes } => {
                    let stream = &self.streams[self.trace.streams()];
                    self.slots[slot] = Some(resource.alloc(stream, bytes)?);
                }
                Extra::Release { slot } => self.slots[slot] = None,
                Extra::Request { stream, bytes } => {
                    resource.alloc::<u8>(&self.streams[usize::from(stream)], bytes)?;
                }
            }
        }
        self.trace_steps(done..self.trace.ops().len(), resource, &mut after_step)
    }

    fn trace_steps(
        &mut self,
        steps: Range<usize>,
        resource: &impl MemoryResource,
        after_step: &mut impl FnMut(),
    ) -> Result<()> {
        for (op, origin) in self.trace.ops[steps.clone()].iter().zip(&self.trace.origins[steps]) {
            match *op {
                _ if origin.is_private => {}
                Op::Alloc { slot, stream, bytes } => {
                    let buffer = resource.alloc(&self.streams[usize::from(stream)], bytes)?;
                    self.slots[slot as usize] = Some(buffer);
                }
                Op::Free { slot, .. } => self.slots[slot as usize] = None,
            }
            after_step();
        }
        Ok(())
    }
}
