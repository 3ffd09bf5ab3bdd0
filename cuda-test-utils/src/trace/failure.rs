//! A request that the recorded job was refused.

use cuda_core::MIB;

use super::Usage;

/// PyTorch asks the driver for up to this much more than a request.
const SEGMENT_ROUNDING: usize = 20 * MIB;

/// An allocation that a snapshot or RMM's log records as having failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The size asked for.
    pub bytes: usize,
    /// The function that asked, and its line, if the input gave them. It may hold any character.
    pub site: Option<String>,
    /// The line of the input, if that is a table.
    pub line: Option<usize>,
    /// The device's free memory, if the input gave it.
    pub device_free: Option<usize>,
    /// Why it failed. Without [`Failure::device_free`], it is the likelier of the first two.
    pub cause: FailureCause,
    /// Where the memory was.
    pub usage: Usage,
    /// How many allocations followed it. A job that died of it has none.
    pub later_allocations: usize,
}

/// Why an allocation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailureCause {
    /// The free and the cached memory together were too little.
    Full,
    /// They were enough, but not in one piece.
    Fragmented,
    /// The device had room, so a limit on the job refused it.
    Limit,
}

impl FailureCause {
    /// `earlier_peak` is the most that had been live by then.
    pub(super) fn of(
        bytes: usize,
        device_free: Option<usize>,
        usage: &Usage,
        earlier_peak: usize,
    ) -> Self {
        let cached = usage.cached.unwrap_or(0);
        match device_free {
            _ if usage.cached.is_some_and(|cached| cached >= bytes) => Self::Fragmented,
            Some(free) if free >= bytes.saturating_add(SEGMENT_ROUNDING) => Self::Limit,
            Some(free) if free < bytes && bytes - free <= cached => Self::Fragmented,
            None if usage.live.saturating_add(bytes) <= earlier_peak => Self::Fragmented,
            _ => Self::Full,
        }
    }
}
