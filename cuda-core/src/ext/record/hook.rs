//! What a recorder does with each allocation on its device.

use std::num::NonZeroUsize;
use std::panic::Location;
use std::sync::{Arc, Weak};

use cuda_driver::DevicePtr;

use super::log::Log;
use super::{Holder, Record, Site, tag};
use crate::base::{MemoryKind, Mutex, Result};
use crate::memory::{Allocation, Liveness};
use crate::runtime::Stream;

/// How many of the largest holders an out-of-memory error lists.
const LISTED_HOLDERS: usize = 8;

/// What a device keeps of its recorder.
#[derive(Clone)]
pub(crate) struct SharedLog(pub(super) Arc<Mutex<Log>>);

/// A request for memory that has been answered.
pub(crate) struct Request<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) bytes: NonZeroUsize,
    pub(crate) kind: MemoryKind,
    pub(crate) caller: &'static Location<'static>,
}

/// Notes the outcome if the device is recording, and passes it on.
#[cold]
#[inline(never)]
pub(crate) fn observe(request: Request<'_>, outcome: Result<Allocation>) -> Result<Allocation> {
    let gpu = request.stream.gpu();
    match (!gpu.driver().is_forked()).then(|| gpu.observers().recorder()).flatten() {
        Some(log) => log.observe(request, outcome),
        None => outcome,
    }
}

impl SharedLog {
    fn observe(&self, request: Request<'_>, outcome: Result<Allocation>) -> Result<Allocation> {
        let request = Record {
            id: 0,
            address: DevicePtr::NULL,
            bytes: request.bytes.get(),
            kind: request.kind,
            site: Site { location: request.caller, tag: tag::current() },
            stream: request.stream.as_raw().addr(),
        };
        let allocation = match outcome {
            Ok(allocation) => allocation,
            Err(error) => {
                if let Some(report) = error.out_of_memory() {
                    self.0.lock().refused(request, report.device.map(|memory| memory.free));
                }
                return Err(error);
            }
        };
        let address = allocation.start();
        let liveness = Liveness::of(&allocation);
        let record = Record { address, kind: allocation.kind(), ..request };
        let Some(id) = self.0.lock().allocated(record, liveness) else { return Ok(allocation) };
        Ok(allocation.with_guard(NoteFree { log: Arc::downgrade(&self.0), address, id }))
    }

    /// Call before the rest of the buffer at `address` is freed, since another may then be put there.
    pub(crate) fn note_truncation(&self, address: DevicePtr, bytes: usize) {
        self.0.lock().truncated(address.as_raw(), bytes);
    }

    pub(crate) fn largest_holders(&self) -> Vec<Holder> {
        let mut holders = self.0.lock().holders();
        holders.truncate(LISTED_HOLDERS);
        holders
    }
}

struct NoteFree {
    log: Weak<Mutex<Log>>,
    address: DevicePtr,
    id: u64,
}

impl Drop for NoteFree {
    fn drop(&mut self) {
        if let Some(log) = self.log.upgrade() {
            log.lock().freed(self.address.as_raw(), self.id);
        }
    }
}
