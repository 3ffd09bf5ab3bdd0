//! What stands in for the memory of `cuMemAlloc`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use cuda_core::driver::{Context, Reservation};
use cuda_core::{Buffer, MIB, Result};

use super::account::cap_reached;
use super::charges::Entry;
use super::ledger::read_write;
use super::{ArenaKind, Heap, Owner};
use crate::contexts::{Home, Wait};
use crate::failure::contain_and_tell;
use crate::gpu::Gpu;
use crate::hook::Hook;
use crate::ipc::Import;
use crate::record::Note;
use crate::sleep::turns;
use crate::{lock, tags};

/// As the driver does, requests up to this size share their pages.
const LARGEST_SMALL: usize = MIB;
/// That of the driver's, which textures need.
const ALIGNMENT: usize = 512;
const PAGE: usize = 2 * MIB;
/// A sleep gives memory back in pieces of this size, each as soon as it is saved.
const PIECE: usize = 256 * MIB;

pub(crate) enum Backing {
    /// Mappings of its own.
    Range {
        _range: MappedRange,
    },
    Block {
        _block: ArenaBlock,
    },
    /// The driver's own allocation.
    Driver {
        is_managed: bool,
        _entry: Entry,
    },
    /// Another process's.
    Import(Import),
}

#[derive(Clone, Copy)]
pub(crate) struct LinearInfo {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) home: Home,
    /// The handle of the context that was current.
    pub(crate) context: usize,
    /// Tells it from earlier memory at that address.
    pub(crate) serial: u64,
}

pub(crate) struct Linear {
    pub(crate) info: LinearInfo,
    _note: Option<Note>,
    pub(crate) backing: Backing,
}

pub(crate) struct MappedRange {
    hook: &'static Hook,
    reservation: Reservation,
    mapped: usize,
}

pub(crate) struct ArenaBlock(&'static Heap, Option<Buffer<u8>>);

impl Drop for MappedRange {
    fn drop(&mut self) {
        if self.mapped > 0 {
            let address = self.reservation.address().as_raw();
            // SAFETY: it is dropped once its device is idle, or before it has been given out.
            _ = contain_and_tell(|| unsafe { self.hook.ledger().unmap(address, self.mapped) });
        }
    }
}

impl Drop for ArenaBlock {
    fn drop(&mut self) {
        if self.0.has_ended() {
            std::mem::forget(self.1.take());
        }
    }
}

impl Linear {
    pub(crate) fn new(home: Home, address: u64, bytes: usize, backing: Backing) -> Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let (context, serial) = (Hook::current_context()? as usize, SERIAL.fetch_add(1, Relaxed));
        Ok(Self {
            info: LinearInfo { address, bytes, home, context, serial },
            _note: None,
            backing,
        })
    }

    /// The record has what counts against the cap, so that a cap which is found from it is enough.
    fn noted(self, footprint: usize, site: &dyn Display) -> Self {
        let LinearInfo { home, address, .. } = self.info;
        Self { _note: Note::new(home.gpu, address, footprint, site), ..self }
    }

    /// Whether the hook can back such a request with memory that sleeps.
    pub(crate) fn can_sleep(home: Home, bytes: usize) -> bool {
        home.gpu.granularity.is_some() && (bytes > LARGEST_SMALL || home.created.is_none())
    }

    pub(crate) fn allocate(
        hook: &'static Hook,
        home: Home,
        bytes: usize,
        site: &dyn Display,
    ) -> Result<Self> {
        if bytes > LARGEST_SMALL {
            let range = MappedRange::new(hook, home, bytes)?;
            let (address, footprint) = (range.reservation.address().as_raw(), range.mapped);
            let linear = Self::new(home, address, bytes, Backing::Range { _range: range })?;
            return Ok(linear.noted(footprint, site));
        }
        let heap = home.gpu.heap()?;
        let buffer =
            heap.allocate_unordered(ArenaKind::Linear, bytes.next_multiple_of(ALIGNMENT), site)?;
        let address = buffer.address().as_raw();
        Self::new(home, address, bytes, Backing::Block { _block: ArenaBlock(heap, Some(buffer)) })
    }

    /// Runs `allocate`, which has the driver do so and gives the address, if the cap has room.
    pub(crate) fn of_driver(
        home: Home,
        (bytes, is_managed): (usize, bool),
        site: &dyn Display,
        allocate: impl FnOnce() -> Result<u64>,
    ) -> Result<Self> {
        let unit = if bytes > LARGEST_SMALL { PAGE } else { ALIGNMENT };
        let footprint = bytes.checked_next_multiple_of(unit).ok_or_else(cap_reached)?;
        let mut address = 0;
        let _entry = Entry::paying_for(home, footprint, || allocate().map(|it| address = it))?;
        Ok(Self::new(home, address, bytes, Backing::Driver { is_managed, _entry })?
            .noted(footprint, site))
    }
}

