//! An array's memory. A sleep destroys the driver's array, or unmaps one that is remappable.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use cuda_driver::{
    Array, ArrayLayout, ArrayLevel, ArrayRegion, DevicePtr, PhysicalMemory, PhysicalProperties,
    TextureSource,
};

use super::Keep;
use super::backup::{PIECE, on_own_stream};
use super::saved::Storage;
use crate::backing::{GRAIN, Staging, with_room_for};
use crate::base::{Error, ErrorKind, MemoryHolder, Mutex, Rank, Result};
use crate::context::{Account, DeviceState, Entered, Need, Queue};
use crate::memory::Blocked;

pub(crate) const ARRAY: &str = "an array";
pub(crate) const ARRAY_ASLEEP: Blocked =
    Blocked(ErrorKind::Asleep, "the array is asleep; wake it first");

/// One level, with the layout of that level alone.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Level {
    /// `None` while a sleep has destroyed the array.
    pub(crate) raw: Option<ArrayLevel>,
    pub(crate) layout: ArrayLayout,
}

impl Level {
    /// The size of its texels, packed.
    pub(crate) fn bytes(&self) -> usize {
        self.layout.copy_size().iter().product()
    }

    pub(crate) fn handle(&self) -> Result<ArrayLevel> {
        Ok(self.raw.ok_or(ARRAY_ASLEEP)?)
    }

    pub(crate) fn whole(&self) -> Result<ArrayRegion> {
        self.first_region(0..self.bytes())
    }

    /// The largest box whose packed bytes are the first of `bytes`.
    fn first_region(&self, bytes: Range<usize>) -> Result<ArrayRegion> {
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
        Ok(ArrayRegion { level: self.handle()?, start, size })
    }
}

/// The driver's names for an array. They last until its next sleep or wake.
#[derive(Clone)]
pub(crate) struct Handles {
    pub(crate) source: Option<TextureSource>,
    pub(crate) levels: Vec<Level>,
}

/// An array, and the memory behind it.
pub(crate) struct ArrayMemory {
    layout: ArrayLayout,
    pub(crate) bytes: usize,
    /// Whether the memory is ours, and not the driver's.
    pub(crate) is_remappable: bool,
    state: Mutex<State>,
    account: Arc<Account>,
}

#[derive(Default)]
struct State {
    raw: Option<Array>,
    levels: Vec<ArrayLevel>,
    /// Only a remappable array has any. It comes after `raw`, which it must outlive.
    pages: Option<PhysicalMemory>,
    has_memory: bool,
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
    /// It has no memory until [`ArrayMemory::remap`], and then `bytes`. A remappable array is given as
    /// `unmapped`.
    pub(crate) fn new(
        gpu: &DeviceState,
        layout: ArrayLayout,
        bytes: usize,
        unmapped: Option<Array>,
    ) -> Self {
        Self {
            layout,
            bytes,
            is_remappable: unmapped.is_some(),
            state: Mutex::new(Rank::Owner, State { raw: unmapped, ..State::default() }),
            account: gpu.open_account(MemoryHolder::of_bytes(ARRAY, 0)),
        }
    }

    /// The size of all its texels, packed. The driver has accepted the layout.
    pub(crate) fn packed_bytes(&self) -> usize {
        self.levels(&[]).map(|level| level.bytes()).sum()
    }

    pub(crate) fn handles(&self) -> Handles {
        let state = self.state.lock();
        let source = state.raw.as_ref().map(Array::as_source);
        Handles { source, levels: self.levels(&state.levels).collect() }
    }

    fn levels(&self, raw: &[ArrayLevel]) -> impl Iterator<Item = Level> {
        let level = |index| Level {
            raw: raw.get(index as usize).copied(),
            layout: self.layout.level(index),
        };
        (0..self.layout.levels).map(level)
    }

