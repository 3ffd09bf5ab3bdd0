//! An array's memory, which it gives up in a sleep while its textures stay valid.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use cuda_driver::{
    Array, ArrayLayout, ArrayLevel, ArrayRegion, DevicePtr, PhysicalMemory, PhysicalProperties,
};

use super::Keep;
use super::backup::{PIECE, on_own_stream};
use super::saved::Storage;
use crate::backing::{GRAIN, Staging, with_room_for};
use crate::base::{Error, MemoryHolder, Mutex, Rank, Result};
use crate::context::{Account, DeviceState, Entered, Need, Queue};

pub(crate) const ARRAY: &str = "an array";

/// One level, with the layout of that level alone.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Level {
    pub(crate) raw: ArrayLevel,
    pub(crate) layout: ArrayLayout,
}

impl Level {
    /// The size of its texels, packed.
    pub(crate) fn bytes(&self) -> usize {
        self.layout.copy_size().iter().product()
    }

    pub(crate) fn whole(&self) -> ArrayRegion {
        ArrayRegion { level: self.raw, start: [0; 3], size: self.layout.copy_size() }
    }

    /// The largest box whose packed bytes are the first of `bytes`.
    fn first_region(&self, bytes: Range<usize>) -> ArrayRegion {
        let [width, height, _] = self.layout.copy_size();
        let slice = width * height;
        let start = [bytes.start % width, bytes.start / width % height, bytes.start / slice];
        let left = bytes.len();
        let size = if start[0] > 0 || left < width {
            [left.min(width - start[0]), 1, 1]
        } else if start[1] > 0 || left < slice {
            [width, (left / width).min(height - start[1]), 1]
        } else {
            [width, height, left / slice]
        };
        ArrayRegion { level: self.raw, start, size }
    }
}

/// An array, and the memory behind it.
pub(crate) struct ArrayMemory {
    pub(crate) raw: Array,
    pub(crate) levels: Vec<Level>,
    /// `None` if the memory is the driver's.
    pages: Option<Mutex<Pages>>,
    pub(crate) bytes: usize,
    account: Arc<Account>,
}

#[derive(Default)]
struct Pages {
    memory: Option<PhysicalMemory>,
    is_mapped: bool,
    /// The packed texels of each level in turn, cut anywhere between two of them.
    saved: Arc<Vec<HostPiece>>,
}

struct HostPiece {
    address: DevicePtr,
    bytes: usize,
    _storage: Storage,
}

pub(crate) fn tile_pool(gpu: &DeviceState) -> PhysicalProperties {
    PhysicalProperties::new(gpu.location()).tile_pool()
}

impl ArrayMemory {
    /// For an array that has `bytes` of the driver's.
    pub(crate) fn resident(
        gpu: &DeviceState,
        raw: Array,
        layout: ArrayLayout,
        bytes: usize,
    ) -> Result<Self> {
        let level = |index| Ok(Level { raw: raw.level(index)?, layout: layout.level(index) });
        let levels = (0..layout.levels).map(level).collect::<Result<_>>()?;
        let account = gpu.open_account(MemoryHolder::of_bytes(ARRAY, bytes));
        Ok(Self { raw, levels, pages: None, bytes, account })
    }

    /// For an unmapped array that needs `bytes`. It has none until [`ArrayMemory::remap`].
    pub(crate) fn unmapped(
        gpu: &DeviceState,
        raw: Array,
        layout: ArrayLayout,
        bytes: usize,
    ) -> Result<Self> {
        let pages = Some(Mutex::new(Rank::Owner, Pages::default()));
        Ok(Self { pages, bytes, ..Self::resident(gpu, raw, layout, 0)? })
    }

    pub(crate) fn can_sleep(&self) -> bool {
        self.pages.is_some()
    }

    /// One thread at a time calls this. It holds no lock during `change`, which waits.
    fn change_pages(&self, change: impl FnOnce(&mut Pages) -> Result<()>) -> Result<()> {
        let Some(lock) = &self.pages else { return Ok(()) };
        let mut pages = std::mem::take(&mut *lock.lock());
        let outcome = change(&mut pages);
        self.account.set(if pages.memory.is_some() { self.bytes } else { 0 });
        *lock.lock() = pages;
        outcome
    }

