//! Allocation traces.

use std::io::Read;
use std::path::Path;

#[cfg(doc)]
use super::ReadErrorKind;
use super::usage::{Group, Origin, Reserved};
use super::{Failure, ReadError, Reader};

/// One step of a [`Trace`]. Slots and streams are dense, so both can index a `Vec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Fills an empty slot.
    Alloc {
        /// Below [`Trace::slots`].
        slot: u32,
        /// Below [`Trace::streams`].
        stream: u16,
        /// The size asked for.
        bytes: usize,
    },
    /// Empties a full slot, which a later allocation may fill again.
    Free {
        /// Below [`Trace::slots`].
        slot: u32,
        /// Below [`Trace::streams`].
        stream: u16,
    },
}

/// Memory that PyTorch keeps apart, usually for CUDA graphs. What a capture frees there is used again
/// at each replay of its graph.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PrivatePool {
    /// PyTorch's `segment_pool_id`. `None` stands for all that were released before the snapshot.
    pub id: Option<[u64; 2]>,
    /// The most that its segments held.
    pub bytes: usize,
}

/// A device of a snapshot, other than the one that was read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OtherDevice {
    /// Its number, for [`Reader::device`].
    pub device: usize,
    /// Its [`Trace::peak_live`].
    pub peak_live: usize,
    /// The size of its [`Trace::failure`].
    pub failed_bytes: Option<usize>,
}

/// Memory that a replay holds for a private pool, from before one step until before another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Held {
    pub(super) bytes: usize,
    pub(super) from: usize,
    pub(super) until: Option<usize>,
}

/// A request that failed before `step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FailedRequest {
    pub(super) step: usize,
    pub(super) stream: u16,
    pub(super) bytes: usize,
}

/// The allocations and frees of a program, in order.
///
/// It is read from a table with the columns `action,id,bytes,stream`, from RMM's log, or from a
/// PyTorch memory snapshot. The [module's page](super) has an example.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    name: String,
    pub(super) ops: Vec<Op>,
    pub(super) slots: usize,
    pub(super) streams: usize,
    pub(super) peak_live: usize,
    pub(super) unmatched_frees: usize,
    pub(super) never_freed: usize,
    /// One for each step.
    pub(super) origins: Vec<Origin>,
    pub(super) groups: Vec<Group>,
    pub(super) first_reserved: Reserved,
    /// Each change to that, with the step that follows it.
    pub(super) reserved: Vec<(usize, Reserved)>,
    pub(super) private_pools: Vec<PrivatePool>,
    pub(super) held: Vec<Held>,
    pub(super) failed: Vec<FailedRequest>,
    pub(super) failure: Option<Failure>,
    pub(super) has_gaps: bool,
    pub(super) cut_line: Option<usize>,
    device: Option<usize>,
    other_devices: Vec<usize>,
    other_device_figures: Vec<OtherDevice>,
}

impl Trace {
    /// Reads a file, plain or gzipped, and names the trace after it.
    ///
    /// # Errors
    /// See [`ReadErrorKind`].
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        Reader::new().trace_file(path)
    }

    /// Reads bytes, plain or gzipped.
    ///
    /// # Errors
    /// See [`ReadErrorKind`].
    pub fn from_reader(input: impl Read) -> Result<Self, ReadError> {
        Reader::new().trace(input)
    }

    /// Gives the trace a name.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// The file's name without `.csv`, `.pickle` and `.gz`. Empty for a trace that was given none.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The steps, less the unmatched frees and the failed allocations.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// How many slots the steps use: the most allocations that are live at once.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// How many streams the steps use. They are numbered in order of first use.
    pub fn streams(&self) -> usize {
        self.streams
    }

    /// The most bytes that are live at once, as they were asked for.
    pub fn peak_live(&self) -> usize {
        self.peak_live
    }

    /// How many frees had no allocation, as in a history that has lost its start.
    pub fn unmatched_frees(&self) -> usize {
        self.unmatched_frees
    }

    /// How many allocations were logged as having failed.
    pub fn failed_allocations(&self) -> usize {
        self.failed.len()
    }

    /// The last of those.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// A snapshot's private pools, largest first.
    pub fn private_pools(&self) -> &[PrivatePool] {
        &self.private_pools
    }

    /// The most that the job's own allocator had reserved, if the input tells.
    pub fn recorded_peak_reserved(&self) -> Option<usize> {
        let changes = self.reserved.iter().map(|(_, reserved)| reserved.total);
        changes.fold(self.first_reserved.total, Option::max)
    }

    /// Whether a snapshot's history was stopped for a time. The steps then include the frees and the
    /// allocations that it must have missed.
    pub fn has_gaps(&self) -> bool {
        self.has_gaps
    }

    /// The last line of a table, if it was cut short and so left out.
    pub fn cut_line(&self) -> Option<usize> {
        self.cut_line
    }

    /// How many allocations are still live at the end.
    pub fn never_freed(&self) -> usize {
        self.never_freed
    }

    /// The device that was read, if the input was a snapshot. See [`Reader::device`].
    pub fn device(&self) -> Option<usize> {
        self.device
    }

    /// The snapshot's other devices, which were not read.
    pub fn other_devices(&self) -> &[usize] {
        &self.other_devices
    }

    /// The figures of each of those.
    pub fn other_device_figures(&self) -> &[OtherDevice] {
        &self.other_device_figures
    }

    pub(super) fn of_device(self, device: usize, others: Vec<OtherDevice>) -> Self {
        let other_devices = others.iter().map(|other| other.device).collect();
        Self { device: Some(device), other_devices, other_device_figures: others, ..self }
    }
}