impl MappedRange {
    fn new(hook: &'static Hook, Home { gpu, .. }: Home, bytes: usize) -> Result<Self> {
        let bytes = bytes.checked_next_multiple_of(gpu.granularity.unwrap_or(PAGE));
        let bytes =
            bytes.filter(|&bytes| bytes <= gpu.account.room_alone()).ok_or_else(cap_reached)?;
        if bytes > gpu.device.total_memory()? {
            return Err(cap_reached());
        }
        // SAFETY: addresses belong to no context, so the reservation never uses it.
        let context = unsafe { Context::borrow_raw(&gpu.device, Hook::current_context()?) };
        let reservation = Reservation::reserve(&context, bytes, 0, None)?;
        let start = reservation.address().as_raw();
        let mut range = Self { hook, reservation, mapped: 0 };
        let _turn = turns::share(hook);
        while range.mapped < bytes {
            let (piece, creator) =
                (PIECE.min(bytes - range.mapped), (Owner::Linear, tags::current()));
            let mut ledger = hook.ledger();
            let handle = ledger.create(gpu, piece, gpu.linear_properties(), creator)?;
            let mapped = ledger.map(start + range.mapped as u64, piece, 0, handle);
            ledger.release(handle).and(mapped)?;
            range.mapped += piece;
        }
        hook.ledger().set_access(start, bytes, &[read_write(gpu)])?;
        Ok(range)
    }
}

#[derive(Default)]
pub(crate) struct Linears {
    /// By address.
    live: Mutex<BTreeMap<u64, Linear>>,
    retired: Mutex<Retired>,
}

/// Freed during a capture, which the wait for their device would ruin.
#[derive(Default)]
struct Retired {
    linears: Vec<Linear>,
    added: usize,
}

/// How many have ever been freed during a capture, and how many of those have been given back.
pub(crate) struct Retirements {
    pub(crate) added: usize,
    pub(crate) freed: usize,
}

/// After a fault no work runs, so the memory is freed all the same.
fn free_after(hook: &Hook, wait: &Wait, linears: Vec<Linear>) -> Result<()> {
    let can_reach =
        |gpu: &&Gpu| gpu.reaches_peers() || linears.iter().any(|it| it.info.home.gpu.is(gpu));
    hook.used_gpus().filter(can_reach).try_for_each(|gpu| wait.for_work_on(gpu))
}

impl Linears {
    pub(crate) fn live(&self) -> MutexGuard<'_, BTreeMap<u64, Linear>> {
        lock(&self.live)
    }

    /// Returns its address.
    pub(crate) fn insert(&self, linear: Linear) -> u64 {
        let address = linear.info.address;
        self.live().insert(address, linear);
        address
    }

    /// The allocation that has that byte, unless it is the driver's own.
    pub(crate) fn around(&self, address: u64) -> Option<LinearInfo> {
        let live = self.live();
        let (start, linear) = live.range(..=address).next_back()?;
        let is_ours = !matches!(linear.backing, Backing::Driver { .. });
        (is_ours && address - start < linear.info.bytes as u64).then_some(linear.info)
    }

    /// Frees it once all work is over, as `cuMemFree` does.
    pub(crate) fn free(&self, hook: &'static Hook, linear: Linear) -> Result<()> {
        hook.contexts.let_the_queue_go_first();
        let Some(wait) = hook.begin_wait() else {
            let mut retired = lock(&self.retired);
            retired.added += 1;
            retired.linears.push(linear);
            return Ok(());
        };
        free_after(hook, &wait, vec![linear]).and(self.free_retired(hook))
    }

    pub(crate) fn retirements(&self) -> Retirements {
        let retired = lock(&self.retired);
        Retirements { added: retired.added, freed: retired.added - retired.linears.len() }
    }

    /// Does nothing while a capture is open.
    pub(crate) fn free_retired(&self, hook: &'static Hook) -> Result<()> {
        // The lock is kept, so that a thread that finds none left can count on their room.
        let mut retired = lock(&self.retired);
        match (!retired.linears.is_empty()).then(|| hook.begin_wait()).flatten() {
            Some(wait) => free_after(hook, &wait, std::mem::take(&mut retired.linears)),
            None => Ok(()),
        }
    }

    /// Frees those of a context that has ended.
    pub(crate) fn remove_all_in(&self, home: Home) {
        let mut ended =
            Vec::from_iter(lock(&self.retired).linears.extract_if(.., |it| it.info.home == home));
        let mut live = self.live();
        let (gone, kept): (BTreeMap<_, _>, _) =
            std::mem::take(&mut *live).into_iter().partition(|(_, it)| it.info.home == home);
        *live = kept;
        drop(live);
        ended.extend(gone.into_values());
    }
}