    /// No work uses the array.
    pub(crate) fn save(&self, entered: &Entered, staging: &Staging, keep: Keep<'_>) -> Result<()> {
        self.change_pages(|pages| {
            let bytes = self.levels.iter().map(Level::bytes).sum();
            let (saved, _claim) = match keep {
                Keep::Nothing => return Ok(()),
                Keep::Pageable => {
                    let claim =
                        staging.gpu().claim_host_memory_for(entered, "a sleep's backup", bytes)?;
                    (vec![HostPiece::pageable(bytes)?], Some(claim))
                }
                Keep::In(store) if store.gpu().driver() != staging.gpu().driver() => {
                    let problem = "the backup and the array belong to different drivers";
                    return Err(Error::invalid(problem));
                }
                Keep::In(store) => (HostPiece::pinned(entered, store, bytes)?, None),
            };
            let saved = Arc::new(saved);
            // SAFETY: the array is mapped, and the host memory is new.
            self.copy_all(entered, staging, &saved, |queue, region, host| unsafe {
                queue.raw().copy_from_array(region, host)
            })?;
            pages.saved = saved;
            Ok(())
        })
    }

    /// No work uses the array, and none can begin.
    pub(crate) fn unmap(&self, entered: &Entered, staging: &Staging) -> Result<()> {
        self.change_pages(|pages| {
            on_own_stream(entered, staging, |queue| {
                // SAFETY: the array is idle, and stays so.
                unsafe { queue.raw().map_array(&self.raw, None)? };
                pages.is_mapped = false;
                Ok(())
            })??;
            pages.memory = None;
            Ok(())
        })
    }

    /// Gives the array memory, with what was saved. After a failure, the next call does the rest.
    pub(crate) fn remap(&self, entered: &Entered, staging: &Staging) -> Result<()> {
        let gpu = staging.gpu();
        self.change_pages(|pages| {
            if pages.memory.is_none() {
                let need = Need { purpose: ARRAY, bytes: self.bytes };
                let create = |it: &_| PhysicalMemory::create(it, self.bytes, &tile_pool(gpu));
                pages.memory = Some(gpu.with_recovery(need, create)?);
            }
            if !pages.is_mapped {
                on_own_stream(entered, staging, |queue| {
                    // SAFETY: the memory is large enough, and is dropped after the array or an unmap.
                    unsafe { queue.raw().map_array(&self.raw, pages.memory.as_ref())? };
                    pages.is_mapped = true;
                    Ok(())
                })??;
            }
            // SAFETY: the array is mapped, and nothing else uses it yet.
            self.copy_all(entered, staging, &pages.saved, |queue, region, host| unsafe {
                queue.raw().copy_to_array(host, region)
            })?;
            pages.saved = Arc::default();
            Ok(())
        })
    }

    /// Queues `copy` for each box and its place on the host, and waits for them.
    fn copy_all(
        &self,
        entered: &Entered,
        staging: &Staging,
        saved: &Arc<Vec<HostPiece>>,
        copy: impl Fn(&Queue, ArrayRegion, DevicePtr) -> cuda_driver::Result<()>,
    ) -> Result<()> {
        if saved.is_empty() {
            return Ok(());
        }
        let copies = |queue: &Queue| {
            let mut levels = self.levels.iter().peekable();
            let mut in_level = 0;
            for piece in saved.iter() {
                let mut in_piece = 0;
                while let Some(level) = levels.peek().filter(|_| in_piece < piece.bytes) {
                    let end = level.bytes().min(in_level + piece.bytes - in_piece);
                    let region = level.first_region(in_level..end);
                    copy(queue, region, piece.address.byte_add(in_piece))?;
                    let bytes: usize = region.size.iter().product();
                    in_piece += bytes;
                    in_level += bytes;
                    if in_level == level.bytes() {
                        levels.next();
                        in_level = 0;
                    }
                }
            }
            Ok(())
        };
        on_own_stream(entered, staging, copies).inspect_err(|_| std::mem::forget(saved.clone()))?
    }
}

impl HostPiece {
    fn pageable(bytes: usize) -> Result<Self> {
        let mut vector = with_room_for::<u8>(bytes)?;
        let address = DevicePtr::from_raw(vector.as_mut_ptr().expose_provenance() as u64);
        Ok(Self { address, bytes, _storage: Storage::Pageable(vector) })
    }

    fn pinned(entered: &Entered, store: &super::BackupStore, bytes: usize) -> Result<Vec<Self>> {
        let mut to_come = bytes.next_multiple_of(GRAIN);
        store.with_room_for(entered, to_come, || {
            let mut pieces = Vec::new();
            while to_come > 0 {
                let lease = store.slabs()?.obtain_part(entered, to_come.min(PIECE), to_come)?;
                let address = lease.address();
                let bytes = lease.bytes();
                to_come -= bytes;
                pieces.push(Self { address, bytes, _storage: Storage::Pinned(lease) });
            }
            Ok(pieces)
        })
    }
}
