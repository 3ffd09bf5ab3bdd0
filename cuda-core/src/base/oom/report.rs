//! The diagnosis, and its wording.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use cuda_driver::{GpuProcess, MemoryInfo};

use super::verdict::Evidence;
use super::{
    AddressHolder, Holder, MemoryHolder, OtherProcesses, OutOfMemoryCause as Cause, Usage,
};
use crate::base::KIB;

/// Why a request for memory failed, with the figures behind that, in bytes. Its message ends with
/// what to do.
///
/// ```
/// use cuda_core::{MIB, MemoryResource, OutOfMemoryCause, Pool};
///
/// # let device = cuda_test_utils::device();
/// # let stream = device.new_stream()?;
/// let pool = Pool::builder(&device).cap(MIB).build()?;
/// let error = pool.alloc::<u8>(&stream, 2 * MIB).unwrap_err();
/// let report = error.out_of_memory().unwrap();
/// assert_eq!((report.cause, report.requested), (OutOfMemoryCause::CapReached, 2 * MIB));
/// # Ok::<(), cuda_core::Error>(())
/// ```
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// What ran out.
    pub cause: Cause,
    /// Who was asked, such as "a capped pool". The wording may change.
    pub resource: &'static str,
    /// If a budget refused: its [label](crate::Budget::label), or else the nearest above it.
    pub budget: Option<Arc<str>>,
    /// The memory asked for, or the address space if the request was for that alone. It is zero
    /// if only the driver knows, as for a module.
    pub requested: usize,
    /// The address space that the request needed to reserve.
    pub addresses_needed: usize,
    /// The largest range that could be reserved, if that was less than was needed.
    pub addresses_left: Option<usize>,
    /// What the resource held.
    pub usage: Usage,
    /// The device's free and total memory, if they could be read.
    pub device: Option<MemoryInfo>,
    /// If the request was for the host's memory: what the host and the process's control groups had left.
    pub host_available: Option<usize>,
    /// This crate's pools and reservations on the device, largest first.
    pub address_holders: Vec<AddressHolder>,
    /// The largest holders of the device's buffers, from any resource, if a
    /// [`Recorder`](crate::record::Recorder) is running.
    pub holders: Vec<Holder>,
    /// The holders that a [`MemoryReport`](crate::MemoryReport) lists, largest first.
    pub memory_holders: Vec<MemoryHolder>,
    pub(crate) processes: OtherProcesses,
    pub(crate) awaited: Vec<(Option<Arc<str>>, usize)>,
    pub(crate) is_reservation: bool,
    pub(crate) has_drops_behind_flag: bool,
}

impl OutOfMemory {
    pub(crate) fn new(evidence: &Evidence, address_holders: Vec<AddressHolder>) -> Self {
        let shortage = evidence.shortage;
        Self {
            cause: evidence.cause(),
            resource: shortage.resource,
            budget: None,
            requested: if shortage.bytes > 0 { shortage.bytes } else { shortage.addresses },
            addresses_needed: shortage.addresses,
            addresses_left: evidence.addresses_left,
            usage: shortage.usage,
            device: evidence.device,
            host_available: None,
            address_holders,
            holders: Vec::new(),
            memory_holders: Vec::new(),
            processes: OtherProcesses::default(),
            awaited: Vec::new(),
            is_reservation: false,
            has_drops_behind_flag: false,
        }
    }

    /// If the device may have been full, as [`MemoryReport::other_processes`](crate::MemoryReport::other_processes).
    pub fn other_processes(&self) -> &[GpuProcess] {
        self.processes.get()
    }

