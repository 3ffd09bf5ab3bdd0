//! Host memory for what sleeps. It is kept pinned for the next time.
//!
//! `cuda-core`'s pinned memory does not serve here. This outlives any context, and is unpinned with
//! its contents in place for the driver's checkpoint.

use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use cuda_core::driver::sys::CUcontext;
use cuda_core::driver::{Context, HostRegistration, RegisterFlags};
use cuda_core::{Driver, Error, ErrorKind, MIB, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::process::without_signals;

const SLAB: usize = 32 * MIB;
const PINNING_THREADS: usize = 8;

static HOST_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The size of the backup. Reading it does not wait for a sleep.
pub(crate) fn host_bytes() -> usize {
    HOST_BYTES.load(Relaxed)
}

/// One run of offsets, over slabs that need not be adjacent.
#[derive(Default)]
pub(super) struct Backup(Vec<Slab>);

struct Slab {
    start: NonNull<u8>,
    is_touched: bool,
    pin: Option<HostRegistration>,
}

// SAFETY: it owns its memory.
unsafe impl Send for Slab {}

impl Slab {
    fn new() -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new. The advice is only that, and a forked child has no use for it.
        let start = unsafe {
            let start = mmap_anonymous(std::ptr::null_mut(), SLAB, protection, MapFlags::PRIVATE);
            let start = start.ok().and_then(NonNull::new).ok_or_else(|| host_is_full(SLAB))?;
            _ = madvise(start.as_ptr(), SLAB, Advice::LinuxHugepage);
            _ = madvise(start.as_ptr(), SLAB, Advice::LinuxDontFork);
            start.cast()
        };
        HOST_BYTES.fetch_add(SLAB, Relaxed);
        Ok(Self { start, is_touched: false, pin: None })
    }

    /// Memory that cannot be pinned is only slower.
    fn pin(&mut self, context: &Context) {
        // The driver would fault the pages in under a lock of its own.
        if !std::mem::replace(&mut self.is_touched, true) {
            for offset in (0..SLAB).step_by(rustix::param::page_size()) {
                // SAFETY: it is within the slab, which holds nothing yet.
                unsafe { self.start.add(offset).write_volatile(0) };
            }
        }
        let (start, flags) = (self.start.as_ptr(), RegisterFlags::PORTABLE);
        // SAFETY: the slab drops its registration first.
        self.pin = unsafe { HostRegistration::register(context, start, SLAB, flags) }.ok();
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        self.pin = None;
        // SAFETY: the mapping is ours, and no copy is using it.
        _ = unsafe { munmap(self.start.as_ptr().cast(), SLAB) };
        HOST_BYTES.fetch_sub(SLAB, Relaxed);
    }
}

fn host_is_full(bytes: usize) -> Error {
    let message =
        format!("the host has no room for {} MiB more of saved memory", bytes.div_ceil(MIB));
    Error::new(ErrorKind::OutOfMemory, message)
}

impl Backup {
    /// Makes it hold `bytes`, and not much more. Its contents are lost.
    pub(super) fn resize(&mut self, driver: &Driver, bytes: usize) -> Result<()> {
        let slabs = bytes.div_ceil(SLAB);
        if slabs < self.0.len() / 2 {
            self.0.truncate(slabs);
        }
        let more = slabs.saturating_sub(self.0.len());
        // Linux would grant it, and then kill the process.
        if more > 0 && driver.host_memory().is_some_and(|host| host.allowed < more * SLAB) {
            return Err(host_is_full(more * SLAB));
        }
        self.0.extend((0..more).map(|_| Slab::new()).collect::<Result<Vec<_>>>()?);
        Ok(())
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn pin(&mut self, context: &Context) {
        let slabs = Vec::from_iter(self.0.iter_mut().filter(|slab| slab.pin.is_none()));
        on_threads(slabs, |slab| slab.pin(context));
    }

    pub(super) fn unpin(&mut self) {
        let slabs = Vec::from_iter(self.0.iter_mut().filter(|slab| slab.pin.is_some()));
        on_threads(slabs, |slab| slab.pin = None);
    }

    /// A context unpins what it has pinned as it ends.
    pub(super) fn forget_pins_of(&mut self, context: CUcontext) {
        for slab in &mut self.0 {
            std::mem::forget(slab.pin.take_if(|pin| pin.context().as_raw() == context));
        }
    }

    /// The pieces of a run of offsets: how far into the run each is, its memory and its size.
    pub(super) fn pieces(
        &self,
        offset: usize,
        bytes: usize,
    ) -> impl Iterator<Item = (usize, *mut u8, usize)> {
        (offset / SLAB..(offset + bytes).div_ceil(SLAB)).map(move |index| {
            let (from, to) = (offset.max(index * SLAB), (offset + bytes).min((index + 1) * SLAB));
            (from - offset, self.0[index].start.as_ptr().wrapping_add(from % SLAB), to - from)
        })
    }
}

fn on_threads(slabs: Vec<&mut Slab>, work: impl Fn(&mut Slab) + Sync) {
    let helpers = slabs.len().min(PINNING_THREADS).saturating_sub(1);
    let left = std::sync::Mutex::new(slabs.into_iter());
    let next = || crate::lock(&left).next();
    let take_all = || {
        while let Some(slab) = next() {
            work(slab);
        }
    };
    thread::scope(|scope| {
        for _ in 0..helpers {
            _ = without_signals(|| thread::Builder::new().spawn_scoped(scope, take_all));
        }
        take_all();
    });
}
