//! Device addresses, and the books on address space and physical memory.
//!
//! A device address is only a number: the simulator translates it on every access. The exception
//! is a reservation into which host memory is mapped, so reservations come first from a stretch
//! of real addresses that the operating system leaves alone and no other machine uses.

use std::ops::Range;
use std::sync::Mutex;

use super::memory::Place;
use super::ranges::FreeRanges;
use crate::sim::code::{OUT_OF_MEMORY, Res};
use crate::sim::lock;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GRANULARITY: u64 = 2 * MIB;

const SLOT_BYTES: u64 = 1 << 39;
const SLOT_COUNT: usize = 128;
const SLOTS_START: u64 = 1 << 44;
/// Above every host pointer.
const FICTION_START: u64 = if cfg!(target_arch = "x86_64") { 1 << 47 } else { 1 << 48 };
const WINDOWS: Range<u64> = FICTION_START..FICTION_START + (1 << 47);
const OVERFLOW: Range<u64> = WINDOWS.end..WINDOWS.end + (1 << 48);

static SLOT_TAKEN: Mutex<[bool; SLOT_COUNT]> = Mutex::new([false; SLOT_COUNT]);

#[derive(Default)]
pub(crate) struct Space {
    slot: Option<usize>,
    real: FreeRanges,
    overflow: FreeRanges,
    windows: FreeRanges,
    /// Where the next plain allocation goes. Not reusing addresses shows up stale pointers.
    cursor: u64,
    pub(crate) budget: u64,
    pub(crate) reserved: u64,
    pub(crate) device_capacity: u64,
    /// What other processes hold of each device.
    pub(crate) device_taken: u64,
    pub(crate) host_capacity: u64,
    pub(crate) device_used: Vec<u64>,
    pub(crate) host_used: u64,
    pub(crate) managed_used: u64,
}

impl Space {
    pub(crate) fn new(devices: usize, device_bytes: u64, host_bytes: u64, budget: u64) -> Self {
        let mut taken = lock(&SLOT_TAKEN);
        let slot = taken.iter().position(|taken| !taken);
        let real = slot.map_or(0..0, |slot| {
            taken[slot] = true;
            let start = SLOTS_START + slot as u64 * SLOT_BYTES;
            start..start + SLOT_BYTES
        });
        Self {
            slot,
            real: FreeRanges::of(real),
            overflow: FreeRanges::of(OVERFLOW),
            windows: FreeRanges::of(WINDOWS),
            cursor: WINDOWS.start,
            budget,
            reserved: 0,
            device_capacity: device_bytes,
            device_taken: 0,
            host_capacity: host_bytes,
            device_used: vec![0; devices],
            host_used: 0,
            managed_used: 0,
        }
    }

    /// Whether `address` cannot be the program's own memory.
    pub(crate) fn is_device_address(address: u64) -> bool {
        let slots = SLOTS_START..SLOTS_START + SLOT_COUNT as u64 * SLOT_BYTES;
        address >= FICTION_START || slots.contains(&address)
    }

    pub(crate) fn charge_addresses(&mut self, bytes: u64) -> Res {
        let total = self.reserved.checked_add(bytes).filter(|&total| total <= self.budget);
        self.reserved = total.ok_or(OUT_OF_MEMORY)?;
        Ok(())
    }

    pub(crate) fn reserve(&mut self, len: u64, alignment: u64, hint: u64) -> Res<u64> {
        self.charge_addresses(len)?;
        let hinted = hint.is_multiple_of(alignment).then_some(hint).and_then(|hint| {
            self.real.take_at(hint, len).or_else(|| self.overflow.take_at(hint, len))
        });
        let start = hinted
            .or_else(|| self.real.take_spaced(len, alignment))
            .or_else(|| self.overflow.take_spaced(len, alignment));
        start.ok_or(OUT_OF_MEMORY).inspect_err(|_| self.reserved -= len)
    }

    pub(crate) fn unreserve(&mut self, start: u64, len: u64) {
        self.reserved -= len;
        let ranges = if start < FICTION_START { &mut self.real } else { &mut self.overflow };
        ranges.give(start..start + len);
    }

    /// Addresses for an allocation or a pool, followed by a gap that catches overruns.
    pub(crate) fn take_window(&mut self, len: u64) -> Res<u64> {
        let len = Self::padded(len).ok_or(OUT_OF_MEMORY)?;
        let start = self.windows.take_at(self.cursor, len);
        let start = start.or_else(|| self.windows.take_best_fit(len)).ok_or(OUT_OF_MEMORY)?;
        self.cursor = start + len;
        Ok(start)
    }

    /// Undoes `take_window`. Memory that the host can see has its own addresses, and is ignored.
    pub(crate) fn give_window(&mut self, start: u64, len: u64) {
        if let Some(len) = Self::padded(len).filter(|_| WINDOWS.contains(&start)) {
            self.windows.give(start..start + len);
        }
    }

    fn padded(len: u64) -> Option<u64> {
        len.checked_add(1)?.checked_next_multiple_of(GRANULARITY)
    }

    /// What other processes leave of each device.
    pub(crate) fn device_share(&self) -> u64 {
        self.device_capacity.saturating_sub(self.device_taken)
    }

    pub(crate) fn available(&self, place: Place) -> u64 {
        match place {
            Place::Device(device) => self.device_share().saturating_sub(self.device_used[device]),
            Place::Host | Place::Numa => self.host_capacity - self.host_used,
            Place::Managed => self.host_capacity - self.managed_used,
        }
    }

    pub(crate) fn charge(&mut self, place: Place, bytes: u64) -> Res {
        if bytes > self.available(place) {
            return Err(OUT_OF_MEMORY);
        }
        *self.used(place) += bytes;
        Ok(())
    }

    pub(crate) fn refund(&mut self, place: Place, bytes: u64) {
        *self.used(place) -= bytes;
    }

    fn used(&mut self, place: Place) -> &mut u64 {
        match place {
            Place::Device(device) => &mut self.device_used[device],
            Place::Host | Place::Numa => &mut self.host_used,
            Place::Managed => &mut self.managed_used,
        }
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            lock(&SLOT_TAKEN)[slot] = false;
        }
    }
}
