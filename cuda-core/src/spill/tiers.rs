//! Saving evicted buffers: in pinned memory if that has room, or else in the file.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Store;
use super::entry::{List, Order, Saved};
use super::evict::BATCH_BYTES;
use super::file::{Extent, SpillFile};
use super::moving::{Moving, Route};
use super::table::first_of;
use super::workers::Job;
use crate::base::{Error, ErrorKind, KIB, MIB, Result, slow_path};
use crate::context::Entered;
use crate::memory::{Buffer, MemoryResource};
use crate::runtime::Stream;

/// A store that holds less pins only as it must.
const LEAST_TO_PIN_AHEAD: usize = 64 * MIB;
const MOST_PINNED_AHEAD: usize = 256 * MIB;

/// What became of some victims. Those that were neither freed nor sent to the file are as they were.
#[derive(Default)]
pub(super) struct Saving {
    pub(super) freed: usize,
    pub(super) obstacle: Option<Obstacle>,
}

pub(super) enum Obstacle {
    /// Pinned memory is being emptied into the file.
    Demoting,
    Full(Error),
    Failed(Error),
}

impl Obstacle {
    /// Whether the end of a worker's job could clear it.
    pub(super) fn may_pass(&self) -> bool {
        !matches!(self, Self::Failed(_))
    }

    /// With the workers idle, it is `Ok` if another try is worth making.
    pub(super) fn into_result(self) -> Result<()> {
        match self {
            Self::Demoting => Ok(()),
            Self::Full(error) | Self::Failed(error) => Err(error),
        }
    }
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Where each victim of a batch is going.
#[derive(Default)]
struct Plan {
    /// Those that need no copy have left already.
    freed: usize,
    ready: Vec<(Moving, Buffer<u8>)>,
    late: Vec<(Moving, Buffer<u8>)>,
    /// The bytes of both.
    pinned: usize,
    to_disk: Vec<(Moving, Extent)>,
}

impl Store {
    pub(super) fn save(&self, victims: Vec<Moving>) -> Saving {
        let bytes: usize = victims.iter().map(|victim| victim.bytes).sum();
        let _span = slow_path!("spill", bytes = bytes);
        let mut plan = Plan::default();
        let planned = self.to_host.gpu().enter().map_err(Obstacle::from).and_then(|entered| {
            victims.into_iter().try_for_each(|victim| self.plan(&entered, victim, &mut plan))
        });
        let mut saving = Saving { freed: plan.freed, obstacle: planned.err() };
        for (stream, batch) in [(&self.to_host, plan.ready), (&self.late, plan.late)] {
            match copy_out(stream, batch) {
                Ok(bytes) => saving.freed += bytes,
                Err(error) => saving.obstacle = Some(Obstacle::Failed(error)),
            }
        }
        self.write(plan.to_disk);
        if plan.pinned > 0 {
            self.pin_ahead(plan.pinned);
            self.demote_ahead();
        }
        saving
    }

    fn plan(&self, entered: &Entered, mut victim: Moving, plan: &mut Plan) -> Result<(), Obstacle> {
        let source = victim.on_device.as_ref().map(|buffer| buffer.allocation().resource());
        // There is nothing to copy if a sleep has discarded the contents, either.
        let Some(source) = source.filter(|source| victim.saved.is_none() && !source.is_lost())
        else {
            plan.freed += victim.bytes;
            victim.finish_saving(None);
            return Ok(());
        };
        // A worker would find that out too late for the request to turn to other buffers.
        if source.is_asleep() {
            let problem = "a buffer that has to be spilled is asleep; wake its arena first";
            return Err(Error::of(ErrorKind::Asleep, problem).into());
        }
        let writes = source.last_writes();
        victim.dependencies.extend(writes.iter().flat_map(|write| write.dependencies()));
        let refusal = match self.take_pinned(victim.bytes, plan.pinned) {
            Ok(target) => {
                plan.pinned += victim.bytes;
                let is_late = writes.iter().any(|write| write.is_pending(entered));
                if is_late { &mut plan.late } else { &mut plan.ready }.push((victim, target));
                return Ok(());
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
            Err(error) => return Err(error.into()),
        };
        let Some(file) = &self.file else { return Err(Obstacle::Full(refusal)) };
        if victim.bytes <= self.pinned_cap && self.demote_for(victim.order, victim.bytes)? {
            return Err(Obstacle::Demoting);
        }
        let extent = self.take_extent(file, victim.bytes).map_err(Obstacle::Full)?;
        plan.to_disk.push((victim, extent));
        Ok(())
    }

    /// Drops spare copies as it must. The table has yet to count the `planned` bytes.
    fn take_pinned(&self, bytes: usize, planned: usize) -> Result<Buffer<u8>> {
        let size = NonZeroUsize::new(bytes).expect("an empty buffer is never evicted");
        loop {
            // The cache's own refusal costs a diagnosis, and calls the user's hook.
            let held = self.table.lock()?.stats.pinned + planned;
            let outcome = if held + bytes <= self.pinned_cap {
                self.pinned.allocate(&self.to_host, size)
            } else {
                Err(pinned_is_full(bytes, held, self.pinned_cap))
            };
            let is_short = outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::OutOfMemory);
            if !(is_short && bytes <= self.pinned_cap && self.drop_spare(List::SparePinned, bytes))
            {
                return Buffer::from_allocation(outcome?, bytes);
            }
        }
    }