    /// One thread at a time calls this. It holds no lock during `change`, which waits.
    fn change_state(&self, change: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        let mut state = std::mem::take(&mut *self.state.lock());
        let outcome = change(&mut state);
        self.account.set(if state.has_memory || state.pages.is_some() { self.bytes } else { 0 });
        *self.state.lock() = state;
        outcome
    }

    /// No work uses the array.
    pub(crate) fn save(&self, entered: &Entered, staging: &Staging, keep: Keep<'_>) -> Result<()> {
        self.change_state(|state| {
            let bytes = self.packed_bytes();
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
            // SAFETY: the array has memory, and the host's is new.
            self.copy_all(entered, staging, &state.levels, &saved, |queue, region, host| unsafe {
                queue.raw().copy_from_array(region, host)
            })?;
            state.saved = saved;
            Ok(())
        })
    }

    /// No work uses the array, and none can begin. Unless it is remappable, nothing has its handles.
    pub(crate) fn unmap(&self, entered: &Entered, staging: &Staging) -> Result<()> {
        self.change_state(|state| {
            let Some(raw) = state.raw.as_ref().filter(|_| self.is_remappable) else {
                state.levels.clear();
                state.has_memory = false;
                state.raw = None;
                return Ok(());
            };
            on_own_stream(entered, staging, |queue| {
                // SAFETY: the array is idle, and stays so.
                unsafe { queue.raw().map_array(raw, None)? };
                state.has_memory = false;
                Ok(())
            })??;
            state.pages = None;
            Ok(())
        })
    }

    /// Gives the array memory, with what was saved. After a failure, the next call does the rest.
    pub(crate) fn remap(&self, entered: &Entered, staging: &Staging) -> Result<()> {
        let gpu = staging.gpu();
        let need = Need { purpose: ARRAY, bytes: self.bytes };
        self.change_state(|state| {
            let raw = match &mut state.raw {
                Some(raw) => raw,
                missing => {
                    let raw = gpu.with_recovery(need, |it| Array::create(it, self.layout))?;
                    state.has_memory = true;
                    missing.insert(raw)
                }
            };
            if state.levels.is_empty() {
                let levels = (0..self.layout.levels).map(|index| raw.level(index));
                state.levels = levels.collect::<Result<_, _>>()?;
            }
            if !state.has_memory {
                if state.pages.is_none() {
                    let create = |it: &_| PhysicalMemory::create(it, self.bytes, &tile_pool(gpu));
                    state.pages = Some(gpu.with_recovery(need, create)?);
                }
                on_own_stream(entered, staging, |queue| {
                    // SAFETY: the memory is large enough, and is dropped after the array or an unmap.
                    unsafe { queue.raw().map_array(raw, state.pages.as_ref())? };
                    state.has_memory = true;
                    Ok(())
                })??;
            }
            // SAFETY: the array has memory, and nothing else uses it yet.
            let copy =
                |queue: &Queue, region, host| unsafe { queue.raw().copy_to_array(host, region) };
            self.copy_all(entered, staging, &state.levels, &state.saved, copy)?;
            state.saved = Arc::default();
            Ok(())
        })
    }

    /// Queues `copy` for each box and its place on the host, and waits for them.
    fn copy_all(
        &self,
        entered: &Entered,
        staging: &Staging,
        levels: &[ArrayLevel],
        saved: &Arc<Vec<HostPiece>>,
        copy: impl Fn(&Queue, ArrayRegion, DevicePtr) -> cuda_driver::Result<()>,
    ) -> Result<()> {
        if saved.is_empty() {
            return Ok(());
        }
        let copies = |queue: &Queue| {
            let mut levels = self.levels(levels).peekable();
            let mut in_level = 0;
            for piece in saved.iter() {
                let mut in_piece = 0;
                while let Some(level) = levels.peek().filter(|_| in_piece < piece.bytes) {
                    let end = level.bytes().min(in_level + piece.bytes - in_piece);
                    let region = level.first_region(in_level..end)?;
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
