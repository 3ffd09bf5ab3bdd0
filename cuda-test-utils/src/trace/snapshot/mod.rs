//! PyTorch's memory snapshot, as a trace.

mod allowance;
mod frames;
mod gaps;
mod pickle;
mod pools;
mod ranges;
mod records;
mod values;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::Read;

use frames::Sites;
use pools::Pools;
use records::{Action, DeviceRecords, Entry, Records};

use super::builder::{Allocation, Builder};
use super::usage::Reserved;
use super::{OtherDevice, ReadError, ReadErrorKind, Trace};

/// Protocols 2 to 5 begin by saying so.
pub(super) fn is_pickle(start: &[u8]) -> bool {
    matches!(start, [0x80, 2..=5, ..])
}

/// Reads the trace of `device`, or else of the one that most needs a look.
pub(super) fn parse(input: impl Read, device: Option<usize>) -> Result<Trace, ReadError> {
    let Records { devices, sites, is_recorders } = records::read(pickle::read(input)?)?;
    if let Some(device) = device.filter(|device| !devices.contains_key(device)) {
        let known = BTreeSet::from_iter(devices.keys());
        let cause = format!("it has no device {device}, only {known:?}");
        return Err(ReadError::new(ReadErrorKind::Snapshot, cause));
    }
    let first = devices.iter().max_by_key(|&(&device, it)| (urgency(it), Reverse(device)));
    let chosen = device.or(first.map(|(&device, _)| device)).unwrap_or(0);

    let (mut trace, mut others) = (Trace::default(), Vec::new());
    for (device, records) in devices {
        let read = build(records, &sites, is_recorders).map_err(ReadError::in_snapshot)?;
        if device == chosen {
            trace = read;
        } else {
            let failed_bytes = read.failure().map(|failure| failure.bytes);
            others.push(OtherDevice { device, peak_live: read.peak_live(), failed_bytes });
        }
    }
    Ok(trace.of_device(chosen, others))
}

/// Whether the last request failed, whether any did, and the length of the history.
fn urgency(device: &DeviceRecords) -> (bool, bool, usize) {
    let actions = || device.history.iter().map(|entry| entry.action);
    let last_request = actions().rfind(|it| matches!(it, Action::Alloc | Action::OutOfMemory));
    let has_failed = actions().any(|action| action == Action::OutOfMemory);
    (last_request == Some(Action::OutOfMemory), has_failed, device.history.len())
}

/// What an entry adds to the memory that the job's allocator has from the driver.
fn growth(entry: &Entry) -> i128 {
    match entry.action {
        Action::Reserve => entry.bytes as i128,
        Action::Release => -(entry.bytes as i128),
        _ => 0,
    }
}

fn build(mut device: DeviceRecords, sites: &Sites, is_recorders: bool) -> Result<Trace, ReadError> {
    let history = gaps::fill(&mut device);
    let mut pools = Pools::find(&history.entries, &device.segments);

    let at_end: i128 =
        device.segments.iter().map(|it| i128::from(it.range.end - it.range.start)).sum();
    let mut total = (at_end - history.entries.iter().map(growth).sum::<i128>()).max(0);
    let has_segments = at_end > 0 || history.entries.iter().any(|entry| growth(entry) != 0);
    let reserved = |total: i128, pools: &Pools| {
        let clamp = |bytes: i128| bytes.clamp(0, usize::MAX as i128) as usize;
        let total = (has_segments && !is_recorders).then(|| clamp(total));
        Reserved { total, private: clamp(pools.bytes) }
    };

    // Until the older blocks are all in, the rest of the segments would pass for a cache.
    let at_start = reserved(total, &pools);
    let unknown = Reserved { total: None, ..at_start };
    let mut builder = Builder::starting_with(if history.older > 0 { unknown } else { at_start });
    for (position, entry) in history.entries.iter().enumerate() {
        if position + 1 == history.older {
            builder.reserve(at_start);
        }
        let is_private = pools.follow(position, builder.steps());
        let Entry { address, bytes, stream, .. } = *entry;
        let request = Allocation { bytes, stream, site: entry.site.map(|id| sites.name(id)) };
        match entry.action {
            Action::Alloc => {
                builder.alloc(address, format_args!("{address:#x}"), request, is_private)?;
            }
            Action::Free | Action::FreeRequested => builder.free(address, None, stream)?,
            Action::Reserve | Action::Release => {
                total += growth(entry);
                builder.reserve(reserved(total, &pools));
            }
            Action::OutOfMemory => {
                // The recorder writes 0 where it does not know.
                let device_free = entry.device_free().filter(|&free| free > 0 || !is_recorders);
                builder.fail(request, device_free)?;
            }
        }
    }
    let mut trace = builder.finish();
    (trace.private_pools, trace.held) = pools.finish();
    trace.has_gaps = history.has_gaps;
    Ok(trace)
}