    fn take_extent(&self, file: &SpillFile, bytes: usize) -> Result<Extent> {
        loop {
            let outcome = file.allocate(bytes);
            if outcome.is_ok() || !self.drop_spare(List::SpareOnDisk, bytes) {
                return outcome;
            }
        }
    }

    /// Says whether there were any.
    fn drop_spare(&self, list: List, bytes: usize) -> bool {
        let spare = self.table.lock().map(|mut entries| entries.take_spare(list, bytes));
        spare.is_ok_and(|spare| !spare.is_empty())
    }

    /// Sends what ranks below a victim to the file, to make room for it. Says whether any is on its way.
    fn demote_for(&self, victim: Order, bytes: usize) -> Result<bool> {
        let demoting = self.table.lock()?.demoting;
        Ok(self.demote(bytes.saturating_sub(demoting), Some(victim)) > 0 || demoting > 0)
    }

    /// Pinning is slower than PCIe, so a worker does it beside the copies. After a failure, that is left
    /// to the requests.
    fn pin_ahead(&self, batch: usize) {
        let usage = self.pinned.known_usage();
        let idle = usage.cached + usage.awaiting_free;
        // Whole batches like the last, since a buffer cannot span two slabs.
        let batch = batch.next_multiple_of(4 * KIB);
        let slab = (usage.live / 4).min(MOST_PINNED_AHEAD) / batch * batch;
        // The last of the cap is left to the requests, which know what sizes they need.
        let has_room = self.pinned_cap - (usage.live + idle) >= 3 * slab;
        if usage.live >= LEAST_TO_PIN_AHEAD
            && idle < 2 * slab
            && has_room
            && !self.is_pinning.swap(true, Relaxed)
        {
            let job = Job::Pin(self.pinned.clone(), usage.cached + slab, self.is_pinning.clone());
            self.workers.send(job);
        }
    }

    /// Restores the pinned memory's headroom. Spare copies count as free.
    fn demote_ahead(&self) {
        let Some(Ok(entries)) = self.file.as_ref().map(|_| self.table.lock()) else { return };
        let kept = entries.stats.pinned.saturating_sub(entries.demoting);
        drop(entries);
        let mut excess = kept.saturating_sub(self.pinned_cap - self.headroom_of(self.pinned_cap));
        if excess > 0 && !self.drop_spare(List::SparePinned, excess) {
            while let sent @ 1.. = self.demote(excess.min(BATCH_BYTES), None) {
                excess = excess.saturating_sub(sent);
            }
        }
    }

    /// Starts writing about `bytes` of pinned memory to the file, and says how many it has.
    fn demote(&self, bytes: usize, below: Option<Order>) -> usize {
        let (Some(file), Ok(mut entries)) = (&self.file, self.table.lock()) else { return 0 };
        let listed = entries.members(List::Demotable);
        let ids = first_of(listed.take_while(|it| below.is_none_or(|last| it.order < last)), bytes);
        let begin = |id| Moving::begin(&self.table, &mut entries, id, |_| Route::Down);
        let victims = Vec::from_iter(ids.into_iter().map(begin));
        drop(entries);
        let place = |victim: Moving| {
            let extent = self.take_extent(file, victim.bytes).ok()?;
            Some((victim, extent))
        };
        let writes = Vec::from_iter(victims.into_iter().map_while(place));
        let sent = writes.iter().map(|(victim, _)| victim.bytes).sum();
        self.write(writes);
        sent
    }

    fn write(&self, mut writes: Vec<(Moving, Extent)>) {
        if let Some(file) = self.file.as_ref().filter(|_| !writes.is_empty()) {
            for (moving, _) in &mut writes {
                moving.hand_to_workers();
            }
            self.workers.send(Job::Write(file.clone(), self.table.clone(), writes));
        }
    }
}

/// Queues the copies, and lets go of the device's memory. Its resource reuses that after them.
fn copy_out(stream: &Stream, mut batch: Vec<(Moving, Buffer<u8>)>) -> Result<usize> {
    if batch.is_empty() {
        return Ok(0);
    }
    let pairs =
        batch.iter_mut().filter_map(|(victim, to)| Some((victim.on_device.as_deref()?, to)));
    stream.copy_batch(pairs)?;
    let mut freed = 0;
    for (victim, copy) in batch {
        freed += victim.bytes;
        victim.finish_saving(Some(Saved::Pinned(Arc::new(copy))));
    }
    Ok(freed)
}

fn pinned_is_full(bytes: usize, held: usize, cap: usize) -> Error {
    let problem = format!(
        "out of memory: a buffer of {bytes} bytes cannot be spilled, as the store holds {held} of its \
         {cap} bytes of pinned memory; raise `pinned`, or give the store a `directory`"
    );
    Error::of(ErrorKind::OutOfMemory, problem)
}
