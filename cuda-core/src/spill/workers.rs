//! The threads that read and write the file and pin memory ahead, so that no task blocks for those.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use super::builder::copy_stream;
use super::entry::Saved;
use super::file::{Extent, Scratch, SpillFile};
use super::moving::Moving;
use super::table::Table;
use crate::alloc::PinnedCache;
use crate::base::{ErrorKind, Result, slow_path};
use crate::context::{Blocking, Teardown};
use crate::memory::Buffer;
use crate::runtime::{Device, Stream};

pub(super) enum Job {
    Write(Arc<SpillFile>, Arc<Table>, Vec<(Moving, Extent)>),
    /// Into a buffer on the device.
    Read(Arc<SpillFile>, Moving, Buffer<u8>),
    /// Until that much is idle. It clears the flag if it succeeds.
    Pin(PinnedCache, usize, Arc<AtomicBool>),
}

/// Dropping it waits for the jobs that have been sent.
pub(super) struct Workers {
    /// Taken by the drop.
    jobs: Option<Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
}

impl Teardown for Workers {
    const DISTURBS_CAPTURES: bool = false;

    /// A job may be waiting for any stream.
    fn blocking(&self) -> Blocking {
        Blocking::OnDevice
    }
}

struct Worker {
    stream: Stream,
    scratch: Scratch,
}

impl Workers {
    pub(super) fn start(device: &Device, count: usize) -> Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let queue = Arc::new(Mutex::new(queue));
        let mut workers = Self { jobs: Some(jobs), threads: Vec::new() };
        for _ in 0..count {
            let worker = Worker { stream: copy_stream(device)?, scratch: Scratch::default() };
            let queue = queue.clone();
            let thread = thread::Builder::new().name("ferrule-spill".into());
            workers.threads.push(thread.spawn(move || worker.serve(&queue))?);
        }
        Ok(workers)
    }

    pub(super) fn send(&self, job: Job) {
        let jobs = self.jobs.as_ref().expect("only the drop takes the sender");
        jobs.send(job).expect("the threads last as long as the sender");
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.jobs = None;
        for thread in self.threads.drain(..) {
            // A waker that runs on one of them may drop the store.
            if thread.thread().id() != thread::current().id() {
                _ = thread.join();
            }
        }
    }
}

impl Worker {
    fn serve(mut self, queue: &Mutex<Receiver<Job>>) {
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
        while let Ok(job) = next() {
            // A waker or a subscriber may panic. The moves end as they are dropped.
            _ = catch_unwind(AssertUnwindSafe(|| match job {
                Job::Write(file, table, writes) => self.write(&file, &table, writes),
                Job::Read(file, moving, target) => self.read(&file, moving, target),
                Job::Pin(cache, bytes, is_pinning) => {
                    is_pinning.store(cache.prefill(bytes).is_err(), Relaxed);
                }
            }));
        }
    }

    fn write(&mut self, file: &SpillFile, table: &Table, writes: Vec<(Moving, Extent)>) {
        let (moves, extents): (Vec<Moving>, Vec<Extent>) = writes.into_iter().unzip();
        let bytes: usize = moves.iter().map(|moving| moving.bytes).sum();
        let _span = slow_path!("spill to disk", bytes = bytes);
        let written = file.write(&mut self.scratch, extents, |index, range, into| {
            match (&moves[index].saved, &moves[index].on_device) {
                (Some(Saved::Pinned(source)), _) => {
                    await_flag_holds(&self.stream, source)?;
                    into.copy_from_slice(&source.host_slice()?[range])
                }
                (_, Some(source)) => {
                    await_flag_holds(&self.stream, source)?;
                    self.stream.download_into(source.slice(range)?, into)?
                }
                _ => unreachable!("what is written is in pinned memory or on the device"),
            }
            Ok(())
        });
        match written {
            Ok(records) => {
                for (moving, record) in moves.into_iter().zip(records) {
                    moving.finish_saving(Some(Saved::Disk(Arc::new(record))));
                }
            }
            // The disk is not at fault. Whoever needs the room finds the buffer asleep when it tries again.
            Err(error) if error.kind() == ErrorKind::Asleep => {}
            Err(error) => {
                if let Ok(mut entries) = table.lock() {
                    entries.stats.failed_writes += 1;
                    entries.last_failed_write = Some(Arc::new(error));
                }
            }
        }
    }

    fn read(&mut self, file: &SpillFile, moving: Moving, mut target: Buffer<u8>) {
        let Some(Saved::Disk(record)) = &moving.saved else { return };
        let _span = slow_path!("unspill from disk", bytes = moving.bytes);
        let read = file.read(&mut self.scratch, record, |range, bytes| {
            self.stream.upload_into(bytes, target.slice_mut(range)?)
        });
        match read {
            Ok(()) => moving.finish_loading(target),
            Err(error) => {
                drop(target);
                moving.fail_loading(error);
            }
        }
    }
}

/// Call before `stream`'s thread reads `source`. The thread that needs the room may be the one that is to
/// store a flag's value.
fn await_flag_holds(stream: &Stream, source: &Buffer<u8>) -> Result<()> {
    let entered = &stream.gpu().enter()?;
    let writes = source.allocation().resource().last_writes();
    let mut work = writes.into_iter().chain([stream.timeline().ticket()]);
    work.try_for_each(|work| work.await_flag_holds(entered, "spilling to the file"))
}
