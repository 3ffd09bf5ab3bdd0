//! A stream of ours for each of the program's.
//!
//! The arena asks about a stream from any thread, at any time. The program's streams cannot bear that:
//! it may destroy or capture them meanwhile, and the per-thread handle names another stream on each
//! thread. So the arena sees only lanes, and we touch the program's stream only inside its own calls.
//!
//! A lane runs no work. At each free it is made to wait for the program's stream, so the arena gives
//! the block to another lane only once its last use is over. On its own lane the block is reused at
//! once, which the program's stream puts in order. Nothing need be queued at an allocation, since the
//! arena makes no stream wait: what it takes from other lanes is no longer in use.

use std::sync::{Arc, PoisonError, RwLock};

use cuda_core::driver::sys::CUstream;
use cuda_core::driver::{Event, EventFlags};
use cuda_core::{Device, Result, Stream, driver};
use rustc_hash::FxHashMap;

use crate::failure::real;
use crate::process::ThreadNumber;

/// Nothing tells us when a stream or a thread ends, so past this many, lanes with no blocks go.
const FEW_LANES: usize = 64;

/// Tells streams apart, though the driver reuses their handles.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum StreamKey {
    Legacy,
    PerThread(ThreadNumber),
    Created(u64),
}

/// One of the program's streams, for the length of one of its calls.
pub(crate) struct ProgramStream {
    raw: driver::Stream,
    key: StreamKey,
}

impl ProgramStream {
    /// # Safety
    /// `handle` is a stream of `device`'s primary context. It stays live, and is not capturing.
    pub(crate) unsafe fn borrow(device: &Device, handle: CUstream) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        let raw = unsafe { driver::Stream::borrow_raw(device.context(), handle) };
        let key = match handle.addr() {
            _ if raw.is_per_thread() => StreamKey::PerThread(ThreadNumber::this()),
            0 | 1 => StreamKey::Legacy,
            _ => {
                let mut id = 0;
                // SAFETY: the stream is live, and `id` is writable.
                let ask = || unsafe { real!(cuStreamGetId(handle, &mut id)) };
                device.context().with_current(ask)??;
                StreamKey::Created(id)
            }
        };
        Ok(Self { raw, key })
    }

    /// An event after the work queued so far.
    pub(crate) fn mark(&self) -> Result<Event> {
        let event = Event::create(self.raw.context(), EventFlags::DISABLE_TIMING)?;
        event.record(&self.raw)?;
        Ok(event)
    }
}

pub(crate) struct Lane {
    key: StreamKey,
    stream: Stream,
    event: Event,
}

impl Lane {
    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    pub(crate) fn serves(&self, program: &ProgramStream) -> bool {
        self.key == program.key
            && self.stream.device().context().as_raw() == program.raw.context().as_raw()
    }

    /// Waits, on the GPU, for what the lane's own program stream has been given so far.
    pub(crate) fn follow(&self, program: &ProgramStream) -> Result<()> {
        // If another thread records the event meanwhile, that is later in the same stream.
        self.event.record(&program.raw)?;
        // SAFETY: the lane keeps its stream alive.
        let own =
            unsafe { driver::Stream::borrow_raw(program.raw.context(), self.stream.as_raw()) };
        Ok(own.wait_event(&self.event)?)
    }
}

#[derive(Default)]
pub(crate) struct Lanes(RwLock<Table>);

#[derive(Default)]
struct Table {
    lanes: FxHashMap<StreamKey, Arc<Lane>>,
    left_by_last_sweep: usize,
}

impl Lanes {
    pub(crate) fn all(&self) -> Vec<Arc<Lane>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).lanes.values().cloned().collect()
    }

    pub(crate) fn serving(&self, device: &Device, program: &ProgramStream) -> Result<Arc<Lane>> {
        let key = program.key;
        if let Some(lane) = self.0.read().unwrap_or_else(PoisonError::into_inner).lanes.get(&key) {
            return Ok(lane.clone());
        }
        device.driver().with_relaxed_capture(|| {
            let event = Event::create(device.context(), EventFlags::DISABLE_TIMING)?;
            let lane = Arc::new(Lane { key, stream: device.new_stream()?, event });
            let mut table = self.0.write().unwrap_or_else(PoisonError::into_inner);
            let mut idle = Vec::new();
            if table.lanes.len() >= FEW_LANES.max(2 * table.left_by_last_sweep) {
                idle.extend(table.lanes.extract_if(|_, lane| Arc::strong_count(lane) == 1));
                table.left_by_last_sweep = table.lanes.len();
            }
            let lane = table.lanes.entry(key).or_insert(lane).clone();
            drop(table);
            Ok(lane)
        })?
    }
}