    /// What to do about it.
    pub fn advice(&self) -> &'static str {
        match self.cause {
            Cause::CapReached | Cause::BudgetReached | Cause::DeviceFull
                if self.has_drops_behind_flag && !self.is_over_cap() =>
            {
                "store the value of the flag that holds a stream, since some dropped memory is released \
                 only after that; or drop more"
            }
            Cause::CapReached | Cause::DeviceFull
                if self.usage.awaiting_free >= self.requested.max(1) =>
            {
                "synchronise the streams on which buffers were dropped, then try again"
            }
            Cause::CapReached => "drop some buffers, or raise the cap",
            Cause::BudgetReached | Cause::Deadlock if self.is_reservation => {
                "reserve more bytes, grow the reservation, or drop some of what it holds; to wait for \
                 other tasks to do that, allocate from a `child` of it"
            }
            Cause::BudgetReached if self.is_over_cap() => {
                "work in smaller pieces, or raise the budget"
            }
            Cause::BudgetReached => "drop some buffers or reservations, or raise the budget",
            Cause::Deadlock => {
                "let go of what this task holds and start again, or reserve all that it needs at once; \
                 if other tasks have the memory, give each a stream of its own, or raise \
                 `Budget::deadlock_timeout`"
            }
            Cause::Stalled => {
                "drop what is no longer needed, or raise the budget; if its holders may be idle for so \
                 long, raise `Budget::stall_timeout`"
            }
            Cause::DeviceFull => {
                "drop some buffers, or see in nvidia-smi what else uses the device"
            }
            Cause::HostFull => {
                "free some host memory, drop or trim some pinned memory, or raise the host's memory limits"
            }
            Cause::Fragmented => {
                "allocate long-lived buffers first or from a resource of their own, or raise the cap"
            }
            Cause::AddressSpaceExhausted => {
                "give pools a cap, drop those that are not needed, avoid the default pool, or raise \
                 the limit that `ulimit -v` shows"
            }
            Cause::Undetermined => {
                "try again, since another thread or process may have held the memory for a moment"
            }
        }
    }

    fn is_over_cap(&self) -> bool {
        self.usage.cap.is_some_and(|cap| self.requested > cap)
    }

    fn write_headline(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resource, requested, .. } = *self;
        let reason = match self.cause {
            Cause::AddressSpaceExhausted => {
                let needed = Size(self.addresses_needed.max(requested));
                write!(f, "out of address space: {resource} could not reserve {needed}")?;
                let Some(left) = self.addresses_left else { return Ok(()) };
                return write!(f, "; the largest free range is {}", Size(left));
            }
            Cause::CapReached => "its cap is reached",
            Cause::BudgetReached if self.is_over_cap() => "that is more than its whole cap",
            Cause::BudgetReached | Cause::Deadlock if self.is_reservation => {
                "the reservation is spent"
            }
            Cause::BudgetReached => "the budget is spent",
            Cause::Deadlock => "all that hold the budget are waiting for more",
            Cause::Stalled => "those that hold the budget neither use it nor let go",
            Cause::DeviceFull => "the device is full",
            Cause::HostFull => "the host is full",
            Cause::Fragmented => "its idle memory is fragmented",
            Cause::Undetermined => "the driver refused, though no shortage was found",
        };
        if requested == 0 {
            return write!(f, "out of memory: the driver has no room for {resource}: {reason}");
        }
        let label = self.budget.as_ref().map(|label| format!(" {label:?}")).unwrap_or_default();
        write!(f, "out of memory: {resource}{label} could not provide {requested} bytes")?;
        if requested >= KIB {
            write!(f, " ({})", Size(requested))?;
        }
        write!(f, ": {reason}")
    }
}

/// Holders with one name are summed, since there may be hundreds.
pub(super) fn write_holders(
    f: &mut fmt::Formatter<'_>,
    prefix: &str,
    holders: impl Iterator<Item = (String, usize)>,
) -> fmt::Result {
    let mut groups = BTreeMap::<String, (usize, usize)>::new();
    for (name, held) in holders {
        let (count, bytes) = groups.entry(name).or_default();
        *count += 1;
        *bytes += held;
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|&(_, (_, bytes))| Reverse(bytes));
    for (name, (count, bytes)) in groups {
        write!(f, "\n  {prefix}{} held by {name}", Size(bytes))?;
        if count > 1 {
            write!(f, " and {} more like it", count - 1)?;
        }
    }
    Ok(())
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_headline(f)?;
        if self.usage != Usage::default() {
            let Usage { live, awaiting_free, cached, cap } = self.usage;
            let [live, awaiting_free, cached] = [live, awaiting_free, cached].map(Size);
            write!(f, "\n  it holds: {live} live, {awaiting_free} awaiting free, {cached} cached")?;
            cap.iter().try_for_each(|&cap| write!(f, ", under a cap of {}", Size(cap)))?;
        }
        let awaited = self.awaited.iter().map(|(label, bytes)| match label {
            Some(label) => (format!("a user of {label:?}"), *bytes),
            None => ("a user of a budget with no label".into(), *bytes),
        });
        write_holders(f, "waited for: ", awaited)?;
        if let Some(MemoryInfo { free, total, .. }) = self.device {
            write!(f, "\n  device: {} free of {}", Size(free), Size(total))?;
        }
        if let Some(bytes) = self.host_available {
            write!(f, "\n  host: {} available to this process", Size(bytes))?;
        }
        self.holders.iter().try_for_each(|holder| write!(f, "\n  held: {holder}"))?;
        let memory = self.memory_holders.iter().map(|holder| (holder.title(), holder.bytes()));
        write_holders(f, "memory: ", memory)?;
        self.processes.write(f, "memory: ")?;
        let addresses =
            self.address_holders.iter().map(|holder| (holder.name.into(), holder.bytes));
        write_holders(f, "address space: ", addresses)?;
        if self.cause == Cause::AddressSpaceExhausted {
            f.write_str("\n  address space: other libraries' pools are not listed")?;
        }
        write!(f, "\n  what to do: {}", self.advice())
    }
}

/// A number of bytes, for people.
pub(crate) struct Size(pub(crate) usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.checked_ilog2().unwrap_or(0) / 10;
        let unit = 1usize << (10 * power);
        let name = UNITS[power as usize];
        let decimals = if self.0.is_multiple_of(unit) { 0 } else { 2 };
        write!(f, "{:.decimals$} {name}", self.0 as f64 / unit as f64)
    }
}
