//! From what the probes saw to a cause. Nothing here calls the driver.

use cuda_driver::MemoryInfo;

use super::Shortage;
use crate::base::MIB;

/// What ran out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OutOfMemoryCause {
    /// The resource's own cap.
    CapReached,
    /// A [`Budget`](crate::Budget), or one that it is nested in.
    BudgetReached,
    /// A budget that was [waited for](crate::Budget#waiting), whose holders are all waiting too.
    Deadlock,
    /// A budget that was waited for, whose holders have long neither used their memory nor freed it.
    Stalled,
    /// The device's memory.
    DeviceFull,
    /// The host's memory, a control group's limit on it, or the share of it that may be page-locked.
    HostFull,
    /// The resource holds enough idle memory, but not in one piece.
    Fragmented,
    /// The process's address space. The device may be empty.
    AddressSpaceExhausted,
    /// The driver refused, but the probes found no shortage. It may have passed.
    Undetermined,
}

/// Who said no.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refuser {
    Cap,
    Budget,
    /// The driver, asked for device memory or for addresses.
    Device,
    /// The driver, asked for host memory.
    Host,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Evidence {
    pub(crate) shortage: Shortage,
    pub(crate) refuser: Refuser,
    pub(crate) device: Option<MemoryInfo>,
    /// The largest range that could be reserved, if that was less than the request needed.
    pub(crate) addresses_left: Option<usize>,
}

impl Evidence {
    pub(crate) fn cause(&self) -> OutOfMemoryCause {
        let free = self.device.map(|memory| memory.free);
        verdict(&self.shortage, self.refuser, free, self.addresses_left)
    }
}

/// The driver takes memory in steps, and keeps some for itself.
const DRIVER_MARGIN: usize = 64 * MIB;

fn verdict(
    shortage: &Shortage,
    refuser: Refuser,
    device_free: Option<usize>,
    addresses_left: Option<usize>,
) -> OutOfMemoryCause {
    use OutOfMemoryCause as Cause;
    let Shortage { bytes, addresses, usage, .. } = *shortage;
    let needed = usage.live.saturating_add(usage.awaiting_free).saturating_add(bytes);
    let under_cap = usage.cap.is_none_or(|cap| needed <= cap);
    let enough_idle = bytes > 0 && usage.cached >= bytes;
    let beyond_idle = bytes.saturating_sub(usage.cached);
    let device_lacks = |bytes| device_free.is_some_and(|free| free < bytes);
    match refuser {
        Refuser::Budget => Cause::BudgetReached,
        // A resource also refuses, under its cap, what the whole device could not hold.
        Refuser::Cap if usage.cap.is_none() => Cause::DeviceFull,
        Refuser::Cap if under_cap && device_lacks(beyond_idle) => Cause::DeviceFull,
        Refuser::Cap if under_cap && usage.cached > 0 => Cause::Fragmented,
        Refuser::Cap => Cause::CapReached,
        // A call that asks for nothing but addresses can run out of nothing else.
        _ if bytes == 0 && addresses > 0 => Cause::AddressSpaceExhausted,
        // An absurd request exhausts the addresses too, but more of them would not help it.
        Refuser::Device if device_lacks(beyond_idle) => Cause::DeviceFull,
        _ if addresses_left.is_some() => Cause::AddressSpaceExhausted,
        // The driver did not say how much it wanted, so whatever is free was too little.
        Refuser::Device if bytes == 0 => Cause::DeviceFull,
        _ if enough_idle => Cause::Fragmented,
        _ if !under_cap => Cause::CapReached,
        Refuser::Device if device_lacks(bytes.saturating_add(DRIVER_MARGIN)) => {
            if device_lacks(bytes) && usage.cached > 0 {
                Cause::Fragmented
            } else {
                Cause::DeviceFull
            }
        }
        // Live buffers and the gaps between them have reached the driver's own limit.
        _ if usage.cap.is_some_and(|cap| needed.saturating_add(usage.cached) > cap) => {
            Cause::Fragmented
        }
        Refuser::Host => Cause::HostFull,
        Refuser::Device => Cause::Undetermined,
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::OutOfMemoryCause::*;
    use super::Refuser::{Budget, Cap, Device, Host};
    use super::*;
    use crate::base::Usage;

    /// In MiB: the request, then live, awaiting free and cached, then the cap.
    fn asking(bytes: usize, [live, awaiting_free, cached]: [usize; 3], cap: usize) -> Shortage {
        let usage = Usage {
            live: live * MIB,
            awaiting_free: awaiting_free * MIB,
            cached: cached * MIB,
            cap: (cap > 0).then_some(cap * MIB),
        };
        Shortage { resource: "a test", bytes: bytes * MIB, addresses: 2 * MIB, usage }
    }

    #[rstest]
    #[case(asking(10, [95, 0, 30], 100), Cap, Some(9000), None, CapReached)]
    #[case(asking(10, [50, 45, 0], 100), Cap, Some(9000), None, CapReached)]
    #[case(asking(10, [50, 0, 50], 100), Cap, Some(9000), None, Fragmented)]
    #[case(asking(9500, [0, 0, 0], 0), Cap, Some(9000), None, DeviceFull)]
    #[case(asking(9500, [0, 0, 8], 20000), Cap, Some(9000), None, DeviceFull)]
    #[case(asking(10, [95, 0, 0], 100), Budget, Some(0), None, BudgetReached)]
    #[case(asking(500, [0, 0, 0], 0), Device, Some(100), None, DeviceFull)]
    #[case(asking(100, [0, 0, 0], 0), Device, Some(101), None, DeviceFull)]
    #[case(asking(1 << 40, [0, 0, 0], 0), Device, Some(100), Some(0), DeviceFull)]
    #[case(asking(500, [900, 0, 450], 0), Device, Some(100), None, Fragmented)]
    #[case(asking(50, [900, 0, 450], 0), Device, Some(0), None, Fragmented)]
    #[case(asking(40, [55, 0, 30], 100), Device, Some(9000), None, Fragmented)]
    #[case(asking(40, [55, 60, 0], 100), Device, Some(9000), None, CapReached)]
    #[case(asking(0, [0, 0, 0], 0), Device, Some(9000), None, AddressSpaceExhausted)]
    #[case(asking(10, [0, 0, 0], 0), Device, Some(9000), Some(0), AddressSpaceExhausted)]
    #[case(asking(10, [0, 0, 0], 0), Host, Some(0), Some(0), AddressSpaceExhausted)]
    #[case(asking(10, [0, 0, 0], 0), Host, Some(0), None, HostFull)]
    #[case(asking(10, [0, 0, 0], 0), Device, Some(9000), None, Undetermined)]
    #[case(asking(10, [0, 0, 0], 0), Device, None, None, Undetermined)]
    fn the_cause_follows_from_the_figures(
        #[case] shortage: Shortage,
        #[case] refuser: Refuser,
        #[case] free_mib: Option<usize>,
        #[case] addresses_left: Option<usize>,
        #[case] expected: OutOfMemoryCause,
    ) {
        let free = free_mib.map(|mib| mib * MIB);
        assert_eq!(verdict(&shortage, refuser, free, addresses_left), expected);
    }
}
