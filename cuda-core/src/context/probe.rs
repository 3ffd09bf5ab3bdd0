//! Finding out how much address space is left, by reserving some and giving it back.

use cuda_driver::{DeviceAttribute, Reservation};

use super::{DeviceState, Entered};
use crate::base::{AddressHolder, MIB, Result};

/// A multiple of every device's granularity.
const STEP: usize = 2 * MIB;
/// The size of a process's address space on 64-bit systems, unless it asks for more.
const EVERYTHING: usize = (usize::MAX >> 17) + 1;

/// The state of the process's address space, in bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct AddressSpace {
    /// The largest range that can be reserved, to within 2%. It is unknown if the device lacks
    /// virtual memory management.
    pub headroom: Option<usize>,
    /// What an uncapped pool, or the driver's default pool, reserves on this device.
    pub uncapped_pool_cost: usize,
    /// This crate's pools and reservations on the device, largest first.
    pub holders: Vec<AddressHolder>,
}

/// The address space that the driver reserves for a pool that may hold `bytes`.
pub(crate) fn pool_addresses(bytes: usize) -> usize {
    2 * bytes.next_multiple_of(32 * MIB)
}

/// What `ulimit -v` leaves, if that is the bound. Reserving all of it, even for a moment, would fail
/// other threads' allocations.
#[cfg(target_os = "linux")]
fn room_under_limit() -> Option<usize> {
    use rustix::process::{Resource, getrlimit};
    let limit = usize::try_from(getrlimit(Resource::As).current?).ok()?;
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")?.strip_suffix("kB"))?;
    let used = size.trim().parse::<usize>().ok()? * crate::base::KIB;
    (limit < EVERYTHING / 4).then(|| limit.saturating_sub(used) / STEP * STEP)
}

#[cfg(not(target_os = "linux"))]
fn room_under_limit() -> Option<usize> {
    None
}

impl DeviceState {
    pub(crate) fn address_space(&self, entered: &Entered) -> Result<AddressSpace> {
        let device = self.device();
        let can_probe = device.supports(DeviceAttribute::VirtualMemoryManagementSupported)?;
        let headroom =
            || room_under_limit().map_or_else(|| self.largest_below(entered, EVERYTHING), Ok);
        Ok(AddressSpace {
            headroom: can_probe.then(headroom).transpose()?,
            uncapped_pool_cost: pool_addresses(device.total_memory()?),
            holders: self.ledger().holders(),
        })
    }

    /// The largest range that can be reserved, if it is known to be less than `wanted`.
    pub(super) fn addresses_short_of(&self, entered: &Entered, wanted: usize) -> Option<usize> {
        let device = self.device();
        if !device.supports(DeviceAttribute::VirtualMemoryManagementSupported).ok()? {
            return None;
        }
        let wanted = wanted.clamp(STEP, EVERYTHING).next_multiple_of(STEP);
        if self.can_reserve(entered, wanted).ok()? {
            None
        } else {
            self.largest_below(entered, wanted).ok()
        }
    }

    fn largest_below(&self, entered: &Entered, mut refused: usize) -> Result<usize> {
        let mut granted = 0;
        while refused - granted > STEP.max(granted / 64) {
            let middle = granted + (refused - granted) / 2 / STEP * STEP;
            if self.can_reserve(entered, middle)? {
                granted = middle;
            } else {
                refused = middle;
            }
        }
        Ok(granted)
    }

    fn can_reserve(&self, entered: &Entered, bytes: usize) -> Result<bool> {
        use cuda_driver::ErrorKind::{InvalidValue, OutOfMemory};
        match Reservation::reserve(self.context(entered), bytes, 0, None) {
            Ok(_released_here) => Ok(true),
            Err(error) if matches!(error.kind(), OutOfMemory | InvalidValue) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}
